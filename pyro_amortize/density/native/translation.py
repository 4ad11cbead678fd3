"""Turning the nodes of a graph that depend on the point into statements."""

import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pyro_amortize.density.graph.nodes import Builder, Graph, Level, Node, mapped, nodes_in
from pyro_amortize.density.graph.rolling import LOOP, RolledLoop
from pyro_amortize.density.native.assembling import KINDS, Assembler
from pyro_amortize.density.native.code import INT32, INT64, Value
from pyro_amortize.density.native.operations import INDICES, OPERATIONS, VIEWS
from pyro_amortize.density.native.pointwise import MASKS, POINTWISE, PREDICATES
from pyro_amortize.density.native.statements import Handover, Recurrence, Space, UnbuildableError, View

SMALL_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32)  # held as 64 bits


class Translation:
    """The statements of a graph, for given views of its inputs that depend on the point.

    Attributes:
        outputs: The views that hold the graph's outputs.
    """

    def __init__(self, assembler: Assembler, graph: Graph, known: dict[Node, View]) -> None:
        self.assembler, self.graph = assembler, graph
        self.views: dict[Node, Any] = dict(known)
        self._indices: dict[tuple[Node, int, bool], View] = {}
        for node in graph.nodes:
            if node.level is Level.POINT:
                self.views[node] = self._translated(node)
        self.outputs = [self._view(node) for node in graph.outputs]

    def _view(self, node: Node) -> Any:
        """What does not depend on the point is an input of the kernel, or a view of one."""
        if node not in self.views:
            if node.op is operator.getitem and _name(node.args[0]) in VIEWS:
                self.views[node] = self._view(node.args[0])[node.args[1]]
            elif _name(node) in VIEWS and (view := self._viewed(node)) is not None:
                self.views[node] = view
            elif node.scalar is not None:
                self.views[node] = self.assembler.literal(node.scalar, _kind(node.value), node.shape)
            else:
                self.views[node] = self.assembler.given(node, _kind(node.value), _space(node))
        return self.views[node]

    def _viewed(self, node: Node) -> Any:
        return VIEWS[_name(node)](self._view(node.args[0]), *node.args[1:], **node.kwargs)

    def _translated(self, node: Node) -> Any:
        name, count = _name(node), len(self.assembler.statements)
        if node.op is operator.getitem:
            item = self.views[node.args[0]][node.args[1]]
            return item() if callable(item) else item
        if node.op is LOOP:
            return self._recurrence(node)
        if name in VIEWS:
            view = self._viewed(node)
            return self.assembler.reshaped(self._view(node.args[0]), node.shape) if view is None else view
        kinds = [_kind(x) for x in _tensors(node)]
        try:
            if _tensors(node)[0].dtype in SMALL_INTEGERS:
                raise NotImplementedError("Integers that wrap round early are left to torch.")
            if name in POINTWISE:
                return self._pointwise(node, name)
            if name in OPERATIONS:
                result = OPERATIONS[name](self.assembler, *self._arguments(node, name), **node.kwargs)
                if isinstance(result, View):
                    result = self.assembler.reshaped(result, node.shape)
                    return result if result.kind == kinds[0] else self.assembler.copied(result, kinds[0])
                return result
        except NotImplementedError:
            del self.assembler.statements[count:]
        operands = [x for x in dict.fromkeys(node.parents) if x.level is Level.POINT]
        sources = [self.assembler.copied(self._view(x)) for x in operands]
        targets = [self.assembler.fresh(k, x.shape) for k, x in zip(kinds, _tensors(node), strict=True)]
        self.assembler.statements.append(Handover((), sources, targets, node))
        return targets[0] if isinstance(node.value, Tensor) else targets

    def _arguments(self, node: Node, name: str) -> list[Any]:
        args = list(node.args)
        if name in INDICES:
            place, dim_place, wraps = INDICES[name]
            shape = args[0].shape or (1,)
            if dim_place is None:
                indices = [part for index in args[place] for part in _without_mask(index)]
                args[place] = [x and self._index(x, shape[dim], wraps) for dim, x in enumerate(indices)]
            else:
                args[place] = self._index(args[place], shape[args[dim_place]], wraps)
        return mapped(self._view, args)

    def _index(self, node: Node, bound: int, wraps: bool) -> View:
        """Indices that do not depend on the point are checked once, before the kernel runs."""
        if node.value.dtype not in (torch.int64, torch.int32) or not bound:
            raise NotImplementedError("Masks that vary are left to torch.")
        if node.level is Level.POINT:
            return self._view(node)
        if (key := (node, bound, wraps)) not in self._indices:
            view = self._indices[key] = self.assembler.given(node, INT32, _space(node), bound)
            view.buffer.wraps = wraps
        return self._indices[key]

    def _pointwise(self, node: Node, name: str) -> View:
        operands = [x.value if isinstance(x, Node) else x for x in node.args]
        dtype = node.value.dtype
        if name in PREDICATES:
            dtype = torch.result_type(*operands) if operands[1:] else operands[0].dtype
        kind = _kind(torch.empty((), dtype=dtype))

        def compute(*values: Value) -> Value:
            remaining, function, lanes = iter(values), values[0].function, values[0].lanes

            def converted(x: Any, is_mask: bool = False) -> Any:
                if not isinstance(x, Node):
                    return function.literal(x, kind, lanes) if isinstance(x, int | float) else x
                return next(remaining) if is_mask else next(remaining).to(kind)

            args = [converted(x, MASKS.get(name) == place) for place, x in enumerate(node.args)]
            return POINTWISE[name](*args, **{key: converted(x) for key, x in node.kwargs.items()})

        result = self.assembler.fresh(_kind(node.value), node.shape)
        self.assembler.assign([result], compute, [self._view(x) for x in nodes_in(node.args)])
        return result

    def _recurrence(self, node: Node) -> list[View | None]:
        assembler, loop = self.assembler, RolledLoop.numbered(node.args[1])
        initial, series, fixed = loop.parts(mapped(self._view, node.args[0]))
        states = [assembler.copied(view) for view in initial]
        wanted = {x.args[1] for x in self.graph.nodes if x.op is operator.getitem and x.args[0] is node}
        stacks = [assembler.fresh(_kind(x), x.shape) for x in node.value[len(states) :]]

        def row(view: View) -> View:
            view = view.flipped([0]) if loop.is_reversed else view
            return replace(view.selected(0, 0), per_round=view.strides[0])

        outer, assembler.statements = assembler.statements, []
        known = dict(zip(loop.body.inputs, [*states, *map(row, series), *fixed], strict=True))
        outputs = Translation(assembler, loop.body, known).outputs
        for number, (stack, view) in enumerate(zip(stacks, outputs[len(states) :], strict=True), len(states)):
            if number in wanted:
                assembler.copy(row(stack), view)
        # Through copies, since one state's next value may be a view of another state.
        for state, view in [(x, assembler.copied(y)) for x, y in zip(states, outputs, strict=False)]:
            assembler.copy(state, view)
        body, assembler.statements = assembler.statements, outer
        if others := [x for x in body if isinstance(x, Handover)]:
            raise UnbuildableError(f"a loop of the model uses {others[0].node.op}, which only torch has")
        reads, writes = [v for x in body for v in x.reads], [v for x in body for v in x.targets]
        outer.append(Recurrence((), reads, writes, loop.rounds, body))
        return [*states, *stacks]


def _without_mask(index: Node | None) -> list[Node | None]:
    """A constant mask as the places at which it is true."""
    if index and index.level is Level.CONSTANT and index.value.dtype == torch.bool and index.shape:
        return [Builder().constant(places) for places in index.value.nonzero(as_tuple=True)]
    return [index]


def _name(node: Node) -> str:
    family = getattr(node.op, "overloadpacket", None)
    return family.__name__ if family else ""


def _space(node: Node) -> Space:
    return Space.DATA if node.level is Level.DATA else Space.SHARED


def _tensors(node: Node) -> Sequence[Tensor]:
    return [node.value] if isinstance(node.value, Tensor) else node.value


def _kind(example: Any) -> str:
    dtype = getattr(example, "dtype", None)
    if dtype not in (*KINDS, *SMALL_INTEGERS) or example.layout is not torch.strided:
        raise UnbuildableError(f"the model computes with {dtype} in a form that only torch has")
    return KINDS.get(dtype, INT64)
