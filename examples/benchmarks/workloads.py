"""Fourteen everyday models, each written once for Pyro and for NumPyro, with data of the usual size.

    model, data = load("regression")  # or load("regression", "numpyro")
    model(*data(seed))  # each seed is another data set

`radon` and `seeds` read posteriordb's data from the folder that PYRO_AMORTIZE_DATA names.
"""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator

Model = Callable[..., None]
Workload = tuple[Model, Callable[[Generator], tuple[np.ndarray, ...]]]


class Library(NamedTuple):
    """What a model needs of Pyro or NumPyro. `xp` is the array module."""

    sample: Any
    plate: Any
    dist: Any
    xp: Any
    scan: Callable[..., Any]
    array: Callable[[np.ndarray], Any]
    factor: Any


WORKLOADS: dict[str, Callable[[Library], Workload]] = {}
# These are fitted to hundreds of units, and the others mostly once.
MANY = ("regression", "ragged_logistic", "eight_schools", "q_learning", "dose_curve", "growth_groups")


def load(workload: str | Callable[[Library], Workload], library: str = "pyro") -> tuple[Model, Any]:
    """The model, and a function from a seed to its arguments. With "numpy", only the data are of use."""
    lib = {"pyro": _pyro, "numpyro": _numpyro, "numpy": _numpy}[library]()
    model, simulate = (WORKLOADS[workload] if isinstance(workload, str) else workload)(lib)
    return model, lambda seed=0: tuple(map(lib.array, simulate(np.random.default_rng(seed))))


def _pyro() -> Library:
    import pyro
    import torch

    def scan(step, state, *series):
        """The plain loop that a Pyro user writes."""
        outputs = []
        for values in zip(*series, strict=True):
            state, output = step(state, *values)
            outputs.append(output)
        return torch.stack(outputs)

    def array(values):
        tensor = torch.as_tensor(values)
        return tensor.to(torch.get_default_dtype()) if tensor.is_floating_point() else tensor

    return Library(pyro.sample, pyro.plate, pyro.distributions, torch, scan, array, pyro.factor)


def _numpyro() -> Library:
    import jax
    import numpyro

    def scan(step, state, *series):
        return jax.lax.scan(lambda state, values: step(state, *values), state, series)[1]

    xp = jax.numpy
    return Library(numpyro.sample, numpyro.plate, numpyro.distributions, xp, scan, xp.asarray, numpyro.factor)


def _numpy() -> Library:
    return Library(None, None, None, np, None, np.asarray, None)


def _listed(workload: Callable[[Library], Workload]) -> Callable[[Library], Workload]:
    WORKLOADS[workload.__name__] = workload
    return workload


def bernoulli(rng: Generator, logits: Any) -> np.ndarray:
    return (rng.logistic(size=np.shape(logits)) < logits).astype(float)


def _posteriordb(name: str, *columns: str) -> list[np.ndarray]:
    if "PYRO_AMORTIZE_DATA" not in os.environ:
        raise FileNotFoundError(f"Set PYRO_AMORTIZE_DATA to a folder that holds posteriordb/{name}.json.")
    data = json.loads(Path(os.environ["PYRO_AMORTIZE_DATA"], "posteriordb", f"{name}.json").read_text())
    return [np.array(data[column], float) for column in columns]


@_listed
def regression(lib: Library) -> Workload:
    """A line through 10 points."""
    sample, plate, dist, *_ = lib

    def model(x, y):
        a = sample("a", dist.Normal(2.0, 3.0))
        b = sample("b", dist.Normal(0.0, 1.0))
        sigma = sample("sigma", dist.Gamma(1.0, 1.0))
        with plate("rows", len(x)):
            sample("y", dist.Normal(a + b * x, sigma), obs=y)

    def simulate(rng):
        x = rng.normal(size=10)
        return x, rng.normal(2, 3) + rng.normal() * x + rng.exponential() * rng.normal(size=10)

    return model, simulate


@_listed
def ragged_logistic(lib: Library) -> Workload:
    """Six coefficients. Each unit has its own number of rows, 30 to 400."""
    sample, plate, dist, xp, *_ = lib

    def model(x, y):
        w = sample("w", dist.Normal(xp.zeros(6), 1.0).to_event(1))
        with plate("rows", len(x)):
            sample("y", dist.Bernoulli(logits=x @ w), obs=y)

    def simulate(rng):
        x = rng.normal(size=(rng.integers(30, 401), 6))
        x[:, 0] = 1
        return x, bernoulli(rng, x @ rng.normal(size=6))

    return model, simulate


@_listed
def eight_schools(lib: Library) -> Workload:
    """Non-centred, with effects from the prior."""
    sample, plate, dist, *_ = lib

    def model(se, y):
        mu = sample("mu", dist.Normal(0.0, 5.0))
        tau = sample("tau", dist.HalfCauchy(5.0))
        with plate("schools", len(se)):
            sample("y", dist.Normal(mu + tau * sample("eta", dist.Normal(0.0, 1.0)), se), obs=y)

    def simulate(rng):
        se = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])
        effects = rng.normal(0, 5) + 5 * abs(rng.standard_cauchy()) * rng.normal(size=8)
        return se, effects + se * rng.normal(size=8)

    return model, simulate


@_listed
def q_learning(lib: Library) -> Workload:
    """A two-armed bandit over 100 trials. Each choice depends on all earlier choices and rewards."""
    sample, plate, dist, xp, scan, *_ = lib

    def model(payoffs, choice):
        rate = sample("rate", dist.Beta(2.0, 2.0))
        greed = sample("greed", dist.LogNormal(1.0, 0.5))

        def step(q, payoff, arm):
            return q + rate * xp.stack([1 - arm, arm]) * (payoff - q), greed * (q[1] - q[0])

        logits = scan(step, xp.zeros(2), payoffs, choice)
        with plate("trials", len(choice)):
            sample("choice", dist.Bernoulli(logits=logits), obs=choice)

    def simulate(rng):
        payoffs, q, choice = (rng.random((100, 2)) < [0.3, 0.7]).astype(float), np.zeros(2), []
        rate, greed = rng.beta(2, 2), rng.lognormal(1, 0.5)
        for payoff in payoffs:
            choice.append(arm := int(bernoulli(rng, greed * (q[1] - q[0]))))
            q[arm] += rate * (payoff[arm] - q[arm])
        return payoffs, np.array(choice, float)

    return model, simulate


@_listed
def dose_curve(lib: Library) -> Workload:
    """A drug's concentration at 6 to 14 irregular times. Swapping the two rates gives a second mode."""
    sample, plate, dist, xp, *_ = lib

    def curve(xp, ka, ke, volume, t):
        return 300 / volume * ka * (xp.exp(-ke * t) - xp.exp(-ka * t)) / (ka - ke)

    def model(t, y):
        ka = sample("ka", dist.LogNormal(0.3, 0.7))
        ke = sample("ke", dist.LogNormal(-2.0, 0.7))
        volume = sample("volume", dist.LogNormal(3.4, 0.5))
        sigma = sample("sigma", dist.LogNormal(-0.7, 0.5))
        with plate("times", len(t)):
            sample("y", dist.Normal(curve(xp, ka, ke, volume, t), sigma), obs=y)

    def simulate(rng):
        t = np.sort(np.exp(rng.uniform(-1.4, 3.2, rng.integers(6, 15))))
        ka, ke, volume, sigma = rng.lognormal([0.3, -2, 3.4, -0.7], [0.7, 0.7, 0.5, 0.5])
        return t, curve(np, ka, ke, volume, t) + sigma * rng.normal(size=len(t))

    return model, simulate


@_listed
def growth_groups(lib: Library) -> Workload:
    """Varying intercepts and slopes, centred: 20 subjects at 6 times."""
    sample, plate, dist, xp, *_ = lib

    def model(t, y):
        mean = sample("mean", dist.Normal(xp.zeros(2), 2.0).to_event(1))
        sigma = sample("sigma", dist.LogNormal(-0.5, 0.5))
        spread = sample("spread", dist.HalfNormal(xp.ones(2)).to_event(1))
        with plate("subjects", len(y)):
            own = sample("own", dist.Normal(mean, spread).to_event(1))
            sample("y", dist.Normal(own[:, :1] + own[:, 1:] * t, sigma).to_event(1), obs=y)

    def simulate(rng):
        t = np.linspace(-1, 1, 6)
        own = rng.normal(0, 2, 2) + abs(rng.normal(size=2)) * rng.normal(size=(20, 2))
        return t, own[:, :1] + own[:, 1:] * t + rng.lognormal(-0.5, 0.5) * rng.normal(size=(20, 6))

    return model, simulate


@_listed
def radon(lib: Library) -> Workload:
    """919 homes in 85 counties, with non-centred intercepts."""
    sample, plate, dist, xp, *_ = lib

    def model(county, uranium, floor, y):
        mu = sample("mu", dist.Normal(0.0, 10.0))
        beta = sample("beta", dist.Normal(xp.zeros(2), 10.0).to_event(1))
        tau = sample("tau", dist.HalfNormal(1.0))
        sigma = sample("sigma", dist.HalfNormal(1.0))
        with plate("counties", 85):
            alpha = mu + tau * sample("eta", dist.Normal(0.0, 1.0))
        with plate("homes", len(y)):
            sample("y", dist.Normal(alpha[county] + beta[0] * uranium + beta[1] * floor, sigma), obs=y)

    def simulate(rng):
        county, *rest = _posteriordb("radon_mn", "county_idx", "log_uppm", "floor_measure", "log_radon")
        return county.astype(int) - 1, *rest

    return model, simulate


@_listed
def seeds(lib: Library) -> Workload:
    """Germination on 21 plates: a centred random effect under very vague priors."""
    sample, plate, dist, xp, *_ = lib

    def model(x, total, y):
        alpha = sample("alpha", dist.Normal(xp.zeros(4), 1000.0).to_event(1))
        precision = sample("precision", dist.Gamma(1e-3, 1e-3))
        with plate("plates", len(y)):
            b = sample("b", dist.Normal(0.0, precision**-0.5))
            sample("y", dist.Binomial(total_count=total, logits=x @ alpha + b), obs=y)

    def simulate(rng):
        seed, root, total, y = _posteriordb("seeds", "x1", "x2", "N", "n")
        return np.c_[np.ones(len(y)), seed, root, seed * root], total, y

    return model, simulate


@_listed
def crossed(lib: Library) -> Workload:
    """40 people answer 25 items: two crossed random effects."""
    sample, plate, dist, *_ = lib

    def model(person, item, y):
        mu = sample("mu", dist.Normal(0.0, 1.5))
        s = sample("s", dist.HalfNormal(1.0))
        t = sample("t", dist.HalfNormal(1.0))
        with plate("people", 40):
            skill = sample("skill", dist.Normal(0.0, s))
        with plate("items", 25):
            ease = sample("ease", dist.Normal(0.0, t))
        with plate("rows", len(y)):
            sample("y", dist.Bernoulli(logits=mu + skill[person] + ease[item]), obs=y)

    def simulate(rng):
        person, item = np.divmod(np.arange(1000), 25)
        logits = rng.normal(0, 0.7) + rng.normal(0, 0.9, 40)[person] + rng.normal(0, 0.6, 25)[item]
        return person, item, bernoulli(rng, logits)

    return model, simulate


@_listed
def volatility(lib: Library) -> Workload:
    """Returns on 250 days, whose log scale is a random walk."""
    sample, plate, dist, xp, *_ = lib

    def model(y):
        level = sample("level", dist.Normal(0.0, 1.0))
        step = sample("step", dist.HalfNormal(0.2))
        walk = xp.cumsum(sample("noise", dist.Normal(xp.zeros(len(y)), 1.0).to_event(1)), 0)
        with plate("days", len(y)):
            sample("y", dist.Normal(0.0, xp.exp(level + step * walk)), obs=y)

    def simulate(rng):
        return (np.exp(rng.normal() + 0.1 * rng.normal(size=250).cumsum()) * rng.normal(size=250),)

    return model, simulate


@_listed
def sparse_regression(lib: Library) -> Workload:
    """30 coefficients, of which 3 matter, under a heavy-tailed shrinkage prior."""
    sample, plate, dist, *_ = lib

    def model(x, y):
        tau = sample("tau", dist.HalfNormal(0.3))
        sigma = sample("sigma", dist.LogNormal(0.0, 0.5))
        with plate("columns", 30):
            w = tau * sample("local", dist.LogNormal(0.0, 1.0)) * sample("unit", dist.Normal(0.0, 1.0))
        with plate("rows", len(y)):
            sample("y", dist.Normal(x @ w, sigma), obs=y)

    def simulate(rng):
        x = rng.normal(size=(100, 30))
        return x, x[:, :3] @ [1.5, -1, 0.7] + rng.normal(size=100)

    return model, simulate


@_listed
def garch(lib: Library) -> Workload:
    """GARCH(1, 1) on 200 days, as a loop."""
    sample, plate, dist, xp, scan, *_ = lib

    def model(y):
        mu = sample("mu", dist.Normal(0.0, 1.0))
        floor = sample("floor", dist.LogNormal(-1.0, 1.0))
        share = sample("share", dist.Dirichlet(2 * xp.ones(3)))

        def step(variance, value):
            return floor + share[0] * (value - mu) ** 2 + share[1] * variance, variance

        variances = scan(step, xp.ones(()), y)
        with plate("days", len(y)):
            sample("y", dist.Normal(mu, variances**0.5), obs=y)

    def simulate(rng):
        variance, y = 1.0, []
        for _ in range(200):
            y.append(0.3 + variance**0.5 * rng.normal())
            variance = 0.3 + 0.3 * (y[-1] - 0.3) ** 2 + 0.5 * variance
        return (np.array(y),)

    return model, simulate


@_listed
def mixture(lib: Library) -> Workload:
    """Three components whose labels can be swapped: compare the sorted centres."""
    sample, plate, dist, xp, *_ = lib

    def model(y):
        weight = sample("weight", dist.Dirichlet(2 * xp.ones(3)))
        scale = sample("scale", dist.LogNormal(0.0, 0.5))
        centre = sample("centre", dist.Normal(xp.zeros(3), 5.0).to_event(1))
        with plate("rows", len(y)):
            sample("y", dist.MixtureSameFamily(dist.Categorical(weight), dist.Normal(centre, scale)), obs=y)

    def simulate(rng):
        return (rng.choice([-4.0, 0.5, 5.0], 150, p=[0.2, 0.5, 0.3]) + rng.normal(size=150),)

    return model, simulate


@_listed
def gaussian_process(lib: Library) -> Workload:
    """The three scales of a squared exponential kernel, on 40 points."""
    sample, _, dist, xp, *_ = lib

    def model(x, y):
        length = sample("length", dist.LogNormal(0.0, 1.0))
        size = sample("size", dist.LogNormal(0.0, 1.0))
        noise = sample("noise", dist.LogNormal(-1.0, 1.0))
        signal = size**2 * xp.exp(-0.5 * ((x[:, None] - x) / length) ** 2)
        covariance = signal + (noise**2 + 1e-3 * size**2) * xp.eye(len(x))
        sample("y", dist.MultivariateNormal(xp.zeros(len(x)), covariance), obs=y)

    def simulate(rng):
        x = rng.uniform(-4, 4, 40)
        return x, np.sin(1.5 * x) + 0.3 * rng.normal(size=40)

    return model, simulate


# The ranges that guides for the ragged workloads are trained on.
SIZES = {"ragged_logistic": {"rows": (30, 400)}, "dose_curve": {"times": (6, 14)}}
