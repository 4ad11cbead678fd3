"""Indexing for batches of data sets."""

import math
from collections.abc import Callable

import torch
from torch import Tensor


def indices(mask: Tensor) -> Tensor:
    """The places at which a vector is true."""
    return mask.nonzero().squeeze(1)


def chunks(rows: Tensor, numbers_each: int) -> tuple[Tensor, ...]:
    """Cut `rows` so that a tensor with `numbers_each` for each row stays small."""
    return rows.split(max(1, 2**23 // numbers_each)) if len(rows) else ()


def by_columns(function: Callable[[Tensor], Tensor], values: Tensor) -> Tensor:
    """A function that treats each entry of the last dimension apart, in pieces that stay in the cache."""
    width = max(2**18 * values.shape[-1] // max(values.numel(), 1), 64)
    return torch.cat([function(part) for part in values.split(width, -1)], -1)


def gather_rows(values: Tensor, index: Tensor) -> Tensor:
    """`values[i, index[i, j]]` for all `i` and `j`."""
    return values[torch.arange(len(values), device=values.device)[:, None], index]


def with_rows(rows: Tensor, values: Tensor, new: Tensor) -> Tensor:
    """A copy of `values` with these rows replaced."""
    return values.index_copy(0, rows, new)


def spaced(values: Tensor, count: int) -> Tensor:
    """So many evenly spaced entries of `values (B, n, ...)`, in their order."""
    return values[:, torch.arange(count, device=values.device) * values.shape[1] // count]


def nonfinite_to_neg_inf(log_values: Tensor) -> Tensor:
    """Minus infinity in place of whatever is not finite."""
    return log_values.nan_to_num(-math.inf, -math.inf, -math.inf)


def furthest_apart(points: Tensor, count: int, given: Tensor | None = None) -> Tensor:
    """Of `points (B, n, d)`, each time the furthest from those before it (Gonzalez 1985).

    It starts with those `given (B, k)`, or the first. Distance is the largest gap in any coordinate.
    """
    chosen = [torch.zeros_like(points[:, :1, 0], dtype=torch.long)] if given is None else [*given.split(1, 1)]
    nearest = torch.full_like(points[..., 0], math.inf)
    for place in range(count - 1):
        gaps = (points - gather_rows(points, chosen[place])).abs().amax(2)
        nearest = nearest.minimum(gaps).scatter(1, chosen[place], -1.0)
        if place + 1 == len(chosen):
            chosen.append(nearest.argmax(1, keepdim=True))
    return torch.cat(chosen, 1)
