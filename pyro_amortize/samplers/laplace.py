"""Laplace fits: Gaussians from a density's gradients at a few fixed points."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_amortize.samplers.tensors import nonfinite_to_neg_inf

# In one step a scale grows at most 4 times and shrinks at most 100 times.
_MIN_CURVATURE, _MAX_CURVATURE = 1 / 16, 1e4
_LENGTHS = (1.0, 0.0, 1 / 16, 1 / 4, 3.0)
_TRUST_RADIUS = 3.0


class GaussianFit(NamedTuple):
    """`loc (B, d)`, lower triangular `scale (B, d, d)`, and `asymmetry (B, 3 d)`."""

    loc: Tensor
    scale: Tensor
    asymmetry: Tensor


@torch.no_grad()
def fit_gaussian(
    evaluate: Callable[[Tensor], tuple[Tensor | None, Tensor]], loc: Tensor, scale: Tensor, steps: int
) -> GaussianFit:
    """Improve a Gaussian for each of `B` densities, by Newton steps on smoothed derivatives.

    Gradients are taken at `loc` and at `loc +- sqrt(3) scale e_i`, the sigma points of Julier and Uhlmann
    (1997). Their mean gives the step and their differences the curvature. The fit draws nothing, so a guide
    that is whitened by it remains a proper density. A step that is not finite is not taken.

    Args:
        evaluate: `z (B, m, d) -> (log density (B, m) or None, gradient (B, m, d))`, called with autograd
            switched off. With a density a step takes two calls, the second for a line search. With None it
            takes one, and moves at most three of the starting scales.
        loc: The starting means.
        scale: The starting Cholesky factors.
        steps: The number of Newton steps.

    Returns:
        The fit. Its `asymmetry` is zero for a converged fit to a Gaussian. For each whitened axis it has the
        third derivative, the slope of the mean curvature, and the last Newton step, all through `asinh`.
    """
    first_scale = scale
    radius, last_move = torch.full_like(loc[:, :1], _TRUST_RADIUS), torch.zeros_like(loc)
    asymmetry = loc.new_zeros(len(loc), 3 * loc.shape[1])
    lengths = loc.new_tensor(_LENGTHS)
    for step in range(steps):
        log_p, gradient = evaluate(sigma_points(loc, scale, math.sqrt(3)))
        centre, ahead, behind, curvature = differences(log_p, _times(gradient, scale), math.sqrt(3))
        bend = (ahead + behind) / 2 - centre[:, None]
        # Gauss-Hermite weights up to three dimensions; beyond, they would make the centre's negative.
        root, move = newton(curvature, centre + bend.sum(1) / max(loc.shape[1], 3))
        if step == steps - 1:
            features = torch.cat([bend.diagonal(dim1=1, dim2=2), bend.mean(1), move], 1)
            asymmetry = features.nan_to_num(0.0).clamp(-1e4, 1e4).asinh()
        move = _times(move[:, None], scale.mT)[:, 0]
        if log_p is None:
            relative = _solve_lower(first_scale, move[..., None])[..., 0]
            # A step that turns back has overshot.
            radius = torch.where((relative * last_move).sum(1, keepdim=True) < 0, radius / 2, radius)
            move = move * (radius / relative.norm(dim=1, keepdim=True)).clamp_max(1)
            last_move = relative
        else:
            heights = evaluate(loc[:, None] + lengths[:, None] * move[:, None])[0]
            assert heights is not None
            # The mean of a skewed density lies below its mode, so the full step may descend a little.
            move = move * lengths[(nonfinite_to_neg_inf(heights) + (lengths == 1)).argmax(1), None]
        loc, scale = keep_finite(loc, scale, loc + move, _times(scale, root))
    return GaussianFit(loc, scale, asymmetry)


def group_gradients(gradient: Callable[[Tensor], Tensor], top: Tensor, points: Tensor) -> Tensor:
    """The gradients at `points (b n groups, m, width)`, given the global coordinates `top (b, n, size)`.

    As groups are independent, one `gradient` of the joint, `(b, k, d) -> (b, k, d)`, serves them all.
    """
    (count, n, size), (m, width) = top.shape, points.shape[1:]
    local = points.reshape(count, n, -1, m, width).transpose(2, 3).reshape(count, n * m, -1)
    slopes = gradient(torch.cat([top.repeat_interleave(m, 1), local], -1))[..., size:]
    return slopes.reshape(count, n, m, -1, width).transpose(2, 3).reshape(-1, m, width)


def sigma_points(loc: Tensor, scale: Tensor, radius: float) -> Tensor:
    """The centre, then a point ahead on each axis, then a point behind: `(B, 2 d + 1, d)`."""
    centre, offsets = loc[:, None], radius * scale.mT
    return torch.cat([centre, centre + offsets, centre - offsets], 1)


def differences(log_p: Tensor | None, slopes: Tensor, radius: float) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Split the whitened gradients at the sigma points into centre, ahead, behind and curvature.

    An axis that reaches an invalid point gets a high curvature, which shortens it.
    """
    dim = slopes.shape[2]
    valid = slopes.abs().sum(2) < math.sqrt(torch.finfo(slopes.dtype).max)
    if log_p is not None:
        valid &= log_p.isfinite()
    usable = (valid[:, 1 : dim + 1] & valid[:, dim + 1 :])[..., None]
    centre = slopes[:, :1].where(valid[:, :1, None], 0.0)
    ahead, behind = slopes[:, 1 : dim + 1].where(usable, centre), slopes[:, dim + 1 :].where(usable, centre)
    curvature = (behind - ahead) / (4 * radius)
    curvature = (curvature + curvature.mT) * (usable & usable.mT)
    lost = ~usable[..., 0]
    curvature.diagonal(dim1=1, dim2=2).add_(lost * torch.where(valid.any(1, keepdim=True), 16, 1))
    return centre[:, 0], ahead, behind, curvature


def newton(curvature: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
    """The Cholesky factor of `1 / |curvature|`, within bounds, and the step `gradient / |curvature|`."""
    dim = gradient.shape[1]
    if dim == 1:
        size = curvature.abs().clamp_min(_MIN_CURVATURE)
        return size.clamp_max(_MAX_CURVATURE).rsqrt(), gradient / size[:, 0]

    # Factoring in reverse order makes the inverse's factor lower triangular.
    factor, failed = torch.linalg.cholesky_ex(curvature.flip(1, 2))
    identity = torch.eye(dim, dtype=gradient.dtype, device=gradient.device)
    root = _solve_lower(factor.flip(1, 2).mT, identity)
    move = (gradient[:, None] @ root @ root.mT)[:, 0]
    bounded = (root.square().sum((1, 2)) < dim + 1 / _MIN_CURVATURE) & (
        curvature.amax((1, 2)) < _MAX_CURVATURE
    )
    # Only the rest need eigenvalues, which cost several times more.
    awkward = (failed != 0) | ~bounded
    if awkward.any():
        values, vectors = torch.linalg.eigh(curvature[awkward].double())
        size = values.abs().clamp_min(_MIN_CURVATURE)[:, None]
        covariance = (vectors / size.clamp_max(_MAX_CURVATURE)) @ vectors.mT
        root[awkward] = torch.linalg.cholesky_ex(covariance).L.to(root.dtype)
        move[awkward] = (gradient[awkward, None].double() @ (vectors / size) @ vectors.mT)[:, 0].to(
            root.dtype
        )
    return root, move


def keep_finite(loc: Tensor, scale: Tensor, new_loc: Tensor, new_scale: Tensor) -> tuple[Tensor, Tensor]:
    """The new values where they are usable, else the old."""
    limits = torch.finfo(loc.dtype)
    bounded = new_scale.abs().amax((-2, -1)) < limits.max**0.4
    usable = bounded & (new_scale.diagonal(dim1=-2, dim2=-1).amin(-1) > limits.tiny**0.4)
    return (
        new_loc.where(new_loc.isfinite().all(-1, keepdim=True), loc),
        new_scale.where(usable[..., None, None], scale),
    )


def _times(left: Tensor, right: Tensor) -> Tensor:
    return left * right if right.shape[-1] == 1 else left @ right


def _solve_lower(lower: Tensor, right: Tensor) -> Tensor:
    return right / lower if lower.shape[-1] == 1 else torch.linalg.solve_triangular(lower, right, upper=False)
