"""Training examples as tensors, and their batches."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Generator, Tensor

from pyro_amortize.randomness import permutation

Batch = dict[str, Tensor]  # every tensor has one leading row for each example


@dataclass
class Examples:
    """What a network is trained on. It holds only tensors, whether they came from a model or from arrays.

    Attributes:
        pool: The examples at hand, with one entry for each shape.
        held_out: Batches for validation.
        batch_size: For the examples of one shape.
        count: How many different examples there are, or None if they never repeat.
        refill: Gives the next pool, if there are more examples than one holds.
        epochs: The passes over each pool.
    """

    pool: list[Batch]
    held_out: list[Batch]
    batch_size: Callable[[Batch], int]
    count: int | None = None
    refill: Callable[[Generator], list[Batch]] | None = None
    epochs: int = 1
    _is_used: bool = False

    def batches(self, rng: Generator) -> Iterator[Batch]:
        """Shuffled batches without end."""
        while True:
            if self.refill and (self._is_used or not self.pool):
                with torch.no_grad():
                    self.pool = self.refill(rng)
            self._is_used = True
            for _ in range(self.epochs):
                yield from _epoch(rng, self.pool, self.batch_size)


def size_of(examples: Batch) -> int:
    return len(next(iter(examples.values())))


def merged(pool: list[Batch]) -> list[Batch]:
    """Examples of one shape, joined."""
    by_shape: dict[object, list[Batch]] = {}
    for examples in pool:
        by_shape.setdefault(tuple(value.shape[1:] for value in examples.values()), []).append(examples)
    return [
        {name: torch.cat([part[name] for part in parts]) for name in parts[0]} for parts in by_shape.values()
    ]


def cut(pool: list[Batch], size: int) -> list[Batch]:
    """All the examples, in order, in batches of at most `size`."""
    return [
        {name: value[start : start + size] for name, value in examples.items()}
        for examples in pool
        for start in range(0, size_of(examples), size)
    ]


def _epoch(rng: Generator, pool: list[Batch], batch_size: Callable[[Batch], int]) -> Iterator[Batch]:
    """Shuffled batches of one shape each. Each shape gets steps in proportion to its examples.

    Large shapes have small batches, so only some of their examples are used. Using them all would leave the
    small shapes, whose posteriors are the hardest, with hardly any steps.
    """
    batches, largest = [], max(map(batch_size, pool))
    for examples in pool:
        order = permutation(rng, size_of(examples))
        count = max(1, round(len(order) / largest))
        if batch_size(examples) < largest:
            order = order[: count * batch_size(examples)]
        batches += [(examples, rows) for rows in order.tensor_split(count)]
    for index in permutation(rng, len(batches)).tolist():
        examples, rows = batches[index]
        yield {name: value[rows] for name, value in examples.items()}
