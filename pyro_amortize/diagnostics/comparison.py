"""Two posteriors side by side."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from pyro_amortize.diagnostics.panels import choose, panels
from pyro_amortize.diagnostics.two_sample import MIN_DRAWS, blocked_c2st
from pyro_amortize.results import read_group, stack_padded

if TYPE_CHECKING:
    import xarray as xr


class _Site(NamedTuple):
    values: np.ndarray  # (dataset, draw, *site), with one chain after another
    labels: list[list[Any]]  # along each of the site's own axes


class _Pair(NamedTuple):
    a: np.ndarray  # (dataset, draw, parameter)
    b: np.ndarray
    parameters: list[str]
    datasets: list[Any] | None


def compare(a: Any, b: Any, *, var_names: Sequence[str] | None = None, c2st: bool = True) -> xr.Dataset:
    """Compare the posterior of `a` with that of the reference `b`.

    Args:
        a, b: ArviZ results with the same sites. For many data sets, each is a result of `run_many` or a list
            with one result for each data set.
        var_names: Compare only these sites.
        c2st: Whether to train the classifier, which is nearly all of the cost.

    Returns:
        An `xarray.Dataset` that prints as a table. It holds `mean_gap` = (mean of a - mean of b) / sd of b
        and `sd_ratio` = sd of a / sd of b, over `([dataset], parameter)`, and `c2st` over `([dataset],)`:
        a classifier's held-out accuracy, 0.5 when the posteriors agree. Padding and skipped data sets give
        NaN. Equal constants give a gap of 0 and a ratio of 1.
    """
    from pyro_amortize.diagnostics.comparison_table import Comparison

    pair = _pair(a, b, var_names)
    gap, ratio = _gaps(pair.a, pair.b)
    result = Comparison(
        {"mean_gap": (("dataset", "parameter"), gap), "sd_ratio": (("dataset", "parameter"), ratio)},
        coords={"parameter": pair.parameters},
    )
    if c2st:
        present = ~np.isnan(gap)
        each = zip(pair.a, pair.b, present, strict=True)
        scores = [blocked_c2st(x[:, kept], y[:, kept]) if kept.any() else np.nan for x, y, kept in each]
        result["c2st"] = ("dataset", scores)
    return result.isel(dataset=0) if pair.datasets is None else result.assign_coords(dataset=pair.datasets)


def plot_comparison(
    a: Any,
    b: Any,
    *,
    labels: tuple[str, str] = ("a", "b"),
    var_names: Sequence[str] | None = None,
    names: Sequence[str] | None = None,
    dataset: Any = None,
    axes: Any = None,
) -> np.ndarray:
    """Lay the marginals of `a` (a line) over those of `b` (filled), and return the axes.

    `a`, `b` and `var_names` are as in `compare`. `names` picks parameters or sites, by default the 20 that
    differ most. `dataset` picks one of many by its label, by default the one that differs most.
    """
    pair = _pair(a, b, var_names)
    gap, ratio = _gaps(pair.a, pair.b)
    difference = np.abs(gap) + np.abs(np.log(ratio.clip(1e-300)))
    datasets = pair.datasets or []
    if dataset is not None and dataset not in datasets:
        raise ValueError(f"There is no data set {dataset!r}; the data sets are {datasets}.")
    index = int(np.nan_to_num(difference).max(1).argmax()) if dataset is None else datasets.index(dataset)
    present = np.flatnonzero(~np.isnan(gap[index]))
    chosen = present[choose([pair.parameters[i] for i in present], names, difference[index, present])]
    xlabel = f"value, for data set {datasets[index]}" if datasets else "value"
    hidden = len(present) - len(chosen) if names is None else 0
    axes = panels([pair.parameters[i] for i in chosen], axes, xlabel, "posterior density", hidden)
    for column, ax in zip(chosen, axes, strict=True):
        first, second = pair.a[index, :, column], pair.b[index, :, column]
        edges = _edges(first, second)
        heights = [np.histogram(x, edges)[0] / len(x) / np.diff(edges) for x in (first, second)]
        ax.stairs(heights[0], edges, color="tab:blue", linewidth=1.6, label=labels[0], zorder=2)
        ax.stairs(heights[1], edges, color="tab:orange", fill=True, alpha=0.45, label=labels[1])
        ax.set_yticks([])
    axes[0].set_ylim(top=1.3 * axes[0].get_ylim()[1])  # Room for the legend.
    axes[0].legend(fontsize="small", frameon=False, ncols=2, loc="upper center")
    return axes


def _edges(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    ends = np.array([np.quantile(x, [0.002, 0.998], method="nearest") for x in (first, second)])
    low, high = ends.min(), ends.max()
    if high - low <= 40 and all((x == x.round()).all() for x in (first, second)):
        return np.arange(low - 0.5, high + 1)
    return np.histogram_bin_edges([low, high], 30)


def _gaps(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    # Moments about the first draw, so that a constant's are exact.
    offsets_a, offsets_b = a - a[:, :1], b - b[:, :1]
    gap = (a[:, 0] - b[:, 0]) + offsets_a.mean(1) - offsets_b.mean(1)
    sd_a, sd_b = offsets_a.std(1, ddof=1), offsets_b.std(1, ddof=1)
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(gap == 0, 0.0, gap / sd_b), np.where(sd_a == sd_b, 1.0, sd_a / sd_b)


def _pair(a: Any, b: Any, var_names: Sequence[str] | None) -> _Pair:
    (sites_a, datasets_a), (sites_b, datasets_b) = _read(a, var_names), _read(b, var_names)
    _check_same_sites(list(sites_a), list(sites_b))
    counts = [1 if datasets is None else len(datasets) for datasets in (datasets_a, datasets_b)]
    if counts[0] != counts[1]:
        raise ValueError(f"The results hold different numbers of data sets: {counts[0]} and {counts[1]}.")
    columns_a, columns_b, parameters = [], [], []
    for name, site in sites_a.items():
        values, other = site.values, sites_b[name].values
        if values.shape[2:] != other.shape[2:]:
            raise ValueError(f"Site {name!r} has different shapes: {values.shape[2:]} and {other.shape[2:]}.")
        for axis, (wanted, given) in enumerate(zip(site.labels, sites_b[name].labels, strict=True), start=2):
            other = _reorder(other, axis, given, wanted)
        other = _reorder(other, 0, datasets_b or [], datasets_a or [])
        values, other = _share_padding(values, other), _share_padding(other, values)
        padding = np.isnan(values).all(1)
        for draws in (values, other):
            if draws.shape[1] < MIN_DRAWS:
                raise ValueError(f"A comparison needs at least {MIN_DRAWS} draws, but got {draws.shape[1]}.")
            if np.isinf(draws).any() or (np.isnan(draws) != padding[:, None]).any():
                raise ValueError(f"Site {name!r} has NaN or infinite draws, or sizes that differ.")
        columns_a.append(values.reshape(*values.shape[:2], -1))
        columns_b.append(other.reshape(*other.shape[:2], -1))
        for index in itertools.product(*site.labels):
            parameters.append(f"{name}[{', '.join(map(str, index))}]" if index else name)
    datasets = datasets_b if datasets_a is None else datasets_a
    return _Pair(np.concatenate(columns_a, -1), np.concatenate(columns_b, -1), parameters, datasets)


def _share_padding(values: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Integers that `run_many` padded with -1 meet NaN in a list of results."""
    is_padding = (values == -1).all(1, keepdims=True) & np.isnan(other).all(1, keepdims=True)
    return np.where(is_padding, np.nan, values)


def _reorder(values: np.ndarray, axis: int, given: list[Any], wanted: list[Any]) -> np.ndarray:
    """Match by label where both have the same labels, else by position."""
    position = {label: index for index, label in enumerate(given)}
    if given == wanted or len(position) != len(wanted) or set(position) != set(wanted):
        return values
    return values.take([position[label] for label in wanted], axis)


def _check_same_sites(first: list[str], second: list[str]) -> None:
    if set(first) != set(second):
        raise ValueError(
            f"The results have different sites: {sorted(first)} and {sorted(second)}. "
            "Name those to compare in var_names."
        )


def _read(result: Any, var_names: Sequence[str] | None) -> tuple[dict[str, _Site], list[Any] | None]:
    if isinstance(result, list | tuple):
        return _read_each(result, var_names)
    group = read_group(result, "posterior")
    names = [str(name) for name in group.data_vars]
    if var_names is not None:
        wanted = [var_names] if isinstance(var_names, str) else list(var_names)
        if not wanted or set(wanted) - set(names):
            raise ValueError(f"var_names is {wanted}, but a result has the sites {names}.")
        names = wanted
    datasets = group["dataset"].values.tolist() if "dataset" in group.dims else None
    sites = {}
    for name in names:
        site = group[name] if datasets is not None else group[name].expand_dims("dataset")
        site = site.transpose("dataset", "chain", "draw", ...)
        values = site.values.astype(float).reshape(len(site), site.shape[1] * site.shape[2], *site.shape[3:])
        sites[name] = _Site(values, [site[dim].values.tolist() for dim in site.dims[3:]])
    return sites, datasets


def _read_each(results: Sequence[Any], var_names: Sequence[str] | None) -> tuple[dict[str, _Site], list[Any]]:
    each = [_read(result, var_names) for result in results]
    if not each or any(datasets is not None for _, datasets in each):
        raise ValueError("A list must hold one result for each data set, and no result of run_many.")
    for sites, _ in each:
        _check_same_sites(list(each[0][0]), list(sites))
    stacked = {}
    for name in each[0][0]:
        parts = [sites[name] for sites, _ in each]
        draws = min(part.values.shape[1] for part in parts)
        labels = [max(axis, key=len) for axis in zip(*(part.labels for part in parts), strict=True)]
        values = []
        for part in parts:
            value = part.values[0, :draws]
            for axis, (given, wanted) in enumerate(zip(part.labels, labels, strict=True), start=1):
                value = _reorder(value, axis, given, wanted)
            values.append(value)
        stacked[name] = _Site(stack_padded(values, 0), labels)
    return stacked, list(range(len(each)))
