"""Training a composed guide. Nothing here depends on the number of groups in the example."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Generator, nn

from pyro_amortize.arguments import Arguments
from pyro_amortize.errors import UnsupportedModelError
from pyro_amortize.guides.amortizer import Trained
from pyro_amortize.guides.compose.examples import MIN_SIMULATIONS, POOL_ELEMENTS, GroupSimulations
from pyro_amortize.guides.compose.groups import GROUPS, Groups, features
from pyro_amortize.guides.compose.network import CompositionalAmortizer, CompositionalConfig
from pyro_amortize.guides.compose.proposing import ComposedProposer
from pyro_amortize.guides.compose.reading import GroupReader
from pyro_amortize.guides.fitting import Fit, trainable_copy
from pyro_amortize.guides.kind import GuideConfig
from pyro_amortize.guides.options import FitOptions
from pyro_amortize.guides.proposing import GuideProposer
from pyro_amortize.guides.reader import ModelReader
from pyro_amortize.nn.estimators.base import OptimiserSettings
from pyro_amortize.nn.training_range import CoverageConfig, TrainingRange
from pyro_amortize.program.checks import check_values
from pyro_amortize.program.layout import Datasets, take
from pyro_amortize.program.program import Program
from pyro_amortize.simulation.joint import JointDraws
from pyro_amortize.training.examples import Batch, Examples, cut, size_of
from pyro_amortize.training.stages import frozen

BATCH, LOCAL_BATCH = 128, 512  # simulations, and groups
STEPS, STEPS_PER_ROOT_SIMULATION = 4000, 25
LOCAL_SHARE = 0.375  # the steps for the groups' own sites, beside those for the likelihood
SETTINGS = OptimiserSettings(learning_rate=6e-3, soap=False)
WIDE_GROUPS = 128  # in each of the simulations that the normaliser is fitted to
NORMALISING_RUNS, MIN_NORMALISING_RUNS, MAX_NORMALISING_BATCHES = 65_536, 2048, 64


@dataclass(frozen=True)
class ComposedOptions(GuideConfig):
    """The arguments of `ScoreGuide(model, compose=plate)`."""

    proposer: ClassVar[type[GuideProposer]] = ComposedProposer

    plate: str
    width: int | None = None
    blocks: int | None = None

    def reader(self, model: Callable[..., Any], observed: Sequence[str], device: torch.device) -> ModelReader:
        return GroupReader(model, observed, device, self.plate)

    @torch.no_grad()
    def fit(
        self,
        rng: Generator,
        program: Program,
        example: Arguments,
        options: FitOptions,
        own: nn.Module | None,
        earlier: Trained[Any] | None,
    ) -> Trained[Any]:
        """Train one group's likelihood, then its local factor. The example supplies the covariates."""
        _require_usable(options)
        data = program.survey(program.bind(example))
        if program.has_data:
            check_values(program, data)
        fit = Fit.begin(rng, program, options, earlier)
        simulations = GroupSimulations(fit, self.plate, data)
        groups, limit = simulations.groups, options.num_simulations
        train_set = simulations.draw(
            rng, simulations.pool_size if limit is None else limit - groups.tally.attempted
        )
        amortizer = trainable_copy(earlier.amortizer) if earlier else self._untrained(simulations, train_set)
        scored = simulations.scored
        signal = f"the joint score of {scored}" if scored else "contrasts between simulations alone"
        fit.report.source_detail = f"{GROUPS} groups at a time; a group's score was learned from {signal}"
        fit.report.varied = [name for name in groups.pool if name not in program.structure.mask_arguments]
        fit.report.whitening = "none"
        with fit.until_interrupted():
            _train(fit, simulations, amortizer, train_set, data, is_resumed=earlier is not None)
        coverage = TrainingRange(CoverageConfig(simulations.tables, {}, 1, False)).to(program.model.device)
        coverage.fit_ranges([part.data for part in train_set])
        return fit.finish(amortizer, coverage, groups.tally)

    def title(self, family: str) -> str:
        return f"{family}, composed over '{self.plate}'"

    def _untrained(
        self, simulations: GroupSimulations, train_set: list[JointDraws]
    ) -> CompositionalAmortizer:
        table, layout = simulations.tables[1], simulations.groups.template.layout
        rows = torch.cat([features(table, part.data).flatten(0, 1) for part in train_set])
        config = CompositionalConfig.chosen(table, rows.shape[1], layout, self.width or 48, self.blocks or 2)
        amortizer = config.build(None).to(rows.device)
        amortizer.columns.fit(rows)
        theta = torch.cat([part.z[:, 0, : config.global_size] for part in train_set]).double()
        likelihood, ordered, edge = amortizer.likelihood, theta.sort(0).values, len(theta) // 4000
        likelihood.scaler.fit(theta)
        likelihood.step.copy_(0.02 / likelihood.scaler.factor.clamp_min(1))
        likelihood.reach.copy_(torch.stack([ordered[edge], ordered[-1 - edge]]))
        return amortizer


def _require_usable(options: FitOptions) -> None:
    if options.rounds > 1:
        raise ValueError("rounds= serves one data set, so it cannot be combined with compose=.")
    given = {
        name: getattr(options, name) is not None for name in ("sizes", "design", "simulations", "checkpoint")
    }
    given |= {"n_jobs": options.n_jobs not in (None, 1), "focus": options.has_proposal}
    given["contamination"] = options.contamination > 0
    if unused := [name for name, is_given in given.items() if is_given]:
        raise UnsupportedModelError(
            f"{unused[0]}= cannot be combined with compose=, which simulates its own groups from the "
            "prior and serves any number of them."
        )
    if (limit := options.num_simulations) is not None and limit < 8 * MIN_SIMULATIONS:
        raise ValueError(f"compose= needs num_simulations of at least {8 * MIN_SIMULATIONS}, not {limit}.")


def _train(
    fit: Fit,
    simulations: GroupSimulations,
    amortizer: CompositionalAmortizer,
    train_set: list[JointDraws],
    example: Datasets,
    is_resumed: bool,
) -> None:
    options, first = fit.options, simulations.examples(amortizer, train_set)
    held = min(size_of(first) // 8, 8 * BATCH)
    held_out, first = take(first, slice(held)), take(first, slice(held, None))
    is_fresh = options.num_simulations is None and simulations.is_batched
    steps = options.capped(
        STEPS if is_fresh else min(STEPS, STEPS_PER_ROOT_SIMULATION * size_of(first) ** 0.5)
    )

    def refill(rng: Generator) -> list[Batch]:
        return [simulations.examples(amortizer, simulations.draw(rng, simulations.pool_size))]

    examples = Examples([first], cut([held_out], BATCH), lambda _: BATCH, refill=refill if is_fresh else None)
    budget = options.budget.share(0.6 if amortizer.local else 0.85)
    fit.stages.run("groups", amortizer.likelihood, examples, steps, budget, settings=SETTINGS)
    if is_fresh:
        _normalise(fit, simulations, amortizer, example)
    if amortizer.local:
        pool, held_out = (_local_examples(amortizer, part) for part in (first, held_out))
        if not is_resumed:
            amortizer.local.initialise(pool["known"], pool["local"], options.budget.share(0.2))
        examples = Examples([pool], cut([held_out], LOCAL_BATCH), lambda _: LOCAL_BATCH)
        with frozen(amortizer.likelihood.parameters()):
            budget = options.budget.share(0.9)
            fit.stages.run("local sites", amortizer, examples, LOCAL_SHARE * steps, budget, settings=SETTINGS)


def _normalise(
    fit: Fit, simulations: GroupSimulations, amortizer: CompositionalAmortizer, example: Datasets
) -> None:
    """Gradient descent leaves the mean score about 1% of its sd off zero; this cuts that to a third."""
    likelihood, budget, equations = amortizer.likelihood, fit.options.budget.share(0.3), []
    wide = Groups(fit.program, simulations.groups.axis.name, example, WIDE_GROUPS)
    wide.tally = simulations.groups.tally
    runs = min(NORMALISING_RUNS, max(16 * (fit.options.max_steps or NORMALISING_RUNS), MIN_NORMALISING_RUNS))
    count = min(max(POOL_ELEMENTS // 2 // wide.template.elements, 4), runs)
    for _ in range(min(runs // count, MAX_NORMALISING_BATCHES)):
        if budget.is_late:
            break
        if parts := wide.simulate(fit.rng, simulations.draw_globals(fit.rng, count), vary=True):
            equations.append(
                likelihood.normaliser_equations(simulations.examples(amortizer, parts, scored=False))
            )
    if len(equations) * count >= MIN_NORMALISING_RUNS:
        likelihood.shift_normaliser(*(torch.stack(terms).sum(0) for terms in zip(*equations, strict=True)))


def _local_examples(amortizer: CompositionalAmortizer, examples: Batch) -> Batch:
    known = amortizer.likelihood.local_inputs(examples["scaled"], examples["theta"])
    return {"known": known, "local": examples["local"].reshape(len(known), -1)}
