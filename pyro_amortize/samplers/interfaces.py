"""What samplers know of a model and of a guide: a log density, its geometry, and an approximation to it.

All work is batched over `B` data sets, in unconstrained coordinates of dimension `d`.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, Self

import torch
from torch import Generator, Tensor

from pyro_amortize.samplers.integrators import Leapfrog


class Geometry:
    """Guesses at the shape of posteriors, which may choose a faster sampler. This class knows nothing."""

    @property
    def centring(self) -> "Centring | None":
        """Other coordinates for the same posteriors, if some latents scale others."""
        return None

    @property
    def labels(self) -> "Labels | None":
        """The labels, such as a mixture's components, whose permutation seems to change no posterior."""
        return None

    @property
    def split(self) -> "Split | None":
        """In a hierarchy, the hyperparameters and the field that is near normal given them."""
        return None


class Coordinates(NamedTuple):
    """A change of variables from z to u, in two steps. A step whose fields are None is left out.

    First v = (z - loc) / scale^(1 - c) + c loc for the `weights` c, so 1 is the model as written and 0 its
    non-centred form (Gorinova et al. 2020). `loc` and `scale` are those of each coordinate's prior, given the
    sites before it.

    Then u = v sqrt(1 + precisions s^2), with s = exp(exponents v[sources]), for effects that were written
    non-centred. That is about the inverse of their sd given the scale s, so it centres them as far as the
    data fix them at that scale (Kleppe 2019, https://arxiv.org/abs/1806.02068).

    Attributes:
        weights, precisions: (B, d).
        exponents, sources: (B, k), for each block of `Centring.effects`.
    """

    weights: Tensor | None = None
    precisions: Tensor | None = None
    exponents: Tensor | None = None
    sources: Tensor | None = None

    def select(self, rows: Tensor) -> "Coordinates":
        return Coordinates(*(None if part is None else part[rows] for part in self))

    def squared_factors(self, u: Tensor, effects: Tensor) -> Tensor:
        """Of the second step, at (B, n, d). It leaves its sources alone, so `u` may be from either side."""
        assert self.precisions is not None and self.exponents is not None and self.sources is not None
        squares = (2 * self.exponents[:, None] * u.take_along_dim(self.sources[:, None], 2)).exp()
        return squares.index_select(2, effects.clamp_min(0)).mul_(self.precisions[:, None]).add_(1)


class Centring(Protocol):
    """The same posteriors in other `Coordinates`."""

    @property
    def has_priors(self) -> bool:
        """Whether some prior's location or scale depends on a latent, so that weights matter."""

    @property
    def effects(self) -> Tensor:
        """(d,): a number for each block of coordinates that one scale may multiply, and -1 elsewhere."""

    @property
    def scales(self) -> Tensor:
        """The places in z of logarithms that may be such scales."""

    def location_scale(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """Both (B, n, d), at points in the model's own coordinates. They are 0 and 1 where nothing moves."""

    def density(self, coordinates: Coordinates) -> "LogDensity":
        """The posteriors of u, with the Jacobian, so that the evidences stay as they are."""

    def to_original(self, u: Tensor, coordinates: Coordinates) -> Tensor:
        """(B, n, d) -> (B, n, d)."""


@dataclass(frozen=True)
class Split:
    """Where the hyperparameters and the field lie in z.

    Attributes:
        hyper, field: Their positions. The field's are in the order of an `ArrowFactor`.
        block: The coordinates of each group, which given the border and t is independent of the others.
    """

    hyper: Tensor
    field: Tensor
    border: int
    block: int

    @property
    def colours(self) -> int:
        return self.border + self.block

    def join(self, hyper: Tensor, field: Tensor) -> Tensor:
        """z from its parts. `hyper` is broadcast."""
        both = torch.cat([hyper.expand(*field.shape[:-1], -1), field], -1)
        return both.gather(-1, torch.cat([self.hyper, self.field]).argsort().expand_as(both))

    def part(self, z: Tensor) -> tuple[Tensor, Tensor]:
        return z[..., self.hyper], z.gather(-1, self.field.expand(*z.shape[:-1], -1))


class Labels(Protocol):
    """K labels that index some latent sites. An `order` is (B, n, K), with a permutation for each point."""

    @property
    def coordinates(self) -> Tensor:
        """(m, K): the places in z of some of each label's values, which a permutation only exchanges."""

    def permuted(self, z: Tensor, order: Tensor) -> Tensor:
        """The points (B, n, d) in which label k has the values that label `order[k]` had."""

    def is_symmetric(self, z: Tensor, order: Tensor) -> Tensor:
        """(B,): whether the density of the sites' values stays as it is at all these points."""

    def select(self, rows: Tensor) -> "Labels":
        """The same labels, of these data sets."""


class LogDensity(Protocol):
    """The unnormalised posteriors log p(z, data) of `B` data sets. Their integrals are the evidences.

    A subclass inherits the members after `cost`, which say that nothing more is known.
    """

    @property
    def dim(self) -> int:
        """The number of coordinates, d."""

    @property
    def is_differentiable(self) -> bool:
        """Whether `value_and_grad` may be called."""

    def __len__(self) -> int:
        """The number of data sets, B."""

    def __call__(self, z: Tensor) -> Tensor:
        """(B, n, d) -> (B, n), with minus infinity for whatever is not finite."""

    def value_and_grad(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """The log density (B, n) and its gradient (B, n, d)."""

    def select(self, rows: Tensor) -> Self:
        """The posteriors of these data sets."""

    def dispersed(self, rng: Generator, n: int) -> Tensor:
        """Prior draws (B, n, d), or other wide starting points. They may hold NaN."""

    def cost(self, points: int) -> float:
        """About the seconds of one CPU core for a gradient at so many points, over all data sets.

        This is the one unit of work. It is counted and never timed, so that a seed repeats on any machine.
        """

    @property
    def geometry(self) -> Geometry:
        """What is known of the posteriors' shape."""
        return Geometry()

    def watched(self, z: Tensor) -> Tensor:
        """(B, n, d) -> (B, n, k): the values in which chains must converge."""
        return z

    @property
    def leapfrog(self) -> Leapfrog | None:
        """An integrator that is faster than calls of `value_and_grad` in turn."""
        return None

    def inlined(
        self, key: Hashable, function: Callable[..., Sequence[Tensor]], x: Tensor, data: Sequence[Tensor]
    ) -> list[Tensor] | None:
        """`function(value_and_grad, x, *data)` as one piece of machine code, or None if that does not pay.

        The function must treat each of the points `x (B, n, k)` apart and read no value in Python. `data`
        have a row for each data set. With their shapes, `key` must decide all that it does.
        """
        return None

    def expect(self, calls: int, points: int, gradient: bool = True) -> None:
        """Announce that about so many calls lie ahead, each at `points` over all data sets.

        The density may then prepare a faster path, so call this before `cost`.
        """
        return

    def rounded(self, z: Tensor) -> Tensor:
        """What is left of `z` after it has been stored as the values of the sites, and read back."""
        return z


class Approximation(Protocol):
    """Approximate posteriors of `B` data sets: a guide's, a Laplace fit, or a mixture."""

    @property
    def has_density(self) -> bool:
        """Whether `sample_and_log_prob` and `log_prob` may be called."""

    def __len__(self) -> int:
        """The number of data sets, B."""

    def sample(self, rng: Generator, n: int) -> Tensor:
        """Draws (B, n, d)."""

    def sample_and_log_prob(self, rng: Generator, n: int) -> tuple[Tensor, Tensor]:
        """Draws (B, n, d) and their log density (B, n)."""

    def log_prob(self, z: Tensor) -> Tensor:
        """(B, n, d) -> (B, n)."""

    def select(self, rows: Tensor) -> "Approximation":
        """The approximations of these data sets."""

    def defensive(self) -> "Approximation":
        """With heavier tails, which bound importance weights (Hesterberg 1995). A second call adds more."""
