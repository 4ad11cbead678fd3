"""Counting the work that is done on a density, and ending it at a deadline."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from pyro_amortize.base import Budget, Centring, Labels, LogDensity
from pyro_amortize.samplers.tensors import take


class OutOfTimeError(Exception):
    """The budget's deadline has passed."""


def point_cost(target: LogDensity) -> float:
    """The work of one more point in a call."""
    return (target.cost(1025 * len(target)) - target.cost(len(target))) / (1024 * len(target))


def is_slow(target: LogDensity, limit: float = 1e-3) -> bool:
    """Whether points are so dear that they must be rationed, as when each is a run of the model."""
    return point_cost(target) > limit


class Meter:
    """The accounts of `count` data sets. `tick` is called at every evaluation.

    Attributes:
        work: `(count,)`, on the CPU. The data sets of a call share its cost.
        highest: Under a deadline, each data set's best points so far and their log density.
    """

    def __init__(self, count: int, budget: Budget, tick: Callable[[], object]) -> None:
        self.work, self.budget, self.tick = torch.zeros(count, device="cpu"), budget, tick
        self.highest: tuple[Tensor, Tensor] | None = None

    def charge(self, rows: Tensor, work: float) -> None:
        self.tick()
        if self.highest is not None and self.budget.seconds_left < 0:
            raise OutOfTimeError
        self.work.index_add_(0, rows, torch.ones_like(rows, dtype=self.work.dtype), alpha=work / len(rows))

    def record(self, rows: Tensor, z: Tensor, log_p: Tensor, kept: int = 64) -> None:
        if self.budget.deadline is None:
            return
        if self.highest is None:
            points = z.new_zeros(len(self.work), kept, z.shape[2])
            self.highest = points, torch.full_like(points[..., 0], -math.inf)
        points, heights = self.highest
        heights[rows], best = torch.cat([heights[rows], log_p], 1).topk(kept)
        points[rows] = take(torch.cat([points[rows], z], 1), best)


@dataclass(frozen=True)
class Metered(LogDensity):
    """`target`, charged to these `rows` of a meter. `is_original` is false in other coordinates."""

    target: LogDensity
    meter: Meter
    rows: Tensor
    is_original: bool = True

    def __call__(self, z: Tensor) -> Tensor:
        self.meter.charge(self.rows, self.cost(z.shape[0] * z.shape[1]) / (1 + self.is_differentiable))
        return self._recorded(z, self.target(z))

    def value_and_grad(self, z: Tensor) -> tuple[Tensor, Tensor]:
        self.meter.charge(self.rows, self.cost(z.shape[0] * z.shape[1]))
        log_p, gradient = self.target.value_and_grad(z)
        return self._recorded(z, log_p), gradient

    def _recorded(self, z: Tensor, log_p: Tensor) -> Tensor:
        if self.is_original:
            self.meter.record(self.rows, z, log_p)
        return log_p

    def select(self, rows: Tensor) -> Self:
        return replace(self, target=self.target.select(rows), rows=self.rows[rows.cpu()])

    @property
    def centring(self) -> Centring | None:
        centring = self.target.centring
        return None if centring is None else _MeteredCentring(centring, self)

    @property
    def labels(self) -> Labels | None:
        return self.target.labels

    @property
    def dim(self) -> int:
        return self.target.dim

    @property
    def is_differentiable(self) -> bool:
        return self.target.is_differentiable

    @property
    def global_size(self) -> int:
        return self.target.global_size

    @property
    def group_size(self) -> int:
        return self.target.group_size

    def __len__(self) -> int:
        return len(self.rows)

    def dispersed(self, n: int) -> Tensor:
        return self.target.dispersed(n)

    def cost(self, points: int) -> float:
        return self.target.cost(points)

    def expect(self, calls: int, points: int, gradient: bool = True) -> None:
        self.target.expect(calls, points, gradient)

    def rounded(self, z: Tensor) -> Tensor:
        return self.target.rounded(z)


@dataclass(frozen=True)
class _MeteredCentring:
    centring: Centring
    owner: Metered

    def location_scale(self, z: Tensor) -> tuple[Tensor, Tensor]:
        return self.centring.location_scale(z)

    def density(self, weights: Tensor) -> LogDensity:
        return replace(self.owner, target=self.centring.density(weights), is_original=False)

    def to_original(self, u: Tensor, weights: Tensor) -> Tensor:
        return self.centring.to_original(u, weights)
