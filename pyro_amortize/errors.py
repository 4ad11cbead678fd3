"""What the package raises and warns, and which of a model's own exceptions are mistakes in its code."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

MISTAKES = (
    *(LookupError, NameError, AttributeError, TypeError, ImportError, NotImplementedError, SyntaxError),
    *(MemoryError, RecursionError, StopIteration, FileNotFoundError, PermissionError, ConnectionError),
)
# torch and NumPy report mistakes of shape and type with the same classes as numerical failures.
_MISMATCH = re.compile(
    "must match|mismatch|broadcast|invalid for input|cannot be multiplied|cannot reshape|inconsistent tensor|"
    "dimension|out of bounds|dtype|scalar type|ambiguous|converted to (Python )?scalar|to unpack|"
    "allocate memory|invalid literal|convert string|not in list|same device|does not require grad",
    re.IGNORECASE,
)


class UnsupportedModelError(ValueError):
    """The model uses a construct that cannot be handled. The message names the site and a remedy."""


class DataError(ValueError):
    """The data cannot be used. The message names the site or argument, and a remedy."""


class PosteriorWarning(UserWarning):
    """A posterior failed its checks. Its draws are still returned, and should not be trusted."""


def is_invalid_draw(error: BaseException) -> bool:
    """Whether the model rejected these values, as a failed solver or assertion does, and has no bug."""
    if isinstance(error, (*MISTAKES, UnsupportedModelError, DataError, Warning)):
        return False
    return not (isinstance(error, RuntimeError | ValueError) and _MISMATCH.search(str(error)))


@contextmanager
def unless_invalid() -> Iterator[None]:
    """Leave the block quietly if the model rejects its values. A mistake in its code is raised."""
    try:
        yield
    except Exception as error:
        if not is_invalid_draw(error):
            raise
