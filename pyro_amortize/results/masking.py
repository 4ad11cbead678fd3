"""Masked points are no observations: ArviZ's `loo`, `loo_pit` and predictive plots must not meet them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import xarray as xr

WHOLE = "_whole"  # ends the name of a masked site's uncut data, in `constant_data`


def cut_to_present(groups: dict[str, xr.Dataset], name: str, present: np.ndarray, cut: Sequence[str]) -> None:
    """Put the points of `name` that are `present` on one axis, in each of the groups `cut`.

    The axis is labelled by each point's labels along the dimensions that it replaces. The uncut data go to
    `constant_data`, and the uncut posterior replicates, which impute the gaps, to `predictions`.
    """
    import xarray as xr

    whole, axis = groups["observed_data"][name], f"{name}_present"
    places = np.atleast_1d(present).nonzero()
    labels = [whole[dim].values[place] for dim, place in zip(whole.dims, places, strict=False)]
    points = (
        labels[0] if len(labels) == 1 else [", ".join(map(str, own)) for own in zip(*labels, strict=True)]
    )

    def add(group: str, variable: str, values: xr.DataArray) -> None:
        groups[group] = groups.get(group, xr.Dataset(attrs=groups["observed_data"].attrs)).assign(
            {variable: values}
        )

    add("constant_data", name + WHOLE, whole)
    if name in groups.get("posterior_predictive", ()):
        add("predictions", name, groups["posterior_predictive"][name])
    for group in (group for group in cut if name in groups.get(group, ())):
        variable = groups[group][name].variable
        dims = [dim for dim in variable.dims if dim not in ("chain", "draw")]
        indices = {dim: xr.Variable(axis, place) for dim, place in zip(dims, places, strict=False)}
        rest = groups[group].drop_vars(name)
        used = {dim for other in rest.data_vars.values() for dim in other.dims} | set(variable.dims) - set(
            indices
        )
        groups[group] = rest.drop_dims(set(rest.dims) - used)
        if len(points):
            add(group, name, xr.DataArray(variable.isel(indices), {axis: points}, attrs=variable.attrs))
