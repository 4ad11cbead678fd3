"""Composition against quadrature, on ten prior draws each of a normal and a Poisson hierarchy.

    python -m examples.benchmarks.composition

No run uses the likelihood. Errors are the worse of the two global sites'. Times are CPU seconds.
"""

import functools
import resource
import time
import warnings
from collections import defaultdict

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

import pyro_amortize as pa
from examples import many_groups
from examples.benchmarks.harness import RESULTS, cached, print_table
from pyro_amortize.program.layout import take
from pyro_amortize.randomness import seeded

ROWS = 5  # in each group
PRIORS = dist.Normal(0.0, 1.0), dist.Normal(0.0, 0.5)  # of the centre and the log spread
RUNS = [
    *(("normal", groups, False) for groups in (100, 10_000)),
    *(("poisson", groups, False) for groups in (100, 1000, 10_000, 250_000)),
    *(("poisson", groups, True) for groups in (100, 10_000, 250_000)),
]


def normal(y: Tensor) -> None:
    centre = pyro.sample("centre", PRIORS[0])
    spread = pyro.sample("spread", dist.LogNormal(PRIORS[1].loc, PRIORS[1].scale))
    with pyro.plate("groups", len(y)):
        mean = pyro.sample("mean", dist.Normal(centre, spread))
        pyro.sample("y", dist.Normal(mean[..., None], 1.0).expand(y.shape).to_event(1), obs=y)


def simulate_normal(groups: int, seed: int) -> Tensor:
    torch.manual_seed(seed)
    centre, spread = PRIORS[0].sample(), PRIORS[1].sample().exp()
    return centre + spread * torch.randn(groups, 1) + torch.randn(groups, ROWS)


def exact_normal(y: Tensor) -> many_groups.Moments:
    means = y.double().mean(1)

    def log_likelihood(centre: Tensor, spread: Tensor) -> Tensor:
        variance = spread.square() + 1 / ROWS
        squares = means.var(correction=0) + (means.mean() - centre).square()
        return -len(y) * (squares / variance + variance.log()) / 2

    return many_groups.on_grid(log_likelihood, PRIORS)


PROBLEMS = {
    "normal": (normal, simulate_normal, exact_normal),
    "poisson": (many_groups.model, many_groups.simulate, many_groups.reference),
}


@functools.cache
def trained(name: str) -> pa.ScoreGuide:
    model, simulate, _ = PROBLEMS[name]
    path = RESULTS / f"composition-{name}.safetensors"
    if not path.exists():
        RESULTS.mkdir(exist_ok=True)
        began = time.process_time()
        guide = pa.ScoreGuide(model, compose="groups").fit((simulate(250_000, 0),), seed=0)
        print(f"{name}: trained in {time.process_time() - began:.0f} s on", guide.explain().splitlines()[-1])
        guide.save(path)
    return pa.load(path, model)


def measure(name: str, groups: int, refine: bool, seed: int) -> dict:
    _, simulate, exact = PROBLEMS[name]
    y = simulate(groups, seed)
    mcmc = pa.Amortized(trained(name), 4000, check=False, local_sites=False, seed=seed)
    began = time.process_time()
    if not refine:  # the draws of refine=False, without the recentring that would judge them
        with seeded(seed):
            pooled = trained(name).posterior(y)._q
            draws = take(pooled.few.global_values(pooled.raw(4000).draws[0]), 0)
        return dict(zip(("gap", "ratio"), many_groups.errors(draws, exact(y)), strict=True))
    with warnings.catch_warnings(action="ignore", category=pa.PosteriorWarning):
        mcmc.run(y)
    seconds, checks = time.process_time() - began, mcmc.diagnostics()
    gap, ratio = many_groups.errors(mcmc.get_samples(), exact(y))
    return {
        "gap": gap,
        "ratio": ratio,
        "failed": checks["verdict"] == "fail",
        "seconds": seconds,
        "simulated": checks["simulated_groups"],
        "peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6,
    }


def main() -> None:
    rows = []
    for run in RUNS:
        found = [
            cached("composition", f"{run} {seed}", functools.partial(measure, *run, seed))
            for seed in range(10)
        ]
        column = defaultdict(
            lambda: np.array([np.nan]), {key: np.array([one[key] for one in found]) for key in found[0]}
        )
        rows.append(
            {
                "model": run[0],
                "groups": f"{run[1]:,}",
                "draws": "recentred" if run[2] else "raw",
                "median error": np.median(column["gap"]),
                "worst error": column["gap"].max(),
                "worst log sd ratio": column["ratio"].max(),
                '"fail"': column["failed"].sum(),
                "most seconds": column["seconds"].max(),
                "most groups simulated": column["simulated"].max(),
                "peak GB so far": column["peak"].max(),
            }
        )
    print_table(rows)


if __name__ == "__main__":
    main()
