"""Progress bars, which appear once a wait has lasted two seconds."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from tqdm.auto import tqdm

_silent: ContextVar[bool] = ContextVar("silent", default=False)


def progress_bar(description: str, total: float | None = None, delay: float = 2.0) -> tqdm:
    """A bar to use in a `with` block, with `update(amount)`. With no `total` it shows only the time."""
    layout = (
        "{desc}: {percentage:3.0f}%|{bar}| {elapsed}, {remaining} left{postfix}"
        if total
        else "{desc}: {elapsed}{postfix}"
    )
    options = {"delay": delay, "mininterval": 0.1 if total else 1.0, "leave": False}
    return tqdm(desc=description, total=total, bar_format=layout, disable=_silent.get(), **options)


@contextmanager
def silenced(silent: bool = True) -> Iterator[None]:
    """Hide the bars that this thread opens inside the block. An outer silence stays in force."""
    token = _silent.set(silent or _silent.get())
    try:
        yield
    finally:
        _silent.reset(token)
