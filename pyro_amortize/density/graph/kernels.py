"""What every backend makes of a graph, and the backend that runs torch's own operations."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor

from pyro_amortize.density.graph.lowering import lower
from pyro_amortize.density.graph.nodes import Graph, Level, Node, aten
from pyro_amortize.density.graph.rolling import LOOP, RolledLoop
from pyro_amortize.devices import on_threads
from pyro_amortize.samplers.integrators import Leapfrog

# In a kernel's largest tensor, which should stay in the cache.
CHUNK_ELEMENTS, GPU_CHUNK_ELEMENTS = 2**18, 2**26


class Function(Protocol):
    """A kernel with the data of `B` data sets."""

    def __call__(self, z: Tensor) -> list[Tensor]:
        """The outputs at `z` (B, n, d), as (B, n, ...)."""

    def select(self, rows: Tensor) -> "Function":
        """The same for these data sets."""

    @property
    def leapfrog(self) -> Leapfrog | None:
        """If the outputs are a log density and its gradient: a faster integrator than calls in turn."""


class Kernel(Protocol):
    """A graph `(z, *data) -> outputs` in a form that runs on batches.

    Attributes:
        backend: For the user: what runs it.
    """

    backend: str

    def cost(self, points: int) -> float:
        """About the seconds of one call."""

    def prepare(self, size: int, data: Sequence[Tensor]) -> Function:
        """Do the part that needs no point. Each of `data` has one row for each data set, or one in all."""


class Prelude:
    """Computes the `wanted` nodes, which depend on the data alone, as (*shape, data sets or 1, 1)."""

    def __init__(self, graph: Graph, wanted: Sequence[Node]) -> None:
        self.wanted, data = list(dict.fromkeys(wanted)), graph.inputs[1:]
        self._run = lower(data, [node for node in Graph(data, self.wanted).nodes if node.op], self.wanted)

    def __call__(self, size: int, data: Sequence[Tensor]) -> dict[Node, Tensor]:
        with torch.no_grad():
            values = self._run(size, 1, *(tensor.movedim(0, -1)[..., None] for tensor in data))
        return dict(zip(self.wanted, values, strict=True))


class TorchKernel:
    """Runs on any device.

    Attributes:
        operations: The number of calls for each batch of points.
        elements: The numbers that they compute for each point.
        width: The most numbers that one tensor holds for each point.
    """

    def __init__(self, graph: Graph, backend: str) -> None:
        (z, *data), self.backend = graph.inputs, backend
        nodes = [node for node in graph.nodes if node.level is Level.POINT]
        used = {parent for node in nodes for parent in node.parents}.union(graph.outputs)
        hoisted = [x for x in data + graph.nodes if x in used and Level.CONSTANT < x.level < Level.POINT]
        self._matrices = {node.args[0] for node in nodes if node.op is aten.mv.default}
        self.prelude, self.body = Prelude(graph, hoisted), lower([z, *hoisted], nodes, graph.outputs)
        self.operations, self.elements = _counts(nodes)
        self.width = max(z.size, 1, *(node.size for node in nodes if _computes(node)))

    def cost(self, points: int) -> float:
        return 3e-5 + 2.5e-6 * self.operations + 4e-10 * points * self.elements

    def prepare(self, size: int, data: Sequence[Tensor]) -> "TorchFunction":
        values = self.prelude(size, data)
        for node, x in values.items():
            at = 0 if node in self._matrices else -2  # a product is fastest with each matrix in one piece
            values[node] = x.movedim(-2, at).contiguous().movedim(at, -2)
        return TorchFunction(self, values)


@dataclass(frozen=True)
class TorchFunction:
    """A `TorchKernel` with the values of its prelude."""

    kernel: TorchKernel
    values: dict[Node, Tensor]
    leapfrog = None

    def select(self, rows: Tensor | slice) -> "TorchFunction":
        own = {node: x[..., rows, :] for node, x in self.values.items() if node.level is Level.DATA}
        return replace(self, values=self.values | own)

    @torch.no_grad()
    def __call__(self, z: Tensor) -> list[Tensor]:
        size, n, _ = z.shape
        points = max((CHUNK_ELEMENTS if z.is_cpu else GPU_CHUNK_ELEMENTS) // self.kernel.width, 64)
        if size * n <= points:
            return self._run(z)
        step, cuts = max(points // n, 1), -(-n // points)
        blocks = [slice(start, start + step) for start in range(0, size, step)]
        pieces = [(self.select(rows), part) for rows in blocks for part in z[rows].tensor_split(cuts, 1)]

        def run(piece: tuple[TorchFunction, Tensor]) -> list[Tensor]:
            return [x.flatten(0, 1) for x in piece[0]._run(piece[1])]

        parts = on_threads(run, pieces) if z.is_cpu else list(map(run, pieces))
        return [torch.cat(column).unflatten(0, (size, n)) for column in zip(*parts, strict=True)]

    def _run(self, z: Tensor) -> list[Tensor]:
        size, n, _ = z.shape
        outputs = self.kernel.body(size, n, z.permute(2, 0, 1).contiguous(), *self.values.values())
        return [x.movedim((-2, -1), (0, 1)).expand(size, n, *x.shape[:-2]) for x in outputs]


def _computes(node: Node) -> bool:
    return hasattr(node.op, "is_view") and not node.op.is_view


def _counts(nodes: Sequence[Node]) -> tuple[int, int]:
    """The operations and their elements, with a loop's counted for each round."""
    operations, elements = len(nodes), sum(node.size for node in nodes if _computes(node))
    for loop in (RolledLoop.numbered(node.args[1]) for node in nodes if node.op is LOOP):
        each = _counts(loop.body.nodes)
        operations, elements = operations + loop.rounds * each[0], elements + loop.rounds * each[1]
    return operations, elements
