"""A plain function as a Pyro distribution that can be sampled, and has no density."""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
import torch
from pyro.distributions import TorchDistribution, constraints
from torch import Tensor

from pyro_amortize.errors import DataError, describe, is_invalid_draw, unless_invalid, warn_of_crash
from pyro_amortize.program.reach import MAX_VALUES, Reach, changed_paths, leaves
from pyro_amortize.program.stand_ins import ArrayStandIn

RAGGED = "If the number of rows varies by chance, use no plate, and pass max_events=."

_simulations: ContextVar[defaultdict[Any, float] | None] = ContextVar("simulations", default=None)


class Simulated(TorchDistribution):
    """A distribution that is known only through a simulator, for `pyro.sample(name, ..., obs=y)`.

    The elements of the enclosing plates are simulated independently. A parameter's leading dimensions that
    run along those plates are split among the elements, and its other dimensions are passed whole.

    Args:
        fn: `fn(rng, *params)` gets a seeded `numpy.random.Generator` and the NumPy values of one element. It
            returns a number, an array, or a tuple such as `(choice, time)`, which becomes the last dimension.
            A simulation is dropped if `fn` returns NaN or raises a numerical error.
        *params: Tensors and arrays. Anything else, such as a Python number, reaches `fn` as it is.
        batched: If true, `fn` gets many elements at once, along the first dimension of every array.
        max_events: For a function outside any plate whose number of rows varies: the most that a data set
            may have. By default it is found from a few simulations. Longer simulations are dropped.

    >>> def trial(rng, drift):
    ...     return rng.random() < 0.5, rng.wald(1 / drift, 1.0)
    >>> Simulated(trial, torch.tensor(2.0)).expand([5]).sample().shape
    torch.Size([5, 2])
    """

    arg_constraints = {}  # noqa: RUF012
    support = constraints.real
    can_simulate, has_gaps = True, False  # a site of stored simulations may differ

    def __init__(
        self, fn: Callable[..., Any], *params: Any, batched: bool = False, max_events: int | None = None
    ) -> None:
        if not callable(fn):
            raise TypeError(f"Simulated takes a function fn(rng, *params) first, not {type(fn).__name__}.")
        if max_events is not None and (batched or not isinstance(max_events, Integral) or max_events < 1):
            raise ValueError(
                f"max_events takes a positive integer, and no batched=True; it is {max_events!r}."
            )
        self.fn, self.batched, self.max_events = fn, batched, max_events
        self.present: Tensor | None = None  # from `mask`
        self.masked_event_dims = 0  # the dimensions of one simulation that the site's mask runs along
        self._is_ragged = False
        given = [param.tensor if isinstance(param, ArrayStandIn) else param for param in params]
        self.params = [
            torch.tensor(np.asarray(p)) if isinstance(p, np.ndarray | pd.Series) else p for p in given
        ]
        self._elements = torch.Size()
        self._kept: list[int] | None = None  # how many of each tensor's dimensions belong to one element
        self._returned: torch.Size | None = None
        self._memo: dict[Any, Any] = {}
        super().__init__(validate_args=False)

    @classmethod
    def each(cls, fn: Callable[..., Any], params: list[Tensor], batched: bool) -> Tensor:
        """One simulation for each row of the parameters, which reaches `fn` whole."""
        return cls(fn, *params, batched=batched)._draw(params[0].shape[:1], params)

    def __repr__(self) -> str:
        return f"Simulated({getattr(self.fn, '__name__', self.fn)})"

    @property
    def batch_shape(self) -> torch.Size:
        return self._elements

    @property
    def event_shape(self) -> torch.Size:
        if self._returned is None:
            self.settle(None, {})
        return torch.Size(self._returned or ())

    @property
    def event_dim(self) -> int:
        """Pyro's `obs_mask` takes a mask to run along all the other dimensions."""
        return len(self.event_shape) - self.masked_event_dims

    def mask(self, mask: Any) -> Any:
        """Unlike Pyro's own, it may also mark gaps within one simulation."""
        if isinstance(mask, bool):
            return super().mask(mask)
        masked, mask = copy.copy(self), torch.as_tensor(mask).bool()
        masked.present = mask if self.present is None else self.present & mask
        return masked

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> "Simulated":
        expanded = copy.copy(self)
        expanded._elements = torch.Size(batch_shape)
        return expanded

    def to_event(self, reinterpreted_batch_ndims: int | None = None) -> Any:
        shape = self._elements or np.broadcast_shapes(*(tensor.shape for tensor in self._tensors))
        return TorchDistribution.to_event(self.expand(shape), reinterpreted_batch_ndims)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        if self._returned is None and not self._elements:
            self.settle(None, {})
        shape = torch.Size((*sample_shape, *self._elements))
        value = self._draw(shape, self._split(shape))
        if self._returned not in (None, value.shape[len(shape) :]):
            raise self._mismatch(value.shape[len(shape) :], (*self._elements, *self.event_shape))
        self._returned = value.shape[len(shape) :]
        return value

    def log_prob(self, value: Tensor) -> Tensor:
        raise NotImplementedError(f"{self} has no density. Fit the model with pa.Amortized.")

    def settle(
        self, data: torch.Size | None, memos: dict[Any, dict[str, Any]], dims: Sequence[int] = ()
    ) -> None:
        """Fix the shapes, given those of the `data`.

        That may take a trial simulation, unless the site's `dims` are known, or `memos` has its shapes.
        """
        described = (p.shape if isinstance(p, Tensor) else int(type(p) is int and p) for p in self._numeric)
        self._memo = memo = memos.setdefault((data, self._elements, *described), {})
        if self._returned is None:
            if data is not None and not self._elements and len(dims) == 1 + len(self._tensors):
                memo["shapes"] = data[: dims[0]], list(dims[1:]), data[dims[0] :]
            if "shapes" not in memo:
                memo["shapes"] = self._find_shapes(data)
            self._elements, self._kept, self._returned = memo["shapes"]

    def pad_to(self, shape: Sequence[int]) -> None:
        """Let the function return any number of rows, which NaN then fills up to this shape."""
        self._is_ragged, self._returned = True, torch.Size(shape)
        self._kept = [tensor.dim() for tensor in self._tensors]

    @property
    def dims(self) -> list[int]:
        """How many dimensions run over elements, then how many of each tensor's one element gets."""
        return [len(self._elements), *self._kept_dims(self._elements)]

    def once(self) -> Tensor:
        """What the function returns for the whole parameters, in whatever shape."""
        return self._draw((), [tensor.detach() for tensor in self._tensors])

    def signature(self) -> Tensor:
        """A value for each element that follows its parameters."""
        shape = self._elements
        parts = [fold(part, len(shape)) for part in self._split(shape)]
        numbers = [float(p) for p in self._numeric if not isinstance(p, Tensor)]
        total = sum((index + 1) ** 0.5 * part for index, part in enumerate([*parts, *numbers]))
        return total + torch.zeros(shape, dtype=torch.float64)

    def closure_signature(self) -> Tensor | float:
        """A number that follows whatever else the function reads: one simulation, with all else fixed."""
        fixed = self._memo.setdefault("parameters", self._first(self._elements))
        roots = {"fn": self.fn, "params": [p for p in self.params if not isinstance(p, Tensor)]}

        def simulated() -> Tensor | float:
            with unless_invalid():
                return fold(self._simulate(0, [part[None] for part in fixed]).nan_to_num(0, 0, 0), 0)
            return 0.0

        if (
            "volatile" not in self._memo
        ):  # it is simulated twice at first, to show noise that no seed controls
            before, total = leaves(roots), simulated()
            is_readable = len(before) < MAX_VALUES
            self._memo["volatile"] = changed_paths(before, leaves(roots)) if is_readable else None
            return total
        if self._memo["volatile"] is None or (state := Reach.of(roots, self._memo["volatile"])).rest is None:
            return simulated()
        if state not in self._memo:
            self._memo[state] = simulated()
        return self._memo[state]

    @property
    def _numeric(self) -> list[Any]:
        return [param for param in self.params if isinstance(param, Tensor | int | float | np.number)]

    @property
    def _tensors(self) -> list[Tensor]:
        return [param for param in self.params if isinstance(param, Tensor)]

    def _find_shapes(self, data: torch.Size | None) -> tuple[torch.Size, list[int], torch.Size]:
        plates = self._elements
        if plates and data is not None and data[: len(plates)] == plates:
            return plates, self._kept_dims(plates), data[len(plates) :]
        if not plates and any(tensor.dim() for tensor in self._tensors):
            with suppress(Exception):  # with no plate, the function may want either numbers or whole arrays
                return self._try(np.broadcast_shapes(*(tensor.shape for tensor in self._tensors)), data)
        return self._try(plates, data)

    def _try(self, shape: Sequence[int], data: torch.Size | None) -> tuple[torch.Size, list[int], torch.Size]:
        shape = torch.Size(shape)
        returned = self._draw((), self._first(shape)).shape
        if data is None:
            return shape, self._kept_dims(shape), returned
        count = len(data) - len(returned)
        if count < len(shape) or data[count - len(shape) :] != shape + returned:
            raise self._mismatch(returned, data)
        return data[:count], self._kept_dims(shape), returned

    def _mismatch(self, returned: Sequence[int], data: Sequence[int]) -> DataError:
        return DataError(
            f"{self} returns shape {tuple(returned)} for one element, in plates of shape "
            f"{tuple(self._elements)}, but the data have shape {tuple(data)}. Put a plate round the "
            "independent elements, and stack several values of one element along the last dimension. "
            + RAGGED
        )

    def _kept_dims(self, shape: torch.Size) -> list[int]:
        def fits(lead: torch.Size) -> bool:
            return len(lead) <= len(shape) and all(
                own in (1, size) for own, size in zip(lead[::-1], shape[::-1], strict=False)
            )

        return self._kept or [
            next(kept for kept in range(t.dim() + 1) if fits(t.shape[: t.dim() - kept]))
            for t in self._tensors
        ]

    def _split(self, shape: torch.Size) -> list[Tensor]:
        """Each tensor as (*shape, *what one element gets)."""
        pairs = zip(self._tensors, self._kept_dims(self._elements), strict=True)
        return [tensor.detach().expand(shape + tensor.shape[tensor.dim() - kept :]) for tensor, kept in pairs]

    def _first(self, shape: torch.Size) -> list[Tensor]:
        return [part[(0,) * len(shape)] for part in self.expand(shape)._split(shape)]

    def _draw(self, shape: Sequence[int], parts: list[Tensor]) -> Tensor:
        return _OutsideVmap.apply(self, torch.randint(2**62, ()).expand(shape), *parts)

    def _simulate(self, seed: int, parts: list[Tensor], count: int = 1) -> Tensor:
        """One simulation for each of the `count` rows of `parts`."""
        if (counts := _simulations.get()) is not None:
            counts[getattr(self.fn, "__code__", None)] += count / self._elements.numel()
        rng = np.random.default_rng(seed)
        arrays = iter((part.double() if part.is_floating_point() else part).cpu().numpy() for part in parts)
        columns = [(True, next(arrays).copy()) if isinstance(p, Tensor) else (False, p) for p in self.params]
        if self.batched:
            values = _stacked(self.fn(rng, *(column for _, column in columns)), 1)
            if values.shape[:1] != (count,):
                raise DataError(
                    f"{self} has batched=True and got {count} elements, but returned shape {values.shape}. "
                    "Return one row for each element."
                )
        else:
            rows = ([column[row] if varies else column for varies, column in columns] for row in range(count))
            values = self._one_by_one(rng, rows)
        return torch.as_tensor(values)

    def _one_by_one(self, rng: np.random.Generator, rows: Any) -> np.ndarray:
        results: list[np.ndarray | None] = []
        for row in rows:
            try:
                results.append(self._padded(_stacked(self.fn(rng, *row), 0)))
            except Exception as error:
                if not is_invalid_draw(error):
                    raise
                failure, self._memo["failure"] = error, f"raised {describe(error)}"
                results.append(None)
        # A bare NaN marks a failure, whatever the shape of a success.
        shapes = {value.shape for value in results if value is not None and not np.isnan(value).all()}
        if len(shapes) > 1:
            raise DataError(
                f"{self} returns the shapes {sorted(shapes)}. Return one shape every time. {RAGGED}"
            )
        if all(value is None for value in results):
            raise failure
        if any(value is None for value in results):
            warn_of_crash(failure, self._memo)
        shape = shapes.pop() if shapes else tuple(self._returned or ())
        blank = np.full(shape, np.inf if self._is_ragged else np.nan)
        return np.stack([blank if value is None or value.shape != shape else value for value in results])

    def _padded(self, rows: np.ndarray) -> np.ndarray:
        """Where NaN stands for the padding, a failure is infinite."""
        if not self._is_ragged:
            return rows
        padded = np.full(self.event_shape, np.nan)
        if np.isnan(rows).any() or not rows.ndim:
            return np.full_like(padded, np.inf)
        if len(rows) > len(padded):
            self._memo["failure"] = f"returned over {len(padded):,} rows, which max_events= can raise"
            return np.full_like(padded, np.inf)
        if rows.size and rows.shape[1:] != padded.shape[1:]:
            raise DataError(f"{self} returns rows of the shapes {rows.shape[1:]} and {padded.shape[1:]}.")
        padded[: len(rows)] = rows.reshape(-1, *padded.shape[1:])
        return padded


class _OutsideVmap(torch.autograd.Function):
    """Hands a whole batch to NumPy, so that the rest of the model stays under vmap."""

    @staticmethod
    def forward(site: Simulated, seeds: Tensor, *parts: Tensor) -> Tensor:
        rows = [part.reshape(seeds.numel(), *part.shape[seeds.dim() :]) for part in parts]
        values = site._simulate(int(seeds.flatten()[0]), rows, seeds.numel())
        is_double = any(part.dtype == torch.float64 for part in parts)
        values = values.to(seeds.device, torch.float64 if is_double else torch.get_default_dtype())
        return values.reshape(seeds.shape + values.shape[1:])

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def vmap(info: Any, in_dims: Any, site: Simulated, *tensors: Tensor) -> tuple[Tensor, int]:
        return _OutsideVmap.apply(site, *batch_first(tensors, in_dims[1:], info.batch_size)), 0


@contextmanager
def counting_simulations() -> Iterator[Callable[[], int]]:
    """A function that tells how many data sets' worth the busiest simulator has made inside the block."""
    counts: defaultdict[Any, float] = defaultdict(float)
    token = _simulations.set(counts)
    try:
        yield lambda: math.ceil(max(counts.values(), default=0))
    finally:
        _simulations.reset(token)


def batch_first(tensors: Sequence[Tensor], dims: Sequence[int | None], size: int) -> list[Tensor]:
    """What a vmap rule is handed, with the batch as every tensor's first dimension."""
    return [
        tensor.expand(size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)
        for tensor, dim in zip(tensors, dims, strict=True)
    ]


def fold(tensor: Tensor, kept_dims: int) -> Tensor:
    """Sum over the later dimensions, in a way that depends on their order."""
    flat = tensor.double().reshape(*tensor.shape[:kept_dims], -1)
    return flat @ torch.arange(1, flat.shape[-1] + 1, dtype=torch.float64, device=flat.device).sqrt()


def _stacked(result: Any, num_dims: int) -> np.ndarray:
    """A tuple's parts go side by side, after the `num_dims` dimensions that run over elements."""
    if not isinstance(result, tuple):
        return np.asarray(result, dtype=float)
    parts = [np.asarray(part, dtype=float) for part in result]
    if len({part.shape for part in parts}) == 1:
        return np.stack(parts, -1)
    return np.concatenate([part.reshape(*part.shape[:num_dims], -1) for part in parts], -1)
