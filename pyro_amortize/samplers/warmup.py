"""From dispersed starts to tuned chains, with a group of them in every region that may hold mass.

As many chains as the density's cost allows start apart, and warm up together. None is given up for being low,
only for having next to no mass. Those that end furthest from each other then start the groups that sample.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from pyro_amortize.randomness import choices
from pyro_amortize.samplers.adaptation import (
    LARGE_DIM,
    MAX_STEP_SIZE,
    REFINEMENTS,
    Chains,
    adapt_metric,
    adapt_step_size,
    with_independent_proposal,
)
from pyro_amortize.samplers.integrators import State
from pyro_amortize.samplers.starts import is_artefact, is_deep_in_funnel
from pyro_amortize.samplers.target import Target
from pyro_amortize.samplers.tensors import furthest_apart, gather_rows, indices, with_rows

SUPERCHAINS = 8  # groups of chains that share a start, which nested R-hat compares
WARMUP_STEPS = 64
_APPROACH_WINDOW, _MIN_APPROACH, _MAX_APPROACH = 5, 5, 24  # its transitions, and how many such windows
_GOING_ON = 0.75  # of the data sets, at most, for it to pay that the others are set aside
_WINDOWS = ((8, 8, 8), (12, 16, 32), (16, 32, 48))  # transitions, steps in a path, and the metric's rank
_MAX_WINDOWS, _SETTLED_CHANGE = 6, 0.6  # the last is repeated while it changes some log scale by more
_LONG_PATH = 32  # steps, which make two more windows worth their cost
_LAST_WINDOW, MAX_STEPS = 8, 64
_FULL_RANK_DIM = 32  # up to here a metric of full rank costs little
_TRANSITION_SECONDS = 2e-4  # of Python's own work


def reach_typical_set(chains: Chains, steps: int) -> tuple[Chains, list[State]]:
    """Windows in which each chain has its own step size, until none that matters is still climbing."""
    chains = _replace_lost_chains(chains, [], ~chains.state.log_p.isfinite())[0]
    return _approach(chains, steps, 1) if steps else (chains, [chains.state])


def _approach(chains: Chains, steps: int, count: int) -> tuple[Chains, list[State]]:
    """From the window number `count` on. Data sets whose chains have arrived do not wait for the others."""
    dim, wanted = chains.target.dim, min(chains.kernel.acceptance, 0.7)
    before, window, num_steps = chains.state.log_p, [], chains.num_steps()
    for index in range(math.ceil(_APPROACH_WINDOW * steps / WARMUP_STEPS)):
        chains, info, _ = chains.step(num_steps, index)
        step_size = chains.step_size * (2 * (info.acceptance - wanted)).exp()
        chains = replace(chains, step_size=step_size.clamp(1e-12, MAX_STEP_SIZE))
        window.append(chains.state)
    # A chain whose steps are still too long to be accepted has not shown where it leads.
    is_waiting = (chains.state.log_p == before) & (count < _MIN_APPROACH)
    rise = (chains.state.log_p - before).nan_to_num(math.inf).masked_fill(is_waiting, math.inf)
    is_lost = _is_light(chains, window, rise)
    is_lost |= is_deep_in_funnel(chains.target, chains.original(chains.state.z))
    is_open = ((rise > 10 + 3 * math.sqrt(dim)) & ~is_lost).any(1) | (count < _MIN_APPROACH)
    rows = indices(is_open & (count < _MAX_APPROACH))
    lets_go = len(rows) <= _GOING_ON * len(is_open)
    if lets_go or count % _MIN_APPROACH == 1:
        is_lost |= is_artefact(chains.moving, chains.state.z)
    chains, window = _replace_lost_chains(chains, window, is_lost)
    chains = adapt_metric(chains, window[-3:], dim if dim <= _FULL_RANK_DIM else 0, max_widening=10.0)
    if not lets_go:
        return _approach(chains, steps, count + 1)
    if len(rows):
        others, later = _approach(chains.select(rows), steps, count + 1)
        chains = chains.with_rows(rows, others)
        window = [State(*map(partial(with_rows, rows), *pair)) for pair in zip(window, later, strict=True)]
    return chains, window


def warm_up(chains: Chains, steps: int) -> tuple[Chains, list[State]]:
    """Tune chains that have approached the posterior. Few chains need longer windows to learn as much."""
    dim, window = chains.target.dim, [chains.state]
    factor = steps / WARMUP_STEPS * min(max(math.sqrt(64 / chains.state.z.shape[1]), 1), 2.5)
    for number in range(_MAX_WINDOWS if steps else 0):
        transitions, max_steps, rank = _WINDOWS[min(number, len(_WINDOWS) - 1)]
        chains, window = adapt_step_size(
            replace(chains, max_steps=max_steps), math.ceil(factor * transitions)
        )
        chains, window = _replace_lost_chains(chains, window, _is_light(chains, window))
        before, last_steps = chains.metric.scale, replace(chains, max_steps=MAX_STEPS).num_steps()
        chains = adapt_metric(
            chains, window, dim if dim <= _FULL_RANK_DIM else rank, recentre=number != len(_WINDOWS) - 1
        )
        is_moving = (chains.metric.scale / before).log().abs().amax((1, 2)) > _SETTLED_CHANGE
        is_moving |= (last_steps[:, 0] > _LONG_PATH) & (number < len(_WINDOWS) + 1)
        # The curvature needs few draws.
        if number >= len(_WINDOWS) - 1 - (dim >= LARGE_DIM) and is_moving.float().mean() < 0.25:
            break
    return replace(chains, max_steps=MAX_STEPS), window


def grouped(chains: Chains, leaders: Tensor, steps: int) -> Chains:
    """A group of chains for each of the `leaders (B, SUPERCHAINS)`, with its start and a tuned step size."""
    members = _members(chains.target)
    chains = replace(chains, refinements=0 if chains.target.is_slow else REFINEMENTS)
    transitions = math.ceil(_LAST_WINDOW * steps / WARMUP_STEPS * (2 if members == 1 else 1))
    chains, window = adapt_step_size(chains.copied(leaders.repeat_interleave(members, 1)), transitions)
    return with_independent_proposal(chains, window, SUPERCHAINS)


def _members(target: Target) -> int:
    """More chains, as long as they cost less than the calls and Python's work that they share."""

    def seconds(members: int) -> float:
        points = len(target) * SUPERCHAINS * members
        return _TRANSITION_SECONDS + 8 * target.density.cost(points) + 2e-8 * target.dim * points

    members = 1 + target.is_slow
    while members < 16 and seconds(2 * members) < 1.4 * seconds(members):
        members *= 2
    return members


def far_apart(window: Sequence[State], count: int) -> Tensor:
    """The chains that are `furthest_apart` in place or height, and a few more that are in steepness.

    Place is measured in the sds that a chain has by itself. A spike inside a mode has that mode's place, and
    in many dimensions nearly its height.
    """
    points = torch.stack([torch.cat([state.z, state.log_p[..., None]], 2) for state in window], 2)
    means = points.mean(2)
    sd = (points - means[:, :, None]).square().mean((1, 2)).sqrt()[:, None]
    places = (means / sd.where(sd > 0, 1.0)).nan_to_num(0.0, 0.0, 0.0)
    if not (steep := 3 * count // 8) or not window[-1].gradient.any():
        return furthest_apart(places, count)
    steepness = (
        torch.stack([state.gradient for state in window]).abs().mean(0).log().nan_to_num(0.0, 0.0, 0.0)
    )
    return furthest_apart(steepness, count, furthest_apart(places, count - steep))


def _is_light(chains: Chains, window: Sequence[State], rise: Tensor | None = None) -> Tensor:
    """`(B, C)`: whether even a generous guess at the mass round a chain is far below a mean one of another.

    Mass is height times volume, and the gradients' size tells the volume. In 45 dimensions a mode with most
    of the mass can lie 50 nats below a narrow one. A chain that is still climbing gets credit for its `rise`.
    """
    dim, heights = chains.target.dim, chains.state.log_p
    if chains.kernel.uses_gradient:
        slopes = torch.stack([state.gradient * chains.metric.scale for state in window]).square().mean(0)
        slopes = slopes.nan_to_num(1e30, 1e30).clamp_min(1e-12)
        # At a peak the gradient vanishes, however narrow it is, so no volume counts as more than the usual.
        volume = -dim / 2 * slopes.mean(2).log()
        least = heights + volume.minimum(volume.median(1, keepdim=True).values)
        most, margin = heights - slopes.log().sum(2) / 2, 25 + dim / 2
    else:
        least, most, margin = heights, heights, 25 + 5 * dim
    if rise is not None:
        most = most + 4 * rise.clamp_min(0)
    is_light = ~(most > least.amax(1, keepdim=True) - margin)
    if is_light.any():  # only a true height may outweigh others
        is_false = is_artefact(chains.moving, chains.state.z)
        is_light = is_false | ~(most > least.masked_fill(is_false, -math.inf).amax(1, keepdim=True) - margin)
    return is_light


def _replace_lost_chains(chains: Chains, window: list[State], is_lost: Tensor) -> tuple[Chains, list[State]]:
    """Each lost chain, with its past, becomes a copy of another, unless all of its data set's are lost."""
    if not (is_lost := is_lost & ~is_lost.all(1, keepdim=True)).any():
        return chains, window
    donors = choices(chains.target.rng, (~is_lost).to(chains.length), is_lost.shape[1])
    sources = donors.where(is_lost, torch.arange(is_lost.shape[1], device=donors.device))
    return chains.copied(sources), [
        State(*(gather_rows(part, sources) for part in state)) for state in window
    ]
