"""Where a distribution's parameters are invalid, as a mask that costs a gradient next to nothing.

Pyro's validation raises for a whole batch, and checks each parameter again for every row that it is broadcast
to. Without it, a Poisson rate of -12 has a high density at zero.
"""

from collections.abc import Iterator
from functools import reduce
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor
from torch import distributions as td
from torch.distributions import constraints

# Their densities take the logarithm of each bounded parameter, and so are NaN where it is invalid.
SELF_CHECKING = (
    *(td.Normal, td.HalfNormal, td.Cauchy, td.HalfCauchy, td.Laplace, td.StudentT, td.Gumbel),
    *(td.Exponential, td.MultivariateNormal, dist.Logistic),
)


def invalid_parameters(distribution: Any) -> Tensor | None:
    """Flags that broadcast to its batch shape, or None if there is nothing to check."""
    if not isinstance(distribution, td.Distribution) or _checks_itself(type(distribution)):
        return None
    flags = list(_out_of_bounds(distribution))
    for part in vars(distribution).values():
        if isinstance(part, td.Distribution) and (found := invalid_parameters(part)) is not None:
            flags.append(_by_element(found, part.batch_shape, distribution))
    return reduce(torch.logical_or, flags) if flags else None


def _checks_itself(kind: type) -> bool:
    scorer = next(base for base in kind.__mro__ if "log_prob" in vars(base))
    return issubclass(scorer, SELF_CHECKING) and scorer.__module__.startswith(("torch.", "pyro."))


def _out_of_bounds(distribution: td.Distribution) -> Iterator[Tensor]:
    try:
        stated = distribution.arg_constraints
    except NotImplementedError:
        return
    for name, constraint in stated.items():
        value = vars(distribution).get(name)
        if not isinstance(value, Tensor) or constraints.is_dependent(constraint):
            continue
        event_dim = constraint.event_dim
        while isinstance(constraint, constraints.independent):
            constraint = constraint.base_constraint
        lower = 0 if constraint is constraints.simplex else getattr(constraint, "lower_bound", None)
        upper = getattr(constraint, "upper_bound", None)
        for end, is_beyond in ((lower, torch.lt), (upper, torch.gt)):
            if end is not None:
                yield _any(is_beyond(_unexpanded(value), end), event_dim)


def _unexpanded(value: Tensor) -> Tensor:
    if 0 not in value.stride():
        return value
    return value[tuple(slice(None if stride else 1) for stride in value.stride())]


def _by_element(flags: Tensor, shape: torch.Size, whole: td.Distribution) -> Tensor:
    """A part's further dimensions, such as a mixture's components, follow those of the whole."""
    own = whole.batch_shape
    if shape[: len(own)] == own:
        return _any(flags, len(shape) - len(own))
    return flags if isinstance(whole, dist.torch_distribution.ExpandedDistribution) else flags.any()


def _any(flags: Tensor, num_dims: int) -> Tensor:
    num_dims = min(num_dims, flags.dim())
    return flags.flatten(-num_dims).any(-1) if num_dims else flags
