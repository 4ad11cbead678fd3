"""Focusing a model that has no likelihood, by rounds of truncating its prior (Deistler et al. 2022).

Inside the truncation the prior keeps its shape, so the posterior needs no correction.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pyro_amortize.amortizers.trained import Trained
from pyro_amortize.density.joint import JointDensity
from pyro_amortize.density.priors import log_prior
from pyro_amortize.networks.coverage import REFERENCE
from pyro_amortize.program.execution import Values
from pyro_amortize.program.layout import take
from pyro_amortize.program.probing import has_log_prob
from pyro_amortize.program.program import Program
from pyro_amortize.simulation.designs import Design
from pyro_amortize.simulation.sources import Simulations, Source
from pyro_amortize.workflow.options import FitOptions
from pyro_amortize.workflow.sourcing import example_is_outlying

MAX_ROUNDS, SIMULATIONS_EACH_ROUND = 4, 2000
# In posterior sds. The last box is narrow, or a steep prior would put nearly all its draws at the edge.
SEARCH_WIDTH, LAST_WIDTH, CLEARANCE = 7.0, 3.5, 3.0
CANDIDATES = 20_000


class Box:
    """A box round a posterior. The rounds draw from it evenly, and weigh by the prior later."""

    def __init__(self, program: Program, draws: Tensor, half_width: float) -> None:
        self.program = program
        lower, centre, upper = draws.quantile(draws.new_tensor([0.001, 0.5, 0.999]), 0)
        reach = half_width * draws.std(0)
        self.lower, self.upper = lower.minimum(centre - reach), upper.maximum(centre + reach)

    def holds(self, draws: Tensor) -> bool:
        """Whether a posterior that was learnt inside the box stays clear of its edges."""
        centre, margin = draws.median(0).values, CLEARANCE * draws.std(0)
        return bool(((centre - margin > self.lower) & (centre + margin < self.upper)).all())

    def sample(self, n: int) -> Values:
        return take(self.program.constrain(self.program.example, self._points(n)[None])[0], 0)

    def _points(self, n: int) -> Tensor:
        return torch.lerp(self.lower, self.upper, self.lower.new_empty(n, len(self.lower)).uniform_())


class TruncatedPrior(Box):
    description = "the prior truncated round the example, which is an outlier among the prior's simulations"

    def _points(self, n: int) -> Tensor:
        count = max(CANDIDATES, 8 * n) if self.program.evaluation.is_vectorised else 8 * n
        return _resampled_by_prior(self.program, super()._points(count), n)


def _resampled_by_prior(program: Program, z: Tensor, n: int) -> Tensor:
    values, log_jacobians = program.constrain(program.example, z[None])
    log_p = sum(log_jacobians.values(), log_prior(program, program.example, values, program.structure.latent))
    return z[torch.multinomial(log_p[0].nan_to_num(-1e30).clamp_min(-1e30).softmax(0), n, replacement=True)]


def truncated(program: Program, options: FitOptions, fit: Callable[[FitOptions], Trained[Any]]) -> FitOptions:
    """The options with a truncated prior as their focus, if the model needs one; else as they are."""
    is_free = options.focus == "auto" and options.simulations is None and options.num_simulations is None
    if not (program.structure.no_density and program.has_data and is_free) or options.sizes or options.design:
        return options
    if not all(has_log_prob(program.probe.visits[name]) for name in program.example.layout.latent):
        return options
    simulations = Simulations(program, Design(program, None, None), None, options.n_jobs)
    trial = simulations.draw(2 * REFERENCE, options.planning_budget.share(0.1))
    if not example_is_outlying(program, Source(trial, [], simulations.tally, None)):
        return options
    focus: Any = False
    for _ in range(MAX_ROUNDS):
        one = replace(options, focus=focus, num_simulations=SIMULATIONS_EACH_ROUND, checkpoint=None)
        trained = fit(replace(one, budget=options.budget.share(0.25)))
        if trained.report.interrupted:
            raise KeyboardInterrupt
        draws = trained.amortizer(JointDensity(program, program.example)).q.sample(CANDIDATES)[0]
        if focus:
            draws = _resampled_by_prior(program, draws.clamp(focus.lower, focus.upper), 4000)
            if focus.holds(draws):
                return replace(options, focus=TruncatedPrior(program, draws, LAST_WIDTH))
        focus = Box(program, draws, SEARCH_WIDTH)
    return options  # the rounds did not settle, so the example stays an outlier and fails
