"""ScoreGuide(compose=...), trained very briefly, against exact posteriors."""

import math
from dataclasses import replace
from unittest import mock

import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import pyro_amortize as pa
from examples import many_groups
from pyro_amortize.guides.compose import proposing, recentring
from tests.helpers import RNG

pytestmark = pytest.mark.filterwarnings("ignore:Only the global sites")


def fitted(model, *args, plate="rows", steps=200, observed=None, **options):
    guide = pa.ScoreGuide(model, compose=plate, observed=observed, width=16, blocks=1)
    return guide.fit(args, max_steps=steps, seed=0, disable_progbar=True, **options)


def run(guide, *args, **options):
    mcmc = pa.Amortized(guide, seed=0, disable_progbar=True, **options)
    mcmc.run(*args)
    return mcmc


def assert_close(draws, mean, sd, gap=0.5):
    assert abs(draws.double().mean() - mean) < gap * sd
    assert abs(draws.std() / sd - 1) < 0.2


def with_prior(prior):
    def model(x, y):
        slope = pyro.sample("slope", prior)
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(slope * x, 1.0), obs=y)

    return model


line = with_prior(dist.Uniform(-2.0, 2.0))


def line_data(count, slope=0.7):
    x = torch.randn(count)
    return x, slope * x + torch.randn(count)


def line_posterior(x, y, lower=-2.0):
    mean, sd = float(x @ y / (x @ x)), float(x @ x) ** -0.5
    exact = stats.truncnorm((lower - mean) / sd, (2 - mean) / sd, mean, sd)
    return exact.mean(), exact.std()


@pytest.fixture(scope="module")
def rows():
    torch.manual_seed(0)
    return fitted(line, *line_data(500), steps=500)


@pytest.fixture(scope="module")
def counts():
    return fitted(many_groups.model, many_groups.simulate(1000, 0), plate="groups", steps=400)


@pytest.mark.parametrize("count", [1, 10, 100, 3000])
def test_rows_are_pooled_under_a_uniform_prior(rows, count):
    data = line_data(count)
    mcmc = run(rows, *data, check=False)
    assert (mcmc.diagnostics()["method"], mcmc.diagnostics()["verdict"]) == ("recentred", "unchecked")
    assert_close(mcmc.get_samples()["slope"], *line_posterior(*data))


def test_recentring_removes_a_bias_that_fails_the_raw_draws(counts):
    y = many_groups.simulate(5000, 1)
    exact = many_groups.reference(y)
    with pytest.warns(pa.PosteriorWarning):
        raw = run(counts, y, refine=False, local_sites=False)
    assert many_groups.errors(raw.get_samples(), exact)[0] > 1
    mcmc = run(counts, y, local_sites=False)
    gap, ratio = many_groups.errors(mcmc.get_samples(), exact)
    assert gap < 0.5 and ratio < 0.2
    assert mcmc.diagnostics()["verdict"] == "unchecked" and mcmc.diagnostics()["simulated_groups"] >= 200_000
    assert list(mcmc.to_arviz()["posterior"].data_vars) == ["centre", "spread"]
    with pytest.raises(ValueError, match="local_sites=True"):
        mcmc.to_arviz(posterior_predictive=True)


def test_a_small_hierarchy_is_checked_against_its_density(counts):
    y = many_groups.simulate(12, 1)
    checked = run(counts, y)
    assert checked.diagnostics()["verdict"] == "pass"
    assert many_groups.errors(checked.get_samples(), many_groups.reference(y))[0] < 0.15
    assert checked.to_arviz()["posterior"]["log_rate"].dims == ("chain", "draw", "groups")
    exact = checked.get_samples()["log_rate"]
    for draws in (run(counts, y, check=False).get_samples(), counts.posterior(y).sample(1000)):
        for drawn, right in zip(draws["log_rate"].T, exact.T, strict=True):
            assert_close(drawn, right.mean(), right.std())


def test_many_data_sets_of_different_sizes(rows):
    datasets = [line_data(20, -1.0), line_data(50, 1.0), line_data(20, 0.0)]
    mcmc = pa.Amortized(rows, seed=0, disable_progbar=True)
    mcmc.run_many(datasets)
    assert list(mcmc.diagnostics()["verdict"]) == ["pass"] * 3
    for draws, data in zip(mcmc.get_samples()["slope"].T, datasets, strict=True):
        assert_close(draws, *line_posterior(*data), gap=0.15)


def test_a_simulator_with_no_density_is_composed():
    def model(y):
        mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Delta(mean + torch.randn(len(y))), obs=y)

    y = 0.5 + torch.randn(2000)
    mcmc = run(fitted(model, y), y)
    assert_close(mcmc.get_samples()["mean"], y.sum() / 2001, 2001**-0.5)


def test_masked_groups_and_an_example_without_data():
    def model(count, present, y=None):
        mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", count, dim=-2), pyro.plate("repeats", 2), pyro.poutine.mask(mask=present):
            pyro.sample("y", dist.Normal(mean, 1.0), obs=y)

    present = torch.rand(400, 2) < 0.7
    y = (0.5 + torch.randn(400, 2)).masked_fill(~present, math.nan)
    guide = fitted(model, 400, present, observed=["y"])
    precision = 1 + int(present.sum())
    draws = run(guide, 400, present, y, check=False).get_samples()["mean"]
    assert_close(draws, y.nansum() / precision, precision**-0.5)


def test_tilts_and_new_priors_apply_to_the_global_sites(rows):
    x, y = line_data(400)
    edge = line_posterior(x, y)[0]
    mcmc = run(rows, x, y, check=False, tilt=lambda draw: torch.where(draw["slope"] > edge, 0.0, -math.inf))
    assert_close(mcmc.get_samples()["slope"], *line_posterior(x, y, edge))

    prior = dist.TransformedDistribution(dist.Beta(300.0, 200.0), dist.transforms.AffineTransform(-2.0, 4.0))
    prior.__class__ = type("Stretched", (type(prior),), {"support": dist.Uniform(-2.0, 2.0).support})
    grid = torch.linspace(0, 1, 2000)
    weights = (prior.log_prob(grid) - (y - grid[:, None] * x).square().sum(1) / 2).softmax(0)
    mean = weights @ grid
    draws = run(rows, x, y, check=False, model=with_prior(prior)).get_samples()["slope"]
    assert_close(draws, mean, (weights @ (grid - mean).square()).sqrt())
    with pytest.raises(pa.UnsupportedModelError, match="supports"):
        run(rows, x, y, model=with_prior(dist.Uniform(0.0, 1.0)))


def test_data_that_the_model_cannot_have_made_fail(rows):
    x, y = line_data(2000)
    with pytest.warns(pa.PosteriorWarning):
        assert run(rows, x, y + 1.0, check=False).diagnostics()["outlier_p"] < 1e-4
    with pytest.warns(pa.PosteriorWarning):
        assert not run(rows, 30 * x[:50], y[:50], check=False).diagnostics()["in_range"]


def test_modes_that_the_network_cannot_weigh_fail():
    def model(y):
        root = pyro.sample("root", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(root**2, 1.0), obs=y)

    y = 1.5 + torch.randn(1000)
    guide = fitted(model, y)
    with pytest.warns(pa.PosteriorWarning):
        run(guide, y, check=False)


def normal_pool(y, bias, gain=1.0):
    """Rows y ~ N(theta, 1), whose learned score is gain * (y - theta) + bias."""
    return recentring.Pool(
        phi=torch.stack([y, torch.ones_like(y)], 1),
        psi=lambda theta: torch.cat([gain * theta, bias * theta - gain * theta**2 / 2], 1),
        log_prior=lambda theta: -(theta[:, 0] ** 2) / 2,
        spread=torch.ones(1).double(),
        simulate=lambda rng, theta, n: [torch.stack([theta.float() + torch.randn(n), torch.ones(n)], 1)],
    )


@settings(max_examples=8)
@given(st.floats(-0.5, 0.5), st.floats(0.8, 1.25))
def test_recentring_undoes_any_bias_and_gain(bias, gain):
    torch.manual_seed(0)
    y = 0.3 + torch.randn(2000)
    found = recentring.recentre(RNG, normal_pool(y, bias, gain), (y.mean() + bias / gain).double()[None])
    assert found.settled and abs(found.loc - y.sum() / 2001) < 0.5 * 2001**-0.5
    assert abs(found.scale * 2001**0.5 - 1) < 0.1


def unsettled(*given):
    return replace(recentring.recentre(*given), settled=False)


def test_recentring_that_drifts_or_finds_no_information_does_not_settle(rows):
    y, start = torch.randn(2000), torch.zeros(1).double()
    pool = normal_pool(y, 0.0)
    drifting = replace(
        pool, simulate=lambda rng, theta, n: pool.simulate(rng, theta + 3 * torch.randn(()), n)
    )
    deaf = replace(pool, simulate=lambda rng, theta, n: pool.simulate(rng, 0 * theta, n))
    assert (
        not recentring.recentre(RNG, drifting, start).settled
        and not recentring.recentre(RNG, deaf, start).settled
    )
    with mock.patch.object(proposing, "recentre", unsettled), pytest.warns(pa.PosteriorWarning):
        run(rows, *line_data(3000), check=False)


def test_training_costs_the_same_for_any_number_of_groups():
    guides = [fitted(line, *line_data(count), steps=2, num_simulations=600) for count in (1, 20, 50_000)]
    assert all("600 simulations" in guide.explain() for guide in guides)


def test_a_saved_guide_gives_the_same_draws(counts, tmp_path):
    counts.save(tmp_path / "guide")
    loaded, y = pa.load(tmp_path / "guide", many_groups.model), many_groups.simulate(80, 1)
    first, second = (run(guide, y, check=False, num_samples=50).get_samples() for guide in (counts, loaded))
    assert isinstance(loaded, pa.ScoreGuide) and all(torch.equal(first[name], second[name]) for name in first)


def coupled(link):
    def model(y):
        mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", link(mean, pyro.sample("effect", dist.Normal(0.0, 1.0))), obs=y)

    return model


@pytest.mark.parametrize(
    "link",
    [
        lambda mean, effect: dist.Normal(mean + effect.cumsum(0), 1.0),
        lambda mean, effect: dist.Normal(mean + effect - effect.mean(), 1.0),
        lambda mean, effect: dist.Normal(mean + effect, len(effect) ** 0.5),
        lambda mean, effect: dist.Delta(mean + effect + torch.randn(())),
    ],
)
def test_groups_that_are_not_independent_are_refused(link):
    with pytest.raises(pa.UnsupportedModelError, match="not independent"):
        fitted(coupled(link), torch.randn(100))


def test_what_cannot_be_composed_is_refused_by_name():
    def long_form(group, y):
        mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
        with pyro.plate("groups", 4):
            effect = pyro.sample("effect", dist.Normal(mean, 1.0))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(effect[group], 1.0), obs=y)

    with pytest.raises(pa.UnsupportedModelError, match=r"no such plate.*rows"):
        fitted(line, *line_data(5), plate="groups")
    with pytest.raises(pa.UnsupportedModelError, match="Pad and mask"):
        fitted(long_form, torch.arange(12) % 4, torch.randn(12), plate="groups")
    with pytest.raises(pa.UnsupportedModelError, match="sizes="):
        fitted(line, *line_data(5), sizes=(2, 9))
    with pytest.raises(ValueError, match="solver"):
        pa.ScoreGuide(line, compose="rows", solver="sde")
