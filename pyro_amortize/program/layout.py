"""The sites of a model for data of one shape, and batches of such data."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions.constraints import Constraint

from pyro_amortize.errors import DataError, UnsupportedModelError
from pyro_amortize.program import supports
from pyro_amortize.program.calls import Call, PackedCalls
from pyro_amortize.program.execution import Instance, Kind, RunHandler, Values, Visit, Visits
from pyro_amortize.program.structure import Structure

MAX_ELEMENTS = 500_000  # in the sites of one data set that a guide is trained on


@dataclass(frozen=True)
class Site:
    """The role, shape and support of a site, for data of one shape."""

    kind: Kind
    shape: torch.Size
    dtype: torch.dtype
    support: Constraint
    event_dim: int
    frames: tuple[Any, ...]  # its vectorised plates
    masked: bool
    holder: str | None  # the argument whose memory holds its observed value
    is_label: bool  # summed out, and marked for that or in a plate: new data need new ones

    @property
    def batch_dim(self) -> int:
        return len(self.shape) - self.event_dim

    @property
    def unconstrained_shape(self) -> torch.Size:
        return supports.unconstrained_shape(self.support, self.shape)

    @property
    def plates(self) -> list[str | None]:
        """The plate's name, if any, of each dimension."""
        names = {self.batch_dim + frame.dim: frame.name for frame in self.frames}
        return [names.get(dim) for dim in range(len(self.shape))]


class Layout:
    """The sites of one call, and how its latents lie in one vector: the global ones, then each group's."""

    def __init__(self, visits: Visits, call: Call, structure: Structure) -> None:
        self.sites = {name: _site(name, visit, call) for name, visit in visits.items()}
        self.latent = self.of_kind(Kind.LATENT)
        self.local = {name: dim for name, dim in structure.local.items() if name in self.latent}
        self.unconstrained_shapes = {
            name: _unconstrained_shape(name, site) for name, site in self.latent.items()
        }
        self.sizes = {name: math.prod(shape) for name, shape in self.unconstrained_shapes.items()}
        self.global_sites = [name for name in self.latent if name not in self.local]
        self.num_groups = next((self.latent[name].shape[dim] for name, dim in self.local.items()), 0)
        self.global_size = sum(self.sizes[name] for name in self.global_sites)
        self.size = sum(self.sizes.values())
        self.local_size = (self.size - self.global_size) // max(self.num_groups, 1)
        is_double = any(site.dtype == torch.float64 for site in self.latent.values())
        self.dtype = torch.float64 if is_double else torch.float32
        self.nesting = max(site.batch_dim for site in self.sites.values() if site.kind != Kind.DETERMINISTIC)
        self.elements = sum(math.prod(site.shape) for site in self.sites.values())
        summed = [visits[name].base for name in self.of_kind(Kind.SUMMED)]
        self.num_choices = max((len(base.enumerate_support(expand=False)) for base in summed), default=1)
        self.key = tuple((name, site.kind, site.shape, site.masked) for name, site in self.sites.items())
        self.peaks: dict[str, int] = {}  # by task: the largest tensor that it makes for one draw
        self.static_supports = {
            n: s.support for n, s in self.latent.items() if n not in structure.dynamic_support
        }

    def of_kind(self, *kinds: Kind) -> dict[str, Site]:
        return {name: site for name, site in self.sites.items() if site.kind in kinds}

    def pack(self, unconstrained: Mapping[str, Tensor]) -> Tensor:
        """Unconstrained values of shape (B, n, *site) to vectors of shape (B, n, size)."""
        parts = [
            unconstrained[name].reshape(*unconstrained[name].shape[:2], -1) for name in self.global_sites
        ]
        if self.local:
            rows = [unconstrained[name].movedim(2 + dim, 2) for name, dim in self.local.items()]
            parts.append(torch.cat([row.reshape(*row.shape[:3], -1) for row in rows], -1).flatten(2))
        return torch.cat(parts, -1).to(self.dtype)

    def unpack(self, z: Tensor) -> Values:
        lead = z.shape[:2]
        parts = z[..., : self.global_size].split([self.sizes[name] for name in self.global_sites], -1)
        unconstrained = {
            name: part.reshape(*lead, *self.unconstrained_shapes[name])
            for name, part in zip(self.global_sites, parts, strict=False)
        }
        if self.local:
            rows = z[..., self.global_size :].unflatten(-1, (self.num_groups, -1))
            parts = rows.split([self.sizes[name] // self.num_groups for name in self.local], -1)
            for (name, dim), part in zip(self.local.items(), parts, strict=True):
                others = self.unconstrained_shapes[name][:dim] + self.unconstrained_shapes[name][dim + 1 :]
                unconstrained[name] = part.reshape(*lead, self.num_groups, *others).movedim(2, 2 + dim)
        return {
            name: unconstrained[name].to(site.dtype if site.dtype.is_floating_point else self.dtype)
            for name, site in self.latent.items()
        }


@dataclass(frozen=True)
class Padding:
    """How data sets that differ in length, or in scalar arguments, were made to share a batch.

    Attributes:
        axis: The axis that was padded, if one was, and `size`, its length now.
        lengths: Each data set's own.
        weights: Of each site's terms, with a row for each data set. They are zero, or false, in the padding.
        layouts: The layout of each length.
    """

    axis: str | None
    size: int
    lengths: Tensor
    weights: Values
    layouts: Mapping[int, Layout]

    def __getitem__(self, rows: Tensor | slice) -> "Padding":
        return replace(self, lengths=self.lengths[rows], weights=take(self.weights, rows))


@dataclass(frozen=True)
class Datasets:
    """Data sets of one shape. Every tensor has one leading row for each of them.

    Attributes:
        call: Holds the leaves that they all share.
        leaves: The others.
        calls: The calls that the data sets were read from, if any, and `origins`, which of them each row is.
        as_given: Whether the rows hold those calls' own values, and not simulated ones.
        separate: Whether each data set needs a run of its own, though the example did not.
    """

    call: Call
    layout: Layout
    size: int
    leaves: Values = field(default_factory=dict)
    observed: Values = field(default_factory=dict)
    masks: Values = field(default_factory=dict)
    calls: Sequence[Call] = ()
    origins: Tensor | None = None
    as_given: bool = False
    separate: bool = False
    padding: Padding | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A worker is sent only the calls of its own rows."""
        if self.origins is None:
            return vars(self)
        used, origins = self.origins.unique(return_inverse=True)
        return vars(self) | {
            "calls": PackedCalls(self.calls[index] for index in used.tolist()),
            "origins": origins,
        }

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, rows: Tensor | slice) -> "Datasets":
        """The data sets at an index tensor or a slice."""
        size = len(rows) if isinstance(rows, Tensor) else len(range(self.size)[rows])
        return replace(
            self,
            size=size,
            leaves=take(self.leaves, rows),
            observed=take(self.observed, rows),
            masks=take(self.masks, rows),
            origins=None if self.origins is None else self.origins[rows],
            padding=self.padding and self.padding[rows],
        )

    @property
    def weights(self) -> Values:
        return self.padding.weights if self.padding else {}

    def unpadded(self) -> list[tuple[slice, "Datasets"]]:
        """The runs of data sets that have one length, in the shapes that they were given in."""
        if self.padding is None:
            return [(slice(None), self)]
        runs, start = [], 0
        for length, members in groupby(self.padding.lengths.tolist()):
            rows = slice(start, start := start + len(list(members)))
            layout, call = self.padding.layouts[length], self.own_call(rows.start).hiding(self.call.hidden)
            arrays = call.arrays | {name: torch.empty(()) for name in call.numbers}
            own = replace(
                self,
                call=call,
                layout=layout,
                size=start - rows.start,
                leaves=_cropped(self.leaves, rows, arrays),
                observed=_cropped(self.observed, rows, layout.sites),
                masks=_cropped(self.masks, rows, layout.sites),
                origins=None if self.origins is None else self.origins[rows],
                padding=None,
            )
            runs.append((rows, own))
        return runs

    @property
    def elements(self) -> int:
        """The size of one data set: its sites, once for each enumerated value, and its other arrays."""
        held = {site.holder for site in self.layout.sites.values()}
        others = sum(array.numel() for name, array in self.call.arrays.items() if name not in held)
        return max(self.layout.elements * self.layout.num_choices + others, 1)

    def own_call(self, row: int) -> Call:
        """The call with this data set's own index, categories and other labels."""
        return self.call if self.origins is None else self.calls[int(self.origins[row])]

    def leaf(self, name: str) -> Tensor:
        if name in self.leaves:
            return self.leaves[name]
        shared = self.call.leaf(name)
        return shared.expand(self.size, *shared.shape)

    def lengths(self, structure: Structure) -> dict[str, int]:
        """The length of each axis."""
        sites, arrays, lengths = self.layout.sites, self.call.arrays, {}
        for axis in structure.axes:
            found = [sites[name].shape[dim : dim + 1] for name, dim in axis.sites.items() if name in sites]
            found += [
                arrays[name].shape[dim : dim + 1] for name, dim in axis.arguments.items() if name in arrays
            ]
            if found and found[0]:
                lengths[axis.name] = found[0][0]
        return lengths


def _cropped(values: Values, rows: slice, like: Mapping[str, Tensor | Site]) -> Values:
    return {name: x[(rows, *map(slice, like[name].shape))] for name, x in values.items() if name in like}


def require_size(elements: float, limit: float = MAX_ELEMENTS, holder: str = "sites") -> None:
    """Refuse a data set that is too large to train on."""
    if elements > limit:
        raise UnsupportedModelError(
            f"The model's {holder} hold {elements:,.0f} values, and the limit for training is {limit:,}. "
            "Fit the guide on fewer rows, or use pa.Amortized(model) or ScoreGuide(compose=)."
        )


def take(values: Mapping[Any, Tensor], index: Any) -> dict[Any, Tensor]:
    """Index every tensor alike."""
    return {name: value[index] for name, value in values.items()}


def join(parts: list[dict[Any, Tensor]], dim: int = 0) -> dict[Any, Tensor]:
    """Concatenate the tensors of each name."""
    if len(parts) == 1:
        return parts[0]
    return {name: torch.cat([part[name] for part in parts], dim) for name in parts[0]}


class Survey(RunHandler):
    """A run that needs no sampler: latents start near the unconstrained origin, unless `from_prior`."""

    def __init__(self, instance: Instance, from_prior: bool = False) -> None:
        super().__init__(instance, {})
        self.from_prior = from_prior
        self.unsampled: list[str] = []

    def choose(self, name: str, visit: Visit, msg: Any) -> Tensor:
        try:
            value = torch.as_tensor(visit.base.sample())
        except NotImplementedError:
            self.unsampled.append(name)
            value = torch.zeros(visit.base.batch_shape + visit.base.event_shape)
        else:
            if self.from_prior or visit.support.is_discrete:
                return value
        try:
            shape = supports.unconstrained_shape(visit.support, value.shape)
        except NotImplementedError:
            return value
        return supports.constrain(visit.support, 0.5 * torch.randn(shape, dtype=value.dtype))[0]


def _site(name: str, visit: Visit, call: Call) -> Site:
    holder = None
    if visit.kind is Kind.OBSERVED:
        _refuse_outer_broadcast(name, visit)
    if visit.argument is not None and visit.argument.numel():
        memory = visit.argument.untyped_storage().data_ptr()
        shared = (key for key, array in call.arrays.items() if array.untyped_storage().data_ptr() == memory)
        holder = next(shared, None)
    frames = tuple(frame for frame in visit.frames if frame.vectorized)
    masked = visit.kind is Kind.OBSERVED and isinstance(visit.mask, Tensor)
    is_label = visit.kind is Kind.SUMMED and (visit.is_marked or bool(visit.frames))
    shape, dtype = visit.value.shape, visit.value.dtype
    return Site(visit.kind, shape, dtype, visit.support, visit.event_dim, frames, masked, holder, is_label)


def _refuse_outer_broadcast(name: str, visit: Visit) -> None:
    expected = torch.Size((*getattr(visit.base, "batch_shape", ()), *getattr(visit.base, "event_shape", ())))
    found = visit.value.shape
    shapes = f"The data at site '{name}' have shape {tuple(found)}, and its distribution {tuple(expected)}"
    try:
        together = torch.Size(np.broadcast_shapes(found, expected))  # torch's own imports SymPy
    except ValueError:
        raise DataError(f"{shapes}. Pass arguments whose lengths agree.") from None
    if together.numel() > max(found.numel(), expected.numel()):
        raise DataError(
            f"{shapes}. They broadcast to {tuple(together)}, which counts each value many times. "
            "Give them the same shape, for instance with squeeze(-1)."
        )
    if not found.numel():
        raise DataError(f"The data at site '{name}' are empty. Pass at least one row.")


def _unconstrained_shape(name: str, site: Site) -> torch.Size:
    try:
        return site.unconstrained_shape
    except NotImplementedError:
        raise UnsupportedModelError(
            f"The latent site '{name}' has the support {site.support}, which has no map to real numbers. "
            "Reparameterise it, or write it so that Pyro can enumerate it."
        ) from None
