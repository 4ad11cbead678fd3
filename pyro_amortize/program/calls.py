"""A call of the model, taken apart into named arrays and put together again with other values."""

import copy
import dataclasses
import inspect
from collections.abc import Callable, Mapping
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyro_amortize.arguments import Arguments
from pyro_amortize.program.stand_ins import ArrayStandIn, FrameStandIn

NUMBER = (bool, int, float, np.bool_, np.integer, np.floating)


def signature_of(model: Callable[..., Any]) -> inspect.Signature:
    """The signature under any of Pyro's handlers, so that `f(x)` and `f(x=x)` name the same argument."""
    if isinstance(model, torch.nn.Module):
        return inspect.signature(model.forward)
    if type(model).__module__.startswith("pyro.poutine"):
        return signature_of(model.func.args[1] if isinstance(model, partial) else model.fn)  # type: ignore[attr-defined]
    return inspect.signature(model)


class Call:
    """Bound arguments. Their numeric parts are the *leaves*, named like `x` or `data['x']`.

    Calls with the same `key` differ only in the values of their arrays, so they can share a batch.
    """

    def __init__(self, signature: inspect.Signature, values: dict[str, Any]) -> None:
        self.signature = signature
        self.values = values
        self.arrays: dict[str, Tensor] = {}
        self.numbers: dict[str, Any] = {}
        self.foreign: set[str] = set()  # arrays that are not tensors
        self._key: list[Any] = []
        for name, value in values.items():
            self._collect(name, value)
        self.key = tuple(self._key)

    @classmethod
    def bind(cls, signature: inspect.Signature, arguments: Arguments) -> "Call":
        bound = signature.bind(*arguments.args, **arguments.kwargs)
        bound.apply_defaults()
        return cls(signature, bound.arguments)

    def leaf(self, name: str) -> Tensor:
        if name in self.numbers:
            return torch.tensor(float(self.numbers[name]), dtype=torch.float64)
        return self.arrays[name]

    def replace(self, leaves: Mapping[str, Any]) -> "Call":
        return Call(self.signature, self._rebuilt(leaves))

    def invoke(self, model: Callable[..., Any], leaves: Mapping[str, Any]) -> Any:
        bound = inspect.BoundArguments(self.signature, self._rebuilt(leaves))  # type: ignore[arg-type]
        return model(*bound.args, **bound.kwargs)

    def _collect(self, name: str, value: Any) -> None:
        array = _as_tensor(value)
        if array is not None:
            self.arrays[name] = array
            if not isinstance(value[0] if isinstance(value, list) else value, Tensor):
                self.foreign.add(name)
            self._key.append((name, type(value), array.shape, array.dtype))
        elif isinstance(value, NUMBER):
            self.numbers[name] = value
            self._key.append((name, type(value), value))
        elif isinstance(value, Mapping | pd.DataFrame | list | tuple):
            for key, part in enumerate(value) if isinstance(value, list | tuple) else value.items():
                self._collect(f"{name}[{key!r}]", part)
        elif _is_record(value):
            for key, part in vars(value).items():
                self._collect(f"{name}[{key!r}]", part)
        elif isinstance(value, pd.Series):
            self._key.append((name, tuple(map(str, value))))
        else:
            self._key.append((name, value if isinstance(value, str | None) else id(value)))

    def _rebuilt(self, leaves: Mapping[str, Any]) -> dict[str, Any]:
        if not leaves:
            return self.values
        return {name: _rebuild(name, value, leaves) for name, value in self.values.items()}


def _is_record(value: Any) -> bool:
    is_instance = hasattr(value, "__dict__") and not isinstance(value, type)
    return is_instance and (dataclasses.is_dataclass(value) or isinstance(value, SimpleNamespace))


def _as_tensor(value: Any) -> Tensor | None:
    if isinstance(value, Tensor):
        return value.detach() if value.requires_grad else value
    if isinstance(value, list) and value:
        if all(isinstance(item, Tensor) and item.shape == value[0].shape for item in value):
            return torch.stack(value).detach()
        try:
            value = np.asarray(value)
        except ValueError:  # ragged: its items are leaves of their own
            return None
    if isinstance(value, pd.Series):
        value = value.to_numpy()
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return torch.from_numpy(value.copy())
    return None


def _rebuild(name: str, value: Any, leaves: Mapping[str, Any]) -> Any:
    if name in leaves:
        return _like(value, leaves[name])
    if not any(leaf.startswith(f"{name}[") for leaf in leaves):
        return value
    if isinstance(value, list | tuple):
        items = [_rebuild(f"{name}[{index}]", item, leaves) for index, item in enumerate(value)]
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    if _is_record(value):
        record = copy.copy(value)
        vars(record).update(_rebuild(name, vars(value), leaves))
        return record
    parts = {key: _rebuild(f"{name}[{key!r}]", part, leaves) for key, part in value.items()}
    if isinstance(value, pd.DataFrame):
        is_batched = any(isinstance(part, ArrayStandIn) for part in parts.values())
        return FrameStandIn(parts) if is_batched else pd.DataFrame(parts)
    rebuilt = copy.copy(value) if isinstance(value, dict) else {}
    rebuilt.update(parts)
    return rebuilt


def _like(original: Any, new: Any) -> Any:
    """`new` in the form that the model is used to."""
    if isinstance(original, (Tensor, *NUMBER)):
        return new
    if isinstance(original, list) and isinstance(original[0], Tensor):
        return list(new.unbind())
    if torch._C._functorch.is_batchedtensor(new):
        has_python_floats = isinstance(original, list) and new.is_floating_point()
        return ArrayStandIn(new.to(torch.get_default_dtype()) if has_python_floats else new)
    if isinstance(original, list):
        return new.tolist()
    if isinstance(original, pd.Series):
        index = original.index if len(original) == len(new) else None
        return pd.Series(new.cpu().numpy(), index=index, name=original.name, dtype=original.dtype)
    return new.cpu().numpy()
