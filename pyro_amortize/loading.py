"""Opening a saved guide."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from pyro_amortize.devices import as_device
from pyro_amortize.guides.ensemble.network import as_own
from pyro_amortize.guides.guide import restored
from pyro_amortize.guides.saving import read_guide
from pyro_amortize.io.files import OtherKindError
from pyro_amortize.likelihood.learned import LearnedLikelihood


def load(
    path: str | Path,
    model: Callable[..., Any] | None = None,
    *,
    summary: nn.Module | list[nn.Module | None] | None = None,
    device: torch.device | str | None = None,
) -> Any:
    """Open a file from `guide.save`, or with no `model` one from `LearnedLikelihood.save`.

    The model is traced at the guide's first call. One that lacks the guide's sites is then refused, and any
    other change is warned of.

    >>> guide = pa.load("guide.safetensors", model)  # doctest: +SKIP

    Args:
        path: The file.
        model: The Pyro model that the guide was trained on.
        summary: The user's own summary module, if the guide had one, to load its weights into. For an
            ensemble, a list with each member's module or None.
        device: Where the guide is to run.
    """
    if model is None:
        try:
            return LearnedLikelihood.load(path, device=device)
        except OtherKindError as error:
            raise TypeError(f"{error} A guide needs its model: pa.load(path, model).") from None
    summary = as_own(summary) if isinstance(summary, list) else summary
    device = as_device(device)
    return restored(read_guide(path, summary, device), model, device, summary)
