"""The tests that judge draws. Their thresholds are those of `Criteria`."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from pyro_amortize.criteria import CRITERIA, Criteria
from pyro_amortize.samplers.mixture import StudentMixture
from pyro_amortize.samplers.result import Result
from pyro_amortize.samplers.tensors import spaced

PROBES = 32


def check(
    draws: Tensor, method: str, proposal: str, found: dict[str, Tensor], criteria: Criteria = CRITERIA
) -> Result:
    """The draws with every test that they fail.

    Args:
        draws: `(B, n, d)`.
        method: What made them, and `proposal`, from what.
        found: The sampler's statistics, `(B,)` or `(B, k)`. A test is made only if its statistic is given.
    """
    worst = {name: x.amax(1) if x.dim() == 2 else x for name, x in found.items()}
    result, precision = Result.of(draws, method, proposal, **worst), str(draws.dtype).removeprefix("torch.")

    def at_most(name: str, limit: Tensor | float, code: str) -> None:
        if name in found:
            result.require(found[name] <= limit, code, worst[name], limit)

    def at_least(name: str, limit: Tensor | float, code: str) -> None:
        if name in found:
            x = found[name]
            result.require(x >= limit, code, x.amin(1) if x.dim() == 2 else x, limit)

    def never(name: str, code: str, *values: Tensor | float | str) -> None:
        if name in found:
            result.require(~found[name], code, *values)

    if "log_p" in found:  # of each chain, or the greatest log weight
        log_p = found["log_p"]
        result.require(log_p.isfinite().all(1), "no_density")
        rounding = torch.finfo(log_p.dtype).eps * log_p.abs().amin(1).nan_to_num(0, 0, 0)
        result.require(rounding <= criteria.max_density_rounding, "coarse_density", precision, worst["log_p"])
    if "proposals" in found:
        count, efficiency = found["proposals"], found["efficiency"]
        at_most("pareto_k", pareto_k_limit(float(count[0]), efficiency, criteria), "pareto_k")
        needed = max(criteria.min_ess, criteria.min_ess_share * draws.shape[1]) / count
        at_least(
            "efficiency", needed.clamp_min(criteria.min_fit_efficiency * (proposal == "fit")), "efficiency"
        )
    at_most("unseen_share", criteria.max_unseen_share, "tail")
    never("is_crowded", "many_modes", criteria.max_modes)
    never("has_other_mode", "other_mode")
    at_most("mode_weight_error", criteria.max_mode_weight_error, "mode_weights")
    if "r_hat" in found:
        never("is_separate", "separate_modes", worst["r_hat"])
        at_most("r_hat", criteria.max_r_hat, "r_hat")
        at_least("chain_ess", criteria.min_ess, "ess")
    at_most("divergent_share", criteria.max_divergent_share, "divergences")
    if "divergences" in found and "widening" in found:
        result.require(found["widening"] < criteria.max_log_widening, "widening", found["divergences"])
    never("has_twins", "twins", precision)
    return result


def pareto_k_limit(count: float, efficiency: Tensor, criteria: Criteria = CRITERIA) -> Tensor:
    """`min(1 - 1 / log10(count), 0.7)` (Vehtari et al. 2024). Poor weights must have a finite variance."""
    limit = min(1 - 1 / math.log10(count), criteria.max_pareto_k)
    return torch.where(efficiency < criteria.fair_efficiency, criteria.max_poor_pareto_k, limit)


def is_coarse(draws: Tensor, rounded: Callable[[Tensor], Tensor] = lambda z: z) -> Tensor:
    """(B, d): whether a coordinate's draws collapse to a few floats, once they have been `rounded`."""
    z = spaced(draws, PROBES)
    sd = (z if draws.shape[1] >= PROBES else torch.full_like(z, torch.inf)).std(1)
    lost = (rounded(z) - z).abs().nan_to_num(torch.inf, torch.inf).median(1).values
    # The median error of rounding is a quarter of the gap between floats.
    gap = (4 * lost).maximum(torch.finfo(z.dtype).eps * z.abs().mean(1) / 2)
    return sd < CRITERIA.min_floats_in_sd * gap


def require_precision(result: Result) -> None:
    """Fail draws that collapse to a few floats, and densities so large that rounding spoils their ratios."""
    draws = result.draws
    eps, name = torch.finfo(draws.dtype).eps, str(draws.dtype).removeprefix("torch.")
    is_stuck = ~result.passed & (draws == draws[:, :1]).flatten(1).all(1)  # for some other reason
    result.require(~is_coarse(draws) | is_stuck[:, None], "coarse_draws", name)
    size = result.diagnostics["log_evidence"].abs().nan_to_num(0, 0, 0)
    result.require(eps * size <= CRITERIA.max_density_rounding, "coarse_density", name, size)


def judge_raw(draws: Tensor, reference: Result, num_draws: int, max_correlated_dim: int = 50) -> Result:
    """The first `num_draws` of independent `draws (B, n, d)`, which pass if they have a reference's moments.

    A low k-hat would say only that they can be corrected. The reference must have passed.
    The diagnostics are its own, but for `ess`.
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
