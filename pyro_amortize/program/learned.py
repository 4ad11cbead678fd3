"""Distributions whose density was learned from simulations, and how a run of the model notices them."""

import copy
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from pyro.distributions import TorchDistribution
from torch import Tensor

_made: ContextVar[list["Learned"] | None] = ContextVar("made", default=None)


class Learned(TorchDistribution):
    """It is noticed when it is made, so also where it only feeds a `pyro.factor` or a mixture."""

    arg_constraints = {}  # noqa: RUF012

    def __init__(self, batch_shape: torch.Size, event_shape: torch.Size) -> None:
        super().__init__(batch_shape, event_shape)
        self.token = object()  # shared with its expansions
        if (made := _made.get()) is not None:
            made.append(self)

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> Self:
        """The parameters keep their shape, so that trials which share them share the work."""
        expanded = copy.copy(self)
        TorchDistribution.__init__(expanded, torch.Size(batch_shape), self.event_shape)
        return expanded

    @abstractmethod
    def beyond_training(self, value: Tensor | None) -> dict[str, Tensor]:
        """The elements that training never saw, for each parameter and for any `value`, by description."""


@contextmanager
def noticing() -> Iterator[list[Learned]]:
    """The learned distributions that are made inside the block."""
    made: list[Learned] = []
    token = _made.set(made)
    try:
        yield made
    finally:
        _made.reset(token)


def stacked(value: Any) -> Tensor:
    """A tensor, in which the parts of a tuple lie along the last dimension."""
    if isinstance(value, tuple):
        return torch.stack([stacked(part) for part in value], -1)
    is_array = isinstance(value, np.ndarray | pd.Series | pd.DataFrame)
    return torch.tensor(np.array(value)) if is_array else torch.as_tensor(value)
