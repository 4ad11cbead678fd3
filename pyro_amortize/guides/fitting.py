"""What the `fit` function of every kind of guide begins and ends with."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from typing import Any, Self, TypeVar

from torch import Generator

from pyro_amortize.budget import Budget
from pyro_amortize.guides import calibration
from pyro_amortize.guides.amortizer import Amortizer, FitReport, Trained
from pyro_amortize.guides.assessment import keeps_modes
from pyro_amortize.guides.calibration import calibrate_held_out
from pyro_amortize.guides.options import FitOptions
from pyro_amortize.guides.provenance import mismatch
from pyro_amortize.nn.training_range import TrainingRange
from pyro_amortize.program.fingerprint import Fingerprint
from pyro_amortize.program.program import Program
from pyro_amortize.simulation.contamination import ContaminatedSource
from pyro_amortize.simulation.joint import JointDraws, Tally
from pyro_amortize.simulation.sources import Source
from pyro_amortize.training.stages import Stages

A = TypeVar("A", bound=Amortizer[Any])


@dataclass
class Fit:
    """One fit under way.

    Attributes:
        stages: Runs the optimiser, and keeps the history.
        report: What has been chosen and measured so far.
        fingerprint: Of the model as it was when the fit began.
    """

    rng: Generator
    program: Program
    options: FitOptions
    stages: Stages
    report: FitReport
    fingerprint: Fingerprint

    @classmethod
    def begin(
        cls, rng: Generator, program: Program, options: FitOptions, earlier: Trained[Any] | None
    ) -> Self:
        """With `earlier`, its report and its history go on."""
        report = (
            replace(copy.deepcopy(earlier.report), interrupted=False, stale=[], ended_early="")
            if earlier
            else FitReport()
        )
        stages = Stages(rng, list(earlier.history) if earlier else [], options.checkpoint, options.overrides)
        return cls(rng, program, options, stages, report, options.fingerprint or Fingerprint.of(program))

    def time_share(self, share: float) -> Budget:
        """This share of the time that is left, for work outside the optimiser."""
        return self.options.planning_budget.share(share)

    def note_source(self, source: Source) -> None:
        """Record where the examples come from. A guide that was once focused stays so."""
        if self.report.is_from_prior:
            self.report.source, self.report.source_detail = source.kind, source.detail
        self.report.varied = source.design.varied if source.design else []
        self.report.held_out = sum(map(len, source.held_out))
        if source.kind == "stored":
            clean = source.source if isinstance(source, ContaminatedSource) else source
            parts = clean.held_out + clean.train_set
            self.report.mismatch = mismatch(self.rng, self.program, parts, source.tally.share)

    @contextmanager
    def until_interrupted(self) -> Iterator[None]:
        """Ctrl-C ends the block, and the fit then finishes with the best weights so far."""
        try:
            yield
        except KeyboardInterrupt:
            self.report.interrupted = True

    def finish(
        self,
        amortizer: Amortizer[Any],
        coverage: TrainingRange,
        tally: Tally,
        held_out: Sequence[JointDraws] = (),
        calibrated: int = calibration.MOST,
    ) -> Trained[Any]:
        """The trained guide. So many of `held_out` are `calibrated`, and some are searched for lost modes."""
        report, program = self.report, self.program
        amortizer.set_trainable(False)
        report.simulations += tally.attempted
        report.dropped, report.dropped_because = tally.share, tally.reason if tally.dropped else ""
        if held_out:
            found = calibrate_held_out(
                self.rng, amortizer, program, held_out, self.time_share(0.5), calibrated
            )
            report.calibration = asdict(found)
            report.keeps_modes = keeps_modes(
                self.rng, amortizer, program, report, held_out, self.time_share(1)
            )
        return Trained(amortizer, coverage, report, self.stages.history, program.structure, self.fingerprint)


def trainable_copy(amortizer: A) -> A:
    """A copy to go on training. It shares the user's own summary module."""
    own = amortizer.own_module
    copied = copy.deepcopy(amortizer, {id(own): own})
    copied.set_trainable(True)
    return copied
