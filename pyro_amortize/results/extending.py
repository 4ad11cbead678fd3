"""Posterior draws of the latents, carried over to a model that has more members, or fewer.

A member is known by its position. Those beyond the fitted ones are drawn given their hyperparameters.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor

from pyro_amortize.errors import DataError
from pyro_amortize.program.calls import Call
from pyro_amortize.program.execution import Instance, Values, Visit
from pyro_amortize.program.forward import Forward
from pyro_amortize.program.layout import Datasets
from pyro_amortize.program.structure import Structure


@dataclass(frozen=True)
class Members:
    """How new inputs relate to the fitted ones.

    Attributes:
        redrawn: The latent sites that belong to rows of the data, where those are now other rows.
        indexed: For a site that an argument indexes: the dimension, and how many members the indices need.
    """

    redrawn: Collection[str]
    indexed: Mapping[str, tuple[int, int]]

    @classmethod
    def of(cls, structure: Structure, fitted: Datasets, call: Call) -> "Members":
        redrawn, indexed = list[str](), dict[str, tuple[int, int]]()
        for axis in structure.axes:
            sites = {name: dim for name, dim in axis.sites.items() if name not in structure.observed}
            labels = {name: first for name, first in axis.labels.items() if name in call.arrays}
            if needed := [int(call.arrays[name].max()) + 1 - first for name, first in labels.items()]:
                indexed |= {name: (dim, max(needed)) for name, dim in sites.items()}
            if below := [name for name, first in labels.items() if call.arrays[name].min() < first]:
                raise DataError(f"The argument '{below[0]}' has a group index below {labels[below[0]]}.")
            covariates = {n: dim for n, dim in axis.arguments.items() if n in structure.covariates}
            has_data = len(sites) < len(axis.sites) and not labels
            if has_data and not all(
                _continues(fitted.leaf(n), call.arrays.get(n), dim) for n, dim in covariates.items()
            ):
                redrawn += sites
        return cls(redrawn, indexed)


def _continues(fitted: Tensor, new: Tensor | None, dim: int) -> bool:
    """Whether a covariate has as many rows as it had, or else begins as it did."""
    if new is None or new.dim() != fitted.dim() - 1 or new.shape[dim] == fitted.shape[dim + 1]:
        return True
    common = tuple(slice(min(pair)) for pair in zip(new.shape, fitted.shape[1:], strict=True))
    return torch.allclose(fitted[(slice(None), *common)].double(), new[common].double(), equal_nan=True)


class Extending(Forward):
    """Runs the model forward from posterior draws, each made to fit its site."""

    def __init__(self, instance: Instance, given: Values, members: Members, **options: Any) -> None:
        super().__init__(instance, given, **options)
        self.members = members
        self.enlarged: list[str] = []  # sites whose plate has a fixed size, which the indices go beyond

    def choose(self, name: str, visit: Visit, msg: Any) -> Tensor:
        if name not in self.given or name in self.members.redrawn:
            return self.instance.draw(visit.base)
        known, base = self.given[name], visit.base
        shape = base.batch_shape + base.event_shape
        if len(shape) != known.dim():
            raise _unfit(name, known.shape, shape)
        value = known if shape == known.shape else self._resized(name, known, base, shape)
        dim, needed = self.members.indexed.get(name, (0, 0))
        if needed and (extra := needed - value.shape[dim]) > 0:
            self.enlarged.append(name)
            rounds = range(-(-extra // shape[dim]))
            value = torch.cat([value, *(self.instance.draw(base) for _ in rounds)], dim).narrow(
                dim, 0, needed
            )
        return value

    def _resized(self, name: str, known: Tensor, base: Any, shape: torch.Size) -> Tensor:
        rank, old = len(base.batch_shape), known.shape
        common = tuple(slice(min(pair)) for pair in zip(shape, old, strict=True))
        inner = (
            getattr(base, "base_dist", None)
            if isinstance(base, dist.torch_distribution.ExpandedDistribution)
            else base
        )
        is_sequence = isinstance(inner, torch.distributions.MultivariateNormal)
        if shape[rank:] != old[rank:] and not (is_sequence and shape[:rank] == old[:rank]):
            raise _unfit(name, old, shape)
        if all(new <= length for new, length in zip(shape, old, strict=True)):
            return known[common]
        fresh = self.instance.draw(base)
        if shape[rank:] != old[rank:]:
            return torch.cat([known, _continued(inner, known, fresh)], -1)
        is_known = torch.zeros(shape, dtype=torch.bool)
        is_known[common] = True
        padding = [
            side
            for new, own in zip(shape[::-1], known[common].shape[::-1], strict=True)
            for side in (0, new - own)
        ]
        return torch.where(is_known, torch.constant_pad_nd(known[common], padding, 0), fresh.to(known.dtype))


def _continued(normal: Any, known: Tensor, fresh: Tensor) -> Tensor:
    """The later entries of a normal vector given the `known` first ones, from an unconditional draw."""
    count = known.shape[-1]
    gap = known - fresh[..., :count]
    factor = normal.scale_tril
    white = torch.linalg.solve_triangular(factor[..., :count, :count], gap[..., None].to(factor), upper=False)
    return fresh[..., count:] + (factor[..., count:, :count] @ white)[..., 0]


def _unfit(name: str, fitted: torch.Size, new: torch.Size) -> DataError:
    return DataError(
        f"The new inputs give the latent site '{name}' the shape {tuple(new)}, but it was fitted with "
        f"{tuple(fitted)}. Only independent members, or a multivariate normal, can be extended."
    )
