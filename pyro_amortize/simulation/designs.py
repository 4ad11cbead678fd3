"""The arguments that training simulates on: sizes, groupings, covariates and hyperparameters."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Generator, Tensor

from pyro_amortize.arguments import as_arguments
from pyro_amortize.errors import DataError, UnsupportedModelError
from pyro_amortize.program.execution import Values
from pyro_amortize.program.layout import Datasets, require_size, take
from pyro_amortize.program.program import Program
from pyro_amortize.program.reading import group, read
from pyro_amortize.program.structure import Axis
from pyro_amortize.randomness import choices, integers, uniform, uniform_like
from pyro_amortize.simulation import variation

Sizes = tuple[int, int] | Mapping[str, tuple[int, int]]

MAX_COVARIATE_ELEMENTS = 2_000_000  # in one data set. Each simulation holds its own.
EXAMPLE_SHARE = 0.25  # of the simulations keep the example's own arguments, where its size is drawn
END_SHARE = 0.15  # of the draws of a size lie at each end of its range, beside those between
REPEATS_WHEN_BATCHED, REPEATS_WHEN_NOT = 4, 48  # simulations on one design, to spread the cost of making it


class Design:
    """Draws arguments: from the user's function if there is one, else by varying the example's."""

    def __init__(self, program: Program, sizes: Sizes | None, function: Callable[[], Any] | None) -> None:
        if sizes is not None and function is not None:
            raise ValueError("Give sizes= or design=, not both: a design draws its own sizes.")
        self.program, self.function = program, function
        self.structure = structure = program.structure
        self.sizes = _size_ranges(program, sizes)
        on_axes = {name for axis in structure.axes for name in axis.arguments}
        inputs = [*structure.covariates, *structure.mask_arguments]
        self.varied = [] if function else [name for name in dict.fromkeys(inputs) if name in on_axes]
        self._require_size()
        if function:
            trial = self._from_function(8)
            self.shares_runs = len(trial) == 1 and program.simulation.batches(trial[0])
        else:
            self.shares_runs = not self.sizes

    def _require_size(self) -> None:
        """Refuse designs whose largest simulation would not leave room for a batch of them."""
        example, axes = self.program.example, self.structure.axes
        growth = [(axis, self.sizes[axis.name][1] / axis.length) for axis in axes if axis.name in self.sizes]
        require_size(
            sum(
                site.shape.numel() * math.prod(factor for axis, factor in growth if name in axis.sites)
                for name, site in example.layout.sites.items()
            )
        )
        covariates = sum(
            example.call.arrays[name].numel() * math.prod(f for axis, f in growth if name in axis.arguments)
            for name in self.varied
        )
        require_size(covariates, MAX_COVARIATE_ELEMENTS, "covariates")

    def draw(self, rng: Generator, count: int) -> list[tuple[Datasets, int]]:
        """Designs, and how often to simulate on each, for at most `count` simulations in all."""
        example, batching = self.program.example, self.program.simulation
        if self.function:
            repeats = REPEATS_WHEN_BATCHED if self.shares_runs else REPEATS_WHEN_NOT
            repeats = min(repeats, count) if batching.is_vectorised else 1
            return [(data, repeats) for data in self._from_function(count // repeats)]
        if not self.varied and not self.sizes:
            return [(example, count)]
        probe = replace(example, leaves={name: example.leaf(name) for name in self.varied})
        repeats = 1 if not batching.is_vectorised or batching.batches(probe) else min(REPEATS_WHEN_NOT, count)
        return [(self._from_example(rng, count // repeats), repeats)]

    def with_data(self, count: int) -> list[Datasets]:
        """Draws of the user's function as data sets in their own right."""
        assert self.function is not None
        return [data for _, data in read(self.program, [self.function() for _ in range(count)], many=False)]

    def _from_function(self, count: int) -> list[Datasets]:
        assert self.function is not None
        calls = [self.program.bind(as_arguments(self.function())) for _ in range(count)]
        try:
            return [data for _, data in group(self.program, calls, with_data=False)]
        except DataError as error:
            raise DataError(f"design= drew arguments that cannot be used. {error}") from error

    def _from_example(self, rng: Generator, count: int) -> Datasets:
        example, structure = self.program.example, self.structure
        lengths = self._draw_lengths(rng)
        resized = any(lengths[axis.name] != axis.length for axis in structure.axes)
        picks, labels = self._draw_rows(rng, count, lengths)
        labels |= self._draw_factors(rng, count, lengths)
        names = [name for axis in structure.axes for name in axis.arguments] if resized else self.varied
        leaves = {name: labels.get(name, None) for name in dict.fromkeys(names)}
        drawn: Values = {
            name: self._leaf(rng, name, picks, count) if leaf is None else leaf
            for name, leaf in leaves.items()
        }
        if resized:
            counts = {name: lengths[axis.name] for axis in structure.axes for name in axis.counts}
            example = self._survey(take(drawn, 0) | counts, lengths)
        else:
            own = uniform(rng, count) < EXAMPLE_SHARE
            for name, leaf in drawn.items():
                leaf[own] = example.call.arrays[name].to(leaf.device)
        rows = example[torch.zeros(count, dtype=torch.long)]
        return replace(rows, leaves={name: drawn[name] for name in self.varied})

    def _survey(self, leaves: Mapping[str, Any], lengths: dict[str, int]) -> Datasets:
        remedy = "Pass the data as arguments, or draw whole calls with design=."
        try:
            data = self.program.survey(self.program.example.call.replace(leaves))
        except Exception as error:
            raise UnsupportedModelError(
                f"sizes= failed to resize the arguments to {lengths}. {remedy}"
            ) from error
        for axis in self.structure.axes:
            for name, dim in axis.sites.items():
                if name in data.layout.sites and data.layout.sites[name].shape[dim] != lengths[axis.name]:
                    raise UnsupportedModelError(f"The site '{name}' does not follow sizes=. {remedy}")
        return data

    def _draw_lengths(self, rng: Generator) -> dict[str, int]:
        lengths = {axis.name: axis.length for axis in self.structure.axes}
        for name, (least, most) in self.sizes.items():
            # Uniform in the logarithm, as a posterior changes; and extra at the ends, which are learned last.
            share = float(((1 + 2 * END_SHARE) * uniform(rng) - END_SHARE).clamp(0, 1))
            lengths[name] = round(least * (most / least) ** share)
        groups, rows = self._long_form()
        if groups and rows and groups.name in self.sizes and rows.name not in self.sizes:
            per_group = rows.length / groups.length * math.exp(1.6 * float(uniform(rng)) - 0.8)
            lengths[rows.name] = max(1, round(per_group * lengths[groups.name]))
        if groups and rows and not groups.counts and not groups.arguments:
            lengths[rows.name] = max(lengths[rows.name], lengths[groups.name])
        return lengths

    def _long_form(self) -> tuple[Axis | None, Axis | None]:
        """The groups, and the axis of the rows that index them."""
        groups = self.structure.groups
        rows = (axis for axis in self.structure.axes if groups and set(groups.labels) & set(axis.arguments))
        return groups, next(rows, None)

    def _draw_rows(self, rng: Generator, count: int, lengths: dict[str, int]) -> tuple[Values, Values]:
        """For each axis, which of the example's rows each new row starts from; and new group indices."""
        device, picks = self.program.model.device, {}
        for axis in self.structure.axes:
            length = lengths[axis.name]
            if axis.exchangeable:
                picks[axis.name] = integers(rng, axis.length, (count, length))
            else:
                picks[axis.name] = (torch.arange(length, device=device) % axis.length).expand(count, -1)
                picks[f"{axis.name} in runs"] = variation.block_rows(rng, count, length, axis.length)
        groups, rows = self._long_form()
        if not groups or not rows or not rows.exchangeable:
            return picks, {}
        # Each new group takes after one of the example's, so a covariate of the group stays one.
        ((name, first),) = groups.labels.items()
        example = self.program.example.call.arrays[name].to(device)
        if example.dim() > 1:
            return picks, {}
        labels = example.long() - first
        members = torch.bincount(labels, minlength=groups.length)
        num_groups, num_rows = lengths[groups.name], lengths[rows.name]
        parent = choices(rng, (members > 0).float().expand(count, -1), num_groups)
        unevenness = uniform(rng, count, 1) * torch.randn(parent.shape, generator=rng, device=device)
        drawn = choices(rng, members[parent] * unevenness.exp(), num_rows)
        if not groups.counts and not groups.arguments:  # the model counts the groups that it sees
            drawn[:, :num_groups] = torch.arange(num_groups, device=device)
        source = parent.gather(1, drawn)
        within = (uniform(rng, *drawn.shape) * members[source]).long().minimum(members[source] - 1)
        picks[groups.name] = parent
        picks[rows.name] = labels.argsort()[(members.cumsum(0) - members)[source] + within]
        return picks, {name: (drawn + first).to(example.dtype)}

    def _draw_factors(self, rng: Generator, count: int, lengths: dict[str, int]) -> Values:
        """New indices into the resized factors of a crossed or nested design, some commoner than others."""
        axes, arrays, drawn = self.structure.axes, self.program.example.call.arrays, {}
        for factor in (
            axis for axis in axes if axis.name in self.sizes and axis is not self.structure.groups
        ):
            for name, first in factor.labels.items():
                rows = next(
                    (lengths[axis.name] for axis in axes if name in axis.arguments), arrays[name].numel()
                )
                weights = torch.randn(count, lengths[factor.name], generator=rng, device=rng.device)
                picked = choices(rng, (uniform_like(rng, weights[:, :1]) * weights).exp(), rows)
                picked[:, -1] = lengths[factor.name] - 1  # the model may count the levels that it sees
                drawn[name] = (picked + first).to(arrays[name].dtype)
        return drawn

    def _leaf(self, rng: Generator, name: str, picks: Values, count: int) -> Tensor:
        example = self.program.example.call.arrays[name].to(self.program.model.device)
        axes = [axis for axis in self.structure.axes if name in axis.arguments]
        leaf = example.expand(count, *example.shape)
        batch = torch.arange(count, device=example.device)[:, None]
        for axis in axes:
            dim = axis.arguments[name] + 1
            # Columns keep their places, even exchangeable ones: resampling would make them collinear.
            if axis is axes[0] or picks[axis.name].shape[1] != axis.length:
                leaf = leaf.movedim(dim, 1)[batch, picks[axis.name]].movedim(1, dim)
        if name not in self.varied:
            return leaf
        dim = axes[0].arguments[name]
        moved = leaf.movedim(dim + 1, 1)
        if len(axes) > 1 and axes[1].exchangeable:  # a table of alike entries is one column
            known, rows = example.reshape(-1, 1), moved.reshape(count, -1, 1)
        else:
            known, rows = (
                example.movedim(dim, 0).reshape(axes[0].length, -1),
                moved.reshape(*moved.shape[:2], -1),
            )
        if name in self.structure.mask_arguments:
            rows = variation.vary_masks(rng, rows, name in self.structure.data)
        else:
            rows = variation.vary_columns(rng, known, rows)
            if not axes[0].exchangeable and (times := variation.is_sorted(known)).any():
                rows = torch.where(times, variation.vary_times(rng, known, count, rows.shape[1]), rows)
            if not axes[0].exchangeable and not any(name in axis.labels for axis in self.structure.axes):
                runs = picks[f"{axes[0].name} in runs"]
                if known.shape == (axes[0].length, rows.shape[2]):
                    rows = torch.where(variation.is_schedule(known), known[runs], rows)
        return rows.reshape(moved.shape).movedim(1, dim + 1).contiguous()


def length_ranges(program: Program, batches: Sequence[Datasets]) -> dict[str, tuple[int, int]]:
    """The least and the greatest length of each axis in these data sets."""
    seen = [own.lengths(program.structure) for data in batches for _, own in data.unpadded()]
    return {name: (min(s[name] for s in seen), max(s[name] for s in seen)) for name in seen[0]}


def sizes_spanning(program: Program, batches: Sequence[Datasets]) -> Sizes | None:
    """The ranges of those lengths that differ between these data sets, where the model can be simulated."""
    varying = {name: ends for name, ends in length_ranges(program, batches).items() if ends[0] < ends[1]}
    return None if program.structure.no_simulator else varying or None


def _size_ranges(program: Program, sizes: Sizes | None) -> dict[str, tuple[int, int]]:
    structure = program.structure
    axes = {axis.name: axis for axis in structure.axes}
    if sizes is None:
        return {}
    if not axes:
        raise UnsupportedModelError("sizes= needs data with rows, and this model's have none.")
    ranges = dict(sizes) if isinstance(sizes, Mapping) else {structure.axes[0].name: sizes}
    for name, pair in ranges.items():
        if name not in axes:
            raise ValueError(f"sizes= names the plate '{name}', but the data's axes are {list(axes)}.")
        if not isinstance(pair, tuple | list) or len(pair) != 2 or not 1 <= pair[0] <= pair[1]:
            raise ValueError(f"sizes= takes (least, most) with 1 <= least <= most, not {pair!r}.")
    return {name: (int(least), int(most)) for name, (least, most) in ranges.items()}


def require_fixed_latents(program: Program, resized: Collection[str]) -> None:
    """For a network with one output for each latent value, other than those of independent groups."""
    structure = program.structure
    for axis in structure.axes:
        fixed = [site for site in axis.sites if site in structure.latent]
        if fixed and axis.name in resized and axis.name != structure.group_axis:
            raise UnsupportedModelError(
                f"The length of '{axis.name}' cannot vary: the latent site '{fixed[0]}' runs along it, and "
                "its entries are not independent groups. Train one guide for each size."
            )
