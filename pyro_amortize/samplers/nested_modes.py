"""Searches for the modes that a nested Laplace fit lacks, by Newton's method from dispersed starts."""

import math

import torch
from torch import Tensor

from pyro_amortize.base import CRITERIA, Approximation
from pyro_amortize.samplers.nested_laplace import NestedLaplace, fit_field, fit_marginal
from pyro_amortize.samplers.starts import candidates
from pyro_amortize.samplers.target import Target


def has_other_field_mode(fit: NestedLaplace, starts: int = 8) -> Tensor:
    """(B,): whether any fit of the field, at the hyperparameters' mode, ends away from the known one."""
    owner = torch.arange(len(fit), device=fit.loc.device).repeat_interleave(starts)
    mode, sd = fit.mode[owner], fit.sd[owner]
    spread = (mode.square() + sd.square()).mean(1, keepdim=True).sqrt()
    ends = fit_field(fit.target.select(owner), fit.split, fit.loc[owner], spread * torch.randn_like(mode))
    return ~((ends.loc - mode).abs() <= CRITERIA.max_mode_gap * sd).view(len(fit), -1).all(1)


def has_other_hyper_mode(fit: NestedLaplace, q: Approximation, starts: int = 8, reach: float = 8.0) -> Tensor:
    """(B,): whether a fit of the hyperparameters, begun within `reach`, finds mass that `q` lacks."""
    target, split = fit.target, fit.split
    owner = torch.arange(len(fit), device=fit.loc.device).repeat_interleave(starts)
    offsets = (split.part(candidates(Target.of(target), starts)[0])[0] - fit.loc[:, None]).clamp(
        -reach, reach
    )
    start = split.join(fit.loc[owner] + offsets.flatten(0, 1).to(fit.loc), fit.mode[owner])
    loc, scale, centre = fit_marginal(target.select(owner), split, start)
    masses = (centre.log_marginal + scale.logdet()).view(len(fit), starts)
    is_heavy = masses > fit.log_marginal[:, :1] + fit.scale.logdet()[:, None] - CRITERIA.negligible_mode

    ends = split.join(loc, centre.loc).unflatten(0, masses.shape)
    z, log_q = q.sample_and_log_prob(64)
    log_evidence = (target(z) - log_q).nan_to_num(-math.inf).logsumexp(1, keepdim=True) - math.log(64)
    return (is_heavy & ~(target(ends) - q.log_prob(ends) <= log_evidence + CRITERIA.max_mode_weight)).any(1)
