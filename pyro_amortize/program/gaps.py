"""Simulated sites that are incomplete: those with gaps, and those whose number of rows varies.

Both become a site of one shape with a mask. A simulation that is too long for that shape is dropped. This
depends on its data alone, so it leaves the posterior of every shorter data set as it is.
"""

import warnings
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor

from pyro_amortize.arguments import Copier
from pyro_amortize.errors import DataError
from pyro_amortize.program.calls import Call
from pyro_amortize.program.learned import stacked
from pyro_amortize.program.model import Model
from pyro_amortize.program.simulated import Simulated
from pyro_amortize.program.structure import Structure
from pyro_amortize.randomness import seeded

FIRST_RUNS, RUNS_IF_RAGGED = 4, 48
HEADROOM = 2  # over the longest of those runs, and the example


def find_gaps(model: Model, call: Call, structure: Structure) -> Structure:
    """With `gapped` and `ragged` set, from the example and a few runs of the model from its prior."""
    pilot = _Pilot(structure)
    with seeded(0), torch.no_grad(), model.isolated(), warnings.catch_warnings(action="ignore"):
        for run in range(RUNS_IF_RAGGED):
            with suppress(Exception), pilot:  # the analysis reports what is wrong with the model
                call.invoke(model.function, Copier()(call.values))
            if not pilot.shapes or (run + 1 >= FIRST_RUNS and not pilot.has_two_lengths):
                break
    ragged = pilot.stated
    for name, shapes in pilot.shapes.items():
        if len({shape[0] for shape in shapes}) > 1:
            longest = max(shapes)
            ragged[name] = [HEADROOM * max(longest[0], pilot.lengths.get(name, 0)), *longest[1:]]
    gapped = [name for name in dict.fromkeys([*structure.gapped, *pilot.gapped]) if name not in ragged]
    return replace(structure, ragged=ragged | dict(structure.ragged), gapped=gapped)


class _Pilot(Messenger):
    """Notes the shapes that simulators return, where the plates and the data do not fix them."""

    def __init__(self, structure: Structure) -> None:
        super().__init__()
        self.declared = structure.declared
        self.shapes: dict[str, list[tuple[int, ...]]] = defaultdict(list)
        self.lengths: dict[str, int] = {}  # of the example's data
        self.stated: dict[str, list[int]] = {}
        self.gapped: list[str] = []

    @property
    def has_two_lengths(self) -> bool:
        return any(
            len({self.lengths.get(name, shapes[0][0]), *(shape[0] for shape in shapes)}) > 1
            for name, shapes in self.shapes.items()
            if shapes
        )

    def _pyro_sample(self, msg: Any) -> None:
        name, site = msg["name"], msg["fn"]
        if not isinstance(site, Simulated):
            return
        if name.endswith("_unobserved"):  # of `obs_mask`
            msg["value"], msg["done"] = torch.zeros(()), True
            return
        if msg["value"] is None and name not in self.declared:
            return
        data = None if msg["value"] is None else torch.as_tensor(as_data(msg["value"]))
        has_mask = msg["mask"] is not None or site.present is not None
        if has_mask and data is not None:  # so that `obs_mask` can merge its two sites
            site.settle(data.shape, {})
            site.masked_event_dims = masked_event_dims(name, msg["mask"], site)
        elif site.has_gaps or (data is not None and bool(data.isnan().any())):
            self.gapped.append(name)
        if site.batch_shape or site.batched or has_mask or (data is not None and not data.dim()):
            return
        if site.max_events:
            has_rows = data is not None and (data.numel() or data.dim() > 1)
            self.stated[name] = [
                site.max_events,
                *(data if data is not None and has_rows else site.once()).shape[1:],
            ]
        elif site.can_simulate:
            self._note(name, site, data)

    def _note(self, name: str, site: Simulated, data: Tensor | None) -> None:
        shapes = self.shapes[name]
        if data is not None:
            self.lengths[name] = len(data)
        rows = site.once()
        if not rows.dim() and not rows.isnan():
            del self.shapes[name]
        elif not rows.isnan().any():
            shapes.append(tuple(rows.shape))


def as_data(value: Any) -> Any:
    """A simulated site's observed value: a tuple's parts side by side, and NaN under a NumPy mask."""
    if isinstance(value, np.ma.MaskedArray):
        return torch.as_tensor(np.ma.filled(value.astype(float), np.nan))
    return stacked(tuple(map(as_data, value))) if isinstance(value, tuple) else value


def padded(name: str, value: Any, ragged: Mapping[str, list[int]]) -> Tensor:
    """The data at a ragged site, followed by rows of NaN."""
    rows, (most, *row) = (
        stacked(value) if isinstance(value, pd.Series) else torch.as_tensor(value),
        ragged[name],
    )
    if not rows.dim() or (rows.numel() and list(rows.shape[1:]) != row):
        raise DataError(
            f"The data at site '{name}' have shape {tuple(rows.shape)}, but its simulations have "
            f"({', '.join(map(str, ['rows', *row]))})."
        )
    if len(rows) > most:
        raise DataError(
            f"The data at site '{name}' have {len(rows):,} rows, and the guide reads at most {most:,}. Check "
            "that the priors allow so many, and train with a larger max_events= in pa.Simulated."
        )
    rows = rows.reshape(len(rows), *row).to(torch.promote_types(rows.dtype, torch.get_default_dtype()))
    return torch.cat([rows, torch.full((most - len(rows), *row), torch.nan, dtype=rows.dtype)])


def masked_event_dims(name: str, mask: Any, site: Simulated) -> int:
    """A mask with more dimensions than the elements have goes on along the first ones of a simulation."""
    if not isinstance(mask, Tensor) or (count := mask.dim() - len(site.batch_shape)) <= 0:
        return 0
    shape = site.batch_shape + site.event_shape
    if mask.dim() > len(shape) or any(
        own not in (1, size) for own, size in zip(mask.shape, shape, strict=False)
    ):
        raise DataError(
            f"The mask at site '{name}' has shape {tuple(mask.shape)}, but the data have {tuple(shape)}."
        )
    return count
