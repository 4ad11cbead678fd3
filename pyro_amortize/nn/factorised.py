"""q(z) = q(global) prod_g q(local_g | global), for a model with independent groups."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Generator, Tensor

from pyro_amortize.nn.whitening import Pushforward, Whitened
from pyro_amortize.program.layout import Layout

CHUNK = 2**15  # groups, over all draws and data sets, that the local factor sees at once


@dataclass(frozen=True)
class Factorised(Pushforward):
    """The global coordinates come first in z, then each group's.

    Attributes:
        top: The approximation of the global coordinates.
        local: From `rows` (b,) and global draws (b, n, globals) to one entry for each row, draw and group.
        rows: Which data sets these are, as `local` counts them.
    """

    top: Any
    local: Callable[[Tensor, Tensor], Whitened]
    rows: Tensor
    layout: Layout

    @property
    def has_density(self) -> bool:
        return self.top.has_density

    def __len__(self) -> int:
        return len(self.rows)

    def select(self, rows: Tensor) -> Self:
        return replace(self, top=self.top.select(rows), rows=self.rows[rows])

    def defensive(self) -> Self:
        return replace(super().defensive(), top=self.top.defensive())

    @torch.no_grad()
    def sample(self, rng: Generator, n: int) -> Tensor:
        z = self._padded(self.top.sample(rng, n))
        for _, local, part in self._blocks(z):
            part.copy_(local.sample(rng, 1).view(part.shape))
        return z

    @torch.no_grad()
    def sample_and_log_prob(self, rng: Generator, n: int) -> tuple[Tensor, Tensor]:
        return self.complete(rng, *self.top.sample_and_log_prob(rng, n))

    def complete(self, rng: Generator, top: Tensor, log_q: Tensor) -> tuple[Tensor, Tensor]:
        """Whole draws and their log density, from those of the global coordinates."""
        z, log_q = self._padded(top), log_q.to(self.layout.dtype, copy=True)
        for block, local, part in self._blocks(z):
            # The groups share one budget of heavy tails, or their product would waste every draw.
            local = replace(local, tail_share=self.tail_share / self.layout.num_groups)
            drawn, log_local = local.sample_and_log_prob(rng, 1)
            part.copy_(drawn.view(part.shape))
            log_q[block] += log_local.view(*part.shape[:2], -1).sum(-1)
        return z, log_q

    def log_prob(self, z: Tensor) -> Tensor:
        log_q = self.top.log_prob(z[..., : self.layout.global_size])
        for block, local, part in self._blocks(z):
            log_q[block] += local.log_prob(part.reshape(len(local), 1, -1)).view(*part.shape[:2], -1).sum(-1)
        return log_q

    def transport(self, noise: Tensor) -> Tensor:
        size = self.layout.global_size
        z = self._padded(self.top.transport(noise[..., :size]))
        for block, local, part in self._blocks(z):
            part.copy_(local.transport(noise[block][..., size:].reshape(len(local), 1, -1)).view(part.shape))
        return z

    def _padded(self, top: Tensor) -> Tensor:
        z = top.new_empty(*top.shape[:2], self.layout.size, dtype=self.layout.dtype)
        z[..., : top.shape[2]] = top
        return z

    def _blocks(self, z: Tensor) -> Iterator[tuple[tuple[slice, slice], Whitened, Tensor]]:
        """Blocks of data sets and draws, each with its local factors and a view of its local coordinates."""
        size, pairs = self.layout.global_size, max(1, CHUNK // self.layout.num_groups)
        draws, rows = min(z.shape[1], pairs), max(1, pairs // z.shape[1])
        for row in range(0, len(z), rows):
            for draw in range(0, z.shape[1], draws):
                block = slice(row, row + rows), slice(draw, draw + draws)
                yield block, self.local(self.rows[block[0]], z[block][..., :size]), z[block][..., size:]
