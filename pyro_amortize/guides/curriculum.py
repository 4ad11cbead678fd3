"""What a guide is trained on: prior, focused or stored simulations, or draws from the density."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from pyro_amortize.errors import UnsupportedModelError
from pyro_amortize.guides import focus
from pyro_amortize.guides.coverage import REFERENCE
from pyro_amortize.guides.effort import Clock
from pyro_amortize.guides.encoder import Encoder
from pyro_amortize.guides.seeds import is_distributed
from pyro_amortize.guides.stored import StoredSimulations
from pyro_amortize.guides.supply import Supply, split
from pyro_amortize.guides.tables import Table, plan_tables
from pyro_amortize.program.layout import Datasets
from pyro_amortize.program.program import Program
from pyro_amortize.simulation.designs import Design, Sizes, length_ranges
from pyro_amortize.simulation.joint import Simulated, Tally
from pyro_amortize.summaries.outliers import OutlierScore

POOL, POOL_ELEMENTS = 8192, 2**22
MOST_ELEMENTS, MOST_GLOBAL_LATENTS = 500_000, 5000
HELD_OUT = 2000
SLOW_SIMULATIONS = 20_000
FEWEST_SIMULATIONS = 10
MOST_INVALID = 0.2
OUTLYING = 0.002
DESIGNS_FOR_A_DENSITY = 128


@dataclass(frozen=True)
class Request:
    """The arguments of `fit`."""

    clock: Clock
    num_simulations: int | None
    sizes: Sizes | None
    design: Callable[[], Any] | None
    simulations: Any
    focus: Any
    progress_bar: bool
    n_jobs: int | None
    checkpoint: Path | None

    @property
    def planning_clock(self) -> Clock:
        """The clock for choices outside the training loop, which several processes must all make alike."""
        return Clock(None) if is_distributed() else self.clock


@dataclass
class Curriculum:
    """`pilot` sets the scalings and starts training. `refill`, if there is one, gives fresh examples."""

    description: str
    pilot: list[Simulated]
    held_out: list[Simulated]
    tally: Tally
    refill: Callable[..., list[Simulated]] | None = None
    reuse: int = 1
    budget: int | None = None  # the simulations, where they are all that the guide will ever have
    stored: int | None = None  # the examples, where training goes over the same ones again and again
    simulates: bool = True
    from_prior: bool = True
    varied: list[str] = field(default_factory=list)
    sizes: dict[str, tuple[int, int]] = field(default_factory=dict)
    changes_shape: bool = False
    tables: list[Table] = field(default_factory=list)

    def lengths(self, program: Program) -> dict[str, list[int]]:
        """The least and the most of each axis."""
        ends = length_ranges(program, [part.data for part in self.pilot + self.held_out]) | self.sizes
        return {name: list(pair) for name, pair in ends.items()}


def choose_curriculum(program: Program, request: Request, wants_rows: bool) -> Curriculum:
    layout = program.example.layout
    if layout.global_size > MOST_GLOBAL_LATENTS:
        raise UnsupportedModelError(
            f"The model has {layout.global_size:,} latent values that do not form independent groups; "
            f"the limit is {MOST_GLOBAL_LATENTS:,}. Use SVI or NUTS for it."
        )
    if layout.elements > MOST_ELEMENTS:
        raise UnsupportedModelError(
            f"The model's sites hold {layout.elements:,} values, and the limit for training is "
            f"{MOST_ELEMENTS:,}. Fit the guide on fewer rows, or use ScoreGuide(compose=)."
        )
    if request.simulations is not None:
        curriculum = _stored(program, request)
    else:
        design = Design(program, request.sizes, request.design)
        if program.structure.no_simulator:
            curriculum = _from_density(program, request, design)
        else:
            curriculum = _simulated(program, request, design)
        curriculum.sizes = design.sizes
    resized = _resized(program, curriculum)
    curriculum.changes_shape = bool(resized)
    curriculum.tables = plan_tables(program, resized, wants_rows)
    return curriculum


def _resized(program: Program, curriculum: Curriculum) -> set[str]:
    example = program.example.lengths(program.structure)
    return {name for name, ends in curriculum.lengths(program).items() if ends != [example.get(name)] * 2}


def _stored(program: Program, request: Request) -> Curriculum:
    if request.sizes is not None or request.design is not None:
        raise ValueError(
            "simulations= were made on the example's arguments, so sizes= and design= cannot apply."
        )
    source, tally = StoredSimulations(program, request.simulations, request.num_simulations), Tally()
    parts = source.window(0, tally)
    tally.require_some()
    curriculum = _all_at_once(f"{source.count:,} stored simulations", parts, tally)
    if len(source.windows) > 1:
        windows = source.cycle(curriculum.pilot)
        curriculum.refill = lambda count=source.count: split(next(windows), count)[0]
        curriculum.budget = curriculum.stored = source.count
    return curriculum


def _all_at_once(description: str, parts: list[Simulated], tally: Tally) -> Curriculum:
    count = sum(map(len, parts))
    if count < FEWEST_SIMULATIONS:
        raise ValueError(
            f"Training needs at least {FEWEST_SIMULATIONS} valid simulations, and there are {count}."
        )
    held_out, pilot = split(parts, max(min(count // 10, HELD_OUT), 2))
    return Curriculum(description, pilot, held_out, tally, budget=count, stored=count)


def _simulated(program: Program, request: Request, design: Design) -> Curriculum:
    obstacle = program.structure.no_prior_draws
    supply = Supply(program, design, None, request.n_jobs)
    if request.focus is not False and not (isinstance(request.focus, str) and request.focus == "auto"):
        supply.focus, names = focus.from_user(program, request.focus)
        source = getattr(request.focus, "description", "the given proposal")
        return _supplied(f"focused: {names} are drawn from {source}", supply, request)
    may_focus = request.focus is not False and program.has_data and not program.structure.no_density
    if obstacle and not may_focus:
        raise UnsupportedModelError(
            f"The model cannot be simulated, because {obstacle}. Call it with data and leave focus='auto', "
            "give a proposal with focus=, or use a proper prior."
        )
    plain = None
    if not obstacle:
        may_focus = may_focus and not request.num_simulations
        try:
            plain = _supplied("simulations from the prior", supply, request, 0.5 if may_focus else 1)
        except UnsupportedModelError:
            if not may_focus or not supply.tally.dropped:
                raise
        if supply.tally.share > MOST_INVALID:
            obstacle = f"{supply.tally.share:.0%} of the prior's simulations were invalid"
        elif may_focus and plain and not design.function and example_is_outlying(program, plain):
            obstacle = "the example is an outlier among the prior's simulations"
        if plain and not (obstacle and may_focus):
            return plain

    draws, passed = focus.pilot_fit(
        program, program.example, focus.PILOT_DRAWS, request.planning_clock.after(0.5)
    )
    if plain and not passed and supply.tally.share <= MOST_INVALID:
        return plain
    _require_finite(draws)
    proposal, names = focus.widened(program, draws[0])
    description = (
        f"focused, because {obstacle}: {names} are drawn round the example's posterior, {focus.WIDENING:g} "
        "times as wide. The guide serves data like the example, and refinement corrects it to the model"
    )
    return _supplied(description, Supply(program, design, proposal, request.n_jobs), request)


def _supplied(description: str, supply: Supply, request: Request, time_share: float = 1) -> Curriculum:
    program, clock = supply.program, request.planning_clock
    if request.num_simulations or supply.is_slow:
        parts = supply.draw(request.num_simulations or SLOW_SIMULATIONS, clock.after(0.4 * time_share))
        curriculum = _all_at_once(description, parts, supply.tally)
        if not request.num_simulations and not program.structure.no_density:
            curriculum.budget = None
    else:
        pool = max(min(POOL, POOL_ELEMENTS // program.example.layout.elements), 64)
        held_out = supply.draw(min(HELD_OUT, pool // 2), clock.after(0.04))
        pilot = supply.draw(pool, clock.after(0.08))
        curriculum = Curriculum(description, pilot, held_out, supply.tally)
        curriculum.refill = lambda count=pool: supply.draw(count, clock.after(0.05))
        curriculum.reuse = 1 if supply.design.shares_runs else 4
        if program.structure.no_density:
            curriculum.budget = 1_000_000  # no weights will finish the job, so size the networks for accuracy
    curriculum.varied, curriculum.from_prior = supply.design.varied, supply.focus is None
    return curriculum


def trial_of_prior(program: Program, request: Request) -> Curriculum:
    supply = Supply(program, Design(program, None, None), None, request.n_jobs)
    return Curriculum("", supply.draw(2 * REFERENCE, request.planning_clock.after(0.1)), [], supply.tally)


def example_is_outlying(program: Program, curriculum: Curriculum) -> bool:
    observed = program.example.observed.values()
    if all(value.numel() > 1 and value.min() == value.max() for value in observed):
        return False  # placeholders, which only give the shape
    resized = _resized(program, curriculum)
    lengths = program.example.lengths(program.structure)
    if not all(least <= lengths[name] <= most for name, (least, most) in curriculum.lengths(program).items()):
        return False  # it differs in size, which focusing would not mend
    seen = [part.data for part in split(curriculum.held_out + curriculum.pilot, 2 * REFERENCE)[0]]
    with torch.random.fork_rng([]):
        encoder = Encoder.fitted(plan_tables(program, resized, False), seen, None)
    simulated, example = (
        torch.cat([encoder.prepare(data)["features"][:, :96] for data in side])
        for side in (seen, [program.example])
    )
    if len(simulated) < 200:
        return False
    score = OutlierScore(simulated.shape[1], REFERENCE).to(simulated.device)
    score.fit(simulated)
    return bool(score(example) < OUTLYING)


def _from_density(program: Program, request: Request, design: Design) -> Curriculum:
    """Posterior draws by MCMC, for the example and for whatever the user's design draws."""
    obstacle = program.structure.no_simulator
    if request.sizes is not None:
        raise UnsupportedModelError(
            f"sizes= needs a simulator, but {obstacle}. Draw whole data sets with design=."
        )
    batches: list[Datasets] = [program.example]
    scope = "the example alone, so other data sets go on to HMC where the guide does not fit them"
    if design.function:
        batches += design.with_data(DESIGNS_FOR_A_DENSITY if design.shares_runs else 8)
        scope = f"the example and {sum(map(len, batches)) - 1} data sets drawn by design="
    parts: list[Simulated] = []
    for data in batches:
        deadline = request.planning_clock.after(0.6 / (len(batches) - len(parts)))
        draws, _ = focus.pilot_fit(program, data, 4000 if len(batches) == 1 else 256, deadline)
        _require_finite(draws)
        order = torch.randperm(len(data) * draws.shape[1], device=draws.device)
        parts.append(Simulated(data[order // draws.shape[1]], draws.flatten(0, 1)[order, None], {}))
    halves = [split([part], len(part) // 10) for part in parts]
    held_out, pilot = ([part for half in halves for part in half[side]] for side in (0, 1))
    description = f"fitted to the density, because {obstacle}. It is amortized over {scope}"
    return Curriculum(
        description, pilot, held_out, Tally(), stored=sum(map(len, pilot)), simulates=False, from_prior=False
    )


def _require_finite(draws: torch.Tensor) -> None:
    if not (draws.abs() < 1e30).all():
        raise UnsupportedModelError(
            "A pilot fit of the example's posterior ran off to infinity, so the posterior is probably "
            "improper. Give its flat priors proper ones."
        )
