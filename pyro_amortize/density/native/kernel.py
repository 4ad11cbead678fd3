"""A graph as a `Kernel` in machine code."""

import ctypes
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import torch
from torch import Tensor

from pyro_amortize.density.graph.kernels import Prelude
from pyro_amortize.density.graph.lowering import lower
from pyro_amortize.density.graph.nodes import Graph, Level, Node
from pyro_amortize.density.native import drivers
from pyro_amortize.density.native.assembling import KINDS
from pyro_amortize.density.native.building import Build, BuildPlan
from pyro_amortize.density.native.code import BITS, BOOL, host_lanes
from pyro_amortize.density.native.memory import ALIGNMENT, stored_kind
from pyro_amortize.density.native.statements import Buffer, Handover, Space, View
from pyro_amortize.devices import allowed_threads, on_threads
from pyro_amortize.samplers.integrators import Leapfrog, Metric, Path, State

_DTYPES = {kind: dtype for dtype, kind in KINDS.items()}
_SECONDS_OF_A_CALL, _SECONDS_OF_AN_INSTRUCTION = 2e-5, 1.5e-10
_MIN_SHARED_SECONDS = 2e-3  # of a piece for which a thread is started
_MAX_DEAF_SECONDS = 0.05  # that this thread may spend in machine code, where it cannot notice Ctrl-C
_MIN_WASTED_SECONDS = 0.01  # in one call on empty lanes, from which a build that mixes data sets is made
_MAX_ARENA_BYTES = 2**24  # for the blocks whose operands torch is handed at once


class NativeKernel:
    """Raises `UnbuildableError` if the graph holds something that machine code cannot.

    Attributes:
        backend: For the user: what runs the graph.
    """

    backend = "machine code"

    def __init__(self, graph: Graph) -> None:
        self.plan, self.shapes = BuildPlan(graph), [node.shape for node in graph.outputs]
        self.dtype, self.dim = graph.inputs[0].value.dtype, graph.inputs[0].size
        self.handovers = {part: _Handed(part) for part in self.plan.parts if isinstance(part, Handover)}
        origins = [origin for _, origin in self.plan.inputs if isinstance(origin, Node)]
        self.prelude = Prelude(graph, [*origins, *(x for own in self.handovers.values() for x in own.data)])
        self.build = Build(self.plan, mixes_data=False)

    @cached_property
    def mixed_build(self) -> Build:
        return Build(self.plan, mixes_data=True)

    def cost(self, points: int) -> float:
        handed = sum(own.cost(points) for own in self.handovers.values())
        return _SECONDS_OF_A_CALL + handed + self.block_seconds * max(points / 8, 1)

    @property
    def block_seconds(self) -> float:
        copied = 4 * host_lanes() * (self.dim + sum(map(math.prod, self.shapes)))
        return _SECONDS_OF_AN_INSTRUCTION * (self.plan.work + copied) * self.dtype.itemsize / 4

    def prepare(self, size: int, data: Sequence[Tensor]) -> "NativeFunction":
        values = self.prelude(size, data)
        arrays = [
            _array(buffer, origin, values, size) if isinstance(origin, Node) else origin
            for buffer, origin in self.plan.inputs
        ]
        table = torch.tensor([array.data_ptr() for array in arrays], dtype=torch.int64)
        handed = {node: values[node] for own in self.handovers.values() for node in own.data}
        return NativeFunction(self, arrays, table, handed, torch.arange(size))


def _array(buffer: Buffer, node: Node, values: dict[Node, Tensor], size: int) -> Tensor:
    """Exactly the elements that the code will read. Indices are checked, and copied so that they stay so."""
    count = size if buffer.space is Space.DATA else 1
    array = values[node][..., 0].movedim(-1, 0).expand(count, *node.shape)
    if not array.is_cpu:
        raise RuntimeError("Machine code cannot read data on another device.")
    if buffer.bound is None:
        return array.to(_DTYPES[buffer.kind]).resolve_neg().contiguous()
    least, most = map(int, array.aminmax()) if array.numel() else (0, 0)
    if not -buffer.bound * buffer.wraps <= least <= most < buffer.bound:
        raise IndexError(f"An index is out of range for a dimension of size {buffer.bound}.")
    return (array % buffer.bound if least < 0 else array).to(torch.int32, copy=True).contiguous()


@dataclass(frozen=True)
class NativeFunction:
    """A kernel with its data. `table` holds the addresses of the `arrays`, of which `rows` are meant."""

    kernel: NativeKernel
    arrays: list[Tensor]
    table: Tensor
    handed: dict[Node, Tensor]
    rows: Tensor

    def select(self, rows: Tensor) -> "NativeFunction":
        return replace(self, rows=self.rows[rows].contiguous())

    def __call__(self, z: Tensor) -> list[Tensor]:
        kernel, lanes = self.kernel, host_lanes()
        z = self._checked(z, (len(self.rows), z.shape[1], kernel.dim))
        size, count = z.shape[:2]
        outputs = [z.new_empty(size, count, *shape) for shape in kernel.shapes]
        if not size * count:
            return outputs
        if kernel.handovers:
            self._in_parts(z, outputs)
            return outputs
        build, padded = kernel.build, -(-count // lanes) * lanes
        if size > 1 and 4 * count <= lanes and size * kernel.block_seconds > _MIN_WASTED_SECONDS:
            build, padded = kernel.mixed_build, count
        listed = _listed(outputs)
        own = drivers.Evaluation(z.data_ptr(), ctypes.addressof(listed), len(outputs), 0)
        self._run(drivers.evaluation(kernel.plan.kind), own, build, build.arena.size, count, padded, 1)
        return outputs

    @property
    def leapfrog(self) -> Leapfrog | None:
        """For a kernel of the value and the gradient, unless torch has a part in it."""
        return None if self.kernel.handovers else self._leapfrog

    def _leapfrog(
        self, state: State, momentum: Tensor, metric: Metric, step_size: Tensor, steps: Tensor, limit: float
    ) -> Path:
        kernel, lanes = self.kernel, host_lanes()
        size, count, dim = shape = (len(self.rows), momentum.shape[1], kernel.dim)
        z, gradient, momentum = (
            self._checked(x, shape, copy=True) for x in (state.z, state.gradient, momentum)
        )
        log_p = self._checked(state.log_p, shape[:2], copy=True)
        error, spread = torch.empty_like(log_p), torch.empty_like(log_p)
        rank, shears = metric.stretch.shape[2], metric.shears.weights.shape[1]
        arrays = [
            *(z, log_p, gradient, momentum, error, spread),
            self._checked(step_size, shape[:2]),
            steps.expand(size).to(torch.int64).contiguous(),
            z.new_tensor([limit]),
            self._checked(metric.scale, (size, 1, dim)),
            *(places.expand(size, shears).contiguous() for places in metric.shears[:2]),
            self._checked(metric.shears.weights, (size, shears)),
            self._checked(metric.vectors.mT, (size, rank, dim)),
            self._checked(metric.stretch, (size, 1, rank)),
            metric.ranks.expand(size).clamp_max(rank).to(torch.int64).contiguous(),
        ]
        work = -(-kernel.build.arena.size // ALIGNMENT) * ALIGNMENT
        own = drivers.Trajectory(*(array.data_ptr() for array in arrays), shears, rank, work)  # type: ignore[call-arg]
        arena_size, padded = work + 3 * dim * lanes * z.itemsize, -(-count // lanes) * lanes
        driver = drivers.trajectory(kernel.plan.kind)
        self._run(driver, own, kernel.build, arena_size, count, padded, 2 * int(steps.max()))
        return Path(State(z, log_p, gradient), momentum, error, spread)

    def _checked(self, x: Tensor, shape: Sequence[int], copy: bool = False) -> Tensor:
        """As an array of exactly this shape, or an error."""
        x = x.detach().to("cpu", self.kernel.dtype).resolve_neg().expand(shape)
        return x.clone(memory_format=torch.contiguous_format) if copy else x.contiguous()

    def _run(
        self,
        driver: drivers.EntryPoint,
        own: tuple[int, ...],
        build: Build,
        arena_size: int,
        count: int,
        padded: int,
        calls: int,
    ) -> None:
        """All blocks. Each gives the same result on any thread."""
        total, stop = -(-len(self.rows) * padded // host_lanes()), ctypes.c_int64(0)

        def run(span: tuple[int, int]) -> None:
            arenas = _arenas(1, arena_size)
            driver(*self._blocks(*span, arenas, stop, build.parts[0], count, padded), *own)
            _require_indices(arenas)

        seconds = total * calls * self.kernel.block_seconds
        pieces = max(min(allowed_threads(), total, int(seconds / _MIN_SHARED_SECONDS)), 1)
        if pieces == 1 and seconds < _MAX_DEAF_SECONDS:
            run((0, total))
        else:
            spans = list(pairwise(total * piece // pieces for piece in range(pieces + 1)))
            on_threads(run, spans, lambda: setattr(stop, "value", 1))

    def _blocks(
        self, first: int, last: int, arenas: Tensor, stop: ctypes.c_int64, code: int, count: int, padded: int
    ) -> drivers.Blocks:
        addresses = (
            arenas.data_ptr(),
            ctypes.addressof(stop),
            code,
            self.table.data_ptr(),
            self.rows.data_ptr(),
        )
        return drivers.Blocks(first, last, *addresses, len(self.rows), count, padded, self.kernel.dim)

    def _in_parts(self, z: Tensor, outputs: list[Tensor]) -> None:
        """Each part runs on many blocks before the next, so that torch is handed large batches."""
        build, lanes, (size, count) = self.kernel.build, host_lanes(), z.shape[:2]
        step, each = -(-build.arena.size // ALIGNMENT) * ALIGNMENT, -(-count // lanes)
        driver, listed, stop = drivers.evaluation(self.kernel.plan.kind), _listed(outputs), ctypes.c_int64(0)
        most = max(_MAX_ARENA_BYTES // step, 1)

        def run(span: tuple[int, int]) -> None:
            arenas, rows = _arenas(span[1] - span[0], step), self.rows[span[0] // each : -(-span[1] // each)]
            for number, part in enumerate(build.parts):
                if isinstance(part, Handover):
                    self.kernel.handovers[part](build, arenas, self.handed, rows, min(count, lanes))
                else:
                    written = len(outputs) * (number == len(build.parts) - 1)
                    own = drivers.Evaluation(
                        z.data_ptr() * (number == 0), ctypes.addressof(listed), written, step
                    )
                    driver(*self._blocks(*span, arenas, stop, part, count, each * lanes), *own)
            _require_indices(arenas)

        # A piece holds whole data sets, or a part of one.
        if each <= most:
            spans = list(pairwise([*range(0, size * each, most // each * each), size * each]))
        else:
            ends = list(pairwise([*range(0, each, most), each]))
            spans = [(row * each + first, row * each + last) for row in range(size) for first, last in ends]
        if len(spans) == 1:
            run(spans[0])
        else:
            on_threads(run, spans, lambda: setattr(stop, "value", 1))


class _Handed:
    """An operation that torch does on the arenas of many blocks.

    Attributes:
        data: Its operands that depend on data alone.
    """

    def __init__(self, handover: Handover) -> None:
        self.handover, node = handover, handover.node
        parents = list(dict.fromkeys(node.parents))
        self.data = [parent for parent in parents if Level.CONSTANT < parent.level < Level.POINT]
        self.varying = [parent for parent in parents if parent.level is Level.POINT]
        self.function: Callable[..., tuple] = lower(self.varying + self.data, [node], [node])

    def cost(self, points: int) -> float:
        """As for a product of matrices."""
        size = max(view.size for view in self.handover.views)
        return 1e-4 + points * (2e-9 * size + 5e-11 * size**1.5 * (size >= 2**12))

    def __call__(
        self, build: Build, arenas: Tensor, data: dict[Node, Tensor], rows: Tensor, used: int
    ) -> None:
        """Only the first `used` lanes of a block hold points of their own."""

        def elements(view: View) -> Tensor:
            """(*shape, data sets, blocks, lanes)."""
            bits = BITS[stored_kind(view.buffer)]
            start = build.arena.offset(view.buffer)
            raw = arenas[:, start : start + view.size * build.arena.lanes * bits // 8]
            typed = raw.view(torch.int32 if view.kind == BOOL else _DTYPES[view.kind])
            return typed.view(len(rows), len(arenas) // len(rows), *view.shape, build.arena.lanes).movedim(
                (0, 1), (-3, -2)
            )

        operands = [
            elements(view)[..., :used].flatten(-2).to(node.value.dtype)
            for view, node in zip(self.handover.sources, self.varying, strict=True)
        ]
        given = [data[node][..., rows, :] if node.level is Level.DATA else data[node] for node in self.data]
        (found,) = self.function(len(rows), operands[0].shape[-1], *operands, *given)
        for view, result in zip(
            self.handover.targets, [found] if isinstance(found, Tensor) else found, strict=True
        ):
            result = result.expand(*view.shape, *operands[0].shape[-2:]).unflatten(-1, (-1, used))
            target = elements(view)
            target[..., :used] = -result.int() if view.kind == BOOL else result
            target[..., used:] = target[..., used - 1 : used]


def _listed(outputs: Sequence[Tensor]) -> ctypes.Array:
    numbers = [number for x in outputs for number in (x.data_ptr(), math.prod(x.shape[2:]))]
    return (ctypes.c_int64 * len(numbers))(*numbers)


def _arenas(count: int, size: int) -> Tensor:
    arenas = torch.empty(count, size, dtype=torch.uint8, device="cpu")
    arenas[:, :8] = 0
    return arenas


def _require_indices(arenas: Tensor) -> None:
    if arenas[:, 0].any():
        raise IndexError("An index that depends on a latent is out of range.")
