import math

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch

import pyro_amortize as pa
from examples.benchmarks import problems
from examples.benchmarks.harness import log_sd_ratio, mean_error
from tests.helpers import assert_near, ran

REGRESSION, SQUARED = problems.PROBLEMS["regression"], problems.PROBLEMS["squared slope"]


def briefly_fitted(model, example, steps, gradients=False):
    guide = pa.FlowGuide(model, gradients=gradients)
    return guide.fit(example, max_steps=steps, seed=0, disable_progbar=True)


@pytest.fixture(scope="module")
def guide():
    return briefly_fitted(REGRESSION.model, REGRESSION.simulate(1, seed=0)[0][0], 190)


@pytest.fixture(scope="module")
def two_mode_guide():
    with pytest.warns(UserWarning, match="gradients=True was tried and not kept"):
        return briefly_fitted(SQUARED.model, SQUARED.simulate(1, seed=0)[0][0], 500, gradients=True)


@pytest.fixture
def datasets():
    return REGRESSION.simulate(6, seed=1)[0]


def run_many(guide, datasets, **options):
    mcmc = pa.Amortized(guide, seed=0, disable_progbar=True, **options)
    mcmc.run_many(datasets)
    checks = {name: values.values for name, values in mcmc.to_arviz().checks.items()}
    samples = mcmc.get_samples()
    return [{site: value[:, i] for site, value in samples.items()} for i in range(len(datasets))], checks


def assert_exact(draws, dataset):
    exact = problems.exact_regression(*dataset[1:], 20_000)[0]
    assert mean_error(draws, exact) < 0.15
    assert log_sd_ratio(draws, exact) < 0.15


def test_each_slice_matches_its_own_run(guide):
    x = torch.randn(3, 10)
    y = torch.tensor([[-3.0], [2.0], [7.0]]) + x + 0.5 * torch.randn(3, 10)
    datasets = [(10, x[0], y[0]), (7, x[1, :7], y[1, :7]), (10, x[2], y[2])]
    slices, checks = run_many(guide, datasets, num_samples=4000)
    for draws, dataset, log_evidence in zip(slices, datasets, checks["log_evidence"], strict=True):
        alone = pa.Amortized(guide, 4000, seed=1)
        alone.run(*dataset)
        assert mean_error(draws, alone.get_samples()) < 0.15
        assert log_evidence == pytest.approx(alone.diagnostics()["log_evidence"], abs=0.1)


def test_three_data_sets_of_three_draws_keep_their_axes(guide):
    x = torch.randn(10)
    slices = run_many(guide, [(10, x, c + 0.1 * torch.randn(10)) for c in (-4, 1, 6)], num_samples=3)[0]
    intercepts = torch.stack([draws["beta"][:, 0] for draws in slices])
    assert (intercepts - torch.tensor([[-4], [1], [6]])).abs().max() < 0.5


def test_data_far_from_the_simulations_end_exact(guide):
    datasets = list(problems.awkward_regressions(0).values())
    slices, checks = run_many(guide, datasets, num_samples=2000)
    assert (checks["verdict"] == "pass").all()
    for draws, dataset in zip(slices, datasets, strict=True):
        assert_exact(draws, dataset)


def test_the_log_evidence_is_within_its_reported_errors(guide):
    datasets = REGRESSION.simulate(40, seed=1)[0]
    checks = run_many(guide, datasets)[1]
    exact = np.array([problems.exact_regression(x, y, 1)[1] for _, x, y in datasets])
    errors = (checks["log_evidence"] - exact) / checks["log_evidence_se"]
    assert (np.abs(errors) > 3).sum() <= 1  # of 40 normal errors, one in ten runs has one
    assert 0.7 < np.sqrt(np.mean(errors**2)) < 1.4


def test_gradient_whitening_is_rejected_where_it_loses_a_mode(two_mode_guide):
    report = two_mode_guide.trained.report
    assert report.whitening == "moments" and report.gains["gradients"] < 0


def test_a_flow_that_adds_nothing_to_the_laplace_fit_is_reset():
    def model(x, y):
        w = pyro.sample("w", dist.Normal(0.0, 1.0).expand([2]).to_event(1))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(x @ w, 0.1), obs=y)

    x = torch.randn(8, 2)
    y = x.sum(1) + 0.1 * torch.randn(8)
    guide = briefly_fitted(model, (x, y), 20, gradients=True)
    assert guide.trained.amortizer.estimator.is_identity
    covariance = torch.linalg.inv(torch.eye(2) + 100 * x.T @ x)
    draws = ran(guide, x, y, check=False).get_samples()["w"]
    assert_near(draws, 100 * covariance @ x.T @ y, covariance.diag().sqrt())


def test_two_modes_get_their_weights(two_mode_guide):
    datasets = SQUARED.simulate(30, seed=1)[0]
    slices, checks = run_many(two_mode_guide, datasets)
    exact = np.array([problems.positive_slope_share(*dataset) for dataset in datasets])
    shares = np.array([(draws["slope"] > 0).float().mean() for draws in slices])
    assert (checks["verdict"] == "pass").all()
    assert np.abs(shares - exact).max() < 0.1


def test_one_warning_covers_all_that_fail(guide):
    awkward = problems.awkward_regressions(0)
    with pytest.warns(pa.PosteriorWarning, match="2 of 2 data sets failed their checks: 0, 1") as caught:
        run_many(guide, [awkward["y - 100"], awkward["one outlier of 400"]], refine=False)
    assert sum(warning.category is pa.PosteriorWarning for warning in caught) == 1


@pytest.mark.parametrize("is_trained", [True, False])
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda n, x, y: (n, x, y * math.nan), "Data set 4: .*site 'y'"),
        (lambda n, x, y: (n, x * math.inf, y), "Data set 4: .*site 'x'"),
        (lambda n, x, y: (n, x, y[:9]), "Data set 4: .*'y'"),
        (lambda n, x, y: (n, x), "Data set 4: No data .*'y'"),
        (lambda n, x, y: y, "Data set 4: .*tuple"),
    ],
)
def test_one_bad_data_set_is_named_before_any_work(guide, datasets, monkeypatch, is_trained, spoil, message):
    guide = guide if is_trained else pa.FlowGuide(REGRESSION.model)
    monkeypatch.setattr("pyro_amortize.run.driver.answer", pytest.fail)
    datasets[4] = spoil(*datasets[4])
    with pytest.raises(pa.DataError, match=message):
        pa.Amortized(guide).run_many(datasets)
    assert guide.is_trained == is_trained


def test_no_data_sets_is_an_error(guide):
    with pytest.raises(pa.DataError, match="no data sets"):
        pa.Amortized(guide).run_many([])


def test_a_numerical_failure_stays_in_its_data_set(guide, datasets):
    datasets[2] = (10, 1e30 * datasets[2][1], datasets[2][2])  # finite, but its density overflows
    with pytest.warns(pa.PosteriorWarning, match="1 of 6 data sets failed their checks: 2"):
        slices = run_many(guide, datasets, num_samples=4000)[0]
    for index in (0, 1, 3, 4, 5):
        assert_exact(slices[index], datasets[index])


@pytest.mark.parametrize("is_trained", [True, False])
def test_an_oversized_request_is_refused_at_once(guide, datasets, is_trained):
    guide = guide if is_trained else pa.FlowGuide(REGRESSION.model)
    with pytest.raises(ValueError, match=r"72,000\.0 GB"):
        pa.Amortized(guide, num_samples=10**12).run_many(datasets)
    assert guide.is_trained == is_trained
