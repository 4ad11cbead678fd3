"""What the user asked of training."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from numbers import Integral
from pathlib import Path
from typing import Any

from pyro_amortize.budget import Budget
from pyro_amortize.program.execution import Values
from pyro_amortize.program.fingerprint import Fingerprint
from pyro_amortize.simulation.designs import Sizes
from pyro_amortize.training.ranks import is_distributed
from pyro_amortize.training.stages import Overrides

MAX_CONTAMINATION = 0.25  # a simulation has up to twice the share, and its wild rows must stay the minority


@dataclass(frozen=True)
class FitOptions:
    """The arguments of `guide.fit`, with `max_seconds` as the deadline of `budget`.

    Attributes:
        kept: Where finished simulations go if there is no checkpoint.
        fingerprint: The model's, if it has been taken already.
        is_round: Whether this is one of several rounds, and `is_provisional`, not the last.
    """

    budget: Budget = field(default_factory=Budget)
    num_simulations: int | None = None
    max_steps: int | None = None
    sizes: Sizes | None = None
    design: Callable[[], Any] | None = None
    simulations: Any = None
    focus: Any = "auto"
    n_jobs: int | None = None
    checkpoint: Path | None = None
    rounds: int = 1
    contamination: float = 0.0
    batch_size: int | None = None
    learning_rate: float | None = None
    patience: int | None = None
    kept: dict[int, Values] | None = None
    fingerprint: Fingerprint | None = None
    is_round: bool = False
    is_provisional: bool = False

    @classmethod
    def checked(
        cls, num_simulations: int | None, max_seconds: float | None, max_steps: int | None, **others: Any
    ) -> "FitOptions":
        """From the user's caps, which are checked. The clock starts now."""
        caps = {"num_simulations": num_simulations, "max_seconds": max_seconds, "max_steps": max_steps}
        caps |= {name: others.get(name) for name in ("batch_size", "learning_rate", "patience")}
        for name, cap in caps.items():
            if cap is not None and not cap > 0:
                raise ValueError(f"{name} must be positive, not {cap!r}.")
        for name in ("batch_size", "patience"):
            if not isinstance(caps[name], Integral | None):
                raise ValueError(f"{name} must be a whole number, not {caps[name]!r}.")
        if not 0 <= (share := others.get("contamination", 0)) <= MAX_CONTAMINATION:
            raise ValueError(
                f"contamination is a share of rows, from 0 to {MAX_CONTAMINATION}, not {share!r}."
            )
        return cls(
            Budget(deadline=None if max_seconds is None else time.monotonic() + max_seconds),
            None if num_simulations is None else int(num_simulations),
            None if max_steps is None else int(max_steps),
            **others,
        )

    @property
    def overrides(self) -> Overrides:
        return Overrides(self.batch_size, self.learning_rate, self.patience)

    def capped(self, steps: float) -> int:
        """So many steps, but no more than `max_steps`."""
        return max(int(min(steps, self.max_steps or math.inf)), 1)

    @property
    def planning_budget(self) -> Budget:
        """For choices outside the training loop, which several processes must all make alike."""
        return Budget() if is_distributed() else self.budget

    @property
    def asks_for_network(self) -> bool:
        """Whether an option was given that means nothing without one."""
        counts = self.max_steps, self.num_simulations, self.batch_size, self.learning_rate, self.patience
        return any(
            (*counts, self.checkpoint, self.contamination, self.rounds > 1, self.simulations is not None)
        )

    @property
    def has_proposal(self) -> bool:
        return self.focus is not False and not (isinstance(self.focus, str) and self.focus == "auto")

    def continuing(self, last: "FitOptions | None", lengths: dict[str, list[int]]) -> "FitOptions":
        """With what was left open taken from the last fit, or after loading from the trained `lengths`."""
        if last and not self.contamination:
            self = replace(self, contamination=last.contamination)
        if self.simulations is not None:
            return self
        spans = {name: (least, most) for name, (least, most) in lengths.items() if least < most}
        last = last or FitOptions(sizes=spans or None)
        options = self if self.focus is False or self.has_proposal else replace(self, focus=last.focus)
        return (
            options if self.sizes or self.design else replace(options, sizes=last.sizes, design=last.design)
        )
