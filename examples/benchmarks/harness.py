"""What the benchmarks share: two measures of error, a cache of results and of guides, and a table."""

import json
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor

import pyro_amortize as pa
from examples.benchmarks.problems import PROBLEMS
from examples.benchmarks.references import RESULTS
from pyro_amortize.guides.guide import Guide

Draws = Mapping[str, Tensor]


def mean_error(draws: Draws, reference: Draws) -> float:
    """The worst gap between means, in the reference's sds, over its sites. Draws lie along axis 0."""
    return _worst([(a.mean(0) - b.mean(0)) / b.std(0) for a, b in _pairs(draws, reference)])


def log_sd_ratio(draws: Draws, reference: Draws) -> float:
    """The worst absolute log ratio of sds, over the reference's sites. Draws lie along axis 0."""
    return _worst([(a.std(0) / b.std(0)).log() for a, b in _pairs(draws, reference)])


def cached(benchmark: str, name: str, compute: Callable[[], Any], folder: Path = RESULTS) -> Any:
    """The result stored as `name` in <folder>/<benchmark>.json, computed first if it is not there.

    A benchmark that was stopped goes on where it was. Delete the file to measure again.
    """
    if name not in stored(benchmark, folder):
        result = compute()
        # Read again, because `compute` may have stored results of its own.
        _store(benchmark, stored(benchmark, folder) | {name: result}, folder)
    return stored(benchmark, folder)[name]


def stored(benchmark: str, folder: Path = RESULTS) -> dict[str, Any]:
    """The results that `cached` has kept so far, by name."""
    path = folder / f"{benchmark}.json"
    return json.loads(path.read_text()) if path.exists() else {}


def forget(benchmark: str, names: Iterable[str], folder: Path = RESULTS) -> None:
    """Drop these results, so that `cached` computes them again."""
    dropped = set(names)
    _store(benchmark, {k: v for k, v in stored(benchmark, folder).items() if k not in dropped}, folder)


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    """The result of `work`, and the CPU seconds that it took on all threads."""
    began = time.process_time()
    return work(), time.process_time() - began


def trained(
    name: str, family: type[Guide] = pa.FlowGuide, max_seconds: float | None = None
) -> tuple[Guide, float]:
    """A guide with default options for one of `PROBLEMS`, and the CPU seconds that its training took."""
    problem, label = PROBLEMS[name], f"{name} {family.__name__}".replace(" ", "_")
    path = RESULTS / f"{label}.safetensors"

    def train() -> float:
        guide, (example,) = family(problem.model), problem.simulate(1, seed=0)[0]
        seconds = timed(lambda: guide.fit(example, max_seconds=max_seconds, seed=0, disable_progbar=True))[1]
        guide.save(path)
        return seconds

    seconds = cached("training", label, train)
    return pa.load(path, problem.model), seconds


def print_table(rows: Sequence[Mapping[str, Any]] | pd.DataFrame) -> None:
    """Print a Markdown table, with floats to three significant figures. A cell that a row lacks is blank."""
    if not isinstance(rows, pd.DataFrame):
        blank = {column: "" for row in rows for column in row}
        rows = [blank | dict(row) for row in rows]
    frame = pd.DataFrame(rows, dtype=object)
    for line in [frame.columns, ["---"] * frame.shape[1], *frame.itertuples(index=False)]:
        print("| " + " | ".join(map(_cell, line)) + " |")


def geometric_mean(values: Iterable[float]) -> float:
    """Zero if any value is, as the rate of a model that never passed."""
    return torch.tensor(list(values), dtype=torch.float64).log().mean().exp().item()


def _store(benchmark: str, results: Mapping[str, Any], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    partial = folder / f"{benchmark}.partial"
    partial.write_text(json.dumps(results, indent=1, default=lambda array: array.tolist()))
    partial.replace(partial.with_suffix(".json"))


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 999.5 else f"{value:.3g}"
    return str(value).replace("|", r"\|")


def _pairs(draws: Draws, reference: Draws) -> Iterator[tuple[Tensor, Tensor]]:
    for site in reference:
        a, b = (torch.as_tensor(side[site]).cpu().double() for side in (draws, reference))
        if a.shape[1:] != b.shape[1:]:
            raise ValueError(f"{site} has shape {tuple(a.shape[1:])}, not {tuple(b.shape[1:])}.")
        yield a, b


def _worst(errors: Sequence[Tensor]) -> float:
    return torch.cat([error.flatten() for error in errors]).abs().max().item()
