"""The safety net: the batched density is compared with a plain trace of the user's own call."""

from dataclasses import replace
from typing import Any

import torch
from pyro import poutine
from pyro.distributions.util import scale_and_mask
from torch import Tensor

from pyro_amortize.errors import is_invalid_draw
from pyro_amortize.program import enumeration, supports
from pyro_amortize.program.execution import UNKNOWN, Instance, Kind, Values, values_of
from pyro_amortize.program.layout import Datasets, take
from pyro_amortize.program.program import Program
from pyro_amortize.program.structure import Structure
from pyro_amortize.randomness import seeded


@torch.no_grad()
def agrees_with_plain(
    program: Program, data: Datasets, z: Tensor, log_p: Tensor, num_sampled: int = 3
) -> Tensor:
    """Whether each data set's log densities `log_p` (B, k) at draws `z` (B, k, d) are the plain model's.

    All draws of `num_sampled` data sets are compared. So is one draw of every other data set, unless vmap
    ran them all on bare arrays and the sampled ones agree.
    """
    agrees = torch.ones(len(data), dtype=torch.bool, device=z.device)
    if program.structure.no_density:
        return agrees
    sampled = set(torch.linspace(0, len(data) - 1, num_sampled, device="cpu").long().tolist())
    is_bare = program.evaluation.batches(data) and not (data.call.labels or program.structure.imputed)
    with seeded(0), program.model.isolated():
        unconstrained, values = data.layout.unpack(z), program.constrain(data, z)[0]

        def holds(row: int, num_draws: int) -> bool:
            instance = _plain_instance(program, data, row)
            draws = [(row, int(draw)) for draw in log_p[row].isfinite().nonzero()[:num_draws]]
            return all(
                _agrees(instance, data, take(unconstrained, at), take(values, at), float(log_p[at]))
                for at in draws
            )

        for row in sampled:
            agrees[row] = holds(row, z.shape[1])
        if not (is_bare and agrees.all()):
            for row in set(range(len(data))) - sampled:
                agrees[row] = holds(row, 1)
    return agrees


def reread(program: Program, data: Datasets, row: int) -> tuple[Program, Datasets]:
    """The model probed afresh on one data set's own call, with every bound read anew at each draw."""
    call = data.own_call(row)
    if not data.as_given:
        call = call.replace(take(data.leaves, row))
    fresh = Program(program.model.function, call, program.structure.declared, device=program.model.device)
    latent = fresh.example.layout.latent
    fresh.structure.dynamic_support = [
        name for name, site in latent.items() if supports.ends(site.support).numel()
    ]
    if data.as_given:
        return fresh, replace(fresh.example, as_given=True)
    return fresh, replace(fresh.example, observed=take(data.observed, slice(row, row + 1)))


def _plain_instance(program: Program, data: Datasets, row: int) -> Instance:
    """Of the structure it keeps only which sites `z` leaves out. Imputed ones are drawn, and not fixed."""
    known = program.structure
    structure = Structure(known.declared, imputed=known.imputed, sums_discrete=known.sums_discrete)
    if data.as_given:
        return Instance(program.model, structure, data.own_call(row))
    return Instance(
        program.model, structure, data.own_call(row), take(data.leaves, row), take(data.observed, row)
    )


def _agrees(instance: Instance, data: Datasets, unconstrained: Values, values: Values, log_p: float) -> bool:
    try:
        terms, own = _plain_terms(instance, unconstrained, data.layout.nesting)
    except Exception as error:
        if is_invalid_draw(error):
            return False
        raise
    if own.keys() != values.keys() or not all(
        torch.allclose(own[name].double(), value.double(), rtol=1e-3, atol=1e-4)
        for name, value in values.items()
    ):
        return False
    flat = torch.cat([term.double().flatten() for term in terms])
    return bool(flat.isfinite().all() and (flat.sum() - log_p).abs() <= 0.03 + 1e-5 * flat.abs().sum())


def _plain_terms(instance: Instance, unconstrained: Values, nesting: int) -> tuple[list[Tensor], Values]:
    """The terms of the log density, and the latents' values in the supports that this run gives them."""
    if instance.structure.sums_discrete:
        total, visits = enumeration.sum_out(instance, unconstrained, unconstrained, nesting)
        terms = [total]
    else:
        with poutine.trace() as tracer:
            visits = instance.run(unconstrained, unconstrained)
        terms = []
        for name, visit in visits.items():
            if visit.kind is Kind.IMPUTED:
                continue
            site: Any = tracer.trace.nodes[name]
            if visit.kind in UNKNOWN and isinstance(visit.mask, Tensor):
                terms.append(visit.log_prob())  # its masked entries keep their prior
            elif visit.mask is not False:
                terms.append(scale_and_mask(site["fn"].log_prob(visit.filled()), site["scale"], site["mask"]))
    terms += [visits[name].log_jacobian for name in unconstrained if name in visits]
    return terms, values_of(visits, Kind.LATENT)
