"""Model probabilities against exact evidences, for models that read their arguments differently."""

from functools import partial

import pyro
import pyro.distributions as dist
import pytest
import torch

import pyro_amortize as pa

X = torch.stack([torch.linspace(-1, 1, 10), torch.arange(10.0).cos()])
QUIET = {"seed": 0, "disable_progbar": True}


def regression(on):
    def model(a, b, y):
        slope = pyro.sample("slope", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", len(y)):
            pyro.sample(f"y_on_{on}", dist.Normal(slope * (a, b)[on], 1.0), obs=y)

    return model


def independent(y, family=dist.Normal):
    scale = pyro.sample("scale", dist.LogNormal(0.0, 0.3))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", family(0.0, scale), obs=y)


def sticky(y):
    scale, last = pyro.sample("scale", dist.LogNormal(0.0, 0.3)), 0.0
    for t in range(len(y)):
        last = pyro.sample(f"y_{t}", dist.Normal(0.9 * last, scale * (0.44 if t else 1)), obs=y[t])


def test_probabilities_are_those_of_the_exact_evidences():
    classifier = pa.ModelClassifier({"a": regression(0), "b": regression(1)})
    classifier.fit((*X, torch.randn(10)), num_simulations=4000, max_steps=120, **QUIET)
    marginals = [dist.MultivariateNormal(torch.zeros(10), torch.eye(10) + x.outer(x)) for x in X]
    data = torch.cat([marginal.sample((10,)) for marginal in marginals])
    exact = torch.stack([marginal.log_prob(data) for marginal in marginals]).softmax(0)[0]
    found = torch.tensor([classifier.probabilities(*X, y)["a"] for y in data])
    assert (found - exact).abs().mean() < 0.08 < (0.5 - exact).abs().mean() / 2

    matrix = classifier.confusion_matrix()
    assert matrix.sum(axis=1).tolist() == pytest.approx([1, 1]) and 0.55 < matrix.loc["b", "b"] < 0.85
    given, true = classifier.plot_calibration(bins=3).containers[0].lines[0].get_data()
    assert abs(given - true).max() < 0.15
    with pytest.warns(pa.PosteriorWarning, match="unlike every model's simulations"):
        classifier.probabilities(*X, 50 * data[0])
    with pytest.warns(pa.PosteriorWarning, match="outside the range of training"):
        classifier.probabilities(*X[:, :8], data[0, :8])
    with pytest.raises(pa.DataError, match="NaN"):
        classifier.probabilities(*X, data[0] * torch.nan)


def test_order_counts_if_one_model_has_it_and_a_support_rules_a_model_out():
    models = {"positive": lambda y: independent(y, dist.LogNormal), "plain": independent, "sticky": sticky}
    y = torch.linspace(-1.3, 1.3, 8) + 0.2 * torch.arange(8.0).mul(2).sin()
    classifier = pa.ModelClassifier(models).fit((y.exp(),), num_simulations=1500, max_steps=60, **QUIET)
    ordered, shuffled = (classifier.probabilities(y[rows]) for rows in (..., [0, 5, 2, 7, 1, 4, 3, 6]))
    assert ordered["sticky"] > 0.7 and shuffled["plain"] > 0.7 and ordered["positive"] == 0


def test_simulators_of_several_values_may_name_their_sites_differently():
    def trial(rng, skill):
        return rng.logistic(skill) > 0, rng.exponential(size=len(skill))

    def model(name, skill, choice, time):
        skill = pyro.sample("skill", dist.Normal(skill, 0.1))
        with pyro.plate("trials", len(time)):
            pyro.sample(name, pa.Simulated(trial, skill, batched=True), obs=(choice, time))

    models = {name: partial(model, name, skill) for name, skill in {"good": 2.0, "bad": -2.0}.items()}
    data = (X[0] < 0.8).long(), X[1].exp() / 2
    classifier = pa.ModelClassifier(models).fit(data, num_simulations=400, max_steps=30, **QUIET)
    assert classifier.probabilities(*data)["good"] > 0.8


def test_mistakes_are_named():
    def with_factor(y):
        pyro.factor("y", -(y - pyro.sample("mu", dist.Normal(0.0, 1.0))).square().sum())

    for other, cause in [
        (lambda y: independent(y.log()), "'a' and 'b' do not observe the same data"),
        (with_factor, "'b' cannot be simulated"),
    ]:
        with pytest.raises(pa.UnsupportedModelError, match=cause):
            pa.ModelClassifier({"a": independent, "b": other}).fit((X[0].exp(),))
    with pytest.raises(TypeError, match="name: model"):
        pa.ModelClassifier([independent, sticky])
    with pytest.raises(RuntimeError, match="not trained"):
        pa.ModelClassifier({"a": independent, "b": sticky}).probabilities(X[0])
