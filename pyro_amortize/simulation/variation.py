"""The default rule by which the example's covariates are varied in training."""

import math

import torch
from torch import Tensor

RULE = (
    "rows are resampled; each real column is blended with normal noise, shifted (sd: half its own) and "
    "stretched (log sd: 0.3), on the log scale if it is positive; whole numbers are only resampled; sorted "
    "columns of a series have their gaps resampled; masks keep 30% to 100% of the rows"
)
SHIFT, LOG_STRETCH, MIN_PRESENT = 0.5, 0.3, 0.3


def vary_columns(example: Tensor, rows: Tensor) -> Tensor:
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
    blend = values.new_empty(each).uniform_(-0.3, 1).clamp_min(0)
    standard = (1 - blend.square()).sqrt() * standard + blend * torch.randn_like(standard)
    stretch, shift = (
        values.new_empty(each).normal_(0, LOG_STRETCH).exp(),
        values.new_empty(each).normal_(0, SHIFT),
    )
    values = centre + spread * (stretch * standard + shift)
    values = torch.where(is_positive, values.exp(), torch.where((example >= 0).all(0), values.abs(), values))
    return torch.where(is_real, values.to(rows.dtype), rows)


def is_sorted(example: Tensor) -> Tensor:
    """Which columns of (N, C) rise all the way, as times do."""
    return (example[1:] > example[:-1]).all(0) & (len(example) > 2)


def vary_times(example: Tensor, count: int, length: int) -> Tensor:
    """Rising columns (count, length, C) that start where the example's do, with its gaps in a new order."""
    gaps = example.double().diff(dim=0)
    picks = torch.randint(len(gaps), (count, length), device=example.device)
    steps = gaps[picks]
    steps[:, 0] = 0
    return (example[0] + steps.cumsum(1)).to(example.dtype)


def vary_masks(rows: Tensor, is_data: bool) -> Tensor:
    """New flags in the form of `rows`, or, where the data mark their own gaps, NaN in new places."""
    rate = torch.empty(len(rows), 1, 1, device=rows.device).uniform_(MIN_PRESENT, 1.1)
    present = torch.rand(rows.shape, device=rows.device) < rate
    if is_data:
        return torch.where(present, torch.where(rows.isnan(), rows.nanmedian(), rows), math.nan)
    # The commoner flag is taken to mean "present". Were it the other way, the rates would still be wide.
    return (present == (rows.double().mean() >= 0.5)).to(rows.dtype)
