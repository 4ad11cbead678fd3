"""The sampler that runs Markov chains, and what it does when they settle in separate modes."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pyro_amortize.samplers.adaptation import Chains
from pyro_amortize.samplers.bridging import weigh_separate_modes
from pyro_amortize.samplers.centring import from_original
from pyro_amortize.samplers.chains import MIN_DRAWS, VAST_SD, run_chains
from pyro_amortize.samplers.checks import check
from pyro_amortize.samplers.importance import unseen_share
from pyro_amortize.samplers.integrators import State
from pyro_amortize.samplers.job import Job
from pyro_amortize.samplers.kernels import has_jumps
from pyro_amortize.samplers.labels import Ordering, shuffled
from pyro_amortize.samplers.result import Result
from pyro_amortize.samplers.target import Target
from pyro_amortize.samplers.tensors import indices, spaced
from pyro_amortize.samplers.warmup import (
    SUPERCHAINS,
    WARMUP_STEPS,
    far_apart,
    grouped,
    reach_typical_set,
    warm_up,
)

FEW_DIMENSIONS = 32  # up to here a random walk can mix, and poor weights mean a poor guide
UNMIXED_R_HAT = 1.1  # beyond it, the chains are taken to be in separate modes


@dataclass(frozen=True)
class RunChains:
    """Many chains from where the scouts are: HMC, or else Metropolis. Modes that do not mix are weighed."""

    uses_gradient: bool

    @property
    def description(self) -> str:
        return "Sampling with HMC" if self.uses_gradient else "Sampling with Metropolis"

    def applies(self, job: Job, last: Result | None) -> Tensor | bool:
        """Jumps in a density stall HMC. Where it diverged, Metropolis would miss the same narrow region."""
        target = job.target
        if not target.is_differentiable:
            return True
        if self.uses_gradient:
            return target.dim > FEW_DIMENSIONS or target.is_slow or ~has_jumps(target, job.scouts().points())
        if last is None:
            return True
        is_bounded = (last.draws.amax(1) - last.draws.amin(1) < VAST_SD).all(1)
        return (
            is_bounded
            & ~last.has_failed("divergences", "widening", "separate_modes")
            & (not job.target.is_slow)
        )

    def __call__(self, job: Job, last: Result | None) -> Result:
        target, kernel, scouts = job.target, job.kernel(self.uses_gradient), job.scouts()
        chains = scouts.chains
        if kernel.uses_gradient != chains.kernel.uses_gradient:
            chains = reach_typical_set(Chains.start(kernel, target, scouts.points(1)), job.warmup_steps)[0]
        return self._sampled(job, chains)

    def _sampled(self, job: Job, chains: Chains) -> Result:
        target, steps, count = chains.target, job.warmup_steps, max(job.num_draws, MIN_DRAWS)
        result = Result.unfinished(spaced(chains.original(chains.state.z), count), chains.kernel.name)
        with target.meter.until_stopped():
            target.meter.show(f"{self.description}: warming up", 0)
            chains, window = warm_up(chains, steps)
            leaders, scouted = far_apart(window, SUPERCHAINS), chains.original(chains.state.z)
            target.meter.show(self.description, 0)
            groups = grouped(chains, leaders, steps)
            result = run_chains(groups, count)
            if groups.jumps:  # they mix between the leaders' modes, so R-hat cannot show others
                result = _with_witnesses(result, groups, chains.state)
            self._join_modes(job, chains, result, scouted)
        return result

    def _join_modes(self, job: Job, chains: Chains, result: Result, scouted: Tensor) -> None:
        """Answer again where the chains did not mix: in one labelling, or else by bridge sampling."""
        target, count = chains.target, max(job.num_draws, MIN_DRAWS)
        is_apart = result.has_failed("separate_modes") | (result.diagnostics["r_hat"] > UNMIXED_R_HAT)
        rows = indices(is_apart & ~result.has_failed("drift", "noisy_tail", "no_density"))
        if len(rows) and (labels := target.geometry.labels):
            # The labels were found far out, where rounding can hide that they matter.
            is_symmetric = shuffled(target.rng, labels.select(rows), result.draws[rows])[1]
            if len(own := rows[is_symmetric]):
                ordered = self._in_one_labelling(job, target.select(own), result.draws[own], scouted[own])
                result.overwrite(own, ordered, ~ordered.has_failed("labels"))
                rows = torch.cat([rows[~is_symmetric], own[ordered.has_failed("labels")]])
        for row in rows[:, None] if self.uses_gradient else ():
            target.meter.show("Weighing the modes", 0)
            steps = job.warmup_steps or WARMUP_STEPS
            weighed = weigh_separate_modes(
                chains.kernel, target.select(row), result.draws[row], scouted[row], count, steps
            )
            if weighed is None:
                is_other = torch.arange(len(target), device=row.device) != row
                result.require(is_other, "many_modes", SUPERCHAINS - 1)
            elif weighed.passed or weighed.has_failed("mode_weights"):
                result.overwrite(row, weighed)

    def _in_one_labelling(self, job: Job, target: Target, draws: Tensor, scouted: Tensor) -> Result:
        assert target.geometry.labels is not None
        one_chain = draws[:, : draws.shape[1] // SUPERCHAINS]
        ordering = Ordering.at(target.rng, target.geometry.labels, one_chain.mean(1), one_chain.std(1))
        chains = Chains.start(
            job.kernel(self.uses_gradient), replace(target, log_weight=ordering), ordering.sorted(scouted)
        )
        return ordering.shuffled(
            target.rng, self._sampled(job, reach_typical_set(chains, job.warmup_steps)[0])
        )


def _with_witnesses(result: Result, chains: Chains, scouts: State) -> Result:
    """No scout may lie far beyond what the chains' jumps have proposed."""
    assert chains.jumps is not None
    centring = chains.target.geometry.centring
    u = from_original(centring, result.draws, chains.coordinates) if centring else result.draws
    heaviest = (chains.moving(u) - chains.jumps.log_prob(u)).amax(1)
    share = unseen_share(scouts.log_p - chains.jumps.log_prob(scouts.z), heaviest)
    found = check(result.draws, result.method[0], "none", {"unseen_share": share})
    return replace(
        result, failures=[old + new for old, new in zip(result.failures, found.failures, strict=True)]
    )
