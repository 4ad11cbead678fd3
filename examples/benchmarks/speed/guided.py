"""Trained guides: on small models beside stanli, on large ones, and at the ends of a range of sizes.

    python -m examples.benchmarks.speed.guided [small | large | sizes] ...

Guides are flows with default settings. Effective draws are counted as in `speed.small`.
"""

import statistics
import sys
import warnings
from functools import partial
from typing import Any

import numpy as np
import torch

import pyro_amortize as pa
from examples.benchmarks.harness import cached, geometric_mean, mean_error, print_table, timed
from examples.benchmarks.large import LARGE
from examples.benchmarks.processes import in_new_process
from examples.benchmarks.speed import peer_runs
from examples.benchmarks.speed.draws import least_bulk_ess
from examples.benchmarks.workloads import SIZES, load

SMALL = "regression", "ragged_logistic", "eight_schools", "dose_curve", "growth_groups"
COUNT, COMPARED = 1000, 40  # data sets with a guide, and with none; ESS is computed for the latter
QUIET = {"seed": 0, "disable_progbar": True}


def rate(sampler: Any, datasets: list[Any]) -> dict[str, float]:
    mcmc = pa.Amortized(sampler, **QUIET)
    mcmc.run_many(datasets[:2])
    seconds = timed(lambda: mcmc.run_many(datasets))[1] / len(datasets)
    draws, checks = mcmc.get_samples(), mcmc.diagnostics()
    passed = checks["verdict"] == "pass"
    ess = [least_bulk_ess({site: x[:, row] for site, x in draws.items()}) for row in range(COMPARED)]
    found = {"rate": float(np.mean(ess * passed[:COMPARED]) / seconds), "ms": 1000 * seconds}
    return found | {
        "passed": float(passed.mean()),
        "by the guide": float(np.mean(checks["proposal"] == "guide")),
    }


def measure_small(name: str) -> dict[str, Any]:
    warnings.simplefilter("ignore", pa.PosteriorWarning)
    model, data = load(name)
    guide, training = timed(lambda: pa.FlowGuide(model).fit(data(0), sizes=SIZES.get(name), **QUIET))
    datasets = list(map(data, range(1, COUNT + 1)))
    found = {"training": training, "guide": rate(guide, datasets), "no guide": rate(model, datasets[:200])}
    if name in SIZES:
        size = statistics.median_low(len(own[-1]) for own in datasets)
        equal = [tuple(x[:size] for x in own) for own in datasets if len(own[-1]) >= size]
        found["equal sizes"] = rate(guide, (equal * 3)[:COUNT])
    return found


def small() -> list[dict[str, Any]]:
    rows = []
    for name in SMALL:
        ours = cached("guided_small", name, partial(in_new_process, measure_small, name))
        peer = cached(
            "guided_stanli", name, partial(in_new_process, peer_runs.warm, "stanli", name, COMPARED)
        )
        stanli, guided = sum(peer["ess"]) / sum(peer["seconds"]), ours["guide"]
        row = {"model": name, "training, s": ours["training"], "ms": guided["ms"]}
        row |= {f"{side}, times stanli": ours[side]["rate"] / stanli for side in ("guide", "no guide")}
        row |= {"passed": guided["passed"], "by the guide": guided["by the guide"]}
        rows.append(
            row | {"ragged over equal": guided["ms"] / ours["equal sizes"]["ms"] if name in SIZES else "-"}
        )
    ratios = [column for column in rows[0] if "times" in column]
    return [*rows, {"model": "geometric mean"} | {c: geometric_mean(row[c] for row in rows) for c in ratios}]


def measure_large(name: str) -> dict[str, Any]:
    model, data = load(LARGE[name])
    with warnings.catch_warnings(action="ignore"):
        guide, training = timed(lambda: pa.FlowGuide(model).fit(data(0), **QUIET))
        mcmc = pa.Amortized(guide, **QUIET)
        seconds = timed(lambda: mcmc.run(*data(1)))[1]
    found = {"model": name, "training, s": training, "ended early": bool(guide.trained.report.ended_early)}
    return (
        found
        | {"a new data set, s": seconds}
        | {key: mcmc.diagnostics()[key] for key in ("verdict", "proposal")}
    )


def large() -> list[dict[str, Any]]:
    names = "patients", "exam", "survey", "ratings", "returns", "disease_map"
    return [cached("guided_large", name, partial(in_new_process, measure_large, name)) for name in names]


def measure_sizes(seed: int) -> dict[str, Any]:
    """The median raw error of the regression's worst mean, against 20,000 refined draws."""
    model, data = load("regression")
    guide, training = timed(
        lambda: pa.FlowGuide(model).fit(data(0), sizes=(5, 500), **QUIET | {"seed": seed})
    )
    row, rng = {"seed": seed, "training, s": training}, np.random.default_rng(seed)
    for rows in (5, 37, 500):
        x, noise = rng.normal(size=(2, COMPARED, rows))
        a, b, sigma = (
            rng.normal(2, 3, (COMPARED, 1)),
            rng.normal(size=(COMPARED, 1)),
            rng.exponential(size=(COMPARED, 1)),
        )
        datasets = list(
            zip(torch.tensor(x).float(), torch.tensor(a + b * x + sigma * noise).float(), strict=True)
        )
        exact = pa.Amortized(guide, 20_000, **QUIET)
        exact.run_many(datasets)
        raw = (guide.posterior(*own).sample(20_000, seed=0) for own in datasets)
        row[f"{rows} rows"] = float(
            np.median([mean_error(x, exact[i].get_samples()) for i, x in enumerate(raw)])
        )
    return row


def sizes() -> list[dict[str, Any]]:
    return [
        cached("guided_sizes", str(seed), partial(in_new_process, measure_sizes, seed)) for seed in range(3)
    ]


if __name__ == "__main__":
    parts = {"small": small, "large": large, "sizes": sizes}
    for part in sys.argv[1:] or parts:
        print_table(parts[part]())
