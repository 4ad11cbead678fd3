"""Opening a saved guide."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn

from pyro_amortize.files import read_tensors
from pyro_amortize.guides.composition.guide import ComposedGuide
from pyro_amortize.guides.families import ConsistencyGuide, FlowGuide, FlowMatchingGuide, ScoreGuide
from pyro_amortize.guides.guide import Guide
from pyro_amortize.guides.storage import KIND, VERSION, read_guide

FAMILIES = (FlowGuide, ScoreGuide, FlowMatchingGuide, ConsistencyGuide)


def load(
    path: str | Path,
    model: Callable[..., Any],
    *,
    summary: nn.Module | None = None,
    device: torch.device | str | None = None,
) -> Guide:
    """Open a file from `guide.save`.

    The model is traced at the guide's first call. One with other sites is then refused, and a changed prior
    or likelihood is warned of.

    Args:
        path: The file.
        model: The Pyro model that the guide was trained on.
        summary: The user's own summary module, if the guide had one, to load its weights into.
        device: Where the guide is to run.
    """
    tensors, metadata, _ = read_tensors(path, KIND, VERSION)
    if "compose" in metadata:
        composed = ScoreGuide(model, summary=summary, device=device, compose=str(metadata["compose"]))
        cast(ComposedGuide, composed)._restore_file(path, tensors, metadata)
        return composed
    contents = read_guide(path, summary, torch.device(device or "cpu"))
    family = next((family for family in FAMILIES if family.__name__ == contents.family), None)
    if family is None:
        raise ValueError(f"{path} is damaged: it names the unknown guide {contents.family!r}.")
    guide = family(
        model,
        summary=contents.summary,
        observed=contents.observed,
        gradients=contents.gradients,
        device=device,
    )
    guide._restore(contents)
    return guide
