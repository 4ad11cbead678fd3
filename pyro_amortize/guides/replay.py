"""Replaying a density's tensor operations, for chains that evaluate it thousands of times.

On a small batch, most of a call is spent in Pyro's handlers, `vmap` and autograd, and not in arithmetic.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

REPEATS = 64  # recording costs about as much as this many plain calls


class Replayed:
    """`log_density(z, rows)`, recorded once it has been called many times alike.

    The density's operations must not depend on the values of `z`, which `vmap` guarantees.
    """

    def __init__(self, log_density: Callable[[Tensor, Tensor], Tensor]) -> None:
        self.log_density = log_density
        self.key: tuple[Any, ...] = ()
        self.repeats = 0
        self.graph: Callable[[Tensor], tuple[Tensor, ...]] | None = None

    def __call__(self, z: Tensor, rows: Tensor) -> Tensor:
        with_gradient = z.requires_grad and torch.is_grad_enabled()
        key = (rows.tolist(), z.shape, z.dtype, with_gradient)
        if key != self.key:
            self.key, self.repeats, self.graph = key, 0, None
        self.repeats += 1
        if self.repeats == REPEATS:
            self._record(z.detach().contiguous(), rows, with_gradient)
        if self.graph is None:
            return self.log_density(z, rows)
        with torch.no_grad():
            log_p, *gradient = self.graph(z.detach().contiguous())
        return _WithGradient.apply(z, log_p, *gradient) if with_gradient else log_p

    def _record(self, z: Tensor, rows: Tensor, with_gradient: bool) -> None:
        def evaluate(z: Tensor) -> tuple[Tensor, ...]:
            z = z.detach().requires_grad_(with_gradient)
            log_p = self.log_density(z, rows)
            return log_p.detach(), *(torch.autograd.grad(log_p.sum(), z) if with_gradient else ())

        # A model that reads its data as Python numbers cannot be recorded, and goes on as it was.
        with suppress(RuntimeError):
            graph, other = make_fx(evaluate)(z).forward, z.flip(1)
            with torch.no_grad():
                replayed = graph(other)
            if all(a.allclose(b, equal_nan=True) for a, b in zip(replayed, evaluate(other), strict=True)):
                self.graph = graph


class _WithGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, z: Tensor, log_p: Tensor, gradient: Tensor) -> Tensor:
        ctx.save_for_backward(gradient)
        return log_p.clone()

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        return outer[..., None] * ctx.saved_tensors[0], None, None
