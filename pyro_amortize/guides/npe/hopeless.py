"""Ending a fit early, where no guide's importance weights could pass."""

import math

import torch

from pyro_amortize.density.joint import JointDensity
from pyro_amortize.guides import assessment
from pyro_amortize.guides.amortizer import Amortizer, Conditioned
from pyro_amortize.guides.npe.normal_fits import can_use_gradients, untrained_laplace
from pyro_amortize.guides.npe.training import Training
from pyro_amortize.program.layout import Layout
from pyro_amortize.samplers.adaptation import LARGE_DIM

MAX_TRIED_LATENTS, MAX_TRIED_ELEMENTS = 1024, 2**14
MAX_SPREAD = 15.0  # the sd of the log weights. A pass needs under 2, and that is 50 times less variance.
SIMULATIONS, DRAWS = 8, 16


def is_too_large_to_try(layout: Layout) -> bool:
    """Whether the trial of `is_hopeless` would take minutes."""
    return layout.global_size > MAX_TRIED_LATENTS or layout.elements > MAX_TRIED_ELEMENTS


def is_hopeless(training: Training, gradients: bool | str, steps: int) -> bool:
    """Train a large model's guide for so many `steps`, and weigh its draws, also after a Laplace fit.

    The errors of independent coordinates add up in the log weights. A user who sets the steps gets them all.
    """
    fit, options, size = training.fit, training.fit.options, training.fit.program.example.layout.size
    is_weighed = training.regime.is_refined and training.base.main.estimator.has_cheap_density
    if size < LARGE_DIM or options.asks_for_network or training.is_resumed or not is_weighed:
        return False
    training.train(training.base, "moments", steps, options.budget.share(0.3))
    spread = _spread(training, training.base)
    if spread > MAX_SPREAD and gradients and can_use_gradients(training, "auto"):
        spread = min(spread, _spread(training, untrained_laplace(training, 1)))
    if spread > MAX_SPREAD:
        fit.report.ended_early = (
            f"on {size:,} latent values the guide's log importance weights have an sd of {spread:,.0f}, and "
            "a pass needs under 2"
        )
    return spread > MAX_SPREAD


def _spread(training: Training, amortizer: Amortizer[Conditioned]) -> float:
    spreads = []
    for part in assessment.held_out(training.fit.program, training.source, SIMULATIONS)[:SIMULATIONS]:
        joint = JointDensity(training.fit.program, part.data, compile=False)
        z, log_q = amortizer(joint).q.sample_and_log_prob(training.fit.rng, DRAWS)
        spreads.append((joint(z) - log_q).std(1).nan_to_num(math.inf, math.inf))
    return float(torch.cat(spreads).median())
