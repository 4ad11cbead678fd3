"""The joint maximum of the posterior density, in the model's own parameters."""

import math

import numpy as np
import torch
from torch import Tensor

from pyro_amortize.errors import UnsupportedModelError
from pyro_amortize.program.execution import Kind, Values
from pyro_amortize.program.layout import Datasets, take
from pyro_amortize.program.program import Program

STARTS = 3
FAR = 5.0  # posterior sds
STEEP = 0.3  # nats for each posterior sd


def find_mode(program: Program, data: Datasets, draws: Values) -> Values:
    """Climb from the best of one data set's `draws`, in coordinates that they whiten."""
    from scipy.optimize import minimize

    if program.structure.no_density:
        raise UnsupportedModelError(f"mode() needs the model's density, but {program.structure.no_density}.")
    for name, site in data.layout.of_kind(Kind.LATENT, Kind.SUMMED).items():
        if site.support.is_discrete:
            raise UnsupportedModelError(
                f"mode() needs continuous latents, and '{name}' is discrete. Use its draws."
            )
    z = program.unconstrain(data, draws)[0]
    centre, scale = z.mean(0), _scale(z)

    def height(points: Tensor) -> Tensor:
        """The log density of the values, without the Jacobian of the free coordinates."""
        free = (centre + points.to(z) @ scale.T)[None]
        return (program.log_joint(data, free) - sum(program.constrain(data, free)[1].values()))[0]

    def depth(point: np.ndarray) -> tuple[float, np.ndarray]:
        with torch.enable_grad():
            position = torch.tensor(point, requires_grad=program.is_differentiable)
            value = height(position[None])[0]
            slope = torch.autograd.grad(value, position)[0] if position.requires_grad else position * 0
        return -float(value.detach()) if value.isfinite() else 1e30, -slope.nan_to_num(0, 0, 0).numpy()

    starts = torch.linalg.solve_triangular(scale, (z - centre).T, upper=False).T
    starts = (
        starts[height(starts).nan_to_num(-math.inf).argsort(descending=True)[:STARTS]].double().cpu().numpy()
    )
    if program.is_differentiable:
        results = [
            minimize(depth, x, jac=True, method="L-BFGS-B", options={"ftol": 0, "maxiter": 500})
            for x in starts
        ]
    else:
        results = [minimize(lambda x: depth(x)[0], x, method="Powell") for x in starts]
    best = min(results, key=lambda result: result.fun).x
    point = torch.tensor(best)
    inner, top, outer = height(torch.stack([0.75 * point, point, 1.25 * point])).tolist()
    still_rising = np.abs(best).max() > FAR and top > inner + 0.1 and not -math.inf < outer < top - 0.1
    if still_rising or (np.abs(best).max() > FAR and np.abs(depth(best)[1]).max() > STEEP):
        raise ValueError(
            "The posterior density has no finite mode: it keeps rising towards the edge of the support, as "
            "in a centred hierarchy. Use the mean or the median of the draws."
        )
    return take(program.constrain(data, (centre + point.to(z) @ scale.T)[None, None])[0], (0, 0))


def _scale(z: Tensor) -> Tensor:
    if len(z) > 4 * z.shape[1]:
        factor, failed = torch.linalg.cholesky_ex(z.double().T.cov().reshape(z.shape[1], -1))
        if not failed:
            return factor.to(z)
    spread = z.std(0, correction=0)
    return torch.where(spread > 0, spread, 1).diag()
