"""The ten tasks of Lueckmann et al. 2021, "Benchmarking Simulation-Based Inference", as Pyro models.

Each is `model(x=None)` with the latent site "theta" and the observed site "x". The data folder holds one
`<task>.npz` for each task, with sbibm's observations, reference draws and constants.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from torch import Tensor
from torch.distributions import constraints

from pyro_amortize.randomness import seeded

Model = Callable[..., Tensor]

TASK_NAMES = (
    "gaussian_linear",
    "gaussian_linear_uniform",
    "gaussian_mixture",
    "two_moons",
    "slcp",
    "slcp_distractors",
    "bernoulli_glm",
    "bernoulli_glm_raw",
    "sir",
    "lotka_volterra",
)


@dataclass(frozen=True)
class Task:
    name: str
    model: Model
    observations: Tensor
    """(observation, *shape of the site "x"); row i is sbibm's observation i + 1."""
    true_parameters: Tensor
    """(observation, parameter)"""
    reference: Tensor
    """Exact posterior draws, (observation, draw, parameter)."""


class Simulated(dist.TorchDistribution):
    """A vector with no density: `simulate(theta)` draws it, keeping its nuisance noise to itself."""

    arg_constraints = {}  # noqa: RUF012
    support = constraints.real_vector

    def __init__(self, simulate: Callable[[Tensor], Tensor], theta: Tensor, size: int) -> None:
        self.simulate, self.theta = simulate, theta
        super().__init__(theta.shape[:-1], torch.Size([size]), validate_args=False)

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        return self.simulate(self.theta.expand(*sample_shape, *self.theta.shape))


def box(half_width: float, size: int) -> dist.TorchDistribution:
    return dist.Uniform(torch.full((size,), -half_width), half_width).to_event(1)


def gaussian_linear(x: Tensor | None = None) -> Tensor:
    theta = pyro.sample("theta", dist.Normal(torch.zeros(10), math.sqrt(0.1)).to_event(1))
    return pyro.sample("x", dist.Normal(theta, math.sqrt(0.1)).to_event(1), obs=x)


def gaussian_linear_uniform(x: Tensor | None = None) -> Tensor:
    theta = pyro.sample("theta", box(1.0, 10))
    return pyro.sample("x", dist.Normal(theta, math.sqrt(0.1)).to_event(1), obs=x)


def simulate_mixture(theta: Tensor) -> Tensor:
    scale = torch.where(torch.rand(*theta.shape[:-1], 1) < 0.5, 1.0, 0.1)
    return theta + scale * torch.randn(theta.shape)


def gaussian_mixture(x: Tensor | None = None) -> Tensor:
    theta = pyro.sample("theta", box(10.0, 2))
    return pyro.sample("x", Simulated(simulate_mixture, theta, 2), obs=x)


def simulate_moon(theta: Tensor) -> Tensor:
    first, second = theta.unbind(-1)
    angle = math.pi * (torch.rand(first.shape) - 0.5)
    radius = 0.1 + 0.01 * torch.randn(first.shape)
    across = 0.25 - (first + second).abs() / math.sqrt(2) + radius * angle.cos()
    along = (second - first) / math.sqrt(2) + radius * angle.sin()
    return torch.stack([across, along], -1)


def two_moons(x: Tensor | None = None) -> Tensor:
    theta = pyro.sample("theta", box(1.0, 2))
    return pyro.sample("x", Simulated(simulate_moon, theta, 2), obs=x)


def slcp_factor(theta: Tensor) -> Tensor:
    """The covariance's Cholesky factor, written so that float32 cannot make it singular."""
    s, t, rho, jitter = theta[..., 2].square(), theta[..., 3].square(), theta[..., 4].tanh(), 1e-6
    first = (s.square() + jitter).sqrt()
    second = (t.square() * (1 - (rho * s / first).square()) + jitter).sqrt()
    entries = [first, torch.zeros_like(first), rho * s * t / first, second]
    return torch.stack(entries, -1).unflatten(-1, (2, 2))


def slcp(x: Tensor | None = None) -> Tensor:
    theta = pyro.sample("theta", box(3.0, 5))
    with pyro.plate("points", 4):
        return pyro.sample("x", dist.MultivariateNormal(theta[..., :2], scale_tril=slcp_factor(theta)), obs=x)


def slcp_distractors(locations: Tensor, factors: Tensor, permutation: Tensor) -> Model:
    components, size = locations.shape

    def simulate(theta: Tensor) -> Tensor:
        batch = theta.shape[:-1]
        points = theta[..., None, :2] + torch.randn(*batch, 4, 2) @ slcp_factor(theta).mT
        # Every component is drawn and one is kept: indexing would copy a 92 by 92 factor for each simulation.
        chosen = (torch.rand(*batch, 1) * components).floor() == torch.arange(components)
        normals = (torch.randn(*batch, size) @ factors.flatten(0, 1).T).unflatten(-1, (components, size))
        half_chi_squared = torch.randn(*batch, 1, 2).square().mean(-1, keepdim=True)
        distractors = ((locations + normals * half_chi_squared.rsqrt()) * chosen[..., None]).sum(-2)
        return torch.cat([points.flatten(-2), distractors], -1)[..., permutation]

    def model(x: Tensor | None = None) -> Tensor:
        theta = pyro.sample("theta", box(3.0, 5))
        return pyro.sample("x", Simulated(simulate, theta, len(permutation)), obs=x)

    return model


def bernoulli_glm(design: Tensor, precision: Tensor, raw: bool) -> Model:
    prior = dist.MultivariateNormal(torch.zeros(len(precision)), precision_matrix=precision)

    def simulate_sums(theta: Tensor) -> Tensor:
        chances = (theta @ design.T).sigmoid()
        return (torch.rand(chances.shape) < chances).to(design.dtype) @ design

    def model(x: Tensor | None = None) -> Tensor:
        theta = pyro.sample("theta", prior)
        if raw:
            return pyro.sample("x", dist.Bernoulli(logits=theta @ design.T).to_event(1), obs=x)
        return pyro.sample("x", Simulated(simulate_sums, theta, design.shape[1]), obs=x)

    return model


def solve(rates: Callable[[Tensor], Tensor], state: Tensor, gap: float, steps: int) -> Tensor:
    """The state (..., 2, time) at ten times `gap` apart, from 0, with `steps` RK4 steps in each gap."""
    size, states = gap / steps, [state]
    for _ in range(9):
        for _ in range(steps):
            first = rates(state)
            second = rates(state + size / 2 * first)
            third = rates(state + size / 2 * second)
            fourth = rates(state + size * third)
            state = state + size / 6 * (first + 2 * (second + third) + fourth)
        states.append(state)
    return torch.stack(states, -1)


def sir(x: Tensor | None = None) -> Tensor:
    prior = dist.LogNormal(torch.tensor([0.4, 0.125]).log(), torch.tensor([0.5, 0.2]))
    theta = pyro.sample("theta", prior.to_event(1))
    # The state is the log of the susceptible and infected shares.
    coupling = theta[..., :1] * torch.tensor([-1.0, 1.0])
    growth = theta[..., 1:] * torch.tensor([0.0, -1.0])
    start = torch.tensor([math.log1p(-1e-6), math.log(1e-6)]).expand_as(growth)
    states = solve(lambda state: growth + coupling * state.exp().flip(-1), start, gap=17.0, steps=34)
    infected = states[..., 1, :].exp().clamp(0, 1)
    return pyro.sample("x", dist.Binomial(1000, infected).to_event(1), obs=x)


def lotka_volterra(x: Tensor | None = None) -> Tensor:
    theta = pyro.sample("theta", dist.LogNormal(torch.tensor([-0.125, -3.0, -0.125, -3.0]), 0.5).to_event(1))
    # The state is the log of the numbers of prey and predators.
    growth = theta[..., 0::2] * torch.tensor([1.0, -1.0])
    coupling = theta[..., 1::2] * torch.tensor([-1.0, 1.0])
    start = torch.tensor([math.log(30.0), 0.0]).expand_as(growth)
    states = solve(lambda state: growth + coupling * state.exp().flip(-1), start, gap=2.1, steps=84)
    log_sizes = states.flatten(-2).clamp(math.log(1e-10), math.log(1e4))
    return pyro.sample("x", dist.LogNormal(log_sizes, 0.1).to_event(1), obs=x)


def load_task(name: str, data_folder: str | Path) -> Task:
    """The model, observations and reference draws of one of TASK_NAMES."""
    if name not in TASK_NAMES:
        raise ValueError(f"The task must be one of {', '.join(TASK_NAMES)}, not {name!r}.")
    with np.load(Path(data_folder) / f"{name}.npz") as file:
        arrays = {key: torch.from_numpy(array) for key, array in file.items()}
    data = {
        key: array.to(torch.get_default_dtype()) if array.is_floating_point() else array
        for key, array in arrays.items()
    }
    if name == "slcp_distractors":
        model = slcp_distractors(data["distractor_loc"], data["distractor_factor"], data["permutation"])
    elif name.startswith("bernoulli_glm"):
        model = bernoulli_glm(data["design_matrix"], data["prior_precision"], raw=name.endswith("raw"))
    else:
        plain = (
            gaussian_linear,
            gaussian_linear_uniform,
            gaussian_mixture,
            two_moons,
            slcp,
            sir,
            lotka_volterra,
        )
        model = next(model for model in plain if model.__name__ == name)
    observations = data["observation"].unflatten(1, (4, 2)) if name == "slcp" else data["observation"]
    return Task(name, model, observations, data["true_parameters"], data["reference"])


def sample_mixture(x: Tensor, count: int) -> Tensor:
    """The likelihood is symmetric in theta and x, so its draws inside the prior's box are the posterior's."""
    return _inside(lambda: simulate_mixture(x.expand(10 * count, 2)), 10.0, count)


def sample_moons(x: Tensor, count: int) -> Tensor:
    """Draw the simulator's noise, and solve for theta."""

    def draw() -> Tensor:
        across, along = (simulate_moon(torch.zeros(10 * count, 2)) - x).unbind(-1)
        signed = across * torch.randn(across.shape).sign()
        return torch.stack([signed + along, signed - along], -1)[across > 0] / math.sqrt(2)

    return _inside(draw, 1.0, count)


def sample_sir(x: Tensor, count: int, side: int = 80) -> Tensor:
    """From a grid over log theta, which is laid over the posterior that the grid before it found."""
    cells = torch.cartesian_prod(*[torch.linspace(-6, 6, side)] * 2)
    loc, scale = torch.tensor([0.4, 0.125]).log(), torch.tensor([0.5, 0.2]).diag()
    for _ in range(3):
        points = loc + cells @ scale.T
        trace = poutine.trace(poutine.condition(sir, {"theta": points.exp()})).get_trace(x)
        terms = [trace.nodes[name]["fn"].log_prob(trace.nodes[name]["value"]) for name in ("theta", "x")]
        picks = torch.multinomial((points.sum(1) + sum(terms)).softmax(0), count, replacement=True)
        draws = points[picks] + (torch.rand(count, 2) - 0.5) * 12 / (side - 1) @ scale.T
        loc, scale = draws.mean(0), torch.linalg.cholesky(draws.T.cov())
    return draws.exp()


def _inside(draw: Callable[[], Tensor], half_width: float, count: int) -> Tensor:
    kept = torch.zeros(0, 2)
    while len(kept) < count:
        new = draw()
        kept = torch.cat([kept, new[(new.abs() < half_width).all(1)]])
    return kept[:count]


EXACT_SAMPLERS = {"gaussian_mixture": sample_mixture, "two_moons": sample_moons, "sir": sample_sir}


def from_prior(task: Task, count: int) -> Task:
    """A task of `EXACT_SAMPLERS`, with `count` more observations that are simulated from its prior."""
    with seeded(0):
        with pyro.plate("observations", count):
            sites = poutine.trace(task.model).get_trace().nodes
        x, theta = sites["x"]["value"], sites["theta"]["value"]
        reference = torch.stack([EXACT_SAMPLERS[task.name](row, task.reference.shape[1]) for row in x])
    pairs = (task.observations, x), (task.true_parameters, theta), (task.reference, reference)
    return Task(task.name, task.model, *(torch.cat(pair) for pair in pairs))
