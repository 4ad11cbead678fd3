"""From the user's data sets to a stream of checked draws, with any training that they need first."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from pyro_amortize.arguments import Arguments, as_arguments
from pyro_amortize.errors import DataError
from pyro_amortize.guides.answering import Answerer
from pyro_amortize.guides.composition.answering import ComposedAnswerer
from pyro_amortize.guides.composition.guide import ComposedGuide
from pyro_amortize.guides.guide import Guide
from pyro_amortize.guides.priors import NewMass, new_mass, prior_sites, require_same_beyond
from pyro_amortize.guides.tilting import Tilt, TiltFunction, check_guidance
from pyro_amortize.program.devices import placed
from pyro_amortize.program.execution import UNKNOWN, Values
from pyro_amortize.program.layout import Datasets
from pyro_amortize.program.program import Program
from pyro_amortize.program.reading import Batch, read
from pyro_amortize.randomness import draw_seed
from pyro_amortize.results.memory import require_memory
from pyro_amortize.simulation.designs import sizes_spanning
from pyro_amortize.simulation.workers import chunk_seed, spread

CHUNK_VALUES, GPU_CHUNK_VALUES = 2**22, 2**26  # drawn values, over all data sets, that are refined together


@dataclass(frozen=True)
class Settings:
    """The options of `Amortized` that decide how data sets are answered."""

    num_draws: int
    warmup_steps: int | None = None
    disable_progbar: bool = False
    refine: bool = True
    check: bool = True
    solver_steps: int | None = None
    fit_options: Mapping[str, Any] = field(default_factory=dict)
    model: Callable[..., Any] | None = None
    tilt: TiltFunction | None = None
    guidance: str = "corrected"
    guidance_strength: float = 1.0
    local_sites: bool | None = None
    seed: int | None = None
    n_jobs: int | None = None
    compile: bool | str = "auto"
    budget: float | None = None

    def __post_init__(self) -> None:
        check_guidance(self.tilt, self.guidance, self.guidance_strength, self.model is not None)


@dataclass
class Piece:
    """The answers for some data sets of one shape. Every array has one leading row for each of them.

    Attributes:
        program: The model that the draws are meant for.
        positions: Of these data sets, among those that were given.
        data: The data sets.
        values: Draws by site, (data sets, draws, *site).
        checks: The verdicts and their diagnostics.
        summaries: What the guide made of the data.
        diverging: Whether each draw, (data sets, draws), ended a divergent transition. None without chains.
    """

    program: Program
    positions: Tensor
    data: Datasets
    values: Values
    checks: dict[str, np.ndarray]
    summaries: Tensor
    diverging: Tensor | None = None


class Runner:
    """Answers data sets with a guide."""

    def __init__(self, guide: Guide) -> None:
        if not isinstance(guide, Guide):
            raise TypeError(
                f"Amortized takes a guide, such as pa.FlowGuide(model), not {type(guide).__name__}."
            )
        self.guide = guide
        self._targets: tuple[Program, Program] | None = None
        self._new_mass: NewMass | None = None

    def require_usable(self, settings: Settings) -> None:
        if settings.local_sites is False and not isinstance(self.guide, ComposedGuide):
            raise ValueError("local_sites=False is for a guide with compose=.")

    def read(
        self,
        datasets: Sequence[Any],
        many: bool,
        settings: Settings,
        on_error: Callable[[int, Exception], None] | None = None,
        upcoming: int = 0,
    ) -> tuple[Answerer, list[Batch]]:
        """What will answer these data sets, trained if need be; and the data sets, checked and grouped."""
        example = datasets[0]
        if on_error is not None and not self.guide.is_trained:
            for index, example in enumerate(datasets):
                try:
                    read(self.guide._read(as_arguments(example)), [example], False)
                    break
                except DataError as error:
                    on_error(index, error)
        if not self.guide.is_trained:
            self._train(datasets, many, settings, example, on_error)
        answerer = self._answerer(as_arguments(example), settings)
        return answerer, read(answerer.target, datasets, many, on_error)

    def answer(self, answerer: Answerer, batches: list[Batch], n_jobs: int | None) -> Iterator[Piece]:
        """The answers, a chunk at a time."""
        with placed(self.guide._device):
            for _, data in batches:
                answerer.require_layout(data)
            for positions, data in batches:
                step = _chunk_size(data, answerer)
                chunks, seed = (
                    [slice(start, start + step) for start in range(0, len(data), step)],
                    draw_seed(),
                )
                tasks = [(chunk_seed(seed, rows.start), data[rows]) for rows in chunks]
                for rows, found in zip(chunks, spread(answerer, tasks, n_jobs), strict=True):
                    yield Piece(
                        answerer.target,
                        positions[rows],
                        data[rows],
                        found.values,
                        found.checks,
                        found.summaries,
                    )

    def _train(
        self,
        datasets: Sequence[Any],
        many: bool,
        settings: Settings,
        example: Any = None,
        on_error: Any = None,
    ) -> None:
        first = as_arguments(datasets[0] if example is None else example)
        options: dict[str, Any] = {
            "model_args": first,
            "seed": settings.seed,
            "disable_progbar": settings.disable_progbar,
        }
        if many:  # a bad data set, or too many, must not cost a training run first
            program = self.guide._read(first)
            batches = read(program, datasets, many, on_error)
            if not isinstance(self.guide, ComposedGuide):  # which may leave its local sites out
                drawn = [(len(data), data.layout.of_kind(*UNKNOWN)) for _, data in batches]
                require_memory(drawn, settings.num_draws)
                if not settings.fit_options.keys() & {"design", "simulations"}:
                    options["sizes"] = sizes_spanning(program, [data for _, data in batches])
        self.guide.fit(**options | dict(settings.fit_options))

    def _answerer(self, arguments: Arguments, settings: Settings) -> Answerer:
        program, trained = self.guide._ready(arguments)
        if self._targets is None or self._targets[0] is not program:
            is_own = settings.model is None or settings.model is self.guide.model
            other = program if is_own else program.retarget(settings.model, self.guide._readable(arguments))  # type: ignore[arg-type]
            self._targets = (program, other)
            self._new_mass = None if is_own else new_mass(*self._targets)
        target, mass = self._targets[1], self._new_mass
        if target is not program and (not settings.check or target.structure.no_density):
            require_same_beyond(program, target, [*prior_sites(program), *prior_sites(target)])
        if mass:
            warnings.warn(str(mass), stacklevel=5)
        is_composed = isinstance(self.guide, ComposedGuide)
        return (partial(ComposedAnswerer, local_sites=settings.local_sites) if is_composed else Answerer)(
            trained,
            program,
            target,
            settings.num_draws,
            settings.refine,
            settings.check,
            settings.solver_steps,
            settings.warmup_steps,
            tilt=None if settings.tilt is None else Tilt(settings.tilt),
            strength=settings.guidance_strength if settings.guidance == "uncorrected" else None,
            leaves_support=mass is not None and mass.is_impossible,
        )


def _chunk_size(data: Datasets, answerer: Answerer) -> int:
    budget = CHUNK_VALUES if answerer.target.model.device.type == "cpu" else GPU_CHUNK_VALUES
    if answerer.target.evaluation.method == "loop":
        return 1  # a batch would save nothing, and workers need pieces to share
    by_draws = budget // (max(answerer.num_draws, 1000) * (data.layout.size + 1))
    return max(1, min(by_draws, budget // 4 // data.layout.elements))
