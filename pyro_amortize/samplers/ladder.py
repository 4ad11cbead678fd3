"""The ladder: each data set gets the first sampler of the plan whose checks it passes.

It follows Li et al. (2024), "Amortized Bayesian workflow", https://arxiv.org/abs/2409.04332.
"""

import logging
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Generator, Tensor
from tqdm.auto import tqdm

from pyro_amortize.budget import Budget
from pyro_amortize.criteria import CRITERIA
from pyro_amortize.progress import progress_bar
from pyro_amortize.samplers.checks import judge_raw, require_precision
from pyro_amortize.samplers.interfaces import Approximation, LogDensity
from pyro_amortize.samplers.job import Job, Sampler
from pyro_amortize.samplers.markov import FEW_DIMENSIONS, RunChains
from pyro_amortize.samplers.result import Result
from pyro_amortize.samplers.target import Meter, Target
from pyro_amortize.samplers.tensors import indices
from pyro_amortize.samplers.warmup import WARMUP_STEPS
from pyro_amortize.samplers.weighing import WeighGuide, WeighHierarchy, WeighModes

MAX_SEARCH_DIMENSIONS = 40  # beyond, or with a hierarchy's funnel beyond 12, chains are quicker than modes

_UNLIMITED = Budget()
_COMPARED_DRAWS = 2000  # of a guide's own, with as many corrected ones
_EXPECTED_CALLS = 1000  # of the density by any sampler but a guide, which repay building it

logger = logging.getLogger(__name__)


def plan(target: Target, has_guide: bool) -> list[Sampler]:
    """Each sampler takes the data sets that those before it could not pass."""
    samplers: list[Sampler] = [WeighGuide()] if has_guide else []
    if _is_searchable(target):
        samplers.append(WeighModes())
    if target.is_differentiable:
        samplers += [RunChains(uses_gradient=True), WeighHierarchy()]
    if target.dim <= FEW_DIMENSIONS or not target.is_differentiable:
        samplers.append(RunChains(uses_gradient=False))
    return samplers


def _is_searchable(target: Target) -> bool:
    """Newton's method takes a gradient for each coordinate, or with none a density for each pair."""
    probes = (2 * target.dim + 1) ** (1 if target.is_differentiable else 2)
    if target.dim > MAX_SEARCH_DIMENSIONS or probes > (64 if target.is_slow else 2500):
        return False
    centring = target.geometry.centring
    return target.dim <= 12 or not (centring and centring.has_priors)


class InterruptedRun(KeyboardInterrupt):
    """Ctrl-C, with the `result` so far."""

    def __init__(self, result: Result) -> None:
        super().__init__()
        self.result = result


@torch.no_grad()
def run_ladder(
    rng: Generator,
    density: LogDensity,
    guide: Approximation | None,
    suspect: Tensor | None,
    num_draws: int,
    *,
    warmup_steps: int | None = None,
    min_acceptance: float = 0.0,
    budget: Budget = _UNLIMITED,
    first: Sequence[Sampler] = (),
    samplers: Sequence[Sampler] | None = None,
) -> Result:
    """Checked draws from each posterior. Each sampler takes, together, the data sets that are still open.

    Args:
        density: The posteriors.
        guide: A guide's answers, or None to do without.
        suspect: `(B,)` booleans, true for data sets on which the guide may lack a mode.
        num_draws: The number of draws to return for each data set.
        warmup_steps: The chains' adaptation steps.
        min_acceptance: The least rate that HMC is tuned to.
        budget: When it is spent, the open data sets keep the draws that they have, and fail.
        first: Samplers to try before the plan's.
        samplers: In place of the plan's, as for an ablation.

    Raises:
        InterruptedRun: At Ctrl-C.
    """
    _require_sizes(len(density), num_draws, warmup_steps)
    if suspect is None:
        suspect = torch.full((len(density),), guide is None)
    with progress_bar("Sampling", 1.0) as bar:
        meter, found = Meter(len(density), budget, partial(_show, bar)), None
        target, steps = Target.of(rng, density, meter), WARMUP_STEPS if warmup_steps is None else warmup_steps
        job = Job(target, guide, suspect, num_draws, steps, min_acceptance)
        with meter.until_stopped():
            if guide is None:
                density.expect(_EXPECTED_CALLS, len(density), gradient=False)
            found = _climb(
                job, [*first, *plan(target, guide is not None)] if samplers is None else samplers, None
            )
    result = job.unfinished() if found is None or found.has_failed("unfinished").all() else found
    if meter.stopped:
        result.require(result.passed & ~_is_doubtful(target, result), meter.stopped)
    # Of those that chains answered, as ArviZ expects; and of one alone, whose draws may be reweighed later.
    if len(rows := indices((result.statistic("n_steps")[:, 0] >= 0) | (result.passed & (len(density) == 1)))):
        lp = density.select(rows)(result.draws[rows])
        result.sample_stats["lp"] = result.statistic("lp").index_put((rows,), lp)
    result.work = meter.work.to(result.draws)
    require_precision(result)
    if meter.stopped == "interrupted":
        raise InterruptedRun(result)
    return result


@torch.no_grad()
def check_raw(
    rng: Generator,
    density: LogDensity,
    guide: Approximation,
    suspect: Tensor | None,
    num_draws: int,
    **options: Any,
) -> Result:
    """The guide's own draws, which pass if they have the moments of the ladder's answer."""
    _require_sizes(len(density), num_draws, None)
    try:
        reference = run_ladder(rng, density, guide, suspect, _COMPARED_DRAWS, **options)
    except InterruptedRun as interrupt:
        raise InterruptedRun(
            judge_raw(guide.sample(rng, max(num_draws, _COMPARED_DRAWS)), interrupt.result, num_draws)
        ) from None
    return judge_raw(guide.sample(rng, max(num_draws, _COMPARED_DRAWS)), reference, num_draws)


def _climb(job: Job, samplers: Sequence[Sampler], best: Result | None) -> Result | None:
    """The best answer of these samplers, given the `best` of those before them."""
    meter, everyone = job.target.meter, torch.ones_like(job.suspect)
    if not samplers or meter.stopped:
        return best
    sampler, *later = samplers
    with meter.until_stopped():
        meter.show(sampler.description, 0)
        rows, is_open = indices(everyone & sampler.applies(job, best)), everyone.clone()
        if len(rows):
            new = _attempt(sampler, job.select(rows), best and best.select(rows)).thinned(job.num_draws)
            is_open[rows] = ~new.passed | _is_doubtful(job.target, new)
            best = _better(best, rows, new, len(everyone))
        if len(rows := indices(is_open)) and (
            found := _climb(job.select(rows), later, best and best.select(rows))
        ):
            best = _better(best, rows, found, len(everyone))
    return best


def _attempt(sampler: Sampler, job: Job, last: Result | None) -> Result:
    """If the sampler's own linear algebra fails, only the data set that caused it does."""
    try:
        return sampler(job, last)
    except torch.linalg.LinAlgError as error:  # type: ignore[attr-defined]
        logger.info("%s failed.", sampler.description, exc_info=True)
        if len(job.target) == 1:
            result = job.unfinished()
            result.require(False, "numerical", str(error).partition("\n")[0])
            return result
    halves = torch.arange(len(job.target), device=job.suspect.device).tensor_split(2)
    parts = [_attempt(sampler, job.select(rows), last and last.select(rows)) for rows in halves]
    return Result.concatenate([part.thinned(job.num_draws) for part in parts])


def _better(old: Result | None, rows: Tensor, new: Result, count: int) -> Result:
    """`old` with the better answer in each of these rows."""
    if old is None:
        if len(rows) == count:
            return new
        old = Result.unfinished(new.draws.new_zeros(count, *new.draws.shape[1:]))
    # Of failures, HMC's tells most. Its divergences show a narrow region that weights cannot have covered.
    has_chains, diverged = ~old.diagnostics["r_hat"][rows].isnan(), new.diagnostics["divergences"] > 0
    is_fuller = ~new.diagnostics["divergences"].isnan() | ~has_chains
    is_fuller &= ~new.has_failed("unfinished") | old.has_failed("unfinished")[rows]
    old.overwrite(rows, new, new.passed | diverged | (~old.passed[rows] & is_fuller))
    return old


def _is_doubtful(target: Target, result: Result) -> Tensor:
    """A guide's pass of low efficiency may have missed a tail by luck, so the later samplers get a say."""
    is_low = result.diagnostics["efficiency"] < CRITERIA.doubtful_efficiency
    is_low &= result.passed.new_tensor([source == "guide" for source in result.proposal])
    return is_low & (bool(is_low.any()) and target.dim <= FEW_DIMENSIONS and not target.is_slow)


def _show(bar: tqdm, description: str | None, share: float | None) -> None:
    if description:
        bar.set_description_str(description, refresh=False)
    bar.n = bar.n if share is None else share
    bar.update(0)


def _require_sizes(batch: int, num_draws: int, warmup_steps: int | None) -> None:
    if batch < 1:
        raise ValueError("There must be at least one data set.")
    if num_draws < 1:
        raise ValueError(f"The number of draws must be at least 1, not {num_draws}.")
    if warmup_steps is not None and warmup_steps < 0:
        raise ValueError(f"warmup_steps must be at least 0, not {warmup_steps}.")
