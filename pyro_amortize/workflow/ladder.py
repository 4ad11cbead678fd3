"""The ladder: each data set gets the cheapest method whose checks it passes.

It follows Li et al. (2024), "Amortized Bayesian workflow", https://arxiv.org/abs/2409.04332.
"""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from pyro_amortize.base import CRITERIA, Approximation, Budget, LogDensity, Result
from pyro_amortize.progress import progress_bar
from pyro_amortize.samplers.precision import require_precision
from pyro_amortize.samplers.raw import judge_raw
from pyro_amortize.samplers.tensors import chunks, indices, take
from pyro_amortize.samplers.work import Meter, Metered, OutOfTimeError, is_slow
from pyro_amortize.workflow.stages import (
    FEW_DIMENSIONS,
    AdaptGuide,
    FitGroups,
    PilotChains,
    RunChains,
    SearchModes,
    Stage,
    Task,
    WeighGuide,
)

STAGES: tuple[Stage, ...] = (
    WeighGuide(),
    AdaptGuide(),
    FitGroups(),
    SearchModes(),
    PilotChains(),
    RunChains(gradients=True),
    FitGroups(after_chains=True),
    RunChains(gradients=False),
    SearchModes(after_chains=True),
)
_DEFAULT_BUDGET = Budget()


@torch.no_grad()
def run_ladder(
    target: LogDensity,
    start: Approximation | None,
    suspect: Tensor | None,
    num_draws: int,
    *,
    warmup_steps: int | None = None,
    budget: Budget = _DEFAULT_BUDGET,
    stages: Sequence[Stage] = STAGES,
) -> Result:
    """Checked draws from each posterior. Each stage takes, together, the data sets that are still open.

    Args:
        target: The posteriors.
        start: A guide's answers, or None to do without.
        suspect: `(B,)` booleans, true for data sets that may not pass without a search for modes.
        num_draws: The number of draws to return for each data set.
        warmup_steps: The chains' adaptation steps.
        budget: Its work limits the chains' further attempts. At its deadline the data sets with no answer yet
            get the highest points so far, and fail.
        stages: The rungs, in order.
    """
    _require_sizes(len(target), num_draws, warmup_steps)
    if suspect is None or start is None:
        suspect = torch.full(
            (len(target),), start is None, device=None if suspect is None else suspect.device
        )
    with progress_bar("Sampling") as bar:
        meter = Meter(len(target), budget, lambda: bar.update(0))
        metered = Metered(target, meter, torch.arange(len(target), device="cpu"))
        announce = partial(bar.set_description_str, refresh=False)
        task = Task(metered, start, suspect, num_draws, warmup_steps, budget, announce)
        result, is_open = _blank(target, suspect), torch.ones_like(suspect)
        try:
            for stage in stages:
                if not is_open.any():
                    break
                announce(stage.description)
                chosen = indices(is_open & stage.applies(task, result) & (stage.searches | ~suspect))
                size = max(num_draws, 8192) * target.dim if stage.searches else 1
                for rows in chunks(chosen, size):
                    is_all = len(rows) == len(target)
                    new = stage.run(*((task, result) if is_all else (task.select(rows), result.select(rows))))
                    result = _merged(result, rows, new)
                    is_open[rows] = ~new.passed | (not stage.searches and _is_doubtful(target, new))
        except OutOfTimeError:
            result = _cut_short(result, meter, num_draws)
    result.work, result.starts = meter.work.to(result.draws), None
    require_precision(target, result)
    return result


@torch.no_grad()
def check_raw(
    target: LogDensity,
    start: Approximation,
    suspect: Tensor | None,
    num_draws: int,
    *,
    warmup_steps: int | None = None,
    budget: Budget = _DEFAULT_BUDGET,
    compared: int = 2000,
) -> Result:
    """The guide's own draws, which pass if `compared` of them have the moments of the ladder's answer."""
    _require_sizes(len(target), num_draws, warmup_steps)
    reference = run_ladder(target, start, suspect, compared, warmup_steps=warmup_steps, budget=budget)
    return judge_raw(start.sample(max(num_draws, compared)), reference, num_draws)


def _require_sizes(batch: int, num_draws: int, warmup_steps: int | None) -> None:
    if batch < 1:
        raise ValueError("There must be at least one data set.")
    if num_draws < 1:
        raise ValueError(f"The number of draws must be at least 1, not {num_draws}.")
    if warmup_steps is not None and warmup_steps < 0:
        raise ValueError(f"warmup_steps must be at least 0, not {warmup_steps}.")


def _blank(target: LogDensity, like: Tensor) -> Result:
    """No draws yet, since only a stage can tell their type."""
    result = Result.of(torch.empty(len(target), 0, target.dim, device=like.device), "none", "none")
    result.passed.fill_(False)
    return result


def _merged(old: Result, rows: Tensor, new: Result) -> Result:
    """`old` with the better answer in each of these rows."""
    if not old.draws.shape[1]:
        if len(rows) == len(old.draws):
            return new
        old = Result.of(new.draws.new_full((len(old.draws), *new.draws.shape[1:]), math.nan), "none", "none")
        old.passed.fill_(False)
    # Divergences show a narrow region that weights cannot have covered. Of failures, HMC's tells most.
    has_chains, diverged = ~old.diagnostics["r_hat"][rows].isnan(), new.diagnostics["divergences"] > 0
    is_fuller = ~new.diagnostics["divergences"].isnan() | ~has_chains
    old.overwrite(rows, new, new.passed | diverged | (~old.passed[rows] & is_fuller))
    return old


def _is_doubtful(target: LogDensity, result: Result) -> Tensor:
    """A pass of low efficiency may have missed a tail by luck, so the later stages get a say."""
    is_low = result.diagnostics["efficiency"] < CRITERIA.doubtful_efficiency
    return is_low & (bool(is_low.any()) and target.dim <= FEW_DIMENSIONS and not is_slow(target))


def _cut_short(result: Result, meter: Meter, num_draws: int) -> Result:
    """The highest points so far stand in for the draws of those that neither passed nor had chains."""
    assert meter.highest is not None
    points, heights = meter.highest
    draws = take(points, torch.multinomial(heights.isfinite() + 1e-20, num_draws, replacement=True))
    spread = (draws - draws.mean(1, keepdim=True)).square().mean(1, keepdim=True).sqrt()
    rough = Result.of(draws + (1e-3 + spread) * torch.randn_like(draws), "none", "none")
    rough.require(~rough.passed, "the time ran out")
    return _merged(result, torch.arange(len(draws), device=draws.device), rough)
