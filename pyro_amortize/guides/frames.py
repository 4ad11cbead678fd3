"""An estimator seen through each data set's own whitening, z = loc + scale r."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from pyro_amortize.estimators import Estimator
from pyro_amortize.estimators.base import standard_normal_log_prob

TAIL_SHARE, TAIL_DEGREES, TAIL_SCALE = 0.1, 3.0, 1.5
LARGEST_RESIDUAL = 50.0


@dataclass(frozen=True)
class Frame:
    """`loc` is (B, d); `scale` is lower triangular (B, d, d), or (B, d) for a diagonal."""

    loc: Tensor
    scale: Tensor
    context: Tensor
    estimator: Estimator

    def __getitem__(self, rows: Tensor) -> "Frame":
        return Frame(self.loc[rows], self.scale[rows], self.context[rows], self.estimator)

    @property
    def diagonal(self) -> Tensor:
        return self.scale if self.scale.dim() == 2 else self.scale.diagonal(dim1=1, dim2=2)

    @property
    def matrix(self) -> Tensor:
        return self.scale.diag_embed() if self.scale.dim() == 2 else self.scale

    @property
    def log_det(self) -> Tensor:
        return self.diagonal.log().sum(1, keepdim=True)

    def whiten(self, z: Tensor) -> Tensor:
        centred = z - self.loc[:, None]
        if self.scale.dim() == 2:
            return (centred / self.scale[:, None]).float()
        return torch.linalg.solve_triangular(self.scale.mT, centred, upper=True, left=False).float()

    def colour(self, residual: Tensor) -> Tensor:
        residual = residual.to(self.loc.dtype)
        if self.scale.dim() == 2:
            return torch.addcmul(self.loc[:, None], residual, self.scale[:, None])
        return torch.baddbmm(self.loc[:, None], residual, self.scale.mT)

    def sample(self, n: int, steps: int | None) -> Tensor:
        """The estimator's own draws."""
        return self.colour(self.estimator.sample(self.context, n, steps))

    def weighted(self, n: int, steps: int | None, tail_share: float) -> tuple[Tensor, Tensor]:
        """Draws and their log density, with `tail_share` of the base noise drawn from a Student-t."""
        noise, log_base = heavy_noise(self.estimator.base_noise(self.context, n), tail_share)
        residual, log_det = self.estimator.push(noise, self.context, steps)
        return self.colour(residual), log_base - log_det - self.log_det

    def log_prob(self, z: Tensor, steps: int | None) -> Tensor:
        """The density of `sample`; for an estimator without one, of a Student-t in the same frame."""
        if not self.estimator.has_density:
            return self.student_log_prob(z)
        return self.estimator.log_prob(self.whiten(z), self.context, steps) - self.log_det

    def student_log_prob(self, z: Tensor) -> Tensor:
        return student_log_prob(self.whiten(z), 8.0) - self.log_det


def student_log_prob(noise: Tensor, degrees: float, scale: float = 1.0) -> Tensor:
    size = noise.shape[-1]
    constant = math.lgamma((degrees + size) / 2) - math.lgamma(degrees / 2)
    constant -= size / 2 * math.log(degrees * math.pi * scale**2)
    return constant - (degrees + size) / 2 * (noise.square().sum(-1) / (degrees * scale**2)).log1p()


def heavy_noise(normal: Tensor, share: float) -> tuple[Tensor, Tensor]:
    """Turn standard normal noise, in place, into draws of a mixture with a Student-t; and give its density.

    Light tails make importance weights unbounded even when the guide is otherwise excellent.
    """
    if not share:
        return normal, standard_normal_log_prob(normal)
    flat = normal.view(-1, normal.shape[-1])
    chosen = (torch.rand(len(flat), device=flat.device) < share).nonzero()[:, 0]
    chi_square = flat.new_empty(len(chosen), int(TAIL_DEGREES)).normal_().square().mean(1, keepdim=True)
    flat[chosen] *= TAIL_SCALE * chi_square.clamp_min(1e-12).rsqrt()
    return normal, mixture_log_prob(normal, share)


def mixture_log_prob(noise: Tensor, share: float) -> Tensor:
    light = math.log1p(-share) + standard_normal_log_prob(noise)
    return torch.logaddexp(light, math.log(share) + student_log_prob(noise, TAIL_DEGREES, TAIL_SCALE))
