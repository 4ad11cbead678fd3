"""Flow matching along straight paths."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .base import Recipe, check_choice, check_count
from .continuous import ContinuousEstimator
from .network import ResidualNetwork, default_width
from .solvers import ODE_SOLVERS

RECIPE = Recipe(learning_rate=8e-3, weight_decay=0.01, average=0.99, effort=2.0, draws=3)


@dataclass(frozen=True)
class FlowMatchingOptions:
    """The solver and sizes of a flow-matching model.

    Args:
        solver: "euler", "midpoint" or "rk4", with one, two and four network calls a step.
        steps: The solver's default number of steps.
        width: Hidden units. None follows from the dimension and the simulation budget.
        blocks: Residual blocks.
    """

    solver: str = "midpoint"
    steps: int | None = None
    width: int | None = None
    blocks: int | None = None

    def __post_init__(self) -> None:
        check_choice("solver", self.solver, ODE_SOLVERS)
        check_count("steps", self.steps)
        check_count("width", self.width)
        check_count("blocks", self.blocks)

    def build(self, features: int, context: int, num_simulations: int | None) -> "FlowMatching":
        width = self.width or default_width(features, num_simulations)
        solver = ODE_SOLVERS[self.solver]
        return FlowMatching(
            ResidualNetwork(features, context, width, self.blocks or 3),
            sampler=solver,
            ode_solver=solver,
            steps=self.steps or (64 if self.solver == "euler" else 16),
            recipe=RECIPE,
        )


class FlowMatching(ContinuousEstimator):
    """Learns E[noise - z | x] at x = (1 - s) z + s noise, where time is s.

    See Lipman et al. 2023, "Flow Matching for Generative Modeling", and Wildberger et al. 2023.
    The network adds to the velocity that leaves N(0, I) as it is, (2 s - 1) x / var(x).
    """

    def time(self, t: Tensor) -> Tensor:
        return t.square()

    def mixture(self, time: Tensor) -> tuple[Tensor, Tensor]:
        return 1 - time, time

    def velocity(self, x: Tensor, time: Tensor, condition: Tensor) -> Tensor:
        variance = (1 - time).square() + time.square()
        return (2 * time - 1) / variance * x + self.network(x * variance.rsqrt(), time, condition)

    def denoise(self, x: Tensor, time: Tensor, context: Tensor) -> Tensor:
        return x - time * self.field(context)(x, time)

    def loss(self, z: Tensor, context: Tensor, progress: float) -> Tensor:
        time, noise = self.training_times(z), torch.randn_like(z)
        alpha, sigma = self.mixture(time)
        error = self.field(context)(alpha * z + sigma * noise, time) - (noise - z)
        return error.square().sum(-1).mean(1)
