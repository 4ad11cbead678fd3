"""One trial's density, learned once from its simulator and then used in any Pyro model."""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

import torch
from pyro.distributions import TorchDistribution
from torch import Generator, Tensor, nn

from pyro_amortize.configs import decode, encode
from pyro_amortize.errors import UnsupportedModelError
from pyro_amortize.guides.options import FitOptions
from pyro_amortize.io.allocation import DAMAGE, filled, require_sizes
from pyro_amortize.io.files import read_tensors, write_tensors
from pyro_amortize.likelihood.network import LearnedTrials, LikelihoodConfig, LikelihoodNetwork
from pyro_amortize.likelihood.outcomes import OutcomeConfig
from pyro_amortize.program import supports
from pyro_amortize.program.simulated import Simulated
from pyro_amortize.program.stored_model import StoredModel, from_simulations
from pyro_amortize.program.supports import support_of
from pyro_amortize.progress import progress_bar, silenced
from pyro_amortize.randomness import chunk_seed, draw_seed, generator, permutation, seeded
from pyro_amortize.simulation.joint import Tally
from pyro_amortize.training.examples import Examples, cut
from pyro_amortize.training.schedule import Record
from pyro_amortize.training.stages import Stages
from pyro_amortize.workers import spread

MIN_SIMULATIONS, MAX_VALUES, CHUNK = 100, 64, 10_000
STEPS_PER_ROOT_SIMULATION, BATCH = 8, 1024

KIND, VERSION = "learned likelihood", 2

Trials = tuple[Tensor, Tensor]  # parameters (n, inputs), and what the trial returned for them


class LearnedLikelihood:
    """The density of one trial of a simulator. Once fitted, `likelihood(drift, bound)` is a distribution.

    It serves in any Pyro model, under `pa.Amortized` or NUTS. A trial's values are the last dimension.
    Choices, counts, real numbers, and a lower bound at zero or at one of the parameters are found from the
    simulations. Verdicts that rest on it are "unchecked" at best, and fail beyond the trained range.

    >>> likelihood = pa.LearnedLikelihood(trial, {"drift": dist.Normal(0.0, 2.0)}).fit()  # doctest: +SKIP
    >>> pyro.sample("rt", likelihood(drift), obs=rt)  # doctest: +SKIP

    Args:
        trial: `trial(rng, *parameters)`, as for `pa.Simulated`. Or a model from `pa.from_simulations` in
            which each simulation is one trial; it brings its priors.
        priors: A distribution for each parameter, in the order of the arguments. They only decide where the
            density is learned, so let them cover every value that a later model may give one trial.
        batched: Whether `trial` takes whole arrays.
        device: Where to train and evaluate.
        width: Hidden units. By default 32, or more for many parameters.
        components: Of the mixture for each value that is not a choice.

    Attributes:
        history: One record for each validation, as a guide's.
    """

    def __init__(
        self,
        trial: Callable[..., Any],
        priors: Mapping[str, Any] | None = None,
        *,
        batched: bool = False,
        device: torch.device | str | None = None,
        width: int | None = None,
        components: int = 4,
    ) -> None:
        if not callable(trial):
            raise TypeError(f"The trial must be a function trial(rng, *parameters), not {trial!r}.")
        if isinstance(trial, StoredModel):
            priors = trial.priors if priors is None else priors
        if not (
            isinstance(priors, Mapping) and priors and all(hasattr(p, "sample") for p in priors.values())
        ):
            raise TypeError(f"priors must be {{parameter name: distribution}}, not {priors!r}.")
        if components < 1 or (width is not None and width < 1):
            raise ValueError(f"width and components must be positive, not {width} and {components}.")
        self._trial: Callable[..., Any] | None = trial
        self._priors, self._batched, self._device = _in_order(trial, priors), batched, device or "cpu"
        self._width, self._components = width, components
        self._network: LikelihoodNetwork | None = None
        self.history: list[Record] = []

    @property
    def is_trained(self) -> bool:
        return self._network is not None

    def fit(
        self,
        num_simulations: int = 100_000,
        *,
        max_seconds: float | None = None,
        max_steps: int | None = None,
        seed: int | None = None,
        disable_progbar: bool = False,
        n_jobs: int | None = None,
        simulations: Mapping[str, Any] | None = None,
        batch_size: int | None = None,
        learning_rate: float | None = None,
        patience: int | None = None,
    ) -> Self:
        """Simulate one trial at each of `num_simulations` prior draws, and train on them afresh.

        With `simulations`, {name: array} as for `pa.from_simulations`, at most so many of those are used.
        The other arguments are those of `FlowGuide.fit`.
        """
        if self._trial is None:
            raise RuntimeError("A loaded likelihood has no simulator. Make a new LearnedLikelihood to train.")
        options = FitOptions.checked(
            num_simulations,
            max_seconds,
            max_steps,
            n_jobs=n_jobs,
            batch_size=batch_size,
            learning_rate=learning_rate,
            patience=patience,
        )
        stages = Stages(generator(seed, self._device), overrides=options.overrides)
        stored = self._trial if simulations is None else from_simulations(self._priors, simulations)
        with seeded(draw_seed(stages.rng)), silenced(disable_progbar), torch.no_grad():
            is_stored = isinstance(stored, StoredModel)
            chunks = (
                self._read(stages.rng, stored, options) if is_stored else self._simulated(stages.rng, options)
            )
            raw, x, tally = _valid_trials(chunks, options)
            network = LikelihoodNetwork(self._config(raw, x)).to(self._device)
            raw, x = raw.to(self._device), x.reshape(len(x), -1).to(self._device)
            network.initialise(raw, x)
            held = min(len(x) // 10, 10_000)
            examples, held_out = (
                [{"raw": raw[rows], "x": x[rows]}] for rows in (slice(held, None), slice(held))
            )
            size, steps = min(BATCH, len(x) // 10), options.capped(STEPS_PER_ROOT_SIMULATION * len(x) ** 0.5)
            trials = Examples(examples, cut(held_out, 2 * BATCH), lambda _: size, len(x) - held)
            with suppress(KeyboardInterrupt):  # the best weights so far are kept
                stages.run("trials", network, trials, steps, options.budget)
        self._network, self.history = network.requires_grad_(False), stages.history
        tally.warn_of_dropped("the trial")
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> TorchDistribution:
        """The distribution of trials with these parameters, given by position or by name. They broadcast."""
        network = self._trained()
        names = list(network.config.parameters)
        if len(args) > len(names) or kwargs.keys() != set(names[len(args) :]):
            raise TypeError(
                f"The likelihood takes the parameters {names}, but got {len(args)} by position and "
                f"{list(kwargs)} by name."
            )
        return LearnedTrials(network, dict(zip(names, args, strict=False)) | kwargs)

    def save(self, path: str | Path) -> None:
        """Write one safetensors file, atomically. It holds neither the simulator nor any pickle."""
        write_likelihood(path, self._trained(), self.history)

    @classmethod
    def load(cls, path: str | Path, *, device: torch.device | str | None = None) -> Self:
        """Open a file from `save`, as `pa.load(path)` does."""
        likelihood = object.__new__(cls)
        network, likelihood.history = read_likelihood(path)
        likelihood._trial, likelihood._network = None, network.to(device or "cpu")
        return likelihood

    def _trained(self) -> LikelihoodNetwork:
        if self._network is None:
            raise RuntimeError("The likelihood is not trained. Call likelihood.fit(...) first.")
        return self._network

    def _config(self, raw: Tensor, x: Tensor) -> LikelihoodConfig:
        shapes, logged = {}, []
        for name, prior in self._priors.items():
            support = support_of(prior)
            shapes[name], (lower, upper) = [*prior.batch_shape, *prior.event_shape], supports.bounds(support)
            if isinstance(lower, int | float) and lower == 0 and upper is None and not support.is_discrete:
                logged.append(name)
        outcomes = [OutcomeConfig.found(column) for column in x.reshape(len(x), -1).T]
        width = self._width or max(32, 8 * raw.shape[1])
        return LikelihoodConfig(shapes, logged, list(x.shape[1:]), outcomes, width, 2, self._components)

    def _simulated(self, rng: Generator, options: FitOptions) -> Iterator[Trials]:
        total, seed = options.num_simulations or 0, draw_seed(rng)
        chunk = CHUNK if self._batched else CHUNK // 10
        starts = enumerate(range(0, total, chunk))
        tasks = [(chunk_seed(seed, index), min(chunk, total - start)) for index, start in starts]
        return spread(self._chunk, tasks, options.n_jobs)

    def _read(self, rng: Generator, stored: Any, options: FitOptions) -> Iterator[Trials]:
        """Several arrays of data lie side by side, as the parts of a tuple do."""
        rows = permutation(rng, len(stored))[: options.num_simulations].cpu().numpy()
        _require_few(sum(math.prod(array.shape[1:]) for array in stored.data.values()))
        arrays = {name: torch.as_tensor(array[rows]).float() for name, array in stored.simulations.items()}
        raw, x = (
            torch.cat([arrays[n].reshape(len(rows), -1) for n in names], 1)
            for names in (self._priors, stored.data)
        )
        yield raw, arrays[next(iter(stored.data))] if len(stored.data) == 1 else x

    def _chunk(self, rng: Generator, count: int) -> Trials:
        assert self._trial is not None
        draws = [prior.sample((count,)).cpu() for prior in self._priors.values()]
        x = Simulated.each(self._trial, draws, self._batched)
        _require_few(x[0].numel())
        return torch.cat([draw.reshape(count, -1).float() for draw in draws], 1), x.float()


def _require_few(values: int) -> None:
    if values > MAX_VALUES:
        raise UnsupportedModelError(
            f"A trial returns {values:,} values, and the limit is {MAX_VALUES}. Let it simulate one "
            "independent trial, or use pa.Simulated with a guide."
        )


def _valid_trials(chunks: Iterator[Trials], options: FitOptions) -> tuple[Tensor, Tensor, Tally]:
    """All that come in half of the time, without the failures."""
    tally, parts, budget = Tally(), [], options.budget.share(0.5)
    tally.reason = "it returned NaN or inf, or raised a numerical error"
    with progress_bar("Simulating", options.num_simulations, delay=0.5) as bar:
        for raw, x in chunks:
            valid = x.reshape(len(x), -1).isfinite().all(1) & raw.isfinite().all(1)
            tally.attempted, tally.dropped = tally.attempted + len(x), tally.dropped + int((~valid).sum())
            parts += [(raw[valid], x[valid])] if valid.any() else []
            bar.update(len(x))
            if budget.is_late:
                break
    if (count := tally.attempted - tally.dropped) < MIN_SIMULATIONS:
        raise ValueError(
            f"Training needs at least {MIN_SIMULATIONS} valid simulations, and {count} of "
            f"{tally.attempted} were."
        )
    return torch.cat([raw for raw, _ in parts]), torch.cat([x for _, x in parts]), tally


def _in_order(trial: Callable[..., Any], priors: Mapping[str, Any]) -> dict[str, Any]:
    """The priors, which follow the trial's arguments if they are named after them."""
    try:
        names = list(inspect.signature(trial).parameters)[1 : len(priors) + 1]
    except ValueError:  # it is compiled
        names = []
    return {name: priors[name] for name in (names if set(names) == set(priors) else priors)}


def write_likelihood(path: str | Path, network: LikelihoodNetwork, history: list[Record]) -> None:
    metadata = {"network": encode(network.config), "history": [asdict(record) for record in history]}
    write_tensors(path, nn.ModuleDict({"network": network}).state_dict(), metadata, KIND, VERSION)


def read_likelihood(path: str | Path) -> tuple[LikelihoodNetwork, list[Record]]:
    tensors, metadata, _ = read_tensors(path, KIND, VERSION)
    try:
        require_sizes(metadata["network"])
        built: Any = filled(
            lambda: nn.ModuleDict({"network": LikelihoodNetwork(decode(metadata["network"]))}), tensors
        )
        return built.network.eval().requires_grad_(False), [Record(**entry) for entry in metadata["history"]]
    except DAMAGE as error:
        raise ValueError(f"{path} is damaged: its metadata do not fit its tensors ({error}).") from error
