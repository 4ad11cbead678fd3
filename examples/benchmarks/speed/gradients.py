"""The wait for the first gradient on all 24 models, and a chain's gradient beside NumPyro's on ten.

The wait runs from the model and its data to the first gradient. For the second measure both sides take turns
in one process, so that a busy machine slows them alike, and `--again` repeats both. Each gets 8 points in one
call. NumPyro's are a jitted loop, so that it pays for Python no more than inside its own sampler.
"""

import itertools
import time
import timeit
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

import pyro_amortize as pa
from examples.benchmarks.harness import cached, forget, geometric_mean, print_table, timed
from examples.benchmarks.large import LARGE, MODELS
from examples.benchmarks.processes import in_new_process
from examples.benchmarks.speed.options import parser_for
from examples.benchmarks.workloads import load
from pyro_amortize.density.joint import JointDensity
from pyro_amortize.program.program import Program
from pyro_amortize.program.reading import read

CHAINS, ROUNDS = 8, 3
RADII = 0.25, 0.5, 1.0, 2.0  # of the boxes round zero in which points are sought

Gradient = Callable[[np.ndarray], tuple[Any, Any]]


def ours(model: Any, arguments: tuple) -> tuple[Gradient, int]:
    """The value and the gradient at each row of an array, and the length of a row."""
    program = Program(model, pa.Arguments(*arguments))
    ((_, data),) = read(program, [arguments], many=True)
    target = JointDensity(program, data)
    target.expect(1000, CHAINS)
    return lambda z: target.value_and_grad(torch.from_numpy(z[None])), target.dim


def numpyros(model: Any, arguments: tuple) -> tuple[Gradient, int]:
    import jax
    import numpyro
    from jax.flatten_util import ravel_pytree

    numpyro.enable_validation(False)
    start, potential, *_ = numpyro.infer.util.initialize_model(jax.random.key(0), model, model_args=arguments)
    flat, unravel = ravel_pytree(start.z)
    gradients = jax.jit(partial(jax.lax.map, jax.value_and_grad(lambda z: potential(unravel(z)))))
    return lambda z: jax.block_until_ready(gradients(z)), len(flat)


def finite_points(gradient: Gradient, dim: int) -> np.ndarray:
    rng, found = np.random.default_rng(0), []
    for radius in itertools.chain.from_iterable([radius] * 10 for radius in RADII):
        z = rng.uniform(-radius, radius, (CHAINS, dim)).astype(np.float32)
        value, slope = (np.isfinite(np.asarray(part)).reshape(CHAINS, -1).all(1) for part in gradient(z))
        found.extend(z[value & slope])
        if len(found) >= CHAINS:
            return np.stack(found[:CHAINS])
    raise RuntimeError(f"Only {len(found)} points with a finite density and gradient were found.")


def wait(name: str) -> dict[str, float]:
    model, data = load(MODELS[name])
    arguments = data(0)

    def first_gradient() -> None:
        gradient, dim = ours(model, arguments)
        gradient(np.zeros((CHAINS, dim), np.float32))

    return {"seconds to the first": timed(first_gradient)[1]}


def microseconds(name: str) -> dict[str, float]:
    timers = {}
    for side, build, library in (("ours, us", ours, "pyro"), ("NumPyro's, us", numpyros, "numpyro")):
        model, data = load(MODELS[name], library)
        gradient, dim = build(model, data(0))
        timers[side] = timeit.Timer(partial(gradient, finite_points(gradient, dim)), timer=time.process_time)
    rounds = [{side: timer.autorange() for side, timer in timers.items()} for _ in range(ROUNDS)]
    return {side: 1e6 / CHAINS * min(each[side][1] / each[side][0] for each in rounds) for side in timers}


def main() -> None:
    options, rows = parser_for(__doc__, MODELS).parse_args(), []
    for benchmark in ("first_gradient", "gradients") if options.again else ():
        forget(benchmark, options.models)
    for name in options.models:
        row = {"model": name} | cached("first_gradient", name, partial(in_new_process, wait, name))
        if name in LARGE:
            row |= cached("gradients", name, partial(in_new_process, microseconds, name))
            row["times as fast"] = row["NumPyro's, us"] / row["ours, us"]
        rows.append(row)
    columns = {column for row in rows for column in row} - {"model"}
    means = {column: geometric_mean(row[column] for row in rows if column in row) for column in columns}
    print_table([*rows, {"model": "geometric mean"} | means])


if __name__ == "__main__":
    main()
