"""Graphs of tensor operations on one data set at one point, with no repeated or constant operation."""

import hashlib
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten
RESHAPE, EXPAND, SELECT = aten.reshape.default, aten.expand.default, aten.select.int
STACK, CAT, CAST = aten.stack.default, aten.cat.default, aten.to.dtype


def operations(names: str) -> set[Any]:
    return {getattr(aten, name) for name in names.split()}


class Level(IntEnum):
    """What a value depends on, and so how often it must be computed."""

    CONSTANT = 0
    SHARED = 1  # on data that all data sets of the batch have in common
    DATA = 2
    POINT = 3


@dataclass(eq=False, slots=True)
class Node:
    """The result of `op(*args, **kwargs)`. Inputs and constants have no `op`."""

    index: int  # later nodes may use earlier ones
    level: Level
    value: Any  # an example: a tensor, or several
    op: Any = None
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    parents: tuple["Node", ...] = ()
    scalar: Any = None  # the one number that fills a constant, if one does
    place: Hashable = None  # where in the model's code it was computed

    @property
    def shape(self) -> torch.Size:
        return self.value.shape

    @property
    def size(self) -> int:
        return self.value.numel() if isinstance(self.value, Tensor) else 0


def mapped(function: Callable[[Any], Any], args: Iterable[Any], kind: type = Node) -> list[Any]:
    """An operation's arguments, with `function` applied to those of this kind."""
    return [
        function(arg)
        if isinstance(arg, kind)
        else mapped(function, arg, kind)
        if isinstance(arg, list | tuple)
        else arg
        for arg in args
    ]


def with_parents(node: Node, parents: Iterable[Any]) -> list[Any]:
    """A node's arguments, with these in the places of its parents."""
    remaining = iter(parents)
    return mapped(lambda _: next(remaining), node.args)


def nodes_in(args: Iterable[Any]) -> Iterator[Node]:
    for arg in args:
        if isinstance(arg, Node):
            yield arg
        elif isinstance(arg, list | tuple):
            yield from nodes_in(arg)


def describe(args: Iterable[Any], kwargs: dict[str, Any], name: Callable[[Node], Any]) -> str:
    """The arguments as text, in which 1, 1.0 and True differ."""
    return repr((mapped(lambda node: {name(node)}, args), kwargs))


class Graph:
    """The nodes that the outputs need, in order."""

    def __init__(self, inputs: Sequence[Node], outputs: Sequence[Node]) -> None:
        self.inputs, self.outputs = list(inputs), list(outputs)
        needed, waiting = set(outputs), list(outputs)
        while waiting:
            new = set(waiting.pop().parents) - needed
            needed |= new
            waiting += new
        self.nodes = sorted(needed.difference(inputs), key=lambda node: node.index)

    def run(self, *inputs: Tensor) -> list[Tensor]:
        values = dict(zip(self.inputs, inputs, strict=True))
        for node in self.nodes:
            values[node] = node.op(*mapped(values.get, node.args), **node.kwargs) if node.op else node.value
        return [values[node] for node in self.outputs]

    def digest(self) -> bytes:
        """Equal for graphs that compute the same function in the same way."""
        numbers = {node: number for number, node in enumerate(self.inputs + self.nodes)}
        digest = hashlib.blake2b(repr([numbers[node] for node in self.outputs]).encode())
        for node in numbers:
            if node.op:
                digest.update(f"{node.op}{describe(node.args, node.kwargs, numbers.get)}".encode())
            else:
                digest.update(f"{node.level}{node.shape}{node.value.dtype}{node.value.device}".encode())
                digest.update(_contents(node.value) if node.level is Level.CONSTANT else b"")
        return digest.digest()


def _contents(tensor: Tensor) -> bytes:
    return tensor.cpu().numpy().tobytes()


class Builder:
    """Makes nodes. An operation on constants is done at once, and one that was done before is reused."""

    def __init__(self) -> None:
        self.known: dict[Hashable, Node] = {}
        self.place: Hashable = None

    def input(self, example: Tensor, level: Level) -> Node:
        return self._keep(object(), level, example.detach().clone())

    def constant(self, value: Tensor) -> Node:
        value = value.detach()
        key = (value.shape, value.dtype, value.device, _contents(value))
        if key not in self.known:
            node = self._keep(key, Level.CONSTANT, value.clone(memory_format=torch.contiguous_format))
            if node.size == 1 or (node.size and value.min() == value.max()):
                node.scalar = node.value.view(-1)[0].item()
        return self.known[key]

    def number(self, number: float, like: Tensor) -> Node:
        key = (repr(number), like.dtype, like.device)
        if key not in self.known:
            self.known[key] = self.constant(like.new_tensor(number))
        return self.known[key]

    def emit(self, op: Any, *args: Any, **kwargs: Any) -> Node:
        """The node for this operation, or a simpler one with the same value."""
        if op is RESHAPE:
            return self.reshape(*args)
        if op is EXPAND:
            return self.expand(*args)
        if op is SELECT and args[0].op is STACK and args[0].args[1] == args[1] % len(args[0].shape):
            return args[0].args[0][args[2]]
        if op is STACK:
            dtype = args[0][0].value.dtype
            for part in args[0]:
                dtype = torch.promote_types(dtype, part.value.dtype)
            dim = (args[1] if args[1:] else 0) % (len(args[0][0].shape) + 1)
            args = ([self.cast(part, dtype) for part in args[0]], dim)
        return self.make(op, *args, **kwargs)

    def make(self, op: Any, *args: Any, **kwargs: Any) -> Node:
        """The node for exactly this operation."""
        key = (op, describe(args, kwargs, id))
        if key not in self.known:
            value, parents = op(*mapped(lambda node: node.value, args), **kwargs), tuple(nodes_in(args))
            level = max((parent.level for parent in parents), default=Level.CONSTANT)
            if level is Level.CONSTANT and isinstance(value, Tensor):
                self.known[key] = self.constant(value)
            else:
                self._keep(key, level, value, op, args, kwargs, parents).place = self.place
        return self.known[key]

    def reshape(self, x: Node, shape: Sequence[int]) -> Node:
        while x.op in (RESHAPE, EXPAND) and x.args[0].size == x.size:
            x = x.args[0]
        if x.op is EXPAND and x.args[0].size == 1:
            return self.expand(self.reshape(x.args[0], []), shape)
        added = len(shape) - len(x.shape)
        if added >= 0 and math.prod(shape[:added]) == 1 and tuple(shape[added:]) == x.shape:
            return self.expand(x, shape)
        return self.make(RESHAPE, x, list(shape))

    def expand(self, x: Node, shape: Sequence[int]) -> Node:
        if x.shape == tuple(shape):
            return x
        return self.make(EXPAND, x.args[0] if x.op is EXPAND else x, list(shape))

    def cast(self, x: Node, dtype: torch.dtype) -> Node:
        if x.value.dtype == dtype:
            return x
        if x.op is EXPAND:
            return self.expand(self.cast(x.args[0], dtype), x.shape)
        return self.make(CAST, x, dtype)

    def _keep(self, key: Hashable, *fields: Any) -> Node:
        node = self.known[key] = Node(len(self.known), *fields)
        return node
