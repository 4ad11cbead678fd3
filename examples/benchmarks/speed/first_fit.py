"""This package's first fit of a model in a process, with default settings and building included."""

import re
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import pyro_amortize as pa
from examples.benchmarks.harness import timed
from examples.benchmarks.large import LARGE
from examples.benchmarks.speed.draws import least_bulk_ess, moments
from examples.benchmarks.workloads import load


def with_moments(name: str, seed: int) -> dict[str, Any]:
    model, data = load(LARGE[name])
    mcmc, seconds = _fit(model, data(0), seed)
    draws = mcmc.get_samples()
    return _checks(mcmc) | {"seconds": seconds, "ess": least_bulk_ess(draws), "moments": moments(draws)}


def with_memory(name: str, scale: float) -> dict[str, Any]:
    """The megabytes are the peak over what the process held with the data loaded. It needs Linux."""
    model, data = load(partial(LARGE[name], scale=scale))
    arguments, before = data(0), _megabytes("VmRSS")
    mcmc, seconds = _fit(model, arguments, 0)
    return {"seconds": seconds, "megabytes": _megabytes("VmHWM") - before} | _checks(mcmc)


def _fit(model: Any, arguments: tuple, seed: int) -> tuple[pa.Amortized, float]:
    warnings.simplefilter("ignore", pa.PosteriorWarning)  # the tables give the verdict
    mcmc = pa.Amortized(model, seed=seed, disable_progbar=True)
    return mcmc, timed(lambda: (mcmc.run(*arguments), mcmc.get_samples()))[1]


def _checks(mcmc: pa.Amortized) -> dict[str, Any]:
    checks = mcmc.diagnostics()
    return {name: checks[name] for name in ("verdict", "method", "reason")} | {"reported ess": checks["ess"]}


def _megabytes(field: str) -> float:
    return int(re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) / 1024
