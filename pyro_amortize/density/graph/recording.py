"""Recording the tensor operations of one call as a graph with no writes in place."""

import inspect
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pyro_amortize.density.graph.nodes import (
    EXPAND,
    RESHAPE,
    SELECT,
    STACK,
    Builder,
    Graph,
    Level,
    Node,
    aten,
    mapped,
    nodes_in,
    operations,
)
from pyro_amortize.internals import INDEX_PUT, TO_COPY, EagerDispatchMode, schema

COPIES = operations("alias clone lift_fresh lift_fresh_copy")
RESHAPES = operations("view _unsafe_view reshape squeeze unsqueeze")
FILLS = operations("zeros_like ones_like full_like new_zeros new_ones new_full zero")
BLANKS = operations("empty empty_like new_empty empty_strided new_empty_strided")
# Operations whose second argument may be a number, each with its form for a tensor.
WITH_NUMBER = {op.Tensor: op.Tensor for op in operations("add sub mul div")}
WITH_NUMBER |= {op.Scalar: op.Tensor for op in operations("rsub lt le gt ge")}
READS = {Tensor.numpy, Tensor.tolist, Tensor.__array__}


class UntraceableError(Exception):
    """The operations depend on the values of the inputs."""


def record(
    function: Callable[..., Sequence[Tensor]],
    examples: Sequence[Tensor],
    levels: Sequence[Level],
    builder: Builder,
    with_places: bool = False,
) -> Graph:
    """The graph of `function(*examples)`, which is right for all inputs of these shapes."""
    recorder = _Recorder(builder, with_places)
    inputs = [builder.input(example, level) for example, level in zip(examples, levels, strict=True)]
    tensors = [example.detach().clone() for example in examples]
    recorder.entries = {
        id(tensor): _Entry(tensor, node) for tensor, node in zip(tensors, inputs, strict=True)
    }
    with recorder, _PythonReads(recorder):
        outputs = function(*tensors)
    if recorder.problem:  # the function may have caught it
        raise UntraceableError(recorder.problem)
    return Graph(inputs, [recorder.read(output) for output in outputs])


@dataclass(slots=True)
class _Entry:
    """What a tensor holds now. A view is `op(base, *args)`, made again whenever its base has changed."""

    tensor: Tensor  # kept, so that its id is not used again
    node: Node
    base: "_Entry | None" = None
    seen: Node | None = None  # what the base held when `node` was made
    op: Any = None
    args: Sequence[Any] = ()
    item: int | None = None  # which of the operation's several results it is


class _Recorder(EagerDispatchMode):
    def __init__(self, builder: Builder, with_places: bool) -> None:
        super().__init__()
        self.builder, self.with_places = builder, with_places
        self.entries: dict[int, _Entry] = {}
        self.problem = ""

    def refuse(self, problem: str) -> UntraceableError:
        self.problem = problem
        return UntraceableError(problem)

    def read(self, tensor: Tensor) -> Node:
        if id(tensor) not in self.entries:
            self.entries[id(tensor)] = _Entry(tensor, self.builder.constant(tensor))
        return self._current(self.entries[id(tensor)])

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        nodes = mapped(self.read, args, Tensor)
        result = op(*args, **kwargs)
        if torch.Tag.nondeterministic_seeded in op.tags:
            raise self.refuse(f"{op} is random")
        if any(isinstance(value, Tensor) for value in kwargs.values()):
            raise self.refuse(f"{op} takes a tensor by name")
        if self._reads_values(op, nodes, result):
            raise self.refuse(f"{op} reads values")
        if not isinstance(result, Tensor | list | tuple):
            return result
        if op is aten.detach.default and nodes[0].level is Level.CONSTANT:
            op = aten.alias.default  # torch detaches each new tensor, which the model may go on to fill
        if self.with_places:
            self.builder.place = _place()
        if schema(op).is_mutable:
            self._mutate(op, self.entries[id(args[0])], nodes, kwargs)
            return result
        node = self._emit(op, nodes, kwargs, result)
        for item, tensor in [(None, result)] if isinstance(result, Tensor) else enumerate(result):
            if tensor is None or (args and tensor is args[0]):
                continue
            entry = self.entries[id(tensor)] = _Entry(tensor, self._item(node, item))
            if op.is_view:
                entry.base, entry.seen = self.entries[id(args[0])], nodes[0]
                entry.op, entry.args, entry.item = op, nodes[1:], item
        return result

    def _reads_values(self, op: Any, nodes: list[Any], result: Any) -> bool:
        """Whether Python learns something of an input's values: a number, or the size of a selection."""
        deciding = list(nodes_in(nodes))
        if op is aten.index.Tensor:
            deciding = [index for index in deciding[1:] if index.value.dtype == torch.bool]
        elif (
            isinstance(result, Tensor | list | tuple) and torch.Tag.dynamic_output_shape not in op.tags
        ) or op is aten.is_same_size.default:
            return False
        return any(node.level > Level.CONSTANT for node in deciding)

    def _emit(self, op: Any, nodes: list[Any], kwargs: dict[str, Any], result: Any) -> Node:
        builder, family = self.builder, op.overloadpacket
        if family in BLANKS:
            return builder.constant(torch.zeros_like(result))
        if isinstance(result, Tensor) and all(node.level is Level.CONSTANT for node in nodes_in(nodes)):
            return builder.constant(result)
        if family in COPIES:
            return nodes[0]
        if family in FILLS or op is aten.fill.Scalar:
            return builder.constant(result)
        if op in (aten.copy.default, aten.fill.Tensor):
            return builder.expand(builder.cast(nodes[1], result.dtype), result.shape)
        if op is TO_COPY and result.device == nodes[0].value.device:
            return builder.cast(nodes[0], result.dtype)
        is_number = self.with_places and op in WITH_NUMBER and type(nodes[1]) in (int, float)
        if is_number and nodes[0].value.is_floating_point():
            # As a constant, a number that changes with the round does not make each round another operation.
            op, nodes = WITH_NUMBER[op], [nodes[0], builder.number(nodes[1], nodes[0].value), *nodes[2:]]
            kwargs, nodes = ({"alpha": nodes[2]}, nodes[:2]) if nodes[2:] else (kwargs, nodes)
        if op is EXPAND:
            return builder.emit(EXPAND, nodes[0], result.shape)
        is_reshape = (family in RESHAPES or op is SELECT) and result.numel() == nodes[0].size
        if is_reshape and result.dtype == nodes[0].value.dtype:
            return builder.emit(RESHAPE, nodes[0], result.shape)
        return builder.emit(op, *nodes, **kwargs)

    def _item(self, node: Node, item: int | None) -> Node:
        return node if item is None else self.builder.emit(operator.getitem, node, item)

    def _current(self, entry: _Entry) -> Node:
        if entry.base and (base := self._current(entry.base)) is not entry.seen:
            result = entry.tensor if entry.item is None else None
            node = self._emit(entry.op, [base, *entry.args], {}, result)
            entry.node, entry.seen = self._item(node, entry.item), base
        return entry.node

    def _mutate(self, op: Any, entry: _Entry, nodes: list[Any], kwargs: dict[str, Any]) -> None:
        name, overload = op.__name__.split(".")
        name = "index_put" if name == INDEX_PUT else name.removesuffix("_")
        pure = getattr(getattr(aten, name, None), overload, None)
        if pure is None or schema(pure).is_mutable or (torch.Tag.inplace_view in op.tags and entry.base):
            raise self.refuse(f"{op} writes in place")
        node = self._emit(pure, nodes[:4] if name == "index_put" else nodes, kwargs, entry.tensor)
        self._write(entry, self.builder.cast(node, entry.tensor.dtype))

    def _write(self, entry: _Entry, node: Node) -> None:
        """Writing to a view changes its base."""
        if entry.base is None:
            entry.node = node
            return
        emit, base, family = self.builder.emit, self._current(entry.base), entry.op.overloadpacket
        if entry.op is SELECT:
            # As a stack, so that a series that is filled step by step leaves no chain of copies.
            dim, index = entry.args[0] % len(base.shape), entry.args[1]
            if base.op is STACK and base.args[1] == dim:
                parts = list(base.args[0])
            else:
                parts = [emit(SELECT, base, dim, row) for row in range(base.shape[dim])]
            parts[index] = node
            node = emit(STACK, parts, dim)
        elif family in (aten.slice, aten.diagonal):
            scatter = aten.slice_scatter if family is aten.slice else aten.diagonal_scatter
            node = emit(scatter.default, base, node, *entry.args)
        elif family in (aten.t, aten.transpose):
            node = emit(entry.op, node, *entry.args)
        elif (family in RESHAPES | COPIES or family in (aten.detach, aten.expand)) and node.size == base.size:
            node = emit(RESHAPE, node, base.shape)
        else:
            raise self.refuse(f"a write goes through {entry.op}")
        self._write(entry.base, node)


class _PythonReads(TorchFunctionMode):
    """Sees what happens above torch's operations: conversion to NumPy, and tensors used as integers."""

    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in READS and self._varies(args[0]):
            raise self.recorder.refuse(f"{func.__name__} reads values")
        if func in (Tensor.__getitem__, Tensor.__setitem__):
            index, *rest = args[1] if isinstance(args[1], tuple) and args[1] else [args[1]]
            is_integer = isinstance(index, Tensor) and not index.dim() and index.dtype != torch.bool
            if is_integer and self._varies(index) and all(isinstance(i, int | slice) for i in rest):
                result = func(args[0], (index[None], *rest), *args[2:])
                return None if result is None else result[0]
        return func(*args, **(kwargs or {}))

    def _varies(self, tensor: Tensor) -> bool:
        entry = self.recorder.entries.get(id(tensor))
        while entry and entry.base:
            entry = entry.base
        return entry is not None and entry.node.level > Level.CONSTANT


def _place() -> int:
    """The calls in progress, which are the same in each round of a loop."""
    frame, calls = inspect.currentframe(), list[int]()
    while frame is not None and frame.f_code is not record.__code__:
        calls += (id(frame.f_code), frame.f_lasti)
        frame = frame.f_back
    return hash(tuple(calls))
