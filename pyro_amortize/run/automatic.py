"""Running with a plain model: it is answered at once, and a flow guide is trained once that pays.

This is the ski-rental rule (Karlin et al. 1988): buy a stage of training when the work that it could have
saved so far, and could save on the data sets that are waiting, comes to its price.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from pyro_amortize.arguments import Arguments, Copier
from pyro_amortize.budget import Budget
from pyro_amortize.density.joint import JointDensity
from pyro_amortize.devices import as_device
from pyro_amortize.errors import DataError, UnsupportedModelError
from pyro_amortize.guides.families import FlowGuide
from pyro_amortize.guides.guide import Guide
from pyro_amortize.guides.learner import is_useful
from pyro_amortize.guides.options import FitOptions
from pyro_amortize.guides.reader import Subject, Tracked
from pyro_amortize.guides.trainer import Trainer
from pyro_amortize.program.layout import Datasets
from pyro_amortize.program.program import Program
from pyro_amortize.program.reading import Batch
from pyro_amortize.run.answering import Answers, GuidedSampler, PosteriorSampler
from pyro_amortize.run.named import NamedGuide, Policy
from pyro_amortize.settings import Settings
from pyro_amortize.simulation.designs import sizes_spanning


@dataclass
class Account:
    """The work that a better guide could have saved, in the unit of `LogDensity.cost`.

    Attributes:
        price: Of the next stage of training. Until that is planned, it is the least that any guide costs.
        lost: Since the last stage.
        each: For one data set in the last round, or None before there was one.
        measured: The data sets in that round.
        count: The data sets since the last stage.
    """

    price: float = 8.0
    lost: float = 0.0
    each: float | None = None
    measured: int = 0
    count: int = 0
    recent: list[Tensor] = field(default_factory=list)

    def pays(self, waiting: int) -> bool:
        if self.recent:
            spent = torch.cat(self.recent)
            self.lost, self.count = self.lost + float(spent.sum()), self.count + len(spent)
            self.each, self.measured, self.recent = float(spent.mean()), len(spent), []
        if self.measured == 1:  # a data set on its own gets a longer search than each of many
            waiting = min(waiting, 1)
        return self.each is not None and self.lost + waiting * self.each >= self.price


class AutomaticGuide(Policy):
    """It starts afresh whenever the model changes, so an edit costs only speed.

    Args:
        pilot: The data sets that are answered first, to learn what one costs.
        proposals: About the densities that a data set needs even with a perfect guide.
    """

    def __init__(self, model: Callable[..., Any], pilot: int = 32, proposals: int = 1500) -> None:
        self.model, self.pilot, self.proposals = model, pilot, proposals
        self._tracked = Tracked()
        self._program: Program | None = None
        self._example: Any = None
        self._forget()

    def __getstate__(self) -> dict[str, Any]:
        """Training that is under way cannot be copied. The copy resumes from the guide."""
        return vars(self) | {"_trainer": None}

    def _forget(self) -> None:
        self._named: NamedGuide | None = None
        self._trainer: Trainer | None = None
        self._account, self._upcoming, self._floor = Account(), 0, 0.0

    @property
    def guide(self) -> Guide | None:
        return self._named.guide if self._named and self._named.guide.is_trained else None

    @property
    def example(self) -> Arguments | None:
        return self._example

    def require_usable(self, settings: Settings) -> None:
        if settings.local_sites is False:
            raise ValueError("local_sites=False is for a guide with compose=.")
        if settings.model is not None and settings.model is not self.model:
            raise ValueError("model= reuses a guide for another model. With no guide, pass that model first.")

    def program(self, example: Arguments, settings: Settings) -> Program:
        given = (*example.args, *example.kwargs.values())
        device = as_device(next((value.device for value in given if isinstance(value, Tensor)), None))
        program = self._tracked.current(example, Subject(self.model, [], device).read)
        if program is not self._program:
            self._program = program
            self._forget()
        return program

    def prepare(self, example: Arguments, batches: list[Batch], settings: Settings, upcoming: int) -> bool:
        assert self._program is not None
        self._example, self._upcoming = Copier()(example), upcoming
        if settings.needs_guide or self._program.structure.no_density:
            if self._trainer:
                self._train(Budget())
            self._named = self._named or self._new_guide()
            self._named.prepare(example, batches, settings, upcoming)
            self._account.price = math.inf
        return False

    def sampler(self, target: Program, settings: Settings) -> PosteriorSampler:
        trained = self._named and self._named.learner.trained
        is_needed = settings.needs_guide or target.structure.no_density
        if self._named is None or not trained or not (is_needed or is_useful(trained.report)):
            return PosteriorSampler(target, settings)
        self._named.program(self._example, settings)
        return GuidedSampler(target, settings, trained=trained, program=target)

    def next_round(self, sampler: PosteriorSampler, pending: list[Batch]) -> tuple[PosteriorSampler, float]:
        account, waiting = self._account, sum(len(data) for _, data in pending) + self._upcoming
        if account.pays(waiting) and self._plan(pending, sampler.settings) and account.pays(waiting):
            self._train(Budget(work=0.0))
        if self._account is not account:
            sampler, account = self.sampler(sampler.target, sampler.settings), self._account
        if math.isinf(account.price):
            return sampler, math.inf
        count = max(self.pilot, 4 * account.count)
        data = pending[0][1][:count]
        joint, points = (
            JointDensity(sampler.target, data, sampler.settings.compile),
            self.proposals * len(data),
        )
        if len(data) > 1:  # so that the cost is the kernel's
            joint.expect(1000, points, gradient=False)
        # A value costs under half of a gradient, and the network's draws and their weights two milliseconds.
        self._floor = 0.4 * joint.cost(points) / len(data) + 2e-3
        return sampler, count

    def adapted(self, sampler: PosteriorSampler, data: Datasets) -> PosteriorSampler:
        if self._named is None or not isinstance(sampler, GuidedSampler):
            return sampler
        try:
            if data.layout.key != sampler.target.example.layout.key:
                sampler.trained.amortizer(JointDensity(sampler.target, data[:1], compile=False))
            return self._named.adapted(sampler, data)
        except DataError:
            if sampler.settings.needs_guide or not sampler.has_density:
                raise
            return PosteriorSampler(sampler.target, sampler.settings)

    def note(self, answers: Answers) -> None:
        if math.isfinite(self._account.price):
            self._account.recent.append((answers.work - self._floor).clamp_min(0).cpu())

    def _new_guide(self) -> NamedGuide:
        assert self._program is not None
        return NamedGuide(FlowGuide(self.model, device=self._program.model.device))

    def _plan(self, batches: list[Batch], settings: Settings) -> bool:
        """Make the trainer, and learn its price. A model that cannot be trained on goes on as it was."""
        program = self._program
        assert program is not None
        if self._trainer:
            return True
        self._named = self._named or self._new_guide()
        if settings.fit_options:  # the user has said how to train, so that is done in one go
            self._named.prepare(self._example, batches, settings, upcoming=1)
        elif not program.structure.no_simulator:  # or a guide would know the example alone
            with suppress(ValueError):
                sizes = sizes_spanning(program, [program.example, *(data for _, data in batches)])
                learner = self._named.learner
                trainer = learner.trainer(program, self._example, FitOptions(sizes=sizes), learner.trained)
                self._account.price, self._trainer = max(trainer.price() or 0, self._account.price), trainer
                return True
        self._account = Account(price=math.inf)
        return False

    def _train(self, budget: Budget) -> None:
        """One stage, or as many as `budget` covers."""
        trainer, named, program = self._trainer, self._named, self._program
        assert trainer and named and program
        self._trainer, self._account = None, Account(price=math.inf)
        with suppress(UnsupportedModelError, FloatingPointError):
            trainer.advance(budget)
            if trainer.report.interrupted:
                raise KeyboardInterrupt
            named.learner.adopt(program, trainer.snapshot(), self._example, trainer.options)
            if trainer.next_work is not None:
                self._trainer, self._account.price = trainer, trainer.next_work
