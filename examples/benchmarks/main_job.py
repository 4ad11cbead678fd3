"""Accuracy, training cost and speed of the one-line swap, with default settings.

python -m examples.benchmarks.main_job path/to/data
"""

import argparse
import resource
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from pyro import poutine
from pyro.infer import MCMC, NUTS

import pyro_amortize as pa
from examples.benchmarks import problems
from examples.benchmarks.harness import cached, log_sd_ratio, mean_error, print_table
from examples.normal_gamma import TABLE, model, observations

NUM_DATASETS = 60


def cpu_seconds(work, repeats=1):
    times = []
    for _ in range(repeats):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return float(np.median(times))


def regression(model, rows, prior):
    drawn = pa.Simulator(model, (rows,)).sample(NUM_DATASETS + 1, seed=1)
    *datasets, example = [(rows, x, y) for x, y in zip(drawn["x"], drawn["y"], strict=True)]
    guide = pa.FlowGuide(model)
    seconds = cpu_seconds(lambda: guide.fit(example, seed=0, disable_progbar=True))
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    result = {"training CPU s": seconds, "peak GB so far": memory}
    exact = [problems.exact_regression(x, y, 20_000, prior)[0] for _, x, y in datasets]
    for label, refine in (("raw", False), ("refined", True)):
        mcmc = pa.Amortized(guide, 4000, refine=refine, seed=0, disable_progbar=True)
        mcmc.run_many(datasets)
        draws = [
            {name: value[:, i] for name, value in mcmc.get_samples().items()} for i in range(NUM_DATASETS)
        ]
        result[f"{label} mean error"] = np.median(list(map(mean_error, draws, exact)))
        result[f"{label} log sd ratio"] = np.median(list(map(log_sd_ratio, draws, exact)))
    result["efficiency"] = np.nanmedian(mcmc.diagnostics()["efficiency"])
    if rows == 10:
        warm, nuts = pa.Amortized(guide), MCMC(NUTS(model), num_samples=1000, disable_progbar=True)
        result["warm run s"] = np.median([cpu_seconds(partial(warm.run, *data)) for data in datasets[:20]])
        result["NUTS s"] = np.median([cpu_seconds(partial(nuts.run, *data)) for data in datasets[:3]])
        result["NUTS / warm run"] = result["NUTS s"] / result["warm run s"]
    return result


def normal_gamma(n):
    mcmc = pa.Amortized(pa.FlowGuide(model), seed=0, disable_progbar=True)
    mcmc.run(observations(n))
    mode = mcmc.mode()
    found = torch.stack([mode["mu"], mode["lam"].rsqrt()])
    return {
        "MAP error": (found - torch.tensor(TABLE[n])).abs().max(),
        "verdict": mcmc.diagnostics()["verdict"],
    }


def eight_schools(data):
    stan = dict(np.load(data / "posteriordb" / "eight_schools.reference.npz"))
    arguments = (problems.SCHOOL_ERRORS, problems.SCHOOL_EFFECTS)
    guide, result = pa.FlowGuide(problems.eight_schools), {}
    result["training CPU s"] = cpu_seconds(lambda: guide.fit(arguments, seed=0, disable_progbar=True))
    for label, refine in (("raw", False), ("refined", True)):
        mcmc = pa.Amortized(guide, 4000, refine=refine, seed=0)
        mcmc.run(*arguments)
        draws = {name: value.values[0] for name, value in mcmc.to_arviz().posterior.items()}
        result |= {
            f"{label} mean error": mean_error(draws, stan),
            f"{label} log sd ratio": log_sd_ratio(draws, stan),
        }
    return result | {name: mcmc.diagnostics()[name] for name in ("verdict", "method", "efficiency")}


def simulation():
    simulator = pa.Simulator(problems.regression, (10,))
    simulator.sample(10)
    batched = 200_000 / cpu_seconds(lambda: simulator.sample(200_000), 3)
    looped = 1 / cpu_seconds(lambda: poutine.trace(problems.regression).get_trace(10), 1000)
    return {"batched a second": batched, "traced a second": looped, "ratio": batched / looped}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds posteriordb/")
    data = parser.parse_args().data
    rows = {
        "vague regression, N = 200": partial(regression, problems.vague_regression, 200, problems.VAGUE),
        "regression, N = 10": partial(regression, problems.regression, 10, problems.STANDARD),
        "eight schools": partial(eight_schools, data),
        "Normal-Gamma, n = 3": partial(normal_gamma, 3),
        "Normal-Gamma, n = 1000": partial(normal_gamma, 1000),
        "simulating the regression": simulation,
    }
    for name, compute in rows.items():
        print_table([{"work": name} | cached("main_job", name, compute)])


if __name__ == "__main__":
    main()
