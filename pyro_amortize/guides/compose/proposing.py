"""What a composed guide proposes: recentred draws, or a start for the samplers if the model is small."""

import math
import warnings
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Generator, Tensor

from pyro_amortize.criteria import CRITERIA
from pyro_amortize.density.joint import JointDensity
from pyro_amortize.errors import UnsupportedModelError
from pyro_amortize.guides.compose.pooled import Pooled
from pyro_amortize.guides.compose.recentring import Recentred, recentre
from pyro_amortize.guides.compose.sampling import GlobalSampler, from_draws, normal_draws, resampled
from pyro_amortize.guides.proposing import GuideProposer, Proposal
from pyro_amortize.program.execution import UNKNOWN, Values
from pyro_amortize.program.layout import Datasets, Site
from pyro_amortize.program.program import Program
from pyro_amortize.samplers.checks import judge_raw
from pyro_amortize.samplers.ladder import run_ladder
from pyro_amortize.samplers.mixture import StudentMixture
from pyro_amortize.samplers.result import Result
from pyro_amortize.samplers.tensors import spaced

# Up to these sizes, draws are checked against the model's density.
MAX_CHECKED_LATENTS, MAX_CHECKED_ELEMENTS = 500, 25_000
MAX_LOCAL_DRAWS = 10_000_000  # groups times draws; beyond, local sites are drawn only on request
COMPARED_DRAWS = 2000


@dataclass(frozen=True, kw_only=True)
class ComposedProposer(GuideProposer):
    """Takes one data set at a time, since each may have very many groups."""

    serves_any_size: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if self.settings.guidance == "uncorrected":
            raise UnsupportedModelError("guidance='uncorrected' cannot be combined with compose=.")
        if self.target is not self.program:
            example = self.target.example
            if not self._shares_coordinates(self.program.adopt(example, self.target), example):
                raise UnsupportedModelError("With compose=, the priors of model= must keep their supports.")

    @staticmethod
    def changeable_sites(old: Program, new: Program, is_checked: bool) -> list[str]:
        """The groups' likelihood was learned with their own sites' priors in it."""
        return [name for name in old.structure.latent if name not in old.structure.local]

    def require_layout(self, data: Datasets) -> None:
        super().require_layout(data)
        if (
            len(self.returned(data)) < len(data.layout.of_kind(*UNKNOWN))
            and self.settings.local_sites is None
        ):
            warnings.warn(
                f"Only the global sites are drawn: {self._count(data):,} groups are too many for "
                f"{self.settings.num_draws:,} draws each. "
                "Pass local_sites=True to draw them, or False for quiet.",
                stacklevel=5,
            )

    def returned(self, data: Datasets) -> dict[str, Site]:
        sites, wanted = data.layout.of_kind(*UNKNOWN), self.settings.local_sites
        if self._count(data) * self.settings.num_draws <= MAX_LOCAL_DRAWS if wanted is None else wanted:
            return sites
        return {name: sites[name] for name in data.layout.global_sites}

    def _count(self, data: Datasets) -> int:
        return data.lengths(self.program.structure)[self.trained.amortizer.config.table.axis]

    def propose(self, rng: Generator, data: Datasets) -> Proposal:
        layout = data.layout
        pooled: Pooled = self.trained.amortizer(JointDensity(self.program, data), None, self.target)
        sampler = GlobalSampler(rng, pooled)
        raw = sampler.draw(max(self.settings.num_draws, COMPARED_DRAWS))
        theta = raw.draws[0]
        found = recentre(
            rng, pooled.pool, theta[pooled.posterior(pooled.log_likelihood(pooled.count))(raw.draws).argmax()]
        )
        in_range = self.trained.coverage.in_range(self.program.structure, data) & pooled.is_in_reach(theta)
        outlier_p = theta.new_tensor([found.outlier_p if found else math.nan])
        findings = {
            "summaries": pooled.pool.phi.mean(0, keepdim=True),
            "outlier_p": outlier_p,
            "in_range": in_range,
        }
        findings["simulated_groups"] = theta.new_tensor([pooled.simulated_groups], dtype=torch.float64)
        is_settled = found is not None and found.settled and not sampler.has_other_mode(found.loc)
        is_checked = (
            self.has_density
            and layout.size <= MAX_CHECKED_LATENTS
            and layout.elements <= MAX_CHECKED_ELEMENTS
        )
        if self.tilt:
            self._require_usable_on_groups(rng, pooled, theta, is_checked)
        result = (
            Result.of(raw.draws, "guide", "guide") if is_checked else self._recentred(rng, pooled, raw, found)
        )
        self._require_trustworthy(result, findings)
        result.require(~(outlier_p < CRITERIA.min_outlier_p), "atypical", outlier_p)
        result.require(is_settled, "unconfirmed")
        if is_checked:
            start = pooled.with_locals(StudentMixture.fit(raw.draws[:, None].to(layout.dtype)))
            suspect = ~result.passed | (self.tilt is not None)
            return Proposal(findings, self.density(self.target, data), start, suspect)
        with_locals = len(self.returned(data)) > len(layout.global_sites)
        return Proposal(
            findings, result=result, values=self._values(rng, pooled, result.draws[0], with_locals)
        )

    def _values(self, rng: Generator, pooled: Pooled, theta: Tensor, with_locals: bool) -> Values:
        if not with_locals:
            return pooled.few.global_values(theta)
        q = pooled.with_locals(from_draws(lambda *_: theta.to(pooled.data.layout.dtype)))
        return self.target.complete(pooled.data, q.sample(rng, len(theta)))

    def _recentred(self, rng: Generator, pooled: Pooled, raw: Result, found: Recentred | None) -> Result:
        """The global sites. Without `refine` they are the raw ones, which must agree with the corrected."""
        count, tilt, is_few = self.settings.num_draws, self.tilt, pooled.has_few_groups
        if found is None:
            return Result.of(spaced(raw.draws, count), "guide", "guide")

        def log_likelihood(theta: Tensor) -> Tensor:
            weight = tilt(self.target, pooled.data, pooled.few.global_values(theta))[0] if tilt else 0
            return found.log_likelihood(theta) + weight

        # The posterior of a few groups may be far from normal.
        starts = resampled(raw.draws[0]) if is_few else normal_draws(found.loc, found.scale)
        target, suspect = (
            pooled.posterior(log_likelihood, starts),
            torch.full_like(raw.passed, is_few or bool(tilt)),
        )
        # Picking from more draws leaves fewer repeats.
        full = run_ladder(
            rng,
            target,
            from_draws(starts),
            suspect,
            4 * raw.draws.shape[1],
            warmup_steps=self.settings.warmup_steps,
        )
        shift = torch.linalg.solve(found.scale, full.draws[0].median(0).values - found.loc).abs().max()
        is_near = pooled.is_in_reach(full.draws[0]) and (is_few or bool(shift < CRITERIA.max_recentred_shift))
        full.require(is_near, "draws_out_of_range")
        if self.settings.refine:
            result = Result.of(spaced(full.draws, count), "recentred", "guide")
        else:
            judged = judge_raw(raw.draws, full, count)
            judged.failures[0] += raw.failures[0]
            result, full = (
                Result.of(spaced(raw.draws, count), "guide", "guide"),
                replace(judged, diagnostics=raw.diagnostics),
            )
        result.failures = full.failures
        result.diagnostics["ess"] = full.diagnostics["ess"].clamp_max(count)
        return result

    def _require_usable_on_groups(
        self, rng: Generator, pooled: Pooled, theta: Tensor, with_locals: bool
    ) -> None:
        def wide() -> Values:
            far = torch.cat(
                [theta.mean(0) + 3 * (theta - theta.mean(0)), pooled.few.prior_draws(rng, len(theta))]
            )
            return self._values(rng, pooled, far, with_locals)

        assert self.tilt is not None
        self.tilt.require_usable(
            self.target, pooled.data, self._values(rng, pooled, theta, with_locals), wide
        )
