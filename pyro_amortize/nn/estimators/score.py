"""A diffusion model, trained by denoising score matching, with its schedules and targets.

Any diffusion alpha z + sigma noise of whitened data, once divided by its standard deviation, is

    x = cos(angle) z + sin(angle) noise,   tan(angle) = sigma / alpha

(Salimans and Ho 2022, "Progressive Distillation"). So a schedule is a map from t in [0, 1] to an angle:
it says where training and solvers spend their effort. The velocity is v = dx/dangle.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import torch
from torch import Generator, Tensor

from pyro_amortize.nn.estimators.base import EstimatorOptions, Regime, check_choice, check_count
from pyro_amortize.nn.estimators.continuous import ContinuousEstimator, ResidualNetwork, default_width
from pyro_amortize.nn.estimators.solvers import ODE_SOLVERS, midpoint, reverse_sde
from pyro_amortize.randomness import normal_like

MIN_NOISE = 1e-3
MAX_NOISE = 80.0

Schedule = Callable[[Tensor], Tensor]
Prediction = Callable[[Tensor], Tensor]


def cosine(t: Tensor) -> Tensor:
    """Variance preserving: alpha = cos(pi s / 2) (Nichol and Dhariwal 2021), at s = t²."""
    least, most = math.atan(MIN_NOISE), math.atan(MAX_NOISE)
    return least + (most - least) * t.square()


def linear(t: Tensor) -> Tensor:
    """Variance preserving, with a rate rising linearly from 0.1 to 20 (Ho et al. 2020), at s = t²."""
    s = t.square()
    return (torch.expm1(0.1 * s + 9.95 * s.square()) + MIN_NOISE**2).sqrt().atan()


def exploding(t: Tensor) -> Tensor:
    """Variance exploding: sigma grows geometrically (Song et al. 2021)."""
    return (MIN_NOISE * (MAX_NOISE / MIN_NOISE) ** t).atan()


def edm(t: Tensor) -> Tensor:
    """The seventh root of sigma grows linearly (Karras et al. 2022)."""
    least, most = MIN_NOISE ** (1 / 7), MAX_NOISE ** (1 / 7)
    return ((least + (most - least) * t) ** 7).atan()


# A target is the factor from the network's output to v. The loss is taken on the output, so the factor
# also weighs the noise levels. The network predicts only the target's departure from its value for N(0, I).


def v_target(angle: Tensor) -> Tensor:
    """Predict v = cos(angle) noise - sin(angle) z (Salimans and Ho 2022)."""
    return torch.ones_like(angle)


def noise_target(angle: Tensor) -> Tensor:
    """Predict noise = sin(angle) x + cos(angle) v (Ho et al. 2020)."""
    return 1 / angle.cos()


def edm_target(angle: Tensor) -> Tensor:
    """Predict z in units of c_out = sigma s / sqrt(sigma² + s²), with s = 1/2 (Karras et al. 2022)."""
    return -(4 * angle.sin().square() + angle.cos().square()).rsqrt()


SCHEDULES: dict[str, Schedule] = {"cosine": cosine, "linear": linear, "exploding": exploding, "edm": edm}
TARGETS: dict[str, Prediction] = {"v": v_target, "noise": noise_target, "edm": edm_target}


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
        self.is_stochastic = options.solver == "sde"
        ode_solver = midpoint if self.is_stochastic else ODE_SOLVERS[options.solver]
        super().__init__(network, ode_solver=ode_solver, steps=options.steps or 32)
        self.schedule, self.target = SCHEDULES[options.schedule], TARGETS[options.target]

    def sample(self, rng: Generator, context: Tensor, n: int, steps: int | None = None) -> Tensor:
        step = partial(reverse_sde, rng) if self.is_stochastic else self.ode_solver
        return self._solve(step, self.base_noise(rng, context, n), context, steps)

    def time(self, t: Tensor) -> Tensor:
        return self.schedule(t)

    def mixture(self, time: Tensor) -> tuple[Tensor, Tensor]:
        return time.cos(), time.sin()

    def velocity(self, x: Tensor, time: Tensor, condition: Tensor) -> Tensor:
        return self.target(time) * self.network(x, time, condition)

    def denoise(self, x: Tensor, time: Tensor, context: Tensor) -> Tensor:
        return time.cos() * x - time.sin() * self.field(context)(x, time)

    def loss(self, rng: Generator, z: Tensor, context: Tensor, progress: float) -> Tensor:
        angle, noise = self.training_times(rng, z), normal_like(rng, z)
        alpha, sigma = self.mixture(angle)
        error = self.field(context)(alpha * z + sigma * noise, angle) - (alpha * noise - sigma * z)
        return (error / self.target(angle)).square().sum(-1).mean(1)
