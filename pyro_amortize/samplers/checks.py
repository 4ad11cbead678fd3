"""The one function that judges samplers' draws. Its thresholds are those of `Criteria`."""

import math

import torch
from torch import Tensor

from pyro_amortize.base import CRITERIA, Criteria, Result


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
