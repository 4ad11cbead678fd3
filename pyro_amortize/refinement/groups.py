"""Importance sampling for hierarchies: adapt to the global coordinates, and fit the groups given each draw.

A funnel or a curved ridge defeats both a Student-t and HMC, yet given the global coordinates each group's
posterior is often nearly normal (Rue, Martino and Chopin 2009). Here that fit is only a proposal.
"""

import math
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from .gaussian import GaussianFit, fit_gaussian, group_gradients
from .importance import importance_sample
from .mixture import LEAST_EFFICIENCY, Mixture, adapt, fit_clouds
from .problem import Checked, Target, density, density_and_gradient, indices, overwrite
from .search import find_modes

_FIT_STEPS, _DISTANT_FIT_STEPS = 3, 12
_GLOBAL_STARTS, _LOCAL_STARTS = 12, 32
_PROBES, _MOST_NOISE = 64, 1.2  # the sd of the log weights that the groups alone may cause
_SAME_MODE = 2.0  # sds of a group's fit
_MOST_SECONDS = 5.0
_FITTED_NUMBERS = 2**20


def suits_groups(target: Target) -> bool:
    """Whether the target is a hierarchy whose global coordinates can be searched at a fair cost."""
    if not (target.group_size and target.global_size and target.differentiable) or target.slow:
        return False
    searched = 20 * _GLOBAL_STARTS * (2 * target.global_size + 1) ** 2
    return target.seconds(searched * _FIT_STEPS * (2 * target.group_size + 1)) < _MOST_SECONDS


def retry_by_groups(target: Target, rows: Tensor, cloud: Tensor, result: Checked) -> None:
    """Put the answers that pass into `result`. `cloud (b, n, d)` holds the guide's draws for `rows`."""
    size = target.global_size
    middle = cloud[..., size:].nanmedian(1, keepdim=True).values
    spread = 3 * (cloud[..., size:] - middle).abs().nanquantile(0.9, 1, keepdim=True)
    groups = _Groups(target, rows, middle.nan_to_num(0.0), spread.nan_to_num(1.0, 1.0).clamp_min(1e-6))
    known = fit_clouds(cloud[:, None, :, :size])
    for _ in range(3):  # the spread bounds a fit's steps, so it must grow where the guide is far off
        reached = groups.complete(rows, known.loc, fixed=True)[0][..., size:]
        groups = replace(groups, spread=groups.spread.fmax((reached - groups.loc).abs()))
    places = indices(groups.log_marginal(known.loc.expand(-1, _PROBES, -1), rows).std(1) < _MOST_NOISE)
    if not len(places):
        return
    rows = rows[places]

    def dispersed(rows: Tensor, count: int) -> Tensor:
        return target.dispersed(rows, count)[..., :size]

    laplace = Target(partial(groups.log_marginal, fixed=True), False, dispersed)
    modes, crowded = find_modes(laplace, rows, known.select(places), _GLOBAL_STARTS)
    mixture = adapt(Target(groups.log_marginal, False, dispersed), rows, modes, 3)

    def draw(chosen: Tensor, count: int) -> tuple[Tensor, Tensor]:
        top, log_joint = mixture.select(torch.searchsorted(rows, chosen)).draw(count)
        z, log_q = groups.complete(chosen, top)
        return z, log_q + log_joint.logsumexp(1)

    weighed = importance_sample(target, draw, rows, result.draws.shape[1], LEAST_EFFICIENCY)
    weighed.passed &= ~crowded & groups.have_one_mode(rows, weighed.draws[..., :size])
    overwrite(result, places, weighed, weighed.passed)


@dataclass(frozen=True)
class _Groups:
    """Normal fits to the groups. They all start at `loc` and `spread`, which are (len(rows), 1, locals)."""

    target: Target
    rows: Tensor
    loc: Tensor
    spread: Tensor

    def complete(self, rows: Tensor, top: Tensor, fixed: bool = False) -> tuple[Tensor, Tensor]:
        """Whole draws for `top (b, n, globals)`, and the log density of their groups given it."""
        count = self.loc.shape[2]
        # Heavy tails, which cost about the same efficiency for any number of groups.
        student = torch.distributions.StudentT(top.new_tensor(4 + 4 * math.sqrt(count)), validate_args=False)
        draws, log_qs = [], []
        for part in top.split(max(1, _FITTED_NUMBERS // (len(rows) * count * self.target.group_size)), 1):
            loc, scale, _ = self._fit(rows, part)
            # Fixed points lie off the centre, where a fit that is too wide would overstate the mass.
            noise = torch.full_like(loc, 0.25) if fixed else student.sample(loc.shape)
            local = loc + (scale * noise[:, None]).sum(2)
            log_q = student.log_prob(noise) - scale.diagonal(dim1=1, dim2=2).log()
            if fixed:
                log_q[~Mixture(loc, scale, loc[:, 0]).is_resolved] = math.inf
            draws.append(torch.cat([part, local.reshape(*part.shape[:2], -1)], -1))
            log_qs.append(log_q.reshape(*part.shape[:2], -1).sum(-1))
        return torch.cat(draws, 1), torch.cat(log_qs, 1)

    def log_marginal(self, top: Tensor, rows: Tensor, fixed: bool = False) -> Tensor:
        """The log of an unbiased estimate of the density of `top`; if `fixed`, of a smooth guess."""
        z, log_q = self.complete(rows, top, fixed)
        return density(self.target, z, rows) - log_q

    def have_one_mode(self, rows: Tensor, draws: Tensor) -> Tensor:
        """Whether, given some of the global `draws`, fits from dispersed starts end where the usual do."""
        top = draws[:, torch.arange(_LOCAL_STARTS, device=rows.device) * draws.shape[1] // _LOCAL_STARTS]
        loc, scale, _ = self._fit(rows, top)
        wide = self.target.dispersed(rows, _LOCAL_STARTS)[..., top.shape[2] :].reshape(loc.shape).to(loc)
        wide = wide.where(wide.isfinite(), loc)
        spread = ((wide - loc).abs() / 6).maximum(scale.diagonal(dim1=1, dim2=2))
        ends = fit_gaussian(partial(self._slopes, rows, top), wide, spread.diag_embed(), _DISTANT_FIT_STEPS)
        distances = torch.linalg.solve_triangular(scale, (ends.loc - loc)[..., None], upper=False).abs()
        return (distances < _SAME_MODE).reshape(len(rows), -1).all(1)

    def _fit(self, rows: Tensor, top: Tensor) -> GaussianFit:
        """One row for each data set, draw of `top`, and group."""
        places, width = torch.searchsorted(self.rows, rows), self.target.group_size
        loc, spread = (
            part[places].expand(-1, top.shape[1], -1).reshape(-1, width) for part in (self.loc, self.spread)
        )
        return fit_gaussian(partial(self._slopes, rows, top), loc, spread.diag_embed(), _FIT_STEPS)

    def _slopes(self, rows: Tensor, top: Tensor, points: Tensor) -> tuple[None, Tensor]:
        return None, group_gradients(lambda z: density_and_gradient(self.target, z, rows)[1], top, points)
