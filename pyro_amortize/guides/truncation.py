"""Focusing a model that has no likelihood, by rounds of truncating its prior (Deistler et al. 2022).

Inside the truncation the prior keeps its shape, so the posterior needs no correction.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pyro_amortize.guides.conditioned import Conditioned
from pyro_amortize.guides.curriculum import Request, example_is_outlying, trial_of_prior
from pyro_amortize.guides.effort import Clock
from pyro_amortize.guides.fitting import Trained
from pyro_amortize.program.execution import Instance, Kind, Run, Values
from pyro_amortize.program.layout import take
from pyro_amortize.program.probing import has_log_prob
from pyro_amortize.program.program import Program, sum_by_draw

MOST_ROUNDS, SIMULATIONS_EACH_ROUND = 4, 2000
# In posterior sds. The last box is narrow, or a steep prior would put nearly all its draws at the edge.
SEARCH_WIDTH, LAST_WIDTH, CLEARANCE = 7.0, 3.5, 3.0
CANDIDATES = 20_000


class Box:
    """Free coordinates round a posterior. The rounds draw from it evenly, and weigh by the prior later."""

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
        count = 8 * n if self.program.evaluation.method == "loop" else max(CANDIDATES, 8 * n)
        return _resampled_by_prior(self.program, super()._points(count), n)


def _resampled_by_prior(program: Program, z: Tensor, n: int) -> Tensor:
    values, log_jacobians = program.constrain(program.example, z[None])
    terms = program.evaluation.map(_prior_terms, program.example, values, len(z))
    log_prior = sum(map(sum_by_draw, [*terms.values(), *log_jacobians.values()]), z.new_zeros(1, len(z)))
    return z[torch.multinomial(log_prior[0].nan_to_num(-1e30).softmax(0), n, replacement=True)]


def truncated(program: Program, request: Request, fit: Callable[[Request], Trained]) -> Request:
    """The request with a truncated prior as its focus, if the model needs one; else the request as it is."""
    layout = program.example.layout
    is_free = request.focus == "auto" and request.simulations is None and request.num_simulations is None
    has_prior = all(has_log_prob(program.probe.visits[name]) for name in layout.latent)
    if not (program.structure.no_density and program.has_data and is_free and has_prior):
        return request
    if request.sizes or request.design or not example_is_outlying(program, trial_of_prior(program, request)):
        return request
    focus: Any = False
    for _ in range(MOST_ROUNDS):
        seconds = None if request.clock.end is None else max(request.clock.remaining / 4, 1e-3)
        one = replace(
            request,
            focus=focus,
            num_simulations=SIMULATIONS_EACH_ROUND,
            clock=Clock(seconds),
            checkpoint=None,
        )
        trained = fit(one)
        if trained.findings.interrupted:
            raise KeyboardInterrupt
        q = Conditioned(trained.network, program, program.example)
        draws = q.draw(q.all_rows, CANDIDATES)[0]
        if focus:
            draws = _resampled_by_prior(program, draws.clamp(focus.lower, focus.upper), 4000)
            if focus.holds(draws):
                return replace(request, focus=TruncatedPrior(program, draws, LAST_WIDTH))
        focus = Box(program, draws, SEARCH_WIDTH)
    return request  # the rounds did not settle, so the example stays an outlier and fails


class _PriorIsKnown(Exception):
    pass


class _UntilLastLatent(Run):
    """Stops before the simulator, which may be slow, has to run."""

    def _pyro_post_sample(self, msg: Any) -> None:
        super()._pyro_post_sample(msg)
        if msg["name"] == self.instance.structure.latent[-1]:
            raise _PriorIsKnown


def _prior_terms(instance: Instance, given: Values) -> Values:
    handler = _UntilLastLatent(instance, given)
    with suppress(_PriorIsKnown):
        instance.run_with(handler)
    return {name: visit.log_prob() for name, visit in handler.visits.items() if visit.kind is Kind.LATENT}
