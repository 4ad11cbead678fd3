"""Mixtures of Student-t distributions, adapted to a target as importance proposals."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .gaussian import keep_finite
from .importance import importance_sample
from .problem import Checked, Target, density, or_impossible, take

# These proposals never saw the model's simulations, so they must fit well to be believed: a poor one can
# miss the neck of a funnel and still show a low k-hat.
LEAST_EFFICIENCY = 0.25


class Mixture(NamedTuple):
    """`loc (b, K, d)`, Cholesky factors `scale (b, K, d, d)`, and `weight (b, K)`, zero for unused places."""

    loc: Tensor
    scale: Tensor
    weight: Tensor

    @property
    def freedom(self) -> float:
        """Degrees of freedom that keep the efficiency for a Gaussian target alike in all dimensions."""
        return 5 + self.loc.shape[-1] / 2

    @property
    def is_resolved(self) -> Tensor:
        """`(b, K)`: whether floats can tell a component's draws apart in every direction.

        Deep in a funnel they round to equal values, whose density is huge, so the neck seems to hold mass.
        """
        rounding = torch.finfo(self.loc.dtype).eps * (self.loc.abs() + self.scale.norm(dim=-1))
        return (self.scale.diagonal(dim1=-2, dim2=-1) > 4 * rounding).all(-1)

    def select(self, places: Tensor) -> "Mixture":
        return Mixture(self.loc[places], self.scale[places], self.weight[places])

    def draw_each(self, count: int) -> tuple[Tensor, Tensor]:
        """Draws `(b, K, count, d)` from each component, with their log density under it."""
        noise = self._noise((*self.weight.shape, count))
        return self.loc[:, :, None] + noise @ self.scale.mT, self._log_student(noise.square().sum(-1))

    def draw(self, count: int) -> tuple[Tensor, Tensor]:
        """Draws `(b, count, d)`, and their joint log density with each component, `(b, K, count)`."""
        noise = self._noise((len(self.loc), 1, count))
        z = self.loc[:, :, None] + noise @ self.scale.mT
        chosen = torch.multinomial(self.weight, count, replacement=True)
        z = z.take_along_dim(chosen[:, None, :, None], 1)[:, 0]
        return z, self._log_student(self.whiten(z).square().sum(-1)) + self.weight.log()[..., None]

    def whiten(self, z: Tensor) -> Tensor:
        """`z (b, n, d)` in each component's own coordinates: `(b, K, n, d)`."""
        offsets = z[:, None] - self.loc[:, :, None]
        return torch.linalg.solve_triangular(self.scale, offsets.mT, upper=False).mT

    def _noise(self, shape: tuple[int, ...]) -> Tensor:
        half = self.loc.new_tensor(self.freedom / 2)
        precision = torch.distributions.Gamma(half, half).sample((*shape, 1))
        return self.loc.new_empty((*shape, self.loc.shape[-1])).normal_() * precision.rsqrt()

    def _log_student(self, squares: Tensor) -> Tensor:
        dim, freedom = self.loc.shape[-1], self.freedom
        power = (freedom + dim) / 2
        constant = math.lgamma(power) - math.lgamma(freedom / 2) - dim / 2 * math.log(freedom * math.pi)
        log_volume = self.scale.diagonal(dim1=-2, dim2=-1).log().sum(-1, keepdim=True)
        return constant - log_volume - power * (squares / freedom).log1p()


def fit_clouds(clouds: Tensor) -> Mixture:
    """One component for each cloud of draws in `(b, K, n, d)`. Any cloud gives a usable component."""
    count, dim = clouds.shape[2:]
    finite = clouds.isfinite().all(-1, keepdim=True)
    points, size = clouds.double().where(finite, 0.0), finite.sum(2, keepdim=True).clamp_min(1)
    mean = points.sum(2, keepdim=True) / size
    centred = (points - mean) * finite
    covariance = centred.mT @ centred / size
    covariance.diagonal(dim1=-2, dim2=-1).mul_(1 + (1e-9 if count > 4 * dim else dim / count))
    factor, failed = torch.linalg.cholesky_ex(covariance)
    factor = factor.masked_fill(failed[..., None, None] != 0, math.nan).to(clouds.dtype)
    loc = mean[:, :, 0].to(clouds.dtype)
    loc, scale = keep_finite(torch.zeros_like(loc), torch.diag_embed(torch.full_like(loc, 0.1)), loc, factor)
    return Mixture(loc, scale, torch.full_like(loc[..., 0], 1 / loc.shape[1]))


def adapt(target: Target, rows: Tensor, mixture: Mixture, rounds: int) -> Mixture:
    """Match each component to the moments of its share of the target.

    This is mixture population Monte Carlo (Cappé et al. 2008), with truncated weights (Ionides 2008).
    Every component keeps some weight, so that a mode which is fitted badly at first is not lost.
    """
    dim = mixture.loc.shape[-1]
    count = 600 if target.slow else 1000 + 20 * dim + 250 * mixture.loc.shape[1]
    used = (mixture.weight > 0).to(mixture.weight.dtype)
    even = used / used.sum(1, keepdim=True)
    identity = torch.eye(dim, dtype=used.dtype, device=used.device)
    mixture, mass = mixture._replace(weight=even), even
    for _ in range(rounds):
        z, log_joint = mixture.draw(count)
        log_q = log_joint.logsumexp(1, keepdim=True)
        log_shares = or_impossible(density(target, z, rows)[:, None] + log_joint - 2 * log_q)
        mass = log_shares.logsumexp(2).softmax(1)
        mass = mass.where(mass.isfinite(), even)

        weights = log_shares.softmax(2).clamp_max(count**-0.5)[..., None]
        weights = weights / weights.sum(2, keepdim=True)
        effective = 1 / weights.square().sum(2, keepdim=True)
        white = mixture.whiten(z)
        mean = (weights * white).sum(2, keepdim=True)
        covariance = (weights * (white - mean)).mT @ (white - mean)
        trust = effective / (effective + 2 * dim)
        # A change no larger than its own sampling noise is not made (James and Stein 1961).
        change = covariance - identity
        signal = 1 - dim * (dim + 1) / (effective * change.square().sum((2, 3), keepdim=True))
        root = torch.linalg.cholesky_ex(identity + trust * signal.clamp_min(0) * change).L
        moved = mixture.loc + (trust * mean @ mixture.scale.mT)[:, :, 0]
        loc, scale = keep_finite(mixture.loc, mixture.scale, moved, mixture.scale @ root)
        mixture = Mixture(loc, scale, (mass + even) / 2)
    return mixture._replace(weight=0.9 * mass + 0.1 * even)


def sample_mixture(target: Target, rows: Tensor, mixture: Mixture, num_draws: int) -> Checked:
    """Importance sampling from `mixture`, which has one entry for each of the ascending `rows`."""

    def draw(chosen: Tensor, count: int) -> tuple[Tensor, Tensor]:
        z, log_joint = mixture.select(torch.searchsorted(rows, chosen)).draw(count)
        return z, log_joint.logsumexp(1)

    return importance_sample(target, draw, rows, num_draws, LEAST_EFFICIENCY)


def spread_over(mixture: Mixture, groups: int, count: int) -> Tensor:
    """Draws `(b, groups, count, d)`, the groups taking the components that are in use by turns."""
    used = mixture.weight > 0
    order = used.byte().argsort(dim=1, descending=True, stable=True)
    turns = order.gather(1, torch.arange(groups, device=used.device) % used.sum(1, keepdim=True))
    return Mixture(*(take(part, turns) for part in mixture)).draw_each(count)[0]
