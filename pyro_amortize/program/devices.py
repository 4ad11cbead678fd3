"""Where new tensors are made."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch


def placed(device: torch.device) -> AbstractContextManager[Any]:
    """Make `device` torch's default. That slows every operation a little, so the CPU goes without."""
    return nullcontext() if device.type == "cpu" else device
