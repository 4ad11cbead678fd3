"""Flows and nested Laplace fits give the same numbers in machine code as in torch."""

import pytest
import torch

from pyro_amortize.density import per_point
from pyro_amortize.density.per_point import machine_code
from pyro_amortize.nn.estimators.flow import FlowOptions
from pyro_amortize.samplers.nested_laplace import NestedLaplace
from tests.density.test_reparameterised import funnel
from tests.density.test_tracing import density_of, pairs
from tests.helpers import assert_near, built, exact_slope, fitted, line, ran

POINTS = per_point.MIN_POINTS


@pytest.fixture
def kernels():
    per_point._kept.clear()
    return per_point._kept.values()


def random_flow(features):
    flow = built(FlowOptions(width=20), features, 5).requires_grad_(False)
    for weight in flow.parameters():
        weight += 0.1 * torch.randn_like(weight)
    return flow


@pytest.mark.parametrize(("features", "direction"), [(1, "push"), (3, "push"), (3, "pull")])
@torch.no_grad()
def test_one_build_serves_all_flows_of_a_shape(kernels, features, direction):
    values, context = 3 * torch.randn(4, POINTS // 4, features), torch.randn(4, 5)
    for flow in (random_flow(features), random_flow(features)):
        expected = getattr(flow, direction)(values, context)
        with machine_code(True):
            found = getattr(flow, direction)(values, context)
        for own, plain in zip(
            found, expected, strict=True
        ):  # a steep spline magnifies rounding at a few points
            assert (own - plain).abs().quantile(0.999) < 1e-3 and (own - plain).abs().max() < 0.1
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
