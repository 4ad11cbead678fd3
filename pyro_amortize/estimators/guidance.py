"""Steering a diffusion towards q(z) exp(tilt(z)) with the tilt's gradient, for one context.

Both samplers walk the same chain. With x = a z + s noise and a² + s² = 1, a step from (a, s) to (a', s') is

    x' ~ N(r x + a' v / s² (E[z | x] - a x), v),   r = a / a',   v = 1 - r²,

the ancestral step of Ho et al. (2020), which is exact for N(0, I).
"""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from .continuous import ContinuousEstimator

LogWeight = Callable[[Tensor], Tensor]  # (n, d) -> (n,)

STEPS = 128
_FARTHEST = 8.0  # in sds of z given x: how far ahead the twist looks
_ZOOMS, _POINTS = 3, 9


class Particles(NamedTuple):
    """Weighted draws. Those with the same `family` descend from one starting point."""

    z: Tensor
    log_weights: Tensor
    family: Tensor


def guided_sample(
    estimator: ContinuousEstimator, context: Tensor, tilt: LogWeight, n: int, strength: float, steps: int
) -> Tensor:
    """Add `strength` times the gradient of tilt(E[z | x]) to the score (Chung et al. 2023). It is biased."""
    x = estimator.base_noise(context, n)[0]
    for start, end in pairwise(estimator.grid(steps, x)):
        denoised, pull_back = _denoise(estimator, context, x, start)
        mean, variance = _step(estimator, x, denoised, start, end)
        push = variance * strength * pull_back(value_and_gradient(tilt, denoised)[1])
        # A steep tilt would throw draws out of the network's range.
        push = push * (3 * variance.sqrt() / push.norm(dim=1, keepdim=True)).clamp_max(1)
        x = mean + push + variance.sqrt() * torch.randn_like(x)
    return x


def twisted_sample(
    estimator: ContinuousEstimator, context: Tensor, tilt: LogWeight, n: int, steps: int
) -> Particles:
    """Guidance whose bias is removed by sequential Monte Carlo (Wu et al. 2023, "Practical and
    Asymptotically Exact Conditional Sampling in Diffusion Models").

    A twist h(x) guesses log E[exp(tilt) | x]. Each step is pushed along its gradient and weighed by
    exp(h(x') - h(x)) times the ratio of the plain step's density to the pushed one's. The last twist is the
    tilt itself, so a poor guess costs efficiency and not accuracy.
    """
    x = estimator.base_noise(context, n)[0]
    log_weights, family = x.new_zeros(n), torch.arange(n, device=x.device)
    for start, end in pairwise(estimator.grid(steps, x)):
        denoised, pull_back = _denoise(estimator, context, x, start)
        twist, slope = _look_ahead(tilt, denoised, _mixture(estimator, start)[1])
        mean, variance = _step(estimator, x, denoised, start, end)
        push = variance.sqrt() * pull_back(slope) / (1 - variance).sqrt().clamp_min(0.25)
        weights = (log_weights + twist).nan_to_num(-1e30).softmax(0)
        if n * weights.square().sum() > 2:
            levels = (torch.arange(n, device=x.device) + torch.rand((), device=x.device)) / n
            kept = torch.searchsorted(weights.cumsum(0), levels.to(weights)).clamp_max(n - 1)
            mean, push, family, log_weights = mean[kept], push[kept], family[kept], -twist[kept]
        noise = torch.randn_like(x)
        x = mean + variance.sqrt() * (push + noise)
        log_weights = log_weights - (push * (noise + push / 2)).sum(1)
    return Particles(x, log_weights + tilt(x), family)


def value_and_gradient(tilt: LogWeight, z: Tensor) -> tuple[Tensor, Tensor]:
    """The gradient is zero wherever it does not exist."""
    with torch.enable_grad():
        z = z.detach().requires_grad_()
        value = tilt(z)
        (gradient,) = torch.autograd.grad(value.sum().requires_grad_(), z, materialize_grads=True)
    return value.detach(), gradient.detach().nan_to_num(0.0, 0.0, 0.0)


def _look_ahead(tilt: LogWeight, denoised: Tensor, sd: Tensor) -> tuple[Tensor, Tensor]:
    """max over z of tilt(z) - |z - denoised|² / (2 sd²) along the tilt's gradient, and its slope.

    This is Laplace's approximation of the twist. Unlike tilt(denoised), it stays mild under a steep tilt.
    """
    gradient = value_and_gradient(tilt, denoised)[1]
    length = gradient.norm(dim=1, keepdim=True)
    direction = gradient / length.clamp_min(1e-20)
    lower, upper = torch.zeros_like(length), (2 * sd * length).clamp_max(_FARTHEST)
    shares = torch.linspace(0, 1, _POINTS).to(denoised)
    for _ in range(_ZOOMS):
        distances = lower + (upper - lower) * shares
        points = denoised[:, None] + sd * distances[..., None] * direction[:, None]
        heights = tilt(points.flatten(0, 1)).view_as(distances) - distances.square() / 2
        height, index = heights.max(1, keepdim=True)
        best, cell = distances.gather(1, index), (upper - lower) / (_POINTS - 1)
        lower, upper = (best - cell).clamp_min(0), best + cell
    # A twist must be finite, or it would kill paths that can still reach the tilt's support.
    height = height[:, 0]
    floor = height.nan_to_num(1e30, 1e30, 1e30).min()
    return height.where(height.isfinite(), floor), best / sd * direction


def _mixture(estimator: ContinuousEstimator, time: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """(a, s), and the sd of the estimator's own x."""
    alpha, sigma = estimator.mixture(time)
    sd = torch.hypot(alpha, sigma)
    return alpha / sd, sigma / sd, sd


def _denoise(
    estimator: ContinuousEstimator, context: Tensor, x: Tensor, time: Tensor
) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """E[z | x], and the function that takes a gradient in it back to one in x."""
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        denoised = estimator.denoise(_mixture(estimator, time)[2] * x[None], time, context)[0]
    return denoised.detach(), lambda gradient: torch.autograd.grad(denoised, x, gradient)[0]


def _step(
    estimator: ContinuousEstimator, x: Tensor, denoised: Tensor, start: Tensor, end: Tensor
) -> tuple[Tensor, Tensor]:
    (a, s, _), (a_next, s_next, _) = _mixture(estimator, start), _mixture(estimator, end)
    variance = ((s.square() - s_next.square()) / a_next.square()).clamp_max(1)
    return a / a_next * x + a_next * variance / s.square() * (denoised - a * x), variance
