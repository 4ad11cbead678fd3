"""A trained amortizer, with all that is known of its training."""

from dataclasses import dataclass, field
from typing import Any, Generic, Literal, TypeVar

from pyro_amortize.amortizers.base import Amortizer
from pyro_amortize.networks.coverage import Coverage
from pyro_amortize.program.fingerprint import Fingerprint
from pyro_amortize.program.structure import Structure
from pyro_amortize.training import Record

A = TypeVar("A", bound=Amortizer[Any], covariant=True)

Whitening = Literal["moments", "gradients", "emulator", "none"]


@dataclass
class FitReport:
    """What training chose and measured, as JSON values.

    Attributes:
        source: Where the examples came from: the "prior", a proposal ("focused"), "stored" simulations, or
            MCMC on the "density".
        source_detail: The same in words, with the reason.
        rounds: What each round trained on, in words, if the prior was truncated in rounds.
        whitening: By the data's "moments", by the density's "gradients", by an "emulator", or "none".
        gains: The held-out gain in nats of each other whitening that was tried, and of a "surrogate".
        varied: The covariates that were varied from the example's.
        simulations: How many were made.
        dropped, dropped_because: The share of them that were invalid, and why.
        efficiency: The median importance efficiency of the raw draws, on held-out simulations.
        missed: The share of held-out simulations whose true latents lay where the guide has no mass.
        searched: Whether `missed` is instead the share in which a search from distant starts found such mass.
        keeps_modes: Whether searches of held-out posteriors, from the prior's side, found no mass that the
            guide lacks. Otherwise, or if none were made, each data set is searched as it is answered.
        interrupted: Whether Ctrl-C ended training.
        members: For an ensemble, the fields that differ between its members. Those above are the first's.
        stale: In a file of version 1, the sites that were known to have changed before it was saved.
    """

    source: Literal["prior", "focused", "stored", "density"] = "prior"
    source_detail: str = ""
    rounds: list[str] = field(default_factory=list)
    whitening: Whitening = "moments"
    gains: dict[str, float] = field(default_factory=dict)
    varied: list[str] = field(default_factory=list)
    simulations: int = 0
    dropped: float = 0.0
    dropped_because: str = ""
    efficiency: float | None = None
    missed: float | None = None
    searched: bool = False
    keeps_modes: bool | None = None
    interrupted: bool = False
    members: list[dict[str, Any]] = field(default_factory=list)
    stale: list[str] = field(default_factory=list)

    @property
    def is_from_prior(self) -> bool:
        return self.source in ("prior", "stored")


@dataclass
class Trained(Generic[A]):
    """What a guide's file holds of training. `structure` and `fingerprint` are the model's at the time."""

    amortizer: A
    coverage: Coverage
    report: FitReport
    history: list[Record]
    structure: Structure
    fingerprint: Fingerprint
