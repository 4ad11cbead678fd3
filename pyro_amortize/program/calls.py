"""A call of the model, taken apart into named arrays and put together again with other values."""

import copy
import inspect
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyro_amortize.arguments import Arguments, is_record
from pyro_amortize.internals import is_batched
from pyro_amortize.program.stand_ins import ArrayStandIn, FrameStandIn, NumberStandIn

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

    Calls with the same `key` differ only in the values of their arrays and in their `labels`, which are what
    a pandas object holds besides numbers: its index, name, categories and other columns.
    """

    def __init__(
        self,
        signature: inspect.Signature,
        values: dict[str, Any],
        named: Collection[str] = (),
        varying: Collection[str] = (),
    ) -> None:
        self.named = named  # the example's leaves, which say if a tuple is one array or several numbers
        self.varying = varying  # numbers that count as arrays, so that calls which differ in them share a key
        self.signature = signature
        self.values = values
        self.arrays: dict[str, Tensor] = {}
        self.numbers: dict[str, Any] = {}
        self.given: dict[str, Any] = {}  # each array as the model gets it
        self.foreign: set[str] = set()  # leaves that are not tensors
        self.labels: dict[str, list[Any]] = {}
        self.hidden: frozenset[str] = frozenset()  # frames whose labels the model must not read in a batch
        self._key: list[Any] = []
        for name, value in values.items():
            self._collect(name, value)
        self.key = tuple(self._key)

    @classmethod
    def bind(cls, signature: inspect.Signature, arguments: Arguments, named: Collection[str] = ()) -> "Call":
        bound = signature.bind(*arguments.args, **arguments.kwargs)
        bound.apply_defaults()
        return cls(signature, bound.arguments, named)

    def leaf(self, name: str) -> Tensor:
        if name in self.numbers:
            return torch.tensor(float(self.numbers[name]), dtype=torch.float64)
        return self.arrays[name]

    def arguments(self, leaves: Mapping[str, Any]) -> dict[str, Any]:
        """The values, with these leaves in the place of their own."""
        if not leaves:
            return self.values
        return {name: _rebuild(name, value, leaves, self.hidden) for name, value in self.values.items()}

    def replace(self, leaves: Mapping[str, Any], varying: Collection[str] = ()) -> "Call":
        return Call(self.signature, self.arguments(leaves), self.named, {*self.varying, *varying})

    def invoke(self, model: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        bound = inspect.BoundArguments(self.signature, arguments)  # type: ignore[arg-type]
        return model(*bound.args, **bound.kwargs)

    def as_arguments(self) -> Arguments:
        """As the user would pass them."""
        bound = inspect.BoundArguments(self.signature, self.values)  # type: ignore[arg-type]
        return Arguments(*bound.args, **bound.kwargs)

    def hiding(self, frames: Collection[str]) -> "Call":
        call = copy.copy(self)
        call.hidden = frozenset(frames)
        return call

    def _collect(self, name: str, value: Any) -> None:
        is_array = name in self.named and type(value) is tuple
        array = None if f"{name}[0]" in self.named else _as_tensor(list(value) if is_array else value)
        if name in self.varying:
            array = torch.as_tensor(np.array(value), device="cpu")
        if array is not None:
            self.arrays[name], self.given[name] = array, value
            self._key.append((name, type(value), array.shape, array.dtype))
            if isinstance(value, Tensor):
                return
            if not (isinstance(value, list) and isinstance(value[0], Tensor)):
                self.foreign.add(name)
            if isinstance(value, np.ma.MaskedArray):
                self._collect(f"{name}['mask']", np.ma.getmaskarray(value))
            elif isinstance(value, pd.Series):
                self.labels[name] = [value.index, value.name, repr(value.attrs), *_categories(value)]
        elif isinstance(value, NUMBER):
            self.numbers[name] = value
            self.foreign.add(name)
            self._key.append((name, type(value), value))
        elif isinstance(value, pd.DataFrame):
            self._key.append((name, value.shape, *value.columns))
            labels = self.labels[name] = [value.index, repr(value.attrs)]
            for key, column in value.items():
                labels += _categories(column)
                if (array := _as_tensor(column)) is None:
                    labels.append(column)
                else:
                    self._collect(f"{name}[{key!r}]", array)
                    self.foreign.add(f"{name}[{key!r}]")
        elif isinstance(value, Mapping | list | tuple):
            for key, part in enumerate(value) if isinstance(value, list | tuple) else value.items():
                self._collect(f"{name}[{key!r}]", part)
        elif is_record(value):
            for key, part in vars(value).items():
                self._collect(f"{name}[{key!r}]", part)
        elif isinstance(value, pd.Series):
            parts = (value, value.index, [value.name], *_categories(value))
            self._key.append((name, *(tuple(map(repr, part)) for part in parts)))
        elif isinstance(value, np.ndarray):
            self._key.append((name, value.shape, *map(repr, value.flat)))
        else:
            self._key.append((name, value if isinstance(value, str | None) else id(value)))


def _suits_numpy(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and tensor.dtype is not torch.bfloat16


class PackedCalls(Sequence[Call]):
    """Calls on their way to a worker. Tensors travel as NumPy arrays, which pickle many times faster."""

    def __init__(self, calls: Iterable[Call]) -> None:
        views: dict[int, tuple[Tensor, np.ndarray]] = {}  # so that a tensor which they share is sent once
        self._parts = []
        for call in calls:
            arrays = {
                name: views.setdefault(id(value), (value, value.numpy(force=True)))[1]
                for name, value in call.values.items()
                if type(value) is Tensor and value.is_cpu and _suits_numpy(value)
            }
            self._parts.append((call.signature, call.values | arrays, list(arrays), call.named, call.hidden))

    def __len__(self) -> int:
        return len(self._parts)

    def __getitem__(self, index: Any) -> Any:
        signature, values, packed, named, hidden = self._parts[index]
        tensors = {name: torch.tensor(values[name], device="cpu") for name in packed}
        return Call(signature, values | tensors, named).hiding(hidden)


def tensors_in(value: Any) -> Iterator[Tensor]:
    """The tensors in nested lists, tuples and dicts, such as the arguments of a torch function."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for part in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(part)


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """`value` with `function` applied to those tensors."""
    if isinstance(value, Tensor):
        return function(value)
    if type(value) is dict:
        return {key: map_tensors(function, part) for key, part in value.items()}
    if type(value) in (list, tuple):
        return type(value)([map_tensors(function, part) for part in value])
    return value


def same_labels(first: list[Any], second: list[Any]) -> bool:
    """Whether two pandas objects agree in all but their numbers."""
    return len(first) == len(second) and all(
        a.equals(b) if isinstance(a, pd.Index | pd.Series) else a is b or a == b
        for a, b in zip(first, second, strict=True)
    )


def _categories(series: pd.Series) -> list[pd.Index]:
    return [series.dtype.categories] if isinstance(series.dtype, pd.CategoricalDtype) else []


def _as_tensor(value: Any) -> Tensor | None:
    if isinstance(value, Tensor):
        # The networks and the experiments read dense, real arrays. Others reach the model as any object does.
        if value.layout is not torch.strided or value.is_complex():
            return None
        return value.detach() if value.requires_grad else value
    if type(value) is tuple and len(set(map(type, value))) == 1 and isinstance(value[0], NUMBER):
        value = list(value)
    if isinstance(value, list) and value:
        if all(isinstance(item, Tensor) and item.shape == value[0].shape for item in value):
            return None if _as_tensor(value[0]) is None else torch.stack(value).detach()
        try:
            value = np.asarray(value)
        except (ValueError, TypeError):  # ragged: its items are leaves of their own
            return None
    if isinstance(value, pd.Series):
        value = value.to_numpy()
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return torch.as_tensor(np.array(value, order="C"), device="cpu")
    return None


def _rebuild(name: str, value: Any, leaves: Mapping[str, Any], hidden: frozenset[str]) -> Any:
    def part(key: Any, item: Any) -> Any:
        return _rebuild(f"{name}[{key!r}]", item, leaves, hidden)

    if isinstance(value, np.ma.MaskedArray):
        data = _like(value.data, leaves[name]) if name in leaves else value.data
        mask = part("mask", np.ma.getmaskarray(value))
        if isinstance(data, ArrayStandIn) or isinstance(mask, ArrayStandIn):
            raise TypeError("A masked array has no stand-in.")
        return np.ma.masked_array(data, np.resize(mask, data.shape), fill_value=value.fill_value)
    if name in leaves:
        return _like(value, leaves[name])
    if not any(leaf.startswith(f"{name}[") for leaf in leaves):
        return value
    if isinstance(value, list | tuple):
        items = [part(index, item) for index, item in enumerate(value)]
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    if is_record(value):
        record = copy.copy(value)
        vars(record).update(_rebuild(name, vars(value), leaves, hidden))
        return record
    parts = {key: part(key, item) for key, item in value.items()}
    if isinstance(value, pd.DataFrame):
        stand_ins = {key: column for key, column in parts.items() if isinstance(column, ArrayStandIn)}
        if stand_ins:
            return FrameStandIn(stand_ins if name in hidden else parts)
        lengths = {len(column) for column in parts.values()} - {len(value)}
        rows = np.arange(max(lengths, default=len(value)))  # columns that were not replaced repeat themselves
        columns = {key: column.array[rows % len(column)] for key, column in parts.items()}
        return _with_attrs(pd.DataFrame(columns, index=None if lengths else value.index), value)
    rebuilt = copy.copy(value) if isinstance(value, dict) else {}
    rebuilt.update(parts)
    return rebuilt


def _like(original: Any, new: Any) -> Any:
    """`new` in the form that the model is used to."""
    if isinstance(original, NUMBER):
        return _like_number(original, new)
    if isinstance(original, Tensor) or isinstance(new, ArrayStandIn):
        return new
    if isinstance(original, list) and isinstance(original[0], Tensor):
        return list(new.unbind())
    if is_batched(new):
        has_python_floats = isinstance(original, list | tuple) and new.is_floating_point()
        return ArrayStandIn(new.to(torch.get_default_dtype()) if has_python_floats else new)
    if isinstance(original, list | tuple):
        return type(original)(new.tolist())
    if isinstance(original, pd.Series):
        index = original.index if len(original) == len(new) else None
        return _with_attrs(pd.Series(new.cpu().numpy(), index, original.dtype, original.name), original)
    return new.cpu().numpy()


def _like_number(original: Any, new: Any) -> Any:
    if isinstance(new, ArrayStandIn):
        return NumberStandIn(new.tensor, type(original))
    if not isinstance(new, Tensor) or new.dim():
        return new
    if is_batched(new):
        return NumberStandIn(new, type(original))
    value = new.item()
    is_kept = isinstance(original, float | np.floating) or float(value).is_integer()
    return type(original)(value) if is_kept else value


def _with_attrs(new: Any, original: Any) -> Any:
    new.attrs = original.attrs
    return new
