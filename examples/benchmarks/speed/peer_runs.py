"""The peers' measurements. They run in processes that have no torch, and nutpie's in another environment."""

from importlib import import_module
from typing import Any

from examples.benchmarks.large import MODELS
from examples.benchmarks.processes import cpu_limit, cpu_seconds
from examples.benchmarks.speed.draws import least_bulk_ess, moments
from examples.benchmarks.workloads import load

MODULES = {"NumPyro": "peers", "stanli": "stan_peer", "nutpie": "nutpie_peer"}
THINNING = 20  # 50 draws are enough to tell how high a chain lies


def warm(peer: str, name: str, count: int) -> dict[str, list[float]]:
    """Data sets 1 to `count`, one after another, once the model is compiled and has run on data set 0."""
    fit, data = _module(peer).sampler(name), load(name, "numpy")[1]
    fit(data(0), 0)
    found: dict[str, list[float]] = {"seconds": [], "ess": []}
    for seed in range(1, count + 1):
        arguments, began = data(seed), cpu_seconds()
        draws = fit(arguments, seed)
        found["seconds"].append(cpu_seconds() - began)
        found["ess"].append(least_bulk_ess(draws))
    return found


def first(peer: str, name: str, cap: float) -> dict[str, Any]:
    """Data set 0, with compiling included."""
    module, arguments = _module(peer), load(MODELS[name], "numpy")[1](0)
    with cpu_limit(cap):
        began = cpu_seconds()
        draws, seconds = module.sampler(name)(arguments, 0), cpu_seconds() - began
    heights = _module("NumPyro").log_joint(
        name, arguments, {site: x[::THINNING] for site, x in draws.items()}
    )
    found = {"seconds": seconds, "ess": least_bulk_ess(draws), "moments": moments(draws)}
    return found | {"log joint": heights.mean(), "sd of log joint": heights.std()}


def _module(peer: str) -> Any:
    return import_module(f"examples.benchmarks.{MODULES[peer]}")
