"""Simulations on disk: a folder with a plan, and one file for each finished chunk."""

from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import torch

from pyro_amortize.io import identity
from pyro_amortize.io.files import read_tensors, write_tensors
from pyro_amortize.program import forward
from pyro_amortize.program.execution import UNKNOWN, Kind, Values
from pyro_amortize.program.layout import join, take
from pyro_amortize.program.probing import has_log_prob
from pyro_amortize.program.program import Program
from pyro_amortize.program.sketches import DRAWS, Sample
from pyro_amortize.randomness import seeded

VERSION = 1
PLAN, CHUNK = "plan of simulations", "chunk of simulations"


@dataclass
class ChunkPlan:
    """Chunk `i` holds `counts[i]` simulations, and its seed follows from `seed` and `i`."""

    seed: int
    shapes: dict[str, list[int]]
    counts: list[int]


class SimulationStore:
    """The files of one folder of simulations."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)
        self._plan_file = self.folder / "plan.safetensors"

    @property
    def exists(self) -> bool:
        return self._plan_file.exists()

    def read_plan(self) -> ChunkPlan:
        if not self.exists:
            raise ValueError(f"{self.folder} holds no stored simulations. Make them with Simulator.write.")
        return ChunkPlan(**read_tensors(self._plan_file, PLAN, VERSION)[1])

    def write_plan(self, plan: ChunkPlan) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        write_tensors(self._plan_file, {}, asdict(plan), PLAN, VERSION)

    def has(self, index: int) -> bool:
        return self._chunk_file(index).exists()

    def read(self, index: int) -> Values:
        return read_tensors(self._chunk_file(index), CHUNK, VERSION)[0]

    def write(self, index: int, values: Values) -> None:
        write_tensors(self._chunk_file(index), values, {}, CHUNK, VERSION)

    def _chunk_file(self, index: int) -> Path:
        return self.folder / f"chunk-{index:07d}.safetensors"


def require_simulations_of(program: Program, folder: str | Path, *kinds: Kind) -> None:
    """Raise a `ValueError` if another model, or other covariates, gave the folder's simulations.

    The folder's identity decides. Where that knows nothing of a simulator, as in the folders of earlier
    releases, or of the sites of these further `kinds`, the stored simulations themselves are compared.
    """
    known, layout = identity.require_owner(folder, program), program.example.layout
    if known is None or (program.structure.no_density and not known.model.simulations):
        kinds = (*kinds, *UNKNOWN, Kind.OBSERVED)
    if changed := _changed_sites(program, SimulationStore(folder), list(layout.of_kind(*kinds))):
        raise identity.refusal(folder, f"another model: the sites {changed} differ")


def _changed_sites(program: Program, store: SimulationStore, names: list[str]) -> list[str]:
    """Simulate again from the stored parameters, and compare the distributions."""
    parts: list[Values] = []
    for index, _ in enumerate(store.read_plan().counts if names else ()):
        if store.has(index) and sum(len(next(iter(part.values()))) for part in parts) < DRAWS:
            parts.append(take(store.read(index), slice(DRAWS)))
    if not parts:
        return []
    sites = program.example.layout.sites
    stored = {name: value[:DRAWS].to(program.model.device) for name, value in join(parts).items()}
    stored = {name: x for name, x in stored.items() if name in sites and x.shape[1:] == sites[name].shape}
    given: Values = {}
    for name, visit in program.probe.visits.items():
        if visit.kind in (Kind.OBSERVED, *UNKNOWN):
            if visit.kind is Kind.OBSERVED or name not in stored or not has_log_prob(visit):
                break
            given[name] = stored[name]
    compared = {name: stored[name] for name in names if name in stored and name not in given}
    if not compared:
        return []
    count, task = len(next(iter(compared.values()))), partial(forward.simulate, layout=program.example.layout)
    with torch.no_grad(), seeded(1, program.model.generators(program.example.call)):
        outputs = take(program.map_flat(task, program.example, take(given, None), count), 0)

    def draw(row: int) -> Values:
        """One that would have been dropped says nothing, so the stored one stands in for it."""
        own = {name: outputs["value", name][row] for name in compared}
        checks = [value[row] for (what, _), value in outputs.items() if what == "valid"]
        is_valid = all(check.all() for check in [*checks, *(value.isfinite() for value in own.values())])
        return own if is_valid else take(compared, row)

    return Sample.of_draws([take(compared, row) for row in range(count)]).changed(draw)
