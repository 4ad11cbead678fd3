"""A `Metric` whose cost is linear in the dimension, and its estimate from draws and their gradients."""

import math
from typing import NamedTuple, Self

import torch
from torch import Generator, Tensor

from pyro_amortize.samplers.integrators import RANK_STEP

_MIN_STRETCH = 1.2  # a direction that is off by less is not worth its arithmetic
_RIDGE = 1e-7  # keeps a covariance of few draws invertible


class LowRank(NamedTuple):
    """A scale for each coordinate, and a stretch along a few directions. See `Metric` for the shapes."""

    scale: Tensor
    vectors: Tensor
    stretch: Tensor
    ranks: Tensor

    @classmethod
    def diagonal(
        cls, z: Tensor, gradient: Tensor | None, max_widening: float, old: Tensor | float = 0.1
    ) -> Self:
        """`sqrt(sd(z) / sd(gradient))`, at most `max_widening` times sd(z). Where that fails, `old` stays."""
        scale = _centred(z).square().mean(1, keepdim=True).sqrt()
        if gradient is not None:
            scale = scale * _centred(gradient * scale).square().mean(1, keepdim=True).pow(-0.25).clamp_max(
                max_widening
            )
        scale = scale.where(scale.square().isfinite() & (scale > 0), old)
        return cls(scale, scale.mT[..., :0], scale[..., :0], scale.new_zeros(len(z), dtype=torch.long))

    def updated(
        self, rng: Generator, z: Tensor, gradient: Tensor | None, max_widening: float, rank: int
    ) -> "LowRank":
        """A better metric of up to `rank` directions, from draws `(B, n, d)` and their gradients.

        Its covariance is the geometric mean of the draws' covariance and the inverse of the gradients', which
        is exact for a Gaussian even before the chains have mixed (Seyboldt et al., arXiv 2603.18845). The
        directions are sought where the scaled draws, or their gradients, spread most.
        """
        diagonal, (count, dim) = self.diagonal(z, gradient, max_widening, self.scale), z.shape[1:]
        if not (rank := min(rank, count // 4)) or dim == 1:
            return diagonal
        parts = [z / diagonal.scale, *([] if gradient is None else [gradient * diagonal.scale])]
        parts = [_centred(part).nan_to_num(0.0, 0.0, 0.0).clamp(-1e12, 1e12) for part in parts]
        basis, least = torch.eye(dim).to(z).expand(len(z), -1, -1), _MIN_STRETCH
        if rank < dim:
            basis = torch.linalg.qr(
                torch.cat([_widest(rng, part, -(-rank // len(parts))) for part in parts], 2)
            ).Q
            parts, least = [part @ basis for part in parts], max(least, (2 + math.sqrt(dim / count)) ** 0.5)
        axes, stretch = _principal_axes(*(part.double() for part in parts), max_widening=max_widening)
        sizes, order = stretch.log().abs().sort(descending=True)
        ranks = (sizes > math.log(least)).sum(1)
        kept = int(ranks.max())
        stretch = stretch.gather(1, order).where(sizes > math.log(least), 1.0)[:, None, :kept].to(z)
        vectors = basis @ axes.take_along_dim(order[:, None, :kept], 2).to(z)
        pad = (0, -kept % RANK_STEP)
        vectors, stretch = torch.constant_pad_nd(vectors, pad, 0), torch.constant_pad_nd(stretch, pad, 1)
        return LowRank(diagonal.scale, vectors, stretch, ranks)

    @property
    def log_volume(self) -> Tensor:
        """`(B,)`, the logarithm of the map's determinant."""
        return self.scale.log().sum((1, 2)) + self.stretch.log().sum((1, 2))

    def unwhiten(self, u: Tensor) -> Tensor:
        return self.scale * self._stretched(u, self.stretch)

    def whiten(self, z: Tensor) -> Tensor:
        return self._stretched(z / self.scale, 1 / self.stretch)

    def whiten_gradient(self, gradient: Tensor) -> Tensor:
        return self._stretched(gradient * self.scale, self.stretch)

    def select(self, rows: Tensor) -> "LowRank":
        return LowRank(*(part[rows] for part in self))

    def _stretched(self, u: Tensor, stretch: Tensor) -> Tensor:
        return u.baddbmm(u.bmm(self.vectors) * (stretch - 1), self.vectors.mT) if stretch.shape[2] else u


def _widest(rng: Generator, values: Tensor, count: int) -> Tensor:
    """About the directions `(B, d, count)` of most spread, by subspace iteration (Halko et al. 2011)."""
    values = values / values.abs().amax((1, 2), keepdim=True).clamp_min(1e-30)
    directions = values.mT @ values.new_empty(*values.shape[:2], count).normal_(generator=rng)
    for _ in range(2):
        directions = values.mT @ (values @ torch.linalg.qr(directions).Q)
    return torch.linalg.qr(directions).Q


def _principal_axes(
    white: Tensor, slopes: Tensor | None = None, *, max_widening: float
) -> tuple[Tensor, Tensor]:
    """Of the geometric mean, with the sd along each."""
    # Without gradients nothing cancels the noise of the estimate, so it is shrunk.
    ridge = _RIDGE if slopes is not None else (4 * white.shape[2] / white.shape[1]) ** 2
    root = torch.linalg.cholesky_ex(_covariance(white, ridge)).L
    if slopes is not None:
        values, vectors = torch.linalg.eigh(_usable(root.mT @ _covariance(slopes, ridge) @ root))
        root = root @ vectors * values.clamp_min(max_widening**-4).pow(-0.25)[:, None]
    values, vectors = torch.linalg.eigh(_usable(root @ root.mT))
    return vectors, values.clamp(1e-10, 1e10).sqrt()


def _covariance(centred: Tensor, ridge: float) -> Tensor:
    covariance = centred.mT @ centred / centred.shape[1]
    variances = covariance.diagonal(dim1=1, dim2=2)
    variances.mul_(1 + ridge).add_(variances == 0)
    return covariance


def _centred(values: Tensor) -> Tensor:
    return values - values.mean(1, keepdim=True)


def _usable(matrix: Tensor) -> Tensor:
    identity = torch.eye(matrix.shape[1], dtype=matrix.dtype, device=matrix.device)
    return matrix.where((matrix.abs() < 1e100).all((1, 2), keepdim=True), identity)
