"""A model whose simulator is known only by arrays of its simulations."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from pyro_amortize.arguments import Arguments
from pyro_amortize.errors import DataError, UnsupportedModelError
from pyro_amortize.program.gaps import as_data
from pyro_amortize.program.simulated import Simulated

SCANNED_VALUES = 2**22  # of an array, in which gaps are looked for


def from_simulations(priors: Mapping[str, Any], simulations: Mapping[str, Any]) -> "StoredModel":
    """A model from priors and stored simulations, which needs no simulator.

    Its arguments are the data: the arrays that have no prior. A guide is fitted to it with no example.

    >>> model = pa.from_simulations({"a": dist.Normal(0.0, 1.0)}, {"a": a, "x": x})  # doctest: +SKIP
    >>> pa.Amortized(pa.FlowGuide(model).fit()).run(x=observed)  # doctest: +SKIP

    Args:
        priors: The distribution that each parameter was drawn from.
        simulations: The parameters and the data, with the simulations along the first dimension: arrays,
            memory-mapped ones, tensors, a DataFrame's columns, or what `numpy.load` gives. Data whose number
            of rows varies are a list of arrays. NaN in part of a simulation marks a gap.
    """
    if not (isinstance(priors, Mapping) and priors and all(hasattr(p, "log_prob") for p in priors.values())):
        raise TypeError(f"priors must be {{parameter name: distribution}}, not {priors!r}.")
    if not hasattr(simulations, "keys"):
        raise TypeError(f"simulations must be {{name: array}}, not {type(simulations).__name__}.")
    arrays = {name: as_rows(name, simulations[name]) for name in simulations.keys()}  # noqa: SIM118
    if missing := [name for name in priors if name not in arrays]:
        raise DataError(
            f"The simulations have no array for the parameter '{missing[0]}': only {list(arrays)}."
        )
    if len(arrays) == len(priors):
        raise DataError("Every array has a prior, so there are no data. Add the simulated data's arrays.")
    counts = {name: len(array) for name, array in arrays.items()}
    if len(set(counts.values())) > 1 or not any(counts.values()):
        raise DataError(f"Each array needs one row for each simulation, but their lengths are {counts}.")
    return StoredModel({name: _prior(name, prior, arrays[name]) for name, prior in priors.items()}, arrays)


class RaggedRows:
    """Arrays that differ in their number of rows. Indexing gives some of them, padded with NaN."""

    def __init__(self, name: str, arrays: Sequence[np.ndarray]) -> None:
        rows = {array.shape[1:] for array in arrays if array.size}
        if len(rows) > 1 or any(not array.ndim for array in arrays):
            raise DataError(
                f"The simulations of '{name}' may differ only in the length of their first dimension."
            )
        self.arrays, self.shape = arrays, (len(arrays), max(map(len, arrays)) + 1, *rows.pop())

    def __len__(self) -> int:
        return len(self.arrays)

    def __getitem__(self, indices: np.ndarray) -> np.ndarray:
        padded = np.full((len(indices), *self.shape[1:]), np.nan, np.float32)
        for rows, index in zip(padded, indices, strict=True):
            own = self.arrays[index].reshape(-1, *self.shape[2:])
            rows[: len(own)] = np.where(np.isnan(own), np.inf, own)  # a failure, which is dropped
        return padded


def as_rows(name: str, values: Any) -> np.ndarray | RaggedRows:
    """Stored values with one row for each simulation. A memory-mapped array is not read."""
    if isinstance(values, RaggedRows):
        return values
    if isinstance(values, pd.Series | pd.DataFrame):
        values = values.to_numpy()
    try:
        if isinstance(values, list | tuple) or getattr(values, "dtype", None) == np.dtype(object):
            parts = [_as_array(part).astype(float) for part in values]
            if len({part.shape for part in parts}) > 1:
                return RaggedRows(name, parts)
            values = np.array(parts)
        array = _as_array(values)
    except (TypeError, ValueError) as error:
        raise DataError(f"The simulations of '{name}' are not numbers: {error}") from None
    if array.dtype.kind not in "biuf" or not array.ndim:
        raise DataError(f"The simulations of '{name}' must be an array of numbers, with a row for each.")
    return array


def _as_array(values: Any) -> np.ndarray:
    values = as_data(values) if isinstance(values, np.ma.MaskedArray) else values
    return values.numpy(force=True) if isinstance(values, Tensor) else np.asanyarray(values)


class StoredModel:
    """What `from_simulations` gives: a Pyro model that also holds its `simulations`."""

    def __init__(self, priors: Mapping[str, Any], simulations: Mapping[str, Any]) -> None:
        self.priors, self.simulations = dict(priors), dict(simulations)
        self.data = {name: array for name, array in simulations.items() if name not in priors}
        self._gapped = {name for name, array in self.data.items() if _has_gaps(array)}
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        try:
            self.__signature__ = inspect.Signature(
                [inspect.Parameter(n, kind, default=None) for n in self.data]
            )
        except (TypeError, ValueError) as error:
            raise DataError(
                f"The data's names become the model's arguments, but {error}. Rename it."
            ) from None

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        given = self.__signature__.bind(*args, **kwargs).arguments
        for name, prior in self.priors.items():
            pyro.sample(name, prior)
        for name, array in self.data.items():
            if (value := given.get(name)) is None:
                raise DataError(f"No data were given for '{name}'. Pass them as {name}=.")
            if isinstance(value, pd.Series | pd.DataFrame):
                value = torch.tensor(value.to_numpy(float))
            site = StoredSite(name, array, name in self._gapped)
            pyro.sample(name, site, obs=torch.as_tensor(as_data(value)))

    def __len__(self) -> int:
        return len(next(iter(self.simulations.values())))

    def __repr__(self) -> str:
        return f"StoredModel({len(self):,} simulations of {list(self.data)} given {list(self.priors)})"

    @property
    def example(self) -> Arguments:
        """The first simulation that did not fail."""
        for index in range(len(self)):
            data = {
                name: np.array((array.arrays if isinstance(array, RaggedRows) else array)[index], np.float32)
                for name, array in self.data.items()
            }
            if all(
                not np.isinf(x).any()
                and np.isfinite(x).sum() >= (1 if name in self._gapped else max(x.size, 1))
                for name, x in data.items()
            ):
                return Arguments(**{name: torch.as_tensor(value) for name, value in data.items()})
        raise DataError("Every stored simulation holds NaN or inf.")


class StoredSite(Simulated):
    """A site whose shape is that of stored simulations, and which cannot make new ones."""

    can_simulate = False

    def __init__(self, name: str, array: np.ndarray | RaggedRows, has_gaps: bool) -> None:
        super().__init__(_no_simulator, max_events=array.shape[1] if isinstance(array, RaggedRows) else None)
        self.name, self.has_gaps, self._returned = name, has_gaps, torch.Size(array.shape[1:])

    def settle(self, data: torch.Size | None, memos: dict[Any, Any], dims: Sequence[int] = ()) -> None:
        if data not in (None, self._returned):
            raise DataError(
                f"The data for '{self.name}' have shape {tuple(data or ())}, but each stored simulation has "
                f"{tuple(self.event_shape)}. For several data sets, use run_many."
            )

    def closure_signature(self) -> float:
        return 0.0


def _no_simulator(rng: np.random.Generator) -> None:
    raise UnsupportedModelError(
        "A model from pa.from_simulations has no simulator, so it cannot draw new data."
    )


def _has_gaps(array: np.ndarray | RaggedRows, min_share: float = 0.05) -> bool:
    """NaN in part of a few simulations is more likely a failure."""
    if isinstance(array, RaggedRows) or array.dtype.kind != "f" or array.ndim < 2:
        return False
    is_missing = np.isnan(array[:: max(array.size // SCANNED_VALUES, 1)]).reshape(-1, array[0].size)
    return bool((is_missing.any(1) & ~is_missing.all(1)).mean() >= min_share)


def _prior(name: str, prior: Any, array: Any) -> Any:
    """As a Pyro distribution of one event, with the shape of a row of `array`."""
    shape = torch.Size(array.shape[1:])
    batch = shape[: len(shape) - len(prior.event_shape)]
    try:
        fits = np.broadcast_shapes(prior.batch_shape, batch) + tuple(prior.event_shape) == tuple(shape)
    except ValueError:
        fits = False
    if not fits or isinstance(array, RaggedRows):
        raise DataError(
            f"The prior of '{name}' draws the shape {tuple(prior.batch_shape + prior.event_shape)}, but each "
            f"of its stored values has {tuple(shape)}."
        )
    return dist.Independent(prior.expand(batch), len(batch))
