"""ArviZ's two containers: `InferenceData` before 1.0, and xarray's `DataTree` since."""

from __future__ import annotations

from collections.abc import Mapping
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import xarray as xr


def wrap_groups(groups: Mapping[str, xr.Dataset], attrs: Mapping[str, Any]) -> Any:
    """Put the groups in the installed ArviZ's native container."""
    import arviz  # noqa: F401  On 1.x this registers the accessors, such as `result.azstats`.
    import xarray as xr

    if version("arviz").startswith("0."):
        from pyro_amortize.results.inference_data import CheckedData

        return CheckedData(attrs=dict(attrs), **groups)
    from pyro_amortize.results.data_tree import ResultTree

    return ResultTree.from_dict({"/": xr.Dataset(attrs=attrs), **groups})


def read_group(result: Any, name: str) -> xr.Dataset:
    """Return one group of an `InferenceData` or a `DataTree`, whichever ArviZ is installed."""
    import xarray as xr

    if isinstance(result, xr.Dataset) or not isinstance(result, Mapping):
        raise TypeError(
            f"Expected an ArviZ result, as to_arviz() or from_mcmc() gives, but got {type(result).__name__}."
        )
    if name not in list(result):
        raise ValueError(f"The result has no {name!r} group; it has {list(result)}.")
    group = result[name]
    return group.to_dataset() if isinstance(group, xr.DataTree) else group
