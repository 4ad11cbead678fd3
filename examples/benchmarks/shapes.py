"""Simulators with arrays, fields, events and gaps, against their exact posteriors.

    python -m examples.benchmarks.shapes [task ...]

Each guide gets 10,000 simulations and default settings, in a process of its own so that memory can be read.
"""

import argparse
import resource
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from scipy import linalg, signal, stats

import pyro_amortize as pa
from examples.benchmarks.harness import cached, forget, timed

SIMULATIONS, DATASETS = 10_000, 40
SIDE, SEASON, STEPS = 32, 7, 200
WAVENUMBER = np.hypot(*np.meshgrid(*[np.fft.fftfreq(SIDE) * SIDE] * 2)).clip(1) / 6


@dataclass(frozen=True)
class Task:
    """Two parameters with normal priors, a simulator, and the likelihood that the guide is not shown."""

    simulate: Callable
    log_likelihood: Callable
    sds: tuple[float, float]
    is_stored: bool = False
    hide: Callable = lambda rng, x: x

    def model(self, x):
        a, b = (pyro.sample(name, dist.Normal(0.0, sd)) for name, sd in zip("ab", self.sds, strict=True))
        pyro.sample("x", pa.Simulated(self.simulate, a, b), obs=x)

    def exact(self, x, truth):
        """The posterior's means and sds, on a grid that is narrowed round it."""
        mean, sd = np.array(truth), np.array(self.sds) / 2
        for _ in range(4):
            grid = np.stack(np.meshgrid(*np.linspace(mean - 5 * sd, mean + 5 * sd, 31).T), -1).reshape(-1, 2)
            log_p = self.log_likelihood(x, *grid.T) - 0.5 * ((grid / self.sds) ** 2).sum(1)
            weights = np.exp(log_p - log_p.max()) / np.exp(log_p - log_p.max()).sum()
            mean, sd = weights @ grid, np.maximum(np.sqrt(weights @ (grid - weights @ grid) ** 2), sd / 6)
        return mean, sd


def sample(rng, a, b):
    return rng.normal(a, np.exp(b), 50)


def sample_likelihood(x, a, b):
    return stats.norm.logpdf(x[:, None], a, np.exp(b)).sum(0)


def field(rng, a, b):
    return np.fft.ifft2(
        np.fft.fft2(rng.normal(size=(SIDE, SIDE))) * np.exp(a) * WAVENUMBER ** (-1.25 - b)
    ).real


def field_likelihood(x, a, b):
    log_sd = a - (1.25 + b) * np.log(WAVENUMBER).reshape(-1, 1)
    return -(log_sd + np.abs(np.fft.fft2(x, norm="ortho")).reshape(-1, 1) ** 2 / 2 / np.exp(2 * log_sd)).sum(
        0
    )


def events(rng, a, b):
    """Times and sizes."""
    count = rng.poisson(30 * np.exp(a))
    return np.sort(rng.uniform(0, 10, count)), rng.exponential(np.exp(b), count)


def events_likelihood(x, a, b):
    return len(x) * (a - b) - 30 * np.exp(a) - x[:, 1].sum() / np.exp(b)


def seasonal(rng, a, b):
    noise = np.exp(b) * rng.normal(size=STEPS + SEASON)
    return noise[SEASON:] + 0.7 * np.tanh(a) * noise[:-SEASON]


def seasonal_likelihood(x, a, b):
    present, fits = ~np.isnan(x), {}
    for own in np.unique(a):
        weight, row = 0.7 * np.tanh(own), np.zeros(STEPS)
        row[[0, SEASON]] = 1 + weight**2, weight
        factor = np.linalg.cholesky(linalg.toeplitz(row)[present][:, present])
        white = linalg.solve_triangular(factor, x[present], lower=True)
        fits[own] = np.log(factor.diagonal()).sum(), white @ white
    log_det, squares = np.array([fits[own] for own in a]).T
    return -log_det - present.sum() * b - squares / 2 / np.exp(2 * b)


def with_gaps(rng, x):
    x, start = np.where(rng.random(len(x)) < 0.1, np.nan, x), rng.integers(len(x) - 20)
    x[start : start + 20] = np.nan
    return x


def autoregression(rng, a, b):
    return signal.lfilter([1], [1, -np.tanh(a)], np.exp(b) * rng.normal(size=5000))


def autoregression_likelihood(x, a, b):
    weight = np.tanh(a)
    squares = x @ x - 2 * weight * (x[1:] @ x[:-1]) + weight**2 * (x[:-1] @ x[:-1])
    return -len(x) * b - squares / 2 / np.exp(2 * b)


class Trials(Task):
    def model(self, x):
        a, b = (pyro.sample(name, dist.Normal(0.0, sd)) for name, sd in zip("ab", self.sds, strict=True))
        with pyro.plate("trials", len(x)):
            pyro.sample(
                "x", pa.Simulated(lambda rng, a, b: rng.normal(a, np.exp(b)), a, b, batched=True), obs=x
            )


TASKS = {
    "trials": Trials(sample, sample_likelihood, (1.0, 0.5)),
    "arrays": Task(sample, sample_likelihood, (1.0, 0.5), is_stored=True),
    "field": Task(field, field_likelihood, (0.5, 0.3)),
    "events": Task(events, events_likelihood, (0.5, 0.5)),
    "seasonal": Task(seasonal, seasonal_likelihood, (0.7, 0.5), hide=with_gaps),
    "long_series": Task(autoregression, autoregression_likelihood, (0.6, 0.5)),
}


def draw(task, rng):
    truth = rng.normal(0, task.sds)
    x = task.simulate(rng, *truth)
    return truth, task.hide(rng, np.stack(x, -1) if isinstance(x, tuple) else x)


def measure(name: str) -> dict:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", pa.PosteriorWarning)
    task, rng = TASKS[name], np.random.default_rng(0)
    tests = [draw(task, rng) for _ in range(DATASETS)]
    datasets = [(torch.tensor(x).float(),) for _, x in tests]
    options = {"seed": 0, "disable_progbar": True}
    if task.is_stored:
        truths, xs = map(np.array, zip(*(draw(task, rng) for _ in range(SIMULATIONS)), strict=True))
        priors = {name: dist.Normal(0.0, sd) for name, sd in zip("ab", task.sds, strict=True)}
        model = pa.from_simulations(priors, {"a": truths[:, 0], "b": truths[:, 1], "x": xs})
        guide, seconds = timed(partial(pa.FlowGuide(model).fit, **options))
    else:
        guide, seconds = timed(
            partial(pa.FlowGuide(task.model).fit, datasets[0], num_simulations=SIMULATIONS, **options)
        )
    mcmc = pa.Amortized(guide, 4000, **options)
    mcmc.run_many(datasets)
    draws = torch.stack(list(mcmc.get_samples().values()), -1).numpy()
    mean, sd = map(np.array, zip(*(task.exact(x, truth) for truth, x in tests), strict=True))
    return {
        "median error, sd": np.median(np.abs(draws.mean(0) - mean) / sd, 0).max(),
        "median error of the sd": np.median(np.abs(draws.std(0) / sd - 1), 0).max(),
        "failed": int((mcmc.diagnostics()["verdict"] == "fail").sum()),
        "training, s": seconds,
        "memory, GB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20,
        "steps": {record.stage: record.step for record in guide.history},
    }


def apart(name: str) -> dict:
    with ProcessPoolExecutor(1) as pool:
        return {
            key: getattr(value, "item", lambda v=value: v)()
            for key, value in pool.submit(measure, name).result().items()
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(TASKS))
    parser.add_argument("--again", action="store_true", help="forget the results of these tasks first")
    options = parser.parse_args()
    if options.again:
        forget("shapes", options.tasks)
    for name in options.tasks:
        print(name, cached("shapes", name, partial(apart, name)), flush=True)
    print(
        pd.DataFrame({name: cached("shapes", name, partial(apart, name)) for name in options.tasks})
        .T.drop(columns="steps")
        .to_string()
    )


if __name__ == "__main__":
    main()
