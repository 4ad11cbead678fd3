"""Models that the benchmarks share, with their exact posteriors where there are any."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from torch import Tensor


@dataclass(frozen=True)
class RegressionPrior:
    """Independent normals on the intercept and the slope, and any density on the noise's sd."""

    loc: tuple[float, float]
    scale: tuple[float, float]
    sigma: dist.Distribution


def _exact(value: float) -> Tensor:
    return torch.tensor(value, dtype=torch.float64)


STANDARD = RegressionPrior((2.0, 0.0), (3.0, 1.0), dist.Gamma(_exact(1.0), _exact(1.0)))
VAGUE = RegressionPrior((0.0, 0.0), (100.0, 100.0), dist.HalfCauchy(_exact(10.0)))


def regression(N: int, x: Tensor | None = None, y: Tensor | None = None) -> None:
    beta = pyro.sample("beta", dist.Normal(torch.tensor([2.0, 0.0]), torch.tensor([3.0, 1.0])).to_event(1))
    sigma = pyro.sample("sigma", dist.Gamma(1.0, 1.0))
    with pyro.plate("rows", N):
        x = pyro.sample("x", dist.Normal(0.0, 1.0), obs=x)
        pyro.sample("y", dist.Normal(beta[..., 0] + beta[..., 1] * x, sigma), obs=y)


def vague_regression(N: int, x: Tensor | None = None, y: Tensor | None = None) -> None:
    beta = pyro.sample("beta", dist.Normal(torch.zeros(2), 100.0).to_event(1))
    sigma = pyro.sample("sigma", dist.HalfCauchy(10.0))
    with pyro.plate("rows", N):
        x = pyro.sample("x", dist.Normal(0.0, 1.0), obs=x)
        pyro.sample("y", dist.Normal(beta[..., 0] + beta[..., 1] * x, sigma), obs=y)


def eight_schools(sigma: Tensor, y: Tensor | None = None) -> None:
    """The non-centred form."""
    mu = pyro.sample("mu", dist.Normal(0.0, 5.0))
    tau = pyro.sample("tau", dist.HalfCauchy(5.0))
    with pyro.plate("school", len(sigma)):
        theta_trans = pyro.sample("theta_trans", dist.Normal(0.0, 1.0))
        theta = pyro.deterministic("theta", mu + tau * theta_trans, event_dim=0)
        pyro.sample("y", dist.Normal(theta, sigma), obs=y)


def squared_slope(x: Tensor, y: Tensor | None = None) -> None:
    """The data cannot tell the slope's sign, and the prior favours one, so there are two unequal modes."""
    intercept = pyro.sample("intercept", dist.Normal(0.0, 1.0))
    slope = pyro.sample("slope", dist.Normal(0.3, 1.0))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(intercept + slope**2 * x, 0.5), obs=y)


def positive_slope_share(x: Tensor, y: Tensor) -> float:
    """The posterior weight of `squared_slope`'s upper mode, on a grid, with the intercept integrated out."""
    slope = torch.linspace(-6, 6, 12_000, dtype=torch.float64)
    residual = y.double() - slope[:, None] ** 2 * x.double()
    misfit = (residual.square().sum(1) - residual.sum(1).square() / (len(x) + 0.25)) / 0.25
    return ((-misfit - (slope - 0.3).square()) / 2).softmax(0)[slope > 0].sum().item()


def awkward_regressions(seed: int) -> dict[str, tuple[int, Tensor, Tensor]]:
    """Arguments of `regression` that its prior would hardly ever simulate."""
    x, noise = torch.randn(2, 10, generator=torch.Generator().manual_seed(seed))
    y = 2.5 + 0.7 * x + noise
    return {
        "y + 20": (10, x, y + 20),
        "y - 100": (10, x, y - 100),
        "noise of 0.004": (10, x, 2.5 + 0.7 * x + 0.004 * noise),
        "x times 30": (10, 30 * x, y),
        "one outlier of 400": (10, x, torch.cat([torch.tensor([400.0]), y[1:]])),
    }


@dataclass(frozen=True)
class Problem:
    """A model whose last arguments are its `observed` sites, and a way to draw those that come before."""

    model: Callable[..., None]
    inputs: Callable[[], tuple[Any, ...]]
    observed: tuple[str, ...] = ("y",)

    def simulate(self, count: int, seed: int) -> tuple[list[tuple[Any, ...]], dict[str, Tensor]]:
        """Data sets as the model's arguments, and the parameters that made them, by plain runs."""
        datasets, truths = [], []
        with torch.random.fork_rng([]):
            torch.manual_seed(seed)
            for _ in range(count):
                inputs = self.inputs()
                trace = poutine.trace(self.model).get_trace(*inputs)
                values = {name: trace.nodes[name]["value"] for name in trace.stochastic_nodes}
                datasets.append((*inputs, *(values.pop(name) for name in self.observed)))
                truths.append(values)
        names = [name for name, value in truths[0].items() if value.is_floating_point()]
        return datasets, {name: torch.stack([truth[name] for truth in truths]) for name in names}


PROBLEMS = {
    "regression": Problem(regression, lambda: (10,), ("x", "y")),
    "squared slope": Problem(squared_slope, lambda: (torch.randn(20),)),
}


def exact_regression(
    x: Tensor, y: Tensor, num_draws: int, prior: RegressionPrior = STANDARD
) -> tuple[dict[str, Tensor], float]:
    """Float64 posterior draws, and the log evidence log p(x, y), which includes the density of x.

    Given sigma, y ~ Normal(X m, X S^2 X' + sigma^2 I), for the prior's location m and scale S. One SVD,
    X S = U D V', gives this density on a whole grid over log sigma, and the conditional draws of beta.
    """
    x, y = torch.as_tensor(x, dtype=torch.float64), torch.as_tensor(y, dtype=torch.float64)
    if x.dim() != 1 or x.shape != y.shape or not (x + y).isfinite().all():
        raise ValueError("x and y must be finite vectors of one length.")
    loc, scale = x.new_tensor(prior.loc), x.new_tensor(prior.scale)
    design = torch.stack([torch.ones_like(x), x], -1)
    left, singular, right = torch.linalg.svd(design * scale, full_matrices=False)
    residual = y - design @ loc
    projected = left.T @ residual
    unexplained = (residual - left @ projected).square().sum() if len(y) > len(singular) else 0.0

    def log_joint(log_sigma: Tensor) -> Tensor:
        noise = (2 * log_sigma).exp()
        variances = singular.square() + noise[:, None]
        inside = (variances.log() + projected.square() / variances).sum(-1)
        outside = 2 * (len(y) - len(singular)) * log_sigma + unexplained / noise
        log_likelihood = -(inside + outside + len(y) * math.log(2 * math.pi)) / 2
        return log_likelihood + prior.sigma.log_prob(log_sigma.exp()) + log_sigma

    # A wide grid finds every mode, and a second one resolves the stretch that holds them.
    wide = torch.linspace(-40, 40, 16_001, dtype=torch.float64)
    heights = log_joint(wide)
    first, last = (heights > heights.max() - 25).nonzero()[[0, -1], 0].tolist()
    if first == 0 or last == len(wide) - 1:
        raise ValueError("The posterior of sigma runs off the grid.")
    grid = torch.linspace(wide[first - 1], wide[last + 1], 20_001, dtype=torch.float64)
    heights, spacing = log_joint(grid), grid[1] - grid[0]
    log_evidence = heights.logsumexp(0) + spacing.log() - (x.square() + math.log(2 * math.pi)).sum() / 2

    cells = torch.multinomial(heights.softmax(0), num_draws, replacement=True)
    sigma = (grid[cells] + spacing * (torch.rand(num_draws, dtype=torch.float64) - 0.5)).exp()[:, None]
    # Matheron's rule: a prior draw, moved by the misfit of the data that it would have made.
    standard = torch.randn(num_draws, 2, dtype=torch.float64)
    made = singular * (standard @ right.T) + sigma * torch.randn(num_draws, len(singular), dtype=sigma.dtype)
    standard = standard + ((projected - made) * singular / (singular.square() + sigma.square())) @ right
    return {"beta": loc + scale * standard, "sigma": sigma[:, 0]}, log_evidence.item()
