"""Many chains for each data set, which pool what they learn: step size, metric, trajectory and centring."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pyro_amortize.base import LogDensity
from pyro_amortize.samplers.kernels import Info, Kernel, Params, State
from pyro_amortize.samplers.metrics import Metric, diagonal_metric
from pyro_amortize.samplers.starts import is_deep_in_funnel, without_artefacts
from pyro_amortize.samplers.tensors import take

SUPERCHAINS = 8
WARMUP_STEPS = 64


@dataclass(frozen=True)
class Chains:
    """`SUPERCHAINS` groups of chains for each data set, and their tuning.

    Attributes:
        target: The posteriors.
        weights: `(B, d)`, the centring in which the chains move, or None for the target's own coordinates.
        density: The posteriors in those coordinates.
        step_size: `(B, 1)`, or `(B, C)` while the chains are far apart.
        length: `(B, 1)`, the widest sd in the units of the metric, which sets each trajectory's length.
    """

    kernel: Kernel
    target: LogDensity
    weights: Tensor | None
    density: LogDensity
    state: State
    metric: Metric
    step_size: Tensor
    length: Tensor

    @classmethod
    def start(cls, kernel: Kernel, target: LogDensity, z: Tensor, calls: int) -> "Chains":
        """Chains at `z (B, C, d)`, non-centred if they can be. About so many `calls` lie ahead."""
        z, weights, density = z.nan_to_num(0.0, 0.0, 0.0), None, target
        if centring := target.centring:
            weights = torch.zeros_like(z[:, 0])
            z = _partly_centred(z, *centring.location_scale(z), weights[:, None]).nan_to_num(0.0, 0.0, 0.0)
            density = centring.density(weights)
        density.expect(calls, z.shape[0] * z.shape[1], kernel.uses_gradient)
        state = kernel.init(z, density)
        step_size = torch.full_like(
            state.log_p, 0.5 * target.dim ** (-0.25 if kernel.uses_gradient else -0.5)
        )
        metric = diagonal_metric(z, None, 1.0)
        return cls(kernel, target, weights, density, state, metric, step_size, torch.ones_like(z[:, :1, 0]))

    def select(self, rows: Tensor) -> "Chains":
        target, weights = self.target.select(rows), None if self.weights is None else self.weights[rows]
        centring = target.centring
        density = centring.density(weights) if centring and weights is not None else target
        state, tuning = State(*(part[rows] for part in self.state)), (self.step_size[rows], self.length[rows])
        return Chains(self.kernel, target, weights, density, state, self.metric.select(rows), *tuning)

    def original(self, u: Tensor) -> Tensor:
        """Points `(B, n, d)` of the chains, in the target's own coordinates."""
        centring = self.target.centring
        return centring.to_original(u, self.weights) if centring and self.weights is not None else u

    def copied(self, sources: Tensor) -> "Chains":
        """Each chain takes the place of the one that `sources (B, C)` names."""
        own = self.step_size.shape[1] > 1
        step_size = take(self.step_size, sources) if own else self.step_size
        return replace(self, state=State(*(take(part, sources) for part in self.state)), step_size=step_size)

    def num_steps(self, max_steps: int) -> float:
        """The steps that most of the data sets need. This waits for the device, so it is seldom asked."""
        step_size = self.step_size.median(1, keepdim=True).values
        wanted = self.kernel.num_steps(self.length, step_size, self.target.dim)
        # A data set with no valid point would ask for the most, and all would pay for it.
        wanted = wanted.where(self.state.log_p.isfinite().any(1, keepdim=True), 1.0)
        return min(float(wanted.quantile(0.8)), max_steps)

    def step(self, num_steps: float, index: int) -> tuple["Chains", Info]:
        """The transition number `index`. Data sets that need fewer than `num_steps` take shorter ones."""
        step_size = self.step_size
        if self.kernel.uses_gradient:
            step_size = step_size.minimum(2.2 * self.length / num_steps)
        # The golden ratio spreads the lengths evenly, which breaks any resonance with an orbit.
        jittered = max(1, round(num_steps * (0.7 + 0.6 * (0.618034 * index % 1))))
        state, info = self.kernel.step(self.state, self.density, Params(self.metric, step_size, jittered))
        return replace(self, state=state, step_size=step_size), info


def warm_up(chains: Chains, steps: int = WARMUP_STEPS) -> Chains:
    """Bring the chains to the posterior, and tune them in windows that take about these `steps` in all."""
    first, *sizes, last = (round(steps * size / WARMUP_STEPS) for size in (5, 8, 12, 16, 8))
    chains, acceptance = _without_stragglers(chains, math.inf), chains.kernel.acceptance
    if first:
        chains = _approach(chains, first)
        for index, size in enumerate(sizes):
            chains, window = tune(chains, size, acceptance, 8 * 2**index)
            chains = learn(chains, window, recentre=index < 2)
    # Nested R-hat asks whether chains that share a start forget it.
    places = torch.arange(chains.state.z.shape[1], device=chains.length.device)
    members = len(places) // SUPERCHAINS
    chains = chains.copied((places // members * members).expand(len(chains.length), -1))
    return tune(chains, last, acceptance, 32)[0]


def tune(
    chains: Chains, steps: int, acceptance: float | Tensor, max_steps: int
) -> tuple[Chains, list[State]]:
    """Adapt the shared step size towards a mean `acceptance`, and shorten it where chains diverge."""
    chains = replace(chains, step_size=chains.step_size.median(1, keepdim=True).values)
    window, num_steps = [], 1.0
    for index in range(steps):
        num_steps = chains.num_steps(max_steps) if index % 3 == 0 else num_steps
        chains, info = chains.step(num_steps, index)
        score = (info.acceptance - 10 * info.diverged).mean(1, keepdim=True)
        error = (score - acceptance) / (acceptance * (1 - acceptance)) ** 0.5
        step_size = chains.step_size * (0.8 / math.sqrt(1 + index) * error.clamp_min(-1)).exp()
        chains = replace(chains, step_size=step_size.clamp(1e-12, 3.0))
        window.append(chains.state)
    return chains, window


def learn(chains: Chains, window: Sequence[State], recentre: bool, growth: float = 1.0) -> Chains:
    """Take the centring, the metric and the trajectories' length from the pooled states of a window."""
    kernel, metric = chains.kernel, chains.metric
    is_new = False
    if recentre and (centring := chains.target.centring) and chains.weights is not None:
        z = chains.original(torch.cat([state.z for state in (*window, chains.state)], 1))
        loc, scale = centring.location_scale(z)
        slopes = torch.cat([state.gradient for state in (*window, chains.state)], 1)
        weights = _best_weights(z, slopes if kernel.uses_gradient else None, loc, scale, chains.weights)
        if is_new := not weights.equal(chains.weights):
            density, u = centring.density(weights), _partly_centred(z, loc, scale, weights[:, None])
            *window, state = (kernel.init(part.contiguous(), density) for part in u.chunk(len(window) + 1, 1))
            chains = replace(chains, weights=weights, density=density, state=state)
    z = torch.cat([state.z for state in window], 1)
    gradient = torch.cat([state.gradient for state in window], 1) if kernel.uses_gradient else None
    metric = (diagonal_metric(z, gradient, growth) if is_new else metric).updated(z, gradient, growth)
    length = metric.whiten(z - z.mean(1, keepdim=True)).square().mean(1).amax(1, keepdim=True).sqrt()
    step_size = chains.step_size
    if kernel.uses_gradient and (growth > 1 or is_new):
        # The step that suited a bad metric is far too short for a good one.
        step_size = step_size.clamp_min(0.1 * z.shape[2] ** -0.25)
    return replace(chains, metric=metric, step_size=step_size, length=length.nan_to_num(1.0).clamp(1.0, 5.0))


def _approach(chains: Chains, steps: int, min_windows: int = 4, max_windows: int = 16) -> Chains:
    """Windows of `steps` in which each chain has its own step size, until no superchain is catching up.

    Superchains that end on artefacts, or so low that no volume makes up for it, are given up.
    """
    dim, acceptance = chains.target.dim, min(chains.kernel.acceptance, 0.7)
    tops = chains.state.log_p.unflatten(1, (SUPERCHAINS, -1)).amax(2)
    for count in range(1, max_windows + 1):
        window, num_steps = [], chains.num_steps(5 if chains.kernel.uses_gradient else 24)
        for index in range(steps):
            chains, info = chains.step(num_steps, index)
            step_size = chains.step_size * (2 * (info.acceptance - acceptance)).exp()
            chains = replace(chains, step_size=step_size.clamp(1e-12, 3.0))
            if index % 2 == 0:
                chains = _without_stragglers(chains, 15 + dim / 2)
            window.append(chains.state)
        chains, window = _without_trapped(chains, window)
        before, tops = tops, chains.state.log_p.unflatten(1, (SUPERCHAINS, -1)).amax(2)
        rise, gap = tops - before, tops.amax(1, keepdim=True) - tops
        is_rising = (rise > 10 + 3 * math.sqrt(dim)) & (rise > 0.1 * gap)
        if count == max_windows or (count >= min_windows and not is_rising.any()):
            break
        chains = learn(chains, window[-3:], recentre=False, growth=10.0)
        tops = chains.state.log_p.unflatten(1, (SUPERCHAINS, -1)).amax(2)
    chains = _without_lost_superchains(chains, 50 + 5 * dim)
    chains, window = tune(chains, min(steps, 3), acceptance, 5)
    return learn(chains, window, recentre=True, growth=10.0)


def _without_stragglers(chains: Chains, margin: float) -> Chains:
    """Move the chains that lie `margin` below the best of their superchain to one that does not."""
    log_p = chains.state.log_p.unflatten(1, (SUPERCHAINS, -1))
    fit = log_p > log_p.amax(2, keepdim=True) - margin
    own = torch.arange(log_p[0].numel(), device=log_p.device).view(SUPERCHAINS, -1)
    donors = torch.rand_like(log_p).masked_fill(~fit, -1).argmax(2, keepdim=True) + own[:, :1]
    # A superchain with no valid start at all borrows one.
    donors = donors.where(fit.any(2, keepdim=True), chains.state.log_p.argmax(1)[:, None, None])
    return chains.copied(own.where(fit, donors).flatten(1))


def _without_trapped(chains: Chains, window: list[State]) -> tuple[Chains, list[State]]:
    """Move the chains that an early, long step threw deep into a funnel, with their past, to other chains.

    There rounding makes the effects equal to their mean, which looks higher than any true mode.
    """
    trapped = is_deep_in_funnel(chains.target, chains.original(chains.state.z))
    if not (trapped := trapped & ~trapped.all(1, keepdim=True)).any():
        return chains, window
    donors = torch.multinomial((~trapped).to(chains.length), trapped.shape[1], replacement=True)
    sources = donors.where(trapped, torch.arange(trapped.shape[1], device=donors.device))
    return chains.copied(sources), [State(*(take(part, sources) for part in state)) for state in window]


def _without_lost_superchains(chains: Chains, margin: float) -> Chains:
    """Give up the superchains on artefacts, or `margin` below the best one, and copy that one's chains."""
    tops, leaders = chains.state.log_p.unflatten(1, (SUPERCHAINS, -1)).max(2)
    own = torch.arange(chains.state.z.shape[1], device=tops.device).view(SUPERCHAINS, -1)
    tops = without_artefacts(chains.density, take(chains.state.z, own[:, 0] + leaders), tops)
    top, best = tops.max(1, keepdim=True)
    return chains.copied(own.where((tops > top - margin)[..., None], own[best]).flatten(1))


def _partly_centred(z: Tensor, loc: Tensor, scale: Tensor, weights: Tensor | float) -> Tensor:
    return (z - loc) * ((weights - 1) * scale.log()).exp() + weights * loc


def _best_weights(
    z: Tensor, gradient: Tensor | None, loc: Tensor, scale: Tensor, old: Tensor, gain: float = 0.02
) -> Tensor:
    """The weights that minimise `sd(u) sd(gradient in u)`, which is 1 for independent normals, and else more.

    The `gradient` is under the `old` weights. A weight changes only for a `gain` in the logarithm.
    """
    log_scale = scale.log()

    def loss(weights: Tensor) -> Tensor:
        u = _partly_centred(z, loc, scale, weights[:, None])
        slopes = (-weights[:, None] * log_scale).exp() * non_centred
        spreads = (u - u.mean(1, keepdim=True)).square().mean(1).log() + slopes.square().mean(1).log()
        return (spreads / 2).nan_to_num(math.inf, math.inf, math.inf)

    non_centred = 1 if gradient is None else gradient * (old[:, None] * log_scale).exp()
    grid = torch.stack([old, *(torch.full_like(old, weight / 5) for weight in range(6))])
    losses = torch.stack([loss(weights) for weights in grid])
    losses[0] -= gain
    return grid.gather(0, losses.argmin(0, keepdim=True))[0]
