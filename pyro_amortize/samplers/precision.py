"""Whether the floating-point type can hold a posterior."""

import torch

from pyro_amortize.base import CRITERIA, LogDensity, Result
from pyro_amortize.samplers.tensors import spaced


def require_precision(target: LogDensity, result: Result, probes: int = 32) -> None:
    """Fail draws that collapse to a few floats, and densities so large that rounding spoils their ratios.

    Chains fail in all sorts of ways on such a posterior, so for them this reason replaces any other.
    """
    z = spaced(result.draws, probes)
    eps, name = torch.finfo(z.dtype).eps, str(z.dtype).removeprefix("torch.")
    sd = (z if result.draws.shape[1] >= probes else torch.full_like(z, torch.inf)).std(1)
    lost = (target.rounded(z) - z).abs().nan_to_num(torch.inf, torch.inf).median(1).values
    # The median error of rounding is a quarter of the gap between floats.
    coarse = sd < CRITERIA.min_floats_in_sd * (4 * lost).maximum(eps * z.abs().mean(1) / 2)
    passed, chains = result.passed, ~result.diagnostics["r_hat"].isnan()
    result.passed = passed | (chains & coarse.any(1) & (sd > 0).any(1))
    result.require(~coarse, f"{name} is too coarse to tell the draws apart")
    size = result.diagnostics["log_evidence"].abs()
    result.require(
        ~(eps * size > CRITERIA.max_density_rounding),
        f"{name} is too coarse for a log density of {{:.3g}}",
        size,
    )
