"""Many short Markov chains for each data set, which adapt together and are judged together."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from .convergence import chain_ess, judge
from .kernels import MOST_DENSE, State, Transition, hmc, metropolis, rescale, whiten
from .mixture import fit_clouds
from .problem import (
    LEAST_ESS,
    Checked,
    Target,
    answer,
    density,
    density_and_gradient,
    indices,
    overwrite,
    take,
)

SUPERCHAINS = 8
MOST_R_HAT = 1.01
MOST_DIVERGENT_SHARE = 0.001
_CURABLE_DIVERGENT_SHARE = 0.01  # by shorter steps, in chains that have mixed
_MOST_LOG_WIDENING = 0.08
_WARMUP_STEPS = 64
_SECONDS = 12.0
_NEARLY_MIXED = 1.05


@dataclass(frozen=True)
class Effort:
    """One attempt of the chains.

    Attributes:
        draws: The number of draws over all of a data set's chains.
        most_leaps: The most leapfrog steps for a draw.
        acceptance: The acceptance rate that HMC aims at.
        hopeless: The R-hat above which no further attempt is made.
    """

    draws: int
    most_leaps: int
    acceptance: float
    hopeless: float


EFFORTS = (Effort(4096, 12, 0.8, 1.5), Effort(12288, 24, 0.93, 1.05), Effort(32768, 32, 0.97, 0.0))
_SLOW_EFFORT = Effort(3200, 4, 0.85, 0.0)


def chains_in_superchain(target: Target, batch: int, dim: int, num_draws: int) -> int:
    if target.slow:
        return 2
    # A call costs much the same for any small batch, so a few data sets may as well have more chains.
    return max(16 if batch * dim <= 512 else 8, min(128, num_draws // 512))


def run_chains(
    target: Target,
    rows: Tensor,
    starts: Tensor,
    num_draws: int,
    warmup_steps: int | None,
    gradients: bool,
    efforts: tuple[Effort, ...] = EFFORTS,
    seconds: float = _SECONDS,
) -> Checked:
    """Run HMC, or Metropolis without `gradients`, from `starts (b, SUPERCHAINS, chains, d)`.

    A data set passes if nested R-hat is at most 1.01, the effective sample size is at least 400, and at
    most one transition in 1,000 diverged. Those that fail go on with the next effort. The first start of
    each superchain is followed to the end, so starts in modes that do not mix give a failure.

    Chains that never enter a funnel's neck agree with each other, and a handful of divergences is the only
    sign. So an attempt with any divergence passes only if its shorter steps found no wider posterior than the
    attempt before it.

    An effort that would take one data set's estimated work beyond `seconds` is made only for chains that
    have nearly mixed and seldom diverged, or if the user chose `warmup_steps`.
    """
    chains = _Chains(target, rows, starts, gradients)
    places = torch.arange(len(rows), device=rows.device)
    result = None
    efforts = (_SLOW_EFFORT,) if target.slow else efforts
    for index, effort in enumerate(efforts):
        chains.warm_up(_WARMUP_STEPS if warmup_steps is None else warmup_steps, effort)
        attempt = chains.sample(num_draws, effort)
        r_hat, divergences = attempt.figures["r_hat"], attempt.figures["divergences"]
        hopeful = ~attempt.passed & (r_hat < effort.hopeless)
        if warmup_steps is None and sum(map(chains.seconds, efforts[: index + 2])) > seconds:
            curable = torch.where(r_hat <= MOST_R_HAT, _CURABLE_DIVERGENT_SHARE, MOST_DIVERGENT_SHARE)
            hopeful &= (r_hat < _NEARLY_MIXED) & ~(divergences > curable * effort.draws)
        again = indices(hopeful)
        if result is None:
            result = attempt
        else:
            overwrite(result, places, attempt)
        if not len(again):
            break
        places = places[again]
        chains.keep(again)
    assert result is not None
    return result


class _Chains:
    def __init__(self, target: Target, rows: Tensor, starts: Tensor, gradients: bool) -> None:
        self.target, self.rows, self.gradients = target, rows, gradients
        z = starts.flatten(1, 2).nan_to_num(0.0, 0.0, 0.0)
        if gradients:
            log_p, gradient = density_and_gradient(target, z, rows)
            self.state = State(z, log_p, gradient.nan_to_num(0.0, 0.0, 0.0))
        else:
            self.state = State(z, density(target, z, rows), torch.zeros_like(z))
        self.members, self.dim = starts.shape[2:]
        self.step = torch.full_like(self.state.log_p, 0.5 * self.dim ** (-0.25 if gradients else -0.5))
        self._replace_stragglers(math.inf)
        if self.dim <= MOST_DENSE:
            self.scale = fit_clouds(self.state.z[:, None]).scale[:, 0]
        else:
            self.scale = self.state.z.std(1, keepdim=True).nan_to_num(1.0, 1.0).clamp_min(1e-6)
        # The chains' widest spread, in the units of the scale.
        self.reach = torch.ones_like(self.step[:, :1])
        self.last_sd = torch.zeros_like(z[:, 0])

    def keep(self, places: Tensor) -> None:
        self.rows, self.scale = self.rows[places], self.scale[places]
        self.step, self.reach, self.last_sd = self.step[places], self.reach[places], self.last_sd[places]
        self.state = State(*(part[places] for part in self.state))

    def seconds(self, effort: Effort) -> float:
        """About the most that an effort costs for one data set."""
        count = SUPERCHAINS * self.members
        transitions = _WARMUP_STEPS + 1.25 * max(effort.draws // count, 32)
        # A step of Metropolis costs about half as much as one of HMC.
        leaps = 0.8 * effort.most_leaps if self.gradients else min(1 + self.dim, effort.most_leaps)
        return transitions * leaps * self.target.seconds(count)

    def warm_up(self, steps: int, effort: Effort) -> None:
        """In the first half each chain has its own step, as they may be far apart; then they share one."""
        wanted = effort.acceptance if self.gradients else 0.28
        window: list[State] = []
        for index in range(1, steps + 1):
            early = index <= steps // 2
            acceptance = self._advance(effort).acceptance
            if early:
                self.step = self.step * (2 * (acceptance - min(wanted, 0.7))).exp()
            else:
                error = (acceptance.mean(1, keepdim=True) - wanted) / math.sqrt(wanted * (1 - wanted))
                self.step = self.step.median(1, keepdim=True).values * (0.4 * error.clamp_min(-2)).exp()
            self.step = self.step.clamp(1e-12, 3.0)
            if early and index % 2 == 0:
                self._replace_stragglers(15 + self.dim / 2)
            if index == steps // 3:
                # No volume makes up for so low a density.
                self._replace_superchains(50 + 5 * self.dim)
            window.append(self.state)
            if (early and index % 6 == 0) or index == steps * 13 // 16:
                self._rescale(window[-3:] if early else window, 10.0 if early else 1.0)
                window = []

    def sample(self, num_draws: int, effort: Effort) -> Checked:
        count = SUPERCHAINS * self.members
        kept = math.ceil(num_draws / count)
        length = max(kept, effort.draws // count, 32)
        # Nested R-hat asks whether chains that share a start forget it.
        self._copy(torch.arange(count, device=self.rows.device)[None] // self.members * self.members)
        self.step = self.step.median(1, keepdim=True).values
        for _ in range(min(length // 4, 32)):
            self._advance(effort)
        draws = self.state.z.new_empty(len(self.rows), count, length, self.dim)
        divergences = torch.zeros_like(self.rows)
        for index in range(length):
            divergences += self._advance(effort).diverged.sum(1)
            draws[:, :, index] = self.state.z

        r_hat, ess = judge(draws.unflatten(1, (SUPERCHAINS, -1)))
        passed = (r_hat <= MOST_R_HAT) & (ess >= LEAST_ESS) & self.state.log_p.isfinite().all(1)
        passed &= divergences <= MOST_DIVERGENT_SHARE * count * length
        sd = draws.std((1, 2))
        passed &= (divergences == 0) | ((sd / self.last_sd).log().amax(1) < _MOST_LOG_WIDENING)
        self.last_sd = sd
        passed &= _is_resolved(self.state.z)
        thinned = draws[:, :, length - 1 - torch.arange(kept, device=draws.device).flip(0) * length // kept]
        # Evenly spaced, in the order of the chains, so that every superchain has its share.
        spaced = torch.arange(num_draws, device=draws.device) * (count * kept) // num_draws
        returned_ess = chain_ess(thinned).minimum(ess).clamp_max(num_draws)
        figures = {"ess": returned_ess, "r_hat": r_hat}
        if self.gradients:
            figures["divergences"] = divergences
        method = "hmc" if self.gradients else "metropolis"
        return answer(thinned.flatten(1, 2)[:, spaced], method, passed, figures)

    def _advance(self, effort: Effort) -> Transition:
        if self.gradients:
            # A quarter of an orbit, on average, makes a Gaussian's draws independent.
            wanted = float((1.7 * self.reach / self.step).median())
            leaps = math.ceil(min(wanted, effort.most_leaps) * (1 - 0.4 * float(torch.rand(()))))
            transition = hmc(self.target, self.rows, self.state, self.scale, self.step, max(leaps, 1))
        else:
            leaps = min(2 + 2 * self.dim, effort.most_leaps * (1 if self.target.slow else 2))
            transition = metropolis(self.target, self.rows, self.state, self.scale, self.step, leaps)
        self.state = transition.state
        return transition

    def _rescale(self, window: list[State], growth: float) -> None:
        z = torch.cat([state.z for state in window], 1)
        gradient = torch.cat([state.gradient for state in window], 1) if self.gradients else None
        self.scale = rescale(self.scale, z, gradient, growth)
        self.reach = whiten(z, self.scale).std(1).amax(1, keepdim=True).nan_to_num(1.0).clamp(1.0, 5.0)
        if self.gradients and growth > 1:
            # The step that suited a bad scale is far too short for a good one.
            self.step = self.step.clamp_min(0.1 * self.dim**-0.25)

    def _replace_stragglers(self, margin: float) -> None:
        """Move the chains that lie `margin` below the best of their superchain to one that does not."""
        log_p = self.state.log_p.unflatten(1, (SUPERCHAINS, -1))
        fit = log_p > log_p.amax(2, keepdim=True) - margin
        own = torch.arange(SUPERCHAINS * self.members, device=log_p.device).view(SUPERCHAINS, -1)
        lots = torch.rand_like(log_p)
        donors = lots.masked_fill(~fit, -1).argmax(2, keepdim=True) + own[:, :1]
        # A superchain with no valid start at all borrows one.
        donors = donors.where(fit.any(2, keepdim=True), self.state.log_p.argmax(1)[:, None, None])
        self._copy(own.where(fit, donors).flatten(1))

    def _replace_superchains(self, margin: float) -> None:
        """Give up the superchains that lie `margin` below the best one, and copy that one's chains."""
        tops = self.state.log_p.unflatten(1, (SUPERCHAINS, -1)).amax(2)
        top, best = tops.max(1, keepdim=True)
        sources = torch.arange(SUPERCHAINS, device=tops.device).where(tops > top - margin, best)
        members = torch.arange(self.members, device=tops.device)
        self._copy((sources[..., None] * self.members + members).flatten(1))

    def _copy(self, sources: Tensor) -> None:
        self.state = State(*(take(part, sources) for part in self.state))
        self.step = take(self.step.expand_as(self.state.log_p), sources)


def _is_resolved(z: Tensor) -> Tensor:
    """Whether `z (b, chains, d)` has no two coordinates that rounding has made equal in every chain."""
    return z.new_tensor([one.unique(dim=1).shape[1] == z.shape[2] for one in z], dtype=torch.bool)
