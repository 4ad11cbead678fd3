"""Learning the coordinates for chains: less centred where data are few, more where they are many."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from pyro_amortize.samplers.interfaces import Centring, Coordinates
from pyro_amortize.samplers.tensors import spaced

_MIN_GAIN = 0.02  # in the logarithm of a coordinate's condition, by which a weight is clearly better
# Of the variance of a scale's gradient, the share that its effects must explain; or their spread alone.
_MIN_EXPLAINED, _MIN_SPREAD_EXPLAINED = 0.7, 0.12
_MIN_PARTIAL_EFFECTS = 32  # fewer hardly slow their scale by their spread
_MIN_CHANGE = 0.12  # in how far a block is centred, which is worth a new metric
_MAX_POINTS = 512


def non_centred(centring: Centring | None, z: Tensor) -> Coordinates:
    """For points like `z (B, n, d)`."""
    return Coordinates(torch.zeros_like(z[:, 0]) if centring and centring.has_priors else None)


def from_original(centring: Centring, z: Tensor, coordinates: Coordinates) -> Tensor:
    """The inverse of `Centring.to_original`."""
    u = z
    if coordinates.weights is not None:
        u = _partly_centred(z, *centring.location_scale(z), coordinates.weights[:, None])
    if coordinates.precisions is not None:
        u = u * coordinates.squared_factors(u, centring.effects).sqrt_()
    return u


def to_non_centred(centring: Centring | None, z: Tensor) -> Tensor:
    """The points `z (B, n, d)` in the `non_centred` coordinates."""
    return from_original(centring, z, non_centred(centring, z)) if centring else z


def log_jacobian(centring: Centring, z: Tensor, coordinates: Coordinates) -> Tensor:
    """`(B, n)`, of `from_original`."""
    total, v = torch.zeros_like(z[..., 0]), z
    if coordinates.weights is not None:
        total += ((coordinates.weights[:, None] - 1) * centring.location_scale(z)[1].log()).sum(2)
        v = from_original(centring, z, Coordinates(coordinates.weights))
    if coordinates.precisions is not None:
        total += coordinates.squared_factors(v, centring.effects).log().sum(2) / 2
    return total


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


def best_rescaling(
    centring: Centring, u: Tensor, gradient: Tensor, old: Coordinates, max_energy_ratio: float = 2.0
) -> Coordinates | None:
    """`old` with the second step that suits these draws in it, or None if that is about the step that it has.

    If data fix `scale * effect`, the scale cannot move unless all its effects move against it. Then the
    gradient in the log scale follows `sum(c (effect * its gradient + 1))`, where c is the share of an
    effect's precision that comes from the data. The second step takes that part away. Where the data fix
    only sums of effects, the metric can follow their means, and the step follows their spread.

    Args:
        max_energy_ratio: That ratio is at most 1 where the data fix each effect by itself.
    """
    blocks, scales = centring.effects.clamp_min(0), centring.scales
    if not (len(scales) and (count := int(centring.effects.max()) + 1)):
        return None
    v, gradient, before = _without_rescaling(centring, u, gradient, old)
    shares, sd = _data_share(gradient) * (centring.effects >= 0), v[..., scales].std(1)
    slopes = gradient[..., scales] - gradient[..., scales].mean(1, keepdim=True)

    def by_block(values: Tensor) -> Tensor:
        return values @ functional.one_hot(blocks, count).to(values)

    def regressed(effects: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For each block, the scale whose gradient it explains best, the share explained, and the slope."""
        sums = by_block((effects * gradient).mul_(shares[:, None]))
        sums = sums - sums.mean(1, keepdim=True)
        products, squares = sums.mT @ slopes, sums.square().sum(1)[..., None]
        explained = (products.square() / squares / slopes.square().sum(1)[:, None]).nan_to_num(0, 0)
        explained, best = explained.max(2)
        return best, explained, (products / squares).gather(2, best[..., None])[..., 0]

    best, explained, slope = regressed(v)
    exponents = (2 * slope).round() / 2  # the scale is an sd or a variance, or the inverse of one
    # A new momentum changes the energy by about sqrt(d / 2). Crossing the scale's range must not take more.
    energy = (exponents * sd.gather(1, best)).abs() * by_block(shares)
    is_whole = (explained > _MIN_EXPLAINED) & (energy < max_energy_ratio * math.sqrt(u.shape[2] / 2))
    others, explained, slope = regressed(v - v.mean(1, keepdim=True))
    gain = explained * (slopes.std(1) * sd).square().gather(1, others)
    is_partial = (explained > _MIN_SPREAD_EXPLAINED) & (gain > 1) & (by_block(shares) > _MIN_PARTIAL_EFFECTS)
    exponents, sources = exponents.where(is_whole, is_partial.to(v)), scales[best.where(is_whole, others)]
    shares = shares * slope.clamp(0, 1).where(~is_whole, 1.0)[:, blocks] * (exponents != 0)[:, blocks]
    squares = (2 * exponents[:, None] * v.take_along_dim(sources[:, None], 2)).exp().mean(1)
    precisions = (shares / (1 - shares).clamp_min(1e-7) / squares[:, blocks]).nan_to_num(0, 0, 0)
    new = Coordinates(old.weights, precisions, exponents.nan_to_num(0, 0, 0), sources)
    after = _rescaled_share(centring, v, new)
    changes = by_block((after - before).abs().mean(1)) / by_block(centring.effects.ge(0).to(v))
    return new if (changes > _MIN_CHANGE).any() else None


def _without_rescaling(
    centring: Centring, u: Tensor, gradient: Tensor, old: Coordinates
) -> tuple[Tensor, Tensor, Tensor | float]:
    """The points and gradients before the second step, and its `_rescaled_share`."""
    if old.exponents is None or old.sources is None:
        return u, gradient, 0.0
    factors, blocks = old.squared_factors(u, centring.effects).sqrt_(), centring.effects.clamp_min(0)
    terms = (u * gradient + 1).mul_(1 - factors.square().reciprocal_())
    sums = terms @ functional.one_hot(blocks, old.sources.shape[1]).to(u) * old.exponents[:, None]
    gradient = (gradient * factors).scatter_add_(2, old.sources[:, None].expand_as(sums), sums)
    return u / factors, gradient, _rescaled_share(centring, u, old)


def _rescaled_share(centring: Centring, u: Tensor, coordinates: Coordinates) -> Tensor:
    """At a few of the points: how far each coordinate is centred, from 0 to 1."""
    return 1 - 1 / coordinates.squared_factors(spaced(u, 8), centring.effects)


def _data_share(gradient: Tensor) -> Tensor:
    """Of the precision of effects whose prior is a standard normal. The mean square gradient is all of it."""
    return (1 - 1 / gradient.square().mean(1)).nan_to_num(0.0).clamp_min(0)


def _partly_centred(z: Tensor, loc: Tensor, scale: Tensor, weights: Tensor) -> Tensor:
    return (z - loc) * ((weights - 1) * scale.log()).exp() + weights * loc
