"""Sources of training examples: fresh simulations, or a fixed set of them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

from torch import Generator

from pyro_amortize.budget import Budget
from pyro_amortize.program.execution import Values
from pyro_amortize.program.program import Program
from pyro_amortize.progress import progress_bar
from pyro_amortize.randomness import chunk_seed, draw_seed
from pyro_amortize.simulation.designs import Design, length_ranges
from pyro_amortize.simulation.joint import CHUNK_ELEMENTS, LOOP_CHUNK, PATIENCE, JointDraws, Tally, simulate
from pyro_amortize.simulation.kept import Kept
from pyro_amortize.workers import spread

Focus = Callable[[Generator, int], Values]  # draws some of the latent sites, in place of their prior
Chunk = tuple[int, Values | None]  # its number of simulations, and any outputs that were kept

FIRST_CHUNK, FIRST_LOOP_CHUNK = 256, 4  # chunks double from here, since a deadline is read only between them
CHUNK_OF_ONE_SIZE = 192  # with sizes=, each chunk has one size
MIN_SIZES = 24  # chunks that a draw with sizes= has, so that it spans their range
MAX_HELD_OUT, MIN_SIMULATIONS = 2000, 10
POOL, POOL_ELEMENTS, MIN_POOL = 8192, 2**22, 32  # fresh simulations that are held at once


@dataclass
class Simulations:
    """Fresh simulations of the model on a design, with some latents perhaps drawn by a `focus`.

    Attributes:
        kept: The finished chunks of a slow model, by their seeds, so that an interrupted fit loses none.
    """

    program: Program
    design: Design
    focus: Focus | None = None
    n_jobs: int | None = None
    kept: Kept | None = None
    tally: Tally = field(default_factory=Tally)

    @property
    def is_slow(self) -> bool:
        return not self.program.simulation.is_vectorised

    def draw(self, rng: Generator, attempts: int, budget: Budget | None = None) -> list[JointDraws]:
        """The valid ones among `attempts` simulations, or among as many as the deadline allows."""
        seed, parts, n_jobs = draw_seed(rng), [], self.n_jobs if self.is_slow else 1
        counts = {chunk_seed(seed, index): count for index, count in enumerate(self._chunk_sizes(attempts))}
        kept = self.kept if self.is_slow else None
        tasks = [
            (own, (count, None if kept is None else kept.get(own) or {})) for own, count in counts.items()
        ]
        chunks = spread(replace(self, kept=None)._chunk, tasks, n_jobs, self.program.model.device)
        with progress_bar("Simulating", attempts) as bar:
            for own, (simulated, tally, outputs) in zip(counts, chunks, strict=True):
                if kept is not None and outputs:
                    kept[own] = outputs
                parts += simulated
                self.tally.add(tally)
                self.tally.require_some(after=PATIENCE)
                bar.update(tally.attempted)
                if budget and budget.is_late and sum(map(len, parts)) >= MIN_SIMULATIONS:
                    break
        self.tally.require_some()
        return parts

    def _chunk_sizes(self, attempts: int) -> Iterator[int]:
        most = max(CHUNK_ELEMENTS // self.program.example.elements, 4)
        if self.design.sizes:
            size = most = min(most, CHUNK_OF_ONE_SIZE, max(attempts // MIN_SIZES, 8))
        elif self.is_slow:
            size, most = max(FIRST_LOOP_CHUNK, self.tally.attempted), LOOP_CHUNK
        else:  # a series that is simulated step by step costs about the same for any number of simulations
            size = most if self.program.structure.stepwise else max(FIRST_CHUNK, self.tally.attempted)
        while attempts > 0:
            yield (count := min(size, most, attempts))
            size, attempts = 2 * count, attempts - count

    def _chunk(self, rng: Generator, task: Chunk) -> tuple[list[JointDraws], Tally, Values | None]:
        (attempts, kept), tally, parts = task, Tally(), []
        while tally.attempted < attempts:
            for design, repeats in self.design.draw(rng, attempts - tally.attempted):
                given = self.focus(rng, len(design) * repeats) if self.focus else {}
                parts += simulate(rng, self.program, design, repeats, given, tally, kept)
        return parts, tally, kept


@dataclass
class Source:
    """A fixed set of training examples. Subclasses give others in `next_pool`.

    Attributes:
        train_set: The examples that set the scalings, and that training starts on.
        held_out: Those that it is judged on.
        count: The number of examples in all, or None if there is no end to them.
        kind, detail: Where they come from, as in `FitReport`.
        design: The arguments that they were simulated on, if those varied.
        epochs: How often each pool is used.
    """

    train_set: list[JointDraws]
    held_out: list[JointDraws]
    tally: Tally
    count: int | None
    kind: Literal["prior", "focused", "stored", "density"] = "prior"
    detail: str = "simulations from the prior"
    design: Design | None = None
    epochs: int = 1

    @property
    def has_more(self) -> bool:
        """Whether `next_pool` gives other examples than the training set."""
        return self.count is None

    @staticmethod
    def of(parts: list[JointDraws], tally: Tally) -> "Source":
        """These simulations, of which a tenth are held out."""
        count = sum(map(len, parts))
        if count < MIN_SIMULATIONS:
            raise ValueError(
                f"Training needs at least {MIN_SIMULATIONS} valid simulations, and there are {count}."
            )
        held_out, train_set = split(parts, max(min(count // 10, MAX_HELD_OUT), 2))
        return Source(train_set, held_out, tally, count)

    def next_pool(self, rng: Generator, budget: Budget, limit: int | None = None) -> list[JointDraws]:
        """The examples to train on next."""
        return self.train_set

    def lengths(self, program: Program) -> dict[str, list[int]]:
        """The least and the greatest length of each axis."""
        ends = length_ranges(program, [part.data for part in self.train_set + self.held_out])
        return {
            name: list(pair) for name, pair in (ends | (self.design.sizes if self.design else {})).items()
        }

    def resized(self, program: Program) -> set[str]:
        """The axes whose length is not always the example's."""
        example = program.example.lengths(program.structure)
        return {name for name, ends in self.lengths(program).items() if ends != [example.get(name)] * 2}


class FreshSource(Source):
    """New simulations without end, a pool at a time."""

    def __init__(self, rng: Generator, simulations: Simulations, budget: Budget) -> None:
        self.simulations = simulations
        self.pool_size = max(min(POOL, POOL_ELEMENTS // simulations.program.example.elements), MIN_POOL)
        # A series that is simulated step by step costs about the same for any number of simulations.
        is_stepwise, count = simulations.program.structure.stepwise, min(MAX_HELD_OUT, self.pool_size // 2)
        self._least, self._spare = (self.pool_size + count if is_stepwise else 0), list[JointDraws]()
        held_out = self._take(rng, count, budget.share(0.03))
        super().__init__(self.next_pool(rng, budget), held_out, simulations.tally, None)
        self.epochs = 1 if simulations.design.shares_runs and not is_stepwise else 4

    def next_pool(self, rng: Generator, budget: Budget, limit: int | None = None) -> list[JointDraws]:
        return self._take(rng, limit or self.pool_size, budget.share(0.05))

    def _take(self, rng: Generator, count: int, budget: Budget) -> list[JointDraws]:
        if 2 * sum(map(len, self._spare)) < count:
            self._spare += self.simulations.draw(rng, max(count, self._least), budget)
        taken, self._spare = split(self._spare, count)
        return taken


def split(parts: list[JointDraws], count: int) -> tuple[list[JointDraws], list[JointDraws]]:
    """The first `count` simulations, and the rest."""
    first, rest = [], []
    for part in parts:
        taken = max(min(count, len(part)), 0)
        first += [part[:taken]] if taken else []
        rest += [part[taken:]] if taken < len(part) else []
        count -= taken
    return first, rest
