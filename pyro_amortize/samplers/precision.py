"""Whether the floating-point type can hold a posterior."""

from collections.abc import Callable

import torch
from torch import Tensor

from pyro_amortize.base import CRITERIA, Result
from pyro_amortize.samplers.tensors import spaced

PROBES = 32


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
