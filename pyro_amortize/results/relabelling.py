"""Draws of a mixture, whose components can swap their labels, in one labelling."""

from dataclasses import replace

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from pyro_amortize.density.labels import SiteLabels
from pyro_amortize.program.execution import Values
from pyro_amortize.randomness import seeded
from pyro_amortize.results.run import Draws, Run
from pyro_amortize.samplers.tensors import spaced

ROUNDS, COMPARED = 2, 32
NARROWING = 0.6  # of an sd by relabelling, which shows swaps. Sorting a few independent draws gives less.


@torch.no_grad()
def relabelled(run: Run) -> Run:
    """The same run, with any labels that leave the density as it is matched from draw to draw."""
    with seeded(0):
        labels = _labels(run.require_draws()[0])
        return replace(run, parts=[_relabelled(part, labels) for part in run.parts]) if labels else run


@torch.no_grad()
def swapping_sites(run: Run) -> list[str]:
    """The sites whose labels swap between the draws of the first few data sets."""
    if not run.parts or not run.is_whole:
        return []
    part = run.parts[0][:8]
    with seeded(0):
        if not (labels := _labels(part)):
            return []
        after = _relabelled(part, labels).values
    names = list(dict.fromkeys(name for name, _ in labels.axes))
    return names * any((after[name].std(1) < NARROWING * part.values[name].std(1)).any() for name in names)


def _labels(part: Draws) -> SiteLabels | None:
    can_swap = not part.program.structure.no_density and part.is_whole and part.num_draws > 1
    return SiteLabels.of(part.program, part.data) if can_swap else None


def _relabelled(part: Draws, found: SiteLabels) -> Draws:
    program, data, labels = part.program, part.data, replace(found, program=part.program, data=part.data)
    z = program.unconstrain(data, part.values)
    values = {name: value.double() for name, value in part.values.items() if name in dict(labels.axes)}
    rows = [
        values[name].movedim(2 + dim, 2).flatten(3) if values[name].dim() > 3 else values[name][..., None]
        for name, dim in labels.axes
        if [n for n, _ in labels.axes].count(name) == 1
    ]
    order = _matching(torch.cat(rows, 3))
    holds = labels.is_symmetric(spaced(z, COMPARED), spaced(order, COMPARED))
    order = order.where(holds[:, None, None], torch.arange(order.shape[2], device=order.device))
    moved: Values = dict(part.values)
    for name, dim in labels.axes:
        along = moved[name].movedim(2 + dim, 2)
        index = order.view(*order.shape, *[1] * (along.dim() - 3))
        moved[name] = along.take_along_dim(index, 2).movedim(2, 2 + dim)
    # Each row's own label is drawn again, given the components as they now are.
    drawn = program.complete(data, program.unconstrain(data, moved))
    return replace(
        part, values={name: moved[name] if name in data.layout.latent else drawn[name] for name in moved}
    )


def _matching(components: Tensor) -> Tensor:
    """For values (data sets, draws, labels, k), the order of each draw's labels.

    They are sorted by the value that parts them best. Then each draw is matched to the labels' means and
    sds, as in k-means (Stephens 2000, https://doi.org/10.1111/1467-9868.00265).
    """
    within = components.sort(2).values.var(1).mean(1) / components.flatten(1, 2).var(1)
    best = within.nan_to_num(1).argmin(1)[:, None, None, None]
    order = components.take_along_dim(best, 3)[..., 0].argsort(2)
    for _ in range(ROUNDS):
        sorted_ = components.take_along_dim(order[..., None], 2)
        mean, sd = sorted_.mean(1)[:, None, :, None], sorted_.std(1)[:, None, :, None] + 1e-30
        costs = ((components[:, :, None] - mean) / sd).square().sum(4).nan_to_num(1e30, 1e30).flatten(0, 1)
        nearest = costs.argmin(2)
        for row in (nearest.sort(1).values.diff() == 0).any(1).nonzero()[:, 0].tolist():
            nearest[row] = torch.as_tensor(linear_sum_assignment(costs[row].cpu())[1])
        order = nearest.view_as(order)
    return order
