"""Whitening by an emulator of the simulator, for a model whose density is missing or slow."""

from dataclasses import dataclass

import torch
from torch import Generator, Tensor, nn

from pyro_amortize.density.joint import JointDensity
from pyro_amortize.guides.npe.laplace import LaplaceAmortizer, LaplaceConfig
from pyro_amortize.guides.npe.network import PosteriorAmortizer
from pyro_amortize.nn.whitening import Whitened
from pyro_amortize.samplers.laplace import GaussianFit, keep_finite, sigma_points
from pyro_amortize.summaries.layers import GatedMLP, squash

MIN_SD = 1e-3  # of a feature's noise, against its spread over all simulations
SHRINKAGE = 0.02  # of the noise's correlations

MAX_SIZE, MAX_FEATURES = 16, 256


class Emulator(nn.Module):
    """features | z ~ N(m(z), D(z) R D(z)), for a network's means m and sds D, and fixed correlations R.

    This is a synthetic likelihood (Wood 2010, https://doi.org/10.1038/nature09319). The map from latents to
    data is often far smoother than its inverse, so it is learned from fewer simulations. With a normal fit to
    the prior, `invert` then gives a normal posterior.
    """

    centre: Tensor
    prior_whitening: Tensor
    noise_whitening: Tensor

    def __init__(self, size: int, features: int, width: int, depth: int) -> None:
        super().__init__()
        self.trunk = GatedMLP(size, width, depth)
        self.head = nn.Linear(width, 2 * features, dtype=torch.float32)
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)
        self.register_buffer("centre", torch.zeros(size, dtype=torch.float64))
        self.register_buffer("prior_whitening", torch.eye(size, dtype=torch.float64))
        self.register_buffer("noise_whitening", torch.eye(features, dtype=torch.float64))

    def fit_prior(self, z: Tensor) -> None:
        """Before training, to the latents (n, d) of the simulations."""
        self.centre.copy_(z.double().mean(0))
        self.prior_whitening.copy_(_whitening(z.double() - self.centre, 1e-9))

    def fit_noise(self, features: Tensor, z: Tensor) -> None:
        """After training, to the same simulations' features and latents (n, 1, d)."""
        mean, sd = self(z[:, 0])
        self.noise_whitening.copy_(
            _whitening(((squash(features) - mean) / sd).clamp(-6, 6).double(), SHRINKAGE)
        )

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the sd of each squashed feature, at z (..., d)."""
        standard = ((z - self.centre) @ self.prior_whitening.T).float().clamp(-8, 8)
        mean, log_sd = self.head(self.trunk(standard)).chunk(2, -1)
        return mean, MIN_SD + log_sd.clamp_max(10).exp()

    def loss(self, rng: Generator, batch: dict[str, Tensor], progress: float) -> Tensor:
        mean, sd = self(batch["z"][:, 0])
        return (((squash(batch["features"]) - mean) / sd).square() / 2 + sd.log()).sum(1)

    def invert(self, features: Tensor, loc: Tensor, scale: Tensor, steps: int) -> GaussianFit:
        """Improve a normal guess, (B, d) and (B, d, d), by Gauss-Newton steps.

        Each step linearises the means across the guess's own width, and counts what a line misses as more
        noise (García-Fernández et al. 2015, "Posterior Linearization Filter"). The fit's `asymmetry` has each
        axis's skew, its last step, and its misfit.
        """
        data, size, dtype = squash(features)[:, None], loc.shape[1], loc.dtype
        loc, scale = loc.double(), scale.double()
        for _ in range(steps):
            mean, sd = self(sigma_points(loc, scale, 1.0))
            errors = ((data - mean) / sd.square().mean(1, keepdim=True).sqrt()).double()
            here, ahead, behind = (errors @ self.noise_whitening.T).split([1, size, size], 1)
            bends = (ahead + behind) / 2 - here
            weights = (1 + 2 * bends.square().sum(1, keepdim=True)).rsqrt()
            slopes = weights * (behind - ahead) / 2
            # The prior enters as d more observations.
            design = torch.cat([slopes, (self.prior_whitening @ scale).mT], 2)
            to_prior = ((self.centre - loc) @ self.prior_whitening.T)[:, None]
            residuals = torch.cat([weights * (here + bends.sum(1, keepdim=True)), to_prior], 2)
            covariance = torch.linalg.inv_ex(design @ design.mT).inverse
            step, root = covariance @ design @ residuals.mT, torch.linalg.cholesky_ex(covariance).L
            loc, scale = keep_finite(loc, scale, loc + (scale @ step)[..., 0], scale @ root)
        shares = design.square() / design.square().sum(2, keepdim=True)
        misfits = (shares * (residuals - step.mT @ design).square()).sum(2)
        asymmetry = torch.cat([(slopes * weights * bends).sum(2), step[..., 0], misfits], 1)
        return GaussianFit(*(part.to(dtype) for part in (loc, scale, asymmetry.nan_to_num(0, 0, 0).asinh())))


def _whitening(centred: Tensor, ridge: float) -> Tensor:
    """The inverse Cholesky factor of the rows' covariance, whose diagonal is raised by the share `ridge`."""
    covariance = centred.T @ centred / len(centred)
    covariance += (ridge * covariance.diagonal() + 1e-30).diag_embed()
    return torch.linalg.inv(torch.linalg.cholesky(covariance))


@dataclass(frozen=True)
class EmulatedConfig(LaplaceConfig):
    """The sizes of an `EmulatedAmortizer`."""

    emulator_depth: int = 3

    def build(self, own: nn.Module | None) -> "EmulatedAmortizer":
        return EmulatedAmortizer(self, self.base.build(own))


class EmulatedAmortizer(LaplaceAmortizer):
    """z = loc + scale r, where loc and scale come from inverting an `Emulator` of the data's fixed features.

    The residual r is learned from the real simulations, so the emulator's errors cost precision and do not
    change the target.
    """

    stage = "residual"

    def __init__(self, config: EmulatedConfig, base: PosteriorAmortizer) -> None:
        super().__init__(config, base)
        main = config.base.main
        self.emulator = Emulator(main.size, main.features, main.width, config.emulator_depth)

    @staticmethod
    def suits(base: PosteriorAmortizer) -> bool:
        """An emulator gains where each simulation has several features to teach it for each latent."""
        main = base.config.main
        is_small = main.size <= MAX_SIZE and 2 * main.size <= main.features <= MAX_FEATURES
        return is_small and not base.local and not base.categories

    def _fit(self, joint: JointDensity, head: Whitened) -> GaussianFit:
        features = self.base.encoder.prepare(joint.data)["features"]
        return self.emulator.invert(features, head.loc, head.matrix, self.config.newton_steps)

    def _targets(self, rng: Generator, joint: JointDensity, fitted: Whitened, z: Tensor) -> Tensor:
        return z
