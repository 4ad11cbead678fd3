"""Effective draws a second on seven small models with no guide, beside stanli and nutpie.

Every side first fits data set 0, which includes reading and compiling its model. Then:

- `run` fits new data sets one at a time, with the same object. The median of their rates counts.
- `run_many` fits many in one call. The peers fit the same ones in a loop. All draws over all seconds count.

Effective draws are ArviZ's least bulk ESS over the latents, of 1,000 draws, and none for a fit of ours that
did not pass. `radon` has only one data set, which is repeated. nutpie runs only if `--nutpie` names a Python
that has it (see `nutpie_peer`).
"""

import sys
import warnings
from functools import partial
from typing import Any

import numpy as np

import pyro_amortize as pa
from examples.benchmarks.harness import cached, forget, geometric_mean, print_table, stored, timed
from examples.benchmarks.processes import in_new_process
from examples.benchmarks.speed import peer_runs
from examples.benchmarks.speed.draws import least_bulk_ess
from examples.benchmarks.speed.options import parser_for
from examples.benchmarks.workloads import load

COUNTS = dict.fromkeys(("regression", "ragged_logistic", "eight_schools", "dose_curve"), 200)
COUNTS |= {"growth_groups": 50, "radon": 20, "volatility": 20}
SINGLE_RUNS = 7
PEERS = "stanli", "nutpie"


def ours(name: str, count: int) -> dict[str, Any]:
    warnings.simplefilter("ignore", pa.PosteriorWarning)  # the table counts the failures
    model, data = load(name)
    mcmc, datasets = pa.Amortized(model, seed=0, disable_progbar=True), list(map(data, range(1, count + 1)))

    def measured(call: Any, many: bool) -> dict[str, Any]:
        (_, draws), seconds = timed(lambda: (call(), mcmc.get_samples()))
        each = [{site: x[:, row] for site, x in draws.items()} for row in range(count)] if many else [draws]
        passed = np.ravel(mcmc.diagnostics()["verdict"]) == "pass"
        found = {"seconds": seconds, "ess": passed @ np.array(list(map(least_bulk_ess, each)))}
        return found | {"passed": passed.mean(), "trained": mcmc.guide is not None}

    first = measured(partial(mcmc.run, *data(0)), many=False)
    singles = [measured(partial(mcmc.run, *arguments), many=False) for arguments in datasets[:SINGLE_RUNS]]
    return {
        "first": [first],
        "run": singles,
        "run_many": [measured(partial(mcmc.run_many, datasets), many=True)],
    }


def first_fits(name: str) -> dict[str, Any]:
    """Each peer's fit of data set 0 in a new process, with its compiling."""
    runs = {peer: in_new_process(peer_runs.first, peer, name, 60) for peer in ("NumPyro", "stanli")}
    return {peer: {"seconds": run["seconds"], "ess": run["ess"]} for peer, run in runs.items()}


def as_calls(peer: dict[str, list[float]]) -> dict[str, Any]:
    """A peer's loop over the data sets, in the form of `ours`."""
    pairs = list(zip(peer["seconds"], peer["ess"], strict=True))[:SINGLE_RUNS]
    singles = [{"seconds": seconds, "ess": ess} for seconds, ess in pairs]
    return {"run": singles, "run_many": [{name: sum(values) for name, values in peer.items()}]}


def report(call: str, results: dict[str, dict[str, Any]], counts: dict[str, int]) -> None:
    rows = []
    for name, sides in results.items():
        rates = {
            side: np.median([run["ess"] / run["seconds"] for run in found[call]])
            for side, found in sides.items()
        }
        row = {"model": name, "data sets": counts[name]} | rates
        if "ours" in sides:
            runs, peers = sides["ours"][call], {peer: rates[peer] for peer in PEERS if peer in rates}
            if len(peers) == len(PEERS):
                peers["the better"] = max(peers.values())
            row["our ms a call"] = 1000 * np.median([run["seconds"] for run in runs])
            row["passed"] = np.mean([run["passed"] for run in runs])
            row["trained a guide"] = "yes" if any(run["trained"] for run in runs) else "no"
            row |= {f"times {peer}": rates["ours"] / rate for peer, rate in peers.items()}
        rows.append(row)
    ratios = [column for column in rows[0] if "times" in column and all(column in row for row in rows)]
    means = {column: geometric_mean(row[column] for row in rows) for column in ratios}
    print(f"\nEffective draws a second, with `{call}`:\n")
    print_table([*rows, {"model": "geometric mean"} | means] if means else rows)


def main() -> None:
    parser = parser_for(__doc__, COUNTS, has_peers=True)
    parser.add_argument("--nutpie", metavar="PYTHON", help="an interpreter that has nutpie and PyMC")
    parser.add_argument("--count", type=int, help="data sets for each model, in place of the usual numbers")
    options = parser.parse_args()
    counts = {name: options.count or COUNTS[name] for name in options.models}
    keys = {name: f"{name}, {count} data sets" for name, count in counts.items()}
    if options.again:
        forget("small", keys.values())
    results: dict[str, dict[str, Any]] = {name: {} for name in keys}
    for name, key in keys.items():
        if options.only != "peers":
            cached("small", key, partial(in_new_process, ours, name, counts[name]))
        if found := stored("small").get(key):
            results[name]["ours"] = found
        if options.only != "ours":
            cached("small_first", name, partial(first_fits, name), options.peers)
        for peer, python in zip(PEERS, (sys.executable, options.nutpie), strict=True):
            if python and options.only != "ours":
                measure = partial(in_new_process, peer_runs.warm, peer, name, counts[name], python=python)
                cached(f"small_{peer}", key, measure, options.peers)
            if found := stored(f"small_{peer}", options.peers).get(key):
                results[name][peer] = as_calls(found)
    report("run", results, {name: min(count, SINGLE_RUNS) for name, count in counts.items()})
    report("run_many", results, counts)


if __name__ == "__main__":
    main()
