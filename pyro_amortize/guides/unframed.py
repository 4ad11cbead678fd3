"""The rival of a whitened guide: the same estimator, in the prior's own coordinates.

Where a posterior stays as wide as its prior, as mirrored modes or a curved sheet do, a frame resolves
nothing. It only moves the shape about from one data set to the next, which makes the shape harder to learn.
"""

import math
import warnings
from dataclasses import replace

import torch
from torch import Tensor, nn

from pyro_amortize.errors import PosteriorWarning
from pyro_amortize.estimators import EstimatorOptions
from pyro_amortize.guides.factors import residual_loss
from pyro_amortize.guides.frames import Frame
from pyro_amortize.guides.screening import ScreenedSkip, needs_screening
from pyro_amortize.guides.skip import LinearSkip

MOST_COORDINATES = 16  # an ODE's density, which judges the rivals, costs a network call for each
UNLOCATED = 0.85  # the share of the prior's variance that is left


class Unframed(nn.Module):
    """q(z | features, summary) with one frame for all data sets. The estimator reads them directly."""

    centre: Tensor
    spread: Tensor
    reader = None

    def __init__(
        self, features: int, summary: int, size: int, options: EstimatorOptions, budget: int | None
    ) -> None:
        super().__init__()
        self.size = size
        self.skip = (ScreenedSkip if needs_screening(features, budget) else LinearSkip)(features, size)
        self.register_buffer("centre", torch.zeros(size, dtype=torch.float64))
        self.register_buffer("spread", torch.ones(size, dtype=torch.float64))
        self.estimator = options.build(size, self.skip.num_inputs + summary, budget)
        self.estimator.recipe = self.estimator.recipe.within(budget)

    def fit(self, skip: LinearSkip, z: Tensor) -> None:
        self.skip.load_state_dict(skip.state_dict())
        self.centre.copy_(z.mean(0))
        self.spread.copy_(z.std(0).clamp_min(1e-30))

    def forward(self, features: Tensor, summary: Tensor, dtype: torch.dtype) -> Frame:
        context = torch.cat([self.skip.inputs(features, self.skip(features)[0]), summary], 1)
        loc, scale = (part.to(dtype).expand(len(context), -1) for part in (self.centre, self.spread))
        return Frame(loc, scale, context, self.estimator)

    def loss(self, features: Tensor, summary: Tensor, z: Tensor, progress: float) -> Tensor:
        frame = self(features, summary, z.dtype)
        return residual_loss(self.estimator, frame.whiten(z), frame.context, progress)


def leaves_a_direction_open(skip: LinearSkip, features: Tensor, z: Tensor) -> bool:
    """Whether the linear guess says almost nothing about some combination of the latents."""
    if z.shape[1] > MOST_COORDINATES:
        return False
    centred = z.double() - z.double().mean(0)
    whitening = torch.linalg.pinv(centred, rtol=1e-9)
    # The slopes of the residual on the latents: 1 along a direction that the guess ignores, 0 if it is exact.
    slopes = whitening @ (centred - skip(features)[0] + z.mean(0)).clamp(*centred.aminmax())
    return bool(torch.linalg.eigvals(slopes).real.max() > UNLOCATED)


def worst_log_density(frames: list[tuple[Frame, Tensor]]) -> float:
    """The mean log density of the true parameters, over the tenth of the simulations where it is lowest.

    The plain mean would reward a guide for sharpening posteriors that are already sharp, above one that
    holds up on rare data.
    """
    with warnings.catch_warnings(
        action="ignore", category=PosteriorWarning
    ):  # the floor absorbs a few errors
        parts = [replace(f, estimator=f.estimator.with_density()).log_prob(z, None) for f, z in frames]
    ordered = torch.cat(parts).flatten().nan_to_num(-1e30, 1e30, -1e30).sort().values
    floor = ordered[math.ceil(len(ordered) / 100)]
    return float(ordered[: math.ceil(len(ordered) / 10)].clamp_min(floor).mean())
