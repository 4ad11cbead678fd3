"""Importance sampling with resampling, which draws more only where the weights are poor."""

import math

import torch
from torch import Tensor

from pyro_amortize.base import CRITERIA, Approximation, LogDensity, Result
from pyro_amortize.samplers.pareto import psis
from pyro_amortize.samplers.tensors import chunks, indices, or_impossible
from pyro_amortize.samplers.work import is_slow


def importance_sample(
    target: LogDensity,
    proposal: Approximation,
    num_draws: int,
    min_efficiency: float = 0.0,
    wanted_share: float = 0.5,
) -> Result:
    """Weigh proposals by `w = p / q`, smooth the weights, and resample `num_draws` of them.

    A data set passes if k-hat is within `pareto_k_limit`, and the weights' effective number, `1 / sum(w^2)`,
    is large enough for `Criteria` and at least `min_efficiency` times the proposals. Their number is doubled
    until the effective number is `wanted_share` of the first batch, or there is no hope of a pass.
    """
    first = max(num_draws, CRITERIA.min_proposals)
    most = max(first, 4000) if is_slow(target) else max(4 * first, 16000)
    needed = max(CRITERIA.min_ess, CRITERIA.min_ess_share * num_draws)

    def weigh(rows: Tensor, count: int) -> tuple[Tensor, Tensor]:
        is_all = len(rows) == len(target)
        z, log_q = (proposal if is_all else proposal.select(rows)).sample_and_log_prob(count)
        return z, or_impossible((target if is_all else target.select(rows))(z) - log_q)

    def settle(rows: Tensor, z: Tensor, log_weights: Tensor) -> Result:
        count = z.shape[1]
        result = _resample(z, log_weights, num_draws)
        efficiency, pareto_k = result.diagnostics["efficiency"], result.diagnostics["pareto_k"]
        limit, floor = pareto_k_limit(count, efficiency), max(needed / count, min_efficiency)
        result.require(pareto_k <= limit, "the weights' k-hat is {:.2f}, above {:.2f}", pareto_k, limit)
        result.require(
            efficiency >= floor, "{:.1%} of the proposals are effective, under {:.1%}", efficiency, floor
        )
        # A small sample from a poor proposal may not have met its largest weights yet.
        unsure = (efficiency < CRITERIA.min_fit_efficiency) | (efficiency * count < wanted_share * first)
        hopeful = efficiency >= max(needed / most, min_efficiency)
        if extra := min(count, most - count):
            for places in chunks(indices((unsure | ~result.passed) & hopeful), (count + extra) * z.shape[2]):
                more, more_weights = weigh(rows[places], extra)
                pooled = torch.cat([z[places], more], 1), torch.cat([log_weights[places], more_weights], 1)
                result.overwrite(places, settle(rows[places], *pooled))
        return result

    parts = chunks(torch.arange(len(target)), 16 * first)
    return Result.concatenate([settle(rows, *weigh(rows, first)) for rows in parts])


def pareto_k_limit(count: int, efficiency: Tensor) -> Tensor:
    """`min(1 - 1 / log10(count), 0.7)` (Vehtari et al. 2024). Poor weights must have a finite variance."""
    limit = min(1 - 1 / math.log10(count), CRITERIA.max_pareto_k)
    return torch.where(efficiency < CRITERIA.fair_efficiency, CRITERIA.max_poor_pareto_k, limit)


def systematic_counts(weights: Tensor, num_draws: int) -> Tensor:
    """How often each proposal is kept: `num_draws * weight`, rounded at random (Kitagawa 1996)."""
    total = weights.cumsum(-1, dtype=torch.float64)
    total = total.mul_(num_draws / total[:, -1:])
    total[:, -1] = num_draws
    edges = total.add_(torch.rand_like(total[:, :1])).long().clamp_max_(num_draws)
    return edges.diff(prepend=torch.zeros_like(edges[:, :1]))


def _resample(z: Tensor, log_weights: Tensor, num_draws: int) -> Result:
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
    possible = largest > -math.inf
    result = Result.of(
        draws,
        "importance",
        "fit",
        ess=possible * num_draws**2 / counts.square().sum(-1).to(z.dtype),
        pareto_k=pareto_k,
        efficiency=possible / (count * weights.square().sum(-1)),
        log_evidence=log_evidence,
        log_evidence_se=variance.sqrt() + torch.finfo(z.dtype).eps * (1 + log_evidence.abs()),
    )
    result.require(possible, "the density is not finite at any proposal")
    return result
