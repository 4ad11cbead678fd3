"""The densities of data sets that cannot share a run of the model, each with a trace of its own."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Self

import torch
from torch import Generator, Tensor

from pyro_amortize.density.joint import JointDensity
from pyro_amortize.program.layout import take
from pyro_amortize.samplers.interfaces import LogDensity


def traceable(joint: JointDensity) -> LogDensity:
    """`joint` in a form that repays hundreds of gradients for each data set."""
    return joint if joint.program.evaluation.batches(joint.data) else SeparateDensity(joint)


class SeparateDensity(LogDensity):
    """For a model that reads its arguments' values, as `int(group.max()) + 1` does.

    Neighbouring simulations on the same arguments still share a `JointDensity`, which is one of `members`.
    """

    dim, is_differentiable = 0, True

    def __init__(self, joint: JointDensity) -> None:
        data, device = joint.data, joint.program.model.device
        is_first = torch.full((len(data),), data.origins is not None or data.separate, device=device)
        is_first[0] = True
        for leaf in data.leaves.values():
            rows = leaf.reshape(len(data), -1)
            is_first[1:] |= (rows[1:] != rows[:-1]).any(1)
        self.starts, self.members = is_first.nonzero()[:, 0].tolist(), []
        for start, end in zip(self.starts, [*self.starts[1:], len(data)], strict=True):
            own = data[start:end]
            if len(own) > 1:
                own = replace(own, call=own.call.replace(take(own.leaves, 0)), leaves={})
            self.members.append(JointDensity(joint.program, own, joint.compile))
        self.owner, self.rows = is_first.cumsum(0) - 1, torch.arange(len(data), device=device)
        self.joint, self.dim, self.is_differentiable = joint, joint.dim, joint.is_differentiable

    def __len__(self) -> int:
        return len(self.rows)

    def __call__(self, z: Tensor) -> Tensor:
        return self._each(z, lambda member, points: (member(points),))[0]

    def value_and_grad(self, z: Tensor) -> tuple[Tensor, Tensor]:
        value, gradient = self._each(z, JointDensity.value_and_grad)
        return value, gradient

    def select(self, rows: Tensor) -> Self:
        selected = copy.copy(self)
        selected.rows = self.rows[rows]
        return selected

    def dispersed(self, rng: Generator, n: int) -> Tensor:
        return self.joint.select(self.rows).dispersed(rng, n)

    def expect(self, calls: int, points: int, gradient: bool = True) -> None:
        for member in self.members:
            member.expect(calls, points // len(self.members), gradient)

    def cost(self, points: int) -> float:
        count = len(self.owner[self.rows].unique())
        return count * self.members[0].cost(points // count)

    def _each(self, z: Tensor, call: Callable[[JointDensity, Tensor], tuple[Tensor, ...]]) -> list[Tensor]:
        owners, counts = (x.tolist() for x in self.owner[self.rows].unique_consecutive(return_counts=True))
        parts = []
        for owner, rows, points in zip(owners, self.rows.split(counts), z.split(counts), strict=True):
            if len(member := self.members[owner]) > 1:
                parts.append(call(member.select(rows - self.starts[owner]), points))
            else:
                outputs = call(member, points.flatten(0, 1)[None])
                parts.append(tuple(output[0].unflatten(0, points.shape[:2]) for output in outputs))
        return [torch.cat(outputs) for outputs in zip(*parts, strict=True)]
