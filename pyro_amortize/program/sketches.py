"""A few numbers that stand for an array, or for a random function, and the test of whether it has changed."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyro_amortize.randomness import seeded

Draw = Callable[[int], Mapping[str, Tensor]]  # the n-th draw of a random function; empty if it failed

ROUNDING = 1e-6  # of a sketch, as a share of the norm: ten times what a cast to float32 changes
DRAWS = 128  # they show an edit that touches 3% of the draws, 49 times in 50
REPEATED = 16  # draws that are made twice, to learn whether a seed repeats them
FALSE_ALARMS = 1e-6  # the chance that an unchanged function with a generator of its own is taken as changed
MAX_GROUPS, MAX_COLUMNS = 8, 16  # they bound the size of a record
NUM_STATISTICS = 8  # of a draw, besides the means of its columns


def wave(shape: Any, phase: float) -> Tensor:
    """A fixed pattern of values in [-1, 1], which needs no random numbers."""
    return (1.7 * torch.arange(math.prod(shape), dtype=torch.float64) + phase).sin().reshape(shape)


def sketch(rows: Tensor) -> Tensor:
    """Each row's norm and two projections. Unlike a hash, they survive the rounding of another machine."""
    flat = rows.detach().cpu().double()[..., None].flatten(1).nan_to_num(0, 0, 0)
    weights = torch.stack([wave(flat.shape[1:], phase).cpu() for phase in (0.5, 2.0)], 1)
    return torch.cat([flat.norm(dim=1, keepdim=True), flat @ weights], 1)


def random_streams() -> float:
    """A number that differs where torch or NumPy make other draws from a seed, as on another kind of CPU."""
    with seeded(0):
        return round(float(torch.randn(32).sum()) + np.random.default_rng(0).normal(), 3)


@dataclass
class Sample:
    """Statistics of seeded draws from a random function, such as a simulator or a design.

    A function that follows the seed must give the same draws again. One with a generator of its own is
    called twice with each seed, and must give the same distribution.

    Attributes:
        groups: The names of the function's outputs. Many are pooled in a few groups.
        rows: For each group, the statistics of each draw.
        streams: The `random_streams` of the draws. None if no seed can make them again.
    """

    groups: list[list[str]]
    rows: list[list[list[float]]]
    is_paired: bool
    streams: float | None

    @classmethod
    def of(cls, draw: Draw, generators: Sequence[Any] = (), is_brief: bool = False) -> "Sample":
        """`generators` are those of the function that can be seeded.

        If it `is_brief` and the function follows its seed, only the repeated draws are made.
        """
        first = [_seeded(draw, generators, index) for index in range(REPEATED)]
        groups = _grouped(first)
        before, again = _described(first, groups), _taken(draw, generators, groups, range(REPEATED))
        is_paired = not all(_is_close(*pair).all() for pair in zip(before, again, strict=True))
        if is_brief and not is_paired:
            return cls(groups, _rounded(before), False, random_streams())
        rows = _joined(before, _taken(draw, generators, groups, range(REPEATED, DRAWS)))
        if is_paired:
            rows = _paired(rows, _joined(again, _taken(draw, generators, groups, range(REPEATED, DRAWS))))
        return cls(groups, _rounded(rows), is_paired, None if is_paired else random_streams())

    @classmethod
    def of_draws(cls, draws: Sequence[Mapping[str, Tensor]]) -> "Sample":
        """From draws whose seeds are not known."""
        groups = _grouped(draws)
        return cls(groups, _rounded(_described(draws, groups)), False, None)

    @property
    def names(self) -> list[str]:
        return [name for group in self.groups for name in group]

    def changed(self, draw: Draw, generators: Sequence[Any] = ()) -> list[str]:
        """The outputs that the function no longer draws as it did."""
        before = [np.array(rows) for rows in self.rows]
        indices = range(len(before[0]) if before else 0)
        now = _taken(draw, generators, self.groups, indices)
        if self.is_paired:
            now = _paired(now, _taken(draw, generators, self.groups, indices))
        differ = [not _is_close(*pair).all() for pair in zip(before, now, strict=True)]
        if any(differ) and not (self.streams == random_streams() and self._repeats(draw, generators, now)):
            differ = [_is_shifted(*pair, len(before)) for pair in zip(before, now, strict=True)]
        return [name for group, differs in zip(self.groups, differ, strict=True) if differs for name in group]

    def first_repeats(self, draw: Draw, generators: Sequence[Any] = ()) -> bool:
        """Whether the first draw is as it was, as far as a seed can tell."""
        if self.streams != random_streams():
            return True
        pairs = zip(self.rows, _taken(draw, generators, self.groups, range(1)), strict=True)
        return all(_is_close(np.array(before), now)[0].all() for before, now in pairs)

    def _repeats(self, draw: Draw, generators: Sequence[Any], rows: list[np.ndarray]) -> bool:
        """A generator that seldom matters may have gone unseen in the first few draws."""
        again = _taken(draw, generators, self.groups, range(len(rows[0])))
        return all(_is_close(*pair).all() for pair in zip(rows, again, strict=True))


def _seeded(draw: Draw, generators: Sequence[Any], index: int) -> Mapping[str, Tensor]:
    with seeded(index, generators):
        return draw(index)


def _grouped(draws: Sequence[Mapping[str, Tensor]]) -> list[list[str]]:
    names = list(dict.fromkeys(name for values in draws for name in values))
    size = max(math.ceil(len(names) / MAX_GROUPS), 1)
    return [names[start : start + size] for start in range(0, len(names), size)]


def _taken(
    draw: Draw, generators: Sequence[Any], groups: list[list[str]], indices: range
) -> list[np.ndarray]:
    return _described((_seeded(draw, generators, index) for index in indices), groups)


def _described(draws: Iterable[Mapping[str, Tensor]], groups: list[list[str]]) -> list[np.ndarray]:
    rows = [[_statistics([d[name] for name in group if name in d]) for group in groups] for d in draws]
    return [np.stack(column) for column in zip(*rows, strict=True)]


def _statistics(parts: list[Tensor]) -> np.ndarray:
    """Size, finite share, moments, extremes, order, and the means of the first few columns."""
    found = np.zeros(NUM_STATISTICS + MAX_COLUMNS)
    arrays = [np.arcsinh(part.detach().cpu().double().numpy()) for part in parts if part.numel()]
    if arrays:
        flat = np.concatenate([array.ravel() for array in arrays])
        is_finite = np.isfinite(flat)
        flat = np.where(is_finite, flat, 0)
        centred = flat - flat.mean()
        spread = [flat.mean(), flat.std(), flat.min(), flat.max()]
        order = [centred[1:] @ centred[:-1] / len(flat), centred @ np.sin(np.arange(len(flat)))]
        found[:NUM_STATISTICS] = len(flat), is_finite.mean(), *spread, *order
        width = arrays[0].shape[-1] if len(arrays) == 1 and arrays[0].ndim else len(flat)
        if width <= MAX_COLUMNS:
            found[NUM_STATISTICS : NUM_STATISTICS + width] = flat.reshape(-1, width).mean(0)
    return found


def _joined(first: list[np.ndarray], second: list[np.ndarray]) -> list[np.ndarray]:
    return [np.concatenate(pair) for pair in zip(first, second, strict=True)]


def _paired(first: list[np.ndarray], second: list[np.ndarray]) -> list[np.ndarray]:
    """The mean of two draws with one seed, and their distance, which shows the size of the noise."""
    return [np.hstack([(a + b) / 2, np.abs(a - b)]) for a, b in zip(first, second, strict=True)]


def _rounded(rows: list[np.ndarray]) -> list[list[list[float]]]:
    return [[[float(f"{value:.7g}") for value in row] for row in table] for table in rows]


def _is_close(before: np.ndarray, now: np.ndarray) -> np.ndarray:
    return np.isclose(now, before, rtol=1e-5, atol=1e-5 * np.abs(before).max(0) + 1e-12)


def _is_shifted(before: np.ndarray, now: np.ndarray, num_tests: int) -> bool:
    """Wilcoxon's signed-rank test on each statistic, with Bonferroni's correction."""
    gaps = np.where(_is_close(before, now), 0, now - before)
    ranks = np.sign(gaps) * (1 + np.abs(gaps).argsort(0).argsort(0) - (gaps == 0).sum(0))
    scores = np.abs(ranks.sum(0)) / np.sqrt(np.square(ranks).sum(0).clip(1))
    tried = max(int(gaps.any(0).sum()), 1) * num_tests
    return bool(scores.max() > -NormalDist().inv_cdf(FALSE_ALARMS / (2 * tried)))
