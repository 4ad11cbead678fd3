"""Choosing what a guide is trained on: prior, focused or stored simulations, or draws from the density."""

import torch
from torch import Generator

from pyro_amortize.budget import Budget
from pyro_amortize.errors import UnsupportedModelError
from pyro_amortize.guides import focus
from pyro_amortize.guides.focus import from_user, pilot_fit, require_finite, widened_focus
from pyro_amortize.guides.options import FitOptions
from pyro_amortize.nn.encoder import Encoder
from pyro_amortize.nn.planning import plan_tables
from pyro_amortize.nn.training_range import REFERENCE
from pyro_amortize.program.layout import Datasets, require_size
from pyro_amortize.program.program import Program
from pyro_amortize.randomness import permutation
from pyro_amortize.samplers.adaptation import LARGE_DIM
from pyro_amortize.simulation.designs import Design
from pyro_amortize.simulation.joint import JointDraws, Tally
from pyro_amortize.simulation.kept import Kept, KeptInFolder
from pyro_amortize.simulation.sources import FreshSource, Simulations, Source, split
from pyro_amortize.simulation.stored import StoredSource
from pyro_amortize.summaries.outliers import OutlierScore
from pyro_amortize.training.ranks import is_distributed

MAX_NETWORK_LATENTS, MAX_LATENTS = 5000, 10_000  # outside independent groups
SLOW_SIMULATIONS, SLOW_SIMULATIONS_EACH_STEP = 20_000, 16
MAX_INVALID = 0.2
OUTLYING_P = 0.002  # an example this atypical of the prior's simulations gets a focused guide
DESIGNS_FOR_A_DENSITY = 128


def can_start_chains(program: Program, options: FitOptions) -> bool:
    """Whether a guide may do without a network, and start chains."""
    is_fast = program.is_differentiable and program.evaluation.method == "vmap"
    return is_fast and program.example.layout.size >= LARGE_DIM and not options.asks_for_network


def require_trainable(program: Program, has_network: bool) -> None:
    """Refuse a model that is too large."""
    layout, limit = program.example.layout, MAX_NETWORK_LATENTS if has_network else MAX_LATENTS
    if layout.global_size > limit:
        raise UnsupportedModelError(
            f"The model has {layout.global_size:,} latent values that do not form independent groups; "
            f"the limit for training{' a network' * has_network} is {limit:,}. Use pa.Amortized(model), SVI "
            "or NUTS for it."
        )
    require_size(layout.elements)


def choose_source(rng: Generator, program: Program, options: FitOptions) -> Source:
    """The examples that the user gave, or else the best that the model allows."""
    if options.simulations is not None:
        if options.sizes is not None or options.design is not None:
            raise ValueError(
                "simulations= were made on the example's arguments, so sizes= and design= cannot apply."
            )
        return StoredSource(rng, program, options.simulations, options.num_simulations)
    if program.structure.no_density and program.structure.no_simulator:
        raise UnsupportedModelError(
            f"The guide needs simulations=, because {program.structure.no_simulator}."
        )
    design = Design(program, options.sizes, options.design)
    return (_from_density if program.structure.no_simulator else _simulated)(rng, program, options, design)


def _simulated(rng: Generator, program: Program, options: FitOptions, design: Design) -> Source:
    """Simulations from the prior, unless that is of no use or the user gave a proposal."""
    obstacle, budget = program.structure.no_prior_draws, options.planning_budget
    simulations = Simulations(program, design, None, options.n_jobs, _kept(program, options))
    if options.has_proposal:
        simulations.focus, names = from_user(rng, program, options.focus)
        return _source(
            rng, simulations, options, budget, f"focused: {names} are drawn from the given proposal"
        )
    may_focus = options.focus is not False and program.has_data and not program.structure.no_density
    if obstacle and not may_focus:
        raise UnsupportedModelError(
            f"The model cannot be simulated, because {obstacle}. Call it with data and leave focus='auto', "
            "give a proposal with focus=, or use a proper prior."
        )
    plain = None
    if not obstacle:
        may_focus = may_focus and not options.num_simulations and not options.contamination
        try:
            plain = _source(rng, simulations, options, budget.share(0.5 if may_focus else 1))
        except UnsupportedModelError:
            if not may_focus or not simulations.tally.dropped:
                raise
        if simulations.tally.share > MAX_INVALID:
            obstacle = f"{simulations.tally.share:.0%} of the prior's simulations were invalid"
        elif may_focus and plain and not design.function and example_is_outlying(program, plain):
            obstacle = "the example is an outlier among the prior's simulations"
        if plain and not (obstacle and may_focus):
            return plain

    draws, passed = pilot_fit(rng, program, program.example, 1000, budget.share(0.4))
    if plain and not passed and simulations.tally.share <= MAX_INVALID:
        return plain
    proposal, names = widened_focus(rng, program, require_finite(draws)[0])
    detail = (
        f"focused, because {obstacle}: {names} are drawn round the example's posterior, "
        f"{focus.WIDENING:g} times as wide. The guide serves data like the example, and refinement "
        "corrects it to the model"
    )
    return _source(rng, Simulations(program, design, proposal, options.n_jobs), options, budget, detail)


def _kept(program: Program, options: FitOptions) -> Kept | None:
    """Under several processes, each has other simulations, and only one may write."""
    if program.simulation.is_vectorised or options.checkpoint is None or is_distributed():
        return options.kept
    return KeptInFolder(options.checkpoint / "simulations", program)


def _source(
    rng: Generator, simulations: Simulations, options: FitOptions, budget: Budget, focus: str | None = None
) -> Source:
    if options.num_simulations or simulations.is_slow:
        slow = min(SLOW_SIMULATIONS, SLOW_SIMULATIONS_EACH_STEP * (options.max_steps or SLOW_SIMULATIONS))
        parts = simulations.draw(rng, options.num_simulations or slow, budget.share(0.4))
        source = Source.of(parts, simulations.tally)
    else:
        source = FreshSource(rng, simulations, budget)
    source.design = simulations.design
    if focus:
        source.kind, source.detail = "focused", focus
    return source


def has_placeholders(program: Program) -> bool:
    """Whether the example has no data, or constant ones that only give the shape."""
    return all(
        value.numel() > 1 and value.min() == value.max() for value in program.example.observed.values()
    )


def example_is_outlying(program: Program, source: Source) -> bool:
    """Whether the example's moments are unlike those of the source's simulations."""
    if has_placeholders(program):
        return False
    lengths = program.example.lengths(program.structure)
    if not all(least <= lengths[name] <= most for name, (least, most) in source.lengths(program).items()):
        return False  # it differs in size, which focusing would not mend
    seen = [part.data for part in split(source.held_out + source.train_set, 2 * REFERENCE)[0]]
    if sum(map(len, seen)) < 200:
        return False
    with torch.random.fork_rng([]):
        encoder = Encoder.fitted(plan_tables(program, source.resized(program)), seen)
    simulated, example = (
        torch.cat([encoder.prepare(data)["features"][:, :96] for data in side])
        for side in (seen, [program.example])
    )
    score = OutlierScore(simulated.shape[1], REFERENCE).to(simulated.device)
    score.fit(simulated)
    return bool(score(example) < OUTLYING_P)


def _from_density(rng: Generator, program: Program, options: FitOptions, design: Design) -> Source:
    """Posterior draws by MCMC, for the example and for whatever the user's design draws."""
    obstacle = program.structure.no_simulator
    if options.sizes is not None:
        raise UnsupportedModelError(
            f"sizes= needs a simulator, but {obstacle}. Draw whole data sets with design=."
        )
    batches: list[Datasets] = [program.example]
    scope = "the example alone, so other data sets go on to HMC where the guide does not fit them"
    if design.function:
        batches += design.with_data(DESIGNS_FOR_A_DENSITY if design.shares_runs else 8)
        scope = f"the example and {sum(map(len, batches)) - 1} data sets drawn by design="
    parts: list[JointDraws] = []
    for data in batches:
        budget = options.planning_budget.share(0.6 / (len(batches) - len(parts)))
        draws, _ = pilot_fit(rng, program, data, 4000 if len(batches) == 1 else 256, budget)
        count = len(data) * require_finite(draws).shape[1]
        # Each example holds a copy of its data set.
        order = permutation(rng, count)[: max(2**22 // data.elements, 64)]
        parts.append(JointDraws(data[order // draws.shape[1]], draws.flatten(0, 1)[order, None], {}))
    halves = [split([part], len(part) // 10) for part in parts]
    held_out, train_set = ([part for half in halves for part in half[side]] for side in (0, 1))
    detail = f"fitted to the density, because {obstacle}. It is amortized over {scope}"
    return Source(train_set, held_out, Tally(), sum(map(len, train_set)), "density", detail)
