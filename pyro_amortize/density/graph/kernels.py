"""A recorded log density as batched functions for its value and its gradient."""

from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from torch import Tensor

from pyro_amortize.compiling import Compiled
from pyro_amortize.density.graph.algebra import CROSS_ENTROPY, Algebra
from pyro_amortize.density.graph.loops import Vectorised
from pyro_amortize.density.graph.lowering import lower
from pyro_amortize.density.graph.nodes import Graph, Level, aten
from pyro_amortize.density.graph.recording import record
from pyro_amortize.density.graph.recurrences import SCAN
from pyro_amortize.internals import mark_dynamic

Body = Callable[..., Sequence[Tensor]]
# In a kernel's largest tensor, which should stay in the cache.
CHUNK_ELEMENTS, GPU_CHUNK_ELEMENTS = 2**18, 2**26


class Kernels:
    """The kernels of a graph `(z, *data) -> log density`, each made when it is first needed."""

    def __init__(self, recorded: Graph) -> None:
        algebra = Algebra(keeps_detach=True)
        graph = _record_again(recorded, Vectorised(recorded), algebra)
        self.graph = Graph(graph.inputs, [algebra.total(graph.outputs[0])])

    @cached_property
    def value(self) -> "Kernel":
        return Kernel(self.graph)

    @cached_property
    def gradient(self) -> "Kernel":
        def differentiated(z: Tensor, *data: Tensor) -> list[Tensor]:
            (value,) = self.graph.run(z.requires_grad_(), *data)
            return [value, torch.autograd.grad(value, z)[0] if value.requires_grad else torch.zeros_like(z)]

        with torch.enable_grad():
            return Kernel(_record_again(self.graph, differentiated, Algebra(keeps_detach=False)))


def _record_again(graph: Graph, function: Callable[..., Sequence[Tensor]], builder: Algebra) -> Graph:
    return record(function, [x.value for x in graph.inputs], [x.level for x in graph.inputs], builder)


class Kernel:
    """A graph in two parts: what depends on the data alone, and the `body`, which is run for each point.

    Attributes:
        operations: The number of calls in the body.
        elements: The numbers that it computes for each point.
        width: The most numbers that one of its tensors holds for each point.
        fuses: Whether compiling speeds up its arithmetic, and not only its calls.
    """

    def __init__(self, graph: Graph) -> None:
        z, *data = graph.inputs
        nodes = [node for node in graph.nodes if node.level is Level.POINT]
        used = {parent for node in nodes for parent in node.parents}.union(graph.outputs)
        self.hoisted = [x for x in data + graph.nodes if x in used and Level.CONSTANT < x.level < Level.POINT]
        early = [node for node in graph.nodes if Level.CONSTANT < node.level < Level.POINT]
        self._matrices = {node.args[0] for node in nodes if node.op is aten.mv.default}
        self.prelude = lower(data, early, self.hoisted)
        self._parts = ([z, *self.hoisted], nodes, graph.outputs)
        self.body = lower(*self._parts)
        computed = [node for node in nodes if hasattr(node.op, "is_view") and not node.op.is_view]
        self.operations, self.elements = len(nodes), sum(node.size for node in computed)
        self.width = max(node.size for node in (z, *computed))
        self.fuses = not any(node.op in (SCAN, CROSS_ENTROPY) for node in nodes)

    @cached_property
    def compiled(self) -> Compiled:
        def plain(z: Tensor, *prepared: Tensor) -> Sequence[Tensor]:
            return self.body(*z.shape[-2:], z, *prepared)

        def same(*sides: Sequence[Tensor]) -> bool:
            found, expected = ([_by_point(x, *side[0].shape) for x in side] for side in sides)
            return agree(found, expected, share=0.99)

        # By default a sum over a few columns is stored for every row, which is slower than not compiling.
        options = {"realize_reads_threshold": 32, "realize_acc_reads_threshold": 32}
        return Compiled(lower(*self._parts, for_compiler=True), plain, same, options=options)

    def cost(self, points: int, compiled: bool = False) -> float:
        """About the seconds of one call. With `compiled`, it takes the faster of its two forms."""
        plain = 3e-5 + 2.5e-6 * self.operations + 4e-10 * points * self.elements
        each = 1.5e-10 if self.fuses else 6e-10
        return min(plain, 1e-4 + each * points * self.elements) if compiled else plain

    def prepare(self, size: int, data: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Do the part that needs no point. Each of `data` has one row for each data set, or one in all."""
        prepared = self.prelude(size, 1, *(tensor.movedim(0, -1)[..., None] for tensor in data))
        # A product is fastest with each data set's matrix in one piece of memory.
        places = [0 if node in self._matrices else -2 for node in self.hoisted]
        return tuple(
            x.movedim(-2, at).contiguous().movedim(at, -2) for x, at in zip(prepared, places, strict=True)
        )

    def __call__(self, z: Tensor, prepared: Sequence[Tensor], compiled: bool = False) -> list[Tensor]:
        """The outputs at `z` (B, n, d), as (B, n, ...)."""
        chunk = CHUNK_ELEMENTS if z.is_cpu else GPU_CHUNK_ELEMENTS
        points = z.shape[0] * z.shape[1]
        with torch.no_grad():
            if self.cost(points, compiled) == self.cost(points) or self.compiled.has_failed:
                return self._run(self.body, z, prepared, chunk)
            return self._run(self._run_compiled, z, prepared, 4 * chunk)

    def _run_compiled(self, b: int, n: int, *tensors: Tensor) -> Sequence[Tensor]:
        inputs = [tensor.contiguous() for tensor in tensors]
        for node, tensor in zip(self._parts[0], inputs, strict=True):
            if node.level >= Level.DATA:
                mark_dynamic(tensor, tensor.dim() - 2)
        mark_dynamic(inputs[0], inputs[0].dim() - 1)
        return self.compiled((b == 1, n == 1), *inputs)

    def _run(self, body: Body, z: Tensor, prepared: Sequence[Tensor], chunk: int) -> list[Tensor]:
        """In chunks whose tensors hold about `chunk` numbers."""
        size, n, _ = z.shape
        points = max(chunk // self.width, 64)
        if size * n <= points:
            outputs = body(size, n, z.permute(2, 0, 1).contiguous(), *prepared)
            return [_by_point(x, size, n) for x in outputs]
        if size == 1:
            parts = [self._run(body, piece, prepared, chunk) for piece in z.tensor_split(-(-n // points), 1)]
        else:
            parts, count = [], -(-size // max(points // n, 1))
            for part in range(count):
                rows = slice(size * part // count, size * (part + 1) // count)
                own = [
                    tensor[..., rows, :] if node.level is Level.DATA else tensor
                    for node, tensor in zip(self.hoisted, prepared, strict=True)
                ]
                parts.append(self._run(body, z[rows], own, chunk))
        return [torch.cat(column, int(size == 1)) for column in zip(*parts, strict=True)]


def _by_point(x: Tensor, size: int, n: int) -> Tensor:
    return (x.permute(1, 2, 0) if x.dim() > 2 else x).expand(size, n, *x.shape[:-2])


def agree(found: Sequence[Tensor], expected: Sequence[Tensor], share: float = 1.0) -> bool:
    """Whether values (B, n), and any gradients (B, n, d), are equal but for rounding at this share of z."""
    value, plain = found[0].double(), expected[0].double()
    close = (value - plain).abs() <= 1e-3 + 1e-4 * plain.abs()
    for gradient, slope in zip(found[1:], expected[1:], strict=True):
        error, scale = ((x.double().abs()).amax(-1) for x in (gradient - slope, slope))
        close &= (error <= 1e-3 * (1 + scale)) | ~scale.isfinite()
    return bool(torch.where(plain.isfinite(), close, ~value.isfinite()).double().mean() >= share)
