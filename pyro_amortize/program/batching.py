"""Running a task on many data sets and draws: under vmap, in an outer plate, or in a loop."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor
from torch.func import vmap

from pyro_amortize.errors import UnsupportedModelError, is_invalid_draw
from pyro_amortize.program.execution import Instance, Model, Values
from pyro_amortize.program.layout import Datasets, join, take
from pyro_amortize.program.structure import Structure
from pyro_amortize.program.vmapping import BatchedOperations

Outputs = dict[Any, Tensor]
Task = Callable[[Instance, Values], Outputs]  # for one data set and one draw
Method = Literal["vmap", "plate", "loop"]

CHUNK_ELEMENTS = 2**21  # site elements in one run: enough to hide Pyro's overhead, few enough for the cache
GPU_CHUNK_ELEMENTS = 2**27


class AllRunsFailedError(RuntimeError):
    """The model raised on every draw of a batch. Its own exception is the cause."""


@dataclass(frozen=True)
class Batching:
    """One way to run the model. vmap may also batch `tensors`, and the arrays in `stand_ins`."""

    model: Model
    structure: Structure
    method: Method
    writable: bool = False
    tensors: frozenset[str] = frozenset()
    stand_ins: frozenset[str] = frozenset()
    has_python_loop: bool = False  # a site simulates its elements one by one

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
        runs = max(1, budget // max(data.layout.elements * data.layout.num_choices, 1))
        draws = min(num_draws, runs)
        rows = max(1, min(runs // draws, budget // data.elements)) if self.batches(data) else 1

        def chunk(row: int, draw: int) -> Outputs:
            part = take(given, (slice(row, row + rows), slice(draw, draw + draws)))
            return reduce(self._chunk(task, data[row : row + rows], part, min(draws, num_draws - draw)))

        with self.model.isolated():
            return join(
                [
                    join([chunk(row, draw) for draw in range(0, num_draws, draws)], dim=1)
                    for row in range(0, len(data), rows)
                ]
            )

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
                return task(replace(instance, draw=operations.draw, zero=zero), given)

        return run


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
    for result in results:
        if result is not None:
            require_same_sites(_shapes(example), _shapes(result))
    blank = {
        key: torch.full_like(value, math.nan if value.is_floating_point() else 0)
        for key, value in example.items()
    }
    return {key: torch.stack([(result or blank)[key] for result in results]) for key in example}


def _shapes(outputs: Outputs) -> dict[str, torch.Size]:
    return {key[-1] if isinstance(key, tuple) else key: value.shape for key, value in outputs.items()}


def require_same_sites(first: dict[str, Any], second: dict[str, Any]) -> None:
    if first != second:
        name = min(name for name in {*first, *second} if first.get(name) != second.get(name))
        raise UnsupportedModelError(
            f"The model's sites change from run to run: '{name}' comes, goes or changes shape. "
            "Sample every site in every run, and choose among their values afterwards."
        )
