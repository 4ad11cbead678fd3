"""A model's prior density on its own."""

import contextlib
import math
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from pyro_amortize.program.execution import Instance, Kind, RunHandler, Values
from pyro_amortize.program.layout import Datasets
from pyro_amortize.program.probing import has_log_prob
from pyro_amortize.program.program import Program, sum_by_draw


def log_prior(program: Program, data: Datasets, values: Values, sites: Collection[str]) -> Tensor:
    """The log density (data sets, draws) of `sites`. The model is stopped after the last of them."""

    def task(instance: Instance, given: Values) -> Values:
        run = _Until(instance, given, sites)
        with contextlib.suppress(_Reached):
            instance.run_with(run)
        visits = {name: run.visits[name] for name in sites}
        inside = {name: v.support.check(v.value) for name, v in visits.items() if v.kind is Kind.LATENT}
        return {name: visit.log_prob() for name, visit in visits.items()} | {
            f"{name} is inside": torch.where(check, 0.0, -math.inf) for name, check in inside.items()
        }

    terms = program.evaluation.map(task, data, values, next(iter(values.values())).shape[1])
    return (
        torch.stack([sum_by_draw(term) for term in terms.values()])
        .sum(0)
        .nan_to_num(-math.inf, -math.inf, -math.inf)
    )


def prior_sites(program: Program) -> list[str]:
    """The latent sites that have a density, and the factors."""
    visits = program.probe.visits.items()
    return [name for name, v in visits if v.kind in (Kind.LATENT, Kind.FACTOR) and has_log_prob(v)]


def log_prior_ratio(old: Program, new: Program, own: Datasets, data: Datasets, values: Values) -> Tensor:
    """log p_new(values) - log p_old(values), where `own` is `data` as the old model lays them out."""
    after = log_prior(new, data, values, prior_sites(new))
    return (after - log_prior(old, own, values, prior_sites(old))).nan_to_num(-math.inf, -math.inf, -math.inf)


class _Reached(Exception):
    """Spares the rest of the model, which may be a slow simulator."""


class _Until(RunHandler):
    def __init__(self, instance: Instance, given: Values, sites: Collection[str]) -> None:
        super().__init__(instance, given)
        self.sites = sites

    def _pyro_post_sample(self, msg: Any) -> None:
        super()._pyro_post_sample(msg)
        if all(name in self.visits for name in self.sites):
            raise _Reached
