"""Axes for the plots: the caller's, or a new grid that stays readable."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_PANELS = 20
MAIN, ALARM, BAND = "tab:blue", "tab:red", "0.85"


def single_axes(ax: Axes | None) -> Axes:
    import matplotlib.pyplot as plt

    return plt.subplots(figsize=(6.4, 4.2), layout="constrained")[1] if ax is None else ax


def choose(available: Sequence[str], names: Sequence[str] | None, urgency: np.ndarray) -> list[int]:
    """Index the given names, where a site stands for all its elements; by default, the most urgent."""
    if names is None:
        return sorted(np.argsort(-urgency, kind="stable")[:MAX_PANELS].tolist())
    chosen = []
    for name in [names] if isinstance(names, str) else names:
        found = [i for i, label in enumerate(available) if label == name or label.startswith(f"{name}[")]
        if not found:
            raise ValueError(f"There is no {name!r} to plot; the names are {list(available)}.")
        chosen += found
    return chosen


def panels(titles: Sequence[str], axes: Any, xlabel: str, ylabel: str, hidden: int = 0) -> np.ndarray:
    """Return a flat array with one titled axes for each title."""
    import matplotlib.pyplot as plt

    count = len(titles)
    if not count:
        raise ValueError("There is nothing to plot.")
    if axes is None:
        columns = min(count, max(3, math.ceil(math.sqrt(count))))
        rows = math.ceil(count / columns)
        size = (2.6 * columns + 0.6, 2.0 * rows + 0.6)
        figure = plt.figure(figsize=size, layout="constrained")
        flat = np.array([figure.add_subplot(rows, columns, i + 1) for i in range(count)])
        figure.supxlabel(xlabel, fontsize="medium")
        figure.supylabel(ylabel, fontsize="medium")
        if hidden:
            figure.suptitle(
                f"The worst {count} of {count + hidden}; names= chooses others", fontsize="medium"
            )
    else:
        flat = np.ravel(axes)[:count]
        if len(flat) < count:
            raise ValueError(f"The plot needs {count} axes, but got {len(flat)}.")
        for ax in flat:
            ax.set(xlabel=xlabel, ylabel=ylabel)
    for ax, title in zip(flat, titles, strict=True):
        ax.set_title(title, fontsize="medium")
        ax.tick_params(labelsize="small")
    return flat
