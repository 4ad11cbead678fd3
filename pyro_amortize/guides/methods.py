"""The kinds of amortized inference. Each says how a model is read, trained on and answered."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import nn

from pyro_amortize.arguments import Arguments
from pyro_amortize.configs import Config
from pyro_amortize.density.field import find_field
from pyro_amortize.density.joint import JointDensity
from pyro_amortize.density.priors import prior_sites
from pyro_amortize.guides import checkpoints
from pyro_amortize.guides.amortizer import Trained
from pyro_amortize.guides.multilevel.fit import MultilevelTrainer
from pyro_amortize.guides.multilevel.network import MultilevelAmortizer
from pyro_amortize.guides.npe.fit import PosteriorTrainer
from pyro_amortize.guides.options import FitOptions
from pyro_amortize.guides.reader import Subject
from pyro_amortize.guides.sourcing import choose_source
from pyro_amortize.guides.trainer import Trainer
from pyro_amortize.nn.estimators import EstimatorOptions
from pyro_amortize.program.checks import check_values
from pyro_amortize.program.layout import MAX_ELEMENTS
from pyro_amortize.program.program import Program
from pyro_amortize.run.answering import GuidedSampler
from pyro_amortize.samplers.interfaces import Approximation
from pyro_amortize.simulation.sources import Source
from pyro_amortize.summaries import Summary


class Method(Config, ABC):
    """A frozen dataclass of the user's choices. It is saved with the guide.

    Attributes:
        sampler: What turns the amortizer's output into checked draws.
        serves_any_size: Whether it needs no `sizes=`, and may leave the groups' own sites out.
    """

    sampler: ClassVar[type[GuidedSampler]] = GuidedSampler
    serves_any_size: ClassVar[bool] = False

    def readable(self, subject: Subject, arguments: Arguments) -> Arguments:
        """The call that experiments on the model are made with."""
        return arguments

    def read(self, subject: Subject, example: Arguments) -> Program:
        return subject.read(example, MAX_ELEMENTS)

    @abstractmethod
    def trainer(
        self,
        program: Program,
        example: Arguments,
        options: FitOptions,
        own: nn.Module | None,
        earlier: Trained[Any] | None,
    ) -> Trainer:
        """`own` is the user's summary module, and `earlier` is where training goes on from."""

    def approximation(self, trained: Trained[Any], joint: JointDensity) -> Approximation:
        """The raw posteriors."""
        return trained.amortizer(joint).q

    def changeable_sites(self, old: Program, new: Program, is_checked: bool) -> list[str] | None:
        """Those at which `model=` may differ from the guide's model. None for all."""
        return None if is_checked else [*prior_sites(old), *prior_sites(new)]

    def title(self, family: str) -> str:
        """The first line of `explain()`."""
        return family


class SimulatingMethod(Method):
    """One that trains on whole data sets from a `Source`, which several trainers can share."""

    def trainer(
        self,
        program: Program,
        example: Arguments,
        options: FitOptions,
        own: nn.Module | None,
        earlier: Trained[Any] | None,
    ) -> Trainer:
        if program.has_data:
            check_values(program, program.example)
        source = choose_source(program, options)
        if options.checkpoint:
            checkpoints.claim(options.checkpoint, self, program, options, source)
        return self.trainer_on(source, program, options, own, earlier)

    @abstractmethod
    def trainer_on(
        self,
        source: Source,
        program: Program,
        options: FitOptions,
        own: nn.Module | None,
        earlier: Trained[Any] | None,
    ) -> Trainer: ...


@dataclass(frozen=True)
class PosteriorMethod(SimulatingMethod):
    """Neural posterior estimation, with the arguments of `FlowGuide`."""

    estimator: EstimatorOptions
    summary: Summary | None = None
    gradients: bool | str = "auto"

    def __post_init__(self) -> None:
        if not (self.summary is None or isinstance(self.summary, Summary)):
            raise TypeError(
                f"summary must be a network from pa.summaries or an nn.Module, not {self.summary!r}."
            )
        if not isinstance(self.gradients, bool) and self.gradients != "auto":
            raise ValueError(f"gradients must be True, False or 'auto', not {self.gradients!r}.")

    def trainer_on(
        self,
        source: Source,
        program: Program,
        options: FitOptions,
        own: nn.Module | None,
        earlier: Trained[Any] | None,
    ) -> Trainer:
        summary = self.summary if own is None else own
        if earlier and isinstance(earlier.amortizer, MultilevelAmortizer):
            return MultilevelTrainer(
                program, options, source, self.estimator, earlier.amortizer.field, earlier
            )
        if not earlier and self.gradients and summary is None and (field := find_field(program)):
            multilevel = MultilevelTrainer(program, options, source, self.estimator, field)
            if multilevel.is_suitable():
                return multilevel
        return PosteriorTrainer(program, options, source, self.estimator, summary, self.gradients, earlier)
