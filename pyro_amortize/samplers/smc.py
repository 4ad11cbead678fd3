"""Sequential Monte Carlo for N(0, I) exp(tilt), which needs no gradient (Del Moral et al. 2006).

Any guide that maps normal noise to draws can be tilted in that noise, so this needs no density of the guide.
"""

import math
from collections.abc import Callable

import torch
from torch import Generator, Tensor

from pyro_amortize.randomness import normal_like, uniform_like
from pyro_amortize.samplers.importance import systematic_counts
from pyro_amortize.samplers.tensors import nonfinite_to_neg_inf

LogWeight = Callable[[Tensor], Tensor]  # (n, d) -> (n,)

_SPREADS = (1.0, 1.0, 2.0, 2.0, 2.0, 3.0, 3.0, 3.0)  # of the batches that look for the tilt's support
_ENOUGH_SURVIVORS = 100
_MIN_FAMILIES = 10
_MAX_STAGES = 40
_MOVES, _MAX_LAST_MOVES = 3, 30
_MAX_FULL_DIM = 32


def temper(rng: Generator, tilt: LogWeight, noise: Tensor) -> tuple[Tensor, Tensor] | None:
    """Particles like `noise (n, d)` and their families, or `None` if the tilt is out of reach.

    The path is N(0, I / p) exp(b tilt), with b going from 0 to 1 and p from its start to 1. The start is wide
    if the tilt is minus infinity at most of N(0, I). Each stage halves the effective sample size.
    """
    count = len(noise)
    x, height, spread = _survivors(rng, tilt, noise)
    if len(x) < _MIN_FAMILIES:
        return None
    family = torch.arange(count, device=x.device) % len(x)
    x, height = x[family], height[family]
    first, power, step = spread**-2, 0.0, 1.0
    for _ in range(_MAX_STAGES):
        gain = (height - (1 - first) / 2 * x.square().sum(1)).double()
        rise = _largest_rise(gain, 1 - power)
        is_last, power = rise == 1 - power, power + rise
        kept = torch.repeat_interleave(systematic_counts(rng, (rise * gain).softmax(0)[None], count)[0])
        x, height, family = x[kept], height[kept], family[kept]
        for move in range(_MAX_LAST_MOVES if is_last else _MOVES):
            x, height, accepted = _move(rng, tilt, x, height, power, first + (1 - first) * power, step)
            step = min(1.0, step * math.exp(2 * (accepted - 0.3)))
            if is_last and move >= _MOVES and family_ess(x, family) > count / 2:
                break
        if is_last:
            return x, family
    return None


def family_ess(z: Tensor, family: Tensor) -> float:
    """The effective number of `z (n, d)`, from how alike relatives are (Chan and Lai 2013).

    With a handful of families that cannot be measured, and their effective number is given.
    """
    sizes = torch.bincount(family).to(z.dtype)
    families = float(len(z) ** 2 / sizes.square().sum())
    if families < _MIN_FAMILIES:
        return families
    centred = z - z.mean(0)
    sums = z.new_zeros(len(sizes), z.shape[1]).index_add_(0, family, centred)
    ratio = (centred.square().sum(0) / sums.square().sum(0)).nan_to_num(1.0, 1.0)
    return len(z) * min(float(ratio.min()), 1.0)


def _survivors(rng: Generator, tilt: LogWeight, noise: Tensor) -> tuple[Tensor, Tensor, float]:
    found: dict[float, tuple[Tensor, Tensor]] = {}
    for spread in _SPREADS:
        x = spread * normal_like(rng, noise)
        height = nonfinite_to_neg_inf(tilt(x))
        inside = height.isfinite()
        earlier, heights = found.get(spread, (x[:0], height[:0]))
        found[spread] = torch.cat([earlier, x[inside]]), torch.cat([heights, height[inside]])
        if len(found[spread][0]) >= _ENOUGH_SURVIVORS:
            break
    best = max(found, key=lambda spread: len(found[spread][0]))
    return *found[best], best


def _largest_rise(gain: Tensor, most: float) -> float:
    rises = most * torch.logspace(0, -30, 121, base=2, dtype=gain.dtype, device=gain.device)
    fair = len(gain) * (rises[:, None] * gain).softmax(1).square().sum(1) <= 2
    return float(rises[fair][0] if fair.any() else rises[-1])


def _move(
    rng: Generator, tilt: LogWeight, x: Tensor, height: Tensor, power: float, precision: float, step: float
) -> tuple[Tensor, Tensor, float]:
    """A Metropolis step that leaves a Gaussian fitted to the particles as it is (Cotter et al. 2013)."""
    loc, dim = x.mean(0), x.shape[1]
    if dim <= _MAX_FULL_DIM:
        values, vectors = torch.linalg.eigh(x.T.cov().reshape(dim, dim))
        sd = 1.1 * values.clamp_min(1e-10).sqrt()
    else:
        vectors, sd = None, x.std(0).clamp_min(1e-5)
    old = (x - loc if vectors is None else (x - loc) @ vectors) / sd
    # A fifth of the proposals are independent, which lets particles change modes.
    length = torch.full_like(x[:, :1], step).masked_fill(uniform_like(rng, x[:, :1]) < 0.2, 1.0)
    new = (1 - length.square()).sqrt() * old + length * normal_like(rng, old)
    moved = loc + (new * sd if vectors is None else (new * sd) @ vectors.T)
    moved_height = nonfinite_to_neg_inf(tilt(moved))
    squares = new.square() - old.square() - precision * (moved.square() - x.square())
    accept = uniform_like(rng, height).log() < power * (moved_height - height) + squares.sum(1) / 2
    return moved.where(accept[:, None], x), moved_height.where(accept, height), float(accept.float().mean())
