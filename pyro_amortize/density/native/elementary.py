"""Elementary and special functions of vectors, from their series (Abramowitz and Stegun 1964, ch. 4 and 6).

Each is right over the whole range of floats. Where a series does not hold, as for the log-gamma function of a
negative number, the C library is called for each lane.
"""

import math
from collections.abc import Callable, Sequence
from functools import wraps
from typing import NamedTuple

from pyro_amortize.density.native.code import BOOL, DOUBLE, FLOAT, INT32, INT64, Value


class _Format(NamedTuple):
    integer: str
    mantissa: int  # bits
    bias: int  # of the exponent
    stirling_from: int  # from here Stirling's series, with so many terms, is exact to rounding
    stirling_terms: int

    @property
    def eps(self) -> float:
        return 2.0**-self.mantissa


_FORMATS = {FLOAT: _Format(INT32, 23, 127, 4, 3), DOUBLE: _Format(INT64, 52, 1023, 10, 7)}
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)  # B_2, B_4, ...
# Constants in parts whose products with a small integer are exact (Cody and Waite 1980).
_LOG_2 = {FLOAT: (355 / 512, math.log(2) - 355 / 512), DOUBLE: (0.6931471803691238, 1.9082149292705877e-10)}
_HALF_PI = (1.5707963267341256, 6.077100506303966e-11, 2.0222662487959506e-21)
_MAX_ANGLE = 1e5  # up to which those parts reduce an angle exactly


def largest(like: Value) -> float:
    """The largest finite number of this type."""
    form = _FORMATS[like.kind]
    return (2 - form.eps) * 2.0**form.bias


def routine(write: Callable[..., Value]) -> Callable[..., Value]:
    """Write a function of floats once and call it, which compiles faster, or in hot code write it in line."""

    @wraps(write)
    def call(*arguments: Value) -> Value:
        first = arguments[0]
        if first.function.is_hot:
            return write(*arguments)
        return _called(write.__name__, write, arguments)

    return call


def _called(name: str, write: Callable[..., Value], arguments: Sequence[Value]) -> Value:
    first = arguments[0]
    module, name = first.function.module, f"{name}.{first.lanes}.{first.kind}"
    if name not in module.defined:
        function, parameters = module.define(name, [x.type for x in arguments], first.type)
        function.finish(write(*parameters))
    return first.function.call(name, arguments, first.kind, first.lanes)


def by_library(name: str, *arguments: Value) -> Value:
    """The C library's function of this name, lane by lane, in double precision."""

    def write(*vectors: Value) -> Value:
        function, lanes = vectors[0].function, vectors[0].lanes
        results = function.stack(vectors[0].kind, lanes)
        with function.loop(0, lanes) as lane:
            found = function.call(name, [x.lane(lane).to(DOUBLE) for x in vectors], DOUBLE)
            results.scalars()[lane] = found.to(vectors[0].kind)
        return results[0]

    return _called(f"library.{name}", write, arguments)


def _unless(is_usual: Value, usual: Value, otherwise: Callable[[], Value]) -> Value:
    """`otherwise` is computed only if some lane needs it."""
    result = usual.function.variable(usual)
    with usual.function.when((~is_usual).any()):
        result[0] = is_usual.select(usual, otherwise())
    return result[0]


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """With the constant first. The even and the odd terms are summed apart, so that neither waits."""

    def horner(y: Value, terms: Sequence[float]) -> Value:
        total = y.like(terms[-1])
        for term in terms[-2::-1]:
            total = total * y + term
        return total

    if len(coefficients) < 5:
        return horner(x, coefficients)
    return horner(x * x, coefficients[::2]) + x * horner(x * x, coefficients[1::2])


def _series(x: Value, reach: float, coefficient: Callable[[int], float]) -> Value:
    """A power series that starts near 1, with as many terms as matter for |x| <= `reach`."""
    terms: list[float] = []
    while abs(coefficient(len(terms))) * reach ** len(terms) > _FORMATS[x.kind].eps / 4:
        terms.append(coefficient(len(terms)))
    return _polynomial(x, terms)


def _nearest_integer(x: Value) -> tuple[Value, Value]:
    """As a float and as an integer. Adding a large number leaves it in the last bits."""
    form = _FORMATS[x.kind]
    shifted = x + (large := 1.5 * 2.0**form.mantissa)
    return shifted - large, shifted.bits_as(form.integer) - x.like(large).bits_as(form.integer)


def _two_to(power: Value, like: Value, plus: int = 0) -> Value:
    form = _FORMATS[like.kind]
    return ((power + (form.bias + plus)) << form.mantissa).bits_as(like.kind)


def _expm1_near_zero(x: Value) -> Value:
    return x * _series(x, 0.35, lambda n: 1 / math.factorial(n + 1))


def _exp_parts(x: Value) -> tuple[Value, Value]:
    """m and k with exp(x) = m 2^k. Below the range of floats x is raised to where the result is zero."""
    form, (high, low) = _FORMATS[x.kind], _LOG_2[x.kind]
    x = x.at_least(-(form.bias + form.mantissa + 1) * math.log(2))
    k, whole = _nearest_integer(x * math.log2(math.e))
    return 1 + _expm1_near_zero(x - k * high - k * low), whole


@routine
def exp(x: Value) -> Value:
    return _scaled(*_exp_parts(x.at_most((_FORMATS[x.kind].bias + 2) * math.log(2))))


@routine
def exp2(x: Value) -> Value:
    form = _FORMATS[x.kind]
    x = x.at_least(-(form.bias + form.mantissa + 1)).at_most(form.bias + 2)
    k, whole = _nearest_integer(x)
    return _scaled(1 + _expm1_near_zero((x - k) * math.log(2)), whole)


def _scaled(mantissa: Value, power: Value) -> Value:
    half = power >> 1  # in two steps, the product overflows and underflows as it should
    return mantissa * _two_to(half, mantissa) * _two_to(power - half, mantissa)


@routine
def exp_of_minus_abs(x: Value) -> Value:
    (mantissa, power), lift = _exp_parts(-abs(x)), _FORMATS[x.kind].mantissa + 2
    return mantissa * _two_to(power, x, lift) * 2.0**-lift


@routine
def expm1(x: Value) -> Value:
    return (abs(x) < 0.35).select(_expm1_near_zero(x), exp(x) - 1)


def _log1p_by_series(x: Value, reach: float) -> Value:
    """2 artanh(x / (2 + x))."""
    s = x / (x + 2)
    return (s + s) * _series(s * s, (reach / (2 + reach)) ** 2, lambda n: 1 / (2 * n + 1))


@routine
def log(x: Value) -> Value:
    form = _FORMATS[x.kind]
    is_subnormal = x < 2.0 ** (1 - form.bias)
    bits = is_subnormal.select(x * 2.0**form.mantissa, x).bits_as(form.integer)
    power = (bits - x.like(math.sqrt(0.5)).bits_as(form.integer)) >> form.mantissa
    mantissa = (bits - (power << form.mantissa)).bits_as(x.kind)
    k = power.to(INT32).to(x.kind) - is_subnormal.select(x.like(form.mantissa), 0)
    found = k * math.log(2) + _log1p_by_series(mantissa - 1, math.sqrt(2) - 1)
    return (x > 0).select((x < math.inf).select(found, x), x.equals(0).select(x.like(-math.inf), math.nan))


@routine
def log1p(x: Value) -> Value:
    """The second term restores what rounding takes from 1 + x."""
    total = x + 1
    lost = (x - (total - 1)) / total
    return log(total) + lost.is_finite().select(lost, 0)


@routine
def log1p_of_exp_of_minus_abs(x: Value) -> Value:
    return _log1p_by_series(exp_of_minus_abs(x), 1)


def softplus(x: Value) -> Value:
    return x.at_least(0) + log1p_of_exp_of_minus_abs(x)


@routine
def sigmoid(x: Value) -> Value:
    small = exp_of_minus_abs(x)
    return (x > 0).select(1, small) / (small + 1)


@routine
def tanh(x: Value) -> Value:
    less = expm1(-2 * abs(x))
    return (less / (less + 2)).intrinsic("copysign", x)


@routine
def power(x: Value, y: Value) -> Value:
    """In double precision, since the exponential magnifies the logarithm's rounding."""
    usual = exp(y.to(DOUBLE) * log(x.to(DOUBLE))).to(x.kind)
    return _unless((x > 0) & x.is_finite() & y.is_finite(), usual, lambda: by_library("pow", x, y))


def _sine(x: Value, quarter_turns: int) -> Value:
    """sin(x + quarter_turns pi / 2)."""
    angle = x.to(DOUBLE)
    k, whole = _nearest_integer(angle * (2 / math.pi))
    for part in _HALF_PI:
        angle = angle - k * part
    rest, quadrant, reach = angle.to(x.kind), whole.to(INT32) + quarter_turns, (math.pi / 4) ** 2
    sine = rest * _series(rest * rest, reach, lambda n: (-1) ** n / math.factorial(2 * n + 1))
    cosine = _series(rest * rest, reach, lambda n: (-1) ** n / math.factorial(2 * n))
    size = (quadrant & 1).to(BOOL).select(cosine, sine)
    usual = (quadrant & 2).to(BOOL).select(-size, size)
    return _unless(abs(x) < _MAX_ANGLE, usual, lambda: by_library("cos" if quarter_turns else "sin", x))


@routine
def sin(x: Value) -> Value:
    return _sine(x, 0)


@routine
def cos(x: Value) -> Value:
    return _sine(x, 1)


@routine
def lgamma(x: Value) -> Value:
    """Stirling's series, after the recurrence has raised a small argument."""
    form = _FORMATS[x.kind]
    is_small, product = x < form.stirling_from, x
    for step in range(1, form.stirling_from):
        product = product * (x + step)
    y = is_small.select(x + form.stirling_from, x)
    terms = [b / (2 * n * (2 * n - 1)) for n, b in enumerate(_BERNOULLI[: form.stirling_terms], 1)]
    inverse = 1 / y
    tail = 0.5 * math.log(2 * math.pi / math.e) + inverse * _polynomial(inverse * inverse, terms)
    usual = (y - 0.5) * (log(y) - 1) + tail - log(is_small.select(product, 1))
    return _unless((x > 2.0 ** (1 - form.bias)) & x.is_finite(), usual, lambda: by_library("lgamma", x))


@routine
def _digamma_of_positive(x: Value) -> Value:
    form = _FORMATS[x.kind]
    is_small = x < form.stirling_from
    y = is_small.select(x + form.stirling_from, x)
    # The sum of 1 / (x + step), as one fraction.
    above, below = x.like(1), x + 1
    for step in range(2, form.stirling_from):
        above, below = above * (x + step) + below, below * (x + step)
    terms = [b / (2 * n) for n, b in enumerate(_BERNOULLI[: form.stirling_terms], 1)]
    inverse = 1 / y
    square = inverse * inverse
    skipped = is_small.select(above / below + 1 / x, 0)
    return log(y) - 0.5 * inverse - square * _polynomial(square, terms) - skipped


@routine
def digamma(x: Value) -> Value:
    def reflected() -> Value:
        wide = x.to(DOUBLE)
        part = wide - wide.intrinsic("rint")
        found = _digamma_of_positive(1 - x) - (math.pi / by_library("tan", math.pi * part)).to(x.kind)
        return part.equals(0).select(math.nan, found)

    return _unless(~(x < 0), _digamma_of_positive(x), reflected)
