"""Models that the benchmarks share, with their exact posteriors where there are any."""

import math
from dataclasses import dataclass

import pyro
import pyro.distributions as dist
import torch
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

# The estimated effects of coaching, and their standard errors (Rubin 1981).
SCHOOL_EFFECTS = torch.tensor([28.0, 8.0, -3.0, 7.0, -1.0, 1.0, 18.0, 12.0])
SCHOOL_ERRORS = torch.tensor([15.0, 10.0, 16.0, 11.0, 9.0, 11.0, 10.0, 18.0])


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
