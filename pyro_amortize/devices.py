"""Where tensors are made, and how many CPU threads work on them."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, TypeVar

import torch

MIN_THREADED_ELEMENTS = 2**20  # a layer with so many outputs takes about a millisecond

Piece = TypeVar("Piece")
Outcome = TypeVar("Outcome")
_allowed: ContextVar[int | None] = ContextVar("allowed_threads", default=None)


def as_device(device: torch.device | str | None) -> torch.device:
    """The device that the user named, or the CPU."""
    device = torch.device(device or "cpu")
    if device.type == "mps":
        raise ValueError(
            "Apple's 'mps' device has no float64, which the fits and their checks need. Leave device= out, "
            "and keep the data and the model's tensors on the CPU."
        )
    return device


def placed(device: torch.device) -> AbstractContextManager[Any]:
    """Make `device` torch's default. That slows every operation a little, so the CPU goes without."""
    return nullcontext() if device.type == "cpu" else device


def allowed_threads() -> int:
    """What the user gave torch, by `torch.set_num_threads` or `OMP_NUM_THREADS`."""
    return _allowed.get() or torch.get_num_threads()


def one_torch_thread() -> AbstractContextManager[None]:
    """Keep each of torch's operations on one thread.

    Its threads wait for each other at every small operation, which on a busy machine takes milliseconds.
    They also change the order of sums, and with it the draws that a seed gives.
    """
    return _torch_threads(1)


def threads_for(elements: int) -> AbstractContextManager[None]:
    """All the allowed threads if operations on so many elements gain from them, and otherwise one."""
    return _torch_threads(allowed_threads() if elements >= MIN_THREADED_ELEMENTS else 1)


@contextmanager
def _torch_threads(count: int) -> Iterator[None]:
    before, token = torch.get_num_threads(), _allowed.set(allowed_threads())
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
        _allowed.reset(token)


def on_threads(
    work: Callable[[Piece], Outcome], pieces: Sequence[Piece], stop: Callable[[], object] = lambda: None
) -> list[Outcome]:
    """`work` for each piece, with no gradients, while this thread only waits and so notices Ctrl-C at once.

    After an interrupt, `stop` is called, and should end the pieces that are running.
    """
    count = min(allowed_threads(), len(pieces))
    with (
        one_torch_thread(),
        ThreadPoolExecutor(count, initializer=torch.set_num_threads, initargs=(1,)) as pool,
    ):
        try:
            futures = [pool.submit(torch.no_grad()(work), piece) for piece in pieces]
            while wait(futures, timeout=0.1).not_done:  # on Windows no signal ends an unlimited wait
                pass
            return [future.result() for future in futures]
        except BaseException:
            pool.shutdown(wait=False, cancel_futures=True)
            stop()
            raise
