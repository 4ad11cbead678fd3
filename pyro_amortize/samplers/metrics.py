"""Metrics: linear maps `z = S u` under which a posterior is about standard normal, and their estimates."""

import math
from typing import NamedTuple, Protocol

import torch
from torch import Tensor


class Metric(Protocol):
    """One map `S` for each data set. Its inverse mass matrix is `S S'`. Points are `(B, n, d)`."""

    def unwhiten(self, u: Tensor) -> Tensor:
        """S u."""

    def whiten(self, z: Tensor) -> Tensor:
        """The inverse of `unwhiten`."""

    def whiten_gradient(self, gradient: Tensor) -> Tensor:
        """S' g."""

    def select(self, rows: Tensor) -> "Metric":
        """The metrics of these data sets."""

    def updated(self, z: Tensor, gradient: Tensor | None, growth: float) -> "Metric":
        """A better metric, from draws and their gradients, at most `growth` times wider than the draws.

        Its covariance is the geometric mean of the draws' covariance and the inverse of the gradients'
        (Seyboldt et al., "Preconditioning Hamiltonian Monte Carlo by minimizing Fisher divergence").
        That is exact for a Gaussian even before the chains have mixed.
        """


class Dense(NamedTuple):
    """Any matrix `(B, d, d)`. An update is shrunk towards its axes, so updates add up to any correlation."""

    matrix: Tensor

    def unwhiten(self, u: Tensor) -> Tensor:
        return u.bmm(self.matrix.mT)

    def whiten(self, z: Tensor) -> Tensor:
        return torch.linalg.solve_ex(self.matrix.to(z), z.mT).result.mT

    def whiten_gradient(self, gradient: Tensor) -> Tensor:
        return gradient.bmm(self.matrix)

    def select(self, rows: Tensor) -> "Dense":
        return Dense(self.matrix[rows])

    def updated(self, z: Tensor, gradient: Tensor | None, growth: float) -> "Dense":
        matrix = self.matrix.double()
        slopes = None if gradient is None else gradient.double() @ matrix
        root = _dense_root(self.whiten(_centred(z.double())), slopes, growth)
        return Dense(_usable((matrix @ root).to(z.dtype), self.matrix))


class LowRank(NamedTuple):
    """`diag(scale) (I + V diag(stretch - 1) V')`: `(B, 1, d)`, orthonormal `(B, d, r)`, and `(B, 1, r)`."""

    scale: Tensor
    vectors: Tensor
    stretch: Tensor

    def unwhiten(self, u: Tensor) -> Tensor:
        return self.scale * self._stretched(u, self.stretch)

    def whiten(self, z: Tensor) -> Tensor:
        return self._stretched(z / self.scale, 1 / self.stretch)

    def whiten_gradient(self, gradient: Tensor) -> Tensor:
        return self._stretched(gradient * self.scale, self.stretch)

    def select(self, rows: Tensor) -> "LowRank":
        return LowRank(self.scale[rows], self.vectors[rows], self.stretch[rows])

    def updated(self, z: Tensor, gradient: Tensor | None, growth: float, rank: int = 24) -> "LowRank":
        """The directions are those in which the scaled draws, or their gradients, spread most."""
        scale = _usable(diagonal_scale(z, gradient, growth), self.scale)
        if gradient is None:
            return LowRank(scale, self.vectors[..., :0], self.stretch[..., :0])
        white, slopes = (part.nan_to_num(0.0, 0.0, 0.0) for part in (_centred(z) / scale, gradient * scale))
        spans = [torch.svd_lowrank(_centred(part), min(rank, *z.shape[1:]))[2] for part in (white, slopes)]
        basis = torch.linalg.qr(torch.cat(spans, 2)).Q
        root = _dense_root((white @ basis).double(), (slopes @ basis).double(), growth)
        identity = torch.eye(root.shape[1], dtype=root.dtype, device=root.device)
        axes, stretch, _ = torch.linalg.svd(_usable(root, identity))
        return LowRank(scale, basis @ axes.to(z), stretch[:, None].to(z))

    def _stretched(self, u: Tensor, stretch: Tensor) -> Tensor:
        return u.baddbmm(u.bmm(self.vectors) * (stretch - 1), self.vectors.mT)


def diagonal_metric(z: Tensor, gradient: Tensor | None, growth: float, max_dense: int = 256) -> Metric:
    """A first metric, with no correlations. Its updates are dense up to `max_dense` coordinates."""
    scale = diagonal_scale(z, gradient, growth)
    scale = scale.where(scale.isfinite() & (scale > 0), 0.1)
    if z.shape[2] <= max_dense:
        return Dense(scale[:, 0].diag_embed())
    return LowRank(scale, scale.mT[..., :0], scale[..., :0])


def diagonal_scale(z: Tensor, gradient: Tensor | None, growth: float) -> Tensor:
    """`sqrt(sd(z) / sd(gradient))`, as `(B, 1, d)`."""
    sd = _centred(z).square().mean(1, keepdim=True).sqrt()
    if gradient is None:
        return sd
    return sd * _centred(gradient * sd).square().mean(1, keepdim=True).pow(-0.25).clamp_max(growth)


def _dense_root(white: Tensor, slopes: Tensor | None, growth: float) -> Tensor:
    # Without gradients nothing cancels the noise of the estimate, so it is shrunk harder.
    shrinkage = white.shape[2] / white.shape[1] * (8.0 if slopes is None else 0.25)
    root, failed = torch.linalg.cholesky_ex(_covariance(white, shrinkage))
    root = root.masked_fill(failed[:, None, None] != 0, math.nan)
    if slopes is None:
        return root
    product = root.mT @ _covariance(slopes, shrinkage) @ root
    values, vectors = torch.linalg.eigh(product.where(product.isfinite().all((1, 2), keepdim=True), 0.0))
    return root @ vectors * values.clamp_min(growth**-4).pow(-0.25)[:, None]


def _covariance(values: Tensor, shrinkage: float) -> Tensor:
    centred = _centred(values)
    covariance = centred.mT @ centred / values.shape[1]
    covariance.diagonal(dim1=1, dim2=2).mul_(1 + shrinkage)
    return covariance / (1 + shrinkage)


def _centred(values: Tensor) -> Tensor:
    return values - values.mean(1, keepdim=True)


def _usable(new: Tensor, old: Tensor) -> Tensor:
    usable = new.square().isfinite() & (new.abs().amax(1, keepdim=True) > 0)
    return new.where(usable.all((1, 2), keepdim=True), old)
