"""Other whitenings than the data's moments. Each is trained, and kept if held-out simulations favour it."""

import copy
import math
import warnings
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from pyro_amortize.budget import Budget
from pyro_amortize.density.joint import JointDensity
from pyro_amortize.guides import assessment
from pyro_amortize.guides.npe import effort
from pyro_amortize.guides.npe.emulator import EmulatedAmortizer, EmulatedConfig
from pyro_amortize.guides.npe.laplace import TARGETS, LaplaceAmortizer, LaplaceConfig
from pyro_amortize.guides.npe.network import PosteriorAmortizer
from pyro_amortize.guides.npe.trials import Trial
from pyro_amortize.guides.trainer import held_still
from pyro_amortize.simulation.joint import JointDraws
from pyro_amortize.simulation.sources import split
from pyro_amortize.training.examples import Batch, merged, stream

if TYPE_CHECKING:
    from pyro_amortize.guides.npe.fit import PosteriorTrainer

HOPELESS = -0.5  # nats: a residual cannot make up for a normal fit that loses more to the moments


class UnwhitenedTrial(Trial):
    """No whitening, for a posterior that stays as wide as the prior in some direction."""

    def __init__(self, trainer: "PosteriorTrainer", rival: PosteriorAmortizer) -> None:
        super().__init__(trainer)
        self.rival = rival

    def run(self) -> bool:
        trainer = self.trainer
        trainer.train(self.rival, "unwhitened", trainer.planned, 0.7)
        self.report.gains["none"] = gain = assessment.worst_gain(*self._scores(self.rival, trainer.base))
        if gain > 0:
            trainer.amortizer = trainer.base = self.rival
        return self._conclude("none", gain > 0)


class NormalFitTrial(Trial):
    """Whitening by a normal fit to each data set, with an estimator for its residual."""

    def _gain_of_fit(self, laplace: LaplaceAmortizer) -> float:
        """Of its normal fit alone, over the moments."""

        def gain(part: JointDraws) -> Tensor:
            return laplace.whitening_gain(JointDensity(self.program, part.data, False), part.z).flatten()

        gains = assessment.in_time(gain, self.trainer.held_out(2), self.trainer.measuring(0.1))
        return assessment.mean_gain(torch.cat(gains))

    def _gain(self) -> float:
        trainer = self.trainer
        return assessment.mean_gain(*map(trainer.log_densities, (trainer.amortizer, trainer.base)))


class EmulatorTrial(NormalFitTrial):
    """A normal fit on a learned mean and noise of the data, where simulations are limited."""

    def is_possible(self) -> bool:
        trainer = self.trainer
        is_limited = trainer.regime.num_simulations is not None and self.source.kind != "density"
        return is_limited and not trainer.is_resumed and EmulatedAmortizer.suits(trainer.base)

    def run(self) -> bool:
        trainer, gain = self.trainer, -math.inf
        config = EmulatedConfig.chosen(trainer.base.config, trainer.estimator)
        trainer.amortizer = emulated = EmulatedAmortizer(config, trainer.base).to(self.program.model.device)
        try:
            emulated.emulator.fit_prior(torch.cat([part.z[:, 0] for part in self.source.pilot]))
            train_emulator(trainer, trainer.budget.share(0.5))
            if (hope := self._gain_of_fit(emulated)) > HOPELESS:
                train_residual(trainer, trainer.budget.share(0.6))
                gain = self._gain()
            self.report.gains["emulator"] = gain if hope > HOPELESS else hope
        finally:
            trainer.amortizer = emulated if gain > self.policy.min_gain else trainer.base
        return self._conclude("emulator", trainer.amortizer is emulated)


class GradientTrial(NormalFitTrial):
    """A Laplace fit on the model's own density."""

    @property
    def work(self) -> float:
        return self.policy.laplace_work

    def is_possible(self) -> bool:
        trainer, program, options = self.trainer, self.program, self.trainer.options
        size, limit = (trainer.base.local or trainer.base.main).size, self.policy.max_fitted
        is_costly = options.num_simulations or options.simulations is not None
        if trainer.gradients == "auto" and (is_costly or trainer.is_short_of(3)):
            return False
        if not (trainer.gradients and program.is_differentiable):
            return False
        is_batched = program.evaluation.batches(self.source.held_out[0].data)
        obstacles = {
            f"a fit can have at most {limit} coordinates, not {size}": size > limit,
            "the model's density cannot be batched": not is_batched,
            "the guide was trained with no whitening": self.report.whitening == "none",
        }
        obstacle = next((text for text, holds in obstacles.items() if holds), None)
        if obstacle and trainer.gradients is True:
            warnings.warn(f"gradients=True has no effect, because {obstacle}.", stacklevel=2)
        return obstacle is None

    def laplace_gain(self, factor: int = 1) -> float:
        """Of the Laplace fit alone, with `factor` times the least Newton steps."""
        return self._gain_of_fit(self._laplace(factor))

    def may_pay(self) -> bool:
        if self.trainer.gradients is True:
            return True
        is_good = (self.report.efficiency or 0) >= self.policy.good_efficiency
        is_late = self.trainer.is_short_of(0.5)
        if is_late or (is_good and self.source.kind != "density"):
            return False
        self.report.gains["gradients"] = gain = self.laplace_gain()
        return gain > HOPELESS

    def run(self) -> bool:
        trainer, is_asked_for = self.trainer, self.trainer.gradients is True
        trainer.amortizer, gain = self._laplace(self._newton_factor()), -math.inf
        # MCMC's own draws were used in training, which flatters the moments.
        least = -0.1 if self.source.kind == "density" else 0 if is_asked_for else self.policy.min_gain
        try:
            train_residual(trainer, trainer.budget.share(0.65))
            self.report.gains["gradients"] = gain = self._gain()
        finally:
            trainer.amortizer = trainer.amortizer if gain > least else trainer.base
        if is_asked_for and not gain > least:
            warnings.warn(
                f"gradients=True was tried and not kept: on held-out simulations it lost {-gain:.2f} nats.",
                stacklevel=2,
            )
        return self._conclude("gradients", gain > least)

    def _laplace(self, factor: int) -> LaplaceAmortizer:
        config = LaplaceConfig.chosen(self.trainer.base.config, self.trainer.estimator)
        config = replace(config, newton_steps=factor * config.newton_steps)
        return LaplaceAmortizer(config, self.trainer.base).to(self.program.model.device)

    def _newton_factor(self) -> int:
        """A curved density needs more steps than one that is nearly normal."""
        if self.trainer.base.local or self.trainer.is_short_of(20):  # groups are fitted for each draw
            return 1
        factor, gain = 1, self.laplace_gain()
        while factor < 4 and (better := self.laplace_gain(2 * factor)) > gain + self.policy.newton_gain:
            factor, gain = 2 * factor, better
        return factor


def train_emulator(trainer: "PosteriorTrainer", budget: Budget) -> None:
    """Train the emulator of the trainer's amortizer, if it has one."""
    if isinstance(trainer.amortizer, EmulatedAmortizer):
        emulator, steps = trainer.amortizer.emulator, trainer.capped(effort.plain_steps(trainer.source.count))
        trainer.optimiser(trainer.base, budget)("emulator", emulator, steps=steps, budget=budget)
        pilot = trainer.prepared(trainer.base.encoder, trainer.source.pilot)
        emulator.fit_noise(*(torch.cat([part[name] for part in pilot]) for name in ("features", "z")))


def train_residual(trainer: "PosteriorTrainer", budget: Budget) -> None:
    """Train the estimator of what the amortizer's normal fit misses."""
    laplace, source, example = trainer.amortizer, trainer.source, trainer.program.example
    assert isinstance(laplace, LaplaceAmortizer)

    def fitted(part: JointDraws) -> Batch:
        return laplace.examples(JointDensity(trainer.program, part.data, False), part.z)

    def examples(parts: list[JointDraws]) -> list[Batch]:
        return merged(assessment.in_time(fitted, parts, trainer.options.planning_budget.share(0.08)))

    validation = examples(trainer.held_out(4 if trainer.regime.num_simulations else 2))
    if trainer.report.whitening not in ("gradients", "emulator"):
        laplace.scaler.fit(torch.cat([part["description"] for part in validation]))
    count = max(min(2048, 2**22 // example.elements, 32_768 // max(example.layout.num_groups, 1)), 32)
    kept = trainer.regime.num_simulations if isinstance(laplace, EmulatedAmortizer) else None
    fixed = examples(split(source.pilot, kept or 4 * count)[0]) if source.count else []
    batches = stream(
        lambda: fixed or examples(source.next_pool(budget, count)),
        8,
        lambda part: trainer.policy.laplace_batch * TARGETS // part["residual"].shape[1],
    )
    steps = trainer.capped(trainer.policy.laplace_steps * laplace.estimator.settings.effort)

    def log_densities() -> Tensor:
        return -torch.cat([laplace.loss(part, 1.0) for part in validation])

    untrained = copy.deepcopy(laplace.estimator)
    before = log_densities() if untrained.is_identity else None
    with held_still(trainer.base.parameters()):
        trainer.optimise(
            laplace.stage, laplace, batches, validation, steps, budget, laplace.estimators, source.count
        )
    least = trainer.policy.residual_gain / max(example.layout.num_groups, 1)
    if before is not None and assessment.mean_gain(log_densities(), before) < least:
        laplace.estimator = untrained
