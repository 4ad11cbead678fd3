"""A list of statements that grows by maps, reductions, copies and lookups."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from pyro_amortize.density.graph.nodes import Node
from pyro_amortize.density.native.code import BOOL, DOUBLE, FLOAT, INT32, INT64, Module, Value, type_name
from pyro_amortize.density.native.pointwise import add
from pyro_amortize.density.native.statements import Assignment, Buffer, Lookup, Space, Statement, View

KINDS = {torch.float32: FLOAT, torch.float64: DOUBLE, torch.bool: BOOL, torch.int64: INT64}
Combine = Callable[[Value, Value], Value]


class Assembler:
    """Each method appends statements, and gives the view that holds their result.

    Attributes:
        inputs: The buffers that the kernel is handed, each with its constant or the node that computes it.
    """

    def __init__(self) -> None:
        self.statements: list[Statement] = []
        self.inputs: list[tuple[Buffer, Tensor | Node]] = []

    def fresh(self, kind: str, shape: Sequence[int]) -> View:
        return View.whole(Buffer(kind, math.prod(shape)), shape)

    def literal(self, number: float, kind: str, shape: Sequence[int] = ()) -> View:
        return View(Buffer(kind, 1, Space.LITERAL, number), (), ()).expanded(shape)

    def given(self, origin: Tensor | Node, kind: str, space: Space, bound: int | None = None) -> View:
        buffer = Buffer(kind, math.prod(origin.shape), space, len(self.inputs), bound)
        self.inputs.append((buffer, origin))
        return View.whole(buffer, origin.shape)

    def constant(self, tensor: Tensor) -> View:
        return self.given(tensor.contiguous(), KINDS[tensor.dtype], Space.SHARED)

    def assign(
        self,
        targets: Sequence[View],
        compute: Callable[..., Value],
        sources: Sequence[View],
        combine: Combine | None = None,
    ) -> None:
        """The views broadcast to the first target. The longest dimension becomes the outer loop."""
        shape = targets[0].shape
        order = sorted((dim for dim, size in enumerate(shape) if size > 1), key=lambda dim: -shape[dim])
        reads, writes = ([view.expanded(shape).arranged(order) for view in x] for x in (sources, targets))
        instructions = _instructions(compute, sources) + 2 * sum(len(view.lookups) for view in reads + writes)
        if math.prod(shape):
            self.statements.append(Assignment(writes[0].shape, reads, writes, compute, combine, instructions))

    def copy(self, target: View, source: View) -> View:
        self.assign([target], _same, [source])
        return target

    def full(self, number: float, kind: str, shape: Sequence[int]) -> View:
        return self.copy(self.fresh(kind, shape), self.literal(number, kind))

    def copied(self, source: View, kind: str | None = None) -> View:
        return self.copy(self.fresh(kind or source.kind, source.shape), source)

    def reshaped(self, source: View, shape: Sequence[int]) -> View:
        return source.reshaped(shape) or View.whole(self.copied(source).buffer, shape)

    def map(self, compute: Callable[..., Value], *sources: View, kind: str | None = None) -> View:
        """The result has the first source's type, unless `kind` is given."""
        result = self.fresh(kind or sources[0].kind, broadcast_shape(sources))
        self.assign([result], compute, sources)
        return result

    def reduce(
        self,
        dims: Sequence[int],
        *sources: View,
        compute: Callable[..., Value] | None = None,
        combine: Combine = add,
        initial: float = 0,
        kind: str | None = None,
    ) -> View:
        """By default a sum. The reduced dimensions are kept, with a length of 1."""
        shape = broadcast_shape(sources)
        kept = [1 if dim in dims else size for dim, size in enumerate(shape)]
        total = self.full(initial, kind or sources[0].kind, kept)
        self.assign([total.expanded(shape)], compute or _same, sources, combine)
        # The copy is free, and lets a total stay in a register even if the result must be stored.
        return self.copied(total)

    def running(self, dim: int, step: Callable[..., Value], *sources: View, state_kind: str) -> View:
        """Each of the states `step(state, *sources)` along a dimension, starting from zero."""
        shape = broadcast_shape(sources)
        state = self.full(0, state_kind, [1 if other == dim else size for other, size in enumerate(shape)])
        result, states = self.fresh(sources[0].kind, shape), state.expanded(shape)
        self.assign([result, states], step, [states, *sources])
        return result

    def table(self, addresses: Tensor, buffer: Buffer) -> View:
        """The elements of a buffer at these constant addresses."""
        if len(addresses) > 1 and len(steps := addresses.diff().unique()) == 1:
            return View(buffer, (len(addresses),), (int(steps[0]),), int(addresses[0]))
        if not 0 <= int(addresses.min()) <= int(addresses.max()) < buffer.size:
            raise IndexError("A table of addresses leaves its buffer.")
        index = self.given(addresses.int(), INT32, Space.SHARED, buffer.size)
        return View(buffer, index.shape, (0,), lookups=(Lookup(index, 1, buffer.size),))


def looked_up(view: View, dims: Sequence[int | None], shape: Sequence[int], *lookups: Lookup) -> View:
    """`view` with these dimensions, and with indices that choose along those that are left out."""
    lookups = tuple(replace(lookup, index=lookup.index.expanded(shape)) for lookup in lookups)
    return replace(view.arranged(dims, shape), lookups=lookups)


def addresses(view: View) -> Tensor:
    """Of each element, in the view's shape."""
    found = torch.tensor(view.offset)
    for stride, size in view.steps():
        found = found[..., None] + stride * torch.arange(size)
    return found


def broadcast_shape(views: Sequence[View]) -> tuple[int, ...]:
    rank = max(len(view.shape) for view in views)
    columns = zip(*((1,) * (rank - len(view.shape)) + view.shape for view in views), strict=True)
    return tuple(max(column) if min(column) else 0 for column in columns)


def _same(x: Value) -> Value:
    return x


def _instructions(compute: Callable[..., Value], sources: Sequence[View], lanes: int = 2) -> int:
    """Counted in a trial, which raises `NotImplementedError` if the operation cannot be written."""
    if compute is _same:
        return 1
    kinds = [INT64 if view.kind == INT32 else view.kind for view in sources]
    function, values = Module().define("trial", list(map(partial(type_name, lanes=lanes), kinds)))
    function.is_hot = True
    for number, view in enumerate(sources):
        if view.buffer.space is Space.LITERAL:
            values[number] = function.literal(view.buffer.source, view.kind, lanes)
    compute(*values)
    library_calls = sum("@library." in line for line in function.lines if len(function.lines) < 4)
    return 1 + len(function.lines) + 400 * library_calls
