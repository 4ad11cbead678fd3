"""The public simulator."""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any

import torch
from torch import Generator, Tensor

from pyro_amortize.arguments import Arguments, as_arguments
from pyro_amortize.devices import as_device
from pyro_amortize.errors import UnsupportedModelError
from pyro_amortize.io.files import locked
from pyro_amortize.io.identity import FILE, Setup, covariates, write_identity
from pyro_amortize.program.execution import Kind, Values
from pyro_amortize.program.layout import join, take
from pyro_amortize.program.program import Program
from pyro_amortize.randomness import chunk_seed, draw_seed
from pyro_amortize.simulation.joint import CHUNK_ELEMENTS, LOOP_CHUNK, PATIENCE, Tally, simulate
from pyro_amortize.simulation.store import ChunkPlan, SimulationStore, require_simulations_of
from pyro_amortize.workers import spread


class Simulator:
    """Draws from the joint distribution of an unmodified model, in batches.

    Observed sites are drawn too, in the shape of the example's data. Covariates keep the example's values.

    Args:
        model: A Pyro model.
        model_args: Its example arguments, as a tuple or `Arguments`.
        model_kwargs: Its example keyword arguments.
        observed: The names of the data sites, for a model called without data.
        device: Where to simulate.
        n_jobs: Workers, as in joblib. A seed gives the same simulations for any number of them.

    Attributes:
        dropped: The share of invalid simulations in the last call of `sample` or `write`.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        model_args: tuple[Any, ...] | Arguments = (),
        model_kwargs: Mapping[str, Any] | None = None,
        *,
        observed: Sequence[str] | None = None,
        device: torch.device | str | None = None,
        n_jobs: int | None = None,
    ) -> None:
        arguments = as_arguments(model_args, model_kwargs)
        self._program = Program(model, arguments, observed or (), None, as_device(device), False)
        structure = self._program.structure
        if obstacle := structure.no_simulator or structure.no_prior_draws:
            raise UnsupportedModelError(
                f"The model cannot be simulated, because {obstacle}. A guide can still be fitted to its "
                "density."
            )
        self._n_jobs = n_jobs
        self.dropped = 0.0

    @property
    def batching(self) -> str:
        """How the model is run: "vmap", "plate" or "loop"."""
        return self._program.simulation.method

    def sample(self, n: int, seed: int | None = None) -> dict[str, Tensor]:
        """`n` valid simulations, as {site: (n, *site shape)}. Invalid ones are replaced, with a warning."""
        counts = dict(enumerate(self._chunks(n)))
        values = join(
            list(self._simulate(draw_seed(torch.default_generator) if seed is None else seed, counts))
        )
        return {name: value.contiguous() for name, value in values.items()}

    def write(self, folder: str | Path, n: int, seed: int | None = None) -> Path:
        """Store `n` simulations in chunks, for `guide.fit(simulations=folder)`, and return the folder.

        Finished chunks are kept: the same call resumes a run that was killed, and a larger `n` adds to it.
        """
        store = SimulationStore(folder)
        with locked(folder):
            plan = self._planned(store, n, seed)
            missing = {index: count for index, count in enumerate(plan.counts) if not store.has(index)}
            for index, values in zip(missing, self._simulate(plan.seed, missing), strict=True):
                store.write(index, values)
        return store.folder

    def _planned(self, store: SimulationStore, n: int, seed: int | None) -> ChunkPlan:
        """The folder's plan, extended to `n`. One that has no finished chunk belongs to nobody."""
        program, folder = self._program, store.folder
        shapes = {name: list(site.shape) for name, site in program.example.layout.sites.items()}
        is_used = store.exists and any(map(store.has, range(len(store.read_plan().counts))))
        plan = (
            store.read_plan()
            if is_used
            else ChunkPlan(draw_seed(torch.default_generator) if seed is None else seed, shapes, [])
        )
        if plan.shapes != shapes or seed not in (None, plan.seed) or n < sum(plan.counts):
            raise ValueError(
                f"{folder} already holds {sum(plan.counts):,} simulations with seed {plan.seed} and the "
                f"sites {plan.shapes}. Use another folder, or the same model and seed with at least as many."
            )
        if n > sum(plan.counts) or not plan.counts:
            plan.counts += self._chunks(n - sum(plan.counts))
        if is_used:
            require_simulations_of(program, folder, Kind.DETERMINISTIC)
        else:
            write_identity(folder / FILE, Setup(program, arrays=covariates(program)))
        store.write_plan(plan)
        return plan

    @staticmethod
    def read(folder: str | Path) -> dict[str, Tensor]:
        """All the finished simulations in a folder, as `sample` gives them."""
        store = SimulationStore(folder)
        chunks = [store.read(index) for index in range(len(store.read_plan().counts)) if store.has(index)]
        return join(chunks) if chunks else {}

    def _chunks(self, n: int) -> list[int]:
        if not isinstance(n, Integral) or n < 1:
            raise ValueError(f"n must be a positive integer, not {n!r}.")
        size = max(CHUNK_ELEMENTS // self._program.example.layout.elements, 1)
        size = size if self._program.simulation.is_vectorised else min(size, LOOP_CHUNK)
        return [min(size, n - start) for start in range(0, n, size)]

    def _simulate(self, seed: int, counts: dict[int, int]) -> Iterator[Values]:
        total = Tally()
        tasks = [(chunk_seed(seed, index), count) for index, count in counts.items()]
        for values, tally in spread(
            partial(_valid_simulations, self._program), tasks, self._n_jobs, self._program.model.device
        ):
            total.add(tally)
            yield values
        self.dropped = total.share
        if total.dropped:
            warnings.warn(f"Dropped {total.share:.1%} of the simulations: {total.reason}.", stacklevel=3)


def _valid_simulations(program: Program, rng: Generator, count: int) -> tuple[Values, Tally]:
    tally, parts = Tally(), []
    while (missing := count - tally.attempted + tally.dropped) > 0:
        parts += simulate(
            rng, program, program.example, math.ceil(missing / max(1 - tally.share, 0.1)), {}, tally
        )
        tally.require_some(after=PATIENCE)
    return take(join([part.values for part in parts]), slice(count)), tally
