"""Effective draws a second on 300 data sets, against NumPyro's NUTS under `jit(lax.map)`.

    python -m examples.benchmarks.throughput [workload ...]

It needs the `benchmarks` extra. Both sides run warm on one thread, and are timed in CPU seconds. The tables
go to throughput.md among the results.
"""

import argparse
import itertools
import statistics
import time
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from functools import cache, partial
from typing import Any
from unittest import mock

import numpy as np
import torch
from numpyro.diagnostics import effective_sample_size

import pyro_amortize as pa
from examples.benchmarks import peers
from examples.benchmarks.harness import cached, print_table, timed
from examples.benchmarks.references import RESULTS, quartile_error
from examples.benchmarks.workloads import MANY, SIZES, load
from pyro_amortize.density.joint import JointDensity
from pyro_amortize.density.tracing import Tracer
from pyro_amortize.guides.proposing import GuideProposer
from pyro_amortize.nn.whitening import Whitened
from pyro_amortize.program.program import Program
from pyro_amortize.program.reading import read
from pyro_amortize.run import answering
from pyro_amortize.run.amortized import last_run
from pyro_amortize.run.driver import Driver

COUNT, DRAWS = 300, 1000
# The time in each of these counts for the innermost one.
PARTS = [
    ("reading", Driver, "prepared"),
    ("network", GuideProposer, "propose"),
    ("sampler", answering, "run_ladder"),
    ("flow", Whitened, "sample_and_log_prob"),
    ("densities", JointDensity, "__call__"),
    ("gradients", JointDensity, "value_and_grad"),
    ("tracing", Tracer, "kernel"),
]
UNGUIDED_COUNT = 100
PEER_COUNT = 20  # `lax.map` fits one data set after another, so fewer give the same rate


def least_ess(draws: dict[str, Any]) -> np.ndarray:
    """For each data set, of its worst parameter. Repeats from resampling are neighbours, so they count."""
    each = [effective_sample_size(np.asarray(value, float)[None]) for value in draws.values()]
    return np.nan_to_num(np.concatenate([ess.reshape(len(ess), -1) for ess in each], 1).min(1)).clip(0)


@cache
def median_seeds(name: str, count: int) -> list[int]:
    """Seeds whose data sets have the median size. Where few do, they repeat."""
    data = load(name)[1]
    size = statistics.median_low(len(data(seed)[-1]) for seed in range(COUNT))
    found = list(itertools.islice((seed for seed in range(10_000) if len(data(seed)[-1]) == size), count))
    return list(itertools.islice(itertools.cycle(found), count))


def references(name: str) -> dict[str, np.ndarray]:
    path = RESULTS / "references" / f"{name}_many.npz"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        np.savez(path, **peers.compiled_nuts(name, median_seeds(name, PEER_COUNT), as_reference=True)())
    return dict(np.load(path))


def guide_for(name: str) -> tuple[Any, float]:
    """A flow guide with default options, and the CPU seconds that its training took."""
    (model, data), path = load(name), RESULTS / f"guide_{name}.safetensors"

    def train() -> float:
        guide = pa.FlowGuide(model)
        seconds = timed(lambda: guide.fit(data(0), sizes=SIZES.get(name), seed=0, disable_progbar=True))[1]
        guide.save(path)
        return seconds

    seconds = cached("throughput_training", name, train)
    return pa.load(path, model), seconds


def run(guide: Any, datasets: list[Any]) -> tuple[pa.Amortized, dict[str, float]]:
    mcmc = pa.Amortized(guide, DRAWS, seed=0, disable_progbar=True)
    mcmc.run_many(datasets[:2])  # reads the model
    seconds, checks = timed(lambda: mcmc.run_many(datasets))[1], last_run(mcmc).checks
    ess = np.fmin(least_ess(mcmc.get_samples()), checks["ess"]) * (checks["verdict"] == "pass")
    return mcmc, {
        "ms": 1000 * seconds / len(datasets),
        "rate": ess.sum() / seconds,
        "passed": np.mean(checks["verdict"] == "pass"),
        "by the guide": np.mean(checks["proposal"] == "guide"),
    }


@contextmanager
def profiled() -> Iterator[Counter[str]]:
    """The CPU seconds in each of `PARTS`."""
    seconds: Counter[str] = Counter()
    inside = ["results"]

    def counted(part: str, method: Any) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            inside.append(part)
            began = time.process_time()
            try:
                return method(*args, **kwargs)
            finally:
                spent = time.process_time() - began
                seconds[inside.pop()] += spent
                seconds[inside[-1]] -= spent

        return call

    with ExitStack() as stack:
        for part, owner, name in [("results", pa.Amortized, "run_many"), *PARTS]:
            stack.enter_context(mock.patch.object(owner, name, counted(part, getattr(owner, name))))
        inside[0] = "outside"
        yield seconds
    del seconds["outside"]


def bare_ms(model: Any, datasets: list[Any]) -> float:
    """The traced density alone, at `DRAWS` points for each data set."""
    program = Program(model, pa.Arguments(*datasets[0]))
    ((_, data),) = read(program, datasets, many=True)
    density, z = JointDensity(program, data), torch.randn(len(data), DRAWS, data.layout.size)
    density.expect(100, len(data) * DRAWS, gradient=False)
    return 1000 * min(timed(lambda: density(z))[1] for _ in range(3)) / len(data)


def worst_error(name: str, guide: Any) -> float:
    """Of the quartiles of any data set that passed, in sds of a long run of NumPyro's."""
    seeds, expected = median_seeds(name, PEER_COUNT), references(name)
    mcmc = run(guide, list(map(load(name)[1], [*seeds, *range(PEER_COUNT)])))[0]
    sides = mcmc.get_samples(), expected
    return max(
        quartile_error(*({site: x[:, row] for site, x in side.items()} for side in sides))
        for row in np.flatnonzero(last_run(mcmc).checks["verdict"][:PEER_COUNT] == "pass")
    )


def measure(name: str) -> dict[str, Any]:
    """The sides take turns, so that a busy machine slows them alike, and each keeps its best time."""
    (model, data), (guide, training) = load(name), guide_for(name)
    datasets, nuts = list(map(data, range(COUNT))), peers.compiled_nuts(name, median_seeds(name, PEER_COUNT))
    equal = list(map(data, median_seeds(name, COUNT))) if name in SIZES else datasets

    def numpyro() -> dict[str, float]:
        draws, seconds = timed(nuts)
        return {"ms": 1000 * seconds / PEER_COUNT, "rate": least_ess(draws).sum() / seconds}

    sides = {"NumPyro": numpyro, "guide": lambda: run(guide, datasets)[1]}
    if name in SIZES:
        sides["equal sizes"] = lambda: run(guide, equal)[1]
    result: dict[str, Any] = {"training": training}
    rounds = [{side: work() for side, work in sides.items()} for _ in range(2)]
    result |= {side: min((found[side] for found in rounds), key=lambda found: found["ms"]) for side in sides}
    result["no network"] = run(model, datasets[:UNGUIDED_COUNT])[1]  # too few for it to train
    with profiled() as seconds:
        pa.Amortized(guide, DRAWS, seed=0, disable_progbar=True).run_many(datasets)
    shares = {part: spent / seconds.total() for part, spent in seconds.items()}
    return result | {"shares": shares, "error": worst_error(name, guide), "bare": bare_ms(model, equal[:100])}


def report(results: dict[str, Any]) -> None:
    sides = "guide", "no network"
    speeds, checks, times = [], [], []
    for name, found in results.items():
        row, ours = {"workload": name}, found["guide"]
        ratios = {side: found[side]["rate"] / found["NumPyro"]["rate"] for side in sides}
        speeds.append(row | ratios | {f"{side}, ms": found[side]["ms"] for side in ("NumPyro", *sides)})
        checks.append(
            row
            | {"passed": ours["passed"], "by the guide": ours["by the guide"], "worst error": found["error"]}
            | {"training, s": found["training"]}
            | {"ragged / equal": ours["ms"] / found["equal sizes"]["ms"] if name in SIZES else ""}
        )
        parts = {part: round(ours["ms"] * found["shares"].get(part, 0.0), 2) for part, *_ in PARTS}
        times.append(row | parts | {"1,000 bare densities": round(found["bare"], 2)})
    means = {side: statistics.geometric_mean(row[side] for row in speeds) for side in sides}
    speeds.append(dict.fromkeys(speeds[0], "") | {"workload": "geometric mean"} | means)
    titles = "Times NumPyro, and ms a data set", "Checks and costs", "Ms a data set, with a guide"
    for title, table in zip(titles, (speeds, checks, times), strict=True):
        print(f"\n{title}:\n")
        print_table(table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=MANY)
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", pa.PosteriorWarning)  # the table counts the failures
    names = parser.parse_args().workloads
    results = {name: cached("throughput", name, partial(measure, name)) for name in names}
    with (RESULTS / "throughput.md").open("w") as file, redirect_stdout(file):
        report(results)
    report(results)


if __name__ == "__main__":
    main()
