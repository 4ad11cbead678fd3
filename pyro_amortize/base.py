"""The interfaces between models, guides and samplers, and the thresholds of every verdict.

All work is batched over `B` data sets, in unconstrained coordinates of dimension `d`.
"""

import math
import time
from dataclasses import dataclass
from typing import Protocol, Self

import torch
from torch import Tensor

DIAGNOSTICS = ("ess", "pareto_k", "efficiency", "r_hat", "divergences", "log_evidence", "log_evidence_se")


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
    def global_size(self) -> int:
        """In a hierarchy, the number of coordinates that come before the groups'."""
        return self.dim

    @property
    def group_size(self) -> int:
        """The coordinates of each group, which given the global ones is independent of the rest."""
        return 0

    @property
    def centring(self) -> "Centring | None":
        """Other coordinates for the same posteriors, if some latent's scale depends on another latent."""
        return None

    @property
    def labels(self) -> "Labels | None":
        """The labels, such as a mixture's components, whose permutation seems to change no posterior."""
        return None

    def expect(self, calls: int, points: int, gradient: bool = True) -> None:
        """Announce that about so many calls lie ahead, each at `points` over all data sets.

        The density may then prepare a faster path, so call this before `cost`.
        """
        return

    def rounded(self, z: Tensor) -> Tensor:
        """What is left of `z` after it has been stored as the values of the sites, and read back."""
        return z


class Centring(Protocol):
    """Partly centred coordinates u = (z - loc) / scale^(1 - c) + c loc (Gorinova et al. 2020).

    `loc` and `scale` are those of each coordinate's prior, given the sites before it, and 0 and 1 where it is
    left as written. The weights c are (B, d): 1 is the model as written, and 0 is its non-centred form.
    """

    def location_scale(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """Both (B, n, d), at points in the model's own coordinates."""

    def density(self, weights: Tensor) -> LogDensity:
        """The posteriors of u, with the Jacobian, so that the evidences stay as they are."""

    def to_original(self, u: Tensor, weights: Tensor) -> Tensor:
        """(B, n, d) -> (B, n, d)."""


class Labels(Protocol):
    """K labels that index some latent sites. An `order` is (B, n, K), with a permutation for each point."""

    @property
    def coordinates(self) -> Tensor:
        """(m, K): the places in z of some of each label's values, which a permutation only exchanges."""

    def permuted(self, z: Tensor, order: Tensor) -> Tensor:
        """The points (B, n, d) in which label k has the values that label `order[k]` had."""

    def is_symmetric(self, z: Tensor, order: Tensor) -> Tensor:
        """(B,): whether the density of the sites' values stays as it is at all these points."""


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
        work: For one data set, in the unit of `LogDensity.cost`. The ladder reads infinity as its default.
        deadline: The value of `time.monotonic()` by which to end. Only the user's `max_seconds` sets one.
    """

    work: float = math.inf
    deadline: float | None = None

    @property
    def seconds_left(self) -> float:
        return math.inf if self.deadline is None else self.deadline - time.monotonic()

    def share(self, share: float) -> "Budget":
        """This share of the work, and of the time that is left."""
        deadline = None if self.deadline is None else time.monotonic() + share * self.seconds_left
        return Budget(share * self.work, deadline)


@dataclass
class Result:
    """Draws with their verdicts. Every field has one entry for each data set.

    Attributes:
        draws: (B, num_draws, d). Dependent draws are neighbours, so that autocorrelation reveals them.
        passed: Booleans.
        method: What made the draws: "guide", "importance", "hmc", "metropolis" and so on.
        proposal: "guide" if its draws were returned or weighed, "fit" for a fit to the density, or "none".
        diagnostics: A tensor for each name in `DIAGNOSTICS`, NaN where it does not apply.
        diverging: (B, num_draws), whether a transition diverged since the chain's last returned draw.
        work: What was spent, in the unit of `LogDensity.cost`.
        reason: The test that failed, with its value and limit; empty for a pass.
        at_fault: (B, d), the coordinates that failed that test, if it can tell.
        starts: (B, n, d), points in all the modes that were found, from one stage for the next, or NaN.
    """

    draws: Tensor
    passed: Tensor
    method: list[str]
    proposal: list[str]
    diagnostics: dict[str, Tensor]
    diverging: Tensor
    work: Tensor
    reason: list[str]
    at_fault: Tensor
    starts: Tensor | None = None

    @classmethod
    def of(cls, draws: Tensor, method: str, proposal: str, **diagnostics: Tensor) -> "Result":
        """One method's draws, which pass until a `require` says otherwise."""
        count, absent = len(draws), draws.new_full((len(draws),), math.nan)
        return cls(
            draws,
            torch.ones_like(absent, dtype=torch.bool),
            [method] * count,
            [proposal] * count,
            {name: diagnostics.get(name, absent).to(draws.dtype, copy=True) for name in DIAGNOSTICS},
            draws.new_zeros(draws.shape[:2], dtype=torch.bool),
            torch.zeros_like(absent),
            [""] * count,
            draws.new_zeros(count, draws.shape[2], dtype=torch.bool),
        )

    def require(self, holds: Tensor, reason: str, *values: Tensor | float) -> None:
        """Fail the data sets for which `holds`, (B,) or (B, d), is false. A first failure keeps its reason.

        Each data set's `values` are formatted into `reason`.
        """
        failed = self.passed & ~(holds if holds.dim() == 1 else holds.all(1))
        if not failed.any():
            return
        if holds.dim() == 2:
            self.at_fault[failed] = ~holds[failed]
        columns = [v[failed].tolist() if isinstance(v, Tensor) else [v] * int(failed.sum()) for v in values]
        for row, *own in zip(failed.nonzero()[:, 0].tolist(), *columns, strict=True):
            self.reason[row] = reason.format(*own)
        self.passed = self.passed & ~failed

    def overwrite(self, rows: Tensor, new: "Result", where: Tensor | None = None) -> None:
        """Put the answers of `new`, or those that the mask `where` picks, in these `rows`."""
        picked = torch.arange(len(rows), device=rows.device) if where is None else where.nonzero()[:, 0]
        rows = rows[picked]
        for name in _TENSORS:
            getattr(self, name)[rows] = getattr(new, name)[picked]
        if new.starts is not None:
            if self.starts is None:
                self.starts = new.starts.new_full((len(self.draws), *new.starts.shape[1:]), math.nan)
            self.starts[rows] = new.starts[picked]
        for name in DIAGNOSTICS:
            self.diagnostics[name][rows] = new.diagnostics[name][picked]
        for name in _TEXTS:
            for row, source in zip(rows.tolist(), picked.tolist(), strict=True):
                getattr(self, name)[row] = getattr(new, name)[source]

    def select(self, rows: Tensor) -> "Result":
        """A copy of these data sets' answers."""
        return Result(
            diagnostics={name: value[rows] for name, value in self.diagnostics.items()},
            starts=None if self.starts is None else self.starts[rows],
            **{name: getattr(self, name)[rows] for name in _TENSORS},
            **{name: [getattr(self, name)[row] for row in rows.tolist()] for name in _TEXTS},  # type: ignore[arg-type]
        )

    @staticmethod
    def concatenate(parts: "list[Result]") -> "Result":
        if len(parts) == 1:
            return parts[0]
        return Result(
            diagnostics={name: torch.cat([part.diagnostics[name] for part in parts]) for name in DIAGNOSTICS},
            **{name: torch.cat([getattr(part, name) for part in parts]) for name in _TENSORS},  # type: ignore[arg-type]
            **{name: [text for part in parts for text in getattr(part, name)] for name in _TEXTS},  # type: ignore[arg-type]
        )


_TENSORS = ("draws", "passed", "diverging", "work", "at_fault")
_TEXTS = ("method", "proposal", "reason")


@dataclass(frozen=True)
class Criteria:
    """Every threshold that decides a verdict.

    Attributes:
        suspect_outlier_p: Data this atypical may have a mode that the guide never saw, so modes are searched.
        min_outlier_p: Data more atypical fail, where there is no density to correct them.
        max_missed: The share of held-out simulations whose truth a guide may miss and still be trusted.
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
        suspect_efficiency: A guide below it is so wrong that it may have missed a mode as well.
        max_modes: A search that finds more has probably missed others.
        min_mode_visits: If fewer starts reached the best mode, the search is repeated with more.
        max_mode_gap: Fits to a group that end further apart, in sds, are different modes.
        max_label_gap: The nats by which permuting labels may change a density that counts as symmetric.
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
    suspect_efficiency: float = 0.1
    max_modes: int = 12
    min_mode_visits: int = 5
    max_mode_gap: float = 2.0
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
