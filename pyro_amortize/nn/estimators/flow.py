"""A normalizing flow of affine and spline couplings."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import torch
from torch import Generator, Tensor, nn
from torch.func import functional_call
from torch.nn import functional

from pyro_amortize.density.per_point import per_point
from pyro_amortize.nn.estimators.base import (
    Estimator,
    EstimatorOptions,
    Regime,
    check_count,
    in_chunks,
)

CPU_CHUNK = 8192
# Networks read their inputs clamped to this, so that far-out noise meets bounded shifts and scales.
INPUT_LIMIT = 8.0
MAX_LOG_SCALE = math.log(100)

BOUND = 5.0
LOG_STEEPEST = math.log(1e3)


@dataclass(frozen=True)
class FlowOptions(EstimatorOptions):
    """Sizes of a coupling flow. Those left None follow from the dimension and the simulation budget.

    Args:
        spline_layers: Spline couplings, which give skew and several modes.
        affine_layers: Affine couplings, which are cheaper and give funnels and bends.
        width: Hidden units in each coupling's network.
        bins: Bins in each spline.
    """

    spline_layers: int | None = None
    affine_layers: int | None = None
    width: int | None = None
    bins: int | None = None

    def __post_init__(self) -> None:
        check_count("spline_layers", self.spline_layers, least=0)
        check_count("affine_layers", self.affine_layers, least=0)
        check_count("width", self.width)
        check_count("bins", self.bins, least=2)
        if self.spline_layers == 0 and self.affine_layers == 0:
            raise ValueError("A flow needs a layer: spline_layers and affine_layers cannot both be 0.")

    def resolved(self, features: int, regime: Regime) -> Self:
        splines, affines, width, bins = (4, 2, 48, 8) if regime.needs_accuracy else (2, 2, 32, 6)
        if regime.needs_accuracy and regime.num_simulations is None:
            affines = 6  # fresh simulations cannot be overfitted, and a thin posterior needs the depth
        # Enough pairs of layers for every two features to meet.
        affines = max(affines, 2 * (features - 1).bit_length() - splines)
        return replace(
            self,
            spline_layers=splines if self.spline_layers is None else self.spline_layers,
            affine_layers=affines if self.affine_layers is None else self.affine_layers,
            width=self.width or max(width, min(4 * features, 256)),
            bins=self.bins or bins,
        )

    def build(self, features: int, context: int) -> "Flow":
        assert self.width and self.spline_layers is not None and self.affine_layers is not None
        return Flow(
            features, context, [self.bins] * self.spline_layers + [None] * self.affine_layers, self.width
        )


class Coupling(nn.Module):
    """Moves some features by a map that a network computes from the others (Dinh et al. 2017, "Real NVP").

    Values are (d, B, n), so that every operation runs along the draws. `bins=None` makes the map affine.
    """

    order: Tensor
    restore: Tensor

    def __init__(self, moved: list[bool], width: int, bins: int | None) -> None:
        super().__init__()
        self.affine = bins is None
        self.sizes = [moved.count(False), moved.count(True)]
        order = torch.tensor(moved).argsort(stable=True)
        self.register_buffer("order", order)
        self.register_buffer("restore", order.argsort())
        self.first = nn.Linear(self.sizes[0], width, bias=False) if self.sizes[0] else None
        self.second = nn.Linear(width, width)
        self.last = nn.Linear(width, self.sizes[1] * (2 if bins is None else 3 * bins - 1))
        # At torch's default scale the units are almost linear over the data, and bends are learned late.
        with torch.no_grad():
            self.second.weight *= 2
            if self.first is not None:
                self.first.weight *= 3
        nn.init.zeros_(self.last.weight)
        nn.init.zeros_(self.last.bias)

    def forward(self, values: Tensor, projected: Tensor, inverse: bool) -> tuple[Tensor, Tensor]:
        """New values and the log determinant (B, n), given the projected context (width, B, 1)."""
        kept, moved = values.index_select(0, self.order).split(self.sizes)
        if self.first is None:
            hidden = functional.hardswish(projected)
        else:
            inputs = kept.clamp(-INPUT_LIMIT, INPUT_LIMIT).flatten(1)
            hidden = _activate((self.first.weight @ inputs).unflatten(1, kept.shape[1:]), projected)
        shape = hidden.shape[1:]
        hidden = _activate(self.second.weight @ hidden.flatten(1), self.second.bias[:, None])
        parameters = torch.addmm(self.last.bias[:, None], self.last.weight, hidden)
        parameters = parameters.unflatten(1, shape).unflatten(0, (-1, len(moved)))
        if self.affine:
            shift, raw = parameters.unbind()
            log_scale = raw / (1 + raw.abs() / MAX_LOG_SCALE)
            moved = (moved - shift) / log_scale.exp() if inverse else moved * log_scale.exp() + shift
            log_slope = -log_scale if inverse else log_scale
        else:
            moved, log_slope = spline(moved, parameters, inverse)
        return torch.cat([kept, moved]).index_select(0, self.restore), log_slope.sum(0)


def _activate(hidden: Tensor, bias: Tensor) -> Tensor:
    """In place where no gradient is wanted, so that a block's hidden units stay in the cache."""
    if torch.is_grad_enabled():
        return functional.hardswish(hidden + bias)
    return functional.hardswish(hidden.add_(bias), inplace=True)


class Flow(Estimator):
    """z = f(noise; context) with log q(z) = log N(noise) - log|det df/dnoise|, fitted by maximum likelihood.

    Splines come first, where the noise lies inside their range; the affine couplings then reach any scale.
    """

    has_density = has_cheap_density = True

    def __init__(self, features: int, context: int, kinds: list[int | None], width: int) -> None:
        """`kinds` has each coupling's number of bins, or None where it is affine."""
        super().__init__(features)
        self.width = width
        self.couplings = nn.ModuleList(
            Coupling(_moved_features(features, index), width, kind) for index, kind in enumerate(kinds)
        )
        self.project = nn.Linear(context, width * len(kinds))
        self.float()

    @property
    def is_identity(self) -> bool:
        return not any(
            weight.any() for layer in self.couplings for weight in layer.get_submodule("last").parameters()
        )

    def loss(self, rng: Generator, z: Tensor, context: Tensor, progress: float) -> Tensor:
        return -self.log_prob(z, context).mean(1)

    def push(self, noise: Tensor, context: Tensor, steps: int | None = None) -> tuple[Tensor, Tensor]:
        z, log_det = self._mapped(noise, context, inverse=False)
        return z, log_det

    def pull(self, z: Tensor, context: Tensor, steps: int | None = None) -> tuple[Tensor, Tensor]:
        noise, log_det = self._mapped(z, context, inverse=True)
        return noise, log_det

    def _mapped(self, values: Tensor, context: Tensor, inverse: bool) -> Sequence[Tensor]:
        if not torch.is_grad_enabled() and self.is_identity:
            return values, values.new_zeros(values.shape[:2])
        weights = dict(self.named_parameters())

        def with_weights(values: Tensor, context: Tensor, *own: Tensor) -> tuple[Tensor, Tensor]:
            return functional_call(self, dict(zip(weights, own, strict=True)), (values, context, inverse))

        key = Flow, inverse, *(layer.affine for layer in self.couplings)
        found = per_point(key, with_weights, values, [context], list(weights.values()))
        return found or in_chunks(partial(self.forward, inverse=inverse), values, context, CPU_CHUNK)

    def forward(self, values: Tensor, context: Tensor, inverse: bool) -> tuple[Tensor, Tensor]:
        projected = torch.addmm(self.project.bias[:, None], self.project.weight, context.T)
        layers = list(zip(self.couplings, projected[..., None].split(self.width), strict=True))
        total = values.new_zeros(values.shape[:2])
        values = values.permute(2, 0, 1).contiguous()
        for coupling, own in reversed(layers) if inverse else layers:
            values, log_det = coupling(values, own, inverse)
            total = total + log_det
        return values.permute(1, 2, 0).contiguous(), total


def _moved_features(features: int, layer: int) -> list[bool]:
    """Each pair of layers splits the features by one bit of their index, so any two are split in time."""
    if features == 1:
        return [True]
    bit = layer // 2 % (features - 1).bit_length()
    return [(index >> bit) % 2 == layer % 2 for index in range(features)]


def spline(x: Tensor, parameters: Tensor, inverse: bool) -> tuple[Tensor, Tensor]:
    """A monotonic spline of x, or its inverse, and the log slope of that map.

    In a bin from (x0, y0) to (x1, y1), with mean slope s, end slopes d0, d1 and u = (x - x0) / (x1 - x0),

        y = y0 + (y1 - y0) (s u² + d0 u (1 - u)) / (s + (d0 + d1 - 2 s) u (1 - u))

    (Durkan et al. 2019, "Neural Spline Flows"). It is the identity outside ±BOUND, and for zero parameters.
    `parameters` is (3 bins - 1, *shape), where shape broadcasts to x's: widths, heights, inner slopes.
    They lie on the first axis so that a CPU's vector units run over the draws, and not over a few bins.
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
