"""Networks for vectors of a fixed size."""

import torch
from torch import Tensor, nn
from torch.nn import functional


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


class GatedMLP(nn.Module):
    """A linear map in, then blocks h + W3 (silu(W1 h) * W2 h) (Shazeer 2020, "GLU Variants")."""

    def __init__(self, in_features: int, width: int, depth: int) -> None:
        super().__init__()
        self.first = nn.Linear(in_features, width)
        self.inner = nn.ModuleList(nn.Linear(width, 2 * width) for _ in range(depth))
        self.outer = nn.ModuleList(nn.Linear(width, width) for _ in range(depth))
        self.to(torch.float32)

    def forward(self, vectors: Tensor) -> Tensor:
        hidden = self.first(vectors)
        for inner, outer in zip(self.inner, self.outer, strict=True):
            hidden = hidden + outer(self._gate(inner(hidden)))
        return hidden

    def _gate(self, both: Tensor) -> Tensor:
        gate, value = both.chunk(2, -1)
        return functional.silu(gate) * value
