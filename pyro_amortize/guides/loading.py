"""Opening a saved guide."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from pyro_amortize.guides.families import ConsistencyGuide, FlowGuide, FlowMatchingGuide, ScoreGuide
from pyro_amortize.guides.guide import Guide
from pyro_amortize.guides.storage import read_guide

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
    or
    likelihood is warned of.

    Args:
        path: The file.
        model: The Pyro model that the guide was trained on.
        summary: The user's own summary module, if the guide had one, to load its weights into.
        device: Where the guide is to run.
    """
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
