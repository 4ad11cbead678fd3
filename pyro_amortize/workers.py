"""Spreading seeded work over joblib's workers, so that Dask and Ray serve through their backends."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

import joblib
import torch
from torch import Generator

from pyro_amortize.internals import as_worker
from pyro_amortize.randomness import seeded_with_generator

T = TypeVar("T")
Work = Callable[[Generator, Any], T]

TASKS_EACH_ROUND = 8  # for each worker; results come back, and can be saved, between rounds


def spread(
    work: Work[T], tasks: Sequence[tuple[int, Any]], n_jobs: int | None, device: torch.device | str = "cpu"
) -> Iterator[T]:
    """`work(rng, item)` for each task's (seed, item), in order, and the same for any number of workers.

    The seed also reaches the global generators, from which the user's code draws.
    """
    workers, run = joblib.effective_n_jobs(n_jobs), partial(_run, work, device, torch.get_default_dtype())
    if workers == 1:
        yield from (run(*task) for task in tasks)
        return
    with joblib.Parallel(n_jobs) as parallel:
        for start in range(0, len(tasks), workers * TASKS_EACH_ROUND):
            round_ = tasks[start : start + workers * TASKS_EACH_ROUND]
            yield from parallel(joblib.delayed(_on_worker)(run, *task) for task in round_)


def _on_worker(run: Callable[[int, Any], T], seed: int, item: Any) -> T:
    with as_worker():
        return run(seed, item)


def _run(work: Work[T], device: torch.device | str, dtype: torch.dtype, seed: int, item: Any) -> T:
    with seeded_with_generator(seed, device) as rng:
        before = torch.get_default_dtype()
        torch.set_default_dtype(dtype)  # a worker does not inherit it
        try:
            return work(rng, item)
        finally:
            torch.set_default_dtype(before)
