"""Training a posterior amortizer for as long as it pays."""

import copy
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pyro_amortize.budget import Budget
from pyro_amortize.errors import UnsupportedModelError
from pyro_amortize.guides import assessment, checkpoints
from pyro_amortize.guides.amortizer import Amortizer, Conditioned, Trained
from pyro_amortize.guides.npe import effort
from pyro_amortize.guides.npe.laplace import LaplaceAmortizer
from pyro_amortize.guides.npe.network import PosteriorAmortizer, PosteriorConfig
from pyro_amortize.guides.npe.surrogate_trial import SurrogateTrial
from pyro_amortize.guides.npe.trials import Trial
from pyro_amortize.guides.npe.unwhitened import unwhitened_rival
from pyro_amortize.guides.npe.whitening_trials import (
    EmulatorTrial,
    GradientTrial,
    UnwhitenedTrial,
    train_emulator,
    train_residual,
)
from pyro_amortize.guides.options import FitOptions
from pyro_amortize.guides.trainer import Trainer, held_still
from pyro_amortize.nn.coverage import Coverage
from pyro_amortize.nn.encoder import Encoder
from pyro_amortize.nn.estimators import EstimatorOptions, Regime
from pyro_amortize.nn.tables import plan_tables
from pyro_amortize.program.program import Program
from pyro_amortize.simulation.designs import require_fixed_latents
from pyro_amortize.simulation.joint import JointDraws
from pyro_amortize.simulation.sources import Source
from pyro_amortize.summaries import Summary
from pyro_amortize.training.examples import Batch, cut, merged, stream


@dataclass(frozen=True)
class Policy:
    """When training stops, and when it turns to gradient whitening. Gains are held-out nats.

    Attributes:
        first_work: Of the first run of the optimiser. Each later run is twice as long as the one before.
        min_gain: A run that gains less is the last; gradient whitening that gains less is not kept.
        good_efficiency: Above this, gradients have little to add.
        decisive_gain: Where the Laplace fit alone gains this much, or twice what the last run gained, the
            moments are not trained further.
        newton_gain: The Newton steps of a Laplace fit are doubled, at most twice, while that gains this much.
        max_fitted: The most coordinates of a Laplace fit.
        laplace_work, laplace_steps, laplace_batch: Of the training of its residual.
        residual_gain: A flow on the residual that gains less is reset, since its draws are dear.
        assessed: The held-out simulations on which efficiency is measured.
    """

    first_work: float = 5.0
    min_gain: float = 0.02
    good_efficiency: float = 0.93
    decisive_gain: float = 0.5
    newton_gain: float = 0.1
    max_fitted: int = 100
    laplace_work: float = 15.0
    laplace_steps: int = 750
    laplace_batch: int = 64
    residual_gain: float = 0.01
    assessed: int = 256


class PosteriorTrainer(Trainer):
    """Trains on the data's moments, in runs of doubling length; then tries another whitening, or none.

    Each run is annealed, so the weights are usable after any of them (Loshchilov and Hutter 2017,
    https://arxiv.org/abs/1608.03983).
    """

    amortizer: PosteriorAmortizer | LaplaceAmortizer
    base: PosteriorAmortizer

    @torch.no_grad()
    def __init__(
        self,
        program: Program,
        options: FitOptions,
        source: Source,
        estimator: EstimatorOptions,
        summary: Summary | nn.Module | None,
        gradients: bool | str,
        earlier: Trained[Any] | None = None,
        policy: Policy = Policy(),
    ) -> None:
        super().__init__(program, options, earlier)
        if gradients is True and not program.is_differentiable:
            raise UnsupportedModelError(
                "gradients=True needs a log joint that autograd can differentiate, and this model's is not "
                f"({program.structure.no_density or 'it has discrete sites, or leaves torch'}). Use "
                "gradients='auto'."
            )
        self.estimator, self.gradients, self.policy = estimator, gradients, policy
        self.source = source
        require_fixed_latents(program, source.resized(program))
        self.tally, has_density = source.tally, not program.structure.no_density
        is_limited = options.num_simulations or source.kind == "stored" or not has_density
        self.regime = Regime(source.count if is_limited else None, has_density)
        if not earlier or self.report.is_from_prior:
            self.report.source, self.report.source_detail = source.kind, source.detail
        self.report.varied = source.design.varied if source.design else []
        self._pools: list[tuple[list[JointDraws], list[Batch]]] = []
        self.is_resumed = earlier is not None
        self._start(summary, earlier)
        self._is_first_pool = True

    def _start(self, summary: Summary | nn.Module | None, earlier: Trained[Any] | None) -> None:
        program, source = self.program, self.source
        resized = source.resized(program)
        if earlier:
            self.amortizer = copy.deepcopy(earlier.amortizer, {id(summary): summary})
            self.amortizer.require_layout(program.example.layout)
            self.amortizer.set_trainable(True)
            self.base = (
                self.amortizer.base if isinstance(self.amortizer, LaplaceAmortizer) else self.amortizer
            )
            pilot = self.prepared(self.base.encoder, source.pilot)
        else:
            tables = plan_tables(program, resized, summary is not None)
            encoder = Encoder.fitted(tables, [part.data for part in source.pilot], summary)
            pilot = self.prepared(encoder, source.pilot)
            config = PosteriorConfig.chosen(
                encoder, program.example.layout, pilot[0], self.estimator, self.regime
            )
            self.amortizer = self.base = PosteriorAmortizer(config, encoder).to(program.model.device)
            self.base.initialise(pilot, self.options.planning_budget.share(0.15))
        forms = [table.form for table in self.base.encoder.tables if not table.flat_rows]
        is_rich = bool(resized) or "groups" in forms or "series" in forms
        steps = effort.planned_steps(self.base, pilot, source.count, is_rich)
        self.planned = self.capped(steps * effort.estimator_effort(self.base, self.regime))
        self.step_work = effort.step_work(self.base, pilot)
        if self.options.checkpoint and not earlier:
            start = checkpoints.started(self.options.checkpoint, program, self.base, self.planned)
            self.amortizer, self.planned = start
            self.base, self._pools = self.amortizer, []  # type: ignore[assignment]

    def capped(self, steps: float) -> int:
        return max(int(min(steps, self.options.max_steps or math.inf)), 1)

    def prepared(self, encoder: Encoder, parts: list[JointDraws]) -> list[Batch]:
        """The encoder's inputs. The pilot's are kept, since a fixed source gives it again and again."""
        if self._pools and parts is self._pools[0][0]:
            return self._pools[0][1]
        pool = merged([encoder.prepare(part.data) | {"z": part.z} for part in parts])
        self._pools += [(parts, pool)] if parts is self.source.pilot else []
        return pool

    def _stages(self) -> Iterator[float]:
        if self.amortizer is not self.base:  # its base must stay as the residual was trained on it
            yield self.policy.laplace_work
            train_emulator(self, self.budget.share(0.5))
            train_residual(self, self.budget.share(0.85))
            self.assess()
            return
        trial = self._trial()
        share, before = 0.4 if isinstance(trial, UnwhitenedTrial) else 0.5 if trial else 0.85, None
        for steps in self._run_lengths():
            yield steps * self.step_work
            began = time.monotonic()
            self.train(self.base, "moments", steps, share)
            self.assess()
            # A longer run would get less time than this one.
            is_late = share * self.options.planning_budget.seconds_left < time.monotonic() - began
            if steps == self.planned or is_late:
                break
            after = self.log_densities(self.base)
            gain, before = math.inf if before is None else assessment.mean_gain(after, before), after
            if gain < self.policy.min_gain:
                break
            decisive = min(self.policy.decisive_gain, 2 * gain)
            if isinstance(trial, GradientTrial) and trial.laplace_gain() > decisive:
                yield trial.work
                if trial.run():
                    return
                trial = None
        # A surrogate serves whichever rival won, and a normal fit then starts from its result.
        surrogate = SurrogateTrial(self)
        for later in (trial, surrogate) if isinstance(trial, UnwhitenedTrial) else (surrogate, trial):
            if later and later.may_pay():
                yield later.work
                later.run()

    def _trial(self) -> Trial | None:
        """The one other whitening that is worth trying."""
        if (gradients := GradientTrial(self)).is_possible():
            return gradients
        if self.regime.needs_accuracy and not self.is_resumed:
            pilot = self.prepared(self.base.encoder, self.source.pilot)
            if rival := unwhitened_rival(self.base, pilot):
                return UnwhitenedTrial(self, rival)
        return emulator if (emulator := EmulatorTrial(self)).is_possible() else None

    def _is_open_ended(self) -> bool:
        """Whether fresh simulations make a longer run a better one, and the guide is cheap to measure."""
        options, is_fresh = self.options, self.source.count is None and not self.is_resumed
        is_measurable = self.regime.is_refined and self.base.main.estimator.has_cheap_density
        return is_fresh and is_measurable and not options.checkpoint

    def _run_lengths(self) -> Iterator[int]:
        steps, left = int(self.policy.first_work / self.step_work) + 1, self.planned
        while self._is_open_ended() and 3 * steps < left:
            yield steps
            steps, left = 2 * steps, left - steps
        yield left

    def optimiser(self, amortizer: PosteriorAmortizer, budget: Budget) -> Callable[..., None]:
        """`optimise`, on the source's examples as the amortizer's encoder prepares them."""
        source = self.source
        prepare, batch_size = (
            partial(self.prepared, amortizer.encoder),
            partial(effort.batch_size, amortizer),
        )

        def next_pool() -> list[Batch]:
            is_first, self._is_first_pool = self._is_first_pool, False
            return prepare(source.pilot if is_first else source.next_pool(budget))

        # From every part, since each may have a size of its own, and some sizes need no training at all.
        share = 12 * max(map(batch_size, prepare(source.pilot))) / sum(map(len, source.held_out))
        validation = cut(prepare([part[: math.ceil(share * len(part))] for part in source.held_out]), 512)
        batches = stream(next_pool, source.epochs, batch_size)
        return partial(self.optimise, batches=batches, validation=validation, num_examples=source.count)

    def train(
        self,
        amortizer: PosteriorAmortizer,
        stage: str,
        steps: int,
        time_share: float,
        fresh: Iterator[Batch] | None = None,
    ) -> None:
        """On the source's examples, or on `fresh` batches. The source's held-out ones validate either."""
        source, budget = self.source, self.budget.share(time_share)
        optimise = self.optimiser(amortizer, budget)
        first = amortizer.main.pretraining()
        if fresh:
            optimise = partial(optimise, batches=fresh, num_examples=None)
        elif first and (not self.is_resumed or source is self.options.simulations):  # or a new round
            plain_steps = steps / effort.estimator_effort(amortizer, self.regime)
            optimise("pretraining", first, steps=plain_steps, budget=budget.share(1 / 3))
        with held_still(first.parameters() if first else ()):
            optimise(stage, amortizer, steps=steps, budget=budget, estimators=amortizer.estimators)

    def held_out(self, factor: float = 1.0) -> list[JointDraws]:
        return assessment.held_out(self.program, self.source, int(factor * self.policy.assessed))

    def measuring(self, share: float = 0.25) -> Budget:
        return self.options.planning_budget.share(share)

    def log_densities(self, amortizer: Amortizer[Conditioned]) -> Tensor:
        return assessment.log_densities(amortizer, self.program, self.held_out(4), self.measuring(0.15))

    def assess(self) -> None:
        """Measure the guide against the density, where there is one that the budget allows."""
        program, estimator = self.program, self.base.main.estimator
        if program.structure.no_density or not estimator.has_density:
            return
        if self.options.num_simulations and not program.evaluation.is_vectorised:
            return  # each density would cost another run of a slow model
        is_batched = program.evaluation.batches(self.source.held_out[0].data)
        parts = self.held_out((1 if is_batched else 1 / 32) / estimator.settings.effort**2)
        found = assessment.assess(self.amortizer, program, parts, self.measuring(0.1))
        self.report.efficiency, self.report.missed = found.efficiency, found.missed

    def _held_out_posteriors(self) -> list[JointDraws]:
        return self.source.held_out

    def _coverage(self) -> Coverage:
        tables = self.base.encoder.tables
        return assessment.fit_coverage(self.base, tables, self.program, self.source, self.measuring(0.5))
