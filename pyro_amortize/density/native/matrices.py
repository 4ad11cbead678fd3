"""Products, Cholesky factors and triangular solves. Large ones go to torch, whose blocked code is faster."""

import math
import operator
from collections.abc import Callable
from typing import Any, Protocol

from pyro_amortize.density.native.assembling import Assembler, broadcast_shape
from pyro_amortize.density.native.code import INT64, Function, Operand, Value
from pyro_amortize.density.native.statements import MatrixRoutine, Space, View

MAX_MULTIPLICATIONS = 2**20  # for one pair of matrices at one point
_MIN_LAYER, _MAX_LAYER, _ROWS_AT_ONCE = 8, 512, 8


class Elements(Protocol):
    """A matrix in generated code."""

    def __getitem__(self, index: tuple[Operand, ...]) -> Value: ...

    def __setitem__(self, index: tuple[Operand, ...], value: Value) -> None: ...


def _require_small(multiplications: float) -> None:
    if multiplications > MAX_MULTIPLICATIONS:
        raise NotImplementedError


def _times_vector(a: Assembler, matrix: View, vector: View) -> View:
    """Of any size: each row is used as soon as it is read, by the gradient too."""
    return a.reduce([len(matrix.shape) - 1], matrix, vector, compute=operator.mul)


def _times_matrix(a: Assembler, left: View, right: View) -> View:
    rows, columns = left.shape[-2], right.shape[-1]
    if min(rows, columns) > 1:
        _require_small(rows * left.shape[-1] * columns)
    if rows == 1 and _is_layer(right.transposed()):
        return _layer(a, right.transposed(), left.transposed()).transposed()
    if columns == 1 and _is_layer(left):
        return _layer(a, left, right)
    *batch, row, column = range(len(left.shape))
    left, right = left.arranged([*batch, row, None, column]), right.arranged([*batch, None, column, row])
    return a.reduce([column + 1], left, right, compute=operator.mul).selected(-1, 0)


def _is_layer(matrix: View) -> bool:
    """Whether it is small, and the same at all points, as the weights of a network are."""
    is_fixed = matrix.buffer.space is not Space.LANES and not matrix.lookups
    return is_fixed and all(_MIN_LAYER <= size <= _MAX_LAYER for size in matrix.shape[-2:])


def _layer(a: Assembler, matrix: View, column: View) -> View:
    """Their product, some rows at a time, whose sums stay in registers and do not wait for each other."""
    rows, inner = matrix.shape[-2:]
    result, whole = a.fresh(column.kind, [*matrix.shape[:-1], 1]), rows - rows % _ROWS_AT_ONCE

    def write(function: Function, weights: Elements, x: Elements, y: Elements) -> None:
        def some_rows(first: Operand, count: int) -> None:
            totals = [function.variable(weights[first + i, 0] * x[0, 0]) for i in range(count)]
            with function.loop(1, inner) as k:
                value = x[k, 0]
                for i, total in enumerate(totals):
                    total[0] = total[0] + weights[first + i, k] * value
            for i, total in enumerate(totals):
                y[first + i, 0] = total[0]

        with function.loop(0, whole, _ROWS_AT_ONCE) as first:
            some_rows(first, _ROWS_AT_ONCE)
        if whole < rows:
            some_rows(whole, rows - whole)

    _routine(a, write, rows * inner, [matrix, column], [result])
    return result


def _plus_product(product: Callable[..., View]) -> Callable[..., View]:
    def operation(
        a: Assembler, base: View, left: View, right: View, beta: float = 1, alpha: float = 1
    ) -> View:
        found = product(a, left, right)
        found = found.selected(-1, 0) if product is _times_vector else found
        return a.map(lambda x, y: x * alpha + y * beta if beta else x * alpha, found, base)

    return operation


def _routine(
    a: Assembler, write: Callable[..., None], work: int, sources: list[View], targets: list[View]
) -> None:
    """The views have the same leading dimensions, and two more."""
    if math.prod(targets[0].shape):
        *batch, row, column = range(len(targets[0].shape))
        dims = [*(dim for dim in batch if targets[0].shape[dim] > 1), row, column]
        sources, targets = ([view.arranged(dims) for view in views] for views in (sources, targets))
        a.statements.append(MatrixRoutine(targets[0].shape[:-2], sources, targets, write, work))


def _cholesky(a: Assembler, x: View, upper: bool = False, check_errors: bool = False) -> list[Any]:
    """With LAPACK's report: the order of the first minor that is not positive, or zero."""
    size = x.shape[-1]
    _require_small(size**3 / 3)
    factor, report = a.full(0, x.kind, x.shape), a.full(0, INT64, [*x.shape[:-2], 1, 1])

    def write(function: Function, matrix: Elements, lower: Elements, failure: Elements) -> None:
        with function.loop(0, size) as j:
            pivot = _less_products(function, matrix[j, j], j, lambda k: lower[j, k] * lower[j, k])
            is_first = failure[0, 0].equals(0) & ~(pivot > 0)
            failure[0, 0] = is_first.select((j + 1).spread(pivot.lanes), failure[0, 0])
            lower[j, j] = root = pivot.intrinsic("sqrt")
            inverse = 1 / root
            with function.loop(j + 1, size) as i:
                rest = _less_products(function, matrix[i, j], j, lambda k: lower[i, k] * lower[j, k])
                lower[i, j] = rest * inverse

    turned = [view.transposed() if upper else view for view in (x, factor)]
    _routine(a, write, size**3 // 2 + 30 * size, turned[:1], [turned[1], report])
    return [factor, report.selected(-1, 0).selected(-1, 0)]


def _solve_triangular(
    a: Assembler, matrix: View, right: View, upper: bool, left: bool = True, unitriangular: bool = False
) -> View:
    if not left:
        return _solve_triangular(
            a, matrix.transposed(), right.transposed(), not upper, True, unitriangular
        ).transposed()
    if not matrix.size or not right.size:
        raise NotImplementedError
    size, columns = right.shape[-2:]
    _require_small(size**2 * min(columns, size) / 2)
    batch = broadcast_shape([view.selected(-1, 0).selected(-1, 0) for view in (matrix, right)])
    result = a.copied(right.expanded([*batch, size, columns]))

    def write(function: Function, lower: Elements, x: Elements) -> None:
        with function.loop(0, size) as i:
            if columns == 1:
                x[i, 0] = _less_products(function, x[i, 0], i, lambda k: lower[i, k] * x[k, 0])
            else:  # along the rows, where no sum waits for the one before it
                with function.loop(0, i) as k:
                    weight = lower[i, k]
                    with function.loop(0, columns) as j:
                        x[i, j] = x[i, j] - weight * x[k, j]
            if not unitriangular:
                inverse = 1 / lower[i, i]
                with function.loop(0, columns) as j:
                    x[i, j] = x[i, j] * inverse

    # Read backwards, an upper triangle is a lower one.
    matrix = matrix.expanded([*batch, size, size])
    turned = (matrix.flipped([-2, -1]), result.flipped([-2])) if upper else (matrix, result)
    _routine(a, write, 2 * size**2 * columns + 10 * size, [turned[0]], [turned[1]])
    return result


def _less_products(
    function: Function, start: Value, count: Value, product: Callable[[Value], Value]
) -> Value:
    rest = function.variable(start)
    with function.loop(0, count) as k:
        rest[0] = rest[0] - product(k)
    return rest[0]


OPERATIONS: dict[str, Callable[..., Any]] = {
    "dot": _times_vector,
    "mv": _times_vector,
    "mm": _times_matrix,
    "bmm": _times_matrix,
    "addmv": _plus_product(_times_vector),
    "addmm": _plus_product(_times_matrix),
    "baddbmm": _plus_product(_times_matrix),
    "linalg_cholesky_ex": _cholesky,
    "linalg_solve_triangular": _solve_triangular,
}
