"""Simulated groups as examples for a composed guide."""

import math

import torch
from torch import Generator, Tensor

from pyro_amortize.guides.compose.groups import GROUPS, Groups, features, plan_group_tables
from pyro_amortize.guides.compose.network import CompositionalAmortizer
from pyro_amortize.guides.compose.reading import has_hidden_noise, refuse
from pyro_amortize.guides.fitting import Fit
from pyro_amortize.program import supports
from pyro_amortize.program.layout import Datasets, join, take
from pyro_amortize.program.probing import has_log_prob, moved
from pyro_amortize.simulation.joint import JointDraws
from pyro_amortize.training.examples import Batch

POOL, POOL_IF_SLOW, POOL_ELEMENTS = 16_384, 4096, 2**22  # simulations that are held at once
MIN_SIMULATIONS = 64  # in one batch of them
WIDENING = 1.4  # of half of the prior draws, since many groups can put the posterior in the prior's tail
MAX_SHARED_NOISE_SCORE = 5.5  # standard errors of a relation between groups, beyond which it is real


class GroupSimulations:
    """Simulates a few groups at a time, with covariates from `example`.

    Attributes:
        scored: The sites that give a group's joint score, if the model has one.
        is_batched: Whether many simulations cost little more than one.
        pool_size: How many are held at once.
    """

    def __init__(self, fit: Fit, plate: str, example: Datasets) -> None:
        self.program = program = fit.program
        self.options, self.tables = fit.options, plan_group_tables(program, plate)
        self.groups = groups = Groups(program, plate, example, GROUPS)
        batching, inputs = program.simulation, program.structure.inputs & program.example.call.arrays.keys()
        self.is_batched = batching.is_vectorised and batching.method == "vmap"
        self.is_batched &= not groups.pool or batching.tensors >= inputs
        self.pool_size = min(
            POOL if self.is_batched else POOL_IF_SLOW, POOL_ELEMENTS // groups.template.elements
        )
        self.pool_size = max(min(self.pool_size, 20 * (fit.options.max_steps or POOL)), 8 * MIN_SIMULATIONS)
        self.scored: list[str] = []
        if has_hidden_noise(program):
            self._require_no_shared_noise(fit.rng)
        else:
            self.scored = self._scored_sites()

    def draw(self, rng: Generator, count: int) -> list[JointDraws]:
        """So many simulations, or as many as the deadline allows."""
        parts: list[JointDraws] = []
        budget, done = self.options.budget.share(0.3), 0
        while done < count and not (parts and budget.is_late):
            # Small batches first, so that a slow model notices the deadline.
            size = min(count - done, self.pool_size, max(self.groups.tally.attempted, MIN_SIMULATIONS))
            parts += self.groups.simulate(rng, self.draw_globals(rng, size), vary=True)
            done += size
        self.groups.tally.require_some()
        return parts

    def draw_globals(self, rng: Generator, count: int) -> Tensor:
        """From the prior, with half of them further out."""
        theta = self.groups.prior_draws(rng, count)
        centre = theta.nanmedian(0).values
        theta[::2] = centre + WIDENING * (theta[::2] - centre)
        return theta[self.groups.log_prior(theta).isfinite()]

    def examples(
        self, amortizer: CompositionalAmortizer, parts: list[JointDraws], scored: bool = True
    ) -> Batch:
        """Simulations as tensors, less those beyond the trained range."""
        likelihood, size, batches = amortizer.likelihood, amortizer.config.global_size, []
        for part in parts:
            theta = part.z[:, 0, :size]
            batch = {
                "theta": theta,
                "scaled": amortizer.columns(features(self.tables[1], part.data)).float(),
                "local": part.z[:, 0, size:],
            }
            usable = (
                (theta > likelihood.reach[0] + likelihood.step)
                & (theta < likelihood.reach[1] - likelihood.step)
            ).all(1)
            if scored and self.scored:
                heights = self.groups.log_joints(part, likelihood.stencil(theta), self.scored)
                batch["score"] = likelihood.slopes(heights).float()
                usable &= batch["score"].square().isfinite().flatten(1).all(1)
            batches.append(take(batch, usable))
        return join(batches)

    def _scored_sites(self) -> list[str]:
        """The sites that give a group's joint score: none, unless each that the globals reach is smooth."""
        probe, structure, sites = (
            self.program.probe,
            self.program.structure,
            self.groups.template.layout.sites,
        )
        first = probe.points[0]
        with self.program.model.isolated():
            runs = [
                probe.respond(
                    first | {name: point[name] for name in self.groups.global_sites}, None, probe.observed
                )
                for point in probe.points
            ]
        reached = set().union(*(moved(runs[0].terms, run.terms) for run in runs[1:]))
        names = [name for name in sites if name in reached and name in self.groups.axis.sites]
        for name in names:
            has_moving_ends = name in structure.observed and name not in structure.bounded
            if not has_log_prob(probe.visits[name]) or (
                has_moving_ends and supports.has_tensor_bounds(sites[name].support)
            ):
                return []
        return [] if structure.sums_discrete and self.program.evaluation.method != "vmap" else names

    def _require_no_shared_noise(self, rng: Generator) -> None:
        """At one theta, a group's data must be unrelated to its neighbours' and to its place."""
        theta = (
            self.groups.prior_draws(rng, MIN_SIMULATIONS).nanmedian(0).values.expand(4 * MIN_SIMULATIONS, -1)
        )
        parts = self.groups.simulate(rng, theta)
        self.groups.tally.require_some()
        values = torch.cat([features(self.tables[1], part.data) for part in parts])
        for _ in range(2):  # the levels, then the spreads
            values = (values - values.mean((0, 1))) / values.std((0, 1)).clamp_min(1e-30)
            signs = values.tanh() - values.tanh().mean((0, 1))
            pairs = (signs.sum(1).square() - signs.square().sum(1), (signs[:, 1:] * signs[:, :-1]).sum(1))
            tested = torch.cat([*pairs, signs[:, 0] - signs[:, -1]], 1)
            # Rare values make these means far from normal.
            common = (signs != signs.flatten(0, 1).median(0).values).float().mean((0, 1)) > 0.2
            scores = tested.mean(0) / tested.std(0).clamp_min(1e-30) * math.sqrt(len(tested))
            if (scores.abs() * common.repeat(3) > MAX_SHARED_NOISE_SCORE).any():
                refuse(
                    self.groups.axis.name,
                    "its groups are not independent and alike given the global sites: their simulated data "
                    "are related. Draw whatever they share with pyro.sample, outside the plate.",
                )
            values = values.abs()
