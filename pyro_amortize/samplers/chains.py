"""Running many short Markov chains until they pass."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from pyro_amortize.base import CRITERIA, LogDensity, Result
from pyro_amortize.samplers.adaptation import SUPERCHAINS, WARMUP_STEPS, Chains, learn, tune, warm_up
from pyro_amortize.samplers.convergence import chain_ess, diagnose
from pyro_amortize.samplers.kernels import Kernel, State
from pyro_amortize.samplers.tensors import indices, spaced
from pyro_amortize.samplers.work import OutOfTimeError, is_slow, point_cost

_FIRST_DRAWS = 2048  # over all of a data set's chains
_MAX_VALUES = 2**26  # that an attempt keeps; beyond, it is thinned


def chains_in_superchain(target: LogDensity) -> int:
    """As many as make the points of a call cost about as much as the call itself."""
    if is_slow(target):
        return 2
    each = len(target) * SUPERCHAINS * (point_cost(target) + 3e-8 * target.dim)
    return 2 ** min(max(round(math.log2(target.cost(len(target)) / each / 2 + 1e-9)), 2), 4)


def run_chains(
    kernel: Kernel, target: LogDensity, starts: Tensor, num_draws: int, warmup_steps: int | None, work: float
) -> Result:
    """Sample from `starts (B, SUPERCHAINS, chains, d)`. Starts in modes that do not mix give a failure.

    A data set passes if nested R-hat, the effective sample size and the share of divergent transitions meet
    `Criteria`. Those that fail are tuned again on their draws, with shorter steps if they diverged, and run
    for longer. That ends when they stop improving, or would take more than `work` for one data set.

    Chains that never enter a funnel's neck agree with each other, and a handful of divergences is the only
    sign. So an attempt with any divergence passes only if its shorter steps found no wider posterior than the
    attempt before it.
    """
    count, steps = starts.shape[1] * starts.shape[2], WARMUP_STEPS if warmup_steps is None else warmup_steps
    length = max(math.ceil(max(num_draws, _FIRST_DRAWS // (1 + is_slow(target))) / count), 16)
    chains = warm_up(Chains.start(kernel, target, starts.flatten(1, 2), 6 * (steps + length)), steps)
    rows = torch.arange(len(target), device=starts.device)
    acceptance = starts.new_full((len(rows), 1), kernel.acceptance)
    last_r_hat = starts.new_full((len(rows),), math.inf)
    result, last_sd, spent, max_steps = None, torch.zeros_like(starts[:, 0, 0]), 0.0, 32
    try:
        while True:
            num_steps = chains.num_steps(max_steps)
            chains, attempt, window, sd, length = _attempt(
                chains, num_steps, length, num_draws, last_sd, work > 0
            )
            if result is None:
                result, length_before = attempt, steps
            else:
                result.overwrite(rows, attempt)
            spent += (length + length_before) * num_steps * chains.density.cost(len(rows) * count) / len(rows)
            r_hat, diverged = attempt.diagnostics["r_hat"], attempt.diagnostics["divergences"][:, None] > 0
            stuck = (r_hat > 1.1) & (r_hat - 1 > 0.7 * (last_r_hat - 1)) | r_hat.isinf()
            if not len(again := indices(~attempt.passed & ~stuck & (acceptance[:, 0] < 0.995))):
                break
            chains, rows, last_sd, last_r_hat = chains.select(again), rows[again], sd[again], r_hat[again]
            acceptance = acceptance.where(~diverged, 1 - (1 - acceptance) / 3)[again]
            length, length_before = length * (2 if (last_r_hat > CRITERIA.max_r_hat).any() else 1), 12
            max_steps = min(2 * max_steps, 256)
            ahead = (length + length_before) * chains.num_steps(max_steps)
            if spent + ahead * chains.density.cost(len(rows) * count) / len(rows) > work:
                for row in rows.tolist():
                    result.reason[row] += ", and the budget is spent"
                break
            chains.density.expect(round(ahead), len(rows) * count, kernel.uses_gradient)
            chains = learn(chains, [State(*(part[again] for part in state)) for state in window], True)
            chains = replace(
                chains, step_size=chains.step_size.where(~diverged[again], 0.7 * chains.step_size)
            )
            chains = tune(chains, length_before, acceptance, max_steps)[0]
    except OutOfTimeError:
        if result is None:
            raise
    return result


def _attempt(
    chains: Chains, num_steps: float, length: int, num_draws: int, last_sd: Tensor, extend: bool
) -> tuple[Chains, Result, list[State], Tensor, int]:
    """Sample with the tuning fixed, and go on for a while if that is all that most data sets lack."""
    thinning = math.ceil(3 * length * chains.state.z.numel() / _MAX_VALUES)
    thinning = min(thinning, max(1, length * chains.state.z.shape[1] // max(num_draws, _FIRST_DRAWS)))
    draws: list[Tensor] = []
    window, flags, total = [], [], 0
    for size in (length, length // 2, length // 2, length):
        points = []
        for index in range(math.ceil(size / thinning)):
            diverged = torch.zeros_like(chains.state.log_p)
            for _ in range(thinning):
                chains, info = chains.step(num_steps, total := total + 1)
                diverged += info.diverged
            points.append(chains.state.z)
            flags.append(diverged)
            if size == length and not draws and index % math.ceil(size / thinning / 32) == 0:
                window.append(chains.state)
        u = torch.stack(points, 2)
        draws.append(chains.original(u.flatten(1, 2)).view_as(u))
        result, sd = _judge(chains, torch.cat(draws, 2), torch.stack(flags, 2), total, num_draws, last_sd)
        r_hat, divergences = result.diagnostics["r_hat"], result.diagnostics["divergences"]
        is_near = (r_hat - 1) * total < 3 * length * (CRITERIA.max_r_hat - 1)
        is_near &= ~(divergences > 0) | (last_sd[:, 0] > 0) & (r_hat > CRITERIA.max_r_hat)
        if not extend or (~result.passed & is_near).float().mean() < 0.4:
            break
    return chains, result, window, sd, total


def _judge(
    chains: Chains, draws: Tensor, diverged: Tensor, length: int, num_draws: int, last_sd: Tensor
) -> tuple[Result, Tensor]:
    """The verdict on `draws (B, C, n, d)` from `length` transitions of each chain, and their sd."""
    count, size = draws.shape[1:3]
    r_hat, ess = diagnose(draws.unflatten(1, (SUPERCHAINS, -1)))
    kept = math.ceil(num_draws / count)
    picks = size - 1 - torch.arange(kept, device=draws.device).flip(0) * size // kept
    thinned, divergences = draws[:, :, picks], diverged.sum((1, 2))
    diagnostics = {
        "ess": chain_ess(thinned).minimum(ess).amin(1).clamp_max(num_draws),
        "r_hat": r_hat.amax(1),
    }
    if chains.kernel.uses_gradient:
        diagnostics["divergences"] = divergences
    # In the order of the chains, so that every superchain has its share.
    result = Result.of(spaced(thinned.flatten(1, 2), num_draws), chains.kernel.name, "none", **diagnostics)
    so_far = spaced((diverged.flatten(1).cumsum(1).view_as(diverged))[:, :, picks].flatten(1), num_draws)
    result.diverging = so_far.diff(prepend=torch.zeros_like(so_far[:, :1])) > 0
    result.starts = draws[:, :, -1]

    log_p, share = chains.state.log_p, divergences / (count * length)
    sd = (draws - draws.mean((1, 2), keepdim=True)).square_().mean((1, 2)).sqrt()
    name, rounding = (
        str(log_p.dtype).removeprefix("torch."),
        torch.finfo(log_p.dtype).eps * log_p.abs().amin(1),
    )
    result.require(log_p.isfinite().all(1), "the density is not finite at any starting point")
    result.require(
        rounding <= CRITERIA.max_density_rounding,
        f"{name} is too coarse for a log density of {{:.3g}}",
        log_p.amax(1),
    )
    limit = CRITERIA.max_r_hat
    result.require(r_hat <= limit, "R-hat is {:.3f}, above {}", r_hat.amax(1), limit)
    limit = CRITERIA.max_divergent_share
    result.require(share <= limit, "{:.2%} of the transitions diverged, above {:.1%}", share, limit)
    limit = CRITERIA.min_ess
    result.require(ess >= limit, "the effective sample size is {:.0f}, under {:.0f}", ess.amin(1), limit)
    result.require(
        (divergences == 0)[:, None] | ((sd / last_sd).log() < CRITERIA.max_log_widening),
        "{:.0f} transitions diverged, and shorter steps may find a wider posterior",
        divergences,
    )
    # Deep in a funnel, rounding makes two coordinates equal in every chain.
    sums = result.starts.double().cumsum(1)[:, [count // 2, -1]].prod(1).sort(1).values
    result.require((sums.diff() != 0).all(1), f"{name} is too coarse to tell two coordinates apart")
    return result, sd
