"""The ten large models with default settings, beside NumPyro and stanli: verdicts, speed and accuracy.

Every run fits data set 0, and its seconds include building. A peer runs one chain of 1,000 + 1,000 steps,
and is cut off after `--cap` seconds. A higher cap runs again those that were cut off. Our rate is the least
bulk ESS of the runs that passed, over the seconds of all. It is compared with the faster peer that finished.

The reference pools the peers that are sound: their chain mixed, and lay no lower than the other's. It is
short, so each gap is also given in standard errors, beside the size that chance exceeds in one run of 100.
"""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from scipy import stats

from examples.benchmarks.harness import cached, forget, geometric_mean, print_table, stored
from examples.benchmarks.large import LARGE
from examples.benchmarks.processes import in_new_process
from examples.benchmarks.speed import first_fit, peer_runs
from examples.benchmarks.speed.draws import gaps, pooled
from examples.benchmarks.speed.options import parser_for

PEERS = "NumPyro", "stanli"
LEAST_ESS = 30  # below it, a chain's own standard errors mean little
MINOR_MODE = 3  # sds of the log joint. A chain that lies so far below another is in a minor mode.

Runs = dict[str, dict[str, Any]]


def measure_peer(peer: str, name: str, cap: float, folder: Path) -> None:
    benchmark = f"large_{name}_peers"
    earlier = stored(benchmark, folder).get(peer)
    if earlier and not earlier["seconds"] and earlier["cap"] < cap:
        forget(benchmark, [peer], folder)
    cached(benchmark, peer, lambda: in_new_process(peer_runs.first, peer, name, cap) | {"cap": cap}, folder)


def sound(peers: Runs) -> list[str]:
    mixed = {peer: run for peer, run in peers.items() if run["seconds"] and run["ess"] >= LEAST_ESS}
    floors = [run["log joint"] - MINOR_MODE * run["sd of log joint"] for run in mixed.values()]
    return [peer for peer, run in mixed.items() if run["log joint"] >= max(floors)]


def speed(runs: Runs, peers: Runs) -> dict[str, Any]:
    row: dict[str, Any] = {}
    if runs:
        seconds, ess, reported = (
            [run[key] for run in runs.values()] for key in ("seconds", "ess", "reported ess")
        )
        passed = np.array([run["verdict"] == "pass" for run in runs.values()])
        row |= {
            "passed": f"{passed.sum()} of {len(runs)}",
            "seconds": np.median(seconds),
            "ESS": np.median(ess),
        }
        row |= {"reported ESS": np.median(reported), "ESS a second": passed @ ess / sum(seconds)}
    for peer, run in peers.items():
        finished = run["seconds"] and f"{run['seconds']:.3g} s, ESS {run['ess']:.0f}"
        row[peer] = finished or f"cut off at {run['cap']:g} s"
    best = max((run["ess"] / run["seconds"] for run in peers.values() if run["seconds"]), default=0)
    if runs and best and len(peers) == len(PEERS):
        row["times the better"] = row["ESS a second"] / best
    return row


def accuracy(runs: Runs, peers: Runs) -> dict[str, Any]:
    """The largest gaps of any run that passed."""
    chains = [peers[peer]["moments"] for peer in sound(peers)]
    if not chains:
        return {"reference": "none"}
    reference = pooled(chains)
    row = {"reference": " and ".join(sound(peers)), "by chance": stats.norm.isf(0.005 / len(reference["sd"]))}
    if len(chains) == 2:
        row["between the peers' means, in errors"] = gaps(*chains)["means, in errors"]
    if found := [gaps(run["moments"], reference) for run in runs.values() if run["verdict"] == "pass"]:
        row |= {column: np.max([each[column] for each in found]) for column in found[0]}
    return row


def report(results: dict[str, tuple[Runs, Runs]]) -> None:
    rows = [{"model": name} | speed(*sides) for name, sides in results.items()]
    print("\nSpeed, with our medians over the seeds:\n")
    print_table(rows)
    if verdicts := [run["verdict"] for runs, _ in results.values() for run in runs.values()]:
        print(f"\n{verdicts.count('pass')} of {len(verdicts)} runs passed.")
    if ratios := [row["times the better"] for row in rows if "times the better" in row]:
        slow = sum(ratio < 2 for ratio in ratios)
        print(
            f"Over the {len(ratios)} models on which a peer finished, the geometric mean is "
            f"{geometric_mean(ratios):.3g} times the better peer, and {slow} are under 2."
        )
    print("\nThe largest gaps from the reference:\n")
    print_table([{"model": name} | accuracy(*sides) for name, sides in results.items()])


def main() -> None:
    parser = parser_for(__doc__, LARGE, has_peers=True)
    parser.add_argument("--seeds", type=int, default=5, help="how many seeds our sampler gets")
    parser.add_argument("--cap", type=float, default=240, help="the CPU seconds that a peer may take")
    options, results = parser.parse_args(), {}
    seeds = list(map(str, range(options.seeds)))
    for name in options.models if options.again else ():
        forget(f"large_{name}", stored(f"large_{name}"))
    for name in options.models:
        for seed in seeds if options.only != "peers" else ():
            run = cached(
                f"large_{name}", seed, partial(in_new_process, first_fit.with_moments, name, int(seed))
            )
            line = "{name}, seed {seed}, {method}, {seconds:.1f} s, ESS {ess:.0f}: {verdict}. {reason}"
            print(line.format(name=name, seed=seed, **run), flush=True)
        for peer in PEERS if options.only != "ours" else ():
            measure_peer(peer, name, options.cap, options.peers)
        runs = {seed: run for seed, run in stored(f"large_{name}").items() if seed in seeds}
        results[name] = runs, stored(f"large_{name}_peers", options.peers)
    report(results)


if __name__ == "__main__":
    main()
