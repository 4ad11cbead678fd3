"""The driver of a run: read the data sets, train if need be, answer them in chunks, and gather the draws."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Generator, Tensor

from pyro_amortize.arguments import Arguments, Copier, as_arguments
from pyro_amortize.density.padding import read_padded
from pyro_amortize.devices import one_torch_thread
from pyro_amortize.errors import DataError, UnsupportedModelError
from pyro_amortize.guides.guide import Guide
from pyro_amortize.guides.proposing import Proposer
from pyro_amortize.internals import exclusive
from pyro_amortize.program.layout import Datasets
from pyro_amortize.program.reading import PlacedData, read
from pyro_amortize.program.unfitted import warn_of_unfitted
from pyro_amortize.progress import progress_bar, silenced
from pyro_amortize.randomness import chunk_seed, draw_seed, generator
from pyro_amortize.results.run import Draws, Run, quoted, require_memory
from pyro_amortize.run.answering import answer
from pyro_amortize.run.choosing import PILOT, Chooser
from pyro_amortize.run.learning import learn_params
from pyro_amortize.samplers.tensors import indices
from pyro_amortize.settings import Settings
from pyro_amortize.workers import spread

CHUNK_VALUES, GPU_CHUNK_VALUES = 2**22, 2**26  # drawn values, over all data sets, that are refined together

Advance = Callable[[int], None]  # it is told of finished data sets


@dataclass(frozen=True)
class Given:
    """Some data sets as the user gave them: all those of a call, or the next few of a stream.

    Attributes:
        many: Whether the call is `run_many`.
        skips: Whether a bad data set is left out, or raises.
        labels: Those of the whole call, if it has any.
        start: The position of the first in the whole call.
        upcoming: About how many more the call will bring.
    """

    datasets: Sequence[Any]
    many: bool = True
    skips: bool = False
    labels: list[Any] | None = None
    start: int = 0
    upcoming: int = 0


@dataclass(frozen=True)
class Window:
    """Data sets that have been read.

    Attributes:
        proposer: What will answer them.
        example: The first good one.
        batches: The good ones, grouped by shape.
        errors: Why each other one is bad, by its position.
    """

    given: Given
    proposer: Proposer
    example: Arguments
    batches: list[PlacedData]
    errors: dict[int, str] = field(default_factory=dict)


class NoUsableDataError(DataError):
    """Every data set was skipped. `errors` has the reasons."""

    def __init__(self, errors: dict[int, str]) -> None:
        super().__init__(f"None of {len(errors):,} data sets can be used. The first: {errors[0]}")
        self.errors = errors


class Driver:
    """Takes data sets to a `Run`."""

    def __init__(self, guide: Guide | Callable[..., Any]) -> None:
        self.chooser = Chooser(guide)
        self._has_warned = False  # of parameters that nothing has fitted

    def run(self, given: Given, settings: Settings) -> Run:
        """Read and check every data set first, and keep all the draws. Ctrl-C gives those made so far."""

        def fit() -> Run:
            window = self.prepared(given, settings)
            with counting(len(given.datasets), given.many) as advance:
                return self.answer(rng, window, advance, keeps_interrupted=True)

        with exclusive(), one_torch_thread(), silenced(settings.disable_progbar):
            rng = generator(settings.seed)
            run = learn_params(fit) if settings.learn_params else fit()
            self.chooser.note_run(run, settings)
        return replace(run, labels=given.labels)

    def prepared(self, given: Given, settings: Settings) -> Window:
        """The data sets, read, and with the guide trained if they cannot be answered without."""
        window = self._read(given, settings)
        proposer, chooser = window.proposer, self.chooser
        if not (self._has_warned or settings.learn_params):
            self._has_warned = True
            warn_of_unfitted(proposer.target)
        if chooser.must_train(proposer):  # only now, since a bad data set must not cost a training first
            if not given.upcoming and not chooser.serves_any_size:
                _require_memory(window)
            window = self._trained(window)
        drawn = list(window.proposer.returned(window.batches[0][1]))
        if settings.save_params is not None and not set() < set(settings.save_params) <= set(drawn):
            raise ValueError(
                f"save_params is {list(settings.save_params)}, but the latent sites are {drawn}."
            )
        return window

    def answer(
        self,
        rng: Generator,
        window: Window,
        advance: Advance,
        *,
        keeps_interrupted: bool = False,
        may_train: bool = True,
    ) -> Run:
        """The draws for the window's batches, and the verdict "error" for its bad data sets."""
        parts: list[Draws] = []
        errors, settings, is_interrupted = dict(window.errors), window.proposer.settings, False
        _require_memory(window)
        advance(len(errors))
        try:
            for part in (
                self._answers(rng, window) if may_train else self._in_chunks(rng, window, window.batches)
            ):
                parts += [replace(part[rows], data=own) for rows, own in part.data.unpadded()]
                advance(len(part.data))
        except KeyboardInterrupt:
            if not (keeps_interrupted and parts):
                raise
            is_interrupted = True
        done = {position for part in parts for position in part.positions.tolist()} | errors.keys()
        reason = "The run was interrupted first." if is_interrupted else "The trained guide cannot read it."
        errors |= {position: reason for position in range(len(window.given.datasets)) if position not in done}
        options: Any = {"num_chains": settings.num_chains, "sites": settings.save_params}
        return Run.of(parts, errors, window.given.many, interrupted=is_interrupted, **options)

    def _answers(self, rng: Generator, window: Window) -> Iterator[Draws]:
        """A few data sets of a plain model show what each costs, and so whether training is worth it."""
        chooser, settings, done = self.chooser, window.proposer.settings, torch.empty(0, dtype=torch.long)
        count = sum(len(data) for _, data in window.batches)
        is_piloted = chooser.may_train and count > 2 * PILOT
        expected = 0.0
        if is_piloted:
            done = torch.cat([positions for positions, _ in window.batches])[:: count // PILOT][:PILOT]
            pilot = []
            for part in self._in_chunks(rng, window, _selected(window.batches, done, True)):
                pilot.append(part)
                yield part
            expected = chooser.note(pilot) * (count - PILOT + window.given.upcoming)
        if chooser.pays(expected, settings):
            window = self._trained(window)
        for part in self._in_chunks(rng, window, _selected(window.batches, done, False)):
            chooser.note([part])
            yield part

    def _in_chunks(self, rng: Generator, window: Window, batches: list[PlacedData]) -> Iterator[Draws]:
        given, chunks = window.given, []
        windows = 1 + given.upcoming // len(given.datasets)
        for positions, data in batches:
            proposer = self.chooser.for_batch(window.proposer, window.example, data)
            starts = range(0, len(data), size := _chunk_size(data, proposer))
            proposer = replace(proposer, chunks_ahead=len(starts) * windows)
            chunks += [(positions[at : at + size], proposer, data[at : at + size]) for at in starts]
        seed, n_jobs = draw_seed(rng), window.proposer.settings.n_jobs if given.many else 1
        tasks = [(chunk_seed(seed, index), chunk[1:]) for index, chunk in enumerate(chunks)]
        answers = spread(_answer_chunk, tasks, n_jobs, window.proposer.target.model.device)
        for (positions, proposer, data), parts in zip(chunks, answers, strict=True):
            for part in parts:
                if part.program is None:
                    part = replace(part, program=proposer.target, data=data[part.positions])
                yield replace(part, positions=positions[part.positions])
            if any(part.interrupted for part in parts):
                raise KeyboardInterrupt

    def _trained(self, window: Window) -> Window:
        """The same data sets after training, read again only if the guide lays them out otherwise."""
        before, settings = window.proposer, window.proposer.settings
        self.chooser.train(before, window.example, [data for _, data in window.batches])
        proposer = self.chooser.proposer(window.example, settings)
        if proposer.target.structure == before.target.structure and settings.model is None:
            return replace(window, proposer=proposer)
        return self._read(window.given, settings)

    def _read(self, given: Given, settings: Settings) -> Window:
        datasets, errors = given.datasets, dict[int, str]()
        if not datasets:
            raise DataError("run_many was given no data sets. Pass a list of pa.Arguments.")
        on_error = partial(_note_error, given, errors)
        for index, dataset in enumerate(datasets):
            try:
                proposer = self.chooser.proposer(as_arguments(dataset), settings)
                break
            except (UnsupportedModelError, Warning):
                raise
            except Exception as error:
                on_error(index, error)
        else:
            raise NoUsableDataError(errors)
        if (axes := self.chooser.paddable_axes(proposer)) is None:
            batches = read(proposer.target, datasets, given.many, on_error)
        else:
            batches = read_padded(proposer.target, datasets, given.many, on_error, axes)
        if not batches:
            raise NoUsableDataError(errors)
        self.chooser.example = Copier()(as_arguments(datasets[min(int(at.min()) for at, _ in batches)]))
        return Window(given, proposer, self.chooser.example, batches, errors)


@contextmanager
def counting(total: int | None, is_shown: bool = True) -> Iterator[Advance]:
    """A function that counts finished data sets on a progress bar."""
    with silenced(not is_shown):
        bar = progress_bar("Fitting data sets", total)

    def advance(count: int) -> None:
        bar.set_postfix_str(f"{bar.n + count:,} done", refresh=False)
        bar.update(count)

    with bar:
        yield advance


def _answer_chunk(rng: Generator, task: tuple[Proposer, Datasets]) -> list[Draws]:
    """A worker does not send back the model and the data, which the caller has."""
    left_out: Any = {"program": None, "data": None}
    return [
        replace(part, **left_out) if part.program is task[0].target else part for part in answer(rng, *task)
    ]


def _note_error(given: Given, errors: dict[int, str], index: int, error: Exception) -> None:
    is_ours = isinstance(error, DataError)
    if given.skips:
        errors[index] = str(error) if is_ours else f"The model raised {error!r}."
        return
    if given.many:
        label = quoted(given.start + index if given.labels is None else given.labels[given.start + index])
        if is_ours:
            raise DataError(f"Data set {label}: {error}") from None
        error.add_note(f"The model raised this on data set {label}.")
    raise error


def _selected(batches: list[PlacedData], positions: Tensor, is_among: bool) -> list[PlacedData]:
    """The data sets that are among these positions, or those that are not."""
    rows = [indices(torch.isin(own, positions) == is_among) for own, _ in batches]
    return [
        (own, data) if len(kept) == len(own) else (own[kept], data[kept])
        for (own, data), kept in zip(batches, rows, strict=True)
        if len(kept)
    ]


def _require_memory(window: Window) -> None:
    drawn = [(len(data), window.proposer.returned(data)) for _, data in window.batches]
    require_memory(drawn, window.proposer.settings.num_draws)


def _chunk_size(data: Datasets, proposer: Proposer) -> int:
    budget = CHUNK_VALUES if proposer.target.model.device.type == "cpu" else GPU_CHUNK_VALUES
    if proposer.serves_any_size or (proposer.has_density and not proposer.target.evaluation.is_vectorised):
        return 1  # a batch would save nothing, and workers need pieces to share
    by_draws = budget // (max(proposer.settings.num_draws, 1000) * (data.layout.size + 1))
    return max(1, min(by_draws, budget // 4 // data.elements))
