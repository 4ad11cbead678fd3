import math
from dataclasses import replace

import pytest
import torch

from pyro_amortize.refinement import explore, refine


def schools(toy, y, centred):
    """A normal hierarchy in (log tau, effects), with the exact moments of log tau and the evidence."""

    def log_density(z):
        log_tau, local = z[..., :1], z[..., 1:]
        prior_scale, effects = (log_tau.exp(), local) if centred else (1.0, log_tau.exp() * local)
        groups = toy.log_normal(local, 0, prior_scale) + toy.log_normal(y, effects, 1.0)
        return toy.log_normal(log_tau[..., 0], 0, 2.0) + groups.sum(-1)

    grid = torch.linspace(-10, 10, 4001)
    marginal = toy.log_normal(y, 0, (1 + (2 * grid[:, None]).exp()).sqrt()).sum(1)
    heights = toy.log_normal(grid, 0, 2.0) + marginal
    mean = heights.softmax(0) @ grid
    sd = (heights.softmax(0) @ (grid - mean) ** 2).sqrt()
    target = replace(toy.target(log_density, 1 + len(y)), global_size=1, group_size=1)
    return target, mean, sd, heights.logsumexp(0) + math.log(0.005)


@pytest.mark.parametrize(("centred", "spread"), [(True, 1.0), (False, 100.0)], ids=["funnel", "ridge"])
def test_a_hierarchy_that_defeats_hmc_passes_with_its_groups_fitted(toy, centred, spread):
    target, mean, sd, log_evidence = schools(toy, spread * torch.randn(8), centred)
    result = refine(target, toy.proposal(0, 1.0, 9), toy.suspect(3), 1000)
    assert result.passed.all()
    assert set(result.method) == {"importance"}
    toy.assert_right(result.draws[..., :1], mean, sd)
    figures = result.figures
    assert ((figures["log_evidence"] - log_evidence).abs() < 3 * figures["log_evidence_se"]).all()


def test_a_group_with_two_modes_does_not_pass_with_one(toy):
    funnel = schools(toy, torch.randn(4), True)[0]

    def log_density(z):
        last = torch.logaddexp(toy.log_normal(z[..., -1], -4, 0.3), toy.log_normal(z[..., -1], 4, 0.3))
        return funnel.log_density(z[..., :-1], None) + last

    target = replace(toy.target(log_density, 6), global_size=1, group_size=1, seconds=lambda points: 0.1)
    result = refine(target, toy.proposal([0, 0, 0, 0, 0, 4], 1.0, 6), toy.suspect(3), 1000)
    right = ((result.draws[..., -1] > 0).float().mean(1) - 0.5).abs() < 0.1
    assert (right | ~result.passed).all()


def test_two_global_modes_above_a_funnel_are_both_found(toy):
    funnel = schools(toy, torch.randn(4), True)[0]

    def log_density(z):
        first = torch.logaddexp(toy.log_normal(z[..., 0], -4, 0.3), toy.log_normal(z[..., 0], 4, 0.3))
        return first + funnel.log_density(z[..., 1:], None)

    target = replace(toy.target(log_density, 6), global_size=2, group_size=1)
    result = refine(target, toy.proposal([4, 0, 0, 0, 0, 0], 0.5, 6), toy.suspect(2), 1000)
    assert result.passed.all()
    assert ((result.draws[..., 0] > 0).float().mean(1) - 0.5).abs().max() < 0.06


def test_a_hopeless_posterior_stops_within_its_allowance(toy):
    calls = []

    def log_density(z):
        calls.append(1)
        return toy.log_normal(z[..., 0], 0, 3.0) + toy.log_normal(z[..., 1:], 0, z[..., :1].exp()).sum(-1)

    target = replace(toy.target(log_density, 9), seconds=lambda points: 0.01)
    assert not refine(target, toy.proposal(0, 1.0, 9), toy.suspect(1), 1000).passed.any()
    assert 0.01 * len(calls) < 20


def test_explore_finds_a_second_mode(toy):
    target = toy.target(lambda z: torch.logaddexp(*(toy.log_normal(z, c, 0.3).sum(-1) for c in (-4, 4))), 3)
    result = explore(target, torch.full((2, 3), 4.0), 1000)
    assert result.passed.all()
    assert ((result.draws[..., 0] > 0).float().mean(1) - 0.5).abs().max() < 0.06


def test_a_neck_that_floats_cannot_resolve_is_no_mode(toy):
    y = torch.randn(8)

    def log_density(z):
        top = toy.log_normal(z[..., 0], 0, 1.0) + z[..., 1] - (2 * z[..., 1]).exp().log1p()
        effects = torch.distributions.Normal(z[..., :1], z[..., 1:2].exp(), validate_args=False)
        return top + (effects.log_prob(z[..., 2:]) + toy.log_normal(y, z[..., 2:], 2.0)).sum(-1)

    target = replace(toy.target(log_density, 10), seconds=lambda points: 0.1)
    result = refine(target, toy.proposal(0, 1.0, 10), toy.suspect(4), 1000)
    log_tau = result.draws[..., 1]
    assert (log_tau.median(1).values > -5).all()
    assert ((log_tau.std(1) > 0.95) | ~result.passed).all()
