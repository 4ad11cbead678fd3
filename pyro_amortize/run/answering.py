"""One chunk of data sets, from a proposal to its verdicts: propose, sample, audit."""

import math
import time
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Generator, Tensor

from pyro_amortize.budget import Budget
from pyro_amortize.density.per_point import machine_code
from pyro_amortize.devices import one_torch_thread, placed
from pyro_amortize.guides.proposing import Proposal, Proposer
from pyro_amortize.likelihood.verdicts import qualified
from pyro_amortize.program.execution import Values
from pyro_amortize.program.float64 import Float64Program, narrowed, widened
from pyro_amortize.program.layout import Datasets, take
from pyro_amortize.program.plain import reread
from pyro_amortize.progress import silenced
from pyro_amortize.results.run import Draws, chosen
from pyro_amortize.run.audit import audit
from pyro_amortize.run.reasons import explain_failures
from pyro_amortize.run.widening import WideApproximation, wide_tilt
from pyro_amortize.samplers.ladder import InterruptedRun, check_raw, run_ladder
from pyro_amortize.samplers.result import Result
from pyro_amortize.samplers.tensors import indices


@torch.no_grad()
def answer(rng: Generator, proposer: Proposer, data: Datasets) -> list[Draws]:
    """The draws and their checks. Their positions count within `data`.

    There are several parts if the audit had some data sets answered again.
    """
    settings = proposer.settings
    with (
        placed(proposer.target.model.device),
        silenced(settings.disable_progbar),
        one_torch_thread(),
        machine_code(settings.compile is not False),
    ):
        budget = Budget(cpu_deadline=time.process_time() + len(data) * (settings.budget or math.inf))
        proposal = proposer.propose(rng, data)
        if proposal.result is None:
            return _sample_and_audit(rng, proposer, proposal, budget, may_reread=True)
        return [_as_draws(proposer, data, proposal.result, proposal.findings, proposal.values)]


def _sample_and_audit(
    rng: Generator, proposer: Proposer, proposal: Proposal, budget: Budget, may_reread: bool
) -> list[Draws]:
    """Where the audit finds that the density was not the model's own, the data set is answered again."""
    joint, settings = proposal.joint, proposer.settings
    assert joint is not None
    result = _sample(rng, proposer, proposal, budget)
    found, data = audit(joint, result), joint.data
    may_repeat = not result.has_failed("interrupted", "budget").any() and proposal.values is None
    differs = found.differs & (may_repeat and may_reread and settings.refine)
    is_imprecise = found.is_imprecise & (may_repeat and (settings.refine or proposal.start is not None))
    found.apply_to(result)
    if not (differs | is_imprecise).any():
        return [_as_draws(proposer, data, result, proposal.findings, proposal.values, joint.backend)]
    parts = []
    if len(rows := indices(~differs & ~is_imprecise)):
        kept = _as_draws(
            proposer, data[rows], result.select(rows), take(proposal.findings, rows), None, joint.backend
        )
        parts.append(replace(kept, positions=rows.cpu()))
    if len(rows := indices(is_imprecise)):
        start, findings = proposal.start and proposal.start.select(rows), take(proposal.findings, rows)
        again = _in_float64(rng, proposer, data[rows], Proposal(findings, start=start), budget, may_reread)
        parts += [replace(part, positions=rows.cpu()[part.positions]) for part in again]
    for row in indices(differs)[:, None]:
        program, own = reread(proposer.target, data, int(row))
        plain = Proposer(program, settings)
        alone = Proposal(take(proposal.findings, row), plain.density(program, own))
        (part,) = _sample_and_audit(rng, plain, alone, budget, may_reread=False)
        parts.append(replace(part, positions=row.cpu()))
    return [replace(part, values=chosen(part.values, proposer.returned(data))) for part in parts]


def _sample(rng: Generator, proposer: Proposer, proposal: Proposal, budget: Budget) -> Result:
    joint, start, settings = proposal.joint, proposal.start, proposer.settings
    assert joint is not None
    density = joint.tilted(proposer.tilt) if proposer.tilt else joint
    options: Any = {"warmup_steps": settings.warmup_steps, "budget": budget}
    options["min_acceptance"] = settings.target_accept_prob or 0.0
    try:
        if settings.refine or start is None:
            return run_ladder(
                rng, density, start, proposal.suspect, settings.num_draws, first=proposal.first, **options
            )
        return check_raw(rng, density, start, proposal.suspect, settings.num_draws, **options)
    except InterruptedRun as interrupt:
        return interrupt.result


def _in_float64(
    rng: Generator, proposer: Proposer, data: Datasets, narrow: Proposal, budget: Budget, may_reread: bool
) -> list[Draws]:
    """The answers of the model's twin, with draws in the model's own dtype where that can hold them."""
    settings = proposer.settings
    twin = Proposer(
        Float64Program(proposer.target), replace(settings, tilt=settings.tilt and wide_tilt(settings.tilt))
    )
    start = narrow.start and WideApproximation(narrow.start, data.layout.dtype)
    suspect = torch.ones_like(narrow.findings["in_range"])
    wide = Proposal(narrow.findings, twin.density(twin.target, widened(data)), start, suspect)
    return [
        replace(part, values=narrowed(part.values, data.layout)) if part.program is twin.target else part
        for part in _sample_and_audit(rng, twin, wide, budget, may_reread)
    ]


def _as_draws(
    proposer: Proposer,
    data: Datasets,
    result: Result,
    findings: dict[str, Tensor],
    values: Values | None,
    backend: str | None = None,
) -> Draws:
    """With no `backend`, no density has checked the result, so its best verdict is "unchecked"."""
    program = proposer.target
    values = program.complete(data, result.draws) if values is None else values
    values = {name: values[name] for name in proposer.returned(data)}
    numbers = result.diagnostics | {name: x for name, x in findings.items() if name != "summaries"}
    checks = {
        "method": np.array(result.method),
        "verdict": np.where(result.passed.cpu().numpy(), "pass" if backend else "unchecked", "fail"),
        "proposal": np.array(result.proposal),
        **{name: (x.double() if x.is_floating_point() else x).cpu().numpy() for name, x in numbers.items()},
        "backend": np.array([backend or "none"] * len(data), dtype=object),
        "reason": np.array(
            explain_failures(result, data.layout, proposer.settings.checked_sites), dtype=object
        ),
    }
    return Draws(
        program,
        torch.arange(len(data), device="cpu"),
        data,
        values,
        {name: result.statistic(name) for name in ("diverging", *result.sample_stats)},
        qualified(checks, program, data, values),
        findings["summaries"],
        float(result.work.sum()),
        bool(result.has_failed("interrupted").any()),
    )
