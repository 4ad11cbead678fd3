"""Published models with their priors as published, in float64, against Stan's draws; and a flat regression.

python -m examples.benchmarks.posteriordb path/to/data [name ...]
"""

import argparse
import json
import math
from functools import partial
from pathlib import Path

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro.distributions import constraints

import pyro_amortize as pa
from examples.benchmarks import problems
from examples.benchmarks.harness import cached, log_sd_ratio, mean_error, print_table, timed


def flat(name, size, support=constraints.real_vector):
    return pyro.sample(name, dist.ImproperUniform(support, (), (size,)))


def eight_schools(data):
    problems.eight_schools(data["sigma"].double(), data["y"].double())


def flat_regression(x, y):
    beta, sigma = flat("beta", 2), pyro.sample("sigma", dist.ImproperUniform(constraints.positive, (), ()))
    pyro.sample("y", dist.Normal(beta[0] + beta[1] * x, sigma), obs=y)


def kidiq(data):
    beta, sigma = flat("beta", 2), pyro.sample("sigma", dist.HalfCauchy(2.5))
    pyro.sample("y", dist.Normal(beta[0] + beta[1] * data["mom_iq"], sigma), obs=data["kid_score"].double())


def arK(data):
    alpha = pyro.sample("alpha", dist.Normal(0.0, 10.0))
    beta = pyro.sample("beta", dist.Normal(torch.zeros(data["K"]), 10.0).to_event(1))
    sigma = pyro.sample("sigma", dist.HalfCauchy(2.5))
    y, order = data["y"], data["K"]
    lags = torch.stack([y[order - lag : -lag] for lag in range(1, order + 1)], -1)
    pyro.sample("y", dist.Normal(alpha + lags @ beta, sigma), obs=y[order:])


class PositiveNormal(dist.TorchDistribution):
    arg_constraints, support = {}, constraints.positive

    def __init__(self, loc, scale):
        self.normal = dist.Normal(loc, scale)
        self.cut = self.normal.cdf(torch.zeros(()))
        super().__init__(self.normal.batch_shape)

    def sample(self, sample_shape=()):
        return self.normal.icdf(self.cut + (1 - self.cut) * torch.rand(self.shape(sample_shape)))

    def log_prob(self, value):
        return self.normal.log_prob(value) - (1 - self.cut).log()


def lynx_hare(data, steps_a_year=3):
    loc, scale = torch.tensor([1.0, 0.05, 1.0, 0.05]), torch.tensor([0.5, 0.05, 0.5, 0.05])
    theta = pyro.sample("theta", PositiveNormal(loc, scale).to_event(1))
    start = pyro.sample("z_init", dist.LogNormal(torch.full((2,), math.log(10)), 1.0).to_event(1))
    sigma = pyro.sample("sigma", dist.LogNormal(-torch.ones(2), 1.0).to_event(1))
    own, cross = (
        torch.stack([theta[0], -theta[2]]) / steps_a_year,
        torch.stack([-theta[1], theta[3]]) / steps_a_year,
    )

    def step(state):
        return own + cross * state.exp().flip(0)

    states = [start.log()]
    for _ in range(len(data["y"]) * steps_a_year):  # fourth-order Runge-Kutta on the log states
        first = step(states[-1])
        second = step(states[-1] + first / 2)
        third = step(states[-1] + second / 2)
        states.append(states[-1] + (first + 2 * (second + third) + step(states[-1] + third)) / 6)
    pyro.sample("y_init", dist.LogNormal(states[0], sigma).to_event(1), obs=data["y_init"].double())
    pyro.sample(
        "y", dist.LogNormal(torch.stack(states[steps_a_year::steps_a_year]), sigma).to_event(2), obs=data["y"]
    )


def low_dim_gauss_mix(data):
    mu = flat("mu", 2, constraints.ordered_vector)
    pyro.factor("mu_prior", dist.Normal(0.0, 2.0).log_prob(mu).sum())
    sigma = pyro.sample("sigma", dist.HalfNormal(torch.full((2,), 2.0)).to_event(1))
    theta = pyro.sample("theta", dist.Beta(5.0, 5.0))
    mixture = dist.MixtureSameFamily(
        dist.Categorical(torch.stack([theta, 1 - theta])), dist.Normal(mu, sigma)
    )
    pyro.sample("y", mixture, obs=data["y"])


def gp_pois_regr(data):
    rho, alpha = pyro.sample("rho", dist.Gamma(25.0, 4.0)), pyro.sample("alpha", dist.HalfNormal(2.0))
    x = data["x"].double()
    noise = pyro.sample("e", dist.Normal(torch.zeros(len(x)), 1.0).to_event(1))
    kernel = alpha**2 * (-((x[:, None] - x) / rho).square() / 2).exp() + 1e-10 * torch.eye(len(x))
    f = pyro.deterministic("f", torch.linalg.cholesky(kernel) @ noise)
    pyro.sample("k", dist.Poisson(f.exp()).to_event(1), obs=data["k"].double())


def load(folder, name):
    data = json.loads((folder / "posteriordb" / f"{name}.json").read_text())
    return {key: torch.tensor(value) if isinstance(value, list) else value for key, value in data.items()}


def years(count=30, num_draws=40_000):
    """A covariate near 2,000, and exact draws: sigma^2 is inverse gamma, and beta normal given it."""
    torch.manual_seed(0)
    x = 1985.0 + torch.arange(count)
    y = 3 + 0.2 * (x - 2000) + torch.randn(count)
    design = torch.stack([torch.ones(count), x], 1)
    best = torch.linalg.lstsq(design, y[:, None]).solution[:, 0]
    sigma = dist.Gamma((count - 3) / 2, (y - design @ best).square().sum() / 2).sample((num_draws,)).rsqrt()
    unit = dist.MultivariateNormal(torch.zeros(2), precision_matrix=design.T @ design).sample((num_draws,))
    return (x, y), {"beta": best + sigma[:, None] * unit, "sigma": sigma}


def measure(model, folder):
    name = model.__name__
    if model is flat_regression:
        arguments, reference = years()
    else:
        arguments, reference = (
            (load(folder, name),),
            dict(np.load(folder / "posteriordb" / f"{name}.reference.npz")),
        )
    mcmc = pa.Amortized(model, 4000, seed=0, disable_progbar=True)
    result = {"CPU seconds": timed(lambda: mcmc.run(*arguments))[1]}
    draws = {site: value.values[0] for site, value in mcmc.to_arviz(log_likelihood=False).posterior.items()}
    result |= {"mean error": mean_error(draws, reference), "log sd ratio": log_sd_ratio(draws, reference)}
    return result | {key: mcmc.diagnostics()[key] for key in ("verdict", "method")}


def main():
    models = [flat_regression, kidiq, eight_schools, low_dim_gauss_mix, gp_pois_regr, arK, lynx_hare]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds posteriordb/")
    parser.add_argument("names", nargs="*")
    options = parser.parse_args()
    torch.set_default_dtype(torch.float64)
    print_table(
        [
            {"model": name} | cached("posteriordb", name, partial(measure, model, options.data))
            for model in models
            if (name := model.__name__) in (options.names or [name])
        ]
    )


if __name__ == "__main__":
    main()
