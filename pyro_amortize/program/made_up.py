"""Made-up arguments and values, on which a model can be run without the user's data."""

import math
from contextlib import suppress
from typing import Any, NamedTuple

import pyro.distributions as dist
import torch
from torch import Tensor

from pyro_amortize.program import supports
from pyro_amortize.program.execution import Instance, RunHandler, Values, Visit
from pyro_amortize.program.probing import is_whole
from pyro_amortize.program.program import Program
from pyro_amortize.program.sketches import wave

EXAMPLE, SCALED = "example", "scaled"  # the trials on the example's own arrays, and on arrays of their range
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
    SCALED: Pattern(4.0, 2.0),
    "low": Pattern(1.0, 0.3, tail=-2.5),
    "high": Pattern(1.0, 0.3, tail=2.5),
}


class MadeUp(RunHandler):
    """Gives every site that is not `held` a fixed pattern of values inside its support."""

    def __init__(
        self,
        instance: Instance,
        program: Program,
        shapes: dict[str, list[int]],
        pattern: Pattern,
        held: Values,
        counts_all: bool,
    ) -> None:
        super().__init__(instance, held)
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
        value = self._value(visit, visit.base.batch_shape + visit.base.event_shape, dtype)
        return self.given.get(name, value)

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


def argument(
    shape: list[int], like: Tensor, labels: tuple[int, int] | None, is_mask: bool, signed: bool
) -> Tensor:
    """`labels` are the number of groups that it indexes, and the first index."""
    steps = torch.arange(math.prod(shape)).reshape(shape)
    if labels:
        return (steps % labels[0] + labels[1]).to(like)
    if is_mask or not like.is_floating_point():
        return (steps % 3 > 0 if signed else steps >= 0).to(like)
    return (2 * wave(shape, -1.0) if signed else 0.25 + 0.5 * (steps + 1) / steps.numel()).to(like)


def coarse_range(array: Tensor) -> list[Any]:
    """The first digits of the least and the greatest value, and whether all are whole numbers."""
    values = array.detach().double().nan_to_num(0, 0, 0)
    ends = (f"{float(end):.12e}".split("e") for end in (values.min(), values.max()))
    return [*(float(f"{digits.split('.')[0]}e{power}") for digits, power in ends), is_whole(values)]


def scaled_argument(shape: list[int], like: Tensor, least: float, most: float, whole: bool) -> Tensor:
    """Rising values, as times are. A square matrix of reals is positive definite, as a covariance is."""
    if len(shape) > 1 and shape[-1] == shape[-2] and not whole:
        steps = torch.arange(shape[-1], dtype=torch.float64)
        return (abs(most) * 0.5 ** (steps[:, None] - steps).abs()).expand(shape).to(like, copy=True)
    values = torch.linspace(least, most, math.prod(shape), dtype=torch.float64).reshape(shape)
    return (values.round() if whole else values).to(like)
