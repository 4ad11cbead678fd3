"""Opening a saved guide."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from pyro_amortize.classifier.classifier import ModelClassifier
from pyro_amortize.devices import as_device
from pyro_amortize.guides.ensemble.network import as_own
from pyro_amortize.guides.guide import restored
from pyro_amortize.guides.saving import read_guide
from pyro_amortize.io.files import OtherKindError
from pyro_amortize.likelihood.learned import LearnedLikelihood
from pyro_amortize.nn.readers import Readers, SummaryChoice


def load(
    path: str | Path,
    model: Callable[..., Any] | Mapping[str, Callable[..., Any]] | None = None,
    *,
    summary: SummaryChoice | list[SummaryChoice] = None,
    device: torch.device | str | None = None,
) -> Any:
    """Open a file from the `save` of a guide, a `ModelClassifier` or, with no `model`, a `LearnedLikelihood`.

    The model is traced at the guide's first call. One that lacks the guide's sites is then refused, and any
    other change is warned of.

    >>> guide = pa.load("guide.safetensors", model)  # doctest: +SKIP

    Args:
        path: The file.
        model: The Pyro model that the guide was trained on, or a classifier's {name: model}.
        summary: The user's own summary module, if the guide had one, to load its weights into. For an
            ensemble, a list with each member's module or None.
        device: Where the guide is to run.
    """
    if model is None:
        try:
            return LearnedLikelihood.load(path, device=device)
        except OtherKindError as error:
            raise TypeError(f"{error} A guide needs its model: pa.load(path, model).") from None
    if isinstance(model, Mapping):
        return ModelClassifier.load(path, model, summary=summary, device=device)  # type: ignore[arg-type]
    own = (
        as_own([Readers.of(each).own for each in summary])
        if isinstance(summary, list)
        else Readers.of(summary).own
    )
    device = as_device(device)
    return restored(read_guide(path, own, device), model, device, own)
