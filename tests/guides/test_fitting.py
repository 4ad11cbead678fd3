"""What `fit` promises: its caps, resuming, and its warnings."""

import time

import pyro
import pyro.distributions as dist
import pytest
import torch

import pyro_amortize as pa
from pyro_amortize.guides.npe.network import PosteriorAmortizer
from tests import released
from tests.helpers import fitted, line, normal_mean

X, Y = released.X, released.Y


def report(guide):
    return guide.trained.report


def bent(y):
    a = pyro.sample("a", dist.Normal(torch.zeros(2), 1.0).to_event(1))
    pyro.sample("y", dist.Normal(a[0] ** 3 + a[1].square(), 0.3), obs=y)


@pytest.mark.parametrize("is_loaded", [False, True])
def test_resuming_goes_on_from_the_present_weights(is_loaded, tmp_path):
    y = torch.tensor(1.0)
    guide = fitted(bent, y, steps=100)
    first, before = guide.history, report(guide)
    guide.save(tmp_path / "guide")
    guide = pa.load(tmp_path / "guide", bent) if is_loaded else guide
    guide.fit(*[(y,)][:is_loaded], resume=True, max_steps=150, seed=1)
    later = guide.history[len(first) :]
    assert guide.history[: len(first)] == first and later[-1].step == 250
    assert (
        later[0].validation_loss < min(r.validation_loss for r in first if r.stage == later[0].stage) + 0.05
    )
    assert later[0].validation_loss < first[0].validation_loss
    assert report(guide).efficiency > before.efficiency and report(guide).simulations > before.simulations


def test_a_loaded_guide_resumes_over_the_sizes_that_it_knew(tmp_path):
    fitted(normal_mean, Y, steps=3, sizes=(4, 12)).save(tmp_path / "guide")
    guide = pa.load(tmp_path / "guide", normal_mean).fit((Y,), resume=True, max_steps=3)
    assert "rows: 4 to 12" in guide.explain()


def test_training_stops_once_it_has_levelled_off():
    guide = fitted(normal_mean, Y, steps=100_000, guide={"spline_layers": 0})
    assert guide.history[-1].step < 1600 and report(guide).efficiency > 0.9


def test_max_seconds_is_a_cap_on_wide_covariates():
    def model(x, y):
        w = pyro.sample("w", dist.Normal(torch.zeros(50), 1.0).to_event(1))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Bernoulli(logits=x @ w), obs=y)

    x, began = torch.randn(1000, 50), time.process_time()
    fitted(model, x, (x[:, 0] > 0).float(), steps=None, max_seconds=4, guide={"gradients": "auto"})
    assert time.process_time() - began < 6


@pytest.mark.parametrize(
    "model, options",
    [
        (normal_mean, {"guide": {"gradients": True}}),
        (released.trials, {}),
        (released.switch, {"num_simulations": 99}),
    ],
)
def test_a_cap_that_is_far_off_changes_nothing(model, options):
    def outcome(**cap):
        guide = fitted(model, Y, steps=4, **options, **cap)
        return [record.validation_loss for record in guide.history], report(guide)

    assert outcome() == outcome(max_seconds=200)


def test_a_checkpoint_resumes_under_max_seconds_and_refuses_another_model(tmp_path, monkeypatch):
    loss, calls = PosteriorAmortizer.loss, []

    def interrupted(self, *args):
        calls.append(self.training)
        if self.training and sum(calls) == 30:
            raise KeyboardInterrupt
        return loss(self, *args)

    monkeypatch.setattr(PosteriorAmortizer, "loss", interrupted)
    options = {"steps": 60, "checkpoint": tmp_path, "max_seconds": 600}
    stopped, resumed = (fitted(line, X, Y, **options) for _ in range(2))
    assert report(stopped).interrupted and resumed.history[: len(stopped.history)] == stopped.history
    assert resumed.history[-1].step == 60 and sum(calls) < 75
    with pytest.raises(ValueError, match="other values of the argument 'x'"):
        fitted(line, X + 1, Y, **options)


def test_stored_simulations_of_another_model_are_refused(tmp_path):
    pa.Simulator(lambda x, y: line(2 * x, y), (X, Y)).write(tmp_path, 100, seed=0)
    with pytest.raises(ValueError, match="another model"):
        fitted(line, X, Y, simulations=tmp_path)


def test_gradients_that_cannot_be_used_are_not_ignored_in_silence():
    def model(y):
        pyro.sample(
            "y", dist.Normal(pyro.sample("w", dist.Normal(y * 0, 1.0).to_event(1)).cumsum(-1), 1.0), obs=y
        )

    with pytest.warns(UserWarning, match="gradients=True has no effect.*at most 100"):
        fitted(model, torch.randn(101), steps=1, num_simulations=50, guide={"gradients": True})


def test_a_useless_guide_is_warned_of():
    def model(y):
        a = pyro.sample("a", dist.Normal(torch.zeros(3), 1.0).to_event(1))
        pyro.sample("y", dist.Normal((5 * a).sin(), 0.01).to_event(1), obs=y)

    with pytest.warns(UserWarning, match="of little use.*resume=True"):
        pa.FlowGuide(model, gradients=False).fit((Y[:3].sin(),), max_steps=2, seed=0)


def test_calibration_under_a_tilt_is_refused():
    with pytest.raises(pa.UnsupportedModelError, match="tilt="):
        pa.diagnostics.calibrate(pa.Amortized(line, tilt=lambda draw: -draw["slope"]), (X, Y))


def test_a_fit_ends_early_where_no_importance_weights_could_pass():
    def heavy_tailed(y):
        scale = pyro.sample("scale", dist.LogNormal(0.0, 0.3))
        z = pyro.sample("z", dist.StudentT(2.0, torch.zeros(300), scale).to_event(1))
        pyro.sample("y", dist.Laplace(z.cumsum(-1).tanh() + z.roll(1, -1), 0.05).to_event(1), obs=y)

    with pytest.warns(UserWarning, match="Training ended early.* on 301 latent values"):
        fitted(heavy_tailed, torch.randn(300), steps=None)
