"""Summaries of ordered rows, whose column 0 is the time.

Absent rows are taken out before a network sees the series, so a gap shows only in the times.
"""

import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from pyro_amortize.summaries.base import (
    AttentionBlock,
    RowNetwork,
    Summary,
    mean_of_present,
    require_whole_heads,
)
from pyro_amortize.summaries.layers import ResidualMLP


@dataclass(frozen=True)
class GRU(Summary):
    """A gated recurrent network (Cho et al. 2014).

    Attributes:
        width: Of the hidden state.
        depth: The recurrent layers.
        out_features: The length of the summary.
    """

    form: ClassVar[str] = "series"
    width: int = 48
    depth: int = 1
    out_features: int = 32

    def _network(self, columns: int) -> RowNetwork:
        return GRUNetwork(columns, self)


@dataclass(frozen=True)
class CNN(Summary):
    """Gated, dilated convolutions (van den Oord et al. 2016). The default for series.

    Attributes:
        width: The channels.
        depth: The layers. Dilations double, so each row sees 2^depth - 1 rows on either side.
        out_features: The length of the summary.
    """

    form: ClassVar[str] = "series"
    width: int = 32
    depth: int = 4
    out_features: int = 32

    def _network(self, columns: int) -> RowNetwork:
        return CNNNetwork(columns, self)


@dataclass(frozen=True)
class TimeTransformer(Summary):
    """Self-attention with embeddings sin(w t + b) of the time (Kazemi et al. 2019), for irregular series.

    Its cost grows with the square of the length.

    Attributes:
        width: Of the hidden layers; a multiple of `heads`.
        depth: The attention layers.
        heads: Of each attention layer.
        frequencies: The learned frequencies w.
        out_features: The length of the summary.
    """

    form: ClassVar[str] = "series"
    width: int = 32
    depth: int = 2
    heads: int = 2
    frequencies: int = 8
    out_features: int = 32

    def __post_init__(self) -> None:
        super().__post_init__()
        require_whole_heads(self.width, self.heads)

    def _network(self, columns: int) -> RowNetwork:
        return TimeTransformerNetwork(columns, self)


class SeriesNetwork(RowNetwork):
    """Embeds each row with its change from the one before, mixes along time, and pools."""

    def __init__(self, columns: int, width: int, out_features: int) -> None:
        super().__init__(out_features)
        self.embed = nn.Linear(2 * columns + 1, 2 * width)
        self.read = ResidualMLP(3 * width, out_features, 2 * width, 1)

    @abstractmethod
    def _mix(self, hidden: Tensor, times: Tensor, present: Tensor) -> Tensor:
        """Map (B, N, width) to the same shape. The rows that are present come first."""

    def _summarise(self, rows: Tensor, present: Tensor) -> Tensor:
        absent, order = (~present).sort(dim=1, stable=True)
        longest = int(present.sum(1).max()) if len(rows) else 1
        rows, present = rows.take_along_dim(order[:, :longest, None], 1), ~absent[:, :longest]
        changes = rows.diff(dim=1, prepend=rows[:, :1]) * present[..., None]
        # Gaps are also given against the mean gap, since in a long series they are too small to notice.
        gaps = changes[..., :1].abs()
        last = present.sum(1)[:, None, None] - 1
        relative_gaps = gaps * last / gaps.sum(1, keepdim=True).clamp_min(1e-12)
        linear, gate = self.embed(torch.cat([rows, changes, relative_gaps.log1p()], -1)).chunk(2, -1)
        # The gate makes products of neighbours, such as an autocovariance, easy to learn.
        hidden = self._mix(linear * (1 + gate.tanh()), rows[..., :1], present)
        pooled = [mean_of_present(hidden, present), hidden[:, 0], hidden.take_along_dim(last, 1)[:, 0]]
        return self.read(torch.cat(pooled, -1))


class GRUNetwork(SeriesNetwork):
    """The network that `GRU` builds."""

    def __init__(self, columns: int, sizes: GRU) -> None:
        super().__init__(columns, sizes.width, sizes.out_features)
        self.recurrence = nn.GRU(sizes.width, sizes.width, sizes.depth, batch_first=True)

    def _mix(self, hidden: Tensor, times: Tensor, present: Tensor) -> Tensor:
        return hidden + self.recurrence(hidden)[0]


class CNNNetwork(SeriesNetwork):
    """The network that `CNN` builds."""

    def __init__(self, columns: int, sizes: CNN) -> None:
        super().__init__(columns, sizes.width, sizes.out_features)
        self.layers = nn.ModuleList(
            nn.Conv1d(sizes.width, 2 * sizes.width, 3, padding=2**level, dilation=2**level)
            for level in range(sizes.depth)
        )

    def _mix(self, hidden: Tensor, times: Tensor, present: Tensor) -> Tensor:
        hidden, mask = hidden.transpose(1, 2).contiguous(), present[:, None].to(hidden.dtype)
        for layer in self.layers:
            # Zeroing the absent rows makes them the same as the convolution's own padding.
            hidden = hidden + functional.glu(layer(hidden * mask), 1)
        return hidden.transpose(1, 2)


class TimeTransformerNetwork(SeriesNetwork):
    """The network that `TimeTransformer` builds."""

    def __init__(self, columns: int, sizes: TimeTransformer) -> None:
        super().__init__(columns, sizes.width, sizes.out_features)
        self.log_frequencies = nn.Parameter(torch.linspace(math.log(0.5), math.log(64), sizes.frequencies))
        self.embed_time = nn.Linear(2 * sizes.frequencies, sizes.width)
        self.blocks = nn.ModuleList(AttentionBlock(sizes.width, sizes.heads) for _ in range(sizes.depth))

    def _mix(self, hidden: Tensor, times: Tensor, present: Tensor) -> Tensor:
        angles = times * self.log_frequencies.exp()
        hidden = hidden + self.embed_time(torch.cat([angles.sin(), angles.cos()], -1))
        for block in self.blocks:
            hidden = block(hidden, hidden, present)
        return hidden
