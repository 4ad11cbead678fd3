"""What every report shares: a sentence and a table that print in a terminal and in a notebook."""

from __future__ import annotations

import html
import textwrap
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import pandas as pd

_MAX_ROWS = 60


class Report(ABC):
    """A finding that prints as a sentence and a table."""

    table: pd.DataFrame

    @property
    @abstractmethod
    def sentence(self) -> str:
        """The finding, in words."""

    def __repr__(self) -> str:
        table = self.table.to_string(float_format=_three_digits, max_rows=_MAX_ROWS)
        return f"{textwrap.fill(self.sentence, 100)}\n\n{table}"

    def _repr_html_(self) -> str:
        table = self.table.to_html(float_format=_three_digits, max_rows=_MAX_ROWS)
        return f"<p>{html.escape(self.sentence)}</p>\n{table}"


def first_few(items: Sequence[str], most: int = 5) -> str:
    rest = f", and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(items[:most]) + rest


def check_level(level: float) -> None:
    if not 0 < level < 1:
        raise ValueError(f"level is a false-alarm rate, between 0 and 1, but got {level}.")


def _three_digits(value: float) -> str:
    return f"{value:.3g}"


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
