"""What all the other terms of a log joint say about the discrete labels of one term.

The forward pass is tensor variable elimination (Obermeyer et al. 2019, arXiv 1902.03210), and the backward
pass is that of the sum-product algorithm. Pyro's own gives only marginals, from which a term that is zero or
that underflows cannot be divided out again.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from pyro_amortize.errors import UnsupportedModelError

Axes = tuple[Hashable, ...]


@dataclass(frozen=True, eq=False)
class Factor:
    """Log densities, with an axis for each of the `labels`, and then one for each of the `plates`.

    Its value is the sum along the plates. A label that lies in a plate is a different one at each index.
    """

    table: Tensor
    labels: Axes
    plates: Axes

    @property
    def sizes(self) -> dict[Hashable, int]:
        return dict(zip(self.labels + self.plates, self.table.shape, strict=True))

    def along(self, axes: Axes) -> Tensor:
        """The table with its axes in this order, and with length 1 along those that it lacks."""
        sizes, own = self.sizes, self.labels + self.plates
        ordered = self.table.permute([own.index(axis) for axis in axes if axis in sizes])
        return ordered.reshape([sizes.get(axis, 1) for axis in axes])


@dataclass(frozen=True)
class _Step:
    """The factors that hold one label, and the one that is left when it is summed out."""

    label: Hashable
    inputs: list[Factor]
    output: Factor


def cavities(factors: Sequence[Factor]) -> dict[Factor, Tensor]:
    """For each entry of each factor, the log weights of its labels, given every other entry.

    The tables have their factors' shapes, and are not normalised. Factors with no label are left out.
    """
    outside: dict[Factor, Tensor] = {}
    for step in reversed(_eliminate(factors)):
        labels, plates = (step.label, *step.output.labels), step.output.plates
        rest = _sum_of_others(_stacked(step.inputs, labels, plates))
        if step.output.labels:
            message = Factor(outside.pop(step.output), step.output.labels, plates)
            rest = rest + message.along(labels + plates)
        for factor, table in zip(step.inputs, rest, strict=True):
            for dim in reversed(range(len(labels))):
                table = table if labels[dim] in factor.labels else table.logsumexp(dim)
            kept = tuple(label for label in labels if label in factor.labels)
            table = Factor(table, kept, plates).along(factor.labels + factor.plates)
            outside[factor] = (table + _siblings(factor, plates)).expand(factor.table.shape)
    return outside


def homes(factors: Iterable[Factor]) -> dict[Hashable, Axes]:
    """The plates that each label lies in: those that all of its factors share."""
    found: dict[Hashable, Axes] = {}
    for factor in factors:
        for label in factor.labels:
            found[label] = tuple(plate for plate in found.get(label, factor.plates) if plate in factor.plates)
    return found


def _sum_of_others(terms: Tensor) -> Tensor:
    """Along the first axis. Subtracting each term from the total would fail on one that is infinite."""
    if len(terms) == 2:  # a label's prior and its point: the usual case, in a fraction of the time
        return terms.flip(0)
    zero = torch.zeros_like(terms[:1])
    before = torch.cat([zero, terms[:-1]]).cumsum(0)
    return before + torch.cat([terms[1:], zero]).flip(0).cumsum(0).flip(0)


def _eliminate(factors: Sequence[Factor]) -> list[_Step]:
    """Labels in the innermost plates go first, and of those the one that makes the smallest table."""
    home, steps = homes(factors), []
    holders: dict[Hashable, dict[Factor, None]] = defaultdict(dict)  # ordered sets, so that results repeat
    choices = {label: factor.sizes[label] for factor in factors for label in factor.labels}
    for factor in factors:
        for label in factor.labels:
            holders[label][factor] = None

    def neighbours(label: Hashable) -> Axes:
        return tuple(dict.fromkeys([label, *(other for held in holders[label] for other in held.labels)]))

    def cost(label: Hashable) -> tuple[int, int]:
        return -len(home[label]), math.prod(choices[other] for other in neighbours(label))

    costs = {label: cost(label) for label in home}
    while costs:
        label = min(costs, key=costs.__getitem__)
        inputs, labels, plates = list(holders[label]), neighbours(label), home[label]
        if not all(set(home[other]) <= set(plates) for other in labels):
            raise UnsupportedModelError(
                f"The discrete sites {list(labels)} lie in crossed plates, so they cannot be summed out of "
                "the log likelihood. Use to_arviz(log_likelihood=False)."
            )
        output = Factor(_stacked(inputs, labels, plates).sum(0).logsumexp(0), labels[1:], plates)
        steps.append(_Step(label, inputs, output))
        del costs[label]
        for other in output.labels:
            for factor in inputs:
                holders[other].pop(factor, None)
            holders[other][output] = None
            costs[other] = cost(other)
    return steps


def _stacked(factors: Sequence[Factor], labels: Axes, plates: Axes) -> Tensor:
    """(factor, *labels, *plates), with each factor summed along its further plates."""
    tables = []
    for factor in factors:
        further = tuple(plate for plate in factor.plates if plate not in plates)
        table = factor.along(further + labels + plates)
        tables.append(table.sum(tuple(range(len(further)))) if further else table)
    return torch.stack(torch.broadcast_tensors(*tables))


def _siblings(factor: Factor, plates: Axes) -> Tensor | float:
    """For each entry, the sum of the factor's other entries that have the same place in `plates`."""
    further = tuple(plate for plate in factor.plates if plate not in plates)
    if not further:
        return 0.0
    table = factor.along(further + factor.labels + plates)
    others = _sum_of_others(table.flatten(0, len(further) - 1)).reshape(table.shape)
    return Factor(others, further + factor.labels, plates).along(factor.labels + factor.plates)
