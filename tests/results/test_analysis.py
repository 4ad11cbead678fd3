"""The steps round a fit: the prior, predictions, the table, LOO, another prior, and learned parameters."""

import arviz as az
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.distributions import constraints

import pyro_amortize as pa
from pyro_amortize.results import predictions
from tests.helpers import assert_near, exact_slope, line, normal_mean, ran

pytestmark = pytest.mark.arviz
X = torch.linspace(-1, 1, 10)
Y = 1.5 * X + torch.tensor([0.3, -0.9, 0.5, 1.1, -0.4, 0.0, -1.2, 0.8, 0.2, -0.3])


def draws_of(array):
    return torch.as_tensor(array.values).flatten(0, 1)


def test_the_prior_needs_no_fit():
    result = pa.prior_predictive(line, X, Y, num_samples=4000)
    assert_near(draws_of(result.prior["slope"]), 0, 2, 0.06, 0.05)
    assert_near(draws_of(result.prior_predictive["y"]), 0, (4 * X**2 + 1).sqrt(), 0.06, 0.05)
    assert result.prior_predictive["y"].dims == ("chain", "draw", "rows") and "y" in result.observed_data


@pytest.mark.parametrize("in_memory", [2**29, 0])
def test_predictions_follow_the_exact_ones_for_one_data_set_and_for_many(in_memory, monkeypatch):
    monkeypatch.setattr(predictions, "MAX_BYTES_IN_MEMORY", in_memory)
    new, many = torch.tensor([0.0, 5.0, -9.0]), pa.Amortized(line, 1000, num_chains=2, seed=0)
    with pytest.warns(pa.PosteriorWarning, match="skipped"):
        many.run_many({"up": (X, Y), "bad": (X, Y[:3]), "down": (X[:7], -Y[:7])}, errors="skip")
    found = many.predict(new)["y"]
    assert found.dims == ("chain", "draw", "dataset", "rows") and found.sel(dataset="bad").isnull().all()
    for own, (mean, sd) in (
        (found.sel(dataset="down"), exact_slope(X[:7], -Y[:7])),
        (many["up"].predict(new)["y"], exact_slope(X, Y)),
    ):
        assert_near(draws_of(own), mean * new, (1 + (sd * new) ** 2).sqrt())


def groups(size):
    def model(frame):
        group, mu = torch.tensor(frame["group"].to_numpy()), pyro.sample("mu", dist.Normal(0.0, 1.0))
        with pyro.plate("groups", size or int(group.max()) + 1):
            a = pyro.sample("a", dist.Normal(mu, 2.0))
        pyro.deterministic("level", a[group])
        with pyro.plate("rows", len(frame)):
            y = torch.tensor(frame["y"].to_numpy()).float() if "y" in frame else None
            pyro.sample("y", dist.Normal(a[group], 0.3), obs=y)

    return model


@pytest.mark.parametrize("size", [None, 3], ids=["a plate that follows the data", "a fixed plate"])
def test_a_new_group_is_drawn_given_the_hyperparameters(size):
    mcmc = ran(groups(size), pd.DataFrame({"group": [0, 1, 2] * 2, "y": [1.0, 2, 3, 1.2, 2.1, 2.7]}))
    found, fitted = mcmc.predict(pd.DataFrame({"group": [1, 4, 4, 3]}, list("wxyz"))), mcmc.get_samples()
    level = found["level"]
    assert torch.equal(draws_of(level.sel(rows="w")), fitted["a"][:, 1]) and level.sel(rows="x").equals(
        level.sel(rows="y").assign_coords(rows="x")
    )
    assert_near(draws_of(level.sel(rows=["x", "z"])) - fitted["mu"][:, None], 0, 2)
    result = mcmc.to_arviz()
    if hasattr(result, "add_groups"):
        result.add_groups(predictions=found)
    else:
        result["predictions"] = found
    assert "level" in result["predictions"]


@pytest.mark.parametrize("kind", ["steps", "normal vector"])
def test_a_latent_series_goes_on_from_its_last_state(kind):
    def model(days, y=None):
        time = torch.arange(days) + 1.0
        if kind == "steps":
            walk = pyro.sample("noise", dist.Normal(torch.zeros(days), 1.0).to_event(1)).cumsum(0)
        else:
            vector = dist.MultivariateNormal(torch.zeros(days), time.minimum(time[:, None]))
            walk = pyro.sample("states", vector)
        with pyro.plate("days", days):
            pyro.sample("y", dist.Normal(pyro.deterministic("walk", walk), 0.5), obs=y)

    mcmc = ran(model, 5, torch.arange(5.0))
    walk = draws_of(mcmc.predict(9)["walk"])
    assert torch.allclose(walk[:, :5], draws_of(mcmc.to_arviz().posterior["walk"]), atol=1e-5)
    assert_near(walk[:, 5:] - walk[:, 4:5], 0, torch.arange(1.0, 5).sqrt())


@pytest.mark.parametrize("is_vectorised", [True, False])
def test_an_autoregression_forecasts_from_its_data(is_vectorised):
    def model(y):
        drift = pyro.sample("drift", dist.Normal(0.0, 1.0))
        if is_vectorised:
            pyro.sample("y", dist.Normal(y[:-1] + drift, 1.0).to_event(1), obs=y[1:])
        for t in () if is_vectorised else range(1, len(y)):
            pyro.sample(f"y_{t}", dist.Normal(y[t - 1] + drift, 1.0), obs=y[t])

    y = torch.tensor([0.0, 2.0, 1.5, 4.0, 7.0, 6.0])
    found = ran(model, y).predict(torch.cat([y, torch.full((3,), torch.nan)]))
    last = draws_of(found["y"])[:, -1] if is_vectorised else draws_of(found["y_8"])
    assert_near(last, 6 + 3 * 1.0, (3 + 9 / 6) ** 0.5)


def test_inputs_that_do_not_fit_are_refused_with_the_cause():
    def model(x, y=None):
        w = pyro.sample("w", dist.Normal(torch.zeros(2), 1.0).to_event(1))
        pyro.sample("y", dist.Normal(x @ w, 1.0).to_event(1), obs=y)

    mcmc = ran(model, torch.randn(10, 2), Y)
    with pytest.raises(pa.DataError, match="do not fit the model"):
        mcmc.predict(torch.ones(4, 3))
    with pytest.raises(pa.DataError, match="'x' holds NaN"):
        mcmc.predict(torch.full((4, 2), torch.nan))
    with pytest.raises(ValueError, match=r"var_names is \['v'\], but the sites are \['w'\]"):
        mcmc.table(var_names="v")


def test_the_table_has_each_parameters_own_error_and_tail(capsys):
    def model(y):
        with pyro.plate("genes", len(y)):
            effect = pyro.sample("effect", dist.Normal(0.0, 1.0))
            pyro.sample("y", dist.Normal(effect, 1.0), obs=y)
        pyro.deterministic("double", 2 * effect)

    y = torch.linspace(-3, 3, 200)
    mcmc = ran(model, y)
    table = mcmc.table(var_names="effect", above=0.5)
    assert np.allclose(table["p_above"], 1 - dist.Normal(y / 2, 0.5**0.5).cdf(torch.tensor(0.5)), atol=0.07)
    assert table["ess"].nunique() > 10 and 0.7 < ((table["mean"] - y.numpy() / 2) / table["mcse"]).std() < 1.3
    assert np.allclose(mcmc.table(var_names=["double"])["mean"], 2 * table["mean"], atol=1e-5)
    mcmc.summary()
    assert len(lines := capsys.readouterr().out.splitlines()) < 45 and "160 more rows" in lines[-2]


def test_swapping_labels_are_told_of_and_undone(capsys):
    def model(y):
        weight = pyro.sample("weight", dist.Dirichlet(2 * torch.ones(3)))
        with pyro.plate("components", 3):
            loc = pyro.sample("loc", dist.Normal(0.0, 5.0))
        with pyro.plate("rows", len(y)):
            label = pyro.sample("label", dist.Categorical(weight))
            pyro.sample("y", dist.Normal(loc[label], 0.5), obs=y)

    centres = torch.tensor([-3.0] * 10 + [0.0] * 20 + [4.0] * 30)
    mcmc = ran(model, centres + torch.tensor([-0.3, 0.3] * 30), save_params=["weight", "loc", "label"])
    mcmc.summary(var_names=["loc"])
    assert "swap between draws" in capsys.readouterr().out and "swap" in mcmc.table().loc["loc[0]", "note"]
    assert np.allclose(mcmc.table(var_names="loc", relabel=True)["mean"], [-3, 0, 4], atol=0.05)
    draws = mcmc.get_samples(relabel=True)
    assert np.allclose(draws["weight"].mean(0), np.array([12, 22, 32]) / 66, atol=0.01)
    assert (draws["label"][:, -1] == 2).all() and "note" not in ran(line, X, Y).table()


def pointwise(loo):
    return np.ravel(getattr(loo, "loo_i", getattr(loo, "elpd_i", None)))


def test_loo_refits_a_point_of_high_leverage():
    x, y = torch.cat([X, torch.tensor([12.0])]), torch.cat([Y, torch.tensor([9.0])])
    exact = []
    for i in range(len(x)):
        mean, sd = exact_slope(x[torch.arange(11) != i], y[torch.arange(11) != i])
        exact.append(float(dist.Normal(mean * x[i], (1 + (sd * x[i]) ** 2).sqrt()).log_prob(y[i])))
    mcmc = ran(line, x, y)
    found = pa.diagnostics.loo(mcmc)
    assert np.allclose(pointwise(found), exact, atol=0.15) and not found.warning and found.pareto_k[-1] == 0
    with pytest.warns(pa.PosteriorWarning, match="raise max_refits"):
        assert abs(pointwise(pa.diagnostics.loo(mcmc, max_refits=0))[-1] - exact[-1]) > 0.5
    assert list(az.compare({"mean": pa.diagnostics.loo(ran(normal_mean, y)), "line": found}).index) == [
        "line",
        "mean",
    ]


def test_a_normal_vector_has_a_term_for_each_entry():
    x, y = torch.cat([X, torch.tensor([30.0])]), torch.cat([Y, torch.tensor([25.0])])
    noise = torch.exp(-((x[:, None] - x) ** 2)) + 0.5 * torch.eye(11)

    def model(y):
        pyro.sample(
            "y", dist.MultivariateNormal(pyro.sample("slope", dist.Normal(0.0, 2.0)) * x, noise), obs=y
        )

    precision = torch.linalg.inv(noise + 4 * x[:, None] * x)
    exact = dist.Normal(0, precision.diag().rsqrt()).log_prob(precision @ y / precision.diag())
    found = pa.diagnostics.loo(ran(model, y))
    assert np.allclose(pointwise(found), exact, atol=0.15) and found.pareto_k[-1] == 0


def with_prior(prior):
    def model(y):
        mu = pyro.sample("mu", prior)
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(mu, 1.0), obs=y)

    return model


@pytest.mark.parametrize(("loc", "scale", "proposal"), [(0.5, 1.0, "earlier fit"), (4.0, 0.1, "fit")])
def test_another_prior_is_reweighed_where_that_passes(loc, scale, proposal):
    mcmc = ran(normal_mean, Y)
    mcmc.model = with_prior(dist.Normal(loc, scale))
    mcmc.run(Y)
    precision = scale**-2 + 10
    assert_near(mcmc.get_samples()["mu"], (loc / scale**2 + Y.sum()) / precision, precision**-0.5)
    assert mcmc.diagnostics()["proposal"] == proposal


def test_parameters_are_fitted_by_marginal_likelihood_within_their_constraints(capsys):
    layer = torch.nn.Linear(1, 1, bias=False)

    def model(x, y):
        spread = pyro.param("spread", torch.tensor(0.2), constraints.positive)
        with pyro.plate("groups", len(y)):
            effect = pyro.sample("effect", dist.Normal(0.0, spread))
            pyro.sample("y", dist.Normal(effect + layer(x[:, None])[:, 0], 1.0), obs=y)

    x = torch.randn(30)
    y = 3 * x + 2 * torch.randn(30)
    slope = x @ y / (x @ x)
    variance = (y - slope * x).square().mean()
    mcmc = ran(model, x, y, learn_params=True)
    assert pyro.param("spread").item() == pytest.approx(float(variance - 1) ** 0.5, abs=0.06)
    assert layer.weight.item() == pytest.approx(float(slope), abs=0.08) and layer.weight.grad is None
    assert_near(
        mcmc.get_samples()["effect"], (1 - 1 / variance) * (y - slope * x), (1 - 1 / variance) ** 0.5, 0.25
    )
    mcmc.summary()
    assert "their own uncertainty is left out" in capsys.readouterr().out


def test_a_parameter_that_no_data_inform_is_named():
    def model(y):
        pyro.sample("unused", dist.Normal(pyro.param("idle", torch.tensor(0.0)), 1.0))
        pyro.sample(
            "y",
            dist.Normal(pyro.sample("mu", dist.Normal(pyro.param("loc", torch.tensor(0.0)), 1.0)), 1.0),
            obs=y,
        )

    with pytest.raises(pa.UnsupportedModelError, match="No data inform the parameter 'idle'"):
        ran(model, Y, learn_params=True)
    with pytest.raises(pa.UnsupportedModelError, match=r"found no pyro\.param"):
        ran(line, X, Y, learn_params=True)
