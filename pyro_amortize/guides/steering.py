"""Draws from a guide times exp(log weight), with no use of the likelihood."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from pyro_amortize.errors import UnsupportedModelError
from pyro_amortize.estimators import guidance
from pyro_amortize.estimators.consistency import Consistency
from pyro_amortize.estimators.continuous import ContinuousEstimator
from pyro_amortize.guides.conditioned import Conditioned
from pyro_amortize.refinement import Checked, Target
from pyro_amortize.refinement.importance import importance_sample, systematic_counts
from pyro_amortize.refinement.problem import LEAST_ESS, answer, indices, or_impossible, overwrite
from pyro_amortize.refinement.tempering import family_ess, temper

LEAST_PARTICLES = 2000
PILOT = 256
FARTHEST_SHIFT = 5.0  # in the guide's sds; training can have shown it nothing further out


@dataclass(frozen=True)
class Steering:
    """`log_weight` maps `z (b, n, d)` and `rows (b,)` to `(b, n)`; `is_cheap` says that it is batched."""

    q: Conditioned
    log_weight: Callable[[Tensor, Tensor], Tensor]
    is_cheap: bool

    def corrected(self, rows: Tensor, n: int) -> Checked:
        """Weigh and resample while that is efficient; else sequential Monte Carlo, one data set at a time.

        `passed` says only that the weights did not collapse, and that the draws are in the guide's reach.
        """

        def draw(rows: Tensor, count: int) -> tuple[Tensor, Tensor]:
            z = self.q.draw(rows, count)
            return z, z.new_zeros(z.shape[:2])

        # Every other one of twice as many has fewer repeats.
        result = importance_sample(Target(self.log_weight, False, self.q.draw), draw, rows, 2 * n)
        result.draws = result.draws[:, ::2].contiguous()
        possible = result.figures["efficiency"] > 0
        result.figures["ess"] = torch.stack([_distinct(draws) for draws in result.draws]) * possible
        for name in ("log_evidence", "log_evidence_se"):  # these would be of the weights alone
            result.figures[name].fill_(math.nan)
        poor = ~result.passed | (result.figures["ess"] < n / 2)
        for place in indices(poor)[:, None] if not self.q.network.categories else ():
            found = self._sequential(rows[place], n)
            if found is not None and (found.passed >= result.passed[place]).all():
                overwrite(result, place, found)
        return result

    def uncorrected(self, n: int, strength: float) -> Tensor:
        """Plain guidance, for all data sets."""
        q, estimator = self.q, self.q.frame.estimator
        diffusion = estimator.teacher if isinstance(estimator, Consistency) else estimator
        if not isinstance(diffusion, ContinuousEstimator) or q.network.local or q.network.categories:
            raise UnsupportedModelError(
                "guidance='uncorrected' steers one diffusion, so it needs a ScoreGuide, FlowMatchingGuide or "
                "ConsistencyGuide, and a model without groups or discrete sites. Leave guidance= out."
            )
        if not any(self._has_gradient(row) for row in q.all_rows[:, None]):
            raise ValueError(
                "guidance='uncorrected' follows the tilt's gradient, and this tilt has none. Write it as a "
                "smooth penalty in torch operations, or leave guidance= out."
            )
        steps, draws = q.steps or guidance.STEPS, []
        for row in q.all_rows[:, None]:
            frame, tilt = q.frame[row], partial(self._of_residual, row)
            residual = guidance.guided_sample(diffusion, frame.context, tilt, n, strength, steps)
            draws.append(frame.colour(residual[None]))
        return torch.cat(draws)

    def _sequential(self, row: Tensor, n: int) -> Checked | None:
        q, count = self.q, max(2 * n, LEAST_PARTICLES)
        frame, z, ess = q.frame[row], None, 0.0
        is_diffusion = isinstance(frame.estimator, ContinuousEstimator) and not q.network.local
        if is_diffusion and self.is_cheap and self._has_gradient(row):
            assert isinstance(frame.estimator, ContinuousEstimator)
            tilt = partial(self._of_residual, row)
            particles = guidance.twisted_sample(frame.estimator, frame.context, tilt, count, guidance.STEPS)
            weights = or_impossible(particles.log_weights).clamp_min(-1e30).softmax(0)
            kept = torch.repeat_interleave(systematic_counts(weights[None], count)[0])
            z = frame.colour(particles.z[kept][None])[0]
            ess = family_ess(z, particles.family[kept])
        if ess < max(LEAST_ESS, n / 2):
            noise = frame.context.new_empty(count, q.data.layout.size)
            tempered = temper(lambda x: self.log_weight(self._from_noise(row, x), row)[0].float(), noise)
            if tempered is not None:
                z = self._from_noise(row, tempered[0])[0]
                ess = family_ess(z, tempered[1])
        if z is None:
            return None
        passed = (ess >= LEAST_ESS) & (_shift(z, q.draw(row, PILOT)[0]) <= FARTHEST_SHIFT)
        z = z[torch.arange(n, device=z.device) * count // n]
        return answer(z[None], "smc", passed[None], {"ess": _distinct(z).clamp_max(ess)[None]})

    def _has_gradient(self, row: Tensor) -> bool:
        residual = self.q.frame[row].whiten(self.q.draw(row, PILOT))[0]
        heights, gradient = guidance.value_and_gradient(partial(self._of_residual, row), 2 * residual)
        return bool(gradient.any() & heights.isfinite().all())

    def _of_residual(self, row: Tensor, residual: Tensor) -> Tensor:
        return or_impossible(self.log_weight(self.q.frame[row].colour(residual[None]), row)[0].float())

    def _from_noise(self, row: Tensor, noise: Tensor) -> Tensor:
        """The guide's draws (1, n, size) as a function of standard normal noise (n, size)."""
        q, frame, blueprint = self.q, self.q.frame[row], self.q.network.blueprint
        first, rest = noise[None].tensor_split([blueprint.global_size], 2)
        top = frame.colour(frame.estimator.transport(first, frame.context, q.steps))
        if not q.network.local:
            return top
        parts = []
        for _, part in q.blocks(1, len(noise)):
            frame, own = q.local_frame(row, top[:, part]), rest[:, part].reshape(-1, 1, blueprint.local_size)
            local = frame.colour(frame.estimator.transport(own, frame.context, q.steps))
            parts.append(local.reshape(rest[:, part].shape))
        return torch.cat([top, torch.cat(parts, 1)], 2)


def _distinct(z: Tensor) -> Tensor:
    """The effective number of draws (n, d) whose repeats are neighbours."""
    runs = torch.cat([z.new_zeros(1, dtype=torch.long), (z[1:] != z[:-1]).any(1).cumsum(0)])
    return len(z) ** 2 / torch.bincount(runs).square().sum().to(z.dtype)


def _shift(z: Tensor, plain: Tensor) -> Tensor:
    """How far the typical draw of `z` lies from `plain`, in their sds, along its worst axis or its drift."""
    z, plain = ((part - plain.mean(0)) / plain.std(0) for part in (z, plain))
    drift = z.mean(0)
    return z.abs().median(0).values.max().maximum(drift.square().sum() / (plain @ drift).std())
