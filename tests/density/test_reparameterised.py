"""Partly centred coordinates are an exact change of variables."""

import pyro
import pyro.distributions as dist
import pytest
import torch

from pyro_amortize.samplers.centring import best_rescaling, from_original, log_jacobian
from pyro_amortize.samplers.interfaces import Coordinates
from tests.density.test_tracing import assert_same, density_of, kernel_of, normal, observe, pairs, regression
from tests.helpers import RNG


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


def non_centred(x, y):
    observe(scale() * normal("own", len(y)) + x, y, 0.05)


def both_ways(x, y):
    spread = scale()
    observe(pyro.sample("own", dist.Normal(x, spread).to_event(1)) + spread * normal("other", len(y)), y)


@pytest.mark.parametrize(
    "model", [funnel, nested_scales, walk, walk_in_a_loop, correlated, process, non_centred, both_ways]
)
def test_the_density_of_u_has_the_jacobian_of_its_map(model):
    joint = density_of(model, pairs(3, rows=7)).select(torch.tensor([2, 1]))
    centring, u = joint.geometry.centring, 0.5 * torch.randn(2, 1, joint.dim)
    own = Coordinates(torch.rand(2, joint.dim) if centring.has_priors else None)
    if model in (non_centred, both_ways):
        blocks = torch.tensor([[1.0], [-0.5]]).expand(2, centring.effects.max() + 1)
        precisions = 3 * torch.rand(2, joint.dim) * (centring.effects >= 0)
        own = Coordinates(own.weights, precisions, blocks, centring.scales[0].expand(blocks.shape))
    density, z = centring.density(own), centring.to_original(u, own)
    density.expect(100, 1)
    assert kernel_of(density).backend == "machine code"
    assert_same(density, u.clone())
    steps = 1e-2 * torch.eye(joint.dim)
    jacobian = (centring.to_original(u + steps, own) - centring.to_original(u - steps, own)) / 2e-2
    torch.testing.assert_close(density(u), joint(z) + jacobian.slogdet()[1][:, None], rtol=1e-4, atol=0.02)
    torch.testing.assert_close(from_original(centring, z, own), u, rtol=1e-3, atol=1e-3)
    torch.testing.assert_close(
        log_jacobian(centring, z, own)[:, 0], -jacobian.slogdet()[1], rtol=0, atol=0.02
    )
    as_written = Coordinates(torch.ones(2, joint.dim))
    torch.testing.assert_close(centring.to_original(u, as_written), u, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("model", [funnel, walk, walk_in_a_loop, process])
def test_weights_of_zero_make_a_normal_prior_standard(model):
    joint = density_of(model, pairs(1, rows=5))
    u = from_original(
        joint.geometry.centring, joint.dispersed(RNG, 3000), Coordinates(torch.zeros(1, joint.dim))
    )
    assert (u[0].T.cov() - torch.eye(joint.dim)).abs().max() < 0.12


def test_a_model_whose_priors_are_fixed_has_no_weights_to_learn():
    assert not density_of(regression, pairs(2)).geometry.centring.has_priors


def test_effects_that_the_data_fix_are_multiplied_by_their_scale():
    y = torch.randn(60)
    joint = density_of(non_centred, [(torch.zeros(60), y)])
    log_scale = y.std().log() + 0.09 * torch.randn(1, 400, 1)
    z = torch.cat([log_scale, (y + 0.05 * torch.randn(1, 400, 60)) / log_scale.exp()], 2)
    centring = joint.geometry.centring
    found = best_rescaling(centring, z, joint.value_and_grad(z)[1], Coordinates())
    assert found.precisions[0, 0] == 0 and found.exponents.tolist() == [[1]] and not found.sources.any()
    torch.testing.assert_close(found.precisions[0, 1:], torch.full((60,), 0.05**-2), atol=0, rtol=0.3)
    u = from_original(centring, z, found)
    assert best_rescaling(centring, u, centring.density(found).value_and_grad(u)[1], found) is None
