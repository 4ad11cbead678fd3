"""Models that are known only by arrays of their simulations."""

import numpy as np
import pyro.distributions as dist
import pytest
import torch

import pyro_amortize as pa
from tests.helpers import assert_near, fitted, line, ran

PRIOR = {"a": dist.Normal(0.0, 1.0)}
SIGNS = np.array([1.0, -1.0] * 2)
X = 1.5 * SIGNS  # the posterior is N(1.2, 1 / 5)


def pairs(count=2000, mean=0.0, noise=1.0):
    rng = np.random.default_rng(0)
    a = np.sort(rng.normal(mean, 1, count))  # a file may well be sorted
    return {"a": a, "x": a[:, None] * SIGNS + noise * rng.normal(size=(count, 4))}


@pytest.fixture(scope="module")
def guide():
    return fitted(pa.from_simulations(PRIOR, pairs()))


def test_arrays_alone_give_the_exact_posterior_its_mode_and_a_calibration(guide, tmp_path):
    mcmc = ran(guide, X)
    assert_near(mcmc.get_samples()["a"], 1.2, 0.2**0.5, 0.25)
    assert mcmc.diagnostics()["verdict"] == "unchecked" and mcmc.mode()["a"] == pytest.approx(1.2, abs=0.15)
    assert "calibration on 200 held-out simulations" in guide.explain()
    assert pa.diagnostics.calibrate(pa.Amortized(guide, 100), seed=0).passed
    assert not pa.diagnostics.calibrate(
        pa.Amortized(guide, 100), seed=0, simulations=pairs(300, noise=1.6)
    ).passed
    guide.save(tmp_path / "guide")
    loaded = pa.load(tmp_path / "guide", pa.from_simulations(PRIOR, pairs(3)))
    assert torch.equal(ran(loaded, X).get_samples()["a"], mcmc.get_samples()["a"])


def test_the_local_test_finds_a_guide_that_is_too_narrow(guide):
    assert pa.diagnostics.local_c2st(guide, X, simulations=pairs(1000), seed=0).passed
    report = pa.diagnostics.local_c2st(guide, X, simulations=pairs(1000, noise=1.6), seed=0)
    assert report.p_value < 0.02 and "WRONG" in repr(report)


def test_a_memory_mapped_file_and_torch_priors_give_the_same_guide(guide, tmp_path):
    np.save(tmp_path / "x.npy", pairs()["x"])
    arrays = pairs() | {"x": np.load(tmp_path / "x.npy", mmap_mode="r")}
    mapped = fitted(pa.from_simulations({"a": torch.distributions.Normal(0.0, 1.0)}, arrays))
    assert torch.allclose(ran(mapped, X).get_samples()["a"], ran(guide, X).get_samples()["a"])


def test_lists_of_any_length_are_events_whose_number_counts():
    rng = np.random.default_rng(0)
    rates = rng.gamma(4.0, 2.0, 2000)
    arrays = {"rate": rates, "times": [np.sort(rng.random(n)) for n in rng.poisson(rates)]}
    guide = fitted(pa.from_simulations({"rate": dist.Gamma(4.0, 0.5)}, arrays), steps=100)
    for count in (3, 14):
        draws = ran(guide, np.sort(rng.random(count))).get_samples()["rate"]
        assert_near(draws, (4 + count) / 1.5, (4 + count) ** 0.5 / 1.5, 0.3, 0.2)


@pytest.mark.parametrize("stored", [pairs(mean=0.4), pairs() | {"a": 0.6 * pairs()["a"]}])
def test_parameters_from_another_prior_fail_every_data_set(stored):
    with pytest.warns(UserWarning, match="'a' do not follow its prior"):
        guide = fitted(pa.from_simulations(PRIOR, stored), steps=2)
    with pytest.warns(pa.PosteriorWarning, match="do not follow its prior"):
        ran(guide, X)


def test_data_from_another_likelihood_are_noticed():
    x = torch.linspace(-1, 1, 8)
    stored = pa.Simulator(line, (x, x)).sample(1000, seed=0)
    assert not fitted(line, x, x, steps=2, simulations=stored).trained.report.mismatch
    with pytest.warns(UserWarning, match="likelihood"):
        fitted(line, x, x, steps=2, simulations=stored | {"y": stored["y"] + torch.randn(1000, 8)})


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": np.zeros((9, 2))}, "no array for the parameter 'a'"),
        ({"a": np.zeros(9)}, "no data"),
        ({"a": np.zeros(9), "x": np.zeros(8)}, "lengths are"),
        ({"a": np.zeros(2), "x": ["one", "two"]}, "not numbers"),
        ({"a": np.zeros(2), "x y": np.zeros(2)}, "Rename"),
    ],
)
def test_bad_arrays_are_refused(arrays, message):
    with pytest.raises(pa.DataError, match=message):
        pa.from_simulations(PRIOR, arrays)


def test_data_of_another_shape_are_refused(guide):
    with pytest.raises(pa.DataError, match=r"each stored simulation has \(4,\)"):
        ran(guide, np.zeros(5))


def test_a_classifier_learns_from_arrays_and_is_saved(tmp_path):
    models = {str(noise): pa.from_simulations(PRIOR, pairs(noise=noise)) for noise in (1.0, 2.0)}
    classifier = pa.ModelClassifier(models).fit(seed=0, max_steps=150, disable_progbar=True)
    laws = [
        dist.MultivariateNormal(
            torch.zeros(4), torch.tensor(np.outer(SIGNS, SIGNS) + s**2 * np.eye(4)).float()
        )
        for s in (1, 2)
    ]
    x = torch.tensor([1.0, 0.5, 2.0, -1.5])
    exact = torch.stack([law.log_prob(x) for law in laws]).softmax(0)
    assert classifier.probabilities(x).to_numpy() == pytest.approx(exact.numpy(), abs=0.1)
    classifier.save(tmp_path / "classifier")
    loaded = pa.load(tmp_path / "classifier", models)
    assert loaded.probabilities(x).equals(classifier.probabilities(x))
    assert loaded.confusion_matrix().equals(classifier.confusion_matrix())
    with pytest.raises(ValueError, match="was trained on the models"):
        pa.load(tmp_path / "classifier", {"1.0": models["1.0"], "other": line})


def test_a_likelihood_is_learned_from_arrays():
    stored = pairs(5000)
    model = pa.from_simulations(PRIOR, stored | {"x": stored["x"][:, 0]})
    likelihood = pa.LearnedLikelihood(model).fit(max_steps=150, seed=0, disable_progbar=True)
    x = torch.linspace(-1, 2, 7)
    assert torch.allclose(
        likelihood(torch.tensor(0.5)).log_prob(x), dist.Normal(0.5, 1).log_prob(x), atol=0.15
    )


def test_an_ensemble_trains_on_arrays():
    model = pa.from_simulations(PRIOR, pairs())
    ensemble = pa.EnsembleGuide([pa.FlowGuide(model, width=16) for _ in range(2)])
    ensemble.fit(max_steps=10, seed=0, disable_progbar=True)
    assert_near(ran(ensemble, X).get_samples()["a"], 1.2, 0.2**0.5, 0.25)
