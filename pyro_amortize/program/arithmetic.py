"""The precision in which the model runs: as it is written, or in float64."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol, Self

import torch
from torch import Tensor
from torch.distributions.constraints import Constraint
from torch.overrides import TorchFunctionMode

from pyro_amortize.program import supports, tails
from pyro_amortize.program.calls import map_tensors, tensors_in

CASTS = {"to", "float", "type", "type_as", "tensor", "as_tensor", "asarray", "new_tensor"}
# These round to whole numbers, or draw, so a second result could differ by much more than rounding.
UNREPEATED = {
    *("floor", "ceil", "round", "trunc", "sign", "floor_divide", "floordiv", "rfloordiv", "unique", "histc"),
    *("rand", "randn", "rand_like", "randn_like", "normal", "uniform", "exponential", "cauchy", "log_normal"),
    *("geometric", "bernoulli", "poisson", "binomial", "standard_gamma", "sample_dirichlet", "dropout"),
}


class Arithmetic(Protocol):
    """One run of the model, and the scoring of its sites, take place inside it."""

    def __enter__(self) -> Any: ...

    def __exit__(self, *exception: Any) -> Any: ...

    def precise(self, tensor: Tensor) -> Tensor:
        """The most precise form of a tensor that was made inside."""

    def constrain(self, support: Constraint, z: Tensor, prior: Any, weight: Any) -> tuple[Tensor, Tensor]:
        """A latent's value and its log-Jacobian. The log density of its `prior` is multiplied by `weight`."""


class AsWritten:
    """Each tensor has the dtype that the model gives it."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        pass

    def precise(self, tensor: Tensor) -> Tensor:
        return tensor

    def constrain(self, support: Constraint, z: Tensor, prior: Any, weight: Any) -> tuple[Tensor, Tensor]:
        return supports.constrain(support, z)


class Float64(TorchFunctionMode):
    """Runs a model that was written for float32 in float64.

    Converting its tensors would make another model: `dose == 0.1` is false for a converted float32. So the
    model keeps its own float32 tensors, and what is computed from them alone is computed a second time, on
    float64 *shadows*. An operation that meets a float64 tensor, as every latent is, gets the shadows.
    """

    def __init__(self) -> None:
        super().__init__()
        self._depth = 0
        self._shadows: dict[int, tuple[Tensor, Tensor]] = {}  # by id; the tensor is kept so that the id stays

    def __enter__(self) -> Self:
        self._depth += 1  # entered twice, it would write to each shadow twice
        return super().__enter__() if self._depth == 1 else self

    def __exit__(self, *exception: Any) -> None:  # type: ignore[override]
        self._depth -= 1
        if not self._depth:
            super().__exit__(*exception)

    def precise(self, tensor: Tensor) -> Tensor:
        if tensor.dtype is not torch.float32:
            return tensor
        if id(tensor) not in self._shadows:
            self._shadows[id(tensor)] = tensor, tensor.double()
        return self._shadows[id(tensor)][1]

    def constrain(self, support: Constraint, z: Tensor, prior: Any, weight: Any) -> tuple[Tensor, Tensor]:
        return tails.constrain(support, z.double(), prior, weight)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        is_wide = any(tensor.dtype is torch.float64 for tensor in tensors_in((args, kwargs)))
        if _writes(name) and isinstance(args[0], Tensor) and args[0].dtype is torch.float32:
            return self._write(func, name, args, kwargs)
        if is_wide and name not in CASTS:
            return self._in_float64(func, args, kwargs)
        try:
            result = func(*args, **kwargs)
        except torch.linalg.LinAlgError:
            return self._in_float64(func, args, kwargs)
        made = list(tensors_in(result))
        if name.strip("_") in UNREPEATED or not any(tensor.is_floating_point() for tensor in made):
            return result
        operands = list(tensors_in((args, kwargs)))
        if not any(tensor.dtype is torch.float32 for tensor in (*made, *operands)):
            return result
        if operands and not any(tensor.is_floating_point() for tensor in operands):
            # As in `counts / 2`. A graph would not record that the default dtype was another.
            if any(tensor.dtype is torch.bool for tensor in operands):
                return result
            args, kwargs = map_tensors(Tensor.double, (args, kwargs))
        again = self._in_float64(Tensor.double if func is Tensor.float else func, args, kwargs)
        if all(tensor.dtype is torch.float64 for tensor in made):
            return again
        for tensor, shadow in zip(made, tensors_in(again), strict=False):
            if tensor.dtype is torch.float32 and (shadow.dtype, shadow.shape) == (
                torch.float64,
                tensor.shape,
            ):
                self._shadows[id(tensor)] = tensor, shadow
        return result

    def _write(self, func: Any, name: str, args: Any, kwargs: Any) -> Any:
        """Both the tensor and its shadow are written to, and with them their views."""
        shadow = self.precise(args[0])
        narrow, keywords = map_tensors(lambda x: x.float() if x.dtype is torch.float64 else x, (args, kwargs))
        result = func(*narrow, **keywords)
        if name.strip("_") not in UNREPEATED:
            self._in_float64(func, args, kwargs)
        elif result is args[0]:
            shadow.copy_(result)
        return result

    def _in_float64(self, func: Any, args: Any, kwargs: Any) -> Any:
        args, kwargs = map_tensors(self.precise, (args, kwargs))
        with _default_dtype(torch.float64):
            return func(*map(_widened, args), **{key: _widened(value) for key, value in kwargs.items()})


def _writes(name: str) -> bool:
    in_place = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__", "__ipow__")
    return name in in_place or (name.endswith("_") and not name.endswith("__"))


def _widened(value: Any) -> Any:
    return torch.float64 if value is torch.float32 else value


@contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)
