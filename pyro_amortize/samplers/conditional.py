"""A normal fit to a latent field x, given the hyperparameters t, from the density's gradients alone."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_amortize.samplers.arrow import ArrowFactor
from pyro_amortize.samplers.interfaces import LogDensity, Split

CHUNK = 2**18  # coordinates, over all points, that are worked on at once
STEP_LENGTHS = (1.0, 0.4, 0.1, 0.01, 1e-4)
MAX_LOG_GROWTH = 1.5  # a step that rescales T by more has measured the curvature over the wrong distance
MAX_SKEW = 2.0  # beyond it the expansion that gives the drift overshoots


class ConditionalFit(NamedTuple):
    """Fits of p(x | t, data), with the same leading dimensions in each entry.

    Attributes:
        loc: The mode.
        columns: Of the `ArrowFactor` T of the covariance.
        drift: The mean less the mode, to first order in the third derivatives, in the units of T.
        skew: The third derivative of the log density along each column of T.
        log_marginal: The Laplace approximation of log p(t, data), up to a constant.
    """

    loc: Tensor
    columns: Tensor
    drift: Tensor
    skew: Tensor
    log_marginal: Tensor

    @classmethod
    def start(cls, loc: Tensor, columns: Tensor) -> "ConditionalFit":
        return cls(loc, columns, 0 * loc, 0 * loc, torch.full_like(loc[:, 0], -math.inf))

    def select(self, rows: Tensor) -> "ConditionalFit":
        return ConditionalFit(*(entry[rows] for entry in self))

    def put(self, rows: Tensor, new: "ConditionalFit") -> None:
        for entry, value in zip(self, new, strict=True):
            entry[rows] = value


def fit_conditionals(
    target: LogDensity,
    split: Split,
    hyper: Tensor,
    start: ConditionalFit,
    max_steps: int,
    tolerance: float = 0.1,
) -> ConditionalFit:
    """Fits (B, K, ...) at `hyper` (B, K, k), by Newton's method from one `start` for each data set.

    A fit stops once a step rises as predicted within `tolerance` nats, as the first does for a normal. So
    none depends on what else is in the batch.
    """
    owner = torch.arange(len(hyper), device=hyper.device).repeat_interleave(hyper.shape[1])
    fit, flat, active = (
        start.select(owner),
        hyper.flatten(0, 1),
        torch.arange(len(owner), device=hyper.device),
    )
    chunk = max(CHUNK // ((2 * split.colours + 1) * target.dim), 1)
    for _ in range(max_steps):
        unfinished = []
        for rows in active.split(chunk):
            new, is_done = _newton_step(
                target.select(owner[rows]), split, flat[rows], fit.select(rows), tolerance
            )
            fit.put(rows, new)
            unfinished.append(rows[~is_done])
        if not len(active := torch.cat(unfinished)):
            break
    return ConditionalFit(*(entry.unflatten(0, hyper.shape[:2]) for entry in fit))


def _newton_step(
    target: LogDensity, split: Split, hyper: Tensor, fit: ConditionalFit, tolerance: float, width: float = 0.5
) -> tuple[ConditionalFit, Tensor]:
    """One damped step towards the mode, and whether it was the last that is needed.

    Gradients at loc +- `width` T e, for each colour e, give the curvature by their differences and the third
    derivatives by their sums. Measuring along T keeps single precision enough, even in a funnel.
    """
    factor, loc, hyper = ArrowFactor(fit.columns, split.border), fit.loc[:, None], hyper[:, None]
    points = torch.cat([loc, loc.add(fit.columns, alpha=width), loc.sub(fit.columns, alpha=width)], 1)
    values, gradients = target.value_and_grad(split.join(hyper, points))
    gradient, ahead, behind = split.part(gradients)[1].tensor_split([1, 1 + split.colours], 1)
    new = factor.whitening(factor.transposed_times(behind - ahead).div_(2 * width))
    growth = new.diagonal / factor.diagonal
    is_whitened = (growth.log().abs() < MAX_LOG_GROWTH).all(1)

    bends = ahead.add_(behind).sub_(gradient, alpha=2)
    unit = is_whitened[:, None] / width**2
    skew = unit * factor.column_products(bends) * growth**3
    step, drift = new.transposed_times(torch.cat([gradient, bends.sum(1, keepdim=True)], 1)).unbind(1)
    drift = drift * unit / 2 * (MAX_SKEW / skew.abs().amax(1, keepdim=True)).clamp_max(1)

    lengths = step.new_tensor(STEP_LENGTHS)
    moved = loc + lengths[:, None] * new.times(step[:, None])
    heights = target(split.join(hyper, moved))
    # The volume was measured before the step, and the drift is its slope.
    rise, volume = step.square().sum(1) / 2, (drift * step).sum(1)
    error = (heights[:, 0] - values[:, 0] - rise).abs() + volume.abs() / 4
    is_exact = error < tolerance + 10 * torch.finfo(error.dtype).eps * values[:, 0].abs()
    best = torch.where(is_exact, 0, heights.argmax(1))
    pick = torch.arange(len(best), device=best.device), best
    log_marginal = heights[pick] + new.diagonal.log().sum(1) + is_exact * volume
    result = ConditionalFit(moved[pick], new.columns, drift, skew, log_marginal)

    # Where the points left the model's range, try nearer ones.
    if len(broken := (~(log_marginal + skew.sum(1)).isfinite()).nonzero()[:, 0]):
        old = fit.select(broken)
        result.put(broken, old._replace(columns=old.columns / 10, log_marginal=old.log_marginal - math.inf))
    return result, (is_exact & is_whitened) | ~values[:, 0].isfinite()
