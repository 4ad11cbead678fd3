"""Gradient whitening: training its estimator, and judging it against the moments on held-out simulations."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from pyro_amortize.guides.conditioned import Conditioned
from pyro_amortize.guides.encoder import Inputs
from pyro_amortize.guides.factors import Corrector
from pyro_amortize.guides.frames import Frame, heavy_noise, mixture_log_prob
from pyro_amortize.guides.network import Network
from pyro_amortize.program.program import Program
from pyro_amortize.refinement import GaussianFit
from pyro_amortize.simulation.joint import Simulated

PROPOSALS, TARGETS, TAIL_SHARE = 31, 8, 0.2
WORST_LOSS = 30.0  # nats that one simulation can cost a guide: a missed mode counts, but not without limit
ASSESSED_DRAWS = 64
MISSED_BY = 6.0  # nats by which the true parameters outweigh all the guide's draws together


def corrector_examples(
    network: Network, corrector: Corrector, program: Program, simulated: Simulated
) -> Inputs:
    """The Gaussian fit to each simulation, and posterior draws whitened by it."""
    fit, head, z = _fit(network, program, simulated)
    frame = Frame(fit.loc, fit.scale, head.context, corrector.estimator)
    if not network.local and z.shape[1] == 1:
        z = _more_draws(program, simulated, frame)
    examples = {"description": corrector.describe(fit), "context": head.context, "residual": frame.whiten(z)}
    usable = torch.stack([value.flatten(1).isfinite().all(1) for value in examples.values()]).all(0)
    return {name: value[usable] for name, value in examples.items()}


def whitening_gain(network: Network, program: Program, held_out: list[Simulated]) -> float:
    """How much likelier the true parameters are in the Gaussian fit's frame than in the head's, in nats."""
    gains = []
    for simulated in held_out:
        fit, head, z = _fit(network, program, simulated)
        fitted = Frame(fit.loc, fit.scale, head.context, head.estimator)
        gains.append((fitted.student_log_prob(z) - head.student_log_prob(z)).flatten())
    return _capped_mean(gains)


def corrector_gain(network: Network, program: Program, held_out: list[Simulated]) -> float:
    """The same for the guide with its corrector and without. Efficiency cannot see a missing mode."""
    gains = []
    for simulated in held_out:
        sides = [Conditioned(network, program, simulated.data, correct=correct) for correct in (True, False)]
        corrected, plain = (q.log_prob(q.all_rows, simulated.z) for q in sides)
        gains.append((corrected - plain).flatten())
    return _capped_mean(gains)


@dataclass(frozen=True)
class Assessment:
    efficiency: float  # the median over simulations, of the guide's own draws
    missed: float  # the share of simulations whose true parameters lie where the guide has no mass


def assess(network: Network, program: Program, held_out: list[Simulated]) -> Assessment:
    efficiencies, misses = [], []
    for simulated in held_out:
        q = Conditioned(network, program, simulated.data)
        z, log_q = q.draw_weighted(q.all_rows, ASSESSED_DRAWS)
        truth = simulated.z[:, :1]
        log_joint = program.log_joint(simulated.data, torch.cat([truth, z], 1))
        weights = (log_joint[:, 1:] - log_q).nan_to_num(-math.inf, -math.inf, -math.inf)
        total = weights.logsumexp(1)
        efficiencies.append((2 * total - (2 * weights).logsumexp(1)).exp().nan_to_num(0) / ASSESSED_DRAWS)
        misses.append(log_joint[:, 0] - q.log_prob(q.all_rows, truth)[:, 0] > total + MISSED_BY)
    return Assessment(float(torch.cat(efficiencies).median()), float(torch.cat(misses).double().mean()))


def _fit(network: Network, program: Program, simulated: Simulated) -> tuple[GaussianFit, Frame, Tensor]:
    q = Conditioned(network, program, simulated.data, correct=False)
    if not network.local:
        return q.fit_globally(), q.head, simulated.z
    z = simulated.z[:, :1]
    head = q.local_head(q.all_rows, z)
    return q.fit_locally(q.all_rows, z, head), head, network.local_part(z)


def _more_draws(program: Program, simulated: Simulated, frame: Frame) -> Tensor:
    """Resample among proposals and the true parameters, which keeps each draw exact (Andrieu et al. 2010)."""
    noise = heavy_noise(frame.estimator.base_noise(frame.context, PROPOSALS), TAIL_SHARE)[0]
    z = torch.cat([simulated.z, frame.colour(noise)], 1)
    log_weights = program.log_joint(simulated.data, z) - mixture_log_prob(frame.whiten(z), TAIL_SHARE)
    log_weights = log_weights.nan_to_num(-1e30, -1e30, -1e30)
    picks = torch.multinomial(log_weights.softmax(1), TARGETS, replacement=True)
    return z.gather(1, picks[..., None].expand(-1, -1, z.shape[2]))


def _capped_mean(gains: list[Tensor]) -> float:
    return float(torch.cat(gains).nan_to_num(-WORST_LOSS).clamp(-WORST_LOSS, WORST_LOSS).mean())
