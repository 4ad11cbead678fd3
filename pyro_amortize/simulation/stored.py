"""Training examples from simulations that were made earlier, in memory or on disk."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Generator

from pyro_amortize.budget import Budget
from pyro_amortize.errors import DataError
from pyro_amortize.program.execution import UNKNOWN, Kind, Values
from pyro_amortize.program.layout import join, take
from pyro_amortize.program.program import Program
from pyro_amortize.randomness import permutation
from pyro_amortize.simulation.joint import JointDraws, Tally, from_values
from pyro_amortize.simulation.sources import Source
from pyro_amortize.simulation.store import SimulationStore, require_simulations_of

RESIDENT_ELEMENTS = 2**23  # a larger store is streamed


class StoredSource(Source):
    """At most `limit` stored simulations, in windows that fit in memory."""

    _order: list[int]

    def __init__(self, rng: Generator, program: Program, source: Any, limit: int | None) -> None:
        self.program, tally = program, Tally()
        if isinstance(source, Mapping):
            values = self._checked(source)
            self._read, counts = lambda index: values, {0: len(next(iter(values.values())))}
        elif isinstance(source, str | Path):
            require_simulations_of(program, source)
            store = SimulationStore(source)
            counts = {
                index: count for index, count in enumerate(store.read_plan().counts) if store.has(index)
            }
            self._read = lambda index: self._checked(store.read(index))
        else:
            raise TypeError(
                "simulations= takes the result of Simulator.sample, or a folder from Simulator.write."
            )
        self.windows: list[dict[int, int]] = [{}]
        total, each = 0, program.example.elements
        for index, count in counts.items():
            count = count if limit is None else min(count, limit - total)
            if count > 0:
                if self.windows[-1] and (sum(self.windows[-1].values()) + count) * each > RESIDENT_ELEMENTS:
                    self.windows.append({})
                self.windows[-1][index] = count
                total += count
        if not total:
            raise DataError("simulations= holds no finished simulations.")
        parts = self._window(rng, 0, tally)
        tally.require_some()
        first, self._order = Source.of(parts, tally), []
        valid = first.count if len(self.windows) == 1 else total
        super().__init__(
            first.train_set, first.held_out, tally, valid, "stored", f"{total:,} stored simulations"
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
        values = join([take(self._read(chunk), slice(count)) for chunk, count in self.windows[index].items()])
        return from_values(rng, self.program, values, tally)

    def _checked(self, stored: Mapping[str, Any]) -> Values:
        values: Values = {}
        for name, site in self.program.example.layout.of_kind(*UNKNOWN, Kind.OBSERVED).items():
            if name not in stored:
                raise DataError(
                    f"simulations= has no values for the site '{name}'. Make them with pa.Simulator."
                )
            value = values[name] = torch.as_tensor(stored[name], device=self.program.model.device)
            expected = (*next(iter(values.values())).shape[:1], *site.shape)
            if value.shape != expected or not value.dim():
                raise DataError(
                    f"simulations= has shape {tuple(value.shape)} at the site '{name}', not {expected}."
                )
        return values
