"""What score and flow-matching models share: draws and densities from a velocity field."""

import math
import warnings
from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from itertools import pairwise

import torch
from torch import Generator, Tensor, nn
from torch.nn import functional

from pyro_amortize.errors import PosteriorWarning
from pyro_amortize.nn.estimators.base import (
    Estimator,
    LogWeight,
    OptimiserSettings,
    Regime,
    check_count,
    in_chunks,
)
from pyro_amortize.nn.estimators.solvers import Field, Step
from pyro_amortize.randomness import normal_like, uniform_like

# The network reads its input clamped to this, so far-out points move by bounded amounts.
INPUT_LIMIT = 50.0
TIME_FREQUENCIES = 8

CPU_CHUNK = 1024
GUIDED_STEPS = 128
NEWTON_ITERATIONS = 3
NEWTON_TOLERANCE = 1e-2
# The share of doubtful densities above which a call warns.
MAX_DOUBTFUL = 0.005


def default_width(features: int, regime: Regime) -> int:
    least = 96 if regime.needs_accuracy and (regime.num_simulations or math.inf) >= 50_000 else 64
    return max(least, min(4 * features, 512))


class ResidualNetwork(nn.Module):
    """A residual MLP F(x, time, context) that starts at zero. Time and context shift every block."""

    frequencies: Tensor

    def __init__(self, features: int, context: int, width: int, blocks: int) -> None:
        super().__init__()
        self.width = width
        self.register_buffer("frequencies", math.pi * torch.arange(1, TIME_FREQUENCIES + 1) / 2)
        self.project = nn.Linear(context, width * blocks)
        self.clock = nn.Linear(2 * TIME_FREQUENCIES, width * blocks, bias=False)
        self.first = nn.Linear(5 * features, width)
        self.inner = nn.ModuleList(nn.Linear(width, width, bias=False) for _ in range(blocks))
        self.outer = nn.ModuleList(nn.Linear(width, width) for _ in range(blocks))
        self.last = nn.Linear(width, features)
        nn.init.zeros_(self.last.weight)
        nn.init.zeros_(self.last.bias)

    def condition(self, context: Tensor) -> Tensor:
        """The context's share of the work, (B, 1, ·), done once for all draws and solver steps."""
        return self.project(context)[:, None]

    def forward(self, x: Tensor, time: Tensor, condition: Tensor) -> Tensor:
        """x is (B, n, d); time is a scalar or (B, n, 1), from 0 at the data to about 1 at the noise."""
        # The root spreads out the small times, where the field changes fastest.
        phases = time.sqrt() * self.frequencies
        shifts = condition + self.clock(torch.cat([phases.sin(), phases.cos()], -1))
        x = x.clamp(-INPUT_LIMIT, INPUT_LIMIT)
        # Waves of the input let fine structure be learned early (Tancik et al. 2020).
        waves = torch.cat([2 * x, 4 * x], -1)
        hidden = self.first(torch.cat([x, waves.sin(), waves.cos()], -1))
        for inner, outer, shift in zip(self.inner, self.outer, shifts.split(self.width, -1), strict=True):
            hidden = hidden + outer(functional.silu(inner(hidden) + shift))
        return self.last(hidden)


class ContinuousEstimator(Estimator):
    """Carries noise to data along dx/dtime = velocity(x, time; context), with time falling to about 0.

    The density is that of the solver's discrete map, through each step's full Jacobian, and not that of the
    exact ODE: importance weights stay right whatever the solver's error, while each step is one-to-one.
    Steps so coarse that they fold space, or cannot be undone, give a `PosteriorWarning`.
    It costs about d more network calls for each call of a plain draw.
    """

    has_density = True
    settings = OptimiserSettings(effort=2.0, draws=3)

    def __init__(self, network: ResidualNetwork, *, ode_solver: Step, steps: int) -> None:
        super().__init__(network.last.out_features)
        self.network = network.float()
        self.ode_solver, self.steps = ode_solver, steps

    @abstractmethod
    def time(self, t: Tensor) -> Tensor:
        """The time at t in [0, 1]. Training draws t uniformly, and solvers take equal steps in it."""

    @abstractmethod
    def mixture(self, time: Tensor) -> tuple[Tensor, Tensor]:
        """The weights (alpha, sigma) of x = alpha z + sigma noise."""

    @abstractmethod
    def velocity(self, x: Tensor, time: Tensor, condition: Tensor) -> Tensor:
        """dx/dtime at x (B, n, d), given `network.condition(context)`."""

    @abstractmethod
    def denoise(self, x: Tensor, time: Tensor, context: Tensor) -> Tensor:
        """The estimate of E[z | x] at x (B, n, d) and a time that is a scalar tensor or (B, n, 1)."""

    def field(self, context: Tensor) -> Field:
        return partial(self.velocity, condition=self.network.condition(context))

    def grid(self, steps: int | None, like: Tensor) -> Tensor:
        """The solver's times, from noise to data."""
        check_count("steps", steps)
        count = steps or self.steps
        return self.time(torch.linspace(1, 0, count + 1, dtype=like.dtype, device=like.device))

    def training_times(self, rng: Generator, z: Tensor) -> Tensor:
        """Times (B, K, 1), with one of each simulation's K draws in each Kth of the schedule."""
        strata = torch.arange(z.shape[1], dtype=z.dtype, device=z.device)[:, None]
        return self.time((strata + uniform_like(rng, z[..., :1])) / z.shape[1])

    def transport(self, noise: Tensor, context: Tensor, steps: int | None = None) -> Tensor:
        return self._solve(self.ode_solver, noise, context, steps)

    def guided_sample(
        self, rng: Generator, context: Tensor, tilt: LogWeight, n: int, strength: float, steps: int | None
    ) -> Tensor:
        """Add `strength` times the gradient of tilt(E[z | x]) to the score (Chung et al. 2023).

        With x = a z + s noise and a² + s² = 1, the ancestral step of Ho et al. (2020) to (a', s') is
        x' ~ N(r x + a' v / s² (E[z | x] - a x), v), where r = a / a' and v = 1 - r².
        """
        x = self.base_noise(rng, context, n)[0]
        for start, end in pairwise(self.grid(steps or GUIDED_STEPS, x)):
            sd, next_sd = (torch.hypot(*self.mixture(time)) for time in (start, end))
            a, s = (weight / sd for weight in self.mixture(start))
            next_a, next_s = (weight / next_sd for weight in self.mixture(end))
            with torch.enable_grad():
                x = x.detach().requires_grad_()
                denoised = self.denoise(sd * x[None], start, context)[0]
                (slope,) = torch.autograd.grad(tilt(denoised).sum(), x)
            variance = ((s.square() - next_s.square()) / next_a.square()).clamp_max(1)
            mean = (a / next_a * x + next_a * variance / s.square() * (denoised - a * x)).detach()
            push = variance * strength * slope.nan_to_num(0.0, 0.0, 0.0)
            # A steep tilt would throw draws out of the network's range.
            push = push * (3 * variance.sqrt() / push.norm(dim=1, keepdim=True)).clamp_max(1)
            x = mean + push + variance.sqrt() * normal_like(rng, x)
        return x

    def _solve(self, step: Step, noise: Tensor, context: Tensor, steps: int | None) -> Tensor:
        grid = self.grid(steps, context)

        def solve(x: Tensor, context: Tensor) -> tuple[Tensor]:
            field = self.field(context)
            for start, end in pairwise(grid):
                x = step(field, x, start, end)
            return (x,)

        return in_chunks(solve, noise, context, CPU_CHUNK)[0]

    def push(self, noise: Tensor, context: Tensor, steps: int | None = None) -> tuple[Tensor, Tensor]:
        return self._with_jacobians(self._push, noise, context, steps)

    def pull(self, z: Tensor, context: Tensor, steps: int | None = None) -> tuple[Tensor, Tensor]:
        noise, log_det = self._with_jacobians(self._pull, z, context, steps)
        return noise, -log_det

    def _with_jacobians(
        self, solve: Callable[..., tuple[Tensor, ...]], x: Tensor, context: Tensor, steps: int | None
    ) -> tuple[Tensor, Tensor]:
        grid = self.grid(steps, context)
        x, log_det, doubtful = in_chunks(partial(solve, grid=grid), x, context, CPU_CHUNK)
        if (share := doubtful.float().mean()) > MAX_DOUBTFUL:
            warnings.warn(
                f"With {len(grid) - 1} steps the solver is too coarse to be inverted at {share:.1%} of the "
                "points, so their densities are wrong. Use more solver steps.",
                PosteriorWarning,
                stacklevel=3,
            )
        return x, log_det

    def _push(self, x: Tensor, context: Tensor, grid: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        field, log_det = self.field(context), x.new_zeros(x.shape[:2])
        doubtful = torch.zeros_like(log_det, dtype=torch.bool)
        for start, end in pairwise(grid):
            x, jacobian = self._step_with_jacobian(field, x, start, end)
            sign, log_volume = torch.linalg.slogdet(jacobian)
            log_det, doubtful = log_det + log_volume, doubtful | (sign <= 0)
        return x, log_det, doubtful

    def _pull(self, x: Tensor, context: Tensor, grid: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Undo `_push`. A step run backwards is not its inverse, so Newton's method corrects it."""
        field, log_det = self.field(context), x.new_zeros(x.shape[:2])
        doubtful = torch.zeros_like(log_det, dtype=torch.bool)
        for end, start in pairwise(grid.flip(0)):
            goal, x = x, self.ode_solver(field, x, end, start)
            for _ in range(NEWTON_ITERATIONS):
                reached, jacobian = self._step_with_jacobian(field, x, start, end)
                correction = torch.linalg.solve_ex(jacobian, (goal - reached)[..., None]).result[..., 0]
                x = x + correction.clamp(-1 - x.abs(), 1 + x.abs())
            unsettled = (correction.abs() > NEWTON_TOLERANCE * (1 + x.abs())).any(-1)
            sign, log_volume = torch.linalg.slogdet(jacobian)
            log_det, doubtful = log_det + log_volume, doubtful | unsettled | (sign <= 0)
        return x, log_det, doubtful

    def _step_with_jacobian(
        self, field: Field, x: Tensor, start: Tensor, end: Tensor
    ) -> tuple[Tensor, Tensor]:
        moved, pull_back, *_ = torch.func.vjp(lambda x: self.ode_solver(field, x, start, end), x)
        # Draws do not interact, so one backward pass gives one row of every draw's Jacobian.
        basis = torch.eye(self.features, dtype=x.dtype, device=x.device)
        return moved, torch.stack([pull_back(row.expand_as(x))[0] for row in basis], -2)
