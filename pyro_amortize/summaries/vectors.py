"""A network for vectors of a fixed size."""

import torch
from torch import Tensor, nn


class ResidualMLP(nn.Module):
    """A linear map in, `depth` blocks h + W2 silu(W1 silu(h)), and a linear map out (He et al. 2016).

    Nothing is normalised, so the input has a linear path to the output. Parameters are float32.
    """

    def __init__(self, in_features: int, out_features: int, width: int, depth: int) -> None:
        super().__init__()
        self.out_features = out_features
        self.first = nn.Linear(in_features, width)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.SiLU(), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width))
            for _ in range(depth)
        )
        self.last = nn.Linear(width, out_features)
        self.to(torch.float32)

    def forward(self, vectors: Tensor) -> Tensor:
        hidden = self.first(vectors)
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return self.last(hidden)
