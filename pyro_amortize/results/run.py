"""What a run keeps: its draws, batch by batch, and the checks of every data set."""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import psutil
import torch
from torch import Tensor

from pyro_amortize.errors import DataError
from pyro_amortize.program.execution import UNKNOWN, Values
from pyro_amortize.program.layout import Datasets, Site, take
from pyro_amortize.program.program import Program
from pyro_amortize.results.padding import Checks, gather_checks, gather_datasets

T = TypeVar("T")

MEMORY_SHARE = 0.5


@dataclass
class Draws:
    """Draws (data sets, draws, *site) for data sets of one shape, and their places in the user's list.

    Attributes:
        stats: The sampler's statistics of each draw, under ArviZ's names, such as `energy`. They are
            NaN, or -1 for a count, for a data set whose sampler has none.
        checks: The verdicts and their diagnostics.
        summaries: What the guide made of the data. It has no columns where no guide was used.
        work: What the samplers spent on all of them, in the unit of `LogDensity.cost`.
        interrupted: Whether Ctrl-C cut the sampling short.
    """

    program: Program
    positions: Tensor
    data: Datasets
    values: Values
    stats: Values = field(default_factory=dict)
    checks: Checks = field(default_factory=dict)
    summaries: Tensor = field(default_factory=lambda: torch.empty(0, 0))
    work: float = 0.0
    interrupted: bool = False

    def __getitem__(self, rows: slice) -> "Draws":
        return replace(
            self,
            positions=self.positions[rows],
            data=self.data[rows],
            values=take(self.values, rows),
            stats=take(self.stats, rows),
            checks={name: values[rows] for name, values in self.checks.items()},
            summaries=self.summaries[rows],
        )

    @property
    def num_draws(self) -> int:
        return next(iter(self.values.values())).shape[1]

    @property
    def is_whole(self) -> bool:
        """Whether no local site was left out."""
        return self.values.keys() >= self.data.layout.of_kind(*UNKNOWN).keys()


@dataclass
class Run:
    """The outcome of `run` or `run_many`.

    Attributes:
        parts: The draws. A data set that was skipped is in none, and a streamed run keeps none.
        checks: In the user's order.
        summaries: What the guide made of each data set that was answered, in the user's order.
        labels: None where the data sets are only numbered.
        sites: Those to report, if not all.
        statistics: What a streamed run keeps in place of its draws, as from `tables.describe_draws`.
        store: Where a streamed run wrote its draws.
        interrupted: Whether Ctrl-C cut it short.
        note: What a reader of the draws must know besides the verdicts.
    """

    parts: list[Draws]
    checks: Checks
    many: bool
    num_chains: int
    summaries: Tensor = field(default_factory=lambda: torch.empty(0, 0))
    labels: list[Any] | None = None
    sites: Sequence[str] | None = None
    statistics: Values | None = None
    store: os.PathLike[str] | None = None
    interrupted: bool = False
    note: str = ""

    @classmethod
    def of(cls, parts: list[Draws], errors: Mapping[int, str], many: bool, **others: Any) -> "Run":
        """From the answered data sets, and the reason why each other one was skipped."""
        positions = [part.positions for part in parts]
        skipped = {"verdict": np.repeat("error", len(errors)), "reason": np.array([*errors.values()], object)}
        checks = gather_checks(
            [*(part.checks for part in parts), skipped],
            [*positions, torch.tensor(list(errors), dtype=torch.long, device="cpu")],
        )
        if len({part.summaries.shape[1:] for part in parts}) == 1:
            summaries = torch.cat([part.summaries for part in parts])[torch.cat(positions).argsort()]
        else:  # no one guide has read them all
            summaries = torch.empty(sum(map(len, positions)), 0)
        return cls(parts, checks, many, summaries=summaries, **others)

    def __len__(self) -> int:
        return len(self.checks["verdict"]) if self.many else 1

    @property
    def is_whole(self) -> bool:
        """Whether no local site was left out."""
        return all(part.is_whole for part in self.parts)

    def require_draws(self) -> list[Draws]:
        if self.store:
            raise ValueError(f"The draws are in {self.store}, and the data were not kept. Use to_arviz().")
        if self.statistics is not None:
            raise ValueError("The draws were not kept. Use table(), or run again with keep_draws=True.")
        return self.parts

    def samples(self) -> Values:
        """(data sets, draws, *site)."""
        values = [chosen(part.values, self.sites) for part in self.require_draws()]
        return gather_datasets(values, [part.positions for part in self.parts], len(self))

    def sample_stats(self) -> Values:
        """(data sets, draws): `diverging`, and each other statistic that some data set has."""
        parts = self.require_draws()
        diverging = torch.zeros(len(self), parts[0].num_draws, dtype=torch.bool, device="cpu")
        for part in parts:
            if "diverging" in part.stats:
                diverging[part.positions] = part.stats["diverging"].cpu()
        others = [{name: x for name, x in part.stats.items() if name != "diverging"} for part in parts]
        stats = gather_datasets(others, [part.positions for part in parts], len(self))
        return {"diverging": diverging} | {
            name: value.cpu()
            for name, value in stats.items()
            if not (value.isnan() if value.is_floating_point() else value == -1).all()
        }

    def by_chain(self, values: Values, num_chains: int | None = None) -> Values:
        """From (data sets, draws, *site) to (chain, draw, [dataset], *site)."""
        split = {name: v.unflatten(1, (num_chains or self.num_chains, -1)) for name, v in values.items()}
        return {name: value.movedim(0, 2) if self.many else value[0] for name, value in split.items()}

    def label(self, position: int) -> Any:
        return int(position) if self.labels is None else self.labels[position]

    def listed(self, positions: Sequence[int] | np.ndarray, limit: int = 10) -> str:
        """The labels of the first few of these data sets, for a message."""
        rest = f", and {len(positions) - limit:,} more" if len(positions) > limit else ""
        return ", ".join(quoted(self.label(position)) for position in positions[:limit]) + rest

    def coordinate(self) -> np.ndarray:
        return np.arange(len(self)) if self.labels is None else as_coordinate(self.labels)

    def select(self, label: Any) -> "Run":
        """One data set's outcome, as if it had been run alone."""
        if not self.many:
            raise TypeError("Only the result of run_many can be indexed by a data set.")
        parts = self.require_draws()
        if self.labels is None and isinstance(label, int | np.integer) and -len(self) <= label < 0:
            label += len(self)
        if label not in self._positions:
            raise KeyError(f"There is no data set {label!r}. The labels are {self.listed(range(len(self)))}.")
        position = self._positions[label]
        if position not in self._places:
            raise DataError(f"Data set {quoted(label)} was skipped: {self.checks['reason'][position]}")
        index, row, rank = self._places[position]
        part = replace(parts[index][row : row + 1], positions=torch.zeros(1, dtype=torch.long, device="cpu"))
        checks = {name: values[position : position + 1] for name, values in self.checks.items()}
        return Run(
            [part],
            checks,
            False,
            self.num_chains,
            self.summaries[rank : rank + 1],
            sites=self.sites,
            note=self.note,
        )

    @cached_property
    def _positions(self) -> dict[Any, int]:
        return {self.label(position): position for position in range(len(self))}

    @cached_property
    def _places(self) -> dict[int, tuple[int, int, int]]:
        """For each answered position: its part, its row there, and its rank among the answered."""
        places = sorted(
            (position, index, row)
            for index, part in enumerate(self.parts)
            for row, position in enumerate(part.positions.tolist())
        )
        return {position: (index, row, rank) for rank, (position, index, row) in enumerate(places)}


def chosen(values: Mapping[str, T], sites: Collection[str] | None) -> dict[str, T]:
    return {name: value for name, value in values.items() if sites is None or name in sites}


def quoted(label: Any) -> str:
    return repr(str(label)) if isinstance(label, str) else str(label)


def as_coordinate(labels: Sequence[Any]) -> np.ndarray:
    """Labels that a file can hold: numbers stay numbers, and the rest are written out, a tuple as "a, 1"."""
    if all(isinstance(label, int | float | np.number) for label in labels):
        return np.array(labels)
    written = [", ".join(map(str, label)) if isinstance(label, tuple) else str(label) for label in labels]
    return np.array(written if len(set(written)) == len(labels) else [repr(label) for label in labels])


def require_memory(drawn: Iterable[tuple[int, dict[str, Site]]], num_draws: int) -> None:
    """`drawn` has, for each batch, its number of data sets and the sites that are drawn."""
    each = sum(
        count * site.shape.numel() * site.dtype.itemsize for count, sites in drawn for site in sites.values()
    )
    needed, limit = each * num_draws, MEMORY_SHARE * psutil.virtual_memory().total
    if needed > limit:
        raise ValueError(
            f"The draws would take {needed / 1e9:,.1f} GB of memory, and the limit is half of this "
            f"machine's, {limit / 1e9:,.1f} GB. Ask for fewer draws, or run fewer data sets at a time."
        )
