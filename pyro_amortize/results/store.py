"""A Zarr store that grows by a window of data sets at a time, and from which a killed run goes on.

A window counts as written only once the root's attributes list it, with the shape of every array. Whatever a
killed run left beyond that is removed.
"""

import itertools
import json
import shutil
import uuid
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pyro_amortize.io.files import LOCK, locked, write_atomically
from pyro_amortize.program.execution import Values
from pyro_amortize.results.columns import Column, file_name
from pyro_amortize.results.containers import wrap_groups
from pyro_amortize.results.naming import name_dimensions, name_variables, request_axes
from pyro_amortize.results.padding import Checks
from pyro_amortize.results.run import Run

KEY, VERSION = "pyro_amortize", 2
_LEADING = {
    "posterior": ("chain", "draw", "dataset"),
    "sample_stats": ("chain", "draw", "dataset"),
    "checks": ("dataset",),
    "statistics": ("dataset", "statistic"),
    "witnesses": ("dataset", "point"),  # by which a later run knows its model and data as the same
}


@dataclass(frozen=True)
class Written:
    """The path of one run's draws: the first `count` data sets of the store that has this `token`."""

    path: Path
    token: str
    count: int

    def __fspath__(self) -> str:
        return str(self.path)

    __str__ = __fspath__


class DrawStore:
    """The store at `path`. Nothing in it changes before `begin`, `upgrade` or `append`.

    Attributes:
        state: The root's record. Its "windows" hold the number of data sets, and a note, for each window.
    """

    def __init__(self, path: Path, num_draws: int) -> None:
        self.path, self.num_draws, self.state = path, num_draws, _read_state(path)
        self._columns: dict[str, dict[str, Column]] = {name: {} for name in _LEADING}  # by group and file
        self._is_tidy = False
        if self.is_old:
            found = (file.parent for name in _LEADING for file in path.glob(f"{name}/*/zarr.json"))
            self._open([f"{folder.parent.name}/{folder.name}" for folder in found])
        elif self.windows:
            self._open(self.state["shapes"])
            _require_whole(path, self.state)

    @classmethod
    @contextmanager
    def opened(cls, path: str | Path, num_draws: int) -> Iterator["DrawStore"]:
        """The store, for this run alone."""
        path = Path(path).absolute()
        _read_state(path)  # another's folder does not even get the lock's file
        with locked(path):
            yield cls(path, num_draws)

    def __len__(self) -> int:
        return sum(count for count, _ in self.windows)

    @property
    def windows(self) -> list[Any]:
        return self.state.get("windows", [])

    @property
    def is_old(self) -> bool:
        """Whether it has draws in the first format, which kept no witnesses."""
        return bool(self.windows) and "version" not in self.state

    @property
    def identity(self) -> dict[str, Any]:
        return self.state if self.is_old else _attributes(self.path / "witnesses")["identity"]

    def refusal(self, contents: str) -> ValueError:
        return _refusal(self.path, contents)

    def begin(self, identity: dict[str, Any]) -> None:
        """Empty a store that has no finished window, and make it this identity's."""
        self.state = {"version": VERSION, "token": uuid.uuid4().hex, "windows": []}
        self._commit()
        for name in _LEADING:
            _write_group(self.path / name, {"identity": identity} if name == "witnesses" else {})

    def upgrade(self, identity: dict[str, Any], witnesses: list[np.ndarray]) -> None:
        """Give a store of the first format the witnesses of each of its windows."""
        shutil.rmtree(self.path / "witnesses", ignore_errors=True)
        _write_group(self.path / "witnesses", {"identity": identity})
        self._columns["witnesses"], start = {}, 0
        for window in witnesses:
            rows = slice(start, start := start + len(window))
            self._write("witnesses", {"values": window}, {}, self.labels(rows), rows)
        for column in itertools.chain(*map(dict.values, self._columns.values())):
            lengths = zip(column.dims, column.array.shape, strict=True)
            column.array.resize(tuple(len(self) if dim == "dataset" else length for dim, length in lengths))
            column.fill_gaps()
        windows: list[Any] = [[count, []] for count, _ in self.windows]
        self.state = {"version": VERSION, "token": uuid.uuid4().hex, "windows": windows}
        self._commit()

    def append(
        self, run: Run, statistics: Values, coordinate: np.ndarray, witnesses: np.ndarray, note: Any
    ) -> None:
        self._tidy()
        diverging = torch.zeros(len(run), self.num_draws, dtype=torch.bool)
        for part in run.parts:
            if "diverging" in part.stats:
                diverging[part.positions] = part.stats["diverging"].cpu()
        groups: dict[str, Mapping[str, Any]] = {
            "posterior": {name: value.cpu() for name, value in run.by_chain(run.samples()).items()},
            "sample_stats": run.by_chain({"diverging": diverging}),
            "checks": run.checks,
            "statistics": statistics,
            "witnesses": {"values": witnesses},
        }
        plates = {name: site.plates for part in run.parts for name, site in part.data.layout.sites.items()}
        rows = slice(len(self), len(self) + len(run))
        for name, contents in groups.items():
            self._write(name, contents, {} if name == "witnesses" else plates, coordinate, rows)
        self.windows.append([len(run), note])
        self._commit()

    def labels(self, rows: slice) -> np.ndarray:
        return self._columns["checks"]["dataset"].read(rows)

    def group(self, name: str, rows: slice) -> dict[str, np.ndarray]:
        """Some rows of a group's arrays, by site."""
        columns = sorted(self._by_site(name).items(), key=lambda item: item[1].array.attrs["rank"])
        return {site: column.read(rows) for site, column in columns}

    def read(self) -> tuple[Checks, Values]:
        """The checks and the statistics of the windows that are written."""
        self._tidy()
        checks = {
            name: np.array(values.tolist(), object if name == "reason" else str)
            if values.dtype.kind in "OT"
            else values
            for name, values in self.group("checks", slice(len(self))).items()
        }
        statistics = self.group("statistics", slice(len(self)))
        return checks, {name: torch.from_numpy(values) for name, values in statistics.items()}

    def finish(self) -> Written:
        """Gather the metadata in one file, as xarray expects."""
        import zarr

        with warnings.catch_warnings(action="ignore"):  # that Zarr's third format does not yet define this
            zarr.consolidate_metadata(self.path)
        return Written(self.path, self.state["token"], len(self))

    def _open(self, keys: Any) -> None:
        for key in keys:
            group, name = key.split("/")
            self._columns[group][name] = _column(self.path, key, "r+")

    def _by_site(self, group: str) -> dict[str, Column]:
        return {c.array.attrs["site"]: c for name, c in self._columns[group].items() if name != "dataset"}

    def _tidy(self) -> None:
        """Remove what a killed run wrote after its last finished window."""
        for group, columns in () if self._is_tidy else self._columns.items():
            for folder in (self.path / group).iterdir():
                if folder.is_dir() and not any(folder.samefile(known.path) for known in columns.values()):
                    shutil.rmtree(folder)
            for name, column in columns.items():
                if column.array.shape != (shape := tuple(self.state["shapes"][f"{group}/{name}"])):
                    column.array.resize(shape)
        self._is_tidy = True

    def _write(
        self, group: str, contents: Mapping[str, Any], plates: Any, coordinate: np.ndarray, rows: slice
    ) -> None:
        """Put a window's values, or blanks, at the arrays' ends, and widen them all for a larger data set."""
        columns, leading, known = self._columns[group], _LEADING[group], self._by_site(group)
        arrays = {site: np.asarray(values) for site, values in contents.items()}
        names = name_variables([*known, *arrays])
        axes = {
            site: request_axes(names[site], values.shape[len(leading) :], plates.get(site, ()), ())
            for site, values in arrays.items()
        }
        dims = name_dimensions(itertools.chain(*axes.values()), names.values(), {})

        def created(name: str, like: np.ndarray, own: list[str], site: str) -> Column:
            path = self.path / group / file_name(name, self.path / group)
            columns[path.name] = Column.create(path, like, own, {"site": site, "rank": len(columns)})
            return columns[path.name]

        given = {columns.get("dataset") or created("dataset", coordinate, ["dataset"], "dataset"): coordinate}
        for site, values in arrays.items():
            own = [*leading, *map(dims.__getitem__, axes[site])]
            given[known.get(site) or created(names[site], values, own, site)] = values
        lengths: dict[str, int] = {}
        for column in columns.values():
            shapes = column.array.shape, given.get(column, column.array).shape
            for dim, before, now in zip(column.dims, *shapes, strict=True):
                lengths[dim] = max(lengths.get(dim, 0), before, now)
        for column in columns.values():
            column.write(given.get(column), rows, lengths)

    def _commit(self) -> None:
        self.state["shapes"] = {
            f"{group}/{name}": list(column.array.shape)
            for group, columns in self._columns.items()
            for name, column in columns.items()
        }
        _write_group(self.path, {KEY: self.state})


def open_store(source: Written | PathLike[str]) -> Any:
    """ArviZ's container, with arrays that are read only when they are used."""
    import xarray as xr

    path = Path(source)
    state = _read_state(path)
    if isinstance(source, Written) and state.get("token") != source.token:
        raise ValueError(f"{path} no longer holds this run's draws: it was deleted, or written afresh.")
    _require_whole(path, state)
    rows = slice(source.count if isinstance(source, Written) else sum(n for n, _ in state["windows"]))
    groups = {}
    for name in ("posterior", "sample_stats", "checks"):
        with warnings.catch_warnings(action="ignore"):  # of the metadata of a run that is adding to it
            group = xr.open_dataset(path, engine="zarr", group=name, cache=False).isel(dataset=rows)
        sites = {key: variable.attrs["site"] for key, variable in group.data_vars.items()}
        names = name_variables(sites.values())
        group = group.rename_vars({key: names[site] for key, site in sites.items()})
        places = {dim: np.arange(length) for dim, length in group.sizes.items()}  # as in a result in memory
        groups[name] = group.assign_coords(places | {"dataset": group["dataset"].values.tolist()})
    return wrap_groups(groups, {"inference_library": "pyro_amortize"})


def _refusal(path: Path, contents: str) -> ValueError:
    return ValueError(f"{path} holds {contents}. Give store= another path, or delete it first.")


def _attributes(folder: Path) -> dict[str, Any]:
    try:
        return json.loads((folder / "zarr.json").read_bytes()).get("attributes", {})
    except (OSError, ValueError) as error:
        raise ValueError(f"The store is damaged: {folder / 'zarr.json'} cannot be read.") from error


def _read_state(path: Path) -> dict[str, Any]:
    """Empty for a folder that may become a store."""
    others = [file for file in path.glob("*") if file.name not in (LOCK, "zarr.json")]
    others = [file for file in others if not file.match(".zarr.json.*.partial")]  # of a killed run
    if path.is_file() or (others and not (path / "zarr.json").exists()):
        raise _refusal(path, "something that is no store of draws")
    attributes = _attributes(path) if (path / "zarr.json").exists() else {}
    if KEY not in attributes and (attributes or others):
        raise _refusal(path, "another program's arrays")
    if attributes.get(KEY, {}).get("version", 1) > VERSION:
        raise ValueError(f"{path} has a newer format than this release reads. Upgrade pyro_amortize.")
    return attributes.get(KEY, {})


def _write_group(folder: Path, attributes: dict[str, Any]) -> None:
    """Atomically, and without gathered metadata, which would be out of date."""
    group = {"zarr_format": 3, "node_type": "group", "attributes": attributes}
    write_atomically(folder / "zarr.json", json.dumps(group).encode())


def _column(path: Path, key: str, mode: str) -> Column:
    try:
        return Column(path / key, mode)
    except (OSError, ValueError) as error:
        raise _refusal(path, f"damaged draws: the array {key} cannot be read") from error


def _require_whole(path: Path, state: dict[str, Any]) -> None:
    for key, shape in state["shapes"].items():
        if lost := _column(path, key, "r").lost_chunk(shape):
            raise _refusal(path, f"damaged draws: the file {lost.relative_to(path)} is missing or cut short")
