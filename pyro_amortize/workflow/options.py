"""What the user asked of training and of a run."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pyro_amortize.base import Budget
from pyro_amortize.density.tilt import TiltFunction
from pyro_amortize.simulation.designs import Sizes
from pyro_amortize.training.ranks import is_distributed


@dataclass(frozen=True)
class FitOptions:
    """The arguments of `guide.fit`, with `max_seconds` as the deadline of `budget`.

    Attributes:
        is_provisional: Whether the guide only serves to aim a later round.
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
    is_provisional: bool = False

    @classmethod
    def capped(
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


@dataclass(frozen=True)
class Settings:
    """The options of `Amortized` that decide how data sets are answered."""

    num_draws: int
    warmup_steps: int | None = None
    disable_progbar: bool = False
    refine: bool = True
    check: bool | Sequence[str] = True
    solver_steps: int | None = None
    fit_options: Mapping[str, Any] = field(default_factory=dict)
    model: Callable[..., Any] | None = None
    tilt: TiltFunction | None = None
    guidance: str = "corrected"
    guidance_strength: float = 1.0
    local_sites: bool | None = None
    seed: int | None = None
    n_jobs: int | None = None
    compile: Any = "auto"
    budget: float | None = None
    target_accept_prob: float | None = None

    def __post_init__(self) -> None:
        if self.tilt is not None and not callable(self.tilt):
            raise TypeError(
                f"tilt must be a function of one draw, {{site: value}}, not {type(self.tilt).__name__}."
            )
        if self.guidance not in ("corrected", "uncorrected"):
            raise ValueError(f"guidance must be 'corrected' or 'uncorrected', not {self.guidance!r}.")
        if self.guidance == "uncorrected" and (self.tilt is None or self.model is not None):
            raise ValueError("guidance='uncorrected' needs tilt=, and cannot be combined with model=.")
        if not 0 <= self.guidance_strength < float("inf"):
            raise ValueError(
                f"guidance_strength must be finite and not negative, not {self.guidance_strength!r}."
            )
        if self.guidance == "corrected" and self.guidance_strength != 1:
            raise ValueError(
                "guidance_strength is for guidance='uncorrected'. To sharpen the target, scale the tilt."
            )

    @property
    def checked_sites(self) -> list[str]:
        """Those that the verdict covers, if not all."""
        return list(self.check) if isinstance(self.check, Sequence) else []

    @property
    def needs_guide(self) -> bool:
        """Whether the draws asked for are a network's own, which the density alone cannot give."""
        return not (self.refine and self.check) or self.guidance == "uncorrected"
