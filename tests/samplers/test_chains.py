import pytest
import torch

from pyro_amortize.samplers.chains import run_chains
from pyro_amortize.samplers.kernels import HMC, Metropolis, Params
from pyro_amortize.samplers.metrics import diagonal_metric
from tests import toys
from tests.toys import log_normal


@pytest.mark.parametrize("kernel", [HMC(), Metropolis()], ids=lambda kernel: kernel.name)
def test_a_kernel_keeps_a_skewed_target_as_it_is(kernel):
    target = toys.target(lambda z: (2 * z - z.exp()).sum(-1), 2)
    start = torch.distributions.Gamma(2.0, 1.0).sample((1, 20_000, 2)).log()
    state, params = kernel.init(start, target), Params(diagonal_metric(start, None, 1.0), torch.ones(1, 1), 3)
    for _ in range(5):
        state, info = kernel.step(state, target, params)
    assert 0.2 < info.acceptance.mean() < 0.95
    assert (state.z != start).float().mean() > 0.95
    shape = torch.tensor(2.0)
    toys.assert_right(state.z, shape.digamma(), shape.polygamma(1).sqrt(), 0.025, 0.025)


@pytest.mark.parametrize("max_dense", [256, 0], ids=["dense", "low rank"])
def test_a_metric_whitens_a_gaussian_from_draws_that_are_far_too_narrow(max_dense):
    root = torch.logspace(-2, 2, 60)[:, None] * (torch.eye(60) + 0.3)
    precision = torch.cholesky_inverse(torch.linalg.cholesky((root @ root.T).double())).float()
    z = 0.2 * torch.randn(1, 2000, 60) @ root.T
    metric = diagonal_metric(z, -z @ precision, 10.0, max_dense)
    assert torch.linalg.cond(metric.whiten(root.T[None])) > 10
    metric = metric.updated(z, -z @ precision, 10.0)
    assert torch.linalg.cond(metric.whiten(root.T[None])) < 2
    u, gradient = torch.randn(2, 1, 5, 60)
    torch.testing.assert_close(metric.whiten(metric.unwhiten(u)), u, atol=0.01, rtol=0)
    products = (metric.unwhiten(u) * gradient).sum(2), (u * metric.whiten_gradient(gradient)).sum(2)
    torch.testing.assert_close(*products, atol=0.01, rtol=1e-3)


def test_divergences_get_shorter_steps_within_the_budget():
    def funnel(z):
        return log_normal(z[..., 0], 0, 1.0) + log_normal(z[..., 1], 0, (0.6 * z[..., 0]).exp())

    target, starts = toys.target(funnel, 2), torch.randn(1, 8, 16, 2)
    poor = run_chains(HMC(), target, starts, 1000, None, 0.1)
    assert "budget" in poor.reason[0]
    assert 0 < poor.diverging.sum() <= poor.diagnostics["divergences"]
    rich = run_chains(HMC(), target, starts, 2000, None, 60.0)
    assert rich.passed.all()
    toys.assert_right(rich.draws[..., :1], 0, 1, 0.1, 0.08)
