"""Mixtures of Student-t distributions, adapted to a target as importance proposals."""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Generator, Tensor

from pyro_amortize.criteria import CRITERIA
from pyro_amortize.internals import standard_gamma
from pyro_amortize.randomness import choices, uniform_like
from pyro_amortize.samplers.interfaces import Approximation
from pyro_amortize.samplers.laplace import keep_finite
from pyro_amortize.samplers.target import Target
from pyro_amortize.samplers.tensors import gather_rows, nonfinite_to_neg_inf


@dataclass(frozen=True)
class StudentMixture(Approximation):
    """A mixture of `K` multivariate Student-t distributions for each data set.

    Attributes:
        loc: `(B, K, d)`.
        scale: Cholesky factors `(B, K, d, d)`.
        weight: `(B, K)`, zero for the places that a data set does not use.
        wide_share: Of the draws that are stretched about their component's centre, for `defensive`.
    """

    loc: Tensor
    scale: Tensor
    weight: Tensor
    wide_share: float = 0.0

    @classmethod
    def fit(cls, draws: Tensor) -> Self:
        """One component for each set of draws in `(B, K, n, d)`. Any draws give a usable component."""
        count, dim = draws.shape[2:]
        finite = draws.isfinite().all(-1, keepdim=True)
        points, size = draws.double().where(finite, 0.0), finite.sum(2, keepdim=True).clamp_min(1)
        mean = points.sum(2, keepdim=True) / size
        centred = (points - mean) * finite
        covariance = centred.mT @ centred / size
        covariance.diagonal(dim1=-2, dim2=-1).mul_(1 + (1e-9 if count > 4 * dim else dim / count))
        factor, failed = torch.linalg.cholesky_ex(covariance)
        factor = factor.masked_fill(failed[..., None, None] != 0, math.nan).to(draws.dtype)
        loc = mean[:, :, 0].to(draws.dtype)
        loc, scale = keep_finite(torch.zeros_like(loc), torch.full_like(loc, 0.1).diag_embed(), loc, factor)
        return cls(loc, scale, torch.full_like(loc[..., 0], 1 / loc.shape[1]))

    @property
    def has_density(self) -> bool:
        return True

    @property
    def degrees_of_freedom(self) -> float:
        """These keep the efficiency for a Gaussian target alike in all dimensions."""
        return 5 + self.loc.shape[-1] / 2

    def __len__(self) -> int:
        return len(self.loc)

    def select(self, rows: Tensor) -> "StudentMixture":
        return StudentMixture(self.loc[rows], self.scale[rows], self.weight[rows], self.wide_share)

    def defensive(self) -> Self:
        return replace(self, wide_share=0.6 if self.wide_share else 0.1)

    def sample(self, rng: Generator, n: int) -> Tensor:
        return self._unwhiten(rng, self._noise(rng, (len(self), 1, n)))

    def sample_and_log_prob(self, rng: Generator, n: int) -> tuple[Tensor, Tensor]:
        z = self.sample(rng, n)
        return z, self.log_prob(z)

    def log_prob(self, z: Tensor) -> Tensor:
        return self.log_joint(self.whiten(z)).logsumexp(1)

    def log_joint(self, white: Tensor) -> Tensor:
        """The log density `(B, K, n)` of whitened points together with each component."""
        return self._log_student(white) + self.weight.log()[..., None]

    def sample_each(self, rng: Generator, n: int) -> tuple[Tensor, Tensor]:
        """Draws `(B, K, n, d)` from each component, with their log density under it."""
        noise = self._noise(rng, (*self.weight.shape, n))
        return self.loc[:, :, None] + noise @ self.scale.mT, self._log_student(noise)

    def components(self, index: Tensor) -> "StudentMixture":
        """The components `index (B, k)`, with their weights as they are."""
        return StudentMixture(
            gather_rows(self.loc, index), gather_rows(self.scale, index), gather_rows(self.weight, index)
        )

    def joined(self, other: "StudentMixture") -> "StudentMixture":
        """The components of both, with their weights as they are."""
        pairs = zip((self.loc, self.scale, self.weight), (other.loc, other.scale, other.weight), strict=True)
        loc, scale, weight = (torch.cat(pair, 1) for pair in pairs)
        return StudentMixture(loc, scale, weight)

    def whiten(self, z: Tensor) -> Tensor:
        """`z (B, n, d)` in each component's own coordinates: `(B, K, n, d)`."""
        offsets = z[:, None] - self.loc[:, :, None]
        return torch.linalg.solve_triangular(self.scale, offsets.mT, upper=False).mT

    def _unwhiten(self, rng: Generator, noise: Tensor) -> Tensor:
        z = self.loc[:, :, None] + noise @ self.scale.mT
        if z.shape[1] > 1:
            chosen = choices(rng, self.weight, z.shape[2])
            z = z.take_along_dim(chosen[:, None, :, None], 1)
        return z[:, 0]

    def _noise(self, rng: Generator, shape: tuple[int, ...]) -> Tensor:
        half = self.degrees_of_freedom / 2
        precision = standard_gamma(self.loc.new_full((*shape, 1), half), rng) / half
        if self.wide_share:
            precision = precision.where(
                uniform_like(rng, precision) > self.wide_share, precision / self._stretch**2
            )
        return self.loc.new_empty((*shape, self.loc.shape[-1])).normal_(generator=rng) * precision.rsqrt()

    @property
    def _stretch(self) -> float:
        return 1 + 4 / math.sqrt(self.loc.shape[-1])

    def _log_student(self, white: Tensor) -> Tensor:
        dim, freedom = self.loc.shape[-1], self.degrees_of_freedom
        power = (freedom + dim) / 2
        constant = math.lgamma(power) - math.lgamma(freedom / 2) - dim / 2 * math.log(freedom * math.pi)
        log_volume = self.scale.diagonal(dim1=-2, dim2=-1).log().sum(-1, keepdim=True)
        squares = white.square().sum(-1) / freedom
        log_q = -power * squares.log1p()
        if self.wide_share:
            wide = (
                math.log(self.wide_share / self._stretch**dim) - power * (squares / self._stretch**2).log1p()
            )
            log_q = wide.logaddexp(log_q + math.log1p(-self.wide_share))
        return constant - log_volume + log_q


def is_resolved(loc: Tensor, scale: Tensor) -> Tensor:
    """Whether floats can tell the draws of a normal with this Cholesky factor apart in every direction.

    Deep in a funnel they round to equal values, whose density is huge, so the neck seems to hold mass.
    """
    rounding = torch.finfo(loc.dtype).eps * (loc.abs() + scale.norm(dim=-1))
    return (scale.diagonal(dim1=-2, dim2=-1) > CRITERIA.min_floats_in_sd * rounding).all(-1)


def adapt(target: Target, mixture: StudentMixture, rounds: int, enough: float = 0.6) -> StudentMixture:
    """Match each component to the moments of its share of the target.

    This is mixture population Monte Carlo (Cappé et al. 2008, https://arxiv.org/abs/0710.4242), with
    truncated weights (Ionides 2008). Every component keeps some weight, so that a mode which is fitted badly
    at first is not lost. The `rounds` end early once nine in ten data sets have `enough` efficiency.
    """
    dim = target.dim
    count = 600 if target.is_slow else 1000 + 20 * dim + 250 * mixture.loc.shape[1]
    used = (mixture.weight > 0).to(mixture.weight.dtype)
    even = used / used.sum(1, keepdim=True)
    identity = torch.eye(dim, dtype=used.dtype, device=used.device)
    mixture, mass = replace(mixture, weight=even), even
    for _ in range(rounds):
        z = mixture.sample(target.rng, count)
        white = mixture.whiten(z)
        log_joint = mixture.log_joint(white)
        log_shares = nonfinite_to_neg_inf(
            target(z)[:, None] + log_joint - 2 * log_joint.logsumexp(1, keepdim=True)
        )
        mass = log_shares.logsumexp(2).softmax(1)
        mass = mass.where(mass.isfinite(), even)

        weights = log_shares.softmax(2).clamp_max(count**-0.5)[..., None]
        weights = weights / weights.sum(2, keepdim=True)
        effective = 1 / weights.square().sum(2, keepdim=True)
        mean = weights.mT @ white
        covariance = (weights * (white - mean)).mT @ (white - mean)
        trust = effective / (effective + 2 * dim)
        # A change no larger than its own sampling noise is not made (James and Stein 1961).
        change = covariance - identity
        signal = 1 - dim * (dim + 1) / (effective * change.square().sum((2, 3), keepdim=True))
        root = torch.linalg.cholesky_ex(identity + trust * signal.clamp_min(0) * change).L
        moved = mixture.loc + (trust * mean @ mixture.scale.mT)[:, :, 0]
        loc, scale = keep_finite(mixture.loc, mixture.scale, moved, mixture.scale @ root)
        mixture = StudentMixture(loc, scale, (mass + even) / 2)
        if (1 / (count * log_shares.logsumexp(1).softmax(1).square().sum(1))).quantile(0.1) > enough:
            break
    return replace(mixture, weight=0.9 * mass + 0.1 * even)
