"""Seeding that leaves the caller's random state alone."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


@contextmanager
def seeded(seed: int | None) -> Iterator[None]:
    """Seed torch, NumPy and Python inside the block, since a model may draw from any of them.

    With `None` the block draws from the global generators as they stand.
    """
    if seed is None:
        yield
        return
    python_state, numpy_state = random.getstate(), np.random.get_state()
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(devices):
        torch.default_generator.manual_seed(seed)
        if devices:
            torch.cuda.manual_seed_all(seed)
        random.seed(int(seed))
        np.random.seed(seed % 2**32)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


def draw_seed() -> int:
    """Take a seed from torch's global generator, so that `pyro.set_rng_seed` decides it."""
    return int(torch.randint(2**31 - 1, (), device="cpu"))
