"""What a guide was trained on, so that data beyond it can be recognised."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pyro_amortize.configs import Config
from pyro_amortize.criteria import CRITERIA
from pyro_amortize.nn.shapes import shape_statistics
from pyro_amortize.nn.tables import Table, extract
from pyro_amortize.nn.truncation import Truncation
from pyro_amortize.program.layout import Datasets
from pyro_amortize.program.structure import Structure
from pyro_amortize.summaries.outliers import OutlierScore

REFERENCE = 1000
MARGIN = 0.1  # of a covariate's range, since the range is that of a finite sample


@dataclass(frozen=True)
class CoverageConfig(Config):
    """The sizes of a `TrainingRange`.

    Attributes:
        tables: How the data are laid out.
        lengths: The least and the greatest trained length of each axis.
        features: The length of a data set's summary.
        of_data: For a guide fitted to a density: the data count as covariates, since nothing simulated them.
        reference: The number of simulated summaries that are kept.
        shapes: The number of statistics of the data's tails, shape and order.
        truncation: The number of ellipsoids and of coordinates, if the prior was truncated.
    """

    tables: list[Table]
    lengths: dict[str, list[int]]
    features: int
    of_data: bool
    reference: int = REFERENCE
    truncation: list[int] | None = None
    shapes: int = 0


class Oddness(NamedTuple):
    """How unlike the simulations some data sets are.

    Attributes:
        p: From both tests, by Šidák's correction. NaN where there were too few simulations to say.
        summary_p: From the guide's summaries alone.
        findings: In words, for the data sets whose tails, shape or order are odd.
    """

    p: Tensor
    summary_p: Tensor
    findings: dict[int, str]


class TrainingRange(nn.Module):
    """The trained lengths of the axes, the ranges of the covariates, and how typical a summary is."""

    ranges: Tensor
    is_fixed: Tensor
    checksum: Tensor

    def __init__(self, config: CoverageConfig) -> None:
        super().__init__()
        self.config = config
        self.tables, self.lengths, self.of_data = config.tables, config.lengths, config.of_data
        columns = sum(3 * self._columns(table) for table in self.tables)
        self.register_buffer("ranges", torch.zeros(2, columns, dtype=torch.float64))
        # Values that never varied are the user's own, so only a sum of them is kept.
        self.register_buffer("is_fixed", torch.zeros(columns, dtype=torch.bool))
        self.register_buffer("checksum", torch.zeros((), dtype=torch.float64))
        self.outliers = OutlierScore(config.features, config.reference)
        self.shapes = OutlierScore(config.shapes, config.reference) if config.shapes else None
        self.truncation = Truncation(*config.truncation) if config.truncation else None

    @property
    def identifies_data(self) -> bool:
        """Whether the checksum is that of one data set's observed values, and so a hash of them."""
        return self.of_data and len(self.is_fixed) > 0 and bool(self.is_fixed.all())

    def truncate(self, region: Truncation | None) -> None:
        """Note that training saw only the latents in `region`."""
        self.truncation = region
        self.config = replace(self.config, truncation=list(region.loc.shape) if region else None)

    def fit_ranges(self, seen: Sequence[Datasets]) -> None:
        extents = torch.cat([self._extents(data) for data in seen])
        least, most = extents.nan_to_num(torch.inf).amin(0), extents.nan_to_num(-torch.inf).amax(0)
        self.is_fixed.copy_(least == most)
        self.checksum.copy_(self._checksum(least))
        # A column's least, mean and greatest share one range, unless they are the data themselves.
        if not self.of_data:
            least, most = (
                least.view(-1, 3).amin(1).repeat_interleave(3),
                most.view(-1, 3).amax(1).repeat_interleave(3),
            )
        margin = MARGIN * (most - least) + 1e-6 * most.abs().maximum(least.abs())
        self.ranges.copy_(torch.stack([least - margin, most + margin]).masked_fill(self.is_fixed, torch.nan))

    def in_range(self, structure: Structure, data: Datasets) -> Tensor:
        extents = self._extents(data)
        outside = ((extents < self.ranges[0]) | (extents > self.ranges[1])).any(1)
        outside |= ~torch.isclose(self._checksum(extents), self.checksum, rtol=1e-6, atol=1e-6)
        lengths: dict[str, Any] = data.lengths(structure)
        if data.padding and data.padding.axis:
            lengths[data.padding.axis] = data.padding.lengths
        for name, (least, most) in self.lengths.items():
            outside |= (lengths.get(name, least) < least) | (lengths.get(name, least) > most)
        return ~outside

    def oddness(self, summaries: Tensor, data: Datasets) -> Oddness:
        """Compare data sets, and a guide's summaries of them, with the simulations."""
        p = self.outliers(summaries) if self.outliers.count else summaries.new_full((len(data),), torch.nan)
        if self.shapes is None or not self.shapes.count:
            return Oddness(p, p, {})
        statistics, names = shape_statistics(self.tables, data)
        shape_p = self.shapes(statistics)
        rows = (shape_p < CRITERIA.min_outlier_p).nonzero()[:, 0]
        found = zip(*(part.tolist() for part in (rows, *self.shapes.oddest(statistics[rows]))), strict=True)
        findings = {
            row: f"the {names[at]} is too {'high' if is_high else 'low'}" for row, at, is_high in found
        }
        least = p.minimum(shape_p)
        return Oddness(least * (2 - least), p, findings)

    def _checksum(self, extents: Tensor) -> Tensor:
        weights = torch.arange(2, 2 + len(self.is_fixed), device=extents.device).double().sqrt()
        return (extents.nan_to_num(0, 0, 0).asinh() * weights * self.is_fixed).sum(-1)

    def _columns(self, table: Table) -> int:
        return table.columns if self.of_data else table.covariates

    def _extents(self, data: Datasets) -> Tensor:
        parts = [self.ranges.new_zeros(len(data), 0)]
        for table in self.tables:
            if columns := self._columns(table):
                rows = extract(table, data)
                values = torch.where(rows.present[..., None], rows.values[..., :columns], torch.nan)
                mean = values.nanmean(1, keepdim=True)
                values = torch.where(values.isnan(), mean, values)
                parts.append(torch.stack([values.amin(1), mean[:, 0], values.amax(1)], -1).flatten(1))
        return torch.cat(parts, 1)
