"""Chains that start where a guide says, in place of the scouts, and so need little warm-up."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_amortize.criteria import CRITERIA
from pyro_amortize.randomness import normal_like
from pyro_amortize.samplers.adaptation import Chains, adapt_metric, adapt_step_size
from pyro_amortize.samplers.centring import non_centred, to_non_centred
from pyro_amortize.samplers.chains import MIN_DRAWS, run_chains
from pyro_amortize.samplers.integrators import State
from pyro_amortize.samplers.job import Job
from pyro_amortize.samplers.kernels import HMC, MarkovKernel
from pyro_amortize.samplers.records import ChainRecord
from pyro_amortize.samplers.result import Result
from pyro_amortize.samplers.scouts import Scouts
from pyro_amortize.samplers.target import Target
from pyro_amortize.samplers.tensors import indices, spaced
from pyro_amortize.samplers.warmup import (
    MAX_STEPS,
    SUPERCHAINS,
    WARMUP_STEPS,
    far_apart,
    grouped,
    reach_typical_set,
    warm_up,
)

_WINDOWS = ((10, 8, 0), (10, 8, 24), (20, 16, 48))  # transitions, steps in a path, and the metric's rank
_MAX_SPREAD = 0.3  # of the hyperparameters' starts
_FIELD_SPREAD = 0.1  # of its sd. That breaks its symmetries, and whole draws would be far from the data.


class ChainStarts(NamedTuple):
    """About the posteriors' means and sds in non-centred coordinates, each `(d,)`.

    Attributes:
        is_hyper: The coordinates that data sets are expected to share. The others are the field.
    """

    loc: Tensor
    sd: Tensor
    is_hyper: Tensor

    def warmed(self, kernel: MarkovKernel, target: Target, steps: int = WARMUP_STEPS) -> Chains:
        """Tuned chains, for about a quarter of the usual work.

        The hyperparameters are held until the field has found the data. A field that is still far off would
        drag its scales away, and scales of thousands of values come back slowly.
        """
        spread = self.sd.clamp_max(_MAX_SPREAD).where(self.is_hyper, _FIELD_SPREAD * self.sd)
        u = self.loc + spread * normal_like(target.rng, self.loc.expand(len(target), SUPERCHAINS, -1))
        centring = target.geometry.centring
        z = centring.to_original(u, non_centred(centring, u)) if centring else u
        chains = replace(Chains.start(kernel, target, z), held=self.is_hyper)
        chains = reach_typical_set(chains, steps // 2)[0]
        for number, (transitions, max_steps, rank) in enumerate(_WINDOWS if steps else ()):
            count = math.ceil(transitions * steps / WARMUP_STEPS)
            chains, window = adapt_step_size(replace(chains, max_steps=max_steps), count)
            chains = adapt_metric(replace(chains, held=None), window, rank, recentre=number < 2)
        return replace(chains, held=None, max_steps=MAX_STEPS)

    def are_near(self, chains: Chains) -> Tensor:
        """`(B,)`: whether the hyperparameters have stayed where the guide knows the posterior."""
        u = to_non_centred(chains.target.geometry.centring, chains.original(chains.state.z))
        is_near = (u.mean(1) - self.loc).abs() <= CRITERIA.max_start_shift * self.sd
        return (is_near | ~self.is_hyper).all(1)


@dataclass(frozen=True)
class RunChainsFrom:
    """HMC from a guide's starts. Data sets that are not `trusted (B,)`, or prove unlike, stay open."""

    starts: ChainStarts
    trusted: Tensor
    description = "Sampling with HMC from the guide's starts"

    def applies(self, job: Job, last: Result | None) -> Tensor:
        return self.trusted[job.target.rows]

    def __call__(self, job: Job, last: Result | None) -> Result:
        chains = self.starts.warmed(job.kernel(True), job.target, job.warmup_steps)
        count = max(job.num_draws, MIN_DRAWS)
        result = Result.unfinished(spaced(chains.original(chains.state.z), count))
        if len(rows := indices(self.starts.are_near(chains))):
            leaders = torch.arange(SUPERCHAINS, device=rows.device).expand(len(rows), -1)
            found = run_chains(grouped(chains.select(rows), leaders, job.warmup_steps // 2), count)
            result.overwrite(rows, replace(found, proposal=["guide's starts"] * len(rows)))
        return result


def ends_apart(target: Target, tries: int = 3, transitions: int = 96) -> bool:
    """Whether the chains of a search settle in separate modes of one posterior, which starts would miss.

    Chains that are only slow come together after more warm-up. One that is stranded far below the others, as
    on a plateau of the prior, has found no mode.
    """
    chains = Scouts.sent(HMC(), target, None, WARMUP_STEPS).chains
    for _ in range(tries):
        chains, window = warm_up(chains, WARMUP_STEPS)
        heights = chains.state.log_p[0]
        high = indices(~(heights < heights.max() - 25 - target.dim / 4))
        window = [State(*(part[:, high] for part in state)) for state in window]
        leaders = (
            high[far_apart(window, SUPERCHAINS)] if len(high) > SUPERCHAINS else high.repeat(1, SUPERCHAINS)
        )
        groups = grouped(chains, leaders[:, :SUPERCHAINS], WARMUP_STEPS)
        record = ChainRecord(groups, MIN_DRAWS).extended(transitions)
        if not record.summary(MIN_DRAWS)[2]["is_separate"].any():
            return False
        chains = record.chains
    return True
