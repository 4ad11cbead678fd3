"""Random numbers.

The package draws from a `torch.Generator` that is passed as the first argument, `rng`. The user's model draws
from the global generators, so those are seeded round it, and then put back.
"""

import operator
import pickle
import random
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Generator, Tensor

from pyro_amortize.internals import exclusive

OWN_STREAM = 2**40  # beyond the index of any chunk
GENERATORS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
LIBRARIES = {"torch", "numpy", "pandas", "pyro_amortize", *sys.stdlib_module_names} - {"types"}


@contextmanager
def seeded(seed: int | None, generators: Sequence[Any] = ()) -> Iterator[None]:
    """Seed torch, NumPy, Python and these `generators` inside the block: a model may draw from any of them.

    With `None` the block draws from the generators as they stand.
    """
    if seed is None:
        yield
        return
    seed = operator.index(seed)
    # Reading CUDA's state starts it, so that a seed also reaches a GPU that is first used inside the block.
    devices = range(torch.cuda.device_count()) if torch.cuda.is_available() else []
    with exclusive(), torch.random.fork_rng(devices), ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        torch.default_generator.manual_seed(seed)
        if devices:
            torch.cuda.manual_seed_all(seed)
        random.seed(seed)
        np.random.seed(seed % 2**32)
        for index, generator in enumerate(generators):
            _reseed(generator, chunk_seed(seed, index), stack)
        yield


def random_state(generators: Sequence[Any] = ()) -> list[bytes]:
    """It changes whenever torch, NumPy, Python or one of these `generators` draws a number."""
    on_gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    everything = [torch.default_generator, *on_gpus, np.random.get_state(), random.getstate(), *generators]
    return [
        each.get_state().numpy().tobytes() if isinstance(each, torch.Generator) else pickle.dumps(each)
        for each in everything
        if not isinstance(each, random.SystemRandom)
    ]


def generator(seed: int | None, device: torch.device | str = "cpu") -> Generator:
    """A generator for the package's own draws. With no seed, `pyro.set_rng_seed` decides them."""
    seed = draw_seed(torch.default_generator) if seed is None else operator.index(seed)
    return Generator(device).manual_seed(seed)


@contextmanager
def seeded_with_generator(seed: int, device: torch.device | str) -> Iterator[Generator]:
    """As `seeded`, for the user's code, and with an independent generator for the package's."""
    with seeded(seed):
        yield generator(chunk_seed(seed % 2**63, OWN_STREAM), device)


def draw_seed(rng: Generator) -> int:
    """A seed for another generator, or for the user's code."""
    return int(integers(rng, 2**31 - 1, ()))


def normal_like(rng: Generator, like: Tensor) -> Tensor:
    """Standard normal draws with the shape, dtype and device of a tensor."""
    return torch.randn(like.shape, generator=rng, dtype=like.dtype, device=like.device)


def uniform_like(rng: Generator, like: Tensor) -> Tensor:
    """Draws from [0, 1) with the shape, dtype and device of a tensor."""
    return torch.rand(like.shape, generator=rng, dtype=like.dtype, device=like.device)


def uniform(rng: Generator, *shape: int) -> Tensor:
    """Draws from [0, 1) on the generator's device."""
    return torch.rand(shape, generator=rng, device=rng.device)


def integers(rng: Generator, end: int, shape: Sequence[int]) -> Tensor:
    """Draws from 0 to `end` - 1 on the generator's device."""
    return torch.randint(end, tuple(shape), generator=rng, device=rng.device)


def permutation(rng: Generator, count: int) -> Tensor:
    """The numbers from 0 to `count` - 1 in random order."""
    return torch.randperm(count, generator=rng, device=rng.device)


def choices(rng: Generator, weights: Tensor, count: int) -> Tensor:
    """`count` indices for each row of `weights`, drawn with replacement."""
    return torch.multinomial(weights, count, replacement=True, generator=rng)


def chunk_seed(seed: int, index: int) -> int:
    """The seed of one of many independent streams."""
    return int(np.random.SeedSequence([seed, index]).generate_state(1)[0])


def generators_in(*roots: Any, max_objects: int = 5000) -> list[Any]:
    """The random generators that these functions and objects can reach, nearest first."""
    queue, seen = list(roots), set(map(id, roots))
    for item in queue:
        for part in _parts(item) if len(queue) < max_objects else ():
            if id(part) not in seen and not isinstance(part, int | float | str):
                seen.add(id(part))
                queue.append(part)
    return [item for item in queue if isinstance(item, GENERATORS)]


def _parts(item: Any) -> list[Any]:
    if isinstance(item, dict | list | tuple):
        return list(item.values() if isinstance(item, dict) else item)[:100]
    if isinstance(item, partial):
        return [item.func, *item.args, *item.keywords.values()]
    if isinstance(getattr(item, "__self__", None), GENERATORS):
        return [item.__self__]
    if isinstance(item, MethodType):
        return [item.__self__, item.__func__]
    if isinstance(item, FunctionType):
        cells = [cell for cell in item.__closure__ or () if cell != type(cell)()]  # less the empty ones
        own = [*(cell.cell_contents for cell in cells), item.__defaults__, item.__kwdefaults__]
        if _is_library(item) or (item.__module__ or "").startswith("pyro."):
            return own
        names = _names(item.__code__)
        used = [item.__globals__[name] for name in names if name in item.__globals__]
        modules = [m for m in used if isinstance(m, ModuleType) and m.__name__.split(".")[0] not in LIBRARIES]
        return (
            own + used + [vars(module)[name] for module in modules for name in names if name in vars(module)]
        )
    if isinstance(item, type):
        return [] if _is_library(item) or item.__module__.startswith("pyro.") else list(vars(item).values())
    if isinstance(item, (ModuleType, *GENERATORS)) or _is_library(type(item)):
        return []
    return [*getattr(item, "__dict__", {}).values(), type(item)]


def _is_library(item: Any) -> bool:
    return (item.__module__ or "").split(".")[0] in LIBRARIES


def _names(code: CodeType) -> list[str]:
    inner = (name for part in code.co_consts if isinstance(part, CodeType) for name in _names(part))
    return [*code.co_names, *inner]


def _reseed(generator: Any, seed: int, stack: ExitStack) -> None:
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        stack.callback(setattr, bits, "state", bits.state)
        bits.state = type(bits)(seed).state
    elif isinstance(generator, torch.Generator):
        stack.callback(generator.set_state, generator.get_state())
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.RandomState):
        stack.callback(generator.set_state, generator.get_state(legacy=False))
        generator.seed(seed)
    elif not isinstance(generator, random.SystemRandom):
        stack.callback(generator.setstate, generator.getstate())
        generator.seed(seed)
