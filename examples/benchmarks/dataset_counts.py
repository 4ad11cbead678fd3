"""How time and memory grow with the number of data sets: the regression, with 1,000 draws each.

python -m examples.benchmarks.dataset_counts
"""

import resource
import sys
import warnings
from typing import Any

import psutil
import torch

import pyro_amortize as pa
from examples.benchmarks.harness import cached, print_table, timed, trained
from examples.benchmarks.problems import regression
from pyro_amortize.inference import last_run


def measure(count: int) -> dict[str, Any]:
    """Memory is the process's peak less its size before the run, so the counts must ascend."""
    simulated = pa.Simulator(regression, (10,)).sample(count, seed=2)
    datasets = [(10, x, y) for x, y in zip(simulated["x"], simulated["y"], strict=True)]
    mcmc = pa.Amortized(trained("regression")[0], seed=0, disable_progbar=True)
    mcmc.run_many(datasets[:5])
    before = psutil.Process().memory_info().rss
    seconds = timed(lambda: mcmc.run_many(datasets))[1]
    samples = mcmc.get_samples()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    result = sum(value.nbytes for value in samples.values())
    return {
        "data sets": count,
        "seconds": seconds,
        "ms each": 1000 * seconds / count,
        "passed": int((last_run(mcmc).checks["verdict"] == "pass").sum()),
        "result, MB": result / 1e6,
        "beyond it, MB": (peak - before - result) / 1e6,
    }


if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", pa.PosteriorWarning)  # the table counts the failures
    print_table([cached("datasets", str(n), lambda n=n: measure(n)) for n in (1000, 10_000, 100_000)])
