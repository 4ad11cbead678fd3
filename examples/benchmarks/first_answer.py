"""The first answer for one data set, beside NUTS with 1,000 + 1,000 steps.

    python -m examples.benchmarks.first_answer [--pyro] [workload ...]

Each run has a new process on one core. Its CPU seconds are counted from after the imports, so they include
reading, tracing and compiling the model. Results are kept, so a stopped benchmark goes on where it was.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time

import numpy as np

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
    import jax
    from numpyro.infer import MCMC, NUTS

    model, data = load(name, "numpyro")
    arguments, began = data(0), cpu_seconds()
    mcmc = MCMC(NUTS(model), num_warmup=1000, num_samples=1000, progress_bar=False)
    mcmc.run(jax.random.key(0), *arguments)
    draws, seconds = jax.block_until_ready(mcmc.get_samples()), cpu_seconds() - began
    return {"seconds": seconds, "error": quartile_error(draws, reference(name))}


def pyro_nuts(name: str) -> dict:
    import pyro

    model, data = load(name)
    pyro.set_rng_seed(0)
    arguments, began = data(0), cpu_seconds()
    signal.setitimer(signal.ITIMER_PROF, PYRO_SECONDS)
    pyro.infer.MCMC(pyro.infer.NUTS(model), 1000, 1000, disable_progbar=True).run(*arguments)
    return {"seconds": cpu_seconds() - began}


def cpu_seconds() -> float:
    """Of this process, and of a compiler that it ran."""
    return time.process_time() + sum(os.times()[2:4])


def in_new_process(sampler, name: str) -> dict:
    """What `sampler(name)` returns, or infinite seconds if its CPU timer ended it."""
    command = [sys.executable, "-m", __spec__.name, name, "--child", sampler.__name__]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    if done.returncode == -signal.SIGPROF:
        return {"seconds": np.inf}
    done.check_returncode()
    return json.loads(done.stdout.splitlines()[-1])


def main(names: list[str], samplers: list) -> None:
    from examples.benchmarks import harness  # here, since NumPyro's processes need no torch

    rows = []
    for name in names:
        reference(name)
        ours, *others = (
            harness.cached(
                f"first_answer_{s.__name__}", name, lambda s=s, n=name: in_new_process(s, n), RESULTS
            )
            for s in samplers
        )
        seconds = {s.__name__: other["seconds"] for s, other in zip(samplers[1:], others, strict=True)}
        rows.append({"workload": name} | ours | seconds | {"NumPyro's error": others[0]["error"]})
    harness.print_table(rows)
    for sampler in samplers[1:]:
        ratios = np.array([row[sampler.__name__] / row["seconds"] for row in rows])
        ratios = ratios[np.isfinite(ratios)]
        print(
            f"{sampler.__name__} takes {np.exp(np.log(ratios).mean()):.1f} times as long in the geometric "
            f"mean of {len(ratios)} workloads, and {ratios.min():.1f} times at least."
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--pyro", action="store_true", help="also run Pyro's NUTS, for five minutes at most")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        if hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
        print(json.dumps(globals()[options.child](options.names[0]), default=float))
    else:
        os.environ["OMP_NUM_THREADS"] = "1"
        main(options.names, [amortized, numpyro_nuts, *([pyro_nuts] if options.pyro else [])])
