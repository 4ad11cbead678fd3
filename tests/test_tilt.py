"""tilt= and model=, against exact answers for a normal mean in two dimensions."""

import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import pyro_amortize as pa
from pyro_amortize.samplers.smc import family_ess, temper
from tests.helpers import RNG

Y = torch.tensor([1.0, -0.5])
MEAN, SD = Y / 2, math.sqrt(0.5)
EDGE = float(MEAN[0]) + SD * stats.norm.isf(0.001)


def with_prior(prior, likelihood_free=False, noise=1.0):
    def model(y):
        theta = pyro.sample("theta", prior.expand([2]).to_event(1))
        pyro.deterministic("total", theta.sum(-1), event_dim=0)
        if likelihood_free:
            pyro.sample("y", dist.Delta(theta + noise * torch.randn(2), event_dim=1), obs=y)
        else:
            pyro.sample("y", dist.Normal(theta, noise).to_event(1), obs=y)

    return model


model = with_prior(dist.Normal(0.0, 1.0))


def fitted(family, model=model, steps=100, **options):
    guide = family(model, **options)
    return guide.fit((Y,), num_simulations=20_000, max_steps=steps, seed=0, disable_progbar=True)


@pytest.fixture(scope="module")
def flow():
    return fitted(pa.FlowGuide, steps=300)


@pytest.fixture(scope="module")
def score():
    return fitted(pa.ScoreGuide, width=16, blocks=1)


def run(guide, y=Y, **options):
    mcmc = pa.Amortized(guide, seed=1, disable_progbar=True, **options)
    mcmc.run(y)
    return mcmc.get_samples()["theta"], mcmc.diagnostics()


def above(edge):
    return lambda draw: torch.where(draw["theta"][0] > edge, 0.0, -math.inf)


def truncated(edge, mean=float(MEAN[0])):
    exact = stats.truncnorm((edge - mean) / SD, math.inf, mean, SD)
    return exact.mean(), exact.std()


def assert_close(draws, mean, sd, gap=0.2):
    assert abs(draws.mean() - mean) < gap * sd
    assert abs(draws.std() / sd - 1) < 0.2


@pytest.mark.parametrize(("check", "verdict"), [(True, "pass"), (False, "unchecked")])
@pytest.mark.parametrize("edge", [0.5, EDGE])
def test_an_indicator_gives_the_truncated_posterior(flow, check, verdict, edge):
    theta, checks = run(flow, tilt=above(edge), check=check)
    assert checks["verdict"] == verdict and theta[:, 0].min() > edge
    assert check or checks["method"] == ("smc" if edge == EDGE else "importance")
    # Without the density, a tail is only as good as this briefly trained guide's.
    assert_close(theta[:, 0], *truncated(edge), gap=0.2 if check else 0.3)
    assert_close(theta[:, 1], MEAN[1], SD, gap=0.2 if check else 0.4)


def test_correction_removes_the_bias_of_guidance(score):
    def tilt(draw):
        return -2 * (draw["theta"][0] - 3.5) ** 2

    mean, sd = (2 * 0.5 + 4 * 3.5) / 6, 6**-0.5
    theta, checks = run(score, tilt=tilt, check=False)
    assert (checks["method"], checks["verdict"]) == ("smc", "unchecked")
    assert_close(theta[:, 0], mean, sd, gap=0.3)
    plain, checks = run(score, tilt=tilt, guidance="uncorrected")
    assert checks["verdict"] == "unchecked" and abs(plain[:, 0].mean() - mean) > 0.6 * sd
    assert_close(run(score, tilt=tilt, guidance="uncorrected", guidance_strength=0)[0][:, 0], 0.5, SD)


@given(st.floats(0, 4.5), st.integers(1, 4))
def test_tempering_gives_both_tails_of_a_normal(edge, dim):
    torch.manual_seed(0)
    x, _ = temper(RNG, lambda x: torch.where(x[:, 0].abs() > edge, 0.0, -math.inf), torch.empty(2000, dim))
    exact = stats.truncnorm(edge, math.inf)
    assert_close(x[:, 0].abs(), exact.mean(), exact.std())
    assert abs((x[:, 0] > 0).float().mean() - 0.5) < 0.1


def test_relatives_that_never_mixed_count_as_one():
    family = torch.arange(2000) % 40
    assert family_ess(torch.randn(40, 1)[family], family) < 50
    assert family_ess(torch.randn(2000, 1), family) > 1000


@pytest.mark.parametrize("check", [True, False])
def test_each_of_many_data_sets_is_tilted(flow, check):
    mcmc = pa.Amortized(flow, tilt=above(0.8), check=check, seed=0, disable_progbar=True)
    mcmc.run_many([(Y,), (-Y,), (2 * Y,)])
    for draws, mean in zip(mcmc.get_samples()["theta"][..., 0].T, (0.5, -0.5, 1.0), strict=True):
        assert_close(draws, *truncated(0.8, mean))


def test_a_consistency_guide_is_tilted():
    guide = fitted(pa.ConsistencyGuide, width=16, blocks=1)
    theta, checks = run(guide, tilt=above(2.2), check=False)
    assert checks["method"] == "smc"
    assert_close(theta[:, 0], *truncated(2.2), gap=0.3)


def test_a_tilt_may_branch_and_read_deterministic_sites(flow):
    theta, _ = run(flow, tilt=lambda draw: 0.0 if draw["total"] > 0.25 else -math.inf, check=False)
    assert_close(theta.sum(1), 0.25 + math.sqrt(2 / math.pi), math.sqrt(1 - 2 / math.pi))


@pytest.mark.parametrize(("check", "verdict"), [(True, "pass"), (False, "unchecked")])
def test_raw_draws_are_only_judged_by_the_tilt(flow, check, verdict):
    with pytest.warns(pa.PosteriorWarning):
        theta, checks = run(flow, tilt=above(0.5), refine=False, check=check)
    assert checks["method"] == "guide"
    assert_close(theta[:, 0], 0.5, SD)
    assert run(flow, tilt=above(-5.0), refine=False, check=check)[1]["verdict"] == verdict


def test_a_tilt_beyond_the_guides_reach_fails_without_the_density(flow):
    def tilt(draw):
        return 14 * draw["theta"][0]

    with pytest.warns(pa.PosteriorWarning):
        run(flow, tilt=tilt, check=False)
    theta, checks = run(flow, tilt=tilt)
    assert checks["verdict"] == "pass"
    assert_close(theta[:, 0], 7.5, SD)


def test_collapsed_weights_fail(flow):
    with pytest.warns(pa.PosteriorWarning):
        run(
            flow,
            tilt=lambda draw: 300 * (1e4 * draw["theta"]).sin().sum() ** 3 * draw["theta"][0].cos(),
            check=False,
        )


@pytest.mark.parametrize("check", [True, False])
@pytest.mark.parametrize(
    ("tilt", "message"),
    [
        (lambda draw: draw["theta"][0].log(), "NaN"),
        (lambda draw: draw["theta"], "scalar"),
        (lambda draw: None, "scalar"),
        (lambda draw: draw["theta"][0] > 0, "boolean"),
        (lambda draw: -math.inf, "minus infinity everywhere"),
        (lambda draw: draw["y"].sum(), "reads the site 'y'"),
    ],
)
def test_bad_tilts_are_refused(flow, tilt, message, check):
    with pytest.raises(ValueError, match=message):
        run(flow, tilt=tilt, check=check)


def test_uncorrected_guidance_is_refused_where_it_cannot_work(flow, score):
    with pytest.raises(pa.UnsupportedModelError, match="ScoreGuide"):
        run(flow, tilt=lambda draw: draw["theta"][0], guidance="uncorrected")
    with pytest.raises(ValueError, match="gradient"):
        run(score, tilt=above(0.0), guidance="uncorrected")
    with pytest.raises(ValueError, match="needs tilt="):
        pa.Amortized(score, guidance="uncorrected")


@pytest.fixture(scope="module")
def simulator():
    return fitted(pa.FlowGuide, with_prior(dist.Normal(0.0, 1.0), True))


def test_a_new_prior_needs_no_likelihood(flow, simulator):
    for guide, likelihood_free in ((flow, False), (simulator, True)):
        theta, checks = run(guide, model=with_prior(dist.Normal(0.8, 0.5), likelihood_free), check=False)
        assert checks["verdict"] == "unchecked"
        for draws, y in zip(theta.T, Y, strict=True):
            assert_close(draws, (4 * 0.8 + y) / 5, 5**-0.5, gap=0.15)


def test_a_new_prior_may_have_a_smaller_support(simulator):
    theta, _ = run(simulator, model=with_prior(dist.Exponential(1.0), True))
    exact = stats.halfnorm()
    assert theta.min() > 0
    assert_close(theta[:, 0], exact.mean(), exact.std())


def test_a_new_likelihood_is_refused_without_a_density(simulator):
    with pytest.raises(pa.UnsupportedModelError, match="site 'y'"):
        run(simulator, model=with_prior(dist.Normal(0.0, 1.0), True, noise=2.0))


def test_new_mass_is_warned_of(flow):
    with pytest.warns(UserWarning, match="far in the tails"):
        theta, checks = run(flow, model=with_prior(dist.Normal(6.0, 1.0)))
    assert checks["verdict"] == "pass"
    assert_close(theta[:, 0], 3.5, SD)

    positive = fitted(pa.FlowGuide, with_prior(dist.HalfNormal(1.0)))
    with pytest.warns(UserWarning, match="outside the support"), pytest.warns(pa.PosteriorWarning):
        assert run(positive, model=model, check=False)[1]["verdict"] == "fail"
