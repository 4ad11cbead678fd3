"""`Amortized(model)`: it answers at once, trains when that pays, and follows edits."""

import copy

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import pyro_amortize as pa
from pyro_amortize.run.amortized import runner_of
from pyro_amortize.run.automatic import Account
from tests.helpers import assert_near, exact_slope, line, normal_mean, ran

X = torch.linspace(-1.3, 1.7, 10)
Y = 0.8 * X + torch.arange(10.0).sin()


def proposals(mcmc):
    return np.ravel(mcmc.diagnostics()["proposal"]).tolist()


def test_one_data_set_is_answered_with_no_training():
    mcmc = ran(line, X, Y)
    assert_near(mcmc.get_samples()["slope"], *exact_slope(X, Y))
    assert mcmc.guide is None and proposals(mcmc) == ["fit"] and mcmc.diagnostics()["verdict"] == "pass"


def test_both_modes_are_found_with_no_guide():
    mcmc = ran(
        lambda y: pyro.sample("y", dist.Normal(pyro.sample("a", dist.Normal(0.0, 3.0)).abs(), 0.2), obs=y),
        X[-1],
    )
    assert (mcmc.get_samples()["a"] > 0).float().mean() == pytest.approx(0.5, abs=0.06)


def test_it_trains_once_the_work_pays_and_forgets_the_guide_after_an_edit():
    noise = [1.0]

    def model(y):
        mu = pyro.sample("mu", dist.Normal(0.0, 2.0))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(mu, noise[0]), obs=y)

    datasets = [(Y + shift,) for shift in torch.linspace(-2, 2, 40)]
    mcmc = pa.Amortized(model, seed=0, fit_options={"max_steps": 60})
    mcmc.run_many(datasets)
    assert mcmc.guide is None
    runner_of(mcmc)[0].policy._account.lost = 1e3  # as after many such calls
    mcmc.run_many(datasets)
    assert mcmc.guide.is_trained and proposals(mcmc).count("guide") > 30
    assert_near(mcmc.get_samples()["mu"][:, 5], *exact_slope(1, datasets[5][0]), 0.2, 0.15)
    noise[0] = 3.0
    mcmc.run(Y)
    assert mcmc.guide is None
    assert_near(mcmc.get_samples()["mu"], Y.sum() / 12.25, (12.25 / 9) ** -0.5, 0.2)


def test_training_goes_on_in_stages_and_a_copy_keeps_the_guide():
    mcmc = ran(normal_mean, Y, num_samples=100)
    policy = runner_of(mcmc)[0].policy
    policy._account.lost = policy._account.price
    mcmc.run(Y)
    assert proposals(mcmc) == ["guide"] and {record.stage for record in mcmc.guide.history} == {"moments"}
    assert 0 < policy._account.price < np.inf
    again = copy.deepcopy(mcmc)
    again.run(Y + 1)
    assert proposals(again) == ["guide"]


@given(st.floats(1e-4, 1.0), st.integers(1, 20_000), st.booleans())
def test_the_rule_costs_at_most_twice_the_best_choice(each, count, is_known):
    account, spent, done = Account(), 0.0, 0
    while done < count:
        if account.pays(count - done if is_known else 1):
            spent += account.price
            break
        step = min(max(done // 50, 1), count - done)
        account.recent.append(torch.full((step,), each))
        spent, done = spent + step * each, done + step
    assert spent <= 2.03 * min(count * each, Account().price) + each


def test_a_model_with_no_density_trains_at_once():
    def model(y):
        pyro.sample("y", dist.Delta(pyro.sample("mu", dist.Normal(0.0, 1.0)) + torch.randn(())), obs=y)

    mcmc = ran(model, torch.tensor(1.5), fit_options={"max_steps": 30, "num_simulations": 3000})
    assert_near(mcmc.get_samples()["mu"], 0.75, 0.5**0.5, 0.2)
    assert mcmc.guide.is_trained and mcmc.diagnostics()["verdict"] == "unchecked"


def test_latents_of_another_shape_and_arguments_of_another_form_are_followed():
    def model(y):
        y = y["y"] if isinstance(y, dict) else y
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(pyro.sample("mu", dist.Normal(0.0, 1.0)), 1.0), obs=y)

    mcmc = pa.Amortized(model, seed=0)
    for y in (Y[:2], Y[:3], {"y": Y[:3] + 2}):
        mcmc.run(y)
        assert_near(mcmc.get_samples()["mu"], (y["y"] if isinstance(y, dict) else y) / 2, 0.5**0.5, 0.2, 0.15)


def test_options_that_need_a_named_guide_are_refused():
    with pytest.raises(ValueError, match="model= reuses a guide"):
        pa.Amortized(line, model=normal_mean)
    with pytest.raises(TypeError, match="takes a Pyro model"):
        pa.Amortized("line")
