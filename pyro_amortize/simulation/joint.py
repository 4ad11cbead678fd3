"""Batches of simulations, with the invalid ones dropped."""

import warnings
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Generator, Tensor

from pyro_amortize.errors import UnsupportedModelError
from pyro_amortize.program import forward, supports
from pyro_amortize.program.batching import AllRunsFailedError, Outputs
from pyro_amortize.program.execution import UNKNOWN, Kind, Values
from pyro_amortize.program.layout import Datasets, take
from pyro_amortize.program.program import Program
from pyro_amortize.randomness import draw_seed, seeded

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
    rng: Generator, program: Program, design: Datasets, repeats: int, given: Values, tally: Tally
) -> list[JointDraws]:
    """Simulate `repeats` data sets on each design. `given` fixes sites, with one row for each simulation."""
    count = len(design) * repeats
    rows = design[torch.arange(len(design), device=program.model.device).repeat_interleave(repeats)]
    batching, task = program.simulation, partial(forward.simulate, layout=design.layout)
    source, draws = (rows, 1) if batching.batches(design) and len(design) > 1 else (design, repeats)
    given = {name: value.unflatten(0, (len(source), draws)) for name, value in given.items()}
    tally.attempted += count
    # Each worker has a copy of the model's own generators, and all would draw the same noise.
    generators = program.model.generators(design.call) if program.structure.no_density else []
    try:
        with torch.no_grad(), seeded(draw_seed(rng), generators):
            outputs = batching.map(task, source, given, draws)
    except AllRunsFailedError as error:
        tally.dropped, tally.cause = tally.dropped + count, error.__cause__
        tally.reason = f"the model raised {error.__cause__!r}"
        return []
    return _keep_valid(program, rows, {key: value.flatten(0, 1) for key, value in outputs.items()}, tally)


def from_values(rng: Generator, program: Program, values: Values, tally: Tally) -> list[JointDraws]:
    """Simulations that were made earlier on the example's arguments, given by site."""
    structure, example = program.structure, program.example
    count = len(next(iter(values.values())))
    if structure.autoregressive_args or structure.masked or structure.dynamic_support:
        return simulate(rng, program, example, count, values, tally)
    tally.attempted += count
    outputs: Outputs = {("value", name): value for name, value in values.items()}
    for name, site in example.layout.of_kind(*UNKNOWN, Kind.OBSERVED).items():
        if not supports.has_tensor_bounds(site.support):
            outputs["valid", name] = site.support.check(values[name])
    return _keep_valid(program, example[torch.zeros(count, dtype=torch.long)], outputs, tally)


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
    checks = [
        *parts["valid"].items(),
        *((name, value.isfinite()) for name, value in [*observed.items(), *parts["log_prob"].items()]),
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
            worst, tally.reason = failures, f"the site '{name}' was not finite or left its support"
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
