"""From the runner's stream of answers to a `Run`: whole in memory, or a window of data sets at a time."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pyro_amortize.devices import one_torch_thread
from pyro_amortize.errors import DataError
from pyro_amortize.internals import exclusive
from pyro_amortize.program.execution import Values
from pyro_amortize.progress import progress_bar, silenced
from pyro_amortize.randomness import chunk_seed, draw_seed, seeded
from pyro_amortize.results.padding import Checks, gather_checks, gather_datasets
from pyro_amortize.results.run import Draws, Run, as_coordinate, quoted, require_memory
from pyro_amortize.results.store import Store
from pyro_amortize.results.tables import KEPT_PROBS, describe_draws
from pyro_amortize.run.driver import Runner
from pyro_amortize.run.inputs import Inputs
from pyro_amortize.run.resuming import Resumption, Window
from pyro_amortize.run.witnesses import Witnesses
from pyro_amortize.settings import Settings


@dataclass(frozen=True)
class Collector:
    """One call of `run` or `run_many`.

    Attributes:
        sites: Those to report, if not all.
        skip: Whether a bad data set is left out, or raises.
        pilot: How many data sets a streamed run reads first, to train on and to size its windows.
        window_bytes: About what the draws and the data of one window may take.
        min_window: A store's windows start at this size and grow, so that a killed run loses little.
        max_window: The most data sets in one window.
    """

    runner: Runner
    settings: Settings
    num_chains: int
    sites: Sequence[str] | None
    many: bool
    skip: bool = False
    pilot: int = 1000
    window_bytes: int = 2**27
    min_window: int = 250
    max_window: int = 10_000

    def whole(self, inputs: Inputs) -> Run:
        """Read and check every data set first, and keep all the draws."""
        with exclusive(), one_torch_thread(), silenced(self.settings.disable_progbar):
            window = self._read_first(list(inputs.datasets), inputs.labels, 0)
            with seeded(self.settings.seed):
                return replace(self.answer(window, keeps_interrupted=True), labels=inputs.labels)

    def streamed(self, inputs: Inputs, path: str | Path | None) -> Run:
        """Keep only each window's checks and statistics. Its draws go to the store at `path`, if any."""
        if path is None:
            return self._streamed(inputs, None)
        with Store.opened(path, self.settings.num_draws) as store:
            run = self._streamed(inputs, store)
            return replace(run, store=store.finish())

    def _streamed(self, inputs: Inputs, store: Store | None) -> Run:
        resumption = None if store is None else Resumption(store, self._options(), inputs.labels)
        pilot = list(itertools.islice(inputs.datasets, self.pilot))
        datasets, start, kept = itertools.chain(pilot, inputs.datasets), 0, []
        coordinate = None if inputs.labels is None else as_coordinate(inputs.labels)

        def labels(given: list[Any]) -> np.ndarray:
            places = np.arange(start, start + len(given))
            return places if coordinate is None else coordinate[places]

        def upcoming(given: list[Any]) -> int:
            if inputs.count is not None:
                return max(inputs.count - start - len(given), 0)
            return start + len(given) if len(pilot) == self.pilot else 0  # a generator: as many again

        def size() -> int:
            return max_size if store is None else min(max(self.min_window, start // 4), max_size)

        def answer(window: Window, advance: Callable[[int], None] = lambda count: None) -> Run:
            with seeded(chunk_seed(seed, start)):  # so that a resumed run draws the same
                return self._answer(window, advance)

        with exclusive(), one_torch_thread(), silenced(self.settings.disable_progbar):
            window = self._read_first(pilot, inputs.labels, upcoming(pilot))
            program, max_size = window.sampler.target, self._window_size(window)
            seed = draw_seed() if self.settings.seed is None else self.settings.seed % 2**63
            with self._progress(inputs.count) as advance:
                if resumption:
                    resumption.require_model(program)
                    for count, note in resumption.store.windows:
                        given = list(itertools.islice(datasets, count))
                        resumption.require_labels(slice(start, start + count), labels(given))
                        window = self._read(given, inputs.labels, start, upcoming(given))
                        resumption.require_draws(start, given, labels(given), window, note, answer)
                        start += count
                        advance(count)
                    kept += resumption.accept(program)
                while given := list(itertools.islice(datasets, size())):
                    window = self._read(given, inputs.labels, start, upcoming(given))
                    run = answer(window, advance)
                    statistics = describe_draws(run, KEPT_PROBS)
                    kept.append((run.checks, statistics))
                    if store is not None:
                        derived = [
                            name for name in statistics if all(name not in p.values for p in run.parts)
                        ]
                        witnesses = Witnesses(window.sampler, window.batches, derived).of(run)
                        store.append(run, statistics, labels(given), witnesses, derived)
                    start += len(given)
                    del run, window, given  # or two windows would be held at once
        return replace(self._joined(kept), labels=inputs.labels)

    def answer(self, window: Window, keeps_interrupted: bool = False) -> Run:
        """The draws for the window's batches, and the verdict "error" for its bad data sets.

        With `keeps_interrupted`, Ctrl-C gives what has been drawn so far, if anything has.
        """
        total = len(window.errors) + sum(len(data) for _, data in window.batches)
        with silenced(self.settings.disable_progbar), self._progress(total) as advance:
            return self._answer(window, advance, keeps_interrupted)

    def _answer(self, window: Window, advance: Callable[[int], None], keeps_interrupted: bool = False) -> Run:
        (sampler, batches, errors), pieces, interrupted = window, [], False
        advance(len(errors))
        if batches:
            require_memory([(len(data), sampler.returned(data)) for _, data in batches], sampler.num_draws)
            try:
                for piece in self.runner.answer(sampler, batches, self.settings.n_jobs if self.many else 1):
                    pieces.append(piece)
                    advance(len(piece.data))
            except KeyboardInterrupt:
                if not (keeps_interrupted and pieces):
                    raise
                left = {place for own, _ in batches for place in own.tolist()}
                left -= {place for piece in pieces for place in piece.positions.tolist()}
                errors, interrupted = (
                    errors | dict.fromkeys(sorted(left), "The run was interrupted first."),
                    True,
                )
        positions = [piece.positions for piece in pieces]
        skipped = {"verdict": np.repeat("error", len(errors)), "reason": np.array([*errors.values()], object)}
        checks = gather_checks(
            [*(piece.checks for piece in pieces), skipped],
            [*positions, torch.tensor(list(errors), dtype=torch.long, device="cpu")],
        )
        if len({piece.summaries.shape[1:] for piece in pieces}) == 1:
            summaries = torch.cat([piece.summaries for piece in pieces])[torch.cat(positions).argsort()]
        else:  # no one guide has read them all
            summaries = torch.empty(sum(map(len, positions)), 0)
        parts = [Draws(p.program, p.positions, p.data, p.values, p.sample_stats) for p in pieces]
        return Run(
            parts, checks, self.many, self.num_chains, summaries, sites=self.sites, interrupted=interrupted
        )

    @contextmanager
    def _progress(self, total: int | None) -> Iterator[Callable[[int], None]]:
        """A function that counts finished data sets on a progress bar."""
        with silenced(not self.many):
            bar = progress_bar("Fitting data sets", total)

        def advance(count: int) -> None:
            bar.set_postfix_str(f"{bar.n + count:,} done", refresh=False)
            bar.update(count)

        with bar:
            yield advance

    def _read_first(self, datasets: list[Any], labels: list[Any] | None, upcoming: int) -> Window:
        """As `_read`, but there must be something to answer."""
        if not datasets:
            raise DataError("run_many was given no data sets. Pass a list of pa.Arguments.")
        window = self._read(datasets, labels, 0, upcoming)
        if not window.batches:
            raise DataError(f"None of {len(datasets):,} data sets can be used. The first: {window.errors[0]}")
        drawn = list(window.sampler.returned(window.batches[0][1]))
        if self.sites is not None and not set() < set(self.sites) <= set(drawn):
            raise ValueError(f"save_params is {list(self.sites)}, but the latent sites are {drawn}.")
        return window

    def _read(self, datasets: list[Any], labels: list[Any] | None, start: int, upcoming: int) -> Window:
        errors: dict[int, str] = {}

        def on_error(index: int, error: Exception) -> None:
            is_ours = isinstance(error, DataError)
            if self.skip:
                errors[index] = str(error) if is_ours else f"The model raised {error!r}."
                return
            label = quoted(start + index if labels is None else labels[start + index])
            if is_ours:
                raise DataError(f"Data set {label}: {error}") from None
            error.add_note(f"The model raised this on data set {label}.")
            raise error

        handler = on_error if self.many else None
        try:
            read = self.runner.read(datasets, self.many, self.settings, on_error=handler, upcoming=upcoming)
        except DataError:
            if len(errors) < len(datasets):
                raise
            return Window(None, [], errors)
        return Window(*read, errors)

    def _window_size(self, pilot: Window) -> int:
        sampler, count, total = pilot.sampler, 0, 0
        for _, data in pilot.batches:
            drawn = sum(site.shape.numel() * site.dtype.itemsize for site in sampler.returned(data).values())
            given = sum(array.nbytes for array in data.call.arrays.values())
            count += len(data)
            total += len(data) * (sampler.num_draws * drawn + 4 * given)  # with copies, and stacked
        return int(np.clip(self.window_bytes * count // total, 1, self.max_window))

    def _joined(self, kept: list[tuple[Checks, Values]]) -> Run:
        checks, statistics = zip(*kept, strict=True)
        counts = [len(part["verdict"]) for part in checks]
        positions = torch.arange(sum(counts), device="cpu").split(counts)
        run = Run([], gather_checks(checks, positions), True, self.num_chains)
        return replace(run, statistics=gather_datasets(statistics, positions))

    def _options(self) -> dict[str, Any]:
        """Those that change what the draws mean."""
        settings = self.settings
        names = ("seed", "refine", "check", "guidance", "guidance_strength", "local_sites")
        return {
            "num_samples": settings.num_draws // self.num_chains,
            "num_chains": self.num_chains,
            "save_params": None if self.sites is None else sorted(self.sites),
        } | {name: getattr(settings, name) for name in names}
