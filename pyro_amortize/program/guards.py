"""Recognising, in the model's source, conditions that only check values and never steer the computation.

vmap cannot branch on a batch. But `assert c` and `if not c: raise ...` have one way to go on, so a batch may
take it, and be given NaN where `c` is false: as in a loop, the model has rejected that draw.
"""

import ast
import builtins
import linecache
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, FrameType
from typing import NamedTuple

from pyro_amortize.errors import MISTAKES

_REPORTS = {"print", "warn", "warn_explicit", "debug", "info", "warning"}


class Guard(NamedTuple):
    """The value that a condition has when all is well, and whether the other value rejects the draw."""

    passing: bool
    rejects: bool


def guard_at(frame: FrameType) -> Guard | None:
    """The guard whose condition this frame is evaluating, if it is one."""
    while frame.f_back and frame.f_code.co_name == "__torch_function__":  # the function modes in between
        frame = frame.f_back
    guard = _guard(frame.f_code, frame.f_lineno)
    caller: FrameType | None = frame
    while guard and guard.rejects and caller and caller.f_globals.get("__package__") != __package__:
        is_library = caller.f_globals.get("__name__", "").startswith(("torch.", "pyro."))
        if not is_library and _may_catch(caller.f_code, caller.f_lineno):
            return None
        caller = caller.f_back
    return guard


@lru_cache(1024)
def _guard(code: CodeType, line: int) -> Guard | None:
    tests = [
        n for n in _statements(code, line) if isinstance(n, ast.Assert | ast.If) and _spans(n.test, line)
    ]
    if len(tests) != 1:
        return None
    (node,) = tests
    if isinstance(node, ast.Assert):
        answers = set(_answers(node.test, True))
    elif node.orelse:
        return None
    elif _rejects(node.body[-1]) and all(map(_reports, node.body[:-1])):
        answers = set(_answers(node.test, False))
    elif all(map(_reports, node.body)) and any(isinstance(part, ast.Expr) for part in node.body):
        return Guard(set(_answers(node.test, False)) == {True}, rejects=False)
    else:
        return None
    return Guard(True in answers, rejects=True) if answers in ({True}, {False}) else None


def _answers(test: ast.expr, wanted: bool) -> Iterator[bool | None]:
    """What each part of `test` must be for the whole to be `wanted`; None where there is a choice."""
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        yield from _answers(test.operand, not wanted)
    elif isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And) == wanted:
        for part in test.values:
            yield from _answers(part, wanted)
    else:
        yield None if any(_has_choice(node, wanted) for node in ast.walk(test)) else wanted


def _has_choice(node: ast.AST, wanted: bool) -> bool:
    if isinstance(node, ast.Compare):
        is_chain = len(node.ops) > 1 and not wanted
        return is_chain or any(isinstance(op, ast.In | ast.NotIn) for op in node.ops)
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
        return node.func.id in ("any" if wanted else "all", "max", "min", "sorted", "int", "sum")
    return isinstance(node, ast.BoolOp | ast.IfExp | ast.Not | ast.comprehension)


def _rejects(node: ast.stmt) -> bool:
    if not isinstance(node, ast.Raise):
        return False
    kind = getattr(builtins, _name(node.exc), ValueError)
    return isinstance(kind, type) and not issubclass(kind, MISTAKES)


def _reports(node: ast.stmt) -> bool:
    if isinstance(node, ast.Assert):  # of a type, as in Pyro's `warn_if_nan`
        return _name(node.test) == "isinstance"
    return isinstance(node, ast.Expr) and _name(node.value) in _REPORTS


def _name(node: ast.expr | None) -> str:
    node = node.func if isinstance(node, ast.Call) else node
    return getattr(node, "id", getattr(node, "attr", ""))


@lru_cache(1024)
def _may_catch(code: CodeType, line: int) -> bool:
    return any(isinstance(node, ast.Try) and bool(node.handlers) for node in _statements(code, line))


def _statements(code: CodeType, line: int) -> list[ast.stmt]:
    """Those that hold this line. Code with no source has none."""
    linecache.checkcache(code.co_filename)
    try:
        tree = ast.parse("".join(linecache.getlines(code.co_filename)))
    except SyntaxError:
        return []
    return [node for node in ast.walk(tree) if isinstance(node, ast.stmt) and _spans(node, line)]


def _spans(node: ast.expr | ast.stmt, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or node.lineno)
