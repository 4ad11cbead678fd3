"""What the package raises and warns, and what an exception of the model's means.

There are three kinds. A *mistake* in its code is raised at once. A *rejection* makes the density zero. Any
other exception is a numerical *failure*, which leaves the density unknown.
"""

import dis
import sysconfig
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

MISTAKES = (
    *(LookupError, NameError, AttributeError, TypeError, ImportError, NotImplementedError, SyntaxError),
    *(MemoryError, RecursionError, StopIteration, FileNotFoundError, PermissionError, ConnectionError),
)
FAILURES = (RuntimeError, ArithmeticError, OSError)  # also where the model raises them itself
FRAMEWORKS = ("torch", "pyro", "pyro_amortize")
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


class UnsupportedModelError(ValueError):
    """The model uses a construct that cannot be handled. The message names the site and a remedy."""


class DataError(ValueError):
    """The data cannot be used. The message names the site or argument, and a remedy."""


class PosteriorWarning(UserWarning):
    """A posterior failed its checks. Its draws are still returned, and should not be trusted."""


def is_invalid_draw(error: BaseException) -> bool:
    """Whether this is a rejection or a failure, so that the model may well run on other values."""
    return not isinstance(error, (*MISTAKES, UnsupportedModelError, DataError, Warning))


def is_rejection(error: BaseException) -> bool:
    """Whether the model's own `assert` or `raise`, or a distribution's validation, refused these values.

    The same types mean a failure where a library raises them, as a root finder does a `ValueError`.
    """
    last = error.__traceback__
    if last is None or isinstance(error, FAILURES) or not is_invalid_draw(error):
        return False
    while last.tb_next:
        last = last.tb_next
    frame = last.tb_frame
    if dis.opname[frame.f_code.co_code[last.tb_lasti]] != "RAISE_VARARGS":  # it came out of compiled code
        return False
    packages = (package_of(caller) for caller, _ in traceback.walk_tb(error.__traceback__))
    own = next((package for package in packages if package not in (*FRAMEWORKS, "contextlib")), None)
    is_installed = frame.f_code.co_filename.startswith(_INSTALLED)
    return is_validation(frame) or not is_installed or package_of(frame) == own


def is_validation(frame: FrameType) -> bool:
    """Whether torch is checking a distribution's parameters, or a value against its support."""
    return frame.f_globals.get("__name__") == "torch.distributions.distribution"


def package_of(frame: FrameType) -> str:
    """The top-level package whose code this frame runs."""
    return frame.f_globals.get("__name__", "").partition(".")[0]


def describe(error: BaseException) -> str:
    """Its type, and the first line of its text."""
    return f"{type(error).__name__}: {str(error).strip()}".splitlines()[0].rstrip(":. ")


def warn_of_crash(error: BaseException, memo: dict[Any, Any]) -> None:
    """Show, once for each `memo`, an error that drops a simulation and may be a mistake of shapes."""
    if not (is_rejection(error) or isinstance(error, ArithmeticError) or "crash" in memo):
        memo["crash"] = True
        warnings.warn(f"A simulation raised {describe(error)}. Those that do are dropped.", stacklevel=2)


@contextmanager
def unless_invalid() -> Iterator[None]:
    """Leave the block quietly if the model cannot run on its values. A mistake in its code is raised."""
    try:
        yield
    except Exception as error:
        if not is_invalid_draw(error):
            raise
