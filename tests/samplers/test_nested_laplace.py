import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pyro_amortize.samplers.arrow import ArrowFactor
from pyro_amortize.samplers.functions import FunctionDensity
from pyro_amortize.samplers.hierarchies import has_other_field_mode
from pyro_amortize.samplers.interfaces import Split
from pyro_amortize.samplers.nested_laplace import NestedLaplace
from tests.helpers import RNG
from tests.toys import log_normal

GROUPS = 12
SPLIT = Split(torch.tensor([0]), torch.arange(1, GROUPS + 2), border=1, block=1)


def dense(factor):
    return factor.times(torch.eye(factor.columns.shape[2], dtype=torch.float64)[None])[0].T


@given(st.integers(0, 3), st.integers(0, 3), st.integers(1, 4))
def test_an_arrow_factor_inverts_a_precision_as_dense_algebra_does(border, block, groups):
    size = max(border + block * groups, 1)
    border = size - block * groups
    group = torch.cat([torch.full((border,), -1), torch.arange(groups).repeat(block)])
    is_linked = (group[:, None] == group) | (group[:, None] < 0) | (group < 0)
    noise = torch.rand(size, size, dtype=torch.float64)
    precision = is_linked * (noise + noise.T) + 2 * size * torch.eye(size)
    factor = ArrowFactor.diagonal_of(0.5 + noise[:1], border, block)
    for _ in range(2):  # the second time from a factor that is not diagonal
        factor = factor.whitening(factor.transposed_times(factor.columns @ precision), ridge=0)
        torch.testing.assert_close(dense(factor) @ dense(factor).T, precision.inverse())
    torch.testing.assert_close(factor.diagonal.log().sum(), -precision.logdet() / 2)
    torch.testing.assert_close(factor.solve(factor.times(noise[None])), noise[None])


def hierarchy(log_likelihood, count=1, centred=True):
    """z = (log tau, mu, effects), with a standard normal prior on log tau and N(0, 10) on mu."""

    def log_density(z, rows):
        tau, mu, own = z[..., :1].exp(), z[..., 1:2], z[..., 2:]
        effects = own if centred else mu + tau * own
        prior = log_normal(own, mu, tau) if centred else log_normal(own, 0.0, 1.0)
        top = log_normal(z[..., 0], 0.0, 1.0) + log_normal(z[..., 1], 0.0, 10.0)
        return top + (prior + log_likelihood(effects, rows)).sum(-1)

    return FunctionDensity(
        log_density, count, GROUPS + 2, lambda rng, rows, n: torch.randn(len(rows), n, GROUPS + 2)
    )


def fitted(target):
    return NestedLaplace.fit(target, SPLIT, torch.zeros(len(target), GROUPS + 2))


@pytest.mark.parametrize("centred", [True, False])
def test_the_weights_of_a_normal_hierarchy_are_its_exact_marginal(centred):
    # From a funnel, to groups that lie 100 standard errors apart.
    y = 5 + torch.tensor([[0.3], [3.0], [100.0]]) * torch.randn(GROUPS)
    target = hierarchy(lambda effects, rows: log_normal(y[rows, None], effects, 1.0), 3, centred)
    fit = fitted(target)
    hyper = fit.loc[:, None] + torch.linspace(-2.5, 2.5, 200)[:, None] * fit.scale
    z, log_q = fit.complete(RNG, hyper)
    covariance = (1 + (2 * hyper.double()).exp())[..., None] * torch.eye(GROUPS) + 100
    marginal = torch.distributions.MultivariateNormal(torch.zeros(GROUPS).double(), covariance)
    exact = marginal.log_prob(y[:, None].double()) + log_normal(hyper[..., 0], 0.0, 1.0)
    assert (target(z) - log_q - exact).abs().mean(1).max() < 0.05
    assert ((exact.argmax(1) - 100).abs() < 30).all()
    torch.testing.assert_close(fit.conditional_log_prob(z), log_q, atol=5e-3, rtol=0)


def test_a_fit_does_not_depend_on_the_rest_of_its_batch():
    y = torch.poisson((torch.tensor([[0.2], [2.0]]) * torch.randn(GROUPS)).exp())
    target = hierarchy(lambda effects, rows: y[rows, None] * effects - effects.exp(), 2)
    both, alone = fitted(target), fitted(target.select(torch.tensor([0])))
    z, log_q = both.complete(RNG, both.loc[:, None] + torch.randn(2, 20, 1) * both.scale)
    torch.testing.assert_close(alone.conditional_log_prob(z[:1]), log_q[:1], atol=1e-2, rtol=0)


def test_skewed_draws_for_small_counts_have_the_density_that_is_claimed():
    y = torch.arange(GROUPS) % 3.0
    target = hierarchy(lambda effects, rows: y * effects - effects.exp())
    fit, count = fitted(target), 4000
    hyper = torch.zeros(1, count, 1)

    def weights(fit):
        z, log_q = fit.complete(RNG, hyper)
        return (target(z) - log_q)[0].double()

    grid = torch.linspace(-8, 5, 400).double()
    terms = log_normal(grid, grid[:, None], 1.0)[:, None] + y[:, None] * grid - grid.exp()
    by_mu = (terms.logsumexp(2) + math.log(13 / 399)).sum(1) + log_normal(grid, 0.0, 10.0)
    exact = by_mu.logsumexp(0) + math.log(13 / 399) + log_normal(torch.zeros(()), 0.0, 1.0)
    skewed = weights(fit)
    assert abs(skewed.logsumexp(0) - math.log(count) - exact) < 0.03
    fit.vectors[:, :, 3:] = 0
    assert skewed.var() < weights(fit).var() / 2


def test_a_covariance_that_the_splines_miss_is_fitted_anew_though_the_mean_is_right():
    def log_density(z, rows):
        spread = (4 * z[..., :1]).sin().exp()
        return log_normal(z[..., 0], 0.0, 1.0) + log_normal(z[..., 1:], 0.0, spread).sum(-1)

    target = FunctionDensity(log_density, 1, GROUPS + 2, lambda rng, rows, n: torch.randn(1, n, GROUPS + 2))
    hyper = torch.linspace(-2, 2, 300)[None, :, None]
    z, log_q = fitted(target).complete(RNG, hyper)
    assert (target(z) - log_q - log_normal(hyper[..., 0], 0.0, 1.0)).std() < 0.4


def test_a_second_mode_in_a_single_group_is_found():
    y = torch.linspace(-3, 3, GROUPS)
    is_folded = (y == y.max()) & torch.tensor([[[False]], [[True]]])
    target = hierarchy(lambda own, rows: log_normal(own.abs().where(is_folded[rows], own), y, 0.3), 2)
    fit = NestedLaplace.fit(target, SPLIT, torch.ones(2, GROUPS + 2))
    assert has_other_field_mode(RNG, fit).tolist() == [False, True]


def test_rounding_gives_no_weight_to_the_far_end_of_a_funnel():
    def log_density(z, rows):
        prior = log_normal(z[..., 2:], z[..., 1:2], z[..., :1].exp()).sum(-1) + z[..., 0] - z[..., 0].exp()
        return prior + log_normal(z[..., 2:], 5.0, 1.0).sum(-1)

    target = FunctionDensity(log_density, 1, GROUPS + 2, None)
    z, log_q = fitted(target).complete(RNG, torch.linspace(-2, -40, 200)[None, :, None])
    assert (target(z) - log_q).nan_to_num(-1e9).argmax() < 5
