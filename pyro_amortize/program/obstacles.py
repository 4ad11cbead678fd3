"""Whether running the model forward gives draws from its joint distribution, and if not, why."""

import math

import torch
from torch import Tensor

from pyro_amortize.program import supports
from pyro_amortize.program.execution import UNKNOWN, Kind, Values, Visit, is_library
from pyro_amortize.program.forward import TEST_STEPS, simulate
from pyro_amortize.program.layout import Layout
from pyro_amortize.program.probing import Probe, has_log_prob, moved
from pyro_amortize.program.simulated import Simulated
from pyro_amortize.program.supports import support_of

SITES_OF_A_SEQUENCE = 4  # from this many observed sites on one argument, the networks read the argument
SAMPLER_TEST_DRAWS = 400


def find_simulator(probe: Probe, layout: Layout, feeds: dict[str, set[str]]) -> None:
    """Decide whether running the model forward gives draws from its joint, and how."""
    probe.note(no_prior_draws=_why_no_prior_draws(probe), no_simulator=_why_no_simulator(probe, feeds))
    if (structure := probe.structure).no_simulator:
        return
    # A series reads its own past, so its simulated values must be written back into the argument.
    pure = [name for name in feeds if name not in structure.covariates]
    own_data = set().union(*(feeds[name] for name in pure))
    read_back = [name for name in feeds if name not in pure and not feeds[name] <= own_data]
    holders = {site.holder for site in layout.sites.values()}
    sequences = [name for name in pure if len(feeds[name]) >= SITES_OF_A_SEQUENCE and name in holders]
    if not read_back and not sequences:
        return
    autoregressive_args = read_back + sequences
    for stepwise in (0, 1, -1):
        probe.note(autoregressive_args=autoregressive_args, stepwise=stepwise)
        if _writing_back_is_faithful(probe, layout):
            return probe.note(
                covariates=[name for name in structure.covariates if name not in autoregressive_args],
                observed=[
                    name
                    for name in structure.observed
                    if layout.sites[name].holder not in autoregressive_args
                ],
            )
    obstacle = f"the model also reads its data '{read_back[0]}' as an input" if read_back else None
    probe.note(autoregressive_args=[], stepwise=0, no_simulator=obstacle)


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
        if isinstance(visit.base, Simulated) and not visit.base.can_simulate:
            return f"the site '{name}' has only stored simulations"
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
            outputs = simulate(instance, point, layout, num_steps=TEST_STEPS)
            leaves = {name: outputs["leaf", name] for name in instance.structure.autoregressive_args}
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
            if not torch.allclose(drawn, term, rtol=1e-4, atol=1e-5, equal_nan=True):
                return False
    return True


def _is_scaled(visit: Visit) -> bool:
    return bool((torch.as_tensor(visit.scale) != 1).any())


def _sampler_matches_density(visit: Visit) -> bool:
    """Test Stein's identities, E[g] = 0 and E[g (z - E z)] = -1, for the score g of unconstrained draws z."""
    if visit.support.is_discrete:
        return True
    values = torch.stack([visit.base.sample() for _ in range(SAMPLER_TEST_DRAWS)])
    unconstrained = supports.unconstrain(visit.support, values, values.dtype).requires_grad_()
    with torch.enable_grad():
        pairs = [supports.constrain(visit.support, row) for row in unconstrained]
        total = torch.stack([visit.base.log_prob(value).sum() + terms.sum() for value, terms in pairs]).sum()
        if not total.requires_grad:
            return False
        (gradient,) = torch.autograd.grad(total, unconstrained)
    terms = torch.stack([gradient, 1 + gradient * (unconstrained - unconstrained.mean(0))], -1).detach()
    return bool((terms.mean(0).abs() <= 4.5 * terms.std(0) / math.sqrt(SAMPLER_TEST_DRAWS)).all())
