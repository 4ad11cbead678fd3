"""nutpie's NUTS on seven small workloads, written in PyMC and compiled by numba.

This is nutpie's fast route: its sampler calls the gradient's machine code with no Python between. numba pins
its own llvmlite, so give it an environment of its own, with `pip install "nutpie[pymc]"`.
"""

import inspect
from collections.abc import Callable

import numpy as np
import nutpie
import pyarrow
import pymc as pm

from examples.benchmarks.workloads import load

DRAWS = 1000


def sampler(name: str) -> Callable[..., dict[str, np.ndarray]]:
    """A function from the model's arguments and a seed to one chain's draws, after nutpie's own warm-up."""
    build, example = globals()[name], load(name, "numpy")[1](0)
    names = list(inspect.signature(build).parameters)
    with pm.Model() as model:
        build(*map(pm.Data, names, example))
    compiled, sites = nutpie.compile_pymc_model(model), [site.name for site in model.free_RVs]

    def fit(arguments, seed):
        given = compiled.with_data(**dict(zip(names, arguments, strict=True)))
        # The raw trace, since building ArviZ's container would take longer than a small model's sampling.
        trace = nutpie.sample(
            given, draws=DRAWS, chains=1, cores=1, seed=seed + 1, progress_bar=False, return_raw_trace=True
        )
        draws = pyarrow.record_batch(trace.get_arrow_trace()[0][0])[-DRAWS:]
        return {site: _array(draws[site]) for site in sites}

    return fit


def _array(column: pyarrow.Array) -> np.ndarray:
    flat = column if pyarrow.types.is_floating(column.type) else column.flatten()
    return flat.to_numpy().reshape(DRAWS, -1)


def regression(x, y):
    a, b, sigma = pm.Normal("a", 2, 3), pm.Normal("b"), pm.Exponential("sigma", 1)
    pm.Normal("seen", a + b * x, sigma, observed=y)


def ragged_logistic(x, y):
    pm.Bernoulli("seen", logit_p=x @ pm.Normal("w", shape=6), observed=y)


def eight_schools(se, y):
    mu, tau = pm.Normal("mu", 0, 5), pm.HalfCauchy("tau", 5)
    pm.Normal("seen", mu + tau * pm.Normal("eta", shape=8), se, observed=y)


def dose_curve(t, y):
    ka, ke = pm.LogNormal("ka", 0.3, 0.7), pm.LogNormal("ke", -2, 0.7)
    volume, sigma = pm.LogNormal("volume", 3.4, 0.5), pm.LogNormal("sigma", -0.7, 0.5)
    curve = 300 / volume * ka / (ka - ke) * (pm.math.exp(-ke * t) - pm.math.exp(-ka * t))
    pm.Normal("seen", curve, sigma, observed=y)


def growth_groups(t, y):
    mean, sigma = pm.Normal("mean", 0, 2, shape=2), pm.LogNormal("sigma", -0.5, 0.5)
    own = pm.Normal("own", mean, pm.HalfNormal("spread", shape=2), shape=(20, 2))
    pm.Normal("seen", own[:, :1] + own[:, 1:] * t, sigma, observed=y)


def radon(county, uranium, floor, y):
    mu, beta = pm.Normal("mu", 0, 10), pm.Normal("beta", 0, 10, shape=2)
    alpha = mu + pm.HalfNormal("tau") * pm.Normal("eta", shape=85)
    pm.Normal("seen", alpha[county] + beta[0] * uranium + beta[1] * floor, pm.HalfNormal("sigma"), observed=y)


def volatility(y):
    level, step = pm.Normal("level"), pm.HalfNormal("step", 0.2)
    pm.Normal("seen", 0, pm.math.exp(level + step * pm.Normal("noise", shape=250).cumsum()), observed=y)
