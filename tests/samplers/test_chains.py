import math
from dataclasses import replace

import pyro
import pyro.distributions as dist
import pytest
import torch

from pyro_amortize.samplers import kernels
from pyro_amortize.samplers.adaptation import Chains
from pyro_amortize.samplers.chains import run_chains
from pyro_amortize.samplers.integrators import State, leapfrog
from pyro_amortize.samplers.kernels import HMC, Metropolis, Params
from pyro_amortize.samplers.metrics import LowRank
from pyro_amortize.samplers.mixture import StudentMixture
from pyro_amortize.samplers.target import Target
from tests import toys
from tests.density.test_tracing import density_of, normal, observe, pairs, traced
from tests.helpers import RNG
from tests.samplers.test_curvature import random_shears
from tests.toys import log_normal


@pytest.mark.parametrize("kernel", [HMC(), Metropolis()], ids=lambda kernel: kernel.name)
def test_a_kernel_keeps_a_skewed_target_as_it_is(kernel):
    target = Target.of(RNG, toys.target(lambda z: (2 * z - z.exp()).sum(-1), 2))
    start = torch.distributions.Gamma(2.0, 1.0).sample((1, 20_000, 2)).log()
    jumps, metric = StudentMixture.fit(1 + start[:, None]), LowRank.diagonal(start, None, 1.0)
    state, params = (
        kernel.init(start, target),
        Params(metric, torch.full((1, 1), 1.5), torch.tensor([3]), 0, jumps),
    )
    for _ in range(5):
        state, info = kernel.step(state, target, params)
    assert 0.2 < info.acceptance.mean() < 0.95
    assert (state.z != start).float().mean() > 0.95
    shape = torch.tensor(2.0)
    toys.assert_right(state.z, shape.digamma(), shape.polygamma(1).sqrt(), 0.025, 0.025)


def after_steps_in_a_funnel(refinements):
    """From exact draws: the neck's coordinate before and after, and the share that diverged."""
    target = Target.of(
        RNG,
        toys.target(lambda z: log_normal(z[..., 0], 0, 1.0) + log_normal(z[..., 1], 0, z[..., 0].exp()), 2),
    )
    start = torch.randn(1, 20_000, 2)
    start[..., 1] *= start[..., 0].exp()
    state, metric = (
        HMC().init(start, target),
        LowRank.diagonal(torch.tensor([[[-1.0, -1], [1, 1]]]), None, 1.0),
    )
    for _ in range(8):
        state, info = HMC().step(
            state, target, Params(metric, torch.full((1, 1), 0.8), torch.tensor([2]), refinements)
        )
    return start[0, :, 0], state.z[0, :, 0], info.diverged.float().mean()


def test_refined_paths_move_in_the_neck_of_a_funnel_and_keep_its_mass():
    before, after, diverged = after_steps_in_a_funnel(3)
    assert diverged < 0.001 and (after != before)[before < -2.5].float().mean() > 0.9
    assert abs(after.mean()) < 0.025 and abs((after < -2).float().mean() - 0.0228) < 0.004
    before, after, diverged = after_steps_in_a_funnel(0)
    assert diverged > 0.01 and (after != before)[before < -2.5].float().mean() < 0.1


def test_without_the_way_back_refining_would_empty_the_neck(monkeypatch):
    refined = kernels._refined
    monkeypatch.setattr(kernels, "_refined", lambda *own: (refined(*own)[0], torch.ones_like(own[-1])))
    assert after_steps_in_a_funnel(3)[1].mean() > 0.025


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_trajectory_in_machine_code_is_torchs(dtype):
    def model(x, y):
        scale = pyro.sample("scale", dist.Gamma(torch.tensor(2.0, dtype=dtype), 1.0))
        observe(normal("w", len(x)).cumsum(0) * x, y, scale)
        pyro.factor("wall", torch.where(scale < 2.5, 0.0, -math.inf))

    density = traced(density_of(model, pairs(3))).select(torch.tensor([2, 0]))
    z = 0.3 * torch.randn(2, 11, density.dim, dtype=dtype)
    state, draws = (
        State(z, *density.value_and_grad(z)),
        torch.randn(2, 200, density.dim, dtype=dtype).cumsum(2),
    )
    metric = LowRank.diagonal(draws, None, 1.0).updated(RNG, 0.3 * draws, None, 1.0, density.dim)
    shears = random_shears(2, density.dim)
    metric = metric._replace(shears=shears._replace(weights=shears.weights.to(dtype) / 3))
    step_size = torch.linspace(0, 1, 11, dtype=dtype).square().expand(2, -1)
    given = state, torch.randn_like(z), metric, step_size, torch.tensor([3, 6]), 20.0
    found, expected = density.leapfrog(*given), leapfrog(density.value_and_grad, *given)
    is_whole = (expected.spread <= 20) & expected.error.isfinite()
    assert metric.ranks.min() > 4 and 0.2 < is_whole.float().mean() < 1
    assert torch.equal((found.spread <= 20) & found.error.isfinite(), is_whole)
    for own, plain in zip((*found.state, *found[1:]), (*expected.state, *expected[1:]), strict=True):
        torch.testing.assert_close(own[is_whole], plain[is_whole], rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("rank", [60, 16])
def test_a_metric_whitens_a_gaussian_from_draws_that_are_far_too_narrow(rank):
    root = torch.logspace(-2, 2, 60)[:, None] * (torch.eye(60) + 0.3)
    precision = torch.cholesky_inverse(torch.linalg.cholesky((root @ root.T).double())).float()
    z = 0.2 * torch.randn(1, 2000, 60) @ root.T
    metric = LowRank.diagonal(z, -z @ precision, 10.0)
    assert torch.linalg.cond(metric.whiten(root.T[None])) > 10
    metric = metric.updated(RNG, z, -z @ precision, 10.0, rank)
    assert torch.linalg.cond(metric.whiten(root.T[None])) < 2
    u, gradient = torch.randn(2, 1, 5, 60)
    torch.testing.assert_close(metric.whiten(metric.unwhiten(u)), u, atol=0.01, rtol=0)
    products = (metric.unwhiten(u) * gradient).sum(2), (u * metric.whiten_gradient(gradient)).sum(2)
    torch.testing.assert_close(*products, atol=0.01, rtol=1e-3)


@pytest.mark.parametrize("far", [12.0, 40.0, -25.0])
def test_the_draws_of_a_chain_that_arrives_late_are_not_returned(far):
    def log_density(z):
        """A standard normal, with a long and very low slope towards it."""
        return log_normal(z[..., 1:], 0, 1.0).sum(-1) + (-z[..., 0].square() / 2).logaddexp(
            -40 - z[..., 0].abs()
        )

    z = torch.randn(1, 8, 3)
    z[0, 0, 0] = far
    chains = Chains.start(HMC(), Target.of(RNG, toys.target(log_density, 3)), z)
    metric = LowRank.of(torch.ones(1, 1, 3))
    result = run_chains(replace(chains, metric=metric, step_size=torch.ones(1, 1)), 2000)
    assert result.passed.all() and result.draws.abs().max() < 5
