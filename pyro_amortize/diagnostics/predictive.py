"""Predictive checks of the user's own statistics."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from pyro_amortize.diagnostics.panels import ALARM, choose, panels
from pyro_amortize.diagnostics.reports import Report, first_few
from pyro_amortize.results import read_group
from pyro_amortize.results.building import WHOLE

_MIN_DRAWS = 50
_TAIL = 0.025
_OPTIONS = {"posterior_predictive": "posterior_predictive", "prior_predictive": "prior"}


class PredictiveReport(Report):
    """What `tail_probabilities` found.

    `table` has a row for each statistic, site and data set: the `observed` value, the central 95% of the
    replicates, `p_lower` = P(replicate <= observed) and `p_upper` = P(replicate >= observed).
    """

    def __init__(self, values: Mapping[str, tuple[float, np.ndarray]], group: str) -> None:
        import pandas as pd

        self._values, self._group = dict(values), group.replace("_", " ")
        rows = [
            {
                "observed": observed,
                "2.5%": np.quantile(replicates, _TAIL, method="nearest"),
                "97.5%": np.quantile(replicates, 1 - _TAIL, method="nearest"),
                "p_lower": np.mean(replicates <= observed),
                "p_upper": np.mean(replicates >= observed),
            }
            for observed, replicates in values.values()
        ]
        self.table = pd.DataFrame(rows, index=list(values))
        self._tails = self.table[["p_lower", "p_upper"]].min(axis=1)

    @property
    def sentence(self) -> str:
        extreme = list(self._tails[self._tails < _TAIL].sort_values().index)
        where = f"the central 95% of the {self._group} distribution"
        if not extreme:
            return f"Every observed statistic lies inside {where}."
        return f"Outside {where}, {len(extreme)} of {len(self.table)} statistics: {first_few(extreme)}."

    def plot(self, names: Sequence[str] | None = None, axes: Any = None) -> np.ndarray:
        """Each observed statistic (a line) among its replicates; by default the 20 most extreme."""
        available = list(self._values)
        chosen = [available[index] for index in choose(available, names, -self._tails.to_numpy())]
        hidden = len(available) - len(chosen) if names is None else 0
        axes = panels(chosen, axes, "statistic (line: observed)", "replicates", hidden)
        for name, ax in zip(chosen, axes, strict=True):
            observed, replicates = self._values[name]
            ax.hist(replicates[np.isfinite(replicates)], 30, color="0.7")
            ax.axvline(observed, color=ALARM if self._tails[name] < _TAIL else "black")
        return axes


def tail_probabilities(
    result: Any,
    statistics: Mapping[str, Callable[[np.ndarray], Any]],
    *,
    var_names: Sequence[str] | None = None,
    group: str = "posterior_predictive",
) -> PredictiveReport:
    """Place statistics of the observed data among those of its replicates (Gelman, Meng and Stern 1996).

    Args:
        result: An ArviZ result with `observed_data` and `group`.
        statistics: `{name: f}`, where f maps one site's array, of one data set and unpadded, to a number.
        var_names: The observed sites to check; by default all that have replicates.
        group: `"posterior_predictive"` or `"prior_predictive"`.

    Posterior tail probabilities use the data twice, so they gather near 0.5: a small one is evidence of
    misfit, but a moderate one is weak evidence of fit.
    """
    if group not in _OPTIONS:
        raise ValueError(f"group must be one of {list(_OPTIONS)}, but got {group!r}.")
    if not statistics:
        raise ValueError("Give at least one statistic, such as {'max': np.max}.")
    data = read_group(result, "observed_data")
    if group not in list(result):
        raise ValueError(f"The result has no {group!r} group; call to_arviz({_OPTIONS[group]}=True).")
    predictive = read_group(result, group)
    shared = [str(site) for site in data.data_vars if site in predictive.data_vars]
    sites = shared if var_names is None else [var_names] if isinstance(var_names, str) else list(var_names)
    if not sites or set(sites) - set(shared):
        raise ValueError(f"Cannot check {sites}: the sites that have both data and replicates are {shared}.")
    values, uncut = {}, read_group(result, "constant_data") if "constant_data" in list(result) else {}
    for site in sites:
        for suffix, observed, replicates in _datasets(site, data[site], predictive[site]):
            if site + WHOLE in uncut:
                observed, replicates = _with_gaps(uncut[site + WHOLE].values, observed, replicates)
            for name, statistic in statistics.items():
                label = f"{name}({site}){suffix}"
                found = np.array([statistic(array) for array in (observed, *replicates)], float)
                if found.size != len(found):
                    raise ValueError(f"{label} must be one number, but has shape {found.shape[1:]}.")
                if np.isnan(found).any():
                    raise ValueError(f"{label} is NaN. For missing data, use a statistic like np.nanmean.")
                values[label] = (found[0].item(), found[1:].ravel())
    return PredictiveReport(values, group)


def _datasets(site: str, data: Any, predictive: Any) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Each data set's label, its observed array, and its replicates along a leading axis."""
    values = predictive.transpose("chain", "draw", ...).values
    replicates = values.reshape(-1, *values.shape[2:])
    if replicates.shape[1:] != data.shape:
        raise ValueError(f"Replicates of {site!r} have shape {values.shape[2:]}, but its data {data.shape}.")
    if len(replicates) < _MIN_DRAWS:
        raise ValueError(f"Tail probabilities need at least {_MIN_DRAWS} draws, but got {len(replicates)}.")
    if "dataset" not in data.dims:
        yield "", *_with_same_gaps(data.values, replicates)
        return
    for index, label in enumerate(data["dataset"].values):
        yield f"[{label}]", *_with_same_gaps(*_unpadded(data.values[index], replicates[:, index]))


def _with_gaps(
    whole: np.ndarray, present: np.ndarray, replicates: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """A masked site and its replicates in their shape in the model, with NaN where it is masked."""
    spread = np.full((len(replicates), *whole.shape), np.nan, whole.dtype)
    spread[:, ~np.isnan(whole)] = replicates[:, ~np.isnan(present)]
    return whole, spread


def _unpadded(observed: np.ndarray, replicates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Cut off the ends that are padding in the data and in every replicate; -1 alone may be a real value."""
    filled = ~(_looks_padded(observed) & _looks_padded(replicates).all(0))
    if filled.all():
        return observed, replicates
    box = tuple(slice(index.max(initial=-1) + 1) for index in np.nonzero(np.atleast_1d(filled)))
    return np.atleast_1d(observed)[box], replicates.reshape(-1, *filled.shape or (1,))[:, *box]


def _looks_padded(values: np.ndarray) -> np.ndarray:
    return np.isnan(values) if values.dtype.kind == "f" else values == -1


def _with_same_gaps(observed: np.ndarray, replicates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """What is missing in the data must be missing in the replicates, or their statistics would differ."""
    missing = np.isnan(observed)
    return observed, np.where(missing, np.nan, replicates) if missing.any() else replicates
