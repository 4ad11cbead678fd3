"""The layers that networks share: robust scaling of inputs, and two kinds of MLP."""

import torch
from torch import Tensor, nn
from torch.nn import functional

MAX_ROWS = 50_000


class Scaler(nn.Module):
    """(x - median) / spread for each column, where the spread is the interquartile range of a unit normal.

    A column that never varied gives zero, since a network has learnt nothing about it.
    """

    centre: Tensor
    factor: Tensor

    def __init__(self, columns: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(columns, dtype=torch.float64))
        self.register_buffer("factor", torch.ones(columns, dtype=torch.float64))

    def fit(self, values: Tensor) -> None:
        """Fit to (rows, columns), without any NaN."""
        if not values.numel():
            return
        values = values[spread_rows(values, MAX_ROWS)].double()
        ordered = values.sort(0).values
        last = ((~values.isnan()).sum(0) - 1).clamp_min(0)
        ranks = (values.new_tensor([[0.25], [0.5], [0.75]]) * last).round().long()
        lower, centre, upper = ordered.gather(0, ranks).nan_to_num(0)
        rounding = 1e-13 * centre.abs()
        spread = (upper - lower) / 1.349
        # With ties at both quartiles, the typical distance of the other values takes over.
        distances = (values - centre).abs()
        others = torch.where(distances > rounding, distances, torch.nan).nanmedian(0).values.nan_to_num(0)
        spread = torch.where(spread > rounding, spread, others)
        # Rounded, so that a saved guide holds no value of the user's data.
        step = spread / 8
        self.centre.copy_(torch.where(spread > 0, (centre / step).round() * step, 0))
        self.factor.copy_(torch.where(spread > 0, 1 / spread, 0))

    def forward(self, values: Tensor) -> Tensor:
        return (values.double() - self.centre) * self.factor


def spread_rows(values: Tensor, most: int) -> Tensor:
    """The indices of at most so many evenly spaced rows."""
    count = min(most, len(values))
    return torch.linspace(0, len(values) - 1, count, dtype=torch.float64, device=values.device).round().long()


def squash(values: Tensor) -> Tensor:
    """Scaled values as a network's input: linear near zero, and logarithmic in heavy tails."""
    return 2 * (values / 2).float().nan_to_num(0).clamp(-1e12, 1e12).asinh()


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
