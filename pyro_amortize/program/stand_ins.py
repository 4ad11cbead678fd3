"""Stand-ins for NumPy and pandas arguments, which cannot hold a batch under vmap.

They allow only what leads straight to a tensor. Any other use raises, and the model then runs once for each
data set.
"""

from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor


class ArrayStandIn:
    """A batched tensor in the place of a NumPy array, a list or a Series."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.shape = tuple(tensor.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __eq__(self, other: object) -> bool:
        raise TypeError("A stand-in has no values to compare.")  # the default would quietly say False

    @property
    def values(self) -> "ArrayStandIn":
        return self

    def to_numpy(self, dtype: Any = None) -> "ArrayStandIn":
        return self if dtype is None else self.astype(dtype)

    def astype(self, dtype: Any) -> "ArrayStandIn":
        return ArrayStandIn(self.tensor.to(torch.as_tensor(np.zeros(0, dtype)).dtype))


class FrameStandIn:
    """Columns in the place of a DataFrame."""

    def __init__(self, columns: dict[Any, Any]) -> None:
        self._columns = columns

    def __len__(self) -> int:
        return len(next(iter(self._columns.values())))

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, list):
            return self._columns[key]
        columns = [self._columns[name] for name in key]
        tensors = [c.tensor if isinstance(c, ArrayStandIn) else torch.tensor(c.to_numpy()) for c in columns]
        dtype = reduce(torch.promote_types, (tensor.dtype for tensor in tensors))
        return ArrayStandIn(torch.stack([tensor.to(dtype) for tensor in tensors], -1))

    def __getattr__(self, name: str) -> Any:
        if name not in self._columns:
            raise AttributeError(name)
        return self._columns[name]


_from_numpy = torch.from_numpy


def from_numpy(array: Any) -> Tensor:
    """Takes the place of torch's, which no function mode can see, and which ignores the default device."""
    return array.tensor if isinstance(array, ArrayStandIn) else torch.as_tensor(_from_numpy(array))
