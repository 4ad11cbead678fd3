import pytest
import torch

from tests.helpers import fitted, line


@pytest.fixture(scope="package")
def guide():
    """One small guide for `line`, which the sampler corrects."""
    x = torch.linspace(-1.5, 1.5, 8)
    return fitted(line, x, x + torch.arange(8.0).sin(), steps=150, sizes=(1, 12))
