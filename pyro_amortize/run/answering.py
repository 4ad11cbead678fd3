"""From data sets to checked draws: run the ladder, and check its density against the plain model."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyro_amortize.budget import Budget
from pyro_amortize.criteria import CRITERIA
from pyro_amortize.density.geometry import ProbedDensity
from pyro_amortize.density.joint import JointDensity, prior_draws
from pyro_amortize.density.priors import log_prior_ratio
from pyro_amortize.density.tilt import Tilt
from pyro_amortize.devices import one_torch_thread, placed
from pyro_amortize.guides.amortizer import Trained
from pyro_amortize.guides.guidance import MIN_PARTICLES, Guidance
from pyro_amortize.likelihood.verdicts import qualified
from pyro_amortize.nn.whitening import Pushforward
from pyro_amortize.program import supports
from pyro_amortize.program.execution import UNKNOWN, Kind, Values
from pyro_amortize.program.float64 import Float64Program, narrowed, widened
from pyro_amortize.program.layout import Datasets, Site
from pyro_amortize.program.plain import reread
from pyro_amortize.program.program import Program
from pyro_amortize.progress import silenced
from pyro_amortize.run.audit import audit
from pyro_amortize.run.reasons import explain_failures
from pyro_amortize.run.widening import WideApproximation, wide_tilt
from pyro_amortize.samplers.checks import judge_raw
from pyro_amortize.samplers.functions import FunctionApproximation
from pyro_amortize.samplers.interfaces import Approximation
from pyro_amortize.samplers.ladder import InterruptedRun, check_raw, run_ladder
from pyro_amortize.samplers.result import Result
from pyro_amortize.samplers.tensors import indices
from pyro_amortize.settings import Settings

EDGE_DRAWS = 1000


class Typicality(NamedTuple):
    """How each data set compares with what the guide was trained on."""

    summaries: Tensor
    outlier_p: Tensor
    in_range: Tensor
    disagreement: Tensor | None = None  # of an ensemble's members

    def select(self, rows: Tensor) -> "Typicality":
        return Typicality._make(None if part is None else part[rows] for part in self)


@dataclass
class Answers:
    """The outcome for some `rows` of a batch. Every array has one leading row for each of them.

    Attributes:
        values: Draws by site, (data sets, draws, *site).
        sample_stats: What the sampler tells of each draw, (data sets, draws).
        work: What each cost, in the unit of `LogDensity.cost`.
        reread: The model and the data, if they had to be read afresh or in float64.
        interrupted: Whether Ctrl-C cut the sampling short.
    """

    rows: Tensor
    values: Values
    checks: dict[str, np.ndarray]
    summaries: Tensor
    sample_stats: Values
    work: Tensor
    reread: tuple[Program, Datasets] | None = None
    interrupted: bool = False


@dataclass(frozen=True)
class PosteriorSampler:
    """Makes checked draws for a batch of data sets, with no guide.

    Attributes:
        target: The model that the draws are meant for.
        changed: The sites at which it is no longer the model that the user's guide was trained on.
        chunks_ahead: How many chunks like the next the run has, which may repay tracing.
        budget: For the chunk at hand.
    """

    target: Program
    settings: Settings
    changed: list[str] = field(default_factory=list)
    chunks_ahead: int = 1
    budget: Budget = field(default_factory=Budget)

    @property
    def num_draws(self) -> int:
        return self.settings.num_draws

    @property
    def has_density(self) -> bool:
        return bool(self.settings.check) and not self.target.structure.no_density

    @cached_property
    def tilt(self) -> Tilt | None:
        return None if self.settings.tilt is None else Tilt(self.settings.tilt)

    def returned(self, data: Datasets) -> dict[str, Site]:
        """The sites that are drawn."""
        return data.layout.of_kind(*UNKNOWN)

    def require_layout(self, data: Datasets) -> None:
        """Refuse data sets whose latents have a shape that cannot be served."""

    @torch.no_grad()
    def __call__(self, data: Datasets) -> list[Answers]:
        with placed(self.target.model.device), silenced(self.settings.disable_progbar), one_torch_thread():
            seconds = len(data) * (self.settings.budget or math.inf)
            return replace(self, budget=Budget(cpu_deadline=time.process_time() + seconds))._answer(data)

    def _answer(self, data: Datasets) -> list[Answers]:
        if not self.has_density:
            result = Result.of(prior_draws(self.target, data, self.num_draws), "none", "none")
            self._require_unchanged(result)
            return [self._answers(data, result, self._unknown(data), "unchecked")]
        if self.tilt:
            self._require_usable_tilt(self.target, data, prior_draws(self.target, data[:8], 256))
        joint = self._joint(self.target, data)
        return self._verified(joint, self._ladder(joint, None, None), self._unknown(data))

    def _joint(self, program: Program, data: Datasets) -> JointDensity:
        joint = ProbedDensity(program, data, self.settings.compile, checked=self._checked_sites(data))
        if self.has_density:
            joint.expect(self.chunks_ahead, len(data) * self.num_draws, gradient=False)
        return joint

    def _ladder(self, joint: JointDensity, start: Approximation | None, suspect: Tensor | None) -> Result:
        settings, density = self.settings, joint.tilted(self.tilt) if self.tilt else joint
        options: Any = {"warmup_steps": settings.warmup_steps, "budget": self.budget}
        options["min_acceptance"] = settings.target_accept_prob or 0.0
        try:
            if settings.refine or start is None:
                return run_ladder(density, start, suspect, self.num_draws, **options)
            return check_raw(density, start, suspect, self.num_draws, **options)
        except InterruptedRun as interrupt:
            return interrupt.result

    def _checked_sites(self, data: Datasets) -> Sequence[str]:
        names, known = self.settings.checked_sites, list(data.layout.of_kind(Kind.LATENT, Kind.DETERMINISTIC))
        if unknown := [name for name in names if name not in known]:
            raise ValueError(f"check= names {unknown}, but the latent and deterministic sites are {known}.")
        return names

    def _verified(
        self,
        joint: JointDensity,
        result: Result,
        seen: Typicality,
        may_reread: bool = True,
        start: Approximation | None = None,
    ) -> list[Answers]:
        """The safety net. Where the density was not the model's own, the data set is answered again."""
        data, found = joint.data, audit(joint, result)
        has_time = not result.has_failed("interrupted", "budget").any()
        differs = found.differs & (has_time and may_reread and self.settings.refine)
        is_imprecise = found.is_imprecise & (has_time and (self.settings.refine or start is not None))
        found.apply_to(result)
        if not (differs | is_imprecise).any():
            return [self._answers(data, result, seen, "pass", backend=joint.backend)]
        parts = []
        if len(rows := indices(~differs & ~is_imprecise)):
            kept = self._answers(
                data[rows], result.select(rows), seen.select(rows), "pass", backend=joint.backend
            )
            parts.append(replace(kept, rows=rows))
        if len(rows := indices(is_imprecise)):
            again = self._in_float64(data[rows], start and start.select(rows), seen.select(rows), may_reread)
            parts += [replace(part, rows=rows[part.rows]) for part in again]
        for row in indices(differs)[:, None]:
            program, own = reread(self.target, data, int(row))
            plain = PosteriorSampler(program, self.settings, budget=self.budget)
            alone = plain._joint(program, own)
            (part,) = plain._verified(alone, plain._ladder(alone, None, None), seen.select(row), False)
            parts.append(replace(part, rows=row, reread=part.reread or (program, own)))
        return parts

    def _in_float64(
        self, data: Datasets, start: Approximation | None, seen: Typicality, may_reread: bool
    ) -> list[Answers]:
        """The answers of the model's twin, with draws in the model's own dtype where that can hold them."""
        tilt, wide = self.settings.tilt and wide_tilt(self.settings.tilt), widened(data)
        twin = PosteriorSampler(
            Float64Program(self.target), replace(self.settings, tilt=tilt), budget=self.budget
        )
        joint = twin._joint(twin.target, wide)
        start = start and WideApproximation(start, data.layout.dtype)
        result = twin._ladder(joint, start, torch.ones_like(seen.in_range))
        parts = twin._verified(joint, result, seen, may_reread)
        for part in parts:
            if part.reread is None:
                part.values = narrowed({name: part.values[name] for name in self.returned(data)}, data.layout)
                part.reread = twin.target, wide[part.rows]
        return parts

    def _answers(
        self,
        data: Datasets,
        result: Result,
        seen: Typicality,
        best: str,
        values: Values | None = None,
        backend: str = "none",
    ) -> Answers:
        """`best` is the verdict of those that passed: "pass" needs the model's density."""
        if values is None:
            values = self.target.complete(data, result.draws)
        numbers = result.diagnostics | {"outlier_p": seen.outlier_p}
        numbers |= {} if seen.disagreement is None else {"disagreement": seen.disagreement}
        checks = {
            "method": np.array(result.method),
            "verdict": np.where(result.passed.cpu().numpy(), best, "fail"),
            "proposal": np.array(result.proposal),
            **{name: value.cpu().double().numpy() for name, value in numbers.items()},
            "in_range": seen.in_range.cpu().numpy(),
            "backend": np.array([backend] * len(data), dtype=object),
            "reason": np.array(
                explain_failures(result, data.layout, self.settings.checked_sites), dtype=object
            ),
        }
        values = {name: values[name] for name in self.returned(data)}
        checks = qualified(checks, self.target, data, values)
        stats = {name: result.statistic(name) for name in ("diverging", *result.sample_stats)}
        interrupted = bool(result.has_failed("interrupted").any())
        return Answers(
            torch.arange(len(data)), values, checks, seen.summaries, stats, result.work, None, interrupted
        )

    def _unknown(self, data: Datasets) -> Typicality:
        nan = torch.full((len(data),), math.nan)
        return Typicality(nan.new_empty(len(data), 0), nan, torch.ones_like(nan, dtype=torch.bool))

    def _require_unchanged(self, result: Result) -> None:
        result.require(not self.changed, "changed", ", ".join(f"'{name}'" for name in self.changed))

    def _require_usable_tilt(self, program: Program, data: Datasets, z: Tensor) -> None:
        """`z` are typical draws for the first few data sets."""
        assert self.tilt is not None
        data = data[: len(z)]

        def wide() -> Values:
            noise = z.new_empty(len(z), max(2**16 // z[:, 0].numel(), 256), z.shape[2]).normal_()
            near = z.nanmean(1, keepdim=True) + 3 * z.std(1, keepdim=True) * noise
            return program.constrain(data, torch.cat([near, prior_draws(program, data, 256)], 1))[0]

        self.tilt.require_usable(program, data, program.constrain(data, z)[0], wide)


@dataclass(frozen=True, kw_only=True)
class GuidedSampler(PosteriorSampler):
    """The same, starting from a trained guide.

    Attributes:
        program: The guide's own model, which is `target` unless `model=` was given.
        leaves_support: Whether the target's prior has mass where the guide can have none.
    """

    trained: Trained[Any]
    program: Program
    leaves_support: bool = False

    def require_layout(self, data: Datasets) -> None:
        self.trained.amortizer.require_layout(data.layout)

    def _answer(self, data: Datasets) -> list[Answers]:
        settings, coverage, own = self.settings, self.trained.coverage, self.program.adopt(data, self.target)
        joint = self._joint(self.program, own)
        q, summaries = self.trained.amortizer(joint, settings.solver_steps)
        in_range = coverage.in_range(self.trained.structure, own)
        seen = Typicality(summaries, coverage.outlier_p(summaries), in_range, q.disagreement())
        if self.tilt:
            self._require_usable_tilt(self.program, own, q.select(torch.arange(min(len(q), 8))).sample(256))
        if self.has_density and settings.guidance == "corrected":
            return self._checked(q, own, joint if own is data else self._joint(self.target, data), seen)
        result = self._unchecked(q, own, data)
        self._require_trustworthy(result, seen)
        if region := coverage.truncation:
            share = region.edge_share(result.draws).maximum(region.edge_share(q.sample(EDGE_DRAWS)))
            result.require(share <= CRITERIA.max_edge_share, "truncated", share)
        result.require(result.draws.isfinite().all(1), "draws_not_finite")
        return [self._answers(data, result, seen, "unchecked", self.program.complete(own, result.draws))]

    def _require_trustworthy(self, result: Result, seen: Typicality) -> None:
        """What must hold where no density corrects the guide."""
        self._require_unchanged(result)
        result.require(not self.leaves_support, "new_support")
        result.require(seen.in_range, "out_of_range")
        is_typical = ~(seen.outlier_p < CRITERIA.min_outlier_p)
        result.require(is_typical, "atypical", seen.outlier_p)
        if (gap := seen.disagreement) is not None:
            result.require(gap <= CRITERIA.max_disagreement, "disagreement", gap)

    def _unchecked(self, q: Pushforward, own: Datasets, data: Datasets) -> Result:
        """Draws that owe nothing to the likelihood."""
        settings, count = self.settings, self.num_draws
        ess = torch.full((len(data),), count)
        if self.tilt is None and self.target is self.program:
            return Result.of(q.sample(count), "guide", "guide", ess=ess)
        guidance = self._guidance(q, own, data, self.target is not self.program)
        if settings.guidance == "uncorrected":
            return Result.of(
                guidance.uncorrected(count, settings.guidance_strength), "guide", "guide", ess=ess
            )
        if settings.refine:
            return guidance.corrected(count)
        return judge_raw(q.sample(max(count, MIN_PARTICLES)), guidance.corrected(MIN_PARTICLES), count)

    def _guidance(self, q: Pushforward, own: Datasets, data: Datasets, with_priors: bool) -> Guidance:
        def log_weight(z: Tensor, rows: Tensor) -> Tensor:
            values = self.program.constrain(own[rows], z)[0]
            total = self.tilt(self.target, data[rows], values) if self.tilt else z.new_zeros(z.shape[:2])
            if with_priors:
                total = total + log_prior_ratio(self.program, self.target, own[rows], data[rows], values)
            return total

        return Guidance(q, log_weight, torch.arange(len(data)), own.layout.size)

    def _checked(self, q: Pushforward, own: Datasets, joint: JointDensity, seen: Typicality) -> list[Answers]:
        data, report, refine = joint.data, self.trained.report, self.settings.refine
        # Weights cannot show a mode that the guide lacks, so any doubt calls for the search.
        is_retargeted = self.target is not self.program or self.tilt is not None
        is_doubtful = is_retargeted or bool(self.changed) or not (report.is_from_prior or report.searched)
        is_doubtful |= (report.missed or 0) > CRITERIA.max_missed or not report.keeps_modes
        suspect = (seen.outlier_p < CRITERIA.suspect_outlier_p) | ~seen.in_range | is_doubtful
        if not is_retargeted and len(rows := indices(suspect)):
            suspect[rows] = ~q.select(rows).covers_all_modes()
        suspect |= seen.disagreement is not None and seen.disagreement > CRITERIA.max_disagreement
        start = self._guidance(q, own, data, False).as_start() if self.tilt and refine else q
        if self._shares_coordinates(own, data):
            return self._verified(joint, self._ladder(joint, start, suspect), seen, start=start)

        def translated(rows: Tensor, n: int) -> Tensor:
            """Starts alone, since weights could not see beyond the guide's support."""
            z = self.target.unconstrain(
                data[rows], self.program.constrain(own[rows], start.select(rows).sample(n))[0]
            )
            return torch.where(z.isfinite(), z, torch.randn_like(z))

        result = self._ladder(joint, FunctionApproximation(len(data), translated), suspect)
        parts = self._verified(joint, result, seen)
        return (
            parts
            if refine
            else [replace(parts[0], values=self.program.complete(own, q.sample(self.num_draws)))]
        )

    def _shares_coordinates(self, own: Datasets, data: Datasets) -> bool:
        if self.target is self.program:
            return True
        if self.program.structure.dynamic_support or self.target.structure.dynamic_support:
            return False
        latent = data.layout.latent
        return all(
            supports.is_same(site.support, latent[name].support) for name, site in own.layout.latent.items()
        )
