"""What a sampler is given: a density with what is known of its geometry, and a meter for the work on it."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Protocol, Self

import torch
from torch import Generator, Tensor

from pyro_amortize.budget import Budget
from pyro_amortize.samplers.integrators import Metric, Path, State, leapfrog
from pyro_amortize.samplers.interfaces import Geometry, LogDensity

SLOW_SECONDS = 1e-3  # for one point, from which a sampler must use few
_POINT_SECONDS, _PATH_SECONDS = 2e-8, 1e-6  # of a sampler's own arithmetic for a point, and for a path


class StoppedError(Exception):
    """The budget is spent, or the user has interrupted."""


class Meter:
    """Counts the work on each of `count` data sets, and stops it when the budget is spent.

    Attributes:
        work: `(count,)`, on the CPU, in the unit of `LogDensity.cost`.
        stopped: The code of the failure that ended all work, once one has.
        show: It is told what is being done, and the share of that which is done.
    """

    def __init__(
        self, count: int, budget: Budget, show: Callable[[str | None, float | None], object] = lambda *_: None
    ) -> None:
        self.work, self.budget, self.show = torch.zeros(count, device="cpu"), budget, show
        self.stopped, self._total = "", 0.0

    def charge(self, rows: Tensor, work: float) -> None:
        """The data sets of a call share its cost."""
        self.show(None, None)
        if not self.stopped and self.budget.seconds_left < 0:
            self.stopped = "deadline"
        is_spent = self._total > len(self.work) * self.budget.work
        if not self.stopped and (is_spent or time.process_time() > self.budget.cpu_deadline):
            self.stopped = "budget"
        if self.stopped:
            raise StoppedError
        self._total += work
        self.work.index_add_(0, rows, self.work.new_full(rows.shape, work / len(rows)))

    @contextmanager
    def until_stopped(self) -> Iterator[None]:
        """A stop or Ctrl-C ends the block, and the code after it goes on with what it has."""
        try:
            yield
        except StoppedError:
            pass
        except KeyboardInterrupt:
            self.stopped = "interrupted"


class LogWeight(Protocol):
    """A differentiable term that is added to a log density."""

    def __call__(self, z: Tensor) -> Tensor:
        """(B, n, d) -> (B, n)."""

    def select(self, rows: Tensor) -> "LogWeight":
        """The same for these data sets."""


@dataclass(frozen=True)
class Target:
    """`B` posteriors. A variant is `replace(target, ...)`, so nothing is lost by accident.

    Attributes:
        rng: What every sampler draws from.
        rows: Which of the meter's data sets these are.
        log_weight: A further term of the log density. The density's geometry does not hold with it.
    """

    rng: Generator
    density: LogDensity
    meter: Meter
    rows: Tensor
    log_weight: LogWeight | None = None
    _plain: Geometry = field(default_factory=Geometry, repr=False)

    @classmethod
    def of(cls, rng: Generator, density: LogDensity, meter: Meter | None = None) -> Self:
        return cls(
            rng, density, meter or Meter(len(density), Budget()), torch.arange(len(density), device="cpu")
        )

    @property
    def dim(self) -> int:
        return self.density.dim

    @property
    def is_differentiable(self) -> bool:
        return self.density.is_differentiable

    @property
    def geometry(self) -> Geometry:
        return self._plain if self.log_weight else self.density.geometry

    @property
    def point_cost(self) -> float:
        """The work of one more point in a call."""
        count = len(self)
        return (self.density.cost(1040 * count) - self.density.cost(16 * count)) / (1024 * count)

    @property
    def is_slow(self) -> bool:
        """True if a gradient at one point takes over a millisecond, as when each is a run of the model."""
        return self.point_cost > SLOW_SECONDS

    def __len__(self) -> int:
        return len(self.rows)

    def __call__(self, z: Tensor) -> Tensor:
        """The log density, (B, n, d) -> (B, n), with minus infinity for whatever is not finite."""
        self._charge(z, 1 / (1 + self.is_differentiable))
        return self.density(z) + self.log_weight(z) if self.log_weight else self.density(z)

    def value_and_grad(self, z: Tensor) -> tuple[Tensor, Tensor]:
        self._charge(z, 1)
        log_p, gradient = self.density.value_and_grad(z)
        if not self.log_weight:
            return log_p, gradient
        with torch.enable_grad():
            log_weight = self.log_weight(z := z.detach().requires_grad_())
            return log_p + log_weight.detach(), gradient + torch.autograd.grad(log_weight.sum(), z)[0]

    def leapfrog(
        self, state: State, momentum: Tensor, metric: Metric, step_size: Tensor, steps: Tensor, limit: float
    ) -> Path:
        """By the density's own integrator, if it has one."""
        if not self.log_weight and (own := self.density.leapfrog):
            self._charge(momentum, 2 * float(steps.sum()) / len(steps), _PATH_SECONDS)
            try:
                return own(state, momentum, metric, step_size, steps, limit)
            except IndexError:  # the density knows what to make of that
                pass
        return leapfrog(self.value_and_grad, state, momentum, metric, step_size, steps, limit)

    def select(self, rows: Tensor) -> Self:
        log_weight = self.log_weight and self.log_weight.select(rows)
        return replace(
            self, density=self.density.select(rows), rows=self.rows[rows.cpu()], log_weight=log_weight
        )

    def affordable(self, seconds: float, least: int, most: int) -> int:
        """How many points of one data set take about so long: a power of two times `least`, up to `most`."""
        each = self.point_cost + 2e-8 * self.dim  # with the sampler's own arithmetic
        return min(least * 2 ** max(math.floor(math.log2(seconds / each / least)), 0), most)

    def _charge(self, z: Tensor, calls: float, each: float = _POINT_SECONDS) -> None:
        points = z.shape[0] * z.shape[1]
        self.meter.charge(self.rows, calls * self.density.cost(points) + points * each)
