import math
import time

import arviz
import pytest
import torch

from pyro_amortize.budget import Budget
from pyro_amortize.randomness import seeded
from pyro_amortize.samplers.functions import FunctionApproximation, FunctionDensity
from pyro_amortize.samplers.importance import importance_sample
from pyro_amortize.samplers.kernels import HMC
from pyro_amortize.samplers.ladder import check_raw, run_ladder
from pyro_amortize.samplers.mixture import StudentMixture
from pyro_amortize.samplers.scouts import Scouts
from pyro_amortize.samplers.target import Target
from pyro_amortize.samplers.trust import loses_mass
from pyro_amortize.samplers.weighing import WeighModes
from tests import toys
from tests.helpers import RNG
from tests.toys import assert_right, codes, log_normal


def climb(target, start=None, suspect=False, num_draws=1000, **options):
    return run_ladder(RNG, target, start, torch.full((len(target),), suspect), num_draws, **options)


def awkward_regressions(differentiable=True):
    """Five regressions far from the prior, in (intercept, slope, log sigma), with exact moments by a grid."""
    x, noise = torch.randn(5, 10), torch.randn(5, 10)
    x[3] *= 30
    noise[2] *= 0.004
    y = 2.5 + 0.7 * x + noise + torch.tensor([[20.0], [-100.0], [0.0], [0.0], [0.0]])
    y[4, 0] = 400
    prior_loc, prior_scale = torch.tensor([2.0, 0.0]), torch.tensor([3.0, 1.0])

    def log_density(z, rows):
        beta, log_sigma = z[..., :2], z[..., 2:]
        prior = log_normal(beta, prior_loc, prior_scale).sum(-1) + (log_sigma - log_sigma.exp())[..., 0]
        line = beta[..., :1] + beta[..., 1:] * x[rows, None]
        return prior + log_normal(y[rows, None], line, log_sigma.exp()).sum(-1)

    def dispersed(rng, rows, count):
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
    target = FunctionDensity(log_density, 5, 3, dispersed, is_differentiable=differentiable)
    return target, mean, sd, log_mass.logsumexp(1) + (grid[1] - grid[0]).log()


def hierarchy(groups):
    """A non-centred normal hierarchy, with the exact moments of its centre and log spread."""
    y = 1 + math.sqrt(2) * torch.randn(groups)

    def prior(z):
        return log_normal(z[..., :2], 0, torch.tensor([5.0, 1.0])).sum(-1)

    def log_density(z):
        effects = z[..., :1] + z[..., 1:2].exp() * z[..., 2:]
        return prior(z) + (log_normal(z[..., 2:], 0, 1.0) + log_normal(y, effects, 1.0)).sum(-1)

    grid = torch.cartesian_prod(torch.linspace(-1, 3, 150), torch.linspace(-4, 2, 150))
    marginal = log_normal(y, grid[:, :1], (1 + (2 * grid[:, 1:]).exp()).sqrt()).sum(1)
    weights = (prior(grid) + marginal).softmax(0)[:, None]
    mean = (weights * grid).sum(0)
    return toys.target(log_density, groups + 2), mean, (weights * (grid - mean) ** 2).sum(0).sqrt()


def two_modes(dim, count=1, **options):
    def log_density(z):
        left, right = log_normal(z, -4, 0.2).sum(-1), log_normal(z, 4, 0.4).sum(-1)
        return torch.logaddexp(left + math.log(0.3), right + math.log(0.7))

    return toys.target(log_density, dim, count, **options)


def test_a_good_guide_passes_by_importance_sampling_with_honest_diagnostics():
    result = climb(toys.normal_target(0, 1.0, 3, 300), toys.guide(0.05, 1.12, 3, 300))
    assert result.passed.all()
    assert (set(result.method), set(result.proposal)) == ({"importance"}, {"guide"})
    assert_right(result.draws, 0, 1)
    found = result.diagnostics
    assert found["ess"].mean().item() == pytest.approx(1 / result.draws.mean(1).var().item(), rel=0.15)
    assert found["ess"].max() < 900
    assert (found["log_evidence"] / found["log_evidence_se"]).std().item() == pytest.approx(1, abs=0.15)
    assert found["r_hat"].isnan().all()
    assert result.work.tolist() == pytest.approx([1.02e-3] * 300, rel=0.01)  # with the sampler's own


def test_the_order_of_resampled_draws_does_not_flatter_arviz():
    # The first coordinate does not affect the weights, so duplicates alone decide its ESS.
    result = climb(toys.normal_target(0, 1.0, 2), toys.guide(0, torch.tensor([1.0, 2.0]), 2), num_draws=20000)
    ess = float(arviz.ess(result.draws[..., 0].view(4, -1).numpy()))
    assert ess == pytest.approx(result.diagnostics["ess"].item(), rel=0.1)
    assert ess < 15000


@pytest.mark.parametrize("num_draws", [1, 3, 100_000])
@pytest.mark.parametrize("loc", [0.0, 30.0])
def test_any_number_of_draws_is_checked(num_draws, loc):
    result = climb(toys.normal_target(0, 1.0, 2, 2), toys.guide(loc, 1.2, 2, 2), num_draws=num_draws)
    assert result.draws.shape == (2, num_draws, 2)
    assert result.passed.all()
    assert result.draws.abs().max() < 6
    assert (result.diagnostics["ess"] <= num_draws).all()


@pytest.mark.parametrize("differentiable", [True, False])
@pytest.mark.parametrize(
    "guide",
    [
        None,
        toys.guide([2, 0, 0], 0.3, 3, 5),
        toys.guide([300, -50, 5], 0.01, 3, 5),
        toys.guide(0, 30.0, 3, 5, False),
    ],
)
def test_data_far_from_the_prior_get_the_exact_posterior(differentiable, guide):
    target, mean, sd, log_evidence = awkward_regressions(differentiable)
    result = climb(target, guide, num_draws=30_000)  # the first has heavy tails, so its sd is noisy
    assert result.passed.all()
    assert_right(result.draws, mean, sd)
    found = result.diagnostics
    is_right = (found["log_evidence"] - log_evidence).abs() < 3.5 * found["log_evidence_se"]
    assert is_right[1:].all() and (is_right[0] or result.method[0] != "importance")


@pytest.mark.parametrize(("dim", "differentiable"), [(1, True), (2, False), (20, True), (60, True)])
def test_suspect_data_get_the_mode_that_the_guide_misses(dim, differentiable):
    count = 1 if dim > 40 else 3
    target, guide = two_modes(dim, count, is_differentiable=differentiable), toys.guide(-4, 0.22, dim, count)
    result = climb(target, guide, True)
    assert result.passed.all()
    assert ((result.draws[..., 0] > 0).float().mean(1) - 0.7).abs().max() < 0.06


def test_modes_that_chains_cannot_cross_are_weighed_in_400_dimensions():
    def log_density(z):
        return torch.logaddexp(log_normal(z, -1, 0.3).sum(-1), log_normal(z, 1, 0.3).sum(-1) + math.log(3))

    result = climb(toys.target(log_density, 400), toys.guide(-1, 0.3, 400), True)
    assert result.passed.all()
    assert (result.draws[..., 0] > 0).float().mean().item() == pytest.approx(0.75, abs=0.04)
    assert result.diagnostics["log_evidence"].item() == pytest.approx(math.log(4), abs=0.1)


def test_the_search_takes_few_calls_and_spares_the_other_data_sets():
    hard, calls = awkward_regressions()[0], []

    def log_density(z, rows):
        calls.append(rows.tolist())
        return hard.select(rows)(z) if rows.tolist() == [0] else -z.square().sum(-1) / 2

    target = FunctionDensity(log_density, 50, 3, lambda rng, rows, n: hard.select(rows).dispersed(RNG, n))
    result = run_ladder(RNG, target, toys.guide(0, 1.1, 3, 50), torch.arange(50) == 0, 1000)
    assert result.passed.all()
    assert result.proposal[0] != "guide" and result.proposal[1:] == 49 * ["guide"]
    assert len(calls) < 1000
    assert [rows for rows in calls if rows != [0]] == [list(range(1, 50))]


def test_more_modes_than_can_be_listed_fail():
    assert not climb(toys.target(lambda z: log_normal(z.abs(), 3, 0.1).sum(-1), 6)).passed.any()


@pytest.mark.parametrize("guide", [None, toys.guide(0, 1.0, 90)])
def test_a_hierarchy_of_90_dimensions_passes_by_hmc(guide):
    target, mean, sd = hierarchy(88)
    result = climb(target, guide)
    assert result.passed.all()
    assert (result.method, result.proposal) == (["hmc"], ["none"])
    assert_right(result.draws[..., :2], mean, sd)


def test_1000_dimensions_are_sampled_from_a_guide_1000_sds_off():
    sd = torch.logspace(-2, 1, 1000)
    result = climb(toys.normal_target(10, sd, 1000), toys.guide(0, 1.0, 1000))
    assert result.passed.all()
    assert_right(result.draws, 10, sd, mean_error=0.2)


@pytest.mark.parametrize(("dim", "count"), [(2, 20), (10, 1)])
def test_a_centred_funnel_is_right_or_fails(dim, count):
    def log_density(z):
        return log_normal(z[..., 0], 0, 3.0) + log_normal(z[..., 1:], 0, (z[..., :1] / 2).exp()).sum(-1)

    result = climb(
        toys.target(log_density, dim, count), toys.guide(0, 2.0, dim, count), budget=Budget(5 / count)
    )
    neck = result.draws[..., 0] / 3
    right = (neck.mean(1).abs() < 0.25) & (neck.std(1).log().abs() < 0.2)
    assert (right | ~result.passed).all()


def test_rounding_noise_in_a_far_tail_is_no_mode():
    y = torch.distributions.NegativeBinomial(4.0, logits=torch.tensor(1.5)).sample((40,))

    def log_density(z):  # the log mean and the log shape
        mean, shape = z[..., None].unbind(-2)
        counts = torch.distributions.NegativeBinomial(shape.exp(), logits=mean - shape, validate_args=False)
        return counts.log_prob(y).sum(-1) + log_normal(z, 0, 10.0).sum(-1)

    grid = torch.cartesian_prod(torch.linspace(2, 4, 100), torch.linspace(-1, 4, 100))
    weights = log_density(grid).softmax(0)
    mean = weights @ grid
    result = climb(toys.target(log_density, 2, 10, spread=10.0))
    assert result.passed.all()
    assert_right(result.draws, mean, (weights @ (grid - mean) ** 2).sqrt())


def test_metropolis_takes_over_where_the_density_has_steps():
    result = climb(toys.target(lambda z: log_normal(z.round(), 2, 0.4).sum(-1) + 0 * z.sum(-1), 12))
    assert result.passed.all()
    offsets = torch.arange(-3.0, 4.0)
    variance = (log_normal(offsets, 0, 0.4).softmax(0) * offsets**2).sum() + 1 / 12
    assert_right(result.draws, 2, variance.sqrt())


@pytest.mark.parametrize(("dim", "differentiable"), [(3, False), (8, False), (10, True), (60, True)])
def test_a_slow_model_is_rationed(dim, differentiable):
    sizes = []

    def log_density(z):
        sizes.append(z.shape[1])
        return log_normal(z, 1, 0.5).sum(-1)

    result = climb(toys.target(log_density, dim, is_differentiable=differentiable, cost=lambda n: 2e-3 * n))
    assert result.passed.all()
    assert_right(result.draws, 1, 0.5)
    assert sum(sizes) < 40_000


@pytest.mark.parametrize("dim", [2, 50])
def test_a_broken_data_set_fails_alone(dim):
    def broken(values, rows, row):
        return values * torch.where(rows == row, math.nan, 1.0).view(-1, *[1] * (values.dim() - 1))

    def noise(row):
        return lambda rng, rows, n: broken(torch.randn(len(rows), n, dim), rows, row)

    target = FunctionDensity(lambda z, rows: broken(log_normal(z, 5, 0.1).sum(-1), rows, 0), 4, dim, noise(1))
    result = climb(target, FunctionApproximation(4, noise(2)), budget=Budget(5.0))
    assert result.passed.tolist() == [False, True, True, True]
    assert "no_density" in codes(result)
    assert_right(result.draws[1:], 5, 0.1)


def test_wild_scales_and_correlation():
    sd, correlation = torch.logspace(-4, 4, 6), torch.eye(6, dtype=torch.float64)
    correlation[[0, 5, 2, 3], [5, 0, 3, 2]] = 0.99999
    whitening = torch.linalg.cholesky(correlation).inverse().float()
    result = climb(toys.target(lambda z: -((z / sd - 5) @ whitening.T).square().sum(-1) / 2, 6, 2))
    assert result.passed.all()
    assert_right((result.draws / sd - 5) @ whitening.T, 0, 1)


@pytest.mark.parametrize(
    "log_density",
    [
        lambda z: -z.sum(-1).square(),
        lambda z: torch.zeros(z.shape[:2]),
        lambda z: torch.nn.functional.logsigmoid(z[..., 0]) - z[..., 1].square(),
    ],
    ids=["ridge", "flat", "plateau"],
)
def test_an_improper_posterior_fails(log_density):
    assert not climb(toys.target(log_density, 2, 2), budget=Budget(2.0)).passed.any()


def test_float64_resolves_a_unit_spread_near_1e10():
    target = FunctionDensity(
        lambda z, rows: log_normal(z, 1e10, 1.0).sum(-1),
        1,
        2,
        lambda rng, rows, n: torch.randn(1, n, 2).double(),
    )
    result = climb(target)
    assert result.passed.all()
    assert {value.dtype for value in [result.draws, *result.diagnostics.values()]} == {torch.float64}
    assert_right(result.draws, 1e10, 1)


@pytest.mark.parametrize("guided", [True, False])
@pytest.mark.parametrize(("loc", "offset"), [(1e7, 0.0), (0.0, -2e7)], ids=["draws", "density"])
def test_what_float32_cannot_hold_fails_and_names_it(guided, loc, offset):
    loc = torch.tensor([0.0, loc])
    target = toys.target(lambda z: log_normal(z, loc, 1.0).sum(-1) + offset, 2)
    result = climb(target, toys.guide(loc, 1.1, 2) if guided else None, budget=Budget(1.0))
    assert not result.passed.any()
    failure = next(
        x for x in result.failures[0] if x.code == ("coarse_density" if offset else "coarse_draws")
    )
    assert failure.values[0] == "float32"
    assert offset or failure.at_fault.tolist() == [False, True]


def test_a_deadline_gives_the_highest_points_so_far():
    result = climb(toys.normal_target(2, 0.5, 2, 3), budget=Budget(deadline=time.monotonic()))
    assert not result.passed.any()
    assert result.has_failed("deadline").all()
    assert (result.draws.mean(1) - 2).abs().max() < 1


def test_an_error_in_a_samplers_linear_algebra_fails_only_its_data_set():
    class Fragile(WeighModes):
        def __call__(self, job, last):
            if 1 in job.target.rows:
                torch.linalg.cholesky(-torch.eye(2))
            return super().__call__(job, last)

    result = climb(toys.normal_target(0, 1.0, 2, 3), samplers=[Fragile()])
    assert result.passed.tolist() == [True, False, True]
    assert "numerical" in codes(result, 1)


@pytest.mark.parametrize("dim", [1, 5, 30])
def test_the_slab_round_a_spike_is_kept_although_it_has_no_peak_of_its_own(dim):
    def log_density(z):
        return torch.logaddexp(log_normal(z, 0, 0.01).sum(-1), log_normal(z, 0, 1.0).sum(-1))

    def dispersed(rng, rows, n):
        return torch.randn(1, n, dim) * torch.where(torch.rand(1, n, 1) < 0.5, 0.01, 1.0)

    result = climb(FunctionDensity(lambda z, rows: log_density(z), 1, dim, dispersed))
    assert result.passed.all()
    assert (result.draws.abs().amax(2) < 0.05).float().mean().item() == pytest.approx(0.51, abs=0.07)


def test_witnesses_show_a_tail_that_the_weights_do_not():
    def log_density(z):
        return torch.logaddexp(log_normal(z, 0, 1.0).sum(-1), log_normal(z, 9, 3.0).sum(-1) + math.log(0.1))

    target, proposal = Target.of(RNG, toys.target(log_density, 8)), toys.guide(0, 1.1, 8)
    exact = torch.cat([torch.randn(1, 100, 8), 9 + 3 * torch.randn(1, 10, 8)], 1)
    assert importance_sample(target, proposal, 1000, "guide").passed.all()
    witnesses = target(exact) - log_normal(exact, 0, 1.1).sum(-1)
    assert codes(importance_sample(target, proposal, 1000, "guide", witnesses)) == {"tail"}
    assert importance_sample(target, proposal, 1000, "guide", witnesses[:, :100]).passed.all()


@pytest.mark.parametrize(("weights", "loses"), [([0.94, 0.06], False), ([1.0, 0.0], True)])
def test_a_guide_that_drops_a_minor_mode_is_found_out(weights, loses):
    def log_density(z):
        return torch.logaddexp(
            log_normal(z, 2, 0.05).sum(-1), log_normal(z, -2, 0.05).sum(-1) + math.log(0.06)
        )

    loc, scale = (
        torch.tensor([2.0, -2.0]).view(1, 2, 1).expand(20, 2, 2),
        0.05 * torch.eye(2).expand(20, 2, 2, 2),
    )
    guide = StudentMixture(loc, scale, torch.tensor(weights).expand(20, 2))
    assert loses_mass(RNG, toys.target(log_density, 2, 20), guide) == loses


def test_a_seed_repeats():
    results = []
    for _ in range(2):
        with seeded(1):
            results.append(climb(two_modes(2, 2), toys.guide(0, 1.0, 2, 2), True, 10))
    assert torch.equal(results[0].draws, results[1].draws)


@pytest.mark.parametrize("density", [True, False])
@pytest.mark.parametrize(
    ("loc", "scale", "fault"), [(0.05, 1.03, ""), (0.35, 1.0, "means"), (0, 0.73, "sds"), (0, 1.35, "sds")]
)
def test_raw_draws_pass_only_if_their_moments_are_right(density, loc, scale, fault):
    result = check_raw(
        RNG, toys.normal_target(0, 1.0, 3, 20), toys.guide(loc, scale, 3, 20, density), None, 3
    )
    assert result.draws.shape == (20, 3, 3)
    assert set(result.method) == {"guide"}
    assert (result.passed == (not fault)).all()
    assert all(own[0][:2] == ("raw", (fault,)) for own in result.failures if fault)


def test_raw_draws_fail_for_a_missing_correlation_or_mode():
    correlated = torch.distributions.MultivariateNormal(torch.zeros(2), torch.tensor([[1, 0.8], [0.8, 1]]))
    result = check_raw(RNG, toys.target(correlated.log_prob, 2), toys.guide(0, 1.0, 2), None, 1000)
    assert result.failures[0][0].values == ("correlations",)
    result = check_raw(RNG, two_modes(2), toys.guide(-4, 0.2, 2), torch.tensor([True]), 1000)
    assert not result.passed.any()
    assert_right(result.draws, -4, 0.2)


@pytest.mark.parametrize(
    ("count", "num_draws", "warmup_steps", "message"),
    [(0, 10, None, "data set"), (1, 0, None, "draws"), (1, 10, -1, "warmup_steps")],
)
def test_bad_sizes_are_named(count, num_draws, warmup_steps, message):
    with pytest.raises(ValueError, match=message):
        climb(toys.normal_target(0, 1.0, 1, count), num_draws=num_draws, warmup_steps=warmup_steps)


def test_scouts_that_have_arrived_do_not_wait_for_those_of_other_data_sets():
    calls, centres = [], torch.tensor([0.0, 0.0, 300.0, 0.0])[:, None, None]

    def log_density(z, rows):
        calls.append(rows.tolist())
        return -30 * (1 + (z - centres[rows]).square()).sqrt().sum(-1)

    target = FunctionDensity(log_density, 4, 2, lambda rng, rows, n: torch.randn(len(rows), n, 2))
    points = Scouts.sent(HMC(), Target.of(RNG, target), None, 64).points()
    assert [2] in calls and ((points - centres).abs().median(1).values < 2).all()
