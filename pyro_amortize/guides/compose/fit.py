"""Training a composed guide. Nothing here depends on the number of groups in the example."""

import math
from collections.abc import Callable, Iterator
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from pyro_amortize.guides.amortizer import Trained
from pyro_amortize.guides.compose.groups import GROUPS, Groups, features, plan_tables
from pyro_amortize.guides.compose.network import CompositionalAmortizer, CompositionalConfig
from pyro_amortize.guides.compose.reading import has_hidden_noise, refuse
from pyro_amortize.guides.options import FitOptions
from pyro_amortize.guides.trainer import Trainer, held_still
from pyro_amortize.nn.coverage import Coverage, CoverageConfig
from pyro_amortize.nn.estimators import OptimiserSettings
from pyro_amortize.program import supports
from pyro_amortize.program.layout import Datasets, join, take
from pyro_amortize.program.probing import has_log_prob, moved
from pyro_amortize.program.program import Program
from pyro_amortize.simulation.joint import JointDraws
from pyro_amortize.training.examples import Batch, cut, stream

BATCH, LOCAL_BATCH = 128, 512  # simulations, and groups
STEPS, LOCAL_SHARE = 4000, 0.375
WIDE_GROUPS = 128  # in each of the simulations that the normaliser is fitted to
NORMALISING_RUNS, MIN_NORMALISING_RUNS, MAX_NORMALISING_BATCHES = 65_536, 2048, 64
POOL, POOL_IF_SLOW, MIN_SIMULATIONS = 16_384, 4096, 64
POOL_ELEMENTS = 2**22
STEPS_PER_ROOT_SIMULATION = 25
WIDENING = 1.4  # of half of the prior draws, since many groups can put the posterior in the prior's tail


class CompositionalTrainer(Trainer):
    """Trains one group's likelihood, then its local factor. `example` supplies the covariates."""

    amortizer: CompositionalAmortizer
    settings = OptimiserSettings(learning_rate=6e-3, soap=False)

    @torch.no_grad()
    def __init__(
        self,
        program: Program,
        options: FitOptions,
        earlier: Trained[Any] | None,
        plate: str,
        example: Datasets,
        width: int,
        blocks: int,
    ) -> None:
        super().__init__(program, options, earlier)
        self.example, self.tables = example, plan_tables(program, plate)
        self.groups = groups = Groups(program, plate, example, GROUPS)
        self.tally, limit = groups.tally, options.num_simulations
        if limit is not None and limit < 8 * MIN_SIMULATIONS:
            raise ValueError(
                f"compose= needs num_simulations of at least {8 * MIN_SIMULATIONS}, not {limit}."
            )
        is_noisy = has_hidden_noise(program)
        self.scored = [] if is_noisy else self._scored_sites()
        is_batched = (
            program.simulation.is_vectorised
            and program.simulation.method == "vmap"
            and (
                not groups.pool
                or program.simulation.tensors >= program.structure.inputs & program.example.call.arrays.keys()
            )
        )
        self.is_fresh = limit is None and is_batched
        self.pool_size = max(
            min(POOL if is_batched else POOL_IF_SLOW, POOL_ELEMENTS // groups.template.elements), 4 * BATCH
        )
        self.pool_size = min(self.pool_size, max(20 * (options.max_steps or STEPS), 4 * BATCH))
        if is_noisy:
            self._require_no_shared_noise()
        self.pilot = self._simulate(self.pool_size if limit is None else limit - groups.tally.attempted)
        self._is_resumed = earlier is not None
        if earlier:
            self.amortizer = deepcopy(earlier.amortizer)
            self.amortizer.set_trainable(True)
        else:
            columns = features(self.tables[1], self.pilot[0].data[:1]).shape[2]
            config = CompositionalConfig.chosen(
                self.tables[1], columns, groups.template.layout, width, blocks
            )
            self.amortizer = config.build(None).to(program.model.device)
            self._fit_scalings(self.pilot)
        signal = f"the joint score of {self.scored}" if self.scored else "contrasts between simulations alone"
        self.report.source_detail = f"{GROUPS} groups at a time; a group's score was learned from {signal}"
        self.report.varied = [name for name in groups.pool if name not in program.structure.mask_arguments]
        self.report.whitening = "none"

    def _stages(self) -> Iterator[float]:
        amortizer, examples = self.amortizer, self._examples(self.pilot)
        held = min(len(examples["theta"]) // 8, 8 * BATCH)
        validation, first = take(examples, slice(held)), take(examples, slice(held, None))
        steps = (
            STEPS if self.is_fresh else min(STEPS, STEPS_PER_ROOT_SIMULATION * math.sqrt(len(first["theta"])))
        )
        steps = min(steps, self.options.max_steps or steps)

        def pool() -> Batch:
            return self._examples(self._simulate(self.pool_size)) if self.is_fresh else first

        yield 0.01 * steps
        self._train(
            "groups", amortizer.likelihood, pool, validation, BATCH, steps, 0.6 if amortizer.local else 0.85
        )
        if self.is_fresh:
            self._normalise()
        if amortizer.local:
            locals_, held_out = self._local_examples(first), self._local_examples(validation)
            if not self._is_resumed:
                amortizer.local.initialise(locals_["known"], locals_["local"], self.budget.share(0.2))
            with held_still(amortizer.likelihood.parameters()):
                self._train(
                    "local sites", amortizer, lambda: locals_, held_out, LOCAL_BATCH, LOCAL_SHARE * steps, 0.9
                )

    def _coverage(self) -> Coverage:
        coverage = Coverage(CoverageConfig(self.tables, {}, 1, False)).to(self.program.model.device)
        coverage.fit_ranges([part.data for part in self.pilot])
        return coverage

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
        theta = self.groups.prior_draws(MIN_SIMULATIONS).nanmedian(0).values.expand(4 * MIN_SIMULATIONS, -1)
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

    def _simulate(self, count: int) -> list[JointDraws]:
        parts: list[JointDraws] = []
        budget, done = self.budget.share(0.3), 0
        while done < count and not (parts and budget.seconds_left < 0):
            # Small batches first, so that a slow model notices the deadline.
            size = min(count - done, self.pool_size, max(self.groups.tally.attempted, MIN_SIMULATIONS))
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
        likelihood, budget = self.amortizer.likelihood, self.budget.share(0.3)
        wide = Groups(self.program, self.groups.axis.name, self.example, WIDE_GROUPS)
        wide.tally, equations = self.groups.tally, []
        runs = min(
            NORMALISING_RUNS, max(16 * (self.options.max_steps or NORMALISING_RUNS), MIN_NORMALISING_RUNS)
        )
        count = min(max(POOL_ELEMENTS // 2 // wide.template.elements, 4), runs)
        for _ in range(min(runs // count, MAX_NORMALISING_BATCHES)):
            if budget.seconds_left < 0:
                break
            if parts := wide.simulate(self._draw_globals(count), vary=True):
                equations.append(likelihood.normaliser_equations(self._examples(parts, scored=False)))
        if len(equations) * count >= MIN_NORMALISING_RUNS:
            likelihood.shift_normaliser(
                *(torch.stack(terms).sum(0) for terms in zip(*equations, strict=True))
            )

    def _fit_scalings(self, pilot: list[JointDraws]) -> None:
        likelihood = self.amortizer.likelihood
        self.amortizer.columns.fit(
            torch.cat([features(self.tables[1], part.data).flatten(0, 1) for part in pilot])
        )
        theta = torch.cat([part.z[:, 0, : self.amortizer.config.global_size] for part in pilot]).double()
        likelihood.scaler.fit(theta)
        likelihood.step.copy_(0.02 / likelihood.scaler.factor.clamp_min(1))
        ordered, edge = theta.sort(0).values, len(theta) // 4000
        likelihood.reach.copy_(torch.stack([ordered[edge], ordered[-1 - edge]]))

    def _examples(self, parts: list[JointDraws], scored: bool = True) -> Batch:
        likelihood, size, batches = self.amortizer.likelihood, self.amortizer.config.global_size, []
        for part in parts:
            theta = part.z[:, 0, :size]
            batch = {
                "theta": theta,
                "scaled": self.amortizer.columns(features(self.tables[1], part.data)).float(),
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
        known = self.amortizer.likelihood.local_inputs(examples["scaled"], examples["theta"])
        return {"known": known, "local": examples["local"].reshape(len(known), -1)}

    def _train(
        self,
        stage: str,
        objective: nn.Module,
        pool: Callable[[], Batch],
        held_out: Batch,
        size: int,
        steps: float,
        time_share: float,
    ) -> None:
        batches = stream(lambda: [pool()], 1, lambda _: size)
        self.optimise(stage, objective, batches, cut([held_out], size), steps, self.budget.share(time_share))
