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
    """Copies the arrays in one data set after another. A tensor that they all share is copied once."""

    def __init__(self) -> None:
        self._last: dict[Any, tuple[torch.Tensor, torch.Tensor]] = {}  # by place: an original and its copy

    def __call__(self, value: Any, place: tuple[Any, ...] = ()) -> Any:
        if isinstance(value, torch.Tensor):
            last = self._last.get(place)
            if last is None or last[0] is not value or not torch.equal(last[1], value):
                last = self._last[place] = value, (value.detach() if value.requires_grad else value).clone()
            return last[1]
        if isinstance(value, np.ndarray | pd.Series | pd.DataFrame):
            return value.copy()
        if isinstance(value, Arguments):
            return Arguments(*self(value.args, place), **self(value.kwargs, place))
        if type(value) in (list, tuple) or (isinstance(value, tuple) and hasattr(value, "_make")):
            items = [self(item, (*place, index)) for index, item in enumerate(value)]
            return getattr(value, "_make", type(value))(items)
        if isinstance(value, dict) or is_record(value):
            value = copy.copy(value)
            fields = value if isinstance(value, dict) else vars(value)
            fields.update({key: self(item, (*place, key)) for key, item in fields.items()})
        return value
