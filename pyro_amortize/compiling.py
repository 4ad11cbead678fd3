"""torch.compile, checked against the plain function and given up at the first doubt."""

import logging
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

Function = Callable[..., Sequence[Tensor]]

logger = logging.getLogger(__name__)
compiles_draws = ContextVar("compiles_draws", default=False)


@contextmanager
def compiling_draws(wanted: bool) -> Iterator[None]:
    """Within this, flows compile their large batches of draws."""
    token = compiles_draws.set(wanted)
    try:
        yield
    finally:
        compiles_draws.reset(token)


class Compiled:
    """`function`, compiled when it is first called. Without a C++ compiler, `plain` is called instead.

    Args:
        agree: Whether the compiled outputs, which come first, are those of `plain`.
        options: For `torch.compile`.
    """

    def __init__(
        self,
        function: Function,
        plain: Function,
        agree: Callable[[Sequence[Tensor], Sequence[Tensor]], bool],
        **options: Any,
    ) -> None:
        self.function, self.plain, self.agree, self.options = function, plain, agree, options
        self.verified: set[Hashable] = set()
        self.has_failed = False
        self._compiled: Function | None = None

    def __call__(self, kind: Hashable, *inputs: Any) -> Sequence[Tensor]:
        """The first call of each `kind` is verified, since torch may make other code for it."""
        if not self.has_failed:
            try:
                self._compiled = self._compiled or torch.compile(
                    self.function, fullgraph=True, **self.options
                )
                found = self._compiled(*inputs)
                if kind not in self.verified and not self.agree(found, self.plain(*inputs)):
                    raise ValueError("The compiled code does not compute what the plain code does.")
                self.verified.add(kind)
                return found
            except Exception as error:
                logger.info("Not compiled: %r", error)
                self.has_failed = True
        return self.plain(*inputs)
