"""What a run of the optimiser is asked to do, where it stands, and its learning rate."""

import math
import time
from dataclasses import dataclass, field
from pathlib import Path

_WARM_UP_STEPS = 100
_WARM_UP_SHARE = 0.03
_MIN_ANNEALING_STEPS = 10
_HEAD_START = 0.1  # of the time passes before the clock counts, so it never leads a run that will end in time


@dataclass(frozen=True)
class Plan:
    """The settings of one training run.

    Attributes:
        steps: The most optimiser steps to take.
        learning_rate: The peak of the schedule.
        weight_decay: AdamW's decoupled decay.
        average: The decay of an exponential moving average of the weights, which is then what is kept.
        soap: Whether Adam steps each matrix along its gradients' eigenvectors, as in SOAP.
        deadline: The value of `time.monotonic()` by which the run ends, with its schedule complete.
        patience: After this many validations with no improvement, anneal from the best weights and stop.
        checks: The number of validations, evenly spaced.
        stage: A label for the history.
        title: The progress bar's words.
        checkpoint: A file that is written at each validation, and resumed from if it is there.
    """

    steps: int
    learning_rate: float
    weight_decay: float = 0.0
    average: float | None = None
    soap: bool = False
    deadline: float | None = None
    patience: int | None = None
    checks: int = 25
    stage: str = ""
    title: str = "Training"
    checkpoint: Path | None = None

    def __post_init__(self) -> None:
        rules = {
            "steps": (self.steps >= 1, "at least 1"),
            "learning_rate": (0 < self.learning_rate < math.inf, "positive and finite"),
            "weight_decay": (0 <= self.weight_decay < math.inf, "finite and not negative"),
            "average": (self.average is None or 0 <= self.average < 1, "None or in [0, 1)"),
            "deadline": (self.deadline is None or not math.isnan(self.deadline), "None or a time"),
            "patience": (self.patience is None or self.patience >= 1, "None or at least 1"),
        }
        for name, (holds, rule) in rules.items():
            if not holds:
                raise ValueError(f"{name} must be {rule}, not {getattr(self, name)!r}.")


@dataclass(frozen=True)
class Record:
    """One validation. `loss` is the mean training loss since the one before, or NaN if there was no step."""

    stage: str
    step: int
    seconds: float
    loss: float
    validation_loss: float


@dataclass(frozen=True)
class Outcome:
    """How a run went. `skipped` counts the steps whose loss or gradient was not finite."""

    history: list[Record]
    interrupted: bool
    skipped: int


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
