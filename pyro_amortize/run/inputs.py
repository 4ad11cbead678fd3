"""The data sets that `run_many` is given, with their labels: any container, or one long table."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from pandas.api.typing import DataFrameGroupBy, SeriesGroupBy

from pyro_amortize.arguments import Arguments, Copier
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


def split(
    frame: pd.DataFrame, /, by: Hashable | list[Hashable], **columns: Hashable | list[Hashable]
) -> dict[Any, Arguments]:
    """Split a table with one row for each observation into the data sets of its units, for `run_many`.

    >>> frame = pd.DataFrame({"subject": ["b", "a", "b"], "level": [0.5, 1.0, 2.0], "said": [0, 1, 1]})
    >>> split(frame, by="subject", x="level", y="said")["b"]
    Arguments(x=tensor([0.5000, 2.0000]), y=tensor([0, 1]))

    Real columns get torch's default dtype, unless it would blur them, as it does timestamps. Whole numbers
    stay whole, a missing value becomes NaN, and categories that are not numbers become their codes.

    Args:
        frame: The table. A unit's rows may lie anywhere in it, and keep their order.
        by: The column that names the unit. With a list of columns, each label is a tuple.
        columns: For each of the model's arguments, a column, or a list of columns for a matrix. With none,
            the unit's own frame is the model's one argument.

    Returns:
        The model's arguments by the unit's label, in sorted order.
    """
    if not isinstance(frame, pd.DataFrame):
        raise TypeError(f"split takes a pandas DataFrame, not {type(frame).__name__}.")
    keys = _listed(by)
    for key in keys:
        is_level = key in frame.index.names and key not in frame.columns
        if missing := pd.isna(frame.index.get_level_values(key) if is_level else _column(frame, key)).sum():
            raise DataError(f"The column {key!r} names no unit in {missing} rows. Drop them, or fill it in.")
    grouped = frame.groupby(keys if len(keys) > 1 else keys[0], observed=True)
    sizes = grouped.size()
    units = grouped.ngroup().to_numpy()
    order = units.argsort(kind="stable")
    rows = dict(zip(sizes.index.tolist(), np.split(order, sizes.to_numpy().cumsum()[:-1]), strict=False))
    if not columns:
        plain = frame.copy()
        for place, (_, column) in enumerate(frame.items()):
            if pd.api.types.is_numeric_dtype(column):
                plain.isetitem(place, _real_as_default(_numbers(column), units))
        return {label: Arguments(plain.iloc[places]) for label, places in rows.items()}
    arrays = {name: _array(frame, wanted, units) for name, wanted in columns.items()}
    return {
        label: Arguments(**{name: torch.from_numpy(array[places]) for name, array in arrays.items()})
        for label, places in rows.items()
    }


def _listed(names: Any) -> Sequence[Hashable]:
    listed = list(names) if isinstance(names, list | pd.Index) else [names]
    if not listed:
        raise DataError("A list of columns is empty. Name at least one.")
    return listed


def _column(frame: pd.DataFrame, name: Hashable) -> pd.Series:
    if not pd.api.types.is_hashable(name) or name not in frame.columns:
        raise DataError(f"There is no column {name!r}. The columns are {frame.columns.tolist()}.")
    if isinstance(frame[name], pd.DataFrame):
        raise DataError(f"Several columns are named {name!r}. Give each its own name.")
    return frame[name]


def _array(frame: pd.DataFrame, wanted: Any, units: np.ndarray) -> np.ndarray:
    columns = [_numbers(_column(frame, name)) for name in _listed(wanted)]
    return _real_as_default(
        np.stack(columns, 1) if isinstance(wanted, list | pd.Index) else columns[0], units
    )


def _numbers(column: pd.Series) -> np.ndarray:
    """The column as bool, int64 or float64."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        is_numeric = pd.api.types.is_numeric_dtype(column.cat.categories)
        column = column.astype(object) if is_numeric else column.cat.codes.where(column.notna())
    kind = pd.api.types.infer_dtype(column)
    whole = {"boolean": bool, "integer": np.int64}
    if kind not in (*whole, "floating", "mixed-integer-float", "decimal", "empty"):
        raise DataError(
            f"The column {column.name!r} holds {kind} values, such as {column.dropna().head(3).tolist()}. "
            'Convert it with pd.to_numeric, or with .astype("category") to pass the codes of its categories.'
        )
    if kind in whole and not column.hasnans:
        return column.to_numpy(whole[kind])
    return column.to_numpy(np.float64, na_value=np.nan)


def _real_as_default(values: np.ndarray, units: np.ndarray) -> np.ndarray:
    """In torch's default dtype, unless that blurs a column. `units` numbers each row's unit."""
    if values.dtype.kind != "f" or not len(values):
        return values
    narrow = torch.tensor(values, dtype=torch.get_default_dtype(), device="cpu").numpy()
    exact = pd.DataFrame(np.where(np.isfinite(values), values, np.nan))
    error = (exact - narrow.reshape(exact.shape)).abs().max()
    # Smaller differences are the noise of the user's own arithmetic.
    noise, spread = 1e-12 * exact.abs().max(), exact.max() - exact.min()
    steps = exact.groupby(units).diff().abs()
    is_blurred = (
        (error > 1e-3 * spread)
        | (error > 1e-2 * steps.where(steps > noise).quantile(0.25))  # between a unit's successive rows
        | ((error >= 0.5) & (exact.abs().min() > spread))  # whole seconds, far from their origin
    )
    return values if (is_blurred & (spread > noise)).any() else narrow
