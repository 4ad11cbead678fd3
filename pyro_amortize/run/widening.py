"""A guide's answers and a tilt, as the model's twin in float64 needs them."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Generator, Tensor

from pyro_amortize.density.tilt import TiltFunction
from pyro_amortize.program.arithmetic import Float64
from pyro_amortize.samplers.interfaces import Approximation


@dataclass(frozen=True)
class WideApproximation:
    """The same approximation, with draws in float64."""

    narrow: Approximation
    dtype: torch.dtype  # its own

    @property
    def has_density(self) -> bool:
        return self.narrow.has_density

    def __len__(self) -> int:
        return len(self.narrow)

    def sample(self, rng: Generator, n: int) -> Tensor:
        return self.narrow.sample(rng, n).double()

    def sample_and_log_prob(self, rng: Generator, n: int) -> tuple[Tensor, Tensor]:
        z, log_q = self.narrow.sample_and_log_prob(rng, n)
        return z.double(), log_q.double()

    def log_prob(self, z: Tensor) -> Tensor:
        return self.narrow.log_prob(z.to(self.dtype)).double()

    def select(self, rows: Tensor) -> "WideApproximation":
        return WideApproximation(self.narrow.select(rows), self.dtype)

    def defensive(self) -> "WideApproximation":
        return WideApproximation(self.narrow.defensive(), self.dtype)


def wide_tilt(tilt: TiltFunction) -> TiltFunction:
    """The same tilt, whose own float32 tensors may meet draws in float64."""

    def wide(values: dict[str, Tensor]) -> Any:
        with Float64():
            return tilt(values)

    return wide
