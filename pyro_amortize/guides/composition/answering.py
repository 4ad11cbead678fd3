"""From a composed guide to checked draws: sum the scores, recentre, and weigh if the model is small."""

import math
import warnings
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
import torch
from torch import Tensor

from pyro_amortize.errors import UnsupportedModelError
from pyro_amortize.guides.answering import FAILING_P, Answerer, Answers
from pyro_amortize.guides.composition.fitting import Composed
from pyro_amortize.guides.composition.pooled import Pooled
from pyro_amortize.guides.frames import student_log_prob
from pyro_amortize.guides.priors import require_same_beyond
from pyro_amortize.guides.tilting import tilted_target
from pyro_amortize.program.execution import UNKNOWN, Values
from pyro_amortize.program.layout import Datasets, Site, join
from pyro_amortize.refinement import Checked, Proposal, Target, check_raw, refine
from pyro_amortize.refinement.problem import answer
from pyro_amortize.refinement.raw import agree
from pyro_amortize.refinement.recentring import Recentred, recentre

# Up to these sizes, draws are checked against the model's density.
MOST_CHECKED_LATENTS, MOST_CHECKED_ELEMENTS = 500, 25_000
MOST_LOCAL_DRAWS = 10_000_000  # groups times draws; beyond, local sites are drawn only on request
COMPARED_DRAWS, DEGREES = 2000, 10
FARTHEST = 10.0  # posterior sds from the centre, for which the correction holds


@dataclass(frozen=True)
class ComposedAnswerer(Answerer):
    local_sites: bool | None = None

    def __post_init__(self) -> None:
        if self.strength is not None:
            raise UnsupportedModelError("guidance='uncorrected' cannot be combined with compose=.")
        if self.target is not self.program:
            example, structure = self.target.example, self.program.structure
            if not self._same_coordinates(self.program.adopt(example, self.target), example):
                raise UnsupportedModelError("With compose=, the priors of model= must keep their supports.")
            shared = [name for name in structure.latent if name not in structure.local]
            require_same_beyond(self.program, self.target, shared)

    @property
    def composed(self) -> Composed:
        return cast(Composed, self.trained)

    def require_layout(self, data: Datasets) -> None:
        if len(self.returned(data)) < len(data.layout.of_kind(*UNKNOWN)) and self.local_sites is None:
            warnings.warn(
                f"Only the global sites are drawn: {self._count(data):,} groups are too many for "
                f"{self.num_draws:,} draws each. Pass local_sites=True to draw them, or False for quiet.",
                stacklevel=5,
            )

    def returned(self, data: Datasets) -> dict[str, Site]:
        sites = data.layout.of_kind(*UNKNOWN)
        is_small = self._count(data) * self.num_draws <= MOST_LOCAL_DRAWS
        if is_small if self.local_sites is None else self.local_sites:
            return sites
        return {name: sites[name] for name in data.layout.global_sites}

    @torch.no_grad()
    def __call__(self, data: Datasets) -> Answers:
        parts = [self._one(data[row : row + 1]) for row in range(len(data))]
        checks = {name: np.concatenate([part.checks[name] for part in parts]) for name in parts[0].checks}
        return Answers(join([part.values for part in parts]), checks, torch.cat([p.summaries for p in parts]))

    def _count(self, data: Datasets) -> int:
        return data.lengths(self.program.structure)[str(self.composed.coverage.tables[1].axis)]

    def _one(self, data: Datasets) -> Answers:
        layout, count = data.layout, self.num_draws
        q = Pooled(self.composed, self.program, data, self.target)
        raw = q.raw(max(count, COMPARED_DRAWS))
        theta = raw.draws[0]
        start = theta[q.target(q.log_likelihood).log_density(raw.draws, q.all_rows).argmax()]
        found = recentre(q.pool, start)
        outlier_p = theta.new_tensor([found.outlier_p if found else math.nan])
        in_range = self.composed.coverage.in_range(self.program.structure, data) & q.is_in_reach(theta)
        is_sound = in_range & (found is not None and found.settled and not q.has_rival_modes(found.loc))
        is_sound &= ~(outlier_p < FAILING_P) & (not self.composed.findings.changed)
        is_checked = (
            self.has_density
            and layout.size <= MOST_CHECKED_LATENTS
            and layout.elements <= MOST_CHECKED_ELEMENTS
        )
        if self.tilt:
            self._require_usable_tilt(q, theta, is_checked)
        wants_locals = len(self.returned(data)) > len(layout.global_sites)
        if is_checked:
            target = tilted_target(self.target, data, self.tilt)
            suspect = ~is_sound | (self.tilt is not None)
            checked = (refine if self.refine else check_raw)(
                target, self._proposal(q, theta), suspect, count, self.warmup_steps
            )
            values = {
                n: v for n, v in self.target.complete(data, checked.draws).items() if n in self.returned(data)
            }
        else:
            checked = self._recentred(q, raw, found)
            checked.passed &= is_sound
            theta = checked.draws[0]
            values = (
                self.target.complete(data, q.with_locals(theta)[0])
                if wants_locals
                else q.few.global_values(theta)
            )
        summaries = q.pool.phi.mean(0, keepdim=True)
        answers = Answers.of(
            values, checked, "pass" if is_checked else "unchecked", outlier_p, in_range, summaries
        )
        answers.checks["simulated_groups"] = np.array([float(q.simulated_groups)])
        return answers

    def _recentred(self, q: Pooled, raw: Checked, found: Recentred | None) -> Checked:
        """The global sites. Without `refine` they are the raw ones, which must agree with the corrected."""
        count, total = self.num_draws, raw.draws.shape[1]
        kept = raw.draws[:, torch.arange(count, device=raw.draws.device) * total // count]
        figures = {"ess": raw.figures["ess"].clamp_max(count)}
        if found is None:
            return answer(kept, "guide", torch.zeros_like(raw.passed), figures)

        def near(rows: Tensor, n: int) -> Tensor:
            return found.loc + found.loc.new_empty(1, n, len(found.loc)).normal_() @ found.scale.T

        target = self._tilted(q, q.target(found.log_likelihood))
        if q.has_few_groups:  # their posterior may be far from normal
            target = replace(target, dispersed=lambda rows, n: _resampled(raw.draws[0], n)[None])
        else:
            target = replace(target, dispersed=near)
        suspect = torch.full_like(raw.passed, q.has_few_groups or self.tilt is not None)
        # Picking from more draws leaves fewer repeats.
        result = refine(target, Proposal(target.dispersed, None), suspect, 4 * total, self.warmup_steps)
        shift = torch.linalg.solve(found.scale, result.draws[0].median(0).values - found.loc)
        result.passed &= q.is_in_reach(result.draws[0]) and (
            q.has_few_groups or bool(shift.abs().max() < FARTHEST)
        )
        if not self.refine:
            return answer(kept, "guide", raw.passed & agree(raw.draws, result), figures)
        draws = result.draws[:, torch.arange(count, device=kept.device) * 4 * total // count]
        return answer(draws, "recentred", result.passed, {"ess": result.figures["ess"].clamp_max(count)})

    def _tilted(self, q: Pooled, target: Target) -> Target:
        tilt = self.tilt
        if tilt is None:
            return target

        def log_density(z: Tensor, rows: Tensor) -> Tensor:
            return target.log_density(z, rows) + tilt(self.target, q.data, q.few.global_values(z[0]))

        return replace(target, log_density=log_density)

    def _require_usable_tilt(self, q: Pooled, theta: Tensor, with_locals: bool) -> None:
        def values(theta: Tensor) -> Values:
            return (
                self.target.constrain(q.data, q.with_locals(theta)[0])[0]
                if with_locals
                else q.few.global_values(theta)
            )

        def wide() -> Values:
            return values(
                torch.cat([theta.mean(0) + 3 * (theta - theta.mean(0)), q.few.prior_draws(len(theta))])
            )

        assert self.tilt is not None
        self.tilt.require_usable(self.target, q.data, values(theta), wide)

    def _proposal(self, q: Pooled, theta: Tensor) -> Proposal:
        """Weighted draws take the global sites from a Student-t like `theta`."""
        loc, dim = theta.mean(0), theta.shape[1]
        scale = torch.linalg.cholesky_ex(theta.T.cov().reshape(dim, dim)).L

        def draw_weighted(rows: Tensor, n: int) -> tuple[Tensor, Tensor]:
            noise = loc.new_empty(n, dim).normal_()
            noise = noise * loc.new_empty(n, DEGREES).normal_().square().mean(1, keepdim=True).rsqrt()
            z, log_local = q.with_locals(loc + noise @ scale.T, heavy=True)
            return z, log_local + (student_log_prob(noise, DEGREES) - scale.diagonal().log().sum()).to(
                z.dtype
            )

        return Proposal(lambda rows, n: q.with_locals(_resampled(theta, n))[0], draw_weighted)


def _resampled(theta: Tensor, n: int) -> Tensor:
    return theta[torch.randperm(max(n, len(theta)), device=theta.device)[:n] % len(theta)]
