"""What every conditional density estimator offers, and the helpers that they share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor, nn

# Enough draws to fill a GPU, and few enough that their activations fit its memory.
ACCELERATOR_CHUNK = 2**19
DECAY_AT_ONE_SIMULATION, MOST_DECAY, AVERAGE = 10.0, 0.3, 0.99
ROTATED_RATE = 4e-3


@dataclass(frozen=True)
class Recipe:
    """How an estimator likes to be trained."""

    learning_rate: float
    weight_decay: float
    average: float | None = None
    """Decay of the moving average of the weights, or None for no averaging."""
    effort: float = 1.0
    """Multiplier of the default number of steps."""
    draws: int = 1
    """How many noise draws for each simulation pay off; the caller repeats z that often."""
    phases: tuple[float, ...] = (1.0,)
    """Each phase's share of the steps."""
    rotate: bool = False
    """Whether to pay for rotated steps, which reach a precision that plain ones do not."""

    def within(self, num_simulations: int | None) -> "Recipe":
        """The recipe for a limited number of simulations: the fewer, the stronger the weight decay."""
        if num_simulations is None:
            return self
        decay = min(max(DECAY_AT_ONE_SIMULATION / math.sqrt(num_simulations), self.weight_decay), MOST_DECAY)
        return replace(self.precise(), weight_decay=decay)

    def precise(self) -> "Recipe":
        """The recipe with rotated steps and averaged weights."""
        return replace(self, learning_rate=ROTATED_RATE, average=self.average or AVERAGE, rotate=True)


class Estimator(nn.Module, ABC):
    """A distribution q(z | context) over roughly whitened vectors, close to N(0, I) until trained.

    Shapes: B contexts of width c, each with n (or K) vectors of d features. All tensors are float32.
    """

    has_density: bool
    recipe: Recipe

    def __init__(self, features: int) -> None:
        super().__init__()
        self.features = features

    def begin_phase(self, index: int) -> None:
        """Prepare for a phase of training. The context must stay a fixed function after phase 0."""

    @abstractmethod
    def loss(self, z: Tensor, context: Tensor, progress: float) -> Tensor:
        """The loss (B,) of z (B, K, d) given context (B, c), at progress in [0, 1] through the phase.

        In eval mode it is a validation score that does not depend on progress.
        """

    def sample(self, context: Tensor, n: int, steps: int | None = None) -> Tensor:
        """Draws (B, n, d) by the default solver."""
        return self.push(self.base_noise(context, n), context, steps)[0]

    def transport(self, noise: Tensor, context: Tensor, steps: int | None = None) -> Tensor:
        """Draws (B, n, d) as a fixed function of standard normal noise."""
        return self.push(noise, context, steps)[0]

    def push(self, noise: Tensor, context: Tensor, steps: int | None = None) -> tuple[Tensor, Tensor]:
        """Map base noise (B, n, d) to z, with log|det dz/dnoise| (B, n). Standard normal noise gives q."""
        raise self._no_density()

    def log_prob(self, z: Tensor, context: Tensor, steps: int | None = None) -> Tensor:
        """The log density (B, n) of z (B, n, d) under the distribution that `push` draws from."""
        raise self._no_density()

    def with_density(self) -> "Estimator":
        """This estimator, or if it has no density, the one that it imitates."""
        return self

    def base_noise(self, context: Tensor, n: int) -> Tensor:
        return torch.randn(len(context), n, self.features, dtype=context.dtype, device=context.device)

    def _no_density(self) -> NotImplementedError:
        return NotImplementedError(
            f"{type(self).__name__} gives draws but no density. "
            "For a density, use a flow, a score model or flow matching."
        )


class EstimatorOptions(Protocol):
    """A frozen dataclass of JSON values that describes an estimator."""

    def build(self, features: int, context: int, num_simulations: int | None) -> Estimator:
        """An untrained estimator. `num_simulations=None` means unlimited fresh simulations."""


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
