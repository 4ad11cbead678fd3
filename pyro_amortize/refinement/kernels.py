"""Steps of Hamiltonian Monte Carlo and of random-walk Metropolis, and the scales that precondition them.

A scale is a matrix `(b, d, d)`, or a diagonal `(b, 1, d)` in many dimensions. Chains move by `scale @ u`.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .problem import Target, density, density_and_gradient

MOST_DENSE = 256
_DIVERGENT_ENERGY = 1000.0


class State(NamedTuple):
    """`z (b, chains, d)`, `log_p (b, chains)`, and the gradient, which Metropolis leaves at zero."""

    z: Tensor
    log_p: Tensor
    gradient: Tensor


class Transition(NamedTuple):
    state: State
    acceptance: Tensor
    diverged: Tensor


def hmc(target: Target, rows: Tensor, state: State, scale: Tensor, step: Tensor, leaps: int) -> Transition:
    """One trajectory of `leaps` leapfrog steps (Neal 2011), with a jittered step for each chain."""
    step = (step * torch.empty_like(state.log_p).uniform_(0.6, 1.2))[..., None]
    momentum = torch.randn_like(state.z)
    energy = momentum.square().sum(-1) / 2 - state.log_p
    z, log_p, gradient = state
    error, diverged = torch.zeros_like(energy), torch.zeros_like(energy, dtype=torch.bool)
    kick = step / 2 * pull_back(gradient, scale)
    for _ in range(leaps):
        momentum = momentum + kick
        z = z + step * push_forward(momentum, scale)
        log_p, gradient = density_and_gradient(target, z, rows)
        gradient = gradient.nan_to_num(0.0, 0.0, 0.0)
        kick = step / 2 * pull_back(gradient, scale)
        momentum = momentum + kick
        error = momentum.square().sum(-1) / 2 - log_p - energy
        # Leaving the support is a plain rejection.
        diverged |= (error > _DIVERGENT_ENERGY) & log_p.isfinite()
    return Transition(*_accept(state, State(z, log_p, gradient), -error), diverged)


def metropolis(
    target: Target, rows: Tensor, state: State, scale: Tensor, step: Tensor, leaps: int
) -> Transition:
    """`leaps` random-walk steps of mixed lengths, so that some of them cross the steps of a density."""
    total = torch.zeros_like(state.log_p)
    for _ in range(leaps):
        length = step * torch.empty_like(total).log_normal_(0.0, 0.4)
        z = state.z + length[..., None] * push_forward(torch.randn_like(state.z), scale)
        log_p = density(target, z, rows)
        state, acceptance = _accept(state, State(z, log_p, state.gradient), log_p - state.log_p)
        total += acceptance
    return Transition(state, total / leaps, torch.zeros_like(total, dtype=torch.bool))


def _accept(old: State, new: State, log_ratio: Tensor) -> tuple[State, Tensor]:
    acceptance = log_ratio.clamp_max(0).exp().nan_to_num(0.0) * new.z.isfinite().all(-1)
    moved = torch.rand_like(acceptance) < acceptance
    z, gradient = new.z.where(moved[..., None], old.z), new.gradient.where(moved[..., None], old.gradient)
    return State(z, new.log_p.where(moved, old.log_p), gradient), acceptance


def push_forward(u: Tensor, scale: Tensor) -> Tensor:
    return u * scale if scale.shape[1] == 1 else u @ scale.mT


def pull_back(gradient: Tensor, scale: Tensor) -> Tensor:
    return gradient * scale if scale.shape[1] == 1 else gradient @ scale


def whiten(z: Tensor, scale: Tensor) -> Tensor:
    """`z (b, n, d)`, centred, in the coordinates of `scale`."""
    centred = z - z.mean(1, keepdim=True)
    return centred / scale if scale.shape[1] == 1 else torch.linalg.solve_ex(scale, centred.mT).result.mT


def rescale(scale: Tensor, z: Tensor, gradient: Tensor | None, growth: float) -> Tensor:
    """A better scale, from draws `(b, n, d)` and their gradients.

    The new covariance is the geometric mean of the draws' covariance and the inverse of the gradients'
    (Seyboldt et al., "Preconditioning Hamiltonian Monte Carlo by minimizing Fisher divergence"). That is
    exact for a Gaussian even before the chains have mixed. It is at most `growth` times wider than the draws.
    """
    white = whiten(z.double(), scale.double())
    slopes = None if gradient is None else pull_back(gradient.double(), scale.double())
    if scale.shape[1] == 1:
        root = white.std(1, keepdim=True)
        if slopes is not None:
            root = root * (root * slopes.std(1, keepdim=True)).rsqrt().clamp_max(growth)
        new = scale * root
    else:
        # Without gradients nothing cancels the noise of the estimate, so it is shrunk harder.
        shrinkage = z.shape[2] / z.shape[1] * (8.0 if slopes is None else 0.1)
        root, failed = torch.linalg.cholesky_ex(_covariance(white, shrinkage))
        root = root.masked_fill(failed[:, None, None] != 0, math.nan)
        if slopes is not None:
            product = root.mT @ _covariance(slopes, shrinkage) @ root
            usable = product.isfinite().all(2, keepdim=True).all(1, keepdim=True)
            values, vectors = torch.linalg.eigh(product.where(usable, 0.0))
            root = root @ vectors * values.clamp_min(growth**-4).pow(-0.25)[:, None]
        new = scale.double() @ root
    new = new.to(scale.dtype)
    usable = new.square().isfinite() & (new.abs().amax(1, keepdim=True) > 0)
    return new.where(usable.flatten(1).all(1)[:, None, None], scale)


def _covariance(values: Tensor, shrinkage: float) -> Tensor:
    centred = values - values.mean(1, keepdim=True)
    covariance = centred.mT @ centred / values.shape[1]
    covariance.diagonal(dim1=1, dim2=2).mul_(1 + shrinkage)
    return covariance / (1 + shrinkage)
