"""What a kernel does, as loops over strided views of memory."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any

from pyro_amortize.density.graph.nodes import Node
from pyro_amortize.density.native.code import Value


class UnbuildableError(Exception):
    """The graph cannot be turned into machine code."""


class Space(Enum):
    """Where a buffer's elements are."""

    LANES = auto()  # a vector for each element, with one point in each lane
    SHARED = auto()  # a scalar for each element, the same for all data sets
    DATA = auto()  # a scalar for each element and data set
    LITERAL = auto()  # one number, written into the code


@dataclass(eq=False)
class Buffer:
    """`size` elements of one type.

    Attributes:
        source: Its place among the kernel's inputs, or the number if it is a literal.
        bound: If it holds indices that are checked before the kernel runs, what they are less than.
        wraps: Whether a negative one of those counts from the end.
    """

    kind: str
    size: int
    space: Space = Space.LANES
    source: Any = None
    bound: int | None = None
    wraps: bool = False


@dataclass(frozen=True)
class Lookup:
    """A further term of an address: `stride` times an `index` that must lie in `range(bound)`.

    Attributes:
        wraps: Whether a negative index counts from the end.
    """

    index: "View"
    stride: int
    bound: int
    wraps: bool = False


@dataclass(frozen=True)
class View:
    """The elements `offset + sum(stride * index)` of a buffer.

    Attributes:
        per_round: What the offset grows by in each round of the recurrence that reads or writes it.
    """

    buffer: Buffer
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0
    lookups: tuple[Lookup, ...] = ()
    per_round: int = 0

    @classmethod
    def whole(cls, buffer: Buffer, shape: Sequence[int]) -> "View":
        return cls(buffer, tuple(shape), tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape))))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def kind(self) -> str:
        return self.buffer.kind

    def arranged(self, dims: Sequence[int | None], shape: Sequence[int] | None = None) -> "View":
        """With these dimensions in this order. None is a new one, along which nothing changes."""
        own = [1 if dim is None else self.shape[dim] for dim in dims]
        strides = tuple(0 if dim is None or self.shape[dim] == 1 else self.strides[dim] for dim in dims)
        lookups = tuple(replace(part, index=part.index.arranged(dims, shape)) for part in self.lookups)
        return replace(self, shape=tuple(own if shape is None else shape), strides=strides, lookups=lookups)

    def expanded(self, shape: Sequence[int]) -> "View":
        return self.arranged([*[None] * (len(shape) - len(self.shape)), *range(len(self.shape))], shape)

    def sliced(self, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> "View":
        rows, shape, strides = range(self.shape[dim])[start:end:step], list(self.shape), list(self.strides)
        offset = self.offset + rows.start * strides[dim]
        shape[dim], strides[dim] = len(rows), step * strides[dim]
        return replace(self, shape=tuple(shape), strides=tuple(strides), offset=offset)

    def selected(self, dim: int, index: int) -> "View":
        dim %= len(self.shape)
        others = self.arranged([other for other in range(len(self.shape)) if other != dim])
        return replace(others, offset=self.offset + index % self.shape[dim] * self.strides[dim])

    def transposed(self, first: int = -2, second: int = -1) -> "View":
        dims = list(range(len(self.shape)))
        if len(dims) > 1:
            dims[first], dims[second] = dims[second], dims[first]
        return self.arranged(dims)

    def flipped(self, dims: Sequence[int]) -> "View":
        view = self
        for dim in dims if self.shape else ():
            view = view.sliced(dim, step=-1)
        return view

    def diagonal(self, offset: int = 0, first: int = 0, second: int = 1) -> "View":
        first, second = first % len(self.shape), second % len(self.shape)
        corner = self.sliced(second, offset) if offset >= 0 else self.sliced(first, -offset)
        others = corner.arranged([dim for dim in range(len(self.shape)) if dim not in (first, second)])
        length, stride = (
            min(corner.shape[first], corner.shape[second]),
            self.strides[first] + self.strides[second],
        )
        return replace(others, shape=(*others.shape, length), strides=(*others.strides, stride))

    def reshaped(self, shape: Sequence[int]) -> "View | None":
        """None if the elements would have to be copied."""
        if not self.size:
            return replace(self, shape=tuple(shape), strides=(0,) * len(shape))
        runs: list[tuple[int, int]] = []  # evenly spaced stretches, as (length, stride), the innermost last
        for length, stride in zip(self.shape, self.strides, strict=True):
            if runs and length > 1 and runs[-1][1] == length * stride:
                runs[-1] = (runs[-1][0] * length, stride)
            elif length > 1:
                runs.append((length, stride))
        strides = []
        for length in reversed(shape):
            left, stride = runs.pop() if length > 1 else (1, 0)
            if left % length:
                return None
            strides.append(stride)
            runs += [(left // length, stride * length)] if left > length else []
        return replace(self, shape=tuple(shape), strides=tuple(reversed(strides)))

    def steps(self) -> list[tuple[int, int]]:
        """The stride and the length of each term of the address: the dimensions, then the lookups."""
        return [*zip(self.strides, self.shape, strict=True), *((x.stride, x.bound) for x in self.lookups)]

    def with_indices(self) -> Iterator["View"]:
        yield self
        for lookup in self.lookups:
            yield lookup.index


@dataclass(eq=False)
class Statement:
    """Something that is done for each index of `shape`, with which the shapes of all its views begin."""

    shape: tuple[int, ...]
    sources: list[View]
    targets: list[View]

    @property
    def reads(self) -> list[View]:
        indices = [lookup.index for view in self.targets for lookup in view.lookups]
        return [part for view in self.sources for part in view.with_indices()] + indices

    @property
    def views(self) -> list[View]:
        return self.reads + self.targets

    @property
    def work(self) -> int:
        """About the instructions that it takes in all."""
        return 0


@dataclass(eq=False)
class Assignment(Statement):
    """Each target gets `compute(*sources)`, or with `combine`, `combine(target, compute(*sources))`.

    Attributes:
        instructions: About how many one index takes.
    """

    compute: Callable[..., Value]
    combine: Callable[[Value, Value], Value] | None = None
    instructions: int = 1

    @property
    def work(self) -> int:
        return math.prod(self.shape) * self.instructions


@dataclass(eq=False)
class MatrixRoutine(Statement):
    """`write(function, *sources, *targets)` writes code for whole matrices, the views' further dimensions."""

    write: Callable[..., None]
    instructions: int

    @property
    def work(self) -> int:
        return math.prod(self.shape) * self.instructions


@dataclass(eq=False)
class Recurrence(Statement):
    """The `body`, so many `rounds` in turn. Its views are those of all the body's statements."""

    rounds: int
    body: list[Statement] = field(default_factory=list)

    @property
    def work(self) -> int:
        return self.rounds * sum(statement.work for statement in self.body)


@dataclass(eq=False)
class Handover(Statement):
    """An operation that torch does. The sources are its operands that depend on the point."""

    node: Node
