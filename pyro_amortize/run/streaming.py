"""A run of more data sets than memory holds: they are answered a window at a time."""

import itertools
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pyro_amortize.devices import one_torch_thread
from pyro_amortize.internals import exclusive
from pyro_amortize.progress import silenced
from pyro_amortize.randomness import chunk_seed, draw_seed, generator
from pyro_amortize.results.padding import gather_checks, gather_datasets
from pyro_amortize.results.run import Run, as_coordinate
from pyro_amortize.results.store import DrawStore
from pyro_amortize.results.tables import KEPT_PROBS, describe_draws
from pyro_amortize.run.driver import Advance, Driver, Given, NoUsableDataError, Window, counting
from pyro_amortize.run.inputs import Inputs
from pyro_amortize.run.resuming import Resumption
from pyro_amortize.run.witnesses import Witnesses
from pyro_amortize.settings import Settings

FIRST_READ = 1000  # data sets that are read first, to train on and to size the windows
WINDOW_BYTES = 2**27  # about what the draws and the data of one window may take
MIN_WINDOW = 250  # a store's windows start at this size and grow, so that a killed run loses little
MAX_WINDOW = 10_000
# The options that change what the draws mean.
STORED_OPTIONS = (
    "num_samples",
    "num_chains",
    "seed",
    "refine",
    "check",
    "guidance",
    "guidance_strength",
    "local_sites",
)


def run_streamed(
    driver: Driver, inputs: Inputs, settings: Settings, skips: bool, path: str | Path | None
) -> Run:
    """Keep only each window's checks and statistics. Its draws go to the store at `path`, if any."""
    with ExitStack() as stack:
        store = None if path is None else stack.enter_context(DrawStore.opened(path, settings.num_draws))
        resumption = None if store is None else Resumption(store, _stored_options(settings), inputs.labels)
        for context in (exclusive(), one_torch_thread(), silenced(settings.disable_progbar)):
            stack.enter_context(context)
        stream, kept = _Stream(driver, inputs, settings, skips), []
        advance = stack.enter_context(counting(inputs.count))
        if resumption:
            resumption.require_model(stream.first.target)
            for count, note in resumption.store.windows:
                given = stream.take(count)
                resumption.require_labels(slice(given.start, given.start + count), stream.labels(given))
                resumption.require_draws(stream.read(given), stream.labels(given), note, stream.answer)
                advance(count)
            kept += resumption.accept(stream.first.target)
        while (given := stream.take(stream.next_size(is_stored=store is not None))).datasets:
            run = stream.answer(window := stream.read(given), advance)
            kept.append((run.checks, statistics := describe_draws(run, KEPT_PROBS)))
            if store is not None:
                derived = [name for name in statistics if all(name not in part.values for part in run.parts)]
                witnesses = Witnesses(window.proposer, window.batches, derived).of(run)
                store.append(run, statistics, stream.labels(given), witnesses, derived)
            del run, window, given  # or two windows would be held at once
        written = None if store is None else store.finish()
    checks, described = zip(*kept, strict=True)
    counts = [len(part["verdict"]) for part in checks]
    positions = torch.arange(sum(counts), device="cpu").split(counts)
    run = Run(
        [], gather_checks(checks, positions), True, settings.num_chains, labels=inputs.labels, store=written
    )
    return replace(run, statistics=gather_datasets(described, positions))


class _Stream:
    """The data sets of one call, of which the `first` few have been read to learn what answers them."""

    def __init__(self, driver: Driver, inputs: Inputs, settings: Settings, skips: bool) -> None:
        self.driver, self.inputs, self.settings, self.skips, self.start = driver, inputs, settings, skips, 0
        first = list(itertools.islice(inputs.datasets, FIRST_READ))
        self._datasets, self._is_long = itertools.chain(first, inputs.datasets), len(first) == FIRST_READ
        window = driver.prepared(self._given(first), settings)
        self.first, self._example, self._max_size = window.proposer, window.example, _window_size(window)
        self._seed = draw_seed(generator(settings.seed))
        self._coordinate = None if inputs.labels is None else as_coordinate(inputs.labels)

    def next_size(self, is_stored: bool) -> int:
        return min(max(MIN_WINDOW, self.start // 4), self._max_size) if is_stored else self._max_size

    def take(self, count: int) -> Given:
        given = self._given(list(itertools.islice(self._datasets, count)))
        self.start += len(given.datasets)
        return given

    def labels(self, given: Given) -> np.ndarray:
        places = np.arange(given.start, given.start + len(given.datasets))
        return places if self._coordinate is None else self._coordinate[places]

    def read(self, given: Given) -> Window:
        try:
            return self.driver.prepared(given, self.settings)
        except NoUsableDataError as error:
            return Window(given, self.first, self._example, [], error.errors)

    def answer(self, window: Window, advance: Advance = lambda count: None) -> Run:
        """Each window has a seed of its own, so that a resumed run draws the same."""
        return self.driver.answer(generator(chunk_seed(self._seed, window.given.start)), window, advance)

    def _given(self, datasets: list[Any]) -> Given:
        count, end = self.inputs.count, self.start + len(datasets)
        upcoming = end * self._is_long if count is None else max(count - end, 0)  # a generator: as many again
        return Given(datasets, True, self.skips, self.inputs.labels, self.start, upcoming)


def _window_size(window: Window) -> int:
    proposer, count, total = window.proposer, 0, 0
    for _, data in window.batches:
        drawn = sum(site.shape.numel() * site.dtype.itemsize for site in proposer.returned(data).values())
        given = sum(array.nbytes for array in data.call.arrays.values())
        count += len(data)
        total += len(data) * (proposer.settings.num_draws * drawn + 4 * given)  # with copies, and stacked
    return int(np.clip(WINDOW_BYTES * count // total, 1, MAX_WINDOW))


def _stored_options(settings: Settings) -> dict[str, Any]:
    sites = None if settings.save_params is None else sorted(settings.save_params)
    return {name: getattr(settings, name) for name in STORED_OPTIONS} | {"save_params": sites}
