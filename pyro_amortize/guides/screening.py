"""Turning down the features that say nothing, where there are too few simulations for a network to do so."""

import torch
from torch import Tensor

from pyro_amortize.guides.skip import LinearSkip
from pyro_amortize.summaries.scaling import squash

FEWEST_FEATURES = 32
SIMULATIONS_FOR_A_FEATURE = 5000  # with as many, a network sorts the features out itself
MOST_ROWS, MOST_CROSSED = 20_000, 12
THRESHOLD = 4.2  # standard errors
QUIET_GAIN = 0.02


def needs_screening(features: int, budget: int | None) -> bool:
    return budget is not None and features > FEWEST_FEATURES and budget < SIMULATIONS_FOR_A_FEATURE * features


class ScreenedSkip(LinearSkip):
    """A linear guess that also chooses the network's inputs: the guess, and the features that add to it.

    A feature adds to the guess if, given the guess, a low-order polynomial of its rank is correlated with a
    latent, a residual or a square of either: the generalised covariance measure of Shah and Peters 2020.
    The others are turned down and not off, so that training can still find what the test has missed.
    """

    gains: Tensor
    centre: Tensor
    spread: Tensor

    def __init__(self, features: int, size: int) -> None:
        super().__init__(features, size, thorough=True)
        self.register_buffer("gains", torch.ones(features, dtype=torch.float32))
        self.register_buffer("centre", torch.zeros(size, dtype=torch.float64))
        self.register_buffer("spread", torch.ones(size, dtype=torch.float64))
        self.num_inputs = features + size

    def inputs(self, features: Tensor, loc: Tensor) -> Tensor:
        return torch.cat([squash(features) * self.gains, squash((loc - self.centre) / self.spread)], 1)

    @torch.no_grad()
    def fit(self, features: Tensor, z: Tensor) -> None:
        super().fit(features, z)
        kept = torch.randperm(len(z), device=z.device)[:MOST_ROWS]
        features, z = features[kept], z[kept].double()
        self.centre.copy_(z.median(0).values)
        self.spread.copy_((1.48 * (z - self.centre).abs().median(0).values).clamp_min(1e-30))
        loc, scale = self(features)
        known = _basis(squash((loc - self.centre) / self.spread).double())
        if len(z) < 10 * known.shape[1]:
            return

        projection = torch.linalg.pinv(known, rtol=1e-6)

        def unexplained(values: Tensor) -> Tensor:
            return values - known @ (projection @ values)

        latents = _ranks(torch.cat([z, (z - loc) / scale], 1))
        targets = unexplained(torch.cat([latents, latents.square()], 1))
        ranks, scores = _ranks(features), []
        for polynomial in (ranks, ranks.square(), ranks**3 - 0.6 * ranks):
            own = unexplained(polynomial)
            errors = (own.square().T @ targets.square()).sqrt()
            scores.append(((own.T @ targets).abs() / (errors + 1e-6)).amax(1))
        self.gains.copy_(torch.where(torch.stack(scores).amax(0) > THRESHOLD, 1, QUIET_GAIN))


def _ranks(values: Tensor) -> Tensor:
    """Each column's ranks in (-1, 1), the same for tied values."""
    columns = values.T.contiguous()
    ordered = columns.sort().values
    ends = torch.searchsorted(ordered, columns) + torch.searchsorted(ordered, columns, right=True)
    return ends.T.double() / len(values) - 1


def _basis(values: Tensor) -> Tensor:
    """Polynomials of the columns, with their products if those are few."""
    parts = [torch.ones_like(values[:, :1]), values, values**2, values**3]
    if values.shape[1] <= MOST_CROSSED:
        first, second = torch.triu_indices(values.shape[1], values.shape[1], 1, device=values.device)
        parts.append(values[:, first] * values[:, second])
    return torch.cat(parts, 1)
