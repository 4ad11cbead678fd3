"""The package's own arithmetic on many points, such as a flow's, in machine code.

A function that is written for batches is recorded at one point of one data set, so it has one source for
torch and for machine code. Whether it is built depends only on the size of the call, so a seed gives the same
draws whatever ran before.
"""

import logging
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

from pyro_amortize.density.graph.algebra import Algebra
from pyro_amortize.density.graph.nodes import Level
from pyro_amortize.density.graph.recording import record
from pyro_amortize.density.native.kernel import NativeKernel

MIN_POINTS = 2**15  # in one call, from which a run's calls repay the build
MAX_KEPT = 32

_is_allowed: ContextVar[bool] = ContextVar("is_allowed", default=False)
_kept: dict[Hashable, NativeKernel | None] = {}  # the least recently used come first

logger = logging.getLogger(__name__)


@contextmanager
def machine_code(is_allowed: bool) -> Iterator[None]:
    """Within it, `per_point` may build."""
    token = _is_allowed.set(is_allowed)
    try:
        yield
    finally:
        _is_allowed.reset(token)


def per_point(
    key: Hashable,
    function: Callable[..., Sequence[Tensor]],
    z: Tensor,
    data: Sequence[Tensor],
    shared: Sequence[Tensor] = (),
) -> list[Tensor] | None:
    """`function(z, *data, *shared)`, or None where torch should run it.

    Args:
        key: With the shapes of the arguments, it must decide all that the function does.
        function: It gives tensors (B, n, ...), treats every point apart, and reads no value in Python.
        z: (B, n, k).
        data: With a row for each data set.
    """
    if not _is_allowed.get() or torch.is_grad_enabled() or not z.is_cpu or z[..., 0].numel() < MIN_POINTS:
        return None
    inputs = [*data, *(x[None] for x in shared)]
    key = key, z.shape[2], z.dtype, len(data), *((x.shape[1:], x.dtype) for x in inputs)
    _kept[key] = kernel = _kept.pop(key) if key in _kept else _built(function, z, inputs, len(data))
    if len(_kept) > MAX_KEPT:
        del _kept[next(iter(_kept))]
    try:
        return kernel.prepare(len(z), inputs)(z) if kernel else None
    except (RuntimeError, IndexError):  # of a model's part in it, which torch's run will deal with
        return None


def _built(
    function: Callable[..., Sequence[Tensor]], z: Tensor, inputs: list[Tensor], num_data: int
) -> NativeKernel | None:
    """It must give what torch gives at another point, of another data set."""

    def at_point(z: Tensor, *rest: Tensor) -> list[Tensor]:
        return [
            x[0, 0] for x in function(z[None, None], *(x[None] for x in rest[:num_data]), *rest[num_data:])
        ]

    levels = [Level.POINT, *[Level.DATA] * num_data, *[Level.SHARED] * (len(inputs) - num_data)]
    try:
        kernel = NativeKernel(record(at_point, [z[0, 0], *(x[0] for x in inputs)], levels, Algebra(False)))
        found = kernel.prepare(1, [x[-1:] for x in inputs])(z[-1:, -1:])
        pairs = zip(found, at_point(z[-1, -1], *(x[-1] for x in inputs)), strict=True)
        if not all(own[0, 0].allclose(plain.to(own), 1e-2, 1e-2, equal_nan=True) for own, plain in pairs):
            raise ValueError("Its machine code does not compute what it does.")
    except Exception:
        logger.info("A function of points is left to torch.", exc_info=True)
        return None
    return None if kernel.handovers else kernel
