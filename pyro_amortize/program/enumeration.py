"""Summing out discrete latents with Pyro's variable elimination, and drawing them given the rest."""

import math
from collections.abc import Collection
from typing import Any

import torch
from pyro import poutine
from pyro.infer import infer_discrete
from pyro.infer.mcmc.util import TraceEinsumEvaluator
from pyro.poutine.util import prune_subsample_sites
from pyro.util import check_site_shape
from torch import Tensor

from pyro_amortize.program.execution import (
    Instance,
    Kind,
    RunHandler,
    Values,
    Visit,
    Visits,
    log_probs,
    values_of,
)
from pyro_amortize.program.validity import invalid_parameters


class Enumerating(RunHandler):
    """Leaves the summed sites to an outer handler of Pyro's."""

    def observe(self, name: str, visit: Visit) -> Tensor:
        visit.value = super().observe(name, visit)
        return visit.filled()

    def choose(self, name: str, visit: Visit, msg: Any) -> Tensor | None:
        if visit.kind is not Kind.SUMMED:
            msg["mask"] = False if visit.kind is Kind.IMPUTED else None
            return super().choose(name, visit, msg)
        msg["infer"] = {**msg["infer"], "enumerate": "parallel", "expand": False}
        return None


def _enumerate(
    instance: Instance, given: Values, unconstrained: Collection[str], nesting: int
) -> tuple[Any, Visits]:
    handler = Enumerating(instance, given, unconstrained)
    with poutine.trace() as tracer, poutine.enum(first_available_dim=-nesting - 1):
        visits = instance.run_with(handler)
    trace = prune_subsample_sites(tracer.trace)
    for name in values_of(visits, Kind.DETERMINISTIC):
        if not visits[name].is_scored:
            trace.remove_node(name)
    return trace, visits


def sum_out(
    instance: Instance, given: Values, unconstrained: Collection[str], nesting: int
) -> tuple[Tensor, Visits]:
    """The log joint of the other latents and the data."""
    trace, visits = _enumerate(instance, given, unconstrained, nesting)
    with next(iter(visits.values())).arithmetic as arithmetic:
        total = arithmetic.precise(TraceEinsumEvaluator(trace, True, nesting).log_prob(trace))
        for visit in visits.values():
            is_counted = visit.is_scored and visit.mask is not False
            if is_counted and (invalid := invalid_parameters(visit.base)) is not None:
                invalid = invalid if visit.mask is None else invalid & visit.mask
                total = torch.where(invalid.any(), -math.inf, total)
    return total, visits


def draw_summed(instance: Instance, given: Values, nesting: int) -> Values:
    """An exact draw of the summed sites, given the other latents and the data."""

    arithmetic = instance.model.arithmetic()  # one for both runs, and for the elimination between them

    def model() -> Visits:
        run = Enumerating(instance, given)
        run.arithmetic = arithmetic
        return instance.run_with(run)

    with arithmetic:
        visits = infer_discrete(model, first_available_dim=-nesting - 1, temperature=1)()
    return values_of(visits, Kind.SUMMED)


def can_enumerate(instance: Instance, point: Values, nesting: int) -> bool:
    """Whether the enumerated densities, read at one setting of the summed sites, are the plain model's."""
    trace, visits = _enumerate(instance, point, (), nesting)
    trace.compute_log_prob()
    for site in trace.nodes.values():
        if site["type"] == "sample":
            check_site_shape(site, nesting)
    summed = values_of(visits, Kind.SUMMED)
    for end in (0, -1):
        setting = {}
        for name in summed:
            choices = visits[name].base.enumerate_support(expand=False)
            setting[name] = choices[end].reshape(visits[name].base.event_shape).expand(point[name].shape)
        plain = log_probs(instance.run({**point, **setting}))
        for name, expected in plain.items():
            table = trace.nodes[name]["log_prob"]
            found = table[(end,) * max(table.dim() - nesting, 0)]
            if not torch.allclose(found.sum(), expected.sum().to(found.dtype), rtol=1e-4, atol=1e-4):
                return False
    return True
