"""The network behind the score, flow-matching and consistency estimators."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .base import Regime

# The network reads its input clamped to this, so far-out points move by bounded amounts.
INPUT_LIMIT = 50.0
TIME_FREQUENCIES = 8


def default_width(features: int, regime: Regime) -> int:
    least = 96 if regime.needs_accuracy and (regime.num_simulations or math.inf) >= 50_000 else 64
    return max(least, min(4 * features, 512))


class ResidualNetwork(nn.Module):
    """A residual MLP F(x, time, context) that starts at zero. Time and context shift every block."""

    frequencies: Tensor

    def __init__(self, features: int, context: int, width: int, blocks: int) -> None:
        super().__init__()
        self.width = width
        self.register_buffer("frequencies", math.pi * torch.arange(1, TIME_FREQUENCIES + 1) / 2)
        self.project = nn.Linear(context, width * blocks)
        self.clock = nn.Linear(2 * TIME_FREQUENCIES, width * blocks, bias=False)
        self.first = nn.Linear(5 * features, width)
        self.inner = nn.ModuleList(nn.Linear(width, width, bias=False) for _ in range(blocks))
        self.outer = nn.ModuleList(nn.Linear(width, width) for _ in range(blocks))
        self.last = nn.Linear(width, features)
        nn.init.zeros_(self.last.weight)
        nn.init.zeros_(self.last.bias)

    def condition(self, context: Tensor) -> Tensor:
        """The context's share of the work, (B, 1, ·), done once for all draws and solver steps."""
        return self.project(context)[:, None]

    def forward(self, x: Tensor, time: Tensor, condition: Tensor) -> Tensor:
        """x is (B, n, d); time is a scalar or (B, n, 1), from 0 at the data to about 1 at the noise."""
        # The root spreads out the small times, where the field changes fastest.
        phases = time.sqrt() * self.frequencies
        shifts = condition + self.clock(torch.cat([phases.sin(), phases.cos()], -1))
        x = x.clamp(-INPUT_LIMIT, INPUT_LIMIT)
        # Waves of the input let fine structure be learned early (Tancik et al. 2020).
        waves = torch.cat([2 * x, 4 * x], -1)
        hidden = self.first(torch.cat([x, waves.sin(), waves.cos()], -1))
        for inner, outer, shift in zip(self.inner, self.outer, shifts.split(self.width, -1), strict=True):
            hidden = hidden + outer(F.silu(inner(hidden) + shift))
        return self.last(hidden)
