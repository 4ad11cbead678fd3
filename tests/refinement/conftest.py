import math
from types import SimpleNamespace

import pytest
import torch

from pyro_amortize.refinement import Proposal, Target


def log_normal(value, loc, scale):
    scale = torch.as_tensor(scale)
    return -0.5 * ((value - loc) / scale) ** 2 - scale.log() - 0.5 * math.log(2 * math.pi)


def target(log_density, dim, differentiable=True, slow=False):
    """The same density for every data set."""

    def dispersed(rows, count):
        return 3 * torch.randn(len(rows), count, dim)

    return Target(lambda z, rows: log_density(z), differentiable, dispersed, slow)


def normal_target(loc, scale, dim, differentiable=True, slow=False):
    return target(lambda z: log_normal(z, loc, scale).sum(-1), dim, differentiable, slow)


def proposal(loc, scale, dim, density=True):
    def draw_weighted(rows, count):
        z = torch.as_tensor(loc) + scale * torch.randn(len(rows), count, dim)
        return z, log_normal(z, torch.as_tensor(loc), scale).sum(-1)

    return Proposal(lambda rows, count: draw_weighted(rows, count)[0], draw_weighted if density else None)


def assert_right(draws, mean, sd, mean_error=0.15, sd_error=0.15):
    assert ((draws.mean(1) - mean) / sd).abs().max() < mean_error
    assert (draws.std(1) / sd).log().abs().max() < sd_error


@pytest.fixture
def toy():
    """Builders of exact targets and of proposals."""
    return SimpleNamespace(
        log_normal=log_normal,
        target=target,
        normal_target=normal_target,
        proposal=proposal,
        assert_right=assert_right,
        trusted=lambda count: torch.zeros(count, dtype=torch.bool),
        suspect=lambda count: torch.ones(count, dtype=torch.bool),
    )


@pytest.fixture
def float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)
