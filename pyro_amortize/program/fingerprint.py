"""A model's densities at fixed inputs, by which a later change of the model is noticed."""

import math
import warnings
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import pyro.distributions as dist
import torch
from torch import Tensor

from pyro_amortize.program import supports
from pyro_amortize.program.calls import Call
from pyro_amortize.program.execution import Instance, Kind, Run, Visit
from pyro_amortize.program.model import Model
from pyro_amortize.program.probing import density_or_stand_in
from pyro_amortize.program.program import Program
from pyro_amortize.randomness import seeded

Sums = dict[str, list[float]]  # by site
EXAMPLE = "example"
MULTINOMIALS = (torch.distributions.Multinomial, dist.DirichletMultinomial)


class Pattern(NamedTuple):
    """The values that one trial gives to the sites: a wave, in unconstrained coordinates.

    Attributes:
        signed: Whether the made-up arguments take both signs.
        tail: If not zero, a site is moved this many of its distribution's sds from the mean. That reaches a
            threshold on the model's own scale.
    """

    phase: float
    amplitude: float
    signed: bool = False
    tail: float = 0.0


PATTERNS = {
    "positive": Pattern(0.0, 1.0),
    "signed": Pattern(2.0, 3.0, signed=True),
    EXAMPLE: Pattern(4.0, 2.0),
    "low": Pattern(1.0, 0.3, tail=-2.5),
    "high": Pattern(1.0, 0.3, tail=2.5),
}


@dataclass
class Fingerprint:
    """It holds shapes, the scalar arguments and a few sums, and none of the example's arrays.

    Attributes:
        arrays: The shapes of the example's arrays.
        numbers: Its scalar arguments.
        observed: The shapes of its observed sites.
        sums: What the first release measured, on positive arguments alone. Empty in later fingerprints.
        trials: The sums for each kind of argument on which the model ran.
        example: A hash of the example's arrays, whose trial can be repeated only while they are at hand.
    """

    arrays: dict[str, list[int]]
    numbers: dict[str, Any]
    observed: dict[str, list[int]]
    sums: Sums
    trials: dict[str, Sums] = field(default_factory=dict)
    example: str = ""

    @classmethod
    def of(cls, program: Program) -> "Fingerprint":
        call = program.example.call
        fingerprint = cls(
            {name: list(array.shape) for name, array in call.arrays.items()},
            {
                name: number.item() if hasattr(number, "item") else number
                for name, number in call.numbers.items()
                if name not in program.structure.data
            },
            {name: list(value.shape[1:]) for name, value in program.example.observed.items()},
            {},
            example=program.digest,
        )
        for trial in PATTERNS:
            if sums := fingerprint._trial(program, call, trial):
                again = fingerprint._trial(program, call, trial) if program.structure.no_density else sums
                # A site whose noise no seed controls is known by its name alone.
                fingerprint.trials[trial] = sums | {name: [] for name in _differing(sums, again)}
        return fingerprint

    def changed_sites(self, program: Program, call: Call | None = None) -> list[str]:
        """The sites that were added or removed, or whose density or support is no longer the same.

        The model is run as it is now, with the strings, `None`s and other objects of `call`. The values
        in the call's arrays, and its scalar covariates, do not count.
        """
        call = call or program.example.call
        if self.sums:
            return self._changed_since_version_1(program, call)
        changed: dict[str, None] = {}
        for trial, before in self.trials.items():
            if changed and PATTERNS[trial].tail:
                break  # one site's tail moves the sites after it, and would blame them too
            if trial != EXAMPLE or self.example == program.digest:
                changed |= dict.fromkeys(_differing(before, self._trial(program, call, trial)))
        return list(changed)

    def _trial(self, program: Program, call: Call, trial: str) -> Sums:
        with seeded(0, program.model.generators(call) if program.structure.no_density else []):
            visits = self._run(program, call, trial, PATTERNS[trial])
        return {
            name: [_total(terms), 0.0 if visit.kind is Kind.FACTOR else _total(visit.value)]
            for name, (visit, terms) in visits.items()
        }

    def _changed_since_version_1(self, program: Program, call: Call) -> list[str]:
        def measure(counts_all: bool) -> Sums:
            with seeded(0):
                runs = [
                    self._run(program, call, "positive", Pattern(phase, 1.0), counts_all)
                    for phase in (0.0, 2.0)
                ]
            return {name: [_total(run[name][1]) for run in runs] for name in runs[0] if name in runs[1]}

        # That release counted deterministic sites in the phase, and this model may have gained some.
        now = measure(True)
        if not now or not (changed := _differing(self.sums, now)):
            return []
        noisy = _differing(now, measure(True))
        return [
            name for name in min(changed, _differing(self.sums, measure(False)), key=len) if name not in noisy
        ]

    def _run(
        self, program: Program, call: Call, trial: str, pattern: Pattern, counts_all: bool = False
    ) -> dict[str, tuple[Visit, Tensor]]:
        """Each site with its pointwise density. Empty if the model does not run on these arguments."""
        model = Model(program.model.function, program.model.device)  # its own parameters start afresh
        instance = Instance(model, program.structure, call)
        try:
            with (
                torch.no_grad(),
                model.isolated(),
                warnings.catch_warnings(action="ignore"),
            ):
                instance = replace(instance, leaves=self._leaves(program, call, trial))
                visits = instance.run_with(_MadeUp(instance, program, self.observed, pattern, counts_all))
                return {
                    name: (visit, density_or_stand_in(visit))
                    for name, visit in visits.items()
                    if visit.kind is not Kind.DETERMINISTIC or (visit.is_scored and visit.log_prob().any())
                }
        except Exception:
            return {}

    def _leaves(self, program: Program, call: Call, trial: str) -> dict[str, Any]:
        structure, example = program.structure, program.example.call
        labels = {
            name: (axis.length, first) for axis in structure.axes for name, first in axis.labels.items()
        }
        read = {*structure.covariates, *(name for axis in structure.axes for name in axis.counts)}
        leaves = {name: value for name, value in self.numbers.items() if name in read}
        resized = {
            now: then
            for name in self.arrays.keys() & call.arrays.keys()
            for now, then in zip(call.arrays[name].shape, self.arrays[name], strict=False)
        }
        for name in [*call.arrays, *(name for name in call.numbers if name in self.arrays)]:
            like = call.leaf(name)
            if trial == EXAMPLE and name in example.arrays:
                leaves[name] = example.arrays[name].to(like.dtype, copy=True)
            else:
                shape = self.arrays.get(name, [resized.get(size, size) for size in like.shape])
                is_mask = name in structure.mask_arguments
                leaves[name] = _argument(shape, like, labels.get(name), is_mask, PATTERNS[trial].signed)
        return leaves


class _MadeUp(Run):
    """Gives every site a fixed pattern of values inside its support."""

    def __init__(
        self,
        instance: Instance,
        program: Program,
        shapes: dict[str, list[int]],
        pattern: Pattern,
        counts_all: bool,
    ) -> None:
        super().__init__(instance, {})
        self.sites, self.shapes = program.example.layout.sites, shapes
        self.pattern, self.counts_all = pattern, counts_all
        self.count = 0

    def observe(self, name: str, visit: Visit) -> Tensor:
        if name in self.shapes and name in self.sites and not self.counts_all:
            return self._value(visit, torch.Size(self.shapes[name]), self.sites[name].dtype)
        like = visit.base.sample() if visit.argument is None else visit.argument
        return self._value(visit, torch.Size(self.shapes.get(name, like.shape)), like.dtype)

    def choose(self, name: str, visit: Visit, msg: Any) -> Tensor:
        dtype = self.sites[name].dtype if name in self.sites else visit.base.sample().dtype
        return self._value(visit, visit.base.batch_shape + visit.base.event_shape, dtype)

    def _value(self, visit: Visit, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        self.count += 1
        phase = self.pattern.phase + (len(self.visits) if self.counts_all else self.count)
        if self.counts_all and isinstance(visit.base, MULTINOMIALS):  # as version 1 had it
            support = torch.distributions.constraints.integer_interval(None, visit.base.total_count)
            return supports.constrain(support, wave(shape, phase))[0].to(dtype)
        try:
            shape = supports.unconstrained_shape(visit.support, shape)
        except NotImplementedError:  # counts with a fixed total, and the like
            return torch.ones(shape, dtype=dtype)
        values = self.pattern.amplitude * wave(shape, phase)
        if self.pattern.tail:
            values = values + _tail(visit, self.pattern.tail)
        return supports.constrain(visit.support, values)[0].to(dtype)


def _tail(visit: Visit, sds: float) -> Tensor | float:
    """The unconstrained point so many sds from the mean of a continuous scalar site, or else zero."""
    support = visit.support
    with suppress(NotImplementedError, AttributeError):
        if not (support.is_discrete or support.event_dim):
            mean, sd = visit.base.mean.double(), visit.base.stddev.double()
            centre, upper = (supports.unconstrain(support, x, x.dtype) for x in (mean, mean + sd))
            is_real = all(end is None for end in supports.bounds(support))
            step = sd if is_real else (upper - centre).clamp_max(1)  # a heavy tail's sd overshoots
            return (centre + sds * step).nan_to_num(0, 0, 0)
    return 0.0


def wave(shape: Any, phase: float) -> Tensor:
    """A fixed pattern of values in [-1, 1], which needs no random numbers."""
    return (1.7 * torch.arange(math.prod(shape), dtype=torch.float64) + phase).sin().reshape(shape)


def _argument(
    shape: list[int], like: Tensor, labels: tuple[int, int] | None, is_mask: bool, signed: bool
) -> Tensor:
    steps = torch.arange(math.prod(shape)).reshape(shape)
    if labels:
        return (steps % labels[0] + labels[1]).to(like)
    if is_mask or not like.is_floating_point():
        return (steps % 3 > 0 if signed else steps >= 0).to(like)
    return (2 * wave(shape, -1.0) if signed else 0.25 + 0.5 * (steps + 1) / steps.numel()).to(like)


def _total(terms: Tensor) -> float:
    return float(terms.double().nan_to_num(0, 0, 0).sum())


def _differing(before: Sums, now: Sums) -> list[str]:
    return [
        name
        for name in before | now
        if name not in before
        or name not in now
        or not all(
            math.isclose(a, b, rel_tol=1e-4, abs_tol=1e-4)
            for a, b in zip(before[name], now[name], strict=False)
        )
    ]
