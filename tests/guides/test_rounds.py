"""Training in rounds, on a prior that is far wider than the posterior."""

import time

import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats

import pyro_amortize as pa
from pyro_amortize.budget import Budget
from pyro_amortize.guides.options import FitOptions
from pyro_amortize.guides.rounds import Rounds
from pyro_amortize.nn.truncation import Truncation
from pyro_amortize.randomness import seeded
from pyro_amortize.simulation.designs import Design
from tests.helpers import RNG, assert_near, fitted, grid_moments, normal_mean, ran

Y, NOISE = torch.tensor(1.5), 0.25
GRID = torch.linspace(-6, 6, 4001)


def bent(y=None):
    mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
    pyro.sample("y", dist.Delta(mu + 0.1 * mu**3 + NOISE * torch.randn(mu.shape)), obs=y)


def exact(y):
    return grid_moments(GRID, -GRID.square() / 2 - ((GRID + 0.1 * GRID**3 - y) / NOISE).square() / 2)


@pytest.fixture(scope="module")
def guide():
    return fitted(bent, Y, steps=50, num_simulations=3001, rounds=3)


def test_the_posterior_is_right_and_the_rounds_are_explained(guide):
    mcmc = ran(guide, Y)
    assert_near(mcmc.get_samples()["mu"], *exact(Y))
    assert mcmc.diagnostics()["verdict"] == "unchecked"
    text = guide.explain()
    assert "round 1: 1,000 simulations from the prior" in text and "3,001 simulations" in text
    assert "round 3: 1,001 simulations" in text and "earlier ones, and the last weights" in text


def test_other_data_are_answered_rightly_or_fail_also_after_loading(guide, tmp_path):
    guide.save(tmp_path / "guide")
    loaded, verdicts = pa.load(tmp_path / "guide", bent), []
    values = torch.linspace(-1, 4, 21)
    mcmc = pa.Amortized(loaded, 2000, seed=0, disable_progbar=True)
    with pytest.warns(pa.PosteriorWarning):
        mcmc.run_many([(y,) for y in values])
    for index, y in enumerate(values):
        verdicts.append(mcmc[index].diagnostics()["verdict"])
        if verdicts[-1] != "fail":
            assert_near(mcmc[index].get_samples()["mu"], *exact(y), 0.25, 0.2)
    assert verdicts[0] == verdicts[-1] == "fail" and verdicts[9:12] == ["unchecked"] * 3
    assert any("truncated prior" in mcmc[index].diagnostics()["reason"] for index in range(len(values)))
    loaded.fit((Y,), num_simulations=200, max_steps=2, resume=True, disable_progbar=True)
    assert loaded.trained.coverage.truncation and "3,201 simulations" in loaded.explain()


def test_a_density_corrects_the_guide_beyond_its_truncation():
    y = torch.full((8,), 2.0)
    mcmc = ran(fitted(normal_mean, y, steps=10, num_simulations=400, rounds=2), -y)
    assert_near(mcmc.get_samples()["mu"], -16 / 8.25, 8.25**-0.5)
    assert mcmc.diagnostics()["verdict"] == "pass"


@pytest.mark.parametrize("last_count", [300, 3000])
def test_reused_and_new_simulations_together_follow_the_truncated_prior(guide, last_count):
    program, ends = guide.reader.program, [(-1.0, 0.3), (-0.2, 0.2), (-0.5, 2.0)]

    class Moving(Rounds):
        def _truncation(self, trained):
            region, (lower, upper) = Truncation(1, 1), ends[len(self.levels) - 1]
            region.loc += (lower + upper) / 2
            region.scale += (upper - lower) / 6
            region.radius += 3
            return region

    rounds = Moving(RNG, program, Design(program, None, None), FitOptions())
    with seeded(0):
        for trained, count in [(None, 2000), (True, 2000), (True, 2000), (True, last_count)]:
            _, source, reused, _ = rounds._simulate(trained, count, Budget())
    z = torch.cat([part.z.flatten() for part in source.train_set + source.held_out])
    assert reused > 1000 and len(z) == reused + last_count
    assert stats.kstest(z, stats.truncnorm(*ends[-1]).cdf).statistic < 0.035


def test_a_truncation_keeps_each_mode_and_not_the_gap_between_them():
    draws = 0.1 * torch.randn(4000, 2) + torch.where(torch.arange(4000) < 200, -2.0, 2.0)[:, None]
    region = Truncation.around(draws[::2])
    assert (region.depth(draws[1::2]) > 0).float().mean() > 0.998 and region.depth(torch.zeros(2)) < 0


def test_a_mode_that_the_guide_has_lost_stays_inside_the_truncation():
    def mirrored(y):
        mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Delta(mu.abs() + 0.05 * torch.randn(mu.shape)), obs=y)

    one_sided = fitted(mirrored, Y, steps=20, num_simulations=600, focus={"mu": dist.Normal(1.5, 0.2)})
    program, modes = one_sided.reader.program, torch.tensor([[1.5], [-1.5], [0.0]])
    rounds = Rounds(RNG, program, Design(program, None, None), FitOptions())
    assert (rounds._truncation(one_sided.trained).depth(modes) > 0).tolist() == [True, False, False]
    rounds._simulate(None, 2000, Budget())
    assert (rounds._truncation(one_sided.trained).depth(modes) > 0).tolist() == [True, True, False]


def test_the_simulator_runs_as_often_as_asked_and_no_longer_than_allowed():
    runs = []

    def trial(rng, mu):
        runs.append(mu)
        return rng.normal(mu, NOISE)

    def model(y=None):
        pyro.sample("y", pa.Simulated(trial, pyro.sample("mu", dist.Normal(0.0, 1.0))), obs=y)

    def runs_of_a_fit(**options):
        runs.clear()
        fitted(model, Y, **options)
        return len(runs)

    few, many = (runs_of_a_fit(steps=1, num_simulations=count, rounds=2) for count in (200, 333))
    assert many - few == 333 - 200  # reading the model costs the same runs whatever the budget
    began = time.monotonic()
    runs_of_a_fit(steps=None, num_simulations=4000, rounds=4, max_seconds=2)
    assert time.monotonic() - began < 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rounds": 0}, "positive integer"),
        ({"rounds": 2.5}, "positive integer"),
        ({"num_simulations": None}, "at least num_simulations=200"),
        ({"design": lambda: (Y,)}, "no design="),
        ({"focus": {"mu": dist.Normal(0.0, 1.0)}}, "no focus="),
    ],
)
def test_bad_combinations_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        fitted(bent, Y, **{"rounds": 2, "num_simulations": 1000} | options)


def test_rounds_need_data():
    with pytest.raises(pa.UnsupportedModelError, match="no data"):
        fitted(bent, guide={"observed": ["y"]}, rounds=2, num_simulations=1000)
