"""Writing fused loops as one function."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import reduce
from typing import Any

from pyro_amortize.density.native.code import DOUBLE, FLOAT, Value
from pyro_amortize.density.native.fusion import Loop, Step, fused
from pyro_amortize.density.native.memory import Memory, Point
from pyro_amortize.density.native.pointwise import add
from pyro_amortize.density.native.statements import (
    Assignment,
    Buffer,
    MatrixRoutine,
    Recurrence,
    Statement,
    View,
)

_HOT_WORK = 4000  # instructions for one block of points, from which longer code repays its compiling
_MAX_UNROLLED, _MAX_UNROLLED_SIZE = 4, 120  # rounds, and instructions in all
_MIN_WIDENED = 12  # instructions
_SUMMED_AT_ONCE = 32  # terms that are added in turn, before their sum joins a total in double precision


class Generator:
    """Writes statements into the function of `memory`. `users` are all who touch each buffer."""

    def __init__(self, memory: Memory, users: dict[Buffer, set[Any]]) -> None:
        self.memory, self.function, self.users = memory, memory.function, users
        self._held: dict[Buffer, dict[tuple[int, Any], Value]] = {}  # elements that are in registers

    def write(self, statements: Sequence[Statement]) -> None:
        self._steps(fused(statements, self.users), [Point()])

    def _steps(self, steps: Sequence[Step], points: Sequence[Point]) -> None:
        for step in steps:
            if isinstance(step, Loop):
                self._loop(step, points)
            elif isinstance(step, Assignment):
                self._assign(step, points)
            elif isinstance(step, MatrixRoutine):
                for point in points:
                    step.write(self.function, *(_Elements(self.memory, view, point) for view in step.views))
                self._held.clear()
            elif isinstance(step, Recurrence):
                with self._heat(step.work), self._range(0, step.rounds) as self.memory.round:
                    self.write(step.body)
                self.memory.round = 0

    def _loop(self, loop: Loop, points: Sequence[Point]) -> None:
        known = self.memory.private
        outer = {buffer: known.get(buffer, []) for buffer in loop.private}
        known |= {buffer: [*outer[buffer], (stride, loop.length)] for buffer, stride in loop.private.items()}
        with self._heat(loop.work):
            is_small = loop.length <= _MAX_UNROLLED and loop.length * _size(loop) <= _MAX_UNROLLED_SIZE
            if is_small and self.function.is_hot:
                for index in range(loop.length):
                    self._steps(loop.body, [point.then(index) for point in points])
            else:
                self._rounds(loop, points)
        known |= outer

    def _rounds(self, loop: Loop, points: Sequence[Point]) -> None:
        copies = _interleaved(loop) if self.function.is_hot and not loop.depth else 1
        whole = loop.length - loop.length % copies

        def run(start: Value | int, end: Value | int) -> None:
            with self._range(start, end, copies) as index:
                if copies == 1:
                    self._steps(loop.body, [point.then(index) for point in points])
                else:
                    self._steps(loop.body, [Point((index + copy,), copy) for copy in range(copies)])

        sums = [x for x in loop.statements if _is_sum_along(x, loop.depth)]
        if sums and loop.length > 4 * _SUMMED_AT_ONCE:
            self._in_pieces(loop, sums, points, whole, copies * _SUMMED_AT_ONCE, run)
        else:
            run(0, whole)
        if whole < loop.length:
            self.function.is_hot = False
            with self._range(whole, loop.length) as index:
                self._steps(loop.body, [Point((index,))])

    def _in_pieces(
        self,
        loop: Loop,
        sums: Sequence[Statement],
        points: Sequence[Point],
        end: int,
        piece: int,
        run: Callable[[Value, Value], None],
    ) -> None:
        """Run the loop in pieces, and move its sums to totals after each, so rounding does not pile up."""
        pairs = [(statement.targets[0], _totals(statement.targets[0], loop.depth)) for statement in sums]
        self.memory.private |= {total.buffer: [] for _, total in pairs}

        def each() -> Iterator[tuple["_Elements", "_Elements"]]:
            for (partial, total), point in ((pair, point) for pair in pairs for point in points):
                with ExitStack() as stack:
                    inner = list(zip(total.shape, total.strides, strict=True))[loop.depth :]
                    at = point.then(*(stack.enter_context(self._range(0, n)) if s else 0 for n, s in inner))
                    yield _Elements(self.memory, partial, at), _Elements(self.memory, total, at)

        for _, total in each():
            total[()] = self.function.literal(0, DOUBLE, self.memory.lanes)
        with self._range(0, end, piece) as start:
            run(start, (start + piece).at_most(end))
            for partial, total in each():
                total[()] = total[()] + partial[()].to(DOUBLE)
                partial[()] = self.function.literal(0, partial.view.kind, self.memory.lanes)
        for partial, total in each():
            partial[()] = total[()].to(partial.view.kind)

    def _assign(self, statement: Assignment, points: Sequence[Point]) -> None:
        target, combine = statement.targets[0], statement.combine
        for view in statement.targets:
            self._held.pop(view.buffer, None)
        values = self._results(statement, points)
        if combine and len(points) > 1 and not (target.strides[0] or target.lookups):  # all go to one place
            self._store(statement, reduce(combine, values), points[0])
        else:
            for point, value in zip(points, values, strict=True):
                self._store(statement, value, point)

    def _results(self, statement: Assignment, points: Sequence[Point]) -> Iterator[Value]:
        """A long computation is done on one wide vector, so that the rounds' instructions alternate."""
        if len(points) > 1 and statement.instructions > _MIN_WIDENED and len(statement.targets) == 1:
            columns = zip(*(self._operands(statement, point) for point in points), strict=True)
            return iter(statement.compute(*map(_joined, columns)).parted(len(points)))
        return (statement.compute(*self._operands(statement, point)) for point in points)

    def _operands(self, statement: Assignment, point: Point) -> list[Value]:
        values = []
        for view in statement.sources:
            address = self.memory.address(view, point)
            held, key = self._held.setdefault(view.buffer, {}), self._key(view, address, point)
            if key not in held:
                held[key] = self.memory.load(view.buffer, address, point.copy)
            values.append(held[key])
        return values

    def _store(self, statement: Assignment, value: Value, point: Point) -> None:
        for view in statement.targets:
            address, own = self.memory.address(view, point), value.to(view.kind)
            if statement.combine:
                own = statement.combine(self.memory.load(view.buffer, address, point.copy), own)
            self.memory.store(view.buffer, address, point.copy, own)
            if not (statement.combine or view.lookups):
                self._held.setdefault(view.buffer, {})[self._key(view, address, point)] = own

    def _key(self, view: View, address: Value | int, point: Point) -> tuple[int, Any]:
        return point.copy if view.buffer in self.memory.private else 0, getattr(address, "name", address)

    @contextmanager
    def _range(self, start: Value | int, end: Value | int, step: int = 1) -> Iterator[Value]:
        self._held.clear()
        with self.function.loop(start, end, step) as index:
            yield index
        self._held.clear()

    @contextmanager
    def _heat(self, work: int) -> Iterator[None]:
        before = self.function.is_hot
        self.function.is_hot = before or work >= _HOT_WORK
        yield
        self.function.is_hot = before


@dataclass(frozen=True)
class _Elements:
    """A view's elements, by the indices that follow those of `point`."""

    memory: Memory
    view: View
    point: Point

    def __getitem__(self, index: tuple[Any, ...]) -> Value:
        address = self.memory.address(self.view, self.point.then(*index))
        return self.memory.load(self.view.buffer, address, self.point.copy)

    def __setitem__(self, index: tuple[Any, ...], value: Value) -> None:
        address = self.memory.address(self.view, self.point.then(*index))
        self.memory.store(self.view.buffer, address, self.point.copy, value)


def _joined(values: Sequence[Value]) -> Value:
    half = len(values) // 2
    return _joined(values[:half]).joined(_joined(values[half:])) if half else values[0]


def _size(loop: Loop) -> int:
    """About the instructions in its code."""
    return sum(getattr(statement, "instructions", 0) for statement in loop.statements)


def _interleaved(loop: Loop) -> int:
    """How many rounds to write side by side, so that the CPU has other work while a result is on its way."""
    if loop.length < 16 or loop.work < 8 * _HOT_WORK:
        return 1
    return 4 if _size(loop) <= 200 else 2 if _size(loop) <= 400 else 1


def _is_sum_along(statement: Statement, depth: int) -> bool:
    target = statement.targets[0]
    is_sum = isinstance(statement, Assignment) and statement.combine is add
    return is_sum and target.kind in (FLOAT, DOUBLE) and not (target.strides[depth] or target.lookups)


def _totals(partial: View, depth: int) -> View:
    """One element for each that the loops inside `depth` add to."""
    dims = [dim for dim in range(depth + 1, len(partial.shape)) if partial.strides[dim]]
    shape = [partial.shape[dim] for dim in dims]
    whole = View.whole(Buffer(DOUBLE, math.prod(shape)), shape)
    return whole.arranged(
        [dims.index(d) if d in dims else None for d in range(len(partial.shape))], partial.shape
    )
