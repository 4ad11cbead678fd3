"""The support of a distribution, which is often narrower than the one that it states."""

import copy
import math
from collections.abc import Callable, Iterator
from typing import Any

import pyro.distributions as dist
import torch
from pyro.distributions import constraints
from torch import Tensor
from torch.distributions import MixtureSameFamily, TransformedDistribution, VonMises, transforms
from torch.distributions.constraints import Constraint

from pyro_amortize.internals import is_batched
from pyro_amortize.program.supports import bounds, is_counts

CIRCULAR = (VonMises, dist.SineBivariateVonMises, dist.SineSkewed)
CIRCLE = constraints.interval(-math.pi, math.pi)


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
