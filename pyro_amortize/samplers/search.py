"""Importance sampling from a mixture over all the modes that scouts have found."""

import math

from torch import Tensor

from pyro_amortize.randomness import uniform_like
from pyro_amortize.samplers.importance import importance_sample
from pyro_amortize.samplers.mixture import StudentMixture, adapt
from pyro_amortize.samplers.modes import Modes
from pyro_amortize.samplers.result import Result
from pyro_amortize.samplers.target import Target
from pyro_amortize.samplers.tensors import gather_rows, indices

_UNEXPLAINED_NATS = 3.0  # by which the density at a scout exceeds all fits, if it has found something new
_FURTHER_STARTS = (8, 32, 64)  # in each round that follows up such scouts
_ADAPTATION_ROUNDS = 4


def weigh_modes(target: Target, modes: Modes, scouts: Tensor, scale: Tensor, num_draws: int) -> Result:
    """Add to `modes` until they explain all `scouts (B, n, d)` that climbing can, and weigh them.

    A scout that is then still far outside the proposal, and not in a mode without mass, fails the data set.
    """
    return _followed_up(target, modes, scouts, target(scouts), scale, num_draws, _FURTHER_STARTS)


def _followed_up(
    target: Target,
    modes: Modes,
    scouts: Tensor,
    log_p: Tensor,
    scale: Tensor,
    num_draws: int,
    counts: tuple[int, ...],
) -> Result:
    excess, matters = modes.excess(scouts, log_p)
    is_new = excess > _UNEXPLAINED_NATS + target.dim / 8
    again = is_new.any(1) & bool(counts)
    if again.any():  # with too many modes already, more would change nothing
        again &= ~modes.distinct()[1]
    parts = []
    if len(rows := indices(again)):
        own, known = target.select(rows), modes.select(rows)
        count = min(counts[0], target.affordable(0.02 / target.dim, 2, counts[0]), int(is_new.sum(1).max()))
        chosen = (is_new[rows] + uniform_like(target.rng, log_p[rows])).topk(count).indices
        more = known.joined(Modes.above(own, gather_rows(scouts[rows], chosen), scale[rows]))
        # Another round is for data sets whose scouts led to new modes, and not to long tails of the old.
        gains = (more.excess(scouts[rows], log_p[rows])[0] < excess[rows] - _UNEXPLAINED_NATS) & is_new[rows]
        further = counts[1:] if gains.any() else ()
        parts.append(
            (rows, _followed_up(own, more, scouts[rows], log_p[rows], scale[rows], num_draws, further))
        )
    if len(rows := indices(~again)):
        own = target if len(rows) == len(target) else target.select(rows)
        witnesses = log_p[rows].masked_fill(~(matters | is_new)[rows], -math.inf)
        parts.append((rows, _weighed(own, modes.select(rows), scouts[rows], witnesses, num_draws)))
    return Result.merged(parts)


def _weighed(target: Target, modes: Modes, scouts: Tensor, log_p: Tensor, num_draws: int) -> Result:
    fits, is_crowded = modes.distinct()
    proposal: StudentMixture = adapt(target, fits, _ADAPTATION_ROUNDS).defensive()
    return importance_sample(
        target, proposal, num_draws, "fit", log_p - proposal.log_prob(scouts), is_crowded=is_crowded
    )
