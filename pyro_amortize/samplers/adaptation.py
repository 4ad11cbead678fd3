"""Many chains for each data set, which pool what they learn: step size, metric, path length and centring."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import torch
from torch import Tensor

from pyro_amortize.samplers.centring import best_rescaling, best_weights, from_original, non_centred
from pyro_amortize.samplers.curvature import Curvature
from pyro_amortize.samplers.integrators import State
from pyro_amortize.samplers.interfaces import Coordinates
from pyro_amortize.samplers.kernels import Info, MarkovKernel, Params
from pyro_amortize.samplers.metrics import LowRank
from pyro_amortize.samplers.mixture import StudentMixture, adapt
from pyro_amortize.samplers.target import Target
from pyro_amortize.samplers.tensors import gather_rows, spaced, with_rows

MAX_LENGTH = 8.0  # of a path, in the units of the metric
MAX_STEP_SIZE = 3.0
MAX_JUMP_DIM = 64  # beyond it, hardly any independent proposal is accepted
REFINEMENTS = 3
LARGE_DIM = 256  # from which a window has too few draws to show the correlations
_MIN_DRAWS, _MAX_DRAWS = 64, 256  # to measure the directions that the curvature gives
_GOLDEN = (math.sqrt(5) - 1) / 2  # its multiples spread evenly, which breaks any resonance with an orbit
_ROUGHNESS_PENALTY = 3.0  # a path that is done again costs as much as so many more
_MIN_STEPS_TO_RESCALE = 4  # in a path, from which other coordinates repay a second build of the density
_EXPECTED_CALLS, _JUMP_ROUNDS = 1000, 3


@dataclass(frozen=True)
class Chains:
    """`C` chains for each data set, and their tuning.

    Attributes:
        target: The posteriors.
        coordinates: Those in which the chains move, and `moving`, the posteriors in them.
        step_size: `(B, 1)`, or `(B, C)` while the chains are far apart.
        length: `(B, 2)`, sds in the units of the metric, which set the lengths of the paths in turn: the
            widest, and the widest but for a few among thousands. Long paths alone would mirror the others.
        max_steps: In a path.
        lengthening: `(B, 2)`, factors on those lengths, where some coordinate has proved slow.
        held: `(d,)`, coordinates that do not move, while the metric is diagonal.
    """

    kernel: MarkovKernel
    target: Target
    coordinates: Coordinates
    moving: Target
    state: State
    metric: LowRank
    step_size: Tensor
    length: Tensor
    max_steps: int = 4
    lengthening: Tensor | float = 1.0
    refinements: int = 0
    jumps: StudentMixture | None = None
    held: Tensor | None = None

    @classmethod
    def start(cls, kernel: MarkovKernel, target: Target, z: Tensor) -> Self:
        """Chains at `z (B, C, d)`, non-centred if they can be, each with its own step size."""
        z, coordinates = z.nan_to_num(0.0, 0.0, 0.0), non_centred(target.geometry.centring, z)
        moving, state = _moved(kernel, target, coordinates, z)
        step_size = torch.full_like(
            state.log_p, target.dim**-0.25 if kernel.uses_gradient else 0.5 * target.dim**-0.5
        )
        metric = LowRank.diagonal(_winsorised(state.z), None, 1.0)
        return cls(kernel, target, coordinates, moving, state, metric, step_size, z.new_ones(len(z), 2))

    def select(self, rows: Tensor) -> Self:
        target = self.target.select(rows)
        return replace(
            self,
            target=target,
            coordinates=self.coordinates.select(rows),
            moving=target if self.moving is self.target else self.moving.select(rows),
            state=State(*(part[rows] for part in self.state)),
            metric=self.metric.select(rows),
            step_size=self.step_size[rows],
            length=self.length[rows],
            lengthening=self.lengthening[rows] if isinstance(self.lengthening, Tensor) else 1.0,
            jumps=self.jumps and self.jumps.select(rows),
        )

    def with_rows(self, rows: Tensor, other: "Chains") -> Self:
        """With what the selection of these rows has come to, in the same coordinates."""
        put = partial(with_rows, rows)
        return replace(
            self,
            state=State(*map(put, self.state, other.state)),
            metric=self.metric.with_rows(rows, other.metric),
            step_size=put(self.step_size, other.step_size),
            length=put(self.length, other.length),
        )

    def original(self, u: Tensor) -> Tensor:
        """Points `(B, n, d)` of the chains, in the target's own coordinates."""
        centring = self.target.geometry.centring
        return (
            u if centring is None or self.moving is self.target else centring.to_original(u, self.coordinates)
        )

    def copied(self, sources: Tensor) -> Self:
        """With the chains that `sources (B, n)` names."""
        step_size = gather_rows(self.step_size, sources) if self.step_size.shape[1] > 1 else self.step_size
        return replace(
            self, state=State(*(gather_rows(part, sources) for part in self.state)), step_size=step_size
        )

    def num_steps(self) -> Tensor:
        """`(B, 2)`, not rounded. A data set with no valid point would ask for the most, and gets one."""
        step_size = self.step_size.median(1, keepdim=True).values
        wanted = self.kernel.num_steps(self.length, step_size, self.target.dim) * self.lengthening
        return wanted.where(self.state.log_p.isfinite().any(1, keepdim=True), 1.0).clamp_max(self.max_steps)

    def step(self, num_steps: Tensor, index: int) -> tuple[Self, Info, Tensor]:
        """The transition number `index`, and the steps that it took."""
        wanted = num_steps[:, index % 2] * (0.75 + 0.5 * (_GOLDEN * index % 1))
        steps, step_size = wanted.ceil().long().clamp_min(1), self.step_size
        if self.kernel.uses_gradient and step_size.shape[1] == 1:  # a path of few steps must not overshoot
            step_size = step_size * (wanted / steps)[:, None]
        metric = (
            self.metric if self.held is None else self.metric._replace(scale=self.metric.scale * ~self.held)
        )
        params = Params(metric, step_size, steps, self.refinements, self.jumps)
        state, info = self.kernel.step(self.state, self.moving, params)
        return replace(self, state=state), info, steps


def adapt_step_size(chains: Chains, transitions: int) -> tuple[Chains, list[State]]:
    """Adapt the shared step size to the kernel's rate of acceptance, by stochastic approximation."""
    chains = replace(chains, step_size=chains.step_size.median(1, keepdim=True).values)
    wanted, window = chains.kernel.acceptance, []
    for index in range(transitions):
        chains, info, _ = chains.step(chains.num_steps(), index)
        score = (info.acceptance - _ROUGHNESS_PENALTY * info.was_rough).mean(1, keepdim=True)
        error = ((score - wanted) / math.sqrt(wanted * (1 - wanted))).clamp_min(-1.5)
        step_size = chains.step_size * (0.8 / (1 + index) ** 0.6 * error).exp()
        chains = replace(chains, step_size=step_size.clamp(1e-12, MAX_STEP_SIZE))
        window.append(chains.state)
    return chains, window


def adapt_metric(
    chains: Chains, window: Sequence[State], rank: int, max_widening: float = 1.0, recentre: bool = False
) -> Chains:
    """Take the metric and the paths' length, and perhaps new coordinates, from the states of a window.

    Args:
        rank: The most directions of the metric.
        max_widening: How many times wider than the draws the metric may be.
    """
    kernel, count = chains.kernel, chains.state.z.shape[1]
    u, _, gradient = (torch.cat(parts, 1) for parts in zip(*window, chains.state, strict=True))
    slopes = gradient.nan_to_num(0.0, 0.0, 0.0) if kernel.uses_gradient else None
    is_new = max_widening > 1
    if recentre and (found := _better_coordinates(chains, u, slopes)):
        (coordinates, z), is_new = found, True
        moving, pooled = _moved(kernel, chains.target, coordinates, z)
        state = State(*(part[:, -count:].contiguous() for part in pooled))
        chains = replace(chains, coordinates=coordinates, moving=moving, state=state)
        u, slopes = pooled.z, None if slopes is None else pooled.gradient.nan_to_num(0.0, 0.0, 0.0)
    if max_widening > 1:
        u, slopes = _winsorised(u), None if slopes is None else _winsorised(slopes)
    if slopes is not None and rank and u.shape[2] >= LARGE_DIM and u.shape[1] >= _MIN_DRAWS:
        u, slopes = (spaced(x, min(_MAX_DRAWS, x.shape[1])) for x in (u, slopes))
        old = LowRank.diagonal(u, slopes, 1.0) if is_new else chains.metric
        metric = old.updated_by(Curvature(chains.moving, u), slopes, rank)
    else:
        metric = chains.metric.updated(chains.target.rng, u, slopes, max_widening, rank)
    variances = metric.whiten(u - u.mean(1, keepdim=True)).square().mean(1)
    widest = variances.topk(1 + u.shape[2] // LARGE_DIM).values.sqrt()
    length = widest[:, [0, -1]]
    chains = replace(chains, metric=metric, length=length.nan_to_num(1.0).clamp(1.0, MAX_LENGTH))
    if is_new and kernel.uses_gradient:  # the step that suited a bad metric is far too short for a good one
        least = 0.3 * u.shape[2] ** -0.25
        shared = chains.step_size.median(1, keepdim=True).values
        chains = replace(chains, step_size=chains.step_size * (least / shared).clamp_min(1))
    return chains


def with_independent_proposal(chains: Chains, window: Sequence[State], groups: int) -> Chains:
    """For a kernel with no gradient: a proposal fitted to all chains together, and to each group."""
    if chains.kernel.uses_gradient or chains.target.dim > MAX_JUMP_DIM:
        return chains
    u = (
        torch.stack([state.z for state in (*window, chains.state)], 2)
        .unflatten(1, (groups, -1))
        .flatten(2, 3)
    )
    both = StudentMixture.fit(u.flatten(1, 2)[:, None]).joined(StudentMixture.fit(u))
    return replace(chains, jumps=adapt(chains.moving, both, _JUMP_ROUNDS).defensive())


def _winsorised(values: Tensor, sample: int = 16, reach: float = 6.0) -> Tensor:
    """Early on, one chain may be so far out that it alone would set the metric."""
    few = spaced(values, min(sample, values.shape[1]))
    middle = few.median(1, keepdim=True).values
    width = reach * (few - middle).abs().kthvalue(3 * few.shape[1] // 4, 1, keepdim=True).values
    return values.clamp(middle - width, middle + width)


def _better_coordinates(
    chains: Chains, u: Tensor, gradient: Tensor | None
) -> tuple[Coordinates, Tensor] | None:
    """If there are any; with the points in the target's own coordinates."""
    if not (centring := chains.target.geometry.centring):
        return None
    new = old = chains.coordinates
    z = chains.original(u)
    if old.weights is not None and not (weights := best_weights(centring, z, gradient, old.weights)).equal(
        old.weights
    ):
        new = new._replace(weights=weights)
    may_gain = u.shape[2] >= LARGE_DIM or chains.num_steps().mean() >= _MIN_STEPS_TO_RESCALE
    is_settled = chains.step_size.shape[1] == 1 and (may_gain or old.precisions is not None)
    if gradient is not None and is_settled and (found := best_rescaling(centring, u, gradient, old)):
        new = found._replace(weights=new.weights)
    return None if new is old else (new, z)


def _moved(kernel: MarkovKernel, target: Target, coordinates: Coordinates, z: Tensor) -> tuple[Target, State]:
    """The posteriors in these coordinates, and the state there at the target's own points `z`."""
    centring = target.geometry.centring
    if centring and any(part is not None for part in coordinates):
        z = from_original(centring, z, coordinates).nan_to_num(0.0, 0.0, 0.0)
        target = replace(target, density=centring.density(coordinates))
    target.density.expect(_EXPECTED_CALLS, z.shape[0] * z.shape[1], kernel.uses_gradient)
    return target, kernel.init(z, target)
