"""Reading ragged data into a few batches, with scalar arguments as data.

Along one axis, each argument is lengthened by repeats of its last row, whose terms get a weight of zero. That
is right only if the model reads neither the length nor a statistic such as `x.mean()`. So the result is
compared with a plain run on one data set of every length, and for all of them with another padding. Any doubt
leaves the data sets as they were.
"""

import logging
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyro_amortize.density.joint import given_at
from pyro_amortize.program.calls import Call
from pyro_amortize.program.checks import trial_points
from pyro_amortize.program.execution import Instance, log_probs
from pyro_amortize.program.layout import Datasets, Layout, Padding
from pyro_amortize.program.program import Program
from pyro_amortize.program.reading import OnError, PlacedData, bind_all, raise_error, read_calls
from pyro_amortize.program.structure import Axis

logger = logging.getLogger(__name__)

Calls = dict[int, Call]  # by position


def read_padded(
    program: Program,
    datasets: Iterable[object],
    many: bool,
    on_error: OnError | None = None,
    axes: Collection[str] | None = None,
) -> list[PlacedData]:
    """As `reading.read`, but a batch may hold several lengths of one of `axes`, which by default are all."""
    on_error = on_error or partial(raise_error, many)
    calls = bind_all(program, datasets, many, on_error)
    batches: list[PlacedData] = []
    if len({call.key for call in calls.values()}) > 1 and _may_pad(program):
        axis = _most_ragged(program, calls, axes)
        for members, lengths in _families(program, calls, axis):
            for size, own in _buckets(lengths):
                found = _Bucket(program, {i: members[i] for i in own}, lengths, axis, size).read()
                done = {index for positions, _ in found for index in positions.tolist()}
                batches += found
                calls = {index: call for index, call in calls.items() if index not in done}
    return batches + read_calls(program, calls, on_error)


def _may_pad(program: Program) -> bool:
    structure = program.structure
    is_plain = not (structure.no_density or structure.sums_discrete or structure.imputed)
    return is_plain and program.evaluation.method == "vmap"


def _length(call: Call, axis: Axis | None) -> int:
    """Zero unless the call's arguments agree on one."""
    if axis is None:
        return 1
    found: set[tuple[int, ...]] = {
        call.arrays[name].shape[dim : dim + 1] for name, dim in axis.arguments.items() if name in call.arrays
    }
    found |= {(call.numbers[name],) for name in axis.counts if name in call.numbers}
    return int(sum(found.pop())) if len(found) == 1 else 0


def _most_ragged(program: Program, calls: Calls, allowed: Collection[str] | None) -> Axis | None:
    latent, shapes = set(program.structure.latent), {call.key: call for call in calls.values()}.values()
    counts = [
        (len({_length(call, axis) for call in shapes}), axis)
        for axis in program.structure.axes
        if latent.isdisjoint(axis.sites) and (allowed is None or axis.name in allowed)
    ]
    count, axis = max(counts, key=lambda pair: pair[0], default=(0, None))
    return axis if count > 1 else None


def _families(program: Program, calls: Calls, axis: Axis | None) -> Iterable[tuple[Calls, dict[int, int]]]:
    """Calls that differ only in their length and in scalars that vmap can batch, with their lengths."""
    loose = {*program.evaluation.stand_ins, *(axis.counts if axis else ())}

    def kind(call: Call) -> Hashable:
        names = [entry[0] for entry in call.key]
        shapes = [
            [size for dim, size in enumerate(array.shape) if not axis or dim != axis.arguments.get(name)]
            for name, array in call.arrays.items()
        ]
        free = call.arrays.keys() | call.labels.keys() | (loose & call.numbers.keys())
        rest = [entry for entry in call.key if entry[0] not in free]
        return tuple(names), tuple(map(tuple, shapes)), tuple(rest)

    known: dict[Hashable, tuple[Hashable, int]] = {}
    families: dict[Hashable, tuple[Calls, dict[int, int]]] = defaultdict(lambda: ({}, {}))
    for index, call in calls.items():
        if call.key not in known:
            known[call.key] = kind(call), _length(call, axis)
        family, length = known[call.key]
        if length:
            families[family][0][index], families[family][1][index] = call, length
    return families.values()


def _buckets(lengths: dict[int, int], rows_per_batch: int = 20_000) -> list[tuple[int, list[int]]]:
    """Sizes, each with its members. A further batch must save as many rows as its overhead is worth.

    A size has four significant bits, so that the graphs of one run serve the next.
    """
    order = sorted(lengths, key=lengths.__getitem__)
    steps = [2 ** max(lengths[index].bit_length() - 4, 0) for index in order]
    sizes = np.array([-(-lengths[index] // step) * step for index, step in zip(order, steps, strict=True)])

    def split(start: int, end: int) -> list[tuple[int, list[int]]]:
        saved = (sizes[end - 1] - sizes[start:end]) * np.arange(1, end - start + 1)
        if saved.max() <= rows_per_batch:
            is_even = lengths[order[start]] == lengths[order[end - 1]]
            return [(lengths[order[start]] if is_even else int(sizes[end - 1]), order[start:end])]
        middle = start + int(saved.argmax()) + 1
        return split(start, middle) + split(middle, end)

    return split(0, len(order))


class _Bucket:
    """Calls that are to be padded to one `size`."""

    def __init__(
        self, program: Program, calls: Calls, lengths: dict[int, int], axis: Axis | None, size: int
    ) -> None:
        self.program, self.calls, self.lengths, self.axis, self.size = program, calls, lengths, axis, size
        first, counts = next(iter(calls.values())), axis.counts if axis else []
        self.counts = {name: size for name in counts if name in first.numbers}
        self.scalars = [
            name
            for name, value in first.numbers.items()
            if name not in counts and any(call.numbers[name] != value for call in calls.values())
        ]

    def read(self) -> list[PlacedData]:
        """The batches that can be trusted. A bad data set is left out, for the plain reading to report."""
        if len({call.key for call in self.calls.values()}) == 1:
            return []
        try:
            padded = {index: self._padded(call, self.lengths[index]) for index, call in self.calls.items()}
            batches = read_calls(self.program, padded, lambda *_: None, only_together=True)
            return [(positions, self._verified(positions.tolist(), data)) for positions, data in batches]
        except Exception as error:  # whatever the model makes of padding, the data sets as given may be fine
            logger.info("The data sets are not padded: %r", error)
            return []

    def _padded(self, call: Call, length: int) -> Call:
        leaves: dict[str, Any] = dict(self.counts)
        rows = torch.arange(self.size).clamp_max_(length - 1)
        for name, dim in self.axis.arguments.items() if self.axis else ():
            if name in call.arrays:
                leaves[name] = call.arrays[name].index_select(dim, rows.to(call.arrays[name].device))
        return call.replace(leaves, varying=self.scalars)

    @torch.no_grad()
    def _verified(self, positions: list[int], data: Datasets) -> Datasets:
        program, calls = self.program, [self.calls[index] for index in positions]
        lengths = [self.lengths[index] for index in positions]
        rows = {length: row for row, length in enumerate(lengths)}
        z = trial_points(program, data[:1], 2)[:, 1:]
        given, layouts, shapes, terms = given_at(data.layout, z[0, 0]), {}, {}, []
        with program.model.isolated():
            for length, call in [(0, data.call), *((length, calls[row]) for length, row in rows.items())]:
                visits = Instance(program.model, program.structure, call).run(given, given)
                own = log_probs(visits)
                layouts[length] = Layout(visits, call, program.structure)
                shapes[length] = {name: term.shape for name, term in own.items()}
                parts = [*own.values(), *(visits[name].log_jacobian for name in given)]
                terms.append(torch.cat([part.flatten() for part in parts]).double().cpu().numpy())
        weights = self._weights(shapes.pop(0), [shapes[length] for length in lengths], z)
        padding = Padding(
            self.axis.name if self.axis else None, self.size, z.new_tensor(lengths).long(), weights, layouts
        )
        origins = torch.arange(len(data), device=z.device)
        data = replace(data, calls=calls, origins=origins, padding=padding)
        found, refilled = (
            program.log_joint(part, z.expand(len(data), -1, -1))[:, 0]
            for part in (data, self._refilled(data))
        )
        for value, own_terms in zip(found[list(rows.values())].tolist(), terms[1:], strict=True):
            if not abs(value - float(own_terms.sum())) <= 1e-4 + 3e-6 * np.abs(own_terms).sum() < np.inf:
                raise ValueError("Padding changes the density.")
        if not (torch.isclose(found, refilled, rtol=1e-5, atol=1e-4) | ~refilled.isfinite()).all():
            raise ValueError("The density depends on what the padding holds.")
        return data

    def _refilled(self, data: Datasets) -> Datasets:
        """Padded with each data set's rows over again. A last row of zeros would hide an `x.sum()`."""
        assert data.padding is not None
        lengths, leaves = data.padding.lengths[:, None], dict(data.leaves)
        steps = torch.arange(max(self.size, len(data)), device=lengths.device)
        for name, dim in self.axis.arguments.items() if self.axis else ():
            if name in leaves:
                rows = leaves[name].movedim(dim + 1, 1)[
                    steps[: len(data), None], steps[: self.size] % lengths
                ]
                leaves[name] = rows.movedim(1, dim + 1)
        return replace(data, leaves=leaves, observed={})

    def _weights(
        self, padded: dict[str, torch.Size], shapes: list[dict[str, torch.Size]], like: Tensor
    ) -> dict[str, Tensor]:
        """One within each data set's own shape. Masks are slower, but past its end a series may overflow."""
        weights = {}
        for name, shape in padded.items():
            if any(own.get(name) != shape for own in shapes):
                inside = like.new_tensor([name in own for own in shapes]).bool().view(-1, *[1] * len(shape))
                ends = like.new_tensor([own.get(name, shape) for own in shapes])
                for dim, size in enumerate(shape):
                    if (ends[:, dim] != size).any():
                        steps = torch.arange(size, device=like.device).view(-1, *[1] * (len(shape) - dim - 1))
                        inside = inside & (steps < ends[:, dim].view(-1, *[1] * len(shape)))
                weights[name] = inside.to(like.dtype) if self.axis and self.axis.exchangeable else inside
        return weights
