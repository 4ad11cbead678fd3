import math

import numpy as np
import pytest
import torch
from pyro import poutine
from scipy.integrate import quad
from scipy.stats import multivariate_normal

from examples.benchmarks import harness, problems


@pytest.mark.parametrize(
    ("model", "prior"),
    [(problems.regression, problems.STANDARD), (problems.vague_regression, problems.VAGUE)],
)
def test_exact_regression_against_a_grid_over_the_pyro_model(model, prior):
    x = torch.randn(12) + 1
    y = 1 + 0.5 * x + 0.7 * torch.randn(12)
    draws, log_evidence = problems.exact_regression(x, y, 100_000, prior)
    axes = [torch.linspace(-3, 5, 70), torch.linspace(-3, 4, 70), torch.linspace(-2, 1.5, 40)]
    grid = torch.cartesian_prod(*axes)
    values = {"beta": grid[:, None, :2], "sigma": grid[:, 2:].exp()}
    trace = poutine.trace(poutine.condition(model, values)).get_trace(12, x, y)
    trace.compute_log_prob()
    heights = grid[:, 2] + sum(trace.nodes[site]["log_prob"].sum(-1) for site in ("beta", "sigma", "x", "y"))
    cell = math.prod(axis[1] - axis[0] for axis in axes)
    assert log_evidence == pytest.approx((heights.logsumexp(0) + cell.log()).item(), abs=2e-3)
    chosen = grid[torch.multinomial(heights.softmax(0), 100_000, replacement=True)]
    reference = {"beta": chosen[:, :2], "sigma": chosen[:, 2].exp()}
    assert harness.mean_error(draws, reference) < 0.02
    assert harness.log_sd_ratio(draws, reference) < 0.02


@pytest.mark.parametrize("case", ["far", "tiny noise", "outlier", "two modes", "one row"])
def test_exact_regression_on_hard_data_against_quadrature(case):
    x, noise = torch.randn(2, 1 if case == "one row" else 10, dtype=torch.float64)
    y = 2 + x + (0.004 if case == "tiny noise" else 1.0) * noise
    y += {"far": -100, "two modes": 27}.get(case, 0)
    y[0] += 400 * (case == "outlier")
    draws, log_evidence = problems.exact_regression(x, y, 50_000)
    log_x = torch.distributions.Normal(0.0, 1.0).log_prob(x).sum().item()
    x, y = x.numpy(), y.numpy()

    def density(log_sigma):
        covariance = 9 + np.outer(x, x) + math.exp(2 * log_sigma) * np.eye(len(x))
        log_joint = multivariate_normal.logpdf(y - 2, cov=covariance) - math.exp(log_sigma) + log_sigma
        return math.exp(log_joint + log_x - log_evidence)

    cut = math.log(4) if case == "two modes" else draws["sigma"].median().log().item()
    below, above = quad(density, -7.5, cut, epsabs=1e-5)[0], quad(density, cut, 7, epsabs=1e-5)[0]
    assert below + above == pytest.approx(1, abs=1e-3)
    assert (draws["sigma"].log() < cut).double().mean() == pytest.approx(below, abs=0.01)
    assert 0.02 < below < 0.98


def test_errors_find_the_worst_parameter():
    standard = torch.randn(100, 3)
    standard = (standard - standard.mean(0)) / standard.std(0)
    reference = {"a": 10 * standard, "b": standard[:, 0]}
    draws = {"a": standard * torch.tensor([10, 5, 10]) - torch.tensor([0, 0, 3]), "b": standard[:, 0] + 0.1}
    assert harness.mean_error(draws, reference) == pytest.approx(0.3, abs=1e-5)
    assert harness.log_sd_ratio(draws, reference) == pytest.approx(math.log(2), abs=1e-5)
    assert math.isnan(harness.mean_error(draws | {"b": standard[:, 0] * math.nan}, reference))


def test_cache_and_table(tmp_path, capsys):
    assert harness.cached("speed", "a", lambda: {"x": torch.tensor(0.5)}, tmp_path) == {"x": 0.5}
    assert harness.cached("speed", "b", lambda: 2, tmp_path) == 2
    assert harness.cached("speed", "a", pytest.fail, tmp_path) == {"x": 0.5}
    harness.forget("speed", ["a"], tmp_path)
    assert harness.stored("speed", tmp_path) == {"b": 2}
    harness.print_table([{"N": 10, "error": 0.12345}, {"N": 200, "error": 12345.6}])
    assert capsys.readouterr().out == "| N | error |\n| --- | --- |\n| 10 | 0.123 |\n| 200 | 12,346 |\n"
