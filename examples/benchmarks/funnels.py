"""Whether a pass ever understates a funnel: the sd of each log scale, against a non-centred reference.

python -m examples.benchmarks.funnels [--seeds 20] [--draws 4000]
"""

import argparse
import warnings
from functools import partial

import numpy as np

import pyro_amortize as pa
from examples.benchmarks.harness import cached, print_table, timed
from examples.benchmarks.references import reference
from examples.benchmarks.workloads import Library, Workload, load


def centred_walk(lib: Library) -> Workload:
    """A level that drifts too little for 30 noisy readings to tell, so its steps' scale may be near zero."""
    sample, _, dist, xp, *_ = lib

    def model(y):
        drift = sample("drift", dist.HalfCauchy(1.0))
        level = xp.cumsum(sample("steps", dist.Normal(xp.zeros(len(y)), drift).to_event(1)), 0)
        sample("y", dist.Normal(level, 1.0).to_event(1), obs=y)

    return model, lambda rng: (0.1 * rng.normal(size=30).cumsum() + rng.normal(size=30),)


FUNNELS = {
    "growth_groups": ("growth_groups", "spread"),
    "seeds": ("seeds", "precision"),
    "centred_walk": (centred_walk, "drift"),
}


def measure(name: str, seed: int, draws: int) -> dict:
    workload, site = FUNNELS[name]
    model, data = load(workload)
    mcmc = pa.Amortized(model, num_samples=draws, seed=seed, disable_progbar=True)
    seconds = timed(lambda: mcmc.run(*data(0)))[1]
    sd = np.log(mcmc.get_samples()[site].numpy()).std(0)
    errors = np.ravel(sd / np.log(reference(workload, long=True)[site]).std(0) - 1)
    return {"passed": mcmc.diagnostics()["verdict"] == "pass", "errors": errors, "seconds": seconds}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--draws", type=int, default=4000)
    options, rows = parser.parse_args(), []
    warnings.simplefilter("ignore", pa.PosteriorWarning)
    for name in FUNNELS:
        runs = [
            cached(f"funnels_{options.draws}", f"{name} {seed}", partial(measure, name, seed, options.draws))
            for seed in range(options.seeds)
        ]
        errors = 100 * np.array([run["errors"] for run in runs if run["passed"]])
        rows.append(
            {"model": name, "passed": len(errors), "over 10% off": int((abs(errors) > 10).any(1).sum())}
            | {"lowest %": errors.min(), "mean %": errors.mean(), "highest %": errors.max()}
            | {"CPU seconds": float(np.median([run["seconds"] for run in runs]))}
        )
    print_table(rows)
