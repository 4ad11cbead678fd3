"""The state that the stages of neural posterior estimation share."""

import math
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Self

import torch
from torch import Generator, Tensor

from pyro_amortize.budget import Budget
from pyro_amortize.guides import assessment, checkpoints
from pyro_amortize.guides.amortizer import Amortizer, Conditioned, Whitening
from pyro_amortize.guides.calibration import calibrate_held_out
from pyro_amortize.guides.fitting import Fit
from pyro_amortize.guides.npe import effort
from pyro_amortize.guides.npe.network import PosteriorAmortizer, PosteriorConfig
from pyro_amortize.nn.encoder import Encoder
from pyro_amortize.nn.estimators.base import EstimatorOptions, Regime
from pyro_amortize.nn.planning import plan_tables
from pyro_amortize.nn.readers import Readers
from pyro_amortize.simulation.joint import JointDraws
from pyro_amortize.simulation.sources import Source, split
from pyro_amortize.training.examples import Batch, Examples, cut, merged
from pyro_amortize.training.stages import frozen

MIN_GAIN = 0.02  # nats on held-out simulations; a stage that gains less is not worth its draws' cost
VALIDATED_BATCHES, VALIDATION_BATCH = 12, 512  # a validation takes as many examples as so many steps
MIN_VALIDATED = 500  # where examples are reused, validation also has to tell when they are overfitted


@dataclass
class Training:
    """A network under training, with its examples.

    Attributes:
        base: The network that reads the data.
        best: The guide so far: `base`, or a normal fit that starts from it.
        train_set: The source's first examples, as the encoder prepares them.
        steps: Those planned for each stage.
        has_converged: Whether a longer run of the optimiser gained nothing, while the first were still short.
    """

    fit: Fit
    source: Source
    estimator: EstimatorOptions
    base: PosteriorAmortizer
    best: Amortizer[Conditioned]
    train_set: list[Batch]
    is_resumed: bool
    steps: int = 0
    has_converged: bool = False

    @classmethod
    def untrained(cls, fit: Fit, source: Source, estimator: EstimatorOptions, readers: Readers) -> Self:
        """A new network, whose scalings and linear guess are fitted to the training set."""
        program = fit.program
        tables = plan_tables(program, source.resized(program), readers, fit.options.contamination > 0)
        encoder = Encoder.fitted(tables, [part.data for part in source.train_set], readers)
        train_set = encoded(encoder, source.train_set)
        config = PosteriorConfig.chosen(
            encoder, program.example.layout, train_set[0], estimator, _regime(fit, source)
        )
        base = PosteriorAmortizer(config, encoder).to(program.model.device)
        base.initialise(train_set, fit.time_share(0.15))
        training = cls(fit, source, estimator, base, base, train_set, False)
        training.steps = training._planned_steps()
        if folder := fit.options.checkpoint:
            base, steps = checkpoints.started(folder, program, base, training.steps)
            training = cls(
                fit, source, estimator, base, base, encoded(base.encoder, source.train_set), False, steps
            )
        return training

    @classmethod
    def resumed(cls, fit: Fit, source: Source, estimator: EstimatorOptions, earlier: Amortizer[Any]) -> Self:
        """Training that goes on from a network's weights."""
        base: Any = getattr(earlier, "base", earlier)
        training = cls(fit, source, estimator, base, earlier, encoded(base.encoder, source.train_set), True)
        training.steps = training._planned_steps()
        return training

    @property
    def regime(self) -> Regime:
        return _regime(self.fit, self.source)

    @cached_property
    def examples(self) -> Examples:
        """The source's, for any network that has the encoder of `base`."""
        source, encoder, batch_size = self.source, self.base.encoder, partial(effort.batch_size, self.base)

        def refill(rng: Generator) -> list[Batch]:
            return encoded(encoder, source.next_pool(rng, self.fit.options.budget))

        # From every part, since each may have a size of its own, and some sizes need no training at all.
        count = max(
            VALIDATED_BATCHES * max(map(batch_size, self.train_set)), MIN_VALIDATED * bool(source.count)
        )
        share = count / sum(map(len, source.held_out))
        held_out = encoded(encoder, [part[: math.ceil(share * len(part))] for part in source.held_out])
        more = refill if source.has_more else None
        validation = cut(held_out, min(VALIDATION_BATCH, 4 * min(map(batch_size, self.train_set))))
        return Examples(self.train_set, validation, batch_size, source.count, more, source.epochs)

    def train(
        self,
        amortizer: PosteriorAmortizer,
        stage: str,
        steps: int,
        budget: Budget,
        fresh: Examples | None = None,
        outlook: str = "",
    ) -> None:
        """On the source's examples, or on `fresh` ones."""
        stages, first = self.fit.stages, amortizer.main.pretraining()
        if first and not fresh and (not self.is_resumed or self.fit.options.is_round):
            plain_steps = steps / effort.estimator_effort(amortizer, self.regime)
            stages.run("pretraining", first, self.examples, plain_steps, budget.share(1 / 3), outlook=outlook)
        with frozen(first.parameters() if first else ()):
            stages.run(
                stage, amortizer, fresh or self.examples, steps, budget, amortizer.estimators, outlook=outlook
            )

    def keep_if_better(
        self, whitening: Whitening, candidate: Amortizer[Conditioned], gain: float, least: float = MIN_GAIN
    ) -> bool:
        """Record a candidate's held-out gain in nats, and make it the guide if it `is_better`."""
        self.fit.report.gains[whitening] = gain
        if is_kept := self.is_better(candidate, self.best, gain > least):
            self.best, self.fit.report.whitening = candidate, whitening
            self.assess()
        return is_kept

    def is_better(self, new: Amortizer[Conditioned], old: Amortizer[Conditioned], gains: bool) -> bool:
        """One that `gains` is better, unless it is overconfident and the old one is not."""

        def is_overconfident(amortizer: Amortizer[Conditioned]) -> bool:
            fit, parts = self.fit, self.source.held_out
            return calibrate_held_out(
                fit.rng, amortizer, fit.program, parts, fit.time_share(0.1)
            ).is_overconfident

        return gains and (not is_overconfident(new) or is_overconfident(old))

    def held_out(self, factor: float = 1.0) -> list[JointDraws]:
        """So many times the usual number of held-out simulations."""
        return assessment.held_out(self.fit.program, self.source, factor * assessment.ASSESSED)

    def log_densities(self, amortizer: Amortizer[Conditioned]) -> Tensor:
        """Of the true latents of held-out simulations."""
        return assessment.log_densities(
            amortizer, self.fit.program, self.held_out(4), self.fit.time_share(0.15)
        )

    def log_densities_by_size(self) -> list[Tensor]:
        """Those of `base`. Over a range of sizes, also apart for its ends, which are learned last."""
        program, found = self.fit.program, [self.log_densities(self.base)]
        if self.source.resized(program):
            parts = sorted(self.source.held_out, key=lambda part: part.data.elements)
            for end in (parts, parts[::-1]):
                own = split(end, sum(map(len, parts)) // 5)[0]
                found.append(assessment.log_densities(self.base, program, own, self.fit.time_share(0.1)))
        return found

    def own_log_densities(self, amortizer: PosteriorAmortizer, count: int = 1000) -> Tensor:
        """The same in the model's own coordinates, whatever the estimator.

        In unconstrained ones the lowest lie at a prior's bounds, however good a guide is.
        """
        measure = partial(assessment.own_log_densities, amortizer, self.fit.program)
        parts = split(self.source.held_out, count)[0]
        return torch.cat(assessment.in_time(lambda part: measure([part]), parts, self.fit.time_share(0.2)))

    def assess(self) -> None:
        """Measure the best guide against the density, where there is one that the budget allows."""
        fit, program, estimator = self.fit, self.fit.program, self.base.main.estimator
        if program.structure.no_density or not estimator.has_density or fit.options.contamination:
            return
        if fit.options.num_simulations and not program.evaluation.is_vectorised:
            return  # each density would cost another run of a slow model
        is_batched = program.evaluation.batches(self.source.held_out[0].data)
        parts = self.held_out((1 if is_batched else 1 / 32) / estimator.settings.effort**2)
        found = assessment.assess(fit.rng, self.best, program, parts, fit.time_share(0.1))
        fit.report.efficiency, fit.report.missed = found.efficiency, found.missed

    def _planned_steps(self) -> int:
        forms = [table.form for table in self.base.encoder.tables if not table.flat_rows]
        work = effort.RESIZED_WORK if self.source.resized(self.fit.program) else effort.PLAIN_WORK
        work = effort.RICH_WORK if {"groups", "series", "image"} & set(forms) else work
        steps = effort.planned_steps(self.base, self.train_set, self.source.count, work)
        return self.fit.options.capped(steps * effort.estimator_effort(self.base, self.regime))


def encoded(encoder: Encoder, parts: list[JointDraws]) -> list[Batch]:
    """Simulations as tensors: the encoder's inputs, and the latents as "z"."""
    return merged([encoder.prepare(part.data) | {"z": part.z} for part in parts])


def _regime(fit: Fit, source: Source) -> Regime:
    has_density = not fit.program.structure.no_density
    is_limited = fit.options.num_simulations or source.kind == "stored" or not has_density
    return Regime(source.count if is_limited else None, has_density)
