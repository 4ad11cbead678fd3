"""A `Metric` whose cost is linear in the dimension, and its estimate from draws, gradients and curvature."""

import math
from functools import partial
from typing import NamedTuple, Self

import torch
from torch import Generator, Tensor

from pyro_amortize.samplers.curvature import Curvature
from pyro_amortize.samplers.integrators import RANK_STEP
from pyro_amortize.samplers.shears import Shears
from pyro_amortize.samplers.tensors import with_rows

_MIN_STRETCH = 1.2  # a direction that is off by less is not worth its arithmetic
_FIRST_DIRECTIONS = 32  # that are sought in the curvature. More are, as more have been found.
_MAX_LEVERAGE = 0.1  # of a coordinate that lies so much in the directions, too little is left to measure
_RIDGE = 1e-7  # keeps a covariance of few draws invertible


class LowRank(NamedTuple):
    """A scale for each coordinate, shears between neighbours, and a stretch along a few directions.

    See `Metric` for the shapes.
    """

    scale: Tensor
    shears: Shears
    vectors: Tensor
    stretch: Tensor
    ranks: Tensor

    @classmethod
    def of(cls, scale: Tensor, shears: Shears | None = None) -> Self:
        """With no directions."""
        ranks = scale.new_zeros(len(scale), dtype=torch.long)
        return cls(scale, shears or Shears.none(scale), scale.mT[..., :0], scale[..., :0], ranks)

    @classmethod
    def diagonal(
        cls, z: Tensor, gradient: Tensor | None, max_widening: float, old: Tensor | float = 0.1
    ) -> Self:
        """`sqrt(sd(z) / sd(gradient))`, at most `max_widening` times sd(z). Where that fails, `old` stays."""
        scale = _sd(z)
        if gradient is not None:
            scale = scale * _sd(gradient * scale).rsqrt().clamp_max(max_widening)
        return cls.of(scale.where(scale.square().isfinite() & (scale > 0), old))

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
        parts = diagonal._whitened(z, gradient)
        if rank >= dim:
            return diagonal._along(torch.eye(dim).to(z).expand(len(z), -1, -1), parts, max_widening)
        widest = torch.cat([_widest(rng, part, -(-rank // len(parts))) for part in parts], 2)
        by_chance = (2 + math.sqrt(dim / count)) ** 0.5
        return diagonal._along(torch.linalg.qr(widest).Q, parts, max_widening, by_chance)

    def updated_by(self, curvature: Curvature, gradient: Tensor, rank: int) -> "LowRank":
        """The same where draws are too few: the curvature says which neighbours and directions matter.

        The scales are measured with this metric's directions taken out, as those may swamp all else.
        """
        z = curvature.z
        neighbours = curvature.neighbours(_sd(gradient).reciprocal().fmin(_sd(z)))
        sheared = self.of(self.scale, Shears.fit(neighbours, gradient * self.scale))
        white, slopes = sheared._whitened(z, gradient)
        plain = self.diagonal(white, slopes, 1.0, 1.0).scale
        deflated = self._stretched(white, 1 / self.stretch), self._stretched(slopes, self.stretch)
        is_spanned = self.vectors.square().sum(2)[:, None] > _MAX_LEVERAGE
        rest = plain.where(is_spanned, self.diagonal(*deflated, 1.0, 1.0).scale)
        sparse = self.of(self.scale * rest, sheared.shears.after(rest[:, 0]))
        count = min(_FIRST_DIRECTIONS + 2 * self.stretch.shape[2], 2 * rank, z.shape[1] // 3, z.shape[2] // 2)
        basis = curvature.directions(sparse, count)
        return sparse._along(basis, [white / rest, slopes * rest], 1.0) if basis.shape[2] else sparse

    @property
    def log_volume(self) -> Tensor:
        """`(B,)`, the logarithm of the map's determinant."""
        return self.scale.log().sum((1, 2)) + self.stretch.log().sum((1, 2))

    def unwhiten(self, u: Tensor) -> Tensor:
        return self.scale * self.shears.times(self._stretched(u, self.stretch))

    def whiten(self, z: Tensor) -> Tensor:
        return self._stretched(self.shears.solve(z / self.scale), 1 / self.stretch)

    def whiten_gradient(self, gradient: Tensor) -> Tensor:
        return self._stretched(self.shears.transposed_times(gradient * self.scale), self.stretch)

    def select(self, rows: Tensor) -> "LowRank":
        vectors = self.vectors.mT[rows].mT
        return LowRank(
            self.scale[rows], self.shears.select(rows), vectors, self.stretch[rows], self.ranks[rows]
        )

    def with_rows(self, rows: Tensor, other: "LowRank") -> "LowRank":
        """With `other` for these data sets. Neither may have shears."""
        assert not self.shears.weights.numel() + other.shears.weights.numel()
        rank = max(self.stretch.shape[2], other.stretch.shape[2])

        def parts(metric: LowRank) -> tuple[Tensor, ...]:
            spare = 0, rank - metric.stretch.shape[2]
            stretch = torch.constant_pad_nd(metric.stretch, spare, 1)
            return metric.scale, torch.constant_pad_nd(metric.vectors, spare, 0), stretch, metric.ranks

        scale, vectors, stretch, ranks = map(partial(with_rows, rows), parts(self), parts(other))
        return LowRank(scale, self.shears, vectors, stretch, ranks)

    def _stretched(self, u: Tensor, stretch: Tensor) -> Tensor:
        return u.baddbmm(u.bmm(self.vectors) * (stretch - 1), self.vectors.mT) if stretch.shape[2] else u

    def _whitened(self, z: Tensor, gradient: Tensor | None) -> list[Tensor]:
        parts = [self.whiten(z), *([] if gradient is None else [self.whiten_gradient(gradient)])]
        return [_centred(part).nan_to_num_(0.0, 0.0, 0.0).clamp_(-1e12, 1e12) for part in parts]

    def _along(
        self, basis: Tensor, parts: list[Tensor], max_widening: float, least: float = _MIN_STRETCH
    ) -> "LowRank":
        """With the directions in the span of `basis (B, d, k)` that the `_whitened` parts show to be off."""
        axes, stretch = _principal_axes(*((x @ basis).double() for x in parts), max_widening=max_widening)
        sizes, order = stretch.log().abs().sort(descending=True)
        ranks = (sizes > math.log(least)).sum(1)
        kept = int(ranks.max())
        stretch = stretch.gather(1, order).where(sizes > math.log(least), 1.0)[:, None, :kept].to(basis)
        rows = axes.take_along_dim(order[:, None, :kept], 2).to(basis).mT @ basis.mT
        spare = -kept % RANK_STEP
        vectors = torch.constant_pad_nd(rows, (0, 0, 0, spare), 0).mT  # as machine code reads them
        return self._replace(
            vectors=vectors, stretch=torch.constant_pad_nd(stretch, (0, spare), 1), ranks=ranks
        )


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


def _sd(values: Tensor) -> Tensor:
    return _centred(values).square_().mean(1, keepdim=True).sqrt()


def _usable(matrix: Tensor) -> Tensor:
    identity = torch.eye(matrix.shape[1], dtype=matrix.dtype, device=matrix.device)
    return matrix.where((matrix.abs() < 1e100).all((1, 2), keepdim=True), identity)
