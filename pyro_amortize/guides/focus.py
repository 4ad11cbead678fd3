"""Proposals that take the place of a prior which cannot usefully be simulated."""

from collections.abc import Mapping
from typing import Any

import torch
from pyro import poutine
from torch import Generator, Tensor

from pyro_amortize.budget import Budget
from pyro_amortize.density.geometry import ProbedDensity
from pyro_amortize.density.joint import prior_draws
from pyro_amortize.errors import UnsupportedModelError
from pyro_amortize.program.execution import Values
from pyro_amortize.program.layout import Datasets, take
from pyro_amortize.program.program import Program
from pyro_amortize.randomness import integers
from pyro_amortize.samplers.ladder import run_ladder
from pyro_amortize.samplers.starts import candidates
from pyro_amortize.samplers.target import Target
from pyro_amortize.simulation.sources import Focus

WIDENING, STARTS = 4.0, 128
PILOT_WORK, PILOT_CALLS = 5.0, 3000  # a pilot may take the larger: so many seconds, or calls of the density


def pilot_fit(
    rng: Generator, program: Program, data: Datasets, num_draws: int, budget: Budget
) -> tuple[Tensor, bool]:
    """Posterior draws for each data set, found with no guide, and whether they passed their checks."""
    joint = ProbedDensity(program, data)
    if not candidates(Target.of(rng, joint), STARTS)[1].isfinite().any(1).all():
        raise UnsupportedModelError(
            f"The model's density is not finite at any of {STARTS} starting values of "
            f"{program.structure.latent}. Check that the data are possible under the model, or give fit a "
            "proposal with focus=."
        )
    work = max(PILOT_WORK, PILOT_CALLS * joint.cost(16 * len(joint)) / len(joint))
    result = run_ladder(rng, joint, None, None, num_draws, budget=Budget(work, budget.deadline))
    return result.draws, bool(result.passed.all())


def require_finite(draws: Tensor) -> Tensor:
    if not (draws.abs() < 1e30).all():
        raise UnsupportedModelError(
            "A pilot fit of the example's posterior ran off to infinity, so the posterior is probably "
            "improper. Give its flat priors proper ones."
        )
    return draws


def widened_focus(rng: Generator, program: Program, pilot: Tensor) -> tuple[Focus, list[str]]:
    """A proposal round the pilot's draws (n, size), for those global sites whose prior is of no use."""
    example, layout = program.example, program.example.layout
    centre, spread = pilot.mean(0), pilot.std(0)
    names = layout.global_sites
    if not program.structure.no_prior_draws:
        prior = prior_draws(rng, program, example, 256)[0].nan_to_num(1e30, 1e30, -1e30)
        lower, upper = prior.quantile(0.05, 0), prior.quantile(0.95, 0)
        useless = (upper - lower > 3.3 * WIDENING * spread) | (centre < lower) | (centre > upper)
        by_site = layout.unpack(useless[None, None].to(pilot.dtype))
        names = [name for name in names if by_site[name].any()] or names
    deviations = pilot - centre

    def draw(rng: Generator, count: int) -> Values:
        # Random sums of deviations have the pilot's covariance, however ill-conditioned it is.
        picks = integers(rng, len(pilot), (count, 9))
        weights = pilot.new_empty(count, 8, 1).normal_(generator=rng) * WIDENING / 8**0.5
        z = pilot[picks[:, 0]] + (weights * deviations[picks[:, 1:]]).sum(1)
        values = take(program.constrain(example, z[None])[0], 0)
        return {name: values[name] for name in names}

    return draw, names


def from_user(rng: Generator, program: Program, proposal: Any) -> tuple[Focus, list[str]]:
    """A proposal given as {site: distribution}, as something with `sample(n)`, or as a Pyro program."""
    sites = program.example.layout.latent

    def draw(rng: Generator, count: int) -> Values:
        if isinstance(proposal, Mapping):
            return {
                name: _spread(prior, sites[name].shape).sample((count,)) for name, prior in proposal.items()
            }
        if hasattr(proposal, "sample"):
            return {name: value for name, value in proposal.sample(count).items() if name in sites}
        traces = [poutine.block(poutine.trace(proposal).get_trace)() for _ in range(count)]
        return {
            name: torch.stack([t.nodes[name]["value"] for t in traces]).detach()
            for name in sites
            if name in traces[0]
        }

    if not (isinstance(proposal, Mapping) or hasattr(proposal, "sample") or callable(proposal)):
        raise ValueError(f"focus must be 'auto', False or a proposal, not {proposal!r}.")
    if isinstance(proposal, Mapping) and (unknown := [name for name in proposal if name not in sites]):
        raise ValueError(f"focus= names {unknown}, but the model's latent sites are {list(sites)}.")
    trial = draw(rng, 2)
    if (
        not isinstance(trial, Mapping)
        or not trial
        or any(v.shape[1:] != sites[n].shape for n, v in trial.items())
    ):
        shapes = {name: tuple(site.shape) for name, site in sites.items()}
        raise ValueError(f"focus= must draw some of the model's latent sites, in their shapes: {shapes}.")
    return draw, list(trial)


def _spread(distribution: Any, shape: torch.Size) -> Any:
    return distribution.expand(shape[: len(shape) - len(distribution.event_shape)])
