"""Predictions of a model that reads its own past: the data that are given stay, and NaN is forecast."""

from collections.abc import Callable
from dataclasses import replace

import torch

from pyro_amortize.program.execution import UNKNOWN, Instance, RunHandler, Values, Visits, values_of


def without_gaps(instance: Instance) -> Instance:
    """With copies of the series that hold 1 for NaN, since most supports have that value."""
    zero = 0 if instance.zero is None else instance.zero
    series = {name: instance.call.arrays[name] for name in instance.structure.autoregressive_args}
    return replace(
        instance, leaves={name: (x.nan_to_num(1) + zero).to(x.dtype) for name, x in series.items()}
    )


def missing_values(filled: Instance, visits: Visits) -> Values:
    """For each site of a plain run that observes a view of a series, which of its values are missing."""
    gaps = {}
    for series, copy in filled.leaves.items():
        flags = torch.empty_like(copy, dtype=torch.bool).copy_(filled.call.arrays[series].isnan())
        for name, visit in visits.items():
            if (
                view := visit.argument
            ) is not None and view.untyped_storage().data_ptr() == copy.untyped_storage().data_ptr():
                gaps[name] = flags.as_strided(view.shape, view.stride(), view.storage_offset())
    return gaps


def forecast(instance: Instance, handler: Callable[..., RunHandler], given: Values, gaps: Values) -> Visits:
    """One run's visits. `handler` makes a `Forward` from an instance, the given values and its options."""
    filled, dim = without_gaps(instance), min(instance.structure.stepwise, 0)
    first = filled.run_with(handler(filled, given))
    latents, written = values_of(first, *UNKNOWN), [name for name, gap in gaps.items() if gap.any()]
    if not instance.structure.stepwise:
        kept = {name: first[name].argument for name in gaps if name not in written}
        return filled.run_with(handler(filled, latents | kept, written=written))
    flags = [gaps[name].movedim(dim, 0).reshape(gaps[name].shape[dim], -1).any(1) for name in written]
    for row in sorted({row for own in flags for row in own.nonzero()[:, 0].tolist()}):
        filled.run_with(handler(filled, latents, written=written, row=row))
    visits = filled.run_with(handler(filled, latents))
    for name in gaps:
        visits[name].value = visits[name].argument  # type: ignore[assignment]
    return visits
