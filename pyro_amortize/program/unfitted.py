"""Finding the parameters that stay at an initial value."""

import sys
import traceback
import warnings
from collections.abc import Iterator
from types import FrameType
from typing import Any

import pyro
import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pyro_amortize.errors import package_of, unless_invalid
from pyro_amortize.internals import count_writes
from pyro_amortize.program.calls import tensors_in
from pyro_amortize.program.model import was_initialised_here
from pyro_amortize.program.program import Program
from pyro_amortize.randomness import seeded

MAX_NAMED = 10


def warn_of_unfitted(program: Program) -> None:
    """One warning that names them all."""
    if names := [f"'{name}'" for name in find_unfitted(program)]:
        more = f" and {len(names) - MAX_NAMED} more" * (len(names) > MAX_NAMED)
        warnings.warn(
            f"Nothing has fitted the parameter{'s' * (len(names) > 1)} {', '.join(names[:MAX_NAMED])}{more}, "
            "so the posterior takes the initial values as known. Give each a prior, with pyro.sample or "
            "PyroSample, or fit it with learn_params=True. For a value that is meant to stay, use a plain "
            "tensor or requires_grad_(False).",
            stacklevel=_users_level(),
        )


def _users_level() -> int:
    """The `stacklevel` of the user's own call, for the function that calls this one."""
    frames = enumerate(traceback.walk_stack(sys._getframe(1)), 1)
    return next((level for level, (frame, _) in frames if package_of(frame) != "pyro_amortize"), 1)


def find_unfitted(program: Program) -> list[str]:
    """The names of the `pyro.param`s and `nn.Parameter`s in the model that no one seems to have set."""
    statements, weights = _Statements(), _Weights()
    with seeded(1), torch.no_grad(), program.model.isolated(), unless_invalid(), statements:
        with weights:
            program.probe.instance.run(program.probe.points[0])
        if statements.initial_values:  # a second run shows those that are random
            program.probe.instance.run(program.probe.points[0])
    untouched = [statements.of_modules.get(key, name) for key, name in weights.untouched.items()]
    return [*statements.unfitted, *filter(None, untouched)]


class _Statements(Messenger):
    """Notes the `pyro.param`s that have an initial value, and by id the names of a module's."""

    def __init__(self) -> None:
        super().__init__()
        self.unfitted: dict[str, None] = {}
        self.initial_values: dict[str, Tensor] = {}
        self.of_modules: dict[int, str] = {}

    def _pyro_post_param(self, msg: Any) -> None:
        name, store = msg["name"], pyro.get_param_store()
        if len(msg["args"]) < 2 or name not in store:
            return
        stored, given = store.get_state()["params"][name], msg["args"][1]
        if isinstance(stored, nn.Parameter):
            self.of_modules[id(stored)] = name.replace("$$$", ".")
        elif not count_writes(stored) and stored.grad is None:
            initial = torch.as_tensor(given() if callable(given) else given)
            is_random = not _is_close(self.initial_values.setdefault(name, initial), initial)
            # Any other value is one that the user put in the store.
            if is_random or was_initialised_here(stored) or _is_close(initial, store[name]):
                self.unfitted[name] = None


def _is_close(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and torch.allclose(first.to(second), second, rtol=1e-4, atol=1e-6)


class _Weights(TorchFunctionMode):
    """Notes, by id, the `nn.Parameter`s that are used and that only their constructor has written to."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: set[int] = set()
        self.untouched: dict[int, str | None] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for tensor in tensors_in((args, kwargs)):
            if isinstance(tensor, nn.Parameter) and id(tensor) not in self.seen:
                self.seen.add(id(tensor))
                if tensor.requires_grad and tensor.grad is None:
                    self._note(tensor, sys._getframe(1))
        return func(*args, **(kwargs or {}))

    def _note(self, parameter: nn.Parameter, frame: FrameType) -> None:
        name, owner = [(None, None), *_holders(parameter, frame)][-1]
        # By torch's convention, this method fills a new module's parameters in place.
        if count_writes(parameter) <= hasattr(owner, "reset_parameters"):
            self.untouched[id(parameter)] = name


def _holders(parameter: nn.Parameter, frame: FrameType | None) -> Iterator[tuple[str, Any]]:
    """Its names in the model's frames, from the innermost outwards, each with the module that owns it."""
    while frame and frame.f_code is not find_unfitted.__code__:
        if package_of(frame) not in ("pyro", "pyro_amortize"):
            used = {name: frame.f_globals.get(name) for name in frame.f_code.co_names}
            for variable, value in (used | dict(frame.f_locals)).items():
                yield from _named(parameter, "" if variable == "self" else variable, value)
        frame = frame.f_back


def _named(parameter: nn.Parameter, prefix: str, value: Any, depth: int = 1) -> Iterator[tuple[str, Any]]:
    if value is parameter:
        yield prefix, None
    elif isinstance(value, nn.Module):
        for path, module in value.named_modules(prefix=prefix):
            found = module.named_parameters(path, recurse=False)
            yield from ((name, module) for name, own in found if own is parameter)
    elif depth and isinstance(
        fields := value if isinstance(value, dict) else getattr(value, "__dict__", 0), dict
    ):
        for key, part in fields.items():
            yield from _named(parameter, f"{prefix}.{key}".lstrip("."), part, depth - 1)
