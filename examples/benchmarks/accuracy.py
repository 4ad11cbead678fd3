"""A flow guide with default settings against the exact posteriors of two regressions, raw and refined.

python -m examples.benchmarks.accuracy
"""

from functools import partial

import numpy as np

import pyro_amortize as pa
from examples.benchmarks import problems
from examples.benchmarks.harness import cached, log_sd_ratio, mean_error, print_table, timed

NUM_DATASETS = 60
CASES = {
    "10 rows": (problems.regression, 10, problems.STANDARD),
    "200 rows, vague priors": (problems.vague_regression, 200, problems.VAGUE),
}


def measure(model, rows, prior):
    drawn = pa.Simulator(model, (rows,)).sample(NUM_DATASETS + 1, seed=1)
    *datasets, example = [(rows, x, y) for x, y in zip(drawn["x"], drawn["y"], strict=True)]
    guide, seconds = timed(lambda: pa.FlowGuide(model).fit(example, seed=0, disable_progbar=True))
    result = {"training, s": seconds}
    exact = [problems.exact_regression(x, y, 20_000, prior)[0] for _, x, y in datasets]
    for label, refine in (("raw", False), ("refined", True)):
        mcmc = pa.Amortized(guide, 4000, refine=refine, seed=0, disable_progbar=True)
        mcmc.run_many(datasets)
        draws = [mcmc[index].get_samples() for index in range(NUM_DATASETS)]
        result[f"{label} mean error"] = np.median(list(map(mean_error, draws, exact)))
        result[f"{label} log sd ratio"] = np.median(list(map(log_sd_ratio, draws, exact)))
    return result | {"efficiency": np.nanmedian(mcmc.diagnostics()["efficiency"])}


if __name__ == "__main__":
    print_table(
        [
            {"regression": name} | cached("accuracy", name, partial(measure, *case))
            for name, case in CASES.items()
        ]
    )
