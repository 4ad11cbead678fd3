import math

import pytest
import torch

from pyro_amortize.samplers.groups import sample_by_groups
from tests import toys
from tests.toys import log_normal


def schools(y, centred):
    """A normal hierarchy in (log tau, effects), with the exact moments of log tau and the evidence."""

    def log_density(z):
        log_tau, local = z[..., :1], z[..., 1:]
        prior_scale, effects = (log_tau.exp(), local) if centred else (1.0, log_tau.exp() * local)
        groups = log_normal(local, 0, prior_scale) + log_normal(y, effects, 1.0)
        return log_normal(log_tau[..., 0], 0, 2.0) + groups.sum(-1)

    grid = torch.linspace(-10, 10, 4001)
    heights = log_normal(grid, 0, 2.0) + log_normal(y, 0, (1 + (2 * grid[:, None]).exp()).sqrt()).sum(1)
    mean = heights.softmax(0) @ grid
    sd = (heights.softmax(0) @ (grid - mean) ** 2).sqrt()
    return log_density, mean, sd, heights.logsumexp(0) + math.log(0.005)


def sample(log_density, start, global_size=1):
    target = toys.target(log_density, len(start), 3, global_size=global_size, group_size=1)
    return sample_by_groups(target, torch.tensor(start) + torch.randn(3, 256, len(start)), 1000)


def two_peaks(x):
    return torch.logaddexp(log_normal(x, -4, 0.3), log_normal(x, 4, 0.3))


@pytest.mark.parametrize(("centred", "spread"), [(True, 1.0), (False, 100.0)], ids=["funnel", "ridge"])
def test_a_funnel_and_a_ridge_pass_with_their_groups_fitted(centred, spread):
    log_density, mean, sd, log_evidence = schools(spread * torch.randn(8), centred)
    result = sample(log_density, 9 * [0])
    assert result.passed.all()
    toys.assert_right(result.draws[..., :1], mean, sd)
    found = result.diagnostics
    assert ((found["log_evidence"] - log_evidence).abs() < 3 * found["log_evidence_se"]).all()


def test_a_group_with_two_modes_does_not_pass_with_one():
    funnel = schools(torch.randn(4), True)[0]
    assert not sample(lambda z: funnel(z[..., :-1]) + two_peaks(z[..., -1]), [0, 0, 0, 0, 0, 4]).passed.any()


def test_two_global_modes_above_a_funnel_are_both_found():
    funnel = schools(torch.randn(4), True)[0]
    result = sample(lambda z: two_peaks(z[..., 0]) + funnel(z[..., 1:]), [4, 0, 0, 0, 0, 0], global_size=2)
    assert result.passed.all()
    assert ((result.draws[..., 0] > 0).float().mean(1) - 0.5).abs().max() < 0.06
