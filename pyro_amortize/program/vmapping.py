"""What `torch.func.vmap` needs before it can run, and sample from, an unmodified model."""

import copy
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from pyro.distributions import AffineBeta
from torch import Tensor
from torch.distributions import ComposeTransform, Distribution, TransformedDistribution
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from pyro_amortize.internals import IS_ALL_TRUE, is_batched, set_batch_shape
from pyro_amortize.program.calls import map_tensors
from pyro_amortize.program.guards import guard_at
from pyro_amortize.program.simulated import batch_first
from pyro_amortize.program.stand_ins import ArrayStandIn, NumberStandIn, has_array_stand_ins, resolved

RANDOM_FILLS = {
    getattr(Tensor, name)
    for name in ("normal_", "uniform_", "exponential_", "cauchy_", "log_normal_", "geometric_", "bernoulli_")
}
FACTORIES = {
    torch.zeros,
    torch.ones,
    torch.empty,
    torch.full,
    torch.zeros_like,
    torch.ones_like,
    torch.empty_like,
}
CONVERSIONS = {torch.tensor, torch.as_tensor}
READS = {
    getattr(Tensor, name)
    for name in ("__bool__", "__int__", "__float__", "__array__", "item", "tolist", "numpy")
}
MAX_POISSON_RATE = 1e15  # beyond about 9e18 the sampler overflows into negative counts


def _clamp_(tensor: Tensor, min: Any = None, max: Any = None) -> Tensor:
    # clamp_ has no batching rule, so vmap would run it row by row.
    tensor = tensor if min is None else tensor.clamp_min_(min)
    return tensor if max is None else tensor.clamp_max_(max)


def _cholesky(matrix: Tensor, *, upper: bool = False) -> Tensor:
    factor, failure = torch.linalg.cholesky_ex(matrix, upper=upper)
    return torch.where(failure[..., None, None] == 0, factor, math.nan)


def _poisson(rate: Tensor) -> Tensor:
    valid = (rate >= 0) & (rate < MAX_POISSON_RATE)
    return torch.where(valid, torch.poisson(torch.where(valid, rate, 0)), math.nan)


def _bernoulli(probs: Tensor) -> Tensor:
    valid = (probs >= 0) & (probs <= 1)
    uniform = torch.rand(probs.shape, dtype=probs.dtype, device=probs.device)
    return torch.where(valid, (uniform < probs).to(probs.dtype), math.nan)


def _binomial(count: Tensor, probs: Tensor) -> Tensor:
    valid = (probs >= 0) & (probs <= 1) & (count >= 0)
    return torch.where(
        valid, torch.binomial(torch.where(valid, count, 0), torch.where(valid, probs, 0)), math.nan
    )


def _normal(mean: Any, std: Any = 1.0, size: Any = None) -> Tensor:
    mean, std = torch.broadcast_tensors(torch.as_tensor(mean), torch.as_tensor(std))
    noise = torch.randn(size or mean.shape, dtype=torch.result_type(mean + std, 1.0), device=mean.device)
    return torch.where(std >= 0, mean + std * noise, math.nan)


def _setitem(tensor: Tensor, index: Any, value: Any) -> Any:
    if isinstance(index, Tensor) and index.dtype == torch.bool and isinstance(value, int | float):
        return tensor.masked_fill_(index.reshape(index.shape + (1,) * (tensor.dim() - index.dim())), value)
    return Tensor.__setitem__(tensor, index, value)


# Where torch would raise for the whole batch, these give NaN in the one row that is at fault.
REPLACEMENTS: dict[Any, Callable[..., Tensor]] = {
    Tensor.clamp_: _clamp_,
    Tensor.__setitem__: _setitem,
    Tensor.data.__get__: Tensor.detach,  # type: ignore[attr-defined]
    torch.linalg.cholesky: _cholesky,
    functional.logsigmoid: lambda x: -functional.softplus(-x),  # its rule for vmap prints a warning
    torch.poisson: _poisson,
    torch.bernoulli: _bernoulli,
    torch.binomial: _binomial,
    torch.normal: _normal,
    IS_ALL_TRUE: torch.all,
}


def blank_like(output: Tensor) -> Tensor:
    """What a run that failed gives."""
    return torch.full(
        (), math.nan if output.is_floating_point() else 0, dtype=output.dtype, device=output.device
    ).expand(output.shape)


class BatchedOperations(TorchFunctionMode):
    """Redirects operations that fail under vmap. `zero` is a batched scalar zero.

    With `writable`, new tensors are batched too, so that the model can fill them in place.
    """

    def __init__(self, zero: Tensor, writable: bool) -> None:
        super().__init__()
        self.writable = writable
        self.zero = zero
        self.accepted: Tensor | None = None  # whether the model's own checks have all held
        self.has_read = False  # whether the model has tried to read a value from a batch

    def __exit__(self, kind: Any, *exception: Any) -> None:
        super().__exit__(kind, *exception)
        if self.has_read and kind is None:
            raise RuntimeError(
                "The model caught vmap's error, and so went another way than a plain run does."
            )

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if has_array_stand_ins():
            args, kwargs = map_tensors(resolved, (args, kwargs))
        if func is Tensor.__bool__ and args[0].numel() == 1 and (guard := guard_at(sys._getframe(1))):
            if guard.raises:
                holds = args[0].reshape(()).bool() == guard.passing
                self.accepted = holds if self.accepted is None else self.accepted & holds
            return guard.passing
        self.has_read |= func in READS and is_batched(args[0])
        if func in CONVERSIONS and args and isinstance(args[0], NumberStandIn):
            return args[0].as_tensor(*args[1:], **kwargs or {})
        if func in CONVERSIONS and args and isinstance(args[0], ArrayStandIn | Tensor):
            tensor = args[0].tensor if isinstance(args[0], ArrayStandIn) else args[0]
            is_new = func is torch.tensor
            return (tensor.detach().clone() if is_new else tensor).to(*args[1:], **kwargs or {})
        if func in RANDOM_FILLS and not is_batched(args[0]):
            # A caller that reads the unbatched original, not the result, gets NaN and is run another way.
            args = (args[0].fill_(math.nan) + self.zero.to(args[0].dtype), *args[1:])
        result = REPLACEMENTS.get(func, func)(*args, **(kwargs or {}))
        return result + self.zero.to(result.dtype) if self.writable and func in FACTORIES else result

    def guarded(self, output: Tensor) -> Tensor:
        """NaN, or false, where one of the model's own checks would have raised."""
        if self.accepted is None:
            return output
        return torch.where(self.accepted, output, blank_like(output))

    def draw(self, distribution: Any) -> Tensor:
        """One draw for each row of the batch."""
        had_read = self.has_read
        try:
            return distribution.sample()
        except RuntimeError:
            self.has_read = had_read
            if type(distribution).sample is TransformedDistribution.sample or isinstance(
                distribution, AffineBeta
            ):
                return ComposeTransform(distribution.transforms)(self.draw(distribution.base_dist))
            if not all(
                type(part).__module__.startswith(("torch.", "pyro.")) for part in _parts(distribution)
            ):
                raise
            tensors = [value for part in _parts(distribution) for value in _tensors(part).values()]
            return _DrawOutside.apply(distribution, self.zero, *tensors)


class LargestBatch(TorchFunctionMode):
    """Notes the size, for one row, of the largest batched tensor that is made."""

    elements = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and is_batched(result):
            self.elements = max(self.elements, result.numel())
        return result


class _DrawOutside(torch.autograd.Function):
    """Leaves vmap for samplers that it cannot run: Dirichlet, Multinomial, rejection loops."""

    @staticmethod
    def forward(distribution: Any, zero: Tensor, *tensors: Tensor) -> Tensor:
        raise RuntimeError("Only meaningful under vmap.")

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def vmap(
        info: Any, in_dims: Any, distribution: Any, zero: Tensor, *tensors: Tensor
    ) -> tuple[Tensor, int]:
        rows = iter(batch_first(tensors, in_dims[2:], info.batch_size))
        value = _with_leading_batch(distribution, rows, info.batch_size).sample()
        if value.shape != (info.batch_size, *distribution.batch_shape, *distribution.event_shape):
            raise RuntimeError(f"{type(distribution).__name__} cannot be batched.")
        return value, 0


def _tensors(distribution: Any) -> dict[str, Tensor]:
    return {name: value for name, value in vars(distribution).items() if isinstance(value, Tensor)}


def _parts(distribution: Any) -> Iterator[Any]:
    yield distribution
    for value in vars(distribution).values():
        if isinstance(value, Distribution):
            yield from _parts(value)


def _with_leading_batch(distribution: Any, tensors: Iterator[Tensor], size: int) -> Any:
    if getattr(distribution, "transforms", None):
        raise RuntimeError("A transform's parameters cannot be batched from outside.")
    widened = copy.copy(distribution)
    set_batch_shape(widened, torch.Size((size, *distribution.batch_shape)))
    vars(widened).update({name: next(tensors) for name in _tensors(distribution)})
    for name, value in vars(distribution).items():
        if isinstance(value, Distribution):
            vars(widened)[name] = _with_leading_batch(value, tensors, size)
    return widened
