"""One call of the model."""

import copy
import dataclasses
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd
import torch

from pyro_amortize.errors import DataError

ARRAYS = (torch.Tensor, np.ndarray, pd.Series, pd.DataFrame)
MAX_DEPTH = 3  # to which objects of other classes are copied: they may refer to each other in a circle
LIBRARIES = ("torch.", "pyro.", "numpy", "pandas", "pyro_amortize.")


class Arguments:
    """The arguments of one call of the model, that is, one data set.

    >>> Arguments(10, y=[0.3, 1.2])
    Arguments(10, y=[0.3, 1.2])
    """

    __slots__ = ("args", "kwargs")

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        self.args = args
        self.kwargs = kwargs

    def __repr__(self) -> str:
        parts = [*map(repr, self.args), *(f"{name}={value!r}" for name, value in self.kwargs.items())]
        return f"Arguments({', '.join(parts)})"


def as_arguments(args: Any, kwargs: Mapping[str, Any] | None = None) -> Arguments:
    """Accept `Arguments`, or a plain tuple of positional arguments."""
    if isinstance(args, Arguments):
        return Arguments(*args.args, **args.kwargs, **kwargs) if kwargs else args
    if not isinstance(args, tuple):
        raise DataError(
            f"The model's arguments must be a tuple or pa.Arguments, not {type(args).__name__}. "
            "Write a single argument as (y,)."
        )
    return Arguments(*args, **(kwargs or {}))


def is_record(value: Any) -> bool:
    """Whether this is a dataclass or a namespace, whose fields are read as arguments."""
    is_instance = hasattr(value, "__dict__") and not isinstance(value, type)
    return is_instance and (dataclasses.is_dataclass(value) or isinstance(value, SimpleNamespace))


class Copier:
    """Copies the arrays in one data set after another. What they all share is copied once."""

    def __init__(self) -> None:
        self._last: dict[Any, tuple[Any, Any]] = {}  # by place: an original and its copy

    def __call__(self, value: Any, place: tuple[Any, ...] = ()) -> Any:
        if isinstance(value, torch.Tensor) or (len(place) <= MAX_DEPTH and _holds_arrays(value)):
            last = self._last.get(place)
            if last is None or last[0] is not value or not is_equal(last[1], value):
                last = self._last[place] = value, self._copied(value, place)
            return last[1]
        if isinstance(value, np.ndarray | pd.Series | pd.DataFrame):
            return value.copy()
        if isinstance(value, Arguments):
            return Arguments(*self(value.args, place), **self(value.kwargs, place))
        if type(value) in (list, tuple) or (isinstance(value, tuple) and hasattr(value, "_make")):
            items = [self(item, (*place, index)) for index, item in enumerate(value)]
            return getattr(value, "_make", type(value))(items)
        return self._copied(value, place) if isinstance(value, dict) or is_record(value) else value

    def _copied(self, value: Any, place: tuple[Any, ...]) -> Any:
        if isinstance(value, torch.Tensor):
            return (value.detach() if value.requires_grad else value).clone()
        value = copy.copy(value)
        fields = value if isinstance(value, dict) else vars(value)
        fields.update({key: self(item, (*place, key)) for key, item in fields.items()})
        return value


def _holds_arrays(value: Any) -> bool:
    """Whether this is an object of the user's own class that has arrays as attributes."""
    return (
        hasattr(value, "__dict__")
        and not (callable(value) or is_record(value) or type(value).__module__.startswith(LIBRARIES))
        and any(isinstance(field, ARRAYS) for field in vars(value).values())
    )


def is_equal(copied: Any, value: Any) -> bool:
    """Whether what a `Copier` made still holds the values of its original. NaN equals NaN."""
    if copied is value or type(copied) is not type(value):
        return copied is value
    if isinstance(value, torch.Tensor):
        if value.layout is not torch.strided:
            copied, value = copied.to_sparse_coo().coalesce(), value.to_sparse_coo().coalesce()
            return is_equal([copied.indices(), copied.values()], [value.indices(), value.values()])
        is_alike = (copied.shape, copied.dtype) == (value.shape, value.dtype)
        return is_alike and (
            torch.equal(copied, value) or torch.allclose(copied, value, 0, 0, equal_nan=True)
        )
    if isinstance(value, np.ndarray):
        return np.array_equal(copied, value, equal_nan=value.dtype.kind in "fc")
    if isinstance(value, pd.Series | pd.DataFrame):
        return copied.equals(value)
    if isinstance(value, list | tuple):
        return len(copied) == len(value) and all(map(is_equal, copied, value))
    if isinstance(value, dict):
        return is_equal(list(copied.items()), list(value.items()))
    return (is_record(value) or _holds_arrays(value)) and is_equal(vars(copied), vars(value))
