"""Writing a graph for one point as Python source for a whole batch.

Each tensor gets two last dimensions, for the data sets and the points, which are 1 where it does not vary.
So broadcasting and the numbering of dimensions stay as they are, and the innermost loop runs over points.
"""

import math
import operator
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pyro_amortize.density.graph.algebra import ADD, CROSS_ENTROPY, MUL, SUM, is_pointwise
from pyro_amortize.density.graph.nodes import (
    CAST,
    CAT,
    EXPAND,
    RESHAPE,
    STACK,
    Level,
    Node,
    aten,
    mapped,
    operations,
)
from pyro_amortize.density.graph.recurrences import SCAN
from pyro_amortize.density.graph.rolling import LOOP, RolledLoop
from pyro_amortize.internals import SOFTMAX_BACKWARD, schema

LOG2_E = math.log2(math.e)
BATCH = {Level.CONSTANT: "1, 1", Level.SHARED: "1, 1", Level.DATA: "b, 1", Level.POINT: "b, n"}
# Operations that work along the dimensions that they name, and treat all others alike.
ALONG = operations(
    "select slice unbind split split_with_sizes cat stack flip transpose sum mean prod amax amin any all "
    "cumsum cumprod logsumexp logcumsumexp _softmax _log_softmax _softmax_backward_data "
    "_log_softmax_backward_data slice_scatter gather scatter_add"
)
PRODUCTS = {
    aten.dot.default: "k,k,",
    aten.mv.default: "ik,k,i",
    aten.mm.default: "ik,kj,ij",
    aten.bmm.default: "mik,mkj,mij",
}
COMPARISONS = {"lt", "le", "gt", "ge", "eq", "ne"}


def lower(
    inputs: Sequence[Node], nodes: Sequence[Node], outputs: Sequence[Node]
) -> Callable[..., tuple[Tensor, ...]]:
    """A function `(b, n, *inputs) -> outputs` for `b` data sets and `n` points, which computes `nodes`."""
    return _Source(inputs, nodes, outputs).function()


class _Source:
    def __init__(self, inputs: Sequence[Node], nodes: Sequence[Node], outputs: Sequence[Node]) -> None:
        self.inputs, self.outputs = inputs, outputs
        self.scope: dict[str, Any] = {"torch": torch}
        self.names = {node: f"x{node.index}" for node in (*inputs, *nodes)}
        uses = Counter([*outputs, *(parent for node in nodes for parent in node.parents)])
        # a + x y is one call.
        self.products = {
            node: product
            for node in nodes
            if node.op is ADD and node.level is Level.POINT and node.value.is_floating_point()
            for product in (node.args[1:] if node.kwargs else node.args)
            if product.op is MUL
            and uses[product] == 1
            and product.size == node.size
            and product not in inputs
        }
        merged = set(self.products.values())
        self.nodes = [node for node in nodes if node not in merged]
        self.last_use = {parent: node for node in self.nodes for parent in self._operands(node)}
        self.last_use |= {node: node for node in outputs}
        self.viewed = {parent for node in nodes if not _allocates(node) for parent in node.parents}

    def function(self) -> Callable[..., tuple[Tensor, ...]]:
        names = [self._name(x) for x in self.inputs]
        lines = [f"def run({', '.join(['b', 'n', *names])}):"]
        for node in self.nodes:
            lines.append(f"{self.names[node]} = {self._expression(node)}")
            if dead := [self.names[x] for x in dict.fromkeys(self._operands(node)) if self._ends(x, node)]:
                lines.append(f"del {', '.join(dead)}")
        lines.append(f"return ({''.join(f'{self._name(node)}, ' for node in self.outputs)})")
        self.scope["source"] = "\n    ".join(lines)  # it holds only names of ours, and whole numbers
        exec(compile(self.scope["source"], "<traced density>", "exec"), self.scope)
        return self.scope["run"]

    def _operands(self, node: Node) -> tuple[Node, ...]:
        if product := self.products.get(node):
            return *(parent for parent in node.parents if parent is not product), *product.parents
        return node.parents

    def _ends(self, operand: Node, node: Node) -> bool:
        return self.last_use[operand] is node and operand.level > Level.CONSTANT

    def _name(self, value: Any) -> str:
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(self._name, value))}]"
        if isinstance(value, int | None):
            return repr(value)
        if isinstance(value, Node) and value in self.names:
            return self.names[value]
        name = f"c{len(self.scope)}"
        self.scope[name] = value.value[..., None, None] if isinstance(value, Node) else value
        if isinstance(value, Node):
            self.names[value] = name
        return name

    def _call(self, function: Any, *args: Any, **kwargs: Any) -> str:
        return f"{self._name(function)}({self._arguments(args, kwargs)})"

    def _arguments(self, args: Sequence[Any], kwargs: dict[str, Any]) -> str:
        return ", ".join([*map(self._name, args), *(f"{key}={self._name(x)}" for key, x in kwargs.items())])

    def _like(self, x: Node, node: Node) -> str:
        """`x` with the batch dimensions of `node`."""
        if BATCH[x.level] == BATCH[node.level]:
            return self._name(x)
        return f"{self._name(x)}.expand({_sizes(x.shape, node.level)})"

    def _expression(self, node: Node) -> str:
        op, args, first = node.op, node.args, node.parents[0]
        x, rank = self._name(first), len(first.shape) if isinstance(first.value, Tensor) else 0
        if op is operator.getitem:
            return f"{x}[{args[1]}]"
        if op in (RESHAPE, EXPAND):
            return f"{x}.{'reshape' if op is RESHAPE else 'expand'}({_sizes(node.shape, node.level)})"
        if op is CAST:
            return f"{x}.to({self._name(args[1])})"
        if op is aten.detach.default:
            return x
        if is_pointwise(op):
            return self._pointwise(node)
        if op is CROSS_ENTROPY and list(args[2:]) == [None, None, 0]:
            return self._call(_cross_entropy, *args[:2]) if first.level is node.level else self._general(node)
        if op in (aten.permute.default, aten.t.default):
            order = [dim % rank for dim in args[1]] if args[1:] else range(rank)[::-1]
            return f"{x}.permute({[*order, rank, rank + 1]})"
        if op in (aten.select_backward.default, aten.slice_backward.default):
            rest = self._arguments([args[2] % len(node.shape), *args[3:]], {})
            return f"{self._name(op)}({x}, [{_sizes(node.shape, node.level)}], {rest})"
        if op is aten.constant_pad_nd.default:
            return self._call(torch.constant_pad_nd, first, [0, 0, 0, 0, *args[1]], *args[2:])
        if op in (aten.tril.default, aten.triu.default):
            inside = op(first.value.new_ones(first.shape[-2:], dtype=torch.bool), *args[1:])
            return self._call(torch.where, inside[..., None, None], first, first.value.new_zeros(()))
        if op is SCAN:
            return f"{self._name(op)}({x}, {self._like(args[1], node)})"
        if op is LOOP:
            loop = self._name(_looped(RolledLoop.numbered(args[1])))
            return f"{loop}({BATCH[node.level]}, {self._name(args[0])})"
        if op in PRODUCTS:
            return self._product(node)
        if (
            op in (aten.index_select.default, aten.index_add.default)
            and rank
            and args[2].shape
            and not node.kwargs
        ):
            return self._indexed(node)
        return (op.overloadpacket in ALONG and self._along(node, rank + (op is STACK))) or self._general(node)

    def _pointwise(self, node: Node) -> str:
        name, args, kwargs = node.op.overloadpacket.__name__, list(node.args), node.kwargs
        if name == "exp" and node.level is Level.POINT and node.size >= 8:
            return f"torch.mul({self._name(args[0])}, {self._name(LOG2_E)}).exp2_()"  # faster on a CPU
        if node in self.products:
            name, args, kwargs = (
                "addcmul",
                list(self._operands(node)),
                {"value": kwargs["alpha"]} if kwargs else {},
            )
        elif name == "add" and kwargs == {"alpha": -1}:
            name, kwargs = "sub", {}
        elif name == "pow" and args[1] == 2 and args[0].value.dtype == node.value.dtype:
            name, args = "mul", [args[0], args[0]]
        elif name in COMPARISONS and isinstance(args[1], int | float) and args[0].value.is_floating_point():
            args[1] = args[0].value.new_tensor(args[1])  # torch would make this tensor in every call
        if name in ("add", "mul") and not kwargs and self._may_overwrite(args[1], node):
            args[:2] = args[1], args[0]
        if self._may_overwrite(args[0], node) and hasattr(Tensor, f"{name}_") and name != "polygamma":
            return f"{self._name(args[0])}.{name}_({self._arguments(args[1:], kwargs)})"
        return self._call(getattr(torch, name, node.op), *args, **kwargs)

    def _may_overwrite(self, x: Any, node: Node) -> bool:
        if not isinstance(x, Node) or x in self.inputs or x in self.viewed:
            return False
        is_alike = x.level is node.level and x.shape == node.shape and x.value.dtype == node.value.dtype
        return is_alike and _allocates(x) and self._ends(x, node)

    def _along(self, node: Node, rank: int) -> str | None:
        args, names = [], []
        for number, argument in enumerate(a for a in schema(node.op).arguments if not a.kwarg_only):
            value = node.args[number] if number < len(node.args) else argument.default_value
            if argument.name in ("dim", "dims", "dim0", "dim1"):
                if not rank or value in (None, []):
                    return None
                names.append(argument.name)
                value = value % rank if isinstance(value, int) else [dim % rank for dim in value]
            if isinstance(value, Node):
                args.append(self._like(value, node))
            elif node.op in (STACK, CAT) and not number:
                args.append(
                    f"[{', '.join(self._like(part, node) for part in value if part.size or not node.size)}]"
                )
            else:
                args.append(self._name(value))
        name = node.op.overloadpacket.__name__
        function = node.op if name in ("slice", SOFTMAX_BACKWARD) else getattr(torch, name, node.op)
        args += [f"{key}={self._name(value)}" for key, value in node.kwargs.items()]
        return f"{self._name(function)}({', '.join(args)})" if names else None

    def _product(self, node: Node) -> str:
        (a, b), (left, right, result) = node.args, PRODUCTS[node.op].split(",")
        if node.op is aten.mv.default and a.level < Level.POINT and b.level is node.level:
            return self._call(_shared_matrix_times if a.level < Level.DATA else _matrix_times, a, b)
        return self._call(torch.einsum, f"{left}bn,{right}bn->{result}bn", a, b)

    def _indexed(self, node: Node) -> str:
        x, dim, index, *source = node.args
        dim %= len(x.shape)
        rest = "".join(f", {self._like(part, node)}" for part in source)
        if index.level < Level.DATA:
            name, positions = "index_add" if source else "index_select", f"{self._name(index)}[:, 0, 0]"
        else:
            name, shape = "scatter_add" if source else "gather", (source or [node])[0].shape
            aligned = _sizes([index.size, *[1] * (len(shape) - dim - 1)], index.level)
            positions = f"{self._name(index)}.reshape({aligned}).expand({_sizes(shape, node.level)})"
        return f"torch.{name}({self._like(x, node)}, {dim}, {positions}{rest})"

    def _general(self, node: Node) -> str:
        """Any other operation is batched by vmap."""
        op, kwargs, template = node.op, node.kwargs, mapped(lambda _: ..., node.args)

        def one(*parents: Tensor) -> Any:
            remaining = iter(parents)
            return op(*mapped(lambda _: next(remaining), template, type(...)), **kwargs)

        dims = tuple(None if parent.level < Level.DATA else 0 for parent in node.parents)
        function = self._name(partial(_vmapped, torch.vmap(one, dims) if 0 in dims else one, dims))
        return f"{function}({BATCH[node.level]}, {self._arguments(node.parents, {})})"


def _sizes(shape: Sequence[int], level: Level) -> str:
    return ", ".join([*map(str, shape), BATCH[level]])


def _allocates(node: Node) -> bool:
    """Whether the result has memory of its own."""
    return is_pointwise(node.op) or node.op in (
        SUM,
        STACK,
        CAT,
        CROSS_ENTROPY,
        aten.index_select.default,
        aten.mv.default,
    )


def _looped(loop: RolledLoop) -> Callable[..., list[Tensor]]:
    body = lower(loop.body.inputs, [node for node in loop.body.nodes if node.op], loop.body.outputs)

    def run(b: int, n: int, tensors: Sequence[Tensor]) -> list[Tensor]:
        def whole(x: Tensor) -> Tensor:
            return x.expand(*x.shape[:-2], b, n)

        states, series, fixed = loop.parts([whole(x) for x in tensors])
        rows: list[Any] = [None] * loop.rounds
        for index in range(loop.rounds)[:: -1 if loop.is_reversed else 1]:
            outputs = [whole(x) for x in body(b, n, *states, *(x[index] for x in series), *fixed)]
            states, rows[index] = outputs[: len(states)], outputs[len(states) :]
        return [*states, *map(torch.stack, zip(*rows, strict=True))]

    return run


def _vmapped(
    function: Callable[..., Any], dims: Sequence[int | None], b: int, n: int, *tensors: Tensor
) -> Any:
    results = function(
        *(
            x[..., 0, 0] if dim is None else x.expand(*x.shape[:-2], b, n).flatten(-2).movedim(-1, 0)
            for x, dim in zip(tensors, dims, strict=True)
        )
    )

    def batched(x: Tensor) -> Tensor:
        return x.movedim(0, -1).unflatten(-1, (b, n)) if 0 in dims else x[..., None, None]

    return batched(results) if isinstance(results, Tensor) else [batched(x) for x in results]


def _shared_matrix_times(matrix: Tensor, vector: Tensor) -> Tensor:
    return torch.mm(matrix[:, :, 0, 0], vector.flatten(1)).view(-1, *vector.shape[1:])


def _matrix_times(matrix: Tensor, vector: Tensor) -> Tensor:
    return torch.bmm(matrix[..., 0].permute(2, 0, 1), vector.transpose(0, 1)).transpose(0, 1)


def _cross_entropy(logits: Tensor, y: Tensor) -> Tensor:
    """log(1 + exp(logits)) - y logits, three times as fast as torch's own on a CPU."""
    softplus = logits.clamp(-30, 30).mul_(LOG2_E).exp2_().log1p_().clamp_min_(logits)
    return softplus.addcmul_(logits, y, value=-1)
