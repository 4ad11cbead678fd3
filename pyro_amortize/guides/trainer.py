"""What every trainer shares: stages that run one after another, and can be taken up again."""

import copy
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from pyro_amortize.budget import Budget
from pyro_amortize.guides.amortizer import Amortizer, FitReport, Trained
from pyro_amortize.guides.assessment import keeps_modes
from pyro_amortize.guides.options import FitOptions
from pyro_amortize.nn.coverage import Coverage
from pyro_amortize.nn.estimators import Estimator, OptimiserSettings
from pyro_amortize.program.fingerprint import Fingerprint
from pyro_amortize.program.program import Program
from pyro_amortize.randomness import draw_seed, seeded
from pyro_amortize.simulation.joint import JointDraws, Tally
from pyro_amortize.training import Plan, Record, train
from pyro_amortize.training.ranks import rank

DECAY_AT_ONE_SIMULATION, MAX_DECAY = 10.0, 0.3
PATIENCE = 5
AMPLE = 3  # no later stage takes more than so many times the training before it

TITLES = {
    "gradients": "Training with gradients",
    "unwhitened": "Training a second guide",
    "emulator": "Training an emulator",
    "surrogate likelihood": "Training a surrogate",
    "surrogate": "Training on the surrogate",
}


class Trainer(ABC):
    """Trains an amortizer in stages. The weights are usable after any of them.

    Attributes:
        next_work: About what the next stage will cost, in the unit of `LogDensity.cost`. None after the last.
        budget: That of the present call of `advance`.
        settings: For a stage that trains no estimator.
    """

    amortizer: Amortizer[Any]
    tally: Tally
    settings = OptimiserSettings()

    def __init__(self, program: Program, options: FitOptions, earlier: Trained[Any] | None) -> None:
        """With `earlier`, training goes on from a copy of its weights."""
        self.program, self.options, self.fingerprint = program, options, Fingerprint.of(program)
        self.report = (
            replace(copy.deepcopy(earlier.report), interrupted=False, stale=[]) if earlier else FitReport()
        )
        self.history: list[Record] = list(earlier.history) if earlier else []
        self._earlier_simulations, self.budget = self.report.simulations, options.budget
        self.next_work: float | None = 0.0
        self._remaining, self._began = self._stages(), time.monotonic()

    @torch.no_grad()
    def price(self) -> float | None:
        """`next_work`, after the planning that comes before the first stage."""
        if self.next_work == 0:
            self.next_work = next(self._remaining, None)
        return self.next_work

    @torch.no_grad()
    def advance(self, budget: Budget) -> float:
        """Run at least one stage, and more while the budget's work covers them. Returns the work spent.

        Ctrl-C ends training with the best weights so far.
        """
        self.budget, spent = budget, 0.0
        try:
            while self.next_work is not None and (not spent or spent + self.next_work <= budget.work):
                spent += self.next_work
                self.next_work = next(self._remaining, None)
        except KeyboardInterrupt:
            self.report.interrupted, self.next_work = True, None
        return spent

    @torch.no_grad()
    def snapshot(self) -> Trained[Any]:
        """The best weights so far, ready for use. They are a copy if training may go on."""
        amortizer = self.amortizer if self.next_work is None else copy.deepcopy(self.amortizer)
        amortizer.set_trainable(False)
        simulations = self._earlier_simulations + self.tally.attempted
        report = replace(copy.deepcopy(self.report), simulations=simulations, dropped=self.tally.share)
        report.dropped_because = self.tally.reason if self.tally.dropped else ""
        structure, coverage = self.program.structure, self._coverage()
        if held_out := self._held_out_posteriors():
            report.keeps_modes = keeps_modes(
                amortizer, self.program, report, held_out, self.options.planning_budget
            )
        return Trained(amortizer, coverage, report, list(self.history), structure, self.fingerprint)

    def is_short_of(self, seconds: float) -> bool:
        """Whether the deadline leaves less than this, and is near by the measure of the training so far."""
        return self.options.planning_budget.seconds_left < min(
            seconds, AMPLE * (time.monotonic() - self._began)
        )

    @abstractmethod
    def _stages(self) -> Iterator[float]:
        """Do the training, and yield before each stage about what it will cost."""

    @abstractmethod
    def _coverage(self) -> Coverage: ...

    def _held_out_posteriors(self) -> list[JointDraws]:
        """Simulations on which the amortizer's posteriors can be searched for missing modes."""
        return []

    def optimise(
        self,
        stage: str,
        objective: nn.Module,
        batches: Iterator[Any],
        validation: Sequence[Any],
        steps: float,
        budget: Budget,
        estimators: Sequence[Estimator] = (),
        num_examples: int | None = None,
    ) -> None:
        """One annealed run of the optimiser, through each of the estimators' phases.

        `num_examples` is given where the same examples come again and again, which calls for more weight
        decay and for early stopping.
        """
        settings = estimators[0].settings if estimators else self.settings
        decay = min(max(DECAY_AT_ONE_SIMULATION / math.sqrt(num_examples or math.inf), 0.01), MAX_DECAY)
        folder = self.options.checkpoint
        for phase, share in enumerate(settings.phases):
            for estimator in estimators:
                estimator.begin_phase(phase)
            plan = Plan(
                steps=max(int(steps * share), 1),
                learning_rate=settings.learning_rate,
                weight_decay=decay,
                average=settings.average,
                soap=settings.soap,
                deadline=budget.share(share / sum(settings.phases[phase:])).deadline,
                # A validation costs several steps, and fresh simulations cannot be overfitted.
                checks=25 if folder else min(max(int(steps * share) // 40, 2), 25 if num_examples else 10),
                patience=PATIENCE if num_examples else None,
                title=TITLES.get(stage, "Training"),
                stage=f"{stage}, phase {phase + 1}" if phase else stage,
                checkpoint=folder and folder / f"{stage}-{phase}.safetensors",
            )
            # Later phases learn from the first, whose context must then stand still.
            inside = {parameter for estimator in estimators for parameter in estimator.parameters()}
            held = [parameter for parameter in objective.parameters() if phase and parameter not in inside]
            with held_still(held), seeded(draw_seed() + rank()):  # each process has simulations of its own
                outcome = train(objective, batches, validation, plan)
            objective.eval()
            self._record(outcome.history)
            if outcome.interrupted:
                raise KeyboardInterrupt

    def _record(self, records: list[Record]) -> None:
        """A stage's steps and seconds go on from those of its earlier runs."""
        earlier = [record for record in self.history if records and record.stage == records[0].stage]
        step, seconds = (earlier[-1].step, earlier[-1].seconds) if earlier else (0, 0.0)
        self.history += [replace(r, step=r.step + step, seconds=r.seconds + seconds) for r in records]


@contextmanager
def held_still(parameters: Iterable[nn.Parameter]) -> Iterator[None]:
    """Keep these parameters out of training inside the block."""
    trainable = [parameter for parameter in parameters if parameter.requires_grad]
    for parameter in trainable:
        parameter.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in trainable:
            parameter.requires_grad_(True)
