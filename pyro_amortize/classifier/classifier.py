"""Choosing between models that need only be simulated."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
import torch
from scipy import stats

from pyro_amortize.arguments import Arguments, as_arguments
from pyro_amortize.classifier.models import Candidates
from pyro_amortize.classifier.network import Classification, fit_classifier
from pyro_amortize.classifier.saving import read_classifier, write_classifier
from pyro_amortize.devices import as_device, one_torch_thread, placed
from pyro_amortize.diagnostics.panels import BAND, single_axes
from pyro_amortize.guides.options import FitOptions
from pyro_amortize.internals import exclusive
from pyro_amortize.nn.readers import Readers, SummaryChoice
from pyro_amortize.program.program import Program
from pyro_amortize.program.stored_model import StoredModel
from pyro_amortize.progress import silenced
from pyro_amortize.randomness import draw_seed, generator, seeded
from pyro_amortize.simulation.designs import Sizes

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class ModelClassifier:
    """The posterior probabilities of several models, learned once from their simulations.

    The models are equally likely beforehand, so a ratio of two probabilities is a Bayes factor. No density
    checks them.

    >>> classifier = pa.ModelClassifier({"normal": normal, "heavy": heavy}).fit((y,))  # doctest: +SKIP
    >>> classifier.probabilities(y)  # doctest: +SKIP

    Args:
        models: {name: Pyro model}. They take the same arguments, and observe the same data. Any may come
            from `pa.from_simulations`.
        summary, observed, device: As for `FlowGuide`.
    """

    def __init__(
        self,
        models: Mapping[str, Callable[..., Any]],
        *,
        summary: SummaryChoice = None,
        observed: Sequence[str] | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        if not isinstance(models, Mapping) or not all(map(callable, models.values())):
            raise TypeError(f"models must be {{name: model}}, not {models!r}.")
        if len(models) < 2:
            raise ValueError("A classifier needs two or more models to choose between.")
        self.models, self._readers, self._device = dict(models), Readers.of(summary), as_device(device)
        self._observed = [observed] if isinstance(observed, str) else list(observed or ())
        self._classification: Classification | None = None
        self._candidates: Candidates | None = None  # a loaded classifier reads its models at the first call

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
        seed: int | None = None,
        disable_progbar: bool = False,
        n_jobs: int | None = None,
        batch_size: int | None = None,
        learning_rate: float | None = None,
        patience: int | None = None,
    ) -> Self:
        """Train afresh, with the arguments of `FlowGuide.fit`.

        The models share `num_simulations` equally. By default there are 30,000, or fewer for large data.
        """
        options = FitOptions.checked(
            num_simulations,
            max_seconds,
            max_steps,
            sizes=sizes,
            design=design,
            n_jobs=n_jobs,
            batch_size=batch_size,
            learning_rate=learning_rate,
            patience=patience,
        )
        example, device = as_arguments(model_args, model_kwargs), self._device
        rng = generator(seed, device)
        with (
            exclusive(),
            one_torch_thread(),
            seeded(draw_seed(rng)),
            silenced(disable_progbar),
            placed(device),
        ):
            stored = [model for model in self.models.values() if isinstance(model, StoredModel)]
            if not example.args and not example.kwargs:
                example = as_arguments(design()) if design else stored[0].example if stored else example
            candidates = Candidates.read(self.models, example, self._observed, device)
            self._classification = fit_classifier(rng, candidates, options, self._readers)
            self._candidates = candidates
        return self

    def probabilities(self, *args: Any, **kwargs: Any) -> pd.Series:
        """p(model | data), by name. A `PosteriorWarning` says if training did not cover these data."""
        trained, arguments = self._trained(), Arguments(*args, **kwargs)
        with exclusive(), one_torch_thread(), placed(self._device):
            self._candidates = self._candidates or Candidates(
                {
                    name: Program(model, arguments, structure=trained.structures[name], device=self._device)
                    for name, model in self.models.items()
                }
            )
            found = trained(self._candidates, arguments)
        return pd.Series(found.numpy(), pd.Index(self.models, name="model"), name="probability")

    def confusion_matrix(self) -> pd.DataFrame:
        """For each true model, the share of its held-out simulations in which each model is the likeliest."""
        trained, names = self._trained(), list(self.models)
        counts = np.zeros((len(names), len(names)))
        np.add.at(counts, (trained.truths.numpy(), trained.probabilities.argmax(1).numpy()), 1)
        shares = counts / counts.sum(1, keepdims=True).clip(1)
        return pd.DataFrame(shares, pd.Index(names, name="true"), pd.Index(names, name="chosen"))

    def plot_calibration(self, ax: Axes | None = None, bins: int = 8) -> Axes:
        """How often a model was the true one, against its probability, on held-out simulations.

        The bars are 95% intervals. Those of a calibrated classifier cross the diagonal.
        """
        trained, ax = self._trained(), single_axes(ax)
        ax.plot([0, 1], [0, 1], color=BAND, zorder=0)
        for index, name in enumerate(self.models):
            frame = pd.DataFrame({"p": trained.probabilities[:, index], "hit": trained.truths == index})
            groups = frame.groupby((frame["p"] * bins).astype(int).clip(upper=bins - 1))
            hits, count = groups["hit"].sum(), groups.size()
            ends = stats.beta.interval(0.95, hits + 0.5, count - hits + 0.5)
            bars = np.abs(np.array(ends) - (hits / count).to_numpy())
            ax.errorbar(groups["p"].mean(), hits / count, bars, fmt="o", capsize=2, label=str(name))
        ax.set(xlabel="probability given to the model", ylabel="share in which it was the true model")
        ax.legend(fontsize="small")
        return ax

    def save(self, path: str | Path) -> None:
        """Write one safetensors file, atomically, for `pa.load(path, models)`. It holds no pickle."""
        write_classifier(path, self._trained())

    @classmethod
    def load(
        cls,
        path: str | Path,
        models: Mapping[str, Callable[..., Any]],
        *,
        summary: SummaryChoice = None,
        device: torch.device | str | None = None,
    ) -> Self:
        """Open a file from `save`, as `pa.load(path, models)` does."""
        trained = read_classifier(path, Readers.of(summary).own, as_device(device))
        if models.keys() != trained.structures.keys():
            raise ValueError(
                f"{path} was trained on the models {list(trained.structures)}, not {list(models)}."
            )
        classifier = cls({name: models[name] for name in trained.structures}, summary=summary, device=device)
        classifier._classification = trained
        return classifier

    def _trained(self) -> Classification:
        if self._classification is None:
            raise RuntimeError("The classifier is not trained. Call classifier.fit(...) first.")
        return self._classification
