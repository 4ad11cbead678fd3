"""Outlier rates, the cost of calibration and of loading, and the gain from a second worker.

python -m examples.benchmarks.operations
"""

import tempfile
import time
from pathlib import Path

import numpy as np
import pyro
import pyro.distributions as dist
import torch

import pyro_amortize as pa
from examples.benchmarks.harness import cached, print_table
from examples.benchmarks.main_job import cpu_seconds
from examples.benchmarks.problems import regression


def with_a_guide():
    drawn = pa.Simulator(regression, (10,)).sample(2000, seed=1)
    datasets = [(10, x, y) for x, y in zip(drawn["x"], drawn["y"], strict=True)]
    guide, result = pa.FlowGuide(regression).fit(datasets[0], seed=0, disable_progbar=True), {}
    mcmc = pa.Amortized(guide, 10, check=False, disable_progbar=True)
    for name, shift in (("typical", 0), ("x + 4", 4)):
        mcmc.run_many([(10, x + shift, y) for _, x, y in datasets])
        result[f"outlier_p < 0.05, {name}"] = np.mean(mcmc.diagnostics()["outlier_p"] < 0.05)
    checked = pa.Amortized(guide, disable_progbar=True)
    result["calibrating 1,000, CPU s"] = cpu_seconds(
        lambda: pa.diagnostics.calibrate(checked, num_datasets=1000, seed=0)
    )
    with tempfile.TemporaryDirectory() as folder:
        guide.save(Path(folder) / "guide")
        result["loading, CPU s"] = cpu_seconds(lambda: pa.load(Path(folder) / "guide", regression))
    return result


def slow_model(y):
    mu = pyro.sample("mu", dist.Normal(0.0, 1.0)).item()
    end = time.process_time() + 0.01
    while time.process_time() < end:
        pass
    pyro.sample("y", dist.Normal(mu, 1.0), obs=y)


def workers():
    """Wall time, so it needs both cores to itself."""
    seconds = []
    for n_jobs in (1, 2):
        simulator = pa.Simulator(slow_model, (torch.zeros(3),), n_jobs=n_jobs)
        simulator.sample(128)  # starts the workers
        start = time.perf_counter()
        simulator.sample(1024)
        seconds.append(time.perf_counter() - start)
    return {"one worker, s": seconds[0], "two workers, s": seconds[1], "ratio": seconds[0] / seconds[1]}


if __name__ == "__main__":
    for work in (with_a_guide, workers):
        print_table([cached("operations", work.__name__, work)])
