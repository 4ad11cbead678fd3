"""Simplifying arithmetic, so that as little as possible is done for each point and each row of data.

Broadcasting is put off until it is needed, constant factors are merged, small factors are multiplied before
large ones, and whatever does not vary along a sum is taken out of it. For a normal likelihood this leaves a
difference, a square and a sum over the rows.
"""

import heapq
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from pyro_amortize.density.graph.nodes import (
    CAT,
    EXPAND,
    RESHAPE,
    STACK,
    Builder,
    Level,
    Node,
    aten,
    mapped,
    nodes_in,
)
from pyro_amortize.density.graph.recurrences import SCAN
from pyro_amortize.internals import SOFTMAXES

ADD, MUL, DIV, SUM = aten.add.Tensor, aten.mul.Tensor, aten.div.Tensor, aten.sum.dim_IntList
INDEX_SELECT = aten.index_select.default
CROSS_ENTROPY = aten.binary_cross_entropy_with_logits.default


def is_pointwise(op: Any) -> bool:
    return torch.Tag.pointwise in getattr(op, "tags", ()) or op is aten.softplus_backward.default


class Algebra(Builder):
    """A builder that simplifies. Its methods give nodes that broadcast to the result, and may be smaller.

    Args:
        keeps_detach: Whether the graph has yet to be differentiated.
    """

    def __init__(self, keeps_detach: bool) -> None:
        super().__init__()
        self.keeps_detach = keeps_detach

    def emit(self, op: Any, *args: Any, **kwargs: Any) -> Node:
        if op is aten.detach.default and not (self.keeps_detach and args[0].level is Level.POINT):
            return args[0]
        if op is aten.index.Tensor and (node := self._index(*args)):
            return node
        if op is aten.cumprod.default and args[0].value.is_floating_point() and args[0].shape and not kwargs:
            return self._running_product(*args)
        if op in SOFTMAXES and args[0].op is EXPAND:
            core, dim = args[0].args[0], args[1] % len(args[0].shape) - len(args[0].shape)
            if len(core.shape) >= -dim and core.shape[dim] == args[0].shape[dim]:
                return self.expand(self.make(op, core, dim, *args[2:]), args[0].shape)
        if op is aten.permute.default and list(args[1]) == sorted(args[1]) and min(args[1], default=0) >= 0:
            return args[0]
        if op is aten.slice.Tensor and op(args[0].value, *args[1:]).shape == args[0].shape:
            return args[0]
        is_sum = (
            op in (SUM, aten.sum.default) and args[0].value.is_floating_point() and not kwargs.get("dtype")
        )
        if not (is_sum or is_pointwise(op)):
            return super().emit(op, *args, **kwargs)
        result = op(*mapped(lambda node: node.value, args), **kwargs)
        if not isinstance(result, torch.Tensor):
            return super().emit(op, *args, **kwargs)
        if is_sum:
            shape = args[0].shape
            dims = [dim % max(len(shape), 1) for dim in args[1] or ()] if args[1:] else []
            kept = [1 if dim in dims or not dims else size for dim, size in enumerate(shape)]
            return self.reshape(self.expand(self.sum(args[0], shape, kept), kept), result.shape)
        node = self._pointwise(op, mapped(self._core, args), kwargs, result)
        return self.expand(self.cast(node, result.dtype), result.shape)

    def _pointwise(self, op: Any, args: list[Any], kwargs: dict[str, Any], result: torch.Tensor) -> Node:
        family, dtype = op.overloadpacket, result.dtype
        if not dtype.is_floating_point or all(node.level < Level.POINT for node in nodes_in(args)):
            family = None
        if dtype.is_floating_point:  # in a batch, a scalar would take part in type promotion
            args = mapped(lambda x: self.cast(x, dtype) if x.value.is_floating_point() else x, args)
        if family is aten.neg:
            return self.mul(args[0], -1)
        if family is aten.pow and args[1] == 1:
            return args[0]
        if family is aten.xlogy and isinstance(args[0], Node) and args[0].scalar:
            return self.mul(self.make(aten.log.default, args[1]), args[0])
        if family not in (aten.add, aten.sub, aten.rsub, aten.mul, aten.div) or "rounding_mode" in kwargs:
            return self.make(op, *args, **kwargs)
        a, b = (
            self.cast(x, dtype) if isinstance(x, Node) else self.constant(result.new_tensor(x))
            for x in args[:2]
        )
        if family in (aten.mul, aten.div):
            return self.mul(a, b) if family is aten.mul else self.div(a, b)
        alpha = args[2] if args[2:] else kwargs.get("alpha", 1)
        return (
            self.add(b, a, -alpha)
            if family is aten.rsub
            else self.add(a, b, alpha if family is aten.add else -alpha)
        )

    def _core(self, x: Node) -> Node:
        """Without its broadcasting."""
        if x.scalar is not None and x.shape:
            return self.constant(x.value.new_tensor(x.scalar))
        return x.args[0] if x.op is EXPAND else x

    def add(self, a: Node, b: Node, alpha: float = 1) -> Node:
        """a + alpha b."""
        if b.scalar == 0:
            return a
        if a.scalar == 0:
            return self.mul(b, alpha)
        if b.level < Level.POINT:
            a, b, alpha = self.mul(b, alpha), a, 1
        (x, c), (y, d) = _scaled(a), _scaled(b)
        d *= alpha
        if c != 1 and d == 1:
            x, c, y, d = y, d, x, c
        if c != 1 and abs(c) == abs(d):
            return self.mul(self.add(x, y, d / c), c)
        return self.make(ADD, self.mul(x, c), y, **({} if d == 1 else {"alpha": d}))

    def mul(self, a: Node, b: Node | float) -> Node:
        if not isinstance(b, Node):
            if b == 1:
                return a
            b = self.constant(a.value.new_tensor(b))
        b, a = sorted((a, b), key=lambda x: (x.level is Level.POINT, x.size, x.level, x.index))
        if 1 in (a.scalar, b.scalar):
            return a if b.scalar == 1 else b
        size = _size(a, b)
        if (
            a.op is INDEX_SELECT
            and b.size == 1
            and not b.shape
            and a.args[0].size < a.size
            and self.keeps_detach
        ):
            return self.make(INDEX_SELECT, self.mul(a.args[0], b), *a.args[1:])  # once for each group
        if a.level is Level.POINT and a.op is MUL:
            large, small = a.args
            if max(small.level, b.level) < Level.POINT or _size(small, b) < size:
                return self.mul(large, self.mul(small, b))
        for first, second in ((a, b), (b, a)):
            x, c = _scaled(first)
            if c != 1 and first.size == size and second.level is Level.POINT:
                return self.mul(self.mul(x, second), c)
        return self.make(MUL, a, b)

    def div(self, a: Node, b: Node) -> Node:
        (x, c), (y, d) = _scaled(a), _scaled(b)
        if y.level < Level.POINT or y.size < _size(a, y):
            return self.mul(self.mul(a, self.make(aten.reciprocal.default, y)), 1 / d)
        return self.mul(self.make(DIV, x, y), c / d)

    def sum(self, x: Node, shape: Sequence[int], kept: Sequence[int]) -> Node:
        """Broadcast `x` to `shape`, and sum along the dimensions in which `kept` is 1 or has ended."""
        x, kept = self._core(x), [1] * (len(shape) - len(kept)) + list(kept)

        def varying(node: Node) -> list[int]:
            return [dim for dim in range(-len(node.shape), 0) if node.shape[dim] != kept[dim] == 1]

        if x.op is MUL and x.level is Level.POINT and varying(x):
            a, b = x.args
            if a.op is MUL and varying(b) and not varying(a.args[1]):
                a, b = self.mul(a.args[0], b), a.args[1]
            if not (varying(a) and varying(b)):
                a, b = (a, b) if varying(a) else (b, a)
                return self.mul(self.sum(a, shape, kept), b)
        dims = varying(x)
        repeats = math.prod(shape[dim] for dim in range(-len(shape), 0) if kept[dim] == 1 and dim not in dims)
        if dims:
            dims = [dim + len(x.shape) for dim in dims]
            x = self.make(SUM, x, dims, dims != list(range(len(dims))))
        return self.mul(x, repeats)

    def total(self, x: Node) -> Node:
        """The sum of all of `x`, with its terms collected: each once, with its weight."""
        weights, waiting = {x: self.constant(x.value.new_ones(()))}, [(-x.index, x)]
        terms = []
        while waiting:
            node = heapq.heappop(waiting)[1]
            parts = list(self._addends(node, weights[node])) if node.level is Level.POINT else []
            if not parts:
                terms.append(self.sum(self.mul(self._core(node), weights[node]), node.shape, []))
            for part, weight in parts:
                if part not in weights:
                    heapq.heappush(waiting, (-part.index, part))
                weights[part] = self.add(weights[part], weight) if part in weights else weight
        result = self.constant(x.value.new_zeros(()))
        for term in sorted(terms, key=lambda term: term.level):
            result = self.add(result, self.reshape(term, []))
        return result

    def _addends(self, node: Node, weight: Node) -> Iterator[tuple[Node, Node]]:
        """Nodes and weights whose weighted sums add up to this one's."""

        def share(part: Node, weight: Node) -> tuple[Node, Node]:
            weight = self._core(self.sum(weight, node.shape, part.shape))
            return part, self.reshape(weight, weight.shape[max(len(weight.shape) - len(part.shape), 0) :])

        if node.op in (SUM, RESHAPE, STACK, CAT) and weight.size == 1:
            if all(part.value.dtype == node.value.dtype for part in node.parents):
                yield from ((part, self.reshape(weight, [])) for part in node.parents)
        elif node.op is EXPAND:
            yield share(node.args[0], weight)
        elif node.op is MUL and node.args[1].level < Level.POINT:
            yield share(node.args[0], self.mul(weight, node.args[1]))
        elif node.op is ADD:
            # Two full columns may nearly cancel row by row, and summing each alone would lose the digits.
            a, b = node.args
            if node.size == 1 or min(a.size, b.size) < node.size:
                yield share(a, weight)
                yield share(b, self.mul(weight, node.kwargs.get("alpha", 1)))

    def _running_product(self, x: Node, dim: int) -> Node:
        """As a scan, whose gradient takes a tenth of the operations."""
        rows = self.make(aten.transpose.int, x, 0, dim)
        first, zeros = (
            self.emit(aten.slice.Tensor, rows, 0, 0, 1),
            self.constant(torch.zeros_like(rows.value[1:])),
        )
        return self.make(aten.transpose.int, self.make(SCAN, rows, self.make(CAT, [first, zeros], 0)), 0, dim)

    def _index(self, x: Node, indices: list[Node | None]) -> Node | None:
        """`x[..., index]` as `index_select`, which is faster, and so is its gradient."""
        *skipped, index = indices
        if index is None or any(skipped) or index.value.dtype != torch.int64 or not index.size:
            return None
        dim, flat = len(skipped), self.reshape(index, [index.size])
        wrapped = self.make(aten.add.Scalar, flat, x.shape[dim])
        flat = self.make(aten.where.self, self.make(aten.lt.Scalar, flat, 0), wrapped, flat)
        selected = self.make(INDEX_SELECT, x, dim, flat)
        return self.reshape(selected, [*x.shape[:dim], *index.shape, *x.shape[dim + 1 :]])


def _size(a: Node, b: Node) -> int:
    """The number of elements when both are broadcast."""
    shorter, longer = sorted((a.shape, b.shape), key=len)
    return math.prod(map(max, (1,) * (len(longer) - len(shorter)) + tuple(shorter), longer))


def _scaled(x: Node) -> tuple[Node, float]:
    """`x` as a node times a number, which is moderate, so that moving it cannot cause an overflow."""
    if x.op is MUL and x.level is Level.POINT and 1e-4 < abs(x.args[1].scalar or 0) < 1e4:
        return x.args[0], x.args[1].scalar
    return x, 1
