"""What every kind of amortizer offers."""

from abc import ABC, abstractmethod
from typing import Any, Generic, NamedTuple, TypeVar

from torch import Tensor, nn

from pyro_amortize.configs import Config
from pyro_amortize.density.joint import JointDensity
from pyro_amortize.estimators import Estimator
from pyro_amortize.networks.whitening import Pushforward
from pyro_amortize.program.layout import Layout

Output = TypeVar("Output", covariant=True)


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

    @abstractmethod
    def loss(self, batch: dict[str, Any], progress: float) -> Tensor:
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
