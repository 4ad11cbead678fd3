"""Summaries of images and fields."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from pyro_amortize.summaries.base import RowNetwork, Summary
from pyro_amortize.summaries.layers import ResidualMLP


@dataclass(frozen=True)
class ImageCNN(Summary):
    """Gated convolutions that halve the resolution, each averaged over the image. The default for images.

    Each pixel also gets its coordinates (Liu et al. 2018, https://arxiv.org/abs/1807.03247), so that an
    average can say where something is.

    Attributes:
        width: The channels.
        depth: The layers.
        out_features: The length of the summary.
    """

    form: ClassVar[str] = "image"
    row_work: ClassVar[float] = 2e-7
    width: int = 16
    depth: int = 3
    out_features: int = 24

    def _network(self, columns: int) -> RowNetwork:
        return ImageCNNNetwork(columns, self)


class ImageCNNNetwork(RowNetwork):
    """The network that `ImageCNN` builds. Its rows are (B, height, width, channels)."""

    def __init__(self, channels: int, sizes: ImageCNN) -> None:
        super().__init__(sizes.out_features)
        inputs = [channels + 2] + [sizes.width] * (sizes.depth - 1)
        self.layers = nn.ModuleList(nn.Conv2d(n, 2 * sizes.width, 3, stride=2, padding=1) for n in inputs)
        self.read = ResidualMLP(sizes.depth * sizes.width, sizes.out_features, 2 * sizes.width, 1)

    def forward(self, rows: Tensor, present: Tensor) -> Tensor:
        return self._summarise(torch.where(present[..., None], rows, 0.0), present)

    def _summarise(self, rows: Tensor, present: Tensor) -> Tensor:
        places = [
            torch.linspace(-1, 1, size, dtype=rows.dtype, device=rows.device) for size in rows.shape[1:3]
        ]
        grid = torch.stack(torch.meshgrid(*places, indexing="ij"), -1).expand(len(rows), -1, -1, -1)
        hidden, pooled = torch.cat([rows, grid], -1).permute(0, 3, 1, 2), []
        for layer in self.layers:
            hidden = functional.glu(layer(hidden), 1)
            pooled.append(hidden.mean((2, 3)))
        return self.read(torch.cat(pooled, 1))
