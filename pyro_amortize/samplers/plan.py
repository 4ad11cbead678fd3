"""The samplers in the order in which they are tried, and what each is asked."""

from dataclasses import dataclass, field, replace
from typing import Protocol, Self

import torch
from torch import Tensor

from pyro_amortize.samplers.adaptation import Chains
from pyro_amortize.samplers.bridging import weigh_separate_modes
from pyro_amortize.samplers.centring import from_original
from pyro_amortize.samplers.chains import MIN_DRAWS, VAST_SD, run_chains
from pyro_amortize.samplers.checks import check
from pyro_amortize.samplers.hierarchies import sample_hierarchy
from pyro_amortize.samplers.importance import importance_sample, unseen_share
from pyro_amortize.samplers.integrators import State
from pyro_amortize.samplers.interfaces import Approximation
from pyro_amortize.samplers.kernels import HMC, Kernel, Metropolis, has_jumps
from pyro_amortize.samplers.labels import Ordering
from pyro_amortize.samplers.mixture import StudentMixture
from pyro_amortize.samplers.modes import Modes
from pyro_amortize.samplers.nested_laplace import fitting_cost
from pyro_amortize.samplers.result import Result
from pyro_amortize.samplers.scouts import Scouts
from pyro_amortize.samplers.search import weigh_modes
from pyro_amortize.samplers.target import Target
from pyro_amortize.samplers.tensors import indices, spaced, take
from pyro_amortize.samplers.warmup import SUPERCHAINS, WARMUP_STEPS, approach, far_apart, grouped, warm_up

FEW_DIMENSIONS = 32  # up to here a random walk can mix, and poor weights mean a poor guide
MAX_FIT_DIMENSIONS = 128  # beyond, a Student-t like a guide's draws is seldom close enough to be weighed
MAX_SEARCH_DIMENSIONS = 40  # beyond, or with a hierarchy's funnel beyond 12, chains are quicker than modes
MAX_NESTED_SECONDS = 20.0
UNMIXED_R_HAT = 1.1


def plan(target: Target, has_guide: bool) -> "list[Sampler]":
    """Each sampler takes the data sets that those before it could not pass."""
    samplers: list[Sampler] = [WeighGuide()] if has_guide else []
    if _is_searchable(target):
        samplers.append(WeighModes())
    if target.is_differentiable:
        samplers += [RunChains(uses_gradient=True), WeighHierarchy()]
    if target.dim <= FEW_DIMENSIONS or not target.is_differentiable:
        samplers.append(RunChains(uses_gradient=False))
    return samplers


@dataclass(frozen=True)
class Job:
    """What a sampler is asked.

    Attributes:
        guide: A guide's answers, and `suspect`, `(B,)`, where they may lack a mode.
        min_acceptance: The least rate that HMC is tuned to.
    """

    target: Target
    guide: Approximation | None
    suspect: Tensor
    num_draws: int
    warmup_steps: int = WARMUP_STEPS
    min_acceptance: float = 0.0
    _scouts: list[Scouts] = field(default_factory=list)

    def select(self, rows: Tensor) -> Self:
        if len(rows) == len(self.target):
            return self
        guide, scouts = self.guide and self.guide.select(rows), [x.select(rows) for x in self._scouts]
        return replace(
            self, target=self.target.select(rows), guide=guide, suspect=self.suspect[rows], _scouts=scouts
        )

    def kernel(self, uses_gradient: bool) -> Kernel:
        return HMC(max(HMC.acceptance, self.min_acceptance)) if uses_gradient else Metropolis()

    def fallback(self) -> Result | None:
        """What the scouts have, if they were sent."""
        return self._scouts[0].as_result(self.num_draws) if self._scouts else None

    def scouts(self) -> Scouts:
        """They are sent once, and serve every sampler."""
        if not self._scouts:
            kernel, hints = (
                self.kernel(self.target.is_differentiable),
                self.guide.sample(8) if self.guide else None,
            )
            self._scouts.append(
                Scouts.sent(kernel, self.target, hints, self.warmup_steps or WARMUP_STEPS // 8)
            )
        return self._scouts[0]


class Sampler(Protocol):
    """One way to draw. What it finds is judged by `checks.check`."""

    @property
    def description(self) -> str:
        """For the progress bar."""

    def applies(self, job: Job, last: Result | None) -> Tensor | bool:
        """Whether to try it, for all data sets or for each. `last` is the best answer so far."""

    def __call__(self, job: Job, last: Result | None) -> Result:
        """At least `job.num_draws` for each data set, passed or not."""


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
        assert job.guide is not None
        proposal, witnesses = proposal_of(job.guide), None
        if job.suspect.any():
            points = job.scouts().points()
            witnesses = job.target(points) - proposal.log_prob(points)
        source = "guide" if job.guide.has_density else "fit"
        return importance_sample(job.target, proposal, job.num_draws, source, witnesses)


def proposal_of(guide: Approximation) -> Approximation:
    """The guide with heavier tails; or if it has no density, a Student-t like its draws."""
    return (guide if guide.has_density else StudentMixture.fit(guide.sample(256)[:, None])).defensive()


class WeighModes:
    """Importance sampling from Student-t fits to the modes that the scouts have found."""

    description = "Searching for modes"

    def applies(self, job: Job, last: Result | None) -> bool:
        return True

    def __call__(self, job: Job, last: Result | None) -> Result:
        target, scouts = job.target, job.scouts()
        points, count = scouts.points(), target.affordable(0.01 / target.dim, 2, 4)
        starts = take(points, far_apart(scouts.window, count))
        scale = (points - points.median(1, keepdim=True).values).abs().median(1).values.clamp(1e-12, 1.0)
        modes = Modes.above(target, starts, scale)
        best = modes.distinct()[0]
        if best.loc.shape[1] == 1 or not (labels := target.geometry.labels):
            return weigh_modes(target, modes, points, scale, job.num_draws)
        ordering = Ordering.at(labels, best.loc[:, 0], best.scale[:, 0].norm(dim=-1))
        ordered = replace(target, log_weight=ordering)
        one_labelling = Modes.above(ordered, ordering.sorted(modes.fits.loc), scale)
        result = ordering.shuffled(
            weigh_modes(ordered, one_labelling, ordering.sorted(points), scale, job.num_draws)
        )
        if len(rows := indices(result.has_failed("labels"))):
            own = weigh_modes(
                target.select(rows), modes.select(rows), points[rows], scale[rows], job.num_draws
            )
            result.overwrite(rows, own)
        return result


@dataclass(frozen=True)
class RunChains:
    """Many chains from where the scouts are: HMC, or else Metropolis. Modes that do not mix are weighed."""

    uses_gradient: bool

    @property
    def description(self) -> str:
        return "Sampling with HMC" if self.uses_gradient else "Sampling with Metropolis"

    def applies(self, job: Job, last: Result | None) -> Tensor | bool:
        """Jumps in a density stall HMC. Where it diverged, Metropolis would miss the same narrow region."""
        target = job.target
        if not target.is_differentiable:
            return True
        if self.uses_gradient:
            return target.dim > FEW_DIMENSIONS or target.is_slow or ~has_jumps(target, job.scouts().points())
        if last is None:
            return True
        is_bounded = (last.draws.amax(1) - last.draws.amin(1) < VAST_SD).all(1)
        return (
            is_bounded
            & ~last.has_failed("divergences", "widening", "separate_modes")
            & (not job.target.is_slow)
        )

    def __call__(self, job: Job, last: Result | None) -> Result:
        target, kernel, scouts = job.target, job.kernel(self.uses_gradient), job.scouts()
        chains = scouts.chains
        if kernel.uses_gradient != chains.kernel.uses_gradient:
            chains = approach(Chains.start(kernel, target, scouts.points(1)), job.warmup_steps)[0]
        return self._sampled(job, chains)

    def _sampled(self, job: Job, chains: Chains) -> Result:
        target, steps, count = chains.target, job.warmup_steps, max(job.num_draws, MIN_DRAWS)
        result = Result.of(spaced(chains.original(chains.state.z), count), chains.kernel.name, "none")
        result.require(False, "unfinished")
        with target.meter.until_stopped():
            target.meter.show(f"{self.description}: warming up", 0)
            chains, window = warm_up(chains, steps)
            leaders, scouted = far_apart(window, SUPERCHAINS), chains.original(chains.state.z)
            target.meter.show(self.description, 0)
            groups = grouped(chains, leaders, steps)
            result = run_chains(groups, count)
            if groups.jumps:  # they mix between the leaders' modes, so R-hat cannot show others
                result = _with_witnesses(result, groups, chains.state)
            is_apart = result.has_failed("separate_modes") | (result.diagnostics["r_hat"] > UNMIXED_R_HAT)
            rows = indices(is_apart & ~result.has_failed("drift", "noisy_tail", "no_density"))
            if len(rows) and target.geometry.labels:
                ordered = self._in_one_labelling(job, target.select(rows), result.draws[rows], scouted[rows])
                result.overwrite(rows, ordered, ~ordered.has_failed("labels"))
                rows = rows[ordered.has_failed("labels")]
            for row in rows[:, None] if self.uses_gradient else ():
                target.meter.show("Weighing the modes", 0)
                weighed = weigh_separate_modes(
                    chains.kernel,
                    target.select(row),
                    result.draws[row],
                    scouted[row],
                    count,
                    steps or WARMUP_STEPS,
                )
                if weighed is None:
                    result.require(
                        torch.arange(len(target), device=row.device) != row, "many_modes", SUPERCHAINS - 1
                    )
                elif weighed.passed or weighed.has_failed("mode_weights"):
                    result.overwrite(row, weighed)
        return result

    def _in_one_labelling(self, job: Job, target: Target, draws: Tensor, scouted: Tensor) -> Result:
        assert target.geometry.labels is not None
        one_chain = draws[:, : draws.shape[1] // SUPERCHAINS]
        ordering = Ordering.at(target.geometry.labels, one_chain.mean(1), one_chain.std(1))
        chains = Chains.start(
            job.kernel(self.uses_gradient), replace(target, log_weight=ordering), ordering.sorted(scouted)
        )
        return ordering.shuffled(self._sampled(job, approach(chains, job.warmup_steps)[0]))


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


def _with_witnesses(result: Result, chains: Chains, scouts: State) -> Result:
    """No scout may lie far beyond what the chains' jumps have proposed."""
    assert chains.jumps is not None
    centring = chains.target.geometry.centring
    u = from_original(centring, result.draws, chains.coordinates) if centring else result.draws
    heaviest = (chains.moving(u) - chains.jumps.log_prob(u)).amax(1)
    share = unseen_share(scouts.log_p - chains.jumps.log_prob(scouts.z), heaviest)
    found = check(result.draws, result.method[0], "none", {"unseen_share": share})
    return replace(
        result, failures=[old + new for old, new in zip(result.failures, found.failures, strict=True)]
    )


def _is_searchable(target: Target) -> bool:
    """Newton's method takes a gradient for each coordinate, or with none a density for each pair."""
    probes = (2 * target.dim + 1) ** (1 if target.is_differentiable else 2)
    if target.dim > MAX_SEARCH_DIMENSIONS or probes > (64 if target.is_slow else 2500):
        return False
    centring = target.geometry.centring
    return target.dim <= 12 or not (centring and centring.has_priors)
