"""Choosing the fastest way to batch a model that gives what the plain model gives."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from pyro_amortize.errors import DataError, UnsupportedModelError
from pyro_amortize.program.batching import Batching, Outputs, Task
from pyro_amortize.program.execution import UNKNOWN, Instance, Kind, Values, log_probs
from pyro_amortize.program.layout import Datasets, take
from pyro_amortize.program.probing import REPEATS_WITH_NOISE, Probe, moved
from pyro_amortize.program.stand_ins import BATCHED_NUMBERS
from pyro_amortize.program.structure import Structure
from pyro_amortize.randomness import random_state

REPLAYED = (0, 4, -1)


def _batch_size(data: Datasets, structure: Structure) -> int:
    """A prime, which no dimension matches by chance. Large models and simulators run in small batches."""
    return 3 if structure.no_density else 257 if data.elements < 2**14 else 11


def fastest(
    loop: Batching,
    data: Datasets,
    agrees: Callable[[Batching, Datasets], bool],
    plate: bool,
    may_stand_in: bool,
) -> Batching:
    """Try vmap, then a plate; else keep the loop. Under vmap, batch all the arguments that allow it."""
    holds = partial(_holds, data, agrees)
    vmapped = [replace(loop, method="vmap", writable=writable) for writable in (False, True)]
    found = next(filter(holds, vmapped + [replace(loop, method="plate")] * plate), loop)
    if found.method != "vmap":
        return found
    arrays, foreign, inputs = frozenset(data.call.arrays), data.call.foreign, loop.structure.inputs
    if not may_stand_in:
        arrays -= foreign
    wider = [
        replace(found, writable=writable, tensors=names - foreign, stand_ins=names & foreign)
        for names in dict.fromkeys([arrays, arrays & inputs])
        for writable in sorted({found.writable, True})
    ]
    found = next(filter(holds, wider), found)
    # Arguments that the example left out can only hold the data, and go straight to their sites.
    absent = {name for name, value in data.call.values.items() if value is None}
    return replace(found, tensors=found.tensors | absent)


def with_scalars(
    batching: Batching, data: Datasets, agrees: Callable[[Batching, Datasets], bool]
) -> Batching:
    """Let vmap batch each scalar argument that the model can take a stand-in for."""
    counts = {name for axis in batching.structure.axes for name in axis.counts}
    for name, number in data.call.numbers.items():
        if batching.method == "vmap" and name not in counts and type(number) in BATCHED_NUMBERS:
            wider = replace(batching, stand_ins=batching.stand_ins | {name})
            batching = wider if _holds(data, agrees, wider) else batching
    return batching


def _holds(data: Datasets, agrees: Callable[[Batching, Datasets], bool], batching: Batching) -> bool:
    names, sample = batching.tensors | batching.stand_ins, data
    if names:
        sample = data[torch.zeros(2, dtype=torch.long)]
        sample = replace(sample, leaves={name: sample.leaf(name) for name in names})
    try:
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            return agrees(replace(batching, retries=False), sample)
    except (DataError, UnsupportedModelError, Warning):
        raise
    except Exception:  # whatever the model does, the next way may allow it
        return False


def evaluation_agrees(task: Task, probe: Probe, batching: Batching, data: Datasets) -> bool:
    """Whether a task with every latent given has the same outputs batched as in plain runs."""
    size = _batch_size(data, batching.structure)
    choice = torch.arange(size) % len(probe.points)
    given = {
        name: torch.stack([point[name] for point in probe.points])[choice].expand(
            len(data), *[-1] * (1 + value.dim())
        )
        for name, value in probe.points[0].items()
    }
    outputs = batching.map(task, data, given, size)
    plain = replace(probe.instance, observed=take(data.observed, 0))
    if batching.structure.no_density:
        return True  # raw noise cannot be replayed; vmap is right wherever it runs
    return all(_close(take(outputs, (-1, row)), task(plain, take(given, (-1, row)))) for row in REPLAYED)


def simulation_agrees(task: Task, probe: Probe, batching: Batching, data: Datasets) -> bool:
    """Whether the plain model gives a batch's rows the densities that the batch drew them with."""
    structure, size = batching.structure, _batch_size(data, batching.structure)
    given: Values = {}
    if structure.no_prior_draws:
        given = {name: value.expand(1, size, *value.shape) for name, value in probe.points[0].items()}

    def simulate() -> Outputs:
        if len(data) == 1:
            return take(batching.map(task, data, given, size), 0)
        rows = data[torch.arange(size) % len(data)]
        return take(
            batching.map(task, rows, {k: v.transpose(0, 1) for k, v in given.items()}, 1), (slice(None), 0)
        )

    def repeat() -> Outputs:
        with torch.random.fork_rng([] if batching.model.device.type == "cpu" else None):
            return simulate()

    generators = batching.model.generators(data.call)
    before, outputs = random_state(generators), repeat()
    for _ in range(1 if random_state(generators) == before else REPEATS_WITH_NOISE):
        if moved(outputs, repeat()):
            return False  # noise from outside torch, of which the whole batch would share one draw
    for (what, name), value in outputs.items():
        # The steps of a series that the test skips keep the example's gaps.
        may_stay = structure.stepwise and name in data.observed and data.observed[name].isnan().any()
        if (
            what == "value"
            and not (may_stay or _has_gaps(structure, name))
            and value.isnan().reshape(size, -1).any(1).all()
        ):
            return False
    return bool(structure.no_density) or all(
        _replays(probe.instance, data, take(outputs, row)) for row in REPLAYED
    )


def _has_gaps(structure: Structure, name: str) -> bool:
    return name in structure.ragged or (bool(structure.no_simulator) and name in structure.gapped)


def _replays(instance: Instance, data: Datasets, outputs: Outputs) -> bool:
    drawn = {name: value for (what, name), value in outputs.items() if what == "log_prob"}
    if not all(value.isfinite().all() for value in drawn.values()):
        return True  # an invalid simulation, which will be dropped
    leaves = {name: value for (what, name), value in outputs.items() if what == "leaf"}
    observed = {name: outputs["value", name] for name in data.layout.of_kind(Kind.OBSERVED)}
    latents = {name: outputs["value", name] for name in data.layout.of_kind(*UNKNOWN)}
    return _close(drawn, log_probs(replace(instance, leaves=leaves, observed=observed).run(latents)))


def _close(found: Outputs, expected: Outputs) -> bool:
    return all(
        found[key].shape == value.shape
        and torch.allclose(found[key].double(), value.double(), rtol=2e-3, atol=2e-3, equal_nan=True)
        for key, value in expected.items()
    )
