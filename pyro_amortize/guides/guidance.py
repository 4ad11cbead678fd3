"""Guidance: draws from a guide times exp(log weight), with no use of the likelihood."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Generator, Tensor

from pyro_amortize.criteria import CRITERIA
from pyro_amortize.nn.whitening import Pushforward
from pyro_amortize.randomness import permutation
from pyro_amortize.samplers.functions import FunctionApproximation, FunctionDensity
from pyro_amortize.samplers.importance import importance_sample
from pyro_amortize.samplers.interfaces import Approximation
from pyro_amortize.samplers.result import Result
from pyro_amortize.samplers.smc import family_ess, temper
from pyro_amortize.samplers.target import Target
from pyro_amortize.samplers.tensors import indices, nonfinite_to_neg_inf, spaced

MIN_PARTICLES, PILOT, STARTS = 2000, 256, 1024


@dataclass(frozen=True)
class Guidance:
    """`log_weight` maps `z (b, n, dim)` and some `rows (b,)` of the data sets of `q` to `(b, n)`."""

    rng: Generator
    q: Pushforward
    log_weight: Callable[[Tensor, Tensor], Tensor]
    rows: Tensor
    dim: int

    def corrected(self, n: int) -> Result:
        """Weigh and resample while that is efficient; else sequential Monte Carlo, one data set at a time.

        A pass says only that the weights did not collapse, and that the draws are in the guide's reach.
        """

        def draw(rng: Generator, rows: Tensor, count: int) -> tuple[Tensor, Tensor]:
            z = self._draw(rng, rows, count)
            return z, z.new_zeros(z.shape[:2])

        proposal = FunctionApproximation(len(self.q), self._draw, draw).select(self.rows)
        # Every other one of twice as many has fewer repeats.
        found = importance_sample(
            Target.of(self.rng, self._weights().select(self.rows)), proposal, 2 * n, "guide"
        )
        result = Result.of(found.draws[:, ::2].contiguous(), "importance", "guide", **found.diagnostics)
        result.require(found.passed, "tilt_weights")
        ess = torch.stack([_distinct(draws) for draws in result.draws]) * (
            found.diagnostics["efficiency"] > 0
        )
        result.diagnostics["ess"] = ess
        for name in ("log_evidence", "log_evidence_se"):  # these would be of the weights alone
            result.diagnostics[name].fill_(math.nan)
        for place in indices(~result.passed | (ess < n / 2))[:, None]:
            tempered = self._tempered(self.rows[place], n)
            if tempered is not None and (tempered.passed >= result.passed[place]).all():
                result.overwrite(place, tempered)
        return result

    def uncorrected(self, n: int, strength: float) -> Tensor:
        """Plain guidance of a diffusion."""
        heights, slopes = self._weights().value_and_grad(
            self.q.transport(2 * torch.randn(len(self.q), PILOT, self.dim, generator=self.rng))
        )
        if not (slopes.flatten(1).any(1) & heights.isfinite().all(1)).any():
            raise ValueError(
                "guidance='uncorrected' follows the tilt's gradient, and this tilt has none. Write it as a "
                "smooth penalty in torch operations, or leave guidance= out."
            )
        return torch.cat(
            [
                self.q.select(row).guided_sample(self.rng, self._of(row), n, strength)
                for row in self.rows[:, None]
            ]
        )

    def as_start(self) -> Approximation:
        """For the ladder. Where the guide's weights fail, the later samplers start from corrected draws."""
        particles: dict[int, Tensor] = {}

        def draw(rng: Generator, rows: Tensor, n: int) -> Tensor:
            if new := [row for row in rows.tolist() if row not in particles]:
                particles.update(
                    zip(new, replace(self, rows=rows.new_tensor(new)).corrected(STARTS).draws, strict=True)
                )
            picks = permutation(rng, max(n, STARTS))[:n] % STARTS
            return torch.stack([particles[row][picks] for row in rows.tolist()])

        def weighted(rng: Generator, rows: Tensor, n: int) -> tuple[Tensor, Tensor]:
            return self.q.select(rows).defensive().sample_and_log_prob(rng, n)

        return FunctionApproximation(len(self.q), draw, weighted if self.q.has_density else None)

    def _draw(self, rng: Generator, rows: Tensor, n: int) -> Tensor:
        return self.q.select(rows).sample(rng, n)

    def _weights(self) -> FunctionDensity:
        return FunctionDensity(self.log_weight, len(self.q), self.dim, self._draw)

    def _of(self, row: Tensor) -> Callable[[Tensor], Tensor]:
        return lambda z: nonfinite_to_neg_inf(self.log_weight(z[None], row)[0].float())

    def _tempered(self, row: Tensor, n: int) -> Result | None:
        """In the guide's own noise, so that it needs no density of the guide."""
        q, log_weight = self.q.select(row), self._of(row)
        noise = torch.empty(max(2 * n, MIN_PARTICLES), self.dim, dtype=torch.float32)
        if (found := temper(self.rng, lambda x: log_weight(q.transport(x[None])[0]), noise)) is None:
            return None
        z = q.transport(found[0][None])
        ess, shift, z = (
            family_ess(z[0], found[1]),
            _shift(z[0], q.sample(self.rng, PILOT)[0])[None],
            spaced(z, n),
        )
        result = Result.of(z, "smc", "guide", ess=_distinct(z[0]).clamp_max(ess)[None])
        result.require(ess >= CRITERIA.min_ess, "tilt_draws")
        result.require(
            shift <= CRITERIA.max_tilt_shift,
            "tilt_shift",
            shift,
        )
        return result


def _distinct(z: Tensor) -> Tensor:
    """The effective number of draws (n, d) whose repeats are neighbours."""
    runs = torch.cat([z.new_zeros(1, dtype=torch.long), (z[1:] != z[:-1]).any(1).cumsum(0)])
    return len(z) ** 2 / torch.bincount(runs).square().sum().to(z.dtype)


def _shift(z: Tensor, plain: Tensor) -> Tensor:
    """How far the typical draw of `z` lies from `plain`, in their sds, along its worst axis or its drift."""
    z, plain = ((part - plain.mean(0)) / plain.std(0) for part in (z, plain))
    drift = z.mean(0)
    return z.abs().median(0).values.max().maximum(drift.square().sum() / (plain @ drift).std())
