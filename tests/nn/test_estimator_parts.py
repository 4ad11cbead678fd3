"""Splines, chunks, schedules, targets and solvers against exact answers."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from zuko.transforms import MonotonicRQSTransform

from pyro_amortize.nn.estimators import FlowMatchingOptions, ScoreOptions
from pyro_amortize.nn.estimators.base import in_chunks
from pyro_amortize.nn.estimators.flow import spline
from pyro_amortize.nn.estimators.score import SCHEDULES, TARGETS
from pyro_amortize.nn.estimators.solvers import ODE_SOLVERS
from tests.helpers import RNG, built

MEAN, SD = 0.7, 0.3
CONTEXT = torch.zeros(1, 1)


@given(bins=st.integers(2, 12), scale=st.floats(0, 3), shared=st.booleans())
def test_splines_agree_with_zuko_both_ways(bins, scale, shared):
    x = 4 * torch.randn(2, 3, 20, dtype=torch.float64)
    parameters = scale * torch.randn(3 * bins - 1, 2, 3, 1 if shared else 20, dtype=torch.float64)
    theirs = MonotonicRQSTransform(*parameters.movedim(0, -1).split([bins, bins, bins - 1], -1))
    y, log_slope = theirs.call_and_ladj(x)
    torch.testing.assert_close(spline(x, parameters, inverse=False), (y, log_slope))
    torch.testing.assert_close(spline(y, parameters, inverse=True), (x, -log_slope))


@given(datasets=st.integers(1, 7), draws=st.integers(0, 20), chunk=st.integers(1, 30))
def test_chunks_keep_each_draw_with_its_context(datasets, draws, chunk):
    values, context = torch.randn(datasets, draws, 2), torch.randn(datasets, 2)

    def shift(values, context):
        assert values[..., 0].numel() <= chunk
        return (values + context[:, None],)

    assert torch.equal(in_chunks(shift, values, context, chunk)[0], values + context[:, None])


@pytest.mark.parametrize(("name", "order"), [("euler", 1), ("midpoint", 2), ("rk4", 4)])
def test_solvers_have_their_order(name, order):
    def error(steps):
        x = torch.ones((), dtype=torch.float64)
        for index in range(steps):
            x = ODE_SOLVERS[name](lambda x, t: x * math.cos(t), x, index / steps, (index + 1) / steps)
        return abs(x.item() - math.exp(math.sin(1)))

    assert math.log2(error(32) / error(64)) == pytest.approx(order, abs=0.15)


def exact_for_a_normal(options):
    """The estimator with the exact velocity of Normal(MEAN, SD), and the exact E[z | x]."""
    estimator = built(options, 1, 1)

    def expectations(x, time):
        alpha, sigma = estimator.mixture(time)
        scaled = (x - alpha * MEAN) / ((alpha * SD) ** 2 + sigma**2)
        return MEAN + alpha * SD**2 * scaled, sigma * scaled

    def velocity(x, time, condition):
        z, noise = expectations(x, time)
        return time.cos() * noise - time.sin() * z if isinstance(options, ScoreOptions) else noise - z

    estimator.velocity = velocity
    return estimator, lambda x, time: expectations(x, time)[0]


@pytest.mark.parametrize(
    "options",
    [ScoreOptions(schedule=name, solver=solver) for name in SCHEDULES for solver in ("midpoint", "sde")]
    + [FlowMatchingOptions(solver=name) for name in ODE_SOLVERS],
    ids=str,
)
def test_the_exact_velocity_gives_the_exact_distribution(options):
    estimator, denoised = exact_for_a_normal(options)
    z = estimator.sample(RNG, CONTEXT, 5000)
    assert z.mean().item() == pytest.approx(MEAN, abs=0.02)
    assert z.std().item() == pytest.approx(SD, rel=0.06)
    time = torch.tensor(0.4)
    torch.testing.assert_close(estimator.denoise(z, time, CONTEXT), denoised(z, time))


@pytest.mark.parametrize("target", TARGETS)
def test_the_exact_velocity_minimises_each_targets_loss(target):
    estimator, _ = exact_for_a_normal(ScoreOptions(target=target))
    exact, z = estimator.velocity, MEAN + SD * torch.randn(1, 20_000, 1)

    def loss(factor):
        estimator.velocity = lambda x, time, condition: factor * exact(x, time, condition)
        torch.manual_seed(1)
        return estimator.loss(RNG, z, CONTEXT, 0.0)

    assert loss(1.0) < min(loss(0.9), loss(1.1))
