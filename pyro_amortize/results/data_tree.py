"""xarray's `DataTree`, which is ArviZ 1.x's container, with a `to_zarr` that loses no variable."""

from typing import Any

import xarray as xr

_NO_FILE_NAMES = (".", "..", "zarr.json")


class ResultTree(xr.DataTree):
    """A `DataTree` whose variables may be called anything, such as `$\\mu$`, and still be written."""

    def to_zarr(self, *args: Any, **kwargs: Any) -> Any:
        """As `xarray.DataTree.to_zarr`, but for the names that Zarr would take for paths.

        In those a backslash becomes "%5C", and a reserved name gains "_". `attrs["site"]` has the old name.
        """
        return self.map_over_datasets(_with_file_names).to_zarr(*args, **kwargs)


def _with_file_names(group: xr.Dataset) -> xr.Dataset:
    names = {}
    for name in map(str, group.variables):
        if "\\" in name or name in _NO_FILE_NAMES:
            names[name] = name.replace("\\", "%5C") + "_" * (name in _NO_FILE_NAMES)
    group = group.rename(names).copy()
    for old, new in names.items():
        group[new].attrs.setdefault("site", old)
    return group
