"""Whether a guide loses mass that its weights do not show, measured on held-out simulations."""

import math

import torch
from torch import Generator, Tensor

from pyro_amortize.budget import Budget
from pyro_amortize.criteria import CRITERIA
from pyro_amortize.randomness import permutation
from pyro_amortize.samplers.interfaces import Approximation, LogDensity
from pyro_amortize.samplers.kernels import HMC, Metropolis
from pyro_amortize.samplers.ladder import run_ladder
from pyro_amortize.samplers.scouts import Scouts
from pyro_amortize.samplers.target import Target
from pyro_amortize.samplers.tensors import indices, nonfinite_to_neg_inf
from pyro_amortize.samplers.warmup import WARMUP_STEPS
from pyro_amortize.samplers.weighing import proposal_of

SCOUTS = 32  # for each simulation. What they miss in one they find in another.
_DRAWS = 256
_LOST_NATS = 4.0  # a weight of 55 times the mean is so seldom drawn that its region goes missing
_MAX_CONFIRMED, _CONFIRMING_WORK = 12, 1.0


@torch.no_grad()
def loses_mass(rng: Generator, density: LogDensity, guide: Approximation) -> bool:
    """True if the guide looks efficient for some data set, yet lacks over `max_lost_mass` of its mass.

    Scouts point out the data sets to look at, and the ladder with no guide gives their posteriors.
    """
    target, proposal = Target.of(rng, density), proposal_of(rng, guide)
    z, log_q = proposal.sample_and_log_prob(rng, _DRAWS)
    log_weights = (
        nonfinite_to_neg_inf(target(z) - log_q).sort(1).values[:, :-1]
    )  # one lucky hit would hide the loss
    total = log_weights.logsumexp(1)
    is_efficient = 2 * total - (2 * log_weights).logsumexp(1) > math.log(_DRAWS * CRITERIA.min_ess / 16000)

    def lost_share(rows: Tensor, points: Tensor) -> Tensor:
        found = target.select(rows)(points) - proposal.select(rows).log_prob(points)
        return (found > total[rows, None] - math.log(_DRAWS) + _LOST_NATS).to(z.dtype).mean(1)

    if not len(rows := indices(is_efficient)):
        return True
    kernel = HMC() if target.is_differentiable else Metropolis()
    shares = lost_share(rows, Scouts.sent(kernel, target.select(rows), None, WARMUP_STEPS, SCOUTS).points(1))
    if not len(rows := rows[shares > 0]):
        return False
    # At random, since a mode with no mass can draw as many scouts as one with much.
    most = max(min(int(3 * _CONFIRMING_WORK / (1e5 * target.point_cost)), _MAX_CONFIRMED), 1)
    rows = rows[permutation(rng, len(rows))[:most]]
    result = run_ladder(
        rng, density.select(rows), None, None, 1000, budget=Budget(_CONFIRMING_WORK + 1e5 * target.point_cost)
    )
    return bool((lost_share(rows, result.draws) > CRITERIA.max_lost_mass).any())
