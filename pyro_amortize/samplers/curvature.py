"""The curvature of large posteriors, from differences of gradients, in time that is linear in their size.

With more coordinates than draws, the draws cannot show which coordinates or directions are correlated. The
Hessian can. It is never formed: it is mostly sparse, and the rest lies in a few directions.
"""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.sparse.linalg import ArpackError, ArpackNoConvergence, LinearOperator, eigsh
from torch import Tensor

from pyro_amortize.randomness import normal_like, permutation
from pyro_amortize.samplers.integrators import Metric
from pyro_amortize.samplers.target import Target
from pyro_amortize.samplers.tensors import spaced

_BUCKETS, _SKETCHES = 16, 3
_MIN_COUPLING = 0.1  # the partial correlation of neighbours
_MAX_NEIGHBOURS = 4  # among the coordinates before one
_STEP = 0.03  # of a difference, in the units of the metric
_PAIRS = 4  # of points, whose Hessians are averaged
_TOLERANCE = 0.02  # of an eigenvalue
_MIN_RATIO = 2.0  # of an eigenvalue to 1, or of 1 to it


@dataclass(frozen=True)
class Curvature:
    """Minus the Hessians of `target` round the draws `z (B, n, d)`."""

    target: Target
    z: Tensor

    def neighbours(self, scale: Tensor) -> Tensor:
        """`(B, d, k)`: for each coordinate, the earlier ones that are strongly coupled to it, or -1.

        A pair must be named twice, since a sketch also names some by chance.

        Args:
            scale: `(B, 1, d)`, about the sd of each coordinate given all others.
        """
        batch, _, dim = self.z.shape
        named = torch.cat([self._named_pairs(scale, self.z[:, -1 - n, None]) for n in range(_SKETCHES)])
        pairs, counts = named.unique(return_counts=True)
        pairs = pairs[counts > 1]
        owners = pairs // dim
        places = torch.arange(len(pairs), device=pairs.device) - torch.searchsorted(owners, owners)
        width = min(int(places.max()) + 1, _MAX_NEIGHBOURS) if len(pairs) else 0
        found, is_kept = pairs.new_full((batch * dim, width), -1), places < width
        found[owners[is_kept], places[is_kept]] = pairs[is_kept] % dim
        return found.view(batch, dim, width)

    def _named_pairs(self, scale: Tensor, point: Tensor) -> Tensor:
        """Each as the number (data set * d + later) * d + earlier.

        The coordinates are dealt into buckets. A bucket's are moved together, and then once more for each bit
        of their place in it, with that bit's sign. A gradient that answers to just one of them spells out its
        place (Cormode and Muthukrishnan 2005, https://doi.org/10.1145/1061318.1061325).
        """
        dim, device = point.shape[2], point.device
        members = permutation(self.target.rng, dim)
        order, bits = (
            members.argsort(),
            2 ** torch.arange((dim // _BUCKETS).bit_length(), device=device)[:, None],
        )
        signs = torch.cat([torch.ones_like(point[0]), 1 - 2 * (order // _BUCKETS & bits > 0).to(point)])
        moves = signs * (order % _BUCKETS == torch.arange(_BUCKETS, device=device)[:, None, None])
        points = point.addcmul(scale, torch.cat([0 * signs[:1], moves.flatten(0, 1)]), value=_STEP)
        gradients = self.target.value_and_grad(points)[1]
        answers = ((gradients[:, 1:] - gradients[:, :1]) * (scale / _STEP)).unflatten(1, moves.shape[:2])
        least, most = answers.abs().amin(2), answers.abs().amax(2)
        rows, buckets, own = ((least > _MIN_COUPLING) & (most < 2 * least)).nonzero().T
        spelled = answers[rows, buckets, :, own]
        places = ((spelled[:, 1:] * spelled[:, :1] < 0) * bits.T).sum(1) * _BUCKETS + buckets
        other = members[places.clamp_max(dim - 1)]
        return ((rows * dim + own.maximum(other)) * dim + own.minimum(other))[(own != other) & (places < dim)]

    def directions(self, metric: Metric, count: int) -> Tensor:
        """`(B, d, r)`: up to `count` eigenvectors that are far stiffer or softer than the `metric` has them.

        A data set with fewer than r has columns of zeros.
        """
        rows = torch.arange(len(self.z), device=self.z.device)[:, None]
        found = [self._directions(row, metric.select(row), count) for row in rows]
        return torch.nn.utils.rnn.pad_sequence(found, batch_first=True).mT

    def _directions(self, row: Tensor, metric: Metric, count: int) -> Tensor:
        """By Lanczos's method. The points are mirrored in their mean, which cancels most of their noise."""
        target, z, dim = self.target.select(row), self.z[row], self.z.shape[2]
        points = spaced(z, _PAIRS)
        points = torch.cat([points, 2 * z.mean(1, keepdim=True) - points], 1)
        gradient = target.value_and_grad(points)[1]

        def shifted(vector: np.ndarray) -> np.ndarray:
            """1 is added, because the solver's tolerance is relative."""
            u = torch.from_numpy(vector).to(z).view(1, 1, dim)
            change = gradient - target.value_and_grad(points + metric.unwhiten(_STEP * u))[1]
            change = change.nan_to_num_(0.0, 0.0, 0.0).mean(1, keepdim=True)
            return (u + metric.whiten_gradient(change) / _STEP).flatten().cpu().numpy()

        start = normal_like(target.rng, z[0, 0]).cpu().numpy()
        operator = LinearOperator((dim, dim), shifted, dtype=start.dtype)
        try:
            values, vectors = eigsh(
                operator, count, which="BE", v0=start, ncv=count + 16, maxiter=1, tol=_TOLERANCE
            )
        except ArpackNoConvergence as partial:  # the others lie in the bulk, where single ones gain nothing
            values, vectors = partial.eigenvalues, partial.eigenvectors
        except ArpackError:
            return z.new_zeros(0, dim)
        is_far = (values - 1 < 1 / _MIN_RATIO) | (values - 1 > _MIN_RATIO)
        return torch.from_numpy(vectors.T[is_far]).to(z)
