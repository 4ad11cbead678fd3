"""`Amortized(model)`: it answers at once, trains when that pays, and follows edits."""

import copy

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch

import pyro_amortize as pa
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


def test_it_trains_once_that_pays_and_forgets_the_guide_after_an_edit():
    noise = [1.0]

    def model(y):
        mu = pyro.sample("mu", dist.Normal(0.0, 2.0))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(mu, noise[0]), obs=y)

    datasets = [(Y + shift,) for shift in torch.linspace(-2, 2, 1500)]
    mcmc = pa.Amortized(model, 500, seed=0, fit_options={"max_steps": 30, "num_simulations": 2000})
    mcmc.run_many(datasets[:70])
    assert mcmc.guide is None
    mcmc.run_many(datasets)
    assert mcmc.guide.is_trained and proposals(mcmc).count("guide") > 1400
    for row in (0, 5):  # one from before the training, and one from after
        assert_near(mcmc.get_samples()["mu"][:, row], *exact_slope(1, datasets[row][0]), 0.2, 0.15)
    again = copy.deepcopy(mcmc)
    again.run(Y + 1)
    assert proposals(again) == ["guide"]
    noise[0] = 3.0
    mcmc.run(Y)
    assert mcmc.guide is None
    assert_near(mcmc.get_samples()["mu"], Y.sum() / 12.25, (12.25 / 9) ** -0.5, 0.2)


def test_the_work_of_earlier_calls_counts_towards_training():
    mcmc = pa.Amortized(normal_mean, 200, seed=0, fit_options={"max_steps": 10, "num_simulations": 2000})
    calls = 0
    while mcmc.guide is None and calls < 100:
        mcmc.run_many([(Y + shift,) for shift in torch.linspace(-2, 2, 30)])
        calls += 1
    assert 1 < calls < 100 and "guide" in proposals(mcmc)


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


def test_what_is_neither_a_model_nor_a_guide_is_refused():
    with pytest.raises(TypeError, match="takes a Pyro model"):
        pa.Amortized("line")
