"""What a sampler is asked, and the interface of samplers."""

from dataclasses import dataclass, field, replace
from typing import Protocol, Self

import torch
from torch import Tensor

from pyro_amortize.randomness import normal_like
from pyro_amortize.samplers.interfaces import Approximation
from pyro_amortize.samplers.kernels import HMC, MarkovKernel, Metropolis
from pyro_amortize.samplers.result import Result
from pyro_amortize.samplers.scouts import Scouts
from pyro_amortize.samplers.starts import candidates
from pyro_amortize.samplers.target import Target
from pyro_amortize.samplers.tensors import gather_rows, indices
from pyro_amortize.samplers.warmup import WARMUP_STEPS


@dataclass(frozen=True)
class Job:
    """What a sampler is asked.

    Attributes:
        guide: A guide's answers, and `suspect`, `(B,)`, where they may lack a mode.
        min_acceptance: The least rate that HMC is tuned to.
    """

    target: Target
    guide: Approximation | None
    suspect: Tensor
    num_draws: int
    warmup_steps: int = WARMUP_STEPS
    min_acceptance: float = 0.0
    _scouts: list[Scouts] = field(default_factory=list)  # which every selection shares

    def select(self, rows: Tensor) -> Self:
        if len(rows) == len(self.target):
            return self
        guide = self.guide and self.guide.select(rows)
        return replace(self, target=self.target.select(rows), guide=guide, suspect=self.suspect[rows])

    def kernel(self, uses_gradient: bool) -> MarkovKernel:
        return HMC(max(HMC.acceptance, self.min_acceptance)) if uses_gradient else Metropolis()

    def unfinished(self, pool: int = 256, kept: int = 16) -> Result:
        """Draws that fail, where no sampler gave any: the scouts', or some round the best wide points."""
        if scouts := self._sent():
            return scouts.as_result(self.num_draws)
        target = Target.of(self.target.rng, self.target.density)  # its own meter, since the budget is spent
        z, log_p = candidates(target, pool)
        z = gather_rows(z, log_p.topk(kept).indices)
        draws = z[:, torch.arange(self.num_draws) % kept]
        spread = 1e-3 + z.std(1, keepdim=True) / 2
        return Result.unfinished(draws + spread * normal_like(target.rng, draws))

    def scouts(self) -> Scouts:
        """They are sent once, and serve every sampler."""
        if not (scouts := self._sent()):
            hints = self.guide.sample(self.target.rng, 8) if self.guide else None
            kernel, steps = self.kernel(self.target.is_differentiable), self.warmup_steps or WARMUP_STEPS // 8
            self._scouts.append(scouts := Scouts.sent(kernel, self.target, hints, steps))
        return scouts

    def _sent(self) -> Scouts | None:
        for scouts in self._scouts:
            is_own = torch.isin(scouts.chains.target.rows, self.target.rows).to(self.suspect.device)
            if is_own.sum() == len(self.target):
                return scouts if is_own.all() else scouts.select(indices(is_own))
        return None


class Sampler(Protocol):
    """One way to draw. What it finds is judged by `checks.check`."""

    @property
    def description(self) -> str:
        """For the progress bar."""

    def applies(self, job: Job, last: Result | None) -> Tensor | bool:
        """Whether to try it, for all data sets or for each. `last` is the best answer so far."""

    def __call__(self, job: Job, last: Result | None) -> Result:
        """At least `job.num_draws` for each data set, passed or not."""
