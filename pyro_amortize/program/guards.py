"""Conditions on tensors that only check values, and never steer the computation.

vmap and a trace cannot branch on a value. But `assert c` and `if not c: raise ...` have one way to go on, so
a batch takes the example's branch, and the rows where `c` differs get NaN. Which conditions are like that is
found by forcing each the other way in a plain run.
"""

import dis
import io
import itertools
import logging
import os
import sys
import traceback
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from contextvars import ContextVar
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pyro_amortize.errors import FRAMEWORKS, is_invalid_draw, is_validation, package_of
from pyro_amortize.program.calls import map_tensors, tensors_in

MAX_FORCED = 64  # conditions, each of which costs a run or two
# A forced branch is one that the model never took, so it is stopped before it debugs or writes a file.
_STOPPED_MODULES = {"pdb", "ipdb", "subprocess", "socket", "shutil", "torch.serialization"}
_STOPPED_BUILTINS = (open, input, breakpoint, os.open, os.system, os.remove, os.unlink, os.rename, os.mkdir)


class Guard(NamedTuple):
    """The value that a condition has when all is well, and whether the model raises on the other."""

    passing: bool
    raises: bool


Guards = dict[Hashable, Guard]  # by place in the model
_known: ContextVar[Guards] = ContextVar("guards")


@contextmanager
def assuming(guards: Guards) -> Iterator[None]:
    """Let `guard_at` know these guards inside the block."""
    token = _known.set(guards)
    try:
        yield
    finally:
        _known.reset(token)


def guard_at(frame: FrameType) -> Guard | None:
    """The guard whose condition this frame is evaluating, if it is one."""
    frame = _asking(frame)
    if is_validation(frame):
        return Guard(passing=True, raises=True)
    return guards.get(_place(frame)) if (guards := _known.get(None)) else None


def find_guards(run: Callable[[], object]) -> Guards:
    """The guards among the conditions that `run` evaluates. It must do the same at every call."""
    with _Conditions() as met:
        run()
    steady = {place: answers for place, answers in met.answers.items() if len(set(answers)) == 1}
    if not steady:
        return {}
    with _Forcing() as usual:
        run()

    def outcome(*forced: tuple[Hashable, int]) -> bool | None:
        return _Forcing(forced, usual.operations).raises(run)

    guards = {}
    for place, answers in itertools.islice(steady.items(), MAX_FORCED):
        first, *last = (outcome((place, count)) for count in {0, len(answers) - 1})
        if first is not None and last in ([], [first]):
            guards[place] = Guard(answers[0], raises=first)
    # Two conditions may have no effect alone, and yet steer together.
    idle = [(place, 0) for place, guard in guards.items() if not guard.raises]
    if len(idle) > 1 and outcome(*idle) is not False:
        return {place: guard for place, guard in guards.items() if guard.raises}
    return guards


class _Conditions(TorchFunctionMode):
    """Notes the answers that each place gets."""

    def __init__(self) -> None:
        super().__init__()
        self.answers: dict[Hashable, list[bool]] = defaultdict(list)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is Tensor.__bool__ and not is_validation(frame := _asking(sys._getframe(1))):
            self.answers[_place(frame)].append(result)
        return result


class _Steers(BaseException):
    """Ends a forced run. A model that catches every `Exception` lets it through."""


class _Forcing(TorchFunctionMode):
    """Records a run's operations, and gives the opposite answer at the `forced` places and counts."""

    def __init__(self, forced: Collection[tuple[Hashable, int]] = (), usual: list[Any] | None = None) -> None:
        super().__init__()
        self.forced, self.usual = forced, usual or []
        self.operations: list[Any] = []
        self.counts: dict[Hashable, Iterator[int]] = defaultdict(itertools.count)
        self.origins: dict[int, tuple[Tensor, Any]] = {}  # by id; the tensor is kept so that the id stays
        self.answers: dict[int, bool] = {}  # by a condition's id
        self.has_forced = self.has_asked_again = False

    def raises(self, run: Callable[[], object]) -> bool | None:
        """True if the model raises straight away, False if it computes just the same, and otherwise None."""
        try:
            with _quietly(), self:
                run()
        except (Exception, _Steers, SystemExit) as error:
            is_direct = self.has_forced and not self.has_asked_again
            return True if is_direct and isinstance(error, Exception) and is_invalid_draw(error) else None
        return False if self.operations == self.usual else None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        made = list(tensors_in(result))
        if made or func in (Tensor.__bool__, Tensor.__setitem__):
            self.operations.append((func, _described(map_tensors(self._origin, (args, kwargs)))))
            self.origins |= {id(t): (t, (len(self.operations), item)) for item, t in enumerate(made)}
        if func is not Tensor.__bool__:
            return result
        if self.has_forced and id(args[0]) in self.answers:  # as pytest's `assert a and b` asks twice
            return self.answers[id(args[0])]
        frame = _asking(sys._getframe(1))
        if package_of(frame) == "_pytest":  # it is wording the message of an `assert`
            return result
        if self.has_forced:
            self.has_asked_again, count = True, len(self.operations)
            if self.operations[-1:] != self.usual[count - 1 : count]:
                raise _Steers
        place = _place(frame)
        if (place, next(self.counts[place])) in self.forced:
            self.has_forced, result = True, not result
            if sys.getprofile() is None:
                sys.setprofile(_stay_inside)
        self.answers[id(args[0])] = result
        return result

    def _origin(self, tensor: Tensor) -> Any:
        """The operation that made it, or else its values."""
        if id(tensor) not in self.origins:
            self.origins[id(tensor)] = tensor, hash(str(tensor.to_dense().tolist()))
        return self.origins[id(tensor)][1]


def _described(value: Any) -> Any:
    if isinstance(value, list | tuple | dict):
        return [_described(part) for part in (value.items() if isinstance(value, dict) else value)]
    return hash(np.asarray(value).tobytes()) if hasattr(value, "__array__") else repr(value)


def _stay_inside(frame: FrameType, event: str, callee: Any) -> None:
    is_builtin = event == "c_call" and callee in _STOPPED_BUILTINS
    if is_builtin or frame.f_globals.get("__name__") in _STOPPED_MODULES:
        callers = {package_of(caller) for caller, _ in traceback.walk_stack(frame)}
        if callers.isdisjoint(("importlib", "linecache")):  # an error's message may need either
            raise _Steers


@contextmanager
def _quietly() -> Iterator[None]:
    """Hide what a forced branch reports, since it is not true."""
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(redirect_stdout(io.StringIO()))
        stack.enter_context(redirect_stderr(io.StringIO()))
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable()
        if sys.getprofile() is None:
            stack.callback(sys.setprofile, None)
        yield


def _asking(frame: FrameType) -> FrameType:
    """The frame that evaluates the condition, beyond the function modes and stand-ins in between."""
    while frame.f_back and (
        frame.f_code.co_name in ("__torch_function__", "__bool__")
        or frame.f_globals.get("__name__") == "pyro_amortize.program.arithmetic"
    ):
        frame = frame.f_back
    return frame


def _place(frame: FrameType) -> Hashable:
    """The condition, and the model's calls that led to it: one caller may catch what another does not."""
    calls, caller = [_position(frame.f_code, frame.f_lasti)], frame.f_back
    while caller and package_of(caller) != "pyro_amortize":
        if package_of(caller) not in FRAMEWORKS:
            calls.append(_position(caller.f_code, caller.f_lasti))
        caller = caller.f_back
    return tuple(calls)


@lru_cache(4096)
def _position(code: CodeType, offset: int) -> Hashable:
    """The jumps of `a or b` share one span of text. A call's offset moves once Python has optimised it."""
    span = next(itertools.islice(code.co_positions(), offset // 2, None))
    name = dis.opname[code.co_code[offset]]
    return code.co_filename, code.co_qualname, span, offset if "JUMP" in name or name == "TO_BOOL" else None
