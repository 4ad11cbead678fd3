"""A Zarr store that grows by a window of data sets at a time, and from which a killed run goes on.

Its groups are `posterior`, `sample_stats`, `checks` and `statistics`. A window counts as written only once
the root's attributes list it, so whatever a killed run left beyond that is written again.
"""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pyro_amortize.program.execution import Values
from pyro_amortize.results.containers import wrap_groups
from pyro_amortize.results.naming import name_variables
from pyro_amortize.results.padding import Checks, blank
from pyro_amortize.results.run import Run

_LEADING = {
    "posterior": ("chain", "draw", "dataset"),
    "sample_stats": ("chain", "draw", "dataset"),
    "checks": ("dataset",),
    "statistics": ("dataset", "statistic"),
}


class Store:
    """The store at `path`, which is new or was begun by a run with the same `options`.

    Attributes:
        windows: For each window that is written, its number of data sets and the hash of their data.
        model: The fingerprint of the model that they were fitted with.
    """

    def __init__(self, path: str | Path, options: Mapping[str, Any]) -> None:
        import zarr

        self.path = Path(path)
        if self.path.is_file() or (any(self.path.glob("*")) and not (self.path / "zarr.json").exists()):
            raise self.refusal("something that is no store of draws")
        self._root = zarr.open_group(self.path, use_consolidated=False)
        state: Any = self._root.attrs.get("pyro_amortize")
        if state is None and (len(self._root.attrs) or len(self._root)):
            raise self.refusal("another program's arrays")
        self._options = dict(options)
        self.windows: list[Any] = state["windows"] if state else []
        self.model: dict[str, Any] = state["model"] if state else {}
        for name, value in options.items() if self.windows else ():
            if state["options"].get(name) != value:
                raise self.refusal(f"a run with {name}={state['options'].get(name)!r}, not {value!r}")
        self._commit()

    def __len__(self) -> int:
        return sum(count for count, _ in self.windows)

    def refusal(self, contents: str) -> ValueError:
        return ValueError(f"{self.path} holds {contents}. Give store= another path, or delete it first.")

    def append(self, run: Run, statistics: Values, coordinate: np.ndarray, digest: str) -> None:
        diverging = torch.zeros(len(run), self._options["num_samples"] * run.num_chains, dtype=torch.bool)
        for part in run.parts:
            if part.diverging is not None:
                diverging[part.positions] = part.diverging.cpu()
        groups: dict[str, Mapping[str, Any]] = {
            "posterior": {name: value.cpu() for name, value in run.by_chain(run.samples()).items()},
            "sample_stats": run.by_chain({"diverging": diverging}),
            "checks": run.checks,
            "statistics": statistics,
        }
        for name, contents in groups.items():
            group, names = self._root.require_group(name), name_variables(contents)
            for site, values in contents.items():
                if names[site] not in group:
                    _create(group, names[site], np.asarray(values), _LEADING[name], site)
            if "dataset" not in group:
                _create(group, "dataset", coordinate, ("dataset",), "dataset")
            given = {names[site]: values for site, values in contents.items()} | {"dataset": coordinate}
            for variable, array in group.arrays():
                _write(array, given.get(variable), len(self), len(run))
        self.windows.append([len(run), digest])
        self._commit()

    def read(self) -> tuple[Checks, Values]:
        """The checks and the statistics of the windows that are written."""

        def group(name: str) -> dict[str, np.ndarray]:
            root: Any = self._root
            arrays = sorted(
                (array for _, array in root[name].arrays()), key=lambda array: array.attrs["rank"]
            )
            return {
                array.attrs["site"]: array[: len(self)] for array in arrays if array.basename != "dataset"
            }

        checks = {
            name: np.array(values.tolist(), object if name == "reason" else str)
            if values.dtype.kind in "OT"
            else values
            for name, values in group("checks").items()
        }
        return checks, {name: torch.from_numpy(values) for name, values in group("statistics").items()}

    def finish(self) -> None:
        """Gather the metadata in one file, as xarray expects."""
        import zarr

        with warnings.catch_warnings(action="ignore"):  # that Zarr's third format does not yet define this
            zarr.consolidate_metadata(self.path)

    def _commit(self) -> None:
        state = {"options": self._options, "model": self.model, "windows": self.windows}
        self._root.attrs["pyro_amortize"] = state


def open_store(path: Path) -> Any:
    """ArviZ's container, with arrays that are read only when they are used."""
    import xarray as xr

    names = ("posterior", "sample_stats", "checks")
    groups = {name: xr.open_dataset(path, engine="zarr", group=name, cache=False) for name in names}
    return wrap_groups(groups, {"inference_library": "pyro_amortize"})


def _create(group: Any, name: str, like: np.ndarray, leading: tuple[str, ...], site: str) -> None:
    axis, shape, chunks = leading.index("dataset"), list(like.shape), [max(n, 1) for n in like.shape]
    shape[axis], chunks[axis] = 0, int(np.clip(2**20 * like.shape[axis] // max(like.size, 1), 1, 2**14))
    group.create_array(
        name,
        shape=shape,
        chunks=chunks,
        dtype=str if like.dtype.kind in "OU" else like.dtype,
        fill_value=blank(like.dtype).item(),
        compressors=None if like.dtype.kind == "f" else "auto",  # draws do not compress
        dimension_names=[*leading, *(f"{name}_dim_{index}" for index in range(like.ndim - len(leading)))],
        attributes={"site": site, "rank": len(group)},
        overwrite=True,
    )


def _write(array: Any, values: Any, start: int, count: int) -> None:
    """Put a window's values, or blanks, at the array's end, and widen the array for a larger data set."""
    axis = array.metadata.dimension_names.index("dataset")
    values = np.empty((0,) * array.ndim, array.dtype) if values is None else np.asarray(values)
    if values.dtype.kind == "f" and values.dtype.itemsize > array.dtype.itemsize:
        raise ValueError(
            f"A data set needs '{array.basename}' in {values.dtype}, but the store has it in {array.dtype}. "
            "Call torch.set_default_dtype(torch.float64), and run again with a new store."
        )
    shape = [max(lengths) for lengths in zip(array.shape, values.shape, strict=True)]
    shape[axis] = count
    if list(values.shape) != shape:
        given, values = values, np.full(shape, array.fill_value, array.dtype)
        values[tuple(map(slice, given.shape))] = given
    shape[axis] += start
    array.resize(tuple(shape))
    array[(*[slice(None)] * axis, slice(start, None))] = values
