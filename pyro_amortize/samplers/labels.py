"""Sampling one labelling of a posterior whose labels can be permuted, in place of all K! of them."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from pyro_amortize.base import Labels, LogDensity, Result
from pyro_amortize.samplers.mixture import StudentMixture
from pyro_amortize.samplers.tensors import spaced, take


@dataclass(frozen=True)
class Ordered(LogDensity):
    """`K! p(z) w(z)`, where w is near 1 if the labels' scores ascend, and near 0 if not.

    w is the probability of that order under Plackett and Luce's model, so it sums to 1 over the permutations.
    Hence the evidence is that of p, and draws that are `shuffled` follow p exactly.

    Attributes:
        direction: `(B, m)`. A label's score is its coordinates times this.
    """

    target: LogDensity
    symmetry: Labels
    coordinates: Tensor
    direction: Tensor

    @classmethod
    def at(cls, target: LogDensity, labels: Labels, mode: StudentMixture, sharpness: float = 3.0) -> Self:
        """Score along the coordinate, or random direction, that best parts the labels in the first `mode`."""
        coordinates = labels.coordinates
        sd = mode.scale[:, 0].norm(dim=-1)[:, coordinates].amax(2)
        directions = torch.cat([torch.eye(sd.shape[1]).to(sd), sd.new_empty(64, sd.shape[1]).normal_()])
        directions = directions / directions.norm(dim=1, keepdim=True) / sd[:, None]
        gaps = (directions @ mode.loc[:, 0, coordinates]).sort(2).values.diff().clamp_max(8).log().sum(2)
        return cls(
            target, labels, coordinates, sharpness * take(directions, gaps.argmax(1, keepdim=True))[:, 0]
        )

    def sorted(self, z: Tensor) -> Tensor:
        """Points `(B, n, d)`, relabelled so that their scores ascend."""
        moved = self.symmetry.permuted(z, self._scores(z).argsort(2))
        return moved.where(moved.isfinite().all(2, keepdim=True), z)

    def shuffle(self, result: Result) -> None:
        """Relabel the draws at random, and require that this leaves the density as it is."""
        z = result.draws
        order = z.new_empty(*z.shape[:2], self.coordinates.shape[1]).uniform_().argsort(2)
        is_symmetric = self.symmetry.is_symmetric(spaced(z, 64), spaced(order, 64))
        result.require(is_symmetric, "permuting the labels changes the density")
        result.draws, result.starts = self.symmetry.permuted(z, order), None

    def __call__(self, z: Tensor) -> Tensor:
        return self.target(z) + self._log_weight(z)

    def value_and_grad(self, z: Tensor) -> tuple[Tensor, Tensor]:
        log_p, gradient = self.target.value_and_grad(z)
        with torch.enable_grad():
            z = z.detach().requires_grad_()
            log_weight = self._log_weight(z)
            return log_p + log_weight.detach(), gradient + torch.autograd.grad(log_weight.sum(), z)[0]

    def _scores(self, z: Tensor) -> Tensor:
        return (self.direction[:, None, :, None] * z[..., self.coordinates]).sum(2)

    def _log_weight(self, z: Tensor) -> Tensor:
        scores = self._scores(z).nan_to_num(0.0, 0.0, 0.0)
        return math.lgamma(scores.shape[2] + 1) + (scores - scores.logcumsumexp(2)).sum(2)

    def select(self, rows: Tensor) -> Self:
        target = self.target.select(rows)
        assert target.labels is not None
        return type(self)(target, target.labels, self.coordinates, self.direction[rows])

    def dispersed(self, n: int) -> Tensor:
        return self.sorted(self.target.dispersed(n))

    @property
    def dim(self) -> int:
        return self.target.dim

    @property
    def is_differentiable(self) -> bool:
        return self.target.is_differentiable

    def __len__(self) -> int:
        return len(self.target)

    def cost(self, points: int) -> float:
        return self.target.cost(points)

    def expect(self, calls: int, points: int, gradient: bool = True) -> None:
        self.target.expect(calls, points, gradient)
