"""One call of the model."""

from collections.abc import Mapping
from typing import Any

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
