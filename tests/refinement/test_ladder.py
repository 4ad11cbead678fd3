import math
from dataclasses import replace

import arviz
import pytest
import torch

from pyro_amortize.randomness import seeded
from pyro_amortize.refinement import Target, check_raw, explore, refine


def awkward_regressions(toy):
    """Five regressions far from the prior, in (intercept, slope, log sigma), with exact moments by a grid."""
    x, noise = torch.randn(5, 10), torch.randn(5, 10)
    x[3] *= 30
    noise[2] *= 0.004
    y = 2.5 + 0.7 * x + noise + torch.tensor([[20.0], [-100.0], [0.0], [0.0], [0.0]])
    y[4, 0] = 400
    prior_loc, prior_scale = torch.tensor([2.0, 0.0]), torch.tensor([3.0, 1.0])

    def log_density(z, rows):
        beta, log_sigma = z[..., :2], z[..., 2:]
        prior = toy.log_normal(beta, prior_loc, prior_scale).sum(-1) + (log_sigma - log_sigma.exp())[..., 0]
        line = beta[..., :1] + beta[..., 1:] * x[rows, None]
        return prior + toy.log_normal(y[rows, None], line, log_sigma.exp()).sum(-1)

    def dispersed(rows, count):
        beta = prior_loc + prior_scale * torch.randn(len(rows), count, 2)
        return torch.cat([beta, torch.empty(len(rows), count, 1).exponential_().log()], -1)

    grid = torch.linspace(-8, 6, 2000, dtype=torch.float64)[:, None]
    design, variance = torch.stack([torch.ones_like(x), x], -1).double()[:, None], (2 * grid).exp()[..., None]
    covariance = (torch.diag(prior_scale**-2) + design.mT @ design / variance).inverse()
    shift = (prior_loc / prior_scale**2)[:, None] + design.mT @ y.double()[:, None, :, None] / variance
    centres = torch.cat([(covariance @ shift)[..., 0], grid.expand(5, -1, -1)], -1)
    log_mass = log_density(centres, torch.arange(5)) + covariance.logdet() / 2 + math.log(2 * math.pi)
    weights = log_mass.softmax(1)[..., None]
    mean = (weights * centres).sum(1)
    within = torch.nn.functional.pad(covariance.diagonal(dim1=2, dim2=3), (0, 1))
    sd = (weights * (within + (centres - mean[:, None]) ** 2)).sum(1).sqrt()
    return Target(log_density, True, dispersed), mean, sd, log_mass.logsumexp(1) + (grid[1] - grid[0]).log()


def hierarchy(toy, groups):
    """A non-centred normal hierarchy, with the exact moments of its centre and log spread."""
    y = 1 + math.sqrt(2) * torch.randn(groups)

    def prior(z):
        return toy.log_normal(z[..., :2], 0, torch.tensor([5.0, 1.0])).sum(-1)

    def log_density(z):
        effects = z[..., :1] + z[..., 1:2].exp() * z[..., 2:]
        return prior(z) + (toy.log_normal(z[..., 2:], 0, 1.0) + toy.log_normal(y, effects, 1.0)).sum(-1)

    grid = torch.cartesian_prod(torch.linspace(-1, 3, 150), torch.linspace(-4, 2, 150))
    marginal = toy.log_normal(y, grid[:, :1], (1 + (2 * grid[:, 1:]).exp()).sqrt()).sum(1)
    weights = (prior(grid) + marginal).softmax(0)[:, None]
    mean = (weights * grid).sum(0)
    return toy.target(log_density, groups + 2), mean, (weights * (grid - mean) ** 2).sum(0).sqrt()


def two_modes(toy, dim, differentiable=True):
    def log_density(z):
        left, right = toy.log_normal(z, -4, 0.2).sum(-1), toy.log_normal(z, 4, 0.4).sum(-1)
        return torch.logaddexp(left + math.log(0.3), right + math.log(0.7))

    return toy.target(log_density, dim, differentiable)


def test_a_good_guide_passes_by_importance_sampling_with_honest_figures(toy):
    result = refine(toy.normal_target(0, 1.0, 3), toy.proposal(0.05, 1.12, 3), toy.trusted(300), 1000)
    assert result.passed.all()
    assert set(result.method) == {"importance"}
    toy.assert_right(result.draws, 0, 1)
    figures = result.figures
    assert figures["ess"].mean().item() == pytest.approx(1 / result.draws.mean(1).var().item(), rel=0.15)
    assert figures["ess"].max() < 900
    assert (figures["log_evidence"] / figures["log_evidence_se"]).std().item() == pytest.approx(1, abs=0.15)
    assert figures["r_hat"].isnan().all()


def test_the_order_of_resampled_draws_does_not_flatter_arviz(toy):
    # The first coordinate does not affect the weights, so duplicates alone decide its ESS.
    guide = toy.proposal(0, torch.tensor([1.0, 2.0]), 2)
    result = refine(toy.normal_target(0, 1.0, 2), guide, toy.trusted(1), 20000)
    ess = float(arviz.ess(result.draws[..., 0].view(4, -1).numpy()))
    assert ess == pytest.approx(result.figures["ess"].item(), rel=0.1)
    assert ess < 15000


@pytest.mark.parametrize("num_draws", [1, 3, 100_000])
@pytest.mark.parametrize("loc", [0.0, 30.0])
def test_any_number_of_draws_is_checked(toy, num_draws, loc):
    result = refine(toy.normal_target(0, 1.0, 2), toy.proposal(loc, 1.2, 2), toy.trusted(2), num_draws)
    assert result.draws.shape == (2, num_draws, 2)
    assert result.passed.all()
    assert result.draws.abs().max() < 6
    assert (result.figures["ess"] <= num_draws).all()


@pytest.mark.parametrize("differentiable", [True, False])
@pytest.mark.parametrize(
    ("loc", "scale", "density"), [([2, 0, 0], 0.3, True), ([300, -50, 5], 0.01, True), (0, 30.0, False)]
)
def test_data_far_from_the_prior_get_the_exact_posterior(toy, differentiable, loc, scale, density):
    target, mean, sd, log_evidence = awkward_regressions(toy)
    torch.manual_seed(1)
    target = replace(target, differentiable=differentiable)
    result = refine(target, toy.proposal(loc, scale, 3, density), toy.trusted(5), 2000)
    assert result.passed.all()
    toy.assert_right(result.draws, mean, sd)
    assert (
        (result.figures["log_evidence"] - log_evidence).abs() < 3 * result.figures["log_evidence_se"]
    ).all()


@pytest.mark.parametrize(("dim", "differentiable"), [(1, True), (2, False), (20, True), (60, True)])
def test_suspect_data_get_the_mode_that_the_guide_misses(toy, dim, differentiable):
    result = refine(two_modes(toy, dim, differentiable), toy.proposal(-4, 0.22, dim), toy.suspect(3), 1000)
    assert result.passed.all()
    assert ((result.draws[..., 0] > 0).float().mean(1) - 0.7).abs().max() < 0.06


def test_dispersed_chains_reveal_a_missed_mode_where_the_search_costs_too_much(toy):
    target = toy.target(lambda z: torch.logaddexp(*(toy.log_normal(z, c, 0.3).sum(-1) for c in (-1, 1))), 400)
    assert not refine(target, toy.proposal(-1, 0.3, 400), toy.suspect(1), 1000).passed.any()


def test_the_search_takes_few_calls_and_spares_the_other_data_sets(toy):
    target, calls = awkward_regressions(toy)[0], []

    def log_density(z, rows):
        calls.append(rows.tolist())
        return torch.where(rows[:, None] == 0, target.log_density(z, 0 * rows), -z.square().sum(-1) / 2)

    result = refine(
        replace(target, log_density=log_density), toy.proposal(0, 1.1, 3), torch.arange(50) == 0, 1000
    )
    assert result.passed.all()
    assert len(calls) < 100
    assert all(rows == [0] for rows in calls[1:])


def test_more_modes_than_can_be_listed_fail(toy):
    target = toy.target(lambda z: toy.log_normal(z.abs(), 3, 0.1).sum(-1), 6)
    assert not refine(target, toy.proposal(3, 0.11, 6), toy.suspect(1), 1000).passed.any()


def test_a_hierarchy_of_90_dimensions_passes_by_hmc(toy):
    target, mean, sd = hierarchy(toy, 88)
    for result in (
        refine(target, toy.proposal(0, 1.0, 90), toy.trusted(1), 1000),
        explore(target, torch.zeros(1, 90), 1000),
    ):
        assert result.passed.all()
        assert result.method == ["hmc"]
        toy.assert_right(result.draws[..., :2], mean, sd)


def test_1000_dimensions_are_sampled_from_a_guide_1000_sds_off(toy):
    sd = torch.logspace(-2, 1, 1000)
    result = refine(toy.normal_target(10, sd, 1000), toy.proposal(0, 1.0, 1000), toy.trusted(1), 1000)
    assert result.passed.all()
    toy.assert_right(result.draws, 10, sd, mean_error=0.2)


@pytest.mark.parametrize(("dim", "count"), [(2, 40), (10, 1)])
def test_a_centred_funnel_is_right_or_fails(toy, dim, count):
    def log_density(z):
        return toy.log_normal(z[..., 0], 0, 3.0) + toy.log_normal(z[..., 1:], 0, (z[..., :1] / 2).exp()).sum(
            -1
        )

    result = refine(toy.target(log_density, dim), toy.proposal(0, 2.0, dim), toy.trusted(count), 1000)
    neck = result.draws[..., 0] / 3
    right = (neck.mean(1).abs() < 0.25) & (neck.std(1).log().abs() < 0.2)
    assert (right | ~result.passed).all()


def test_rounding_noise_in_a_far_tail_is_no_mode(toy):
    y = torch.distributions.NegativeBinomial(4.0, logits=torch.tensor(1.5)).sample((40,))

    def log_density(z):  # the log mean and the log shape
        mean, shape = z[..., None].unbind(-2)
        counts = torch.distributions.NegativeBinomial(shape.exp(), logits=mean - shape, validate_args=False)
        return counts.log_prob(y).sum(-1) + toy.log_normal(z, 0, 10.0).sum(-1)

    grid = torch.cartesian_prod(torch.linspace(2, 4, 100), torch.linspace(-1, 4, 100))
    weights = log_density(grid).softmax(0)
    mean = weights @ grid
    target = replace(toy.target(log_density, 2), dispersed=lambda rows, n: 10 * torch.randn(len(rows), n, 2))
    result = refine(target, toy.proposal(mean, 0.3, 2), toy.suspect(10), 1000)
    assert result.passed.all()
    toy.assert_right(result.draws, mean, (weights @ (grid - mean) ** 2).sqrt())


def test_metropolis_takes_over_where_the_density_has_steps(toy):
    target = toy.target(lambda z: toy.log_normal(z.round(), 2, 0.4).sum(-1) + 0 * z.sum(-1), 12)
    result = refine(target, toy.proposal(0, 1.0, 12), toy.trusted(1), 1000)
    assert result.passed.all()
    assert result.method == ["metropolis"]
    offsets = torch.arange(-3.0, 4.0)
    variance = (toy.log_normal(offsets, 0, 0.4).softmax(0) * offsets**2).sum() + 1 / 12
    toy.assert_right(result.draws, 2, variance.sqrt())


@pytest.mark.parametrize(("dim", "differentiable"), [(3, False), (8, False), (10, True), (60, True)])
def test_a_slow_model_is_rationed(toy, dim, differentiable):
    sizes = []

    def log_density(z):
        sizes.append(z.shape[1])
        return toy.log_normal(z, 1, 0.5).sum(-1)

    target = toy.target(log_density, dim, differentiable, slow=True)
    result = refine(target, toy.proposal(0, 1.0, dim), toy.suspect(1), 1000)
    assert result.passed.all()
    toy.assert_right(result.draws, 1, 0.5)
    assert sum(sizes) < 40_000


@pytest.mark.parametrize("dim", [2, 40])
def test_a_broken_data_set_fails_alone(toy, dim):
    good, guide = toy.normal_target(5, 0.1, dim), toy.proposal(0, 1.0, dim)

    def broken(values, rows, row):
        return values * torch.where(rows == row, math.nan, 1.0).view(-1, *[1] * (values.dim() - 1))

    target = Target(
        lambda z, rows: broken(good.log_density(z, rows), rows, 0),
        True,
        lambda rows, count: broken(good.dispersed(rows, count), rows, 1),
    )
    guide = replace(guide, draw=lambda rows, count, draw=guide.draw: broken(draw(rows, count), rows, 2))
    result = refine(target, guide, toy.trusted(4), 1000)
    assert result.passed.tolist() == [False, True, True, True]
    toy.assert_right(result.draws[1:], 5, 0.1)


def test_explore_copes_with_wild_scales_and_correlation(toy):
    sd, correlation = torch.logspace(-4, 4, 6), torch.eye(6, dtype=torch.float64)
    correlation[[0, 5, 2, 3], [5, 0, 3, 2]] = 0.99999
    whitening = torch.linalg.cholesky(correlation).inverse().float()
    target = toy.target(lambda z: -((z / sd - 5) @ whitening.T).square().sum(-1) / 2, 6)
    result = explore(target, torch.zeros(2, 6), 1000)
    assert result.passed.all()
    toy.assert_right((result.draws / sd - 5) @ whitening.T, 0, 1)


@pytest.mark.parametrize(
    "log_density",
    [
        lambda z: -z.sum(-1).square(),
        lambda z: torch.zeros(z.shape[:2]),
        lambda z: torch.nn.functional.logsigmoid(z[..., 0]) - z[..., 1].square(),
    ],
    ids=["ridge", "flat", "plateau"],
)
def test_an_improper_posterior_fails(toy, log_density):
    assert not explore(toy.target(log_density, 2), torch.zeros(2, 2), 1000).passed.any()


def test_float64_resolves_a_unit_spread_near_1e10(toy, float64):
    result = explore(toy.normal_target(1e10, 1.0, 2), torch.zeros(1, 2), 1000)
    assert result.passed.all()
    assert {value.dtype for value in [result.draws, *result.figures.values()]} == {torch.float64}
    toy.assert_right(result.draws, 1e10, 1)


def test_a_seed_repeats(toy):
    results = []
    for _ in range(2):
        with seeded(1):
            results.append(refine(two_modes(toy, 2), toy.proposal(0, 1.0, 2), toy.suspect(2), 10))
    assert torch.equal(results[0].draws, results[1].draws)


@pytest.mark.parametrize("density", [True, False])
@pytest.mark.parametrize(
    ("loc", "scale", "passes"), [(0.05, 1.03, True), (0.35, 1.0, False), (0, 0.73, False), (0, 1.35, False)]
)
def test_raw_draws_pass_only_if_their_moments_are_right(toy, density, loc, scale, passes):
    result = check_raw(toy.normal_target(0, 1.0, 3), toy.proposal(loc, scale, 3, density), toy.trusted(20), 3)
    assert result.draws.shape == (20, 3, 3)
    assert set(result.method) == {"guide"}
    assert (result.passed == passes).all()


def test_raw_draws_fail_for_a_missing_correlation_or_mode(toy):
    correlated = torch.distributions.MultivariateNormal(torch.zeros(2), torch.tensor([[1, 0.8], [0.8, 1]]))
    result = check_raw(toy.target(correlated.log_prob, 2), toy.proposal(0, 1.0, 2), toy.trusted(1), 1000)
    assert not result.passed.any()
    result = check_raw(two_modes(toy, 2), toy.proposal(-4, 0.2, 2), toy.suspect(1), 1000)
    assert not result.passed.any()
    toy.assert_right(result.draws, -4, 0.2)


@pytest.mark.parametrize(
    ("count", "num_draws", "warmup_steps", "message"),
    [(0, 10, None, "data set"), (1, 0, None, "draws"), (1, 10, -1, "warmup_steps")],
)
def test_bad_sizes_are_named(toy, count, num_draws, warmup_steps, message):
    target, guide = toy.normal_target(0, 1.0, 1), toy.proposal(0, 1.0, 1)
    with pytest.raises(ValueError, match=message):
        refine(target, guide, toy.trusted(count), num_draws, warmup_steps)
