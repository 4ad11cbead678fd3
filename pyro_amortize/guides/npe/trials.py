"""Further training that is tried, and kept if held-out simulations favour it."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

from torch import Tensor

from pyro_amortize.guides import assessment
from pyro_amortize.guides.amortizer import Whitening
from pyro_amortize.guides.npe.network import PosteriorAmortizer
from pyro_amortize.simulation.sources import split

if TYPE_CHECKING:
    from pyro_amortize.guides.npe.fit import PosteriorTrainer


class Trial(ABC):
    """One rival to the amortizer that `trainer` has trained on the moments."""

    def __init__(self, trainer: "PosteriorTrainer") -> None:
        self.trainer, self.program, self.source = trainer, trainer.program, trainer.source
        self.report, self.policy = trainer.report, trainer.policy

    @property
    def work(self) -> float:
        """About what `run` costs."""
        return self.trainer.planned * self.trainer.step_work

    def may_pay(self) -> bool:
        return True

    @abstractmethod
    def run(self) -> bool:
        """Train the rival. If it is better, make it the trainer's amortizer and return true."""

    def _conclude(self, whitening: Whitening, is_kept: bool) -> bool:
        if is_kept:
            self.report.whitening = whitening
            self.trainer.assess()
        return is_kept

    def _scores(self, *amortizers: PosteriorAmortizer) -> list[Tensor]:
        """Their log densities of the same held-out simulations, whatever their estimator.

        They are in the model's own coordinates. In unconstrained ones the lowest lie at a prior's bounds,
        however good a guide is.
        """
        left = self.trainer.options.planning_budget.seconds_left
        count = int(max(100 * left, 32)) if self.trainer.is_short_of(10) else 1000
        held_out = split(self.source.held_out, count)[0]
        return [assessment.own_log_densities(amortizer, self.program, held_out) for amortizer in amortizers]
