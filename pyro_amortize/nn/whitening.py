"""An estimator seen through each data set's own whitening, z = loc + scale r."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Generator, Tensor

from pyro_amortize.nn.estimators import Estimator
from pyro_amortize.nn.estimators.base import LogWeight, no_diffusion, standard_normal_log_prob
from pyro_amortize.randomness import uniform
from pyro_amortize.samplers.guided_chains import ChainStarts

TAIL_SHARE, TAIL_DEGREES, TAIL_SCALE = 0.1, 3.0, 1.5
MAX_TAIL_SHARE = 0.6  # of a proposal that is made defensive once more
STUDENT_DEGREES = 8.0


@dataclass(frozen=True)
class Pushforward(ABC):
    """An `Approximation` whose draws are a network's function of standard normal noise.

    Attributes:
        tail_share: The share of that noise which `sample_and_log_prob` takes from a Student-t instead.
    """

    tail_share: float = field(default=0.0, kw_only=True)

    @property
    @abstractmethod
    def has_density(self) -> bool: ...

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def select(self, rows: Tensor) -> Self: ...

    @abstractmethod
    def sample(self, rng: Generator, n: int) -> Tensor: ...

    @abstractmethod
    def sample_and_log_prob(self, rng: Generator, n: int) -> tuple[Tensor, Tensor]: ...

    @abstractmethod
    def log_prob(self, z: Tensor) -> Tensor: ...

    @abstractmethod
    def transport(self, noise: Tensor) -> Tensor:
        """Draws (B, n, d) as a fixed function of standard normal noise (B, n, d)."""

    def covers_all_modes(self, rng: Generator) -> Tensor:
        """(B,): true where it has a search of its own, and that finds no mode which it lacks."""
        return torch.zeros(len(self), dtype=torch.bool)

    @property
    def chain_starts(self) -> ChainStarts | None:
        """If it is meant to start chains, and not to be weighed."""
        return None

    def defensive(self) -> Self:
        return replace(self, tail_share=MAX_TAIL_SHARE if self.tail_share else TAIL_SHARE)

    def guided_sample(self, rng: Generator, tilt: LogWeight, n: int, strength: float) -> Tensor:
        """Biased draws (1, n, d) for one data set, which follow the gradient of `tilt`."""
        raise no_diffusion()

    def disagreement(self, rng: Generator) -> Tensor | None:
        """For a mixture, how many sds apart its members lie in each data set."""
        return None


@dataclass(frozen=True)
class Whitened(Pushforward):
    """z = loc + scale r, where `estimator` draws the residual r given `context`.

    Attributes:
        loc: (B, d).
        scale: Lower triangular (B, d, d), or (B, d) for a diagonal.
        steps: Of the estimator's solver, if it has one.
    """

    loc: Tensor
    scale: Tensor
    context: Tensor
    estimator: Estimator
    steps: int | None = None

    @property
    def has_density(self) -> bool:
        return self.estimator.has_density

    @property
    def diagonal(self) -> Tensor:
        return self.scale if self.scale.dim() == 2 else self.scale.diagonal(dim1=1, dim2=2)

    @property
    def matrix(self) -> Tensor:
        return self.scale.diag_embed() if self.scale.dim() == 2 else self.scale

    @property
    def log_det(self) -> Tensor:
        return self.diagonal.log().sum(1, keepdim=True)

    def __len__(self) -> int:
        return len(self.loc)

    def select(self, rows: Tensor) -> Self:
        return replace(self, loc=self.loc[rows], scale=self.scale[rows], context=self.context[rows])

    def whiten(self, z: Tensor) -> Tensor:
        centred = z - self.loc[:, None]
        if self.scale.dim() == 2:
            return (centred / self.scale[:, None]).float()
        return torch.linalg.solve_triangular(self.scale.mT, centred, upper=True, left=False).float()

    def unwhiten(self, residual: Tensor) -> Tensor:
        residual = residual.to(self.loc.dtype)
        if self.scale.dim() == 2:
            return torch.addcmul(self.loc[:, None], residual, self.scale[:, None])
        return torch.baddbmm(self.loc[:, None], residual, self.scale.mT)

    def sample(self, rng: Generator, n: int) -> Tensor:
        return self.unwhiten(self.estimator.sample(rng, self.context, n, self.steps))

    def sample_and_log_prob(self, rng: Generator, n: int) -> tuple[Tensor, Tensor]:
        noise, log_base = heavy_noise(rng, self.estimator.base_noise(rng, self.context, n), self.tail_share)
        residual, log_det = self.estimator.push(noise, self.context, self.steps)
        return self.unwhiten(residual), log_base - log_det - self.log_det

    def log_prob(self, z: Tensor) -> Tensor:
        """As in `sample_and_log_prob`; or for an estimator with no density, that of a Student-t."""
        if not self.has_density:
            return self.student_log_prob(z)
        noise, log_det = self.estimator.pull(self.whiten(z), self.context, self.steps)
        return heavy_log_prob(noise, self.tail_share) + log_det - self.log_det

    def student_log_prob(self, z: Tensor) -> Tensor:
        """How well the whitening alone fits."""
        return student_log_prob(self.whiten(z), STUDENT_DEGREES) - self.log_det

    def transport(self, noise: Tensor) -> Tensor:
        return self.unwhiten(self.estimator.transport(noise, self.context, self.steps))

    def guided_sample(self, rng: Generator, tilt: LogWeight, n: int, strength: float) -> Tensor:
        def of_residual(residual: Tensor) -> Tensor:
            return tilt(self.unwhiten(residual[None])[0])

        residual = self.estimator.guided_sample(rng, self.context, of_residual, n, strength, self.steps)
        return self.unwhiten(residual[None])


def student_log_prob(noise: Tensor, degrees: float, scale: float = 1.0) -> Tensor:
    """Of the spherical multivariate Student-t."""
    size = noise.shape[-1]
    constant = math.lgamma((degrees + size) / 2) - math.lgamma(degrees / 2)
    constant -= size / 2 * math.log(degrees * math.pi * scale**2)
    return constant - (degrees + size) / 2 * (noise.square().sum(-1) / (degrees * scale**2)).log1p()


def heavy_noise(rng: Generator, normal: Tensor, share: float) -> tuple[Tensor, Tensor]:
    """Turn standard normal noise, in place, into draws of a mixture with a Student-t; and give its density.

    Light tails make importance weights unbounded even when the guide is otherwise excellent.
    """
    if not share:
        return normal, standard_normal_log_prob(normal)
    flat = normal.view(-1, normal.shape[-1])
    chosen = (uniform(rng, len(flat)) < share).nonzero()[:, 0]
    chi_square = (
        flat.new_empty(len(chosen), int(TAIL_DEGREES)).normal_(generator=rng).square().mean(1, keepdim=True)
    )
    flat[chosen] *= TAIL_SCALE * chi_square.clamp_min(1e-12).rsqrt()
    return normal, heavy_log_prob(normal, share)


def heavy_log_prob(noise: Tensor, share: float) -> Tensor:
    light = math.log1p(-share) + standard_normal_log_prob(noise)
    if not share:
        return light
    return torch.logaddexp(light, math.log(share) + student_log_prob(noise, TAIL_DEGREES, TAIL_SCALE))
