"""Tilts and new priors, against exact answers and rejection sampling. Times are CPU seconds.

python -m examples.benchmarks.guidance
"""

import functools
import math
import time

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.nn import functional

import pyro_amortize as pa
from examples.benchmarks import problems
from examples.benchmarks.harness import RESULTS, cached, log_sd_ratio, mean_error, print_table

TIMED_DRAWS = 20_000
Y, NOISE = torch.tensor([1.0, -0.5]), torch.tensor([[1.0, 0.6], [0.6, 1.0]])
COVARIANCE = (torch.eye(2) + NOISE.inverse()).inverse()
EXACT = dist.MultivariateNormal(COVARIANCE @ NOISE.inverse() @ Y, COVARIANCE)
EDGE = EXACT.mean[0] + 3.0902 * EXACT.stddev[0]  # 0.1% of the posterior lies beyond
TILTS = {
    "indicator": lambda theta: torch.where(theta[..., 0] > EDGE, 0.0, -math.inf),
    "smooth step": lambda theta: functional.logsigmoid(50 * (theta[..., 0] - EDGE)),
}
NEW_PRIOR = problems.RegressionPrior((3.0, 0.5), (0.5, 0.25), problems.STANDARD.sigma)


def gaussian(y: Tensor) -> None:
    theta = pyro.sample("theta", dist.Normal(torch.zeros(2), 1.0).to_event(1))
    pyro.sample("y", dist.MultivariateNormal(theta, NOISE), obs=y)


def narrowed(N: int, x: Tensor, y: Tensor) -> None:
    beta = pyro.sample(
        "beta", dist.Normal(torch.tensor(NEW_PRIOR.loc), torch.tensor(NEW_PRIOR.scale)).to_event(1)
    )
    sigma = pyro.sample("sigma", dist.Gamma(1.0, 1.0))
    with pyro.plate("rows", N):
        x = pyro.sample("x", dist.Normal(0.0, 1.0), obs=x)
        pyro.sample("y", dist.Normal(beta[..., 0] + beta[..., 1] * x, sigma), obs=y)


def trained(family, model, *example, max_seconds: float | None = None):
    path = RESULTS / f"guidance-{model.__name__}-{family.__name__}.safetensors"
    if not path.exists():
        family(model, gradients=False).fit(example, max_seconds=max_seconds, seed=0).save(path)
    return pa.load(path, model)


def rare(name: str) -> dict:
    guide, tilt = trained(pa.ScoreGuide, gaussian, Y, max_seconds=30), TILTS[name]
    pyro.set_rng_seed(0)
    exact = EXACT.sample((10_000_000,))
    exact = {"theta": exact[torch.rand(len(exact)).log() < tilt(exact)]}
    posterior = guide.posterior(Y)
    mcmc = pa.Amortized(guide, tilt=lambda draw: tilt(draw["theta"]), check=False, seed=0)
    began = time.process_time()
    mcmc.run(Y)
    middle = time.process_time()
    posterior.sample(TIMED_DRAWS)
    each, checks = (time.process_time() - middle) / TIMED_DRAWS, mcmc.diagnostics()
    return {
        "tilt": name,
        "method": checks["method"],
        "mean error": mean_error(mcmc.get_samples(), exact),
        "log sd ratio": log_sd_ratio(mcmc.get_samples(), exact),
        "ess": checks["ess"],
        "seconds": middle - began,
        "rejection, from the rate of draws": each * checks["ess"] * 10_000_000 / len(exact["theta"]),
    }


def new_prior(check: bool) -> dict:
    """Twenty data sets from the new prior."""
    simulated = pa.Simulator(narrowed, (10, torch.zeros(10), torch.zeros(10))).sample(20, seed=0)
    datasets = [(10, x, y) for x, y in zip(simulated["x"], simulated["y"], strict=True)]
    guide = trained(pa.FlowGuide, problems.regression, *datasets[0])
    row: dict = {"check": check}
    pyro.set_rng_seed(0)
    exact = [problems.exact_regression(x, y, 20_000, NEW_PRIOR)[0] for _, x, y in datasets]
    for label, model in (("training prior", None), ("model=", narrowed)):
        mcmc = pa.Amortized(guide, 4000, model=model, check=check, seed=0)
        mcmc.run_many(datasets)
        draws = mcmc.get_samples()
        errors = [mean_error({n: v[:, i] for n, v in draws.items()}, exact[i]) for i in range(len(exact))]
        row[f"worst error, {label}"] = max(errors)
    return row | {'"fail"': (mcmc.diagnostics()["verdict"] == "fail").sum()}


def main() -> None:
    for measure, cases in (
        (rare, [(name,) for name in TILTS]),
        (new_prior, [(True,), (False,)]),
    ):
        print_table([cached("guidance", str(case), functools.partial(measure, *case)) for case in cases])
        print(flush=True)


if __name__ == "__main__":
    main()
