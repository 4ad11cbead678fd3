"""Training a multilevel guide: simulations are fitted once, and the estimator learns what the fits miss."""

import math
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any, TypeVar

import torch
from torch import Generator, Tensor

from pyro_amortize.density.field import Field, find_field
from pyro_amortize.density.joint import JointDensity
from pyro_amortize.density.separate import SeparateDensity, traceable
from pyro_amortize.guides import assessment, checkpoints
from pyro_amortize.guides.amortizer import Trained
from pyro_amortize.guides.fitting import Fit
from pyro_amortize.guides.multilevel.network import PROPOSALS, MultilevelAmortizer, MultilevelConfig
from pyro_amortize.nn.estimators.base import EstimatorOptions
from pyro_amortize.nn.planning import plan_tables
from pyro_amortize.program.program import Program
from pyro_amortize.samplers.hierarchies import has_other_hyper_mode
from pyro_amortize.samplers.nested_laplace import fitting_cost
from pyro_amortize.simulation.joint import JointDraws
from pyro_amortize.simulation.sources import Source
from pyro_amortize.training.examples import Batch, Examples, cut, merged, size_of

T = TypeVar("T")

FITTING_WORK = 60.0  # that the fits may cost, in the unit of `LogDensity.cost`
MAX_EXAMPLE_WORK = 5.0  # of one fit, and of the fits that are made together
STEPS, BATCH = 1200, 64  # of the optimiser, for a flow
MAX_EXAMPLES = 1600  # the network reads few numbers, so more would teach it little
# The field's divergence from its normal fit may be so many nats, or so many for each of its coordinates.
MAX_DIVERGENCE, MAX_DIVERGENCE_EACH = 0.7, 0.02


@torch.no_grad()
def suitable_multilevel(fit: Fit, source: Source, estimator: EstimatorOptions) -> MultilevelAmortizer | None:
    """An untrained network, if the model has a field whose nested Laplace fit is affordable and close.

    The symmetrised Kullback-Leibler divergence is the log weight of the true field less the mean of those of
    draws, given a simulation's hyperparameters. It sees a missing mode.
    """
    program, device = fit.program, fit.program.model.device
    if not (field := find_field(program)):
        return None
    amortizer = MultilevelConfig.chosen(field, program.example.layout, estimator).build(None).to(device)
    truths = [part.z[:, 0, field.split(part.data.layout, device).hyper] for part in source.held_out]
    amortizer.start.copy_((8 * torch.cat(truths).median(0).values).round() / 8)
    fits = _Fits(fit, source, amortizer)
    if fits.work > MAX_EXAMPLE_WORK:
        return None

    def ratio(joint: JointDensity, truth: Tensor) -> Tensor:
        laplace = amortizer.laplace(joint)
        z, log_q = laplace.complete(fit.rng, laplace.split.part(truth)[0].expand(-1, 8, -1))
        divergence = (joint(truth) - laplace.conditional_log_prob(truth))[:, 0] - (joint(z) - log_q).mean(1)
        return divergence / max(MAX_DIVERGENCE, MAX_DIVERGENCE_EACH * len(laplace.split.field))

    ratios = fits.each(ratio, source.held_out[:4], min(fits.count // 12 + 4, 48), 0.1)
    return amortizer if float(torch.cat(ratios).nan_to_num(4).clamp(-4, 4).mean()) < 1 else None


@torch.no_grad()
def fit_multilevel(
    fit: Fit, source: Source, amortizer: MultilevelAmortizer, is_resumed: bool
) -> Trained[Any]:
    """Train the estimator of the hyperparameters."""
    program, report, fits = fit.program, fit.report, _Fits(fit, source, amortizer)
    fit.note_source(source)
    report.whitening, steps, num_held_out = "gradients", fits.steps, fits.count // 10 + 2

    def examples(parts: list[JointDraws], count: int, time_share: float) -> list[Batch]:
        return merged(fits.each(partial(amortizer.examples, fit.rng), parts, count, time_share))

    held_out = examples(source.held_out, num_held_out, 0.05)
    summaries = [part.pop("summary") for part in held_out]
    with fit.until_interrupted():
        pool = examples(source.train_set, fits.count, 0.4)
        summaries += [part.pop("summary") for part in pool]
        if not is_resumed:
            amortizer.scaler.fit(torch.cat([part["description"] for part in pool]))
            if fit.options.checkpoint:
                amortizer, steps = checkpoints.started(fit.options.checkpoint, program, amortizer, steps)
        fitted = Examples(pool, cut(held_out, 512), lambda _: BATCH, sum(map(size_of, pool)))
        budget = fit.options.budget.share(0.7)
        fit.stages.run("hyperparameters", amortizer, fitted, steps, budget, amortizer.estimators)
        parts = _spread(source.held_out[:8], min(num_held_out, 256) / amortizer.estimator.settings.effort)
        found = assessment.assess(fit.rng, amortizer, program, parts, fit.time_share(0.5))
        report.efficiency, report.missed = found.efficiency, found.missed
        if source.kind == "focused":  # its true values are no posterior draws
            has_other = partial(_has_other_mode, fit.rng, amortizer)
            searched = fits.each(has_other, source.held_out[:4], min(num_held_out, 64), 0.8)
            report.missed, report.searched = float(torch.cat(searched).double().mean()), True
    tables = plan_tables(program, source.resized(program))
    coverage = assessment.training_range_of(torch.cat(summaries), tables, program, source)
    return fit.finish(amortizer, coverage, source.tally, source.held_out, num_held_out)


class _Fits:
    """Plans and makes the nested Laplace fits of simulations.

    Attributes:
        work: Of one fit.
        count: The number of fits to train on.
    """

    def __init__(self, fit: Fit, source: Source, amortizer: MultilevelAmortizer) -> None:
        self.fit, self.steps = fit, fit.options.capped(STEPS * amortizer.estimator.settings.effort)
        costs = [_cost(fit.program, amortizer.field, part) for part in source.held_out[:4]]
        self.work = sum(costs) / len(costs)
        self.count = max(min(int(FITTING_WORK / self.work), 3 * self.steps, MAX_EXAMPLES), 32)

    def each(
        self,
        work: Callable[[JointDensity, Tensor], T],
        parts: list[JointDraws],
        count: int,
        time_share: float,
    ) -> list[T]:
        """On about `count` simulations, in batches that fit the memory, or as many as the deadline allows."""
        size = max(int(MAX_EXAMPLE_WORK / self.work), 1)
        pieces = [part[at : at + size] for part in _spread(parts, count) for at in range(0, len(part), size)]
        return assessment.in_time(
            lambda piece: work(JointDensity(self.fit.program, piece.data, compile=False), piece.z[:, :1]),
            pieces,
            self.fit.time_share(time_share),
        )


def _has_other_mode(
    rng: Generator, amortizer: MultilevelAmortizer, joint: JointDensity, truth: Tensor
) -> Tensor:
    """Whether a fit from a distant start finds mass that the guide does not cover."""
    laplace = amortizer.laplace(joint)
    return has_other_hyper_mode(rng, laplace, amortizer.posteriors(laplace), starts=4)


def _cost(program: Program, field: Field, part: JointDraws) -> float:
    joint, many = JointDensity(program, part.data[:1], compile=False), 10_000
    joint.expect(100, 100)
    split = field.split(part.data.layout, program.model.device)
    # Each batch pays for its own calls and its trace.
    target = traceable(JointDensity(program, part.data[:96]))
    batches = len(target.members) / len(target) if isinstance(target, SeparateDensity) else 0
    return batches * (0.1 + 100 * joint.cost(1)) + fitting_cost(split, joint.cost(many) / many, PROPOSALS)


def _spread(parts: list[JointDraws], count: float, least: int = 24) -> list[JointDraws]:
    """About `count` simulations. Each part may have a size of its own, and `least` of it repay its trace."""
    needed = sum(total < count for total in accumulate(map(len, parts))) + 1
    parts = parts[: max(int(count // least), needed, 2)]
    share = count / sum(map(len, parts))
    return [part[: math.ceil(share * len(part))] for part in parts]
