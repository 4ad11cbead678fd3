"""Removing a learned likelihood's bias over many groups, with fresh simulations and no density.

The network says log p(group | theta) = phi(group) . psi(theta). Its score is a little off zero on average,
where a true score is not, and R groups turn that into an error of sqrt(R) times as many posterior sds. So
simulate groups at the estimate theta0, and measure the mean m and covariance C of phi there. With
u = psi(theta) - psi(theta0), the likelihood that is normalised by those simulations is, to second order,

    R [(mean of phi over the data - m) . u - u' C u / 2]

(Geyer and Thompson 1992). Its information is R J, where J is the covariance of the score. But the score's
mean really moves with slope H, so u is bent to give R H' J^-1 H (Godambe 1960).
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Generator, Tensor

from pyro_amortize.criteria import CRITERIA
from pyro_amortize.randomness import draw_seed, generator
from pyro_amortize.samplers.laplace import fit_gaussian

Function = Callable[[Tensor], Tensor]  # (n, d) -> (n,)

_FOR_EACH_GROUP = 100  # simulated groups, which leaves an error of a tenth of a posterior sd
_MIN_GROUPS, _MAX_GROUPS, _PILOT, _MIN_FOR_SLOPE = 30_000, 4_000_000, 100_000, 15_000
MANY_GROUPS = 300  # from here on, the third order is lost in the noise
_MAX_ROUNDS = 8
_NUDGE = 0.2  # of the sd that one group would leave, to measure H


@dataclass(frozen=True)
class Pool:
    """One data set's groups, in float64 but for `phi`.

    Attributes:
        phi: `(R, rank)`, for each group.
        psi: `(n, d) -> (n, rank)`, differentiable.
        log_prior: Of theta.
        spread: `(d,)`, the prior's scale.
        simulate: `(rng, theta (d,), count)` -> chunks of phi for about that many fresh groups.
    """

    phi: Tensor
    psi: Callable[[Tensor], Tensor]
    log_prior: Function
    spread: Tensor
    simulate: Callable[[Generator, Tensor, int], Iterator[Tensor]]


@dataclass(frozen=True)
class Recentred:
    """The corrected log likelihood, valid near `loc`; and the posterior's rough Cholesky factor."""

    log_likelihood: Function
    loc: Tensor
    scale: Tensor
    settled: bool
    outlier_p: float


def recentre(rng: Generator, pool: Pool, start: Tensor) -> Recentred | None:
    """Move from `start (d,)` until a step is lost in the noise. `None` if nothing could be simulated."""
    count = len(pool.phi)
    wanted = min(max(_FOR_EACH_GROUP * count, _MIN_GROUPS), _MAX_GROUPS)
    size, result = min(wanted, _PILOT), None
    for _ in range(_MAX_ROUNDS):
        if (found := _round(rng, pool, start, size)) is None:
            break
        result, step = found
        # The last centre was itself off by a pilot's noise.
        is_near = step < 3 + 3 * math.sqrt(count / _PILOT)
        if is_near and size == wanted:
            return result
        size = wanted if is_near else min(wanted, _PILOT)
        start = start + (result.loc - start).clamp(-pool.spread, pool.spread)
    return result and Recentred(result.log_likelihood, result.loc, result.scale, False, result.outlier_p)


def _round(rng: Generator, pool: Pool, centre: Tensor, size: int) -> tuple[Recentred, float] | None:
    """The correction from `size` groups at `centre`, and how many posterior sds it moves from there."""
    count, dim = len(pool.phi), len(centre)
    mean, sample, drawn = _mean(rng, pool, centre, size)
    if drawn < size / 2:
        return None
    with torch.enable_grad():
        gradient = torch.autograd.functional.jacobian(lambda theta: pool.psi(theta[None])[0], centre)
    covariance, prior_precision = sample.T.cov(), pool.spread.pow(-2).diag()
    variance = gradient.T @ covariance @ gradient + 1e-9 * prior_precision
    nudges = _NUDGE * torch.linalg.cholesky(torch.linalg.inv(variance + _NUDGE**2 * prior_precision))
    rises = [_rise(rng, pool, centre, nudge, max(size // (8 * dim), _MIN_FOR_SLOPE)) for nudge in nudges.T]
    slope = gradient.T @ torch.stack(rises, 1) @ torch.linalg.inv(nudges)
    if not (slope.isfinite().all() and mean.isfinite().all()):
        return None

    # The simulations' own noise makes the data worth a little less.
    worth, origin = 1 / (1 / count + 1 / drawn), pool.psi(centre[None])
    observed = pool.phi.mean(0, dtype=torch.float64)
    bend = torch.linalg.solve(variance, slope)
    turn = gradient @ (bend - torch.eye(dim).to(bend))

    def log_likelihood(theta: Tensor) -> Tensor:
        change, move = pool.psi(theta) - origin, theta - centre
        if count < MANY_GROUPS:  # a wide posterior keeps the network's shape, and loses only the bias
            return count * (change @ observed - move @ (mean @ gradient))
        change = change + move @ turn.T
        return worth * (change @ (observed - mean) - ((change @ covariance) * change).sum(1) / 2)

    def evaluate(points: Tensor) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            theta = points[0].detach().requires_grad_()
            height = log_likelihood(theta) + pool.log_prior(theta)
            return height.detach()[None], torch.autograd.grad(height.sum(), theta)[0][None]

    claimed, confirmed = (
        torch.linalg.cholesky(torch.linalg.inv(worth * information + prior_precision))
        for information in (variance, slope.T @ bend)
    )
    fit = fit_gaussian(evaluate, centre[None], confirmed[None], 4)
    loc, scale = fit.loc[0], fit.scale[0]
    # Where the network claims information that simulations do not confirm, its shape cannot be trusted.
    gap = torch.linalg.svdvals(torch.linalg.solve(confirmed, claimed)).log().abs().max()
    is_sound = (
        bool(gap <= math.log(CRITERIA.max_claimed_sd_ratio))
        and count / drawn <= CRITERIA.max_recentring_noise**2
    )
    step = float(torch.linalg.solve(scale, loc - centre).abs().max())
    return Recentred(log_likelihood, loc, scale, is_sound, _outlier_p(pool.phi, sample, gradient)), step


def _mean(rng: Generator, pool: Pool, theta: Tensor, size: int) -> tuple[Tensor, Tensor, int]:
    """The mean of phi over fresh groups, some of them, and their number."""
    total, kept, drawn = theta.new_zeros(pool.phi.shape[1]), [pool.phi[:0]], 0
    for phi in pool.simulate(rng, theta, size):
        kept += [phi] if drawn < _PILOT else []
        total, drawn = total + phi.sum(0, dtype=torch.float64), drawn + len(phi)
    return total / drawn, torch.cat(kept).double(), drawn


def _rise(rng: Generator, pool: Pool, centre: Tensor, nudge: Tensor, size: int) -> Tensor:
    """A central difference of the mean of phi. Both sides share their random numbers."""
    seed = draw_seed(rng)
    means = [_mean(generator(seed, rng.device), pool, centre + step, size)[0] for step in (nudge, -nudge)]
    return (means[0] - means[1]) / 2


def _outlier_p(phi: Tensor, sample: Tensor, gradient: Tensor) -> float:
    """A bound on the p-value of the data's features among simulated groups', by Bernstein's inequality.

    What a change of theta could explain is regressed out first.
    """
    mean, sd = sample.mean(0), sample.std(0).clamp_min(1e-12)

    def split(rows: Tensor) -> tuple[Tensor, Tensor]:
        centred = rows.double() - mean
        return (centred / sd).tanh(), centred @ gradient

    bounded, scores = split(sample)
    level = bounded.mean(0)
    explained = torch.linalg.pinv(scores.T @ scores, hermitian=True) @ (scores.T @ bounded)
    residual = bounded - level - scores @ explained
    parts = (split(rows) for rows in phi.split(_PILOT))
    gap = (torch.stack([(b - level - s @ explained).sum(0) for b, s in parts]).sum(0) / len(phi)).abs()
    worth = 1 / (1 / len(phi) + 1 / len(sample))
    exponent = worth * gap.square() / (2 * residual.var(0) + 2 / 3 * residual.abs().amax(0) * gap + 1e-12)
    return min(1.0, 2 * len(gap) * math.exp(-float(exponent.max())))
