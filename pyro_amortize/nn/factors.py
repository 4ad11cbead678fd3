"""The conditional densities q(z | features, summary) that a guide is a product of.

A posterior can be thousands of times narrower than its prior, so most factors whiten it first, and leave
only the residual to their estimator.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Generator, Tensor, nn
from torch.nn import functional

from pyro_amortize.budget import Budget
from pyro_amortize.configs import Config
from pyro_amortize.nn.estimators import Estimator, EstimatorOptions, Regime
from pyro_amortize.nn.preconditioners import LinearPreconditioner, SelectingPreconditioner, needs_selection
from pyro_amortize.nn.whitening import Whitened
from pyro_amortize.summaries.layers import GatedMLP, ResidualMLP, squash

MAX_FULL = 48  # coordinates up to which scales are full matrices
MAX_RESIDUAL = 50.0
PRECONDITIONERS = {"linear": LinearPreconditioner, "selecting": SelectingPreconditioner}


@dataclass(frozen=True)
class FactorConfig(Config):
    """The sizes of a `Factor`.

    Attributes:
        kind: The name of its class.
        features: The number of fixed features that it reads.
        summary: The number of learned ones.
        size: The number of its coordinates.
        width: Hidden units.
        estimator: With every size resolved.
        preconditioner: A key of `PRECONDITIONERS`.
        is_full: Whether scales are triangular matrices, and not diagonal.
    """

    kind: str
    features: int
    summary: int
    size: int
    width: int
    estimator: EstimatorOptions
    preconditioner: str = "linear"
    is_full: bool = False

    @classmethod
    def chosen(
        cls, features: int, summary: int, size: int, width: int, options: EstimatorOptions, regime: Regime
    ) -> "FactorConfig":
        """A `WhitenedFactor` with the default choices."""
        preconditioner = "selecting" if needs_selection(features, regime.num_simulations) else "linear"
        sizes = features, summary, size, width, options.resolved(size, regime)
        return cls(WhitenedFactor.__name__, *sizes, preconditioner, size <= MAX_FULL)

    def build(self) -> "Factor":
        return Factor.kinds[self.kind](self)


class Factor(nn.Module, ABC):
    """q(z | features, summary), for fixed features (B, k) and a learned summary (B, m)."""

    kinds: ClassVar[dict[str, type["Factor"]]] = {}
    estimator: Estimator

    def __init_subclass__(cls) -> None:
        Factor.kinds[cls.__name__] = cls

    def __init__(self, config: FactorConfig) -> None:
        super().__init__()
        self.config, self.size = config, config.size
        kind = PRECONDITIONERS[config.preconditioner]
        self.preconditioner = kind(config.features, config.size, config.is_full)

    def initialise(self, features: Tensor, z: Tensor, budget: Budget) -> None:
        """Fit what has a closed form, to one draw (n, d) for each row of features."""
        self.preconditioner.fit(features, z, budget)

    def pretraining(self) -> nn.Module | None:
        """An objective to train first. Its parameters are then held still."""
        return None

    @abstractmethod
    def forward(self, features: Tensor, summary: Tensor, dtype: torch.dtype) -> Whitened: ...

    def loss(self, rng: Generator, features: Tensor, summary: Tensor, z: Tensor, progress: float) -> Tensor:
        """The loss (B,) of draws (B, n, d)."""
        q = self(features, summary, z.dtype)
        residual = residual_loss(rng, self.estimator, q.whiten(z).detach(), q.context, progress)
        return self._whitening_loss(q, z).float() + residual

    def _whitening_loss(self, q: Whitened, z: Tensor) -> Tensor:
        return q.log_det[:, 0]


class WhitenedFactor(Factor):
    """A network corrects the preconditioner's location and scale, under a Student-t loss of its own."""

    def __init__(self, config: FactorConfig) -> None:
        super().__init__(config)
        self.is_full = config.is_full and config.size > 1
        self.trunk = self._trunk(self.preconditioner.num_inputs + config.summary + 1, config.width)
        outputs = 2 * self.size + self.is_full * self.size * (self.size - 1) // 2
        self.head = nn.Linear(config.width, outputs, dtype=torch.float32)
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)
        self.estimator = config.estimator.build(self.size, config.width)

    def forward(self, features: Tensor, summary: Tensor, dtype: torch.dtype) -> Whitened:
        anchor, unit = (part.to(dtype) for part in self.preconditioner(features))
        inputs = torch.cat([self.preconditioner.inputs(features, anchor), summary], 1)
        context = self.trunk(functional.pad(inputs, (0, 1)))
        output = self.head(context).to(dtype)
        shift, log_diagonal, below = output.tensor_split([self.size, 2 * self.size], 1)
        diagonal = (10 * (log_diagonal / 10).tanh()).exp()
        if not self.is_full:
            return Whitened(anchor + unit * shift, unit * diagonal, context, self.estimator)
        basis = unit[..., None] * self.preconditioner.correlation.to(dtype)
        rows, columns = torch.tril_indices(self.size, self.size, -1, device=output.device)
        lower = torch.eye(self.size, dtype=dtype, device=output.device).repeat(len(output), 1, 1)
        lower[:, rows, columns] = below / math.sqrt(self.size)
        loc = anchor + (basis @ shift[..., None])[..., 0]
        return Whitened(loc, basis @ (diagonal[..., None] * lower), context, self.estimator)

    def _trunk(self, inputs: int, width: int) -> nn.Module:
        return ResidualMLP(inputs, width, width, 2)

    def _whitening_loss(self, q: Whitened, z: Tensor) -> Tensor:
        # The estimator's loss pays for the volume too, or validation would favour wide whitenings.
        return q.log_det[:, 0].detach() - q.student_log_prob(z).mean(1)


class PretrainedFactor(WhitenedFactor):
    """The whitening is trained first and then held still, and the estimator has its own context network.

    On limited simulations the two overfit at different times, and a whitening that keeps moving blurs the
    fine structure of the residual. It reads no learned summary.
    """

    def __init__(self, config: FactorConfig) -> None:
        super().__init__(config)
        inputs = self.preconditioner.num_inputs + 2 * self.size
        self.context_network = ResidualMLP(inputs, config.width, config.width, 1)

    def pretraining(self) -> nn.Module:
        return _WhiteningAlone(self)

    def forward(self, features: Tensor, summary: Tensor, dtype: torch.dtype) -> Whitened:
        q = super().forward(features, summary, dtype)
        anchor, unit = self.preconditioner(features)
        moved = torch.cat([(q.loc - anchor) / unit, (q.diagonal / unit).log()], 1)
        inputs = torch.cat([self.preconditioner.inputs(features, anchor), squash(moved)], 1)
        return replace(q, context=self.context_network(inputs))

    def _trunk(self, inputs: int, width: int) -> nn.Module:
        return GatedMLP(inputs, width, 2)

    def _whitening_loss(self, q: Whitened, z: Tensor) -> Tensor:
        return q.log_det[:, 0]


class _WhiteningAlone(nn.Module):
    def __init__(self, factor: PretrainedFactor) -> None:
        super().__init__()
        self.parts, self.whiten = (
            nn.ModuleList([factor.trunk, factor.head]),
            super(PretrainedFactor, factor).forward,
        )

    def loss(self, rng: Generator, batch: dict[str, Tensor], progress: float) -> Tensor:
        features, z = batch["features"], batch["z"]
        return -self.whiten(features, features[:, :0].float(), z.dtype).student_log_prob(z).mean(1).float()


class UnwhitenedFactor(Factor):
    """One location and scale, the prior's, serve all data sets, and the estimator reads the data directly.

    Where a posterior stays as wide as its prior, as mirrored modes or a curved sheet do, whitening resolves
    nothing. It only moves the shape about from one data set to the next, which makes it harder to learn.
    """

    centre: Tensor
    spread: Tensor

    def __init__(self, config: FactorConfig) -> None:
        super().__init__(config)
        self.register_buffer("centre", torch.zeros(self.size, dtype=torch.float64))
        self.register_buffer("spread", torch.ones(self.size, dtype=torch.float64))
        self.embedding, context = self._embedding(self.preconditioner.num_inputs + config.summary)
        self.estimator = config.estimator.build(self.size, context)

    def forward(self, features: Tensor, summary: Tensor, dtype: torch.dtype) -> Whitened:
        inputs = self.preconditioner.inputs(features, self.preconditioner(features)[0])
        loc, scale = (part.to(dtype).expand(len(inputs), -1) for part in (self.centre, self.spread))
        return Whitened(loc, scale, self.embedding(torch.cat([inputs, summary], 1)), self.estimator)

    def _embedding(self, inputs: int) -> tuple[nn.Module, int]:
        """What the data pass through on their way to the estimator, and its number of outputs."""
        return nn.Identity(), inputs


class EmbeddingFactor(UnwhitenedFactor):
    """For data that no summary network has condensed. Gates can form products of them, such as variances."""

    def _embedding(self, inputs: int) -> tuple[nn.Module, int]:
        return GatedMLP(inputs, self.config.width, 2), self.config.width


def residual_loss(
    rng: Generator, estimator: Estimator, residual: Tensor, context: Tensor, progress: float
) -> Tensor:
    """The estimator's own loss (B,) of whitened draws (B, n, d)."""
    copies = max(1, estimator.settings.draws // residual.shape[1])
    residual = residual.clamp(-MAX_RESIDUAL, MAX_RESIDUAL).repeat(1, copies, 1)
    return estimator.loss(rng, residual, context, progress)
