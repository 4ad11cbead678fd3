"""Families of Pyro models with exact posteriors: modes, spikes, funnels, ridges and plain ones.

Each family is a function from a random generator and a dimension to a `Posterior`.

No component is a needle in a haystack: at least one prior draw in 4,000 lands in its basin, the region where
it is the densest of the posterior's components. A mixture that breaks this rule is drawn again with widths
that differ less. The other families meet it by construction. Nothing else is rejected, and no sampler is run.
"""

import itertools
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from numpy.random import Generator
from scipy import special, stats
from scipy.spatial.distance import pdist

Draws = dict[str, np.ndarray]

PRIOR_DRAWS, LEAST_HITS = 20_000, 5  # the rule above
LEAST_MASS = 0.06  # of a mixture's component, so that losing any one is over the benchmark's 5%
FEW = 3  # the most coordinates that count as few


class Posterior(NamedTuple):
    """A model, its data, and what is known of the answer.

    Attributes:
        sample: Gives so many exact, independent draws by site.
        statistics: From draws, the numbers whose tails are compared, each with a value for each draw.
        component: From draws, the number of the mode or spike that each lies in.
    """

    model: Callable[[torch.Tensor], None]
    y: torch.Tensor
    sample: Callable[[Generator, int], Draws]
    statistics: Callable[[Draws], dict[str, np.ndarray]]
    component: Callable[[Draws], np.ndarray] | None = None


class Mixture(NamedTuple):
    """Normals with diagonal covariances. `loc` and `scale` have a row for each component."""

    weight: np.ndarray
    loc: np.ndarray
    scale: np.ndarray

    def sample(self, rng: Generator, count: int) -> np.ndarray:
        chosen = rng.choice(len(self.weight), count, p=self.weight)
        return self.loc[chosen] + self.scale[chosen] * rng.normal(size=(count, self.loc.shape[1]))

    def densest(self, x: np.ndarray) -> np.ndarray:
        precision = self.scale**-2
        squares = x**2 @ precision.T - 2 * x @ (self.loc * precision).T + (self.loc**2 * precision).sum(1)
        return (np.log(self.weight) - np.log(self.scale).sum(1) - squares / 2).argmax(1)


def log_uniform(rng: Generator, low: float, high: float, size: int | None = None) -> np.ndarray:
    return np.exp(rng.uniform(np.log(low), np.log(high), size))


def modes(rng: Generator, dim: int, in_prior: bool, few: bool) -> Posterior:
    """Two to four modes at least 6 sds apart, whose widths differ by up to 10 times."""
    count, apart = rng.integers(2, 5), _coordinates(rng, dim, few)
    unequal = apart | (rng.random() < 0.5)
    log_width = rng.permutation(np.linspace(0, -rng.uniform(0.3, np.log(10)), count))
    loc = rng.normal(size=(count, dim)) * apart
    if apart.sum() == 1:  # or two modes could be so close that the others are out of all proportion
        loc[:, apart] = rng.uniform(1, 2, (count, 1)).cumsum(0)
    loc *= log_uniform(rng, 6, 12 + 4 * apart.sum() ** 0.5) / pdist(loc).min()
    return _findable_mixture(rng, loc - loc.mean(0), np.outer(log_width, unequal), in_prior)


def spikes(rng: Generator, dim: int, in_prior: bool) -> Posterior:
    """One or two components inside a wide one, and up to 1,000 times narrower."""
    # A likelihood's spike in many coordinates could never be found.
    count, narrow = rng.integers(1, 3), _coordinates(rng, dim, few=not in_prior or rng.random() < 0.5)
    log_width = np.r_[0, -np.log(log_uniform(rng, 10, 1000, count))]
    loc = np.r_[0, rng.uniform(0, 1, count)][:, None] * rng.normal(size=(count + 1, dim)) * narrow
    return _findable_mixture(rng, loc, np.outer(log_width, narrow), in_prior)


def folds(rng: Generator, dim: int) -> Posterior:
    """One or two latents are seen only through a lopsided square, which gives two or four modes."""
    count = min(dim, rng.integers(1, 3))
    mean, steep = rng.uniform(-0.7, 0.7, count), log_uniform(rng, 0.5, 4, count)
    noise, y = log_uniform(rng, 0.01, 0.2, count), rng.uniform(1, 2.5, count)
    grid = np.linspace(-4, 4, 80_001)[:, None]
    heights = stats.norm.logpdf(grid, mean) + stats.norm.logpdf(
        y, np.where(grid < 0, steep, 1) * grid**2, noise
    )
    mean, steep, noise = map(_tensor, (mean, steep, noise))

    def model(y):
        a = pyro.sample("a", dist.Normal(mean, 1.0).to_event(1))
        pyro.sample("y", dist.Normal(torch.where(a < 0, steep, 1.0) * a**2, noise).to_event(1), obs=y)

    def sample(rng, size):
        return {"a": np.stack([_on_grid(rng, size, grid[:, 0], column) for column in heights.T], 1)}

    def component(draws):
        return (draws["a"] > 0) @ 2 ** np.arange(count)

    posterior = Posterior(model, _tensor(y), sample, partial(_ends, "a"), component)
    return _with_rest(rng, posterior, dim - count)


def funnel(rng: Generator, dim: int, centred: bool) -> Posterior:
    """Effects with an unknown scale. Weak data leave a neck if centred, and strong data make one if not."""
    groups, spread, is_cauchy = max(dim - 1, 1), rng.uniform(0.75, 2), rng.random() < 0.5
    noise = log_uniform(rng, 0.1, 30) * log_uniform(rng, 0.5, 2, groups)
    y = rng.normal(0, np.hypot(1, noise))
    grid = np.linspace(-16, 12, 5601)
    heights = (stats.halfcauchy(scale=spread) if is_cauchy else stats.lognorm(spread)).logpdf(np.exp(grid))
    heights += grid + stats.norm.logpdf(y, 0, np.hypot(np.exp(grid)[:, None], noise)).sum(1)
    se = _tensor(noise)

    def model(y):
        tau = pyro.sample("tau", dist.HalfCauchy(spread) if is_cauchy else dist.LogNormal(0.0, spread))
        with pyro.plate("groups", groups):
            effect = pyro.sample("effect", dist.Normal(0.0, tau if centred else 1.0))
            pyro.sample("y", dist.Normal(effect if centred else tau * effect, se), obs=y)

    def sample(rng, size):
        tau = np.exp(_on_grid(rng, size, grid, heights))[:, None]
        effect = rng.normal(*_conjugate(0, tau, y, noise))
        return {"tau": tau[:, 0], "effect": effect if centred else effect / tau}

    return Posterior(model, _tensor(y), sample, lambda draws: {"tau": draws["tau"]} | _ends("effect", draws))


def ridge(rng: Generator, dim: int, curved: bool) -> Posterior:
    """The data tie `b` to a long-tailed `a`, along a line, a parabola or a hyperbola."""
    shape = rng.choice(["parabola", "hyperbola"]) if curved else "line"
    count, df, wide = int(np.clip(dim - 1, 1, rng.integers(1, FEW + 1))), rng.uniform(2, 6), 10.0
    slope, y = rng.choice([-1, 1], count) * rng.uniform(0.5, 1.5, count), rng.normal(0, 3, count)
    noise = log_uniform(rng, 0.1, 1) if curved else log_uniform(rng, 0.01, 0.3)
    grid = np.linspace(-12, 12, 24_001)
    if shape == "hyperbola":
        to_a, heights = np.exp, stats.halfcauchy.logpdf(np.exp(grid)) + grid
    else:
        wide = log_uniform(rng, 10, 100)
        to_a, heights = np.sinh, stats.t.logpdf(np.sinh(grid), df) + np.log(np.cosh(grid))

    def linear(a, slope):
        """The mean of y is gain * b + offset."""
        return (slope * a, 0.0) if shape == "hyperbola" else (1.0, slope * (a * a if curved else a))

    gain, offset = linear(to_a(grid)[:, None], slope)
    heights += stats.norm.logpdf(y, offset, np.hypot(gain * wide, noise)).sum(1)
    slopes = _tensor(slope)

    def model(y):
        a = pyro.sample("a", dist.HalfCauchy(1.0) if shape == "hyperbola" else dist.StudentT(df))
        b = pyro.sample("b", dist.Normal(torch.zeros(count), float(wide)).to_event(1))
        gain, offset = linear(a[..., None], slopes)
        pyro.sample("y", dist.Normal(gain * b + offset, float(noise)).to_event(1), obs=y)

    def sample(rng, size):
        a = to_a(_on_grid(rng, size, grid, heights))
        gain, offset = linear(a[:, None], slope)
        return {"a": a, "b": rng.normal(*_conjugate(0, wide, (y - offset) / gain, noise / np.abs(gain)))}

    def statistics(draws):
        return {"a": draws["a"], "|a|": np.abs(draws["a"])} | _ends("b", draws)

    return _with_rest(rng, Posterior(model, _tensor(y), sample, statistics), dim - 1 - count)


def regression(rng: Generator, dim: int) -> Posterior:
    """A normal posterior, from correlated columns of unequal scale."""
    rows = round(5 + dim * log_uniform(rng, 0.5, 4))
    x = rng.normal(size=(rows, dim)) + rng.uniform(0, 2) * rng.normal(size=(rows, 1))
    x *= log_uniform(rng, 0.2, 5, dim)
    y = x @ rng.normal(size=dim) + rng.normal(size=rows)
    covariance, columns = np.linalg.inv(np.eye(dim) + x.T @ x), _tensor(x.T)

    def model(y):
        w = pyro.sample("w", dist.Normal(torch.zeros(dim), 1.0).to_event(1))
        pyro.sample("y", dist.Normal(w @ columns, 1.0).to_event(1), obs=y)

    def sample(rng, size):
        return {"w": rng.multivariate_normal(covariance @ x.T @ y, covariance, size, method="cholesky")}

    return Posterior(model, _tensor(y), sample, partial(_ends, "w"))


def rates(rng: Generator, dim: int) -> Posterior:
    """Skewed, positive latents: the rates of small counts."""
    shape, exposure = rng.uniform(0.5, 3), log_uniform(rng, 0.3, 10, dim)
    y, exposures = rng.poisson(exposure * rng.gamma(shape, size=dim)), _tensor(exposure)

    def model(y):
        with pyro.plate("units", dim):
            pyro.sample("y", dist.Poisson(exposures * pyro.sample("rate", dist.Gamma(shape, 1.0))), obs=y)

    def sample(rng, size):
        return {"rate": rng.gamma(shape + y, 1 / (1 + exposure), (size, dim))}

    return Posterior(model, _tensor(y), sample, partial(_ends, "rate"))


def _findable_mixture(rng: Generator, loc: np.ndarray, log_scale: np.ndarray, in_prior: bool) -> Posterior:
    """The components are given in units of the widest. Each coordinate then gets a unit of its own."""
    count, dim = loc.shape
    mass = LEAST_MASS + (1 - count * LEAST_MASS) * rng.dirichlet(np.ones(count))
    unit, differs = log_uniform(rng, 0.3, 3, dim), np.ptp(loc, axis=0) + np.ptp(log_scale, axis=0) > 0
    for attempt in itertools.count():
        scale = np.exp(0.8**attempt * log_scale)
        # The other factor, a single normal, is wide enough to hold every component.
        extent = (
            np.linalg.norm(loc, axis=1).max() + differs.sum() ** 0.5 if in_prior else 1 + np.abs(loc).max(0)
        )
        other = np.where(differs, extent * log_uniform(rng, 0.7, 3), log_uniform(rng, 0.3, 10, dim))
        centre = 0.5 * rng.normal(size=dim) * (np.hypot(1, loc.std(0)) if in_prior else other)
        parts = [unit * part for part in (loc, scale, centre, other)]
        posterior, prior, exact = _mixture(mass, *parts, in_prior)
        if np.bincount(exact.densest(prior.sample(rng, PRIOR_DRAWS)), minlength=count).min() >= LEAST_HITS:
            return posterior


def _mixture(mass, loc, scale, centre, other, in_prior: bool) -> tuple[Posterior, Mixture, Mixture]:
    """A mixture times Normal(centre, other), weighted to leave `mass`. Also its prior and its posterior."""
    logits = special.log_softmax(np.log(mass) - stats.norm.logpdf(centre, loc, np.hypot(scale, other)).sum(1))
    exact = Mixture(mass, *_conjugate(loc, scale, centre, other))
    prior = (
        Mixture(np.exp(logits), loc, scale) if in_prior else Mixture(np.ones(1), centre[None], other[None])
    )
    direction = (exact.loc[0] - exact.loc[-1]) / exact.scale.max(0) ** 2
    logits, loc, scale, centre, other = map(_tensor, (logits, loc, scale, centre, other))

    def mixed(loc):
        return dist.MixtureSameFamily(dist.Categorical(logits=logits), dist.Normal(loc, scale).to_event(1))

    def mixed_prior(y):
        pyro.sample("y", dist.Normal(pyro.sample("x", mixed(loc)), other).to_event(1), obs=y)

    def mixed_likelihood(y):
        x = pyro.sample("x", dist.Normal(centre, other).to_event(1))
        pyro.sample("y", mixed(x[..., None, :] - loc), obs=y)

    posterior = Posterior(
        *((mixed_prior, centre) if in_prior else (mixed_likelihood, torch.zeros_like(centre))),
        lambda rng, size: {"x": exact.sample(rng, size)},
        lambda draws: {"x across the components": draws["x"] @ direction} | _ends("x", draws),
        lambda draws: exact.densest(draws["x"]),
    )
    return posterior, prior, exact


def _with_rest(rng: Generator, posterior: Posterior, count: int) -> Posterior:
    """Add independent normal latents, which hide the hard coordinates among easy ones."""
    if count < 1:
        return posterior
    noise, size = log_uniform(rng, 0.1, 10, count), len(posterior.y)
    y, se = rng.normal(0, np.hypot(1, noise)), _tensor(noise)

    def model(y):
        posterior.model(y[:size])
        rest = pyro.sample("rest", dist.Normal(torch.zeros(count), 1.0).to_event(1))
        pyro.sample("y_rest", dist.Normal(rest, se).to_event(1), obs=y[size:])

    def sample(rng, size):
        return posterior.sample(rng, size) | {"rest": rng.normal(*_conjugate(0, 1, y, noise), (size, count))}

    return posterior._replace(model=model, y=torch.cat([posterior.y, _tensor(y)]), sample=sample)


def _coordinates(rng: Generator, dim: int, few: bool) -> np.ndarray:
    return rng.permutation(dim) < (rng.integers(1, FEW + 1) if few else dim)


def _conjugate(loc, scale, y, noise) -> tuple[np.ndarray, np.ndarray]:
    """The mean and sd of x, where x ~ Normal(loc, scale) and y ~ Normal(x, noise)."""
    variance = 1 / (scale**-2 + noise**-2)
    return variance * (loc / scale**2 + y / noise**2), variance**0.5


def _on_grid(rng: Generator, count: int, grid: np.ndarray, log_density: np.ndarray) -> np.ndarray:
    """Draws of one number, whose density is known on a fine, even grid."""
    cell = rng.choice(grid, count, p=special.softmax(log_density))
    return cell + (grid[1] - grid[0]) * rng.uniform(-0.5, 0.5, count)


def _ends(site: str, draws: Draws) -> dict[str, np.ndarray]:
    values = draws[site]
    return {f"{site}[0]": values[:, 0], f"{site}[-1]": values[:, -1], f"the sum of {site}": values.sum(1)}


def _tensor(values: np.ndarray) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.get_default_dtype())
