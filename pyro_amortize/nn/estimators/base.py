"""What every conditional density estimator offers, and the helpers that they share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Self

import torch
from torch import Generator, Tensor, nn

from pyro_amortize.configs import Config
from pyro_amortize.errors import UnsupportedModelError

# Enough draws to fill a GPU, and few enough that their activations fit its memory.
ACCELERATOR_CHUNK = 2**19

LogWeight = Callable[[Tensor], Tensor]  # (n, d) -> (n,)


@dataclass(frozen=True)
class Regime:
    """The circumstances of training, from which default sizes follow.

    Attributes:
        num_simulations: How many there are, or None if there is no limit.
        is_refined: Whether the model's density will correct the draws.
    """

    num_simulations: int | None = None
    is_refined: bool = True

    @property
    def needs_accuracy(self) -> bool:
        """Whether raw accuracy counts for more than the speed of drawing."""
        return self.num_simulations is not None or not self.is_refined


@dataclass(frozen=True)
class OptimiserSettings:
    """How an estimator is best trained.

    Attributes:
        learning_rate: The peak of AdamW's schedule.
        soap: Whether to use SOAP, whose steps take longer than Adam's but achieve more.
        average: The decay of the moving average of the weights, or None for no averaging.
        effort: A multiplier of the default number of steps.
        draws: How many noise draws for each simulation pay off; the caller repeats z that often.
        phases: Each phase's share of the steps.
    """

    learning_rate: float = 4e-3
    soap: bool = True
    average: float | None = 0.99
    effort: float = 1.0
    draws: int = 1
    phases: tuple[float, ...] = (1.0,)


class Estimator(nn.Module, ABC):
    """A distribution q(z | context) over roughly whitened vectors, close to N(0, I) until trained.

    Shapes: B contexts of width c, each with n (or K) vectors of d features. All tensors are float32.
    """

    has_density: bool
    has_cheap_density = False  # whether a density costs about as much as a draw
    settings = OptimiserSettings()

    def __init__(self, features: int) -> None:
        super().__init__()
        self.features = features

    @property
    def is_identity(self) -> bool:
        """Whether it is exactly N(0, I), as a flow is until trained. Its draws then need no network."""
        return False

    def begin_phase(self, index: int) -> None:
        """Prepare for a phase of training. The context must stay a fixed function after phase 0."""

    @abstractmethod
    def loss(self, rng: Generator, z: Tensor, context: Tensor, progress: float) -> Tensor:
        """The loss (B,) of z (B, K, d) given context (B, c), at progress in [0, 1] through the phase.

        In eval mode it is a validation score that does not depend on progress.
        """

    def sample(self, rng: Generator, context: Tensor, n: int, steps: int | None = None) -> Tensor:
        """Draws (B, n, d) by the default solver."""
        return self.transport(self.base_noise(rng, context, n), context, steps)

    def transport(self, noise: Tensor, context: Tensor, steps: int | None = None) -> Tensor:
        """Draws (B, n, d) as a fixed function of standard normal noise."""
        return self.push(noise, context, steps)[0]

    def push(self, noise: Tensor, context: Tensor, steps: int | None = None) -> tuple[Tensor, Tensor]:
        """Map base noise (B, n, d) to z, with log|det dz/dnoise| (B, n). Standard normal noise gives q."""
        raise self._no_density()

    def pull(self, z: Tensor, context: Tensor, steps: int | None = None) -> tuple[Tensor, Tensor]:
        """The inverse of `push`, with log|det dnoise/dz|."""
        raise self._no_density()

    def log_prob(self, z: Tensor, context: Tensor, steps: int | None = None) -> Tensor:
        """The log density (B, n) of z (B, n, d) under the distribution that `push` draws from."""
        noise, log_det = self.pull(z, context, steps)
        return standard_normal_log_prob(noise) + log_det

    def guided_sample(
        self, rng: Generator, context: Tensor, tilt: LogWeight, n: int, strength: float, steps: int | None
    ) -> Tensor:
        """Biased draws (n, d) for one context, with the gradient of `tilt` added to a diffusion's score."""
        raise no_diffusion()

    def with_density(self) -> "Estimator":
        """This estimator, or if it has no density, the one that it imitates."""
        return self

    def base_noise(self, rng: Generator, context: Tensor, n: int) -> Tensor:
        return context.new_empty(len(context), n, self.features).normal_(generator=rng)

    def _no_density(self) -> NotImplementedError:
        return NotImplementedError(
            f"{type(self).__name__} gives draws but no density. "
            "For a density, use a flow, a score model or flow matching."
        )


class EstimatorOptions(Config, ABC):
    """A frozen dataclass that describes an estimator. The user may leave its sizes None."""

    @abstractmethod
    def resolved(self, features: int, regime: Regime) -> Self:
        """These options with every size filled in, as they are saved."""

    @abstractmethod
    def build(self, features: int, context: int) -> Estimator:
        """An untrained estimator, from resolved options."""


def no_diffusion() -> UnsupportedModelError:
    return UnsupportedModelError(
        "guidance='uncorrected' steers one diffusion, so it needs a ScoreGuide, FlowMatchingGuide or "
        "ConsistencyGuide, and a model without groups or discrete sites. Leave guidance= out."
    )


def standard_normal_log_prob(noise: Tensor) -> Tensor:
    return -0.5 * (noise.square().sum(-1) + noise.shape[-1] * math.log(2 * math.pi))


def in_chunks(
    function: Callable[[Tensor, Tensor], tuple[Tensor, ...]], values: Tensor, context: Tensor, cpu_chunk: int
) -> tuple[Tensor, ...]:
    """Apply function(values (B, n, d), context (B, c)) to blocks of draws that fit the CPU's cache."""
    chunk = cpu_chunk if values.device.type == "cpu" else ACCELERATOR_CHUNK
    datasets, draws = values.shape[:2]
    if datasets * draws <= chunk:
        return function(values, context)
    if datasets == 1:
        axis, parts = 1, [function(block, context) for block in values.split(chunk, 1)]
    else:
        rows = max(1, chunk // draws)
        blocks = zip(values.split(rows), context.split(rows), strict=True)
        axis, parts = 0, [in_chunks(function, block, own, cpu_chunk) for block, own in blocks]
    return tuple(torch.cat(outputs, axis) for outputs in zip(*parts, strict=True))


def check_count(name: str, value: int | None, least: int = 1) -> None:
    if value is not None and (type(value) is not int or value < least):
        raise ValueError(f"{name} must be None or an integer of at least {least}, not {value!r}.")


def check_choice(name: str, value: str, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
