"""What a sampler returns: draws, diagnostics, and the tests that they failed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

DIAGNOSTICS = ("ess", "pareto_k", "efficiency", "r_hat", "divergences", "log_evidence", "log_evidence_se")
# What chains tell of each draw, in ArviZ's names, each with its value where there were none.
SAMPLE_STATS = {"diverging": False, "lp": math.nan, "energy": math.nan, "step_size": math.nan, "n_steps": -1}
_LISTS = ("method", "proposal", "failures")


class Failure(NamedTuple):
    """A test that one data set failed.

    Attributes:
        code: Which test. `run/reasons.py` has the words for each.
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
        proposal: "guide" if its draws were returned or weighed, "fit" for a fit to the density,
            "guide's starts" for chains from those, or "none".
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

    @classmethod
    def unfinished(cls, draws: Tensor, method: str = "none") -> "Result":
        """Draws that stand in until a sampler has finished. They fail."""
        result = cls.of(draws, method, "none")
        result.require(False, "unfinished")
        return result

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
