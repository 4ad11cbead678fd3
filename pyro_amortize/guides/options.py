"""What the user asked of training."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pyro_amortize.budget import Budget
from pyro_amortize.simulation.designs import Sizes
from pyro_amortize.training.ranks import is_distributed


@dataclass(frozen=True)
class FitOptions:
    """The arguments of `guide.fit`, with `max_seconds` as the deadline of `budget`.

    Attributes:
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
    is_round: bool = False
    is_provisional: bool = False

    @classmethod
    def checked(
        cls, num_simulations: int | None, max_seconds: float | None, max_steps: int | None, **others: Any
    ) -> "FitOptions":
        """From the user's caps, which are checked. The clock starts now."""
        caps = {"num_simulations": num_simulations, "max_seconds": max_seconds, "max_steps": max_steps}
        for name, cap in caps.items():
            if cap is not None and not cap > 0:
                raise ValueError(f"{name} must be positive, not {cap!r}.")
        return cls(
            Budget(deadline=None if max_seconds is None else time.monotonic() + max_seconds),
            None if num_simulations is None else int(num_simulations),
            None if max_steps is None else int(max_steps),
            **others,
        )

    def capped(self, steps: float) -> int:
        """So many steps, but no more than `max_steps`."""
        return max(int(min(steps, self.max_steps or math.inf)), 1)

    @property
    def planning_budget(self) -> Budget:
        """For choices outside the training loop, which several processes must all make alike."""
        return Budget() if is_distributed() else self.budget

    @property
    def has_proposal(self) -> bool:
        return self.focus is not False and not (isinstance(self.focus, str) and self.focus == "auto")

    def continuing(self, last: "FitOptions | None", lengths: dict[str, list[int]]) -> "FitOptions":
        """With what was left open taken from the last fit, or after loading from the trained `lengths`."""
        if self.simulations is not None:
            return self
        spans = {name: (least, most) for name, (least, most) in lengths.items() if least < most}
        last = last or FitOptions(sizes=spans or None)
        options = self if self.focus is False or self.has_proposal else replace(self, focus=last.focus)
        return (
            options if self.sizes or self.design else replace(options, sizes=last.sizes, design=last.design)
        )
