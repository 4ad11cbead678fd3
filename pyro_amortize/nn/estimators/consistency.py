"""A consistency model, distilled from a score model."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Self

import torch
from torch import Generator, Tensor, nn

from pyro_amortize.nn.estimators.base import (
    Estimator,
    EstimatorOptions,
    LogWeight,
    Regime,
    check_count,
    in_chunks,
)
from pyro_amortize.nn.estimators.continuous import CPU_CHUNK, ResidualNetwork, default_width
from pyro_amortize.nn.estimators.score import Score, ScoreOptions
from pyro_amortize.nn.estimators.solvers import midpoint
from pyro_amortize.randomness import integers, normal_like

MAX_STEPS = 4
# One to four equal segments all end on twelfths of the path.
INTERVALS = 12
TEACHER_STEPS = 3


@dataclass(frozen=True)
class ConsistencyOptions(EstimatorOptions):
    """The sizes of a consistency model.

    Args:
        steps: The default number of network calls for a draw, from 1 to 4. Training favours it.
        width: Hidden units. None follows from the dimension and the simulation budget.
        blocks: Residual blocks.
    """

    steps: int | None = None
    width: int | None = None
    blocks: int | None = None

    def __post_init__(self) -> None:
        _check_steps(self.steps)
        check_count("width", self.width)
        check_count("blocks", self.blocks)

    def resolved(self, features: int, regime: Regime) -> Self:
        width = self.width or default_width(features, regime)
        return replace(self, steps=self.steps or MAX_STEPS, width=width, blocks=self.blocks or 3)

    def build(self, features: int, context: int) -> "Consistency":
        assert self.width and self.blocks and self.steps
        sizes = features, context, self.width, self.blocks
        return Consistency(
            Score(ResidualNetwork(*sizes), ScoreOptions()), ResidualNetwork(*sizes), self.steps
        )


class Consistency(Estimator):
    """Crosses each of one to four segments of a score model's ODE in one network call.

    Phase 0 trains the teacher. Phase 1 trains f(x, a) = x - (a - b) F(x, a), the jump from the angle a to
    the end b of its segment, to agree with its own jump from where the teacher takes x next
    (Song et al. 2023, "Consistency Models"; Heek et al. 2024, "Multistep Consistency Models").
    If training stops before phase 1, the teacher draws.
    """

    has_density = False
    distilled: Tensor

    def __init__(self, teacher: Score, student: ResidualNetwork, steps: int) -> None:
        super().__init__(teacher.features)
        self.teacher, self.student, self.steps = teacher, student, steps
        self.settings = replace(teacher.settings, effort=1.5 * teacher.settings.effort, phases=(2 / 3, 1 / 3))
        # Tells the student how many segments there are.
        self.segments = nn.Parameter(torch.zeros(MAX_STEPS, student.project.out_features))
        self.register_buffer("distilled", torch.tensor(False))
        self.float()

    def begin_phase(self, index: int) -> None:
        self.distilled.fill_(index > 0)
        if index > 0:
            self.student.load_state_dict(self.teacher.network.state_dict())
            self.teacher.zero_grad()

    def loss(self, rng: Generator, z: Tensor, context: Tensor, progress: float) -> Tensor:
        if not self.distilled:
            return self.teacher.loss(rng, z, context, progress)
        if not self.training:
            return self._distance_to_teacher(rng, context)
        shape = (*z.shape[:2], 1)
        # Half of the draws train the default number of steps, and the rest are spread over all four.
        steps = 1 + integers(rng, 2 * MAX_STEPS, shape)
        steps = steps.where(steps <= MAX_STEPS, self.steps)
        # The teacher crosses one piece: a quarter of the path, or a third where there are three segments.
        length = INTERVALS // steps
        piece = torch.where(steps == 3, INTERVALS // 3, INTERVALS // 4)
        index = integers(rng, INTERVALS, shape) // piece * piece
        grid = self.teacher.grid(INTERVALS * TEACHER_STEPS, z)
        path = [grid[index * TEACHER_STEPS + piece * step] for step in range(TEACHER_STEPS + 1)]
        start, end = path[0], grid[(index // length + 1) * length * TEACHER_STEPS]
        alpha, sigma = self.teacher.mixture(start)
        x = alpha * z + sigma * normal_like(rng, z)
        condition = self.student.condition(context) + nn.functional.embedding(
            steps[..., 0] - 1, self.segments
        )
        with torch.no_grad():
            goal = self._jump(self._teach(x, context, path), path[-1], end, condition)
        error = (self._jump(x, start, end, condition) - goal) / (start - end)
        return _pseudo_huber(error).mean(1)

    def guided_sample(
        self, rng: Generator, context: Tensor, tilt: LogWeight, n: int, strength: float, steps: int | None
    ) -> Tensor:
        return self.teacher.guided_sample(rng, context, tilt, n, strength, steps)

    def with_density(self) -> Score:
        return self.teacher

    def transport(self, noise: Tensor, context: Tensor, steps: int | None = None) -> Tensor:
        _check_steps(steps)
        if not self.distilled:
            return self.teacher.transport(noise, context)
        count = steps or self.steps
        return in_chunks(lambda x, c: (self._solve(x, c, count),), noise, context, CPU_CHUNK)[0]

    def _solve(self, x: Tensor, context: Tensor, steps: int) -> Tensor:
        condition = self.student.condition(context) + self.segments[steps - 1]
        for start, end in pairwise(self.teacher.grid(steps, x)):
            x = self._jump(x, start, end, condition)
        return x

    def _jump(self, x: Tensor, start: Tensor, end: Tensor, condition: Tensor) -> Tensor:
        return x - (start - end) * self.student(x, start, condition)

    def _teach(self, x: Tensor, context: Tensor, times: Iterable[Tensor]) -> Tensor:
        field = self.teacher.field(context)
        for start, end in pairwise(times):
            x = midpoint(field, x, start, end)
        return x

    def _distance_to_teacher(self, rng: Generator, context: Tensor) -> Tensor:
        """The training loss chases a moving goal, so validation compares whole draws with the teacher's."""
        noise = self.base_noise(rng, context, 1)
        goal = self._teach(noise, context, self.teacher.grid(INTERVALS, noise))
        return _pseudo_huber(self._solve(noise, context, self.steps) - goal)[:, 0]


def _pseudo_huber(error: Tensor) -> Tensor:
    """Nearly the error's length, which pulls a draw between two modes to one (Song and Dhariwal 2023)."""
    return (error.square().sum(-1) + 0.01**2).sqrt()


def _check_steps(steps: int | None) -> None:
    check_count("steps", steps)
    if steps is not None and steps > MAX_STEPS:
        raise ValueError(f"A consistency model takes 1, 2, 3 or 4 steps, not {steps}.")
