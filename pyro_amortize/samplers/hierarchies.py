"""Importance sampling for hierarchies: a Student-t for the hyperparameters, and a normal for the rest.

A funnel defeats both chains and one Student-t, yet given its scales the field is often nearly normal.
"""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from pyro_amortize.base import Result, Split
from pyro_amortize.samplers.functions import FunctionDensity
from pyro_amortize.samplers.importance import importance_sample
from pyro_amortize.samplers.mixture import StudentMixture, adapt
from pyro_amortize.samplers.nested_laplace import NestedLaplace
from pyro_amortize.samplers.nested_modes import has_other_field_mode, has_other_hyper_mode
from pyro_amortize.samplers.target import Target

_ADAPTATION_ROUNDS = 3


def sample_hierarchy(target: Target, split: Split, start: Tensor, num_draws: int) -> Result:
    """From the points `start (B, d)`. Searches from dispersed starts must find no mode that the fit lacks."""
    fit = NestedLaplace.fit(target.density, split, start)

    def log_marginal(hyper: Tensor, rows: Tensor) -> Tensor:
        """The logarithm of an unbiased estimate."""
        z, log_q = fit.select(rows).complete(hyper)
        return target.select(rows)(z) - log_q

    marginal = FunctionDensity(
        log_marginal, len(target), len(split.hyper), lambda rows, n: fit.loc[rows, None]
    )
    top = StudentMixture(fit.loc[:, None], fit.scale[:, None], torch.ones_like(fit.loc[:, :1]))
    proposal = _Nested(adapt(Target.of(marginal), top, _ADAPTATION_ROUNDS), fit).defensive()
    has_other_mode = has_other_field_mode(fit) | has_other_hyper_mode(fit, proposal)
    return importance_sample(target, proposal, num_draws, "fit", has_other_mode=has_other_mode)


@dataclass(frozen=True)
class _Nested:
    top: StudentMixture
    fit: NestedLaplace
    has_density = True

    def __len__(self) -> int:
        return len(self.top)

    def sample(self, n: int) -> Tensor:
        return self.fit.complete(self.top.sample(n))[0]

    def sample_and_log_prob(self, n: int) -> tuple[Tensor, Tensor]:
        hyper, log_top = self.top.sample_and_log_prob(n)
        z, log_q = self.fit.complete(hyper)
        return z, log_top + log_q

    def log_prob(self, z: Tensor) -> Tensor:
        return self.top.log_prob(z[..., self.fit.split.hyper]) + self.fit.conditional_log_prob(z)

    def select(self, rows: Tensor) -> Self:
        return type(self)(self.top.select(rows), self.fit.select(rows))

    def defensive(self) -> Self:
        return replace(self, top=self.top.defensive())
