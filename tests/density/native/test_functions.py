"""Each pointwise function against torch's, over the whole range of floats."""

import math
from functools import cache

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from tests.density.native.graphs import in_machine_code

aten = torch.ops.aten
UNARY = (
    "abs neg reciprocal sqrt rsqrt sgn floor ceil trunc round relu nan_to_num exp expm1 exp2 log log1p log2 "
    "log10 sigmoid tanh sin cos tan asin acos atan sinh cosh asinh acosh atanh erf erfc lgamma digamma isnan "
    "isinf logical_not"
)
BINARY = "add sub mul div pow maximum minimum atan2 xlogy logaddexp lt le gt ge eq ne logical_and logical_xor"
FUNCTIONS = {
    **{name: lambda x, y, name=name: getattr(torch, name)(x) for name in UNARY.split()},
    **{name: getattr(torch, name) for name in BINARY.split()},
    **{f"power {p}": lambda x, y, p=p: x**p for p in (-2, -1, -0.5, 0, 0.5, 2, 3, 5, 2.5, -3)},
    "xlog1py": torch.special.xlog1py,
    "hardswish": lambda x, y: F.hardswish(x.clamp(-1e30, 1e30)),
    "softplus": lambda x, y: F.softplus(x),
    "steep softplus": lambda x, y: F.softplus(x, 2.0, 5.0),
    "softplus_backward": lambda x, y: aten.softplus_backward(y.sign(), x, 1.0, 20.0),
    "cross entropy": lambda x, y: F.binary_cross_entropy_with_logits(
        x.nan_to_num(math.nan), (y > 0).to(x.dtype), reduction="none"
    ),
    "clamp": lambda x, y: x.clamp(-1, 2),
    "clamp by a tensor": lambda x, y: x.clamp(min=y),
    "where": lambda x, y: torch.where(x > 0, x, y),
    "whole part": lambda x, y: x.nan_to_num().clamp(-1e6, 1e6).long().to(x.dtype),
}
# In units of the type's eps: relative, and absolute for those that cancel near their zeros.
RELATIVE = {"pow": 1000, "power 2.5": 1000, "power -3": 1000, "erfc": 200, "digamma": 32}
ABSOLUTE = {
    "hardswish": 2,
    "lgamma": 64,
    "digamma": 16,
    "logaddexp": 2,
    "sin": 0.01,
    "cos": 0.01,
    "cross entropy": 32,
}


def truer(name, x):
    """Just above a negative integer torch's digamma loses digits, so the reflection is done here."""
    reflected = (1 - x).digamma() - math.pi / (math.pi * (x - x.round())).tan()
    return [reflected.where((x < 0) & (x != x.round()), x.digamma())] if name == "digamma" else []


@cache
def compiled(dtype, width):
    """Over many elements the functions are written in line, and over one they are called."""

    def everything(z):
        return [z[:width] * 0 + 1, *(f(z[:width], z[width:]) for f in FUNCTIONS.values())]

    function = in_machine_code(everything, torch.ones(2 * width, dtype=dtype))
    assert not function.kernel.handovers
    return function


def disagreements(x, y, width, planted=0.0):
    """A result is compared with torch's in double precision. One that underflows may be zero."""
    limits, count = torch.finfo(x.dtype), len(x) // width * width
    x, y = x[:count], y[:count]
    outputs = compiled(x.dtype, width)(torch.cat([x.view(-1, width), y.view(-1, width)], 1)[None])[1:]
    wrong = {}
    for (name, function), found in zip(FUNCTIONS.items(), outputs, strict=True):
        found = found.flatten().double() * (1 + planted * limits.eps)
        relative = RELATIVE.get(name, 6) if x.dtype == torch.float64 else 6
        is_right = torch.zeros(count, dtype=torch.bool)
        precise = (function(x.double(), y.double()), *truer(name, x.double()))
        for expected in (function(x, y).double(), *(value.to(x.dtype).double() for value in precise)):
            allowed = limits.eps * (relative * expected.abs() + ABSOLUTE.get(name, 0)) + 4 * limits.tiny
            is_close = ((found - expected).abs() <= allowed) & expected.isfinite()
            is_right |= is_close | (found == expected) | (found.isnan() & expected.isnan())
        if not is_right.all():
            at = int((~is_right).nonzero()[0])
            wrong[name] = x[at].item(), y[at].item(), found[at].item(), expected[at].item()
    return wrong


def spread_over_the_range(dtype, count=6000):
    limits, rng = torch.finfo(dtype), torch.Generator().manual_seed(0)
    ends = [0.0, 0.5, 1.0, 2.0, 3.0, 20.0, limits.tiny, limits.max, math.log(limits.max), math.inf, math.nan]
    special = torch.tensor(ends + [-x for x in ends], dtype=dtype)
    exponents = torch.empty(2, count, dtype=torch.float64).uniform_(-1, 1, generator=rng)
    reach = torch.tensor([-math.log(limits.tiny), 7.0, 2.0]).repeat(count // 3)
    drawn = ((exponents * reach).exp() * torch.randn(2, count, generator=rng).sign()).to(dtype)
    return torch.cat([torch.cartesian_prod(special, special).T, drawn], 1)


@pytest.mark.parametrize(("dtype", "width"), [(torch.float32, 1), (torch.float32, 64), (torch.float64, 1)])
def test_every_function_agrees_with_torch(dtype, width):
    assert not disagreements(*spread_over_the_range(dtype), width)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@given(data=st.data())
def test_at_any_float(dtype, data):
    floats = st.floats(width=torch.finfo(dtype).bits, allow_subnormal=False)
    pairs = data.draw(st.lists(st.tuples(floats, floats), min_size=16, max_size=64))
    assert not disagreements(*torch.tensor(pairs, dtype=dtype).T, 1)


def test_a_planted_error_of_twenty_roundings_is_seen():
    assert {"exp", "log", "sin"} <= disagreements(*spread_over_the_range(torch.float32), 1, 20).keys()


def test_the_logarithm_of_a_number_that_underflows_is_finite():
    z = torch.tensor([[[-95.0], [-200.0], [1.0]]])
    (found,) = in_machine_code(lambda z: [z.exp().log().sum()], torch.ones(1))(z)
    torch.testing.assert_close(found, z.exp().log().sum(2))
    assert torch.tensor(1e-30) * 1e-10 > 0  # so nothing is flushed afterwards
