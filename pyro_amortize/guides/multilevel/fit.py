"""Training a multilevel amortizer, and telling whether a model suits one."""

import copy
import math
from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import TypeVar

import torch
from torch import Tensor

from pyro_amortize.density.field import Field
from pyro_amortize.density.joint import JointDensity
from pyro_amortize.density.separate import SeparateDensity, traceable
from pyro_amortize.guides import assessment, checkpoints
from pyro_amortize.guides.amortizer import Trained
from pyro_amortize.guides.multilevel.network import PROPOSALS, MultilevelAmortizer, MultilevelConfig
from pyro_amortize.guides.options import FitOptions
from pyro_amortize.guides.trainer import Trainer
from pyro_amortize.nn.coverage import Coverage
from pyro_amortize.nn.estimators import EstimatorOptions
from pyro_amortize.nn.tables import plan_tables
from pyro_amortize.program.program import Program
from pyro_amortize.samplers.hierarchies import has_other_hyper_mode
from pyro_amortize.samplers.nested_laplace import fitting_cost
from pyro_amortize.simulation.joint import JointDraws
from pyro_amortize.simulation.sources import Source
from pyro_amortize.training.examples import Batch, cut, merged, size_of, stream

T = TypeVar("T")

STAGE, STEP_WORK = "hyperparameters", 0.008


class MultilevelTrainer(Trainer):
    """Fits simulations by nested Laplace approximations, then trains the estimator on what those miss.

    Args:
        fitting_work: What the fits may cost. They are made once, and each is used many times.
        steps: Of the optimiser, for a flow.
        max_examples: The network reads few numbers, so more would teach it little.
    """

    amortizer: MultilevelAmortizer

    @torch.no_grad()
    def __init__(
        self,
        program: Program,
        options: FitOptions,
        source: Source,
        estimator: EstimatorOptions,
        field: Field,
        earlier: Trained[MultilevelAmortizer] | None = None,
        fitting_work: float = 60.0,
        steps: int = 1200,
        max_examples: int = 1600,
    ) -> None:
        super().__init__(program, options, earlier)
        self.source, self.tally, self._is_resumed = source, source.tally, earlier is not None
        self.report.source, self.report.source_detail = source.kind, source.detail
        self.report.varied, self.report.whitening = source.design.varied if source.design else [], "gradients"
        device, layout = program.model.device, program.example.layout
        if earlier:
            self.amortizer = copy.deepcopy(earlier.amortizer)
            self.amortizer.set_trainable(True)
        else:
            self.amortizer = MultilevelConfig.chosen(field, layout, estimator).build(None).to(device)
            truths = [part.z[:, 0, field.split(part.data.layout, device).hyper] for part in source.held_out]
            self.amortizer.start.copy_((8 * torch.cat(truths).median(0).values).round() / 8)
        self.steps = int(min(steps * self.amortizer.estimator.settings.effort, options.max_steps or math.inf))
        costs = [self._cost(part) for part in source.held_out[:4]]
        self.example_work = sum(costs) / len(costs)
        self.count = max(min(int(fitting_work / self.example_work), 3 * self.steps, max_examples), 32)
        self._summaries: Tensor | None = None

    @torch.no_grad()
    def is_suitable(self, max_work: float = 5.0, floor: float = 0.7, each: float = 0.02) -> bool:
        """Whether a fit is affordable, and near the field's posterior given a simulation's hyperparameters.

        The symmetrised Kullback-Leibler divergence is the log weight of the true field less the mean of those
        of draws. It sees a missing mode. It may be `floor` nats, or `each` for each coordinate of it.
        """
        if self.example_work > max_work:
            return False

        def ratio(joint: JointDensity, truth: Tensor) -> Tensor:
            fit = self.amortizer.laplace(joint)
            z, log_q = fit.complete(fit.split.part(truth)[0].expand(-1, 8, -1))
            divergence = (joint(truth) - fit.conditional_log_prob(truth))[:, 0] - (joint(z) - log_q).mean(1)
            return divergence / max(floor, each * len(fit.split.field))

        ratios = self._each(ratio, self.source.held_out[:4], min(self.count // 12 + 4, 48), 0.1)
        return float(torch.cat(ratios).nan_to_num(4).clamp(-4, 4).mean()) < 1

    def _stages(self) -> Iterator[float]:
        yield self.count * self.example_work + self.steps * STEP_WORK
        source, held_out = self.source, self.count // 10 + 2
        validation = self._examples(source.held_out, held_out, 0.05)
        pool = self._examples(source.pilot, self.count, 0.4)
        self._summaries = torch.cat([part.pop("summary") for part in validation + pool])
        if not self._is_resumed:
            self.amortizer.scaler.fit(torch.cat([part["description"] for part in pool]))
            if self.options.checkpoint:
                start = self.options.checkpoint, self.program, self.amortizer, self.steps
                self.amortizer, self.steps = checkpoints.started(*start)
        amortizer, batches = self.amortizer, stream(lambda: pool, 1, lambda part: 64)
        budget, count = self.budget.share(0.7), sum(map(size_of, pool))
        self.optimise(
            STAGE, amortizer, batches, cut(validation, 512), self.steps, budget, amortizer.estimators, count
        )
        parts = _spread(source.held_out[:8], min(held_out, 256) / amortizer.estimator.settings.effort)
        found = assessment.assess(amortizer, self.program, parts, self.options.planning_budget.share(0.5))
        self.report.efficiency, self.report.missed = found.efficiency, found.missed
        if source.kind == "focused":  # its true values are no posterior draws
            self.report.missed, self.report.searched = self._share_with_other_modes(min(held_out, 64)), True

    def _share_with_other_modes(self, count: int) -> float:
        """Of simulations in which a fit from a distant start finds mass that the guide does not cover."""

        def has_other(joint: JointDensity, truth: Tensor) -> Tensor:
            fit = self.amortizer.laplace(joint)
            return has_other_hyper_mode(fit, self.amortizer.posteriors(fit), starts=4)

        return float(torch.cat(self._each(has_other, self.source.held_out[:4], count, 0.8)).double().mean())

    def _examples(self, parts: list[JointDraws], count: int, time_share: float) -> list[Batch]:
        return merged(self._each(self.amortizer.examples, parts, count, time_share))

    def _each(
        self,
        work: Callable[[JointDensity, Tensor], T],
        parts: list[JointDraws],
        count: int,
        time_share: float,
    ) -> list[T]:
        """On about `count` simulations, in batches that fit the memory, or as many as the deadline allows."""
        size = max(int(5.0 / self.example_work), 1)
        pieces = [part[at : at + size] for part in _spread(parts, count) for at in range(0, len(part), size)]
        return assessment.in_time(
            lambda piece: work(JointDensity(self.program, piece.data, compile=False), piece.z[:, :1]),
            pieces,
            self.options.planning_budget.share(time_share),
        )

    def _cost(self, part: JointDraws) -> float:
        """Of one example."""
        joint, many = JointDensity(self.program, part.data[:1], compile=False), 10_000
        joint.expect(100, 100)
        split = self.amortizer.field.split(part.data.layout, self.program.model.device)
        # Each batch pays for its own calls and its trace.
        target = traceable(JointDensity(self.program, part.data[:96]))
        batches = len(target.members) / len(target) if isinstance(target, SeparateDensity) else 0
        return batches * (0.1 + 100 * joint.cost(1)) + fitting_cost(split, joint.cost(many) / many, PROPOSALS)

    def _held_out_posteriors(self) -> list[JointDraws]:
        return self.source.held_out

    def _coverage(self) -> Coverage:
        program, source = self.program, self.source
        if self._summaries is None:  # interrupted before any fit
            self._summaries = self._examples(source.held_out, 2, 1.0)[0]["summary"]
        tables = plan_tables(program, source.resized(program), False)
        return assessment.coverage_of(self._summaries, tables, program, source)


def _spread(parts: list[JointDraws], count: float, least: int = 24) -> list[JointDraws]:
    """About `count` simulations. Each part may have a size of its own, and `least` of it repay its trace."""
    needed = sum(total < count for total in accumulate(map(len, parts))) + 1
    parts = parts[: max(int(count // least), needed, 2)]
    share = count / sum(map(len, parts))
    return [part[: math.ceil(share * len(part))] for part in parts]
