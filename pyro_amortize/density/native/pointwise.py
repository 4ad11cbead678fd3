"""torch's pointwise operations as code, with torch's results for NaN, infinities and zero.

Each takes its operation's own arguments, with numbers as literals, all converted to one type.
"""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from pyro_amortize.density.native import elementary
from pyro_amortize.density.native.code import BOOL, Value
from pyro_amortize.density.native.elementary import by_library, exp, log, log1p, sigmoid, softplus

_MAX_MULTIPLIED_POWER = 8


def add(a: Value, b: Value, alpha: Value | None = None) -> Value:
    if a.kind == BOOL:
        return a | b
    return a + (b if alpha is None or alpha.number == 1 else b * alpha)


def maximum(a: Value, b: Value) -> Value:
    """NaN if either is."""
    return a.at_least(b) if _is_number(b) else ((a < b) | b.is_nan()).select(b, a)


def minimum(a: Value, b: Value) -> Value:
    """NaN if either is."""
    return a.at_most(b) if _is_number(b) else ((a > b) | b.is_nan()).select(b, a)


def _is_number(x: Value) -> bool:
    return x.number is not None and not math.isnan(x.number)


def _sub(a: Value, b: Value, alpha: Value | None = None) -> Value:
    return a - (b if alpha is None or alpha.number == 1 else b * alpha)


def _div(a: Value, b: Value, rounding_mode: str | None = None) -> Value:
    if rounding_mode:
        raise NotImplementedError("Rounded division is left to torch.")
    return a / b


def _clamp(x: Value, min: Value | None = None, max: Value | None = None) -> Value:
    x = x if min is None else maximum(x, min)
    return x if max is None else minimum(x, max)


def _pow(x: Value, y: Value) -> Value:
    if not x.is_float:
        raise NotImplementedError("Powers of integers are left to torch.")
    if y.number in (0.5, -0.5):
        return x.intrinsic("sqrt") if y.number == 0.5 else 1 / x.intrinsic("sqrt")
    if y.number is None or y.number not in range(-2, _MAX_MULTIPLIED_POWER + 1):
        return elementary.power(x, y)
    x = 1 / x if y.number < 0 else x
    product = x if y.number else x.like(1)
    for _ in range(1, abs(int(y.number))):
        product = product * x
    return product


def _sign(x: Value) -> Value:
    return (x > 0).to(x.kind) - (x < 0).to(x.kind)


def _times_log(logarithm: Callable[[Value], Value], x: Value, y: Value) -> Value:
    return (x.equals(0) & ~y.is_nan()).select(0, x * logarithm(y))


def _softplus(x: Value, beta: Value | None = None, threshold: Any = 20) -> Value:
    if beta is None or beta.number == 1:
        return (x > threshold).select(x, softplus(x))
    return (x * beta > threshold).select(x, softplus(x * beta) / beta)


def _logaddexp(a: Value, b: Value) -> Value:
    return (a.equals(b) & ~a.is_finite()).select(a, maximum(a, b) + softplus(-abs(a - b)))


def _cross_entropy(
    x: Value, y: Value, weight: Any = None, pos_weight: Any = None, reduction: Any = None
) -> Value:
    if weight is not None or pos_weight is not None or reduction is None or reduction.number:
        raise NotImplementedError("Only the plain pointwise cross entropy is written.")
    # Taking the smaller of the two parts keeps the digits of a term near zero.
    return (x > 0).select(1 - y, -y) * x + elementary.log1p_of_exp_of_minus_abs(x)


def _nan_to_num(x: Value, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Value:
    if not x.is_float:
        return x
    largest = elementary.largest(x)
    x = x.is_nan().select(0 if nan is None else nan, x)
    x = x.equals(math.inf).select(largest if posinf is None else posinf, x)
    return x.equals(-math.inf).select(-largest if neginf is None else neginf, x)


def _rounded(name: str) -> Callable[[Value], Value]:
    return lambda x: x.intrinsic(name) if x.is_float else x


def _logical(combine: Callable[..., Value]) -> Callable[..., Value]:
    return lambda *operands: combine(*(x.to(BOOL) for x in operands))


# These compute in the type of their operands, and the others in the type of their result.
PREDICATES: dict[str, Callable[..., Value]] = {
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
    "eq": Value.equals,
    "ne": Value.differs,
    "isnan": Value.is_nan,
    "isinf": lambda x: abs(x).equals(math.inf) if x.is_float else x.is_nan(),
    "logical_and": _logical(operator.and_),
    "logical_or": _logical(operator.or_),
    "logical_xor": _logical(operator.xor),
    "logical_not": _logical(operator.invert),
}
# The argument of each that is a mask, and so is not converted.
MASKS = {"where": 0, "masked_fill": 1}
POINTWISE: dict[str, Callable[..., Value]] = {
    **PREDICATES,
    "add": add,
    "sub": _sub,
    "rsub": lambda a, b, alpha=None: _sub(b, a, alpha),
    "mul": operator.mul,
    "div": _div,
    "neg": operator.neg,
    "abs": abs,
    "reciprocal": lambda x: 1 / x,
    "addcmul": lambda a, b, c, value=1: a + b * value * c,
    "addcdiv": lambda a, b, c, value=1: a + b * value / c,
    "pow": _pow,
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "rsqrt": lambda x: 1 / x.intrinsic("sqrt"),
    "sgn": _sign,
    "sign": _sign,
    "floor": _rounded("floor"),
    "ceil": _rounded("ceil"),
    "trunc": _rounded("trunc"),
    "round": _rounded("rint"),
    "maximum": maximum,
    "minimum": minimum,
    "clamp": _clamp,
    "clamp_min": maximum,
    "clamp_max": minimum,
    "relu": lambda x: x.at_least(0),
    "hardswish": lambda x: x * (x * (1 / 6) + 0.5).at_least(0).at_most(1),
    "threshold_backward": lambda slope, x, threshold: (x <= threshold).select(0, slope),
    "where": Value.select,
    "masked_fill": lambda x, mask, fill: mask.select(fill, x),
    "nan_to_num": _nan_to_num,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "bitwise_not": operator.invert,
    "exp": exp,
    "exp2": elementary.exp2,
    "expm1": elementary.expm1,
    "log": log,
    "log1p": log1p,
    "log2": lambda x: log(x) * math.log2(math.e),
    "log10": lambda x: log(x) * math.log10(math.e),
    "xlogy": partial(_times_log, log),
    "special_xlog1py": partial(_times_log, log1p),
    "logaddexp": _logaddexp,
    "sigmoid": sigmoid,
    "sigmoid_backward": lambda slope, y: slope * (1 - y) * y,
    "softplus": _softplus,
    "softplus_backward": lambda slope, x, beta, limit: (x * beta > limit).select(
        slope, slope * sigmoid(x * beta)
    ),
    "binary_cross_entropy_with_logits": _cross_entropy,
    "tanh": elementary.tanh,
    "tanh_backward": lambda slope, y: slope * (1 - y * y),
    "sin": elementary.sin,
    "cos": elementary.cos,
    "lgamma": elementary.lgamma,
    "digamma": elementary.digamma,
    **{
        name: partial(by_library, name)
        for name in "erf erfc tan asin acos atan atan2 sinh cosh asinh acosh atanh".split()  # noqa: SIM905
    },
}
