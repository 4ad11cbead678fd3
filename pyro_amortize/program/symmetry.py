"""Which axes are exchangeable, found by permuting them; a plate alone does not say so."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations, islice
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_amortize.errors import unless_invalid
from pyro_amortize.program.execution import UNKNOWN, Kind, Values, values_of
from pyro_amortize.program.forward import Forward
from pyro_amortize.program.layout import Layout
from pyro_amortize.program.probing import Probe, Response, groups_are_independent, is_whole
from pyro_amortize.program.structure import Axis

MAX_SUBSETS = 64


class Member(NamedTuple):
    """One dimension of a site or an argument. `dim` is `None` for an argument that indexes the axis."""

    is_site: bool
    name: str
    dim: int | None


class Symmetries:
    """Finds the axes of a model, and the one, if any, whose latents form independent groups."""

    def __init__(self, probe: Probe, layout: Layout, feeds: dict[str, set[str]]) -> None:
        self.probe, self.layout, self.feeds = probe, layout, feeds
        self.structure = probe.instance.structure
        self.arrays = probe.instance.call.arrays
        self.inputs = [name for name in self.arrays if name in self.structure.inputs]
        self.sites = [*self.structure.observed, *layout.of_kind(*UNKNOWN)]
        self.observed = self._distinct_data()
        self.responses = [probe.respond(point, None, self.observed) for point in probe.points]
        self.taken: set[Member] = set()
        self.axes: list[Axis] = []

    def find(self) -> None:
        """Note the axes and the groups on the probe."""
        structure = self.structure
        anchors = [*self._dims(True, structure.observed), *self._dims(False, structure.autoregressive_args)]
        if not anchors:
            anchors = self._dims(False, self.inputs)
        for anchor in anchors:
            if anchor not in self.taken and (self._length(anchor) > 1 or self._plate(anchor)):
                members = self._invariant_members(anchor)
                if members is None and self._can_test_on_simulations(anchor):
                    self._add_axis(anchor, self._members_by_simulation(anchor), "simulations")
                else:
                    self._add_axis(anchor, members)
        for anchor in self._dims(True, structure.latent):
            if anchor not in self.taken and self._length(anchor) > 1 and self._labels(self._length(anchor)):
                members = self._invariant_members(anchor)
                if members and any(member.dim is None for member in members):
                    self._add_axis(anchor, members)
        longest_first = sorted(self.axes, key=lambda axis: -axis.length)
        self.probe.note(
            axes=self.axes, group_axis=next((a.name for a in longest_first if self._is_of_groups(a)), None)
        )

    def _distinct_data(self) -> Values:
        """Simulated data where the example's have ties, which would hide an asymmetry."""
        observed = {name: self.probe.observed[name] for name in self.structure.observed}
        if self.structure.simulated.keys() >= observed.keys():  # the stand-in for a density takes any values
            return {name: value + torch.rand(value.shape) for name, value in observed.items()}
        has_ties = any(value.unique().numel() < value.numel() for value in observed.values())
        if self.structure.no_simulator or not has_ties:
            return observed
        instance = self.probe.instance
        drawn = dict(observed)
        with unless_invalid():
            drawn = values_of(instance.run_with(Forward(instance, self.probe.points[0])), Kind.OBSERVED)
        drawn |= {
            n: observed[n] + torch.rand(observed[n].shape) for n in self.structure.simulated if n in observed
        }
        return {
            name: drawn[name]
            if not drawn[name].isnan().any() and drawn[name].unique().numel() > value.unique().numel()
            else value
            for name, value in observed.items()
        }

    def _shape(self, is_site: bool, name: str) -> torch.Size:
        return self.layout.sites[name].shape if is_site else self.arrays[name].shape

    def _dims(self, is_site: bool, names: list[str]) -> list[Member]:
        return [
            Member(is_site, name, dim) for name in names for dim in range(len(self._shape(is_site, name)))
        ]

    def _length(self, member: Member) -> int:
        return self._shape(member.is_site, member.name)[member.dim or 0]

    def _plate(self, member: Member) -> str | None:
        return self.layout.sites[member.name].plates[member.dim or 0] if member.is_site else None

    def _peers(self, anchor: Member, sites: list[str], arguments: list[str]) -> list[Member]:
        """The unassigned dimensions of the anchor's length, less those that a plate assigns elsewhere."""
        plate = self._plate(anchor)
        return [
            member
            for member in [*self._dims(True, sites), *self._dims(False, arguments)]
            if member[:2] != anchor[:2]
            and member not in self.taken
            and self._length(member) == self._length(anchor)
            and not (plate and self._plate(member) != plate and plate in self._plates_of(member))
        ]

    def _plates_of(self, member: Member) -> list[str | None]:
        return self.layout.sites[member.name].plates if member.is_site else []

    def _labels(self, length: int) -> list[Member]:
        arrays = {name: self.arrays[name] for name in self.structure.covariates if name in self.arrays}
        return [
            Member(False, name, None)
            for name, array in arrays.items()
            if array.dim() and array.dtype != torch.bool and is_whole(array)
            if array.min() >= 0 and array.max() <= length - 1 + min(int(array.min()), 1)
        ]

    def _first_label(self, name: str, length: int) -> int:
        return int(self.arrays[name].max() == length)

    def _subsets(self, anchor: Member) -> Iterator[tuple[Member, ...]]:
        """Largest first, so that an argument that happens to be constant still joins its axis."""
        peers = self._peers(anchor, self.sites, self.inputs)
        if anchor.name in self.structure.latent or any(p.name in self.structure.latent for p in peers):
            peers += self._labels(self._length(anchor))
        for size in range(len(peers), -1, -1):
            for subset in combinations(peers, size):
                if len({member[:2] for member in subset}) == size:
                    yield (anchor, *subset)

    def _invariant_members(self, anchor: Member) -> tuple[Member, ...] | None:
        length = self._length(anchor)
        # A cycle and a swap generate every permutation; a shuffle disturbs the most.
        swap = torch.arange(length)
        swap[:2] = swap[:2].flip(0)
        orders = [torch.randperm(length), torch.arange(length).roll(1), swap]

        def is_invariant(members: tuple[Member, ...]) -> bool:
            trials = [(index % len(self.responses), order) for index, order in enumerate(orders * 2, 0)]
            trials[3:] = [((index + 1) % len(self.responses), order) for index, order in trials[3:]]
            return all(self._is_invariant(members, index, order) for index, order in trials)

        subsets = list(islice(self._subsets(anchor), MAX_SUBSETS))
        largest = next(filter(is_invariant, subsets), None)
        plate = self._plate(anchor)
        observed = [
            member for member in largest or () if member.is_site and member.name in self.structure.observed
        ]
        if largest and len(observed) > 1 and not (plate and all(self._plate(m) == plate for m in observed)):
            # Two samples may be equally long by chance, and then each is an axis of its own.
            fewer = (s for s in reversed(subsets) if set(s) < set(largest) and not set(observed) <= set(s))
            return next(filter(is_invariant, fewer), largest)
        return largest

    def _is_invariant(self, members: tuple[Member, ...], index: int, order: Tensor) -> bool:
        point, observed, leaves = self._permuted(members, self.probe.points[index], order)
        response = self.probe.attempt(point, leaves, observed)
        return response is not None and _same_terms(self.responses[index], response)

    def _permuted(
        self, members: tuple[Member, ...], point: Values, order: Tensor
    ) -> tuple[Values, Values, Values]:
        point, observed, leaves = dict(point), dict(self.observed), {}
        for is_site, name, dim in members:
            if dim is None:
                labels, first = self.arrays[name], self._first_label(name, len(order))
                leaves[name] = (order.argsort()[labels.long() - first] + first).to(labels.dtype)
            elif is_site:
                values = point if name in point else observed
                values[name] = values[name].index_select(dim, order)
            else:
                leaves[name] = self.arrays[name].index_select(dim, order)
        return point, observed, leaves

    def _can_test_on_simulations(self, anchor: Member) -> bool:
        """A test that finds no order proves nothing, so it can only overrule a plate."""
        structure = self.structure
        if not structure.no_density or structure.no_simulator or structure.autoregressive_args:
            return False
        return self._plate(anchor) is not None and self._length(anchor) > 1

    def _members_by_simulation(
        self, anchor: Member, num_points: int = 4, num_simulations: int = 24, max_columns: int = 8
    ) -> tuple[Member, ...] | None:
        """The anchor and its peers, if simulations with their rows in random orders look exchangeable."""
        members = tuple({m[:2]: m for m in (anchor, *self._peers(anchor, self.sites, self.inputs))}.values())
        instance, length, num_tested = self.probe.instance, self._length(anchor), 0

        def simulate(point: Values) -> Tensor:
            point, _, leaves = self._permuted(members, point, torch.randperm(length))
            shuffled = replace(instance, leaves=leaves, observed=self.observed)
            visits = shuffled.run_with(Forward(shuffled, point))
            values = [(visits[m.name].value if m.is_site else leaves[m.name], m.dim) for m in members]
            return torch.cat([v.movedim(dim or 0, 0).reshape(length, -1).double() for v, dim in values], 1)

        for visits in self.probe.surveys:
            rows = []
            for _ in range(num_simulations):
                with unless_invalid():
                    rows.append(simulate(values_of(visits, *UNKNOWN))[:, :max_columns])
            if len(rows) >= num_simulations // 2:
                if not looks_exchangeable(torch.stack(rows).nan_to_num()):
                    return None
                if (num_tested := num_tested + 1) == num_points:
                    return members
        return None

    def _add_axis(self, anchor: Member, invariant: tuple[Member, ...] | None, basis: str = "") -> None:
        if not basis and self.structure.no_density:
            basis = "declaration" if invariant else "nothing"
        length = self._length(anchor)
        members = list(invariant or (anchor, *self._peers(anchor, self.sites, self.inputs)))
        # Data and unused arguments do not enter the test, but must follow when the length changes.
        sites = {member.name for member in members if member.is_site}
        followers = [
            name for name in self.arrays if name not in self.inputs and self.feeds.get(name, sites) & sites
        ]
        members += self._peers(anchor, [], followers)
        dims: dict[tuple[bool, str], int] = {}
        for member in members:
            if member.dim is not None and dims.setdefault(member[:2], member.dim) == member.dim:
                self.taken.add(member)
        plate = next(filter(None, map(self._plate, members)), None)
        names = {axis.name for axis in self.axes}
        numbers = self.probe.instance.call.numbers
        counts = [name for name, value in numbers.items() if value == length and float(value) is not value]
        self.axes.append(
            Axis(
                name=plate if plate and plate not in names else f"{anchor.name}_dim_{anchor.dim}",
                length=length,
                exchangeable=invariant is not None,
                plated=plate is not None,
                sites={name: dim for (is_site, name), dim in dims.items() if is_site},
                arguments={name: dim for (is_site, name), dim in dims.items() if not is_site},
                counts=[name for name in counts if self._sets_a_shape(name)],
                labels={m.name: self._first_label(m.name, length) for m in members if m.dim is None},
                basis=basis or "density",
            )
        )

    def _sets_a_shape(self, name: str) -> bool:
        """A length breaks the model, or changes its shapes, when it alone is changed."""
        leaves = {name: self.probe.instance.call.numbers[name] + 1}
        response = self.probe.attempt(self.probe.points[0], leaves, self.observed)
        shapes = [
            {key: term.shape for key, term in r.terms.items()} for r in (response, self.responses[0]) if r
        ]
        return response is None or shapes[0] != shapes[1]

    def _local(self, axis: Axis) -> dict[str, int]:
        return {name: dim for name, dim in axis.sites.items() if name in self.structure.latent}

    def _is_of_groups(self, axis: Axis) -> bool:
        """Whether its latents are independent groups, which one network can serve in any number."""
        local, visits = self._local(axis), self.probe.visits
        others = [other for other in self.axes if other is not axis and other.exchangeable]
        return (
            axis.exchangeable
            and axis.length > 1
            and 0 < len(local) < len(self.structure.latent)
            and len(axis.labels) <= 1
            and not any(name in self.probe.unsampled or visits[name].mask is False for name in local)
            and not any(visits[name].support.is_discrete for name in local)
            and not any(map(self._local, others))
            and groups_are_independent(self.probe, local, self.observed)
        )


def _same_terms(first: Response, second: Response) -> bool:
    """Whether the two runs have the same pointwise densities, in any order."""
    one, other = (
        torch.cat([term.flatten().double() for term in response.terms.values()]).sort().values
        for response in (first, second)
    )
    return one.shape == other.shape and torch.allclose(one, other, rtol=1e-4, atol=1e-4, equal_nan=True)


def looks_exchangeable(rows: Tensor, num_shuffles: int = 80, max_score: float = 6.0) -> bool:
    """Whether `rows` (simulations, length, columns), all from one set of parameters, show no order.

    Shuffling each simulation's rows leaves exchangeable data as likely as they were. So the statistics of
    order must lie within `max_score` standard deviations of their mean over shuffles.
    """
    columns = rows.double().transpose(1, 2).contiguous()
    ordered = columns.sort().values
    ranks = torch.searchsorted(ordered, columns) + torch.searchsorted(ordered, columns, right=True)
    ranks = _standardised(ranks.float().transpose(1, 2))
    features = torch.cat([ranks, _standardised(ranks.abs())], -1)  # for location, and for spread

    def shuffled() -> Tensor:
        order = torch.rand(features.shape[:2], device=rows.device).argsort(1)
        return features.gather(1, order[..., None].expand_as(features))

    null = torch.stack([_statistics(shuffled()) for _ in range(num_shuffles)])
    return bool((_statistics(features) - null.mean(0) <= max_score * null.std(0) + 1e-4).all())


def _standardised(values: Tensor) -> Tensor:
    centred = values - values.mean(1, keepdim=True)
    return centred / centred.square().mean(1, keepdim=True).sqrt().clamp_min(1e-3)


def _statistics(features: Tensor) -> Tensor:
    """Effects of position, slow or periodic movement, and dependence between neighbours."""
    by_position = features.mean(0).square()
    power = torch.fft.rfft(features, dim=1, norm="ortho")[:, 1:].abs().square().mean((0, 2))
    lagged = [torch.einsum("snc,snd->cd", features, features.roll(lag, 1)) for lag in (1, 2)]
    neighbours = torch.stack(lagged).square().sum() / features.numel()
    return torch.stack([by_position.sum(), by_position.max(), power[0], power.max(), neighbours])
