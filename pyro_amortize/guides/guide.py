"""What all guides share."""

from collections.abc import Callable, Mapping
from numbers import Integral
from pathlib import Path
from typing import Any, ClassVar, Self

from torch import Tensor

from pyro_amortize.arguments import Arguments, as_arguments
from pyro_amortize.density.joint import JointDensity
from pyro_amortize.devices import one_torch_thread, placed
from pyro_amortize.errors import UnsupportedModelError
from pyro_amortize.guides.checkpoints import fitting
from pyro_amortize.guides.explanation import explain
from pyro_amortize.guides.learner import Learner, warn_of_change
from pyro_amortize.guides.options import FitOptions
from pyro_amortize.guides.posterior import Posterior
from pyro_amortize.guides.saving import Contents, write_guide
from pyro_amortize.internals import exclusive
from pyro_amortize.program.reading import read
from pyro_amortize.progress import silenced
from pyro_amortize.simulation.designs import Sizes
from pyro_amortize.training import Record


class Guide:
    """An amortized guide: trained once on simulations of the model, it gives a posterior for any data set."""

    _families: ClassVar[dict[str, type["Guide"]]] = {}
    _family: ClassVar[str]  # the name under which a file knows this class, or the one that a user's extends

    def __init_subclass__(cls) -> None:
        if cls.__module__.startswith("pyro_amortize."):
            Guide._families[cls.__name__], cls._family = cls, cls.__name__

    def __init__(self, learner: Learner) -> None:
        self._learner = learner

    @property
    def model(self) -> Callable[..., Any]:
        return self._learner.subject.model

    @property
    def is_trained(self) -> bool:
        return self._learner.trained is not None

    @property
    def history(self) -> list[Record]:
        """One record for each validation, with `stage`, `step`, `seconds`, `loss` and `validation_loss`."""
        return list(self._learner.trained.history) if self._learner.trained else []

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
    ) -> Self:
        """Train as long as it pays. Ctrl-C keeps the best weights; an error leaves the guide as it was.

        Args:
            model_args: An example call of the model, as a tuple or `Arguments`.
            model_kwargs: Its keyword arguments.
            num_simulations: A cap on the simulations, those for validation and scaling included.
            max_seconds: A cap on wall time. The schedule is planned to end inside it.
            max_steps: A cap on the optimiser's steps in each stage. Unlike time, it repeats on any machine.
            sizes: The (least, most) rows to train on, or {plate name: (least, most)}.
            design: A function that draws `Arguments`: covariates, sizes, groupings or hyperparameters.
            simulations: What `Simulator.sample` returned, or a folder from `Simulator.write`.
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
        """
        if not isinstance(rounds, Integral) or rounds < 1:
            raise ValueError(f"rounds must be a positive integer, not {rounds!r}.")
        learner, example = self._learner, as_arguments(model_args, model_kwargs)
        options = FitOptions.capped(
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
        )
        if resume and learner.trained:
            options = options.continuing(learner.options, learner.trained.coverage.lengths)
        with exclusive(), one_torch_thread(), fitting(seed, options.checkpoint), silenced(disable_progbar):
            if not example.args and not example.kwargs:
                if resume and learner.example:
                    example = learner.example
                elif design is not None:
                    with placed(learner.subject.device):
                        example = as_arguments(design())
            learner.fit(example, options, resume)
        return self

    @exclusive()
    def posterior(self, *args: Any, **kwargs: Any) -> Posterior:
        """The raw posterior for one data set, with `sample(n)` and `log_prob(values)`."""
        learner, arguments = self._learner, Arguments(*args, **kwargs)
        program, trained = learner.ready(arguments)
        if changed := learner.changed_sites(
            program.bind(learner.method.readable(learner.subject, arguments))
        ):
            warn_of_change(changed)
            if list(program.survey(program.bind(arguments)).layout.latent) != trained.structure.latent:
                raise UnsupportedModelError(
                    f"The guide draws only {trained.structure.latent}. Train it again."
                )
        ((_, data),) = read(program, [arguments], many=False)
        joint = JointDensity(program, data, compile=False)
        return Posterior(program, data, learner.method.approximation(trained, joint))

    def __call__(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """Act as a Pyro guide, for `Importance`, `Predictive` or an ELBO. It needs the model's data."""
        return self.posterior(*args, **kwargs)()

    def explain(self) -> str:
        """What was found in the model, what was chosen for it, and why."""
        learner, name = self._learner, type(self).__name__
        if learner.trained is None:
            return f"{name}: not trained. The model is read at the first fit or run."
        return explain(learner.method.title(name), learner.program, learner.trained)

    def save(self, path: str | Path) -> None:
        """Write one safetensors file, atomically, for `pa.load`. It holds no pickle.

        It owes nothing to the example's observed values, unless the guide was focused on them or fitted to
        their density, as `explain()` tells. Of covariates it holds ranges and scalings.
        """
        learner = self._learner
        if learner.trained is None:
            raise RuntimeError(
                "The guide is not trained, so there is nothing to save. Call guide.fit(...) first."
            )
        write_guide(
            path, Contents(self._family, learner.method, list(learner.subject.observed), learner.trained)
        )


def learner_of(guide: Guide) -> Learner:
    """The state behind a guide."""
    return guide._learner


def restored(family: str, learner: Learner) -> Guide:
    """A guide of the named class, round a learner that was loaded."""
    if family not in Guide._families:
        raise ValueError(f"The file is damaged: it names the unknown guide {family!r}.")
    guide = object.__new__(Guide._families[family])
    Guide.__init__(guide, learner)
    return guide
