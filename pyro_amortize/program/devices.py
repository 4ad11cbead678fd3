"""Where new tensors are made."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch


def as_device(device: torch.device | str | None) -> torch.device:
    """The device that the user named, or the CPU."""
    device = torch.device(device or "cpu")
    if device.type == "mps":
        raise ValueError(
            "Apple's 'mps' device has no float64, which the fits and their checks need. Leave device= out, "
            "and keep the data and the model's tensors on the CPU."
        )
    return device


def placed(device: torch.device) -> AbstractContextManager[Any]:
    """Make `device` torch's default. That slows every operation a little, so the CPU goes without."""
    return nullcontext() if device.type == "cpu" else device
