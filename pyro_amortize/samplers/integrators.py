"""Integrators of Hamilton's equations: their interface, and one in torch's operations."""

import math
from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from pyro_amortize.samplers.shears import Shears

OUTER_KICK = 0.2  # the share of a step's force that is applied at each of its ends
RANK_STEP = 8  # a metric's directions are applied so many at a time


class State(NamedTuple):
    """Points of chains: `z (B, C, d)`, `log_p (B, C)`, and the gradient, which Metropolis leaves at zero."""

    z: Tensor
    log_p: Tensor
    gradient: Tensor


class Metric(Protocol):
    """Maps `z = diag(scale) S (I + V diag(stretch - 1) V') u`, one for each data set, for a standard u."""

    @property
    def scale(self) -> Tensor:
        """(B, 1, d)."""

    @property
    def shears(self) -> Shears:
        """S."""

    @property
    def vectors(self) -> Tensor:
        """V, (B, d, r), with orthonormal columns. r is a multiple of `RANK_STEP`."""

    @property
    def stretch(self) -> Tensor:
        """(B, 1, r)."""

    @property
    def ranks(self) -> Tensor:
        """(B,): after so many directions, each data set's stretch is 1."""

    def unwhiten(self, u: Tensor) -> Tensor:
        """The map, of points (B, n, d)."""

    def whiten_gradient(self, gradient: Tensor) -> Tensor:
        """Its transpose."""

    def select(self, rows: Tensor) -> "Metric":
        """Those of these data sets."""


class Path(NamedTuple):
    """The end of each chain's leapfrog trajectory.

    Attributes:
        error: (B, C), the energy at the end less that at the start. It is NaN if the path left the support.
        spread: (B, C), the greatest energy on the way less the least, which is the same in both directions.
    """

    state: State
    momentum: Tensor
    error: Tensor
    spread: Tensor


class Leapfrog(Protocol):
    """An integrator of Hamilton's equations, with the momentum in the units of the metric.

    A step has two stages, and so two gradients, with kicks of `OUTER_KICK`, the rest, and `OUTER_KICK`. In
    many dimensions it can be several times as long as two plain leapfrog steps (Blanes, Casas and Sanz-Serna
    2014, https://arxiv.org/abs/1405.3153).
    """

    def __call__(
        self, state: State, momentum: Tensor, metric: Metric, step_size: Tensor, steps: Tensor, limit: float
    ) -> Path:
        """Take `steps (B,)` of `step_size (B, C)`. A chain stops where its spread exceeds `limit`."""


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
