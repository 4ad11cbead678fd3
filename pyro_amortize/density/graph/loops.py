"""Vectorising the Python loops of a recorded graph.

Nodes that come from the same line of the model are one operation in several rounds of a loop. Unless that
operation feeds itself in a later round, all its rounds can be done at once (loop distribution: Allen and
Kennedy 1987). What is left is the recurrence itself: a scan if it is linear, and else a rolled loop.
"""

import operator
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from graphlib import TopologicalSorter
from itertools import accumulate, groupby
from typing import Any

import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from pyro_amortize.density.graph.nodes import (
    RESHAPE,
    SELECT,
    STACK,
    Graph,
    Node,
    aten,
    describe,
    mapped,
    with_parents,
)
from pyro_amortize.density.graph.recurrences import solve
from pyro_amortize.density.graph.rolling import LOOP, Repetition, RolledLoop, rolled


class Vectorised:
    """Runs a graph with each operation that has at least `min_rounds` independent rounds done at once."""

    def __init__(self, graph: Graph, min_rounds: int = 6) -> None:
        self.graph, self.min_rounds = graph, min_rounds
        self.recorded = {node: node.index for node in graph.nodes}  # the order in which the model ran them
        self.loops: list[RolledLoop] = []
        self.components = list(self._components())
        if any([self._solve(groups) for groups, is_cycle in self.components if is_cycle]):  # noqa: C419
            nodes = Graph(graph.inputs, graph.outputs).nodes
            for index, node in enumerate(TopologicalSorter({x: x.parents for x in nodes}).static_order()):
                node.index = index
            self.graph = Graph(graph.inputs, graph.outputs)
            self.components = list(self._components())
        self.values: dict[Node, Any] = {}
        self.rows: dict[Node, tuple[Tensor, int]] = {}  # nodes that are one row of a larger tensor
        self.reads: Counter[Tensor] = Counter()
        self.unbound: dict[Tensor, tuple[Tensor, ...]] = {}

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        self.values = dict(zip(self.graph.inputs, inputs, strict=True))
        for nodes in self._schedule():
            if isinstance(nodes, Repetition):
                self._loop(nodes)
                continue
            first = nodes[0]
            if len(nodes) > 1 and (row := _row(first)):
                whole = self._value(row[0]).movedim(row[1], 0)
                self.rows |= {node: (whole, (_row(node) or row)[2]) for node in nodes}
            elif len(nodes) > 1:
                whole = self._together(nodes)
                self.rows |= {node: (whole, index) for index, node in enumerate(nodes)}
            elif first.op is STACK:
                self.values[first] = self._stacked(first.args[0]).movedim(0, first.args[1])
            elif first.op:
                self.values[first] = first.op(*mapped(self._value, first.args), **first.kwargs)
            else:
                self.values[first] = first.value
        return [self._value(node) for node in self.graph.outputs]

    def _loop(self, repetition: Repetition) -> None:
        loop, initial, series, fixed = (
            repetition.loop,
            repetition.initial,
            repetition.series,
            repetition.fixed,
        )
        self.loops.append(loop)
        tensors = [*map(self._value, initial), *map(self._stacked, series), *map(self._value, fixed)]
        stacks = LOOP(tensors, loop.number)[2 * len(initial) :]
        for nodes, stack in zip(repetition.results, stacks, strict=True):
            self.rows |= {node: (stack, index) for index, node in enumerate(nodes)}

    def _in_order(self, groups: list[list[Node]]) -> list[Node]:
        nodes = [node for members in groups for node in members]
        is_recorded = all(node in self.recorded for node in nodes)
        return sorted(nodes, key=lambda node: self.recorded[node] if is_recorded else node.index)

    def _solve(self, groups: list[list[Node]]) -> bool:
        cycle = self._in_order(groups)
        return any(solve(cycle, states) for states in reversed(groups) if len(states) >= self.min_rounds)

    def _schedule(self) -> Iterator[list[Node] | Repetition]:
        """The nodes in an order in which they can run, with those that run at once in one list."""
        for groups, is_cycle in self.components:
            if is_cycle:
                parts = rolled(self._in_order(groups), self.graph, self.min_rounds)
                yield from ([part] if isinstance(part, Node) else part for part in parts)
            else:
                yield from groups

    def _components(self) -> Iterator[tuple[list[list[Node]], bool]]:
        """The operations, each with all its rounds, in order. Those that feed each other come together."""
        alike: dict[Hashable, list[Node]] = defaultdict(list)
        for node in self.graph.nodes:
            alike[_kind(node)].append(node)
        groups = [nodes for nodes in alike.values() if len(nodes) >= self.min_rounds]
        if not groups:
            yield [[node] for node in self.graph.nodes], False
            return
        groups += [[node] for nodes in alike.values() if len(nodes) < self.min_rounds for node in nodes]
        number = {node: index for index, nodes in enumerate(groups) for node in nodes}
        edges = {
            (number[parent], number[node]) for node in number for parent in node.parents if parent in number
        }
        ends = tuple(zip(*sorted(edges), (0, 0), strict=True))
        links = coo_array(([1] * len(ends[0]), ends), shape=(len(groups), len(groups)))
        cycle = connected_components(links, connection="strong")[1].tolist()
        members, before = defaultdict(list), {label: list[int]() for label in cycle}
        for index, label in enumerate(cycle):
            members[label].append(index)
        for source, target in sorted(edges):
            if cycle[source] != cycle[target]:
                before[cycle[target]].append(cycle[source])
        for label in TopologicalSorter(before).static_order():
            first, *others = members[label]
            yield [groups[index] for index in members[label]], bool(others) or (first, first) in edges

    def _together(self, nodes: list[Node]) -> Tensor:
        first, columns = nodes[0], list(zip(*(node.parents for node in nodes), strict=True))
        dims = tuple(0 if len(set(column)) > 1 else None for column in columns)
        tensors = [
            self._stacked(c) if dim == 0 else self._value(c[0]) for c, dim in zip(columns, dims, strict=True)
        ]

        def one(*parents: Tensor) -> Tensor:
            return first.op(*with_parents(first, parents), **first.kwargs)

        return torch.vmap(one, dims)(*tensors).to(first.value.dtype)

    def _stacked(self, nodes: Any) -> Tensor:
        """The values along a new first dimension. Repeats are broadcast, and runs of rows are sliced."""

        def run(numbered: tuple[int, Node]) -> Hashable:
            row = self.rows.get(numbered[1])
            return (id(row[0]), row[1] - numbered[0]) if row else numbered[1]

        runs = [[node for _, node in numbered] for _, numbered in groupby(enumerate(nodes), run)]
        if len(runs) > self.min_rounds and (gathered := self._gathered(nodes)) is not None:
            return gathered
        pieces: list[Tensor | list[Tensor]] = []
        for members in runs:
            if len(members) > 1 and members[0] not in self.rows:
                pieces.append(self._value(members[0]).expand(len(members), *members[0].shape))
            elif len(members) > 1:
                whole, start = self.rows[members[0]]
                pieces.append(whole if len(members) == len(whole) else whole[start : start + len(members)])
            elif pieces and isinstance(pieces[-1], list):
                pieces[-1] += map(self._value, members)
            else:
                pieces.append([self._value(node) for node in members])
        parts = [torch.stack(piece) if isinstance(piece, list) else piece for piece in pieces]
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    def _gathered(self, nodes: Sequence[Node]) -> Tensor | None:
        """By one lookup, if most are scattered over a few tensors: as rows, or as the parts of a vector."""
        places = [self.rows.get(node) or self._part(node) for node in nodes]
        wholes = {id(place[0]): place[0] for place in places if place}
        others = {node: None for node, place in zip(nodes, places, strict=True) if not place}
        if 2 * (len(wholes) + len(others)) > len(nodes):
            return None
        parts = [x.flatten() for x in (*wholes.values(), *map(self._value, others))]
        starts = dict(zip([*wholes, *others], accumulate(map(len, parts), initial=0), strict=False))
        size, device = nodes[0].size, parts[0].device
        first = [
            starts[id(place[0])] + place[1] * (size if node in self.rows else 1) if place else starts[node]
            for node, place in zip(nodes, places, strict=True)
        ]
        index = torch.tensor(first, device=device)[:, None] + torch.arange(size, device=device)
        joined = torch.cat(parts) if parts[1:] else parts[0]
        return joined.index_select(0, index.flatten()).view(len(nodes), *nodes[0].shape)

    def _part(self, node: Node) -> tuple[Tensor, int] | None:
        """The vector from which it was split, as each site is from a point, and where it starts."""
        while node.op is RESHAPE:
            node = node.args[0]
        if node.op is not operator.getitem or node.args[0].op is not aten.split_with_sizes.default:
            return None
        vector, sizes = node.args[0].args[:2]
        is_plain = len(vector.shape) == 1 or vector.size == vector.shape[-1]
        return (
            (self.values[vector], sum(sizes[: node.args[1]])) if is_plain and vector in self.values else None
        )

    def _value(self, node: Node) -> Any:
        if node not in self.rows:
            return self.values[node]
        whole, index = self.rows[node]
        self.reads[whole] += 1
        if self.reads[whole] <= 3:  # only the first rounds, perhaps
            return whole[index]
        if whole not in self.unbound:
            self.unbound[whole] = whole.unbind()
        return self.unbound[whole][index]


def _row(node: Node) -> tuple[Node, int, int] | None:
    """The tensor, dimension and index of which this node is a row, if it is one of many."""
    if node.op is SELECT and node.args[0].shape[node.args[1]] > 5:
        whole, dim, index = node.args
    elif node.op is operator.getitem and node.args[0].op is aten.unbind.int:
        whole, dim, index = *(*node.args[0].args, 0)[:2], node.args[1]
    else:
        return None
    return whole, dim % len(whole.shape), index % whole.shape[dim]


def _kind(node: Node) -> Hashable:
    """Equal for the rounds of one operation."""
    if node.op is None or not isinstance(node.value, Tensor):
        return node
    if row := _row(node):
        return row[:2]
    if node.op is operator.getitem:
        return node
    shapes = describe(node.args, node.kwargs, lambda parent: (parent.shape, parent.value.dtype))
    return node.place, node.level, node.op, shapes
