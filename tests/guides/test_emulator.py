"""Whitening by an emulator of the simulator."""

import pyro
import pyro.distributions as dist
import torch

import pyro_amortize as pa
from tests.helpers import assert_near, fitted, grid_moments, ran

TIMES, NOISE = torch.linspace(0.2, 3, 12), 0.1
GRID = torch.linspace(-4, 4, 16001)


def wave(rate):
    return (TIMES * (2 + 0.5 * rate[..., None])).sin()


def model(y=None):
    rate = pyro.sample("rate", dist.Normal(0.0, 1.0))
    pyro.sample("y", dist.Delta(wave(rate) + NOISE * torch.randn(len(TIMES)), event_dim=1), obs=y)


def test_an_emulator_locates_a_posterior_that_a_short_training_cannot_and_is_saved(tmp_path):
    data = wave(torch.tensor([-1.0, 0.2, 1.2])) + NOISE * torch.randn(3, len(TIMES))
    guide = fitted(model, data[0], steps=150, num_simulations=2000)
    report = guide.trained.report
    assert report.whitening == "emulator" and "whitening by an emulator: +" in guide.explain()
    guide.save(tmp_path / "guide")
    loaded = pa.load(tmp_path / "guide", model)
    for y in data:
        exact = grid_moments(GRID, -GRID.square() / 2 - ((wave(GRID) - y) / NOISE).square().sum(1) / 2)
        draws = ran(loaded, y).get_samples()["rate"]
        assert_near(draws, *exact, 0.3, 0.2)
    assert torch.equal(draws, ran(guide, y).get_samples()["rate"])
    loaded.fit((y,), num_simulations=200, max_steps=2, resume=True, disable_progbar=True)
    assert loaded.trained.report.whitening == "emulator"
