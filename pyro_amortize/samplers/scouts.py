"""Evidence from the prior's side: short chains from dispersed starts, which owe nothing to any proposal."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from pyro_amortize.samplers.adaptation import Chains
from pyro_amortize.samplers.checks import check
from pyro_amortize.samplers.convergence import nested_r_hat
from pyro_amortize.samplers.integrators import State
from pyro_amortize.samplers.kernels import MarkovKernel
from pyro_amortize.samplers.result import Result
from pyro_amortize.samplers.starts import CANDIDATES_EACH, CLIMBING_STEPS, diverse_starts
from pyro_amortize.samplers.target import Target
from pyro_amortize.samplers.tensors import chunks
from pyro_amortize.samplers.warmup import reach_typical_set

MAX_SCOUTS = 128  # they miss a basin that holds 5% of the prior once in 300 runs
_STEP_SECONDS = 6e-4  # that one step of all of a data set's scouts may take
_MAX_POOL = 2**14
_POOL_SECONDS, _SHARED_POOL_SECONDS = 3e-3, 0.1  # for each data set; or for all, where there are few


@dataclass(frozen=True)
class Scouts:
    """Chains that have stopped climbing, and the states of their last transitions."""

    chains: Chains
    window: list[State]

    @classmethod
    def sent(
        cls, kernel: MarkovKernel, target: Target, hints: Tensor | None, steps: int, most: int = MAX_SCOUTS
    ) -> Self:
        """As many as the density's cost allows. Up to a quarter start at the `hints (B, n, d)`."""
        count = target.affordable(_STEP_SECONDS, 8 * (1 + target.is_slow), most)
        seconds = max(_POOL_SECONDS, _SHARED_POOL_SECONDS / len(target)) * most / MAX_SCOUTS
        size = target.affordable(seconds / CLIMBING_STEPS, CANDIDATES_EACH * count, _MAX_POOL)
        parts = chunks(torch.arange(len(target)), 16 * size * target.dim)
        starts = torch.cat(
            [diverse_starts(target.select(rows) if parts[1:] else target, count, size) for rows in parts]
        )
        if hints is not None:
            hints = hints[:, : count // 4].to(starts)
            starts[:, : hints.shape[1]] = hints.where(hints.isfinite(), starts[:, : hints.shape[1]])
        return cls(*reach_typical_set(Chains.start(kernel, target, starts), steps))

    def select(self, rows: Tensor) -> Self:
        return type(self)(
            self.chains.select(rows), [State(*(x[rows] for x in state)) for state in self.window]
        )

    def as_result(self, num_draws: int) -> Result:
        """Their points, for when there is no time for more. They fail, and say how far apart they are."""
        z, points = torch.stack([state.z for state in self.window], 2), self.points()
        z = z - z.mean((1, 2), keepdim=True)
        r_hat = nested_r_hat(z.mean(2), z.square().mean(2)).nan_to_num(math.inf, math.inf)
        draws = points[:, torch.arange(num_draws) % points.shape[1]]
        result = check(draws, self.chains.kernel.name, "none", {"r_hat": r_hat})
        result.require(False, "unfinished")
        return result

    def points(self, last: int = 3) -> Tensor:
        """`(B, last * scouts, d)`, in the target's own coordinates and the latest first."""
        return self.chains.original(torch.cat([state.z for state in self.window[: -last - 1 : -1]], 1))
