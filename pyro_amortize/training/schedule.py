"""Where a run stands, and what follows from that: its progress and its learning rate."""

import math
import time
from dataclasses import dataclass, field

from pyro_amortize.training.plan import Plan, Record

_WARM_UP_STEPS = 100
_WARM_UP_SHARE = 0.03
_MIN_ANNEALING_STEPS = 10
_HEAD_START = 0.1  # of the time passes before the clock counts, so it never leads a run that will end in time


@dataclass
class Position:
    """All that a checkpoint holds besides tensors."""

    step: int = 0
    progress: float = 0.0
    skipped: int = 0
    best_progress: float = 0.0
    checks_since_best: int = 0
    gave_up_at: tuple[int, float] | None = None  # The step and the progress when patience ran out.
    finished: bool = False
    history: list[Record] = field(default_factory=list)


class Schedule:
    """A short warm-up, then cosine decay (Loshchilov and Hutter 2017), by steps or by the clock."""

    def __init__(self, plan: Plan, position: Position) -> None:
        self.plan = plan
        self.position = position
        self.started = self.checked = time.monotonic()
        self.progress_at_start = self.progress_at_check = position.progress
        self.seconds_before = position.history[-1].seconds if position.history else 0.0
        self.slowest_step = self.slowest_check = 0.0

    def seconds(self) -> float:
        return self.seconds_before + time.monotonic() - self.started

    def progress(self) -> float:
        """The largest of the shares of the steps, of the time, and of an early annealing."""
        position = self.position
        shares = [position.progress, position.step / self.plan.steps]
        if self.plan.deadline is not None:
            # Leave room for one more step and the last validation, both slower than any so far.
            reserve = 1.25 * self.slowest_step + 2 * self.slowest_check
            available = 0.99 * (self.plan.deadline - self.started) - reserve
            used = (time.monotonic() - self.started) / available if available > 0 else 1.0
            if used > _HEAD_START:
                shares.append(_between(self.progress_at_start, (used - _HEAD_START) / (1 - _HEAD_START)))
        if position.gave_up_at is not None:
            step, progress = position.gave_up_at
            length = max(_MIN_ANNEALING_STEPS, step / len(position.history) / 2)
            shares.append(_between(progress, (position.step - step) / length))
        return min(1.0, max(shares))

    def learning_rate(self) -> float:
        position = self.position
        if position.gave_up_at is not None:
            left = (1 - position.progress) / (1 - position.gave_up_at[1])
            return self.plan.learning_rate * _cosine(position.best_progress) * left
        warmth = max((position.step + 1) / _WARM_UP_STEPS, position.progress / _WARM_UP_SHARE)
        return self.plan.learning_rate * min(1.0, warmth) * _cosine(position.progress)

    def check_is_due(self) -> bool:
        if self.position.gave_up_at is not None:
            return False
        # Where the clock sets the pace, slow validation must not crowd out the training.
        is_hurried = self.plan.deadline and self.position.progress > self.position.step / self.plan.steps
        if is_hurried and time.monotonic() - self.checked < 4 * self.slowest_check:
            return False
        return int(self.position.progress * self.plan.checks) > int(self.progress_at_check * self.plan.checks)

    def note_step(self, began: float) -> None:
        self.slowest_step = max(self.slowest_step, time.monotonic() - began)

    def note_check(self, began: float) -> None:
        self.checked = time.monotonic()
        self.slowest_check = max(self.slowest_check, self.checked - began)
        self.progress_at_check = self.position.progress


def _cosine(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2


def _between(start: float, share: float) -> float:
    """The point that lies a share of the way from `start` to 1."""
    return 1 - (1 - start) * (1 - share)
