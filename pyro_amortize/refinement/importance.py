"""Importance sampling with resampling, drawing more only where the weights are poor."""

import math

import torch
from torch import Tensor

from .pareto import psis
from .problem import (
    LEAST_ESS,
    Checked,
    Target,
    WeightedDraw,
    answer,
    chunks,
    concatenate,
    density,
    indices,
    or_impossible,
    overwrite,
)

_MOST_PARETO_K = 0.7
# Below this efficiency the weights must also have a finite variance, that is, k-hat at most 0.5.
_FAIR_EFFICIENCY = 0.5
_LEAST_PROPOSALS = 1000
# More proposals are drawn until their effective number is this share of the first batch.
_WANTED_SHARE = 0.6


def importance_sample(
    target: Target, draw: WeightedDraw, rows: Tensor, num_draws: int, least_efficiency: float = 0.0
) -> Checked:
    """Weigh `draw`'s proposals by `w = p / q`, smooth the weights, and resample `num_draws` of them.

    A data set passes if k-hat is at most 0.7 (0.5 below 50% efficiency) and the weights' effective number,
    `1 / sum(w^2)`, is at least 400, a tenth of `num_draws`, and `least_efficiency` times the proposals.
    """
    first = max(num_draws, _LEAST_PROPOSALS)
    most = max(first, 4000) if target.slow else max(4 * first, 16000)
    needed = max(LEAST_ESS, num_draws / 10)

    def settle(rows: Tensor, z: Tensor, log_weights: Tensor) -> Checked:
        count = z.shape[1]
        result = _resample(z, log_weights, num_draws)
        efficiency = result.figures["efficiency"]
        light = result.figures["pareto_k"] <= torch.where(efficiency < _FAIR_EFFICIENCY, 0.5, _MOST_PARETO_K)
        result.passed = light & (efficiency >= max(needed / count, least_efficiency))
        # A small sample from a poor proposal may not have met its largest weights yet.
        poor = ~light | (efficiency * count < _WANTED_SHARE * first) | (efficiency < _FAIR_EFFICIENCY / 2)
        hopeful = efficiency >= max(needed / most, least_efficiency)
        extra = min(3 * count, most - count)
        if extra:
            for places in chunks(indices(poor & hopeful), (count + extra) * z.shape[2]):
                more, more_weights = weigh(target, draw, rows[places], extra)
                pooled = torch.cat([z[places], more], 1), torch.cat([log_weights[places], more_weights], 1)
                overwrite(result, places, settle(rows[places], *pooled))
        return result

    return concatenate([settle(part, *weigh(target, draw, part, first)) for part in chunks(rows, 16 * first)])


def weigh(target: Target, draw: WeightedDraw, rows: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Proposals and their raw log weights."""
    z, log_q = draw(rows, count)
    return z, or_impossible(density(target, z, rows) - log_q)


def systematic_counts(weights: Tensor, num_draws: int) -> Tensor:
    """How often each proposal is kept: `num_draws * weight`, rounded at random (Kitagawa 1996)."""
    total = weights.cumsum(-1, dtype=torch.float64)
    total = total / total[:, -1:]
    edges = total.mul_(num_draws).add_(torch.rand_like(total[:, :1])).long().clamp_max_(num_draws)
    return edges.diff(prepend=torch.zeros_like(edges[:, :1]))


def _resample(z: Tensor, log_weights: Tensor, num_draws: int) -> Checked:
    batch, count, dim = z.shape
    smoothed, pareto_k = psis(log_weights)
    weights = smoothed.exp_()
    counts = systematic_counts(weights, num_draws)
    kept = torch.repeat_interleave(counts.flatten(), output_size=batch * num_draws)
    draws = z.reshape(-1, dim).index_select(0, kept).view(batch, num_draws, dim)

    # The evidence uses the raw weights, whose mean is unbiased.
    largest = log_weights.amax(-1)
    raw = (log_weights - largest[:, None]).exp_()
    mean = raw.mean(-1)
    log_evidence = mean.log() + largest
    variance = (raw.square_().mean(-1) / mean.square() - 1).clamp_min(0) / count
    rounding = torch.finfo(z.dtype).eps * (1 + log_evidence.abs())
    possible = largest > -math.inf
    figures = {
        "ess": possible * num_draws**2 / counts.square().sum(-1).to(z.dtype),
        "pareto_k": pareto_k,
        "efficiency": possible / (count * weights.square().sum(-1)),
        "log_evidence": log_evidence,
        "log_evidence_se": variance.sqrt() + rounding,
    }
    return answer(draws, "importance", torch.zeros_like(possible), figures)
