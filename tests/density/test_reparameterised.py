"""Partly centred coordinates are an exact change of variables."""

import pyro
import pyro.distributions as dist
import pytest
import torch

from tests.density.test_tracing import assert_same, density_of, kernel_of, normal, observe, pairs, regression


def scale():
    return pyro.sample("scale", dist.LogNormal(0.0, 1.0))


def funnel(x, y):
    prior = dist.Normal(normal("mean"), scale())
    with pyro.plate("groups", len(y)):
        pyro.sample("y", dist.Normal(pyro.sample("own", prior) + x, 1.0), obs=y)


def nested_scales(x, y):
    local = pyro.sample("local", dist.HalfCauchy(scale()).expand([len(y)]).to_event(1))
    observe(pyro.sample("own", dist.StudentT(4.0, x, local).to_event(1)), y)


def walk(x, y):
    factor = scale() * torch.ones(len(y), len(y)).tril()
    observe(pyro.sample("own", dist.MultivariateNormal(torch.zeros(len(y)), scale_tril=factor)) + x, y)


def walk_in_a_loop(x, y):
    step, levels = scale(), [0.0]
    for t in range(len(y)):
        levels.append(pyro.sample(f"own_{t}", dist.Normal(levels[-1], step)))
    observe(torch.stack(levels[1:]) + x, y)


def correlated(x, y):
    factor = scale() * pyro.sample("factor", dist.LKJCholesky(2, 2.0))
    prior = dist.MultivariateNormal(normal("mean", 2), scale_tril=factor)
    with pyro.plate("groups", len(y)):
        own = pyro.sample("own", prior)
        pyro.sample("y", dist.Normal(own[:, 0] + own[:, 1] * x, 1.0), obs=y)


def process(x, y):
    matrix = scale() * (-(x[:, None] - x).square()).exp() + 0.1 * torch.eye(len(x))
    observe(pyro.sample("own", dist.MultivariateNormal(torch.zeros(len(x)), matrix)), y)


@pytest.mark.parametrize("model", [funnel, nested_scales, walk, walk_in_a_loop, correlated, process])
def test_the_density_of_u_has_the_jacobian_of_its_map(model):
    joint = density_of(model, pairs(3, rows=7))
    joint.centring.density(torch.zeros(3, joint.dim)).expect(100, 1)
    joint = joint.select(torch.tensor([2, 1]))
    centring, weights, u = joint.centring, torch.rand(2, joint.dim), 0.5 * torch.randn(2, 1, joint.dim)
    density, z = centring.density(weights), centring.to_original(u, weights)
    assert kernel_of(density)
    assert_same(density, u.clone())
    steps = 1e-2 * torch.eye(joint.dim)
    jacobian = (centring.to_original(u + steps, weights) - centring.to_original(u - steps, weights)) / 2e-2
    torch.testing.assert_close(density(u), joint(z) + jacobian.slogdet()[1][:, None], rtol=1e-4, atol=0.01)
    loc, spread = centring.location_scale(z)
    c = weights[:, None]
    torch.testing.assert_close((z - loc) / spread ** (1 - c) + c * loc, u, rtol=1e-3, atol=1e-3)
    torch.testing.assert_close(centring.to_original(u, torch.ones_like(weights)), u, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("model", [funnel, walk, walk_in_a_loop, process])
def test_weights_of_zero_make_a_normal_prior_standard(model):
    joint = density_of(model, pairs(1, rows=5))
    u = joint.centring.density(torch.zeros(1, joint.dim)).dispersed(3000)[0]
    assert (u.T.cov() - torch.eye(joint.dim)).abs().max() < 0.12


def test_a_model_whose_priors_are_fixed_has_no_centring():
    assert density_of(regression, pairs(2)).centring is None
