"""The data sets that `run_many` is given, in any container, and their labels."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.typing import DataFrameGroupBy, SeriesGroupBy
from torch import Tensor

from pyro_amortize.arguments import Arguments, Copier, is_record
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


def digest(value: Any) -> str:
    """A hash of the arrays, numbers and strings in nested containers. Other objects count by their type."""
    found = hashlib.sha256()
    for part in _contents(value):
        found.update(part if isinstance(part, bytes) else repr(part).encode())
    return found.hexdigest()


def _contents(value: Any) -> Iterator[Any]:
    if isinstance(value, Tensor):
        value = value.numpy(force=True)
    if isinstance(value, pd.DataFrame | pd.Series):
        yield list(getattr(value, "columns", ()))
        yield pd.util.hash_pandas_object(value).to_numpy().tobytes()
    elif isinstance(value, np.ndarray) and value.dtype != object:
        yield from ((value.shape, value.dtype.str), value.tobytes())
    elif isinstance(value, list | tuple | np.ndarray):
        yield len(value)
        for item in value:
            yield from _contents(item)
    elif isinstance(value, Arguments):
        yield from _contents((value.args, value.kwargs))
    elif isinstance(value, Mapping) or is_record(value):
        yield from _contents(list((value if isinstance(value, Mapping) else vars(value)).items()))
    else:
        yield value if np.isscalar(value) else type(value)
