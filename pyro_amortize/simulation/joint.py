"""Batches of simulations, with the invalid ones dropped."""

import warnings
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial

import joblib
import torch
from torch import Generator, Tensor

from pyro_amortize.errors import UnsupportedModelError
from pyro_amortize.program import forward, supports
from pyro_amortize.program.batching import AllRunsFailedError, Outputs
from pyro_amortize.program.execution import UNKNOWN, Kind, Values
from pyro_amortize.program.layout import Datasets, take
from pyro_amortize.program.program import Program
from pyro_amortize.randomness import draw_seed, seeded
from pyro_amortize.simulation.variation import random_gaps

CHUNK_ELEMENTS = 2**21  # site elements that are simulated together
LOOP_CHUNK = 32
PATIENCE = 1000  # simulations that may all be invalid before the model is given up


@dataclass(frozen=True)
class JointDraws:
    """Data sets of one shape, each with draws of the latents: `z` is (data sets, draws, size)."""

    data: Datasets
    z: Tensor
    values: Values  # every site, one row for each data set

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, rows: Tensor | slice) -> "JointDraws":
        return JointDraws(self.data[rows], self.z[rows], take(self.values, rows))


class Tally:
    """Counts simulations, and keeps the reason why the last ones were dropped."""

    def __init__(self) -> None:
        self.attempted = 0
        self.dropped = 0
        self.reason = ""
        self.cause: BaseException | None = None

    @property
    def share(self) -> float:
        return self.dropped / max(self.attempted, 1)

    def add(self, other: "Tally") -> None:
        self.attempted += other.attempted
        self.dropped += other.dropped
        self.reason, self.cause = other.reason or self.reason, other.cause or self.cause

    def warn_of_dropped(self, whose: str) -> None:
        """For a network that nothing corrects."""
        if self.share >= 0.01:
            warnings.warn(
                f"Dropped {self.share:.1%} of the simulations of {whose}: {self.reason}. What was learned "
                "holds given that a simulation succeeds.",
                stacklevel=3,
            )

    def require_some(self, after: int = 0) -> None:
        if self.dropped == self.attempted >= after:
            raise UnsupportedModelError(
                f"All {self.attempted:,} simulations were invalid: {self.reason}. "
                "Narrow the priors, or give fit a proposal with focus=."
            ) from self.cause


def simulate(
    rng: Generator,
    program: Program,
    design: Datasets,
    repeats: int,
    given: Values,
    tally: Tally,
    kept: Values | None = None,
) -> list[JointDraws]:
    """Simulate `repeats` data sets on each design. `given` fixes sites, with one row for each simulation.

    The model's outputs are added to `kept`, and are taken from there if the same ones were made before.
    """
    count = len(design) * repeats
    rows = design[torch.arange(len(design), device=program.model.device).repeat_interleave(repeats)]
    batching, task = program.simulation, partial(forward.simulate, layout=design.layout)
    source, draws = (rows, 1) if batching.batches(design) and len(design) > 1 else (design, repeats)
    given = {name: value.unflatten(0, (len(source), draws)) for name, value in given.items()}
    tally.attempted += count
    # Each worker has a copy of the model's own generators, and all would draw the same noise.
    generators = program.model.generators(design.call) if program.structure.no_density else []
    seed = draw_seed(rng)
    prefix = "" if kept is None else _digest(seed, repeats, design, given, program.structure.inputs)
    outputs: Outputs = {
        tuple(key.split("/", 2)[1:]): value.to(program.model.device)
        for key, value in (kept or {}).items()
        if key.startswith(prefix)
    }
    try:
        with torch.no_grad(), seeded(seed, generators):
            outputs = outputs or batching.map(task, source, given, draws)
    except AllRunsFailedError as error:
        tally.dropped, tally.cause = tally.dropped + count, error.__cause__
        tally.reason = f"the model raised {error.__cause__!r}"
        return []
    if kept is not None:
        kept.update({f"{prefix}/{what}/{name}": value for (what, name), value in outputs.items()})
    return _keep_valid(program, rows, {key: value.flatten(0, 1) for key, value in outputs.items()}, tally)


def _digest(seed: int, repeats: int, design: Datasets, given: Values, inputs: Collection[str]) -> str:
    """Of all that decides some simulations, but the model."""
    leaves = [design.leaf(name) for name in sorted(inputs)]
    return joblib.hash(
        [seed, repeats, len(design), [x.numpy(force=True) for x in [*leaves, *given.values()]]]
    )


def from_values(rng: Generator, program: Program, values: Values, tally: Tally) -> list[JointDraws]:
    """Simulations that were made earlier on the example's arguments, given by site."""
    structure, example = program.structure, program.example
    count = len(next(iter(values.values())))
    if (
        structure.autoregressive_args
        or structure.dynamic_support
        or (structure.masked and not structure.no_density)
    ):
        return simulate(rng, program, example, count, values, tally)
    tally.attempted += count
    outputs: Outputs = {("value", name): value for name, value in values.items()}
    for name, site in example.layout.of_kind(*UNKNOWN, Kind.OBSERVED).items():
        if not supports.has_tensor_bounds(site.support):
            is_gap = values[name].isnan() if name in structure.masked else False
            outputs["valid", name] = site.support.check(values[name]) | is_gap
    outputs |= {("mask", name): _gaps(rng, program, name, values[name]) for name in structure.masked}
    return _keep_valid(program, example[torch.zeros(count, dtype=torch.long)], outputs, tally)


def _gaps(rng: Generator, program: Program, name: str, stored: Tensor) -> Tensor:
    """The mask of stored simulations: their own, or if they are whole, one that varies the example's."""
    present, example = ~stored.isnan(), program.example.masks[name][0]
    if name in program.structure.ragged:
        return present
    if present.all() and not example.all() and example.dim():
        rows = example.reshape(len(example), -1)
        rows = rows[:, :1] if (rows == rows[:, :1]).all() else rows
        drawn = random_gaps(rng, torch.Size((len(stored), *rows.shape)))
        return drawn.expand(-1, -1, example[0].numel()).reshape(stored.shape)
    return present | ~present.reshape(len(stored), -1).any(1).view(-1, *[1] * example.dim())  # all NaN failed


def _keep_valid(program: Program, rows: Datasets, outputs: Outputs, tally: Tally) -> list[JointDraws]:
    layout = rows.layout
    parts: dict[str, Values] = {
        what: {} for what in ("value", "unconstrained", "mask", "leaf", "log_prob", "valid")
    }
    for (what, name), value in outputs.items():
        parts[what][name] = value
    values, unconstrained = parts["value"], parts["unconstrained"]
    for name, site in layout.latent.items():
        if name not in unconstrained:
            unconstrained[name] = supports.unconstrain(site.support, values[name], layout.dtype)

    observed = {name: values[name] for name in layout.of_kind(Kind.OBSERVED)}
    absent = {name: ~mask for name, mask in parts["mask"].items() if program.structure.no_density}
    checks = [
        *parts["valid"].items(),
        *((name, value.isfinite() | absent.get(name, False)) for name, value in observed.items()),
        *((name, value.isfinite()) for name, value in parts["log_prob"].items()),
        *(
            (name, supports.is_ordinary(layout.sites[name].support, value))
            for name, value in unconstrained.items()
        ),
    ]
    valid = torch.ones(len(rows), dtype=torch.bool, device=program.model.device)
    worst = 0
    for name, check in checks:
        passed = check.reshape(len(rows), -1).all(1)
        valid &= passed
        if (failures := len(rows) - int(passed.sum())) > worst:
            worst, tally.reason = failures, _why_invalid(program, name)
    tally.dropped += len(rows) - int(valid.sum())

    masks = {name: mask for name, mask in parts["mask"].items() if name in program.structure.masked}
    data = replace(rows, leaves=rows.leaves | parts["leaf"], observed=observed, masks=masks, as_given=False)
    z = (
        layout.pack(take(unconstrained, (slice(None), None)))
        if unconstrained
        else torch.zeros(len(rows), 1, 0)
    )
    simulated = JointDraws(data, z, values)
    return [simulated] if not worst else [simulated[valid.nonzero()[:, 0]]] if valid.any() else []


def _why_invalid(program: Program, name: str) -> str:
    for memo in program.model.memos.get(name, {}).values():
        if "failure" in memo:
            return f"the simulator at '{name}' {memo['failure']}"
    return f"the site '{name}' was not finite or left its support"
