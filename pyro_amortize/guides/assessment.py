"""Measuring an amortizer on held-out simulations."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import torch
from torch import Generator, Tensor

from pyro_amortize.budget import Budget
from pyro_amortize.criteria import CRITERIA
from pyro_amortize.density.geometry import ProbedDensity
from pyro_amortize.density.joint import JointDensity
from pyro_amortize.errors import PosteriorWarning
from pyro_amortize.guides.amortizer import Amortizer, Conditioned, FitReport
from pyro_amortize.guides.npe.network import PosteriorAmortizer
from pyro_amortize.nn.shapes import shape_statistics
from pyro_amortize.nn.tables import Table
from pyro_amortize.nn.training_range import REFERENCE, CoverageConfig, TrainingRange
from pyro_amortize.program.program import Program
from pyro_amortize.progress import silenced
from pyro_amortize.samplers.trust import loses_mass
from pyro_amortize.simulation.joint import JointDraws
from pyro_amortize.simulation.sources import Source, split

T = TypeVar("T")

DRAWS = 64  # of the guide for each simulation, enough for the median of their efficiency
FIRST_PIECE, GROWTH = 4, 6  # a deadline is read only between pieces, so the first are small
ASSESSED = 256  # held-out simulations that a measure takes by default
MISSED_BY = 6.0  # nats by which the true latents outweigh all the guide's draws together
MIN_SEARCHED, MAX_SEARCHED, SEARCHED_ELEMENTS = 4, 192, 20_000  # posteriors, and their sites' values in all
SOLVER_ELEMENTS = 1000  # a density that solves an ODE costs about as much as so many
REFERENCE_ELEMENTS = 2**24  # of the simulations that data are compared with
MAX_LOSS = 30.0  # nats that one simulation can cost a guide: a missed mode counts, but not without limit


@dataclass(frozen=True)
class Assessment:
    """`efficiency` and `missed` are as in `FitReport`."""

    efficiency: float
    missed: float


def held_out(program: Program, source: Source, count: float = ASSESSED) -> list[JointDraws]:
    """About `count` held-out simulations, from several of their shapes; fewer where each is large."""
    count, parts = int(max(min(count, 200 * count // program.example.elements), 8)), source.held_out[:16]
    return [part[: max(count // len(parts), 1)] for part in parts]


def in_time(work: Callable[[JointDraws], T], parts: list[JointDraws], budget: Budget) -> list[T]:
    """The work on growing pieces of the parts, until the deadline, and on at least one."""
    size, done = FIRST_PIECE, []
    for part in parts:
        while len(part):
            done.append(work(part[:size]))
            if budget.is_late:
                return done
            part, size = part[size:], GROWTH * min(size, sum(map(len, parts)))
    return done


def assess(
    rng: Generator,
    amortizer: Amortizer[Conditioned],
    program: Program,
    parts: list[JointDraws],
    budget: Budget,
) -> Assessment:
    """Weigh the amortizer's draws, and the true latents, by the model's density."""

    def weighed(simulated: JointDraws) -> tuple[Tensor, Tensor]:
        joint = JointDensity(program, simulated.data, compile=False)
        q, truth = amortizer(joint).q, simulated.z[:, :1]
        z, log_q = q.sample_and_log_prob(rng, DRAWS)
        log_joint = joint(torch.cat([truth, z], 1))
        weights = (log_joint[:, 1:] - log_q).nan_to_num(-math.inf, -math.inf, -math.inf)
        total = weights.logsumexp(1)
        efficiency = (2 * total - (2 * weights).logsumexp(1)).exp().nan_to_num(0) / DRAWS
        return efficiency, log_joint[:, 0] - q.log_prob(truth)[:, 0] > total + MISSED_BY

    efficiencies, misses = zip(*in_time(weighed, parts, budget), strict=True)
    return Assessment(float(torch.cat(efficiencies).median()), float(torch.cat(misses).double().mean()))


def keeps_modes(
    rng: Generator,
    amortizer: Amortizer[Conditioned],
    program: Program,
    report: FitReport,
    parts: Sequence[JointDraws],
    budget: Budget,
) -> bool | None:
    """As in `FitReport`. Nothing is searched if the guide is distrusted anyway, or if that is slow."""
    is_trusted = (report.is_from_prior or report.searched) and (report.missed or 0) <= CRITERIA.max_missed
    if program.structure.no_density or report.interrupted or report.ended_early or not is_trusted:
        return None
    if not program.evaluation.is_vectorised or budget.seconds_left <= 0:
        return None
    # Each shape takes a build of its own, so only the shortest, a middle one and the longest are searched.
    parts = sorted(parts, key=lambda part: part.data.elements)
    parts = [parts[place] for place in sorted({0, len(parts) // 2, len(parts) - 1})]
    solves = any(
        estimator.has_density and not estimator.has_cheap_density for estimator in amortizer.estimators
    )
    work = sum(part.data.elements + solves * SOLVER_ELEMENTS for part in parts)
    count = int(min(max(SEARCHED_ELEMENTS / work, MIN_SEARCHED), MAX_SEARCHED / len(parts)))
    with silenced(), warnings.catch_warnings(action="ignore", category=PosteriorWarning):
        for part in parts:
            together = count if program.evaluation.batches(part.data) else 1
            for start in range(0, min(len(part), count if together > 1 else MIN_SEARCHED), together):
                joint = ProbedDensity(program, part.data[start : start + together])
                if loses_mass(rng, joint, amortizer(joint).q):
                    return False
    return True


def log_densities(
    amortizer: Amortizer[Conditioned], program: Program, parts: list[JointDraws], budget: Budget
) -> Tensor:
    """log q(true latents | data) of each simulation. Unlike efficiency, it can see a missing mode."""

    def log_q(part: JointDraws) -> Tensor:
        return amortizer(JointDensity(program, part.data, compile=False)).q.log_prob(part.z).flatten()

    return torch.cat(in_time(log_q, parts, budget))


def own_log_densities(amortizer: PosteriorAmortizer, program: Program, parts: list[JointDraws]) -> Tensor:
    """The same in the model's own coordinates, for an amortizer of one factor.

    An estimator with no density is judged by the one that it imitates.
    """
    found = []
    for part in parts:
        inputs = amortizer.encoder.prepare(part.data)
        q = amortizer.main(inputs["features"], amortizer.encoder(inputs)[0], part.z.dtype)
        with warnings.catch_warnings(action="ignore", category=PosteriorWarning):  # the gains' caps absorb it
            log_q = replace(q, estimator=q.estimator.with_density()).log_prob(part.z)
        found.append(log_q - sum(program.constrain_static(part.data, part.z)[1].values()))
    return torch.cat(found).flatten().nan_to_num(-1e30, -1e30, -1e30)


def worst_gain(after: Tensor, before: Tensor) -> float:
    """The mean rise of the lowest tenth of the log densities.

    The plain mean would reward a guide for sharpening posteriors that are already sharp, above one that
    holds up on rare data.
    """
    count = math.ceil(len(after) / 10)
    return mean_gain(after.sort().values[:count], before.sort().values[:count])


def mean_gain(after: Tensor, before: Tensor | float = 0.0) -> float:
    """The mean rise of log densities, over the simulations that both cover."""
    return float(gains(after, before).mean())


def gains(after: Tensor, before: Tensor | float = 0.0) -> Tensor:
    """The rise for each simulation."""
    if isinstance(before, Tensor):
        after, before = after[: len(before)], before[: len(after)]
    return (after - before).nan_to_num(-MAX_LOSS).clamp(-MAX_LOSS, MAX_LOSS)


def fit_training_range(
    amortizer: Amortizer[Conditioned], tables: list[Table], program: Program, source: Source, budget: Budget
) -> TrainingRange:
    """The ranges of the source's covariates, and the outlier score of its summaries."""
    reference = split(source.held_out + source.train_set, 2 * REFERENCE)[0]
    summaries = in_time(lambda part: amortizer(JointDensity(program, part.data)).summaries, reference, budget)
    return training_range_of(torch.cat(summaries), tables, program, source)


def training_range_of(
    summaries: Tensor, tables: list[Table], program: Program, source: Source
) -> TrainingRange:
    """The same, from summaries that are at hand."""
    seen, is_simulated = source.held_out + source.train_set, source.kind != "density"
    reference = split(seen, min(2 * REFERENCE, max(REFERENCE_ELEMENTS // program.example.elements, 100)))[0]
    shapes = torch.cat([shape_statistics(tables, part.data)[0] for part in reference])
    config = CoverageConfig(
        tables, source.lengths(program), summaries.shape[1], not is_simulated, shapes=shapes.shape[1]
    )
    coverage = TrainingRange(config).to(summaries.device)
    coverage.fit_ranges([part.data for part in seen])
    if is_simulated and int(summaries.isfinite().all(1).sum()) >= 40:
        coverage.outliers.fit(summaries[: 2 * REFERENCE])
        if coverage.shapes is not None and int(shapes.isfinite().all(1).sum()) >= 40:
            coverage.shapes.fit(shapes)
    return coverage
