"""Importance sampling with resampling, which draws more only where the weights are poor."""

import math

import torch
from torch import Generator, Tensor

from pyro_amortize.criteria import CRITERIA
from pyro_amortize.randomness import uniform_like
from pyro_amortize.samplers.checks import check
from pyro_amortize.samplers.interfaces import Approximation
from pyro_amortize.samplers.pareto import psis
from pyro_amortize.samplers.result import Result
from pyro_amortize.samplers.target import Target
from pyro_amortize.samplers.tensors import chunks, indices, nonfinite_to_neg_inf

_WANTED_SHARE = 0.5  # of the first batch of proposals, which the effective number should reach
_UNSEEN_NATS = 2.0  # by which a weight must exceed all that count to show a region that they missed


def importance_sample(
    target: Target,
    proposal: Approximation,
    num_draws: int,
    source: str,
    witnesses: Tensor | None = None,
    **known: Tensor,
) -> Result:
    """Weigh proposals by `w = p / q`, smooth the weights, and resample `num_draws` of them.

    The proposals are doubled until their effective number, `1 / sum(w^2)`, is large enough, or there is no
    hope of a pass.

    Args:
        source: What `Result.proposal` calls the proposal: "guide" or "fit".
        witnesses: `(B, k)`, the log weights of posterior draws that owe nothing to the proposal. Weights
            cannot show a tail or a mode that the proposal never reaches, and these can.
        known: Further statistics for `check`.
    """
    first = max(num_draws, CRITERIA.min_proposals)
    most = max(first, 4000) if target.is_slow else max(4 * first, 16000)
    needed = max(CRITERIA.min_ess, CRITERIA.min_ess_share * num_draws)
    least = max(needed / most, CRITERIA.min_fit_efficiency * (source == "fit"))

    def weigh(rows: Tensor, count: int) -> tuple[Tensor, Tensor]:
        is_all = len(rows) == len(target)
        z, log_q = (proposal if is_all else proposal.select(rows)).sample_and_log_prob(target.rng, count)
        return z, nonfinite_to_neg_inf((target if is_all else target.select(rows))(z) - log_q)

    def settle(rows: Tensor, z: Tensor, log_weights: Tensor) -> Result:
        (draws, found), count = resample(target.rng, z, log_weights, num_draws), z.shape[1]
        found |= {name: value[rows] for name, value in known.items()}
        heaviest = found.pop("heaviest")
        if witnesses is not None:
            found["unseen_share"] = unseen_share(witnesses[rows], heaviest)
        result, efficiency = check(draws, "importance", source, found), found["efficiency"]
        # A small sample from a poor proposal may not have met its largest weights yet.
        unsure = (efficiency < CRITERIA.min_fit_efficiency) | (efficiency * count < _WANTED_SHARE * first)
        if extra := min(count, most - count):
            again = (
                (unsure | ~result.passed)
                & (efficiency >= least)
                & ~result.has_failed("tail", "many_modes", "other_mode")
            )
            for places in chunks(indices(again), (count + extra) * z.shape[2]):
                more, more_weights = weigh(rows[places], extra)
                pooled = torch.cat([z[places], more], 1), torch.cat([log_weights[places], more_weights], 1)
                result.overwrite(places, settle(rows[places], *pooled))
        return result

    parts = chunks(torch.arange(len(target)), 16 * first)
    return Result.concatenate([settle(rows, *weigh(rows, first)) for rows in parts])


def unseen_share(witnesses: Tensor, heaviest: Tensor) -> Tensor:
    """The share of the log weights `(B, k)` that are far above the `heaviest (B,)` of a sample."""
    return (witnesses > heaviest[:, None] + _UNSEEN_NATS).to(witnesses.dtype).mean(1)


def systematic_counts(rng: Generator, weights: Tensor, num_draws: int) -> Tensor:
    """How often each proposal is kept: `num_draws * weight`, rounded at random (Kitagawa 1996)."""
    total = weights.cumsum(-1, dtype=torch.float64)
    total = total.mul_(num_draws / total[:, -1:])
    total[:, -1] = num_draws
    edges = total.add_(uniform_like(rng, total[:, :1])).long().clamp_max_(num_draws)
    return edges.diff(prepend=torch.zeros_like(edges[:, :1]))


def resample(
    rng: Generator, z: Tensor, log_weights: Tensor, num_draws: int
) -> tuple[Tensor, dict[str, Tensor]]:
    batch, count, dim = z.shape
    smoothed, pareto_k = psis(log_weights)
    heaviest = smoothed.amax(1) + (log_weights - smoothed).nanmedian(1).values  # smoothed, in the raw scale
    weights = smoothed.exp_()
    counts = systematic_counts(rng, weights, num_draws)
    kept = torch.repeat_interleave(counts.flatten(), output_size=batch * num_draws)
    draws = z.reshape(-1, dim).index_select(0, kept).view(batch, num_draws, dim)

    # The evidence uses the raw weights, whose mean is unbiased.
    largest = log_weights.amax(-1)
    raw = (log_weights - largest[:, None]).exp_()
    mean = raw.mean(-1)
    log_evidence = mean.log() + largest
    variance = (raw.square_().mean(-1) / mean.square() - 1).clamp_min(0) / count
    possible = largest > -math.inf
    return draws, {
        "log_p": largest[:, None],
        "heaviest": heaviest,
        "proposals": torch.full_like(largest, count),
        "ess": possible * num_draws**2 / counts.square().sum(-1).to(z.dtype),
        "pareto_k": pareto_k,
        "efficiency": possible / (count * weights.square().sum(-1)),
        "log_evidence": log_evidence,
        "log_evidence_se": variance.sqrt() + torch.finfo(z.dtype).eps * (1 + log_evidence.abs()),
    }
