"""Pareto-smoothed importance sampling, for many sets of weights at once."""

import math

import torch
from torch import Tensor

from pyro_amortize.samplers.tensors import nonfinite_to_neg_inf

_MIN_TAIL = 5
# Log weights this close differ by rounding alone.
_FLAT_TAIL = 1e-4


def psis(log_weights: Tensor) -> tuple[Tensor, Tensor]:
    """Smooth `(B, n)` log weights; return them normalised, with the Pareto shapes k-hat `(B,)`.

    The largest `min(n / 5, 3 sqrt(n))` weights are replaced by the quantiles of a generalised Pareto
    distribution fitted to them (Vehtari et al. 2024, "Pareto smoothed importance sampling").
    NaN and +inf count as weight zero. A flat tail has k-hat 0. Where too few weights are positive to fit
    a tail k-hat is inf, and where none is, equal weights are returned.
    """
    log_weights = nonfinite_to_neg_inf(log_weights)
    count = log_weights.shape[-1]
    largest = log_weights.amax(-1, keepdim=True)
    shifted = (log_weights - largest).masked_fill_(largest.isinf(), 0.0)
    length = math.ceil(min(count / 5, 3 * math.sqrt(count)))
    if length < _MIN_TAIL:
        return shifted.log_softmax(-1), torch.full_like(largest[:, 0], math.inf)

    top, places = shifted.topk(length + 1)
    cutoff, tail, places = top[:, -1:], top[:, :-1].flip(-1), places[:, :-1].flip(-1)
    shape, scale = _fit_pareto(cutoff.exp() * (tail - cutoff).expm1())
    levels = (torch.arange(length, dtype=top.dtype, device=top.device) + 0.5) / length
    quantiles = scale * (-shape * (-levels).log1p()).expm1() / shape
    smoothed = (quantiles + cutoff.exp()).log().clamp_max(0)

    flat = (cutoff > -_FLAT_TAIL) & largest.isfinite()
    fitted = smoothed.isfinite().all(-1, keepdim=True) & (cutoff <= -_FLAT_TAIL)
    shifted.scatter_(-1, places, smoothed.where(fitted, tail))
    shape = shape.where(fitted, math.inf).masked_fill(flat, 0.0)
    return shifted.log_softmax(-1), shape[:, 0]


def _fit_pareto(excess: Tensor) -> tuple[Tensor, Tensor]:
    """The shape and scale of ascending `excess`, by Zhang and Stephens's (2009) posterior mean."""
    length = excess.shape[-1]
    size = 30 + math.isqrt(length)
    grid = 1 - (size / (torch.arange(size, dtype=excess.dtype, device=excess.device) + 0.5)).sqrt()
    quartile = excess[:, int(length / 4 + 0.5) - 1, None]
    # Rounding can tie a quarter of the tail with the cutoff.
    quartile = quartile.where(quartile > 0, excess.mean(-1, keepdim=True))
    rates = 1 / excess[:, -1:] + grid / (3 * quartile)
    shapes = (-rates[:, :, None] * excess[:, None]).log1p_().mean(-1)
    profile = nonfinite_to_neg_inf(length * ((-rates / shapes).log() - shapes - 1))
    rate = (profile.softmax(-1) * rates).sum(-1, keepdim=True)
    shape = (-rate * excess).log1p().mean(-1, keepdim=True)
    # The paper's weak prior: ten observations at 0.5.
    return (length * shape + 5) / (length + 10), -shape / rate
