"""Indexing for batches of data sets."""

import math

import torch
from torch import Tensor


def indices(mask: Tensor) -> Tensor:
    """The places at which a vector is true."""
    return mask.nonzero().squeeze(1)


def chunks(rows: Tensor, numbers_each: int) -> tuple[Tensor, ...]:
    """Cut `rows` so that a tensor with `numbers_each` for each row stays small."""
    return rows.split(max(1, 2**23 // numbers_each)) if len(rows) else ()


def take(values: Tensor, index: Tensor) -> Tensor:
    """`values[i, index[i, j]]` for all `i` and `j`."""
    return values[torch.arange(len(values), device=values.device)[:, None], index]


def spaced(values: Tensor, count: int) -> Tensor:
    """So many evenly spaced entries of `values (B, n, ...)`, in their order."""
    return values[:, torch.arange(count, device=values.device) * values.shape[1] // count]


def or_impossible(log_values: Tensor) -> Tensor:
    """Minus infinity in place of whatever is not finite."""
    return log_values.nan_to_num(-math.inf, -math.inf, -math.inf)
