"""Diagnostics for many short chains, with one value for each data set and coordinate."""

from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Self

import torch
from torch import Tensor

from pyro_amortize.samplers.tensors import by_columns

_MAX_STRETCHES = 16
_SLOWEST = 64  # coordinates whose autocorrelations are computed at all lags


@dataclass(frozen=True)
class Moments:
    """Running sums from which nested R-hat follows, so that a long run need not be kept.

    Attributes:
        middle, width: `(B, 1, 1, 1, d)`, by which the values are standardised.
        stretches: For each stretch of time, its draws in one superchain and their sums `(3, B, superchains,
            d)`: of the values, their sizes and their squares.
    """

    middle: Tensor
    width: Tensor
    stretches: tuple[tuple[int, Tensor], ...] = ()

    @classmethod
    def about(cls, draws: Tensor) -> Self:
        """For values like `draws (B, n, d)`."""
        middle = draws.median(1, keepdim=True).values
        sizes = (draws - middle).abs()
        width = sizes.median(1, keepdim=True).values
        width = width.where(width > 0, sizes.mean(1, keepdim=True))
        return cls(middle[:, None, None], width.where(width > 0, 1.0)[:, None, None])

    def tamed(self, draws: Tensor) -> Tensor:
        """Of `(B, superchains, chains, n, d)`. As ranks would, this tames heavy tails, but with no sort."""
        standard = (draws.contiguous() - self.middle).div_(2 * self.width)
        for part in standard.view(-1).split(2**17):
            torch.copysign(part.abs().log1p_(), part, out=part)
        return standard

    def extended(self, draws: Tensor) -> Self:
        values = self.tamed(draws).flatten(2, 3)
        sums = torch.stack([values.sum(2), values.abs_().sum(2), values.square_().sum(2)])
        stretches = [*self.stretches, (values.shape[2], sums)]
        if len(stretches) > _MAX_STRETCHES:
            at = min(range(_MAX_STRETCHES), key=lambda i: stretches[i][0] + stretches[i + 1][0])
            (first, before), (second, after) = stretches[at : at + 2]
            stretches[at : at + 2] = [(first + second, before + after)]
        return replace(self, stretches=tuple(stretches))

    def select(self, rows: Tensor) -> Self:
        stretches = tuple((count, sums[:, rows]) for count, sums in self.stretches)
        return type(self)(self.middle[rows], self.width[rows], stretches)

    def r_hat(self) -> Tensor:
        """`(B, d)`: the worst over centres and spreads, between superchains and between the run's halves."""
        ends = list(accumulate(count for count, _ in self.stretches))
        half = min(range(len(ends) - 1), key=lambda i: abs(2 * ends[i] - ends[-1]))
        early, late = (
            sum(sums for _, sums in part) for part in (self.stretches[: half + 1], self.stretches[half + 1 :])
        )
        assert isinstance(early, Tensor) and isinstance(late, Tensor)
        halves = torch.stack([early.mean(2) / ends[half], late.mean(2) / (ends[-1] - ends[half])], 2)
        found = torch.cat(
            [nested_r_hat(means[:2], means[2]) for means in ((early + late) / ends[-1], halves)]
        )
        return found.amax(0).nan_to_num(torch.inf, torch.inf)


def nested_r_hat(means: Tensor, squares: Tensor) -> Tensor:
    """`sqrt(1 + B / W)` from each superchain's mean and mean square, `(..., superchains, d)`.

    B is the variance of the superchains' means and W the mean variance inside one. The chains of a
    superchain must share a start (Margossian et al. 2024, https://arxiv.org/abs/2110.13017).
    """
    between = (means - means.mean(-2, keepdim=True)).square().sum(-2) / (means.shape[-2] - 1)
    return (1 + between / (squares - means.square()).mean(-2).clamp_min(0)).sqrt()


def chain_ess(values: Tensor) -> Tensor:
    """The effective sample size of `values (B, chains, draws, d)`.

    The chains' autocorrelations about their common mean are summed in pairs while these stay positive (Geyer
    1992). Chains that stand apart stay correlated at all lags, so each then counts as one draw.
    """
    chains, draws = values.shape[1:3]
    spectrum = torch.fft.rfft((values - values.mean((1, 2), keepdim=True)).mT, 2 * draws)
    covariance = torch.fft.irfft(torch.view_as_real(spectrum).square().mean(1).sum(-1))[
        ..., : draws + draws % 2
    ]
    pairs = covariance.unflatten(2, (-1, 2)).sum(3) / covariance[..., :1]
    time = 2 * (pairs * (pairs > 0).cumprod(2)).sum(2) - 1
    return (chains * draws / time.clamp_min(1)).nan_to_num(0.0)


def least_ess(values: Tensor) -> Tensor:
    """As `chain_ess` where it is least, and infinity elsewhere, in time that is linear in the draws.

    The slowest coordinates are found by their correlation at lag 1, and by how far the chains' means lie
    apart.
    """
    if values.shape[3] <= _SLOWEST:
        return chain_ess(values)
    signs = by_columns(_slowness, values)
    slowest = signs.nan_to_num(2.0).topk(_SLOWEST // 2).indices.flatten(1)
    found = chain_ess(values.gather(3, slowest[:, None, None].expand(*values.shape[:3], -1)))
    return torch.full_like(signs[:, 0], torch.inf).scatter(1, slowest, found)


def _slowness(values: Tensor) -> Tensor:
    centred = values - values.mean((1, 2), keepdim=True)
    signs = (centred[:, :, 1:] * centred[:, :, :-1]).mean((1, 2)), centred.mean(2).square().mean(1)
    return torch.stack(signs, 1) / centred.square_().mean((1, 2))[:, None]
