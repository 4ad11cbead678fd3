"""A permutation test of whether simulated rows are exchangeable, for models with no density to permute."""

import torch
from torch import Tensor


def looks_exchangeable(rows: Tensor, num_shuffles: int = 80, max_score: float = 6.0) -> bool:
    """Whether `rows` (simulations, length, columns), all from one set of parameters, show no order.

    Shuffling each simulation's rows leaves exchangeable data as likely as they were. So the statistics of
    order must lie within `max_score` standard deviations of their mean over shuffles.
    """
    columns = rows.double().transpose(1, 2).contiguous()
    ordered = columns.sort().values
    ranks = torch.searchsorted(ordered, columns) + torch.searchsorted(ordered, columns, right=True)
    ranks = _standardised(ranks.float().transpose(1, 2))
    features = torch.cat([ranks, _standardised(ranks.abs())], -1)  # for location, and for spread

    def shuffled() -> Tensor:
        order = torch.rand(features.shape[:2], device=rows.device).argsort(1)
        return features.gather(1, order[..., None].expand_as(features))

    null = torch.stack([_statistics(shuffled()) for _ in range(num_shuffles)])
    return bool((_statistics(features) - null.mean(0) <= max_score * null.std(0) + 1e-4).all())


def _standardised(values: Tensor) -> Tensor:
    centred = values - values.mean(1, keepdim=True)
    return centred / centred.square().mean(1, keepdim=True).sqrt().clamp_min(1e-3)


def _statistics(features: Tensor) -> Tensor:
    """Effects of position, slow or periodic movement, and dependence between neighbours."""
    by_position = features.mean(0).square()
    power = torch.fft.rfft(features, dim=1, norm="ortho")[:, 1:].abs().square().mean((0, 2))
    lagged = [torch.einsum("snc,snd->cd", features, features.roll(lag, 1)) for lag in (1, 2)]
    neighbours = torch.stack(lagged).square().sum() / features.numel()
    return torch.stack([by_position.sum(), by_position.max(), power[0], power.max(), neighbours])
