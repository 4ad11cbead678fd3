"""What a training run is asked to do, and what it reports."""

import math
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Plan:
    """The settings of one training run.

    Attributes:
        steps: The most optimiser steps to take.
        learning_rate: The peak of the schedule.
        weight_decay: AdamW's decoupled decay.
        average: The decay of an exponential moving average of the weights, which is then what is kept.
        soap: Whether Adam steps each matrix along its gradients' eigenvectors: dearer steps, but far fewer.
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
