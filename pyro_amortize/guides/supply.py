"""Where training examples come from, and how they are cut into batches."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch

from pyro_amortize.guides.encoder import Inputs
from pyro_amortize.guides.focus import Focus
from pyro_amortize.program.layout import join, take
from pyro_amortize.program.program import Program
from pyro_amortize.randomness import draw_seed
from pyro_amortize.simulation.designs import Design
from pyro_amortize.simulation.joint import CHUNK_ELEMENTS, LOOP_CHUNK, PATIENCE, Simulated, Tally, simulate
from pyro_amortize.simulation.workers import chunk_seed, spread

CHUNK_OF_ONE_SIZE = 192  # with sizes=, each chunk has one size


@dataclass
class Supply:
    """Fresh simulations of the model, on its design, with some latents perhaps drawn from a proposal."""

    program: Program
    design: Design
    focus: Focus | None = None
    n_jobs: int | None = None
    tally: Tally = field(default_factory=Tally)

    @property
    def is_slow(self) -> bool:
        return self.program.simulation.method == "loop"

    def draw(self, attempts: int, deadline: float | None = None) -> list[Simulated]:
        """The valid ones among `attempts` simulations, or among as many as the deadline allows."""
        chunk = max(LOOP_CHUNK, CHUNK_ELEMENTS // self.program.example.layout.elements)
        if self.design.sizes:
            chunk = min(chunk, CHUNK_OF_ONE_SIZE, max(attempts // 24, 8))
        elif self.is_slow:
            chunk = LOOP_CHUNK
        elif deadline is not None:
            chunk = min(chunk, 4096)
        seed, parts = draw_seed(), []
        starts = enumerate(range(0, attempts, chunk))
        tasks = [(chunk_seed(seed, index), min(chunk, attempts - start)) for index, start in starts]
        for simulated, tally in spread(self._chunk, tasks, self.n_jobs if self.is_slow else 1):
            parts += simulated
            self.tally.add(tally)
            self.tally.require_some(after=PATIENCE)
            if parts and deadline and time.monotonic() > deadline:
                break
        self.tally.require_some()
        return parts

    def _chunk(self, attempts: int) -> tuple[list[Simulated], Tally]:
        tally, parts = Tally(), []
        while tally.attempted < attempts:
            for design, repeats in self.design.draw(attempts - tally.attempted):
                given = self.focus(len(design) * repeats) if self.focus else {}
                parts += simulate(self.program, design, repeats, given, tally)
        return parts, tally


def split(parts: list[Simulated], count: int) -> tuple[list[Simulated], list[Simulated]]:
    """The first `count` simulations, and the rest."""
    first, rest = [], []
    for part in parts:
        taken = max(min(count, len(part)), 0)
        first += [part[:taken]] if taken else []
        rest += [part[taken:]] if taken < len(part) else []
        count -= taken
    return first, rest


def size_of(examples: Inputs) -> int:
    return len(next(iter(examples.values())))


def merged(pool: list[Inputs]) -> list[Inputs]:
    """Examples of one shape, joined."""
    by_shape: dict[object, list[Inputs]] = {}
    for examples in pool:
        by_shape.setdefault(tuple(value.shape[1:] for value in examples.values()), []).append(examples)
    return [join(parts) for parts in by_shape.values()]


def epoch(pool: list[Inputs], batch_size: Callable[[Inputs], int]) -> Iterator[Inputs]:
    """Shuffled batches of one shape each. Each shape gets steps in proportion to its examples.

    Large shapes have small batches, so only some of their examples are used. Using them all would leave the
    small shapes, whose posteriors are the hardest, with hardly any steps.
    """
    batches, largest = [], max(map(batch_size, pool))
    for examples in pool:
        order = torch.randperm(size_of(examples), device=next(iter(examples.values())).device)
        count = max(1, round(len(order) / largest))
        if batch_size(examples) < largest:
            order = order[: count * batch_size(examples)]
        batches += [(examples, rows) for rows in order.tensor_split(count)]
    for index in torch.randperm(len(batches)).tolist():
        yield take(*batches[index])


def stream(
    refill: Callable[[], list[Inputs]], reuse: int, batch_size: Callable[[Inputs], int]
) -> Iterator[Inputs]:
    """Batches without end: `reuse` epochs over each pool that `refill` gives."""
    while True:
        with torch.no_grad():
            pool = refill()
        for _ in range(reuse):
            yield from epoch(pool, batch_size)
