"""Distributions as they were at their sample statement, for models that go on to write to their tensors."""

import copy
from typing import Any

from torch import Tensor
from torch.distributions import Distribution, Transform

from pyro_amortize.program.simulated import Simulated


def snapshot(value: Any, copies: list[tuple[Tensor, Tensor]]) -> Any:
    """A distribution with tensors of its own. Each original is added to `copies`, with its copy."""
    made: dict[int, Any] = {}  # by the original's id: a transform and its inverse refer to each other

    def copied(part: Any) -> Any:
        if isinstance(part, Tensor):
            copies.append((part, part.clone()))
            return copies[-1][1]
        if type(part) in (list, tuple):
            return type(part)(map(copied, part))
        if not isinstance(part, Distribution | Transform) or isinstance(part, Simulated):
            return part
        if id(part) not in made:
            made[id(part)] = copy.copy(part)
            vars(made[id(part)]).update({name: copied(field) for name, field in vars(part).items()})
        return made[id(part)]

    return copied(value)
