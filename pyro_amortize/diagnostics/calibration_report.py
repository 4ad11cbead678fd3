"""The verdict, tables and plots of a calibration."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from pyro_amortize.diagnostics.panels import ALARM, BAND, MAIN, choose, panels, single_axes
from pyro_amortize.diagnostics.reports import Report, first_few, nonzero
from pyro_amortize.diagnostics.uniformity import (
    GRID,
    Uniformity,
    assess_uniformity,
    ecdf_counts,
    simultaneous_band,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_RANK_TESTS = 3


class Estimates(NamedTuple):
    """The truth and the posterior's moments, each `(datasets, parameters)`."""

    truth: np.ndarray
    mean: np.ndarray
    sd: np.ndarray

    @property
    def prior_sd(self) -> np.ndarray:
        return (self.truth - self.truth[0]).std(0)

    @property
    def z_score(self) -> np.ndarray:
        """(mean - truth) / sd. Where all draws agree, the prior's sd stands in."""
        return (self.mean - self.truth) / np.where(self.sd > 0, self.sd, nonzero(self.prior_sd))

    @property
    def contraction(self) -> np.ndarray:
        """1 - posterior variance / prior variance (Schad, Betancourt and Vasishth 2021); 0 for a constant."""
        return np.where(self.prior_sd > 0, 1 - (self.sd / nonzero(self.prior_sd)) ** 2, 0.0)


class CalibrationReport(Report):
    """What `calibrate` found.

    Half of `level` is shared evenly by the parameters and half by the other rows, and each row's share by its
    tests. By Bonferroni's inequality a right posterior then fails with chance at most `level`.

    Plots take `names` (rows or whole sites; by default the 20 worst) and Matplotlib axes, and return axes.

    Attributes:
        passed: Whether every row passed.
        table: For each quantity: the mean rank, the coverage of central 50% and 90% intervals, a p-value
            that is already adjusted for all the tests, and the finding.
        recovery: For each parameter, how much the data tell about it. These figures are not tests.
        ranks: For each quantity, the truth's fractional rank in each data set.
        level: The false-alarm rate of `passed`.
    """

    def __init__(
        self,
        ranks: Mapping[str, np.ndarray],
        own_p_values: Mapping[str, float],
        estimates: Estimates,
        num_draws: int,
        level: float,
    ) -> None:
        import pandas as pd

        self.ranks, self.level = dict(ranks), level
        self._estimates, self._num_draws = estimates, num_draws
        count = estimates.truth.shape[1]
        self._parameters = list(ranks)[:count]
        # The share of `level` for one rank test. A row with a test of its own gives that half of the row's.
        self._own_p_values = own_p_values
        self._shares = {
            name: 0.5
            / (count if index < count else len(ranks) - count)
            / _RANK_TESTS
            / (1 + (name in own_p_values))
            for index, name in enumerate(ranks)
        }
        rows = [self._row(name, is_parameter=index < count) for index, name in enumerate(ranks)]
        self.table = pd.DataFrame(rows, index=list(ranks))
        self.passed = bool(self.table["passed"].all())
        truth, mean = (values - values[0] for values in estimates[:2])
        covariance = ((truth - truth.mean(0)) * (mean - mean.mean(0))).mean(0)
        recovery = {
            "correlation": covariance / nonzero(truth.std(0) * mean.std(0)),
            "rmse": np.sqrt(np.square(estimates.mean - estimates.truth).mean(0)),
            "z_mean": estimates.z_score.mean(0),
            "z_sd": estimates.z_score.std(0),
            "contraction": np.median(estimates.contraction, 0),
        }
        self.recovery = pd.DataFrame(recovery, index=self._parameters)

    def _row(self, name: str, is_parameter: bool) -> dict[str, Any]:
        ranks = self.ranks[name]
        tests = assess_uniformity(ranks)
        own = self._own_p_values.get(name, np.inf) / _RANK_TESTS
        least = min(tests.p_location, tests.p_width, tests.p_shape, own)
        p_value = min(1.0, least / self._shares[name])
        passed = p_value > self.level
        return {
            "mean_rank": ranks.mean(),
            "coverage_50": _coverage(ranks, 0.5),
            "coverage_90": _coverage(ranks, 0.9),
            "p_value": p_value,
            "passed": passed,
            "finding": "" if passed else _finding(tests, self.level * self._shares[name], is_parameter),
        }

    @property
    def sentence(self) -> str:
        setting = (
            f"on {len(self._estimates.truth)} simulated data sets with {self._num_draws} draws each, "
            f"at a false-alarm rate of {100 * self.level:g}% over all tests"
        )
        if self.passed:
            return f"Calibration passed {setting}. This does not show that the model suits your data."
        failed = self.table[~self.table["passed"]].sort_values("p_value")
        findings = [f"{name} ({finding})" for name, finding in failed["finding"].items()]
        return f"Calibration FAILED {setting}: {first_few(findings)}."

    def plot_ranks(self, names: Sequence[str] | None = None, axes: Any = None) -> np.ndarray:
        """Rank histograms, over a band that holds 99% of each bar when the posterior is right."""
        from scipy import stats

        chosen, axes = self._panels(list(self.ranks), names, axes, "rank of the truth", "data sets")
        for name, ax in zip(chosen, axes, strict=True):
            count = len(self.ranks[name])
            bins = int(np.clip(count // 25, 5, 20))
            ax.axhspan(*stats.binom.interval(0.99, count, 1 / bins), color=BAND)
            ax.hist(self.ranks[name], bins, range=(0, 1), color=self._colour(name), alpha=0.7)
            ax.set_xlim(0, 1)
        return axes

    def plot_ecdf(self, names: Sequence[str] | None = None, axes: Any = None) -> np.ndarray:
        """The ranks' ECDF minus the uniform's, in simultaneous bands. A line that leaves its band fails."""
        chosen, axes = self._panels(list(self.ranks), names, axes, "rank of the truth", "ECDF difference")
        for name, ax in zip(chosen, axes, strict=True):
            count = len(self.ranks[name])
            lower, upper = simultaneous_band(count, self.level * self._shares[name])
            ax.fill_between(GRID, lower / count - GRID, upper / count - GRID, color=BAND)
            ax.plot(GRID, ecdf_counts(self.ranks[name]) / count - GRID, color=self._colour(name))
        return axes

    def plot_coverage(self, ax: Axes | None = None) -> Axes:
        """How often each parameter's central intervals hold the truth. The eight worst are named."""
        from scipy import stats

        ax, count = single_axes(ax), len(self._estimates.truth)
        lower, upper = stats.binom.interval(0.99, count, GRID)
        ax.fill_between(GRID, lower / count, upper / count, color=BAND, label="99% pointwise band")
        curves = {name: np.array([_coverage(self.ranks[name], p) for p in GRID]) for name in self._parameters}
        named = sorted(curves, key=lambda name: -np.abs(curves[name] - GRID).max())[:8]
        for name, curve in curves.items():
            if name in named:
                ax.plot(GRID, curve, label=name, zorder=3)
            else:
                ax.plot(GRID, curve, color="0.6", linewidth=0.5)
        ax.set(xlabel="probability of the central interval", ylabel="share that holds the truth")
        ax.legend(fontsize="small")
        return ax

    def plot_recovery(self, names: Sequence[str] | None = None, axes: Any = None) -> np.ndarray:
        """The posterior mean, with one sd either side, against the truth."""
        chosen, axes = self._panels(self._parameters, names, axes, "truth", "posterior mean ± sd")
        for name, ax in zip(chosen, axes, strict=True):
            truth, mean, sd = (values[:, self._parameters.index(name)] for values in self._estimates)
            ax.errorbar(truth, mean, sd, fmt=".", ms=3, elinewidth=0.4, alpha=0.4, color=self._colour(name))
            ax.axline((truth[0], truth[0]), slope=1, color="black", linewidth=0.8)
            if margin := 0.15 * np.ptp(truth):  # one wild estimate must not flatten the rest
                ax.set_ylim(truth.min() - margin, truth.max() + margin)
        return axes

    def plot_contraction(self, names: Sequence[str] | None = None, axes: Any = None) -> np.ndarray:
        """The z-score against the contraction. Well-identified, unbiased fits lie at the middle right."""
        chosen, axes = self._panels(self._parameters, names, axes, "posterior contraction", "z-score")
        contraction, z_score = self._estimates.contraction, self._estimates.z_score
        for name, ax in zip(chosen, axes, strict=True):
            column = self._parameters.index(name)
            ax.axhspan(-2, 2, color=BAND)
            ax.plot(contraction[:, column], z_score[:, column], ".", ms=3, alpha=0.5, c=self._colour(name))
            ax.set_xlim(min(0, np.quantile(contraction[:, column], 0.02)) - 0.05, 1.05)
        return axes

    def _panels(
        self, available: list[str], names: Sequence[str] | None, axes: Any, xlabel: str, ylabel: str
    ) -> tuple[list[str], np.ndarray]:
        rows = self.table.loc[available]
        # Most adjusted p-values are 1, so the ranks' own departure breaks the ties.
        departure = (rows["mean_rank"] - 0.5).abs() + (rows["coverage_50"] - 0.5).abs()
        urgency = departure - np.log(rows["p_value"].clip(lower=1e-300))
        chosen = [available[index] for index in choose(available, names, urgency.to_numpy())]
        hidden = len(available) - len(chosen) if names is None else 0
        return chosen, panels(chosen, axes, xlabel, ylabel, hidden)

    def _colour(self, name: str) -> str:
        return MAIN if self.table.loc[name, "passed"] else ALARM


def _coverage(ranks: np.ndarray, probability: float) -> float:
    return float(np.mean(np.abs(2 * ranks - 1) < probability))


def _finding(tests: Uniformity, threshold: float, is_parameter: bool) -> str:
    if not is_parameter:
        return "truth unlike the draws"
    findings = []
    if tests.p_location <= threshold:
        findings.append("too low" if tests.location > 0 else "too high")
    if tests.p_width <= threshold:
        findings.append("too narrow" if tests.width > 0 else "too wide")
    return " and ".join(findings) or "wrong shape"
