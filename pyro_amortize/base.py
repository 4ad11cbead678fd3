"""The interfaces between models, guides and samplers, and the thresholds of every verdict.

All work is batched over `B` data sets, in unconstrained coordinates of dimension `d`.
"""

import math
import time
from dataclasses import dataclass
from typing import Protocol, Self

from torch import Tensor


class LogDensity(Protocol):
    """The unnormalised posteriors log p(z, data) of `B` data sets. Their integrals are the evidences."""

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

    def dispersed(self, n: int) -> Tensor:
        """Prior draws (B, n, d), or other wide starting points. They may hold NaN."""

    def cost(self, points: int) -> float:
        """About the seconds of one CPU core for a gradient at so many points, over all data sets.

        This is the one unit of work. It is counted and never timed, so that a seed repeats on any machine.
        """


class Approximation(Protocol):
    """Approximate posteriors of `B` data sets: a guide's, a Laplace fit, or a mixture."""

    @property
    def has_density(self) -> bool:
        """Whether `sample_and_log_prob` and `log_prob` may be called."""

    def __len__(self) -> int:
        """The number of data sets, B."""

    def sample(self, n: int) -> Tensor:
        """Draws (B, n, d)."""

    def sample_and_log_prob(self, n: int) -> tuple[Tensor, Tensor]:
        """Draws (B, n, d) and their log density (B, n)."""

    def log_prob(self, z: Tensor) -> Tensor:
        """(B, n, d) -> (B, n)."""

    def select(self, rows: Tensor) -> "Approximation":
        """The approximations of these data sets."""

    def defensive(self) -> "Approximation":
        """The same with heavier tails, which keep importance weights bounded (Hesterberg 1995)."""


@dataclass(frozen=True)
class Budget:
    """What may be spent.

    Attributes:
        work: For one data set, in the unit of `LogDensity.cost`.
        deadline: The value of `time.monotonic()` by which to end. Only the user's `max_seconds` sets one.
    """

    work: float = math.inf
    deadline: float | None = None

    @property
    def seconds_left(self) -> float:
        return math.inf if self.deadline is None else self.deadline - time.monotonic()

    def share(self, share: float) -> "Budget":
        """This share of the work, and of the time that is left."""
        deadline = None if self.deadline is None else time.monotonic() + share * self.seconds_left
        return Budget(share * self.work, deadline)


@dataclass(frozen=True)
class Criteria:
    """Every threshold that decides a verdict.

    Attributes:
        suspect_outlier_p: Data this atypical may have a mode that the guide never saw, so modes are searched.
        min_outlier_p: Data more atypical fail, where there is no density to correct them.
        max_missed: The share of held-out simulations whose truth a guide may miss and still be trusted.
    """

    suspect_outlier_p: float = 0.005
    min_outlier_p: float = 0.002
    max_missed: float = 0.02


CRITERIA = Criteria()
