"""A hash of a simulator's code and of the values that it reads.

It only spares work: while it stays the same, simulations need not be compared.
"""

import dis
import hashlib
import os
import sys
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum
from functools import partial
from pathlib import Path, PurePath
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from pyro_amortize.randomness import GENERATORS

LIBRARIES = {"torch", "numpy", "scipy", "pandas", "pyro", "pyro_amortize", *sys.stdlib_module_names}
SCALARS = (type(None), bool, int, float, complex, str, bytes, np.generic, Enum, PurePath, torch.dtype)
MAX_VALUES = 20_000  # more would take longer to read than most simulators take to run
MAX_FILE_BYTES = 2**24  # a larger file is known by its size and its date
MAX_LISTED = 16  # a longer list of numbers is one value
# Code that uses one of these names reads something that is not in memory.
OUTSIDE = {
    *("open", "read_text", "read_bytes", "environ", "getenv", "load", "loadtxt", "genfromtxt", "fromfile"),
    *("loadmat", "read_csv", "read_json", "read_parquet", "read_pickle", "read_excel", "read_table"),
}


@dataclass(frozen=True)
class Reach:
    """What some functions and objects can reach, as two hashes.

    Attributes:
        named: Of the code, and of the single numbers and strings that the code asks for by name.
        rest: Of all else, such as arrays, which may hold the user's data. Empty if there is nothing else,
            and None if it is not known.
        reads_outside: Whether the code reads files or the environment. Only those that it names are hashed.
    """

    named: str
    rest: str | None
    reads_outside: bool = field(default=False, compare=False)

    @classmethod
    def of(cls, roots: Mapping[str, Any], skipped: Collection[str]) -> "Reach":
        walk = _Walk(roots, skipped)
        named = [leaf for leaf in walk.leaves.items() if walk.is_named(leaf[1])]
        rest = [leaf for leaf in walk.leaves.items() if not walk.is_named(leaf[1])]
        hashed = (_hashed(rest) if rest else "") if walk.is_complete else None
        return cls(_hashed(named), hashed, bool(walk.names & OUTSIDE))

    def vouches_for(self, other: "Reach") -> bool:
        return self == other and self.rest is not None


class Leaf(NamedTuple):
    """A value as text, and the keys and attributes that lead to it; None if it lies in a sequence."""

    text: str
    keys: frozenset[Any] | None


def leaves(roots: Mapping[str, Any]) -> dict[str, Leaf]:
    """Every value that the roots reach, by its path."""
    return _Walk(roots, ()).leaves


def changed_paths(before: Mapping[str, Leaf], after: Mapping[str, Leaf]) -> list[str]:
    """Those of the values that differ, such as a counter's after a run."""
    new_files = [path for path in after if path.startswith("outside ") and path not in before]
    return [path for path, leaf in before.items() if after.get(path, leaf) != leaf] + new_files


class _Walk:
    def __init__(self, roots: Mapping[str, Any], skipped: Collection[str]) -> None:
        self.leaves: dict[str, Leaf] = {}
        self.names: set[Any] = set()  # that the code mentions
        self.is_complete = True
        queue: deque[Any] = deque((name, root, frozenset()) for name, root in roots.items())
        seen: dict[int, Any] = {}  # it holds each object, so that no other can take its id
        texts: dict[str, str] = {}
        while queue and len(self.leaves) < MAX_VALUES:
            path, item, keys = queue.popleft()
            if path in skipped or id(item) in seen:
                continue
            if isinstance(item, SCALARS):
                self.leaves[path] = Leaf(repr(item), keys)
                texts |= {path: str(item)} if isinstance(item, str | PurePath) else {}
                continue
            seen[id(item)] = item
            try:
                self.leaves[path], parts = self._opened(item, keys)
            except Exception:  # the user's objects may refuse in any way
                self.leaves[path], parts, self.is_complete = Leaf("", None), [], False
            queue.extend((f"{path}/{name}", part, own) for name, part, own in parts)
        self.is_complete &= not queue
        texts |= {name: name for name in sorted(self.names)}
        for path, text in texts.items() if self.is_complete and self.names & OUTSIDE else ():
            if f"outside {path}" not in skipped and (content := _outside(text)):
                self.leaves[f"outside {path}"] = Leaf(content, None)

    def is_named(self, leaf: Leaf) -> bool:
        return leaf.keys is not None and leaf.keys <= self.names

    def _opened(self, item: Any, keys: frozenset[Any] | None) -> tuple[Leaf, list[Any]]:
        """The item's own leaf, and its parts, each with a name and the keys that lead to it."""
        if isinstance(item, FunctionType):
            text, names = (item.__qualname__, []) if _is_library(item) else _code(item.__code__)
            self.names.update(names)
            return Leaf(text, frozenset()), [(*part, frozenset()) for part in _variables(item, names)]
        if isinstance(item, type):
            own = [] if _is_library(item) else [*vars(item).items(), *enumerate(item.__bases__)]
            kept = [(name, part) for name, part in own if callable(part) or str(name)[:2] != "__"]
            return Leaf(item.__name__, frozenset()), [(n, part, frozenset([n])) for n, part in kept]
        if wrapped := _wrapped(item):
            return Leaf("", frozenset()), [(name, part, keys) for name, part in wrapped.items()]
        if isinstance(item, ModuleType) and keys != frozenset() and not _is_library(item):
            # An object holds it, so no code says which of its names are read.
            return Leaf("", None), [(n, part, None) for n, part in vars(item).items() if n[:2] != "__"]
        if isinstance(item, (ModuleType, BuiltinFunctionType, np.ufunc, *GENERATORS)):
            return Leaf(getattr(item, "__name__", "generator"), frozenset()), []
        if (content := _content(item)) is not None:
            return Leaf(hashlib.blake2b(content).hexdigest(), None), []
        if isinstance(item, list | tuple | set | frozenset | np.ndarray):
            parts = list(item.flat if isinstance(item, np.ndarray) else item)
            if len(parts) > MAX_LISTED and all(isinstance(part, SCALARS) for part in parts):
                return Leaf(repr(parts), None), []
            own_keys = keys if isinstance(item, list) and len(parts) == 1 else None  # a variable in a box
            return Leaf(str(len(parts)), own_keys), [(i, part, own_keys) for i, part in enumerate(parts)]
        fields = dict(item) if isinstance(item, Mapping) else _fields(item)
        parts = [(name, part, None if keys is None else keys | {name}) for name, part in fields.items()]
        return Leaf(str(len(fields)), keys), [*parts, ("class", type(item), keys)]


def _outside(name: str) -> str:
    """What the environment variable or the file of this name holds, if there is one."""
    if not os.path.isfile(name):
        return os.environ.get(name, "")
    if (status := os.stat(name)).st_size > MAX_FILE_BYTES or not os.access(name, os.R_OK):
        return f"{status.st_size} {status.st_mtime_ns}"
    return hashlib.blake2b(Path(name).read_bytes()).hexdigest()


def _variables(function: FunctionType, names: list[Any]) -> Iterator[tuple[str, Any]]:
    """Its closure, defaults and attributes, and the globals and modules' attributes that it names."""
    code, defaults = function.__code__, function.__defaults__ or ()
    cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
    found = {name: cell.cell_contents for name, cell in cells if cell != type(cell)()}  # less the empty ones
    found |= {f"default {index}": value for index, value in enumerate(defaults)}
    found |= (function.__kwdefaults__ or {}) | vars(function)
    found |= {name: function.__globals__[name] for name in names if name in function.__globals__}
    found |= {name: sys.modules[name] for name in _imported(code) if names}
    queue, modules = list(found.items()), set()
    for path, value in queue:
        yield path, value
        if isinstance(value, ModuleType) and value not in modules and not _is_library(value):
            modules.add(value)
            queue += [(f"{path}.{name}", vars(value)[name]) for name in names if name in vars(value)]


def _imported(code: CodeType) -> list[str]:
    """The loaded modules that a function imports in its own body."""
    if dis.opmap["IMPORT_NAME"] not in code.co_code[::2]:
        return []
    return [name for name in code.co_names if name in sys.modules]


def _code(code: CodeType) -> tuple[str, list[Any]]:
    """The instructions and constants, without line numbers, and the names and strings among them."""
    texts, names = [code.co_code.hex(), repr(code.co_names)], list(code.co_names)
    for constant in code.co_consts:
        text, inner = _code(constant) if isinstance(constant, CodeType) else (repr(constant), [])
        texts.append(text)
        names += [constant] if isinstance(constant, str) else inner
    return " ".join(texts), names


def _wrapped(item: Any) -> dict[str, Any]:
    if isinstance(item, partial):
        return {"function": item.func} | {str(i): arg for i, arg in enumerate(item.args)} | item.keywords
    if isinstance(item, MethodType):
        return {"function": item.__func__, "self": item.__self__}
    if isinstance(item, BuiltinFunctionType) and not isinstance(item.__self__, ModuleType | type | None):
        return {item.__name__: item.__self__}
    if isinstance(item, property | staticmethod | classmethod):
        return {"function": item.fget if isinstance(item, property) else item.__func__}
    if type(item).__module__.startswith(("functools", "numba.")) and hasattr(item, "__wrapped__"):
        return {"function": item.__wrapped__}
    return {}


def _content(item: Any) -> bytes | None:
    if isinstance(item, torch.Tensor):
        item = item.detach().to_dense().cpu()
        item = (item.float() if item.dtype is torch.bfloat16 else item).numpy(force=True)
    if isinstance(item, pd.DataFrame | pd.Series | pd.Index):
        return repr(getattr(item, "columns", "")).encode() + _rows(item)
    if isinstance(item, np.ndarray) and item.dtype != object:
        return f"{item.shape}{item.dtype}".encode() + item.tobytes()
    return None


def _rows(table: Any) -> bytes:
    try:
        return pd.util.hash_pandas_object(table).to_numpy().tobytes()
    except TypeError:  # its cells hold lists
        return repr(table.to_numpy().tolist()).encode()


def _fields(item: Any) -> dict[Any, Any]:
    """An object's attributes, or else the state that pickle would take. A lock or a file has none."""
    if hasattr(item, "__dict__") and not hasattr(item, "__slots__"):
        return vars(item)
    try:
        state = item.__reduce_ex__(2)[1:]
    except Exception:
        return {}
    return {index: list(part) if isinstance(part, Iterator) else part for index, part in enumerate(state)}


def _is_library(item: Any) -> bool:
    module = item.__name__ if isinstance(item, ModuleType) else item.__module__
    return (module or "").split(".")[0] in LIBRARIES


def _hashed(found: list[tuple[str, Leaf]]) -> str:
    return hashlib.sha256(repr([(path, leaf.text) for path, leaf in found]).encode()).hexdigest()
