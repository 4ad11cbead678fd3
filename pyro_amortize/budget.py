"""What a computation may spend."""

import math
import time
from dataclasses import dataclass


@dataclass(frozen=True)
class Budget:
    """What may be spent.

    Attributes:
        work: For one data set, in the unit of `LogDensity.cost`.
        deadline: The value of `time.monotonic()` by which to end. Only the user's `max_seconds` sets one.
        cpu_deadline: The same for `time.process_time()`, which the user's `budget` sets.
    """

    work: float = math.inf
    deadline: float | None = None
    cpu_deadline: float = math.inf

    @property
    def seconds_left(self) -> float:
        return math.inf if self.deadline is None else self.deadline - time.monotonic()

    @property
    def is_late(self) -> bool:
        """Whether the deadline has passed."""
        return self.seconds_left < 0

    def share(self, share: float) -> "Budget":
        """This share of the work, and of the time that is left."""
        deadline = None if self.deadline is None else time.monotonic() + share * self.seconds_left
        return Budget(share * self.work, deadline)
