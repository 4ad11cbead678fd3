"""Simulators of images, events and series with gaps; and data that they cannot have made."""

import warnings

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from torch import nn

import pyro_amortize as pa
from pyro_amortize.nn.whitening import Whitened
from tests.helpers import assert_near, fitted, ran


def model_of(fn, **options):
    def model(x):
        pyro.sample("x", pa.Simulated(fn, pyro.sample("a", dist.Normal(0.0, 1.0)), **options), obs=x)

    return model


def exact(x):
    """Of `a`, where each entry is N(a, 3^2)."""
    precision = 1 + np.isfinite(x).sum() / 9
    return np.nansum(x) / 9 / precision, precision**-0.5


def noisy(*shape):
    return lambda rng, a: rng.normal(a, 3, shape)


@pytest.mark.parametrize("shape", [(16, 16), (2, 12, 14), (12, 14, 3)])
def test_an_image_is_read_as_one_with_its_channels_on_either_side(shape):
    x = noisy(*shape)(np.random.default_rng(0), 0.5)
    guide = fitted(model_of(noisy(*shape)), x, steps=20, num_simulations=1500)
    assert "x: an image of 1" in guide.explain() and "read by ImageCNN" in guide.explain()
    assert_near(ran(guide, x).get_samples()["a"], *exact(x), 0.5, 0.25)


def test_each_site_reaches_its_own_module_in_its_own_shape(tmp_path):
    def model(image, trials):
        a = pyro.sample("a", dist.Normal(0.0, 1.0))
        pyro.sample("image", pa.Simulated(noisy(2, 5, 6), a), obs=image)
        pyro.sample("trials", pa.Simulated(noisy(20), a), obs=trials)

    def summary():
        return {"image": nn.Sequential(nn.Conv2d(2, 1, (5, 6))), "trials": pa.summaries.DeepSet()}

    data = torch.randn(2, 5, 6), torch.randn(20)
    guide = fitted(model, *data, steps=3, num_simulations=400, guide={"summary": summary()})
    assert "trials: a set" in guide.explain() and "read by Sequential" in guide.explain()
    guide.save(tmp_path / "guide")
    loaded = pa.load(tmp_path / "guide", model, summary=summary())
    draws = guide.posterior(*data).sample(5, seed=0)["a"]
    assert torch.allclose(loaded.posterior(data[0], data[1].flip(0)).sample(5, seed=0)["a"], draws, atol=1e-4)
    with pytest.raises(ValueError, match=r"summary= names \['picture'\]"):
        fitted(model, *data, num_simulations=50, guide={"summary": {"picture": pa.summaries.ImageCNN()}})


def arrivals(rng, a):
    return rng.random((rng.poisson(4 * np.exp(a / 2)), 2))


def test_the_number_of_events_is_information_even_if_there_are_none():
    guide = fitted(model_of(arrivals), torch.rand(5, 2), steps=100, num_simulations=2000)
    grid = torch.linspace(-5, 5, 500)
    for count in (0, 3, 11):
        weights = (count * grid / 2 - 4 * (grid / 2).exp() - grid**2 / 2).softmax(0)
        sd = (weights @ (grid - weights @ grid) ** 2).sqrt()
        assert_near(ran(guide, torch.rand(count, 2)).get_samples()["a"], weights @ grid, sd, 0.35, 0.2)
    with pytest.raises(pa.DataError, match="max_events="):
        ran(guide, torch.rand(500, 2))
    with pytest.warns(UserWarning, match="returned over 6 rows"):
        fitted(model_of(arrivals, max_events=6), torch.rand(5, 2), steps=2, num_simulations=100)


def by_mask(x):
    series = pa.Simulated(noisy(len(x)), pyro.sample("a", dist.Normal(0.0, 1.0)))
    pyro.sample("x", series, obs=x, obs_mask=~x.isnan())


@pytest.mark.parametrize(
    ("model", "length", "held"),
    [
        (by_mask, 30, torch.tensor),
        (model_of(noisy(30)), 30, torch.tensor),
        (model_of(noisy(6)), 6, lambda x: np.ma.array(np.nan_to_num(x, nan=99.0), mask=np.isnan(x))),
    ],
    ids=["obs_mask", "NaN", "NumPy mask"],
)
def test_gaps_may_lie_elsewhere_than_in_the_example(model, length, held):
    example, x = np.random.default_rng(0).normal(1, 3, (2, length))
    example[2:4] = x[length // 2 :] = np.nan
    guide = fitted(model, held(example), steps=200, num_simulations=1500)
    draws = ran(guide, held(x)).get_samples()
    assert list(draws) == ["a"]
    assert_near(draws["a"], *exact(x), 0.35, 0.2)


def trials(x):
    a, b = pyro.sample("a", dist.Normal(0.0, 1.0)), pyro.sample("b", dist.Normal(0.0, 0.5))
    with pyro.plate("trials", len(x)):
        pyro.sample("x", pa.Simulated(lambda rng, a, b: rng.normal(a, np.exp(b)), a, b, batched=True), obs=x)


def checks(guide, datasets):
    many = pa.Amortized(guide, 200, seed=0, disable_progbar=True)
    with warnings.catch_warnings(action="ignore", category=pa.PosteriorWarning):
        many.run_many([(x,) for x in datasets])
    return many.diagnostics(), many.get_samples()


def test_odd_tails_shapes_and_order_are_named_and_sorted_rows_are_not_odd():
    guide, z = fitted(trials, torch.zeros(100), num_simulations=2000), torch.randn(100, 101)
    kinds = {
        "kurtosis|largest|skewness": z[:, 1:] + 6 * (torch.arange(100) % 20 == 7),
        "skewness|kurtosis|largest|smallest": (0.6 * z[:, 1:]).exp(),
        "kurtosis|absolute": 0.3 * z[:, 1:] + torch.randn(100, 100).sign(),
        "neighbours": 0.7 * (z[:, 1:] + z[:, :-1]),
    }
    for words, datasets in kinds.items():
        reasons = pd.Series(checks(guide, datasets)[0]["reason"])
        assert reasons.str.contains(f"(?:{words}).* of 'x' is too").mean() >= 0.8, words
    for datasets in (z[:, 1:], z[:, 1:].sort().values):
        assert np.mean(checks(guide, datasets)[0]["verdict"] == "fail") <= 0.02


def test_a_guide_that_was_trained_with_contamination_stands_wild_rows():
    guide = fitted(trials, torch.zeros(100), steps=150, num_simulations=4000, contamination=0.05)
    clean = torch.randn(30, 100)
    found, draws = checks(guide, clean + 8 * (torch.arange(100) % 20 == 7))
    assert np.mean(found["verdict"] == "fail") < 0.1
    assert (draws["a"].mean(0) - clean.mean(1)).mean().abs() < 0.08  # the plain mean is 0.4 too high
    assert (draws["b"].mean(0) - clean.std(1).log()).mean().abs() < 0.1  # and the log sd 0.7


def test_an_overconfident_guide_warns_and_its_data_sets_fail(monkeypatch):
    unwhiten = Whitened.unwhiten
    monkeypatch.setattr(Whitened, "unwhiten", lambda q, residual: unwhiten(q, 0.3 * residual))
    with pytest.warns(UserWarning, match="overconfident"):
        guide = fitted(trials, torch.zeros(10), steps=2, num_simulations=900)
    assert "OVERCONFIDENT" in guide.explain()
    with pytest.warns(pa.PosteriorWarning, match="overconfident: its 90% intervals hold"):
        ran(guide, torch.randn(10))


def test_many_features_and_few_simulations_do_not_make_a_guide_overconfident():
    scales = np.exp(np.linspace(0, 3, 120))
    model = model_of(lambda rng, a: scales * np.exp(a / 2) * rng.normal(size=120))
    found = fitted(model, torch.tensor(scales), steps=5, num_simulations=600).trained.report.calibration
    assert found["coverage"] > 0.8


def test_a_loaded_guide_needs_no_simulator_and_says_what_reading_the_model_took(tmp_path):
    program, calls = tmp_path / "program", []

    def external(rng, a):
        calls.append(a)
        return a * np.arange(3) + float(program.read_text()) * rng.normal(size=3)

    def in_memory(rng, a):
        calls.append(a)
        return a * np.arange(3) + rng.normal(size=3)

    program.write_text("1")
    for fn, most, later in ((in_memory, 60, 0), (external, 180, 2)):
        calls.clear()
        guide = fitted(model_of(fn), torch.ones(3), steps=2, num_simulations=300)
        assert len(calls) < 300 + most and f"{len(calls) - 300} more simulations" in guide.explain()
        guide.save(tmp_path / "guide")
        program.unlink() if fn is external else None
        calls.clear()
        assert (
            ran(pa.load(tmp_path / "guide", model_of(fn)), torch.ones(3)).diagnostics()["verdict"]
            == "unchecked"
        )
        assert len(calls) <= later


def test_the_simulations_of_an_interrupted_fit_serve_the_next():
    calls = []

    def slow(rng, a):
        calls.append(a)
        if len(calls) == 300:
            raise KeyboardInterrupt
        return rng.normal(a)

    guide, options = pa.FlowGuide(model_of(slow)), {"num_simulations": 300, "max_steps": 2}
    with pytest.raises(KeyboardInterrupt):
        guide.fit((torch.tensor(0.0),), **options)
    guide.fit((torch.tensor(0.0),), **options)
    assert len(calls) < 300 + 130 and guide.trained.report.simulations == 300


def test_the_optimiser_takes_the_users_settings():
    def history(**options):
        guide = fitted(trials, torch.zeros(10), steps=120, num_simulations=200, **options)
        return [record for record in guide.history if record.stage == "moments"]

    assert history(learning_rate=1e-12)[-1].validation_loss == pytest.approx(
        history(learning_rate=1e-12, batch_size=4)[0].validation_loss
    )
    assert history(learning_rate=0.3, patience=1)[-1].step < 120
    with pytest.raises(ValueError, match="batch_size must be positive"):
        history(batch_size=0)
