"""What all summary networks share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from pyro_amortize.configs import Config


@dataclass(frozen=True)
class Summary(Config, ABC):
    """The sizes of a summary network. The network is built once the shape of the data is known.

    Attributes:
        form: What it takes the rows for: a "set", an "image", or a "series" whose column 0 is the time.
        row_work: About the CPU seconds that one row costs in a training step.
    """

    form: ClassVar[str]
    row_work: ClassVar[float] = 6e-6

    def __post_init__(self) -> None:
        for size in fields(self):
            require_size(f"{type(self).__name__}'s {size.name}", getattr(self, size.name))

    def build(self, columns: int) -> "RowNetwork":
        """A new float32 network for rows with this many columns."""
        require_size("columns", columns)
        return self._network(columns).float()

    @abstractmethod
    def _network(self, columns: int) -> "RowNetwork": ...


class RowNetwork(nn.Module, ABC):
    """Maps `rows` (B, N, C) and `present` (B, N) to (B, out_features).

    Absent rows change nothing, whatever they hold. A data set with no rows gives zeros.
    """

    def __init__(self, out_features: int) -> None:
        super().__init__()
        self.out_features = out_features

    def forward(self, rows: Tensor, present: Tensor) -> Tensor:
        rows = blank_absent(rows, present)
        if rows.shape[1] == 0:
            rows, present = functional.pad(rows, (0, 0, 0, 1)), functional.pad(present, (0, 1))
        empty = ~present.any(1, keepdim=True)
        return self._summarise(rows, present | empty).masked_fill(empty, 0.0)

    @abstractmethod
    def _summarise(self, rows: Tensor, present: Tensor) -> Tensor:
        """Absent rows are zero here, and each data set has a row present."""


class AttentionBlock(nn.Module):
    """Multi-head attention, then a feed-forward layer, each normalised first (Xiong et al. 2020)."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width))
        self.key = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width, bias=False))
        # Values are not normalised, because the size of a row is information.
        self.value = nn.Linear(width, width)
        self.mix = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GLU(), nn.Linear(width, width)
        )

    def forward(self, targets: Tensor, sources: Tensor, present: Tensor | None = None) -> Tensor:
        query, key, value = (
            part.unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for part in (self.query(targets), self.key(sources), self.value(sources))
        )
        mask = None if present is None else present[:, None, None]
        attended = functional.scaled_dot_product_attention(query, key, value, mask)
        targets = targets + self.mix(attended.transpose(1, 2).flatten(2))
        return targets + self.feed_forward(targets)


def blank_absent(rows: Tensor, present: Tensor) -> Tensor:
    if rows.dim() != 3 or present.shape != rows.shape[:2] or present.dtype != torch.bool:
        raise ValueError(
            "A summary network takes rows (B, N, C) and a boolean mask (B, N), "
            f"not {tuple(rows.shape)} and a {present.dtype} mask {tuple(present.shape)}."
        )
    return torch.where(present[..., None], rows, 0.0)


def mean_of_present(features: Tensor, present: Tensor) -> Tensor:
    weights = present.to(features.dtype)
    return ((weights / weights.sum(1, keepdim=True))[:, None] @ features)[:, 0]


def require_size(name: str, value: int) -> None:
    if type(value) is not int or value < 1:
        raise ValueError(f"{name} must be a positive int, not {value!r}.")


def require_whole_heads(width: int, heads: int) -> None:
    if width % heads:
        raise ValueError(f"width ({width}) must be a multiple of heads ({heads}).")
