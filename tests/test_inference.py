import copy
import warnings

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import Importance, Predictive, Trace_ELBO

import pyro_amortize as pa
from pyro_amortize.guides.npe.network import PosteriorAmortizer
from tests.helpers import (
    assert_near,
    exact_slope,
    fitted,
    grid_moments,
    line,
    normal_mean,
    ran,
)

X = torch.linspace(-1.3, 1.7, 10)
Y = 0.8 * X + torch.arange(10.0).sin()
LOG_EVIDENCE = dist.MultivariateNormal(torch.zeros(10), 4 * X.outer(X) + torch.eye(10)).log_prob(Y).item()


@pytest.fixture(scope="module")
def guide():
    return fitted(line, X, Y, steps=500)


def test_the_swap_trains_first_and_matches_the_exact_posterior(capsys):
    mcmc = pa.Amortized(pa.FlowGuide(line), num_samples=1000, num_chains=2, fit_options={"max_steps": 30})
    mcmc.run(X, y=Y)
    assert_near(mcmc.get_samples()["slope"], *exact_slope(X, Y))
    assert mcmc.get_samples(group_by_chain=True)["slope"].shape == (2, 1000)
    assert mcmc.get_samples(7)["slope"].shape == (7,)
    checks = mcmc.diagnostics()
    assert checks["verdict"] == "pass" and checks["slope"]["r_hat"] < 1.02
    assert abs(checks["log_evidence"] - LOG_EVIDENCE) < 4 * checks["log_evidence_se"] + 1e-3
    assert abs(mcmc.mode()["slope"] - exact_slope(X, Y)[0]) < 2e-3
    mcmc.summary()
    assert "Verdict: pass" in capsys.readouterr().out
    assert mcmc.guide.history[-1].step == 30


def test_raw_draws_serve_a_new_x(guide):
    x = torch.randn(10)
    y = -x + torch.randn(10)
    mcmc = ran(guide, x, y, refine=False)
    assert_near(mcmc.get_samples()["slope"], *exact_slope(x, y), 0.2, 0.15)
    checks = mcmc.diagnostics()
    assert (checks["method"], checks["verdict"], checks["in_range"]) == ("guide", "pass", True)


def test_a_planted_error_fails_raw_and_is_mended_by_refinement(guide):
    guide = copy.deepcopy(guide)
    guide.trained.amortizer.main.preconditioner.loc_weights[0] += exact_slope(X, Y)[1]
    with pytest.warns(pa.PosteriorWarning, match="failed"):
        assert ran(guide, X, Y, refine=False).diagnostics()["verdict"] == "fail"
    assert_near(ran(guide, X, Y).get_samples()["slope"], *exact_slope(X, Y))


def test_without_a_check_the_verdict_is_never_pass(guide):
    assert ran(guide, X, Y, check=False).diagnostics()["verdict"] == "unchecked"
    for x, y in [(X, Y + 40), (X.repeat(10), Y.repeat(10))]:
        with pytest.warns(pa.PosteriorWarning):
            ran(guide, x, y, check=False)
        assert_near(ran(guide, x, y).get_samples()["slope"], *exact_slope(x, y))


def test_it_is_a_pyro_guide(guide):
    importance = Importance(line, guide, num_samples=100).run(X, Y)
    assert importance.get_log_normalizer() == pytest.approx(LOG_EVIDENCE, abs=0.05)
    elbo = Trace_ELBO(num_particles=500, vectorize_particles=True, max_plate_nesting=1)
    assert -elbo.loss(line, guide, X, Y) == pytest.approx(LOG_EVIDENCE, abs=0.05)
    for parallel in (False, True):
        predictive = Predictive(line, guide=guide, num_samples=300, return_sites=["slope"], parallel=parallel)
        assert_near(predictive(X, Y)["slope"].flatten(), *exact_slope(X, Y), 0.3, 0.2)


def test_prediction_at_new_inputs(guide):
    mean, sd = exact_slope(X, Y)
    new = torch.tensor([5.0, 10.0])
    through_guide = Predictive(line, guide=guide.posterior(X, Y), num_samples=300)
    through_draws = Predictive(line, ran(guide, X, Y, num_samples=300).get_samples())
    for predictive in (through_guide, through_draws):
        assert_near(predictive(new)["y"], mean * new, (1 + (sd * new) ** 2).sqrt(), 0.3, 0.2)
    with pytest.raises(pa.DataError, match=r"No data .* 'y'.*guide.posterior"):
        Predictive(line, guide=guide, num_samples=2)(new)


def test_the_density_integrates_to_one_at_any_scale():
    def model(y):
        small = pyro.sample("small", dist.LogNormal(-4.6, 0.2))
        bounded = pyro.sample("bounded", dist.Uniform(100.0, 300.0))
        pyro.sample("y", dist.Normal(100 * small + bounded / 100, 0.5), obs=y)

    y = torch.tensor([2.5, 3.0, 3.5])
    posterior = fitted(model, y).posterior(y)
    # The density may be unbounded at the prior's ends, so the cells shrink towards them.
    edges = torch.linspace(1e-4, 0.04, 300), 100 + 200 * torch.linspace(-9, 9, 300).sigmoid()
    small, bounded = torch.meshgrid(*((e[1:] + e[:-1]) / 2 for e in edges), indexing="ij")
    density = posterior.log_prob({"small": small, "bounded": bounded}).exp()
    assert edges[0].diff() @ density @ edges[1].diff() == pytest.approx(1, abs=0.02)
    assert posterior.log_prob({"small": [-0.01, 0.01], "bounded": [200.0, 301.0]}).exp().sum() == 0


@pytest.mark.parametrize("n", [3, 1000])
def test_the_normal_gamma_map(n):
    def model(x):
        lam = pyro.sample("lam", dist.Gamma(1.0, 40.0))
        mu = pyro.sample("mu", dist.Normal(19.0, (10 * lam).rsqrt()))
        pyro.sample("x", dist.Normal(mu, lam.rsqrt()), obs=x)

    torch.manual_seed(42)
    x = dist.Normal(20.0, 5.0).sample((n, 1))
    mcmc = ran(fitted(model, x, steps=10), x)
    mode = mcmc.mode()
    expected = {3: (19.500, 4.779), 1000: (20.011, 5.021)}[n]
    assert (mode["mu"], mode["lam"].rsqrt()) == pytest.approx(expected, abs=0.005)
    assert mcmc.get_samples()["mu"].shape == (2000,)


def test_a_density_with_no_finite_mode_raises():
    def model(y):
        rate = pyro.sample("rate", dist.Gamma(0.5, 1.0))
        pyro.sample("y", dist.Poisson(rate), obs=y)

    with pytest.raises(ValueError, match="no finite mode"):
        ran(fitted(model, torch.zeros(3)), torch.zeros(3)).mode()


def test_a_support_that_depends_on_a_latent():
    def model(y):
        top = pyro.sample("top", dist.Gamma(4.0, 1.0))
        pyro.sample("y", dist.Normal(pyro.sample("u", dist.Uniform(0.0, top)), 0.3), obs=y)

    y = torch.tensor(3.0)
    draws = ran(fitted(model, y), y).get_samples()
    top, unit = torch.linspace(0.01, 25, 4000), dist.Normal(0.0, 1.0)
    likelihood = (unit.cdf((top - y) / 0.3) - unit.cdf(-y / 0.3)) / top
    assert_near(draws["top"], *grid_moments(top, dist.Gamma(4.0, 1.0).log_prob(top) + likelihood.log()))
    assert (draws["u"] < draws["top"]).all()


def test_simplex_and_correlation_sites():
    def model(labels, pairs):
        shares = pyro.sample("shares", dist.Dirichlet(torch.ones(3)))
        factor = pyro.sample("factor", dist.LKJCholesky(2, 1.0))
        pyro.sample("labels", dist.Categorical(shares), obs=labels)
        pyro.sample("pairs", dist.MultivariateNormal(torch.zeros(2), scale_tril=factor), obs=pairs)

    labels, pairs = torch.tensor([0, 0, 0, 1, 2, 0, 1]), torch.randn(12, 1) * 0.7 + 0.7 * torch.randn(12, 2)
    draws = ran(fitted(model, labels, pairs), labels, pairs).get_samples()
    exact = dist.Dirichlet(1.0 + labels.bincount())
    assert_near(draws["shares"], exact.mean, exact.stddev)
    rho = torch.linspace(-0.999, 0.999, 2000)[:, None]
    log_density = dist.Normal(rho * pairs[:, 0], (1 - rho**2).sqrt()).log_prob(pairs[:, 1]).sum(1)
    assert_near(draws["factor"][:, 1, 0], *grid_moments(rho[:, 0], log_density))


def from_dict(data):
    line(data["x"], data["y"])


def from_frame(frame):
    line(torch.tensor(frame["x"].to_numpy()), torch.tensor(frame["y"].to_numpy()))


def from_arrays(x, y):
    line(torch.as_tensor(np.array(x)), torch.as_tensor(np.array(y)))


@pytest.mark.parametrize(
    "model, pack",
    [
        (from_dict, lambda x, y: ({"x": x, "y": y},)),
        (from_frame, lambda x, y: (pd.DataFrame({"x": x.double(), "y": y.double()}, index=range(5, 15)),)),
        (from_arrays, lambda x, y: (x.tolist(), pd.Series(y.numpy()))),
        (line, lambda x, y: (x.double(), y.double())),
    ],
)
def test_data_come_in_any_form(model, pack):
    mcmc = pa.Amortized(fitted(model, *pack(X, Y), steps=10), 2000, seed=0)
    sets = [(X, Y), (-X, Y + X), (X.flip(0), 2 * Y)]
    mcmc.run_many([pack(*data) for data in sets])
    for index, data in enumerate(sets):
        assert_near(mcmc.get_samples()["slope"][:, index], *exact_slope(*data))


def test_data_come_by_closure_or_condition():
    for model, args in [(lambda: line(X, Y), ()), (pyro.condition(line, {"y": Y}), (X,))]:
        assert_near(ran(fitted(model, *args, steps=10), *args).get_samples()["slope"], *exact_slope(X, Y))


def test_a_guide_trains_without_data_and_takes_another_closure():
    blind = fitted(line, X, guide={"observed": ["y"]})
    assert_near(ran(blind, X, Y).get_samples()["slope"], *exact_slope(X, Y))
    other = ran(blind, X, model=pyro.condition(line, {"y": -Y}))
    assert_near(other.get_samples()["slope"], *exact_slope(X, -Y))


def test_float64_data_far_from_zero_lose_nothing():
    def model(y):
        mu = pyro.sample("mu", dist.Normal(torch.tensor(1e8, dtype=torch.float64), 2.0))
        pyro.sample("y", dist.Normal(mu, 1.0), obs=y)

    y = 1e8 + Y.double()
    draws = fitted(model, y, steps=100).posterior(y).sample(4000)["mu"]
    assert_near(draws - 1e8, *exact_slope(1, Y), 0.2, 0.15)


def test_constant_and_tiny_columns():
    def model(design, y):
        line(1e8 * design[:, 1] * design[:, 0], y)

    design = torch.stack([torch.ones(10), 1e-8 * X], 1)
    draws = fitted(model, design, Y, steps=300).posterior(design, Y).sample(4000)["slope"]
    assert_near(draws, *exact_slope(X, Y), 0.3, 0.2)


@pytest.mark.parametrize(
    "args, message",
    [
        ((X, Y.index_fill(0, torch.tensor(3), torch.nan)), "site 'y' hold NaN"),
        ((X.index_fill(0, torch.tensor(3), torch.inf), Y), "argument 'x' holds NaN or inf"),
        ((X, Y[:, None]), r"site 'y' .* broadcast to \(10, 10\)"),
        ((X, Y[:7]), "'x' has 10, 'y' has 7"),
        ((X[:0], Y[:0]), "'x' is empty"),
    ],
)
def test_bad_data_are_named_and_harm_nothing(guide, args, message):
    before = ran(guide, X, Y).get_samples()["slope"]
    with pytest.raises(pa.DataError, match=message):
        ran(guide, *args)
    assert torch.equal(before, ran(guide, X, Y).get_samples()["slope"])


@pytest.mark.parametrize(
    "likelihood, y",
    [
        (lambda p: dist.Poisson(p), [1.0, -1.0]),
        (lambda p: dist.Bernoulli(p), [1.0, 0.5]),
        (lambda p: dist.Binomial(torch.tensor([3.0, 3.0]), p), [1.0, 4.0]),
        (lambda p: dist.LogNormal(p, 1.0), [1.0, -2.0]),
        (lambda p: dist.Categorical(torch.stack([p, 1 - p])), [0, 2]),
    ],
)
def test_data_outside_the_support_are_refused_before_training(likelihood, y):
    def model(y):
        pyro.sample("y", likelihood(pyro.sample("p", dist.Beta(2.0, 2.0))), obs=y)

    with pytest.raises(pa.DataError, match="'y' lie outside its support"):
        pa.Amortized(pa.FlowGuide(model)).run(torch.tensor(y))


def test_models_with_nothing_to_infer_or_no_data_are_refused():
    with pytest.raises(pa.UnsupportedModelError, match="no latent site"):
        pa.FlowGuide(lambda y: pyro.sample("y", dist.Normal(0.0, 1.0), obs=y)).fit((Y,))
    with pytest.raises(pa.UnsupportedModelError, match=r"no observed site .*observed="):
        pa.FlowGuide(line).fit((X,))


def test_the_models_own_exception_keeps_its_traceback():
    def broken(y):
        return pyro.sample("mu", dist.Normal(0.0, 1.0)) + {}["missing"]

    with pytest.raises(KeyError) as caught:
        pa.Amortized(pa.FlowGuide(broken)).run(Y)
    assert caught.traceback[-1].name == "broken"


def test_the_callers_state_is_left_alone():
    def model(y):
        normal_mean(y * pyro.param("made_by_the_model", torch.tensor(1.0)))

    pyro.param("mine", torch.tensor(3.0))
    states = torch.get_rng_state(), np.random.get_state()[1].copy()
    with pytest.warns(UserWarning, match="'made_by_the_model'"):
        draws = [ran(fitted(model, Y, steps=5), Y).get_samples()["mu"] for _ in range(2)]
    assert torch.equal(*draws)
    assert list(pyro.get_param_store()) == ["mine", "made_by_the_model"] and dist.is_validation_enabled()
    assert torch.equal(states[0], torch.get_rng_state()) and (states[1] == np.random.get_state()[1]).all()


def test_pyros_seed_decides_an_unseeded_run(guide):
    def draws(seed):
        pyro.set_rng_seed(seed)
        return ran(guide, X, Y, seed=None).get_samples()["slope"]

    assert torch.equal(draws(1), draws(1)) and not torch.equal(draws(1), draws(2))


def test_ctrl_c_keeps_a_usable_guide_and_a_checkpoint_resumes(monkeypatch, tmp_path):
    forward, calls = PosteriorAmortizer.loss, []

    def interrupted(self, *args):
        calls.append(self.training)
        if self.training and sum(calls) == 40:
            raise KeyboardInterrupt
        return forward(self, *args)

    monkeypatch.setattr(PosteriorAmortizer, "loss", interrupted)
    stopped = fitted(line, X, Y, steps=60, checkpoint=tmp_path)
    assert "Ctrl-C" in stopped.explain() and stopped.history[-1].step < 40
    assert_near(ran(stopped, X, Y).get_samples()["slope"], *exact_slope(X, Y))
    resumed = fitted(line, X, Y, steps=60, checkpoint=tmp_path)
    assert resumed.history[: len(stopped.history)] == stopped.history
    assert resumed.history[-1].step == 60 and sum(calls) < 66


def test_explain_says_what_was_found(guide):
    text = guide.explain()
    for words in ("slope: latent", "x: covariate", "y: data", "exchangeable", "DeepSet", "vmap", "resampled"):
        assert words in text


def test_calibration_passes_a_good_guide_and_fails_another_prior(guide):
    def narrow(x, y=None):
        slope = pyro.sample("slope", dist.Normal(3.0, 0.1))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(slope * x, 1.0), obs=y)

    def passed(**options):
        with warnings.catch_warnings(action="error"):
            return pa.diagnostics.calibrate(
                pa.Amortized(guide, 100, **options), num_datasets=100, seed=1
            ).passed

    assert passed() and passed(model=narrow)
    assert not passed(model=narrow, refine=False)


def test_the_summaries_flag_a_shifted_batch(guide):
    mcmc = pa.Amortized(guide, 50, seed=0)
    mcmc.run_many([(X, Y + 3 + torch.randn(10)) for _ in range(20)])
    assert not pa.diagnostics.mmd_test(mcmc, seed=0).passed
    assert np.median(mcmc.diagnostics()["outlier_p"]) < 0.05
