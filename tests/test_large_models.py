"""A guide for a large model starts its chains, and leaves data that it does not know to the search."""

from pathlib import Path
from unittest import mock

import pyro
import pyro.distributions as dist
import pytest
import torch

import pyro_amortize as pa
from tests import released
from tests.helpers import assert_near, ran

QUIET = {"seed": 0, "disable_progbar": True}
smoothed = released.smoothed


def series(length, level):
    noise = torch.randn(length)
    return level + noise + 0.8 * noise.roll(1) + 0.5 * torch.randn(length)


def exact(y):
    """The posterior of the level and the noise of `smoothed`."""
    eye = torch.eye(len(y), dtype=torch.float64)
    design = torch.cat([eye.sum(1, keepdim=True), eye + 0.8 * eye.roll(1, 0)], 1) / 0.5
    precision = design.T @ design + torch.cat([eye.new_tensor([1 / 9]), eye.diagonal()]).diag()
    mean = torch.linalg.solve(precision, design.T @ y.double() / 0.5)
    return dist.MultivariateNormal(mean, precision_matrix=precision)


def joined(draws):
    return torch.cat([draws["level"][:, None], draws["noise"]], 1)


@pytest.fixture(scope="module")
def guide():
    torch.manual_seed(0)
    with mock.patch("pyro_amortize.guides.starts.fit.SEARCHED", 2):
        return pa.FlowGuide(smoothed).fit((series(1100, 2.0),), sizes=(1000, 1200), **QUIET)


@pytest.mark.parametrize(
    ("length", "level", "proposal"),
    [(1100, 2.1, "guide's starts"), (1037, 1.9, "guide's starts"), (1100, -4.0, "none"), (300, 2.0, "none")],
)
def test_new_data_get_the_exact_posterior_from_the_starts_or_else_from_a_search(
    guide, length, level, proposal
):
    y = series(length, level)
    mcmc, truth = ran(guide, y, num_samples=1000), exact(y)
    assert [mcmc.diagnostics()[name] for name in ("verdict", "proposal")] == ["pass", proposal]
    assert_near(joined(mcmc.get_samples()), truth.mean, truth.stddev, 0.17, 0.13)


def test_each_data_set_of_a_batch_is_judged_by_itself(guide):
    datasets = [(series(1100, level),) for level in (-3.0, 2.0)]
    mcmc = pa.Amortized(guide, **QUIET)
    mcmc.run_many(datasets)
    assert mcmc.diagnostics()["proposal"].tolist() == ["none", "guide's starts"]
    for row, (y,) in enumerate(datasets):
        assert_near(joined(mcmc[row].get_samples()), exact(y).mean, exact(y).stddev, 0.17, 0.13)


def test_the_raw_posterior_is_a_density_near_the_exact_one_also_after_loading(guide, tmp_path):
    guide.save(tmp_path / "guide")
    y = series(1100, 2.0)
    posterior, truth = pa.load(tmp_path / "guide", smoothed).posterior(y), exact(y)
    draws = posterior.sample(2000, seed=0)
    assert_near(joined(draws), truth.mean, truth.stddev, 0.35, 0.35)
    assert torch.equal(posterior.log_prob(draws), guide.posterior(y).log_prob(draws))
    assert 0 < (posterior.log_prob(draws) - truth.log_prob(joined(draws).double())).mean() < 0.08 * len(y)


def test_a_released_file_of_this_kind_starts_chains():
    guide, y = (
        pa.load(Path(__file__).parent / "saved/version-4/ChainStarts.safetensors", smoothed),
        series(1100, 2),
    )
    mcmc = ran(guide, y, num_samples=1000)
    assert mcmc.diagnostics()["proposal"] == "guide's starts"
    assert_near(joined(mcmc.get_samples()), exact(y).mean, exact(y).stddev, 0.17, 0.13)


def test_it_tells_that_it_has_no_network_and_has_seen_the_example(guide):
    assert "Networks\n  none" in guide.explain() and "the example's posterior" in guide.explain()
    assert guide.trained.amortizer.loc[0] == pytest.approx(2.0, abs=0.2)


def test_with_no_focus_it_owes_nothing_to_the_examples_values(monkeypatch):
    monkeypatch.setattr("pyro_amortize.guides.starts.fit.SEARCHED", 0)
    first, second = (pa.FlowGuide(smoothed).fit((series(1030, at),), focus=False, **QUIET) for at in (0, 5))
    assert torch.equal(first.trained.amortizer.loc, second.trained.amortizer.loc)


def test_a_model_whose_other_data_have_two_modes_is_always_searched():
    def mirrored(y):
        level = pyro.sample("level", dist.Normal(0.0, 2.0))
        noise = pyro.sample("noise", dist.Normal(torch.zeros(len(y)), 1.0).to_event(1))
        pyro.sample("y", dist.Normal(level.square() + 0.2 * (noise + noise.roll(1)), 1.0).to_event(1), obs=y)

    with pytest.warns(UserWarning, match="ended early.*modes that only a search finds"):
        guide = pa.FlowGuide(mirrored).fit((torch.randn(1030) - 0.2,), **QUIET)
    with pytest.warns(pa.PosteriorWarning, match="budget"):
        mcmc = ran(guide, torch.randn(1030) + 1, num_samples=1000, budget=0.1)
    assert mcmc.diagnostics()["proposal"] == "none" and not guide.trained.report.keeps_modes


@pytest.mark.parametrize(("length", "options"), [(30_000, {}), (6000, {"max_steps": 5})])
def test_a_model_beyond_the_limits_is_refused(length, options):
    with pytest.raises(pa.UnsupportedModelError, match="the limit for training"):
        pa.FlowGuide(smoothed).fit((series(length, 0.0),), **options)
