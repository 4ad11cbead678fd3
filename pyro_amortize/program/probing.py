"""Experiments on the plain model: change one thing, hold the rest, and see what moves."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor

from pyro_amortize.arguments import Copier, is_equal
from pyro_amortize.errors import is_invalid_draw
from pyro_amortize.program.batching import require_same_sites
from pyro_amortize.program.calls import Call
from pyro_amortize.program.execution import UNKNOWN, Instance, Kind, Values, Visit, Visits, values_of
from pyro_amortize.program.layout import Survey, require_size
from pyro_amortize.program.model import Model
from pyro_amortize.program.simulated import Simulated, fold
from pyro_amortize.program.structure import Structure
from pyro_amortize.randomness import seeded

NUM_SURVEYS = 12  # first runs, of which a simulator may fail many
NUM_POINTS = 3  # of those, at which the experiments are made
ROUNDING = 1e-5  # of a term of the log joint in float32, as a share of its size
REPEATS_WITH_NOISE = 300  # for a model that draws random numbers: they show a coin that falls once in 100

ATTEMPTS = 4  # the model may reject some values


@dataclass
class Response:
    """What one run gave, for comparison with another."""

    terms: Values
    observed: Values
    masks: Values
    visits: Visits


class Probe:
    """The model on the example, with a few values of the latents at which its density is moderate."""

    def __init__(self, instance: Instance) -> None:
        self.instance = instance
        self.may_simulate = False  # only the analysis has to know what a simulator's closure reads
        self.unsampled: set[str] = set()
        self.generators: list[Any] = []  # the model's own, which every experiment seeds alike
        surveys, failure = [], None
        for attempt in range(NUM_SURVEYS):
            survey = Survey(instance, from_prior=attempt % 3 != 2)
            try:
                with warnings.catch_warnings(action="ignore"):
                    surveys.append(instance.run_with(survey))
            except Exception as error:  # a simulator may fail on part of its prior
                if not is_invalid_draw(error):
                    raise
                failure = failure or error
            self.unsampled.update(survey.unsampled)
        if not surveys:
            raise failure  # type: ignore[misc]
        shapes = [{name: visit.value.shape for name, visit in visits.items()} for visits in surveys]
        for other in shapes[1:]:
            require_same_sites(shapes[0], other)
        self.surveys = surveys
        self.visits = surveys[0]

    @property
    def structure(self) -> Structure:
        """What has been found so far."""
        return self.instance.structure

    def note(self, **findings: Any) -> None:
        """Go on with a structure that has these fields, since later experiments depend on earlier ones."""
        self.instance = replace(self.instance, structure=replace(self.structure, **findings))

    def choose_points(self) -> None:
        """Keep the surveys whose density is most moderate."""
        ranked = sorted(self.surveys, key=_implausibility)[:NUM_POINTS]
        self.visits = ranked[0]
        self.points = [values_of(visits, *UNKNOWN) for visits in ranked]
        self.observed = values_of(self.visits, Kind.OBSERVED)

    def respond(
        self, point: Values, leaves: Mapping[str, Any] | None = None, observed: Values | None = None
    ) -> Response:
        """Run with these latents. `observed` replaces the data; without it they come from the arguments."""
        absent = {name: value for name, value in self.observed.items() if self.visits[name].argument is None}
        instance = replace(self.instance, leaves=leaves or {}, observed={**absent, **(observed or {})})
        with seeded(0, self.generators):
            visits = instance.run(point)
            terms = {n: density_or_stand_in(v, self.may_simulate) for n, v in visits.items() if v.is_scored}
        masks = {name: visit.mask for name, visit in visits.items() if isinstance(visit.mask, Tensor)}
        return Response(terms, values_of(visits, Kind.OBSERVED), masks, visits)

    def attempt(
        self, point: Values, leaves: Mapping[str, Any] | None = None, observed: Values | None = None
    ) -> Response | None:
        """As `respond`, or `None` if the change breaks the model."""
        try:
            with warnings.catch_warnings(action="ignore"):
                return self.respond(point, leaves, observed)
        except Exception:
            return None


def groups_are_independent(
    probe: Probe, local: Mapping[str, int], observed: Values | None = None, random_splits: int = 3
) -> bool:
    """Whether every term of the log joint is a sum over groups, so that no group alters another's effect.

    Some groups are moved, then the others, then all. If they are independent, the changes add up.

    Args:
        local: The latent sites that belong to the groups, each with the dimension that runs over them.
    """
    sites = {name: probe.visits[name] for name in local}
    if len(probe.points) < 2 or any(
        dim >= sites[n].value.dim() - sites[n].support.event_dim for n, dim in local.items()
    ):
        return False
    (first, second), observed = probe.points[:2], probe.observed if observed is None else observed
    count = next(first[name].shape[dim] for name, dim in local.items())

    def terms(is_moved: Tensor) -> Tensor | None:
        mixed = {
            name: second[name].where(is_moved.reshape(-1, *[1] * (first[name].dim() - dim - 1)), first[name])
            for name, dim in local.items()
        }
        response = probe.attempt(first | mixed, None, observed)
        return torch.cat([term.double().flatten() for term in response.terms.values()]) if response else None

    alternate = torch.arange(count) % 2 == 0
    ends = [terms(alternate & ~alternate), terms(alternate | ~alternate)]
    for some in [alternate, *(torch.rand(random_splits, count) < 0.5)]:
        corners = [found for found in (*ends, terms(some), terms(~some)) if found is not None]
        if len(corners) < 4:
            return False
        neither, both, these, those = corners
        rounding = ROUNDING * (1 + torch.stack(corners).abs().sum(0))
        if not ((neither + both - these - those).abs() <= rounding).all():
            return False
    return True


def moved(before: Values, after: Values) -> set[str]:
    """The names whose tensors differ."""
    return {
        name
        for name in {*before, *after}
        if name not in before
        or name not in after
        or before[name].shape != after[name].shape
        or not bool(((before[name] == after[name]) | (before[name].isnan() & after[name].isnan())).all())
    }


def is_whole(array: Tensor) -> bool:
    return not array.is_floating_point() or bool((array.nan_to_num() % 1 == 0).all())


def nudges(leaf: Any) -> list[Any]:
    """Other values that a leaf could plausibly have."""
    if not isinstance(leaf, Tensor):
        return [not leaf] if isinstance(leaf, bool) else [leaf + 1]
    if leaf.dtype == torch.bool:
        return [~leaf]
    if is_whole(leaf):
        top = leaf.nan_to_num().max().clamp_min(1)
        return [(leaf + 1) % (top + 1), leaf + 1]
    rolled = leaf.nan_to_num(1).flatten().roll(1).reshape(leaf.shape)
    return [leaf * (0.7 + 0.2 * torch.rand_like(leaf)), torch.where(leaf.isnan(), leaf, rolled), -30 * leaf]


def has_log_prob(visit: Visit) -> bool:
    if isinstance(visit.base, dist.Delta):
        return visit.kind is Kind.DETERMINISTIC
    try:
        return isinstance(visit.unchecked_log_prob(), Tensor)
    except (NotImplementedError, AttributeError):
        return False


def _implausibility(visits: Visits) -> float:
    counted = [v for v in visits.values() if v.kind is not Kind.DETERMINISTIC and has_log_prob(v)]
    terms = [visit.log_prob().double().abs().sum().nan_to_num(1e300, 1e300) for visit in counted]
    return float(sum(terms))


def density_or_stand_in(visit: Visit, may_simulate: bool = True) -> Tensor:
    """The log density or, where there is none, a stand-in that has the same dependencies and symmetries.

    Unless it `may_simulate`, that of a `Simulated` site follows only the site's parameters.
    """
    if has_log_prob(visit):
        return visit.unchecked_log_prob()
    base = visit.base
    while isinstance(base, dist.torch_distribution.ExpandedDistribution):
        base = base.base_dist
    if isinstance(base, Simulated):
        data = fold(visit.value.nan_to_num(0, 0, 0), visit.value.dim() - len(base.event_shape))
        return (data + base.signature() + (base.closure_signature() if may_simulate else 0)).cos()
    parameters = [value for value in vars(base).values() if isinstance(value, Tensor)]
    batch_shape, event_dim = getattr(base, "batch_shape", ()), len(getattr(base, "event_shape", ()))
    if not parameters:
        return (visit.value + visit.base.sample()).cos()
    total = fold(visit.value, visit.value.dim() - event_dim)
    for parameter in parameters:
        is_batched = parameter.shape[: len(batch_shape)] == batch_shape
        total = total + fold(parameter, len(batch_shape) if is_batched else 0)
    return total.cos()


def scout(
    model: Model, structure: Structure, call: Call, sets_params: bool, max_elements: float = math.inf
) -> Call:
    """Note on `model` what it writes to, and return the call with whole plates in the place of minibatches.

    With `sets_params`, the parameters that it makes stay in Pyro's store, as after a plain call.
    """
    with seeded(0), torch.no_grad(), model.isolated(initialises=sets_params):
        for attempt in range(ATTEMPTS):
            own = Call(model.signature, Copier()(call.values), call.named)
            run = Survey(Instance(model, structure, own, snapshots=True), from_prior=attempt % 2 == 1)
            try:
                with warnings.catch_warnings(action="ignore" if attempt else "default"):
                    run.instance.run_with(run, own.values)
                failure = None
            except Exception as error:
                failure = error
            model.writes_arguments |= not is_equal(own.values, call.values)
            model.writes_sites |= not all(is_equal(*pair) for pair in run.copies)
            if whole := _minibatch_arguments(own, run):
                model.takes_minibatch, call = True, call.replace(whole)
            elif failure is None:
                require_size(sum(visit.value.numel() for visit in run.visits.values()), max_elements)
                break
            elif not is_invalid_draw(failure):
                raise failure
    return call


def _minibatch_arguments(call: Call, run: Survey) -> dict[str, torch.Tensor]:
    """The model may select with these before it reaches their plate."""
    return {
        name: rows
        for indices, rows in run.plates.replaced.values()
        for name, given in call.given.items()
        if given is indices
    }
