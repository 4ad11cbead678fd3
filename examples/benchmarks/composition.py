"""Composition against quadrature, on five prior draws of a Poisson hierarchy.

    python -m examples.benchmarks.composition

No run uses the likelihood. Errors are the worse of the two global sites'. Times are CPU seconds.
"""

import functools
import resource
import time
import warnings

import numpy as np

import pyro_amortize as pa
from examples import many_groups
from examples.benchmarks.harness import RESULTS, cached, print_table

RUNS = [
    *((groups, False) for groups in (100, 1000, 10_000)),
    *((groups, True) for groups in (100, 10_000, 250_000)),
]


@functools.cache
def trained() -> pa.ScoreGuide:
    path = RESULTS / "composition.safetensors"
    if not path.exists():
        began = time.process_time()
        guide = pa.ScoreGuide(many_groups.model, compose="groups").fit(
            (many_groups.simulate(250_000, 0),), seed=0
        )
        print(f"Trained in {time.process_time() - began:.0f} s.")
        guide.save(path)
    return pa.load(path, many_groups.model)


def measure(groups: int, refine: bool, seed: int) -> dict:
    y, exact = many_groups.simulate(groups, seed), many_groups.reference
    mcmc = pa.Amortized(trained(), 4000, refine=refine, check=False, local_sites=False, seed=seed)
    began = time.process_time()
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
            for seed in range(5)
        ]
        column = {key: np.array([one[key] for one in found]) for key in found[0]}
        rows.append(
            {
                "groups": f"{run[0]:,}",
                "draws": "recentred" if run[1] else "raw",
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
