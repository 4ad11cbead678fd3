"""The leapfrog integrator in torch's operations, for densities that have none of their own."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from pyro_amortize.base import OUTER_KICK, Metric, Path, State


def leapfrog(
    value_and_grad: Callable[[Tensor], tuple[Tensor, Tensor]],
    state: State,
    momentum: Tensor,
    metric: Metric,
    step_size: Tensor,
    steps: Tensor,
    limit: float,
) -> Path:
    """A `Leapfrog` on this density. A chain whose step size is zero stays where it is."""
    z, log_p, gradient = state
    start = momentum.square().sum(-1).double() / 2 - log_p
    force = metric.whiten_gradient(gradient.nan_to_num(0.0, 0.0, 0.0))
    error = least = most = torch.zeros_like(log_p)
    for index in range(int(steps.max())):
        step_size = step_size * (index < steps[:, None])
        if not (is_moving := step_size > 0).any():
            break
        length = step_size[..., None]
        for kick in (OUTER_KICK, 1 - 2 * OUTER_KICK):
            momentum = momentum.addcmul(length, force, value=kick)
            z = z.addcmul(length, metric.unwhiten(momentum), value=0.5)
            log_p, gradient = value_and_grad(z)
            force = metric.whiten_gradient(gradient.nan_to_num(0.0, 0.0, 0.0))
        momentum = momentum.addcmul(length, force, value=OUTER_KICK)
        now = (momentum.square().sum(-1).double() / 2 - log_p - start).to(log_p.dtype)
        # A path that starts outside the support has no energy to be compared with.
        now = (
            now.nan_to_num(math.inf, math.inf).where(start.isfinite(), 0.0).where(log_p.isfinite(), math.nan)
        )
        error = now.where(is_moving, error)
        least, most = least.fmin(error), most.fmax(error)
        step_size = step_size * (log_p.isfinite() & (most - least <= limit))
    return Path(State(z, log_p, gradient), momentum, error, most - least)
