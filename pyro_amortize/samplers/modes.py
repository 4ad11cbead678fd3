"""The search for modes: Newton's method from dispersed starts, with a Laplace fit at each end."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_amortize.base import CRITERIA, LogDensity
from pyro_amortize.samplers.laplace import differences, keep_finite, newton, sigma_points
from pyro_amortize.samplers.mixture import StudentMixture, is_resolved
from pyro_amortize.samplers.starts import candidates, without_artefacts
from pyro_amortize.samplers.tensors import indices, or_impossible, take
from pyro_amortize.samplers.work import is_slow

_MAX_STEPS = 40
_LENGTHS = (0.0, 1 / 512, 1 / 64, 1 / 12, 1 / 3, 1.0, 2.5, 8.0, 40.0)
_PROBE_RADIUS = 0.5


class Modes(NamedTuple):
    """What a search found.

    Attributes:
        fits: Laplace fits to the modes that hold mass, the heaviest first.
        found: `(B,)`, how many of them the starts found.
        crowded: `(B,)`, whether there are too many to list.
        visits: `(B,)`, how many starts reached the highest mode. If few did, others like it may be missing.
    """

    fits: StudentMixture
    found: Tensor
    crowded: Tensor
    visits: Tensor


def search_cost(target: LogDensity, starts: int) -> float:
    """About the work of a search for one data set."""
    probes = (2 * target.dim + 1) ** (1 if target.is_differentiable else 2) + len(_LENGTHS)
    return _MAX_STEPS / 2 * target.cost(len(target) * starts * probes) / len(target)


def affordable_starts(target: LogDensity) -> int:
    """How many starts the search may use; zero where it would cost too much."""
    probes = (2 * target.dim + 1) ** (1 if target.is_differentiable else 2)
    points = 10_000 if is_slow(target) else 100_000 if target.is_differentiable else 400_000
    starts = min(32, points // (_MAX_STEPS * (probes + len(_LENGTHS))))
    return starts if starts >= 4 else 0


def find_modes(
    target: LogDensity,
    known: StudentMixture | None,
    starts: int,
    relabel: Callable[[Tensor], Tensor] | None = None,
    earlier: StudentMixture | None = None,
) -> Modes:
    """Climb from so many `starts`, and from the modes of an `earlier` search.

    `known` is fitted to the best draws so far. Its components are starts, and are kept if they hold mass.
    `relabel` moves each end to the copy that stands for all its permutations.
    """
    loc, scale = _starts(target, known, starts)
    if earlier is not None:
        loc, scale = torch.cat([loc, earlier.loc], 1), torch.cat([scale, earlier.scale], 1)
    loc, scale, joined = _climb(target, loc, scale)
    if relabel is not None:
        loc, scale, _ = _climb(target, relabel(loc), scale)
    climbed = loc.shape[1]
    if known is not None:
        loc, scale = torch.cat([loc, known.loc], 1), torch.cat([scale, known.scale], 1)
    fits = StudentMixture(loc, scale, torch.ones_like(loc[..., 0]))
    log_mass = _log_masses(target, fits)
    # These estimates are rough, and more so in many dimensions.
    matters = log_mass >= log_mass.amax(1, keepdim=True) - (10 + target.dim / 4)
    close = fits.whiten(loc).square().sum(-1) < 4 + target.dim / 4

    waiting, kept = matters.clone(), matters.clone()
    waiting[:, climbed:] = kept[:, :climbed] = False
    for _ in range(CRITERIA.max_modes):
        if not waiting.any():
            break
        pick = log_mass.clamp_min(-1e30).masked_fill(~waiting, -math.inf).argmax(1, keepdim=True)
        kept |= torch.zeros_like(kept).scatter(1, pick, True) & waiting
        waiting &= ~take(close, pick)[:, 0] & ~kept
    modes = StudentMixture(loc, scale, kept.to(loc) / kept.sum(1, keepdim=True))
    order = log_mass.clamp_min(-1e30).masked_fill(~kept, -math.inf).topk(int(kept.sum(1).max())).indices
    visits = 1 + joined[:, :starts].sum(1)
    return Modes(modes.components(order), kept[:, :climbed].sum(1), waiting.any(1), visits)


def _log_masses(target: LogDensity, fits: StudentMixture) -> Tensor:
    """Mass, not height: the neck of a funnel is high and empty."""
    z, log_q = fits.sample_each(64)
    log_weights = or_impossible(target(z.flatten(1, 2)).view_as(log_q) - log_q)
    heaviest = z.take_along_dim(log_weights.argmax(2)[..., None, None], 2)[:, :, 0]
    log_mass = log_weights.logsumexp(2).masked_fill(~is_resolved(fits.loc, fits.scale), -math.inf)
    return without_artefacts(target, heaviest, log_mass)


def _starts(target: LogDensity, known: StudentMixture | None, count: int) -> tuple[Tensor, Tensor]:
    """Starts at the best of many wide points, at random among them, and near the known draws."""
    pool, log_p = candidates(target, (4 if is_slow(target) else 16) * count)
    pool = pool if known is None else pool.to(known.loc)
    width = (pool - pool.median(1, keepdim=True).values).abs().median(1, keepdim=True).values
    valid_first = log_p.isfinite().byte().argsort(dim=1, descending=True, stable=True)
    loc = take(pool, torch.cat([log_p.topk(count // 4).indices, valid_first[:, : count - count // 4]], 1))
    scale = (0.3 * width).clamp(1e-6, 1.0).diag_embed().expand(-1, count, -1, -1)
    if known is None:
        return loc, scale
    near = max(1, count // 8 // known.loc.shape[1])
    nearby = torch.cat([known.loc[:, :, None], known.sample_each(near)[0][:, :, 1:]], 2).flatten(1, 2)
    rest = max(count - nearby.shape[1], count // 2)
    scales = [known.scale.repeat_interleave(near, 1), scale[:, :rest]]
    return torch.cat([nearby, loc[:, :rest]], 1), torch.cat(scales, 1)


def _climb(target: LogDensity, loc: Tensor, scale: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Take Newton steps from `loc (B, S, d)`. A start ends when its fit stops changing, or it joins another.

    The fits have as many places as the data set with the most distinct ends needs. The mask `(B, S)` is of
    the starts that joined another.
    """
    (batch, count, dim), lengths = loc.shape, loc.new_tensor(_LENGTHS)
    loc, scale, height = loc.clone(), scale.clone(), torch.full_like(loc[..., 0], -math.inf)
    moving = torch.ones_like(height, dtype=torch.bool)
    settled, joined = ~moving, ~moving
    for _ in range(_MAX_STEPS):
        if not len(rows := indices(moving.any(1))):
            break
        index = rows[:, None], moving[rows].byte().topk(int(moving.sum(1).max())).indices
        part = target if len(rows) == batch else target.select(rows)
        here, frame = loc[index].flatten(0, 1), scale[index].flatten(0, 1)
        log_p, slopes = _slopes(part, sigma_points(here, frame, _PROBE_RADIUS), frame)
        gradient, _, _, curvature = differences(log_p, slopes, _PROBE_RADIUS)
        root, move = newton(curvature, gradient)
        trials = here[:, None] + lengths[:, None] * (move[:, None] @ frame.mT)
        heights = part(trials.reshape(len(rows), -1, dim)).view(len(here), -1)
        # A rise far beyond what the slope promises is a leap out of the basin, often onto an artefact.
        promised = 3 + 3 * lengths * (gradient * move).sum(1, keepdim=True)
        is_leap = (heights > heights[:, :1] + promised) & heights[:, :1].isfinite()
        top, best = heights.masked_fill(is_leap, -math.inf).max(1)
        here, frame = keep_finite(here, frame, take(trials, best[:, None])[:, 0], frame @ root)
        gain, resized = top - heights[:, 0], root.diagonal(dim1=1, dim2=2).log().abs().amax(1) > 0.5
        shape = index[1].shape
        loc[index], scale[index], height[index] = (
            here.view(*shape, dim),
            frame.view(*shape, dim, dim),
            top.view(shape),
        )
        moving[index] &= (((gain > 0.02) | resized) & top.isfinite()).view(shape)
        settled[index] = ((gain < 1) & ~resized).view(shape)

        # Those within the bulk of the highest settled fit, at about the height that it predicts, would only
        # follow it to its top.
        peak, leader = height.masked_fill(~settled | joined, -math.inf).max(1, keepdim=True)
        fit = StudentMixture(take(loc, leader), take(scale, leader), peak)
        squares = fit.whiten(loc)[:, 0].square().sum(-1)
        is_near = (squares < 2 + dim / 2) & ((peak - squares / 2 - height).abs() < 1 + squares)
        joined |= is_near.scatter(1, leader, False)
        moving &= ~joined
    is_own, ends = (~joined).byte().topk(count - int(joined.sum(1).min()))
    ends = ends.where(is_own.bool(), ends[:, :1])
    return take(loc, ends), take(scale, ends), joined


def _slopes(target: LogDensity, z: Tensor, frame: Tensor) -> tuple[Tensor, Tensor]:
    """The log density at `z (B S, m, d)`, and its gradient along the columns of `frame (B S, d, d)`."""
    dim = z.shape[2]
    if target.is_differentiable:
        log_p, gradient = target.value_and_grad(z.reshape(len(target), -1, dim))
        return log_p.reshape(z.shape[:2]), gradient.reshape(z.shape) @ frame
    around = z[:, :, None] + sigma_points(torch.zeros_like(z[:, 0]), frame, _PROBE_RADIUS)[:, None]
    log_p = target(around.reshape(len(target), -1, dim)).reshape(around.shape[:3])
    return log_p[..., 0], (log_p[..., 1 : dim + 1] - log_p[..., dim + 1 :]) / (2 * _PROBE_RADIUS)
