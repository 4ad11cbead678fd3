"""When a density is traced and when it is compiled, and the checks of both.

The model is recorded anew for each batch, which takes about as long as one batched run of it. So a graph is
never stale, whatever has happened to the model's code, its globals or the param store. Only what is made from
a recording is kept, under a hash of all its operations and constants.

Each step is taken once the work that was done or announced would have paid for it, as in the ski-rental
problem. That count belongs to the batch, so a seed gives the same draws whatever ran before.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from pyro_amortize.density.graph.kernels import Kernel, Kernels, agree
from pyro_amortize.density.graph.nodes import Builder, Graph, Level
from pyro_amortize.density.graph.recording import record
from pyro_amortize.program.checks import trial_points
from pyro_amortize.program.execution import Instance, Values
from pyro_amortize.program.layout import Datasets, take
from pyro_amortize.program.program import Program
from pyro_amortize.program.stand_ins import ArrayStandIn
from pyro_amortize.program.vmapping import BatchedOperations

Compile = bool | Literal["auto"]
Function = Callable[[Instance, Tensor, Values], Tensor]  # the log density of one data set at one point

logger = logging.getLogger(__name__)
_kept: dict[bytes, Kernels] = {}  # the least recently used come first


class Trace:
    """A function's kernels for one batch of data sets, and for any selection from it.

    Args:
        extra: Further inputs of the function, with one row for each data set.
    """

    def __init__(self, function: Function, program: Program, data: Datasets, extra: Values) -> None:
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
        self.kernels = _kernels(graph)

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

    def verified(self, data: Datasets, extra: Values, gradient: bool) -> Kernel:
        """The kernel, if it agrees with a plain run of the model on another data set at another point."""
        kernel = self.kernels.gradient if gradient else self.kernels.value
        inputs = [x[[0, -1] if len(x) > 1 else [0]] for x in self.inputs(data, extra)]
        points = trial_points(self.program, data, 3)[:2]
        found = [x[-1:, -1:] for x in kernel(points, kernel.prepare(len(points), inputs))]
        z = points[0, -1].clone()
        with torch.set_grad_enabled(gradient), self.program.model.isolated():
            expected = self._run(z.requires_grad_(gradient), *(x[-1].clone() for x in inputs))
            if gradient:
                expected += torch.autograd.grad(expected[0].requires_grad_(), z, materialize_grads=True)
        if not agree(found, [x.detach()[None, None] for x in expected]):
            raise ValueError("The graph does not compute what the model does.")
        return kernel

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
            return [operations.guarded(self.function(instance, z, parts["extra"]))]


@dataclass
class Tracer:
    """Counts the work on one batch, and gives the kernel that it has paid for.

    Attributes:
        tracing_runs: What tracing costs, in batched runs of the model on a few points.
        compiling_seconds: What compiling costs for any graph, and for each operation in it.
    """

    function: Function
    program: Program
    data: Datasets
    extra: Values
    compile: Compile
    tracing_runs: float = 12.0
    compiling_seconds: tuple[float, float] = (8.0, 0.04)

    def __post_init__(self) -> None:
        evaluation = self.program.evaluation
        is_whole = evaluation.batches(self.data) or len(self.data) == 1
        self.untried = {False, True} if evaluation.method == "vmap" and is_whole else set()
        self.trace: Trace | None = None
        self.kernels: dict[bool, Kernel] = {}  # by whether it gives the gradient too
        self.eager_runs = 0.0
        self.spent, self.seconds = {False: 0.0, True: 0.0}, {False: 0.0, True: 0.0}

    def kernel(self, gradient: bool, eager_runs: float) -> Kernel | None:
        """The kernel for work that would otherwise cost so many batched runs, or None if it does not pay."""
        if gradient in self.untried:
            self.eager_runs += eager_runs
            if self.compile is True or self.eager_runs >= self.tracing_runs:
                self.untried.remove(gradient)
                try:
                    self.trace = self.trace or Trace(self.function, self.program, self.data, self.extra)
                    self.kernels[gradient] = self.trace.verified(self.data, self.extra, gradient)
                except Exception as error:  # if it is the model's own, the eager path raises it
                    logger.info("The density is not traced: %r", error)
        return self.kernels.get(gradient)

    def inputs(self, data: Datasets, extra: Values) -> list[Tensor]:
        """What the kernels read of a selection from the batch."""
        return self.trace.inputs(data, extra) if self.trace else []

    def count(self, gradient: bool, seconds: float, is_ahead: bool) -> None:
        """Note what compiling would save on a call now, or on those that lie ahead."""
        self.seconds[gradient] = max(self.seconds[gradient], self.spent[gradient] + seconds)
        self.spent[gradient] += 0 if is_ahead else seconds

    def compiles(self, gradient: bool) -> bool:
        """Whether the kernel may be run compiled."""
        if self.compile != "auto":
            return bool(self.compile)
        fixed, each = self.compiling_seconds
        return self.seconds[gradient] > fixed + each * self.kernels[gradient].operations


def _kernels(graph: Graph, max_kept: int = 64) -> Kernels:
    digest = graph.digest()
    _kept[digest] = kernels = _kept.pop(digest, None) or Kernels(graph)
    if len(_kept) > max_kept:
        del _kept[next(iter(_kept))]
    return kernels
