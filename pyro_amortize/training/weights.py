"""The tensors of a training run: the weights, AdamW's moments, the moving average and the best so far."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from pyro_amortize import internals
from pyro_amortize.io.files import read_tensors, write_tensors
from pyro_amortize.training.schedule import Plan, Position, Record
from pyro_amortize.training.soap import Rotation

_LARGEST_GRADIENT_NORM = 1.0

_KIND = "training checkpoint"
_VERSION = 1


class Weights:
    """Updates an objective's parameters by AdamW (Loshchilov and Hutter 2019), and keeps copies of them.

    It calls torch's fused kernel through the functional form, which spares the optimiser class's
    bookkeeping at each step and its import of the compiler.
    """

    def __init__(self, objective: nn.Module, plan: Plan) -> None:
        self.objective = objective
        self.plan = plan
        trained = {name: value for name, value in objective.named_parameters() if value.requires_grad}
        self.names = list(trained)
        self.trained: list[Tensor] = list(trained.values())
        self.first_moments = [torch.zeros_like(value) for value in self.trained]
        self.second_moments = [torch.zeros_like(value) for value in self.trained]
        self.counts = [value.new_zeros((), dtype=torch.float32) for value in self.trained]
        self.rotations = {
            index: Rotation(value)
            for index, value in enumerate(self.trained)
            if plan.soap and Rotation.suits(value)
        }
        self.average = [] if plan.average is None else [value.detach().clone() for value in self.trained]
        self.best = self.snapshot()

    def current(self) -> dict[str, Tensor]:
        return dict(self.objective.named_parameters()) | dict(self.objective.named_buffers())

    def snapshot(self) -> dict[str, Tensor]:
        return {name: value.detach().clone() for name, value in self.current().items()}

    def tensors(self) -> dict[str, Tensor]:
        """Everything that a checkpoint holds, by name. These are the tensors themselves, not copies."""
        groups: dict[str, Mapping[str, Tensor]] = {
            "current": self.current(),
            "best": self.best,
            "average": dict(zip(self.names, self.average, strict=False)),
            "first_moment": dict(zip(self.names, self.first_moments, strict=True)),
            "second_moment": dict(zip(self.names, self.second_moments, strict=True)),
            "count": dict(zip(self.names, self.counts, strict=True)),
            "rotation": {
                f"{self.names[index]}/{part}": value
                for index, rotation in self.rotations.items()
                for part, value in enumerate(rotation.tensors())
            },
        }
        return {f"{group}/{name}": value for group, part in groups.items() for name, value in part.items()}

    def clear_gradients(self) -> None:
        for value in self.trained:
            value.grad = None

    @torch.no_grad()
    def update(self, learning_rate: float, step: int) -> Tensor:
        """Step along the clipped gradient if it is finite, and return whether it was, with no wait for that.

        Unused weights stay put.
        """
        gradients = {index: value.grad for index, value in enumerate(self.trained) if value.grad is not None}
        if not gradients:
            return self.trained[0].new_ones((), dtype=torch.bool)
        norm = torch.stack(internals.foreach_norm(list(gradients.values()))).norm()
        is_finite, clipping = norm.isfinite(), (norm.float() / _LARGEST_GRADIENT_NORM).clamp_min(1.0)
        moves = {}  # a rotated matrix takes its step from zero, along its own axes
        for index in sorted(self.rotations.keys() & gradients.keys()):
            rotation, moments = self.rotations[index], (self.first_moments[index], self.second_moments[index])
            rotation.learn(gradients[index], moments, clipping, step)
            gradients[index] = rotation.into(gradients[index])
            moves[index] = torch.zeros_like(gradients[index])
        adamw(
            [moves.get(index, self.trained[index]) for index in gradients],
            list(gradients.values()),
            [self.first_moments[index] for index in gradients],
            [self.second_moments[index] for index in gradients],
            [],
            [self.counts[index] for index in gradients],
            fused=True,
            # The kernel divides the gradients by this, so clipping needs no pass of its own.
            grad_scale=clipping,
            found_inf=(~is_finite).float(),
            amsgrad=False,
            beta1=0.9,
            beta2=0.99,
            lr=learning_rate,
            weight_decay=self.plan.weight_decay,
            eps=1e-8,
            maximize=False,
        )
        for index, move in moves.items():
            decayed = self.trained[index].mul_(1 - learning_rate * self.plan.weight_decay)
            decayed.add_(self.rotations[index].back(move))
        if self.plan.average is not None:
            # The warm-up lets even a short run forget its initial weights.
            decay = min(self.plan.average, (1 + step) / (10 + step))
            internals.foreach_lerp_(self.average, self.trained, 1 - decay)
        return is_finite

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Inside the block, the objective holds the moving average, if there is one."""
        if not self.average:
            yield
            return
        with torch.no_grad():
            kept = [value.clone() for value in self.trained]
            internals.foreach_copy_(self.trained, self.average)
        yield
        with torch.no_grad():
            internals.foreach_copy_(self.trained, kept)

    def load(self, snapshot: Mapping[str, Tensor]) -> None:
        overwrite(self.current(), snapshot)

    @torch.no_grad()
    def restore_best(self) -> None:
        self.load(self.best)
        if self.average:
            internals.foreach_copy_(self.average, self.trained)


@torch.no_grad()
def overwrite(targets: Mapping[str, Tensor], sources: Mapping[str, Tensor]) -> None:
    for name, target in targets.items():
        # Only what has changed, because a constant buffer may be a view that cannot be written.
        if not torch.equal(target, sources[name].to(target.device)):
            target.copy_(sources[name])


def write_checkpoint(path: Path, weights: Weights, position: Position) -> None:
    metadata = {"plan": _settings(weights.plan), "position": asdict(position)}
    write_tensors(path, weights.tensors(), metadata, _KIND, _VERSION)


def read_checkpoint(path: Path, weights: Weights) -> Position:
    """Load the file into `weights`, which are left alone if it comes from another run."""
    stored, metadata, _ = read_tensors(path, _KIND, _VERSION)
    wanted = weights.tensors()
    differences = [
        f"its {name} is {metadata['plan'].get(name)!r}, not {value!r}"
        for name, value in _settings(weights.plan).items()
        if metadata["plan"].get(name) != value
    ] + [
        f"its networks differ at {name.partition('/')[2]}"
        for name in sorted(stored.keys() | wanted.keys())
        if name not in stored or name not in wanted or stored[name].shape != wanted[name].shape
    ]
    if differences:
        raise ValueError(
            f"The checkpoint {path} is from another training run: {differences[0]}. "
            "Delete it, or give another path."
        )
    overwrite(wanted, stored)
    history = [Record(**record) for record in metadata["position"]["history"]]
    return Position(**metadata["position"] | {"history": history})


def _settings(plan: Plan) -> dict[str, Any]:
    """What must stay the same on resuming. The deadline may change."""
    names = ("stage", "steps", "learning_rate", "weight_decay", "average", "soap", "patience")
    return {name: getattr(plan, name) for name in names}
