"""The interfaces between models, guides and samplers, and the thresholds of every verdict.

All work is batched over `B` data sets, in unconstrained coordinates of dimension `d`.
"""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol, Self

import torch
from torch import Tensor

DIAGNOSTICS = ("ess", "pareto_k", "efficiency", "r_hat", "divergences", "log_evidence", "log_evidence_se")
# What chains tell of each draw, in ArviZ's names, each with its value where there were none.
SAMPLE_STATS = {"diverging": False, "lp": math.nan, "energy": math.nan, "step_size": math.nan, "n_steps": -1}
OUTER_KICK = 0.2  # the share of a step's force that is applied at each of its ends
RANK_STEP = 4  # a metric's directions are applied so many at a time


class State(NamedTuple):
    """Points of chains: `z (B, C, d)`, `log_p (B, C)`, and the gradient, which Metropolis leaves at zero."""

    z: Tensor
    log_p: Tensor
    gradient: Tensor


class Metric(Protocol):
    """Maps `z = diag(scale) (I + V diag(stretch - 1) V') u`, one for each data set, that make u standard."""

    @property
    def scale(self) -> Tensor:
        """(B, 1, d)."""

    @property
    def vectors(self) -> Tensor:
        """V, (B, d, r), with orthonormal columns. r is a multiple of `RANK_STEP`."""

    @property
    def stretch(self) -> Tensor:
        """(B, 1, r)."""

    @property
    def ranks(self) -> Tensor:
        """(B,): after so many directions, each data set's stretch is 1."""

    def unwhiten(self, u: Tensor) -> Tensor:
        """The map, of points (B, n, d)."""

    def whiten_gradient(self, gradient: Tensor) -> Tensor:
        """Its transpose."""


class Path(NamedTuple):
    """The end of each chain's leapfrog trajectory.

    Attributes:
        error: (B, C), the energy at the end less that at the start. It is NaN if the path left the support.
        spread: (B, C), the greatest energy on the way less the least, which is the same in both directions.
    """

    state: State
    momentum: Tensor
    error: Tensor
    spread: Tensor


class Leapfrog(Protocol):
    """An integrator of Hamilton's equations, with the momentum in the units of the metric.

    A step has two stages, and so two gradients, with kicks of `OUTER_KICK`, the rest, and `OUTER_KICK`. In
    many dimensions it can be several times as long as two plain leapfrog steps (Blanes, Casas and Sanz-Serna
    2014, https://arxiv.org/abs/1405.3153).
    """

    def __call__(
        self, state: State, momentum: Tensor, metric: Metric, step_size: Tensor, steps: Tensor, limit: float
    ) -> Path:
        """Take `steps (B,)` of `step_size (B, C)`. A chain stops where its spread exceeds `limit`."""


class LogDensity(Protocol):
    """The unnormalised posteriors log p(z, data) of `B` data sets. Their integrals are the evidences.

    A subclass inherits the members after `cost`, which say that nothing more is known.
    """

    @property
    def dim(self) -> int:
        """The number of coordinates, d."""

    @property
    def is_differentiable(self) -> bool:
        """Whether `value_and_grad` may be called."""

    def __len__(self) -> int:
        """The number of data sets, B."""

    def __call__(self, z: Tensor) -> Tensor:
        """(B, n, d) -> (B, n), with minus infinity for whatever is not finite."""

    def value_and_grad(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """The log density (B, n) and its gradient (B, n, d)."""

    def select(self, rows: Tensor) -> Self:
        """The posteriors of these data sets."""

    def dispersed(self, n: int) -> Tensor:
        """Prior draws (B, n, d), or other wide starting points. They may hold NaN."""

    def cost(self, points: int) -> float:
        """About the seconds of one CPU core for a gradient at so many points, over all data sets.

        This is the one unit of work. It is counted and never timed, so that a seed repeats on any machine.
        """

    @property
    def geometry(self) -> "Geometry":
        """What is known of the posteriors' shape."""
        return Geometry()

    def watched(self, z: Tensor) -> Tensor:
        """(B, n, d) -> (B, n, k): the values in which chains must converge."""
        return z

    @property
    def leapfrog(self) -> Leapfrog | None:
        """An integrator that is faster than calls of `value_and_grad` in turn."""
        return None

    def expect(self, calls: int, points: int, gradient: bool = True) -> None:
        """Announce that about so many calls lie ahead, each at `points` over all data sets.

        The density may then prepare a faster path, so call this before `cost`.
        """
        return

    def rounded(self, z: Tensor) -> Tensor:
        """What is left of `z` after it has been stored as the values of the sites, and read back."""
        return z


class Geometry:
    """Guesses at the shape of posteriors, which may choose a faster sampler. This class knows nothing."""

    @property
    def centring(self) -> "Centring | None":
        """Other coordinates for the same posteriors, if some latents scale others."""
        return None

    @property
    def labels(self) -> "Labels | None":
        """The labels, such as a mixture's components, whose permutation seems to change no posterior."""
        return None

    @property
    def split(self) -> "Split | None":
        """In a hierarchy, the hyperparameters and the field that is near normal given them."""
        return None


class Coordinates(NamedTuple):
    """A change of variables from z to u, in two steps. Each field is (B, d), or None to leave its step out.

    First v = (z - loc) / scale^(1 - c) + c loc for the `weights` c, so 1 is the model as written and 0 its
    non-centred form (Gorinova et al. 2020). `loc` and `scale` are those of each coordinate's prior, given the
    sites before it. Then u = v exp(powers v[sources]), which centres effects that were written non-centred.
    """

    weights: Tensor | None = None
    powers: Tensor | None = None
    sources: Tensor | None = None

    def select(self, rows: Tensor) -> "Coordinates":
        return Coordinates(*(None if part is None else part[rows] for part in self))

    def log_factors(self, u: Tensor) -> Tensor:
        """Of the second step, at (B, n, d). It leaves its sources alone, so `u` may be from either side."""
        assert self.powers is not None and self.sources is not None
        return self.powers[:, None] * u.take_along_dim(self.sources[:, None], 2)


class Centring(Protocol):
    """The same posteriors in other `Coordinates`."""

    @property
    def has_priors(self) -> bool:
        """Whether some prior's location or scale depends on a latent, so that weights matter."""

    @property
    def effects(self) -> Tensor:
        """(d,): a number for each block of coordinates that one scale may multiply, and -1 elsewhere."""

    @property
    def scales(self) -> Tensor:
        """The places in z of logarithms that may be such scales."""

    def location_scale(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """Both (B, n, d), at points in the model's own coordinates. They are 0 and 1 where nothing moves."""

    def density(self, coordinates: Coordinates) -> LogDensity:
        """The posteriors of u, with the Jacobian, so that the evidences stay as they are."""

    def to_original(self, u: Tensor, coordinates: Coordinates) -> Tensor:
        """(B, n, d) -> (B, n, d)."""


@dataclass(frozen=True)
class Split:
    """Where the hyperparameters and the field lie in z.

    Attributes:
        hyper, field: Their positions. The field's are in the order of an `ArrowFactor`.
        block: The coordinates of each group, which given the border and t is independent of the others.
    """

    hyper: Tensor
    field: Tensor
    border: int
    block: int

    @property
    def colours(self) -> int:
        return self.border + self.block

    def join(self, hyper: Tensor, field: Tensor) -> Tensor:
        """z from its parts. `hyper` is broadcast."""
        both = torch.cat([hyper.expand(*field.shape[:-1], -1), field], -1)
        return both.gather(-1, torch.cat([self.hyper, self.field]).argsort().expand_as(both))

    def part(self, z: Tensor) -> tuple[Tensor, Tensor]:
        return z[..., self.hyper], z.gather(-1, self.field.expand(*z.shape[:-1], -1))


class Labels(Protocol):
    """K labels that index some latent sites. An `order` is (B, n, K), with a permutation for each point."""

    @property
    def coordinates(self) -> Tensor:
        """(m, K): the places in z of some of each label's values, which a permutation only exchanges."""

    def permuted(self, z: Tensor, order: Tensor) -> Tensor:
        """The points (B, n, d) in which label k has the values that label `order[k]` had."""

    def is_symmetric(self, z: Tensor, order: Tensor) -> Tensor:
        """(B,): whether the density of the sites' values stays as it is at all these points."""

    def select(self, rows: Tensor) -> "Labels":
        """The same labels, of these data sets."""


class Approximation(Protocol):
    """Approximate posteriors of `B` data sets: a guide's, a Laplace fit, or a mixture."""

    @property
    def has_density(self) -> bool:
        """Whether `sample_and_log_prob` and `log_prob` may be called."""

    def __len__(self) -> int:
        """The number of data sets, B."""

    def sample(self, n: int) -> Tensor:
        """Draws (B, n, d)."""

    def sample_and_log_prob(self, n: int) -> tuple[Tensor, Tensor]:
        """Draws (B, n, d) and their log density (B, n)."""

    def log_prob(self, z: Tensor) -> Tensor:
        """(B, n, d) -> (B, n)."""

    def select(self, rows: Tensor) -> "Approximation":
        """The approximations of these data sets."""

    def defensive(self) -> "Approximation":
        """The same with heavier tails, which keep importance weights bounded (Hesterberg 1995)."""


@dataclass(frozen=True)
class Budget:
    """What may be spent.

    Attributes:
        work: For one data set, in the unit of `LogDensity.cost`.
        deadline: The value of `time.monotonic()` by which to end. Only the user's `max_seconds` sets one.
        cpu_deadline: The same for `time.process_time()`, which the user's `budget` sets.
    """

    work: float = math.inf
    deadline: float | None = None
    cpu_deadline: float = math.inf

    @property
    def seconds_left(self) -> float:
        return math.inf if self.deadline is None else self.deadline - time.monotonic()

    def share(self, share: float) -> "Budget":
        """This share of the work, and of the time that is left."""
        deadline = None if self.deadline is None else time.monotonic() + share * self.seconds_left
        return Budget(share * self.work, deadline)


class Failure(NamedTuple):
    """A test that one data set failed.

    Attributes:
        code: Which test. `workflow/reasons.py` has the words for each.
        values: What was found, and the limit.
        at_fault: Which of the watched values failed it, if the test can tell.
    """

    code: str
    values: tuple[Any, ...] = ()
    at_fault: Tensor | None = None


@dataclass
class Result:
    """Draws with their verdicts. Every field has one entry for each data set.

    Attributes:
        draws: (B, num_draws, d). Dependent draws are neighbours, so that autocorrelation reveals them.
        method: What made the draws: "guide", "importance", "hmc", "metropolis" and so on.
        proposal: "guide" if its draws were returned or weighed, "fit" for a fit to the density, or "none".
        diagnostics: A tensor for each name in `DIAGNOSTICS`, NaN where it does not apply.
        sample_stats: (B, num_draws) for those of `SAMPLE_STATS` that some sampler gave.
        work: What was spent, in the unit of `LogDensity.cost`.
        failures: Every test that was failed.
    """

    draws: Tensor
    method: list[str]
    proposal: list[str]
    diagnostics: dict[str, Tensor]
    sample_stats: dict[str, Tensor]
    work: Tensor
    failures: list[tuple[Failure, ...]]

    @classmethod
    def of(cls, draws: Tensor, method: str, proposal: str, **diagnostics: Tensor) -> "Result":
        """One method's draws, which pass until a `require` says otherwise."""
        count, absent = len(draws), draws.new_full((len(draws),), math.nan)
        found = {name: diagnostics.get(name, absent).to(draws.dtype, copy=True) for name in DIAGNOSTICS}
        return cls(
            draws, [method] * count, [proposal] * count, found, {}, torch.zeros_like(absent), [()] * count
        )

    @property
    def passed(self) -> Tensor:
        return torch.tensor([not own for own in self.failures], dtype=torch.bool, device=self.draws.device)

    def has_failed(self, *codes: str) -> Tensor:
        flags = [any(failure.code in codes for failure in own) for own in self.failures]
        return torch.tensor(flags, dtype=torch.bool, device=self.draws.device)

    def require(self, holds: Tensor | bool, code: str, *values: Any) -> None:
        """Fail the data sets for which `holds`, (B,) or (B, k), is false. A tensor has a value for each."""
        holds = holds if isinstance(holds, Tensor) else torch.full((len(self.draws),), holds)
        for row in (~(holds if holds.dim() == 1 else holds.all(1))).nonzero()[:, 0].tolist():
            own = tuple(value[row].item() if isinstance(value, Tensor) else value for value in values)
            self.failures[row] += (Failure(code, own, ~holds[row] if holds.dim() == 2 else None),)

    def statistic(self, name: str) -> Tensor:
        """One of `SAMPLE_STATS`, with its blank where no sampler gave it."""
        if name in self.sample_stats:
            return self.sample_stats[name]
        blank = SAMPLE_STATS[name]
        dtype = self.draws.dtype if isinstance(blank, float) else None
        return torch.full(self.draws.shape[:2], blank, dtype=dtype, device=self.draws.device)

    def overwrite(self, rows: Tensor, new: "Result", where: Tensor | None = None) -> None:
        """Put the answers of `new`, or those that the mask `where` picks, in these `rows`."""
        picked = torch.arange(len(rows), device=rows.device) if where is None else where.nonzero()[:, 0]
        rows = rows[picked]
        self.draws[rows], self.work[rows] = new.draws[picked], new.work[picked]
        for name in DIAGNOSTICS:
            self.diagnostics[name][rows] = new.diagnostics[name][picked]
        for name in self.sample_stats | new.sample_stats:
            self.sample_stats[name] = self.statistic(name).index_put((rows,), new.statistic(name)[picked])
        for name in _LISTS:
            for row, source in zip(rows.tolist(), picked.tolist(), strict=True):
                getattr(self, name)[row] = getattr(new, name)[source]

    def select(self, rows: Tensor) -> "Result":
        """A copy of these data sets' answers."""
        method, proposal, failures = ([getattr(self, name)[row] for row in rows.tolist()] for name in _LISTS)
        diagnostics, stats = (
            {name: x[rows] for name, x in own.items()} for own in (self.diagnostics, self.sample_stats)
        )
        return Result(self.draws[rows], method, proposal, diagnostics, stats, self.work[rows], failures)

    def thinned(self, num_draws: int) -> "Result":
        """With so many evenly spaced draws. A divergence counts for the next draw that is kept."""
        if (count := self.draws.shape[1]) == num_draws:
            return self
        kept = count - 1 - torch.arange(num_draws, device=self.draws.device).flip(0) * count // num_draws
        stats = {name: x[:, kept] for name, x in self.sample_stats.items()}
        if "diverging" in stats:
            so_far = self.sample_stats["diverging"].cumsum(1)[:, kept]
            stats["diverging"] = so_far.diff(prepend=torch.zeros_like(so_far[:, :1])) > 0
        diagnostics = self.diagnostics | {"ess": self.diagnostics["ess"].clamp_max(num_draws)}
        return replace(self, draws=self.draws[:, kept], diagnostics=diagnostics, sample_stats=stats)

    @staticmethod
    def concatenate(parts: "Sequence[Result]") -> "Result":
        if len(parts) == 1:
            return parts[0]
        method, proposal, failures = ([x for part in parts for x in getattr(part, name)] for name in _LISTS)
        names = {name: None for part in parts for name in part.sample_stats}
        return Result(
            torch.cat([part.draws for part in parts]),
            method,
            proposal,
            {name: torch.cat([part.diagnostics[name] for part in parts]) for name in DIAGNOSTICS},
            {name: torch.cat([part.statistic(name) for part in parts]) for name in names},
            torch.cat([part.work for part in parts]),
            failures,
        )

    @staticmethod
    def merged(parts: "Sequence[tuple[Tensor, Result]]") -> "Result":
        """From the answers for some rows each, which together are all."""
        rows, results = zip(*parts, strict=True)
        return (
            results[0] if len(parts) == 1 else Result.concatenate(results).select(torch.cat(rows).argsort())
        )


_LISTS = ("method", "proposal", "failures")


@dataclass(frozen=True)
class Criteria:
    """Every threshold that decides a verdict.

    Attributes:
        suspect_outlier_p: Data this atypical may have a mode that the guide never saw, so modes are searched.
        min_outlier_p: Data more atypical fail, where there is no density to correct them.
        max_missed: The share of held-out simulations whose truth a guide may miss and still be trusted.
        max_lost_mass: The share of a held-out posterior that such a guide may lack.
        max_edge_share: The share of uncorrected draws that may lie at the edge of a truncated prior.
        max_tilt_shift: How many of the guide's sds a tilt may move draws that no density corrects.
        max_disagreement: How many sds apart two members of an ensemble may lie, in any coordinate.
        max_untrained_share: The share of draws that may use a learned likelihood beyond its trained range.
        max_out_of_reach: The share of a compositional guide's draws that may lie beyond its training.
        max_recentred_shift: How many posterior sds they may lie from where they were recentred.
        max_recentring_noise: The error, in posterior sds, that the recentring's simulations may leave.
        max_claimed_sd_ratio: Between the sds that the learned likelihood claims and simulations confirm.
        rival_valley, max_rival_share: A rival mode is this share of draws beyond a valley of so many nats.
        min_ess: Of weights or chains. At 400 a mean's standard error is 0.05 sd.
        min_ess_share: The weights' effective number must also be this share of the returned draws.
        min_proposals: Fewer cannot show the tail of the weights.
        max_pareto_k: The limit on k-hat for many proposals; for few it is lower.
        max_poor_pareto_k: The limit on k-hat below `fair_efficiency`.
        min_fit_efficiency: A proposal that never saw the model's simulations must fit this well. A poor one
            can miss the neck of a funnel and still show a low k-hat.
        doubtful_efficiency: A pass below it, with no search for modes, gets a second opinion.
        max_modes: A search that finds more has probably missed others.
        max_mode_gap: Fits to a group that end further apart, in sds, are different modes.
        max_label_gap: The nats by which permuting labels may change a density that counts as symmetric.
        max_unseen_share: Of the scouts' points, that may weigh far more than any of an importance sample.
        max_mode_weight_error: The standard error of a separate mode's share. 400 draws give at most this.
        negligible_mode: A mode with this many nats less mass than the guide's own is ignored.
        max_mode_weight: A guide lacks a mode whose log weight is this far above the log evidence.
        max_r_hat: Nested R-hat.
        divergent_energy: A larger error in a trajectory's energy is a divergence.
        max_divergent_share: Of all transitions.
        max_log_widening: How much shorter steps may raise a log sd, where any transition diverged.
        min_floats_in_sd: The fewest distinct floats within one sd of a posterior.
        max_density_rounding: The largest gap between floats, in nats, at the size of the log density.
        max_rounding_noise: A density that jumps by more nats between neighbouring floats is an artefact.
        max_raw_mean_gap: Between a guide's own draws and corrected ones, in sds.
        max_raw_log_sd_gap: The same for their log sds.
        max_raw_allowance: The most that Monte Carlo error adds to those two limits.
    """

    suspect_outlier_p: float = 0.005
    min_outlier_p: float = 0.002
    max_missed: float = 0.02
    max_lost_mass: float = 0.02
    max_edge_share: float = 0.03
    max_tilt_shift: float = 5.0
    max_disagreement: float = 0.5
    max_untrained_share: float = 0.05

    max_out_of_reach: float = 0.02
    max_recentred_shift: float = 10.0
    max_recentring_noise: float = 0.5
    max_claimed_sd_ratio: float = 1.5
    rival_valley: float = 3.0
    max_rival_share: float = 0.02

    min_ess: float = 400
    min_ess_share: float = 0.1
    min_proposals: int = 1000
    max_pareto_k: float = 0.7
    max_poor_pareto_k: float = 0.5
    fair_efficiency: float = 0.5
    min_fit_efficiency: float = 0.25
    doubtful_efficiency: float = 1 / 3
    max_modes: int = 12
    max_mode_gap: float = 2.0
    max_unseen_share: float = 0.005
    max_mode_weight_error: float = 0.025
    negligible_mode: float = 5.0
    max_mode_weight: float = 10.0
    max_label_gap: float = 0.01

    max_r_hat: float = 1.01
    divergent_energy: float = 1000.0
    max_divergent_share: float = 0.001
    max_log_widening: float = 0.08

    min_floats_in_sd: float = 4.0
    max_density_rounding: float = 1.0
    max_rounding_noise: float = 1.0

    max_raw_mean_gap: float = 0.16
    max_raw_log_sd_gap: float = 0.14
    max_raw_allowance: float = 0.12


CRITERIA = Criteria()
