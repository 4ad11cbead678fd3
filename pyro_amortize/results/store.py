"""A Zarr store that grows by a window of data sets at a time, and from which a killed run goes on.

Its groups are `posterior`, `sample_stats`, `checks` and `statistics`. A window counts as written only once
the root's attributes list it, so whatever a killed run left beyond that is written again.
"""

import itertools
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pyro_amortize.program.execution import Values
from pyro_amortize.results.containers import wrap_groups
from pyro_amortize.results.naming import name_dimensions, name_variables, request_axes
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
        plates = {name: site.plates for part in run.parts for name, site in part.data.layout.sites.items()}
        for name, contents in groups.items():
            group, leading = self._root.require_group(name), _LEADING[name]
            names = name_variables(contents)
            arrays = {site: np.asarray(values) for site, values in contents.items()}
            axes = {
                site: request_axes(names[site], values.shape[len(leading) :], plates.get(site, ()), ())
                for site, values in arrays.items()
            }
            dims = name_dimensions(itertools.chain(*axes.values()), names.values(), {})
            for site, values in arrays.items():
                if names[site] not in group:
                    _create(group, names[site], values, [*leading, *map(dims.__getitem__, axes[site])], site)
            if "dataset" not in group:
                _create(group, "dataset", coordinate, ["dataset"], "dataset")
            given = {names[site]: values for site, values in arrays.items()} | {"dataset": coordinate}
            _write(dict(group.arrays()), given, len(self), len(run))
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
        state: Any = {"options": self._options, "model": self.model, "windows": self.windows}
        self._root.attrs["pyro_amortize"] = state


def open_store(path: Path) -> Any:
    """ArviZ's container, with arrays that are read only when they are used."""
    import xarray as xr

    names = ("posterior", "sample_stats", "checks")
    groups = {name: xr.open_dataset(path, engine="zarr", group=name, cache=False) for name in names}
    for name, group in groups.items():  # as in a result that is held in memory
        places = {dim: np.arange(length) for dim, length in group.sizes.items()}
        groups[name] = group.assign_coords(places | {"dataset": group["dataset"].values.tolist()})
    return wrap_groups(groups, {"inference_library": "pyro_amortize"})


def _create(group: Any, name: str, like: np.ndarray, dims: list[str], site: str) -> None:
    axis, shape, chunks = dims.index("dataset"), list(like.shape), [max(n, 1) for n in like.shape]
    shape[axis], chunks[axis] = 0, int(np.clip(2**20 * like.shape[axis] // max(like.size, 1), 1, 2**14))
    group.create_array(
        name,
        shape=shape,
        chunks=chunks,
        dtype=str if like.dtype.kind in "OU" else like.dtype,
        fill_value=blank(like.dtype).item(),
        compressors=None if like.dtype.kind == "f" else "auto",  # draws do not compress
        dimension_names=dims,
        attributes={"site": site, "rank": len(group)},
        overwrite=True,
    )


def _write(arrays: dict[str, Any], given: dict[str, np.ndarray], start: int, count: int) -> None:
    """Put a window's values, or blanks, at the arrays' ends, and widen them all for a larger data set."""
    lengths: dict[str, int] = {}
    for name, array in arrays.items():
        for dim, *own in zip(
            array.metadata.dimension_names, array.shape, given.get(name, array).shape, strict=True
        ):
            lengths[dim] = max(lengths.get(dim, 0), *own)
    for name, array in arrays.items():
        dims, values = (
            array.metadata.dimension_names,
            given.get(name, np.empty((0,) * array.ndim, array.dtype)),
        )
        if values.dtype.kind == "f" and values.dtype.itemsize > array.dtype.itemsize:
            raise ValueError(
                f"A data set needs '{name}' in {values.dtype}, but the store has it in {array.dtype}. "
                "Call torch.set_default_dtype(torch.float64), and run again with a new store."
            )
        shape = tuple(count if dim == "dataset" else lengths[dim] for dim in dims)
        if values.shape != shape:
            narrow, values = values, np.full(shape, array.fill_value, array.dtype)
            values[tuple(map(slice, narrow.shape))] = narrow
        array.resize(tuple(start + count if dim == "dataset" else lengths[dim] for dim in dims))
        array[tuple(slice(start if dim == "dataset" else 0, None) for dim in dims)] = values
