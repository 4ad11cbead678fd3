"""Compositional inference as a `Method`."""

from dataclasses import dataclass
from typing import Any, ClassVar

from torch import nn

from pyro_amortize.arguments import Arguments
from pyro_amortize.density.joint import JointDensity
from pyro_amortize.errors import UnsupportedModelError
from pyro_amortize.guides.amortizer import Trained
from pyro_amortize.guides.compose.fit import CompositionalTrainer
from pyro_amortize.guides.compose.proposing import CompositionalSampler
from pyro_amortize.guides.compose.reading import read_groups, readable
from pyro_amortize.guides.compose.sampling import raw_approximation
from pyro_amortize.guides.methods import Method
from pyro_amortize.guides.options import FitOptions
from pyro_amortize.guides.reader import Subject
from pyro_amortize.guides.trainer import Trainer
from pyro_amortize.program.checks import check_values
from pyro_amortize.program.program import Program
from pyro_amortize.run.answering import GuidedSampler
from pyro_amortize.samplers.interfaces import Approximation


@dataclass(frozen=True)
class CompositionalMethod(Method):
    """Reads the model, and trains, on a few groups of `plate` at a time, however many the data have."""

    sampler: ClassVar[type[GuidedSampler]] = CompositionalSampler
    serves_any_size: ClassVar[bool] = True

    plate: str
    width: int | None = None
    blocks: int | None = None

    def readable(self, subject: Subject, arguments: Arguments) -> Arguments:
        return readable(subject.model, arguments, subject.observed, self.plate, subject.device)[0]

    def read(self, subject: Subject, example: Arguments) -> Program:
        return read_groups(subject.model, example, subject.observed, self.plate, subject.device)

    def trainer(
        self,
        program: Program,
        example: Arguments,
        options: FitOptions,
        own: nn.Module | None,
        earlier: Trained[Any] | None,
    ) -> Trainer:
        given = {
            name: getattr(options, name) is not None
            for name in ("sizes", "design", "simulations", "checkpoint")
        }
        given |= {"n_jobs": options.n_jobs not in (None, 1), "focus": options.has_proposal}
        if unused := [name for name, is_given in given.items() if is_given]:
            raise UnsupportedModelError(
                f"{unused[0]}= cannot be combined with compose=, which simulates its own groups from the "
                "prior and serves any number of them."
            )
        data = program.survey(program.bind(example))
        if program.has_data:
            check_values(program, data)
        return CompositionalTrainer(
            program, options, earlier, self.plate, data, self.width or 48, self.blocks or 2
        )

    def approximation(self, trained: Trained[Any], joint: JointDensity) -> Approximation:
        """It is not recentred, and has no density."""
        return raw_approximation(trained.amortizer(joint))

    def changeable_sites(self, old: Program, new: Program, is_checked: bool) -> list[str]:
        """The groups' likelihood was learned with their own sites' priors in it."""
        return [name for name in old.structure.latent if name not in old.structure.local]

    def title(self, family: str) -> str:
        return f"{family}, composed over '{self.plate}'"
