from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy import stats

from pyro_amortize.diagnostics import mmd_test, plot_summaries, tail_probabilities
from pyro_amortize.results import build_result, stack_padded


def with_summaries(observed, simulations=200):
    simulated = torch.randn(simulations, observed.shape[1])
    return SimpleNamespace(_summaries=lambda: (observed, simulated))


def test_mmd_p_values_are_uniform_for_typical_batches():
    p_values = [
        mmd_test(with_summaries(torch.randn(5, 3), 50), num_permutations=99).p_value for _ in range(200)
    ]
    assert stats.kstest(p_values, "uniform").pvalue > 0.01


@pytest.mark.parametrize("count, shift, scale", [(50, 0.7, 1), (50, 0, 0.4), (1, 6, 1)])
def test_mmd_catches_atypical_batches(count, shift, scale):
    report = mmd_test(with_summaries(shift + scale * torch.randn(count, 3)), seed=0)
    assert not report.passed and "UNLIKE" in repr(report)
    assert report.plot().lines[0].get_xdata()[0] == report.mmd


def test_the_summary_plot_shows_a_departure_off_the_main_directions():
    simulated = torch.randn(500, 1) + 0.05 * torch.randn(500, 3)
    simulated[:, 2] = 1
    fake = SimpleNamespace(_summaries=lambda: (torch.tensor([[1.0, -1.0, 1.0]]), simulated))
    theirs, ours = (points.get_offsets() for points in plot_summaries(fake).collections)
    assert ours[0, 1] > 3 * theirs[:, 1].max()


def test_bad_mmd_input_is_named():
    with pytest.raises(ValueError, match="too few"):
        mmd_test(with_summaries(torch.randn(5, 3)), num_permutations=5)
    with pytest.raises(ValueError, match="at least 50 simulations"):
        mmd_test(with_summaries(torch.randn(5, 3), 10))
    with pytest.raises(ValueError, match="observed data set 0"):
        mmd_test(with_summaries(torch.full((1, 3), torch.nan)))


def predictive(observed, replicates, many=False):
    groups = {"observed_data": {"y": observed}, "posterior_predictive": {"y": replicates[None]}}
    return build_result(groups, plates={}, many=many)


def test_tail_probabilities_are_exact():
    result = predictive(np.array([3.5, -1.5, 0.0, 0.0]), np.random.default_rng(0).normal(size=(4000, 4)))
    report = tail_probabilities(result, {"mean": np.mean, "max": np.max})
    assert report.table.loc["mean(y)", "p_upper"] == pytest.approx(stats.norm.sf(1), abs=0.02)
    assert report.table.loc["max(y)", "p_lower"] == pytest.approx(stats.norm.cdf(3.5) ** 4, abs=0.002)
    assert "max(y)" in report.sentence and "mean(y)" not in report.sentence
    assert [ax.get_title() for ax in report.plot()] == ["mean(y)", "max(y)"]


@pytest.mark.parametrize("dtype", [int, float])
def test_padding_is_cut_but_a_real_minus_one_is_kept(dtype):
    observed = stack_padded([np.array([2, -1], dtype), np.array([1, 1, 1], dtype)], 0)
    replicates = stack_padded([np.ones((50, size), dtype) for size in (2, 3)], 1)
    table = tail_probabilities(predictive(observed, replicates, True), {"n": len, "sum": np.sum}).table
    assert table["observed"].to_dict() == {"n(y)[0]": 2, "sum(y)[0]": 1, "n(y)[1]": 3, "sum(y)[1]": 3}
    assert list(table.loc["sum(y)[1]", ["p_lower", "p_upper"]]) == [1, 1]


def test_missing_data_are_left_out_of_the_replicates_too():
    result = predictive(np.array([1.0, np.nan]), np.ones((50, 2)))
    assert tail_probabilities(result, {"sum": np.nansum}).table["97.5%"].item() == 1
    with pytest.raises(ValueError, match="nanmean"):
        tail_probabilities(result, {"sum": np.sum})


def test_bad_predictive_input_is_named():
    result = predictive(np.ones(2), np.ones((50, 2)))
    with pytest.raises(ValueError, match="prior=True"):
        tail_probabilities(result, {"max": np.max}, group="prior_predictive")
    with pytest.raises(ValueError, match="one number"):
        tail_probabilities(result, {"sorted": np.sort})
    with pytest.raises(ValueError, match="at least 50 draws"):
        tail_probabilities(predictive(np.ones(2), np.ones((5, 2))), {"max": np.max})
