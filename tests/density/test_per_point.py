"""Flows and nested Laplace fits give the same numbers in machine code as in torch."""

import pytest
import torch

from pyro_amortize.density import per_point
from pyro_amortize.density.native.pointwise import POINTWISE
from pyro_amortize.density.per_point import machine_code
from pyro_amortize.nn.estimators.flow import FlowOptions
from pyro_amortize.nn.whitening import Whitened
from pyro_amortize.samplers.nested_laplace import NestedLaplace
from tests.density.test_reparameterised import funnel
from tests.density.test_tracing import density_of, pairs
from tests.helpers import RNG, assert_near, built, exact_slope, fitted, line, ran

POINTS = per_point.MIN_POINTS


@pytest.fixture
def kernels():
    per_point._kept.clear()
    return per_point._kept.values()


def random_flow(features):
    flow = built(FlowOptions(width=20), features, 5).requires_grad_(False)
    for weight in flow.parameters():
        weight += 0.05 * torch.randn_like(weight)
    return flow


@pytest.mark.parametrize(("features", "direction"), [(1, "push"), (3, "push"), (3, "pull")])
@torch.no_grad()
def test_one_build_serves_all_flows_of_a_shape(kernels, features, direction):
    values, context = 3 * torch.randn(4, POINTS // 4, features), torch.randn(4, 5)
    for flow in (random_flow(features), random_flow(features)):
        expected = getattr(flow, direction)(values, context)
        with machine_code(True):
            found = getattr(flow, direction)(values, context)
        torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)
    assert len(kernels) == 1 and all(kernels)


@torch.no_grad()
def test_a_field_is_drawn_as_torch_draws_it_also_where_it_is_fitted_anew(kernels):
    joint = density_of(funnel, pairs(3, rows=7))
    fit = NestedLaplace.fit(joint, joint.geometry.split, torch.zeros(3, joint.dim)).select(
        torch.tensor([2, 0])
    )
    hyper = fit.loc[:, None] + 2.5 * torch.randn(2, POINTS // 2, fit.loc.shape[1]) @ fit.scale.mT
    noise = torch.randn(2, POINTS // 2, len(fit.split.field))
    with machine_code(True):
        z, log_q = fit._completed(hyper, noise)
    assert len(kernels) == 1 and all(kernels)
    assert fit._interpolated(fit.target.value_and_grad, hyper)[1].any()
    assert ((z - fit.transport(hyper, noise)).abs().amax(2) < 0.01).float().mean() > 0.995
    assert ((log_q - fit.conditional_log_prob(z)).abs() < 0.02).float().mean() > 0.99


@pytest.mark.parametrize("compile", ["auto", False])
def test_a_run_builds_its_flow_unless_it_is_told_not_to(kernels, compile):
    x = torch.linspace(-1, 1, 6)
    mcmc = ran(fitted(line, x, x, steps=60), x, x, num_samples=POINTS, compile=compile)
    assert mcmc.diagnostics()["proposal"] == "guide" and bool(kernels) == bool(compile)
    assert_near(mcmc.get_samples()["slope"], *exact_slope(x, x), 0.03, 0.03)


@torch.no_grad()
def test_code_that_gives_other_numbers_than_torch_is_not_used(kernels, monkeypatch):
    monkeypatch.setitem(POINTWISE, "hardswish", abs)
    flow, values, context = random_flow(3), torch.randn(2, POINTS, 3), torch.randn(2, 5)
    with machine_code(True):
        found = flow.push(values, context)
    assert list(kernels) == [None] and torch.equal(found[0], flow.push(values, context)[0])


@torch.no_grad()
def test_a_defensive_proposal_has_the_density_of_its_draws():
    q = Whitened(torch.randn(2, 3), torch.rand(2, 3) + 1, torch.randn(2, 5), random_flow(3))
    for proposal in (q, q.defensive(), q.defensive().defensive()):
        z, log_q = proposal.sample_and_log_prob(RNG, 500)
        assert (proposal.log_prob(z) - log_q).abs().quantile(0.99) < 0.01
    assert (q.log_prob(z) - log_q).abs().max() > 1
