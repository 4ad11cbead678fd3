"""Learning the coordinates for chains: less centred where data are few, more where they are many."""

import math

import torch
from torch import Tensor

from pyro_amortize.samplers.interfaces import Centring, Coordinates

_MIN_GAIN = 0.02  # in the logarithm of a coordinate's condition, by which a weight is clearly better
_MIN_EXPLAINED = 0.7  # of the variance of a scale's gradient, for which effects are multiplied by the scale
_MAX_SWING = 0.6  # the sd of the log of that factor. With more, the product would have a funnel.
_MAX_POINTS = 512


def from_original(centring: Centring, z: Tensor, coordinates: Coordinates) -> Tensor:
    """The inverse of `Centring.to_original`."""
    u = z
    if coordinates.weights is not None:
        u = _partly_centred(z, *centring.location_scale(z), coordinates.weights[:, None])
    return u if coordinates.powers is None else u * coordinates.log_factors(u).exp()


def best_weights(centring: Centring, z: Tensor, gradient: Tensor | None, old: Tensor) -> Tensor:
    """The weights that minimise `sd(u) sd(gradient in u)`, which is 1 for independent normals, and else more.

    With many groups a scale is known well, and that product hardly depends on the weight. Unless another is
    clearly better, the weight is then the data's share of the precision, which frees the scale from its
    effects.

    `z` are draws in the model's own coordinates, and `gradient` is under the `old` weights.
    """
    step = -(-z.shape[1] // _MAX_POINTS)
    loc, scale = centring.location_scale(z := z[:, ::step])
    log_scale = scale.log()
    offsets = (z - loc) / scale
    slopes = (
        torch.ones_like(old[:, None])
        if gradient is None
        else gradient[:, ::step] * (old[:, None] * log_scale).exp()
    )

    def loss(weights: Tensor) -> Tensor:
        factor = (weights[:, None] * log_scale).exp()
        u = offsets * factor + weights[:, None] * loc
        spreads = (u - u.mean(1, keepdim=True)).square().mean(1) * (slopes / factor).square().mean(1)
        return (spreads.log() / 2).nan_to_num(math.inf, math.inf, math.inf)

    preferred = old if gradient is None else _data_share(slopes)
    grid = torch.stack([preferred, *(torch.full_like(old, weight / 5) for weight in range(6))])
    losses = torch.stack([loss(weights) for weights in grid])
    losses[0] -= _MIN_GAIN
    return grid.gather(0, losses.argmin(0, keepdim=True))[0]


def best_powers(
    centring: Centring, u: Tensor, gradient: Tensor, max_energy_ratio: float = 2.0
) -> tuple[Tensor, Tensor] | None:
    """`Coordinates.powers` and `sources` that centre effects which were written as standard normals.

    If data fix `scale * effect`, the scale cannot move unless all its effects move against it. Then the
    gradient in the log scale follows `sum(c (effect * its gradient + 1))`, where c is the share of an
    effect's precision that comes from the data. Multiplying each effect by `scale^c` takes that part away.

    Args:
        max_energy_ratio: That ratio is at most 1 where the data fix each effect by itself.
    """
    blocks, scales = centring.effects, centring.scales
    if not (len(scales) and (count := int(blocks.max()) + 1)):
        return None
    shares = _data_share(gradient) * (blocks >= 0)
    terms = shares[:, None] * (u * gradient + 1)
    sums = terms.new_zeros(*u.shape[:2], count).index_add_(2, blocks.clamp_min(0), terms)
    sums, slopes = (x - x.mean(1, keepdim=True) for x in (sums, gradient[..., scales]))
    products, squares = sums.mT @ slopes, sums.square().sum(1)[..., None]
    explained, best = (products.square() / squares / slopes.square().sum(1)[:, None]).nan_to_num(0, 0).max(2)
    exponents = (products / squares).gather(2, best[..., None])[..., 0]
    swing = (exponents * u[..., scales].std(1).gather(1, best)).abs()
    # A new momentum changes the energy by about sqrt(d / 2). Crossing the scale's range must not take more.
    energy = swing * torch.zeros_like(swing).index_add_(1, blocks.clamp_min(0), shares)
    is_safe = (swing < _MAX_SWING) & (energy < max_energy_ratio * math.sqrt(u.shape[2] / 2))
    exponents = exponents.where((explained > _MIN_EXPLAINED) & is_safe, 0.0)
    if not exponents.any():
        return None
    return (exponents[:, blocks] * shares).nan_to_num(0, 0, 0), scales[best][:, blocks]


def _data_share(gradient: Tensor) -> Tensor:
    """Of the precision of effects whose prior is a standard normal. The mean square gradient is all of it."""
    return (1 - 1 / gradient.square().mean(1)).nan_to_num(0.0).clamp_min(0)


def _partly_centred(z: Tensor, loc: Tensor, scale: Tensor, weights: Tensor) -> Tensor:
    return (z - loc) * ((weights - 1) * scale.log()).exp() + weights * loc
