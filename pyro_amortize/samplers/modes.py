"""The search for modes: Newton's method from where scouts have gone, with a Laplace fit at each end."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_amortize.criteria import CRITERIA
from pyro_amortize.samplers.laplace import differences, keep_finite, newton, sigma_points
from pyro_amortize.samplers.mixture import StudentMixture, is_resolved
from pyro_amortize.samplers.starts import without_artefacts
from pyro_amortize.samplers.target import Target
from pyro_amortize.samplers.tensors import gather_rows, indices, nonfinite_to_neg_inf

_MAX_STEPS = 40
_LENGTHS = (0.0, 1 / 512, 1 / 64, 1 / 12, 1 / 3, 1.0, 2.5, 8.0, 40.0)
_PROBE_RADIUS = 0.5
_MASS_DRAWS = 64


class Modes(NamedTuple):
    """Laplace fits `(B, K)` to all that a search has found, and a rough log mass of each."""

    fits: StudentMixture
    log_mass: Tensor

    @classmethod
    def of(cls, target: Target, fits: StudentMixture) -> "Modes":
        return cls(fits, _log_masses(target, fits))

    @classmethod
    def above(cls, target: Target, starts: Tensor, scale: Tensor) -> "Modes":
        """Climb from `starts (B, S, d)`, about whose modes `scale (B, d)` is a first guess."""
        loc, factor = _climb(target, starts, scale.diag_embed()[:, None].expand(-1, starts.shape[1], -1, -1))
        return cls.of(target, StudentMixture(loc, factor, torch.ones_like(loc[..., 0])))

    def joined(self, other: "Modes") -> "Modes":
        return Modes(self.fits.joined(other.fits), torch.cat([self.log_mass, other.log_mass], 1))

    def select(self, rows: Tensor) -> "Modes":
        return Modes(self.fits.select(rows), self.log_mass[rows])

    @property
    def matters(self) -> Tensor:
        """The masses are rough, and more so in many dimensions."""
        return self.log_mass >= self.log_mass.amax(1, keepdim=True) - (10 + self.fits.loc.shape[2] / 4)

    def excess(self, z: Tensor, log_p: Tensor) -> tuple[Tensor, Tensor]:
        """The nats by which the density at `z (B, n, d)` exceeds every fit, and whether that fit matters."""
        heights = (
            self.fits.log_joint(self.fits.whiten(z)) + (self.log_mass - self.fits.weight.log())[..., None]
        )
        height, nearest = nonfinite_to_neg_inf(heights).max(1)
        return (log_p - height).nan_to_num(-math.inf), self.matters.gather(1, nearest)

    def distinct(self) -> tuple[StudentMixture, Tensor]:
        """One fit for each mode that matters, the heaviest first; and whether there are too many to list."""
        fits, log_mass, dim = self.fits, self.log_mass.clamp_min(-1e30), self.fits.loc.shape[2]
        log_volume = fits.scale.diagonal(dim1=2, dim2=3).log().sum(2)
        waiting, kept = self.matters.clone(), torch.zeros_like(self.matters)
        for _ in range(CRITERIA.max_modes):
            if not waiting.any():
                break
            pick = log_mass.masked_fill(~waiting, -math.inf).argmax(1, keepdim=True)
            kept |= torch.zeros_like(kept).scatter(1, pick, True) & waiting
            is_near = fits.components(pick).whiten(fits.loc)[:, 0].square().sum(-1) < 4 + dim / 4
            is_spike = log_volume < log_volume.gather(1, pick) - (
                1 + dim / 2
            )  # within the pick, but its own mode
            waiting &= (is_spike | ~is_near) & ~kept
        order = log_mass.masked_fill(~kept, -math.inf).topk(int(kept.sum(1).max())).indices
        modes = StudentMixture(fits.loc, fits.scale, kept.to(fits.loc) / kept.sum(1, keepdim=True))
        return modes.components(order), waiting.any(1)


def _log_masses(target: Target, fits: StudentMixture) -> Tensor:
    """Mass, not height: the neck of a funnel is high and empty."""
    z, log_q = fits.sample_each(target.rng, _MASS_DRAWS)
    log_weights = nonfinite_to_neg_inf(target(z.flatten(1, 2)).view_as(log_q) - log_q)
    heaviest = z.take_along_dim(log_weights.argmax(2)[..., None, None], 2)[:, :, 0]
    log_mass = log_weights.logsumexp(2) - math.log(_MASS_DRAWS)
    log_mass = log_mass.masked_fill(~is_resolved(fits.loc, fits.scale), -math.inf)
    return without_artefacts(target, heaviest, log_mass)


def _climb(target: Target, loc: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """Take Newton steps from `loc (B, S, d)`. A start ends when its fit stops changing, or it joins another.

    The fits have as many places as the data set with the most distinct ends needs.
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
        # Slopes on both sides of a spike do not show it, but its height does.
        fall = (2 * log_p[:, :1] - log_p[:, 1 : dim + 1] - log_p[:, dim + 1 :]) / _PROBE_RADIUS**2
        hidden = (fall - 2 * curvature.diagonal(dim1=1, dim2=2).abs() - 4).nan_to_num(0, 0, 0).clamp_min(0)
        curvature = curvature + hidden.diag_embed()
        root, move = newton(curvature, gradient)
        trials = here[:, None] + lengths[:, None] * (move[:, None] @ frame.mT)
        heights = part(trials.reshape(len(rows), -1, dim)).view(len(here), -1)
        # A rise far beyond what the slope promises is a leap out of the basin, often onto an artefact.
        promised = 3 + 3 * lengths * (gradient * move).sum(1, keepdim=True)
        is_leap = (heights > heights[:, :1] + promised) & heights[:, :1].isfinite()
        top, best = heights.masked_fill(is_leap, -math.inf).max(1)
        here, frame = keep_finite(here, frame, gather_rows(trials, best[:, None])[:, 0], frame @ root)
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
        fit = StudentMixture(gather_rows(loc, leader), gather_rows(scale, leader), peak)
        squares = fit.whiten(loc)[:, 0].square().sum(-1)
        is_near = (squares < 2 + dim / 2) & ((peak - squares / 2 - height).abs() < 1 + squares)
        joined |= is_near.scatter(1, leader, False)
        moving &= ~joined
    is_own, ends = (~joined).byte().topk(count - int(joined.sum(1).min()))
    ends = ends.where(is_own.bool(), ends[:, :1])
    return gather_rows(loc, ends), gather_rows(scale, ends)


def _slopes(target: Target, z: Tensor, frame: Tensor) -> tuple[Tensor, Tensor]:
    """The log density at `z (B S, m, d)`, and its gradient along the columns of `frame (B S, d, d)`."""
    dim = z.shape[2]
    if target.is_differentiable:
        log_p, gradient = target.value_and_grad(z.reshape(len(target), -1, dim))
        return log_p.reshape(z.shape[:2]), gradient.reshape(z.shape) @ frame
    around = z[:, :, None] + sigma_points(torch.zeros_like(z[:, 0]), frame, _PROBE_RADIUS)[:, None]
    log_p = target(around.reshape(len(target), -1, dim)).reshape(around.shape[:3])
    return log_p[..., 0], (log_p[..., 1 : dim + 1] - log_p[..., dim + 1 :]) / (2 * _PROBE_RADIUS)
