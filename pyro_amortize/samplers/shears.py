"""A sparse triangular map, which takes the correlations of neighbouring coordinates out of a posterior."""

from typing import NamedTuple, Self

import numpy as np
import torch
from scipy import sparse
from scipy.sparse.linalg import spsolve_triangular
from torch import Tensor

_RIDGE = 1e-3


class Shears(NamedTuple):
    """The map I + C of each data set, where C[earlier, later] = weight and every other entry is 0.

    All fields are `(B, m)`, in rising order of `later`. An entry that only fills a place has the weight 0.
    """

    earlier: Tensor
    later: Tensor
    weights: Tensor

    @classmethod
    def none(cls, z: Tensor) -> Self:
        """The identity, for points like `z (B, n, d)`."""
        places = z.new_zeros(len(z), 0, dtype=torch.long)
        return cls(places, places, z.new_zeros(len(z), 0))

    @classmethod
    def fit(cls, neighbours: Tensor, gradient: Tensor) -> Self:
        """So that the transpose leaves each of the gradients `(B, n, d)` uncorrelated with its neighbours'.

        Their covariance is the mean precision, so this is its factorised sparse approximate inverse
        (Kolotilina and Yeremin 1993, https://doi.org/10.1137/0614004). It is exact for independent blocks.

        Args:
            neighbours: `(B, d, k)`, some earlier coordinates for each, and -1 in the places that are left.
        """
        is_used, owners = neighbours >= 0, torch.arange(len(gradient), device=gradient.device)[:, None, None]
        columns = (gradient - gradient.mean(1, keepdim=True)).mT.contiguous()
        sizes = columns.norm(dim=2, keepdim=True).clamp_min(1e-30)
        columns = (columns / sizes).nan_to_num(0.0, 0.0, 0.0)
        around = columns[owners, neighbours] * is_used[..., None]
        products = around @ around.mT
        products.diagonal(dim1=2, dim2=3).add_(_RIDGE)
        weights = -torch.linalg.solve(products, around @ columns[..., None])[..., 0]
        weights = (weights * sizes / sizes[owners, neighbours, 0]).nan_to_num(0.0, 0.0, 0.0)
        places = (~is_used).flatten(1).byte().argsort(dim=1, stable=True)[:, : int(is_used.sum((1, 2)).max())]
        return cls(
            neighbours.flatten(1).gather(1, places).clamp_min(0),
            places // max(neighbours.shape[2], 1),
            weights.flatten(1).gather(1, places),
        )

    def times(self, x: Tensor) -> Tensor:
        """Of points `(B, n, d)`."""
        return self._added(x, self.later, self.earlier)

    def transposed_times(self, x: Tensor) -> Tensor:
        return self._added(x, self.earlier, self.later)

    def solve(self, x: Tensor) -> Tensor:
        """The inverse of `times`."""
        if not self.weights.shape[1]:
            return x
        batch, count, dim = x.shape
        earlier, later, weights = (part.cpu().numpy() for part in self)
        rows, columns = ((own + dim * np.arange(batch)[:, None]).astype(np.int32) for own in (earlier, later))
        matrix = sparse.csr_matrix((weights.ravel(), (rows.ravel(), columns.ravel())), (batch * dim,) * 2)
        matrix += sparse.identity(batch * dim, weights.dtype, "csr")
        solved = spsolve_triangular(matrix, x.mT.reshape(-1, count).cpu().numpy(), lower=False)
        return torch.from_numpy(solved).to(x).view(batch, dim, count).mT

    def after(self, scale: Tensor) -> "Shears":
        """The S' for which S diag(scale) = diag(scale) S', with `scale (B, d)`."""
        ratios = scale.gather(1, self.later) / scale.gather(1, self.earlier)
        return self._replace(weights=self.weights * ratios)

    def select(self, rows: Tensor) -> "Shears":
        return Shears(*(part[rows] for part in self))

    def _added(self, x: Tensor, sources: Tensor, targets: Tensor) -> Tensor:
        if not self.weights.shape[1]:
            return x
        terms = self.weights[:, None] * x.gather(2, sources[:, None].expand(-1, x.shape[1], -1))
        return x.scatter_add(2, targets[:, None].expand_as(terms), terms)
