"""The default rule by which the example's covariates are varied in training."""

import math

import torch
from torch import Generator, Tensor

from pyro_amortize.randomness import integers, normal_like, uniform

RULE = "rows are resampled, and real columns are also blurred, shifted and stretched"
SHIFT, LOG_STRETCH, MIN_PRESENT = 0.5, 0.3, 0.3
MIN_SCHEDULE = 8  # rows; a shorter array is more likely a table of constants


def vary_columns(rng: Generator, example: Tensor, rows: Tensor) -> Tensor:
    """New values like `rows` (B, N, C), which were resampled from `example` (N0, C)."""
    if not example.is_floating_point():
        return rows
    known = example.double()
    known = torch.where(known.isfinite(), known, known.nanmedian(0).values)
    is_real = (known % 1 != 0).any(0)
    is_positive = (known > 0).all(0)
    known, values = (torch.where(is_positive, part.log(), part) for part in (known, rows.double()))
    centre, spread = known.mean(0), known.std(0, correction=0)
    standard = ((values - centre) / spread).nan_to_num(0, 0, 0)

    each = (len(rows), 1, rows.shape[2])
    blend = values.new_empty(each).uniform_(-0.3, 1, generator=rng).clamp_min(0)
    standard = (1 - blend.square()).sqrt() * standard + blend * normal_like(rng, standard)
    stretch, shift = (
        values.new_empty(each).normal_(0, LOG_STRETCH, generator=rng).exp(),
        values.new_empty(each).normal_(0, SHIFT, generator=rng),
    )
    values = centre + spread * (stretch * standard + shift)
    values = torch.where(is_positive, values.exp(), torch.where((example >= 0).all(0), values.abs(), values))
    return torch.where(is_real, values.to(rows.dtype), rows)


def is_sorted(example: Tensor) -> Tensor:
    """Which columns of (N, C) rise all the way, as times do."""
    return (example[1:] > example[:-1]).all(0) & (len(example) > 2)


def vary_times(rng: Generator, example: Tensor, count: int, length: int) -> Tensor:
    """Rising columns (count, length, C) that start where the example's do, with its gaps in a new order."""
    gaps = example.double().diff(dim=0)
    picks = integers(rng, len(gaps), (count, length))
    steps = gaps[picks]
    steps[:, 0] = 0
    return (example[0] + steps.cumsum(1)).to(example.dtype)


def is_schedule(example: Tensor) -> Tensor:
    """Which columns of a series (N, C) hold whole numbers that go up and down, as stimuli do."""
    steps = example.double().diff(dim=0)
    return (steps % 1 == 0).all(0) & (steps > 0).any(0) & (steps < 0).any(0) & (len(example) >= MIN_SCHEDULE)


def block_rows(rng: Generator, count: int, length: int, rows: int) -> Tensor:
    """Row numbers (count, length) in runs: the stationary bootstrap (Politis and Romano 1994).

    Each series has its own mean length of a run, between one row and all of them. It is resampled twice,
    since new data differ from the example by their own chance and by the example's.
    """
    rate = length ** -uniform(rng, count, 1).square()

    def resampled(size: int) -> Tensor:
        jumps = uniform(rng, count, size) < rate
        offsets = (jumps * integers(rng, rows, jumps.shape)).cumsum(1)
        return (torch.arange(size, device=rng.device) + offsets) % rows

    return resampled(rows).gather(1, resampled(length))


def random_gaps(rng: Generator, shape: torch.Size) -> Tensor:
    """Flags (B, N, C) for the entries that are present. In half of the data sets, gaps come in runs."""
    count, length, columns = shape
    rate = torch.empty(count, 1, 1, device=rng.device).uniform_(MIN_PRESENT, 1.1, generator=rng)
    run = (length / 3) ** (2 * uniform(rng, count, 1, 1) - 1).clamp_min(0)
    runs = ((uniform(rng, count, length, 1) < 1 / run).cumsum(1) - 1).clamp_min(0)
    return uniform(rng, *shape).gather(1, runs.expand(-1, -1, columns)) < rate


def vary_masks(rng: Generator, rows: Tensor, is_data: bool) -> Tensor:
    """New flags in the form of `rows`, or, where the data mark their own gaps, NaN in new places."""
    present = random_gaps(rng, rows.shape)
    if is_data:
        return torch.where(present, torch.where(rows.isnan(), rows.nanmedian(), rows), math.nan)
    # The commoner flag is taken to mean "present". Were it the other way, the rates would still be wide.
    return (present == (rows.double().mean() >= 0.5)).to(rows.dtype)
