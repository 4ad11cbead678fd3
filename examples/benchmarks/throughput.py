"""Effective draws a second against NumPyro's compiled NUTS, and the data sets from which training pays.

    taskset -c 0 python -m examples.benchmarks.throughput

It needs the `benchmarks` extra. Both sides run warm, in one process on one core, timed in CPU seconds.
"""

import statistics
import warnings
from typing import Any

import numpy as np
import torch
from numpyro.diagnostics import effective_sample_size
from pyro.infer import MCMC, NUTS

import pyro_amortize as pa
from examples.benchmarks import peers
from examples.benchmarks.harness import Draws, cached, mean_error, print_table, timed, trained
from examples.benchmarks.problems import PROBLEMS, exact_regression, exact_schools

COUNTS = {"regression": 500, "logistic": 200, "eight schools": 200}
DRAWS, WARMUP = 1000, 1000


def least_ess(draws: Draws) -> np.ndarray:
    """For each data set, of its worst parameter. Repeats from resampling are neighbours, so they count."""
    each = [effective_sample_size(value.double().numpy()[None]) for value in draws.values()]
    return np.concatenate([ess.reshape(len(ess), -1) for ess in each], 1).min(1)


def row(draws: Draws, index: int) -> Draws:
    return {site: value[:, index] for site, value in draws.items()}


def against_numpyro(name: str) -> dict[str, Any]:
    datasets = PROBLEMS[name].simulate(COUNTS[name], seed=2)[0]
    mcmc = pa.Amortized(trained(name)[0], DRAWS, seed=0, disable_progbar=True)
    mcmc.run_many(datasets[:5])
    nuts, compiling = timed(lambda: peers.compiled_nuts(name, datasets, DRAWS, WARMUP))
    theirs, their_seconds = timed(nuts)
    seconds = timed(lambda: mcmc.run_many(datasets))[1]
    ours, checks = mcmc.get_samples(), mcmc.to_arviz().checks
    passed = np.flatnonzero(checks["verdict"] == "pass")

    def reference(index: int) -> Draws:
        if name == "regression":
            return exact_regression(*datasets[index][1:], 4000)[0]
        return exact_schools(*datasets[index], 4000) if name == "eight schools" else row(theirs, index)

    return {
        "seconds": seconds,
        "ess": np.minimum(least_ess(ours), checks["ess"].values).sum(),
        "their seconds": their_seconds,
        "their ess": least_ess(theirs).sum(),
        "compiling": compiling,
        "passed": len(passed),
        "by chains": int((checks["method"] != "importance").sum()),
        "worst error": max(mean_error(row(ours, index), reference(index)) for index in passed),
    }


def against_pyro(name: str) -> dict[str, float]:
    problem = PROBLEMS[name]
    datasets = problem.simulate(21, seed=2)[0]
    mcmc = pa.Amortized(trained(name)[0], DRAWS, seed=0, disable_progbar=True)
    seconds = statistics.median(timed(lambda data=data: mcmc.run(*data))[1] for data in datasets)
    kernel = NUTS(problem.model, jit_compile=True, ignore_jit_warnings=True)
    nuts = MCMC(kernel, DRAWS, WARMUP, disable_progbar=True)
    return {"seconds": seconds, "their seconds": timed(lambda: nuts.run(*datasets[0]))[1]}


def main() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    warnings.simplefilter("ignore", pa.PosteriorWarning)  # the table counts the failures
    speeds, costs = [], []
    for name, count in COUNTS.items():
        many = cached("throughput", f"{name}, NumPyro", lambda name=name: against_numpyro(name))
        one = cached("throughput", f"{name}, Pyro", lambda name=name: against_pyro(name))
        ours, theirs = many["ess"] / many["seconds"], many["their ess"] / many["their seconds"]
        speeds.append(
            {"model": name, "data sets": count, "seconds": many["seconds"]}
            | {"NumPyro seconds": many["their seconds"], "ESS/s": ours, "NumPyro ESS/s": theirs}
            | {"ratio": ours / theirs, **{key: many[key] for key in ("passed", "by chains", "worst error")}}
        )
        training, each = trained(name)[1], many["seconds"] / count
        saving = many["their seconds"] / count - each
        costs.append(
            {"model": name, "training seconds": training, "one run, ms": 1000 * one["seconds"]}
            | {"Pyro seconds": one["their seconds"], "ratio": one["their seconds"] / one["seconds"]}
            | {"beats Pyro from": int(training // (one["their seconds"] - each)) + 1}
            | {
                "beats NumPyro from": int((training - many["compiling"]) // saving) + 1
                if saving > 0
                else None
            }
        )
    print_table(speeds)
    print()
    print_table(costs)


if __name__ == "__main__":
    main()
