"""The search for modes that a guide may have missed: Newton's method from dispersed starts."""

import math

import torch
from torch import Tensor

from .gaussian import differences, keep_finite, newton, sigma_points
from .mixture import Mixture
from .problem import Target, density, density_and_gradient, or_impossible, take

_MOST_MODES = 12
_STEPS = 40
_LENGTHS = (0.0, 1 / 512, 1 / 64, 1 / 12, 1 / 3, 1.0, 2.5, 8.0, 40.0)
_PROBE_RADIUS = 0.5
_MOST_ROUNDING = 3.0  # nats between neighbouring floats


def affordable_starts(target: Target, dim: int) -> int:
    """How many starts the search may use; zero where it would cost too much."""
    probes = (2 * dim + 1) ** (1 if target.differentiable else 2)
    budget = 10_000 if target.slow else 100_000 if target.differentiable else 400_000
    starts = min(32, budget // (_STEPS * (probes + len(_LENGTHS))))
    return starts if starts >= 4 else 0


def find_modes(target: Target, rows: Tensor, known: Mixture, starts: int) -> tuple[Mixture, Tensor]:
    """Gaussian fits to the modes that hold mass, and whether each data set has too many to list.

    `known` has one component, fitted to the best draws so far. It is kept if it holds mass too.
    """
    loc, scale = _climb(target, rows, *_starts(target, rows, known, starts))
    loc, scale = torch.cat([loc, known.loc], 1), torch.cat([scale, known.scale], 1)
    fits = Mixture(loc, scale, torch.ones_like(loc[..., 0]))
    log_mass = _log_masses(target, rows, fits)
    # These estimates are rough, and more so in many dimensions.
    dim = loc.shape[2]
    matters = log_mass > log_mass.amax(1, keepdim=True) - (10 + dim / 4)
    close = fits.whiten(loc).square().sum(-1) < 4 + dim / 4

    waiting = matters.clone()
    waiting[:, -1] = False
    picks: list[Tensor] = []
    used: list[Tensor] = []
    while len(picks) < _MOST_MODES and waiting.any():
        pick = log_mass.masked_fill(~waiting, -math.inf).argmax(1, keepdim=True)
        picks.append(pick)
        used.append(waiting.any(1))
        waiting = (waiting & ~take(close, pick)[:, 0]).scatter(1, pick, False)
    picks.append(torch.full_like(rows[:, None], starts))
    used.append(matters[:, -1] | ~matters.any(1))
    chosen, weight = torch.cat(picks, 1), torch.stack(used, 1).to(loc.dtype)
    modes = Mixture(take(loc, chosen), take(scale, chosen), weight / weight.sum(1, keepdim=True))
    return modes, waiting.any(1)


def _log_masses(target: Target, rows: Tensor, fits: Mixture) -> Tensor:
    """Mass, not height: the neck of a funnel is high and empty.

    Far in a prior's tail, as at a negative binomial's shape of 1e8, huge terms cancel and leave rounding
    noise whose peaks outdo the true mode. Where the heaviest draw is such a peak, the lower quartile counts,
    less the noise.
    """
    z, log_q = fits.draw_each(64)
    log_weights = or_impossible(density(target, z.flatten(1, 2), rows).view_as(log_q) - log_q)
    heaviest = z.take_along_dim(log_weights.argmax(2)[..., None, None], 2)
    neighbours = heaviest * (1 + 8 * torch.finfo(z.dtype).eps * torch.randn_like(z[:, :, :8]))
    heights = density(target, neighbours.flatten(1, 2), rows).view(neighbours.shape[:3])
    noise = heights.amax(2) - heights.amin(2)
    cautious = log_weights.kthvalue(16).values + math.log(64) - noise
    log_mass = torch.where(noise > _MOST_ROUNDING, cautious, log_weights.logsumexp(2))
    return log_mass.masked_fill(~fits.is_resolved, -math.inf)


def _starts(target: Target, rows: Tensor, known: Mixture, count: int) -> tuple[Tensor, Tensor]:
    """Starts near the known draws, at random from wide draws, and at the best of the wide draws."""
    pool = target.dispersed(rows, 4 * count if target.slow else 16 * count).to(known.loc.dtype)
    middle = pool.nanmedian(1, keepdim=True).values
    width = (pool - middle).abs().nanmedian(1, keepdim=True).values
    # Data in conflict with the prior put modes in its tails, and vague priors put draws at overflow.
    stretch = pool.new_tensor([1.0, 3.0, 1.0, math.nan]).repeat(pool.shape[1] // 4)[:, None]
    pool = torch.where(stretch.isnan(), 2 * torch.randn_like(pool), middle + stretch * (pool - middle))
    log_p = density(target, pool, rows)
    near, best = max(1, count // 8), count // 4
    valid_first = log_p.isfinite().byte().argsort(dim=1, descending=True, stable=True)
    wide = take(pool, torch.cat([log_p.topk(best).indices, valid_first[:, : count - near - best]], 1))
    wide_scale = torch.diag_embed((0.3 * width).nan_to_num(1.0).clamp(1e-6, 1.0))
    nearby = torch.cat([known.loc, known.draw_each(near)[0][:, 0, 1:]], 1)
    scales = [known.scale.expand(-1, near, -1, -1), wide_scale.expand(-1, count - near, -1, -1)]
    return torch.cat([nearby, wide.nan_to_num(0.0, 0.0, 0.0)], 1), torch.cat(scales, 1)


def _climb(target: Target, rows: Tensor, loc: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """Take Newton steps from `loc (b, S, d)` until the fits of each data set stop changing."""
    count, dim = loc.shape[1:]
    loc, scale = loc.clone(), scale.clone()
    lengths = loc.new_tensor(_LENGTHS)
    active = torch.arange(len(rows), device=rows.device)
    for _ in range(_STEPS):
        here, frame = loc[active].flatten(0, 1), scale[active].flatten(0, 1)
        log_p, slopes = _slopes(target, rows[active], sigma_points(here, frame, _PROBE_RADIUS), frame)
        gradient, _, _, curvature = differences(log_p, slopes, _PROBE_RADIUS)
        root, move = newton(curvature, gradient)
        trials = here[:, None] + lengths[:, None] * (move[:, None] @ frame.mT)
        heights = density(target, trials.reshape(len(active), -1, dim), rows[active]).view(len(here), -1)
        top, best = heights.max(1, keepdim=True)
        here, frame = keep_finite(here, frame, take(trials, best)[:, 0], frame @ root)
        loc[active], scale[active] = here.view(-1, count, dim), frame.view(-1, count, dim, dim)
        resized = root.diagonal(dim1=1, dim2=2).log().abs().amax(1) > 0.5
        moving = ((top[:, 0] - heights[:, 0] > 0.02) | resized) & top[:, 0].isfinite()
        active = active[moving.view(-1, count).any(1)]
        if not len(active):
            break
    return loc, scale


def _slopes(target: Target, rows: Tensor, z: Tensor, frame: Tensor) -> tuple[Tensor, Tensor]:
    """The log density at `z (b S, m, d)`, and its gradient along the columns of `frame (b S, d, d)`."""
    dim = z.shape[2]
    if target.differentiable:
        log_p, gradient = density_and_gradient(target, z.reshape(len(rows), -1, dim), rows)
        return log_p.reshape(z.shape[:2]), gradient.reshape(z.shape) @ frame
    around = z[:, :, None] + sigma_points(torch.zeros_like(z[:, 0]), frame, _PROBE_RADIUS)[:, None]
    log_p = density(target, around.reshape(len(rows), -1, dim), rows).reshape(around.shape[:3])
    return log_p[..., 0], (log_p[..., 1 : dim + 1] - log_p[..., dim + 1 :]) / (2 * _PROBE_RADIUS)
