"""The interface of the kinds of guide."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Generator, nn

from pyro_amortize.arguments import Arguments
from pyro_amortize.configs import Config
from pyro_amortize.guides.amortizer import Trained
from pyro_amortize.guides.options import FitOptions
from pyro_amortize.guides.proposing import GuideProposer
from pyro_amortize.guides.reader import ModelReader
from pyro_amortize.program.program import Program


class GuideConfig(Config, ABC):
    """A frozen dataclass of the user's choices for one kind of guide. It is saved with the guide.

    Attributes:
        proposer: What turns the trained network's output into proposals.
    """

    proposer: ClassVar[type[GuideProposer]] = GuideProposer

    def reader(self, model: Callable[..., Any], observed: Sequence[str], device: torch.device) -> ModelReader:
        """What reads the model for this kind."""
        return ModelReader(model, observed, device)

    @abstractmethod
    def fit(
        self,
        rng: Generator,
        program: Program,
        example: Arguments,
        options: FitOptions,
        own: nn.Module | None,
        earlier: Trained[Any] | None,
    ) -> Trained[Any]:
        """Train afresh, or on from `earlier`. `own` is the user's summary module."""

    def title(self, family: str) -> str:
        """The first line of `explain()`."""
        return family
