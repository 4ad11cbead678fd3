"""Flow matching along straight paths."""

from dataclasses import dataclass, replace
from typing import Self

from torch import Generator, Tensor

from pyro_amortize.nn.estimators.base import EstimatorOptions, Regime, check_choice, check_count
from pyro_amortize.nn.estimators.continuous import ContinuousEstimator, ResidualNetwork, default_width
from pyro_amortize.nn.estimators.solvers import ODE_SOLVERS
from pyro_amortize.randomness import normal_like


@dataclass(frozen=True)
class FlowMatchingOptions(EstimatorOptions):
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

    def resolved(self, features: int, regime: Regime) -> Self:
        width = self.width or default_width(features, regime)
        return replace(
            self,
            steps=self.steps or (64 if self.solver == "euler" else 16),
            width=width,
            blocks=self.blocks or 3,
        )

    def build(self, features: int, context: int) -> "FlowMatching":
        assert self.width and self.blocks and self.steps
        network, solver = (
            ResidualNetwork(features, context, self.width, self.blocks),
            ODE_SOLVERS[self.solver],
        )
        return FlowMatching(network, ode_solver=solver, steps=self.steps)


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

    def loss(self, rng: Generator, z: Tensor, context: Tensor, progress: float) -> Tensor:
        time, noise = self.training_times(rng, z), normal_like(rng, z)
        alpha, sigma = self.mixture(time)
        error = self.field(context)(alpha * z + sigma * noise, time) - (noise - z)
        return error.square().sum(-1).mean(1)
