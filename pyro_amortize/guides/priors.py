"""A model's prior on its own, and how a new prior differs from the one that a guide was trained on."""

import contextlib
import copy
import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from pyro_amortize.errors import UnsupportedModelError
from pyro_amortize.guides.targets import prior_draws
from pyro_amortize.program.execution import Instance, Kind, Run, Values
from pyro_amortize.program.layout import Datasets, take
from pyro_amortize.program.probing import has_log_prob
from pyro_amortize.program.program import Program, sum_by_draw
from pyro_amortize.randomness import seeded

COMPARED_DRAWS, COMPARED_IF_SLOW = 2000, 400
MOST_BEYOND = 0.05  # of the new prior may lie beyond all the draws of the old one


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


def require_same_beyond(old: Program, new: Program, changeable: Collection[str]) -> None:
    """Refuse a model that differs from the guide's at any site but the `changeable` ones."""
    probe = copy.copy(new.probe)  # the old model on the new one's arguments
    probe.instance = replace(probe.instance, model=old.model)
    for point in new.probe.points:
        with new.model.isolated():
            second = new.probe.respond(point).terms
        with old.model.isolated():
            first = probe.respond(point).terms
        for name in sorted({*first, *second} - set(changeable)):
            if not (
                name in first
                and name in second
                and first[name].shape == second[name].shape
                and torch.allclose(first[name], second[name], rtol=1e-4, atol=1e-5, equal_nan=True)
            ):
                raise UnsupportedModelError(
                    f"model= differs from the guide's model at the site '{name}'. Without the likelihood, "
                    f"only the priors of {sorted(set(changeable))} may change. Train a new guide."
                )


@dataclass(frozen=True)
class NewMass:
    """The share of a new prior that lies where the training prior had none."""

    site: str
    share: float
    is_impossible: bool  # outside the training prior's support, and not just far in its tails

    def __str__(self) -> str:
        where = "outside the support" if self.is_impossible else "far in the tails"
        return (
            f"The prior of model= has mass where the training prior had none: {self.share:.1%} of it lies "
            f"{where} of the training prior of '{self.site}'. The guide knows nothing there, and only the "
            "model's density can make up for that. Train on a prior that covers the new one."
        )


@torch.no_grad()
def new_mass(old: Program, new: Program) -> NewMass | None:
    if old.structure.no_prior_draws or new.structure.no_prior_draws:
        return None
    data = new.example
    own = old.adopt(data, new)
    count = COMPARED_IF_SLOW if "loop" in (old.simulation.method, new.simulation.method) else COMPARED_DRAWS
    with seeded(0):
        before = take(old.constrain(own, prior_draws(old, own, count))[0], 0)
        after = take(new.constrain(data, prior_draws(new, data, count))[0], 0)
    found = []
    for name, site in own.layout.latent.items():
        known, drawn = (values[name].reshape(count, -1).double() for values in (before, after))
        if name not in old.structure.moving:
            outside = ~site.support.check(after[name]).reshape(count, -1).all(1) & drawn.isfinite().all(1)
            found += [NewMass(name, float(outside.float().mean()), True)] if outside.any() else []
        lowest, highest = known.nan_to_num(math.inf).amin(0), known.nan_to_num(-math.inf).amax(0)
        share = float(((drawn < lowest) | (drawn > highest)).float().mean(0).max())
        found += [NewMass(name, share, False)] if share > MOST_BEYOND else []
    return max(found, key=lambda mass: (mass.is_impossible, mass.share), default=None)


class _Reached(Exception):
    """Spares the rest of the model, which may be a slow simulator."""


class _Until(Run):
    def __init__(self, instance: Instance, given: Values, sites: Collection[str]) -> None:
        super().__init__(instance, given)
        self.sites = sites

    def _pyro_post_sample(self, msg: Any) -> None:
        super()._pyro_post_sample(msg)
        if all(name in self.visits for name in self.sites):
            raise _Reached
