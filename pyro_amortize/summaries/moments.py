"""Each data set's own moments, which carry most of a posterior's location and scale."""

import torch
from torch import Tensor

MAX_COLUMNS = 16  # beyond this, a table's correlations are too many to pass on
FLOOR = 1e-24
LEVELS = (0, 0.1, 0.5, 0.9, 1)


def table_moments(rows: Tensor, present: Tensor, covariates: int) -> tuple[Tensor, Tensor]:
    """The moments (B, K) of float64 `rows` (B, N, C), and the rows whitened by them.

    With covariance L L' and L = A D, A unit lower triangular, row j of I - inv(A) regresses column j on the
    earlier ones, inv(A) mean gives the intercepts, and D the residual scales. The first `covariates` columns
    may be collinear, and get a firmer ridge.
    """
    columns = rows.shape[2]
    weights = present.to(rows.dtype)[..., None]
    count = weights.sum(1).clamp_min(1)
    mean = (rows * weights).sum(1) / count
    centred = (rows - mean[:, None]) * weights
    if columns == 1 or columns > MAX_COLUMNS:
        scale = (centred.square().sum(1) / count + FLOOR).sqrt()
        return torch.cat([mean, scale.log()], 1), centred / scale[:, None]

    covariance = centred.mT @ centred / count[..., None]
    scale = (covariance.diagonal(dim1=1, dim2=2) + FLOOR).sqrt()
    ridge = torch.where(torch.arange(columns, device=rows.device) < covariates, 1e-6, 1e-13)
    correlation = covariance / (scale[:, None] * scale[..., None])
    correlation.diagonal(dim1=1, dim2=2).copy_(1 + ridge.to(rows.dtype))
    factor = scale[..., None] * torch.linalg.cholesky_ex(correlation).L
    residual = factor.diagonal(dim1=1, dim2=2)
    identity = torch.eye(columns, dtype=rows.dtype, device=rows.device)
    whitening = torch.linalg.solve_triangular(factor, identity, upper=False)
    inverse = residual[..., None] * whitening
    below = torch.tril_indices(columns, columns, -1, device=rows.device)
    intercepts = (inverse @ mean[..., None])[:, 1:, 0]
    parts = [mean, scale.log(), residual[:, 1:].log(), intercepts, -inverse[:, below[0], below[1]]]
    return torch.cat(parts, 1).nan_to_num(0, 0, 0), (centred @ whitening.mT).nan_to_num(0, 0, 0)


def table_quantiles(rows: Tensor, present: Tensor) -> Tensor:
    """Each column's extremes and some quantiles between them, (B, K), for `rows` (B, N, C)."""
    ordered = rows.masked_fill(~present[..., None], torch.inf).sort(1).values
    ranks = ((present.sum(1, keepdim=True) - 1).clamp_min(0) * rows.new_tensor(LEVELS)).round().long()
    return ordered.take_along_dim(ranks[..., None], 1).flatten(1).nan_to_num(0, 0, 0)


def group_moments(
    rows: Tensor, present: Tensor, group: Tensor, num_groups: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Each group's count (B, G, 1) and means (B, G, C), and the rows less their group's mean."""
    weights = present.to(rows.dtype)[..., None]
    index = group[..., None].expand_as(rows)
    counts = rows.new_zeros(len(rows), num_groups, 1).scatter_add(1, group[..., None], weights)
    sums = rows.new_zeros(len(rows), num_groups, rows.shape[2]).scatter_add(1, index, rows * weights)
    means = sums / counts.clamp_min(1)
    return counts, means, (rows - means.gather(1, index)) * weights


def inliers(rows: Tensor, present: Tensor, limit: float = 3.0) -> Tensor:
    """The present rows (B, N) that lie within `limit` robust sds of the median, in every column."""
    values = rows.masked_fill(~present[..., None], torch.nan)
    distances = (values - values.nanmedian(1, keepdim=True).values).abs()
    spread = 1.48 * distances.nanmedian(1, keepdim=True).values
    return present & ((distances <= limit * spread) | (spread == 0)).all(2)
