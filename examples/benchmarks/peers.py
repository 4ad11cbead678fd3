"""NumPyro's NUTS on a workload: once, as a user calls it, or compiled over many data sets of one size."""

from collections.abc import Callable, Sequence

import jax
import numpy as np
import numpyro
from numpyro import handlers, infer
from numpyro.infer.reparam import LocScaleReparam

from examples.benchmarks.large import MODELS
from examples.benchmarks.references import FUNNELS
from examples.benchmarks.workloads import load

# With validation, a step into a scale that underflows is an error, and `returns` cannot start.
numpyro.enable_validation(False)


def sampler(name: str) -> Callable[..., dict[str, np.ndarray]]:
    """A function from the model's arguments and a seed to the draws of one chain of 1,000 + 1,000 steps."""
    model = load(MODELS[name], "numpyro")[0]
    mcmc = infer.MCMC(infer.NUTS(model), num_warmup=1000, num_samples=1000, progress_bar=False)

    def fit(arguments, seed):
        mcmc.run(jax.random.key(seed), *map(jax.numpy.asarray, arguments))
        return {site: np.asarray(x) for site, x in mcmc.get_samples().items()}

    return fit


def log_joint(name: str, arguments: Sequence[np.ndarray], draws: dict[str, np.ndarray]) -> np.ndarray:
    """At each draw. The draws may be another sampler's, whose sites lack the axes of length one."""
    model, arguments = load(MODELS[name], "numpyro")[0], tuple(map(jax.numpy.asarray, arguments))
    trace = handlers.trace(handlers.seed(model, 0)).get_trace(*arguments)
    draws = {site: x.reshape(len(x), *trace[site]["value"].shape) for site, x in draws.items()}
    return np.asarray(jax.lax.map(lambda draw: infer.util.log_density(model, arguments, {}, draw)[0], draws))


def compiled_nuts(
    name: str, seeds: Sequence[int], as_reference: bool = False
) -> Callable[[], dict[str, np.ndarray]]:
    """A function, already compiled, that gives draws of shape (draw, data set, *site).

    By default it runs 1,000 + 1,000 steps on the model as written. A reference is longer, takes shorter
    steps, and draws a funnel non-centred.
    """
    model, data = load(name, "numpyro")
    kernel, num_draws = infer.NUTS(model), 1000
    if as_reference:
        model = handlers.reparam(model, {site: LocScaleReparam(0.0) for site in FUNNELS.get(name, ())})
        kernel, num_draws = (
            infer.NUTS(model, target_accept_prob=0.9, init_strategy=infer.init_to_median),
            4000,
        )

    def fit(inputs):
        mcmc = infer.MCMC(kernel, num_warmup=1000, num_samples=num_draws, progress_bar=False)
        mcmc.run(*inputs)
        return {site: x for site, x in mcmc.get_samples().items() if "_decentered" not in site}

    columns = zip(*map(data, seeds), strict=True)
    inputs = (jax.random.split(jax.random.key(0), len(seeds)), *map(np.stack, columns))
    fit_all = jax.jit(lambda inputs: jax.lax.map(fit, inputs)).lower(inputs).compile()
    return lambda: {site: np.asarray(x).swapaxes(0, 1) for site, x in fit_all(inputs).items()}
