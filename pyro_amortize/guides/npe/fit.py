"""Training a guide by neural posterior estimation.

The first stage whitens each posterior by the data's moments. Then at most one other whitening is tried, and
more training on a surrogate. Each is kept only if held-out simulations favour it.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

from pyro_amortize.errors import UnsupportedModelError
from pyro_amortize.guides import assessment
from pyro_amortize.guides.amortizer import Trained
from pyro_amortize.guides.fitting import Fit, trainable_copy
from pyro_amortize.guides.npe import effort
from pyro_amortize.guides.npe.emulator import EmulatedAmortizer
from pyro_amortize.guides.npe.laplace import LaplaceAmortizer
from pyro_amortize.guides.npe.normal_fits import (
    can_emulate,
    can_use_gradients,
    laplace_gain,
    may_gain_from_gradients,
    train_emulator,
    train_residual,
    try_emulator,
    try_gradients,
)
from pyro_amortize.guides.npe.surrogate import try_surrogate
from pyro_amortize.guides.npe.training import MIN_GAIN, Training
from pyro_amortize.guides.npe.unwhitened import try_unwhitened, without_whitening
from pyro_amortize.nn.estimators.base import EstimatorOptions
from pyro_amortize.simulation.designs import require_fixed_latents
from pyro_amortize.simulation.sources import Source
from pyro_amortize.summaries.base import Summary

FIRST_RUN_WORK = 5.0  # of the first run of the optimiser; each later run is twice as long
DECISIVE_GAIN = 0.5  # nats. Where a Laplace fit alone gains so much, the moments are not trained further.


@torch.no_grad()
def fit_npe(
    fit: Fit,
    source: Source,
    estimator: EstimatorOptions,
    summary: Summary | nn.Module | None,
    gradients: bool | str,
    earlier: Trained[Any] | None,
) -> Trained[Any]:
    """The arguments after `source` are those of `FlowGuide`, and the guide that training goes on from."""
    program = fit.program
    if gradients is True and not program.is_differentiable:
        raise UnsupportedModelError(
            "gradients=True needs a log joint that autograd can differentiate, and this model's is not "
            f"({program.structure.no_density or 'it has discrete sites, or leaves torch'}). Use "
            "gradients='auto'."
        )
    require_fixed_latents(program, source.resized(program))
    fit.note_source(source)
    if earlier:
        earlier.amortizer.require_layout(program.example.layout)
        training = Training.resumed(fit, source, estimator, trainable_copy(earlier.amortizer))
    else:
        training = Training.untrained(fit, source, estimator, summary)
    with fit.until_interrupted():
        _train(training, gradients)
    base = training.base
    coverage = assessment.fit_training_range(base, base.encoder.tables, program, source, fit.time_share(0.5))
    return fit.finish(training.best, coverage, source.tally, source.held_out)


def _train(training: Training, gradients: bool | str) -> None:
    if isinstance(training.best, LaplaceAmortizer):  # its base must stay as the residual was trained on it
        if isinstance(training.best, EmulatedAmortizer):
            train_emulator(training, training.best)
        train_residual(training, training.best, 0.85)
        training.assess()
    elif can_use_gradients(training, gradients):
        is_decided = _train_in_runs(training, 0.5, partial(laplace_gain, training))
        if not is_decided:
            try_surrogate(training)
        if is_decided or gradients is True or may_gain_from_gradients(training):
            try_gradients(training, is_asked_for=gradients is True)
    elif unwhitened := without_whitening(training):
        _train_in_runs(training, 0.4)
        try_unwhitened(training, unwhitened)
        try_surrogate(training)
    else:
        has_emulator = can_emulate(training)
        _train_in_runs(training, 0.5 if has_emulator else 0.85)
        try_surrogate(training)
        if has_emulator:
            try_emulator(training)


def _train_in_runs(
    training: Training, time_share: float, other_gain: Callable[[], float] | None = None
) -> bool:
    """Train on the moments in runs of doubling length, until one gains little.

    Each run is annealed, so the weights are usable after any of them (Loshchilov and Hutter 2017,
    https://arxiv.org/abs/1608.03983). Returns true if it stopped because the `other_gain` of a Laplace fit is
    more than further runs could bring.
    """
    before, budget = None, training.fit.options.budget.share(time_share)
    for steps in _run_lengths(training):
        training.train(training.base, "moments", steps, budget)
        training.assess()
        if steps == training.steps or budget.is_late:
            break
        after = training.log_densities(training.base)
        gain, before = math.inf if before is None else assessment.mean_gain(after, before), after
        if gain < MIN_GAIN:
            break
        if other_gain and other_gain() > min(DECISIVE_GAIN, 2 * gain):
            return True
    return False


def _run_lengths(training: Training) -> Iterator[int]:
    """Several, if fresh simulations make a longer run a better one and the guide is cheap to measure."""
    is_fresh = training.source.count is None and not training.is_resumed
    is_measurable = training.regime.is_refined and training.base.main.estimator.has_cheap_density
    steps, left = (
        int(FIRST_RUN_WORK / effort.step_work(training.base, training.train_set)) + 1,
        training.steps,
    )
    while is_fresh and is_measurable and not training.fit.options.checkpoint and 3 * steps < left:
        yield steps
        steps, left = 2 * steps, left - steps
    yield left
