"""Cutting pools of examples, which may have several shapes, into batches."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

Batch = dict[str, Tensor]  # every tensor has one leading row for each example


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


def epoch(pool: list[Batch], batch_size: Callable[[Batch], int]) -> Iterator[Batch]:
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
        examples, rows = batches[index]
        yield {name: value[rows] for name, value in examples.items()}


def stream(
    next_pool: Callable[[], list[Batch]], epochs: int, batch_size: Callable[[Batch], int]
) -> Iterator[Batch]:
    """Batches without end: so many epochs over each pool."""
    while True:
        with torch.no_grad():
            pool = next_pool()
        for _ in range(epochs):
            yield from epoch(pool, batch_size)
