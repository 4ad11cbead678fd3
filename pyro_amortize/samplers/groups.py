"""Importance sampling for hierarchies: adapt to the global coordinates, and fit the groups given each draw.

A funnel or a curved ridge defeats a Student-t, yet given the global coordinates each group's posterior is
often nearly normal (Rue, Martino and Chopin 2009). Here that Laplace fit is only a proposal.
"""

import math
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from pyro_amortize.base import CRITERIA, LogDensity, Result
from pyro_amortize.samplers.functions import FunctionApproximation, FunctionDensity
from pyro_amortize.samplers.importance import importance_sample
from pyro_amortize.samplers.laplace import GaussianFit, fit_gaussian, group_gradients
from pyro_amortize.samplers.mixture import StudentMixture, adapt, is_resolved
from pyro_amortize.samplers.modes import find_modes
from pyro_amortize.samplers.tensors import indices, spaced

_FIT_STEPS, _DISTANT_FIT_STEPS = 3, 12
_GLOBAL_STARTS, _LOCAL_STARTS = 12, 32
_FITTED_NUMBERS = 2**20


def cost_by_groups(target: LogDensity) -> float:
    """About the work of `sample_by_groups` for one data set, or infinity if the target is no hierarchy."""
    if not (target.group_size and target.global_size and target.is_differentiable):
        return math.inf
    searched = 20 * _GLOBAL_STARTS * (2 * target.global_size + 1) ** 2
    return target.cost(len(target) * searched * _FIT_STEPS * (2 * target.group_size + 1)) / len(target)


def sample_by_groups(target: LogDensity, draws: Tensor, num_draws: int, max_noise: float = 1.2) -> Result:
    """Start from rough `draws (B, n, d)`. Give up where the groups alone spread the log weights this much."""
    size = target.global_size
    middle = draws[..., size:].nanmedian(1, keepdim=True).values
    spread = 3 * (draws[..., size:] - middle).abs().nanquantile(0.9, 1, keepdim=True)
    groups = _Groups(target, middle.nan_to_num(0.0), spread.nan_to_num(1.0, 1.0).clamp_min(1e-6))
    known = StudentMixture.fit(draws[:, None, :, :size])
    for _ in range(3):  # the spread bounds a fit's steps, so it must grow where the draws are far off
        reached = groups.complete(known.loc, fixed=True)[0][..., size:]
        groups = replace(groups, spread=groups.spread.fmax((reached - groups.loc).abs()))
    result = Result.of(spaced(draws, num_draws), "importance", "fit")
    result.require(
        groups.marginal()(known.loc.expand(-1, 64, -1)).std(1) < max_noise, "no normal fits a group"
    )
    if len(rows := indices(result.passed)):
        result.overwrite(rows, _sample(groups.select(rows), known.select(rows), num_draws))
    return result


def _sample(groups: "_Groups", known: StudentMixture, num_draws: int) -> Result:
    modes, _, crowded, _ = find_modes(groups.marginal(fixed=True), known, _GLOBAL_STARTS)
    mixture = adapt(groups.marginal(), modes, 3)

    def draw(rows: Tensor, n: int) -> tuple[Tensor, Tensor]:
        top, log_top = mixture.select(rows).sample_and_log_prob(n)
        z, log_local = groups.select(rows).complete(top)
        return z, log_top + log_local

    proposal = FunctionApproximation(len(mixture), lambda rows, n: draw(rows, n)[0], draw)
    result = importance_sample(groups.target, proposal, num_draws, CRITERIA.min_fit_efficiency)
    result.require(~crowded, "there are too many modes")
    result.require(
        groups.have_one_mode(result.draws[..., : groups.target.global_size]), "a group has two modes"
    )
    return result


@dataclass(frozen=True)
class _Groups:
    """Normal fits to the groups. They all start at `loc` and `spread`, which are (B, 1, locals)."""

    target: LogDensity
    loc: Tensor
    spread: Tensor

    def select(self, rows: Tensor) -> "_Groups":
        return _Groups(self.target.select(rows), self.loc[rows], self.spread[rows])

    def complete(self, top: Tensor, fixed: bool = False) -> tuple[Tensor, Tensor]:
        """Whole draws for `top (B, n, globals)`, and the log density of their groups given it."""
        count = self.loc.shape[2]
        # Heavy tails, which cost about the same efficiency for any number of groups.
        student = torch.distributions.StudentT(top.new_tensor(4 + 4 * math.sqrt(count)), validate_args=False)
        draws, log_qs = [], []
        for part in top.split(max(1, _FITTED_NUMBERS // (len(top) * count * self.target.group_size)), 1):
            loc, scale, _ = self._fit(part)
            # Fixed points lie off the centre, where a fit that is too wide would overstate the mass.
            noise = torch.full_like(loc, 0.25) if fixed else student.sample(loc.shape)
            local = loc + (scale * noise[:, None]).sum(2)
            log_q = student.log_prob(noise) - scale.diagonal(dim1=1, dim2=2).log()
            if fixed:
                log_q[~is_resolved(loc, scale)] = math.inf
            draws.append(torch.cat([part, local.reshape(*part.shape[:2], -1)], -1))
            log_qs.append(log_q.reshape(*part.shape[:2], -1).sum(-1))
        return torch.cat(draws, 1), torch.cat(log_qs, 1)

    def marginal(self, fixed: bool = False) -> LogDensity:
        """The log of an unbiased estimate of the global coordinates' density; if `fixed`, a smooth guess."""
        size = self.target.global_size

        def log_density(top: Tensor, rows: Tensor) -> Tensor:
            groups = self.select(rows)
            z, log_q = groups.complete(top, fixed)
            return groups.target(z) - log_q

        def dispersed(rows: Tensor, n: int) -> Tensor:
            return self.target.select(rows).dispersed(n)[..., :size]

        return FunctionDensity(log_density, len(self.target), size, dispersed, is_differentiable=False)

    def have_one_mode(self, draws: Tensor) -> Tensor:
        """Whether, given some of the global `draws`, fits from dispersed starts end where the usual do."""
        top = spaced(draws, _LOCAL_STARTS)
        loc, scale, _ = self._fit(top)
        wide = self.target.dispersed(_LOCAL_STARTS)[..., top.shape[2] :].reshape(loc.shape).to(loc)
        wide = wide.where(wide.isfinite(), loc)
        spread = ((wide - loc).abs() / 6).maximum(scale.diagonal(dim1=1, dim2=2))
        ends = fit_gaussian(partial(self._slopes, top), wide, spread.diag_embed(), _DISTANT_FIT_STEPS)
        distances = torch.linalg.solve_triangular(scale, (ends.loc - loc)[..., None], upper=False).abs()
        return (distances < CRITERIA.max_mode_gap).reshape(len(top), -1).all(1)

    def _fit(self, top: Tensor) -> GaussianFit:
        """One row for each data set, draw of `top`, and group."""
        width = self.target.group_size
        loc, spread = (
            part.expand(-1, top.shape[1], -1).reshape(-1, width) for part in (self.loc, self.spread)
        )
        return fit_gaussian(partial(self._slopes, top), loc, spread.diag_embed(), _FIT_STEPS)

    def _slopes(self, top: Tensor, points: Tensor) -> tuple[None, Tensor]:
        return None, group_gradients(lambda z: self.target.value_and_grad(z)[1], top, points)
