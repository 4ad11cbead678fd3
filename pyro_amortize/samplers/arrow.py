"""Normals whose precision is an arrowhead matrix: a dense border, and a small block for each group.

Such a precision has a Cholesky factor with the same pattern, so all work is linear in the number of groups
(Rue and Held 2005, "Gaussian Markov Random Fields", section 2.4). With no groups it is an ordinary normal.
"""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor


@dataclass(frozen=True)
class ArrowFactor:
    """N triangular factors T of covariances T T'. A vector holds the border, then (block, groups) flattened.

    Attributes:
        columns: (N, border + block, size). One row for each of the border's columns of T. The groups' columns
            do not overlap, so those of all groups share `block` rows (Curtis, Powell and Reid 1974).
    """

    columns: Tensor
    border: int

    @classmethod
    def diagonal_of(cls, diagonal: Tensor, border: int, block: int) -> Self:
        factor = cls(diagonal.new_zeros(len(diagonal), border + block, diagonal.shape[1]), border)
        factor.columns.scatter_(1, factor.colours.expand(len(diagonal), 1, -1), diagonal[:, None])
        return factor

    @property
    def block(self) -> int:
        return self.columns.shape[1] - self.border

    @property
    def groups(self) -> int:
        return (self.columns.shape[2] - self.border) // max(self.block, 1)

    @property
    def colours(self) -> Tensor:
        """For each coordinate, the row of `columns` that holds its column."""
        rows = torch.arange(self.columns.shape[1], device=self.columns.device)
        return torch.cat([rows[: self.border], rows[self.border :].repeat_interleave(self.groups)])

    @property
    def diagonal(self) -> Tensor:
        return self.columns.gather(1, self.colours.expand(len(self.columns), 1, -1))[:, 0]

    def column_products(self, other: Tensor) -> Tensor:
        """The diagonal (N, size) of T' V, for V stored as `columns` is."""
        products = self.columns * other
        blocks = self._grouped(products[:, self.border :]).sum(2)
        return torch.cat([products[:, : self.border].sum(2), blocks.flatten(1)], 1)

    def stretched(self, left: Tensor, right: Tensor) -> Self:
        """diag(left) T diag(right), for both (N, size)."""
        columns = self.columns * left[:, None]
        columns[:, : self.border] *= right[:, : self.border, None]
        self._grouped(columns[:, self.border :]).mul_(self._grouped(right)[:, :, None])
        return replace(self, columns=columns)

    def times(self, vectors: Tensor) -> Tensor:
        """T v, for vectors (N, n, size)."""
        result = vectors[..., : self.border] @ self.columns[:, : self.border]
        own, blocks = self._grouped(vectors), self._blocks
        for j in range(self.block):
            self._grouped(result)[:, :, : j + 1].addcmul_(own[:, :, j, None], blocks[:, None, j, : j + 1])
        return result

    def transposed_times(self, vectors: Tensor) -> Tensor:
        """T' v."""
        result = torch.zeros_like(vectors)
        result[..., : self.border] = vectors @ self.columns[:, : self.border].mT
        own, blocks = self._grouped(vectors), self._blocks
        for i in range(self.block):
            self._grouped(result)[:, :, i:].addcmul_(own[:, :, i, None], blocks[:, None, i:, i])
        return result

    def solve(self, vectors: Tensor) -> Tensor:
        """The inverse of `times`."""
        border, blocks = self.border, self._blocks
        corner = self.columns[:, :border, :border]
        top = torch.linalg.solve_triangular(corner, vectors[..., :border], upper=False, left=False)
        rest, solved = self._grouped(vectors - top @ self.columns[:, :border]), []
        for j in reversed(range(self.block)):
            solved.append(rest[:, :, j] / blocks[:, None, j, j])
            rest = rest - solved[-1][:, :, None] * blocks[:, None, j]
        return torch.cat([top, *reversed(solved)], -1)

    def whitening(self, precision: Tensor, ridge: float = 1e-4) -> Self:
        """The factor of the inverse of H, given T' H T stored as `columns` is.

        The groups are eliminated first, and the border's Schur complement last. A matrix that is not positive
        definite is replaced by one of its size that is, and `ridge` bounds how much T can grow.
        """
        border, block = self.border, self.block
        coupling = self._grouped(precision[:, :border]).transpose(1, 2)
        rows = torch.cat([self._grouped(precision[:, border:]), self._blocks, coupling], 2)
        for j in range(block):
            rows[:, j] *= (rows[:, j, j, None].abs() + ridge).rsqrt()
            rows[:, j + 1 :] -= rows[:, j, j + 1 : block, None] * rows[:, j, None]
        blocks, coupling = rows[:, :, block : 2 * block], rows[:, :, 2 * block :].transpose(1, 2)

        columns = self.columns.clone()
        self._grouped(columns[:, border:]).copy_(blocks)
        for j in range(block):
            self._grouped(columns[:, :border]).addcmul_(coupling[:, :, j, None], blocks[:, None, j], value=-1)
        corner, coupling = precision[:, :border, :border], coupling.flatten(2)
        schur = torch.baddbmm(corner + corner.mT, coupling, coupling.mT, beta=0.5, alpha=-1)
        schur.diagonal(dim1=1, dim2=2).add_(ridge + ridge / 10 * corner.diagonal(dim1=1, dim2=2).abs())
        lower, failed = torch.linalg.cholesky_ex(schur)
        if failed.any():
            lower[failed > 0] = schur[failed > 0].abs().sum(2).sqrt().diag_embed()
        columns[:, :border] = torch.linalg.solve_triangular(lower, columns[:, :border], upper=False)
        return replace(self, columns=columns)

    @property
    def _blocks(self) -> Tensor:
        """(N, column, row, groups)."""
        return self._grouped(self.columns[:, self.border :])

    def _grouped(self, vectors: Tensor) -> Tensor:
        return vectors[..., self.border :].unflatten(-1, (self.block, self.groups))


class BlendedFactor:
    """For each of (B, n) vectors its own T, a weighted sum of K factors, whose border is never formed.

    Args:
        columns: (B, K, colours, size).
        weights: (B, n, K).
    """

    def __init__(self, columns: Tensor, weights: Tensor, border: int) -> None:
        self.columns, self.weights, self.border = columns, weights, border
        self._dense = columns[:, :, :border].flatten(1, 2)
        self._groups = self._formed(columns[:, :, border:, border:], 0)

    def times(self, vectors: Tensor) -> Tensor:
        top, rest = vectors.tensor_split([self.border], 2)
        result = (self.weights[..., None] * top[:, :, None]).flatten(2) @ self._dense
        result[..., self.border :] += self._groups.times(rest.flatten(0, 1)[:, None]).view(rest.shape)
        return result

    def transposed_times(self, vectors: Tensor) -> Tensor:
        each = (self._dense @ vectors.mT).unflatten(1, (self.columns.shape[1], self.border))
        top, rest = each.mul_(self.weights.mT.contiguous()[:, :, None]).sum(1).mT, vectors[..., self.border :]
        return torch.cat(
            [top, self._groups.transposed_times(rest.flatten(0, 1)[:, None]).view(rest.shape)], 2
        )

    def solve(self, vectors: Tensor) -> Tensor:
        return (
            self._formed(self.columns, self.border).solve(vectors.flatten(0, 1)[:, None]).view(vectors.shape)
        )

    def _formed(self, columns: Tensor, border: int) -> ArrowFactor:
        return ArrowFactor(
            (self.weights @ columns.flatten(2)).flatten(0, 1).unflatten(1, columns.shape[2:]), border
        )
