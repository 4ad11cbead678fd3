"""Stand-ins for NumPy, pandas and scalar arguments, which cannot hold a batch under vmap.

They allow only what leads straight to a tensor. Any other use raises, and the model then runs once for each
data set.
"""

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any, NoReturn, Self
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from pyro_amortize.internals import is_batched

BATCHED_NUMBERS = (int, float, np.int64, np.float64)
_DTYPES = {"b": torch.bool, "i": torch.int64, "f": torch.float64}
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")


_BY_ADDRESS: "WeakValueDictionary[int, ArrayStandIn]" = WeakValueDictionary()


class ArrayStandIn(np.ndarray):
    """A batched tensor in the place of a NumPy array, a list or a Series.

    It is an array only so that `torch.from_numpy` takes it, which no function mode can see. Its memory is one
    meaningless value, by whose address `resolved` knows the tensor that results.
    """

    tensor: Tensor
    __array_ufunc__ = None  # type: ignore[assignment]

    def __new__(cls, tensor: Tensor) -> Self:
        dtype = np.dtype(str(tensor.dtype).removeprefix("torch."))
        memory = np.full(1, np.iinfo(dtype).max if dtype.kind in "iu" else np.nan, dtype)
        stand_in = super().__new__(cls, tensor.shape, dtype, memory, strides=[0] * tensor.dim())
        stand_in.tensor, _BY_ADDRESS[memory.ctypes.data] = tensor, stand_in
        return stand_in

    def __getattribute__(self, name: str) -> Any:
        if not name.startswith("__") and name not in ("tensor", "shape", "values", "to_numpy", "astype"):
            raise AttributeError(f"A stand-in has no {name}.")
        return super().__getattribute__(name)

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("A stand-in has no values to read.")

    __getitem__ = __setitem__ = __iter__ = __contains__ = __eq__ = __ne__ = __array_function__ = _refuse
    __bool__ = __int__ = __float__ = __index__ = __copy__ = __deepcopy__ = _refuse

    @property
    def values(self) -> "ArrayStandIn":
        return self

    def to_numpy(self, dtype: Any = None) -> "ArrayStandIn":
        return self if dtype is None else self.astype(dtype)

    def astype(self, dtype: Any) -> "ArrayStandIn":  # type: ignore[override]
        return ArrayStandIn(self.tensor.to(torch.as_tensor(np.zeros(0, dtype)).dtype))


def has_array_stand_ins() -> bool:
    """Whether any is in use, so that a tensor may need to be `resolved`."""
    return bool(_BY_ADDRESS)


def resolved(tensor: Tensor) -> Tensor:
    """The batch, if `torch.from_numpy` made this tensor of a stand-in. Otherwise the tensor itself."""
    if is_batched(tensor) or tensor.layout is not torch.strided or any(tensor.stride()):
        return tensor
    stand_in = _BY_ADDRESS.get(tensor.data_ptr())
    return tensor if stand_in is None else stand_in.tensor


class FrameStandIn:
    """Columns in the place of a DataFrame."""

    def __init__(self, columns: dict[Any, Any]) -> None:
        self._columns = columns

    def __len__(self) -> int:
        return len(next(iter(self._columns.values())))

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, list):
            return self._columns[key]
        columns = [self._columns[name] for name in key]
        tensors = [c.tensor if isinstance(c, ArrayStandIn) else torch.tensor(c.to_numpy()) for c in columns]
        dtype = reduce(torch.promote_types, (tensor.dtype for tensor in tensors))
        return ArrayStandIn(torch.stack([tensor.to(dtype) for tensor in tensors], -1))

    def __getattr__(self, name: str) -> Any:
        if name not in self._columns:
            raise AttributeError(name)
        return self._columns[name]


class NumberStandIn:
    """Holds a number of type `kind` for each data set. What it cannot do in a batch raises.

    It has the arithmetic of Python's or NumPy's own numbers. A plain tensor would compute something else:
    `True + True` would be true, and float32 would take the seconds from a timestamp.
    """

    __array_ufunc__ = None  # so that NumPy's scalars leave an operation to it

    def __init__(self, tensor: Tensor, kind: type) -> None:
        self.kind = kind
        self.tensor = tensor.to(_dtype(kind))

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # type: ignore[override]
        """`isinstance(x, float)` must take the plain model's branch."""
        return self.kind

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """A number takes the dtype of the real tensor that it meets."""
        flat = [part for arg in args for part in (arg if type(arg) in (list, tuple) else [arg])]
        real = next((x.dtype for x in flat if isinstance(x, Tensor) and x.is_floating_point()), None)
        if real is None and func is torch.broadcast_tensors:  # of a distribution's parameters
            real = torch.get_default_dtype()

        def converted(value: Any) -> Any:
            if type(value) in (list, tuple):
                return type(value)(map(converted, value))
            if type(value) is not NumberStandIn:
                return value
            is_real = value.tensor.is_floating_point()
            return value.tensor.to(real or (torch.get_default_dtype() if is_real else value.tensor.dtype))

        return func(*converted(args), **{key: converted(value) for key, value in (kwargs or {}).items()})

    def as_tensor(self, dtype: torch.dtype | None = None, device: Any = None) -> Tensor:
        """What `torch.tensor` makes of such a number."""
        return self.tensor.to(device, dtype or torch.tensor(self.kind(0)).dtype, copy=True)

    def __bool__(self) -> bool:
        return bool(self.tensor)

    def __float__(self) -> float:
        return float(self.tensor)

    def __int__(self) -> int:
        return int(self.tensor)

    def __hash__(self) -> int:
        return hash(self.tensor.item())

    def __repr__(self) -> str:
        return repr(self.kind(self.tensor.item()))

    def __neg__(self) -> Any:
        return 0 - self  # type: ignore[operator]

    def __abs__(self) -> "NumberStandIn":
        return NumberStandIn(self.tensor.abs(), type(abs(self.kind(1))))


def _dtype(kind: type) -> torch.dtype:
    return _DTYPES[np.dtype(kind).kind]


def _method(operation: Callable[[Any, Any], Any], is_reflected: bool) -> Callable[[NumberStandIn, Any], Any]:
    def method(self: NumberStandIn, other: Any) -> Any:
        pair = (other, self) if is_reflected else (self, other)
        if isinstance(other, Tensor):
            return NumberStandIn.__torch_function__(operation, (), pair)
        if other.__class__ not in (bool, np.bool_, *BATCHED_NUMBERS):
            if other is None or isinstance(other, str):
                return NotImplemented
            raise TypeError(f"A batch of numbers cannot meet a {type(other).__name__}.")
        # The same operation on single numbers says what type comes out.
        kind = type(operation(*(x.kind(1) if type(x) is NumberStandIn else x for x in pair)))
        if operation is operator.pow and type(pair[1]) is NumberStandIn and not issubclass(kind, float):
            raise TypeError("The type of a whole number's power depends on the exponent's sign.")
        first, second = (
            x.tensor if type(x) is NumberStandIn else torch.tensor(x, dtype=_dtype(type(x))) for x in pair
        )
        dtype = torch.promote_types(torch.promote_types(first.dtype, second.dtype), _dtype(kind))
        return NumberStandIn(operation(first.to(dtype), second.to(dtype)), kind)

    return method


for _name in (*_COMPARISONS, *_ARITHMETIC):
    setattr(NumberStandIn, f"__{_name}__", _method(getattr(operator, f"__{_name}__"), is_reflected=False))
for _name in _ARITHMETIC:
    setattr(NumberStandIn, f"__r{_name}__", _method(getattr(operator, f"__{_name}__"), is_reflected=True))
