"""A model's densities on made-up arguments, by which a later change of the model is noticed."""

import math
import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pyro_amortize.program import supports
from pyro_amortize.program.execution import Instance, Kind, Run, Visit
from pyro_amortize.program.layout import Site
from pyro_amortize.program.probing import density_or_stand_in
from pyro_amortize.program.program import Program
from pyro_amortize.randomness import seeded

PHASES = (0.0, 2.0)


@dataclass
class Fingerprint:
    """It holds shapes, the scalar arguments and a few sums, and nothing of the example's arrays."""

    arrays: dict[str, list[int]]
    numbers: dict[str, Any]
    observed: dict[str, list[int]]
    sums: dict[str, list[float]]

    @classmethod
    def of(cls, program: Program) -> "Fingerprint":
        example, structure = program.example, program.structure
        fingerprint = cls(
            {name: list(array.shape) for name, array in example.call.arrays.items()},
            {
                name: number.item() if hasattr(number, "item") else number
                for name, number in example.call.numbers.items()
                if name not in structure.data
            },
            {name: list(value.shape[1:]) for name, value in example.observed.items()},
            {},
        )
        fingerprint.sums = fingerprint._measure(program)
        return fingerprint

    def changed_sites(self, program: Program) -> list[str]:
        now = self._measure(program)
        return [
            name
            for name in self.sums
            if name in now
            and not all(
                math.isclose(a, b, rel_tol=1e-4, abs_tol=1e-4)
                for a, b in zip(self.sums[name], now[name], strict=True)
            )
        ]

    def _measure(self, program: Program) -> dict[str, list[float]]:
        """Empty if the model does not run on the made-up arguments."""
        call = program.example.call
        sums: dict[str, list[float]] = {}
        labels = {name: (a.length, first) for a in program.structure.axes for name, first in a.labels.items()}
        leaves = {name: value for name, value in self.numbers.items() if name in call.numbers}
        for name in self.arrays.keys() & call.arrays.keys():
            leaves[name] = _argument(
                self.arrays[name], call.arrays[name], labels.get(name), name in program.structure.gaps
            )
        instance = Instance(program.model, program.structure, call, leaves)
        try:
            with (
                seeded(0),
                torch.no_grad(),
                program.model.isolated(),
                warnings.catch_warnings(action="ignore"),
            ):
                for phase in PHASES:
                    for name, visit in instance.run_with(
                        _MadeUp(instance, program.example.layout.sites, self.observed, phase)
                    ).items():
                        if visit.kind is not Kind.DETERMINISTIC:
                            term = density_or_stand_in(visit).double().nan_to_num(0, 0, 0)
                            sums[name] = [*sums.get(name, []), float(term.sum())]
        except Exception:
            return {}
        return sums


class _MadeUp(Run):
    """Gives every site a fixed pattern of values inside its support."""

    def __init__(
        self, instance: Instance, sites: dict[str, Site], shapes: dict[str, list[int]], phase: float
    ) -> None:
        super().__init__(instance, {})
        self.sites, self.shapes, self.phase = sites, shapes, phase

    def observe(self, name: str, visit: Visit) -> Tensor:
        like = visit.base.sample() if visit.argument is None else visit.argument
        return self._value(visit, torch.Size(self.shapes.get(name, like.shape)), like.dtype)

    def choose(self, name: str, visit: Visit, msg: Any) -> Tensor:
        dtype = self.sites[name].dtype if name in self.sites else torch.long
        return self._value(visit, visit.base.batch_shape + visit.base.event_shape, dtype)

    def _value(self, visit: Visit, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        try:
            free = _pattern(supports.free_shape(visit.support, shape), self.phase + len(self.visits))
        except NotImplementedError:  # counts with a fixed total, and the like
            return torch.ones(shape, dtype=dtype)
        return supports.constrain(visit.support, free)[0].to(dtype)


def _pattern(shape: Any, phase: float) -> Tensor:
    return (1.7 * torch.arange(math.prod(shape), dtype=torch.float64) + phase).sin().reshape(shape)


def _argument(shape: list[int], like: Tensor, labels: tuple[int, int] | None, is_mask: bool) -> Tensor:
    steps = torch.arange(math.prod(shape)).reshape(shape)
    if labels:
        return (steps % labels[0] + labels[1]).to(like)
    return (
        0.25 + 0.5 * (steps + 1) / steps.numel()
        if like.is_floating_point() and not is_mask
        else steps * 0 + 1
    ).to(like)
