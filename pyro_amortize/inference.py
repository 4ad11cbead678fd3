"""`Amortized`, which stands where `MCMC` stood."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import torch
from pyro.infer.mcmc.util import select_samples
from torch import Tensor
from tqdm.auto import tqdm

from pyro_amortize.arguments import Arguments
from pyro_amortize.errors import DataError, PosteriorWarning
from pyro_amortize.guides.guide import Guide
from pyro_amortize.guides.mode import find_mode
from pyro_amortize.guides.tilting import TiltFunction
from pyro_amortize.program.execution import UNKNOWN, Values
from pyro_amortize.program.layout import take
from pyro_amortize.program.program import Program
from pyro_amortize.program.reading import Batch
from pyro_amortize.randomness import seeded
from pyro_amortize.results.groups import Draws, Wanted, to_arviz
from pyro_amortize.results.memory import require_memory
from pyro_amortize.results.padding import gather_datasets
from pyro_amortize.results.statistics import mixing, summary_table
from pyro_amortize.results.verdicts import describe_checks, describe_failure
from pyro_amortize.running import Runner, Settings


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
        guide: A Pyro model, or one of the package's guides. A model is answered at once, and a guide is
            trained for it when that pays. An untrained guide is trained by the first run.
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
        compile: Whether to hand the density and the flow to `torch.compile`. "auto" does so when it pays.
        budget: The estimated CPU seconds that one data set may take before it is given up as failed.
    """

    def __init__(
        self,
        guide: Guide | Callable[..., Any],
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
        compile: bool | str = "auto",
        budget: float | None = None,
    ) -> None:
        self._runner = Runner(guide)  # type: ignore[arg-type]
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
        if compile not in ("auto", True, False):
            raise ValueError(f'compile must be "auto", True or False, not {compile!r}.')
        if budget is not None and not budget > 0:
            raise ValueError(f"budget must be a positive number of seconds, not {budget!r}.")
        self.tilt, self.guidance, self.guidance_strength = tilt, guidance, guidance_strength
        self.local_sites = local_sites
        self.num_samples, self.num_chains, self.warmup_steps = int(num_samples), int(num_chains), warmup_steps
        self.disable_progbar, self.refine, self.check = disable_progbar, refine, check
        self.solver_steps, self.model, self.seed = solver_steps, model, None if seed is None else int(seed)
        self.n_jobs, self.compile, self.budget = n_jobs, compile, budget
        self.fit_options = dict(fit_options or {})
        self._last: Run | None = None
        self._runner.require_usable(self._settings())

    @property
    def guide(self) -> Any:
        """The guide that was given, or the one that has been trained for the model so far, if any."""
        return self._runner.guide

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

    def _settings(self) -> Settings:
        shared = {f.name: getattr(self, f.name) for f in fields(Settings) if f.name in vars(self)}
        return Settings(self.num_samples * self.num_chains, **shared)

    def _run(self, datasets: Sequence[Any], many: bool) -> None:
        answerer, batches = self._runner.read(datasets, many, self._settings())
        with seeded(self.seed):
            self._last = self._answer(answerer, batches, many)
        failed = np.flatnonzero(self._last.checks["verdict"] == "fail")
        if len(failed):
            warnings.warn(describe_failure(self._last.checks, failed, many), PosteriorWarning, stacklevel=3)

    def _answer(self, answerer: Any, batches: list[Batch], many: bool) -> Run:
        require_memory([(len(data), answerer.returned(data)) for _, data in batches], answerer.num_draws)
        count, pieces = sum(len(data) for _, data in batches), []
        with tqdm(total=count, desc="Data sets", disable=self.disable_progbar or not many, delay=0.5) as bar:
            for piece in self._runner.answer(answerer, batches, self.n_jobs if many else 1):
                pieces.append(piece)
                bar.update(len(piece.data))
        order = torch.cat([piece.positions for piece in pieces]).argsort()
        checks = {
            name: np.concatenate([piece.checks[name] for piece in pieces])[order.numpy()]
            for name in pieces[0].checks
        }
        parts = [Draws(piece.positions, piece.data, piece.values) for piece in pieces]
        return Run(answerer.target, parts, checks, torch.cat([p.summaries for p in pieces])[order], many)

    def _result(self) -> Run:
        if self._last is None:
            raise RuntimeError("There are no draws yet. Call run or run_many first.")
        return self._last


def runner_of(amortized: Amortized) -> tuple[Runner, Settings]:
    """What answers an `Amortized`'s data sets, and its options as they now stand."""
    return amortized._runner, amortized._settings()


def collect(amortized: Amortized, answerer: Any, batches: list[Batch]) -> Run:
    """Answer the batches as `run_many` would, and leave the last run as it is."""
    return amortized._answer(answerer, batches, True)


def last_run(amortized: Amortized) -> Run:
    """The outcome of the last `run` or `run_many`."""
    return amortized._result()
