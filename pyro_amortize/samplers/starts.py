"""Dispersed starting points, and the test that keeps them off the artefacts of rounding."""

import math

import torch
from torch import Tensor

from pyro_amortize.base import CRITERIA
from pyro_amortize.samplers.target import Target
from pyro_amortize.samplers.tensors import take


def candidates(target: Target, count: int, max_shrinks: int = 8) -> tuple[Tensor, Tensor]:
    """Points `(B, count, d)` and their log density: half from the prior, a quarter wider, a quarter near 0.

    Data in conflict with the prior put modes in its tails, and a vague prior puts its draws at overflow. With
    unscaled covariates nearly all points overflow, so then those are shrunk towards zero until some do not.
    """
    pool = target.density.dispersed(count)
    middle = pool[:, :256].nanmedian(1, keepdim=True).values
    stretch = pool.new_tensor([1.0, math.nan, 1.0, 3.0]).repeat(math.ceil(count / 4))[:count, None]
    pool = middle + stretch * (pool - middle)
    pool = pool.where(pool.isfinite(), 2 * torch.rand_like(pool[..., :1]) * torch.randn_like(pool))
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
    path = take(z, order)[:, :, None] * torch.linspace(1 / probes, 1, probes).to(z)[:, None]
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
