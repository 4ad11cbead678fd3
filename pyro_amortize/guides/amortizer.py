"""What the network of every kind of guide offers, and what is known of it after training."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, NamedTuple, TypeVar

from torch import Generator, Tensor, nn

from pyro_amortize.configs import Config
from pyro_amortize.density.joint import JointDensity
from pyro_amortize.errors import DataError
from pyro_amortize.nn.estimators import Estimator
from pyro_amortize.nn.training_range import TrainingRange
from pyro_amortize.nn.whitening import Pushforward
from pyro_amortize.program.fingerprint import Fingerprint
from pyro_amortize.program.layout import Layout
from pyro_amortize.program.structure import Structure
from pyro_amortize.samplers.interfaces import Approximation
from pyro_amortize.training.schedule import Record

MIN_USEFUL_EFFICIENCY, MAX_USEFUL_MISSED = 0.05, 0.2  # beyond these, most data sets would go on to chains

Output = TypeVar("Output", covariant=True)


Whitening = Literal["moments", "gradients", "emulator", "none"]


class AmortizerConfig(Config, ABC):
    """Every size of an amortizer, so that a tuned default cannot break a saved file."""

    @abstractmethod
    def build(self, own: nn.Module | None) -> "Amortizer[Any]":
        """An untrained amortizer, round the user's own summary module if it has one."""


class Conditioned(NamedTuple):
    """The approximate posteriors of some data sets, and the summaries (B, k) by which outliers are known."""

    q: Pushforward
    summaries: Tensor


class Amortizer(nn.Module, ABC, Generic[Output]):
    """A map from data sets to approximate posteriors, trained once for all of them.

    Most kinds give a `Conditioned`. One that learns a likelihood gives something that has yet to be sampled.
    """

    config: AmortizerConfig

    @abstractmethod
    def forward(self, joint: JointDensity, steps: int | None = None) -> Output:
        """For the data of `joint`, whose density only some kinds evaluate. `steps` are a solver's."""

    def approximation(self, joint: JointDensity) -> Approximation:
        """The raw posteriors."""
        return self(joint).q

    @abstractmethod
    def loss(self, rng: Generator, batch: dict[str, Any], progress: float) -> Tensor:
        """The training loss of each example, at `progress` from 0 to 1."""

    @abstractmethod
    def require_layout(self, layout: Layout) -> None:
        """Raise `DataError` for latent sites of a shape that the networks were not built for."""

    @abstractmethod
    def describe(self) -> list[str]:
        """The networks in words, for `explain()`."""

    @property
    def estimators(self) -> list[Estimator]:
        """Those that `loss` trains."""
        return []

    @property
    def own_module(self) -> nn.Module | None:
        """The user's own summary module, if there is one."""
        return None

    def set_trainable(self, trainable: bool) -> None:
        """The user's own module keeps its settings."""
        own = set((self.own_module or nn.Identity()).parameters())
        for parameter in self.eval().parameters():
            if parameter not in own:
                parameter.requires_grad_(trainable)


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
        held_out: How many simulations were kept out of training.
        calibration: Of the raw draws on those, as the fields of a `Calibration`.
        mismatch: How stored simulations differ from the model, if they do.
        extra_simulations: Those that reading the model took, besides `simulations`.
        ended_early: Why the guide would not beat the plain model, if so. Checked runs leave it out.
        interrupted: Whether Ctrl-C ended training.
        members: For an ensemble, the fields that differ between its members. Those above are the first's.
        usual_disagreement: How far apart an ensemble's members seldom were, on held-out simulations.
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
    held_out: int = 0
    calibration: dict[str, Any] | None = None
    mismatch: str = ""
    extra_simulations: int = 0
    ended_early: str = ""
    interrupted: bool = False
    members: list[dict[str, Any]] = field(default_factory=list)
    usual_disagreement: float = 0.0
    stale: list[str] = field(default_factory=list)

    @property
    def is_from_prior(self) -> bool:
        return self.source in ("prior", "stored")

    @property
    def overconfidence(self) -> str:
        """How the raw draws are too narrow, in words, or "". An ensemble's are if all its members' are."""
        found = [own.get("calibration") for own in self.members] or [self.calibration]
        if not all(own and own["is_overconfident"] for own in found):
            return ""
        words = "its 90% intervals hold the true '{site}' in {coverage:.0%} of {count} held-out simulations"
        return words.format(**found[0] or {})

    @property
    def is_useful(self) -> bool:
        """Whether the guide's draws can be weighed, as far as held-out simulations show."""
        if self.efficiency is None or self.missed is None:
            return not self.ended_early
        return self.efficiency >= MIN_USEFUL_EFFICIENCY and self.missed <= MAX_USEFUL_MISSED


A = TypeVar("A", bound=Amortizer[Any], covariant=True)


@dataclass
class Trained(Generic[A]):
    """What a guide's file holds of training. `structure` and `fingerprint` are the model's at the time."""

    amortizer: A
    coverage: TrainingRange
    report: FitReport
    history: list[Record]
    structure: Structure
    fingerprint: Fingerprint


def require_sizes(sizes: dict[str, int], layout: Layout) -> None:
    """Raise `DataError` unless these latent sites have so many values."""
    for name, size in sizes.items():
        if layout.sizes.get(name) != size:
            raise DataError(
                f"The guide was built for {size} values of the latent site '{name}', and these arguments "
                f"give it {layout.sizes.get(name, 0)}. Train a guide on arguments of this shape."
            )
