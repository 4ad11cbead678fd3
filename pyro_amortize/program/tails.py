"""Priors with mass closer to the end of their support than any float, such as `Gamma(0.001, 0.001)`.

Half of that prior lies below float64's least number. There the model is given the nearest value that floats
can hold, and the prior's density is worked out from the logarithm of the true value. That is exact if the
rest of the model is flat so close to the end, which `program.audit` checks.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch import distributions as td
from torch.distributions import constraints
from torch.distributions.constraints import Constraint
from torch.nn.functional import pad, softplus

from pyro_amortize.program import supports

LOG_FLOOR = 0.95 * math.log(torch.finfo(torch.float64).tiny)
_ASYMPTOTIC = -30.0  # erfc underflows near -37, and from here the series is good to 4e-6


def constrain(support: Constraint, z: Tensor, prior: Any, weight: Any) -> tuple[Tensor, Tensor]:
    """As `supports.constrain`, with what the nearest float takes from the prior added to the log-Jacobian.

    For other priors, a value beyond the range of floats has no known density, and gets NaN.
    """
    scorer = type(prior).log_prob
    if scorer is td.Dirichlet.log_prob and support is constraints.simplex:
        log_value = _log_stick_breaking(z)
        value = log_value.clamp_min(LOG_FLOOR).exp()
        lost = (prior.concentration - 1) * (log_value - value.log())
        return value, log_value.sum(-1) + weight * lost.sum(-1)
    value, log_jacobian = supports.constrain(support, z)
    if scorer is td.Gamma.log_prob:
        log_jacobian = torch.where(z < 0, z, log_jacobian) + weight * (prior.concentration - 1) * (
            z - value.log()
        )
    elif scorer is td.Beta.log_prob:
        below = (prior.concentration1 - 1) * (_log_ndtr(z) - value.log())
        above = (prior.concentration0 - 1) * (_log_ndtr(-z) - (1 - value).log())
        log_jacobian = log_jacobian + weight * (below + above)
    return value, torch.where(log_jacobian > -math.inf, log_jacobian, math.nan)


def moved_inwards(support: Constraint, value: Tensor) -> Tensor:
    """The values that stand in for ones closer to an end, moved away from it by many orders of magnitude."""
    lower, upper = (0, None) if support is constraints.simplex else supports.bounds(support)
    if not value.is_floating_point() or not isinstance(lower, int | float) or lower != 0:
        return value
    value = torch.where(value < 2 * math.exp(LOG_FLOOR), value.sqrt(), value)
    if isinstance(upper, int | float) and upper == 1:
        value = torch.where(1 - value < 2 * torch.finfo(value.dtype).eps, 1 - 1e-12, value)
    return value


def _log_stick_breaking(z: Tensor) -> Tensor:
    """The logarithm of torch's `StickBreakingTransform`, which itself clips each share at an epsilon."""
    logits = z - torch.arange(z.shape[-1], 0, -1, dtype=z.dtype, device=z.device).log()
    taken, left = -softplus(-logits, threshold=40), -softplus(logits, threshold=40).cumsum(-1)
    return pad(taken, (0, 1)) + pad(left, (1, 0))


def _log_ndtr(z: Tensor) -> Tensor:
    """torch's own has no rule for vmap."""
    near, far = z.clamp_min(_ASYMPTOTIC), z.clamp_max(_ASYMPTOTIC)
    series = -far.square() / 2 - (-far).log() - supports.LOG_SQRT_TWO_PI - 1 / far.square()
    return torch.where(z > _ASYMPTOTIC, (torch.special.erfc(-near / math.sqrt(2)) / 2).log(), series)
