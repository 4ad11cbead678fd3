"""Why a point has no density, found by watching a plain run of the model there."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum, auto
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pyro_amortize import internals
from pyro_amortize.errors import describe, is_invalid_draw, is_rejection, unless_invalid
from pyro_amortize.program.calls import tensors_in
from pyro_amortize.program.layout import Datasets, take
from pyro_amortize.program.plain import plain_instance
from pyro_amortize.program.program import Program

# They give NaN for an argument outside their domain, and for no other reason.
PARTIAL_FUNCTIONS = {
    *("log", "log2", "log10", "log1p", "xlogy", "xlog1py", "logit", "sqrt", "rsqrt", "pow", "rpow"),
    *(
        "acos",
        "asin",
        "acosh",
        "atanh",
        "arccos",
        "arcsin",
        "arccosh",
        "arctanh",
        "erfinv",
        "ndtri",
        "logdet",
    ),
}


class Outcome(IntEnum):
    """What the density is at such a point, from the least grave to the most."""

    ZERO = auto()  # the model rejects the point, or a parameter is invalid there
    POSITIVE = auto()  # the plain model has a density there after all
    FAILURE = auto()  # the density could not be computed


@dataclass(frozen=True)
class Cause:
    """What a plain run gave, with the words for a failure."""

    outcome: Outcome
    text: str = ""


_ZERO = Cause(Outcome.ZERO)


def cause_at(program: Program, data: Datasets, row: int, z: Tensor) -> Cause:
    """For one data set at the point `z`. Call it inside `program.model.isolated()`."""
    given = take(data.layout.unpack(z[None, None]), (0, 0))
    terms = partial(program.terms, plain_instance(program, data, row), given, given, data.layout)
    try:
        with internals.validation(False):
            totals = {key: float(term.sum()) for key, term in terms().items()}
    except Exception as error:
        if not is_invalid_draw(error):
            raise
        if is_rejection(error) or (isinstance(error, torch.linalg.LinAlgError) and _leaves_domain(terms)):
            return _ZERO
        return Cause(Outcome.FAILURE, describe(error))
    broken = [key for key, total in totals.items() if not math.isfinite(total)]
    if beyond := [key[1] for key in broken if isinstance(key, tuple)]:
        return Cause(
            Outcome.FAILURE, f"'{beyond[0]}' leaves the range of {str(z.dtype).removeprefix('torch.')}"
        )
    if broken and (-math.inf in totals.values() or _leaves_domain(terms)):
        return _ZERO
    if broken:
        where = f" at '{broken[0]}'" if broken[0] else ""
        return Cause(Outcome.FAILURE, f"the log density{where} is {totals[broken[0]]}")
    try:
        terms()
    except ValueError:  # from the validation that the program has on
        return _ZERO
    return Cause(Outcome.POSITIVE)


def _leaves_domain(run: Callable[[], object]) -> bool:
    """Whether the run hands a function an invalid argument, as in the root of a negative variance."""
    with unless_invalid(), internals.validation(False), _DomainWatch() as watch:
        run()
    return bool(watch.is_outside_domain)


class _DomainWatch(TorchFunctionMode):
    """Notes whether a NaN, or a failed factorisation, came of an argument outside a function's domain."""

    is_outside_domain: bool | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.is_outside_domain is not None:
            return func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "").strip("_").removeprefix("special_")
        was_finite = all(_is_finite(tensor) for tensor in tensors_in(args))
        try:
            result = func(*args, **(kwargs or {}))
        except torch.linalg.LinAlgError:
            self.is_outside_domain = "cholesky" in name and was_finite and _is_indefinite(args[0])
            raise
        if name in PARTIAL_FUNCTIONS and was_finite and isinstance(result, Tensor) and result.isnan().any():
            self.is_outside_domain = True
        return result


def _is_finite(tensor: Tensor) -> bool:
    return tensor.layout is not torch.strided or bool(tensor.isfinite().all())


def _is_indefinite(matrix: Tensor) -> bool:
    """By more than rounding explains."""
    eigenvalues = torch.linalg.eigvalsh(matrix.detach())
    rounding = 100 * matrix.shape[-1] * torch.finfo(matrix.dtype).eps * eigenvalues.abs().amax(-1)
    return bool((eigenvalues[..., 0] < -rounding).any())
