"""One array from data sets of unequal size."""

import math
from collections.abc import Mapping, Sequence
from functools import reduce

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

Checks = dict[str, np.ndarray]  # each has one row for each data set


def stack_padded(arrays: Sequence[ArrayLike], axis: int) -> np.ndarray:
    """Stack along a new `axis`, padding each array at its ends to the largest, with NaN or -1 for integers.

    Booleans and unsigned integers that need padding become signed integers, so that -1 can be told apart.
    """
    values = [np.asarray(array) for array in arrays]
    if not values:
        raise ValueError("There are no data sets to stack.")
    shapes = {value.shape for value in values}
    if len(shapes) == 1:
        return np.stack(values, axis)
    ranks = {len(shape) for shape in shapes}
    if len(ranks) > 1:
        raise ValueError(f"The data sets differ in their number of dimensions: {sorted(ranks)}.")
    dtype = np.result_type(*{value.dtype for value in values})
    if dtype.kind in "bu":
        dtype = np.result_type(dtype, np.int8)
    largest = [max(lengths) for lengths in zip(*shapes, strict=True)]
    stacked = np.full((len(values), *largest), -1 if dtype.kind == "i" else np.nan, dtype)
    for row, value in zip(stacked, values, strict=True):
        row[tuple(slice(length) for length in value.shape)] = value
    return np.moveaxis(stacked, 0, axis)


def gather_datasets(
    parts: Sequence[Mapping[str, Tensor]], positions: Sequence[Tensor], count: int | None = None
) -> dict[str, Tensor]:
    """Batches of data sets of several shapes as one, padded, and in the user's order.

    Of `count` data sets in all, those that are in no batch are padding throughout.
    """
    count, gathered = sum(map(len, positions)) if count is None else count, {}
    if len(parts) == 1 and torch.equal(positions[0], torch.arange(count, device="cpu")):
        return dict(parts[0])
    for name in dict.fromkeys(name for part in parts for name in part):
        pieces = [(part[name], places) for part, places in zip(parts, positions, strict=True) if name in part]
        shape = [max(lengths) for lengths in zip(*(piece.shape[1:] for piece, _ in pieces), strict=True)]
        dtype = reduce(torch.promote_types, (piece.dtype for piece, _ in pieces))
        if sum(piece.numel() for piece, _ in pieces) < count * math.prod(shape):
            dtype = torch.promote_types(dtype, torch.int8)
        whole = pieces[0][0].new_empty((count, *shape), dtype=dtype)
        whole.fill_(torch.nan if dtype.is_floating_point else -1 if dtype.is_signed else 0)
        for piece, places in pieces:
            whole[(slice(None), *map(slice, piece.shape[1:]))][places] = piece.to(whole)
        gathered[name] = whole
    return gathered


def gather_checks(parts: Sequence[Mapping[str, np.ndarray]], positions: Sequence[Tensor]) -> Checks:
    """The batches' checks in the user's order. A check that a batch lacks is `blank` there."""
    order, gathered = torch.cat(list(positions)).argsort().numpy(), {}
    for name, like in {name: values for part in parts for name, values in part.items()}.items():
        columns = [
            part[name] if name in part else np.repeat(blank(like.dtype), len(places))
            for part, places in zip(parts, positions, strict=True)
        ]
        # Fixed-width strings would give every data set the room of the longest reason.
        gathered[name] = np.concatenate(columns, dtype=object if name == "reason" else None)[order]
    return gathered


def blank(dtype: np.dtype) -> np.ndarray:
    """What stands where there is no value."""
    return np.array({"f": np.nan, "i": -1, "u": 0, "b": False}.get(dtype.kind, ""), dtype)
