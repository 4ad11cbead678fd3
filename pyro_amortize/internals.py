"""The private names of torch and Pyro that the package uses, and the lock on their global state."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import pyro
import pyro.ops.special
import torch
from pyro.poutine import runtime
from pyro.poutine.subsample_messenger import SubsampleMessenger
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

_CALLERS, _WORKERS = threading.RLock(), threading.RLock()
_thread = threading.local()
_subsample = SubsampleMessenger._subsample
foreach_copy_, foreach_lerp_, foreach_norm = torch._foreach_copy_, torch._foreach_lerp_, torch._foreach_norm
SOFTMAXES = {torch.ops.aten._softmax.default, torch.ops.aten._log_softmax.default}
TO_COPY = torch.ops.aten._to_copy.default
SOFTMAX_BACKWARD, INDEX_PUT = (
    torch.ops.aten._softmax_backward_data.__name__,
    torch.ops.aten._index_put_impl_.__name__,
)
standard_gamma = torch._standard_gamma  # the public Gamma takes no generator
IS_ALL_TRUE = torch._is_all_true  # what a distribution's validation calls


@contextmanager
def exclusive() -> Iterator[None]:
    """Make threads take turns, since Pyro's handlers and the random state are global.

    It is re-entrant, and also serves as a decorator: `@exclusive()`.
    """
    with getattr(_thread, "lock", _CALLERS):
        yield


@contextmanager
def as_worker() -> Iterator[None]:
    """Take turns with other workers only: the thread that waits for them may hold `exclusive`."""
    before, _thread.lock = getattr(_thread, "lock", _CALLERS), _WORKERS
    try:
        with _WORKERS:
            yield
    finally:
        _thread.lock = before


@contextmanager
def patched(owner: Any, name: str, replacement: Any) -> Iterator[None]:
    """Replace an attribute inside the block."""
    original = vars(owner)[name]
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        setattr(owner, name, original)


def validation(is_on: bool) -> AbstractContextManager[None]:
    """Whether distributions check their parameters and values inside the block."""
    return patched(torch.distributions.Distribution, "_validate_args", is_on)


@contextmanager
def fresh_pyro() -> Iterator[None]:
    """Pyro with no outer handlers or plates, no validation and no subsampling, and with a log for vmap."""
    with ExitStack() as stack:
        stack.enter_context(validation(False))
        stack.enter_context(pyro.validation_enabled(False))
        stack.enter_context(pyro.poutine.block())
        stack.enter_context(patched(runtime._DIM_ALLOCATOR, "_stack", []))
        for name, value in list(vars(runtime._ENUM_ALLOCATOR).items()):
            stack.callback(setattr, runtime._ENUM_ALLOCATOR, name, value)
        stack.enter_context(patched(SubsampleMessenger, "_subsample", staticmethod(_whole_plate)))
        stack.enter_context(patched(pyro.ops.special, "_SafeLog", _SafeLog))
        yield


def _whole_plate(name: str, size: Any, subsample_size: Any, subsample: Any, *rest: Any) -> Any:
    # The posterior is that of all the data. A handler cannot say so: a plate checks its own subsample size.
    return _subsample(name, size, None, subsample, *rest)


class _SafeLog:
    """Pyro's own, which its HMMs and enumeration use, is an autograd function that vmap refuses."""

    @staticmethod
    def apply(x: Tensor) -> Tensor:
        return torch.where(x == 0, -torch.inf, x.clamp_min(torch.finfo(x.dtype).tiny).log())


def is_batched(tensor: Tensor) -> bool:
    """Whether vmap holds a batch in this tensor."""
    return torch._C._functorch.is_batchedtensor(tensor)


def count_writes(tensor: Tensor) -> int:
    """How often it has been changed in place, as by an optimiser or by loading a file."""
    return tensor._version


def mask_of(distribution: Any) -> Any:
    """The mask of a `MaskedDistribution`."""
    return distribution._mask


def enumerated_ids(site: Any) -> dict[int, int]:
    """For each enumerated dimension of a traced site, Pyro's number for the variable that it stands for."""
    return (site["infer"] or {}).get("_dim_to_id", {})


def is_deterministic(message: Any) -> bool:
    """Whether `pyro.deterministic` made this site."""
    return bool(message["infer"].get("_deterministic"))


def is_view_of(view: Tensor, tensor: Any) -> bool:
    return view is tensor or view._base is tensor


def set_batch_shape(distribution: Any, shape: torch.Size) -> None:
    distribution._batch_shape = shape


def mcmc_record(mcmc: Any) -> tuple[tuple[Any, ...], dict[str, Any], list[list[int]]] | None:
    """The arguments of an `MCMC`'s last run and each chain's divergent draws, or None before any run."""
    if mcmc._samples is None:
        return None
    return mcmc._args, mcmc._kwargs, [(chain or {}).get("divergences", []) for chain in mcmc._diagnostics]


class EagerDispatchMode(TorchDispatchMode):
    """Sees each of torch's primitive operations, without the seconds that importing its compiler takes."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def outside_dispatch_modes() -> Any:
    """A context in which no `EagerDispatchMode` that is now active sees anything."""
    return _disable_current_modes()


def schema(operation: Any) -> Any:
    """The signature of one of torch's primitive operations."""
    return operation._schema
