"""Training a guide by neural posterior estimation.

The first stage whitens each posterior by the data's moments. Then at most one other whitening is tried, and
more training on a surrogate. Each is kept only if held-out simulations favour it.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pyro_amortize.density.joint import JointDensity
from pyro_amortize.errors import UnsupportedModelError
from pyro_amortize.guides import assessment
from pyro_amortize.guides.amortizer import Trained
from pyro_amortize.guides.fitting import Fit, trainable_copy
from pyro_amortize.guides.npe import effort
from pyro_amortize.guides.npe.emulator import EmulatedAmortizer
from pyro_amortize.guides.npe.hopeless import is_hopeless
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
from pyro_amortize.guides.sourcing import require_trainable
from pyro_amortize.nn.estimators.base import EstimatorOptions, standard_normal_log_prob
from pyro_amortize.nn.readers import Readers
from pyro_amortize.simulation.designs import require_fixed_latents
from pyro_amortize.simulation.sources import Source

NEARLY_NORMAL, MAX_QUICK_SIZE = 0.1, 4  # nats, and the coordinates up to which short runs can settle
EXACT_EFFICIENCY = 0.98
DECISIVE_GAIN = 0.5  # nats. Where a Laplace fit alone gains so much, the moments are not trained further.


@torch.no_grad()
def fit_npe(
    fit: Fit,
    source: Source,
    estimator: EstimatorOptions,
    readers: Readers,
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
    require_trainable(program, has_network=True)
    require_fixed_latents(program, source.resized(program))
    fit.note_source(source)
    if earlier:
        earlier.amortizer.require_layout(program.example.layout)
        training = Training.resumed(fit, source, estimator, trainable_copy(earlier.amortizer))
    else:
        training = Training.untrained(fit, source, estimator, readers)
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
    elif is_hopeless(training, gradients, effort.first_run_steps(training.base, training.train_set)):
        return
    elif can_use_gradients(training, gradients):
        is_decided = _train_in_runs(training, 0.5, partial(laplace_gain, training))
        if not is_decided and not training.has_converged:
            try_surrogate(training)
        if is_decided or gradients is True or may_gain_from_gradients(training):
            try_gradients(training, is_asked_for=gradients is True)
    elif unwhitened := without_whitening(training):
        _train_in_runs(training, 0.4)
        if not training.has_converged:
            try_unwhitened(training, unwhitened)
            try_surrogate(training)
    else:
        has_emulator = can_emulate(training)
        _train_in_runs(training, 0.5 if has_emulator else 0.85)
        if not training.has_converged:
            try_surrogate(training)
        if has_emulator and not training.has_converged:
            try_emulator(training)


def _train_in_runs(
    training: Training, time_share: float, other_gain: Callable[[], float] | None = None
) -> bool:
    """Train on the moments in runs of doubling length, until one gains little at every size.

    Each run is annealed, so the weights are usable after any of them (Loshchilov and Hutter 2017,
    https://arxiv.org/abs/1608.03983). Returns true if it stopped because the `other_gain` of a Laplace fit is
    more than further runs could bring.
    """
    before, budget, lengths = None, training.fit.options.budget.share(time_share), _run_lengths(training)
    while lengths:
        steps, *lengths = lengths
        outlook = f"at most {len(lengths)} more after this run" if lengths else "last run"
        training.train(training.base, "moments", steps, budget, outlook=outlook)
        training.assess()
        if not lengths or budget.is_late:
            break
        if training.source.count is not None and not _is_nearly_normal(training):
            lengths = lengths[-1:]
            continue
        after = training.log_densities_by_size()
        gain, before = math.inf if before is None else _worst_part_gain(after, before), after
        # Weights that are so even leave less than that to gain.
        is_exact = (training.fit.report.efficiency or 0) > EXACT_EFFICIENCY and len(after) == 1
        if gain < MIN_GAIN or (is_exact and gain < math.inf):
            training.has_converged = True
            break
        if other_gain and other_gain() > min(DECISIVE_GAIN, 2 * gain):
            return True
    return False


def _worst_part_gain(after: list[Tensor], before: list[Tensor]) -> float:
    """Over all sizes, or at an end of their range. An end has few simulations, so its gain must be clear."""
    ends = []
    for new, old in zip(after[1:], before[1:], strict=True):
        gaps = assessment.gains(new, old)
        ends.append(float(gaps.mean() - gaps.std() / math.sqrt(len(gaps))))
    return max([assessment.mean_gain(after[0], before[0]), *ends])


def _is_nearly_normal(training: Training) -> bool:
    """Whether the estimator adds little to the whitening.

    Reused simulations also stop a guide that they are too few for, and the later stages can help that one.
    """
    gains = []
    for part in training.held_out(4):
        q = training.base(JointDensity(training.fit.program, part.data, compile=False)).q
        gains.append(q.log_prob(part.z) - standard_normal_log_prob(q.whiten(part.z)) + q.log_det)
    return assessment.mean_gain(torch.cat(gains)) < NEARLY_NORMAL


def _run_lengths(training: Training) -> list[int]:
    """Several, if the guide is cheap to measure. Reused simulations get two short runs, then a whole one."""
    base, options, source, left = training.base, training.fit.options, training.source, training.steps
    steps, lengths = effort.first_run_steps(base, training.train_set), list[int]()
    if (
        training.is_resumed
        or options.checkpoint
        or options.is_round
        or not base.main.estimator.has_cheap_density
    ):
        return [left]
    if source.count is not None:
        is_small = base.main.size <= MAX_QUICK_SIZE and not base.local and not base.categories
        return [steps, 2 * steps] * (is_small and source.kind != "density" and 3 * steps < left) + [left]
    while training.regime.is_refined and 3 * steps < left:
        lengths.append(steps)
        steps, left = 2 * steps, left - steps
    return [*lengths, left]
