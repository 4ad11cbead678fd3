"""The log joint density of a program on a batch of data sets."""

import copy
from functools import cached_property
from typing import Any, Literal, Self

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pyro_amortize.program.execution import Instance, Kind, Values, values_of
from pyro_amortize.program.layout import Datasets
from pyro_amortize.program.program import Program

Compile = bool | Literal["auto"]


class JointDensity:
    """log p(z, data) in unconstrained coordinates, as a `LogDensity`.

    Attributes:
        global_size: In a hierarchy, the number of coordinates that come before the groups'.
        group_size: The coordinates of each group, which given the global ones is independent of the rest.
    """

    def __init__(self, program: Program, data: Datasets, compile: Compile = "auto") -> None:
        self.program, self.data, self.compile = program, data, compile
        self.global_size, self.group_size = data.layout.global_size, data.layout.local_size

    @property
    def dim(self) -> int:
        return self.data.layout.size

    @property
    def is_differentiable(self) -> bool:
        return self.program.is_differentiable

    def __len__(self) -> int:
        return len(self.data)

    def __call__(self, z: Tensor) -> Tensor:
        return self.program.log_joint(self.data, z).to(z.dtype)

    def value_and_grad(self, z: Tensor) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            z = z.detach().requires_grad_()
            value = self(z)
            # A flat density has no graph.
            (gradient,) = torch.autograd.grad(value.sum().requires_grad_(), z, materialize_grads=True)
        return value.detach(), gradient

    def select(self, rows: Tensor) -> Self:
        selected = copy.copy(self)
        selected.data = self.data[rows]
        return selected

    def dispersed(self, n: int) -> Tensor:
        return prior_draws(self.program, self.data, n)

    def expect(self, calls: int, points: int, gradient: bool = True) -> None:
        """Announce that about so many calls lie ahead, each at `points` over all data sets."""

    def cost(self, points: int) -> float:
        evaluation, work = self.program.evaluation, self._work
        runs = 1 if evaluation.batches(self.data) else points if evaluation.method == "loop" else len(self)
        return runs * (3e-4 + 3e-5 * work.operations) + 4e-9 * points * work.elements

    @cached_property
    def _work(self) -> "_Work":
        z = torch.zeros(1, 1, self.dim, dtype=self.data.layout.dtype, device=self.program.model.device)
        self.program.evaluation  # noqa: B018
        with _Work() as counted:
            self.program.log_joint(self.data[:1], z)
        return counted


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
def prior_draws(program: Program, data: Datasets, n: int, spread: float = 3.0) -> Tensor:
    """Unconstrained prior draws (B, n, d), or normal ones of sd `spread` if the prior has no draws."""
    layout, device = data.layout, program.model.device

    def task(instance: Instance, given: Values) -> Values:
        return values_of(instance.run({}), Kind.LATENT)

    if not program.structure.no_prior_draws:
        try:
            return program.unconstrain(data, program.map_flat(task, data, {}, n))
        except (RuntimeError, ValueError):  # a prior so wide that the model breaks on it
            pass
    return spread * torch.randn(len(data), n, layout.size, dtype=layout.dtype, device=device)
