"""The log likelihood and the log prior of each draw, point by point."""

import math
import warnings
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor
from torch.func import vmap

from pyro_amortize.errors import UnsupportedModelError
from pyro_amortize.internals import is_batched
from pyro_amortize.program.batching import Task
from pyro_amortize.program.execution import Instance, Kind, RunHandler, Values, Visit
from pyro_amortize.program.layout import take
from pyro_amortize.results.labels import leave_one_out
from pyro_amortize.results.replaying import on_every_draw, on_first_draw
from pyro_amortize.results.run import Draws

NORMAL_VECTORS = (torch.distributions.MultivariateNormal, torch.distributions.LowRankMultivariateNormal)


def log_likelihoods(parts: Sequence[Draws]) -> list[Values]:
    """For each part, the terms (data sets, draws, *points) of the data, with any labels summed out.

    A site is left out only if no latent can reach it. One that a closed gate shields in every draw stays,
    or models would be compared on different data.
    """
    found = []
    kept: set[str] = set()
    for part in parts:
        if obstacle := part.program.structure.no_density:
            raise UnsupportedModelError(f"The model has no log likelihood: {obstacle}.")
        found.append(terms := pointwise_terms(part))
        constant = {name for name, term in terms.items() if _is_constant(term)} - kept
        kept |= terms.keys() - (on_first_draw(partial(_unreached, constant), part) if constant else set())
    return [{name: term for name, term in terms.items() if name in kept} for terms in found]


def log_prior(part: Draws) -> Values:
    """The terms of the latent sites. Those of summed sites belong to the likelihood."""
    terms = on_every_draw(_prior_terms, part)
    # A reparameteriser may keep a latent's density in a `Delta`. Other `Delta`s hold zeros.
    return {name: term for name, term in terms.items() if name in part.data.layout.latent or term.any()}


def total_log_likelihood(part: Draws) -> Tensor:
    """(data sets, draws): the log density of the observed sites, given every latent and label."""
    return on_every_draw(_total, part)["total"]


def pointwise_terms(part: Draws) -> Values:
    """Each point's log density given the continuous latents and all other points."""
    task = pointwise_task(part)
    return on_every_draw(task, part) if task else {}


def pointwise_task(part: Draws) -> Task | None:
    """What gives those terms for one draw. None if the model has no likelihood site."""
    layout, visits = part.data.layout, on_first_draw(Instance.run, part)
    # A factor inside a plate is a likelihood written by hand.
    names = [n for n, v in visits.items() if v.kind is Kind.OBSERVED or (v.kind is Kind.FACTOR and v.frames)]
    if not names:
        return None
    plated = [name for name in layout.latent if visits[name].frames]
    if labels := [name for name in plated if getattr(visits[name].base, "has_enumerate_support", False)]:
        warnings.warn(
            f"The log likelihood is conditional on the draws of {labels[:5]}, which were not summed out, so "
            "LOO and WAIC may be far too good. Write the mixture with dist.MixtureSameFamily.",
            stacklevel=1,
        )
    if layout.of_kind(Kind.SUMMED):
        return partial(leave_one_out, nesting=layout.nesting, names=names)
    return partial(_terms, names)


def is_one_normal_vector(visit: Visit) -> bool:
    """Whether all of a site's data are one draw of a multivariate normal, as in a Gaussian process."""
    is_plain = visit.mask is None and isinstance(visit.scale, float) and visit.scale == 1
    return is_plain and isinstance(visit.base, NORMAL_VECTORS) and visit.value.shape == visit.base.event_shape


def _terms(names: Collection[str], instance: Instance, given: Values) -> Values:
    visits = instance.run(given)
    return {
        n: _conditionals(visits[n]) if is_one_normal_vector(visits[n]) else visits[n].log_prob()
        for n in names
    }


def _conditionals(visit: Visit) -> Tensor:
    """Each entry's density given the others (Bürkner, Gabry and Vehtari 2021, arXiv 1810.10559).

    With precision P and g = P (y - mean), entry i has the residual g_i / P_ii and the variance 1 / P_ii.
    """
    factor = visit.base.scale_tril.reshape(2 * visit.value.shape)
    eye = torch.eye(len(factor), dtype=factor.dtype, device=factor.device)
    inverse = torch.linalg.solve_triangular(factor, eye, upper=False)
    gradient = inverse.mT @ (inverse @ (visit.value - visit.base.loc.flatten()).to(factor.dtype))
    precision = inverse.square().sum(0)
    return (precision.log() - gradient.square() / precision - math.log(2 * math.pi)) / 2


def _prior_terms(instance: Instance, given: Values) -> Values:
    return {
        name: visit.log_prob()
        for name, visit in instance.run(given).items()
        if visit.is_scored and visit.kind in (Kind.LATENT, Kind.DETERMINISTIC)
    }


def _total(instance: Instance, given: Values) -> Values:
    terms = [visit.log_prob().sum() for visit in instance.run(given).values() if visit.kind is Kind.OBSERVED]
    return {"total": sum(terms[1:], terms[0])}


def _is_constant(term: Tensor) -> bool:
    return torch.equal(term.amin(1), term.amax(1))


def _unreached(names: Collection[str], instance: Instance, given: Values) -> set[str]:
    """Those of the sites whose density is computed from no latent, whatever its value.

    vmap marks all that is computed from its inputs, and raises where such a value reaches Python, as in an
    `if`. So nothing is known of the sites that come after that, and they count as reached.
    """
    found = set()

    def run(latents: Values) -> Tensor:
        handler = RunHandler(instance, latents)
        with suppress(Exception):
            instance.run_with(handler)
        for name in handler.visits.keys() & names:
            with suppress(Exception):
                if not is_batched(handler.visits[name].log_prob()):
                    found.add(name)
        return torch.zeros(())

    with warnings.catch_warnings(action="ignore"):  # of operations that vmap runs slowly
        vmap(run)(take(given, None))
    return found
