"""`Amortized`, which stands where `MCMC` stood."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from pyro.infer.mcmc.util import select_samples
from torch import Tensor
from tqdm.auto import tqdm

from pyro_amortize.arguments import Arguments, as_arguments
from pyro_amortize.errors import DataError, PosteriorWarning
from pyro_amortize.guides.answering import Answerer
from pyro_amortize.guides.composition.answering import ComposedAnswerer
from pyro_amortize.guides.composition.guide import ComposedGuide
from pyro_amortize.guides.guide import Guide
from pyro_amortize.guides.mode import find_mode
from pyro_amortize.guides.priors import NewMass, new_mass, prior_sites, require_same_beyond
from pyro_amortize.guides.tilting import Tilt, TiltFunction, check_guidance
from pyro_amortize.program.devices import placed
from pyro_amortize.program.execution import UNKNOWN, Values
from pyro_amortize.program.layout import Datasets, take
from pyro_amortize.program.program import Program
from pyro_amortize.program.reading import Batch, read
from pyro_amortize.randomness import draw_seed, seeded
from pyro_amortize.results.groups import Draws, Wanted, to_arviz
from pyro_amortize.results.memory import require_memory
from pyro_amortize.results.padding import gather_datasets
from pyro_amortize.results.statistics import mixing, summary_table
from pyro_amortize.results.verdicts import describe_checks, describe_failure
from pyro_amortize.simulation.designs import sizes_spanning
from pyro_amortize.simulation.workers import chunk_seed, spread

CHUNK_VALUES, GPU_CHUNK_VALUES = 2**22, 2**26  # drawn values, over all data sets, that are refined together


@dataclass
class Run:
    """The outcome of `run` or `run_many`. `checks` and `summaries` are in the user's order."""

    program: Program
    parts: list[Draws]
    checks: dict[str, np.ndarray]
    summaries: Tensor
    many: bool

    @property
    def is_whole(self) -> bool:
        """Whether no local site was left out."""
        return all(set(part.values) >= set(part.data.layout.of_kind(*UNKNOWN)) for part in self.parts)

    def samples(self) -> Values:
        """(data sets, draws, *site)."""
        return gather_datasets([part.values for part in self.parts], [part.positions for part in self.parts])


class Amortized:
    """Posterior draws from an amortized guide, checked against the model and corrected where they fall short.

    >>> mcmc = pa.Amortized(pa.FlowGuide(model), num_samples=1000)  # doctest: +SKIP
    >>> mcmc.run(x, y)  # doctest: +SKIP

    Args:
        guide: Any of the package's guides. An untrained one is trained by the first run.
        num_samples: Draws for each chain.
        warmup_steps: For the HMC chains of those data sets that need them.
        num_chains: The draws are returned as this many chains.
        disable_progbar: Hides the progress bars.
        refine: With False the guide's own draws are returned, and the density only judges them.
        check: With False the model is treated as having no likelihood.
        solver_steps: For guides that take steps.
        fit_options: Keywords for `guide.fit`, when a run has to train first.
        model: Another target with the same sites: a new prior, or other closed-over data.
        tilt: A function from one draw, {site: value}, to a log weight. The target is the posterior times
            exp(tilt), so minus infinity rules a draw out.
        guidance: "uncorrected" only adds the tilt's gradient to a diffusion's score. Its draws are biased.
        guidance_strength: The factor on that gradient.
        local_sites: Whether a composed guide draws its groups' own sites: by default, up to 10 million draws.
        seed: Makes each run repeatable, and leaves the global random state alone.
        n_jobs: Workers for `run_many`, as in joblib. A seed gives the same draws for any number of them.
    """

    def __init__(
        self,
        guide: Guide,
        num_samples: int = 1000,
        warmup_steps: int | None = None,
        *,
        num_chains: int = 1,
        disable_progbar: bool = False,
        refine: bool = True,
        check: bool = True,
        solver_steps: int | None = None,
        fit_options: Mapping[str, Any] | None = None,
        model: Callable[..., Any] | None = None,
        tilt: TiltFunction | None = None,
        guidance: str = "corrected",
        guidance_strength: float = 1.0,
        local_sites: bool | None = None,
        seed: int | None = None,
        n_jobs: int | None = None,
    ) -> None:
        if not isinstance(guide, Guide):
            raise TypeError(
                f"Amortized takes a guide, such as pa.FlowGuide(model), not {type(guide).__name__}."
            )
        counts = {
            "num_samples": num_samples,
            "num_chains": num_chains,
            "solver_steps": 1 if solver_steps is None else solver_steps,
        }
        for name, count in counts.items():
            if not isinstance(count, int | np.integer) or count < 1:
                raise ValueError(f"{name} must be a positive integer, not {count!r}.")
        if warmup_steps is not None and warmup_steps < 0:
            raise ValueError(f"warmup_steps must not be negative, and is {warmup_steps!r}.")
        check_guidance(tilt, guidance, guidance_strength, model is not None)
        self.tilt, self.guidance, self.guidance_strength = tilt, guidance, guidance_strength
        if local_sites is False and not isinstance(guide, ComposedGuide):
            raise ValueError("local_sites=False is for a guide with compose=.")
        self.guide, self.local_sites = guide, local_sites
        self.num_samples, self.num_chains, self.warmup_steps = int(num_samples), int(num_chains), warmup_steps
        self.disable_progbar, self.refine, self.check = disable_progbar, refine, check
        self.solver_steps, self.model, self.seed = solver_steps, model, seed
        self.n_jobs = n_jobs
        self.fit_options = dict(fit_options or {})
        self._targets: tuple[Program, Program] | None = None
        self._new_mass: NewMass | None = None
        self._last: Run | None = None

    def run(self, /, *args: Any, **kwargs: Any) -> None:
        """Fit one data set, given as the model's arguments."""
        self._run([Arguments(*args, **kwargs)], many=False)

    def run_many(self, datasets: Iterable[Arguments | tuple[Any, ...]]) -> None:
        """Fit many data sets in batches. Results get a `dataset` dimension."""
        datasets = datasets if isinstance(datasets, Sequence) else list(datasets)
        if not len(datasets):
            raise DataError("run_many was given no data sets. Pass a list of pa.Arguments.")
        self._run(datasets, many=True)

    def get_samples(self, num_samples: int | None = None, group_by_chain: bool = False) -> dict[str, Tensor]:
        """The draws by site, as from `MCMC`; after `run_many`, of shape (draw, dataset, *site)."""
        last = self._result()
        by_chain = {name: value.unflatten(1, (self.num_chains, -1)) for name, value in last.samples().items()}
        samples = {name: value.movedim(0, 2) if last.many else value[0] for name, value in by_chain.items()}
        return select_samples(samples, num_samples, group_by_chain)

    def summary(self, prob: float = 0.9) -> None:
        """Print `MCMC`'s table of the draws, and the checks."""
        print(summary_table(self.get_samples(group_by_chain=True), prob))
        print(describe_checks(self._result().checks))

    def diagnostics(self) -> dict[str, Any]:
        """Each site's `n_eff` and `r_hat`, as from `MCMC`, and the checks under their own names."""
        last = self._result()
        checks = {name: values if last.many else values[0].item() for name, values in last.checks.items()}
        return checks | {name: mixing(draws) for name, draws in self.get_samples(group_by_chain=True).items()}

    def mode(self) -> dict[str, Tensor]:
        """The joint MAP in the model's own parameters; after `run_many`, one row for each data set."""
        if self.tilt is not None:
            raise NotImplementedError(
                "mode() does not follow tilt=. Put the tilt in the model with pyro.factor."
            )
        last, modes, positions = self._result(), [], []
        if not last.is_whole:
            raise ValueError("The joint mode needs the local sites. Run with local_sites=True.")
        with torch.no_grad():
            for part in last.parts:
                for row in range(len(part.data)):
                    one = slice(row, row + 1)
                    modes.append(take(find_mode(last.program, part.data[one], take(part.values, one)), None))
                    positions.append(part.positions[one])
        gathered = gather_datasets(modes, positions)
        return gathered if last.many else take(gathered, 0)

    def to_arviz(
        self,
        *,
        dims: Mapping[str, Sequence[str | None]] | None = None,
        coords: Mapping[str, Any] | None = None,
        log_likelihood: bool | None = None,
        posterior_predictive: bool = False,
        prior: bool = False,
    ) -> Any:
        """The result in the installed ArviZ's own container, with the verdicts in its `checks` group.

        Args:
            dims: Names for a site's dimensions. By default a plate's name is its dimension's.
            coords: Labels for a dimension, `dataset` included.
            log_likelihood: Whether to add it pointwise. By default it is added after `run`, if there is one.
            posterior_predictive: Whether to simulate data from each draw.
            prior: Whether to add the `prior` and `prior_predictive` groups.
        """
        last = self._result()
        if log_likelihood is None:
            log_likelihood = not last.many and self.check and not last.program.structure.no_density
            log_likelihood &= last.is_whole
        checks = {name: values if last.many else values[0] for name, values in last.checks.items()}
        wanted = Wanted(log_likelihood, posterior_predictive, prior)
        with seeded(None if self.seed is None else self.seed + 1):
            return to_arviz(
                last.program, last.parts, self.num_chains, last.many, wanted, {"checks": checks}, dims, coords
            )

    def _run(self, datasets: Sequence[Any], many: bool) -> None:
        first = as_arguments(datasets[0])
        if not self.guide.is_trained:
            self._train(datasets, many)
        answerer = self._answerer(first)
        batches = read(answerer.target, datasets, many)
        with seeded(self.seed), placed(self.guide._device):
            self._last = self._answer(answerer, batches, many)
        failed = np.flatnonzero(self._last.checks["verdict"] == "fail")
        if len(failed):
            warnings.warn(describe_failure(self._last.checks, failed, many), PosteriorWarning, stacklevel=3)

    def _train(self, datasets: Sequence[Any], many: bool) -> None:
        first = as_arguments(datasets[0])
        options: dict[str, Any] = {
            "model_args": first,
            "seed": self.seed,
            "disable_progbar": self.disable_progbar,
        }
        if many:  # a bad data set, or too many, must not cost a training run first
            program = self.guide._read(first)
            batches = read(program, datasets, many)
            if not isinstance(self.guide, ComposedGuide):  # which may leave its local sites out
                drawn = [(len(data), data.layout.of_kind(*UNKNOWN)) for _, data in batches]
                require_memory(drawn, self.num_samples * self.num_chains)
                if not self.fit_options.keys() & {"design", "simulations"}:
                    options["sizes"] = sizes_spanning(program, [data for _, data in batches])
        self.guide.fit(**options | self.fit_options)

    def _answerer(self, arguments: Arguments) -> Answerer:
        program, trained = self.guide._ready(arguments)
        if self._targets is None or self._targets[0] is not program:
            is_own = self.model is None or self.model is self.guide.model
            other = program if is_own else program.retarget(self.model, self.guide._readable(arguments))  # type: ignore[arg-type]
            self._targets = (program, other)
            self._new_mass = None if is_own else new_mass(*self._targets)
        target, mass = self._targets[1], self._new_mass
        if target is not program and (not self.check or target.structure.no_density):
            require_same_beyond(program, target, [*prior_sites(program), *prior_sites(target)])
        if mass:
            warnings.warn(str(mass), stacklevel=4)
        is_composed = isinstance(self.guide, ComposedGuide)
        return (partial(ComposedAnswerer, local_sites=self.local_sites) if is_composed else Answerer)(
            trained,
            program,
            target,
            self.num_samples * self.num_chains,
            self.refine,
            self.check,
            self.solver_steps,
            self.warmup_steps,
            tilt=None if self.tilt is None else Tilt(self.tilt),
            strength=self.guidance_strength if self.guidance == "uncorrected" else None,
            leaves_support=mass is not None and mass.is_impossible,
        )

    def _answer(self, answerer: Answerer, batches: list[Batch], many: bool) -> Run:
        require_memory([(len(data), answerer.returned(data)) for _, data in batches], answerer.num_draws)
        for _, data in batches:
            answerer.require_layout(data)
        count = sum(len(data) for _, data in batches)
        parts, checks, summaries = [], [], []
        with tqdm(total=count, desc="Data sets", disable=self.disable_progbar or not many, delay=0.5) as bar:
            for positions, data in batches:
                values: Values = {}
                step = self._chunk_size(data, answerer)
                starts, seed = range(0, len(data), step), draw_seed()
                tasks = [(chunk_seed(seed, start), data[start : start + step]) for start in starts]
                for start, answers in zip(
                    starts, spread(answerer, tasks, self.n_jobs if many else 1), strict=True
                ):
                    for name, value in answers.values.items():
                        if not start:
                            values[name] = value.new_empty(len(data), *value.shape[1:])
                        values[name][start : start + step] = value
                    checks.append(answers.checks)
                    summaries.append(answers.summaries)
                    bar.update(len(answers.summaries))
                parts.append(Draws(positions, data, values))
        order = torch.cat([positions for positions, _ in batches]).argsort()
        joined = {
            name: np.concatenate([chunk[name] for chunk in checks])[order.numpy()] for name in checks[0]
        }
        return Run(answerer.target, parts, joined, torch.cat(summaries)[order], many)

    def _chunk_size(self, data: Datasets, answerer: Answerer) -> int:
        budget = CHUNK_VALUES if answerer.target.model.device.type == "cpu" else GPU_CHUNK_VALUES
        if answerer.target.evaluation.method == "loop":
            return 1  # a batch would save nothing, and workers need pieces to share
        by_draws = budget // (max(answerer.num_draws, 1000) * (data.layout.size + 1))
        return max(1, min(by_draws, budget // 4 // data.layout.elements))

    def _result(self) -> Run:
        if self._last is None:
            raise RuntimeError("There are no draws yet. Call run or run_many first.")
        return self._last
