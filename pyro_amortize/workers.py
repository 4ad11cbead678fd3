"""Spreading seeded work over joblib's workers, so that Dask and Ray serve through their backends."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import joblib
import torch

from pyro_amortize.internals import as_worker
from pyro_amortize.randomness import seeded

T = TypeVar("T")

TASKS_EACH_ROUND = 8  # for each worker; results come back, and can be saved, between rounds


def spread(function: Callable[[Any], T], tasks: Sequence[tuple[int, Any]], n_jobs: int | None) -> Iterator[T]:
    """`function(item)` under each task's (seed, item), in order, and the same for any number of workers."""
    workers = joblib.effective_n_jobs(n_jobs)
    if workers == 1:
        yield from (_run(function, *task, torch.get_default_dtype()) for task in tasks)
        return
    with joblib.Parallel(n_jobs) as parallel:
        for start in range(0, len(tasks), workers * TASKS_EACH_ROUND):
            round_ = tasks[start : start + workers * TASKS_EACH_ROUND]
            yield from parallel(
                joblib.delayed(_work)(function, *task, torch.get_default_dtype()) for task in round_
            )


def _work(function: Callable[[Any], T], seed: int, item: Any, dtype: torch.dtype) -> T:
    with as_worker():
        return _run(function, seed, item, dtype)


def _run(function: Callable[[Any], T], seed: int, item: Any, dtype: torch.dtype) -> T:
    with seeded(seed):
        before = torch.get_default_dtype()
        torch.set_default_dtype(dtype)  # a worker does not inherit it
        try:
            return function(item)
        finally:
            torch.set_default_dtype(before)
