"""Could the model have produced these data sets?"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from pyro_amortize.diagnostics import hooks
from pyro_amortize.diagnostics.panels import ALARM, single_axes
from pyro_amortize.diagnostics.reports import Report, check_level, compress, nonzero
from pyro_amortize.randomness import draw_seed, generator
from pyro_amortize.run.amortized import Amortized, last_run

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_DATASETS = 2000  # on each side; the kernel matrix is quadratic in it
_MIN_SIMULATIONS = 50


class MMDReport(Report):
    """What `mmd_test` found: `mmd`, its `p_value`, and whether the batch `passed` at `level`."""

    def __init__(self, null: np.ndarray, mmd: float, datasets: int, simulations: int, level: float) -> None:
        import pandas as pd

        self.mmd, self.level = mmd, level
        self.p_value = float((1 + (null >= mmd * (1 - 1e-6)).sum()) / (1 + len(null)))
        self.passed = self.p_value > level
        self._null, self._datasets = null, datasets
        row = {"datasets": datasets, "simulations": simulations, "mmd": mmd, "p_value": self.p_value}
        self.table = pd.DataFrame([{**row, "passed": self.passed}], index=["summaries"])

    @property
    def sentence(self) -> str:
        subject = "The data set is" if self._datasets == 1 else f"The {self._datasets} data sets are"
        test = f"(MMD test: p = {self.p_value:.3g}, at the {100 * self.level:g}% level)"
        if self.passed:
            return f"{subject} consistent with the model's simulations {test}."
        return f"{subject} UNLIKE the model's simulations {test}. Check the prior and the likelihood."

    def plot(self, ax: Axes | None = None) -> Axes:
        """The observed MMD among those of batches that do come from the same distribution."""
        ax = single_axes(ax)
        ax.hist(self._null, 40, color="0.7", label="permuted batches")
        ax.axvline(self.mmd, color=ALARM, label=f"observed (p = {self.p_value:.3g})")
        ax.set(xlabel="maximum mean discrepancy", ylabel="batches")
        ax.legend()
        return ax


def mmd_test(
    amortized: Any, *, level: float = 0.05, num_permutations: int = 999, seed: int | None = None
) -> MMDReport:
    """Test whether the data sets of the last run, as a batch, come from the model's prior predictive.

    MMD^2 = mean k(x, x') + mean k(y, y') - 2 mean k(x, y), between their summaries and those of held-out
    simulations (Gretton et al. 2012; Schmitt et al. 2023, "Detecting model misspecification"). The kernel
    averages Gaussians of 1/2, 1 and 2 times the median distance. The p-value is by permutation, so it holds
    for any number of independent data sets. Of more than 2,000, a random 2,000 are used.
    """
    from scipy.spatial.distance import pdist, squareform

    check_level(level)
    if (num_permutations + 1) * level < 1:
        raise ValueError(f"num_permutations={num_permutations} is too few to reach the level {level}.")
    sides, rng = _summaries(amortized), np.random.default_rng(draw_seed(generator(seed)))
    observed, simulated = (rng.permutation(side)[:_MAX_DATASETS] for side in sides)
    squares = pdist(compress(np.concatenate([observed, simulated])), "sqeuclidean")
    squares /= np.median(squares[squares > 0]) if squares.any() else 1.0
    # The kernel minus one has the same MMD, since the weights sum to zero, and a zero diagonal.
    kernel = squareform(sum(np.expm1(-squares / (2 * width**2)) for width in (0.5, 1, 2)) / 3)
    signs = np.repeat([1 / len(observed), -1 / len(simulated)], [len(observed), len(simulated)])
    weights = np.vstack([signs, rng.permuted(np.tile(signs, (num_permutations, 1)), axis=1)])
    mmd = np.sqrt(((weights @ kernel) * weights).sum(1).clip(0))
    return MMDReport(mmd[1:], float(mmd[0]), len(observed), len(simulated), level)


def plot_summaries(amortized: Any, ax: Axes | None = None) -> Axes:
    """Plot the last run's data sets among simulated ones, and return the axes.

    Across is the simulations' first principal component. Up is the Mahalanobis distance from their centre,
    so that a departure in any direction shows.
    """
    observed, simulated = _summaries(amortized)
    points = compress(np.concatenate([observed, simulated]))
    known = points[len(observed) :]
    points = (points - known.mean(0)) / nonzero(known.std(0))
    variances, directions = np.linalg.eigh(np.atleast_2d(np.cov(points[len(observed) :].T)))
    components = points @ directions / np.sqrt(variances + 1e-3)
    xy = np.column_stack([components[:, -1], np.linalg.norm(components, axis=1)])
    ours, theirs = xy[: len(observed)], xy[len(observed) :]
    ax = single_axes(ax)
    ax.scatter(theirs[:, 0], theirs[:, 1], s=6, color="0.7", label="simulated")
    ax.scatter(ours[:, 0], ours[:, 1], s=40 if len(ours) < 20 else 8, color=ALARM, label="observed")
    limit = np.quantile(theirs[:, 1], 0.99)
    ax.axhline(limit, color="0.3", linestyle=":", label="99% of simulations")
    if ours[:, 1].max() > 5 * limit > 0:
        ax.set_yscale("symlog", linthresh=limit)
    ax.set(
        xlabel="first principal component of the summaries", ylabel="distance from the simulations' centre"
    )
    ax.legend(fontsize="small")
    return ax


def _summaries(amortized: Any) -> tuple[np.ndarray, np.ndarray]:
    if isinstance(amortized, Amortized):
        _require_summaries(amortized)
    observed, simulated = (side.detach().cpu().double().numpy() for side in hooks.summaries(amortized))
    if not len(observed) or len(simulated) < _MIN_SIMULATIONS:
        raise ValueError(
            f"This needs a data set and at least {_MIN_SIMULATIONS} simulations, "
            f"but has {len(observed)} and {len(simulated)}."
        )
    for name, side in (("observed", observed), ("simulated", simulated)):
        if len(bad := np.flatnonzero(~np.isfinite(side).all(1))):
            raise ValueError(f"The summary of {name} data set {bad[0]} has NaN or infinite values.")
    return observed, simulated


def _require_summaries(amortized: Amortized) -> None:
    run = last_run(amortized)
    if run.statistics is not None:
        raise ValueError("This needs the data sets' summaries, which keep_draws=False and store= drop.")
    if not run.summaries.numel():
        raise ValueError(
            "This compares a guide's summaries of the data with those of its simulations, and the last run "
            "was not all answered by a guide. Run pa.Amortized(pa.FlowGuide(model)), or check the model "
            "with tail_probabilities, which needs no guide."
        )
