"""Arrays to labelled ArviZ groups."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from pyro_amortize.results.containers import wrap_groups
from pyro_amortize.results.naming import RESERVED, Axis, name_dimensions, name_variables, request_axes

_LEADING = {
    "posterior": RESERVED,
    "log_likelihood": RESERVED,
    "log_prior": RESERVED,
    "posterior_predictive": RESERVED,
    "predictions": RESERVED,
    "prior": RESERVED,
    "prior_predictive": RESERVED,
    "observed_data": ("dataset",),
    "constant_data": ("dataset",),
    "checks": ("dataset",),
    "sample_stats": RESERVED,
}
_OF_OBSERVATIONS = ("observed_data", "log_likelihood", "posterior_predictive", "prior_predictive")
_OF_DENSITIES = ("log_likelihood", "log_prior")  # they lack the dimensions of a multivariate event
_NOT_OF_SITES = ("checks", "sample_stats")


def build_result(
    groups: Mapping[str, Mapping[str, np.ndarray]],
    *,
    plates: Mapping[str, Sequence[str | None]],
    many: bool,
    dims: Mapping[str, Sequence[str | None]] | None = None,
    coords: Mapping[str, Any] | None = None,
    attrs: Mapping[str, Any] | None = None,
    present: Mapping[str, np.ndarray] | None = None,
) -> Any:
    """Label the arrays and return them in the installed ArviZ's native container.

    Args:
        groups: Draws as `(chain, draw, [dataset], *site)`, data as `([dataset], *site)`, `checks` as
            `([dataset],)` and `sample_stats` as draws. Empty groups are left out.
        plates: For each variable, the plate of each of its site's dimensions, or `None`.
        many: Whether there is a `dataset` dimension.
        dims: The user's names for a site's own dimensions, which win over the plates'.
        coords: The user's labels for a dimension, `dataset` included.
        attrs: Facts about the run. `None` is dropped, a bool becomes 0 or 1, and a container becomes JSON.
        present: For the masked sites of one data set, which of their points are observed.

    A scalar observation gets one axis of length 1, as in ArviZ's own converters. A variable that had to be
    renamed keeps its site's name in `attrs["site"]`.
    """
    import xarray as xr

    if unknown := sorted(set(groups) - set(_LEADING)):
        raise ValueError(f"Unknown groups {unknown}; the groups are {list(_LEADING)}.")
    dims = dims or {}
    labels = {name: _as_labels(name, values) for name, values in (coords or {}).items()}
    names = name_variables(site for group in groups if group not in _NOT_OF_SITES for site in groups[group])
    leading = {group: [dim for dim in _LEADING[group] if many or dim != "dataset"] for group in groups}

    arrays: dict[tuple[str, str], np.ndarray] = {}
    axes: dict[tuple[str, str], list[Axis]] = {}
    for group, variables in groups.items():
        for site, value in variables.items():
            array, start = np.asarray(value), len(leading[group])
            if array.ndim < start:
                raise ValueError(f"{group}[{site!r}] has shape {array.shape}, but needs {leading[group]}.")
            name = names.get(site, site)
            own, given = plates.get(site, ()), dims.get(site, dims.get(name, ()))
            if group in _NOT_OF_SITES:
                own = given = ()
            if array.ndim == start and group in _OF_OBSERVATIONS and not many:
                array = array[..., None]  # ArviZ's loo and predictive plots need an axis of observations.
                if group == "log_likelihood" and np.ndim(groups.get("observed_data", {}).get(site, 0)):
                    own, given = (f"{name}_joint",), ()
            most = len(given) if group in _OF_DENSITIES else array.ndim - start
            _check_given(site, given, most, set(names.values()))
            arrays[group, site] = array
            axes[group, site] = request_axes(name, array.shape[start:], own, given)

    lengths = {name: len(values) for name, values in labels.items()}
    requested = dict.fromkeys(axis for own_axes in axes.values() for axis in own_axes)
    dimensions = name_dimensions(requested, set(names.values()), lengths)
    for name, length in requested:
        # Labels follow a plate that had to be renamed.
        if lengths.get(name) == length and name not in RESERVED:
            labels.setdefault(dimensions[name, length], labels[name])

    stored = _storable({"inference_library": "pyro_amortize", **(attrs or {})})
    datasets = {}
    for group in (group for group in _LEADING if groups.get(group)):
        contents = {}
        for site in groups[group]:
            name = site if group in _NOT_OF_SITES else names[site]
            own_dims = [*leading[group], *(dimensions[axis] for axis in axes[group, site])]
            contents[name] = xr.Variable(
                own_dims, arrays[group, site], {"site": site} if name != site else {}
            )
        dataset = xr.Dataset(contents, attrs=stored)
        datasets[group] = dataset.assign_coords(
            {dim: _labels_for(str(dim), length, labels) for dim, length in dataset.sizes.items()}
        )
    for site, mask in (present or {}).items():
        cut_to_present(datasets, names[site], mask, _OF_OBSERVATIONS)
    return wrap_groups(datasets, stored)


def _check_given(site: str, given: Sequence[str | None], most: int, variables: set[str]) -> None:
    if isinstance(given, str):
        raise ValueError(f"dims[{site!r}] must be a list of names, such as [{given!r}].")
    if len(given) > most:
        raise ValueError(f"dims[{site!r}] names {len(given)} dimensions, but the site has {most}.")
    for name in filter(None, given):
        if name in variables or name in RESERVED or "/" in name or list(given).count(name) > 1:
            raise ValueError(
                f"dims[{site!r}] cannot use {name!r}: a dimension's name must have no '/', and differ "
                f"from the site's other dimensions, from every variable and from {RESERVED}."
            )


def _as_labels(name: str, values: Any) -> np.ndarray:
    labels = np.asarray(values)
    if labels.ndim != 1:
        raise ValueError(f"coords[{name!r}] must be a flat sequence of labels, but has shape {labels.shape}.")
    return labels


def _labels_for(dim: str, length: int, labels: Mapping[str, np.ndarray]) -> np.ndarray:
    if dim not in labels:
        return np.arange(length)
    if len(labels[dim]) != length:
        raise ValueError(f"coords[{dim!r}] has {len(labels[dim])} labels, but the dimension has {length}.")
    return labels[dim]


def _storable(attrs: Mapping[str, Any]) -> dict[str, Any]:
    """netCDF's attributes hold numbers and strings, but no bool, None or dict."""
    stored: dict[str, Any] = {}
    for key, value in attrs.items():
        name = key.replace("/", ".")
        if isinstance(value, bool | np.bool_):
            stored[name] = int(value)
        elif isinstance(value, str | int | float | np.number):
            stored[name] = value
        elif value is not None:
            stored[name] = json.dumps(value, default=_plain)
    return stored


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)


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
