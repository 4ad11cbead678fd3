"""Preconditioners: closed-form guesses at a posterior's location and scale, and the choice of features."""

import math
from collections import deque
from collections.abc import Iterator
from copy import deepcopy

import torch
from torch import Tensor, nn

from pyro_amortize.budget import Budget
from pyro_amortize.summaries.layers import spread_rows, squash

ROUNDS = 14
DEGREES_OF_FREEDOM = 4.0
PRUNING = 3.0  # a weight must explain about this many times its noise to stay
FEW_ROWS = (
    30  # for each feature. With fewer, a fit can follow its noise, so a fifth are held out to judge it.
)
MAX_WORK = 4e8  # multiplications a round
MAX_GRAM_VALUES = 2**23  # beyond this, all coordinates share one regression matrix

MIN_FEATURES = 32
SIMULATIONS_FOR_A_FEATURE = 5000  # with as many, a network sorts the features out itself
MAX_ROWS, MAX_CROSSED = 20_000, 12
THRESHOLD = 4.2  # standard errors
QUIET_GAIN = 0.02


class LinearPreconditioner(nn.Module):
    """loc = W f and log scale = V f, for fixed features f, with one correlation for the residuals.

    A posterior can be thousands of times narrower than its prior, which a network cannot resolve. The fit is
    iteratively reweighted least squares for Student-t errors of varying scale, and prunes features by
    automatic relevance determination (MacKay 1992), so that irrelevant ones add no noise.
    """

    loc_weights: Tensor
    scale_weights: Tensor
    scale_limits: Tensor
    correlation: Tensor
    max_work = MAX_WORK

    def __init__(self, features: int, size: int, is_full: bool) -> None:
        super().__init__()
        self.num_inputs = features
        self.register_buffer("loc_weights", torch.zeros(features + 1, size, dtype=torch.float64))
        self.register_buffer("scale_weights", torch.zeros(features + 1, size, dtype=torch.float64))
        self.register_buffer("scale_limits", torch.zeros(2, size, dtype=torch.float64))
        self.register_buffer("correlation", torch.eye(size if is_full else 0, dtype=torch.float64))

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """The location and the scale of each coordinate, in float64."""
        loc = torch.addmm(self.loc_weights[0], features.clamp(-1e15, 1e15), self.loc_weights[1:])
        log_scale = torch.addmm(self.scale_weights[0], _tamed(features), self.scale_weights[1:])
        return loc, log_scale.clamp(*self.scale_limits).exp()

    def inputs(self, features: Tensor, loc: Tensor) -> Tensor:
        """What a network that improves on the guess `loc` should read, (B, num_inputs)."""
        return squash(features)

    def is_relevant(self, feature: int) -> bool:
        """Whether the feature may say something about the latents."""
        return True

    @torch.no_grad()
    def fit(self, features: Tensor, z: Tensor, budget: Budget) -> None:
        """Fit to features (n, k) and latents (n, d). A deadline cuts the rounds short."""
        size, width = z.shape[1], features.shape[1] + 1
        shared = size * width**2 * min(len(z), 4000) > self.max_work
        rows = min(max(4000, int(self.max_work / (size * width**2))), 20_000)
        kept = spread_rows(z, rows)
        features, z = features[kept].clamp(-1e15, 1e15), z[kept].double()
        if len(z) >= FEW_ROWS * width or len(z) < 50:
            deque(self._rounds(features, z, shared, budget), 0)
            return
        is_held = torch.arange(len(z), device=z.device) % 5 == 0
        rounds = self._rounds(features[~is_held], z[~is_held], shared, budget)
        states = [
            (self._calibrate(features[is_held], z[is_held]), deepcopy(self.state_dict())) for _ in rounds
        ]
        self.load_state_dict(max(states, key=lambda state: state[0])[1])

    def _calibrate(self, features: Tensor, z: Tensor) -> float:
        """Widen or narrow the scales to the errors on held-out rows, and give their mean log density."""
        loc, scale = self(features)
        ratio = ((z - loc) / scale).abs().quantile(0.8, 0).clamp_min(1e-3) / 1.28  # of a normal
        self.scale_weights[0] += ratio.log()
        self.scale_limits += ratio.log()
        standard = (z - loc) / (ratio * scale)
        fits = (DEGREES_OF_FREEDOM + 1) / 2 * _robustness(standard).log() - (ratio * scale).log()
        return float(fits.mean().nan_to_num(-math.inf))

    def _rounds(self, features: Tensor, z: Tensor, shared: bool, budget: Budget) -> Iterator[None]:
        """Yields whenever it has set the weights: first to the prior's, then after each round."""
        size, width = z.shape[1], features.shape[1] + 1
        centre = z.median(0).values
        deviations = (z - centre).abs()
        spread = 1.48 * torch.where(deviations > 0, deviations, torch.nan).nanmedian(0).values.nan_to_num(1)
        target = (z - centre) / spread
        one = features.new_ones(len(z), 1)
        design, tamed = torch.cat([one, features], 1), torch.cat([one, _tamed(features)], 1)
        # A row with wild features must not steer the first rounds.
        caution = 1 / (1 + design.square().amax(1, keepdim=True) / 100)

        scale, residual = torch.ones_like(target), target
        none = features.new_zeros(width, size)
        self._set(centre, spread, none, none, scale, residual)
        yield
        precision = scale_precision = features.new_ones(
            size if size * width**2 <= MAX_GRAM_VALUES else 1, width
        )
        for round in range(ROUNDS):
            weights = (
                _robustness(residual / scale) / scale.square() * (caution if round < 3 else caution.sqrt())
            )
            loc_weights, precision = _regress(design, target, weights, precision, shared, round > 3)
            residual = target - design @ loc_weights
            # For a normal, E log|e| = log sd - 0.635, with variance 1.23. The floor keeps ties finite.
            logs = (residual.abs() + 0.02 * scale).log() + 0.58
            scale_weights, scale_precision = _regress(
                tamed, logs, one / 1.23, scale_precision, True, round > 3
            )
            scale = (tamed @ scale_weights).clamp(-25, 10).exp()
            self._set(centre, spread, loc_weights, scale_weights, scale, residual)
            yield
            if budget.seconds_left < 0:
                break

    def _set(
        self,
        centre: Tensor,
        spread: Tensor,
        loc_weights: Tensor,
        scale_weights: Tensor,
        scale: Tensor,
        residual: Tensor,
    ) -> None:
        """From a fit to latents that were standardised by `centre` and `spread`."""
        count, size = residual.shape
        self.loc_weights.copy_(loc_weights * spread)
        self.loc_weights[0] += centre
        self.scale_weights.copy_(scale_weights)
        self.scale_weights[0] += spread.log()
        log_scale = (scale * spread).log()
        self.scale_limits.copy_(torch.stack([log_scale.amin(0) - 3, log_scale.amax(0) + 1]))
        if len(self.correlation) and count > 10 * size:
            standard = (residual / scale).clamp(-6, 6)
            covariance = standard.T @ standard / count
            self.correlation.copy_(
                torch.linalg.cholesky(covariance + 1e-9 * torch.eye(size, device=scale.device))
            )


def _tamed(features: Tensor) -> Tensor:
    return features.clamp(-6, 6)


def _robustness(standard: Tensor) -> Tensor:
    return (DEGREES_OF_FREEDOM + 1) / (DEGREES_OF_FREEDOM + standard.square())


def _regress(
    design: Tensor, target: Tensor, weights: Tensor, precision: Tensor, shared: bool, prune: bool
) -> tuple[Tensor, Tensor]:
    """Weighted ridge regressions, one for each column of `target`, and their updated prior precisions."""
    if shared or len(precision) < target.shape[1]:
        level = weights.median(0).values
        weights = (weights / level).log().mean(1, keepdim=True).exp()
        level = level if len(precision) > 1 else level.median()[None]
        gram = level[:, None, None] * (design.T @ (weights * design))
        moment = (design.T @ (weights * target) * level).T
    else:
        gram = torch.stack([design.T @ (column[:, None] * design) for column in weights.T])
        moment = (design.T @ (weights * target)).T
    gram = gram + torch.diag_embed(precision)
    unit = gram.diagonal(dim1=1, dim2=2).rsqrt()
    ridge = 1e-13 * torch.eye(design.shape[1], dtype=design.dtype, device=design.device)
    covariance = (
        torch.linalg.inv(gram * unit[:, None] * unit[..., None] + ridge) * unit[:, None] * unit[..., None]
    )
    solution = (moment[:, None] @ covariance)[:, 0] if len(covariance) > 1 else moment @ covariance[0]
    if prune:
        determined = (1 - precision * covariance.diagonal(dim1=1, dim2=2)).clamp_min(1e-6)
        squares = solution.square().view(len(precision), -1, design.shape[1]).amax(1)
        precision = (PRUNING * determined / squares).nan_to_num(math.inf).clamp(1e-6, 1e24)
        precision[:, 0] = 1e-6
    return solution.T, precision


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
        kept = spread_rows(z, MAX_ROWS)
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
