"""The moments by which a guide that has no summary network knows outlying data."""

import torch
from torch import Tensor

from pyro_amortize.program.layout import Datasets


def present_values(data: Datasets) -> list[Tensor]:
    """Each observed site as (B, n), with NaN where a value is masked or padding."""
    rows = []
    for name, value in data.observed.items():
        is_present = torch.ones_like(value, dtype=torch.bool)
        for flags in (given[name] for given in (data.masks, data.weights) if name in given):
            is_present &= flags.reshape(flags.shape + (1,) * (value.dim() - flags.dim())) != 0
        rows.append(value.to(data.layout.dtype).where(is_present, torch.nan).reshape(len(data), -1))
    return rows


def moments(values: Tensor) -> Tensor:
    """(B, n) -> (B, 4): the mean and the spread on a log scale, the skewness and the kurtosis."""
    centred = values - (mean := values.nanmean(1, keepdim=True))
    spread = centred.square().nanmean(1, keepdim=True).sqrt().clamp_min(1e-12)
    return torch.cat(
        [mean.asinh(), spread.log(), *((centred / spread).pow(n).nanmean(1, True) for n in (3, 4))], 1
    )
