"""A common scale for columns of any size and tail."""

import numpy as np


def compress(values: np.ndarray) -> np.ndarray:
    """Map each column (the last axis) to asinh((x - median) / spread), with a spread from the quartiles."""
    rows = values.reshape(-1, values.shape[-1])
    rows = rows[:: max(1, len(rows) // 10_000)]
    low, median, high = np.quantile(rows, [0.25, 0.5, 0.75], axis=0)
    spread = np.where(high > low, high - low, nonzero(rows.std(0)))
    return np.arcsinh((values - median) / spread)


def nonzero(scale: np.ndarray) -> np.ndarray:
    """Replace the scale of a constant by 1."""
    return np.where(scale > 0, scale, 1.0)
