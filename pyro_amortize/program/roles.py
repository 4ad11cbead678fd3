"""Which part each site and each argument plays, and whether the model can be run forward."""

import math
from dataclasses import replace

import pyro.distributions as dist
import torch
from torch import Tensor

from pyro_amortize.errors import DataError, UnsupportedModelError
from pyro_amortize.program import supports
from pyro_amortize.program.bounds import support_of
from pyro_amortize.program.enumeration import can_enumerate
from pyro_amortize.program.execution import UNKNOWN, Kind, Values, Visit, is_library, log_probs, values_of
from pyro_amortize.program.forward import simulate
from pyro_amortize.program.layout import Layout
from pyro_amortize.program.probing import Probe, has_log_prob, is_whole, moved, nudges
from pyro_amortize.program.simulated import Simulated

SITES_OF_A_SEQUENCE = 4  # from this many observed sites on one argument, the networks read the argument
SAMPLER_TEST_DRAWS = 400


def require_latents_and_data(probe: Probe) -> None:
    visits, structure = probe.visits, probe.instance.structure
    if unknown := [name for name in structure.declared if name not in visits]:
        raise UnsupportedModelError(f"observed= names {unknown}, but the model's sites are {list(visits)}.")
    if not values_of(visits, *UNKNOWN):
        raise UnsupportedModelError(
            f"The model has no latent site, so there is nothing to infer; its sites are {list(visits)}. "
            "Draw a parameter with pyro.sample and no obs=."
        )
    if not values_of(visits, Kind.OBSERVED, Kind.FACTOR):
        raise UnsupportedModelError(
            f"The model has no observed site among {list(visits)}. Call it with its data, "
            "or name the data sites with the guide's observed=[...]."
        )
    for name, visit in visits.items():
        # Before any density is evaluated, since a Categorical would use such a value as an index.
        is_label = visit.kind is Kind.OBSERVED and isinstance(visit.base, torch.distributions.Categorical)
        if is_label and not visit.support.check(visit.filled()).all():
            raise DataError(
                f"The data at site '{name}' lie outside its support, {visit.support}. Count from 0."
            )


def find_derived(probe: Probe) -> None:
    """Sites such as `obs=y - mean` are terms of the density. Their values must not be held fixed."""
    structure = probe.instance.structure
    given = [{n: v.argument for n, v in visits.items() if v.argument is not None} for visits in probe.surveys]
    following = set().union(*(moved(given[0], other) for other in given[1:]))
    structure.computed = [
        name
        for name in given[0]
        if name not in structure.declared and all(_observes_itself(visits[name]) for visits in probe.surveys)
    ]
    structure.derived = [name for name in given[0] if name in following and name not in structure.computed]
    for visits in probe.surveys:
        for name in structure.derived:
            visits[name].kind = Kind.FACTOR
        for name in structure.computed:
            visits[name].kind, visits[name].argument = Kind.DETERMINISTIC, None


def _observes_itself(visit: Visit) -> bool:
    return isinstance(visit.base, dist.Delta) and not moved({"": visit.base.v}, {"": visit.value})


def find_density(probe: Probe) -> None:
    """Set `no_density` where the model has no log joint that can be evaluated."""
    structure = probe.instance.structure
    for name, visit in probe.visits.items():
        if visit.kind is not Kind.DETERMINISTIC and not has_log_prob(visit):
            structure.no_density = f"the site '{name}' has no density"
            return
    fixed = replace(probe.instance, observed=probe.observed)
    first, second = (log_probs(fixed.run(probe.points[0])) for _ in range(2))
    if noisy := moved(first, second):
        structure.no_density = f"the site '{min(noisy)}' depends on noise drawn outside pyro.sample"


def find_latents(probe: Probe) -> None:
    """Sort the unknowns into latents, gaps that are filled in afterwards, and discrete ones to sum out."""
    structure, point = probe.instance.structure, probe.points[0]
    before = probe.respond(point, observed=probe.observed)
    for name, visit in probe.visits.items():
        if visit.kind not in UNKNOWN or not isinstance(visit.mask, Tensor):
            continue
        # `obs_mask` merges two sites. Both are changed, since the example may have no gap where others do.
        twin = name.removesuffix("_unobserved") + "_observed"
        is_gap = name.endswith("_unobserved") and twin in probe.observed
        is_read = False
        for value in (visit.base.sample(), nudges(point[name])[0]):
            observed = dict(probe.observed)
            if is_gap:
                observed[twin] = torch.where(value == observed[twin], point[name], value)
            else:
                value = torch.where(visit.spread_mask(), point[name], value)
            after = probe.attempt({**point, name: value}, None, observed)
            is_read |= after is None or bool(moved(before.terms, after.terms) - {name, twin})
        if is_gap and not is_read:
            structure.imputed.append(name)
        elif is_read and not is_gap:
            raise UnsupportedModelError(
                f"The latent site '{name}' is masked in part, and the masked entries are used, so their "
                "prior is flat. Give them a site of their own."
            )

    unknown = [name for name in point if name not in structure.imputed]
    continuous = [
        name for name in unknown if not getattr(probe.visits[name].base, "has_enumerate_support", 0)
    ]
    if not structure.no_density and 0 < len(continuous) < len(unknown):
        structure.sums_discrete = True
        sites = [visit for visit in probe.visits.values() if visit.kind is not Kind.DETERMINISTIC]
        nesting = max(visit.value.dim() - visit.event_dim for visit in sites)
        try:
            structure.sums_discrete = can_enumerate(
                replace(probe.instance, observed=probe.observed), point, nesting
            )
        except Exception:  # the model was not written for enumeration
            structure.sums_discrete = False
    structure.latent = continuous if structure.sums_discrete else unknown
    probe.visits = probe.respond(point).visits


def find_arguments(probe: Probe, layout: Layout) -> dict[str, set[str]]:
    """Give each leaf its roles. Returns, for each data leaf, the observed sites that come from it."""
    instance, structure = probe.instance, probe.instance.structure
    pinned = [probe.respond(point, observed=probe.observed) for point in probe.points]
    plain = probe.respond(probe.points[0])
    feeds: dict[str, set[str]] = {}
    # Noise that no seed controls hides what a site reads, so it may read anything but its own data.
    noisy = moved(plain.terms, probe.respond(probe.points[0]).terms) if structure.no_density else set()
    moving = _moved_supports(pinned[0].visits, probe.surveys) | _supports_with_gradients(probe)
    observed = layout.of_kind(Kind.OBSERVED)
    structure.bounded = [
        n for n, s in observed.items() if supports.has_tensor_bounds(s.support) and n not in moving
    ]
    for name, leaf in {**instance.call.arrays, **instance.call.numbers}.items():
        if isinstance(leaf, Tensor) and not leaf.numel():
            continue
        is_input = is_gap = False
        fed: set[str] = set()
        for value in nudges(leaf):
            if free := probe.attempt(probe.points[0], {name: value}):
                fed |= moved(plain.observed, free.observed)
            for point, before in zip(probe.points, pinned, strict=True):
                after = probe.attempt(point, {name: value}, probe.observed)
                is_gap |= after is not None and bool(moved(before.masks, after.masks))
                is_input |= after is None or bool(moved(before.terms, after.terms) - noisy)
                moving |= _moved_supports(before.visits, [after.visits] if after else [])
        is_input |= bool(noisy) and not fed
        if fed and isinstance(leaf, Tensor) and leaf.is_floating_point() and plain.masks:
            holed = probe.attempt(probe.points[0], {name: torch.full_like(leaf, math.nan)}, probe.observed)
            if holed and moved(plain.masks, holed.masks) and not is_input:
                structure.gaps.append(name)
        if fed and (isinstance(leaf, Tensor) or not is_input):
            structure.data.append(name)
            feeds[name] = fed
        elif is_gap and isinstance(leaf, Tensor) and is_whole(leaf) and leaf.min() >= 0 and leaf.max() <= 1:
            structure.gaps.append(name)
            is_input = False
        if is_input:
            structure.covariates.append(name)
    structure.moving = [name for name in structure.latent if name in moving]
    structure.observed = list(observed)
    mask_follows_latents = set().union(*(moved(pinned[0].masks, other.masks) for other in pinned[1:]))
    structure.masked = [
        name for name, site in layout.sites.items() if site.masked and name not in mask_follows_latents
    ]
    return feeds


def find_simulator(probe: Probe, layout: Layout, feeds: dict[str, set[str]]) -> None:
    """Decide whether running the model forward gives draws from its joint, and how."""
    structure = probe.instance.structure
    structure.no_prior_draws = _why_no_prior_draws(probe)
    structure.no_simulator = _why_no_simulator(probe, feeds)
    if structure.no_simulator:
        return
    pure = [name for name in feeds if name not in structure.covariates]
    own_data = set().union(*(feeds[name] for name in pure))
    read_back = [name for name in feeds if name not in pure and not feeds[name] <= own_data]
    holders = {site.holder for site in layout.sites.values()}
    sequences = [name for name in pure if len(feeds[name]) >= SITES_OF_A_SEQUENCE and name in holders]
    if not read_back and not sequences:
        return
    structure.carried = read_back + sequences
    for structure.stepwise in (0, 1, -1):
        if _writing_back_is_faithful(probe, layout):
            structure.covariates = [name for name in structure.covariates if name not in structure.carried]
            structure.observed = [
                name for name in structure.observed if layout.sites[name].holder not in structure.carried
            ]
            return
    structure.carried, structure.stepwise = [], 0
    if read_back:
        structure.no_simulator = f"the model also reads its data '{read_back[0]}' as an input"


def _why_no_prior_draws(probe: Probe) -> str | None:
    for name, visit in probe.visits.items():
        if visit.kind not in UNKNOWN:
            continue
        if name in probe.unsampled or visit.mask is False:
            return f"the prior of '{name}' cannot be sampled"
        if _is_scaled(visit):
            return f"the prior of '{name}' is scaled"
        if not is_library(visit.base) and has_log_prob(visit) and not _sampler_matches_density(visit):
            return f"the sampler of '{name}' does not follow its density"
    return None


def _why_no_simulator(probe: Probe, feeds: dict[str, set[str]]) -> str | None:
    seen: set[tuple[int, ...]] = set()
    for name, visit in probe.visits.items():
        if name in probe.instance.structure.derived:
            return f"the value observed at '{name}' depends on a latent"
        if visit.kind is Kind.FACTOR:
            return f"the site '{name}' is a factor"
        if _adds_density(probe, name):
            return f"the site '{name}' has a log_density of its own"
        if visit.kind is Kind.OBSERVED and _has_other_totals(visit):
            return f"the counts at '{name}' do not add up to its total_count"
        if visit.kind is not Kind.OBSERVED or name in probe.instance.structure.declared:
            continue
        if _is_scaled(visit):
            return f"the site '{name}' is scaled"
        if isinstance(visit.base, Simulated):
            continue
        try:
            draws = [torch.as_tensor(visit.base.sample()) for _ in range(3)]
        except Exception:
            return f"the distribution at '{name}' cannot be sampled"
        event_shape = getattr(visit.base, "event_shape", ())
        events = (
            draws[0].shape[draws[0].dim() - len(event_shape) :],
            visit.value.shape[visit.value.dim() - len(event_shape) :],
        )
        if draws[0].numel() > visit.value.numel() or events[0] != events[1]:
            return f"the distribution at '{name}' draws another shape than its data have"
        is_constant = all(torch.equal(draws[0], draw) for draw in draws[1:]) and not visit.support.is_discrete
        if is_constant and not is_library(visit.base) and has_log_prob(visit):
            return f"the sampler of '{name}' does not follow its density"
        place = (visit.value.data_ptr(), *visit.value.shape, *visit.value.stride())
        if place in seen:
            return f"the data at '{name}' are also observed at another site"
        seen.add(place)
    return _why_data_are_tied(probe, feeds, probe.observed)


def _adds_density(probe: Probe, name: str) -> bool:
    visits = [survey[name] for survey in probe.surveys]
    return any(v.kind is Kind.DETERMINISTIC and v.is_scored and v.log_prob().any() for v in visits)


def _has_other_totals(visit: Visit) -> bool:
    stated = support_of(visit.base)
    if not supports.is_counts(stated) or isinstance(visit.mask, Tensor):
        return False
    return bool((visit.value.sum(-1) != getattr(stated, "upper_bound", 1)).any())


def _why_data_are_tied(probe: Probe, feeds: dict[str, set[str]], observed: Values) -> str | None:
    """Standardised data cannot take every value, so draws of the site do not look like them."""
    for name, sites in feeds.items():
        leaf = probe.instance.call.arrays.get(name)
        if leaf is None or leaf.numel() < 4 or not leaf.is_floating_point():
            continue
        changed = leaf.flatten().clone()
        changed[-1] += 1 + changed[-1].abs()
        response = probe.attempt(probe.points[0], {name: changed.reshape(leaf.shape)})
        for site in sites if response else ():
            before, after = observed[site], response.observed.get(site)  # type: ignore[union-attr]
            if after is not None and before.shape == after.shape == leaf.shape and (before != after).all():
                return f"each value observed at '{site}' is computed from all of '{name}'"
    return None


def _writing_back_is_faithful(probe: Probe, layout: Layout) -> bool:
    """Whether the plain model, called on simulated arguments, has the densities that the simulation had."""
    instance = probe.instance
    for point in probe.points[:2]:
        try:
            outputs = simulate(instance, point, layout, num_steps=8)
            leaves = {name: outputs["leaf", name] for name in instance.structure.carried}
            observed = {name: outputs["value", name] for name in layout.of_kind(Kind.OBSERVED)}
            unwritten = {
                name: value for name, value in observed.items() if layout.sites[name].holder not in leaves
            }
            replay = probe.respond(point, leaves, unwritten)
        except Exception:
            return False
        if moved(
            {name: value.double() for name, value in observed.items()},
            {name: value.double() for name, value in replay.observed.items()},
        ):
            return False
        for name, term in replay.terms.items():
            drawn = outputs.get(("log_prob", name), term)
            if not torch.allclose(
                drawn.where(~drawn.isnan(), term), term, rtol=1e-4, atol=1e-5, equal_nan=True
            ):
                return False
    return True


def _moved_supports(first: dict[str, Visit], others: list[dict[str, Visit]]) -> set[str]:
    def ends(visits: dict[str, Visit]) -> Values:
        return {name: supports.ends(visit.support) for name, visit in visits.items()}

    return set().union(*(moved(ends(first), ends(other)) for other in others))


def _supports_with_gradients(probe: Probe) -> set[str]:
    """A bound such as `top.clamp_min(5)` may move only far from the points that were tried."""
    with torch.enable_grad():
        point = {n: v.clone().requires_grad_(v.is_floating_point()) for n, v in probe.points[0].items()}
        response = None if probe.instance.structure.no_density else probe.attempt(point, None, probe.observed)
        visits = response.visits if response else {}
        return {name for name, visit in visits.items() if supports.ends(visit.support).requires_grad}


def _is_scaled(visit: Visit) -> bool:
    return bool((torch.as_tensor(visit.scale) != 1).any())


def _sampler_matches_density(visit: Visit) -> bool:
    """Stein's identities, E[g] = 0 and E[g (z - E z)] = -1, for the gradient g of the free log density."""
    if visit.support.is_discrete:
        return True
    values = torch.stack([visit.base.sample() for _ in range(SAMPLER_TEST_DRAWS)])
    free = supports.unconstrain(visit.support, values, values.dtype).requires_grad_()
    with torch.enable_grad():
        pairs = [supports.constrain(visit.support, row) for row in free]
        total = torch.stack([visit.base.log_prob(value).sum() + terms.sum() for value, terms in pairs]).sum()
        if not total.requires_grad:
            return False
        (gradient,) = torch.autograd.grad(total, free)
    terms = torch.stack([gradient, 1 + gradient * (free - free.mean(0))], -1).detach()
    return bool((terms.mean(0).abs() <= 4.5 * terms.std(0) / math.sqrt(SAMPLER_TEST_DRAWS)).all())
