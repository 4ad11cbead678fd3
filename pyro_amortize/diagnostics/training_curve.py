"""The loss over the course of training."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from pyro_amortize.diagnostics.panels import single_axes

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def plot_training(guide: Any, ax: Axes | None = None) -> Axes:
    """Plot the training and validation losses in `guide.history`, one colour a stage, and return the axes."""
    if guide is None:
        raise ValueError("No guide has been trained, since none was needed. Fit a pa.FlowGuide(model) first.")
    history = list(guide.history)
    if not history:
        raise ValueError("The guide has no training history: it has not been fitted, or it has no network.")
    ax = single_axes(ax)
    settled = []
    for index, stage in enumerate(dict.fromkeys(record.stage for record in history)):
        rows = np.array([(r.step, r.loss, r.validation_loss) for r in history if r.stage == stage], float)
        for column, kind, style, alpha in ((1, "training", "-", 0.4), (2, "validation", ".-", 1.0)):
            steps, losses = rows[np.isfinite(rows[:, column])][:, [0, column]].T
            if len(steps):
                ax.plot(steps, losses, style, color=f"C{index}", alpha=alpha, label=f"{stage}: {kind}")
                settled += losses[len(losses) // 10 :].tolist()
    # The first losses can be so large that the rest would look flat.
    if settled and (span := max(settled) - min(settled)) > 0:
        ax.set_ylim(min(settled) - 0.1 * span, min(ax.get_ylim()[1], max(settled) + span))
    ax.set(xlabel="step", ylabel="loss")
    ax.legend(fontsize="small")
    return ax
