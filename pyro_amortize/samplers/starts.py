"""Dispersed starting points, which reach small basins and keep off the artefacts of rounding."""

import math

import torch
from torch import Tensor

from pyro_amortize.criteria import CRITERIA
from pyro_amortize.randomness import normal_like, uniform_like
from pyro_amortize.samplers.target import Target
from pyro_amortize.samplers.tensors import furthest_apart, gather_rows

CLIMBING_STEPS = 8
CANDIDATES_EACH = 4  # a scout that starts at random takes one of so many wide points
_SHORTLIST, _SAMPLED = 256, 64


def candidates(target: Target, count: int, max_shrinks: int = 8) -> tuple[Tensor, Tensor]:
    """Points `(B, count, d)` and their log density: half from the prior, a quarter wider, a quarter near 0.

    Data in conflict with the prior put modes in its tails, and a vague prior puts its draws at overflow. With
    unscaled covariates nearly all points overflow, so then those are shrunk towards zero until some do not.
    """
    pool = target.density.dispersed(target.rng, count)
    middle = pool[:, :256].nanmedian(1, keepdim=True).values
    stretch = pool.new_tensor([1.0, math.nan, 1.0, 3.0]).repeat(math.ceil(count / 4))[:count, None]
    pool = middle + stretch * (pool - middle)
    pool = pool.where(
        pool.isfinite(), 2 * uniform_like(target.rng, pool[..., :1]) * normal_like(target.rng, pool)
    )
    log_p = target(pool)
    for shrinks in range(1, max_shrinks + 1):
        is_lost = ~log_p.isfinite() & (log_p.isfinite().sum(1, keepdim=True) < count / 4)
        if not is_lost.any():
            break
        nearer = pool / 20**shrinks
        heights = target(nearer)
        is_found = is_lost & heights.isfinite()
        pool, log_p = nearer.where(is_found[..., None], pool), heights.where(is_found, log_p)
    return pool, log_p


def is_artefact(target: Target, z: Tensor, far: float = 8.0, probes: int = 24) -> Tensor:
    """Whether the density at `z (B, n, d)` cannot be believed, because rounding takes over on the way there.

    Far in a prior's tail, as at a beta-binomial's concentration of 1e8, huge terms cancel and leave noise
    whose peaks outdo the true mode. Further out they cancel exactly and leave a smooth, high plateau. So
    the density is compared between neighbouring floats along the line from zero, where that is `far` out.
    """
    distant = z.abs().amax(2) > far
    if not (count := int(distant.sum(1).max())):
        return distant
    order = distant.byte().topk(count).indices
    path = gather_rows(z, order)[:, :, None] * torch.linspace(1 / probes, 1, probes).to(z)[:, None]
    nudges = 1 + 8 * torch.finfo(z.dtype).eps * z.new_tensor([-1, 0, 1])[:, None]
    heights = target((path[:, :, :, None] * nudges).flatten(1, 3)).view(*path.shape[:3], 3)
    noise = heights.diff(2)[..., 0].abs()
    noisy = noise.isfinite() & (noise > CRITERIA.max_rounding_noise + 1e-3 * heights[..., 1].abs())
    return distant.scatter(1, order, (noisy & (path.abs().amax(3) > far)).any(2))


def is_deep_in_funnel(target: Target, z: Tensor, floats: float = 1000.0) -> Tensor:
    """Whether, at `z (B, n, d)`, some latent's prior scale spans so few `floats` that chains would stick."""
    if not ((centring := target.geometry.centring) and centring.has_priors):
        return torch.zeros_like(z[..., 0], dtype=torch.bool)
    loc, scale = centring.location_scale(z)
    return (scale < floats * torch.finfo(z.dtype).eps * loc.abs()).any(2)


def without_artefacts(target: Target, z: Tensor, log_p: Tensor) -> Tensor:
    """`log_p (B, n)` with minus infinity at the artefacts, unless that leaves a data set with nothing."""
    kept = log_p.masked_fill(is_artefact(target, z), -math.inf)
    return kept.where(kept.isfinite().any(1, keepdim=True), log_p)


def diverse_starts(target: Target, count: int, size: int) -> Tensor:
    """`(B, count, d)` from a pool of `size`.

    Half are taken regardless of height, since low may mean wide. For the others the whole pool takes a few
    steps uphill, which gathers each basin's points. Then those that differ most are taken: among the highest,
    and among those that stand out from the crowd in place, height or curvature.
    """
    pool, log_p = candidates(target, size)
    few = log_p[:, : CANDIDATES_EACH * count].unflatten(1, (count, -1))[:, : count - count // 4 * 2].clone()
    few[:, ::2] = few[:, ::2].isfinite() * uniform_like(
        target.rng, few[:, ::2]
    )  # the rest help under a vague prior
    starts = [
        gather_rows(pool, few.argmax(2) + CANDIDATES_EACH * torch.arange(few.shape[1], device=few.device))
    ]

    centring, features = target.geometry.centring, []
    if target.is_differentiable and not target.is_slow and not (centring and centring.has_priors):
        pool, log_p, log_step = _climbed(target, pool)  # a hierarchy's would end in the neck of its funnel
        features.append(log_step[..., None])
    places = _standardised(torch.cat([pool, log_p[..., None], *features], 2))
    oddness = places.abs().amax(2).masked_fill(~log_p.isfinite(), -1)
    for merit, length in ((log_p, max(size // 64, count // 4)), (oddness, max(size // 16, count // 4))):
        shortlist = merit.topk(min(length, _SHORTLIST)).indices
        starts.append(
            gather_rows(pool, shortlist.gather(1, furthest_apart(gather_rows(places, shortlist), count // 4)))
        )
    z = torch.cat(starts, 1)
    return z.where(~is_artefact(target, z)[..., None], normal_like(target.rng, z))


def _climbed(target: Target, z: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Gradient ascent with the steps of Barzilai and Borwein (1988), which are taken only if they rise."""
    log_p, gradient = target.value_and_grad(z)
    # The ratio of the spreads of points and gradients is about the inverse curvature in each coordinate.
    width, steepness = _middle_and_width(z)[1], _middle_and_width(gradient)[1]
    scale = (width / steepness).sqrt().nan_to_num(math.inf).minimum(width).clamp(1e-9, 1e6)
    slope = (gradient * scale).nan_to_num_(0.0, 0.0, 0.0)
    step = 0.01 / slope.abs().amax(2).clamp_min(1.0)
    for _ in range(CLIMBING_STEPS - 1):
        moved = z.addcmul(slope, scale * step[..., None])
        height, gradient = target.value_and_grad(moved)
        new, rises = (gradient * scale).nan_to_num_(0.0, 0.0, 0.0), height > log_p
        squares = torch.linalg.vecdot(slope, slope)
        secant = step * squares / (squares - torch.linalg.vecdot(slope, new))
        limit = step * torch.where(rises, 100.0, 0.5)
        step = secant.where(secant > 0, limit / 4).minimum(limit)
        z, slope, log_p = (
            moved.where(rises[..., None], z),
            new.where(rises[..., None], slope),
            height.fmax(log_p),
        )
    return z, log_p, step.log()


def _standardised(values: Tensor) -> Tensor:
    """Far values are drawn in, so that none outweighs all."""
    middle, width = _middle_and_width(values)
    standard = (values - middle).div_(width + 1e-4 * middle.abs() + 1e-6).nan_to_num_(0.0, 0.0, 0.0)
    return standard.abs().log1p_().copysign_(standard)


def _middle_and_width(values: Tensor) -> tuple[Tensor, Tensor]:
    """`(B, 1, d)`, from the first few points: their median, and how near three quarters of them lie."""
    few = values[:, :_SAMPLED].nan_to_num(0.0, 0.0, 0.0)
    middle = few.median(1, keepdim=True).values
    return middle, (few - middle).abs().kthvalue(math.ceil(0.75 * few.shape[1]), 1, keepdim=True).values
