"""The rungs of the ladder, each a way to answer the data sets that the rungs before it could not."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor

from pyro_amortize.base import CRITERIA, Approximation, Budget, LogDensity, Result
from pyro_amortize.samplers.adaptation import SUPERCHAINS
from pyro_amortize.samplers.chains import VAST_SD, chains_in_superchain, run_chains
from pyro_amortize.samplers.groups import cost_by_groups, sample_by_groups
from pyro_amortize.samplers.importance import importance_sample
from pyro_amortize.samplers.kernels import HMC, Metropolis
from pyro_amortize.samplers.labels import Ordered
from pyro_amortize.samplers.mixture import StudentMixture, adapt
from pyro_amortize.samplers.modes import Modes, affordable_starts, find_modes, search_cost
from pyro_amortize.samplers.starts import candidates, is_artefact, is_deep_in_funnel, without_artefacts
from pyro_amortize.samplers.tensors import indices, spaced, take
from pyro_amortize.samplers.work import is_slow

FEW_DIMENSIONS = 32  # up to here a random walk can mix, and poor weights mean a poor guide
MAX_FIT_DIMENSIONS = 128  # beyond, a fitted Student-t is seldom close enough for importance sampling
MAX_STARTS = 512  # of a search for modes
HANDED_ON = 16  # starts for each superchain, in `Result.starts`


@dataclass(frozen=True)
class Task:
    """What a stage is asked: the arguments of `run_ladder`. `announce` words the progress bar."""

    target: LogDensity
    start: Approximation | None
    suspect: Tensor
    num_draws: int
    warmup_steps: int | None
    budget: Budget
    announce: Callable[[str], object]

    def select(self, rows: Tensor) -> "Task":
        start = None if self.start is None else self.start.select(rows)
        return replace(self, target=self.target.select(rows), start=start, suspect=self.suspect[rows])

    def guide_fit(self) -> StudentMixture | None:
        """A Student-t fitted to the guide's draws."""
        count = min(1024, 256 + 8 * self.target.dim)
        return None if self.start is None else StudentMixture.fit(self.start.sample(count)[:, None])


class Stage(Protocol):
    """One rung. `last` is what the rungs before it made of the same data sets.

    Attributes:
        description: For the progress bar.
        searches: Whether it looks for modes that the guide lacks. If not, suspect data sets skip it.
    """

    description: str
    searches: bool

    def applies(self, task: Task, last: Result) -> Tensor | bool:
        """Whether to try it: for all data sets, or a mask `(B,)`."""

    def run(self, task: Task, last: Result) -> Result:
        """Its answers, passed or not."""


class WeighGuide:
    """Importance sampling from the guide. One with no density is replaced by a Student-t like its draws."""

    description, searches = "Checking the guide's draws", False

    def applies(self, task: Task, last: Result) -> bool:
        return task.start is not None and (task.start.has_density or task.target.dim <= MAX_FIT_DIMENSIONS)

    def run(self, task: Task, last: Result) -> Result:
        assert task.start is not None
        if not task.start.has_density:
            return _weigh(task, StudentMixture.fit(task.start.sample(256)[:, None]), 0)
        result = importance_sample(task.target, task.start.defensive(), task.num_draws)
        return replace(result, proposal=["guide"] * len(task.target))


class AdaptGuide:
    """Importance sampling from a Student-t that starts at the guide and is adapted to the posterior."""

    description, searches = "Correcting the guide's draws", False

    def applies(self, task: Task, last: Result) -> Tensor:
        is_near = last.diagnostics["efficiency"] >= CRITERIA.suspect_efficiency
        return is_near & ~last.passed & (task.target.dim <= MAX_FIT_DIMENSIONS)

    def run(self, task: Task, last: Result) -> Result:
        fit = task.guide_fit()
        assert fit is not None
        return _weigh(task, fit, 2)


@dataclass
class FitGroups:
    """In a hierarchy, a search over the global coordinates, with a normal fit to each group given them.

    With more than a few groups chains are quicker. There it comes `after_chains` that failed.
    """

    after_chains: bool = False
    description, searches = "Fitting the groups", True

    def applies(self, task: Task, last: Result) -> bool:
        return (task.target.dim <= 16) != self.after_chains and cost_by_groups(task.target) < 5.0

    def run(self, task: Task, last: Result) -> Result:
        draws = _dispersed(task.target, 4).flatten(1, 2) if task.start is None else task.start.sample(256)
        return sample_by_groups(task.target, draws, task.num_draws)


@dataclass
class SearchModes:
    """Newton's method from dispersed starts, and importance sampling from a mixture over the modes found.

    In many dimensions chains are the better first try. There it comes `after_chains` that did not mix.
    """

    after_chains: bool = False
    description, searches = "Searching for modes", True

    def applies(self, task: Task, last: Result) -> Tensor | bool:
        target = task.target
        is_first = target.dim <= (12 if target.centring else 40)
        if not affordable_starts(target) or is_first == self.after_chains:
            return False
        return is_first or last.diagnostics["r_hat"] > 1.1

    def run(self, task: Task, last: Result) -> Result:
        known, count = task.guide_fit(), affordable_starts(task.target)
        if self.after_chains and last.starts is not None:
            known = StudentMixture.fit(last.starts.unflatten(1, (SUPERCHAINS, -1)))
        modes = find_modes(task.target, known, count)
        if not ((modes.found > 1).any() and (labels := task.target.labels)):
            return self._thorough(task, known, count, modes, 1)
        result = self._one_labelling(task, Ordered.at(task.target, labels, modes.fits), count)
        if len(rows := indices(~result.passed & result.diagnostics["r_hat"].isnan())):  # not symmetric
            own, known = task.select(rows), None if known is None else known.select(rows)
            result.overwrite(rows, _weigh_modes(own, find_modes(own.target, known, 4 * count)))
        return result

    def _thorough(
        self, task: Task, known: StudentMixture | None, count: int, modes: Modes, before: Tensor | int
    ) -> Result:
        """Search again with more starts where more modes were found than `before`, or few found the best."""
        result, cost = _weigh_modes(task, modes), search_cost(task.target, 4 * count)
        # Each start ends elsewhere in a funnel's neck too, but there the fits are of no use.
        is_peak = result.diagnostics["efficiency"] > CRITERIA.suspect_efficiency
        is_unsure = (modes.found > before) | modes.crowded
        is_unsure |= is_peak & (modes.visits < CRITERIA.min_mode_visits)
        is_affordable = (cost < 1.0 + 9.0 * (modes.found > 2)) & (count < MAX_STARTS)
        if len(rows := indices(is_unsure & is_affordable)):
            task, known = task.select(rows), None if known is None else known.select(rows)
            more = find_modes(task.target, known, 4 * count, earlier=modes.fits.select(rows))
            result.overwrite(rows, self._thorough(task, known, 4 * count, more, modes.found[rows]))
        return result

    def _one_labelling(self, task: Task, ordered: Ordered, count: int) -> Result:
        """Weigh, or else run chains, where the labels are in order. Then permute them at random."""
        modes = find_modes(task.target, None, count * (1 if is_slow(task.target) else 2), ordered.sorted)
        task = replace(task, target=ordered, start=None)
        result = _weigh_modes(task, modes)
        if len(rows := indices(~result.passed)):
            chains = RunChains(ordered.is_differentiable)
            task.announce(chains.description)
            result.overwrite(rows, chains.run(task.select(rows), result.select(rows)))
        ordered.shuffle(result)
        return result


class PilotChains:
    """For a slow model: chains too short to pass, yet long enough to shape an importance proposal."""

    description, searches = "Sampling with short chains", True

    def applies(self, task: Task, last: Result) -> bool:
        return is_slow(task.target) and task.target.dim <= FEW_DIMENSIONS

    def run(self, task: Task, last: Result) -> Result:
        pilot = replace(task, num_draws=max(task.num_draws, 512), budget=Budget(0.0))
        result = RunChains(task.target.is_differentiable).run(pilot, last)
        fit = StudentMixture.fit(result.draws[:, None])
        result.draws, result.diverging = (spaced(x, task.num_draws) for x in (result.draws, result.diverging))
        result.diagnostics["ess"].clamp_max_(task.num_draws)
        if len(rows := indices(~result.passed & ~(result.diagnostics["divergences"] > 0))):
            weighed = _weigh(task.select(rows), fit.select(rows), 4)
            result.overwrite(rows, weighed, weighed.passed)
        return result


@dataclass
class RunChains:
    """Many short chains, started in all the modes that are known: HMC, or Metropolis without `gradients`."""

    gradients: bool
    searches = True

    def __post_init__(self) -> None:
        self.description = "Sampling with HMC" if self.gradients else "Sampling with Metropolis"

    def applies(self, task: Task, last: Result) -> Tensor | bool:
        target = task.target
        if self.gradients or not target.is_differentiable:
            return self.gradients == target.is_differentiable
        # Jumps in a density stall HMC without divergences. Where it diverged, Metropolis would miss the
        # same narrow region, only silently.
        if target.dim > FEW_DIMENSIONS or is_slow(target) or not last.draws.shape[1]:
            return False
        spread = last.draws.amax(1) - last.draws.amin(1)
        return (last.diagnostics["divergences"] == 0) & (spread < VAST_SD).all(1)

    def run(self, task: Task, last: Result) -> Result:
        work = task.budget.work
        if math.isinf(work):
            work = default_work(task.target) / (1 if self.gradients == task.target.is_differentiable else 4)
        kernel = HMC() if self.gradients else Metropolis()
        starts = self._starts(task, last, chains_in_superchain(task.target))
        result = run_chains(kernel, task.target, starts, task.num_draws, task.warmup_steps, work)
        assert result.starts is not None
        result.starts = spaced(result.starts, SUPERCHAINS * HANDED_ON)
        return result

    def _starts(self, task: Task, last: Result, members: int) -> Tensor:
        """Where no search came first, the chains do its job."""
        target, starts = task.target, _dispersed(task.target, members)
        guided = None if task.start is None else task.start.sample(starts[0, ..., 0].numel()).view_as(starts)
        if guided is not None:
            # In many dimensions even a good guide has poor weights, so these say nothing about modes.
            is_trusted = ~task.suspect & (target.dim > FEW_DIMENSIONS)
            starts = guided.where(is_trusted[:, None, None, None], starts.to(guided))
            starts[:, :2] = guided[:, :2]
        if last.starts is not None:
            found = last.starts.unflatten(1, (SUPERCHAINS, -1))[:, :, :members].clone()
            found[:, 0, -1] = starts[:, 0, 0]
            # A search that had no slopes to follow leaves points that are worse than any.
            new, old = (target(z.flatten(1, 2)).median(1).values for z in (found, starts))
            is_sound = (new > old - 10 * target.dim)[:, None] & ~is_artefact(target, found[:, :, 0])
            is_sound &= ~is_deep_in_funnel(target, found.flatten(1, 2)).view(found.shape[:3]).any(2)
            starts = found.where(is_sound[..., None, None], starts)
        return starts


def default_work(target: LogDensity) -> float:
    """What chains may spend on one data set: 20 counted seconds, or more for a dear model."""
    return max(20.0, 3000 * target.cost(16 * len(target)) / len(target))


def _weigh(task: Task, mixture: StudentMixture, rounds: int) -> Result:
    mixture = adapt(task.target, mixture, rounds) if rounds else mixture
    return importance_sample(task.target, mixture.defensive(), task.num_draws, CRITERIA.min_fit_efficiency)


def _weigh_modes(task: Task, modes: Modes) -> Result:
    result = _weigh(task, modes.fits, 4)
    result.require(~modes.crowded, "there are more than {} modes", CRITERIA.max_modes)
    result.starts = modes.fits.sample_by_turns(SUPERCHAINS, HANDED_ON).flatten(1, 2)
    return result


def _dispersed(target: LogDensity, members: int) -> Tensor:
    """Starts `(B, SUPERCHAINS, members, d)`. Each superchain has the best of its own few wide points."""
    pool, log_p = candidates(target, SUPERCHAINS * members * 4)
    best = log_p.unflatten(1, (SUPERCHAINS, -1)).topk(members).indices
    best = best + 4 * members * torch.arange(SUPERCHAINS, device=best.device)[:, None]
    z = take(pool, best.flatten(1))
    is_sound = without_artefacts(target, z, torch.zeros_like(z[..., 0])).isfinite()
    return z.where(is_sound[..., None], torch.randn_like(z)).unflatten(1, (SUPERCHAINS, -1))
