"""A distribution's support, and the maps between it and unconstrained coordinates.

Intervals use the normal CDF, so a uniform prior becomes a standard normal. An integer is the floor of a
continuous value that is uniform within its cell. Counts with a total are such integers, taken one after
another from what is left.
"""

import copy
import math
from collections.abc import Callable, Iterator
from typing import Any

import pyro.distributions as dist
import torch
from pyro.distributions import constraints
from torch import Tensor
from torch.distributions import MixtureSameFamily, TransformedDistribution, VonMises, biject_to, transforms
from torch.distributions.constraints import Constraint

from pyro_amortize.internals import is_batched

LOG_SQRT_TWO_PI = 0.5 * math.log(2 * math.pi)

CIRCULAR = (VonMises, dist.SineBivariateVonMises, dist.SineSkewed)
CIRCLE = constraints.interval(-math.pi, math.pi)


def is_counts(support: Constraint) -> bool:
    """Whether the values are vectors of counts with a given total, as a Multinomial's are."""
    return isinstance(support, constraints.multinomial) or support is constraints.one_hot


def bounds(support: Constraint) -> tuple[Any, Any]:
    """The ends of an elementwise support, `None` where it has none. Integers own the cell above them."""
    if isinstance(support, type(constraints.boolean)):
        return 0, 2
    if is_counts(support):
        return None, None
    lower, upper = getattr(support, "lower_bound", None), getattr(support, "upper_bound", None)
    return lower, upper + 1 if support.is_discrete and upper is not None else upper


def ends(support: Constraint) -> Tensor:
    """All of a support's bounds in one vector."""
    found = (getattr(support, name, None) for name in ("lower_bound", "upper_bound"))
    parts = [torch.as_tensor(end).flatten().double() for end in found if end is not None]
    return torch.cat(parts) if parts else torch.zeros(0, dtype=torch.float64)


def is_same(first: Constraint, second: Constraint) -> bool:
    """Whether two supports have the same unconstrained coordinates."""
    ends = zip(bounds(first), bounds(second), strict=True)
    if all(end is None for end in bounds(first)):
        return type(first) is type(second)
    return all(
        a is b or (a is not None and b is not None and bool(torch.as_tensor(a == b).all())) for a, b in ends
    )


def has_tensor_bounds(support: Constraint) -> bool:
    """Whether a bound is a tensor, and so may follow the data or other latents."""
    return any(isinstance(bound, Tensor) for bound in vars(support).values())


def unconstrained_shape(support: Constraint, shape: torch.Size) -> torch.Size:
    """Raises `NotImplementedError` for a support that has no unconstrained coordinates."""
    if any(end is not None for end in bounds(support)):
        return shape
    if is_counts(support):
        return torch.Size((*shape[:-1], shape[-1] - 1))
    return torch.Size(biject_to(support).inverse_shape(shape))


def constrain(support: Constraint, unconstrained: Tensor) -> tuple[Tensor, Tensor]:
    """The value, always inside the support, and the terms of its log-Jacobian."""
    if isinstance(support, type(constraints.real)):
        return unconstrained, torch.zeros_like(unconstrained)
    if is_counts(support):
        left, taken = _total(support, unconstrained), []
        for part in unconstrained.unbind(-1):
            count, term = constrain(constraints.integer_interval(0, left), part)
            left = left - count
            taken.append((count, term))
        counts, terms = zip(*taken, strict=True)
        return torch.stack([*counts, left], -1), torch.stack(terms, -1)
    lower, upper = bounds(support)
    limits = torch.finfo(unconstrained.dtype)
    if lower is None and upper is None:
        transform = biject_to(support)
        value = transform(unconstrained)
        # Past an overflow the Jacobian would go on growing, and a likelihood that clamps would not fall.
        log_jacobian = transform.log_abs_det_jacobian(unconstrained, value)
        is_finite = value.isfinite()[..., None].flatten(log_jacobian.dim()).all(-1)
        return value, torch.where(is_finite, log_jacobian, -math.inf)
    if lower is not None and upper is not None:
        lower, upper = (
            torch.as_tensor(end, dtype=unconstrained.dtype, device=unconstrained.device)
            for end in (lower, upper)
        )
        width = upper - lower
        # erfc keeps its precision in the tail, where ndtr rounds to zero.
        value = lower + width * 0.5 * torch.special.erfc(-unconstrained / math.sqrt(2))
        value = value.clamp_min(lower + _margin(lower, limits)).clamp_max(upper - _margin(upper, limits))
        log_jacobian = width.log() - 0.5 * unconstrained.square() - LOG_SQRT_TWO_PI
    else:
        end, sign = (lower, 1) if upper is None else (upper, -1)
        reach = 36.0 if support.is_discrete else -0.95 * math.log(limits.tiny)
        value = end + sign * unconstrained.clamp(-reach, reach).exp().clamp_min(_margin(end, limits))
        log_jacobian = torch.where(unconstrained.abs() < reach, unconstrained, -math.inf)
    return value.floor() if support.is_discrete else value, log_jacobian


def unconstrain(support: Constraint, value: Tensor, dtype: torch.dtype) -> Tensor:
    """Unconstrained coordinates of `value`; for an integer, a random point of its cell."""
    value = value.to(dtype)
    if is_counts(support):
        left = _total(support, value)[..., None] - value.cumsum(-1) + value
        return unconstrain(constraints.integer_interval(0, left[..., :-1]), value[..., :-1], dtype)
    lower, upper = bounds(support)
    if lower is None and upper is None:
        return biject_to(support).inv(value)
    if support.is_discrete:
        value = value + 0.001 + 0.998 * torch.rand(value.shape, dtype=dtype, device=value.device)
    if lower is not None and upper is not None:
        # sqrt(2) erfinv(2u - 1) is ndtri(u), which has no vmap rule.
        share = ((value - lower) / (upper - lower)).double()
        inside = torch.where((share >= 0) & (share <= 1), share.clamp(1e-15, 1 - 1e-15), math.nan)
        return (math.sqrt(2) * torch.erfinv(2 * inside - 1)).to(dtype)
    return (value - lower if upper is None else upper - value).log()


def is_ordinary(support: Constraint, unconstrained: Tensor) -> Tensor:
    """Whether a draw is finite, and clear of the float floor, to which samplers clamp what underflows."""
    if sum(end is None for end in bounds(support)) == 1:
        return unconstrained.abs() < -0.75 * math.log(torch.finfo(unconstrained.dtype).tiny)
    return unconstrained.isfinite()


def _total(support: Constraint, like: Tensor) -> Tensor:
    return getattr(support, "upper_bound", 1) + like.new_zeros(like.shape[:-1])


def _margin(end: Any, limits: torch.finfo) -> Any:
    return abs(end) * limits.eps + limits.tiny


def support_of(distribution: Any, is_data: bool = False) -> Constraint:
    """The support without its wrappers; a distribution that states none is taken as real.

    A latent angle lies on one turn of its circle. Data may be any angle, and counts may have any total.
    """
    if isinstance(distribution, torch.distributions.Independent):
        return support_of(distribution.base_dist, is_data)
    if isinstance(distribution, CIRCULAR):
        return constraints.real if is_data else CIRCLE
    if isinstance(distribution, MixtureSameFamily):
        return _union(distribution.component_distribution, is_data)
    if isinstance(distribution, dist.DiscreteHMM):
        return _union(distribution.observation_dist, is_data)
    if _states_only_a_codomain(distribution):
        support = support_of(distribution.base_dist, is_data=True)
        for transform in _parts(distribution.transforms):
            support = _image(support, transform)
        return support
    try:
        support = _bare(distribution.support)
    except (AttributeError, NotImplementedError):
        return constraints.real
    return (
        constraints.nonnegative_integer
        if is_data and isinstance(support, constraints.multinomial)
        else support
    )


def _bare(support: Any) -> Constraint:
    while hasattr(support, "base_constraint"):
        support = support.base_constraint
    return constraints.real if support is None or constraints.is_dependent(support) else support


def _union(components: Any, is_data: bool) -> Constraint:
    """Of the components along the last batch dimension."""
    support = support_of(components, is_data)
    shape, dim = components.batch_shape + components.event_shape, len(components.batch_shape) - 1
    for name, reduce in (("lower_bound", torch.amin), ("upper_bound", torch.amax)):
        if isinstance(end := getattr(support, name, None), Tensor) and not is_counts(support):
            support = copy.copy(support)
            setattr(support, name, reduce(end.expand(shape), dim))
    return support


def _states_only_a_codomain(distribution: Any) -> bool:
    return getattr(type(distribution), "support", None) is TransformedDistribution.support


def _parts(chain: list[Any]) -> Iterator[Any]:
    for transform in chain:
        if isinstance(transform, transforms.ComposeTransform):
            yield from _parts(transform.parts)
        elif isinstance(transform, transforms.IndependentTransform):
            yield from _parts([transform.base_transform])
        else:
            yield transform


def _image(support: Constraint, transform: Any) -> Constraint:
    """The image of an interval under a monotone map; in every other case, the map's whole codomain."""
    domain, codomain = _bare(transform.domain), _bare(transform.codomain)
    inner = [
        None if not isinstance(end, Tensor) and not isinstance(edge, Tensor) and end == edge else end
        for end, edge in zip(bounds(support), bounds(domain), strict=True)
    ]
    if support.is_discrete or domain.event_dim or codomain.event_dim or all(end is None for end in inner):
        return codomain
    try:
        sign = torch.as_tensor(transform.sign)
    except NotImplementedError:
        return codomain
    ends = [None if end is None else transform(torch.as_tensor(end) * 1.0) for end in inner]
    ends = [end if end is not None and _holds(Tensor.isfinite, end) else None for end in ends]
    if ends[0] is not None and ends[1] is not None:
        return constraints.interval(ends[0].minimum(ends[1]), ends[0].maximum(ends[1]))
    if not _holds(lambda sign: sign > 0, sign):
        ends = ends[::-1] if (sign < 0).all() else [None, None]
    lower, upper = (edge if end is None else end for end, edge in zip(ends, bounds(codomain), strict=True))
    if upper is None:
        return codomain if lower is None else constraints.greater_than_eq(lower)
    return constraints.less_than(upper) if lower is None else constraints.interval(lower, upper)


def _holds(test: Callable[[Tensor], Tensor], tensor: Tensor) -> bool:
    """A batch cannot be read, so there it is assumed. The comparison with plain runs then has the say."""
    return is_batched(tensor) or bool(test(tensor).all())
