"""Whitening by a normal fit to each data set: on the density's gradients, or on an emulator."""

import copy
import warnings
from dataclasses import replace

import torch
from torch import Generator, Tensor

from pyro_amortize.density.joint import JointDensity
from pyro_amortize.guides import assessment
from pyro_amortize.guides.npe import effort
from pyro_amortize.guides.npe.emulator import EmulatedAmortizer, EmulatedConfig
from pyro_amortize.guides.npe.laplace import TARGETS, LaplaceAmortizer, LaplaceConfig
from pyro_amortize.guides.npe.training import MIN_GAIN, Training
from pyro_amortize.simulation.joint import JointDraws
from pyro_amortize.simulation.sources import split
from pyro_amortize.training.examples import Batch, Examples, merged
from pyro_amortize.training.stages import frozen

HOPELESS = -0.5  # nats: a residual cannot make up for a normal fit that loses more to the moments
GOOD_EFFICIENCY = 0.93  # above this, gradients have little to add
NEWTON_GAIN = 0.1  # nats. The Newton steps of a fit are doubled, at most twice, while that gains so much.
MAX_FITTED = 100  # coordinates, since a fit takes a gradient for each
RESIDUAL_STEPS, RESIDUAL_BATCH, RESIDUAL_EPOCHS = 750, 64, 8  # a fit costs far more than a step on it
RESIDUAL_GAIN = 0.01  # nats. A flow on the residual that gains less is reset, which makes its draws free.


def can_use_gradients(training: Training, gradients: bool | str) -> bool:
    """Whether a Laplace fit is possible and wanted. If it was asked for in vain, a warning says why."""
    program, options = training.fit.program, training.fit.options
    if gradients == "auto" and (options.num_simulations or options.simulations is not None):
        return False
    if options.contamination or not (gradients and program.is_differentiable):
        return False
    size = (training.base.local or training.base.main).size
    is_batched = program.evaluation.batches(training.source.held_out[0].data)
    obstacles = {
        f"a fit can have at most {MAX_FITTED} coordinates, not {size}": size > MAX_FITTED,
        "the model's density cannot be batched": not is_batched,
        "the guide was trained with no whitening": training.fit.report.whitening == "none",
    }
    obstacle = next((text for text, holds in obstacles.items() if holds), None)
    if obstacle and gradients is True:
        warnings.warn(f"gradients=True has no effect, because {obstacle}.", stacklevel=2)
    return obstacle is None


def laplace_gain(training: Training, factor: int = 1) -> float:
    """What the Laplace fit alone gains over the moments, with `factor` times the least Newton steps."""
    return _gain_of_fit(training, untrained_laplace(training, factor))


def may_gain_from_gradients(training: Training) -> bool:
    """Whether the moments leave room, and the Laplace fit alone is not far worse."""
    fit = training.fit
    is_good = (fit.report.efficiency or 0) >= GOOD_EFFICIENCY
    if fit.options.planning_budget.is_late or (is_good and training.source.kind != "density"):
        return False
    fit.report.gains["gradients"] = gain = laplace_gain(training)
    return gain > HOPELESS


def try_gradients(training: Training, is_asked_for: bool) -> None:
    """Train an estimator of what a Laplace fit on the model's own density misses."""
    laplace = untrained_laplace(training, _newton_factor(training))
    train_residual(training, laplace, 0.65)
    # MCMC's own draws were used in training, which flatters the moments.
    least = -0.1 if training.source.kind == "density" else 0 if is_asked_for else MIN_GAIN
    if (
        not training.keep_if_better("gradients", laplace, gain := _gain(training, laplace), least)
        and is_asked_for
    ):
        warnings.warn(
            f"gradients=True was tried and not kept: on held-out simulations it lost {-gain:.2f} nats.",
            stacklevel=2,
        )


def can_emulate(training: Training) -> bool:
    """Whether simulations are limited, and of a size that an emulator suits."""
    is_limited = training.regime.num_simulations is not None and training.source.kind != "density"
    return is_limited and not training.is_resumed and EmulatedAmortizer.suits(training.base)


def try_emulator(training: Training) -> None:
    """Train an emulator, and an estimator of what the normal fit on it misses."""
    if training.fit.options.planning_budget.is_late:
        return
    config = EmulatedConfig.chosen(training.base.config, training.estimator)
    emulated = EmulatedAmortizer(config, training.base).to(training.fit.program.model.device)
    emulated.emulator.fit_prior(torch.cat([part["z"][:, 0] for part in training.train_set]))
    train_emulator(training, emulated)
    if (gain := _gain_of_fit(training, emulated)) > HOPELESS:
        train_residual(training, emulated, 0.6)
        gain = _gain(training, emulated)
    training.keep_if_better("emulator", emulated, gain)


def train_emulator(training: Training, amortizer: EmulatedAmortizer) -> None:
    """Train the mean and the noise of the data given the latents."""
    options, emulator = training.fit.options, amortizer.emulator
    steps = options.capped(effort.plain_steps(training.source.count))
    training.fit.stages.run("emulator", emulator, training.examples, steps, options.budget.share(0.5))
    emulator.fit_noise(
        *(torch.cat([part[name] for part in training.train_set]) for name in ("features", "z"))
    )


def train_residual(training: Training, laplace: LaplaceAmortizer, time_share: float) -> None:
    """Train the estimator of what the amortizer's normal fit misses."""
    fit, budget = training.fit, training.fit.options.budget.share(time_share)
    examples = _residual_examples(training, laplace)
    if laplace is not training.best:
        laplace.scaler.fit(torch.cat([part["description"] for part in examples.held_out]))

    def log_densities() -> Tensor:
        return -torch.cat([laplace.loss(fit.rng, part, 1.0) for part in examples.held_out])

    untrained = copy.deepcopy(laplace.estimator)
    before = log_densities() if untrained.is_identity else None
    steps = fit.options.capped(RESIDUAL_STEPS * laplace.estimator.settings.effort)
    with frozen(training.base.parameters()):
        fit.stages.run(laplace.stage, laplace, examples, steps, budget, laplace.estimators)
    least = RESIDUAL_GAIN / max(fit.program.example.layout.num_groups, 1)
    if before is not None and assessment.mean_gain(log_densities(), before) < least:
        laplace.estimator = untrained


def _residual_examples(training: Training, laplace: LaplaceAmortizer) -> Examples:
    fit, source, example = training.fit, training.source, training.fit.program.example
    count = max(min(2048, 2**22 // example.elements, 32_768 // max(example.layout.num_groups, 1)), 32)

    def fitted(rng: Generator, parts: list[JointDraws]) -> list[Batch]:
        def work(part: JointDraws) -> Batch:
            return laplace.examples(rng, JointDensity(fit.program, part.data, False), part.z)

        return merged(assessment.in_time(work, parts, fit.time_share(0.08)))

    def refill(rng: Generator) -> list[Batch]:
        return fitted(rng, source.next_pool(rng, fit.options.budget, count))

    def batch_size(part: Batch) -> int:
        return RESIDUAL_BATCH * TARGETS // part["residual"].shape[1]

    held_out = fitted(fit.rng, training.held_out(4 if training.regime.num_simulations else 2))
    if source.count is None:
        return Examples([], held_out, batch_size, None, refill, RESIDUAL_EPOCHS)
    kept = training.regime.num_simulations if isinstance(laplace, EmulatedAmortizer) else None
    return Examples(
        fitted(fit.rng, split(source.train_set, kept or 4 * count)[0]), held_out, batch_size, source.count
    )


def untrained_laplace(training: Training, factor: int) -> LaplaceAmortizer:
    config = LaplaceConfig.chosen(training.base.config, training.estimator)
    config = replace(config, newton_steps=factor * config.newton_steps)
    return LaplaceAmortizer(config, training.base).to(training.fit.program.model.device)


def _newton_factor(training: Training) -> int:
    """A curved density needs more steps than one that is nearly normal."""
    if training.base.local:  # groups are fitted for each draw
        return 1
    factor, gain = 1, laplace_gain(training)
    while factor < 4 and (better := laplace_gain(training, 2 * factor)) > gain + NEWTON_GAIN:
        factor, gain = 2 * factor, better
    return factor


def _gain_of_fit(training: Training, laplace: LaplaceAmortizer) -> float:
    def gain(part: JointDraws) -> Tensor:
        return laplace.whitening_gain(JointDensity(training.fit.program, part.data, False), part.z).flatten()

    gains = assessment.in_time(gain, training.held_out(2), training.fit.time_share(0.1))
    return assessment.mean_gain(torch.cat(gains))


def _gain(training: Training, laplace: LaplaceAmortizer) -> float:
    return assessment.mean_gain(training.log_densities(laplace), training.log_densities(training.base))
