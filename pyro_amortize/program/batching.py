"""Running a task on many data sets and draws: under vmap, in an outer plate, or in a loop."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor
from torch.func import vmap

from pyro_amortize.errors import UnsupportedModelError, is_invalid_draw, unless_invalid, warn_of_crash
from pyro_amortize.program.execution import Instance, Values
from pyro_amortize.program.layout import Datasets, join, take
from pyro_amortize.program.model import Model
from pyro_amortize.program.structure import Structure
from pyro_amortize.program.vmapping import BatchedOperations, LargestBatch, blank_like
from pyro_amortize.randomness import seeded

Outputs = dict[Any, Tensor]
Task = Callable[[Instance, Values], Outputs]  # for one data set and one draw
Method = Literal["vmap", "plate", "loop"]

CHUNK_ELEMENTS = 2**21  # site elements in one run: enough to hide Pyro's overhead, few enough for the cache
GPU_CHUNK_ELEMENTS = 2**27


class AllRunsFailedError(RuntimeError):
    """The model raised on every draw of a batch. Its own exception is the cause."""


@dataclass(frozen=True)
class Batching:
    """One way to run the model on many draws.

    Attributes:
        writable: Whether new tensors are batched too, so that the model can fill them in place.
        tensors, stand_ins: The tensors, and the other arrays, that may differ between a batch's data sets.
    """

    model: Model
    structure: Structure
    method: Method
    writable: bool = False
    tensors: frozenset[str] = frozenset()
    stand_ins: frozenset[str] = frozenset()
    has_python_loop: bool = False  # a site simulates its elements one by one
    retries: bool = True  # a batch that one draw breaks is run again in a loop

    @property
    def is_vectorised(self) -> bool:
        """Whether many draws cost little more than one. Otherwise each is a call in Python."""
        return self.method != "loop" and not self.has_python_loop

    def batches(self, data: Datasets) -> bool:
        """Whether one run serves all these data sets."""
        allowed = (self.stand_ins & data.call.foreign) | (self.tensors - data.call.foreign)
        return self.method == "vmap" and data.leaves.keys() <= allowed and not data.separate

    def map(
        self,
        task: Task,
        data: Datasets,
        given: Values,
        num_draws: int,
        reduce: Callable[[Outputs], Outputs] = lambda outputs: outputs,
    ) -> Outputs:
        """Outputs of shape (data sets, draws, ...), as in `given`. `reduce` shrinks each chunk's."""
        budget = CHUNK_ELEMENTS if self.model.device.type == "cpu" else GPU_CHUNK_ELEMENTS
        elements = max(data.layout.elements * data.layout.num_choices, 1)
        with self.model.isolated():
            if self.method == "vmap" and 32 * len(data) * num_draws * data.elements > budget:
                elements = max(elements, self._peak(task, data, given) // 4)
            runs = max(1, budget // elements)
            draws = min(num_draws, runs)
            rows = max(1, min(runs // draws, budget // data.elements)) if self.batches(data) else 1

            def chunk(row: int, draw: int) -> Outputs:
                part = take(given, (slice(row, row + rows), slice(draw, draw + draws)))
                return reduce(self._retried(task, data[row : row + rows], part, min(draws, num_draws - draw)))

            return _joined(lambda row: _joined(partial(chunk, row), num_draws, draws, 1), len(data), rows, 0)

    def _peak(self, task: Task, data: Datasets, given: Values) -> int:
        """The largest tensor of one draw, such as a kernel matrix, may be far larger than its sites."""
        peaks, name = data.layout.peaks, getattr(task, "func", task).__qualname__

        def measured(instance: Instance, given: Values) -> Outputs:
            with LargestBatch() as largest:
                task(instance, given)
            peaks[name] = largest.elements
            return {"": torch.zeros(())}

        if name not in peaks:
            with seeded(0), torch.no_grad(), unless_invalid():
                self._chunk(measured, data[:1], take(given, (slice(1), slice(1))), 1)
        return peaks.get(name, 0)

    def _retried(self, task: Task, data: Datasets, given: Values, num_draws: int) -> Outputs:
        """One data set, or one draw, on which the model raises must not spoil the others."""
        try:
            return self._chunk(task, data, given, num_draws)
        except Exception as error:
            # An index that is out of range in a batch may come from a NaN, which the loop would not reach.
            is_retried = self.retries and self.method != "loop"
            if not (is_retried and (is_invalid_draw(error) or isinstance(error, IndexError))):
                raise
        if len(data) == 1:
            return replace(self, method="loop")._chunk(task, data, given, num_draws)
        half = (len(data) + 1) // 2

        def part(row: int) -> Outputs:
            rows = slice(row, row + half)
            return self._retried(task, data[rows], take(given, rows), num_draws)

        return _joined(part, len(data), half, 0)

    def _chunk(self, task: Task, data: Datasets, given: Values, num_draws: int) -> Outputs:
        if len(data) > 1:
            return self._vmap(task, data, given, num_draws)
        call = data.own_call(0) if data.call.hidden and not data.padding else data.call
        own = take(data.leaves, 0), take(data.observed, 0), take(data.weights, 0)
        instance = Instance(self.model, self.structure, call, *own)
        given = take(given, 0)
        if self.method == "vmap":
            outputs = vmap(self._batched(task, instance), randomness="different")(
                torch.zeros(num_draws, device=self.model.device), given
            )
        elif self.method == "plate":
            outputs = _in_plate(task, instance, data, given, num_draws)
        else:
            outputs = _in_loop(task, instance, given, num_draws)
        return take(outputs, None)

    def _vmap(self, task: Task, data: Datasets, given: Values, num_draws: int) -> Outputs:
        def one(zero: Tensor, leaves: Values, observed: Values, weights: Values, given: Values) -> Outputs:
            instance = Instance(self.model, self.structure, data.call, leaves, observed, weights)
            if num_draws == 1:  # samplers that leave vmap can leave only one level of it
                return take(self._batched(task, instance)(zero[0], take(given, 0)), None)
            return vmap(self._batched(task, instance), randomness="different")(zero, given)

        zeros = torch.zeros(len(data), num_draws, device=self.model.device)
        return vmap(one, randomness="different")(zeros, data.leaves, data.observed, data.weights, given)

    def _batched(self, task: Task, instance: Instance) -> Callable[[Tensor, Values], Outputs]:
        def run(zero: Tensor, given: Values) -> Outputs:
            with BatchedOperations(zero, self.writable) as operations:
                outputs = task(replace(instance, draw=operations.draw, zero=zero), given)
            return {key: operations.guarded(output) for key, output in outputs.items()}

        return run


def _joined(part: Callable[[int], Outputs], total: int, step: int, dim: int) -> Outputs:
    """The parts that start at each `step`, side by side. One on which every run failed is blank."""
    starts, parts = range(0, total, step), {}
    for start in starts:
        try:
            parts[start] = part(start)
        except AllRunsFailedError:
            if start == starts[-1] and not parts:
                raise
    example = next(iter(parts.values()))
    for start in set(starts) - parts.keys():
        first = torch.zeros(min(step, total - start), dtype=torch.long)
        parts[start] = {k: blank_like(v.index_select(dim, first.to(v.device))) for k, v in example.items()}
    return join([parts[start] for start in starts], dim)


def _in_plate(task: Task, instance: Instance, data: Datasets, given: Values, num_draws: int) -> Outputs:
    nesting, sites = data.layout.nesting, data.layout.sites
    plain = task(instance, take(given, 0))
    aligned = {
        name: value.reshape(num_draws, *[1] * (nesting - sites[name].batch_dim), *value.shape[1:])
        for name, value in given.items()
    }
    outputs = task(replace(instance, plate=(num_draws, -nesting - 1)), aligned)
    return {
        key: outputs[key].reshape(-1, *value.shape).expand(num_draws, *value.shape)
        for key, value in plain.items()
    }


def _in_loop(task: Task, instance: Instance, given: Values, num_draws: int) -> Outputs:
    """A draw that the model rejects gives NaN, as it would in a batch. A mistake in its code is raised."""
    results: list[Outputs | None] = []
    failure = None
    for draw in range(num_draws):
        try:
            results.append(task(instance, take(given, draw)))
        except Exception as error:
            if not is_invalid_draw(error):
                raise
            results.append(None)
            failure = error
    example = next((result for result in results if result is not None), None)
    if example is None:
        raise AllRunsFailedError(f"The model raised on all {num_draws} draws: {failure!r}") from failure
    if failure and instance.structure.no_density:  # with a density, the verdict shows it
        warn_of_crash(failure, instance.model.memos.setdefault("", {}))
    for result in results:
        if result is not None:
            require_same_sites(_shapes(example), _shapes(result))
    blank = {key: blank_like(value) for key, value in example.items()}
    return {key: torch.stack([(result or blank)[key] for result in results]) for key in example}


def _shapes(outputs: Outputs) -> dict[str, torch.Size]:
    return {key[-1] if isinstance(key, tuple) else key: value.shape for key, value in outputs.items()}


def require_same_sites(first: dict[str, Any], second: dict[str, Any]) -> None:
    """Refuse a model if two of its runs, given as shapes by site, differ."""
    if first != second:
        name = min(name for name in {*first, *second} if first.get(name) != second.get(name))
        raise UnsupportedModelError(
            f"The model's sites change from run to run: '{name}' comes, goes or changes shape. "
            "Sample every site in every run, and choose among their values afterwards."
        )
