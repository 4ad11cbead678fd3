"""The samplers that weigh a proposal: a guide, earlier draws, a mixture over the modes, or a nested fit."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Generator, Tensor

from pyro_amortize.criteria import CRITERIA
from pyro_amortize.samplers.checks import check
from pyro_amortize.samplers.hierarchies import sample_hierarchy
from pyro_amortize.samplers.importance import importance_sample, resample, unseen_share
from pyro_amortize.samplers.interfaces import Approximation
from pyro_amortize.samplers.job import Job
from pyro_amortize.samplers.labels import Ordering
from pyro_amortize.samplers.mixture import StudentMixture
from pyro_amortize.samplers.modes import Modes
from pyro_amortize.samplers.nested_laplace import fitting_cost
from pyro_amortize.samplers.result import Result
from pyro_amortize.samplers.search import weigh_modes
from pyro_amortize.samplers.tensors import gather_rows, indices, nonfinite_to_neg_inf
from pyro_amortize.samplers.warmup import far_apart

MAX_FIT_DIMENSIONS = 128  # beyond, a Student-t like a guide's draws is seldom close enough to be weighed
MAX_NESTED_SECONDS = 20.0  # a nested fit is the last resort, and a slower one is not tried


class WeighGuide:
    """Importance sampling from a guide. Where it may lack a mode, scouts must find nothing beyond it."""

    description = "Checking the guide's draws"

    def applies(self, job: Job, last: Result | None) -> bool:
        assert job.guide is not None
        return job.guide.has_density or job.target.dim <= MAX_FIT_DIMENSIONS

    def __call__(self, job: Job, last: Result | None) -> Result:
        parts = [indices(job.suspect == is_suspect) for is_suspect in (False, True)]
        return Result.merged([(rows, self._weighed(job.select(rows))) for rows in parts if len(rows)])

    def _weighed(self, job: Job) -> Result:
        """Where only the tail of the weights fails, heavier tails get a try, with scouts as witnesses."""
        assert job.guide is not None
        proposal = proposal_of(job.target.rng, job.guide)
        result = self._from(job, proposal)
        is_heavy = result.passed.new_tensor(
            [[x.code for x in own] == ["pareto_k"] for own in result.failures]
        )
        rows = indices(is_heavy & (result.diagnostics["efficiency"] > CRITERIA.fair_efficiency))
        if len(rows) and (heavier := proposal.defensive()) is not proposal:
            doubted = replace(job.select(rows), suspect=torch.ones_like(rows, dtype=torch.bool))
            result.overwrite(rows, self._from(doubted, heavier.select(rows)))
        return result

    def _from(self, job: Job, proposal: Approximation) -> Result:
        witnesses = None
        if job.suspect.any():
            points = job.scouts().points()
            witnesses = job.target(points) - proposal.log_prob(points)
        source = "guide" if job.guide and job.guide.has_density else "fit"
        return importance_sample(job.target, proposal, job.num_draws, source, witnesses)


def proposal_of(rng: Generator, guide: Approximation) -> Approximation:
    """The guide with heavier tails; or if it has no density, a Student-t like its draws."""
    return (guide if guide.has_density else StudentMixture.fit(guide.sample(rng, 256)[:, None])).defensive()


@dataclass(frozen=True)
class Reweigh:
    """Importance sampling from the draws `z (1, n, d)` of an earlier fit, whose effective number was `ess`.

    Attributes:
        log_p: Their log densities in that fit.
        log_density: That fit's, for other points.
    """

    z: Tensor
    log_p: Tensor
    ess: float
    log_density: Callable[[Tensor], Tensor]
    description = "Reweighing the earlier draws"

    def applies(self, job: Job, last: Result | None) -> bool:
        return self.z.shape[1] >= max(job.num_draws, CRITERIA.min_proposals)

    def __call__(self, job: Job, last: Result | None) -> Result:
        target, points = job.target, job.scouts().points()
        log_weights = nonfinite_to_neg_inf(target(self.z) - self.log_p)
        draws, found = resample(target.rng, self.z, log_weights, job.num_draws)
        found["unseen_share"] = unseen_share(target(points) - self.log_density(points), found.pop("heaviest"))
        # The draws were dependent already, and their own evidence is not in the weights.
        found["ess"] = found["ess"] * min(self.ess / self.z.shape[1], 1)
        result = check(
            draws, "importance", "earlier fit", {n: x for n, x in found.items() if "evidence" not in n}
        )
        result.require(found["ess"] >= CRITERIA.min_ess, "ess", found["ess"], CRITERIA.min_ess)
        return result


class WeighModes:
    """Importance sampling from Student-t fits to the modes that the scouts have found."""

    description = "Searching for modes"

    def applies(self, job: Job, last: Result | None) -> bool:
        return True

    def __call__(self, job: Job, last: Result | None) -> Result:
        target, scouts = job.target, job.scouts()
        points, count = scouts.points(), target.affordable(0.01 / target.dim, 2, 4)
        starts = gather_rows(points, far_apart(scouts.window, count))
        scale = (points - points.median(1, keepdim=True).values).abs().median(1).values.clamp(1e-12, 1.0)
        modes = Modes.above(target, starts, scale)
        best = modes.distinct()[0]
        if best.loc.shape[1] == 1 or not (labels := target.geometry.labels):
            return weigh_modes(target, modes, points, scale, job.num_draws)
        ordering = Ordering.at(target.rng, labels, best.loc[:, 0], best.scale[:, 0].norm(dim=-1))
        ordered = replace(target, log_weight=ordering)
        one_labelling = Modes.above(ordered, ordering.sorted(modes.fits.loc), scale)
        result = ordering.shuffled(
            target.rng, weigh_modes(ordered, one_labelling, ordering.sorted(points), scale, job.num_draws)
        )
        if len(rows := indices(result.has_failed("labels"))):
            own = weigh_modes(
                target.select(rows), modes.select(rows), points[rows], scale[rows], job.num_draws
            )
            result.overwrite(rows, own)
        return result


class WeighHierarchy:
    """Importance sampling from a nested Laplace fit, for the necks of funnels that chains cannot follow."""

    description = "Fitting the hierarchy"

    def applies(self, job: Job, last: Result | None) -> Tensor | bool:
        if (
            last is None
            or not (open_ := ~last.has_failed("many_modes", "drift", "no_density", "mode_weights")).any()
        ):
            return False
        split = job.target.geometry.split
        return bool(split and fitting_cost(split, job.target.point_cost, 4000) < MAX_NESTED_SECONDS) and open_

    def __call__(self, job: Job, last: Result | None) -> Result:
        split = job.target.geometry.split
        assert split is not None and last is not None
        return sample_hierarchy(job.target, split, last.draws.nanmedian(1).values.nan_to_num(), job.num_draws)
