"""Feature selection, for when there are too few simulations for a network to ignore irrelevant features."""

import math

import torch
from torch import Tensor

from pyro_amortize.base import Budget
from pyro_amortize.networks.preconditioners import MAX_WORK, LinearPreconditioner
from pyro_amortize.summaries.scaling import squash

MIN_FEATURES = 32
SIMULATIONS_FOR_A_FEATURE = 5000  # with as many, a network sorts the features out itself
MAX_ROWS, MAX_CROSSED = 20_000, 12
THRESHOLD = 4.2  # standard errors
QUIET_GAIN = 0.02


def needs_selection(features: int, num_simulations: int | None) -> bool:
    return features > MIN_FEATURES and (num_simulations or math.inf) < SIMULATIONS_FOR_A_FEATURE * features


class SelectingPreconditioner(LinearPreconditioner):
    """A linear guess that also chooses the network's inputs: the guess, and the features that add to it.

    A feature adds to the guess if, given the guess, a low-order polynomial of its rank is correlated with a
    latent, a residual or a square of either: the generalised covariance measure of Shah and Peters 2020
    (https://arxiv.org/abs/1804.07203).
    The others are turned down and not off, so that training can still find what the test has missed.
    """

    gains: Tensor
    centre: Tensor
    spread: Tensor
    max_work = 3 * MAX_WORK

    def __init__(self, features: int, size: int, is_full: bool) -> None:
        super().__init__(features, size, is_full)
        self.register_buffer("gains", torch.ones(features, dtype=torch.float32))
        self.register_buffer("centre", torch.zeros(size, dtype=torch.float64))
        self.register_buffer("spread", torch.ones(size, dtype=torch.float64))
        self.num_inputs = features + size

    def inputs(self, features: Tensor, loc: Tensor) -> Tensor:
        return torch.cat([squash(features) * self.gains, squash((loc - self.centre) / self.spread)], 1)

    def is_relevant(self, feature: int) -> bool:
        is_in_guess = (self.loc_weights[1 + feature].abs() > QUIET_GAIN * self.spread).any()
        return bool(self.gains[feature] == 1 or is_in_guess)

    @torch.no_grad()
    def fit(self, features: Tensor, z: Tensor, budget: Budget) -> None:
        super().fit(features, z, budget)
        kept = torch.randperm(len(z), device=z.device)[:MAX_ROWS]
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
    if values.shape[1] <= MAX_CROSSED:
        first, second = torch.triu_indices(values.shape[1], values.shape[1], 1, device=values.device)
        parts.append(values[:, first] * values[:, second])
    return torch.cat(parts, 1)
