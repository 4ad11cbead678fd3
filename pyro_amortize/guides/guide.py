"""What all guides share."""

import copy
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from pyro_amortize.arguments import Arguments, as_arguments
from pyro_amortize.estimators import EstimatorOptions
from pyro_amortize.guides.conditioned import Conditioned
from pyro_amortize.guides.curriculum import Request
from pyro_amortize.guides.effort import Clock
from pyro_amortize.guides.explanation import explain
from pyro_amortize.guides.fitting import Fitting, Trained
from pyro_amortize.guides.posterior import Posterior
from pyro_amortize.guides.seeds import agreed_seed
from pyro_amortize.guides.storage import Contents, SavedModel, write_guide
from pyro_amortize.guides.truncation import truncated
from pyro_amortize.program.devices import placed
from pyro_amortize.program.program import Program
from pyro_amortize.program.reading import check_values, read
from pyro_amortize.randomness import seeded
from pyro_amortize.simulation.designs import Sizes
from pyro_amortize.summaries import Summary
from pyro_amortize.training import Record


class Guide:
    """An amortized guide: trained once on simulations of the model, it gives a posterior for any data set."""

    def __init__(
        self,
        model: Callable[..., Any],
        options: EstimatorOptions,
        summary: Summary | nn.Module | None,
        observed: Sequence[str] | None,
        gradients: bool | str,
        device: torch.device | str | None,
    ) -> None:
        if not callable(model):
            raise TypeError(f"The model must be callable, not {type(model).__name__}.")
        if not (summary is None or isinstance(summary, Summary | nn.Module)):
            raise TypeError(f"summary must be a network from pa.summaries or an nn.Module, not {summary!r}.")
        if not isinstance(gradients, bool) and gradients != "auto":
            raise ValueError(f"gradients must be True, False or 'auto', not {gradients!r}.")
        self.model = model
        self._options, self._summary, self._gradients = options, summary, gradients
        self._observed = [observed] if isinstance(observed, str) else list(observed or ())
        self._device = torch.device(device or "cpu")
        self._program: Program | None = None
        self._trained: Trained | None = None
        self._request: Request | None = None
        self._example: Arguments | None = None
        self._saved_model: SavedModel | None = None

    @property
    def is_trained(self) -> bool:
        return self._trained is not None

    @property
    def history(self) -> list[Record]:
        """One record for each validation, with `stage`, `step`, `seconds`, `loss` and `validation_loss`."""
        return list(self._trained.history) if self._trained else []

    def fit(
        self,
        model_args: tuple[Any, ...] | Arguments = (),
        model_kwargs: Mapping[str, Any] | None = None,
        *,
        num_simulations: int | None = None,
        max_seconds: float | None = None,
        sizes: Sizes | None = None,
        design: Callable[[], Any] | None = None,
        simulations: Any = None,
        focus: Any = "auto",
        seed: int | None = None,
        disable_progbar: bool = False,
        n_jobs: int | None = None,
        checkpoint: str | Path | None = None,
    ) -> Self:
        """Train the guide afresh. Ctrl-C keeps the best weights so far; an error leaves the guide as it was.

        Args:
            model_args: An example call of the model, as a tuple or `Arguments`.
            model_kwargs: Its keyword arguments.
            num_simulations: A cap on the simulations, those for validation and scaling included.
            max_seconds: A cap on wall time. The schedule is planned to end inside it.
            sizes: The (least, most) rows to train on, or {plate name: (least, most)}.
            design: A function that draws `Arguments`: covariates, sizes, groupings or hyperparameters.
            simulations: What `Simulator.sample` returned, or a folder from `Simulator.write`.
            focus: "auto" trains near the example's posterior where the prior is of no use; False never does.
                A proposal takes the prior's place: {site: distribution}, or another guide's `posterior`.
            seed: Makes training repeatable, and leaves the global random state alone.
            disable_progbar: Hides the progress bar.
            n_jobs: Workers, as in joblib, for a model that runs in a loop.
            checkpoint: A folder that training keeps its state in. The same call resumes from it.
        """
        for name, cap in (("num_simulations", num_simulations), ("max_seconds", max_seconds)):
            if cap is not None and not cap > 0:
                raise ValueError(f"{name} must be positive, not {cap!r}.")
        budget = None if num_simulations is None else int(num_simulations)
        folder = None if checkpoint is None else Path(checkpoint)
        clock = Clock(max_seconds)
        request = Request(
            clock, budget, sizes, design, simulations, focus, not disable_progbar, n_jobs, folder
        )
        with seeded(agreed_seed(seed, folder)), placed(self._device):
            example = as_arguments(model_args, model_kwargs)
            if design is not None and not example.args and not example.kwargs:
                example = as_arguments(design())
            program, trained = self._fit(example, request)
        self._program, self._trained, self._request, self._example = program, trained, request, example
        self._saved_model = None
        return self

    def _readable(self, arguments: Arguments) -> Arguments:
        """The call that experiments on the model are made with."""
        return arguments

    def _read(self, example: Arguments) -> Program:
        return Program(self.model, example, self._observed, device=self._device)

    def _fit(self, example: Arguments, request: Request) -> tuple[Program, Trained]:
        program = self._read(example)
        if program.has_data:
            check_values(program, program.example)
        return program, self._train(program, request)

    def _train(self, program: Program, request: Request) -> Trained:
        own = self._summary if isinstance(self._summary, nn.Module) else None
        before = copy.deepcopy(own.state_dict()) if own is not None else {}
        trainable = [p for p in own.parameters() if p.requires_grad] if own is not None else []

        def fit(request: Request) -> Trained:
            return Fitting(program, request, self._options, self._summary, self._gradients).run()

        try:
            return fit(truncated(program, request, fit))
        except BaseException:
            if own is not None:
                own.load_state_dict(before)
            raise
        finally:
            for parameter in trainable:
                parameter.requires_grad_()

    def posterior(self, *args: Any, **kwargs: Any) -> Posterior:
        """The raw posterior for one data set, with `sample(n)` and `log_prob(values)`."""
        arguments = Arguments(*args, **kwargs)
        program, trained = self._ready(arguments)
        ((_, data),) = read(program, [arguments], many=False)
        return Posterior(Conditioned(trained.network, program, data))

    def __call__(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """Act as a Pyro guide, for `Importance`, `Predictive` or an ELBO. It needs the model's data."""
        return self.posterior(*args, **kwargs)()

    def explain(self) -> str:
        """What was found in the model, what was chosen for it, and why."""
        if self._trained is None:
            return f"{type(self).__name__}: not trained. The model is read at the first fit or run."
        return explain(type(self).__name__, self._program, self._trained)

    def save(self, path: str | Path) -> None:
        """Write one safetensors file, atomically, for `pa.load`. It holds no pickle and none of your data."""
        if self._trained is None:
            raise RuntimeError(
                "The guide is not trained, so there is nothing to save. Call guide.fit(...) first."
            )
        model = self._saved_model or SavedModel.of(self._program)  # type: ignore[arg-type]
        family = next(c.__name__ for c in type(self).__mro__ if c.__module__.startswith("pyro_amortize."))
        settings = (self._options, self._summary, self._observed, self._gradients)
        write_guide(path, Contents(family, *settings, model, self._trained))

    def _restore(self, contents: Contents) -> None:
        self._options, self._saved_model, self._trained = contents.options, contents.model, contents.trained

    def _ready(self, arguments: Arguments) -> tuple[Program, Trained]:
        """The model as it was read, and the trained networks."""
        if self._program is None and self._saved_model is not None and self._trained is not None:
            self._program, changed = self._saved_model.trace(
                self.model, self._readable(arguments), self._device
            )
            self._trained.findings.changed = changed
            if changed:
                warnings.warn(
                    f"The model has changed since the guide was saved: the densities at {changed} differ. "
                    "Refined draws follow the model as it is now; the guide's own do not. Train it again.",
                    stacklevel=4,
                )
        if self._trained is None or self._program is None:
            raise RuntimeError(
                "The guide is not trained. Call guide.fit(...), or run it through pa.Amortized."
            )
        return self._program, self._trained
