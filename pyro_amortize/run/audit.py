"""Whether the density that made some draws is the model's own, at those draws and next to them.

A sampler sees only numbers. It cannot tell that rounding has bent them, nor that a region has no mass only
because the density could not be computed there. So the density is measured against its twin in float64, and
wherever it is missing next to the draws, a plain run of the model says why.
"""

import logging
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from pyro_amortize.density.joint import JointDensity
from pyro_amortize.internals import patched
from pyro_amortize.program import supports, tails
from pyro_amortize.program.causes import Cause, Outcome, cause_at
from pyro_amortize.program.execution import Instance, Kind, Values, log_probs
from pyro_amortize.program.float64 import Float64Program, widened
from pyro_amortize.program.layout import Datasets
from pyro_amortize.program.plain import agrees_with_plain
from pyro_amortize.program.program import Program, sum_by_draw
from pyro_amortize.randomness import seeded
from pyro_amortize.samplers.checks import is_coarse
from pyro_amortize.samplers.result import Failure, Result
from pyro_amortize.samplers.tensors import gather_rows, indices, spaced

MAX_NOISE = 0.1  # nats: the sd of an error that can move a posterior by at most a tenth of its own sd
MIN_POINTS, MAX_POINTS = 4, 64  # draws of one data set, and as many points next to them, for the twin
TWIN_POINTS, TWIN_ELEMENTS = 256, 2**16  # its allowance beyond the least: points, and their site elements
PROBES_EACH_POINT = 8  # the density itself is cheaper, so it picks the twin's points among so many
MAX_EXAMINED = 16  # plain runs that look for causes, beyond one for each data set
NEAR, BISECTIONS = 0.35, 12  # a step of 0.5 sd finds an edge that cuts off 1 part in 500
STUCK_FLOATS = 1000  # a step for draws that have not moved, as when rounding has made a peak
NEGLIGIBLE = 5.0  # nats below the lowest draw

logger = logging.getLogger(__name__)


@dataclass
class Findings:
    """Each has one entry for each data set.

    Attributes:
        is_imprecise: Whether the twin has another posterior, and so must answer in its place.
        differs: Whether a plain run has another density.
        offset: The log density's mean error, which the log evidence has too.
        failures: What no other way of running the model can mend, if anything.
    """

    is_imprecise: Tensor
    differs: Tensor
    offset: Tensor
    failures: list[Failure | None]

    def note(self, row: int, cause: Cause) -> None:
        """Take in what a plain run found where the density was in doubt. A failure explains a difference."""
        if cause.outcome is Outcome.FAILURE:
            self.failures[row] = Failure("numerical_edge", (cause.text,))
        self.differs[row] = not self.failures[row] and (
            self.differs[row] or cause.outcome is Outcome.POSITIVE
        )

    def apply_to(self, result: Result) -> None:
        """Fail the data sets that have a finding."""
        result.require(~self.is_imprecise, "imprecise")
        result.require(~self.differs, "not_plain")
        for row, failure in enumerate(self.failures):
            result.failures[row] += (failure,) if failure else ()
        evidence = result.diagnostics["log_evidence"]
        evidence -= self.offset.to(evidence)


@torch.no_grad()
def audit(joint: JointDensity, result: Result) -> Findings:
    """Examine the density at the result's draws."""
    program, data, draws = joint.program, joint.data, result.draws
    count = _count_points(program, data)
    z, probes = spaced(draws, count), _neighbours(draws, PROBES_EACH_POINT * count, 1.0)
    own, beside = joint(torch.cat([z, probes], 1)).split([count, probes.shape[1]], 1)
    # Where the density is missing, and then far out, where transforms clip their values.
    picks = torch.where(beside.isfinite(), probes.abs().amax(2), math.inf).topk(count).indices
    probes, beside = gather_rows(probes, picks), gather_rows(beside, picks)

    reference = _Reference.of(program, data, torch.cat([z, probes], 1), own)
    has_twin, (exact, exact_beside) = reference.program is not program, reference.log_p.split(count, 1)
    errors = torch.where(own.isfinite() | exact.isfinite(), own - exact, 0)
    offset = errors.where(errors.isfinite(), math.nan).nanmean(1).nan_to_num(0)
    lowest = exact.where(exact.isfinite(), math.inf).amin(1) - NEGLIGIBLE
    is_imprecise = torch.zeros_like(result.passed)
    if has_twin:
        # A probe lies about a nat lower than a draw for each dimension.
        matters = exact_beside > (lowest - 1.5 * joint.dim)[:, None]
        is_imprecise = (matters & (exact_beside + offset[:, None] - beside > 1)).any(1)
        is_imprecise |= ~(errors.std(1) <= MAX_NOISE) | (~result.passed & (offset.abs() > MAX_NOISE))
        if draws.dtype != torch.float64:
            is_imprecise |= is_coarse(draws, joint.rounded).any(1)
        is_imprecise &= draws.isfinite().all(2).any(1)

    rounding = errors.abs().amax(1) if has_twin else None
    differs = ~agrees_with_plain(program, data, z, own.where(~is_imprecise[:, None], math.nan), rounding)
    for row in indices(differs)[:, None] if has_twin else ():  # it may be the plain run that rounds badly
        differs[row] = ~agrees_with_plain(reference.program, reference.data[row], z[row].double(), exact[row])
    findings = Findings(is_imprecise, differs, offset, [None] * len(data))
    for row in indices(differs).tolist():
        findings.note(row, reference.cause(row, z[row, :MIN_POINTS]))
    is_unknown = exact_beside.isnan() & probes.isfinite().all(2) & ~is_imprecise[:, None]
    rows = indices(is_unknown.any(1)).tolist()
    for row in rows:
        cause = reference.cause(row, probes[row, is_unknown[row]][: 1 + MAX_EXAMINED // len(rows)])
        if cause.outcome is Outcome.FAILURE:  # but the probes reach further than the posterior matters
            alone = joint.select(torch.tensor([row], device=draws.device))
            cause = reference.cause(row, _beyond_edges(alone, draws[row, None], lowest[row] + offset[row]))
        findings.note(row, cause)
    if not has_twin or draws.dtype == torch.float64:
        _require_smooth(findings, joint, draws, z, own)
    if isinstance(program, Float64Program):
        _require_flat_ends(findings, program, data, spaced(draws, MAX_POINTS))
    return findings


def _count_points(program: Program, data: Datasets) -> int:
    if not program.evaluation.is_vectorised:
        return MIN_POINTS
    affordable = min(TWIN_POINTS, TWIN_ELEMENTS // data.elements) // len(data)
    return min(MIN_POINTS + affordable, MAX_POINTS)


@dataclass(frozen=True)
class _Reference:
    """The most precise program that there is, with its `raw_log_joint` at some points."""

    program: Program
    data: Datasets
    log_p: Tensor

    @classmethod
    def of(cls, program: Program, data: Datasets, z: Tensor, own: Tensor) -> "_Reference":
        if not isinstance(program, Float64Program):
            try:
                twin, wide = Float64Program(program), widened(data)
                log_p = twin.raw_log_joint(wide, z.double())
                if not (log_p.isnan().all() and own.isfinite().any()) or _runs_unvalidated(twin, wide, z):
                    return cls(twin, wide, log_p)
            except Exception as error:  # compiled code, say, that takes only float32
                logger.info("The model does not run in float64: %r", error)
        return cls(program, data, program.raw_log_joint(data, z))

    def cause(self, row: int, points: Tensor) -> Cause:
        """The gravest that plain runs of one data set find at these points (n, d)."""
        with seeded(0), self.program.model.isolated():
            causes = [cause_at(self.program, self.data, row, z.to(self.data.layout.dtype)) for z in points]
        return max(causes, key=lambda cause: cause.outcome, default=Cause(Outcome.ZERO))


def _runs_unvalidated(twin: Program, data: Datasets, z: Tensor) -> bool:
    """Whether it is only validation that leaves the twin no density."""
    with patched(twin.model, "validates", False):
        return not twin.raw_log_joint(data[:1], z[:1, :MIN_POINTS].double()).isnan().all()


def _neighbours(draws: Tensor, count: int, step: float) -> Tensor:
    """So many draws, each moved by `step` times the difference of two others."""
    places = spaced(torch.arange(n := draws.shape[1], device=draws.device)[None], count)[0]
    start, first, second = (draws[:, (places - n * k // 7 - k) % n] for k in (0, 2, 3))
    return start + step * (first - second)


def _beyond_edges(joint: JointDensity, draws: Tensor, lowest: Tensor) -> Tensor:
    """Points (n, d) a short step from a draw, before which the density ends while above `lowest`."""
    inside, ends = draws, _neighbours(draws, draws.shape[1], NEAR)
    found = indices(~joint(ends)[0].isfinite())[:MAX_EXAMINED]
    inside, outside, ends = inside[:, found], ends[:, found], ends[0, found]
    if not len(found):
        return ends
    for _ in range(BISECTIONS):
        middle = (inside + outside) / 2
        has_density = joint(middle).isfinite()[..., None]
        inside, outside = middle.where(has_density, inside), outside.where(has_density, middle)
    height = joint(inside)[0]
    return ends[~height.isfinite() | (height > lowest)]


def _require_smooth(findings: Findings, joint: JointDensity, draws: Tensor, z: Tensor, own: Tensor) -> None:
    """With nothing finer to compare with, rounding shows in second differences over very short steps."""
    step = _neighbours(draws, z.shape[1], 1e-3 / math.sqrt(joint.dim)) - z
    step = step.where(step.any(2, keepdim=True), STUCK_FLOATS * torch.finfo(z.dtype).eps * z)
    ahead, behind = joint(torch.cat([z + step, z - step], 1)).chunk(2, 1)
    noise = (ahead + behind - 2 * own).abs().nan_to_num(0, 0, 0).median(1).values / 2
    # Counts give terms of n log n that cancel, and their rounding can be flat over the whole posterior.
    for name, counts in joint.data.observed.items():
        if (support := joint.data.layout.sites[name].support).is_discrete:
            most = counts.reshape(len(counts), -1).nan_to_num(0, 0, 0).amax(1).to(noise)
            most = most.clamp_min(max([1, *supports.ends(support).tolist()]) if len(counts) == 1 else 1)
            noise = noise.maximum(torch.finfo(z.dtype).eps * most * most.log())
    for row in indices(noise > MAX_NOISE).tolist():
        precision = str(z.dtype).removeprefix("torch.")
        findings.differs[row] = False  # which the rounding explains
        findings.failures[row] = Failure("rounding", (precision, float(noise[row])))


def _require_flat_ends(findings: Findings, program: Program, data: Datasets, z: Tensor) -> None:
    """Where a float stands in for a value closer to its support's end, the other sites must not mind."""
    values = program.constrain(data, z)[0]
    for name, site in data.layout.latent.items():
        inner = tails.moved_inwards(site.support, values[name])
        if torch.equal(inner.nan_to_num(), values[name].nan_to_num()):
            continue

        def others(instance: Instance, given: Values, moved: str = name) -> Values:
            visits = instance.run(given)
            return log_probs(
                {key: v for key, v in visits.items() if key != moved and v.kind is not Kind.SUMMED}
            )

        def total(given: Values) -> Tensor:
            with seeded(0):
                terms = program.drawing(data).map(others, data, given, z.shape[1])
            return sum(map(sum_by_draw, terms.values()), torch.zeros_like(z[..., 0]))

        is_read = ~((total(values | {name: inner}) - total(values)).abs() < MAX_NOISE)
        for row in indices(is_read.any(1)).tolist():
            findings.failures[row] = Failure("support_end", (name,))
