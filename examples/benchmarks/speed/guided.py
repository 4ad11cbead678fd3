"""Trained guides: on small models beside stanli, on large ones, and at the ends of a range of sizes.

    python -m examples.benchmarks.speed.guided [small | large | calibration | sizes] ...

Guides are flows with default settings. Effective draws are counted as in `speed.small`.
"""

import resource
import statistics
import sys
import warnings
from functools import partial
from typing import Any

import numpy as np
import torch

import pyro_amortize as pa
from examples.benchmarks.harness import cached, geometric_mean, mean_error, print_table, stored, timed
from examples.benchmarks.large import LARGE
from examples.benchmarks.processes import in_new_process
from examples.benchmarks.speed import peer_runs
from examples.benchmarks.speed.draws import least_bulk_ess
from examples.benchmarks.workloads import SIZES, load

SMALL = "regression", "ragged_logistic", "eight_schools", "dose_curve", "growth_groups"
COUNT, COMPARED = 1000, 40  # data sets with a guide, and with none; ESS is computed for the latter
AMORTIZED, NEW = ("patients", "exam", "survey", "ratings", "returns", "disease_map"), 10  # data sets of each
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


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def measure_large(name: str) -> dict[str, Any]:
    """Each new data set is fitted with the guide and, in turn, with none. Neither is a first fit."""
    warnings.simplefilter("ignore")
    model, data = load(LARGE[name])
    guide, training = timed(lambda: pa.FlowGuide(model).fit(data(0), **QUIET))
    found: dict[str, Any] = {"training": training, "megabytes": peak_megabytes(), "guide": [], "no guide": []}
    sides = {"guide": pa.Amortized(guide, **QUIET), "no guide": pa.Amortized(model, **QUIET)}
    sides["no guide"].run(*data(NEW + 1))
    for seed in range(1, NEW + 1):
        for side, mcmc in sides.items():
            seconds = timed(partial(mcmc.run, *data(seed)))[1]
            found[side].append(
                {"seconds": seconds} | {key: mcmc.diagnostics()[key] for key in ("verdict", "proposal")}
            )
            if seed == 1:
                found[side][0]["ess"], refined = least_bulk_ess(mcmc.get_samples()), mcmc.get_samples()
    return found | {"raw error": mean_error(guide.posterior(*data(1)).sample(1000, seed=0), refined)}


def large() -> list[dict[str, Any]]:
    """The ESS is that of the first new data set. The peers' figures are those that `speed.large` keeps."""
    rows = []
    for name in AMORTIZED:
        found = cached("guided_large", name, partial(in_new_process, measure_large, name))
        row = {"model": name, "training, s": found["training"], "MB": found["megabytes"]}
        row |= {"raw mean error": found["raw error"]}
        row["from its starts"] = sum(run["proposal"] != "none" for run in found["guide"])
        rates = {}
        for side in ("guide", "no guide"):
            seconds, passed = (
                [run["seconds"] for run in found[side]],
                sum(run["verdict"] == "pass" for run in found[side]),
            )
            row |= {
                f"{side}, passed": passed,
                f"{side}, median s": np.median(seconds),
                f"{side}, most s": max(seconds),
            }
            rates[side] = found[side][0]["ess"] * passed / sum(seconds)
        peers = [
            run["ess"] / run["seconds"] for run in stored(f"large_{name}_peers").values() if run["seconds"]
        ]
        row["times no guide"] = sum(run["seconds"] for run in found["no guide"]) / sum(
            run["seconds"] for run in found["guide"]
        )
        rows.append(row | {"times the better peer": rates["guide"] / max(peers, default=np.nan)})
    ratios = [column for column in rows[0] if "times" in column]
    return [*rows, {"model": "geometric mean"} | {c: geometric_mean(row[c] for row in rows) for c in ratios}]


def measure_calibration(count: int) -> dict[str, Any]:
    warnings.simplefilter("ignore")
    model, data = load(LARGE["patients"])
    mcmc = pa.Amortized(pa.FlowGuide(model).fit(data(0), **QUIET), **QUIET)
    report, seconds = timed(lambda: pa.diagnostics.calibrate(mcmc, data(0), num_datasets=count, seed=0))
    print(report)
    return {"data sets": count, "seconds": seconds}


def calibration() -> list[dict[str, Any]]:
    return [cached("guided_calibration", "patients", partial(in_new_process, measure_calibration, 100))]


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
    parts = {"small": small, "large": large, "calibration": calibration, "sizes": sizes}
    for part in sys.argv[1:] or parts:
        print_table(parts[part]())
