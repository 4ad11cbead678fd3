"""Rational-quadratic splines with their parameters on the first axis.

So a CPU's vector units run over the draws, and not over a handful of bins.
"""

import math

from torch import Tensor

BOUND = 5.0
LOG_STEEPEST = math.log(1e3)


def spline(x: Tensor, parameters: Tensor, inverse: bool) -> tuple[Tensor, Tensor]:
    """A monotonic spline of x, or its inverse, and the log slope of that map.

    In a bin from (x0, y0) to (x1, y1), with mean slope s, end slopes d0, d1 and u = (x - x0) / (x1 - x0),

        y = y0 + (y1 - y0) (s u² + d0 u (1 - u)) / (s + (d0 + d1 - 2 s) u (1 - u))

    (Durkan et al. 2019, "Neural Spline Flows"). It is the identity outside ±BOUND, and for zero parameters.
    `parameters` is (3 bins - 1, *shape), where shape broadcasts to x's: widths, heights, inner slopes.
    """
    bins = (len(parameters) + 1) // 3
    sizes, slopes = parameters.split([2 * bins, bins - 1])
    sizes = _soft_exp(sizes, LOG_STEEPEST / 2).unflatten(0, (2, bins))
    totals = sizes.sum(1)

    # Work on the unit square. Points outside land on its corners, where the slope is 1.
    position = x.clamp(-BOUND, BOUND) / (2 * BOUND) + 0.5
    # Masked sums pick each point's bin. They are faster than `gather`, and a compiler fuses them.
    passed = _passed(sizes[int(inverse)].detach(), (position * totals[int(inverse)]).detach())
    (x0, y0), (x1, y1) = (((sizes * mask).sum(1) / totals).unbind() for mask in (passed[1:], passed[:-1]))
    own = passed[:-1] - passed[1:]
    d0, d1 = (_soft_exp((slopes * mask).sum(0), LOG_STEEPEST) for mask in (own[1:], own[:-1]))

    width, height = x1 - x0, y1 - y0
    s = height / width
    bend = d0 + d1 - 2 * s
    if inverse:
        v = (position - y0) / height
        # The root of the quadratic, in a form whose discriminant is a sum of squares.
        gap = d0 * (1 - v) - d1 * v
        root = (gap.square() + 4 * s.square() * v * (1 - v)).clamp(min=1e-20).sqrt()
        u = (2 * s * v / (gap + 2 * s * v + root)).clamp(0, 1)
    else:
        u = (position - x0) / width
    rest = 1 - u
    both, square = u * rest, u.square()
    denominator = s + bend * both
    log_slope = ((s / denominator).square() * (d1 * square + 2 * s * both + d0 * rest.square())).log()
    if inverse:
        moved, log_slope = x0 + width * u, -log_slope
    else:
        moved = y0 + height * (s * square + d0 * both) / denominator
    return x + 2 * BOUND * (moved - position), log_slope


def _soft_exp(raw: Tensor, limit: float) -> Tensor:
    """exp(raw / (1 + |raw| / limit)), through exp2, which is the faster on a CPU."""
    return (raw / raw.abs().mul(math.log(2) / limit).add_(math.log(2))).exp2()


def _passed(sizes: Tensor, x: Tensor) -> Tensor:
    """For each of the knots around bins of these sizes, 1 if it lies before the bin of x, or starts it."""
    # A product with a triangle of ones is far faster than cumsum along a leading axis.
    triangle = sizes.new_ones(len(sizes) + 1, len(sizes)).tril(-1)
    passed = (x - (triangle @ sizes.flatten(1)).unflatten(1, sizes.shape[1:])).sign_().relu_()
    passed[0], passed[-1] = 1, 0
    return passed
