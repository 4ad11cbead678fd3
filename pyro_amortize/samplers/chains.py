"""Running many short Markov chains until they pass."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pyro_amortize.base import CRITERIA, LogDensity, Result
from pyro_amortize.samplers.adaptation import SUPERCHAINS, WARMUP_STEPS, Chains, learn, tune, warm_up
from pyro_amortize.samplers.convergence import chain_ess, diagnose
from pyro_amortize.samplers.kernels import Kernel, State
from pyro_amortize.samplers.starts import is_artefact
from pyro_amortize.samplers.tensors import indices, spaced
from pyro_amortize.samplers.work import OutOfTimeError, is_slow, point_cost

_FIRST_DRAWS = 2048  # over all of a data set's chains
_MAX_STEPS = (64, 64, 128, 128, 256, 256, 512, 512, 1024, 1024)  # of a transition, in each further attempt
_RETUNING = 10  # transitions before each of those
_UNMIXED = 1.1  # an R-hat above which they must make progress
VAST_SD = 1e4  # failing chains that spread further than this, and go on spreading, will never settle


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
    for longer. That ends when they stop improving, drift away, or would cost a data set more than `work`.

    Chains that never enter a funnel's neck agree with each other, and a handful of divergences is the only
    sign. So an attempt with any divergence passes only if its shorter steps found no wider posterior than the
    attempt before it.
    """
    count, steps = starts.shape[1] * starts.shape[2], WARMUP_STEPS if warmup_steps is None else warmup_steps
    length = max(math.ceil(max(num_draws, _FIRST_DRAWS // (1 + is_slow(target))) / count), 16)
    chains = warm_up(Chains.start(kernel, target, starts.flatten(1, 2), 6 * (steps + length)), steps)
    attempt = _attempt(chains, length, 32, num_draws, torch.zeros_like(starts[:, 0, 0]), extend=work > 0)
    result, rows = attempt.result, torch.arange(len(target), device=starts.device)
    rejection = starts.new_full((len(rows), 1), 1 - kernel.acceptance)
    last_r_hat, spent = starts.new_full((len(rows),), math.inf), _cost(chains, steps + length, 32)
    last_sd: Tensor | None = None
    with suppress(OutOfTimeError):
        for max_steps in _MAX_STEPS:
            found = attempt.result.diagnostics
            is_stuck = (found["r_hat"] > _UNMIXED) & ~(found["r_hat"] - 1 < 0.7 * (last_r_hat - 1))
            if last_sd is not None:
                is_stuck |= _note_lost(result, rows, attempt, last_sd)
            if not len(again := indices(~attempt.result.passed & ~is_stuck)):
                break
            last_sd = attempt.sd[again]
            chains, rows, last_r_hat = attempt.chains.select(again), rows[again], found["r_hat"][again]
            diverged = found["divergences"][again, None] > 0
            rejection = rejection[again] / (1 + 2 * diverged)
            chains = replace(chains, step_size=chains.step_size * (1 - 0.3 * diverged))
            # R-hat - 1 falls as one over the length, unless the chains are far from mixing.
            lack = float(last_r_hat.median() - 1) / (CRITERIA.max_r_hat - 1)
            length = max(length, math.ceil(attempt.length * (min(lack, 3) if lack < 100 else 1)))
            if (spent := spent + _cost(chains, _RETUNING + length, max_steps)) > work:
                _add_cause(result, rows, f"the budget of {work:.3g} s is spent")
                break
            calls = round((_RETUNING + length) * chains.num_steps(max_steps))
            chains.density.expect(calls, len(rows) * count, kernel.uses_gradient)
            chains = learn(
                chains, [State(*(part[again] for part in state)) for state in attempt.window], True
            )
            chains = tune(chains, _RETUNING, 1 - rejection, max_steps)[0]
            attempt = _attempt(chains, length, max_steps, num_draws, last_sd)
            spent += _cost(chains, attempt.length - length, max_steps)
            result.overwrite(rows, attempt.result)
    return result


@dataclass(frozen=True)
class _Attempt:
    """The chains after `length` transitions, their verdict, some of their states, and the sd `(B, d)`."""

    chains: Chains
    length: int
    result: Result
    window: list[State]
    sd: Tensor


def _note_lost(result: Result, rows: Tensor, attempt: _Attempt, last_sd: Tensor) -> Tensor:
    """Whether each data set's chains have gone where longer runs cannot help. Its reason then says so."""
    failed, ends = ~attempt.result.passed, attempt.result.starts
    if not failed.any() or ends is None:
        return failed
    has_drifted = ~(attempt.sd < (1.5 * last_sd).clamp_min(VAST_SD)).all(1)
    is_noisy = is_artefact(attempt.chains.target, ends).any(1) & ~has_drifted
    name = str(ends.dtype).removeprefix("torch.")
    _add_cause(result, rows[has_drifted], "the draws drift without bound")
    _add_cause(result, rows[is_noisy], f"rounding in {name} swamps the density far in a tail")
    return has_drifted | is_noisy


def _add_cause(result: Result, rows: Tensor, cause: str) -> None:
    for row in rows[~result.passed[rows]].tolist():
        result.reason[row] += f", and {cause}"


def _cost(chains: Chains, transitions: int, max_steps: int) -> float:
    """For one data set."""
    log_p = chains.state.log_p
    return transitions * chains.num_steps(max_steps) * chains.density.cost(log_p.numel()) / len(log_p)


def _attempt(
    chains: Chains, length: int, max_steps: int, num_draws: int, last_sd: Tensor, extend: bool = True
) -> _Attempt:
    """Sample with the tuning fixed, and go on for a while if that is all that many of the data sets lack."""
    num_steps, count = chains.num_steps(max_steps), chains.state.z.shape[1]
    thinning = max(1, length * count // max(num_draws, 2 * _FIRST_DRAWS))
    size, total = math.ceil(length / thinning), 0
    states, draws, flags = [], [], []
    for extension in (size, size // 2, size // 2, size):
        points = []
        for _ in range(extension):
            diverged = torch.zeros_like(chains.state.log_p)
            for _ in range(thinning):
                chains, info = chains.step(num_steps, total := total + 1)
                diverged += info.diverged
            points.append(chains.state.z)
            flags.append(diverged)
            if len(flags) <= size and len(flags) % math.ceil(size / 32) == 0:
                states.append(chains.state)
        u = torch.stack(points, 2)
        draws.append(chains.original(u.flatten(1, 2)).view_as(u))
        result, sd = _judge(chains, torch.cat(draws, 2), torch.stack(flags, 2), total, num_draws, last_sd)
        r_hat, divergences = result.diagnostics["r_hat"], result.diagnostics["divergences"]
        is_near = (r_hat - 1) * total < 3 * length * (CRITERIA.max_r_hat - 1)
        is_rare = divergences <= 2 * CRITERIA.max_divergent_share * count * total
        is_near &= ~(divergences > 0) | (is_rare & (last_sd[:, 0] > 0))
        if not extend or (~result.passed & is_near).float().mean() < 0.4:
            break
    return _Attempt(chains, total, result, states, sd)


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
    # This only words a failure of R-hat better.
    if (is_apart := r_hat > 1.5).any():
        own_ess = chain_ess(draws.reshape(-1, count // SUPERCHAINS, *draws.shape[2:]))
        is_settled = own_ess.unflatten(0, (-1, SUPERCHAINS)).median(1).values > 2 * count / SUPERCHAINS
        result.require(
            ~(is_apart & (is_settled | ~is_apart).all(1, keepdim=True)),
            "the chains settled in separate modes, with an R-hat of {:.1f}",
            r_hat.amax(1),
        )
    limit, is_smooth = CRITERIA.max_divergent_share, ~_where_diverged(draws, diverged, sd)
    result.require(
        (share <= limit)[:, None] | is_smooth,
        "{:.2%} of the transitions diverged, above {:.1%}",
        share,
        limit,
    )
    limit = CRITERIA.max_r_hat
    result.require(r_hat <= limit, "R-hat is {:.3f}, above {}", r_hat.amax(1), limit)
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


def _where_diverged(draws: Tensor, diverged: Tensor, sd: Tensor) -> Tensor:
    """`(B, d)`: the coordinates in which the divergences lie furthest off centre. There is at least one."""
    weights = diverged - diverged.mean((1, 2), keepdim=True)
    offsets = ((weights.flatten(1)[:, None] @ draws.flatten(1, 2))[:, 0] / sd).abs().nan_to_num(0.0, 0.0)
    return offsets >= 0.7 * offsets.amax(1, keepdim=True)
