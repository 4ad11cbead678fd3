"""Training examples from simulations that were made earlier, in memory or on disk."""

import math
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Generator, Tensor

from pyro_amortize.budget import Budget
from pyro_amortize.errors import DataError
from pyro_amortize.program.execution import UNKNOWN, Kind, Values
from pyro_amortize.program.program import Program
from pyro_amortize.program.stored_model import as_rows
from pyro_amortize.randomness import permutation
from pyro_amortize.simulation.joint import CHUNK_ELEMENTS, JointDraws, Tally, from_values
from pyro_amortize.simulation.sources import Source, split
from pyro_amortize.simulation.store import SimulationStore, require_simulations_of

RESIDENT_ELEMENTS = 2**25  # a larger store is streamed


class Chunks(Protocol):
    """Stored simulations in pieces. `counts` has the number in each, by its index."""

    counts: dict[int, int]

    def read(self, index: int) -> Mapping[str, Any]: ...


def open_chunks(program: Program, source: Any) -> Chunks:
    """For what the user gave as `simulations=`."""
    if isinstance(source, str | Path):
        return FolderChunks(program, source)
    if not hasattr(source, "keys"):
        raise TypeError("simulations= takes {site: array}, or a folder from Simulator.write.")
    return ArrayChunks(program, source)


class FolderChunks:
    """The finished chunks of a folder from `Simulator.write`."""

    def __init__(self, program: Program, folder: str | Path) -> None:
        require_simulations_of(program, folder)
        self.store = SimulationStore(folder)
        counts = enumerate(self.store.read_plan().counts)
        self.counts = {index: count for index, count in counts if self.store.has(index)}

    def read(self, index: int) -> Values:
        return self.store.read(index)


class ArrayChunks:
    """Arrays in one fixed random order, since a file may be sorted by a parameter."""

    def __init__(self, program: Program, arrays: Any) -> None:
        names = program.example.layout.of_kind(*UNKNOWN, Kind.OBSERVED)
        self.arrays = {name: as_rows(name, arrays[name]) for name in names if name in arrays}
        lengths = {name: len(array) for name, array in self.arrays.items()}
        if len(set(lengths.values())) > 1:
            raise DataError(f"simulations= needs a row for each simulation, but the lengths are {lengths}.")
        order = np.random.default_rng(0).permutation(max(lengths.values(), default=1))
        size = max(CHUNK_ELEMENTS // program.example.elements, 1)
        self.rows = [order[start : start + size] for start in range(0, len(order), size)]
        self.counts = {index: len(rows) for index, rows in enumerate(self.rows)}

    def read(self, index: int) -> dict[str, np.ndarray]:
        return {name: array[self.rows[index]] for name, array in self.arrays.items()}


def read_chunk(
    rng: Generator, program: Program, chunks: Chunks, index: int, count: int, tally: Tally
) -> list[JointDraws]:
    """The valid ones among the first `count` simulations of a chunk."""
    stored, values = chunks.read(index), {}
    for name, site in program.example.layout.of_kind(*UNKNOWN, Kind.OBSERVED).items():
        if name not in stored:
            raise DataError(f"simulations= has no values for the site '{name}'. Make them with pa.Simulator.")
        value = torch.as_tensor(stored[name][:count], device=program.model.device)
        if name in program.structure.ragged and value.dim() > 1:
            value = _fitted_to(value, site.shape[0])
        if value.shape[1:] != site.shape:
            raise DataError(
                f"simulations= has shape {tuple(value.shape[1:])} for each simulation of the site '{name}', "
                f"not {tuple(site.shape)}."
            )
        values[name] = value.to(site.dtype) if site.dtype.is_floating_point else value
    return from_values(rng, program, values, tally)


def _fitted_to(rows: Tensor, length: int) -> Tensor:
    """Padded rows (B, N, ...) at another length. A simulation that is too long fails."""
    blank = torch.full((len(rows), length, *rows.shape[2:]), torch.nan, dtype=rows.dtype, device=rows.device)
    blank[:, : rows.shape[1]] = rows[:, :length]
    blank[~rows[:, length:].isnan().flatten(1).all(1)] = torch.inf
    return blank


class StoredSource(Source):
    """At most `limit` stored simulations, in windows that fit in memory. The first ones are held out."""

    def __init__(self, rng: Generator, program: Program, source: Any, limit: int | None) -> None:
        self.program, self.chunks, tally = program, open_chunks(program, source), Tally()
        total = min(sum(self.chunks.counts.values()), limit or math.inf)
        if not total:
            raise DataError("simulations= holds no finished simulations.")
        size = total / math.ceil(total * program.example.elements / RESIDENT_ELEMENTS)
        windows, start = defaultdict[int, dict[int, int]](dict), 0
        for index, count in self.chunks.counts.items():
            if (count := int(min(count, total - start))) > 0:
                windows[int(start / size)][index], start = count, start + count
        self.windows, self._order = list(windows.values()), list[int]()
        parts = self._window(rng, 0, tally)
        tally.require_some()
        first = Source.of(parts, tally)
        valid = first.count if len(self.windows) == 1 else start
        super().__init__(
            first.train_set, first.held_out, tally, valid, "stored", f"{start:,} stored simulations"
        )

    @property
    def has_more(self) -> bool:
        return len(self.windows) > 1

    def next_pool(self, rng: Generator, budget: Budget, limit: int | None = None) -> list[JointDraws]:
        """The windows in random order. The training set is the first, less what is held out."""
        self._order = self._order or permutation(rng, len(self.windows)).tolist()
        index = self._order.pop()
        return self._window(rng, index, Tally()) if index else self.train_set

    def _window(self, rng: Generator, index: int, tally: Tally) -> list[JointDraws]:
        chunks = self.windows[index].items()
        return [
            part for chunk in chunks for part in read_chunk(rng, self.program, self.chunks, *chunk, tally)
        ]


def first_stored(rng: Generator, program: Program, source: Any, count: int) -> list[JointDraws]:
    """The first `count` valid simulations in training's order, or all if there are fewer."""
    chunks, parts = open_chunks(program, source), list[JointDraws]()
    for index, size in chunks.counts.items():
        if sum(map(len, parts)) < count:
            parts += read_chunk(rng, program, chunks, index, size, Tally())
    return split(parts, count)[0]
