"""A test for jumps in a density, which stall HMC however short its steps are."""

import torch
from torch import Tensor

from pyro_amortize.samplers.target import Target
from pyro_amortize.samplers.tensors import take

_PAIRS, _PIECES = 8, 31
_MIN_JUMP = 0.2  # nats


def has_jumps(target: Target, points: Tensor) -> Tensor:
    """`(B,)`: whether the line between two typical `points (B, n, d)` mostly crosses a jump.

    Along each line, the piece is found in which the density's rise differs most from the gradient's integral.
    If the density is smooth, that difference vanishes when the piece is cut up again.
    """
    start, end = points[:, :_PAIRS], points[:, -_PAIRS:].flip(1)
    shares = torch.linspace(0, 1, _PIECES + 1).to(points)[:, None]
    for _ in range(3):
        z = start[:, :, None] + shares * (end - start)[:, :, None]
        log_p, gradient = target.value_and_grad(z.flatten(1, 2))
        slopes = (gradient.view_as(z) * ((end - start) / _PIECES)[:, :, None]).sum(3)
        errors = log_p.view_as(slopes).diff() - (slopes[..., 1:] + slopes[..., :-1]) / 2
        largest, piece = errors.abs().nan_to_num(0.0, 0.0, 0.0).flatten(0, 1).max(1, keepdim=True)
        start, end = (take(z.flatten(0, 1), piece + side).view_as(start) for side in (0, 1))
        if not (is_broken := (largest.view(len(z), -1) > _MIN_JUMP).sum(1) >= _PAIRS // 2).any():
            break
    return is_broken
