"""One array from data sets of unequal size."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike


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
