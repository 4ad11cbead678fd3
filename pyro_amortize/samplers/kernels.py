"""Markov kernels, `step(state, target, params) -> (state, info)`, for `C` chains of each data set."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Generator, Tensor

from pyro_amortize.criteria import CRITERIA
from pyro_amortize.randomness import normal_like, uniform_like
from pyro_amortize.samplers.integrators import Path, State
from pyro_amortize.samplers.metrics import LowRank
from pyro_amortize.samplers.mixture import StudentMixture
from pyro_amortize.samplers.target import Target
from pyro_amortize.samplers.tensors import gather_rows, indices

MAX_SPREAD = 20.0  # of the energy along a path. One with more would be rejected, so it is done again.
REFINEMENT = 3  # how many times shorter the steps are each time

_PAIRS, _PIECES = 8, 31
_MIN_JUMP = 0.2  # nats


class Params(NamedTuple):
    """The tuning of one transition.

    Attributes:
        step_size: `(B, C)` or `(B, 1)`, in the units of the metric.
        num_steps: `(B,)`.
        refinements: How often a path that goes wrong may be done again with shorter steps.
        jumps: A proposal that does not depend on the chain's place, for kernels that use one.
    """

    metric: LowRank
    step_size: Tensor
    num_steps: Tensor
    refinements: int = 0
    jumps: StudentMixture | None = None


class Info(NamedTuple):
    """What each chain's transition did, all `(B, C)`.

    Attributes:
        acceptance: The probability of accepting, at the step size that was asked for.
        was_rough: Whether that step size was too long for the path to be followed.
        diverged: Whether the shortest steps were too.
        energy: The Hamiltonian at the new state, or NaN for a kernel that has none.
    """

    acceptance: Tensor
    was_rough: Tensor
    diverged: Tensor
    energy: Tensor


class MarkovKernel(Protocol):
    """A transition that leaves the target as it is."""

    @property
    def name(self) -> str:
        """What `Result.method` calls it."""

    @property
    def uses_gradient(self) -> bool:
        """Whether its states hold gradients."""

    @property
    def acceptance(self) -> float:
        """The rate that its step size is tuned to."""

    def init(self, z: Tensor, target: Target) -> State:
        """The state at these points."""

    def step(self, state: State, target: Target, params: Params) -> tuple[State, Info]:
        """One transition of every chain."""

    def num_steps(self, length: Tensor, step_size: Tensor, dim: int) -> Tensor:
        """How many steps a transition should take, if the posterior is about `length` wide."""


@dataclass(frozen=True)
class HMC:
    """Hamiltonian Monte Carlo (Neal 2011, https://arxiv.org/abs/1206.1901), with a jittered step size.

    A path along which the energy strays, as in the neck of a funnel, is done again with shorter steps. Its
    end is accepted only if the longer steps fail on the way back too, which keeps the transition reversible.
    So a neck shortens the steps only of the chains that are in it. This is the rule of WALNUTS (Bou-Rabee et
    al., https://arxiv.org/abs/2506.18746), applied to whole paths.
    """

    acceptance: float = 0.85
    name, uses_gradient = "hmc", True

    def init(self, z: Tensor, target: Target) -> State:
        return State(z, *target.value_and_grad(z))

    def step(self, state: State, target: Target, params: Params) -> tuple[State, Info]:
        step_size = params.step_size * torch.empty_like(state.log_p).uniform_(
            0.75, 1.15, generator=target.rng
        )
        params, momentum = params._replace(step_size=step_size), normal_like(target.rng, state.z)
        path, was_rough = _integrate(target, state, momentum, params, 0)
        acceptance = final = _acceptance(path)
        if params.refinements and len(rows := indices((was_rough & state.log_p.isfinite()).any(1))):
            own = Params(
                params.metric.select(rows), step_size[rows], params.num_steps[rows], params.refinements
            )
            starts = State(*(part[rows] for part in state))
            refined, is_valid = _refined(target.select(rows), starts, momentum[rows], own, was_rough[rows])
            path = path._replace(
                state=State(*(part.clone() for part in path.state))
            )  # it may be the old state
            for whole, part in zip((*path.state, *path[1:]), (*refined.state, *refined[1:]), strict=True):
                whole[rows] = _chosen(was_rough[rows], part, whole[rows])
            final = _acceptance(path)
            final[rows] *= is_valid
        moved = uniform_like(target.rng, final) < final
        energy = momentum.square().sum(-1) / 2 - state.log_p + path.error.where(moved, 0.0)
        # Leaving the support is a plain rejection.
        diverged = path.spread > CRITERIA.divergent_energy
        return _either(moved, path.state, state), Info(
            acceptance, was_rough & ~path.error.isnan(), diverged, energy
        )

    def num_steps(self, length: Tensor, step_size: Tensor, dim: int) -> Tensor:
        """A quarter of an orbit makes a Gaussian's draws independent.

        A longer path serves the widest coordinate, but swings the others to the far side, where their squares
        are as they were. So that one gets less than it asks for.
        """
        return 1.7 * (0.7 * length).clamp_min(1) / step_size


def _integrate(
    target: Target, state: State, momentum: Tensor, params: Params, level: int
) -> tuple[Path, Tensor]:
    """With the steps of this level of refinement; and whether they were too long.

    A path that overflows looks like one that leaves the support, so those get one more try.
    """
    limit = MAX_SPREAD if level < params.refinements else CRITERIA.divergent_energy
    step_size, steps = params.step_size / REFINEMENT**level, params.num_steps * REFINEMENT**level
    path = target.leapfrog(state, momentum, params.metric, step_size, steps, limit)
    is_rough = path.spread > limit
    return path._replace(error=path.error.masked_fill(is_rough, math.inf)), is_rough | (
        path.error.isnan() & (level == 0)
    )


def _refined(
    target: Target, state: State, momentum: Tensor, params: Params, rough: Tensor
) -> tuple[Path, Tensor]:
    """The paths of the `rough` chains at the first level that follows them, and whether that reverses."""

    def only(chains: Tensor) -> Params:
        return params._replace(
            step_size=params.step_size * chains, num_steps=params.num_steps * chains.any(1)
        )

    levels, best = torch.zeros_like(rough, dtype=torch.long), None
    for level in range(1, params.refinements + 1):
        path, is_rough = _integrate(target, state, momentum, only(rough), level)
        levels += rough
        if best is not None:
            others = (_chosen(rough, new, old) for new, old in zip(path[1:], best[1:], strict=True))
            path = Path(_either(rough, path.state, best.state), *others)
        best, rough = path, rough & is_rough
        if not rough.any():
            break
    assert best is not None
    is_valid = (levels == 0) | (_acceptance(best) > 0)
    for level in range(params.refinements):
        if (doubtful := is_valid & (levels > level)).any():
            is_valid &= ~doubtful | _integrate(target, best.state, -best.momentum, only(doubtful), level)[1]
    return best, is_valid


@dataclass(frozen=True)
class Metropolis:
    """A random walk with steps of mixed lengths, so that some cross the jumps of a density.

    Every other step is an independent draw from `Params.jumps`, by which chains also change modes.
    """

    acceptance: float = 0.28
    name, uses_gradient = "metropolis", False

    def init(self, z: Tensor, target: Target) -> State:
        return State(z, target(z), z.new_zeros(()).expand_as(z))

    def step(self, state: State, target: Target, params: Params) -> tuple[State, Info]:
        total, count = torch.zeros_like(state.log_p), int(params.num_steps.max())
        for _ in range(count):
            length = params.step_size * torch.empty_like(total).log_normal_(0.0, 0.4, generator=target.rng)
            new = self.init(
                state.z + length[..., None] * params.metric.unwhiten(normal_like(target.rng, state.z)), target
            )
            state, acceptance = _accept(target.rng, state, new, new.log_p - state.log_p)
            total += acceptance
            if params.jumps is not None:
                z, log_q = params.jumps.sample_and_log_prob(target.rng, total.shape[1])
                new = self.init(z, target)
                state = _accept(
                    target.rng, state, new, new.log_p - log_q - state.log_p + params.jumps.log_prob(state.z)
                )[0]
        never = torch.zeros_like(total, dtype=torch.bool)
        return state, Info(total / count, never, never, torch.full_like(total, math.nan))

    def num_steps(self, length: Tensor, step_size: Tensor, dim: int) -> Tensor:
        return torch.full_like(length, 2 + dim / 2)


def _acceptance(path: Path) -> Tensor:
    return (-path.error).clamp_max(0).exp().nan_to_num(0.0) * path.state.z.sum(-1).isfinite()


def _accept(rng: Generator, old: State, new: State, log_ratio: Tensor) -> tuple[State, Tensor]:
    acceptance = log_ratio.clamp_max(0).exp().nan_to_num(0.0) * new.z.sum(-1).isfinite()
    return _either(uniform_like(rng, acceptance) < acceptance, new, old), acceptance


def _either(chains: Tensor, new: State, old: State) -> State:
    return State(*(_chosen(chains, *parts) for parts in zip(new, old, strict=True)))


def _chosen(chains: Tensor, new: Tensor, old: Tensor) -> Tensor:
    return new.where(chains if new.dim() == 2 else chains[..., None], old)


def has_jumps(target: Target, points: Tensor) -> Tensor:
    """`(B,)`: whether the line between two typical `points (B, n, d)` mostly crosses a jump.

    Along each line, the piece is found in which the density's rise differs most from the gradient's integral.
    If the density is smooth, that difference vanishes when the piece is cut up again.
    """
    start, end = points[:, :_PAIRS], points[:, -_PAIRS:].flip(1)
    shares = torch.linspace(0, 1, _PIECES + 1).to(points)[:, None]
    for _ in range(3):
        z = start[:, :, None] + shares * (end - start)[:, :, None]
        log_p, gradient = target.value_and_grad(z.flatten(1, 2))
        slopes = (gradient.view_as(z) * ((end - start) / _PIECES)[:, :, None]).sum(3)
        errors = log_p.view_as(slopes).diff() - (slopes[..., 1:] + slopes[..., :-1]) / 2
        largest, piece = errors.abs().nan_to_num(0.0, 0.0, 0.0).flatten(0, 1).max(1, keepdim=True)
        start, end = (gather_rows(z.flatten(0, 1), piece + side).view_as(start) for side in (0, 1))
        if not (is_broken := (largest.view(len(z), -1) > _MIN_JUMP).sum(1) >= _PAIRS // 2).any():
            break
    return is_broken
