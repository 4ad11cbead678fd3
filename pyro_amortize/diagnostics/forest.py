"""The posteriors of many data sets, one above the other."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from pyro_amortize.criteria import CRITERIA
from pyro_amortize.diagnostics.panels import ALARM, MAIN, choose
from pyro_amortize.results.run import as_coordinate
from pyro_amortize.run.amortized import Amortized


def plot_forest(
    amortized: Amortized,
    names: Sequence[str] | None = None,
    *,
    prob: float = 0.9,
    sort: bool = True,
    max_datasets: int = 500,
    axes: Any = None,
) -> np.ndarray:
    """Plot each data set's posterior mean and central interval after `run_many`, and return the axes.

    Failed data sets are red, atypical ones are orange, and skipped ones are left out.

    Args:
        amortized: The result of `run_many`. It need not have kept its draws.
        names: Parameters or whole sites, one panel each. By default, the first four parameters.
        prob: The intervals' probability.
        sort: Whether to order the data sets by the first panel's mean, or as they were given.
        max_datasets: Of more, this many are shown, evenly spaced in that order.
        axes: One for each panel, if not those of a new figure.
    """
    import matplotlib.pyplot as plt

    table = amortized.table(prob)
    if "dataset" not in table.index.names:
        raise ValueError("A forest plot shows many data sets. Call run_many first.")
    table = table[table["verdict"] != "error"]
    (labels, parameters), (rows, columns) = table.index.levels, table.index.codes
    chosen = range(min(4, len(parameters))) if names is None else choose(list(parameters), names, np.ones(0))
    panels = [table[columns == column].set_axis(rows[columns == column]) for column in chosen]
    order = pd.unique(rows)
    if sort:
        order = panels[0]["mean"].reindex(order).sort_values(ascending=False, kind="stable").index.to_numpy()
    count = len(order)
    order = order[np.linspace(0, count - 1, min(count, max_datasets)).round().astype(int)]
    is_named = len(order) <= 60
    if axes is None:
        size = (2.8 * len(panels) + 1.5, 1.4 + 0.16 * len(order) if is_named else 7.5)
        axes = plt.subplots(1, len(panels), figsize=size, sharey=True, layout="constrained")[1]
    if len(axes := np.ravel(axes)[: len(panels)]) < len(panels):
        raise ValueError(f"The plot needs {len(panels)} axes, but got {len(axes)}.")
    for column, panel, ax in zip(chosen, panels, axes, strict=True):
        _draw(ax, panel.reindex(order).reset_index(drop=True), is_named)
        ax.set(title=parameters[column], xlabel=f"mean and {100 * prob:g}% interval")
        ax.set(ylim=(len(order) - 0.5, -0.5), yticks=[])
    if is_named:
        axes[0].set_yticks(range(len(order)), as_coordinate(list(labels[order])), fontsize="small")
    else:
        axes[0].set_ylabel(f"{len(order):,} of " * (len(order) < count) + f"{count:,} data sets")
    if axes[0].get_legend_handles_labels()[0]:
        axes[0].legend(fontsize="small", loc="lower right")
    return axes


def _draw(ax: Any, panel: pd.DataFrame, is_named: bool) -> None:
    failed = panel["verdict"] == "fail"
    atypical = ~failed & (panel["outlier_p"] < CRITERIA.suspect_outlier_p)
    kinds = [
        (~failed & ~atypical, MAIN, None),
        (atypical, "tab:orange", "atypical"),
        (failed, ALARM, "failed"),
    ]
    for members, colour, label in kinds:
        if len(shown := panel[members]):
            is_bold = is_named or label is not None
            style = {"linewidth": 1.4, "alpha": 0.8} if is_bold else {"linewidth": 0.6, "alpha": 0.4}
            ax.hlines(shown.index, shown["lower"], shown["upper"], color=colour, **style)
            ax.plot(shown["mean"], shown.index, "o", color=colour, ms=3.5 if is_bold else 1.5, label=label)
