"""Cutting data sets into chunks, and spreading them over workers."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor

from pyro_amortize.arguments import Arguments, as_arguments
from pyro_amortize.density.padding import read_padded
from pyro_amortize.errors import DataError, UnsupportedModelError
from pyro_amortize.guides.guide import Guide
from pyro_amortize.program.execution import Values
from pyro_amortize.program.layout import Datasets, take
from pyro_amortize.program.program import Program
from pyro_amortize.program.reading import Batch, OnError, read
from pyro_amortize.program.unfitted import warn_of_unfitted
from pyro_amortize.randomness import chunk_seed, draw_seed
from pyro_amortize.run.answering import Answers, PosteriorSampler
from pyro_amortize.run.automatic import AutomaticGuide
from pyro_amortize.run.named import NamedGuide, Policy
from pyro_amortize.settings import Settings
from pyro_amortize.workers import spread

CHUNK_VALUES, GPU_CHUNK_VALUES = 2**22, 2**26  # drawn values, over all data sets, that are refined together


@dataclass
class Piece:
    """The answers for some data sets of one shape. Every array has one leading row for each of them.

    Attributes:
        program: The model that the draws are meant for.
        positions: Of these data sets, among those that were given.
        data: The data sets.
        values: Draws by site, (data sets, draws, *site).
        checks: The verdicts and their diagnostics.
        summaries: What the guide made of the data. It has no columns where no guide was used.
        sample_stats: What the sampler tells of each draw, (data sets, draws).
    """

    program: Program
    positions: Tensor
    data: Datasets
    values: Values
    checks: dict[str, np.ndarray]
    summaries: Tensor
    sample_stats: Values


class Runner:
    """Answers data sets with the guide that the user named, or for a plain model with one of its own."""

    def __init__(self, guide: Guide | Callable[..., Any]) -> None:
        if not callable(guide):
            raise TypeError(
                "Amortized takes a Pyro model, or a guide such as pa.FlowGuide(model), not "
                f"{type(guide).__name__}."
            )
        self.policy: Policy = NamedGuide(guide) if isinstance(guide, Guide) else AutomaticGuide(guide)
        self._windows = 1  # about how many times as many data sets as were last read the run has left
        self._has_warned = False  # of parameters that nothing has fitted

    @property
    def guide(self) -> Guide | None:
        return self.policy.guide

    def require_usable(self, settings: Settings) -> None:
        self.policy.require_usable(settings)

    def read(
        self,
        datasets: Sequence[Any],
        many: bool,
        settings: Settings,
        on_error: OnError | None = None,
        upcoming: int = 0,
    ) -> tuple[PosteriorSampler, list[Batch]]:
        """What will answer these data sets, trained if need be; and the data sets, checked and grouped.

        Args:
            on_error: It is handed each bad data set, which is then left out.
            upcoming: How many more data sets the same call will bring.
        """
        self._windows = 1 + upcoming // max(len(datasets), 1)
        example, program = self._first_readable(datasets, settings, on_error)
        batches = self._batches(program, datasets, many, settings, on_error)
        if not batches:
            raise DataError("None of the data sets can be used.")
        if not self._has_warned:
            self._has_warned = True
            warn_of_unfitted(program)
        # A bad data set must not cost a training run first.
        if self.policy.prepare(
            as_arguments(datasets[min(int(p.min()) for p, _ in batches)]), batches, settings, upcoming
        ):
            program = self.policy.program(example, settings)
            batches = self._batches(program, datasets, many, settings, on_error)
        return self.policy.sampler(program, settings), batches

    def sampler(self, example: Arguments, settings: Settings) -> PosteriorSampler:
        """What would answer data sets like `example`, which need not hold data itself."""
        program = self.policy.program(example, settings)
        if self.policy.prepare(example, [], settings, 0):
            program = self.policy.program(example, settings)
        return self.policy.sampler(program, settings)

    def answer(self, sampler: PosteriorSampler, batches: list[Batch], n_jobs: int | None) -> Iterator[Piece]:
        """The answers, a chunk at a time. The policy may train between rounds of chunks."""
        pending = deque(batches)
        while pending:
            sampler, count = self.policy.next_round(sampler, list(pending))
            chunks: list[tuple[Tensor, PosteriorSampler, Datasets]] = []
            while pending and count > 0:
                positions, data = pending.popleft()
                own, taken = self.policy.adapted(sampler, data), int(min(count, len(data)))
                step, count = _chunk_size(data, own), count - taken
                rows = [slice(start, min(start + step, taken)) for start in range(0, taken, step)]
                own = replace(own, chunks_ahead=len(rows) * self._windows)
                chunks += [(positions[some], own, data[some]) for some in rows]
                pending.extendleft([(positions[taken:], data[taken:])] if taken < len(data) else [])
            seed = draw_seed()
            tasks = [(chunk_seed(seed, index), chunk[1:]) for index, chunk in enumerate(chunks)]
            for (positions, own, data), parts in zip(chunks, spread(_answer, tasks, n_jobs), strict=True):
                for part in parts:
                    self.policy.note(part)
                    program, rows_data = part.reread or (own.target, data[part.rows])
                    yield from _pieces(program, positions[part.rows.cpu()], rows_data, part)
                if any(part.interrupted for part in parts):
                    raise KeyboardInterrupt

    def _batches(
        self,
        program: Program,
        datasets: Sequence[Any],
        many: bool,
        settings: Settings,
        on_error: OnError | None,
    ) -> list[Batch]:
        # Padding is checked against the model's own density, and says nothing of a tilt or a second model.
        if settings.tilt is None and settings.model is None and self.policy.may_pad:
            return read_padded(program, datasets, many, on_error, self.policy.padded_axes)
        return read(program, datasets, many, on_error)

    def _first_readable(
        self, datasets: Sequence[Any], settings: Settings, on_error: OnError | None
    ) -> tuple[Arguments, Program]:
        for index, dataset in enumerate(datasets):
            try:
                example = as_arguments(dataset)
                return example, self.policy.program(example, settings)
            except Exception as error:
                if on_error is None or isinstance(error, UnsupportedModelError | Warning):
                    raise
                on_error(index, error)
        raise DataError("None of the data sets can be used.")


def _pieces(program: Program, positions: Tensor, data: Datasets, found: Answers) -> Iterator[Piece]:
    for rows, own in data.unpadded():
        values, checks = take(found.values, rows), {name: x[rows] for name, x in found.checks.items()}
        yield Piece(
            program,
            positions[rows],
            own,
            values,
            checks,
            found.summaries[rows],
            take(found.sample_stats, rows),
        )


def _answer(task: tuple[PosteriorSampler, Datasets]) -> list[Answers]:
    return task[0](task[1])


def _chunk_size(data: Datasets, sampler: PosteriorSampler) -> int:
    budget = CHUNK_VALUES if sampler.target.model.device.type == "cpu" else GPU_CHUNK_VALUES
    if not sampler.target.evaluation.is_vectorised and sampler.has_density:
        return 1  # a batch would save nothing, and workers need pieces to share
    by_draws = budget // (max(sampler.num_draws, 1000) * (data.layout.size + 1))
    return max(1, min(by_draws, budget // 4 // data.elements))
