"""A `LogDensity` and an `Approximation` made of plain functions, whose `rows` choose data sets."""

import copy
from collections.abc import Callable
from typing import Self

import torch
from torch import Generator, Tensor

from pyro_amortize.samplers.interfaces import Approximation, LogDensity
from pyro_amortize.samplers.tensors import nonfinite_to_neg_inf


class _Rows:
    rows: Tensor

    def __len__(self) -> int:
        return len(self.rows)

    def select(self, rows: Tensor) -> Self:
        selected = copy.copy(self)
        selected.rows = self.rows.to(rows.device)[rows]
        return selected


class FunctionDensity(_Rows, LogDensity):
    """The posteriors of `count` data sets in `dim` coordinates, with gradients by autograd.

    Args:
        log_density: `(z (b, n, d), rows (b,)) -> (b, n)`.
        dispersed: `(rng, rows, n) -> (b, n, d)`, prior draws or other wide starts.
        cost: The work of a gradient at so many points.
    """

    dim = 0
    is_differentiable = True

    def __init__(
        self,
        log_density: Callable[[Tensor, Tensor], Tensor],
        count: int,
        dim: int,
        dispersed: Callable[[Generator, Tensor, int], Tensor],
        *,
        is_differentiable: bool = True,
        cost: Callable[[int], float] = lambda points: 1e-3 + 2e-6 * points,
    ) -> None:
        self._log_density, self._dispersed, self._cost = log_density, dispersed, cost
        self.rows, self.dim, self.is_differentiable = torch.arange(count), dim, is_differentiable

    def __call__(self, z: Tensor) -> Tensor:
        return nonfinite_to_neg_inf(self._log_density(z, self.rows.to(z.device))).to(z.dtype)

    def value_and_grad(self, z: Tensor) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            z = z.detach().requires_grad_()
            value = self._log_density(z, self.rows.to(z.device))
            # A flat density has no graph.
            (gradient,) = torch.autograd.grad(value.sum().requires_grad_(), z, materialize_grads=True)
        return nonfinite_to_neg_inf(value.detach()).to(z.dtype), gradient

    def dispersed(self, rng: Generator, n: int) -> Tensor:
        return self._dispersed(rng, self.rows, n)

    def cost(self, points: int) -> float:
        return self._cost(points)


class FunctionApproximation(_Rows, Approximation):
    """Approximate posteriors of `count` data sets.

    Args:
        draw: `(rng, rows, n) -> (b, n, d)`.
        draw_weighted: The same with the draws' log density `(b, n)`. Its tails should be heavy.
    """

    def __init__(
        self,
        count: int,
        draw: Callable[[Generator, Tensor, int], Tensor],
        draw_weighted: Callable[[Generator, Tensor, int], tuple[Tensor, Tensor]] | None = None,
    ) -> None:
        self.rows, self._draw, self._draw_weighted = torch.arange(count), draw, draw_weighted

    @property
    def has_density(self) -> bool:
        return self._draw_weighted is not None

    def sample(self, rng: Generator, n: int) -> Tensor:
        return self._draw(rng, self.rows, n)

    def sample_and_log_prob(self, rng: Generator, n: int) -> tuple[Tensor, Tensor]:
        if self._draw_weighted is None:
            raise NotImplementedError("This approximation has no density.")
        return self._draw_weighted(rng, self.rows, n)

    def log_prob(self, z: Tensor) -> Tensor:
        """It has a density only at its own draws, so it can vouch for no other point."""
        return torch.full_like(z[..., 0], -torch.inf)

    def defensive(self) -> Self:
        return self
