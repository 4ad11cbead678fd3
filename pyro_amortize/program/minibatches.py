"""Plates that are given a minibatch. The posterior is that of all the data, so they get every row instead."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pyro_amortize.errors import UnsupportedModelError

REMEDY = (
    "The posterior is that of all the data, so a plate's subsample is replaced by all its rows. Pass all the "
    "data, and select from them with the indices that the plate gives."
)


class WholePlates(TorchFunctionMode):
    """Puts a plate's whole range in the place of its minibatch, wherever the model goes on to use that.

    Attributes:
        replaced: By plate, the indices that the model gave and those that it got.
    """

    def __init__(self) -> None:
        super().__init__()
        self.replaced: dict[str, tuple[Any, Tensor]] = {}
        self._lengths: dict[str, int] = {}

    def replace(self, plate: str, indices: Any, size: int) -> Tensor:
        self._lengths[plate] = len(indices)
        self.replaced[plate] = indices, torch.arange(size)
        return self.replaced[plate][1]

    def require_whole(self, site: str, shape: torch.Size, frames: tuple[Any, ...]) -> None:
        """Refuse data, of this batch shape, that hold only the rows of a minibatch."""
        for frame in frames:
            is_inside = frame.name in self.replaced and frame.vectorized and len(shape) >= -frame.dim
            if is_inside and shape[frame.dim] == self._lengths[frame.name]:
                raise UnsupportedModelError(
                    f"The site '{site}' observes {shape[frame.dim]} of the {frame.size} rows of the plate "
                    f"'{frame.name}'. {REMEDY}"
                )

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*self._whole(args), **{key: self._whole(value) for key, value in (kwargs or {}).items()})

    def _whole(self, value: Any) -> Any:
        for indices, rows in self.replaced.values():
            if value is indices:
                return rows
        return type(value)(map(self._whole, value)) if type(value) in (list, tuple) else value
