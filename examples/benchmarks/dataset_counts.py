"""How time and memory grow with the number of data sets: the regression, with 1,000 draws each.

python -m examples.benchmarks.dataset_counts [--counts 10000 100000] [--keep draws table store dask]

"dask" writes the store from a local Dask cluster of two workers. Its figures are those of the client.
"""

import argparse
import resource
import sys
import tempfile
import warnings
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import joblib
import torch

import pyro_amortize as pa
from examples.benchmarks.harness import cached, print_table, timed, trained
from examples.benchmarks.problems import regression

WAYS = ["draws", "table", "store", "dask"]


def datasets(count: int, block: int = 1000) -> Iterator[tuple[Any, ...]]:
    """Made a block at a time, as they would be read from a database."""
    simulator = pa.Simulator(regression, (10,))
    for start in range(0, count, block):
        simulated = simulator.sample(min(block, count - start), seed=start)
        yield from ((10, x, y) for x, y in zip(simulated["x"], simulated["y"], strict=True))


def measure(keep: str, count: int) -> dict[str, Any]:
    """The peak is the whole process's, with the imports and the final table."""
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", pa.PosteriorWarning)  # the table counts the failures
    mcmc = pa.Amortized(trained("regression")[0], seed=0, disable_progbar=True)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        if keep == "dask":
            from dask.distributed import Client, LocalCluster

            cluster = LocalCluster(
                n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
            )
            stack.enter_context(Client(stack.enter_context(cluster)))
            stack.enter_context(joblib.parallel_config(backend="dask"))
            mcmc.n_jobs = -1
        options: Any = {"draws": {}, "table": {"keep_draws": False}}.get(keep, {"store": folder})
        seconds = timed(lambda: mcmc.run_many(datasets(count), **options))[1]
        on_disk = sum(path.stat().st_size for path in folder.rglob("*"))
    table = mcmc.table().xs("sigma", level="parameter")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {
        "kept": keep,
        "data sets": count,
        "CPU seconds": seconds,
        "passed": int((table["verdict"] == "pass").sum()),
        "mean of sigma": f"{table['mean'].mean():.6f}",
        "peak memory, MB": peak / 1e6,
        "on disk, MB": on_disk / 1e6,
    }


def in_new_process(function: Any, *args: Any) -> Any:
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        return pool.submit(function, *args).result()


def train() -> None:
    torch.set_num_threads(1)
    trained("regression")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--counts", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--keep", nargs="+", choices=WAYS, default=WAYS)
    options = parser.parse_args()
    in_new_process(train)
    cases = [(keep, count) for keep in options.keep for count in options.counts]
    print_table([cached("datasets", str(case), partial(in_new_process, measure, *case)) for case in cases])
