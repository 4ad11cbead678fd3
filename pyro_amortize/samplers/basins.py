"""Choosing scouts' starts among thousands of wide points, so that a small basin gets one too."""

import math

import torch
from torch import Tensor

from pyro_amortize.samplers.starts import candidates, is_artefact
from pyro_amortize.samplers.target import Target
from pyro_amortize.samplers.tensors import furthest_apart, take

CLIMBING_STEPS = 8
CANDIDATES_EACH = 4  # a scout that starts at random takes one of so many wide points
_SHORTLIST, _SAMPLED = 256, 64


def diverse_starts(target: Target, count: int, size: int) -> Tensor:
    """`(B, count, d)` from a pool of `size`.

    Half are taken regardless of height, since low may mean wide. For the others the whole pool takes a few
    steps uphill, which gathers each basin's points. Then those that differ most are taken: among the highest,
    and among those that stand out from the crowd in place, height or curvature.
    """
    pool, log_p = candidates(target, size)
    few = log_p[:, : CANDIDATES_EACH * count].unflatten(1, (count, -1))[:, : count - count // 4 * 2].clone()
    few[:, ::2] = few[:, ::2].isfinite() * torch.rand_like(few[:, ::2])  # the rest help under a vague prior
    starts = [take(pool, few.argmax(2) + CANDIDATES_EACH * torch.arange(few.shape[1], device=few.device))]

    centring, features = target.geometry.centring, []
    if target.is_differentiable and not target.is_slow and not (centring and centring.has_priors):
        pool, log_p, log_step = _climbed(target, pool)  # a hierarchy's would end in the neck of its funnel
        features.append(log_step[..., None])
    places = _standardised(torch.cat([pool, log_p[..., None], *features], 2))
    oddness = places.abs().amax(2).masked_fill(~log_p.isfinite(), -1)
    for merit, length in ((log_p, max(size // 64, count // 4)), (oddness, max(size // 16, count // 4))):
        shortlist = merit.topk(min(length, _SHORTLIST)).indices
        starts.append(take(pool, shortlist.gather(1, furthest_apart(take(places, shortlist), count // 4))))
    z = torch.cat(starts, 1)
    return z.where(~is_artefact(target, z)[..., None], torch.randn_like(z))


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
