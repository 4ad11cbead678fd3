"""The ladder: each data set gets the cheapest method whose checks it passes."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from .chains import EFFORTS, SUPERCHAINS, Effort, chains_in_superchain, run_chains
from .groups import retry_by_groups, suits_groups
from .importance import importance_sample
from .mixture import Mixture, adapt, fit_clouds, sample_mixture, spread_over
from .problem import Checked, Proposal, Target, answer, chunks, concatenate, indices, overwrite
from .search import affordable_starts, find_modes

# In more dimensions a fitted Student-t is seldom close enough for importance sampling.
_MOST_MIXTURE_DIM = 128
# Up to here a random walk can mix, and poor weights mean a poor guide.
_FEW_DIMENSIONS = 32
# A guide below this efficiency is so wrong that it may have missed a mode as well.
_POOR_EFFICIENCY = 0.1
# A pass below this efficiency may have missed a tail by luck, so the later rungs get a say.
_DOUBTFUL_EFFICIENCY = 1 / 3
# For Metropolis, after HMC has had its own allowance.
_WALK_SECONDS = 5.0


@torch.no_grad()
def refine(
    target: Target, proposal: Proposal, suspect: Tensor, num_draws: int, warmup_steps: int | None = None
) -> Checked:
    """Correct a guide's draws, after the workflow of Li et al. (2024, "Amortized Bayesian workflow").

    Each rung takes the data sets that have not passed yet:

    1. Importance sampling from the guide.
    2. Importance sampling from a Student-t adapted to the target, where the guide was near.
    3. In a hierarchy, rung 4 for the global coordinates alone, with a normal fit to each group given them.
    4. A search for modes from dispersed starts, and importance sampling from a mixture over them.
    5. Many short HMC or Metropolis chains, started in all those modes.

    Args:
        target: The posteriors.
        proposal: The guide's answers.
        suspect: `(B,)` booleans, true for data sets that may not pass without the search.
        num_draws: The number of draws to return for each data set.
        warmup_steps: The chains' adaptation steps.
    """
    check_sizes(len(suspect), num_draws, warmup_steps)
    rows = torch.arange(len(suspect), device=suspect.device)
    if proposal.draw_weighted is None:
        result = concatenate([_from_draws(target, proposal, part, num_draws) for part in rows.split(256)])
    else:
        result = importance_sample(target, proposal.draw_weighted, rows, num_draws)
    result.passed &= ~suspect
    unsearched = result.passed.clone()

    dim = result.draws.shape[2]
    for part in _hard_chunks(indices(~result.passed), dim, num_draws):
        cloud = proposal.draw(part, _cloud_size(dim))
        near = indices(~suspect[part] & (result.figures["efficiency"][part] >= _POOR_EFFICIENCY))
        if len(near) and dim <= _MOST_MIXTURE_DIM:
            mixture = adapt(target, part[near], fit_clouds(cloud[near, None]), 2)
            adapted = sample_mixture(target, part[near], mixture, num_draws)
            overwrite(result, part[near], adapted, adapted.passed)
            unsearched[part[near]] = adapted.passed
        left = ~result.passed[part]
        if left.any():
            # In many dimensions even a good guide has poor weights, so these say nothing about modes.
            disperse = suspect[part] | (dim <= _FEW_DIMENSIONS)
            found = _start_afresh(
                target, part[left], cloud[left], disperse[left], num_draws, warmup_steps, EFFORTS
            )
            overwrite(result, part[left], found)

    if dim <= _FEW_DIMENSIONS and not target.slow:
        doubtful = unsearched & (result.figures["efficiency"] < _DOUBTFUL_EFFICIENCY)
        for part in _hard_chunks(indices(doubtful), dim, num_draws):
            cloud = proposal.draw(part, _cloud_size(dim))
            second = _start_afresh(target, part, cloud, suspect[part], num_draws, warmup_steps, EFFORTS[:2])
            # Divergences show a narrow region that the weights cannot have covered.
            overwrite(result, part, second, second.passed | (second.figures["divergences"] > 0))
    return result


@torch.no_grad()
def explore(target: Target, start: Tensor, num_draws: int) -> Checked:
    """Sample with no guide, from `start (B, d)`, by the last three rungs of `refine` with less patience."""
    check_sizes(len(start), num_draws, None)
    dim, parts = start.shape[1], []
    for rows in _hard_chunks(torch.arange(len(start), device=start.device), dim, num_draws):
        noise = start.new_empty(len(rows), _cloud_size(dim), dim).normal_()
        cloud = start[rows, None] + noise * (1e-2 + 1e-4 * start[rows, None].abs())
        # The start itself may be the only valid point at hand.
        cloud[:, 0] = start[rows]
        disperse = torch.full_like(rows, dim <= _FEW_DIMENSIONS, dtype=torch.bool)
        parts.append(_start_afresh(target, rows, cloud, disperse, num_draws, None, EFFORTS[:2]))
    return concatenate(parts)


def check_sizes(batch: int, num_draws: int, warmup_steps: int | None) -> None:
    if batch < 1:
        raise ValueError("There must be at least one data set.")
    if num_draws < 1:
        raise ValueError(f"The number of draws must be at least 1, not {num_draws}.")
    if warmup_steps is not None and warmup_steps < 0:
        raise ValueError(f"warmup_steps must be at least 0, not {warmup_steps}.")


def _cloud_size(dim: int) -> int:
    return min(1024, 256 + 8 * dim)


def _hard_chunks(rows: Tensor, dim: int, num_draws: int) -> tuple[Tensor, ...]:
    return chunks(rows, max(num_draws, 8192) * dim)


def _from_draws(target: Target, proposal: Proposal, rows: Tensor, num_draws: int) -> Checked:
    """The first rung for a guide with no density: a Student-t fitted to its draws stands in for it."""
    cloud = proposal.draw(rows, 256)
    dim = cloud.shape[2]
    if dim > _MOST_MIXTURE_DIM:
        blank = cloud.new_full((len(rows), num_draws, dim), math.nan)
        return answer(blank, "guide", torch.zeros_like(rows, dtype=torch.bool), {})
    return sample_mixture(target, rows, fit_clouds(cloud[:, None]), num_draws)


def _start_afresh(
    target: Target,
    rows: Tensor,
    cloud: Tensor,
    disperse: Tensor,
    num_draws: int,
    warmup_steps: int | None,
    efforts: tuple[Effort, ...],
) -> Checked:
    """The rungs that use the guide's draws, `cloud`, only as starts."""
    dim = cloud.shape[2]
    if not suits_groups(target):
        return _search_then_chains(target, rows, cloud, disperse, num_draws, warmup_steps, efforts)
    result = answer(cloud.new_zeros(len(rows), num_draws, dim), "guide", torch.zeros_like(disperse), {})
    retry_by_groups(target, rows, cloud, result)
    left = indices(~result.passed)
    if len(left):
        rest = rows[left], cloud[left], disperse[left]
        overwrite(result, left, _search_then_chains(target, *rest, num_draws, warmup_steps, efforts))
    return result


def _search_then_chains(
    target: Target,
    rows: Tensor,
    cloud: Tensor,
    disperse: Tensor,
    num_draws: int,
    warmup_steps: int | None,
    efforts: tuple[Effort, ...],
) -> Checked:
    """Where the search costs too much, `disperse` says whose chains do its job."""
    dim = cloud.shape[2]
    members = chains_in_superchain(target, len(rows), dim, num_draws)
    order = torch.arange(SUPERCHAINS * members, device=rows.device) % cloud.shape[1]
    starts = cloud[:, order].unflatten(1, (SUPERCHAINS, members))
    count = affordable_starts(target, dim)
    if not count:
        wide = target.dispersed(rows, (SUPERCHAINS - 2) * members).unflatten(1, (-1, members))
        starts[disperse, 2:] = wide[disperse].to(starts.dtype)
        # These chains may still be on their way, so a high R-hat is no reason to stop.
        efforts = (replace(efforts[0], hopeless=math.inf), *efforts[1:])
        if target.slow and dim <= _FEW_DIMENSIONS:
            return _chains_as_pilot(target, rows, starts, num_draws, warmup_steps)
        return _chains(target, rows, starts, num_draws, warmup_steps, efforts)

    known = fit_clouds(cloud[:, None])
    modes, crowded = find_modes(target, rows, known, count)
    result = _weigh_modes(target, rows, modes, num_draws)
    # Where a few starts found several modes, more starts may find others.
    several = indices((modes.weight[:, :-1] > 0).sum(1) > 2)
    spread = spread_over(modes, SUPERCHAINS, members)
    if len(several) and not target.slow:
        modes, crowded[several] = find_modes(target, rows[several], known.select(several), 4 * count)
        overwrite(result, several, _weigh_modes(target, rows[several], modes, num_draws))
        spread[several] = spread_over(modes, SUPERCHAINS, members)
    result.passed &= ~crowded

    left = indices(~result.passed)
    if len(left):
        spread[:, 0, -1] = starts[:, 0, 0]
        overwrite(result, left, _chains(target, rows[left], spread[left], num_draws, warmup_steps, efforts))
    return result


def _weigh_modes(target: Target, rows: Tensor, modes: Mixture, num_draws: int) -> Checked:
    return sample_mixture(target, rows, adapt(target, rows, modes, 4), num_draws)


def _chains_as_pilot(
    target: Target, rows: Tensor, starts: Tensor, num_draws: int, warmup_steps: int | None
) -> Checked:
    """Rationed chains may be too short to pass, yet long enough to shape an importance proposal."""
    result = run_chains(target, rows, starts, max(num_draws, 512), warmup_steps, target.differentiable)
    cloud, total = result.draws, result.draws.shape[1]
    result.draws = cloud[:, torch.arange(num_draws, device=rows.device) * total // num_draws]
    result.figures["ess"].clamp_max_(num_draws)
    short = indices(~result.passed & ~(result.figures["divergences"] > 0))
    if len(short):
        weighed = _weigh_modes(target, rows[short], fit_clouds(cloud[short, None]), num_draws)
        overwrite(result, short, weighed, weighed.passed)
    return result


def _chains(
    target: Target,
    rows: Tensor,
    starts: Tensor,
    num_draws: int,
    warmup_steps: int | None,
    efforts: tuple[Effort, ...],
) -> Checked:
    result = run_chains(target, rows, starts, num_draws, warmup_steps, target.differentiable, efforts)
    if target.differentiable and not target.slow and starts.shape[3] <= _FEW_DIMENSIONS:
        # Steps in a density stall HMC without divergences. Where it diverged, Metropolis would miss the
        # same narrow region, only silently.
        stalled = indices(~result.passed & (result.figures["divergences"] == 0))
        if len(stalled):
            walked = run_chains(
                target, rows[stalled], starts[stalled], num_draws, warmup_steps, False, efforts, _WALK_SECONDS
            )
            overwrite(result, stalled, walked, walked.passed)
    return result
