"""The timed models again in NumPyro, with its NUTS compiled over many data sets."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import torch
from numpyro.infer import MCMC, NUTS
from torch import Tensor


def regression(x: Any, y: Any) -> None:
    beta = numpyro.sample("beta", dist.Normal(np.array([2.0, 0.0]), np.array([3.0, 1.0])).to_event(1))
    sigma = numpyro.sample("sigma", dist.Gamma(1.0, 1.0))
    numpyro.sample("y", dist.Normal(beta[0] + beta[1] * x, sigma), obs=y)


def logistic(x: Any, y: Any) -> None:
    beta = numpyro.sample("beta", dist.Normal(np.zeros(x.shape[1]), 1.0).to_event(1))
    numpyro.sample("y", dist.Bernoulli(logits=x @ beta), obs=y)


def eight_schools(sigma: Any, y: Any) -> None:
    mu = numpyro.sample("mu", dist.Normal(0.0, 5.0))
    tau = numpyro.sample("tau", dist.HalfCauchy(5.0))
    theta_trans = numpyro.sample("theta_trans", dist.Normal(np.zeros(len(sigma)), 1.0))
    numpyro.sample("y", dist.Normal(mu + tau * theta_trans, sigma), obs=y)


MODELS = {"regression": regression, "logistic": logistic, "eight schools": eight_schools}


def compiled_nuts(
    name: str, datasets: Sequence[tuple[Any, ...]], num_draws: int, warmup_steps: int
) -> Callable[[], dict[str, Tensor]]:
    """A function, already compiled, that gives draws of shape (draw, data set, *site)."""

    def fit(inputs: tuple[Any, ...]) -> Any:
        mcmc = MCMC(NUTS(MODELS[name]), num_warmup=warmup_steps, num_samples=num_draws, progress_bar=False)
        mcmc.run(*inputs)
        return mcmc.get_samples()

    columns = [column for column in zip(*datasets, strict=True) if isinstance(column[0], Tensor)]
    inputs = (jax.random.split(jax.random.key(0), len(datasets)), *(torch.stack(c).numpy() for c in columns))
    fit_all = jax.jit(lambda inputs: jax.lax.map(fit, inputs)).lower(inputs).compile()
    return lambda: {site: torch.tensor(np.asarray(v)).movedim(0, 1) for site, v in fit_all(inputs).items()}
