"""Building networks from a file's sizes, which may be false, and filling them with its tensors."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pyro_amortize.randomness import seeded

FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn, torch.eye)
MAX_SIZE = 2**24
DAMAGE = (KeyError, TypeError, AttributeError, IndexError, RuntimeError, ValueError, AssertionError)


def require_sizes(config: Any, name: str = "") -> None:
    """Refuse an encoded config with an absurd size."""
    if isinstance(config, dict | list):
        for key, item in config.items() if isinstance(config, dict) else ((name, item) for item in config):
            require_sizes(item, key)
    elif isinstance(config, int) and name != "first_label" and not 0 <= config <= MAX_SIZE:
        raise ValueError(f"the size {name} is {config:,}")


def filled(build: Callable[[], nn.ModuleDict], tensors: Mapping[str, Tensor]) -> nn.ModuleDict:
    """What `build` makes, holding `tensors`; or a ValueError that names a size which does not fit them."""
    with seeded(0), _Allowance(2 * sum(value.numel() for value in tensors.values())):
        modules = build()
    expected = {name: value.shape for name, value in modules.state_dict().items()}
    if wrong := [n for n in {*expected, *tensors} if n not in tensors or tensors[n].shape != expected.get(n)]:
        raise ValueError(f"the size of {min(wrong)}")
    modules.load_state_dict(tensors)
    return modules


class _Allowance(TorchFunctionMode):
    """Refuses a new tensor that would take the total past a number of values.

    A dry run on the meta device would do too, but it imports torch's compiler, which takes seconds.
    """

    def __init__(self, values: int) -> None:
        self.values = values

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in FACTORIES:
            shape = args[0] if args and not isinstance(args[0], int) else args
            self.values -= shape[0] * shape[-1] if func is torch.eye else math.prod(shape)
            if self.values < 0:
                raise ValueError(f"a tensor of size {tuple(shape)} is more than the file holds")
        return func(*args, **(kwargs or {}))
