"""The safety net: the batched density is compared with a plain trace of the user's own call."""

from dataclasses import replace
from typing import Any

import torch
from pyro import poutine
from pyro.distributions.util import scale_and_mask
from torch import Tensor

from pyro_amortize import internals
from pyro_amortize.errors import is_invalid_draw
from pyro_amortize.program import enumeration, supports
from pyro_amortize.program.execution import UNKNOWN, Instance, Kind, Values, values_of
from pyro_amortize.program.layout import Datasets, take
from pyro_amortize.program.program import Program
from pyro_amortize.program.structure import Structure
from pyro_amortize.randomness import seeded

MIN_RUNS, MIN_RUNS_WITH_SCALARS = 6, 24
STRICT_RUNS = 2  # with validation, and with copies of each site's tensors, which doubles their cost
SAMPLED_SHARE = 1 / 32  # a plain run costs half as much as a guide's whole answer


@torch.no_grad()
def agrees_with_plain(
    program: Program, data: Datasets, z: Tensor, log_p: Tensor, rounding: Tensor | None = None
) -> Tensor:
    """Whether each data set's log densities `log_p` (B, k) at draws `z` (B, k, d) are the plain model's.

    Every data set is compared, unless vmap ran them all on bare numbers and tensors, which it computes with
    as a plain run does. Then a sample is, and one that differs in it has all the rest compared at every draw.

    Args:
        rounding: (B,), the measured error of `log_p`, which a plain run may have as well.
    """
    agrees = torch.ones(len(data), dtype=torch.bool, device=z.device)
    if program.structure.no_density:
        return agrees
    sampled = _sample(data)
    has_stand_ins = any(name in data.call.foreign - set(data.call.varying) for name in data.leaves)
    is_bare = program.evaluation.batches(data) and not (
        has_stand_ins or data.call.labels or program.structure.imputed
    )
    allowed = (torch.zeros(len(data)) if rounding is None else 4 * rounding).tolist()
    validates = program.passes_validation
    with seeded(0), program.model.isolated():
        unconstrained, values = data.layout.unpack(z), program.constrain(data, z)[0]

        def holds(row: int, num_draws: int, is_strict: bool) -> bool:
            instance = replace(plain_instance(program, data, row), snapshots=is_strict)
            draws = [(row, int(draw)) for draw in log_p[row].isfinite().nonzero()[:num_draws]]
            with internals.validation(validates and is_strict):
                gaps = (
                    _excess(instance, data, take(unconstrained, at), take(values, at), float(log_p[at]))
                    for at in draws
                )
                return all(gap <= allowed[row] for gap in gaps)

        for place, row in enumerate(sampled):
            agrees[row] = holds(row, max(MIN_RUNS // len(sampled), 1), place < STRICT_RUNS)
        for row in () if is_bare and agrees.all() else sorted(set(range(len(data))) - set(sampled)):
            agrees[row] = holds(row, 1, False)
        # A wrong density can meet the right one at a single draw.
        for row in () if agrees.all() else agrees.nonzero()[:, 0].tolist():
            agrees[row] = holds(row, z.shape[1], True)
    return agrees


def _sample(data: Datasets) -> list[int]:
    """Evenly spaced data sets, and those with the least and the greatest value of each argument."""
    has_scalars = bool(data.call.varying)
    count = max(MIN_RUNS_WITH_SCALARS if has_scalars else MIN_RUNS, int(SAMPLED_SHARE * len(data)))
    flat = [
        leaf.reshape(len(data), -1).double().nan_to_num() for leaf in data.leaves.values() if leaf.numel()
    ]
    extreme = [int(row) for leaf in flat for row in (leaf.amin(1).argmin(), leaf.amax(1).argmax())]
    spaced = torch.linspace(0, len(data) - 1, count, device="cpu").round().long().tolist()
    return list(dict.fromkeys([*extreme[: 2 * count // 3], *spaced]))[:count]


def reread(program: Program, data: Datasets, row: int) -> tuple[Program, Datasets]:
    """The model probed afresh on one data set's own call, with every bound read anew at each draw."""
    call, model = data.own_call(row), program.model
    if not data.as_given:
        call = call.replace(take(data.leaves, row))
    with model.isolated():  # a worker has the parameters only there
        fresh = Program(model.function, call, program.structure.declared, device=model.device)
        latent = fresh.example.layout.latent
        fresh = fresh.restructured(
            dynamic_support=[n for n, s in latent.items() if supports.ends(s.support).numel()]
        )
    fresh.model.writes_sites = True
    if data.as_given:
        return fresh, replace(fresh.example, as_given=True)
    return fresh, replace(fresh.example, observed=take(data.observed, slice(row, row + 1)))


def plain_instance(program: Program, data: Datasets, row: int) -> Instance:
    """Of the structure it keeps only which sites `z` leaves out. Imputed ones are drawn, and not fixed."""
    known = program.structure
    structure = Structure(known.declared, imputed=known.imputed, sums_discrete=known.sums_discrete)
    if data.as_given:
        return Instance(program.model, structure, data.own_call(row))
    return Instance(
        program.model, structure, data.own_call(row), take(data.leaves, row), take(data.observed, row)
    )


def _excess(instance: Instance, data: Datasets, unconstrained: Values, values: Values, log_p: float) -> float:
    """By how much more than the rounding of its sum a plain run's log density differs from `log_p`."""
    try:
        terms, own = _plain_terms(instance, unconstrained, data.layout.nesting)
    except Exception as error:
        if is_invalid_draw(error):
            return torch.inf
        raise
    if own.keys() != values.keys() or not all(
        torch.allclose(own[name].double(), value.double(), rtol=1e-3, atol=1e-4)
        for name, value in values.items()
    ):
        return torch.inf
    flat = torch.cat([term.double().flatten() for term in terms])
    return float((flat.sum() - log_p).abs() - (0.01 + 1e-5 * flat.abs().sum()))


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
                with visit.arithmetic as arithmetic:
                    log_prob = scale_and_mask(
                        site["fn"].log_prob(visit.filled()), site["scale"], site["mask"]
                    )
                    terms.append(arithmetic.precise(log_prob))
    terms += [visits[name].log_jacobian for name in unconstrained if name in visits]
    return terms, values_of(visits, Kind.LATENT)
