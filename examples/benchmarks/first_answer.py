"""The first answer for one data set, beside NUTS with 1,000 + 1,000 steps.

    python -m examples.benchmarks.first_answer [workload ...] [--pyro workload ...]

Each run has a new process on one core. Its CPU seconds are counted from after the imports, so they include
reading, tracing and compiling the model. Results are kept, so a stopped benchmark goes on where it was.
It writes the table to first_answer.md, and a line for each run to first_answer.jsonl, in the results' folder.
"""

import argparse
import json
from contextlib import redirect_stdout
from functools import partial

import numpy as np

from examples.benchmarks.processes import cpu_limit, cpu_seconds, in_new_process
from examples.benchmarks.references import RESULTS, quartile_error, reference
from examples.benchmarks.workloads import WORKLOADS, load

PYRO_SECONDS = 300


def amortized(name: str) -> dict:
    import pyro_amortize as pa

    model, data = load(name)
    arguments, began = data(0), cpu_seconds()
    mcmc = pa.Amortized(model, num_samples=1000, seed=0, disable_progbar=True)
    mcmc.run(*arguments)
    draws, seconds = mcmc.get_samples(), cpu_seconds() - began
    checks = {name: np.ravel(mcmc.diagnostics()[name])[0] for name in ("verdict", "method", "ess")}
    return checks | {"seconds": seconds, "error": quartile_error(draws, reference(name))}


def numpyro_nuts(name: str) -> dict:
    from examples.benchmarks.peers import sampler

    arguments, began = load(name, "numpyro")[1](0), cpu_seconds()
    draws, seconds = sampler(name)(arguments, 0), cpu_seconds() - began
    return {"seconds": seconds, "error": quartile_error(draws, reference(name))}


def pyro_nuts(name: str) -> dict:
    import pyro

    model, data = load(name)
    pyro.set_rng_seed(0)
    arguments, began = data(0), cpu_seconds()
    with cpu_limit(PYRO_SECONDS):
        pyro.infer.MCMC(pyro.infer.NUTS(model), 1000, 1000, disable_progbar=True).run(*arguments)
    return {"seconds": cpu_seconds() - began}


def main(names: list[str], for_pyro: list[str]) -> None:
    from examples.benchmarks.harness import cached, print_table  # here, since NumPyro's runs need no torch

    lines, rows = [], []
    for name in names:
        reference(name)
        runs = {
            sampler.__name__: cached(
                f"first_answer_{sampler.__name__}", name, partial(in_new_process, sampler, name)
            )
            for sampler in (amortized, numpyro_nuts, *[pyro_nuts] * (name in for_pyro))
        }
        lines += [json.dumps({"workload": name, "sampler": key} | run) for key, run in runs.items()]
        ours, peer = runs["amortized"], runs["numpyro_nuts"]
        rows.append(
            {"workload": name, "verdict": ours["verdict"], "method": ours["method"], "ESS": ours["ess"]}
            | {"error": ours["error"], "NumPyro's error": peer["error"], "seconds": ours["seconds"]}
            | {"NumPyro's": peer["seconds"], "Pyro's": runs.get("pyro_nuts", {}).get("seconds") or ""}
        )
    (RESULTS / "first_answer.jsonl").write_text("\n".join(lines) + "\n")
    with (table := RESULTS / "first_answer.md").open("w") as file, redirect_stdout(file):
        print_table(rows)
        for peer in ("NumPyro's", "Pyro's"):
            if ratios := [row[peer] / row["seconds"] for row in rows if row[peer]]:
                print(
                    f"\n{peer} NUTS takes {np.exp(np.log(ratios).mean()):.1f} times as long in the geometric "
                    f"mean of {len(ratios)} workloads, and at least {min(ratios):.1f} times."
                )
    print(table.read_text())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--pyro", nargs="*", default=[], help="for Pyro's NUTS, five minutes each at most")
    options = parser.parse_args()
    main(options.names, options.pyro)
