"""What a guide, or the lack of one, proposes for a batch of data sets."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, ClassVar

import torch
from torch import Generator, Tensor

from pyro_amortize.criteria import CRITERIA
from pyro_amortize.density.geometry import ProbedDensity
from pyro_amortize.density.joint import JointDensity, prior_draws
from pyro_amortize.density.priors import log_prior_ratio, prior_sites
from pyro_amortize.density.tilt import Tilt
from pyro_amortize.guides.amortizer import Trained
from pyro_amortize.guides.guidance import MIN_PARTICLES, Guidance
from pyro_amortize.nn.training_range import Oddness
from pyro_amortize.nn.whitening import Pushforward
from pyro_amortize.program import supports
from pyro_amortize.program.execution import UNKNOWN, Kind, Values
from pyro_amortize.program.layout import Datasets, Site
from pyro_amortize.program.program import Program
from pyro_amortize.randomness import normal_like
from pyro_amortize.samplers.checks import judge_raw
from pyro_amortize.samplers.functions import FunctionApproximation
from pyro_amortize.samplers.guided_chains import RunChainsFrom
from pyro_amortize.samplers.interfaces import Approximation
from pyro_amortize.samplers.job import Sampler
from pyro_amortize.samplers.result import Result
from pyro_amortize.samplers.tensors import indices
from pyro_amortize.samplers.weighing import Reweigh
from pyro_amortize.settings import Settings

EDGE_DRAWS = 1000  # that tell whether a posterior reaches the edge of a truncated prior
TILT_DATASETS, TILT_DRAWS = 8, 256  # on which a tilt is tried before it is used


@dataclass(frozen=True)
class Proposal:
    """Either a start for the samplers, or final draws that no density can check.

    Attributes:
        findings: For each data set: the guide's "summaries", and checks such as "outlier_p" and "in_range".
        joint: The density to sample from. None if `result` is final.
        start: The guide's posteriors, and `suspect`, where they may lack a mode.
        values: The draws to return by site, if they are not those of the result.
        first: Samplers to try before the usual ones.
    """

    findings: dict[str, Tensor]
    joint: JointDensity | None = None
    start: Approximation | None = None
    suspect: Tensor | None = None
    result: Result | None = None
    values: Values | None = None
    first: Sequence[Sampler] = ()


@dataclass(frozen=True)
class EarlierFit:
    """Checked draws for one data set under another model, with the log densities that they had there."""

    program: Program
    data: Datasets
    values: Values
    log_p: Tensor
    ess: float

    def samplers(self, target: Program, data: Datasets) -> list[Sampler]:
        """One that reweighs them, if they are points of the target's own space."""
        old, new = self.data.layout, data.layout
        is_alike = len(data) == 1 and old.key == new.key and old.local == new.local
        if not is_alike or self.program.structure.dynamic_support or target.structure.dynamic_support:
            return []
        if not all(
            supports.is_same(site.support, new.latent[name].support) for name, site in old.latent.items()
        ):
            return []
        z = target.unconstrain(data, self.values)
        return [Reweigh(z, self.log_p, self.ess, partial(self.program.log_joint, self.data))]


@dataclass(frozen=True)
class Proposer:
    """A model and the options of a run. With no guide, it proposes nothing and leaves all to the samplers.

    Attributes:
        target: The model that the draws are meant for.
        changed: The sites at which it is no longer the model that the user's guide was trained on.
        chunks_ahead: How many chunks like the next the run has, which may repay tracing.
        earlier: A fit of the model that `model=` replaces.
        serves_any_size: Whether it takes one data set at a time, of any size, and may leave out local sites.
    """

    serves_any_size: ClassVar[bool] = False

    target: Program
    settings: Settings
    changed: list[str] = field(default_factory=list)
    chunks_ahead: int = 1
    earlier: EarlierFit | None = None

    @property
    def has_density(self) -> bool:
        return bool(self.settings.check) and not self.target.structure.no_density

    @cached_property
    def tilt(self) -> Tilt | None:
        return None if self.settings.tilt is None else Tilt(self.settings.tilt)

    def returned(self, data: Datasets) -> dict[str, Site]:
        """The sites that are drawn."""
        return data.layout.of_kind(*UNKNOWN)

    def density(self, program: Program, data: Datasets) -> JointDensity:
        """A program's density on these data, as the settings ask for it."""
        names, known = self.settings.checked_sites, list(data.layout.of_kind(Kind.LATENT, Kind.DETERMINISTIC))
        if unknown := [name for name in names if name not in known]:
            raise ValueError(f"check= names {unknown}, but the latent and deterministic sites are {known}.")
        joint = ProbedDensity(program, data, self.settings.compile, checked=names)
        if self.has_density:
            joint.expect(self.chunks_ahead, len(data) * self.settings.num_draws, gradient=False)
        return joint

    def propose(self, rng: Generator, data: Datasets) -> Proposal:
        nan = torch.full((len(data),), math.nan)
        findings = {"summaries": nan.new_empty(len(data), 0), "outlier_p": nan, "in_range": nan.isnan()}
        if not self.has_density:
            result = Result.of(prior_draws(rng, self.target, data, self.settings.num_draws), "none", "none")
            self._require_unchanged(result)
            return Proposal(findings, result=result)
        if self.tilt:
            typical = prior_draws(rng, self.target, data[:TILT_DATASETS], TILT_DRAWS)
            self._require_usable_tilt(rng, self.target, data, typical)
        first = self.earlier.samplers(self.target, data) if self.earlier else []
        return Proposal(findings, self.density(self.target, data), first=first)

    def _require_unchanged(self, result: Result) -> None:
        result.require(not self.changed, "changed", ", ".join(f"'{name}'" for name in self.changed))

    def _require_usable_tilt(self, rng: Generator, program: Program, data: Datasets, z: Tensor) -> None:
        """`z` are typical draws for the first few data sets."""
        assert self.tilt is not None
        data = data[: len(z)]

        def wide() -> Values:
            noise = z.new_empty(len(z), max(2**16 // z[:, 0].numel(), TILT_DRAWS), z.shape[2])
            near = z.nanmean(1, keepdim=True) + 3 * z.std(1, keepdim=True) * noise.normal_(generator=rng)
            return program.constrain(data, torch.cat([near, prior_draws(rng, program, data, TILT_DRAWS)], 1))[
                0
            ]

        self.tilt.require_usable(program, data, program.constrain(data, z)[0], wide)


@dataclass(frozen=True, kw_only=True)
class GuideProposer(Proposer):
    """Proposes a trained guide's posteriors.

    Attributes:
        program: The guide's own model, which is `target` unless `model=` was given.
        leaves_support: Whether the target's prior has mass where the guide can have none.
    """

    trained: Trained[Any]
    program: Program
    leaves_support: bool = False

    @staticmethod
    def changeable_sites(old: Program, new: Program, is_checked: bool) -> list[str] | None:
        """The sites at which `model=` may differ from the guide's model. None for all."""
        return None if is_checked else [*prior_sites(old), *prior_sites(new)]

    def require_layout(self, data: Datasets) -> None:
        """Refuse data sets whose latents have a shape that cannot be served."""
        self.trained.amortizer.require_layout(data.layout)

    def propose(self, rng: Generator, data: Datasets) -> Proposal:
        settings, coverage, own = self.settings, self.trained.coverage, self.program.adopt(data, self.target)
        joint = self.density(self.program, own)
        q, summaries = self.trained.amortizer(joint, settings.solver_steps)
        oddness = coverage.oddness(summaries, own)
        findings = {"summaries": summaries, "outlier_p": oddness.p}
        if (disagreement := q.disagreement(rng)) is not None:
            findings["disagreement"] = disagreement
        findings["in_range"] = coverage.in_range(self.trained.structure, own)
        if self.tilt:
            typical = q.select(torch.arange(min(len(q), TILT_DATASETS))).sample(rng, TILT_DRAWS)
            self._require_usable_tilt(rng, self.program, own, typical)
        if self.has_density and settings.guidance == "corrected":
            joint = joint if own is data else self.density(self.target, data)
            return self._as_start(
                rng, q, own, joint, findings, self._suspect(rng, q, findings, oddness.summary_p)
            )
        result = self._unchecked(rng, q, own, data)
        self._require_trustworthy(result, findings)
        _require_typical(result, oddness)
        if region := coverage.truncation:
            share = region.edge_share(result.draws).maximum(region.edge_share(q.sample(rng, EDGE_DRAWS)))
            result.require(share <= CRITERIA.max_edge_share, "truncated", share)
        result.require(result.draws.isfinite().all(1), "draws_not_finite")
        return Proposal(findings, result=result, values=self.program.complete(own, result.draws))

    def _require_trustworthy(self, result: Result, findings: dict[str, Tensor]) -> None:
        """What must hold where no density corrects the guide."""
        self._require_unchanged(result)
        result.require(not self.leaves_support, "new_support")
        result.require(findings["in_range"], "out_of_range")
        report = self.trained.report
        result.require(not report.overconfidence, "overconfident", report.overconfidence)
        result.require(not report.mismatch, "mismatch", report.mismatch)
        if (gap := findings.get("disagreement")) is not None:
            usual = min(report.usual_disagreement, CRITERIA.max_usual_disagreement)
            result.require(gap <= max(CRITERIA.max_disagreement, usual), "disagreement", gap)

    def _unchecked(self, rng: Generator, q: Pushforward, own: Datasets, data: Datasets) -> Result:
        """Draws that owe nothing to the likelihood."""
        settings, count = self.settings, self.settings.num_draws
        ess = torch.full((len(data),), count)
        if self.tilt is None and self.target is self.program:
            return Result.of(q.sample(rng, count), "guide", "guide", ess=ess)
        guidance = self._guidance(rng, q, own, data, self.target is not self.program)
        if settings.guidance == "uncorrected":
            return Result.of(
                guidance.uncorrected(count, settings.guidance_strength), "guide", "guide", ess=ess
            )
        if settings.refine:
            return guidance.corrected(count)
        return judge_raw(q.sample(rng, max(count, MIN_PARTICLES)), guidance.corrected(MIN_PARTICLES), count)

    def _guidance(
        self, rng: Generator, q: Pushforward, own: Datasets, data: Datasets, with_priors: bool
    ) -> Guidance:
        def log_weight(z: Tensor, rows: Tensor) -> Tensor:
            values = self.program.constrain(own[rows], z)[0]
            total = self.tilt(self.target, data[rows], values) if self.tilt else z.new_zeros(z.shape[:2])
            if with_priors:
                total = total + log_prior_ratio(self.program, self.target, own[rows], data[rows], values)
            return total

        return Guidance(rng, q, log_weight, torch.arange(len(data)), own.layout.size)

    def _as_start(
        self,
        rng: Generator,
        q: Pushforward,
        own: Datasets,
        joint: JointDensity,
        findings: dict[str, Tensor],
        suspect: Tensor,
    ) -> Proposal:
        data, refine = joint.data, self.settings.refine
        if refine and (starts := q.chain_starts):
            return Proposal(findings, joint, first=[RunChainsFrom(starts, ~suspect)])
        start = self._guidance(rng, q, own, data, False).as_start() if self.tilt and refine else q
        if self._shares_coordinates(own, data):
            return Proposal(findings, joint, start, suspect)

        def translated(rng: Generator, rows: Tensor, n: int) -> Tensor:
            """Starts alone, since weights could not see beyond the guide's support."""
            values = self.program.constrain(own[rows], start.select(rows).sample(rng, n))[0]
            z = self.target.unconstrain(data[rows], values)
            return torch.where(z.isfinite(), z, normal_like(rng, z))

        raw = None if refine else self.program.complete(own, q.sample(rng, self.settings.num_draws))
        return Proposal(findings, joint, FunctionApproximation(len(data), translated), suspect, values=raw)

    def _suspect(
        self, rng: Generator, q: Pushforward, findings: dict[str, Tensor], outlier_p: Tensor
    ) -> Tensor:
        """Weights cannot show a mode that the guide lacks, so any doubt calls for the search."""
        report = self.trained.report
        is_retargeted = self.target is not self.program or self.tilt is not None
        is_doubtful = is_retargeted or bool(self.changed) or not (report.is_from_prior or report.searched)
        is_doubtful |= (report.missed or 0) > CRITERIA.max_missed or not report.keeps_modes
        is_doubtful |= bool(report.mismatch)
        suspect = (outlier_p < CRITERIA.suspect_outlier_p) | ~findings["in_range"] | is_doubtful
        if not is_retargeted and len(rows := indices(suspect)):
            suspect[rows] = ~q.select(rows).covers_all_modes(rng)
        return suspect | (findings.get("disagreement", 0) > CRITERIA.max_disagreement)

    def _shares_coordinates(self, own: Datasets, data: Datasets) -> bool:
        if self.target is self.program:
            return True
        if self.program.structure.dynamic_support or self.target.structure.dynamic_support:
            return False
        latent = data.layout.latent
        return all(
            supports.is_same(site.support, latent[name].support) for name, site in own.layout.latent.items()
        )


def _require_typical(result: Result, oddness: Oddness) -> None:
    is_odd, is_named = oddness.p < CRITERIA.min_outlier_p, torch.zeros_like(oddness.p, dtype=torch.bool)
    for finding in dict.fromkeys(oddness.findings.values()):
        has_it = is_named.new_tensor([oddness.findings.get(row) == finding for row in range(len(is_odd))])
        result.require(~(is_odd & has_it), "odd_shape", finding, oddness.p)
        is_named |= has_it
    result.require(~is_odd | is_named, "atypical", oddness.p)
