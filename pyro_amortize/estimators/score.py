"""A diffusion model, trained by denoising score matching."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from .base import EstimatorOptions, Regime, check_choice, check_count
from .continuous import ContinuousEstimator
from .network import ResidualNetwork, default_width
from .schedules import SCHEDULES, TARGETS
from .solvers import ODE_SOLVERS, midpoint, reverse_sde


@dataclass(frozen=True)
class ScoreOptions(EstimatorOptions):
    """The parts and sizes of a score model.

    Args:
        schedule: "cosine" or "linear" (variance preserving), "exploding" or "edm".
        target: What the network predicts: "v", "noise" or "edm".
        solver: "euler", "midpoint" or "rk4" for the probability-flow ODE, or "sde" for the reverse diffusion.
            The SDE's draws have no density, so with "sde" weighted draws come from the midpoint solver.
        steps: The solver's default number of steps.
        width: Hidden units. None follows from the dimension and the simulation budget.
        blocks: Residual blocks.
    """

    schedule: str = "cosine"
    target: str = "v"
    solver: str = "midpoint"
    steps: int | None = None
    width: int | None = None
    blocks: int | None = None

    def __post_init__(self) -> None:
        check_choice("schedule", self.schedule, SCHEDULES)
        check_choice("target", self.target, TARGETS)
        check_choice("solver", self.solver, [*ODE_SOLVERS, "sde"])
        check_count("steps", self.steps)
        check_count("width", self.width)
        check_count("blocks", self.blocks)

    def resolved(self, features: int, regime: Regime) -> Self:
        width = self.width or default_width(features, regime)
        return replace(self, steps=self.steps or 32, width=width, blocks=self.blocks or 3)

    def build(self, features: int, context: int) -> "Score":
        assert self.width and self.blocks
        return Score(ResidualNetwork(features, context, self.width, self.blocks), self)


class Score(ContinuousEstimator):
    """Learns v = E[cos(a) noise - sin(a) z | x] at x = cos(a) z + sin(a) noise, where time is the angle a.

    The score of x is -x - v / tan(a), and dx/da = v is the probability-flow ODE (Song et al. 2021,
    "Score-Based Generative Modeling through Stochastic Differential Equations"). For N(0, I), v is zero.
    """

    def __init__(self, network: ResidualNetwork, options: ScoreOptions) -> None:
        stochastic = options.solver == "sde"
        ode_solver = midpoint if stochastic else ODE_SOLVERS[options.solver]
        super().__init__(
            network,
            sampler=reverse_sde if stochastic else ode_solver,
            ode_solver=ode_solver,
            steps=options.steps or 32,
        )
        self.schedule, self.target = SCHEDULES[options.schedule], TARGETS[options.target]

    def time(self, t: Tensor) -> Tensor:
        return self.schedule(t)

    def mixture(self, time: Tensor) -> tuple[Tensor, Tensor]:
        return time.cos(), time.sin()

    def velocity(self, x: Tensor, time: Tensor, condition: Tensor) -> Tensor:
        return self.target(time) * self.network(x, time, condition)

    def denoise(self, x: Tensor, time: Tensor, context: Tensor) -> Tensor:
        return time.cos() * x - time.sin() * self.field(context)(x, time)

    def loss(self, z: Tensor, context: Tensor, progress: float) -> Tensor:
        angle, noise = self.training_times(z), torch.randn_like(z)
        alpha, sigma = self.mixture(angle)
        error = self.field(context)(alpha * z + sigma * noise, angle) - (alpha * noise - sigma * z)
        return (error / self.target(angle)).square().sum(-1).mean(1)
