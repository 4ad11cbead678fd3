"""The tails, shape and order of each data set's rows.

A guide's summaries hold only what its training needed, so a fault that the parameters can absorb leaves no
trace in them. These statistics have no location or scale, and do show it.
"""

import torch
from torch import Tensor

from pyro_amortize.nn.features import sample_rows
from pyro_amortize.nn.tables import Rows, Table, extract
from pyro_amortize.program.layout import Datasets
from pyro_amortize.summaries.moments import MAX_COLUMNS, table_moments

STATISTICS = (
    *("largest value", "smallest value", "skewness", "kurtosis", "mean absolute deviation"),
    *("correlation between neighbours", "trend"),
)
MAX_TESTED = 6  # columns of a table
ARRANGED = 0.5  # a correlation between neighbouring covariates, which shows that the user arranged the rows


def shape_statistics(tables: list[Table], data: Datasets) -> tuple[Tensor, list[str]]:
    """(B, K), and the name of each."""
    parts, names = [torch.zeros(len(data), 0, device=_device(data))], []
    for table in tables:
        for rows, covariates, labels in _tested(table, data):
            parts.append(_statistics(rows, covariates, is_set=table.form not in ("series", "image")).float())
            names += [f"{statistic} of {label}" for label in labels for statistic in STATISTICS]
    return torch.cat(parts, 1), names


def _device(data: Datasets) -> torch.device:
    return next(iter(data.observed.values()), torch.zeros(0)).device


def _tested(table: Table, data: Datasets) -> list[tuple[Rows, int, list[str]]]:
    """Rows whose first so many columns are covariates, with a label for each other column."""
    labels = [f"'{v.name}'" + f", column {j}" * (v.columns > 1) for v in table.data for j in range(v.columns)]
    if table.samples:
        firsts = [labels[start - table.covariates].partition(", column")[0] for start, *_ in table.samples]
        samples = sample_rows(table, extract(table, data).values)
        return [(rows, 0, [name] * rows.values.shape[2]) for rows, name in zip(samples, firsts, strict=True)]
    if table.form == "vector" or table.flags or not labels or any(v.classes > 1 for v in table.data):
        return []
    rows, labels = extract(table, data), labels[:MAX_TESTED]
    covariates = table.covariates if table.covariates + len(labels) <= MAX_COLUMNS else 0
    values = rows.values[..., table.covariates - covariates : table.covariates + len(labels)]
    return [(Rows(values, rows.present), covariates, labels)]


def _statistics(rows: Rows, covariates: int, is_set: bool) -> Tensor:
    """Each column's `STATISTICS`, of what a regression on the columns before it leaves."""
    present = rows.present[..., None]
    whitened, count = table_moments(rows.values, rows.present, covariates)[1], present.sum(1).clamp_min(1)
    z, position = whitened[..., covariates:], (present.cumsum(1) - 0.5) / count[:, None] - 0.5
    squares, neighbours = z.square(), (whitened[:, 1:] * whitened[:, :-1]).sum(1) / count
    order = (
        torch.stack([neighbours[:, covariates:], (z * position).sum(1) / count], 2) * count[..., None].sqrt()
    )
    if is_set:  # its rows may have been sorted, which says nothing about the model
        steps = rows.values.diff(dim=1) * (present[:, 1:] & present[:, :-1])
        is_sorted = ((steps >= 0).all(1) != (steps <= 0).all(1)).any(1)
        order *= ~(is_sorted | (neighbours[:, :covariates].abs() > ARRANGED).any(1))[:, None, None]
    moments = [power.sum(1) / count for power in (squares * z, squares.square(), z.abs())]
    return torch.cat([torch.stack([z.amax(1), z.amin(1), *moments], 2), order], 2).flatten(1)
