"""The fixed features of a table, and its rows as a network reads them."""

import math
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from pyro_amortize.nn.tables import Rows, Table
from pyro_amortize.summaries.layers import squash
from pyro_amortize.summaries.moments import inliers, table_moments, table_quantiles
from pyro_amortize.summaries.spectra import (
    autocorrelations,
    common_frequencies,
    image_features,
    series_spectrum,
    thumbnail,
)

POSITION_SCALE = 0.05  # of a step's number, where no covariate gives its time
MAX_COLUMNS = 4  # of data, beyond which a table's spectra and regressions are too many
SHORTEST_SAMPLE, SAMPLE_LAGS = 16, 12


def fitted(table: Table, train_set: list[Rows]) -> Table:
    """With the features that these simulations suggest. Each only adds to what the networks read."""
    if table.is_black_box:
        is_positive = (torch.cat([rows.values[rows.present] for rows in train_set]) > 0).all(0)
        table = replace(table, positive=[j for j in range(table.covariates, table.columns) if is_positive[j]])
    if table.lags and not table.is_ragged:
        length = max(rows.values.shape[1] for rows in train_set)
        longest = [rows for rows in train_set if rows.values.shape[1] == length]
        standard = [table_moments(_data(table, r.values).nan_to_num(), r.present, 0)[1] for r in longest]
        table = replace(table, frequencies=common_frequencies(torch.cat(standard)))
    if table.form == "vector":
        table = replace(table, samples=_samples(table, torch.cat([rows.values[:, 0] for rows in train_set])))
    return table


def _samples(table: Table, values: Tensor) -> list[list[int]]:
    """The variables whose entries all have about one distribution, as independent draws do."""
    found, start = [], table.covariates
    for variable in table.data:
        length = variable.shape[0] if variable.shape else 0
        own, start = values[:, start : start + variable.columns], start + variable.columns
        if length < SHORTEST_SAMPLE or variable.columns > MAX_COLUMNS * length or variable.masked:
            continue
        lower, centre, upper = (
            own[:2000]
            .view(-1, length, variable.columns // length)
            .quantile(own.new_tensor([0.25, 0.5, 0.75]), 0)
        )
        spread = upper - lower
        is_alike = (spread.amax(0) < 2 * spread.amin(0)) & (
            centre.amax(0) - centre.amin(0) < spread.mean(0) / 2
        )
        found += [[start - variable.columns, length, variable.columns // length]] if is_alike.any() else []
    return found


def sample_rows(table: Table, values: Tensor) -> list[Rows]:
    """The `samples` of a vector (B, 1, C), as tables."""
    parts = [
        values[:, 0, start : start + n * width].unflatten(1, (n, width)) for start, n, width in table.samples
    ]
    return [Rows(part, torch.ones_like(part[..., 0], dtype=torch.bool)) for part in parts]


def vector_features(table: Table, raw: Rows) -> list[Tensor]:
    """What a network would need many simulations to compute from the entries of a sample."""
    features = []
    for rows in sample_rows(table, raw.values):
        moments, standard = table_moments(rows.values, rows.present, 0)
        lags = min(SAMPLE_LAGS, standard.shape[1] // 4)
        features += [
            moments,
            table_quantiles(rows.values, rows.present),
            autocorrelations(standard, rows.present, lags),
        ]
    return features


def read_table(table: Table, rows: Rows) -> tuple[list[Tensor], Rows]:
    """A table's fixed features, and its rows for a network: scaled, and whitened by their moments."""
    values, present = rows.values, rows.present
    covariates = values.shape[2] - 1 if table.form == "groups" else table.covariates
    moments, whitened = table_moments(values, present, covariates)
    count = present.sum(1, keepdim=True).double()
    features = [moments, count.log1p(), (1 + count).rsqrt()]
    columns = [squash(values)] if table.patch > 1 else [squash(values), squash(whitened)]
    if table.is_robust:
        kept = inliers(_data(table, values), present)
        features += [
            table_moments(values, kept, covariates)[0],
            kept.sum(1, keepdim=True) / count.clamp_min(1),
        ]
    if table.form == "image":
        standard, images = (
            _data(table, x)[..., :MAX_COLUMNS].unflatten(1, table.grid) for x in (whitened, values)
        )
        features += [image_features(standard), thumbnail(images)]
    if table.form != "series":
        return features, Rows(torch.cat(columns, -1), present)
    features += _series_features(table, values, present)
    if table.centres_gaps:  # the network would otherwise close the gaps, and so shift every season
        columns, present = [*columns, present[..., None].float()], torch.ones_like(present)
    steps = torch.arange(values.shape[1], device=values.device).expand_as(present)[..., None]
    time = (
        POSITION_SCALE / table.patch * steps
        if table.time_column is None
        else values[..., table.time_column, None]
    )
    network_rows = _patched(torch.cat(columns, -1), table.patch).flatten(2)
    network_rows = torch.cat([time[:, :: table.patch].float(), network_rows], -1)
    return features, Rows(network_rows, _patched(present[..., None], table.patch).any(2)[..., 0])


def black_box_features(table: Table, raw: Rows) -> list[Tensor]:
    """What a few simulations teach a pooling network badly: extremes, and moments on a log scale."""
    if not table.is_black_box:
        return []
    features = [table_quantiles(raw.values[..., table.covariates :], raw.present)]
    if table.positive:
        logged = raw.values.clone()
        logged[..., table.positive] = logged[..., table.positive].clamp_min(1e-38).log()
        features.append(table_moments(logged, raw.present, table.covariates)[0])
    return features


def _data(table: Table, values: Tensor) -> Tensor:
    """The columns of the data, without covariates and flags."""
    return values[..., table.covariates : table.covariates + sum(variable.columns for variable in table.data)]


def _patched(rows: Tensor, patch: int) -> Tensor:
    return functional.pad(rows, (0, 0, 0, -rows.shape[1] % patch)).unflatten(1, (-1, patch))


def _series_features(table: Table, values: Tensor, present: Tensor) -> list[Tensor]:
    """Regressions of the data on time, on their own last values and on cycles; and what those leave."""
    steps = torch.arange(values.shape[1], device=values.device).double().expand_as(present)[..., None]
    data, features = values[..., table.covariates :], []
    if data.shape[2] <= MAX_COLUMNS:
        previous = functional.pad(data, (0, 0, 1, -1))
        follows = present & functional.pad(present, (1, -1))
        features.append(table_moments(torch.cat([POSITION_SCALE * steps, data], -1), present, 1)[0])
        features.append(table_moments(torch.cat([previous, data], -1), follows, data.shape[2])[0])
    if table.flat_rows:
        features.append(functional.pad(values, (0, 0, 0, table.flat_rows - values.shape[1])).flatten(1))
    if table.lags:
        angles = 2 * math.pi * steps * values.new_tensor(table.frequencies)
        known = 2 * len(table.frequencies)
        moments, whitened = table_moments(
            torch.cat([angles.cos(), angles.sin(), _data(table, values)], -1), present, known
        )
        features += [moments] * bool(known) + [autocorrelations(whitened[..., known:], present, table.lags)]
        features += [] if table.is_ragged else [series_spectrum(whitened[..., known:])]
    return features
