"""Ranks, and three tests of whether they are uniform."""

from typing import NamedTuple

import numpy as np

GRID = np.linspace(0, 1, 21)
"""Where the ECDF is tested. It stops at 5% and 95% because repeated draws distort the outermost ranks."""


class Uniformity(NamedTuple):
    """Two-sided p-values, and the direction of the first two departures as z-scores."""

    p_location: float
    p_width: float
    p_shape: float
    location: float
    width: float


def fractional_ranks(below: np.ndarray, ties: np.ndarray, draws: int, rng: np.random.Generator) -> np.ndarray:
    """u = (below + V (ties + 1)) / (draws + 1), with V uniform, which breaks ties at random.

    If the truth is exchangeable with the draws, u is exactly uniform on (0, 1).
    """
    return (below + rng.random(below.shape) * (ties + 1)) / (draws + 1)


def rank_first(values: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The fractional rank of `values[:, 0]` among the rest of axis 1."""
    truth, draws = values[:, :1], values[:, 1:]
    return fractional_ranks((draws < truth).sum(1), (draws == truth).sum(1), draws.shape[1], rng)


def assess_uniformity(ranks: np.ndarray) -> Uniformity:
    """Test the mean of u, the mean of |2u - 1|, and the ECDF of u.

    Both means are of uniforms, whose far tails are lighter than the normal's that is used for them.
    The ECDF's statistic is its least pointwise binomial p-value, and its p-value is exact
    (Säilynoja, Bürkner and Vehtari 2022, "Graphical test for discrete uniformity").
    """
    from scipy import stats

    count = len(ranks)
    location, width = (np.sqrt(12 * count) * (u.mean() - 0.5) for u in (ranks, np.abs(2 * ranks - 1)))
    inner, below = GRID[1:-1], ecdf_counts(ranks)[1:-1]
    tails = np.minimum(stats.binom.cdf(below, count, inner), stats.binom.sf(below - 1, count, inner))
    least = 2 * float(tails.min())
    # The union bound takes over where one minus a probability would be lost to rounding.
    p_shape = least * len(inner) if least < 1e-10 else _chance_of_leaving(count, least * (1 + 1e-9))
    p_location, p_width = 2 * stats.norm.sf(np.abs([location, width]))
    return Uniformity(float(p_location), float(p_width), p_shape, location, width)


def ecdf_counts(ranks: np.ndarray) -> np.ndarray:
    return np.searchsorted(np.sort(ranks), GRID, side="right")


def simultaneous_band(count: int, level: float) -> tuple[np.ndarray, np.ndarray]:
    """Least and most counts on `GRID`, which uniform ranks leave anywhere with chance at most `level`."""
    safe, unsafe = level / len(GRID), 2 * level
    for _ in range(20):
        middle = np.sqrt(safe * unsafe)
        safe, unsafe = (middle, unsafe) if _chance_of_leaving(count, middle) <= level else (safe, middle)
    return _pointwise_band(count, safe)


def _pointwise_band(count: int, level: float) -> tuple[np.ndarray, np.ndarray]:
    from scipy import stats

    lower = np.r_[0, stats.binom.ppf(level / 2, count, GRID[1:-1]), count].astype(int)
    return lower, count - lower[::-1]


def _chance_of_leaving(count: int, pointwise_level: float) -> float:
    """Bin counts are independent Poissons given their total, so paths that stay inside are convolutions."""
    from scipy import stats

    if pointwise_level >= 1:
        return 1.0
    lower, upper = _pointwise_band(count, pointwise_level)
    step = stats.poisson.pmf(np.arange((upper[1:] - lower[:-1]).max() + 1), count / (len(GRID) - 1))
    inside = np.ones(1)
    for start, least, most in zip(lower[:-1], lower[1:], upper[1:], strict=True):
        inside = np.convolve(inside, step)[least - start : most - start + 1]
    return float(np.clip(1 - inside.sum() / stats.poisson.pmf(count, count), 0, 1))
