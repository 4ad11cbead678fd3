"""Importance sampling from a nested Laplace fit, and the search for modes that the fit lacks.

A funnel defeats both chains and one Student-t, yet given its scales the field is often nearly normal.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Generator, Tensor

from pyro_amortize.criteria import CRITERIA
from pyro_amortize.randomness import normal_like
from pyro_amortize.samplers.functions import FunctionDensity
from pyro_amortize.samplers.importance import importance_sample
from pyro_amortize.samplers.interfaces import Approximation, Split
from pyro_amortize.samplers.mixture import StudentMixture, adapt
from pyro_amortize.samplers.nested_laplace import NestedLaplace, fit_field, fit_marginal
from pyro_amortize.samplers.result import Result
from pyro_amortize.samplers.starts import candidates
from pyro_amortize.samplers.target import Target

_ADAPTATION_ROUNDS = 3


def has_other_field_mode(rng: Generator, fit: NestedLaplace, starts: int = 8) -> Tensor:
    """(B,): whether any fit of the field, at the hyperparameters' mode, ends away from the known one."""
    owner = torch.arange(len(fit), device=fit.loc.device).repeat_interleave(starts)
    mode, sd = fit.mode[owner], fit.sd[owner]
    spread = (mode.square() + sd.square()).mean(1, keepdim=True).sqrt()
    ends = fit_field(fit.target.select(owner), fit.split, fit.loc[owner], spread * normal_like(rng, mode))
    return ~((ends.loc - mode).abs() <= CRITERIA.max_mode_gap * sd).view(len(fit), -1).all(1)


def has_other_hyper_mode(
    rng: Generator, fit: NestedLaplace, q: Approximation, starts: int = 8, reach: float = 8.0
) -> Tensor:
    """(B,): whether a fit of the hyperparameters, begun within `reach`, finds mass that `q` lacks."""
    target, split = fit.target, fit.split
    owner = torch.arange(len(fit), device=fit.loc.device).repeat_interleave(starts)
    offsets = (split.part(candidates(Target.of(rng, target), starts)[0])[0] - fit.loc[:, None]).clamp(
        -reach, reach
    )
    start = split.join(fit.loc[owner] + offsets.flatten(0, 1).to(fit.loc), fit.mode[owner])
    loc, scale, centre = fit_marginal(target.select(owner), split, start)
    masses = (centre.log_marginal + scale.logdet()).view(len(fit), starts)
    is_heavy = masses > fit.log_marginal[:, :1] + fit.scale.logdet()[:, None] - CRITERIA.negligible_mode

    ends = split.join(loc, centre.loc).unflatten(0, masses.shape)
    z, log_q = q.sample_and_log_prob(rng, 64)
    log_evidence = (target(z) - log_q).nan_to_num(-math.inf).logsumexp(1, keepdim=True) - math.log(64)
    return (is_heavy & ~(target(ends) - q.log_prob(ends) <= log_evidence + CRITERIA.max_mode_weight)).any(1)


def sample_hierarchy(target: Target, split: Split, start: Tensor, num_draws: int) -> Result:
    """From the points `start (B, d)`. Searches from dispersed starts must find no mode that the fit lacks."""
    rng, fit = target.rng, NestedLaplace.fit(target.density, split, start)

    def log_marginal(hyper: Tensor, rows: Tensor) -> Tensor:
        """The logarithm of an unbiased estimate."""
        z, log_q = fit.select(rows).complete(rng, hyper)
        return target.select(rows)(z) - log_q

    marginal = FunctionDensity(
        log_marginal, len(target), len(split.hyper), lambda rng, rows, n: fit.loc[rows, None]
    )
    top = StudentMixture(fit.loc[:, None], fit.scale[:, None], torch.ones_like(fit.loc[:, :1]))
    proposal = _Nested(adapt(Target.of(rng, marginal), top, _ADAPTATION_ROUNDS), fit).defensive()
    has_other_mode = has_other_field_mode(rng, fit) | has_other_hyper_mode(rng, fit, proposal)
    return importance_sample(target, proposal, num_draws, "fit", has_other_mode=has_other_mode)


@dataclass(frozen=True)
class _Nested:
    top: StudentMixture
    fit: NestedLaplace
    has_density = True

    def __len__(self) -> int:
        return len(self.top)

    def sample(self, rng: Generator, n: int) -> Tensor:
        return self.fit.complete(rng, self.top.sample(rng, n))[0]

    def sample_and_log_prob(self, rng: Generator, n: int) -> tuple[Tensor, Tensor]:
        hyper, log_top = self.top.sample_and_log_prob(rng, n)
        z, log_q = self.fit.complete(rng, hyper)
        return z, log_top + log_q

    def log_prob(self, z: Tensor) -> Tensor:
        return self.top.log_prob(z[..., self.fit.split.hyper]) + self.fit.conditional_log_prob(z)

    def select(self, rows: Tensor) -> Self:
        return type(self)(self.top.select(rows), self.fit.select(rows))

    def defensive(self) -> Self:
        return replace(self, top=self.top.defensive())
