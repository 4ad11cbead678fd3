"""Markov kernels, `step(state, target, params) -> (state, info)`, for `C` chains of each data set."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from pyro_amortize.base import CRITERIA, LogDensity
from pyro_amortize.samplers.metrics import Metric


class State(NamedTuple):
    """`z (B, C, d)`, `log_p (B, C)`, and the gradient, which Metropolis leaves at zero."""

    z: Tensor
    log_p: Tensor
    gradient: Tensor


class Params(NamedTuple):
    """`step_size` is `(B, C)` or `(B, 1)`, in the units of the metric."""

    metric: Metric
    step_size: Tensor
    num_steps: int


class Info(NamedTuple):
    """The acceptance probability of each chain's transition, and whether it diverged: both `(B, C)`."""

    acceptance: Tensor
    diverged: Tensor


class Kernel(Protocol):
    """A transition that leaves the target as it is.

    Attributes:
        name: What `Result.method` calls it.
        uses_gradient: Whether its states hold gradients.
        acceptance: The rate at which it is most efficient.
    """

    name: str
    uses_gradient: bool
    acceptance: float

    def init(self, z: Tensor, target: LogDensity) -> State:
        """The state at these points."""

    def step(self, state: State, target: LogDensity, params: Params) -> tuple[State, Info]:
        """One transition of every chain."""

    def num_steps(self, length: Tensor, step_size: Tensor, dim: int) -> Tensor:
        """How many steps a transition should take, if the posterior is about `length` wide."""


class HMC:
    """Hamiltonian Monte Carlo (Neal 2011, https://arxiv.org/abs/1206.1901), with a jittered step size."""

    name, uses_gradient, acceptance = "hmc", True, 0.8

    def init(self, z: Tensor, target: LogDensity) -> State:
        log_p, gradient = target.value_and_grad(z)
        return State(z, log_p, gradient.nan_to_num(0.0, 0.0, 0.0))

    def step(self, state: State, target: LogDensity, params: Params) -> tuple[State, Info]:
        metric = params.metric
        step_size = (params.step_size * torch.empty_like(state.log_p).uniform_(0.6, 1.2))[..., None]
        momentum = torch.randn_like(state.z)
        energy = momentum.square().sum(-1) / 2 - state.log_p
        new, heights = state, []
        for index in range(params.num_steps):
            momentum.addcmul_(step_size, metric.whiten_gradient(new.gradient), value=1 if index else 0.5)
            new = self.init(new.z.addcmul(step_size, metric.unwhiten(momentum)), target)
            heights.append(new.log_p)
        momentum.addcmul_(step_size, metric.whiten_gradient(new.gradient), value=0.5)
        heights.append(new.log_p - momentum.square().sum(-1).clamp_max(1e30) / 2)
        errors = -torch.stack(heights) - energy
        # Leaving the support is a plain rejection.
        diverged = errors.nan_to_num(0.0, 0.0, 0.0).amax(0) > CRITERIA.divergent_energy
        state, acceptance = _accept(state, new, -errors[-1])
        return state, Info(acceptance, diverged)

    def num_steps(self, length: Tensor, step_size: Tensor, dim: int) -> Tensor:
        """A quarter of an orbit makes a Gaussian's draws independent."""
        return 1.7 * length / step_size


class Metropolis:
    """Random-walk Metropolis, with steps of mixed lengths, so that some cross the jumps of a density."""

    name, uses_gradient, acceptance = "metropolis", False, 0.28

    def init(self, z: Tensor, target: LogDensity) -> State:
        return State(z, target(z), z.new_zeros(()).expand_as(z))

    def step(self, state: State, target: LogDensity, params: Params) -> tuple[State, Info]:
        total = torch.zeros_like(state.log_p)
        for _ in range(params.num_steps):
            length = params.step_size * torch.empty_like(total).log_normal_(0.0, 0.4)
            z = state.z + length[..., None] * params.metric.unwhiten(torch.randn_like(state.z))
            new = self.init(z, target)
            state, acceptance = _accept(state, new, new.log_p - state.log_p)
            total += acceptance
        return state, Info(total / params.num_steps, torch.zeros_like(total, dtype=torch.bool))

    def num_steps(self, length: Tensor, step_size: Tensor, dim: int) -> Tensor:
        return torch.full_like(step_size, 2 + dim)


def _accept(old: State, new: State, log_ratio: Tensor) -> tuple[State, Tensor]:
    acceptance = log_ratio.clamp_max(0).exp().nan_to_num(0.0) * new.z.sum(-1).isfinite()
    moved = torch.rand_like(acceptance) < acceptance
    z, gradient = new.z.where(moved[..., None], old.z), new.gradient.where(moved[..., None], old.gradient)
    return State(z, new.log_p.where(moved, old.log_p), gradient), acceptance
