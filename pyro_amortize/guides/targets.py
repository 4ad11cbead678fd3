"""A model's posteriors in the form that refinement takes."""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pyro_amortize.guides.replay import Replayed
from pyro_amortize.program.execution import Instance, Kind, Values, values_of
from pyro_amortize.program.layout import Datasets
from pyro_amortize.program.program import Program
from pyro_amortize.refinement import Target

ARBITRARY_SPREAD = 3.0
# Seconds on one CPU core, gradient included. They ration the chains, so a seed never depends on a clock.
STEP, REPLAYED_OPERATION, PLAIN_OPERATION, ELEMENT = 3e-4, 1e-5, 3e-5, 4e-9


def posterior_target(program: Program, data: Datasets) -> Target:
    layout = data.layout

    def log_density(z: Tensor, rows: Tensor) -> Tensor:
        return program.log_joint(data[rows], z)

    def dispersed(rows: Tensor, n: int) -> Tensor:
        return prior_draws(program, data[rows], n)

    replays = program.evaluation.batches(data)

    @cache
    def work() -> _Work:
        z = torch.zeros(1, 1, layout.size, dtype=layout.dtype, device=program.model.device)
        with _Work() as counted:
            program.log_joint(data[:1], z)
        return counted

    def seconds(points: int) -> float:
        each = REPLAYED_OPERATION if replays else PLAIN_OPERATION
        return STEP + each * work().operations + ELEMENT * points * work().elements

    return Target(
        Replayed(log_density) if replays else log_density,
        program.is_differentiable,
        dispersed,
        program.evaluation.method == "loop",
        layout.global_size,
        layout.local_size,
        seconds,
    )


class _Work(TorchFunctionMode):
    """Counts the operations that make tensors, and the elements that they make."""

    operations = elements = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor):
            self.operations += 1
            self.elements += result.numel()
        return result


@torch.no_grad()
def prior_draws(program: Program, data: Datasets, n: int) -> Tensor:
    """Free coordinates (data sets, n, size) from the prior, or arbitrary wide ones if it has no draws."""
    layout, device = data.layout, program.model.device

    def task(instance: Instance, given: Values) -> Values:
        return values_of(instance.run({}), Kind.LATENT)

    if not program.structure.no_prior_draws:
        try:
            return program.unconstrain(data, program.map_flat(task, data, {}, n))
        except (RuntimeError, ValueError):  # a prior so wide that the model breaks on it
            pass
    return ARBITRARY_SPREAD * torch.randn(len(data), n, layout.size, dtype=layout.dtype, device=device)
