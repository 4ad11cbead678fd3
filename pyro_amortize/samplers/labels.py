"""Sampling one labelling of a posterior whose labels can be permuted, in place of all K! of them."""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Generator, Tensor

from pyro_amortize.samplers.interfaces import Labels
from pyro_amortize.samplers.result import Result
from pyro_amortize.samplers.tensors import gather_rows, spaced

_SHARPNESS = 3.0  # of the preference for one order, for each sd between two labels
_DIRECTIONS, _COMPARED = 64, 64


@dataclass(frozen=True)
class Ordering:
    """The `LogWeight` `K! w(z)`, where w is near 1 if the labels' scores ascend, and near 0 if not.

    w is the probability of that order under Plackett and Luce's model, so it sums to 1 over the permutations.
    Hence the evidence is that of p, and draws that are `shuffled` follow p exactly.

    Attributes:
        direction: `(B, m)`. A label's score is its coordinates times this.
    """

    labels: Labels
    coordinates: Tensor
    direction: Tensor

    @classmethod
    def at(cls, rng: Generator, labels: Labels, loc: Tensor, sd: Tensor) -> Self:
        """Score along the coordinate, or random direction, that best parts the labels in a mode `(B, d)`."""
        coordinates = labels.coordinates
        sd = sd[:, coordinates].amax(2).clamp_min(1e-12)
        directions = torch.cat(
            [torch.eye(sd.shape[1]).to(sd), sd.new_empty(_DIRECTIONS, sd.shape[1]).normal_(generator=rng)]
        )
        directions = directions / directions.norm(dim=1, keepdim=True) / sd[:, None]
        gaps = (directions @ loc[:, coordinates]).sort(2).values.diff().clamp_max(8).log().sum(2)
        return cls(
            labels, coordinates, _SHARPNESS * gather_rows(directions, gaps.argmax(1, keepdim=True))[:, 0]
        )

    def __call__(self, z: Tensor) -> Tensor:
        scores = self._scores(z).nan_to_num(0.0, 0.0, 0.0)
        return math.lgamma(scores.shape[2] + 1) + (scores - scores.logcumsumexp(2)).sum(2)

    def select(self, rows: Tensor) -> Self:
        return replace(self, labels=self.labels.select(rows), direction=self.direction[rows])

    def sorted(self, z: Tensor) -> Tensor:
        """Points `(B, n, d)`, relabelled so that their scores ascend."""
        moved = self.labels.permuted(z, self._scores(z).argsort(2))
        return moved.where(moved.isfinite().all(2, keepdim=True), z)

    def shuffled(self, rng: Generator, result: Result) -> Result:
        """The draws relabelled at random, which must leave the density as it is."""
        draws, is_symmetric = shuffled(rng, self.labels, result.draws)
        result.require(is_symmetric, "labels")
        return replace(result, draws=draws)

    def _scores(self, z: Tensor) -> Tensor:
        return (self.direction[:, None, :, None] * z[..., self.coordinates]).sum(2)


def shuffled(rng: Generator, labels: Labels, z: Tensor) -> tuple[Tensor, Tensor]:
    """Points `(B, n, d)` relabelled at random, and whether that leaves each data set's density as it is."""
    order = z.new_empty(*z.shape[:2], labels.coordinates.shape[1]).uniform_(generator=rng).argsort(2)
    return labels.permuted(z, order), labels.is_symmetric(spaced(z, _COMPARED), spaced(order, _COMPARED))
