"""A verdict on a guide's own draws. A low k-hat says that they can be corrected, not that they are right."""

import math

import torch
from torch import Tensor

from pyro_amortize.base import CRITERIA, Result
from pyro_amortize.samplers.mixture import StudentMixture


def judge_raw(draws: Tensor, reference: Result, num_draws: int, max_correlated_dim: int = 50) -> Result:
    """The first `num_draws` of independent `draws (B, n, d)`, which pass if they have a reference's moments.

    The reference must have passed. The diagnostics are its own, but for `ess`.
    """
    ess = reference.diagnostics["ess"]
    diagnostics = reference.diagnostics | {"ess": torch.full_like(ess, num_draws)}
    result = Result.of(draws[:, :num_draws].contiguous(), "guide", "guide", **diagnostics)
    result.failures, result.work = list(reference.failures), reference.work
    noise = (1 / draws.shape[1] + 1 / ess).sqrt()[:, None]
    means_agree, sds_agree = _compare(draws, reference.draws, noise)
    result.require(means_agree, "raw", "means")
    result.require(sds_agree, "raw", "sds")
    if 1 < draws.shape[2] <= max_correlated_dim:
        fit = StudentMixture.fit(reference.draws[:, None])
        agree = _compare(fit.whiten(draws)[:, 0], fit.whiten(reference.draws)[:, 0], noise)[1]
        result.require(agree.all(1), "raw", "correlations")
    return result


def _compare(draws: Tensor, reference: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Which means agree, and which sds do. `noise` is the standard error of a gap, in sds."""
    mean, sd = reference.mean(1, keepdim=True), reference.std(1, keepdim=True)
    kurtosis = ((reference - mean) / sd).square().square().mean(1)
    standard = (draws - mean) / sd
    # The largest of d errors is about this many standard errors.
    largest, most = noise * math.sqrt(2 * math.log(4 * draws.shape[2])), CRITERIA.max_raw_allowance
    mean_limit = CRITERIA.max_raw_mean_gap + largest.clamp_max(most)
    sd_limit = CRITERIA.max_raw_log_sd_gap + (largest * (kurtosis - 1).clamp_min(0).sqrt() / 2).clamp_max(
        most
    )
    return standard.mean(1).abs() <= mean_limit, standard.std(1).log().abs() <= sd_limit
