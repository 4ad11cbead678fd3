"""Which part each site and each argument plays: latent or data, covariate or mask."""

import math
from dataclasses import replace

import pyro.distributions as dist
import torch
from torch import Tensor

from pyro_amortize.errors import DataError, UnsupportedModelError, unless_invalid
from pyro_amortize.program import supports
from pyro_amortize.program.enumeration import can_enumerate
from pyro_amortize.program.execution import UNKNOWN, Kind, Values, Visit, log_probs, values_of
from pyro_amortize.program.layout import Layout
from pyro_amortize.program.probing import REPEATS_WITH_NOISE, Probe, has_log_prob, is_whole, moved, nudges
from pyro_amortize.randomness import random_state


def require_latents_and_data(probe: Probe) -> None:
    """Refuse a model that leaves nothing to infer, or nothing to infer it from."""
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
    computed = [
        name
        for name in given[0]
        if name not in structure.declared and all(_observes_itself(visits[name]) for visits in probe.surveys)
    ]
    derived = [name for name in given[0] if name in following and name not in computed]
    probe.note(computed=computed, derived=derived)
    for visits in probe.surveys:
        for name in derived:
            visits[name].kind = Kind.FACTOR
        for name in computed:
            visits[name].kind, visits[name].argument = Kind.DETERMINISTIC, None


def _observes_itself(visit: Visit) -> bool:
    return isinstance(visit.base, dist.Delta) and not moved({"": visit.base.v}, {"": visit.value})


def find_density(probe: Probe) -> None:
    """Set `no_density` where the model has no log joint that can be evaluated."""
    for name, visit in probe.visits.items():
        if visit.kind is not Kind.DETERMINISTIC and not has_log_prob(visit):
            return probe.note(no_density=f"the site '{name}' has no density")
    if noisy := _noisy_sites(probe):
        probe.note(no_density=f"the site '{min(noisy)}' depends on noise drawn outside pyro.sample")


def _noisy_sites(probe: Probe, repeats: int = 6) -> set[str]:
    """Two runs may agree by chance, as after a coin flip. So a model that draws is run many times."""
    fixed = replace(probe.instance, observed=probe.observed)
    generators = fixed.model.generators(fixed.call)
    before, first = random_state(generators), dict[int, Values]()
    for run in range(REPEATS_WITH_NOISE):
        place = run // 2 % len(probe.points)
        with unless_invalid():
            terms = log_probs(fixed.run(probe.points[place]))
            if noisy := moved(first.setdefault(place, terms), terms):
                return noisy
        if run + 1 == repeats and random_state(generators) == before:
            break
    return set()


def find_latents(probe: Probe) -> None:
    """Sort the unknowns into latents, gaps that are filled in afterwards, and discrete ones to sum out."""
    point = probe.points[0]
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
            probe.note(imputed=[*probe.structure.imputed, name])
        elif is_read and not is_gap:
            raise UnsupportedModelError(
                f"The latent site '{name}' is masked in part, and the masked entries are used, so their "
                "prior is flat. Give them a site of their own."
            )

    unknown = [name for name in point if name not in probe.structure.imputed]
    continuous = [
        name for name in unknown if not getattr(probe.visits[name].base, "has_enumerate_support", 0)
    ]
    if not probe.structure.no_density and 0 < len(continuous) < len(unknown):
        probe.note(sums_discrete=True)
        sites = [visit for visit in probe.visits.values() if visit.kind is not Kind.DETERMINISTIC]
        nesting = max(visit.value.dim() - visit.event_dim for visit in sites)
        try:
            probe.note(
                sums_discrete=can_enumerate(replace(probe.instance, observed=probe.observed), point, nesting)
            )
        except Exception:  # the model was not written for enumeration
            probe.note(sums_discrete=False)
    probe.note(latent=continuous if probe.structure.sums_discrete else unknown)
    probe.visits = probe.respond(point).visits


def find_arguments(probe: Probe, layout: Layout) -> dict[str, set[str]]:
    """Give each leaf its roles. Returns, for each data leaf, the observed sites that come from it."""
    instance, structure = probe.instance, probe.instance.structure
    pinned = [probe.respond(point, observed=probe.observed) for point in probe.points]
    plain = probe.respond(probe.points[0])
    feeds: dict[str, set[str]] = {}
    # Noise that no seed controls hides what a site reads, so it may read anything but its own data.
    noisy = moved(plain.terms, probe.respond(probe.points[0]).terms) if structure.no_density else set()
    dynamic = _moved_supports(pinned[0].visits, probe.surveys) | _supports_with_gradients(probe)
    observed = layout.of_kind(Kind.OBSERVED)
    covariates, masks = [], []
    bounded = [n for n, s in observed.items() if supports.has_tensor_bounds(s.support) and n not in dynamic]
    for name, leaf in {**instance.call.arrays, **instance.call.numbers}.items():
        if isinstance(leaf, Tensor) and not leaf.numel():
            continue
        is_input = is_mask = False
        fed: set[str] = set()
        for value in nudges(leaf):
            if unpinned := probe.attempt(probe.points[0], {name: value}):
                fed |= moved(plain.observed, unpinned.observed)
            for point, before in zip(probe.points, pinned, strict=True):
                after = probe.attempt(point, {name: value}, probe.observed)
                is_mask |= after is not None and bool(moved(before.masks, after.masks))
                is_input |= after is None or bool(moved(before.terms, after.terms) - noisy)
                dynamic |= _moved_supports(before.visits, [after.visits] if after else [])
        is_input |= bool(noisy) and not fed
        if fed and isinstance(leaf, Tensor) and leaf.is_floating_point() and plain.masks:
            holed = probe.attempt(probe.points[0], {name: torch.full_like(leaf, math.nan)}, probe.observed)
            if holed and moved(plain.masks, holed.masks) and not is_input:
                masks.append(name)
        if fed and (isinstance(leaf, Tensor) or not is_input):
            feeds[name] = fed
        elif is_mask and isinstance(leaf, Tensor) and is_whole(leaf) and leaf.min() >= 0 and leaf.max() <= 1:
            masks.append(name)
            is_input = False
        if is_input:
            covariates.append(name)
    mask_follows_latents = set().union(*(moved(pinned[0].masks, other.masks) for other in pinned[1:]))
    probe.note(
        observed=list(observed),
        masked=[
            name for name, site in layout.sites.items() if site.masked and name not in mask_follows_latents
        ],
        bounded=bounded,
        dynamic_support=[name for name in structure.latent if name in dynamic],
        data=list(feeds),
        covariates=covariates,
        mask_arguments=masks,
    )
    return feeds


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
