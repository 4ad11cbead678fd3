import itertools
from types import SimpleNamespace

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from pyro_amortize.diagnostics import calibrate
from pyro_amortize.diagnostics.uniformity import (
    assess_uniformity,
    ecdf_counts,
    rank_first,
    simultaneous_band,
)


class Gaussian:
    """theta ~ N(0, I), y ~ N(theta, I) and total ~ N(theta[0] + theta[1], 0.5^2), with exact draws."""

    def __init__(self, error=None, size=2, draws=100, scale=1.0, likelihood=False, edit=None):
        self.error, self.size, self.draws, self.scale = error, size, draws, scale
        self.likelihood, self.edit = likelihood, edit

    def _simulate_and_fit(self, model_args, model_kwargs, num_datasets):
        eye = torch.eye(self.size)
        design = torch.cat([eye, 2 * eye[:2].sum(0, keepdim=True)])
        truth = torch.randn(num_datasets, self.size)
        y = truth @ design.T + torch.randn(num_datasets, self.size + 1)
        covariance = torch.linalg.inv(eye + design.T @ design)
        mean, sd = (y @ design @ covariance)[:, None], covariance.diag().sqrt()
        white = torch.randn(num_datasets, self.draws, self.size)
        noise = white @ torch.linalg.cholesky(covariance).T
        draws = {
            None: mean + noise,
            "too high": mean + noise + 0.3 * sd,
            "too low": mean + noise - 0.3 * sd,
            "too narrow": mean + 0.75 * noise,
            "too wide": mean + 1.25 * noise,
            "prior": white,
            "uncorrelated": mean + sd * white,
        }[self.error]

        def log_likelihood():
            both = -(torch.cat([truth[:, None], draws], 1) @ design.T - y[:, None]).square().sum(-1) / 2
            return both[:, 0], both[:, 1:]

        fitted = SimpleNamespace(
            truth={"theta": self.scale * truth},
            draws={"theta": self.scale * draws},
            observed={"y": y},
            summaries=y,
            log_likelihood=log_likelihood if self.likelihood else None,
        )
        if self.edit:
            self.edit(fitted)
        return fitted


def failures(report):
    return set(report.table.index[~report.table["passed"]])


@pytest.mark.parametrize("scale", [1.0, 1000.0])
def test_the_exact_posterior_passes_with_exact_figures(scale):
    report = calibrate(Gaussian(scale=scale, likelihood=True), seed=0)
    assert report.passed is True
    assert list(report.table.index) == ["theta[0]", "theta[1]", "log_likelihood", "TARP", "classifier"]
    assert np.allclose(report.table["coverage_90"], 0.9, atol=0.05)
    variance = 0.3  # the diagonal of the inverse of [[6, 4], [4, 6]]
    assert np.allclose(report.recovery["contraction"], 1 - variance, atol=0.05)
    assert np.allclose(report.recovery["correlation"], np.sqrt(1 - variance), atol=0.04)
    assert np.allclose(report.recovery["rmse"] / scale, np.sqrt(variance), atol=0.05)
    assert np.allclose(report.recovery["z_sd"], 1, atol=0.1)


@pytest.mark.parametrize("scale", [1.0, 1000.0])
@pytest.mark.parametrize("error", ["too high", "too low", "too narrow", "too wide"])
def test_planted_errors_are_caught_and_named(error, scale):
    report = calibrate(Gaussian(error, scale=scale), seed=0)
    assert report.passed is False
    assert error in report.table.loc["theta[0]", "finding"]
    assert "FAILED" in report.sentence and error in report.sentence


def test_a_wrong_shape_leaves_the_band():
    ranks = np.repeat([0.25, 0.75], 250)  # The means of u and |2u - 1| are right.
    tests = assess_uniformity(ranks)
    assert tests.p_location == tests.p_width == 1 and tests.p_shape < 1e-10


@pytest.mark.parametrize("error, rows", [("prior", {"TARP", "classifier"}), ("uncorrelated", {"classifier"})])
def test_errors_that_marginal_ranks_cannot_see(error, rows):
    failed = failures(calibrate(Gaussian(error, likelihood=True), seed=0))
    assert failed >= rows | {"log_likelihood"} and not failed & {"theta[0]", "theta[1]"}


def test_a_correlation_that_varies_with_the_data_is_missed_only_by_marginals():
    def edit(fitted):
        sign = fitted.summaries[:, 0].sign()
        first, second = torch.randn(2, len(sign))
        fitted.truth = {"theta": torch.stack([first, 0.6 * sign * first + 0.8 * second], 1)}

    assert failures(calibrate(Gaussian("prior", edit=edit), seed=1)) == {"classifier"}


def test_the_false_alarm_rate_holds_over_all_tests():
    alarms = [not calibrate(Gaussian(draws=20), num_datasets=50, seed=s, level=0.2).passed for s in range(50)]
    assert 0 < np.mean(alarms) <= 0.2


def test_discrete_and_constant_sites_pass_without_nan():
    def edit(fitted):
        fitted.truth |= {"flag": (fitted.truth["theta"][:, 0] > 1).long(), "TARP": torch.full((500,), 0.1)}
        fitted.draws |= {
            "flag": (fitted.draws["theta"][..., 0] > 1).long(),
            "TARP": torch.full((500, 100), 0.1),
        }
        fitted.summaries = torch.cat([fitted.summaries, torch.ones(500, 1)], 1)

    report = calibrate(Gaussian(edit=edit), seed=0)
    assert report.passed and {"TARP", "TARP (joint)"} <= set(report.table.index)
    assert not report.table.isna().any(axis=None) and np.isfinite(report.recovery).all(axis=None)

    def raise_flags(fitted):
        edit(fitted)
        fitted.draws["flag"] = (fitted.draws["theta"][..., 0] > 0).long()

    assert calibrate(Gaussian(edit=raise_flags), seed=0).table.loc["flag", "finding"].startswith("too high")


def test_the_users_quantity_sees_latents_and_data():
    quantities = {"miss": lambda sites: (sites["theta"] - sites["y"][:2]).square().sum()}
    assert calibrate(Gaussian(), seed=0, quantities=quantities).table.loc["miss", "passed"]
    assert "miss" in failures(calibrate(Gaussian("prior"), seed=0, quantities=quantities))


def test_a_seed_repeats_and_leaves_the_random_state():
    state = torch.get_rng_state()
    first, second = (calibrate(Gaussian(), num_datasets=50, seed=3) for _ in range(2))
    assert first.table.equals(second.table) and torch.equal(state, torch.get_rng_state())


def test_reports_print_and_plot_with_fifty_parameters():
    def edit(fitted):
        fitted.draws["theta"][..., 37] += 1

    report = calibrate(Gaussian(size=50, draws=30, edit=edit), num_datasets=100, seed=0)
    assert "theta[37] (too high" in report.sentence and "coverage_90" in repr(report)
    assert "<table" in report._repr_html_()
    titles = [ax.get_title() for ax in report.plot_ranks()]
    assert len(titles) == 20 and "theta[37]" in titles
    assert report.plot_coverage().get_legend_handles_labels()[1].count("theta[37]") == 1
    for plot in (report.plot_ecdf, report.plot_recovery, report.plot_contraction):
        ax = plt.subplots()[1]
        assert plot(["theta[37]"], ax)[0] is ax and ax.has_data()
    with pytest.raises(ValueError, match="needs 50 axes"):
        report.plot_ranks(["theta"], ax)
    with pytest.raises(ValueError, match="no 'beta'"):
        report.plot_ranks(["beta"])


@pytest.mark.parametrize(
    "fake, options, message",
    [
        (Gaussian(), {"num_datasets": 10}, "at least 50 data sets"),
        (Gaussian(draws=5), {}, "at least 20 draws"),
        (Gaussian(), {"level": 5}, "between 0 and 1"),
        (Gaussian(scale=np.nan), {}, "'theta' has NaN"),
        (Gaussian(), {"quantities": {"q": lambda sites: sites["theta"]}}, "must give a scalar"),
        (Gaussian(), {"quantities": {"q": lambda sites: sites["y"][0].log()}}, "'q' is NaN"),
        (Gaussian(), {"quantities": {"TARP": lambda sites: sites["y"][0]}}, "is taken"),
    ],
)
def test_bad_input_is_named(fake, options, message):
    with pytest.raises(ValueError, match=message):
        calibrate(fake, **{"num_datasets": 50, **options})


def test_the_ecdf_p_value_matches_enumeration():
    def least_tail(ranks):
        below, grid = ecdf_counts(ranks)[1:-1], np.arange(1, 20) / 20
        return np.minimum(stats.binom.cdf(below, 2, grid), stats.binom.sf(below - 1, 2, grid)).min()

    every = np.array([least_tail(pair) for pair in itertools.product(np.arange(0.025, 1, 0.05), repeat=2)])
    for ranks in ([0.02, 0.12], [0.02, 0.6], [0.82, 0.93]):
        exact = np.mean(every <= least_tail(ranks) * (1 + 1e-9))
        assert assess_uniformity(np.array(ranks)).p_shape == pytest.approx(exact)


def test_the_band_is_simultaneous():
    lower, upper = simultaneous_band(200, 0.05)
    counts = np.array([ecdf_counts(ranks) for ranks in np.random.default_rng(0).random((5000, 200))])
    assert ((counts < lower) | (counts > upper)).any(1).mean() == pytest.approx(0.05, abs=0.01)


@given(st.integers(1, 5), st.integers(1, 30))
def test_ranks_are_uniform_whatever_the_ties(categories, draws):
    rng = np.random.default_rng(0)
    ranks = rank_first(rng.integers(categories, size=(2000, 1 + draws)), rng)
    assert stats.kstest(ranks, "uniform").pvalue > 1e-4


def test_with_no_summaries_the_data_themselves_reveal_a_posterior_that_ignores_them():
    def without_summaries(fitted):
        fitted.summaries = fitted.summaries[:, :0]

    assert calibrate(Gaussian(edit=without_summaries), seed=0).passed
    assert failures(calibrate(Gaussian("prior", edit=without_summaries), seed=0)) >= {"TARP", "classifier"}
