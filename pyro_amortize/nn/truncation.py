"""The region that a prior is truncated to: a union of ellipsoids round a posterior."""

import warnings

import torch
from torch import Tensor, nn

TAIL, MARGIN = 1e-3, 0.6  # the share of the draws that the ellipsoids leave out, and the sds then added
DRAWS_FOR_A_COVARIANCE = 20  # for each coordinate


class Truncation(nn.Module):
    """The points z with |scale_k^-1 (z - loc_k)| < radius_k for some k, in the global coordinates.

    It stands for a level set of the posterior's density, but needs no density, is cheap to test, and can be
    saved with no data.
    """

    loc: Tensor
    scale: Tensor
    radius: Tensor

    def __init__(self, count: int, size: int) -> None:
        super().__init__()
        for name, shape in {"loc": (size,), "scale": (size, size), "radius": ()}.items():
            self.register_buffer(name, torch.zeros(count, *shape, dtype=torch.float64))

    @classmethod
    def around(cls, draws: Tensor, counts: tuple[int, ...] = (1, 4, 12, 24)) -> "Truncation":
        """A level set of a normal mixture fitted to draws (n, d), of as many components as the BIC allows."""
        from sklearn.exceptions import ConvergenceWarning
        from sklearn.mixture import GaussianMixture

        draws = draws.double()
        draws = draws.clamp(*draws.quantile(draws.new_tensor([TAIL / 4, 1 - TAIL / 4]), 0))
        centre, spread = draws.mean(0), draws.std(0).clamp_min(1e-12)
        points, fits = ((draws - centre) / spread).cpu().numpy(), []
        for count in counts:
            with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
                fit = GaussianMixture(count, max_iter=30, random_state=0).fit(points)
            fits.append((fit.bic(points), fit))
            is_full = 4 * count * DRAWS_FOR_A_COVARIANCE * draws.shape[1] > len(draws)
            if is_full or (count > 1 and fits[-1][0] > fits[-2][0]):
                break
        fit = min(fits, key=lambda pair: pair[0])[1]
        region = cls(*fit.means_.shape).to(draws.device)
        region.loc.copy_(centre + spread * draws.new_tensor(fit.means_))
        region.scale.copy_(spread[:, None] * torch.linalg.cholesky(draws.new_tensor(fit.covariances_)))
        peaks = draws.new_tensor(fit.weights_).log() - region.log_dets
        level = (peaks - region._distances(draws).square() / 2).amax(-1).quantile(TAIL)
        region.radius.copy_((2 * (peaks - level)).clamp_min(0).sqrt() + MARGIN)
        return region

    def joined(self, points: Tensor) -> "Truncation":
        """With a copy of the largest ellipsoid round each of these points (n, d)."""
        largest = (self.log_dets + self.loc.shape[1] * self.radius.log()).argmax()
        region = Truncation(len(self.loc) + len(points), self.loc.shape[1]).to(self.loc.device)
        region.loc.copy_(torch.cat([self.loc, points.double()]))
        for name in ("scale", "radius"):
            own = getattr(self, name)
            getattr(region, name).copy_(torch.cat([own, own[largest].expand(len(points), *own.shape[1:])]))
        return region

    @property
    def log_dets(self) -> Tensor:
        return self.scale.diagonal(dim1=1, dim2=2).log().sum(1)

    def depth(self, z: Tensor) -> Tensor:
        """How many sds inside the region each point of z (..., d) lies; negative outside."""
        return (self.radius - self._distances(z)).amax(-1)

    def edge_share(self, z: Tensor) -> Tensor:
        """The share (B,) of draws (B, n, d) in or beyond the margin, where a posterior is being cut off."""
        return (~(self.depth(z) > MARGIN)).double().mean(-1)

    def _distances(self, z: Tensor) -> Tensor:
        z = z[..., : self.loc.shape[1]].double()
        pairs = zip(self.loc, torch.linalg.inv(self.scale), strict=True)
        return torch.stack([((z - loc) @ inverse.T).norm(dim=-1) for loc, inverse in pairs], -1)
