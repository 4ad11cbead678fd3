"""Models with no density. Each observes the mean plus unit noise, so the posterior is N(y / 2, 1 / 2)."""

import math
from dataclasses import replace

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch

import pyro_amortize as pa
from examples import robot_arm
from pyro_amortize.guides import assessment
from pyro_amortize.nn.factors import EmbeddingFactor
from pyro_amortize.training.loop import train
from tests.helpers import fitted, ran

Y = torch.tensor(1.5)


class SampleOnly(dist.TorchDistribution):
    arg_constraints = {}  # noqa: RUF012
    support = dist.constraints.real

    def __init__(self, mean):
        self.centre = mean
        super().__init__(mean.shape, validate_args=False)

    def sample(self, sample_shape=()):
        return self.centre + torch.randn((*sample_shape, *self.batch_shape))


def with_delta(y=None):
    mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
    noise = pyro.sample("noise", dist.Normal(0.0, 1.0))
    pyro.sample("y", dist.Delta(mean + noise), obs=y)


def with_sample_only(y=None):
    pyro.sample("y", SampleOnly(pyro.sample("mean", dist.Normal(0.0, 1.0))), obs=y)


def with_numpy(y=None):
    mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
    simulated = np.random.normal(mean.numpy(), 1.0)
    pyro.sample("y", dist.Delta(torch.tensor(simulated, dtype=mean.dtype)), obs=y)


def fit(family, model, count, steps=60):
    return family(model).fit((Y,), num_simulations=count, max_steps=steps, seed=0, disable_progbar=True)


@pytest.mark.parametrize(
    ("model", "family"),
    [(with_delta, pa.FlowMatchingGuide), (with_sample_only, pa.ScoreGuide), (with_numpy, pa.FlowGuide)],
)
def test_the_posterior_is_right_and_is_not_called_checked(model, family):
    mcmc = pa.Amortized(fit(family, model, 2000), 2000, seed=0)
    mcmc.run(Y)
    draws = mcmc.get_samples()["mean"]
    assert draws.mean() == pytest.approx(0.75, abs=0.12)
    assert draws.std() == pytest.approx(math.sqrt(0.5), rel=0.12)
    assert mcmc.diagnostics()["verdict"] == "unchecked"


def test_num_simulations_is_a_hard_cap():
    runs = []

    def counted(y=None):
        runs.append(y)
        with_numpy(y)

    def runs_of_a_fit(count):
        runs.clear()
        assert f"{count} simulations" in fit(pa.FlowGuide, counted, count).explain()
        return len(runs)

    # Reading the model costs the same runs whatever the budget.
    few, many = runs_of_a_fit(50), runs_of_a_fit(333)
    assert many - few == 333 - 50


def test_too_few_simulations_are_refused():
    with pytest.raises(ValueError, match="at least 10"):
        fit(pa.FlowGuide, with_delta, 5)


def test_the_robot_arm_reference_reaches_the_target_in_two_equal_modes():
    h, a1, a2, a3 = (poses := robot_arm.rejection_reference(300, radius=0.04)).T
    height = h + 0.5 * a1.sin() + 0.5 * (a1 + a2).sin() + (a1 + a2 + a3).sin()
    reach = 0.5 * a1.cos() + 0.5 * (a1 + a2).cos() + (a1 + a2 + a3).cos()
    assert torch.hypot(height, reach - 1.5).max() < 0.04001
    assert robot_arm.share_bent_up(poses) == pytest.approx(0.5, abs=0.1)


def on_a_ring(y=None):
    point = pyro.sample("point", dist.Normal(torch.zeros(2), 1.0).to_event(1))
    pyro.sample("y", dist.Delta(point.norm(dim=-1)), obs=y)


def test_only_a_posterior_that_stays_wide_is_also_tried_without_whitening():
    def stages(model):
        return {record.stage for record in fit(pa.FlowGuide, model, 300, 3).history}

    assert "unwhitened" in stages(on_a_ring) and "unwhitened" not in stages(with_sample_only)


@pytest.mark.parametrize("untrained", ["moments", "unwhitened"])
def test_the_better_rival_is_kept_and_can_be_saved(untrained, monkeypatch, tmp_path):
    def briefly(*given):
        return train(*given[:4], replace(given[4], steps=1 if given[4].stage == untrained else 250))

    monkeypatch.setattr("pyro_amortize.training.stages.train", briefly)
    fit(pa.FlowMatchingGuide, on_a_ring, 2000).save(tmp_path / "ring")
    guide = pa.load(tmp_path / "ring", on_a_ring)
    assert (guide.trained.report.whitening == "none") == (untrained == "moments")
    points = guide.posterior(Y).sample(2000, seed=0)["point"]
    assert (points.norm(dim=1) - Y).abs().median() < 0.15 and points.mean(0).abs().max() < 0.3
    assert ran(guide, Y).diagnostics()["verdict"] == "unchecked"


def test_a_rival_is_judged_by_its_worst_simulations():
    steady = torch.zeros(100)
    sharper_but_fragile = torch.cat([torch.full((95,), 1.0), torch.full((5,), -5.0)])
    assert assessment.mean_gain(sharper_but_fragile, steady) > 0
    assert assessment.worst_gain(sharper_but_fragile, steady) == pytest.approx(-2.0)


def test_a_rival_condenses_a_long_vector_first_and_can_be_saved(monkeypatch, tmp_path):
    def spread_alone(y):
        root = pyro.sample("root", dist.Uniform(-2.0, 2.0))
        pyro.sample(
            "y", pa.Simulated(lambda rng, root: root**2 * rng.normal(size=4) * [1, 2, 3, 4], root), obs=y
        )

    monkeypatch.setattr(assessment, "worst_gain", lambda *_: 1.0)
    y = torch.tensor([2.0, -4.5, 7.0, -9.0])  # root is about 1.5, or -1.5
    fitted(spread_alone, y, steps=150, num_simulations=5000).save(tmp_path / "guide")
    guide = pa.load(tmp_path / "guide", spread_alone)
    assert isinstance(guide.trained.amortizer.main, EmbeddingFactor)
    roots = guide.posterior(y).sample(2000, seed=0)["root"]
    assert roots.abs().median() == pytest.approx(1.55, abs=0.2) and 0.35 < (roots > 0).float().mean() < 0.65
