"""ArviZ 0.23's container, with a `checks` group and a `to_zarr` for Zarr 3.

`az.concat` and `to_dataframe` refuse any listed group that has no draws, so `checks` is kept off their list.
"""

from collections.abc import Callable, Iterator
from typing import Any

import arviz as az

from pyro_amortize.results.data_tree import ResultTree


def _with_checks(name: str) -> Callable[..., Any]:
    """`InferenceData`'s method, on a result that lists all the groups."""

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        whole = az.InferenceData(attrs=self.attrs, **self)
        found = getattr(whole, name)(*args, **kwargs)
        if kwargs.get("inplace"):
            vars(self).update(whole)
        return CheckedData(attrs=found.attrs, **found) if isinstance(found, az.InferenceData) else found

    method.__doc__ = getattr(az.InferenceData, name).__doc__
    return method


class CheckedData(az.InferenceData):
    """An `InferenceData` whose `checks` are read, selected, shown and saved as any group is."""

    def __init__(self, checks: Any = None, **groups: Any) -> None:
        super().__init__(**groups)
        if checks is not None:
            self.checks = checks

    def groups(self) -> list[str]:
        return [*super().groups(), *vars(self).keys() & {"checks"}]

    def __iter__(self) -> Iterator[str]:
        return iter(self.groups())

    def __len__(self) -> int:
        return len(self.groups())

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name] if name == "checks" else super().__getitem__(name)

    def __delattr__(self, name: str) -> None:
        (object if name == "checks" else az.InferenceData).__delattr__(self, name)

    __repr__, _repr_html_, sel, isel = map(_with_checks, ("__repr__", "_repr_html_", "sel", "isel"))
    to_netcdf, to_dict, to_datatree = map(_with_checks, ("to_netcdf", "to_dict", "to_datatree"))

    def to_zarr(self, store: Any = None, **options: Any) -> Any:
        """Write the groups as ArviZ 1.x does, and return the Zarr group. ArviZ's own method refuses Zarr 3.

        `options` are those of `xarray.DataTree.to_zarr`. `xarray.open_datatree` reads the store.
        """
        import zarr

        store = zarr.storage.MemoryStore() if store is None else store
        ResultTree.from_dict(self.to_datatree().to_dict()).to_zarr(store, **options)
        return zarr.open_group(store, mode="r")
