"""When `Amortized(model)` trains, outlier rates, the cost of calibration, and the gain from a second worker.

python -m examples.benchmarks.operations [when_to_train checks workers]
"""

import sys
import time
import warnings
from functools import partial

import numpy as np
import pyro
import pyro.distributions as dist
import torch

import pyro_amortize as pa
from examples.benchmarks.harness import cached, print_table, timed, trained
from examples.benchmarks.problems import regression


def regressions(count):
    drawn = pa.Simulator(regression, (10,)).sample(count, seed=1)
    return [(10, x, y) for x, y in zip(drawn["x"], drawn["y"], strict=True)]


def cpu_seconds(sampler, datasets, **options):
    mcmc = pa.Amortized(sampler, seed=0, disable_progbar=True, **options)
    return timed(partial(mcmc.run_many, datasets, keep_draws=False))[1], mcmc.guide


def when_to_train():
    """Never training is timed on 100 data sets at a time, which is too few for training to pay."""
    guide, training = trained("regression")
    cpu_seconds(regression, regressions(1))  # the first call of a process imports things
    untrained = cpu_seconds(regression, regressions(100))[0] / 100
    each = cpu_seconds(guide, regressions(3000))[0] / 3000
    rows = []
    for count in (1, 30, 1000, 2000, 30_000):
        seconds, own = cpu_seconds(regression, regressions(count))
        never, first = seconds if own is None else untrained * count, training + each * count
        rows.append(
            {"data sets": count, "Amortized(model), s": seconds, "trained": own is not None}
            | {"never training, s": never, "training first, s": first, "ratio": seconds / min(never, first)}
        )
    return rows


def checks():
    datasets, guide, row = regressions(2000), trained("regression")[0], {}
    mcmc = pa.Amortized(guide, 10, check=False, disable_progbar=True)
    for name, shift in (("typical", 0), ("x + 4", 4)):
        mcmc.run_many([(10, x + shift, y) for _, x, y in datasets])
        row[f"outlier_p < 0.05, {name}"] = np.mean(mcmc.diagnostics()["outlier_p"] < 0.05)
    checked = pa.Amortized(guide, disable_progbar=True)
    calibrate = partial(pa.diagnostics.calibrate, checked, datasets[0], num_datasets=1000, seed=0)
    row["calibrating 1,000, s"] = timed(calibrate)[1]
    return [row]


def slow_model(y):
    mu = pyro.sample("mu", dist.Normal(0.0, 1.0)).item()
    end = time.process_time() + 0.01
    while time.process_time() < end:
        pass
    pyro.sample("y", dist.Normal(mu, 1.0), obs=y)


def workers():
    """Wall time, so it needs both cores to itself."""
    datasets, guide = regressions(10_000), trained("regression")[0]

    def simulating(n_jobs):
        return partial(pa.Simulator(slow_model, (torch.zeros(3),), n_jobs=n_jobs).sample, 512)

    def fitting(n_jobs):
        mcmc = pa.Amortized(guide, n_jobs=n_jobs, disable_progbar=True)
        return partial(mcmc.run_many, datasets)

    def seconds(work):
        work()  # starts the workers
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    rows = []
    for work in (simulating, fitting):
        one, two = seconds(work(1)), seconds(work(2))
        rows.append({"work": work.__name__, "one worker, s": one, "two, s": two, "ratio": one / two})
    return rows


if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", pa.PosteriorWarning)
    for name in sys.argv[1:] or ["when_to_train", "checks", "workers"]:
        print_table(cached("operations", name, globals()[name]))
        print()
