"""Training a posterior amortizer for as long as it pays, and trying its other whitenings."""

import copy
import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pyro_amortize.amortizers.base import Amortizer, Conditioned
from pyro_amortize.amortizers.emulated import EmulatedAmortizer, EmulatedConfig
from pyro_amortize.amortizers.laplace import TARGETS, LaplaceAmortizer, LaplaceConfig
from pyro_amortize.amortizers.posterior import PosteriorAmortizer, PosteriorConfig
from pyro_amortize.amortizers.trained import Trained
from pyro_amortize.amortizers.unwhitened import regret_gain, unwhitened_rival
from pyro_amortize.base import Budget
from pyro_amortize.density.joint import JointDensity
from pyro_amortize.errors import UnsupportedModelError
from pyro_amortize.estimators import EstimatorOptions, Regime
from pyro_amortize.networks.coverage import Coverage
from pyro_amortize.networks.encoder import Encoder
from pyro_amortize.networks.tables import plan_tables
from pyro_amortize.program.program import Program
from pyro_amortize.simulation.designs import require_fixed_latents
from pyro_amortize.simulation.joint import JointDraws
from pyro_amortize.simulation.sources import Source, split
from pyro_amortize.summaries import Summary
from pyro_amortize.training.batches import Batch, cut, merged, stream
from pyro_amortize.workflow import assessment, checkpoints, effort
from pyro_amortize.workflow.options import FitOptions
from pyro_amortize.workflow.trainer import Trainer, held_still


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
        self._is_resumed = earlier is not None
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
            pilot = self._prepared(self.base.encoder, source.pilot)
        else:
            tables = plan_tables(program, resized, summary is not None)
            encoder = Encoder.fitted(tables, [part.data for part in source.pilot], summary)
            pilot = self._prepared(encoder, source.pilot)
            config = PosteriorConfig.chosen(
                encoder, program.example.layout, pilot[0], self.estimator, self.regime
            )
            self.amortizer = self.base = PosteriorAmortizer(config, encoder).to(program.model.device)
            self.base.initialise(pilot, self.options.planning_budget.share(0.15))
        forms = [table.form for table in self.base.encoder.tables if not table.flat_rows]
        is_rich = bool(resized) or "groups" in forms or "series" in forms
        steps = effort.planned_steps(self.base, pilot, source.count, is_rich)
        self.planned = self._capped(steps * effort.estimator_effort(self.base, self.regime))
        self.step_work = effort.step_work(self.base, pilot)
        if self.options.checkpoint and not earlier:
            start = checkpoints.started(self.options, program, self.estimator, self.base, self.planned)
            self.amortizer, self.planned = start
            self.base, self._pools = self.amortizer, []  # type: ignore[assignment]

    def _capped(self, steps: float) -> int:
        return max(int(min(steps, self.options.max_steps or math.inf)), 1)

    def _prepared(self, encoder: Encoder, parts: list[JointDraws]) -> list[Batch]:
        """The encoder's inputs. The pilot's are kept, since a fixed source gives it again and again."""
        if self._pools and parts is self._pools[0][0]:
            return self._pools[0][1]
        pool = merged([encoder.prepare(part.data) | {"z": part.z} for part in parts])
        self._pools += [(parts, pool)] if parts is self.source.pilot else []
        return pool

    def _stages(self) -> Iterator[float]:
        if self.amortizer is not self.base:  # its base must stay as the residual was trained on it
            yield self.policy.laplace_work
            self._train_emulator(self.budget.share(0.5))
            self._train_residual(self.budget.share(0.85))
            self._assess()
            return
        may_try_gradients = self._gradients_are_possible()
        rival = None if may_try_gradients or self._is_resumed else self._unwhitened_rival()
        may_emulate = not may_try_gradients and not rival and self._emulator_is_possible()
        share, before = 0.5 if may_try_gradients or may_emulate else 0.4 if rival else 0.85, None
        for steps in self._run_lengths():
            yield steps * self.step_work
            self._train(self.base, "moments", steps, share)
            self._assess()
            if steps == self.planned:
                break
            after = self._log_densities(self.base)
            gain, before = math.inf if before is None else assessment.mean_gain(after, before), after
            if gain < self.policy.min_gain:
                break
            if may_try_gradients and self._laplace_gain() > min(self.policy.decisive_gain, 2 * gain):
                yield self.policy.laplace_work
                if self._try_gradients():
                    return
                may_try_gradients = False
        if rival:
            yield self.planned * self.step_work
            self._try_unwhitened(rival)
        if may_emulate:
            yield self.planned * self.step_work
            self._try_emulator()
        if may_try_gradients and self._gradients_may_pay():
            yield self.policy.laplace_work
            self._try_gradients()

    def _is_open_ended(self) -> bool:
        """Whether fresh simulations make a longer run a better one, and the guide is cheap to measure."""
        options, is_fresh = self.options, self.source.count is None and not self._is_resumed
        is_measurable = self.regime.is_refined and self.base.main.estimator.has_cheap_density
        return is_fresh and is_measurable and options.budget.deadline is None and not options.checkpoint

    def _run_lengths(self) -> Iterator[int]:
        steps, left = int(self.policy.first_work / self.step_work) + 1, self.planned
        while self._is_open_ended() and 3 * steps < left:
            yield steps
            steps, left = 2 * steps, left - steps
        yield left

    def _optimiser(self, amortizer: PosteriorAmortizer, budget: Budget) -> Callable[..., None]:
        """`_optimise`, on the source's examples as the amortizer's encoder prepares them."""
        source = self.source
        prepare, batch_size = (
            partial(self._prepared, amortizer.encoder),
            partial(effort.batch_size, amortizer),
        )

        def next_pool() -> list[Batch]:
            is_first, self._is_first_pool = self._is_first_pool, False
            return prepare(source.pilot if is_first else source.next_pool(budget))

        # From every part, since each may have a size of its own, and some sizes need no training at all.
        share = 12 * max(map(batch_size, prepare(source.pilot))) / sum(map(len, source.held_out))
        validation = cut(prepare([part[: math.ceil(share * len(part))] for part in source.held_out]), 512)
        batches = stream(next_pool, source.epochs, batch_size)
        return partial(self._optimise, batches=batches, validation=validation, num_examples=source.count)

    def _train(self, amortizer: PosteriorAmortizer, stage: str, steps: int, time_share: float) -> None:
        source, budget = self.source, self.budget.share(time_share)
        optimise = self._optimiser(amortizer, budget)
        first = amortizer.main.pretraining()
        if first and (not self._is_resumed or source is self.options.simulations):  # or a new round
            plain_steps = steps / effort.estimator_effort(amortizer, self.regime)
            optimise("pretraining", first, steps=plain_steps, budget=budget.share(1 / 3))
        with held_still(first.parameters() if first else ()):
            optimise(stage, amortizer, steps=steps, budget=budget, estimators=amortizer.estimators)

    def _held_out(self, factor: float = 1.0) -> list[JointDraws]:
        return assessment.held_out(self.program, self.source, int(factor * self.policy.assessed))

    def _measuring(self, share: float = 0.25) -> Budget:
        return self.options.planning_budget.share(share)

    def _log_densities(self, amortizer: Amortizer[Conditioned]) -> Tensor:
        return assessment.log_densities(amortizer, self.program, self._held_out(4), self._measuring(0.15))

    def _assess(self) -> None:
        """Measure the guide against the density, where there is one that the budget allows."""
        program, estimator = self.program, self.base.main.estimator
        if program.structure.no_density or not estimator.has_density:
            return
        if self.options.num_simulations and not program.evaluation.is_vectorised:
            return  # each density would cost another run of a slow model
        is_batched = program.evaluation.batches(self.source.held_out[0].data)
        parts = self._held_out((1 if is_batched else 1 / 32) / estimator.settings.effort**2)
        found = assessment.assess(self.amortizer, program, parts, self._measuring(0.1))
        self.report.efficiency, self.report.missed = found.efficiency, found.missed

    def _unwhitened_rival(self) -> PosteriorAmortizer | None:
        if not self.regime.needs_accuracy:
            return None
        return unwhitened_rival(self.base, self._prepared(self.base.encoder, self.source.pilot))

    def _try_unwhitened(self, rival: PosteriorAmortizer) -> None:
        self._train(rival, "unwhitened", self.planned, 0.7)
        count = int(min(1000, max(100 * self.options.planning_budget.seconds_left, 32)))
        held_out = self._prepared(self.base.encoder, split(self.source.held_out, count)[0])
        gain = regret_gain(rival, self.base, held_out)
        self.report.gains["none"] = gain
        if gain > 0:
            self.amortizer = self.base = rival
            self.report.whitening = "none"
            self._assess()

    def _emulator_is_possible(self) -> bool:
        is_limited = self.regime.num_simulations is not None and self.source.kind != "density"
        return is_limited and not self._is_resumed and EmulatedAmortizer.suits(self.base)

    def _try_emulator(self) -> None:
        """Train an emulator and its residual, and keep them if held-out simulations favour them."""
        config, gain = EmulatedConfig.chosen(self.base.config, self.estimator), -math.inf
        self.amortizer = emulated = EmulatedAmortizer(config, self.base).to(self.program.model.device)
        try:
            emulated.emulator.fit_prior(torch.cat([part.z[:, 0] for part in self.source.pilot]))
            self._train_emulator(self.budget.share(0.5))
            if (hope := self._whitening_gain(emulated)) > -0.5:
                self._train_residual(self.budget.share(0.6))
                gain = assessment.mean_gain(self._log_densities(emulated), self._log_densities(self.base))
            self.report.gains["emulator"] = gain if hope > -0.5 else hope
        finally:
            self.amortizer = emulated if gain > self.policy.min_gain else self.base
        if self.amortizer is emulated:
            self.report.whitening = "emulator"
            self._assess()

    def _train_emulator(self, budget: Budget) -> None:
        if isinstance(self.amortizer, EmulatedAmortizer):
            emulator, steps = self.amortizer.emulator, self._capped(effort.plain_steps(self.source.count))
            self._optimiser(self.base, budget)("emulator", emulator, steps=steps, budget=budget)
            pilot = self._prepared(self.base.encoder, self.source.pilot)
            emulator.fit_noise(*(torch.cat([part[name] for part in pilot]) for name in ("features", "z")))

    def _gradients_are_possible(self) -> bool:
        program, options = self.program, self.options
        size, limit = (self.base.local or self.base.main).size, self.policy.max_fitted
        is_costly = options.num_simulations or options.simulations is not None
        if not self.gradients or (
            self.gradients == "auto" and (is_costly or options.planning_budget.seconds_left < 3)
        ):
            return False
        if not program.is_differentiable:
            return False
        obstacles = {
            f"a fit can have at most {limit} coordinates, not {size}": size > limit,
            "the model's density cannot be batched": not program.evaluation.batches(
                self.source.held_out[0].data
            ),
            "the guide was trained with no whitening": self.report.whitening == "none",
        }
        obstacle = next((text for text, holds in obstacles.items() if holds), None)
        if obstacle and self.gradients is True:
            warnings.warn(f"gradients=True has no effect, because {obstacle}.", stacklevel=2)
        return obstacle is None

    def _laplace(self, factor: int) -> LaplaceAmortizer:
        config = LaplaceConfig.chosen(self.base.config, self.estimator)
        config = replace(config, newton_steps=factor * config.newton_steps)
        return LaplaceAmortizer(config, self.base).to(self.program.model.device)

    def _laplace_gain(self, factor: int = 1) -> float:
        """Of the Laplace fit alone, with `factor` times the least Newton steps, over the moments."""
        return self._whitening_gain(self._laplace(factor))

    def _whitening_gain(self, laplace: LaplaceAmortizer) -> float:
        parts = assessment.in_time(self._held_out(2), self._measuring(0.1))
        gains = [
            laplace.whitening_gain(JointDensity(self.program, p.data, False), p.z).flatten() for p in parts
        ]
        return assessment.mean_gain(torch.cat(gains))

    def _newton_factor(self) -> int:
        """A curved density needs more steps than one that is nearly normal."""
        if self.base.local or self.budget.seconds_left < 20:  # groups are fitted again for each draw
            return 1
        factor, gain = 1, self._laplace_gain()
        while factor < 4 and (better := self._laplace_gain(2 * factor)) > gain + self.policy.newton_gain:
            factor, gain = 2 * factor, better
        return factor

    def _gradients_may_pay(self) -> bool:
        if self.gradients is True:
            return True
        is_good = (
            self.report.efficiency or 0
        ) >= self.policy.good_efficiency and self.source.kind != "density"
        if is_good or self.options.planning_budget.seconds_left < 0.5:
            return False
        self.report.gains["gradients"] = gain = self._laplace_gain()
        return gain > -0.5

    def _try_gradients(self) -> bool:
        """Train the residual of a Laplace fit, and keep it if held-out simulations favour it."""
        self.amortizer, gain = self._laplace(self._newton_factor()), -math.inf
        # MCMC's own draws were used in training, which flatters the moments.
        least = (
            -0.1 if self.source.kind == "density" else 0 if self.gradients is True else self.policy.min_gain
        )
        try:
            self._train_residual(self.budget.share(0.65))
            gain = assessment.mean_gain(self._log_densities(self.amortizer), self._log_densities(self.base))
            self.report.gains["gradients"] = gain
        finally:
            self.amortizer = self.amortizer if gain > least else self.base
        if gain > least:
            self.report.whitening = "gradients"
            self._assess()
        elif self.gradients is True:
            warnings.warn(
                f"gradients=True was tried and not kept: on held-out simulations it lost {-gain:.2f} nats.",
                stacklevel=2,
            )
        return gain > least

    def _train_residual(self, budget: Budget) -> None:
        laplace, source, example = self.amortizer, self.source, self.program.example
        assert isinstance(laplace, LaplaceAmortizer)

        def examples(parts: list[JointDraws]) -> list[Batch]:
            pieces = assessment.in_time(parts, self.options.planning_budget.share(0.08))
            return merged([laplace.examples(JointDensity(self.program, p.data, False), p.z) for p in pieces])

        validation = examples(self._held_out(4 if self.regime.num_simulations else 2))
        if self.report.whitening not in ("gradients", "emulator"):
            laplace.scaler.fit(torch.cat([part["description"] for part in validation]))
        count = max(min(2048, 2**22 // example.elements, 32_768 // max(example.layout.num_groups, 1)), 32)
        kept = self.regime.num_simulations if isinstance(laplace, EmulatedAmortizer) else None
        fixed = examples(split(source.pilot, kept or 4 * count)[0]) if source.count else []
        batches = stream(
            lambda: fixed or examples(source.next_pool(budget, count)),
            8,
            lambda part: self.policy.laplace_batch * TARGETS // part["residual"].shape[1],
        )
        steps = self._capped(self.policy.laplace_steps * laplace.estimator.settings.effort)

        def log_densities() -> Tensor:
            return -torch.cat([laplace.loss(part, 1.0) for part in validation])

        untrained = copy.deepcopy(laplace.estimator)
        before = log_densities() if untrained.is_identity else None
        with held_still(self.base.parameters()):
            self._optimise(
                laplace.stage, laplace, batches, validation, steps, budget, laplace.estimators, source.count
            )
        least = self.policy.residual_gain / max(example.layout.num_groups, 1)
        if before is not None and assessment.mean_gain(log_densities(), before) < least:
            laplace.estimator = untrained

    def _coverage(self) -> Coverage:
        tables = self.base.encoder.tables
        return assessment.fit_coverage(self.base, tables, self.program, self.source, self._measuring(0.5))
