"""The options of a run."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pyro_amortize.density.tilt import TiltFunction


@dataclass(frozen=True)
class Settings:
    """The options of `Amortized` that decide how data sets are answered."""

    num_samples: int
    num_chains: int = 1
    save_params: Sequence[str] | None = None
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
    learn_params: bool = False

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
    def num_draws(self) -> int:
        """Over all chains."""
        return self.num_samples * self.num_chains

    @property
    def checked_sites(self) -> list[str]:
        """Those that the verdict covers, if not all."""
        return list(self.check) if isinstance(self.check, Sequence) else []

    @property
    def needs_guide(self) -> bool:
        """Whether the draws asked for are a network's own, which the density alone cannot give."""
        return not (self.refine and self.check) or self.guidance == "uncorrected"
