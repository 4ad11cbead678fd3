"""torch's operations that are not pointwise, as views and statements.

Each takes its operation's own arguments, with views for tensors. A result may lack dimensions of length 1.
`NotImplementedError` hands the operation to torch.
"""

import math
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch

from pyro_amortize.density.native import matrices
from pyro_amortize.density.native.assembling import KINDS, Assembler, addresses, broadcast_shape, looked_up
from pyro_amortize.density.native.code import BOOL, DOUBLE, INT64, Value
from pyro_amortize.density.native.elementary import exp, log
from pyro_amortize.density.native.pointwise import add, maximum, minimum
from pyro_amortize.density.native.statements import Buffer, Lookup, View

_MAX_PIECES = 8  # more are copied by one loop over a table, so that the code does not grow with them


def _split(x: View, sizes: Sequence[int] | int, dim: int = 0) -> list[View]:
    starts = range(0, max(x.shape[dim], 1), sizes) if isinstance(sizes, int) else [0, *accumulate(sizes[:-1])]
    return [x.sliced(dim, start, end) for start, end in zip(starts, [*starts[1:], None], strict=True)]


# These only read the same memory in another way. None means that it must be copied.
VIEWS: dict[str, Callable[..., Any]] = {
    "detach": lambda x: x,
    "expand": View.expanded,
    "reshape": View.reshaped,
    "select": View.selected,
    "slice": View.sliced,
    "flip": View.flipped,
    "diagonal": View.diagonal,
    "t": View.transposed,
    "transpose": View.transposed,
    "permute": View.arranged,
    "split": _split,
    "split_with_sizes": _split,
    "unbind": lambda x, dim=0: [x.selected(dim, row) for row in range(x.shape[dim])],
}


def _dims(x: View, dim: Sequence[int] | int | None) -> list[int]:
    """No dimension means all."""
    chosen = [dim] if isinstance(dim, int) else dim or range(len(x.shape))
    return [each % len(x.shape) for each in chosen] if x.shape else []


def _widened(a: Assembler, x: View, dtype: torch.dtype | None) -> View:
    """As torch accumulates it."""
    if dtype is not None and dtype not in KINDS:
        raise NotImplementedError
    kind = KINDS[dtype] if dtype else INT64 if x.kind == BOOL else x.kind
    return x if kind == x.kind else a.copied(x, kind)


def _sum(a: Assembler, x: View, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> View:
    return a.reduce(_dims(x, dim), _widened(a, x, dtype))


def _mean(a: Assembler, x: View, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> View:
    count = math.prod(x.shape[each] for each in _dims(x, dim))
    return a.map(lambda total: total / count, _sum(a, x, dim, dtype=dtype))


def _prod(a: Assembler, x: View, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> View:
    return a.reduce(_dims(x, dim), _widened(a, x, dtype), combine=operator.mul, initial=1)


def _logical(initial: bool, a: Assembler, x: View, dim: Any = None, keepdim: bool = False) -> View:
    if dim in ([], ()):  # which here means no dimension
        raise NotImplementedError
    combine = operator.and_ if initial else operator.or_
    return a.reduce(_dims(x, dim), x, combine=combine, initial=initial, kind=BOOL)


def _extreme(sign: int, a: Assembler, x: View, dim: Any = None, keepdim: bool = False) -> View:
    limit = {INT64: 2**63 - 1, BOOL: sign < 0}.get(x.kind, math.inf)
    return a.reduce(_dims(x, dim), x, combine=maximum if sign > 0 else minimum, initial=-sign * limit)


def _place_of_extreme(sign: int, a: Assembler, x: View, dim: Any = None, keepdim: bool = False) -> View:
    """The first, if there are several."""
    x, dim = (a.reshaped(x, [x.size]), 0) if dim is None or not x.shape else (x, dim % len(x.shape))
    count = x.shape[dim]
    places = a.constant(torch.arange(count).view(-1, *[1] * (len(x.shape) - dim - 1)))

    def candidate(place: Value, value: Value, best: Value) -> Value:
        return (value.equals(best) | value.is_nan()).select(place, count - 1)

    best = _extreme(sign, a, x, dim)
    return a.reduce([dim], places, x, best, compute=candidate, combine=minimum, initial=count - 1)


def _extreme_and_place(sign: int, a: Assembler, x: View, dim: Any = None, keepdim: bool = False) -> Any:
    """`torch.max`. Each result is computed only if it is used."""
    if not isinstance(dim, int):
        return _extreme(sign, a, x)
    dims = _dims(x, dim)
    shape = [1 if each in dims else size for each, size in enumerate(x.shape) if keepdim or each not in dims]
    return [lambda f=f: a.reshaped(f(sign, a, x, dim), shape) for f in (_extreme, _place_of_extreme)]


def _logsumexp(a: Assembler, x: View, dim: Any, keepdim: bool = False) -> View:
    if x.kind in (BOOL, INT64):
        raise NotImplementedError
    top = a.map(lambda value: abs(value).equals(math.inf).select(0, value), _extreme(1, a, x, dim))
    total = a.reduce(_dims(x, dim), x, top, compute=lambda value, shift: exp(value - shift))
    return a.map(lambda value, shift: log(value) + shift, total, top)


def _softmax(a: Assembler, x: View, dim: int, _: bool) -> View:
    weights = a.map(lambda value, top: exp(value - top), x, _extreme(1, a, x, dim))
    return a.map(operator.truediv, weights, _sum(a, weights, dim))


def _log_softmax(a: Assembler, x: View, dim: int, _: bool) -> View:
    shifted = a.map(operator.sub, x, _extreme(1, a, x, dim))
    return a.map(operator.sub, shifted, a.map(log, a.reduce(_dims(x, dim), shifted, compute=exp)))


def _softmax_backward(a: Assembler, slope: View, y: View, dim: int, _: Any) -> View:
    mean = a.reduce(_dims(y, dim), slope, y, compute=operator.mul)
    return a.map(lambda own, weight, average: weight * (own - average), slope, y, mean)


def _log_softmax_backward(a: Assembler, slope: View, y: View, dim: int, _: Any) -> View:
    return a.map(lambda own, value, total: own - exp(value) * total, slope, y, _sum(a, slope, dim))


def _cumsum(a: Assembler, x: View, dim: int, dtype: Any = None) -> View:
    x = _widened(a, x, dtype)
    kind = INT64 if x.kind == INT64 else DOUBLE  # as torch does on a CPU
    return a.running(
        dim % max(len(x.shape), 1), lambda total, value: total + value.to(kind), x, state_kind=kind
    )


def _scan(a: Assembler, slope: View, offset: View) -> View:
    is_first = a.constant((torch.arange(offset.shape[0]) == 0).view(-1, *[1] * (len(offset.shape) - 1)))

    def step(state: Value, b: Value, factor: Value, starts: Value) -> Value:
        return starts.select(0, factor) * state + b

    return a.running(0, step, offset, slope, is_first, state_kind=offset.kind)


def _cat(a: Assembler, parts: Sequence[View], dim: int = 0) -> View:
    kinds = {part.kind for part in parts}
    parts = [part for part in parts if part.size] or parts[:1]
    if len(kinds) > 1:
        raise NotImplementedError
    shape, sizes = list(parts[0].shape), [part.shape[dim] for part in parts]
    shape[dim] = sum(sizes)
    result = a.fresh(parts[0].kind, shape)
    by_buffer: dict[tuple[Buffer, int], list[tuple[View, View]]] = defaultdict(list)
    for part, place in zip(parts, _split(result, sizes, dim), strict=True):
        by_buffer[part.buffer, part.per_round].append((place, part))
    for (buffer, per_round), pairs in by_buffer.items():
        if len(pairs) > _MAX_PIECES and not per_round:
            to, of = (
                torch.cat([addresses(view).flatten() for view in views]) for views in zip(*pairs, strict=True)
            )
            pairs = [(a.table(to, result.buffer), a.table(of, buffer))]
        for place, part in pairs:
            a.copy(place, part)
    return result


def _stack(a: Assembler, parts: Sequence[View], dim: int = 0) -> View:
    dims: list[int | None] = list(range(len(parts[0].shape)))
    dims.insert(dim % (len(dims) + 1), None)
    return _cat(a, [part.arranged(dims) for part in parts], dim)


def _into_zeros(choose: Callable[..., View], a: Assembler, part: View, shape: Any, *where: Any) -> View:
    result = a.full(0, part.kind, shape)
    a.copy(choose(result, *where), part)
    return result


def _into_copy(choose: Callable[..., View], a: Assembler, base: View, part: View, *where: Any) -> View:
    result = a.copied(base)
    a.copy(choose(result, *where), part)
    return result


def _diag_embed(a: Assembler, x: View, offset: int = 0, first: int = -2, second: int = -1) -> View:
    shape = list(x.shape[:-1])
    for dim in sorted(each % (len(x.shape) + 1) for each in (first, second)):
        shape.insert(dim, x.shape[-1] + abs(offset))
    return _into_zeros(View.diagonal, a, x, shape, offset, first, second)


def _pad(a: Assembler, x: View, pad: Sequence[int], value: float = 0) -> View:
    """A negative padding cuts."""
    ends = [(-1 - dim, pad[2 * dim], pad[2 * dim + 1]) for dim in range(len(pad) // 2)]
    shape = list(x.shape)
    for dim, before, after in ends:
        shape[dim] += before + after
    inside = result = a.full(value, x.kind, shape)
    for dim, before, after in ends:
        x = x.sliced(dim, max(-before, 0), max(x.shape[dim] - max(-after, 0), 0))
        inside = inside.sliced(dim, max(before, 0), max(before, 0) + x.shape[dim])
    a.copy(inside, x)
    return result


def _triangle(choose: Callable[..., torch.Tensor], a: Assembler, x: View, diagonal: int = 0) -> View:
    inside = a.constant(choose(torch.ones(x.shape[-2:], dtype=torch.bool), diagonal))
    return a.map(lambda value, keeps: keeps.select(value, 0), x, inside)


def _along(x: View, dim: int, index: View, shape: Sequence[int]) -> View:
    """`x` at `index` along one dimension, and at its own place along the others."""
    if not x.shape or len(shape) != len(x.shape):
        raise NotImplementedError
    dim %= len(x.shape)
    dims = [None if each == dim else each for each in range(len(x.shape))]
    return looked_up(x, dims, shape, Lookup(index, x.strides[dim], x.shape[dim]))


def _rows(x: View, dim: int, index: View) -> View:
    """As `index_select` takes them."""
    if not x.shape:
        raise NotImplementedError
    dim %= len(x.shape)
    aligned = index.arranged([0 if index.shape else None, *[None] * (len(x.shape) - dim - 1)])
    return _along(x, dim, aligned, [*x.shape[:dim], index.size, *x.shape[dim + 1 :]])


def _indexed(x: View, indices: Sequence[View | None]) -> View:
    """`x[indices]`. The indices' own dimensions go where they were if they are neighbours, or else first."""
    chosen = {dim: index for dim, index in enumerate(indices) if index is not None}
    block, rest = broadcast_shape(list(chosen.values())), [d for d in range(len(x.shape)) if d not in chosen]
    at = min(chosen) if max(chosen) - min(chosen) < len(chosen) else 0
    shape = [*(x.shape[dim] for dim in rest[:at]), *block, *(x.shape[dim] for dim in rest[at:])]
    lookups = [
        Lookup(
            index.arranged([*range(len(index.shape)), *[None] * len(rest[at:])]),
            x.strides[dim],
            x.shape[dim],
            True,
        )
        for dim, index in chosen.items()
    ]
    return looked_up(x, [*rest[:at], *[None] * len(block), *rest[at:]], shape, *lookups)


def _written(a: Assembler, base: View, choose: Callable[[View], View], values: View, adds: bool) -> View:
    if len(values.shape) > len((places := choose(result := a.copied(base))).shape):
        raise NotImplementedError
    a.assign([places], lambda value: value, [values], add if adds else None)
    return result


def _index_add(a: Assembler, base: View, dim: int, index: View, values: View, alpha: float = 1) -> View:
    values = values if alpha == 1 else a.map(lambda value: value * alpha, values)
    return _written(a, base, lambda x: _rows(x, dim, index), values, adds=True)


def _index_put(a: Assembler, base: View, indices: Any, values: View, accumulate: bool = False) -> View:
    return _written(a, base, lambda x: _indexed(x, indices), values, accumulate)


def _scatter(
    adds: bool, a: Assembler, base: View, dim: int, index: View, values: Any, **options: Any
) -> View:
    if options:
        raise NotImplementedError
    if isinstance(values, View):
        values = values.arranged(range(len(values.shape)), index.shape)
    else:
        values = a.literal(values, base.kind)
    return _written(a, base, lambda x: _along(x, dim, index, index.shape), values, adds)


# For each operation with indices: their argument, the dimension's, and whether they may be negative.
INDICES: dict[str, tuple[int, int | None, bool]] = {
    **dict.fromkeys(["index_select", "index_add", "gather", "scatter", "scatter_add"], (2, 1, False)),
    **dict.fromkeys(["index", "index_put"], (1, None, True)),
}
OPERATIONS: dict[str, Callable[..., Any]] = {
    "to": lambda a, x, dtype: a.copied(x, KINDS[dtype]),
    "sum": _sum,
    "mean": _mean,
    "prod": _prod,
    "all": partial(_logical, True),
    "any": partial(_logical, False),
    "amax": partial(_extreme, 1),
    "amin": partial(_extreme, -1),
    "max": partial(_extreme_and_place, 1),
    "min": partial(_extreme_and_place, -1),
    "argmax": partial(_place_of_extreme, 1),
    "argmin": partial(_place_of_extreme, -1),
    "logsumexp": _logsumexp,
    "_softmax": _softmax,
    "_log_softmax": _log_softmax,
    "_softmax_backward_data": _softmax_backward,
    "_log_softmax_backward_data": _log_softmax_backward,
    "cumsum": _cumsum,
    "scan": _scan,
    "cat": _cat,
    "stack": _stack,
    "select_backward": partial(_into_zeros, View.selected),
    "slice_backward": partial(_into_zeros, View.sliced),
    "diagonal_backward": partial(_into_zeros, View.diagonal),
    "select_scatter": partial(_into_copy, View.selected),
    "slice_scatter": partial(_into_copy, View.sliced),
    "diagonal_scatter": partial(_into_copy, View.diagonal),
    "diag_embed": _diag_embed,
    "constant_pad_nd": _pad,
    "tril": partial(_triangle, torch.tril),
    "triu": partial(_triangle, torch.triu),
    "index_select": lambda a, x, dim, index: a.copied(_rows(x, dim, index)),
    "gather": lambda a, x, dim, index, sparse_grad=False: a.copied(_along(x, dim, index, index.shape)),
    "index": lambda a, x, indices: a.copied(_indexed(x, indices)),
    "index_add": _index_add,
    "index_put": _index_put,
    "scatter": partial(_scatter, False),
    "scatter_add": partial(_scatter, True),
    **matrices.OPERATIONS,
}
