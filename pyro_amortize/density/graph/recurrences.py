"""Linear recurrences x[t] = a[t] x[t-1] + b[t], solved in log T steps and not in T.

Learning rules, smoothers, autoregressions and GARCH variances are all of this form. The method is odd-even
reduction (Blelloch 1990, https://www.cs.cmu.edu/~guyb/papers/Ble93.pdf).
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pyro_amortize.density.graph.nodes import SELECT, STACK, Builder, Node, aten

_library = torch.library.Library("pyro_amortize", "FRAGMENT")
_library.define("scan(Tensor a, Tensor b) -> Tensor")
# Along the first dimension, with x[0] = b[0]. It is one operation, so that a graph holds it as one node.
SCAN = torch.ops.pyro_amortize.scan.default


def _scan(a: Tensor, b: Tensor) -> Tensor:
    x = b.clone(memory_format=torch.contiguous_format)
    _reduce(a, x)
    return x


def _reduce(a: Tensor, x: Tensor) -> None:
    if len(x) > 1:
        odd, factor = x[1::2], a[1::2]
        odd.addcmul_(factor, x[:-1:2])
        _reduce(factor * a[:-1:2], odd)
        x[2::2].addcmul_(a[2::2], x[1:-1:2])


def _keep(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0], output)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
    """The same recurrence, backwards in time."""
    a, x = ctx.saved_tensors
    adjoint = SCAN(torch.cat([a[:1], a[1:].flip(0)]), gradient.flip(0)).flip(0)
    return adjoint * torch.cat([torch.zeros_like(x[:1]), x[:-1]]), adjoint


_library.impl("scan", _scan, "CompositeExplicitAutograd")
_library.impl("scan", lambda a, b: b.new_empty(b.shape), "Meta")
torch.library.register_autograd(SCAN, _backward, setup_context=_keep, lib=_library)

# The arguments in which each operation is linear: in all of them together, or in any one.
ADDITIVE = {aten.add: (0, 1), aten.sub: (0, 1), aten.rsub: (0, 1), aten.neg: (0,), aten.where: (1, 2)}
MULTIPLICATIVE = {aten.mul: (0, 1), aten.div: (0,)}


def solve(cycle: Sequence[Node], states: Sequence[Node]) -> bool:
    """If each of `states` is affine in the one before it, make them the rows of one scan, in place.

    Args:
        cycle: All rounds of the operations that feed each other, in order.
        states: The rounds of one of them.
    """
    builder, example, is_state = Builder(), states[0].value, set(states)
    zero, one = builder.constant(torch.zeros_like(example)), builder.constant(torch.ones_like(example))
    forms: dict[Node, tuple[Node, Node, Node]] = {}  # node = a state + b, as (state, a, b)
    steps: list[tuple[Node, Node, Node]] = []
    for node in cycle:
        inside = {i: forms[x] for i, x in enumerate(node.args) if isinstance(x, Node) and x in forms}
        if len(inside) != sum(parent in forms for parent in node.parents):
            return False
        if not inside and node not in is_state:
            continue
        family: Any = getattr(node.op, "overloadpacket", None)
        linear = ADDITIVE.get(family, MULTIPLICATIVE.get(family, ()) if len(inside) == 1 else ())
        if inside and (
            not inside.keys() <= set(linear)
            or "rounding_mode" in node.kwargs
            or (node.shape, node.value.dtype) != (example.shape, example.dtype)
            or any(form[0] is not steps[-1][0] for form in inside.values())
        ):
            return False
        a, b = list(node.args), list(node.args)
        for i in linear:
            if i in inside:
                _, a[i], b[i] = inside[i]
            elif family in ADDITIVE:
                a[i] = zero if isinstance(a[i], Node) else 0
        builder.place = (node.place, "a")
        slope = builder.make(node.op, *a, **node.kwargs) if inside else zero
        builder.place = (node.place, "b")
        vanishes = family in MULTIPLICATIVE and any(b[i] is zero for i in inside)
        offset = zero if vanishes else builder.make(node.op, *b, **node.kwargs)
        if node in is_state:
            steps.append((node, slope, offset))
        forms[node] = (node, one, zero) if node in is_state else (steps[-1][0], slope, offset)
    if not example.is_floating_point():
        return False
    builder.place = None
    _, slopes, offsets = zip(*steps, strict=True)
    rows = builder.make(SCAN, builder.emit(STACK, slopes), builder.emit(STACK, offsets))
    for row, node in enumerate(states):
        node.op, node.args, node.kwargs, node.parents = SELECT, (rows, 0, row), {}, (rows,)
    return True
