"""What all guides share."""

import copy
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor, nn

from pyro_amortize.arguments import Arguments, Copier, as_arguments
from pyro_amortize.density.joint import JointDensity
from pyro_amortize.devices import as_device, one_torch_thread, placed
from pyro_amortize.errors import UnsupportedModelError
from pyro_amortize.guides.amortizer import FitReport, Trained
from pyro_amortize.guides.checkpoints import fitting
from pyro_amortize.guides.explanation import explain
from pyro_amortize.guides.kind import GuideConfig
from pyro_amortize.guides.options import FitOptions
from pyro_amortize.guides.posterior import Posterior
from pyro_amortize.guides.reader import warn_of_change
from pyro_amortize.guides.saving import SavedGuide, write_guide
from pyro_amortize.internals import exclusive
from pyro_amortize.program.execution import Values
from pyro_amortize.program.fingerprint import Fingerprint
from pyro_amortize.program.program import Program
from pyro_amortize.program.reading import read
from pyro_amortize.program.simulated import counting_simulations
from pyro_amortize.program.stored_model import StoredModel
from pyro_amortize.progress import silenced
from pyro_amortize.randomness import draw_seed
from pyro_amortize.simulation.designs import Sizes
from pyro_amortize.training.schedule import Record

SCARCE = 1500  # simulations, of which those for a full fingerprint would be over a tenth


class _Unfinished(NamedTuple):
    """The simulations of a fit that did not end, with the seed and the model that made them."""

    seed: int
    fingerprint: Fingerprint
    kept: dict[int, Values]


class LastFit(NamedTuple):
    """The example and the options of a guide's last fit in this process."""

    example: Arguments
    options: FitOptions


class Guide:
    """An amortized guide: trained once on simulations of the model, it gives a posterior for any data set."""

    _families: ClassVar[dict[str, type["Guide"]]] = {}
    _family: ClassVar[str]  # the name under which a file knows this class, or the one that a user's extends

    def __init_subclass__(cls) -> None:
        if cls.__module__.startswith("pyro_amortize."):
            Guide._families[cls.__name__], cls._family = cls, cls.__name__

    def __init__(
        self,
        model: Callable[..., Any],
        config: GuideConfig,
        observed: Sequence[str] | None = None,
        device: torch.device | str | None = None,
        own: nn.Module | None = None,
    ) -> None:
        if not callable(model):
            raise TypeError(f"The model must be callable, not {type(model).__name__}.")
        names = [observed] if isinstance(observed, str) else list(observed or ())
        self.config, self.reader, self.own = config, config.reader(model, names, as_device(device)), own
        self.trained: Trained[Any] | None = None
        self.last_fit: LastFit | None = None
        self._unfinished: _Unfinished | None = None

    @property
    def model(self) -> Callable[..., Any]:
        """The Pyro model."""
        return self.reader.model

    @property
    def is_trained(self) -> bool:
        """Whether it has been fitted or loaded."""
        return self.trained is not None

    @property
    def history(self) -> list[Record]:
        """One record for each validation, with `stage`, `step`, `seconds`, `loss` and `validation_loss`."""
        return list(self.trained.history) if self.trained else []

    def fit(
        self,
        model_args: tuple[Any, ...] | Arguments = (),
        model_kwargs: Mapping[str, Any] | None = None,
        *,
        num_simulations: int | None = None,
        max_seconds: float | None = None,
        max_steps: int | None = None,
        sizes: Sizes | None = None,
        design: Callable[[], Any] | None = None,
        simulations: Any = None,
        focus: Any = "auto",
        rounds: int = 1,
        resume: bool = False,
        seed: int | None = None,
        disable_progbar: bool = False,
        n_jobs: int | None = None,
        checkpoint: str | Path | None = None,
        batch_size: int | None = None,
        learning_rate: float | None = None,
        patience: int | None = None,
        contamination: float = 0.0,
    ) -> Self:
        """Train the guide on simulations. Ctrl-C keeps the best weights; an error leaves the guide as it was.

        >>> guide = pa.FlowGuide(model).fit((x, y), sizes=(10, 200))  # doctest: +SKIP

        Args:
            model_args: An example call of the model, as a tuple or `Arguments`.
            model_kwargs: Its keyword arguments.
            num_simulations: A cap on the simulations, those for validation and scaling included.
            max_seconds: A cap on wall time. The schedule is planned to end inside it.
            max_steps: A cap on the optimiser's steps in each stage. Unlike time, it is repeatable.
            sizes: The (least, most) rows to train on, or {plate name: (least, most)}.
            design: A function that draws `Arguments`: covariates, sizes, groupings or hyperparameters.
            simulations: {site: array}, as from `Simulator.sample`, or a folder from `Simulator.write`. A
                model from `pa.from_simulations` brings its own, and needs no example.
            focus: "auto" trains near the example's posterior where the prior is of no use; False never does.
                A proposal takes the prior's place: {site: distribution}, or another guide's `posterior`.
            rounds: Spend `num_simulations` in so many rounds, each on the prior truncated round the example's
                posterior so far. The guide then serves only data like the example.
            resume: Go on from the present weights, also after `pa.load`, and do not start afresh. The
                example, `sizes`, `design` and `focus` default to those of the last fit in this process.
            seed: Makes training repeatable, and leaves the global random state alone.
            disable_progbar: Hides the progress bar.
            n_jobs: Workers, as in joblib, for a model that runs in a loop.
            checkpoint: A folder that training keeps its state in. The same call resumes from it.
            batch_size: Simulations in each step. By default 256, or fewer for large data.
            learning_rate: The peak of the schedule. By default each estimator has its own.
            patience: End a stage after so many validations with no improvement.
            contamination: The share of wild rows that the guide learns to stand. It is for models with no
                density, since a density corrects the draws to the model as it is written.
        """
        if not isinstance(rounds, Integral) or rounds < 1:
            raise ValueError(f"rounds must be a positive integer, not {rounds!r}.")
        example, device = as_arguments(model_args, model_kwargs), self.reader.device
        if isinstance(self.model, StoredModel):
            simulations = self.model.simulations if simulations is None else simulations
            example = example if example.args or example.kwargs else self.model.example
        options = FitOptions.checked(
            num_simulations,
            max_seconds,
            max_steps,
            sizes=sizes,
            design=design,
            simulations=simulations,
            focus=focus,
            n_jobs=n_jobs,
            checkpoint=None if checkpoint is None else Path(checkpoint),
            rounds=int(rounds),
            batch_size=batch_size,
            learning_rate=learning_rate,
            patience=patience,
            contamination=contamination,
        )
        earlier, last = (self.trained, self.last_fit) if resume else (None, None)
        if earlier:
            options = options.continuing(last.options if last else None, earlier.coverage.lengths)
        if seed is None and checkpoint is None:
            seed = self._unfinished.seed if self._unfinished else draw_seed(torch.default_generator)
        with (
            exclusive(),
            one_torch_thread(),
            fitting(seed, options.checkpoint, device) as rng,
            silenced(disable_progbar),
            placed(device),
            _restored_on_error(self.own),
        ):
            if not example.args and not example.kwargs:
                example = last.example if last else as_arguments(design()) if design else example
            with counting_simulations() as extra:
                program = self.reader.resumable(earlier, example) if earlier else self.reader.read(example)
                for_simulator = self._with_simulator(program, options, seed)
            trained = self.config.fit(rng, program, example, for_simulator, self.own, earlier)
        trained.report.extra_simulations, self._unfinished = extra(), None
        self._adopt(program, trained, LastFit(Copier()(example), replace(options, simulations=None)))
        _warn_of(trained.report)
        return self

    @exclusive()
    def posterior(self, *args: Any, **kwargs: Any) -> Posterior:
        """The raw posterior for one data set, given as the model's arguments.

        >>> draws = guide.posterior(x, y).sample(1000)  # doctest: +SKIP
        """
        if (trained := self.trained) is None:
            raise RuntimeError(
                "The guide is not trained. Call guide.fit(...), or run it through pa.Amortized."
            )
        arguments = Arguments(*args, **kwargs)
        program = self.reader.as_trained(trained, arguments)
        if changed := self.reader.changed_sites(trained, arguments):
            warn_of_change(changed)
            if list(program.survey(program.bind(arguments)).layout.latent) != trained.structure.latent:
                raise UnsupportedModelError(
                    f"The guide draws only {trained.structure.latent}. Train it again."
                )
        ((_, data),) = read(program, [arguments], many=False)
        return Posterior(
            program, data, trained.amortizer.approximation(JointDensity(program, data, compile=False))
        )

    def __call__(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """Act as a Pyro guide, for `Importance`, `Predictive` or an ELBO. It needs the model's data."""
        return self.posterior(*args, **kwargs)()

    def explain(self) -> str:
        """What was found in the model, what was chosen for it, and why."""
        name = type(self).__name__
        if self.trained is None:
            return f"{name}: not trained. The model is read at the first fit or run."
        return explain(self.config.title(name), self.reader.program, self.trained)

    def save(self, path: str | Path) -> None:
        """Write one safetensors file, atomically, for `pa.load`. It holds no pickle.

        It owes nothing to the example's observed values, unless the guide was focused on them or fitted to
        their density, as `explain()` tells. Of covariates it holds ranges and scalings.
        """
        if self.trained is None:
            raise RuntimeError(
                "The guide is not trained, so there is nothing to save. Call guide.fit(...) first."
            )
        write_guide(path, SavedGuide(self._family, self.config, list(self.reader.observed), self.trained))

    def _with_simulator(self, program: Program, options: FitOptions, seed: int | None) -> FitOptions:
        """With its fingerprint, and with the output of an interrupted fit if the model is still the same."""
        if not program.structure.no_density:
            return options
        is_scarce = options.simulations is not None or (options.num_simulations or math.inf) < SCARCE
        fingerprint, last = Fingerprint.of(program, is_brief=is_scarce), self._unfinished
        if program.simulation.is_vectorised or seed is None:
            return replace(options, fingerprint=fingerprint)
        is_same = last is not None and not last.fingerprint.changed_sites(program)
        self._unfinished = _Unfinished(seed, fingerprint, last.kept if last and is_same else {})
        return replace(options, fingerprint=fingerprint, kept=self._unfinished.kept)

    def _adopt(self, program: Program, trained: Trained[Any], last_fit: LastFit) -> None:
        self.reader.program, self.trained, self.last_fit = program, trained, last_fit


def restored(
    saved: SavedGuide, model: Callable[..., Any], device: torch.device, own: nn.Module | None
) -> Guide:
    """A guide of the class that its file names."""
    if saved.family not in Guide._families:
        raise ValueError(f"The file is damaged: it names the unknown guide {saved.family!r}.")
    guide = object.__new__(Guide._families[saved.family])
    Guide.__init__(guide, model, saved.config, saved.observed, device, own)
    guide.trained = saved.trained
    return guide


@contextmanager
def _restored_on_error(module: nn.Module | None) -> Iterator[None]:
    module = module or nn.Identity()
    before = copy.deepcopy(module.state_dict())
    try:
        yield
    except BaseException:
        module.load_state_dict(before)
        raise


def _warn_of(report: FitReport) -> None:
    if report.dropped >= 0.01:
        warnings.warn(
            f"Dropped {report.dropped:.1%} of the simulations: {report.dropped_because}.", stacklevel=3
        )
    if report.mismatch:
        warnings.warn(
            f"The guide answers for another model: {report.mismatch}. Unless a density corrects its draws, "
            "its data sets will fail. Give the model the priors and the likelihood of the simulations.",
            stacklevel=3,
        )
    if report.overconfidence and report.efficiency is None:
        warnings.warn(
            f"The guide is overconfident: {report.overconfidence}. Unless a density corrects its draws, its "
            "data sets will fail. Train on more simulations, or for longer.",
            stacklevel=3,
        )
    if report.ended_early:
        warnings.warn(
            f"Training ended early, since the guide would not beat pa.Amortized(model): "
            f"{report.ended_early}. Checked draws will come from chains. To train a network all the same, "
            "give max_steps=.",
            stacklevel=3,
        )
    elif not report.is_useful and not report.interrupted:
        warnings.warn(
            f"The guide is of little use: on held-out simulations its importance efficiency is "
            f"{report.efficiency:.1%}, and it misses the true values in {report.missed:.0%}. Checked draws "
            "will come from chains. Train longer with resume=True, or use pa.Amortized(model).",
            stacklevel=3,
        )
