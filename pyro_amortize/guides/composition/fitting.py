"""Training a composed guide. Nothing here depends on the number of groups in the example."""

import math
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from pyro_amortize.guides.composition.groups import Groups, features, plan_tables
from pyro_amortize.guides.composition.network import Batch, GroupNetwork, Sizes
from pyro_amortize.guides.composition.reading import has_hidden_noise, refuse
from pyro_amortize.guides.coverage import Coverage
from pyro_amortize.guides.curriculum import Request
from pyro_amortize.guides.fitting import Findings
from pyro_amortize.program import supports
from pyro_amortize.program.layout import Datasets, join, take
from pyro_amortize.program.probing import has_log_prob, moved
from pyro_amortize.program.program import Program
from pyro_amortize.simulation.joint import Simulated
from pyro_amortize.training import Plan, Record, train

GROUPS = 8  # in one simulation
BATCH, LOCAL_BATCH = 128, 512  # simulations, and groups
STEPS, LOCAL_STEPS = 4000, 1500
WIDE_GROUPS = 128  # in each of the simulations that the normaliser is fitted to
NORMALISING_RUNS, FEWEST_NORMALISING_RUNS, MOST_NORMALISING_BATCHES = 65_536, 2048, 64
POOL, POOL_IF_SLOW, FEWEST = 16_384, 4096, 64
POOL_ELEMENTS = 2**22
STEPS_PER_ROOT_SIMULATION = 25
WIDENING = 1.4  # of half of the prior draws, since many groups can put the posterior in the prior's tail


@dataclass
class Composed:
    network: GroupNetwork
    coverage: Coverage
    findings: Findings
    history: list[Record]


class GroupFitting:
    """One call of `fit`. `example` supplies the covariates."""

    def __init__(self, program: Program, plate: str, example: Datasets, request: Request) -> None:
        self.program, self.request, self.example = program, request, example
        self.groups = Groups(program, plate, example, GROUPS)
        self.tables = plan_tables(program, plate)
        self.history: list[Record] = []
        self.findings = Findings(whitening="none: all groups share the global sites' coordinates")

    @torch.no_grad()
    def run(self, width: int, blocks: int) -> Composed:
        groups, budget, layout = self.groups, self.request.num_simulations, self.groups.template.layout
        if budget is not None and budget < 8 * FEWEST:
            raise ValueError(f"compose= needs num_simulations of at least {8 * FEWEST}, not {budget}.")
        is_noisy = has_hidden_noise(self.program)
        self.scored = [] if is_noisy else self._scored_sites()
        is_batched = self.program.simulation.method == "vmap" and (
            not groups.pool
            or self.program.simulation.tensors
            >= self.program.structure.inputs & self.program.example.call.arrays.keys()
        )
        self.pool_size = max(
            min(POOL if is_batched else POOL_IF_SLOW, POOL_ELEMENTS // layout.elements), 4 * BATCH
        )
        if is_noisy:
            self._require_no_shared_noise()
        pilot = self._simulate(self.pool_size if budget is None else budget - groups.tally.attempted)
        columns = features(self.tables[1], pilot[0].data[:1]).shape[2]
        sizes = Sizes(columns, layout.global_size, layout.local_size, width, blocks)
        self.network = network = GroupNetwork(sizes).to(self.program.model.device)
        self._fit_scalings(pilot)
        examples = self._examples(pilot)
        held = min(len(examples["theta"]) // 8, 8 * BATCH)
        validation, first = take(examples, slice(held)), take(examples, slice(held, None))
        is_fresh = budget is None and is_batched
        steps = (
            STEPS if is_fresh else min(STEPS, int(STEPS_PER_ROOT_SIMULATION * math.sqrt(len(first["theta"]))))
        )

        def pool() -> Batch:
            return self._examples(self._simulate(self.pool_size)) if is_fresh else first

        self._train(
            "groups", network.likelihood, pool, validation, BATCH, steps, 0.6 if network.locals else 0.85
        )
        if is_fresh and not self.findings.interrupted:
            self._normalise()
        if network.locals and not self.findings.interrupted:
            locals_, held_out = self._local_examples(first), self._local_examples(validation)
            known = take(locals_, slice(20_000))
            network.locals.factor.skip.fit(features=known["known"], z=known["local"])
            steps = steps * LOCAL_STEPS // STEPS
            self._train("local sites", network.locals, lambda: locals_, held_out, LOCAL_BATCH, steps, 0.9)
        coverage = Coverage(self.tables, {}, 1, False).to(self.program.model.device)
        coverage.fit_ranges([part.data for part in pilot])
        self._report()
        return Composed(network.eval().requires_grad_(False), coverage, self.findings, self.history)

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

    def _require_no_shared_noise(self) -> None:
        """At one theta, a group's data must be unrelated to its neighbours' and to its place."""
        theta = self.groups.prior_draws(FEWEST).nanmedian(0).values.expand(4 * FEWEST, -1)
        parts = self.groups.simulate(theta)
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
            if (scores.abs() * common.repeat(3) > 5.5).any():
                refuse(
                    self.groups.axis.name,
                    "its groups are not independent and alike given the global sites: their simulated data "
                    "are related. Draw whatever they share with pyro.sample, outside the plate.",
                )
            values = values.abs()

    def _simulate(self, count: int) -> list[Simulated]:
        parts: list[Simulated] = []
        end, done = self.request.clock.after(0.3), 0
        while done < count and not (parts and end is not None and time.monotonic() > end):
            # Small batches first, so that a slow model notices the deadline.
            size = min(count - done, self.pool_size, max(self.groups.tally.attempted, FEWEST))
            parts += self.groups.simulate(self._draw_globals(size), vary=True)
            done += size
        self.groups.tally.require_some()
        return parts

    def _draw_globals(self, count: int) -> Tensor:
        theta = self.groups.prior_draws(count)
        centre = theta.nanmedian(0).values
        theta[::2] = centre + WIDENING * (theta[::2] - centre)
        return theta[self.groups.log_prior(theta).isfinite()]

    def _normalise(self) -> None:
        """Gradient descent leaves the mean score about 1% of its sd off zero; this cuts that to a third."""
        likelihood, end = self.network.likelihood, self.request.clock.after(0.3)
        wide = Groups(self.program, self.groups.axis.name, self.example, WIDE_GROUPS)
        wide.tally, equations = self.groups.tally, []
        count = min(max(POOL_ELEMENTS // 2 // wide.template.layout.elements, 4), NORMALISING_RUNS)
        for _ in range(min(NORMALISING_RUNS // count, MOST_NORMALISING_BATCHES)):
            if end is not None and time.monotonic() > end:
                break
            if parts := wide.simulate(self._draw_globals(count), vary=True):
                equations.append(likelihood.normaliser_equations(self._examples(parts, scored=False)))
        if len(equations) * count >= FEWEST_NORMALISING_RUNS:
            likelihood.shift_normaliser(
                *(torch.stack(terms).sum(0) for terms in zip(*equations, strict=True))
            )

    def _fit_scalings(self, pilot: list[Simulated]) -> None:
        likelihood = self.network.likelihood
        self.network.columns.fit(
            torch.cat([features(self.tables[1], part.data).flatten(0, 1) for part in pilot])
        )
        theta = torch.cat([part.z[:, 0, : self.network.sizes.global_size] for part in pilot]).double()
        likelihood.scaler.fit(theta)
        likelihood.step.copy_(0.02 / likelihood.scaler.factor.clamp_min(1))
        ordered, edge = theta.sort(0).values, len(theta) // 4000
        likelihood.reach.copy_(torch.stack([ordered[edge], ordered[-1 - edge]]))

    def _examples(self, parts: list[Simulated], scored: bool = True) -> Batch:
        likelihood, size, batches = self.network.likelihood, self.network.sizes.global_size, []
        for part in parts:
            theta = part.z[:, 0, :size]
            batch = {
                "theta": theta,
                "scaled": self.network.columns(features(self.tables[1], part.data)).float(),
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

    def _local_examples(self, examples: Batch) -> Batch:
        known = self.network.known(examples["scaled"], examples["theta"])
        return {"known": known, "local": examples["local"].reshape(len(known), -1)}

    def _train(
        self,
        stage: str,
        objective: nn.Module,
        pool: Callable[[], Batch],
        held_out: Batch,
        size: int,
        steps: int,
        time_share: float,
    ) -> None:
        def batches() -> Iterator[Batch]:
            while True:
                examples = pool()
                for rows in _order(examples).split(size):
                    yield take(examples, rows)

        validation = [take(held_out, rows) for rows in _order(held_out).split(size)]
        plan = Plan(
            steps=max(steps, 1),
            learning_rate=6e-3,
            average=0.99,
            deadline=self.request.clock.after(time_share),
            stage=stage,
            progress_bar=self.request.progress_bar,
        )
        outcome = train(objective, batches(), validation, plan)
        self.history += outcome.history
        self.findings.interrupted = outcome.interrupted

    def _report(self) -> None:
        findings, tally = self.findings, self.groups.tally
        signal = f"the joint score of {self.scored}" if self.scored else "contrasts between simulations alone"
        findings.training = f"{GROUPS} groups at a time; a group's score was learned from {signal}"
        findings.varied = [name for name in self.groups.pool if name not in self.program.structure.gaps]
        findings.simulations, findings.dropped = tally.attempted, tally.share
        if tally.share >= 0.01:
            warnings.warn(f"Dropped {tally.share:.1%} of the simulations: {tally.reason}.", stacklevel=5)


def _order(examples: Batch) -> Tensor:
    first = next(iter(examples.values()))
    return torch.randperm(len(first), device=first.device)
