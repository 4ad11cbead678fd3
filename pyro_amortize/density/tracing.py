"""When a density is traced, which backend runs it, and the check of both.

The model is recorded anew for each batch, which takes about as long as one batched run of it. So a graph is
never stale, whatever has happened to the model's code, its globals or the param store. Only what is made from
a recording is kept, under a hash of all its operations and constants.

It is recorded once the work that was done or announced would have paid for it, as in the ski-rental
problem. That count belongs to the batch, so a seed gives the same draws whatever ran before.
"""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

from pyro_amortize.density.backends import kernels_of
from pyro_amortize.density.graph.kernels import Function, Kernel
from pyro_amortize.density.graph.nodes import Builder, Level
from pyro_amortize.density.graph.recording import record
from pyro_amortize.program.checks import trial_points
from pyro_amortize.program.execution import Instance, Values
from pyro_amortize.program.layout import Datasets, take
from pyro_amortize.program.program import Program
from pyro_amortize.program.stand_ins import ArrayStandIn
from pyro_amortize.program.vmapping import BatchedOperations

Compile = bool | Literal["auto"]
# Of one data set at one point: its log density, or several tensors.
AtPoint = Callable[[Instance, Tensor, Values], Tensor | list[Tensor]]

logger = logging.getLogger(__name__)


class Trace:
    """A function's kernels for one batch of data sets, and for any selection from it.

    Args:
        extra: Further inputs of the function, with one row for each data set.
    """

    def __init__(self, function: AtPoint, program: Program, data: Datasets, extra: Values) -> None:
        self.function, self.program, self.call = function, program, data.call
        allowed = (program.evaluation.tensors & data.call.arrays.keys()) - data.call.foreign
        self.levels = {("leaf", name): Level.SHARED for name in sorted(allowed)}
        own = Level.DATA if len(data) > 1 else Level.SHARED
        if program.evaluation.batches(data):
            self.levels |= {("leaf", name): own for name in data.leaves}
        else:  # one data set, whose values the model may read
            self.call = data.own_call(0) if data.call.hidden else data.call
            self.call = self.call.replace(take(data.leaves, 0))
        self.levels |= {("observed", name): own for name in data.observed}
        self.levels |= {("weights", name): own for name in data.weights}
        self.levels |= {("extra", name): Level.DATA for name in extra}
        z = trial_points(program, data, 2)[0, 1]
        examples = [z, *(x[0] for x in self.inputs(data, extra))]
        with torch.no_grad(), program.model.isolated():
            graph = record(self._run, examples, [Level.POINT, *self.levels.values()], Builder(), True)
        self.kernels = kernels_of(graph)

    def inputs(self, data: Datasets, extra: Values) -> list[Tensor]:
        """Each with one row for each data set, or one in all."""
        sources: dict[str, Any] = {
            "leaf": data.leaf,
            "observed": data.observed.get,
            "weights": data.weights.get,
            "extra": extra.get,
        }
        return [
            sources[kind](name)[: None if level is Level.DATA else 1]
            for (kind, name), level in self.levels.items()
        ]

    def agrees(self, kernel: Kernel, data: Datasets, extra: Values, gradient: bool) -> bool:
        """Whether the kernel gives what a plain run does, on another data set at another point."""
        inputs = [x[[0, -1] if len(x) > 1 else [0]] for x in self.inputs(data, extra)]
        points = trial_points(self.program, data, 3)[:2]
        found = [x[-1, -1] for x in kernel.prepare(len(points), inputs)(points)]
        z = points[0, -1].clone()
        with torch.set_grad_enabled(gradient), self.program.model.isolated():
            expected = self._run(z.requires_grad_(gradient), *(x[-1].clone() for x in inputs))
            if gradient:
                expected += torch.autograd.grad(expected[0].requires_grad_(), z, materialize_grads=True)
        return _agree(found, [x.detach() for x in expected])

    def _run(self, z: Tensor, *inputs: Tensor) -> list[Tensor]:
        parts: dict[str, dict[str, Any]] = {"leaf": {}, "observed": {}, "weights": {}, "extra": {}}
        for (kind, name), x in zip(self.levels, inputs, strict=True):
            is_foreign = kind == "leaf" and name in self.call.foreign
            parts[kind][name] = ArrayStandIn(x) if is_foreign else x
        instance = Instance(
            self.program.model,
            self.program.structure,
            self.call,
            parts["leaf"],
            parts["observed"],
            parts["weights"],
        )
        with BatchedOperations(z.new_zeros(()), writable=False) as operations:
            found = self.function(instance, z, parts["extra"])
            return [operations.guarded(found)] if isinstance(found, Tensor) else found


@dataclass
class Tracer:
    """Counts the work on one batch, and gives a kernel once that has paid for it.

    Attributes:
        tracing_runs: What tracing costs, in batched runs of the model on a few points.
        obstacle: Why the model is run itself, and not its graph.
    """

    function: AtPoint
    program: Program
    data: Datasets
    extra: Values
    compile: Compile
    tracing_runs: float = 12.0

    def __post_init__(self) -> None:
        evaluation = self.program.evaluation
        self.obstacle = ""
        if evaluation.method != "vmap":
            self.obstacle = "the model reads a latent's value in Python, or vmap cannot batch it"
        elif not evaluation.batches(self.data) and len(self.data) > 1:
            self.obstacle = "the model reads the values of arguments that differ between the data sets"
        self.untried = set() if self.obstacle else {False, True}
        self.trace: Trace | None = None
        self.kernels: dict[bool, Kernel] = {}  # by whether it gives the gradient too
        self.eager_runs = 0.0

    def kernel(self, gradient: bool, eager_runs: float) -> Kernel | None:
        """The kernel for work that would otherwise cost so many batched runs, or None if it does not pay."""
        if gradient in self.untried:
            self.eager_runs += eager_runs
            if self.compile is True or self.eager_runs >= self.tracing_runs:
                self.untried.remove(gradient)
                try:
                    self.kernels[gradient] = self._verified(gradient)
                except Exception as error:  # if it is the model's own, the eager path raises it
                    logger.info("The density is not traced.", exc_info=True)
                    self.obstacle = f"it cannot be traced: {error}".partition("\n")[0]
        return self.kernels.get(gradient)

    def inputs(self, data: Datasets, extra: Values) -> list[Tensor]:
        """What the kernels read of a selection from the batch."""
        return self.trace.inputs(data, extra) if self.trace else []

    def _verified(self, gradient: bool) -> Kernel:
        self.trace = self.trace or Trace(self.function, self.program, self.data, self.extra)
        for kernel in self.trace.kernels.candidates(gradient, native=self.compile is not False):
            if self.trace.agrees(kernel, self.data, self.extra, gradient):
                return kernel
        raise ValueError("its graph does not compute what it does")


@dataclass(frozen=True)
class Traced:
    """A tracer's kernels with the data of a selection from its batch."""

    tracer: Tracer
    data: Datasets
    extra: Values
    prepared: dict[Kernel, Function] = field(default_factory=dict)

    def select(self, rows: Tensor) -> "Traced":
        prepared = {kernel: function.select(rows) for kernel, function in self.prepared.items()}
        return Traced(self.tracer, self.data[rows], take(self.extra, rows), prepared)

    def expect(self, calls: int, points: int, gradient: bool) -> Kernel | None:
        # A run of the model takes about as long in Python as its arithmetic on 100,000 site elements.
        runs = calls * (1 + 1e-5 * points * self.data.elements) * (2 if gradient else 1)
        return self.tracer.kernel(gradient, runs)

    def function(self, points: int, gradient: bool) -> Function | None:
        """For a call at so many points, or None if the model must be run itself."""
        if not (kernel := self.expect(int(points > 0), points, gradient)):
            return None
        if kernel not in self.prepared:
            try:
                self.prepared[kernel] = kernel.prepare(
                    len(self.data), self.tracer.inputs(self.data, self.extra)
                )
            except (RuntimeError, IndexError):  # a run of the model raises its own error
                return None
        return self.prepared[kernel]

    def __call__(self, z: Tensor, gradient: bool) -> list[Tensor] | None:
        """The outputs at `z` (B, n, d), or None."""
        if not (points := z.shape[0] * z.shape[1]) or not (function := self.function(points, gradient)):
            return None
        try:
            return [x.to(z.dtype) for x in function(z.to(self.data.layout.dtype))]
        except (
            RuntimeError,
            IndexError,
        ):  # a singular matrix, say: runs of the model find the points at fault
            return None


def backend_of(tracers: Sequence[Tracer]) -> str:
    """For the user: the slowest way in which these tracers' densities ran."""
    if obstacle := next((tracer.obstacle for tracer in tracers if tracer.obstacle), ""):
        return f"the model itself, because {obstacle}"
    backends = [kernel.backend for tracer in tracers for kernel in tracer.kernels.values()]
    return max(backends, key=len, default="the model itself, because a few runs of it were enough")


def _agree(found: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
    """Whether they are equal but for rounding. Where a log density is not finite, only it is compared."""
    for own, plain in zip(found, expected, strict=True):
        error, scale = (float(x.double().abs().max()) if x.numel() else 0.0 for x in (own - plain, plain))
        if not plain.dim() and not math.isfinite(scale):
            return not own.isfinite()
        if math.isfinite(scale) and not error <= 1e-3 + (1e-3 if plain.dim() else 1e-4) * scale:
            return False
    return True
