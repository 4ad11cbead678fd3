"""Where buffers lie, and the code that reads and writes their elements."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from pyro_amortize.density.native.code import BITS, BOOL, BYTE, INT32, INT64, POINTER, Array, Operand, Value
from pyro_amortize.density.native.statements import Buffer, Lookup, Space, View

ALIGNMENT = (
    64  # bytes, of a cache line. The arena's first line holds a flag: whether an index was out of range.
)
_MAX_STACKED = 64  # elements of a buffer on the stack


def stored_kind(buffer: Buffer) -> str:
    """Booleans are bytes in torch's memory, and whole masks in a vector's."""
    return buffer.kind if buffer.kind != BOOL else INT32 if buffer.space is Space.LANES else BYTE


@dataclass
class Arena:
    """The working memory for one block of points.

    Attributes:
        offsets: In bytes, of each copy of each buffer.
    """

    lanes: int
    size: int = ALIGNMENT
    offsets: dict[tuple[Buffer, int], int] = field(default_factory=dict)

    def offset(self, buffer: Buffer, copy: int = 0, count: int | None = None) -> int:
        if (buffer, copy) not in self.offsets:
            self.offsets[buffer, copy] = self.size
            self.size += (
                (buffer.size if count is None else count) * self.lanes * BITS[stored_kind(buffer)] // 8
            )
        return self.offsets[buffer, copy]


class Point(NamedTuple):
    """The index of each loop so far, and which of several interleaved rounds of the outer one this is."""

    indices: tuple[Value | int, ...] = ()
    copy: int = 0

    def then(self, *indices: Value | int) -> "Point":
        return Point((*self.indices, *indices), self.copy)


class Memory:
    """The memory of one function, whose parameters are the arena, the inputs and each lane's data set.

    Args:
        lasting: The buffers that others read or write, and that so must be in the arena.
        mixes_data: Whether the lanes may hold different data sets.

    Attributes:
        private: For a buffer that has shrunk to one round's slice, those loops' strides and lengths.
        round: The index of the recurrence that is being written.
    """

    def __init__(
        self, parameters: Sequence[Value], arena: Arena, lasting: Collection[Buffer], mixes_data: bool
    ) -> None:
        self.base, self.inputs, self.rows = parameters
        self.function, self.lanes = self.base.function, arena.lanes
        self.arena, self.lasting, self.mixes_data = arena, lasting, mixes_data
        self.private: dict[Buffer, list[tuple[int, int]]] = {}
        self.round: Value | int = 0
        self._arrays: dict[tuple[Buffer, int], Array] = {}

    def address(self, view: View, point: Point) -> Value | int:
        """In elements. It is a vector where it differs between the lanes."""
        view = self._shrunk(view)
        terms = [*zip(view.strides, point.indices, strict=False), (view.per_round, self.round)]
        terms += [(lookup.stride, self._index(lookup, point)) for lookup in view.lookups]
        if view.buffer.space is Space.DATA and self.mixes_data:
            terms.append((view.buffer.size, self.rows.load(INT64, self.lanes)))
        values = [x if stride == 1 else x * stride for stride, x in terms if stride and isinstance(x, Value)]
        if any(value.lanes for value in values):
            values = [value if value.lanes else value.spread(self.lanes) for value in values]
        fixed = view.offset + sum(stride * x for stride, x in terms if isinstance(x, int))
        total = sum(values[1:], values[0]) if values else 0
        return total + fixed if fixed else total

    def load(self, buffer: Buffer, address: Value | int, copy: int) -> Value:
        """A vector, wherever the buffer lies."""
        if buffer.space is Space.LITERAL:
            return self.function.literal(buffer.source, buffer.kind, self.lanes)
        array = self._array(buffer, copy)
        if isinstance(address, Value) and address.lanes:
            value = self.function.blank(array.kind, self.lanes)
            for lane in range(self.lanes):
                value = value.with_lane(lane, array.scalars()[self._in_lane(array, address, lane)])
        else:
            value = array[address] if array.lanes else array[address].spread(self.lanes)
        if buffer.kind == BOOL:
            return value < 0 if array.lanes else value.to(BOOL)
        return value.to(INT64) if buffer.kind == INT32 else value

    def store(self, buffer: Buffer, address: Value | int, copy: int, value: Value) -> None:
        array = self._array(buffer, copy)
        value = -value.to(INT32) if buffer.kind == BOOL else value
        if isinstance(address, Value) and address.lanes:
            for lane in range(self.lanes):
                array.scalars()[self._in_lane(array, address, lane)] = value.lane(lane)
        else:
            array[address] = value

    def _in_lane(self, array: Array, address: Value, lane: int) -> Operand:
        return address.lane(lane) * self.lanes + lane if array.lanes else address.lane(lane)

    def _index(self, lookup: Lookup, point: Point) -> Value:
        """A computed index is checked here: one out of range sets the flag, and becomes 0."""
        buffer, address = lookup.index.buffer, self.address(lookup.index, point)
        if buffer.bound is not None and not (isinstance(address, Value) and address.lanes):
            return self._array(buffer, 0)[address].to(INT64)
        index = self.load(buffer, address, point.copy)
        index = (index < 0).select(index + lookup.bound, index) if lookup.wraps else index
        is_outside = (index < 0) | (index >= lookup.bound)
        flag = Array(self.base, INT64)
        flag[0] = flag[0] | is_outside.any().to(INT64)
        return is_outside.select(0, index)

    def _shrunk(self, view: View) -> View:
        for stride, length in sorted(self.private.get(view.buffer, ()), reverse=True):

            def without(step: int, stride: int = stride, length: int = length) -> int:
                if abs(step) < stride:
                    return step
                return step // (stride * length) * stride + step % stride

            lookups = tuple(replace(lookup, stride=without(lookup.stride)) for lookup in view.lookups)
            view = replace(
                view, strides=tuple(map(without, view.strides)), offset=without(view.offset), lookups=lookups
            )
        return view

    def _array(self, buffer: Buffer, copy: int) -> Array:
        key, kind = (buffer, copy if buffer in self.private else 0), stored_kind(buffer)
        if key not in self._arrays:
            count = buffer.size
            for _, length in self.private.get(buffer, ()):
                count //= length
            with self.function.at_entry():
                if buffer.space is not Space.LANES:
                    array = Array(Array(self.inputs, POINTER)[buffer.source], kind)
                    is_own = buffer.space is Space.DATA and not self.mixes_data
                    self._arrays[key] = array.after(self.rows.load(INT64) * count) if is_own else array
                elif count <= _MAX_STACKED and buffer not in self.lasting:
                    self._arrays[key] = self.function.stack(kind, self.lanes, count)
                else:
                    start = self.base.offset(self.arena.offset(*key, count), BYTE)
                    self._arrays[key] = Array(start, kind, self.lanes)
        return self._arrays[key]
