"""Training near the example's posterior, for priors that cannot usefully be simulated."""

import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from pyro import poutine
from torch import Tensor

from pyro_amortize.errors import UnsupportedModelError
from pyro_amortize.guides.targets import posterior_target, prior_draws
from pyro_amortize.program.execution import Values
from pyro_amortize.program.layout import Datasets, take
from pyro_amortize.program.program import Program
from pyro_amortize.refinement import explore

Focus = Callable[[int], Values]  # draws some of the latent sites, in place of their prior

PILOT_DRAWS = 1000
WIDENING = 4.0
STARTS = 64


class _OutOfTimeError(Exception):
    pass


def pilot_fit(
    program: Program, data: Datasets, num_draws: int, deadline: float | None
) -> tuple[Tensor, bool]:
    """Posterior draws for each data set, found with no guide, and whether they passed their checks.

    At the deadline, the highest points so far stand in for draws: a poor start, which refinement will
    correct.
    """
    candidates = prior_draws(program, data, STARTS)
    modest = torch.randn_like(candidates) * torch.linspace(0, 2, STARTS, device=candidates.device)[:, None]
    candidates = torch.cat([candidates, modest], 1)
    heights = program.log_joint(data, candidates)
    if not heights.isfinite().any(1).all():
        raise UnsupportedModelError(
            f"The model's density is not finite at any of {2 * STARTS} starting values of "
            f"{program.structure.latent}. Check that the data are possible under the model, or give fit a "
            "proposal with focus=."
        )
    start = candidates[torch.arange(len(data)), heights.argmax(1)]
    target = posterior_target(program, data)

    def log_density(z: Tensor, rows: Tensor) -> Tensor:
        if deadline is not None and time.monotonic() > deadline:
            raise _OutOfTimeError
        log_p = target.log_density(z, rows)
        if deadline is not None:
            heights[rows], best = torch.cat([heights[rows], log_p.detach()], 1).topk(heights.shape[1])
            pool = torch.cat([candidates[rows], z.detach()], 1)
            candidates[rows] = pool.gather(1, best[..., None].expand(-1, -1, z.shape[2]))
        return log_p

    try:
        checked = explore(replace(target, log_density=log_density), start, num_draws)
    except _OutOfTimeError:
        picks = torch.multinomial(heights.isfinite().float(), num_draws, replacement=True)
        draws = candidates.gather(1, picks[..., None].expand(-1, -1, candidates.shape[2]))
        return draws + (1e-3 + draws.std(1, keepdim=True)) * torch.randn_like(draws), False
    return checked.draws, bool(checked.passed.all())


def widened(program: Program, pilot: Tensor) -> tuple[Focus, list[str]]:
    """A proposal round the pilot's draws (n, size), for those global sites whose prior is of no use."""
    example, layout = program.example, program.example.layout
    centre, spread = pilot.mean(0), pilot.std(0)
    names = layout.global_sites
    if not program.structure.no_prior_draws:
        prior = prior_draws(program, example, 256)[0].nan_to_num(1e30, 1e30, -1e30)
        lower, upper = prior.quantile(0.05, 0), prior.quantile(0.95, 0)
        useless = (upper - lower > 3.3 * WIDENING * spread) | (centre < lower) | (centre > upper)
        by_site = layout.unpack(useless[None, None].to(pilot.dtype))
        names = [name for name in names if by_site[name].any()] or names
    deviations = pilot - centre

    def draw(count: int) -> Values:
        # Random sums of deviations have the pilot's covariance, however ill-conditioned it is.
        picks = torch.randint(len(pilot), (count, 9), device=pilot.device)
        weights = torch.randn(count, 8, 1, dtype=pilot.dtype, device=pilot.device) * WIDENING / 8**0.5
        z = pilot[picks[:, 0]] + (weights * deviations[picks[:, 1:]]).sum(1)
        values = take(program.constrain(example, z[None])[0], 0)
        return {name: values[name] for name in names}

    return draw, names


def from_user(program: Program, proposal: Any) -> tuple[Focus, list[str]]:
    """A proposal given as {site: distribution}, as something with `sample(n)`, or as a Pyro program."""
    sites = program.example.layout.latent

    def draw(count: int) -> Values:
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
    trial = draw(2)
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
