"""Whether a deadline is near enough to matter. One that is not must change nothing."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from pyro_amortize.budget import Budget
from pyro_amortize.randomness import seeded

GROWTH = 4
TRIAL_SHARE = 0.1  # of the time that is left may go on trials


def fits_in_time(
    work: Callable[[int], object], total: int, budget: Budget, first: int, generators: Sequence[Any] = ()
) -> bool:
    """Whether `work(total)` would end in time, judged from trials that leave the random state alone.

    A small trial is mostly overhead, and so overstates the cost. They grow until that is ruled out.
    """
    if budget.deadline is None or total <= first:
        return True
    trials, size = budget.share(TRIAL_SHARE), first
    while size < total and trials.seconds_left > 0:
        began = time.monotonic()
        with seeded(0, generators):
            work(size)
        if (time.monotonic() - began) * total / size < budget.seconds_left:
            return True
        size *= GROWTH
    return False
