"""The data sets that `run_many` is given, in any container, and their labels."""

from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass
from typing import Any

import pandas as pd
from pandas.api.typing import DataFrameGroupBy, SeriesGroupBy

from pyro_amortize.arguments import Copier
from pyro_amortize.errors import DataError


@dataclass(frozen=True)
class Inputs:
    """A stream of data sets.

    Attributes:
        labels: None where the data sets are only numbered.
        count: None for a generator.
    """

    datasets: Iterator[Any]
    labels: list[Any] | None
    count: int | None

    @classmethod
    def of(cls, given: Iterable[Any]) -> "Inputs":
        if isinstance(given, pd.DataFrame):
            raise DataError('run_many was given one table. Pass pa.split(frame, by="unit", ...) instead.')
        if isinstance(given, DataFrameGroupBy | SeriesGroupBy):
            given = {key[0] if isinstance(key, tuple) and len(key) == 1 else key: part for key, part in given}
        datasets = (
            (part,) if isinstance(part, pd.DataFrame | pd.Series) else part
            for part in (given.values() if isinstance(given, Mapping) else given)
        )
        return cls(
            # Data sets that are made on demand may share one buffer, so each is copied as it is taken.
            datasets if isinstance(given, list | tuple | dict) else map(Copier(), datasets),
            list(given) if isinstance(given, Mapping) else None,
            len(given) if isinstance(given, Sized) else None,
        )
