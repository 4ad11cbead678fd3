"""The joint maximum of the posterior density, in the model's own parameters.

BFGS (Nocedal and Wright 2006, chapter 6) climbs from each data set's best draws, for a batch of data sets at
once, in coordinates that the draws whiten. So one unit is about one posterior sd.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pyro_amortize.density.joint import JointDensity
from pyro_amortize.density.padding import read_padded
from pyro_amortize.errors import UnsupportedModelError
from pyro_amortize.guides.amortizer import Amortizer
from pyro_amortize.program.execution import Kind, Values
from pyro_amortize.program.layout import Datasets, take
from pyro_amortize.program.program import Program
from pyro_amortize.results.padding import gather_datasets
from pyro_amortize.results.run import Draws, Run
from pyro_amortize.samplers.interfaces import Approximation


@torch.no_grad()
def find_modes(run: Run, guide: Amortizer[Any] | None = None) -> Values:
    """(data sets, *site), with NaN for a data set that has no draws. A `guide` stands in for the density."""
    parts = run.require_draws()
    if not run.is_whole:
        raise ValueError("The joint mode needs the local sites. Run with local_sites=True.")
    for part in parts:
        _require_density(part, guide)
    chunks = []
    for part in _padded(parts) if len({part.data.layout.key for part in parts}) > 2 and not guide else parts:
        step = max(1, 2**20 // (part.data.layout.size**2 + part.data.elements))
        chunks += [part[start : start + step] for start in range(0, len(part.data), step)]
    modes, rising = zip(*(_find(chunk, guide) for chunk in chunks), strict=True)
    positions = [chunk.positions for chunk in chunks]
    if unbounded := sorted(torch.cat(positions)[torch.cat(rising).cpu()].tolist()):
        which = f" for the data sets {run.listed(unbounded)}" if run.many else ""
        raise ValueError(
            f"The posterior density has no finite mode{which}: it keeps rising towards the edge of the "
            "support, as in a centred hierarchy. Use the mean or the median of the draws."
        )
    return gather_datasets(modes, positions, len(run))


def _padded(parts: list[Draws]) -> Iterator[Draws]:
    """The same draws, with data sets of many lengths read again into a few batches."""
    for program in dict.fromkeys(part.program for part in parts):
        rows = [(part, row) for part in parts if part.program is program for row in range(len(part.data))]
        calls = [part.data.own_call(row) for part, row in rows]
        for places, data in read_padded(program, [call.as_arguments() for call in calls], True):
            members = [rows[place] for place in places.tolist()]
            names = members[0][0].values
            values = {name: torch.stack([part.values[name][row] for part, row in members]) for name in names}
            yield Draws(program, torch.stack([part.positions[row] for part, row in members]), data, values)


def _require_density(part: Draws, guide: Amortizer[Any] | None) -> None:
    if guide is None and (obstacle := part.program.structure.no_density):
        raise UnsupportedModelError(
            f"mode() needs the model's density, but {obstacle}. A guide's own serves too, but not with "
            "model= or compose=."
        )
    for name, site in part.data.layout.of_kind(Kind.LATENT, Kind.SUMMED).items():
        if site.support.is_discrete:
            raise UnsupportedModelError(
                f"mode() needs continuous latents, and '{name}' is discrete. Use its draws."
            )


@dataclass(frozen=True)
class _Height:
    """The log density of the sites' values, with no Jacobian, at whitened points (data sets, n, d)."""

    program: Program
    data: Datasets
    centre: Tensor
    scale: Tensor
    q: Approximation | None  # which stands in for the model's density

    def __getitem__(self, rows: Tensor) -> "_Height":
        q = None if self.q is None else self.q.select(rows)
        return _Height(self.program, self.data[rows], self.centre[rows], self.scale[rows], q)

    def unwhiten(self, points: Tensor) -> Tensor:
        return (self.centre + points @ self.scale.mT).to(self.data.layout.dtype)

    def __call__(self, points: Tensor) -> Tensor:
        z = self.unwhiten(points)
        log_p = self.program.log_joint(self.data, z) if self.q is None else self.q.log_prob(z)
        height = log_p - sum(self.program.constrain(self.data, z)[1].values())
        return height.to(points).nan_to_num(-math.inf, -math.inf, -math.inf)

    def slope(self, points: Tensor, step: float = 0.01) -> Tensor:
        if self.program.is_differentiable:
            with torch.enable_grad():
                points = points.detach().requires_grad_()
                total = self(points).sum().requires_grad_()  # a flat density has no graph
                return torch.autograd.grad(total, points, materialize_grads=True)[0].nan_to_num(0, 0, 0)
        shifts = step * torch.eye(points.shape[2]).to(points)
        ahead, behind = (self((points[:, :, None] + shift).flatten(1, 2)) for shift in (shifts, -shifts))
        return ((ahead - behind) / (2 * step)).view_as(points).nan_to_num(0, 0, 0)


def _find(
    part: Draws, guide: Amortizer[Any] | None, num_starts: int = 3, far: float = 5.0, steep: float = 0.3
) -> tuple[Values, Tensor]:
    """Each data set's mode, and whether its density still rises there, `far` out and more than `steep`."""
    z = part.program.unconstrain(part.data, part.values)
    centre = z.mean(1, keepdim=True)
    q = guide.approximation(JointDensity(part.program, part.data, compile=False)) if guide else None
    if q is not None and not q.has_density:
        raise UnsupportedModelError("mode() needs a density, and neither the model nor this guide has one.")
    height = _Height(part.program, part.data, centre, _scale(z - centre), q)
    draws = torch.linalg.solve_triangular(height.scale, (z - centre).mT, upper=False).mT
    best = height(draws).topk(min(num_starts, z.shape[1])).indices
    points, values = _climb(height, draws.take_along_dim(best[..., None], 1))
    top = points.take_along_dim(values.argmax(1)[:, None, None], 1)
    if (rising := top.abs().amax((1, 2)) > far).any():
        inner, middle, outer = height(torch.cat([0.75 * top, top, 1.25 * top], 1)).unbind(1)
        falls_beyond = outer.isfinite() & (outer < middle - 0.1)
        rising &= ((middle > inner + 0.1) & ~falls_beyond) | (height.slope(top).abs().amax((1, 2)) > steep)
    return take(part.program.constrain(part.data, height.unwhiten(top))[0], (slice(None), 0)), rising


def _climb(
    height: _Height, x: Tensor, max_steps: int = 500, tolerance: float = 1e-3
) -> tuple[Tensor, Tensor]:
    """The summits and their heights. Each step tries several lengths in one run of the model."""
    lengths = x.new_tensor([1, 4, 1 / 3, 1 / 10, 1 / 100, 1 / 1000])
    eye = torch.eye(x.shape[2]).to(x)
    value, slope, inverse = height(x), height.slope(x), eye.repeat(*x.shape[:2], 1, 1)
    stalls = torch.zeros_like(value)
    for _ in range(max_steps):
        rows = ((slope.abs().amax(2) > tolerance) & (stalls < 3)).any(1).nonzero()[:, 0]
        if not len(rows):
            break
        active, noise = height[rows], 4 * torch.finfo(x.dtype).eps * value[rows].abs()
        steps = lengths[:, None] * (inverse[rows] @ slope[rows][..., None]).mT
        trials = active((x[rows][:, :, None] + steps).flatten(1, 2)).view(steps.shape[:3])
        # Where rounding hides the gain, the slope is the better judge, so the plain step wins.
        pick = (trials + noise[..., None] * (lengths == 1)).argmax(2, keepdim=True)
        gain = trials.take_along_dim(pick, 2)[..., 0] - value[rows]
        moves = gain >= -noise
        step = steps.take_along_dim(pick[..., None], 2)[:, :, 0].where(moves[..., None], 0)
        x[rows] += step
        value[rows] += gain.where(moves, 0)
        stalls[rows] = torch.where(gain > noise, 0, stalls[rows] + 1)
        change = slope[rows] - (new := active.slope(x[rows]))
        slope[rows] = new
        updated = _update(inverse[rows], step[..., None], change[..., None])
        inverse[rows] = updated.where(moves[..., None, None], eye)
    return x, value


def _update(inverse: Tensor, step: Tensor, change: Tensor) -> Tensor:
    """BFGS's update of the inverse Hessian, left out where the curvature has the wrong sign."""
    curvature, image = step.mT @ change, inverse @ change
    stretch = (1 + change.mT @ image / curvature) * (step @ step.mT)
    updated = inverse + (stretch - image @ step.mT - step @ image.mT) / curvature
    return updated.where((curvature > 0) & updated.isfinite().all((2, 3), keepdim=True), inverse)


def _scale(centred: Tensor) -> Tensor:
    """The Cholesky factor of the draws' covariance, or their sds where there are too few."""
    covariance = centred.mT @ centred / centred.shape[1]
    spread = covariance.diagonal(dim1=1, dim2=2).sqrt()
    factor, failed = torch.linalg.cholesky_ex(covariance)
    is_sound = (failed == 0) & (centred.shape[1] > 4 * centred.shape[2])
    return factor.where(is_sound[:, None, None], spread.where(spread > 0, 1).diag_embed())
