"""One model for each row of the table in docs/models.md. Most share one exact posterior."""

import math
import re
from pathlib import Path

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.distributions import constraints
from pyro.infer.reparam import LocScaleReparam
from pyro.nn import PyroModule, PyroSample

import pyro_amortize as pa
from tests.helpers import assert_near, exact_slope, fitted, grid_moments, normal_mean, ran

Y = 0.7 + torch.arange(8.0).sin()
GRID = torch.linspace(-6, 6, 4001)
PRIOR = -GRID.square() / 8
CASES = {}


def misfit(residuals):
    return -residuals.square().sum(-1) / 2


LIKELIHOOD = misfit(Y - GRID[:, None])


def case(construct, log_density=PRIOR + LIKELIHOOD, trained_on="from the prior"):
    """Register a model of Y whose latent `mu` has this log posterior on the grid."""

    def register(model):
        CASES[construct] = (model, log_density, trained_on)
        return model

    return register


def mu():
    return pyro.sample("mu", dist.Normal(0.0, 2.0))


def observe(mean, y, scale=1.0):
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(mean, scale), obs=y)


@case("subsampling")
def subsampled(y):
    mean = mu()
    with pyro.plate("rows", len(y), subsample_size=2) as rows:
        pyro.sample("y", dist.Normal(mean, 1.0), obs=y[rows])


@case("`pyro.param`")
def with_param(y):
    observe(mu(), y, pyro.param("noise", torch.tensor(1.0), constraint=constraints.positive))


class Module(PyroModule):
    def __init__(self):
        super().__init__()
        self.mu = PyroSample(dist.Normal(0.0, 2.0))

    def forward(self, y):
        observe(self.mu, y)


case("`PyroModule`")(Module())
case("reparameterisers")(poutine.reparam(normal_mean, {"mu": LocScaleReparam(0.0)}))


@case("sequential plates and `markov`")
def one_by_one(y):
    mean = mu()
    for row in pyro.markov(range(len(y))):
        pyro.sample(f"y_{row}", dist.Normal(mean, 1.0), obs=y[row])


@case("in-place code")
def in_place(y):
    mean, means = mu(), torch.zeros(len(y))
    for row in range(len(y)):
        means[row] = mean
    observe(means, y)


@case("checks of values", torch.where(GRID < 3, PRIOR + LIKELIHOOD, -math.inf))
def checked(y):
    mean = mu()
    assert mean < 3
    observe(pyro.util.warn_if_nan(mean), y)


@case("a `Delta` with a `log_density`", PRIOR + LIKELIHOOD - GRID.square(), "density")
def weighted(y):
    mean = mu()
    observe(pyro.sample("copy", dist.Delta(mean, log_density=-(mean**2))), y)


@case("Python branches", PRIOR + misfit(Y - torch.where(GRID > 0.5, GRID, GRID - 0.3)[:, None]))
def branching(y):
    mean = mu()
    observe(mean if mean > 0.5 else mean - 0.3, y)


@case("NumPy and `.item()`", PRIOR + misfit(Y - GRID.asinh()[:, None]))
def with_numpy(y):
    observe(float(np.arcsinh(mu().item())), y)


@case("autoregressions", PRIOR + misfit(Y[1:] - Y[:-1] / 2 - GRID[:, None]))
def autoregression(y):
    observe(mu() + y[:-1] / 2, y[1:])


@case("flat priors", LIKELIHOOD, "focused")
def flat(y):
    observe(pyro.sample("mu", dist.Normal(50.0, 1.0).mask(False)), y)


@case("very vague priors", LIKELIHOOD - (GRID / 1e4).square() / 2, "focused")
def vague(y):
    mean = pyro.sample("mu", dist.Normal(0.0, 1e4))
    observe(mean, y, 1 + 0 * mean.exp())


class Stub(dist.TorchDistribution):
    arg_constraints, support = {}, constraints.real

    def sample(self, sample_shape=()):
        return torch.randn(sample_shape)

    def log_prob(self, value):
        return -8 * value**4


@case("stub samplers", LIKELIHOOD - 8 * GRID**4, "focused")
def stub(y):
    observe(pyro.sample("mu", Stub()), y)


@case("priors computed from the data", LIKELIHOOD - 2 * (GRID - Y.max()).square(), "density")
def empirical(y):
    observe(pyro.sample("mu", dist.Normal(y.max(), 0.5)), y)


@case("standardised observations", PRIOR + misfit((Y - Y.mean()) / Y.std() - GRID[:, None]), "density")
def standardised(y):
    observe(mu(), (y - y.mean()) / y.std())


@case("residual observations", trained_on="density")
def residual(y):
    observe(0.0, y - mu())


@case("`factor`", trained_on="density")
def factored(y):
    pyro.factor("fit", misfit(y - mu()))


@case("`scale`", PRIOR + 0.2 * LIKELIHOOD, "density")
def scaled(y):
    mean = mu()
    with poutine.scale(scale=0.2):
        observe(mean, y)


class Unsampled(dist.Normal):
    def sample(self, sample_shape=()):
        raise NotImplementedError


@case("likelihoods with no `sample`", trained_on="density")
def unsampled(y):
    pyro.sample("y", Unsampled(mu(), 1.0), obs=y)


@pytest.mark.parametrize("construct", CASES)
def test_a_supported_construct_gives_the_exact_posterior(construct):
    model, log_density, trained_on = CASES[construct]
    guide = fitted(model, Y, steps=10)
    mcmc = ran(guide, Y, num_samples=1000)
    assert_near(mcmc.to_arviz().posterior["mu"].values[0], *grid_moments(GRID, log_density))
    assert mcmc.diagnostics()["verdict"] == "pass"
    assert trained_on in guide.explain().split("Training")[1]


def test_an_observed_value_that_follows_a_latent_keeps_its_support():
    def model(y):
        pyro.sample("y", dist.Exponential(1.0), obs=y - mu())

    log_density = torch.where(Y.min() > GRID, PRIOR + len(Y) * GRID, -math.inf)
    assert_near(ran(fitted(model, Y), Y).get_samples()["mu"], *grid_moments(GRID, log_density))


def noisy(y):
    observe(mu() + torch.randn(()), y)


def test_raw_noise_is_simulated_and_left_unchecked():
    mcmc = ran(fitted(noisy, Y, steps=100), Y)
    exact = grid_moments(GRID, PRIOR - (GRID - Y.mean()).square() / (2 * (1 + 1 / len(Y))))
    assert_near(mcmc.get_samples()["mu"], *exact, 0.2, 0.15)
    assert mcmc.diagnostics()["verdict"] == "unchecked"


def test_a_simulator_is_focused_on_an_outlying_example_by_truncation():
    def model(y):
        pyro.sample("y", dist.Delta(mu() + torch.randn(len(Y)).mean()), obs=y)

    guide = fitted(model, Y.mean() + 11, steps=120)
    assert "truncated" in guide.explain()
    assert_near(ran(guide, Y.mean() + 11).get_samples()["mu"], *exact_slope(1, Y + 11), 0.25, 0.15)


def changing_sites(y):
    observe(sum(pyro.sample(f"term_{i}", dist.Normal(0.0, 1.0)) for i in range(1 + int(mu() > 0))), y)


def neither(y):
    pyro.factor("fit", misfit(y - mu() - torch.randn(())))


REFUSED = {
    "sites that change from run to run": (changing_sites, "'term_1'.*Sample every site"),
    "neither a simulator nor a density": (neither, "neither simulated .* nor evaluated"),
}


@pytest.mark.parametrize("construct", REFUSED)
def test_a_refusal_names_the_cause_and_a_remedy(construct):
    model, message = REFUSED[construct]
    with pytest.raises(pa.UnsupportedModelError, match=message):
        fitted(model, Y)


def test_a_model_past_the_limits_is_refused():
    def wide(y):
        observe(pyro.sample("weights", dist.Normal(torch.arange(6000.0), 1.0).to_event(1)).mean(), y)

    for model, y in ((wide, Y), (normal_mean, torch.randn(500_001))):
        with pytest.raises(pa.UnsupportedModelError, match="the limit"):
            fitted(model, y)


def test_the_documented_table_is_the_tested_one():
    text = (
        (Path(__file__).parents[1] / "docs" / "models.md")
        .read_text()
        .split("## Constructs")[1]
        .split("\n## ")[0]
    )
    rows = dict(re.findall(r"^\| (.+?) \| (\w+) \|", text, re.MULTILINE)[1:])
    assert set(rows) == {*CASES, *REFUSED, "raw noise"}
    assert {construct for construct, status in rows.items() if status == "refused"} == set(REFUSED)
    limited = {construct for construct, (_, _, trained_on) in CASES.items() if trained_on != "from the prior"}
    assert all(rows[construct] == "limited" for construct in limited)


def test_focus_can_be_switched_off_or_given():
    with pytest.raises(pa.UnsupportedModelError, match="focus="):
        fitted(flat, Y, focus=False)
    guide = fitted(flat, Y, focus={"mu": dist.Normal(0.0, 3.0)})
    assert "given proposal" in guide.explain()
    assert_near(ran(guide, Y).get_samples()["mu"], *grid_moments(GRID, LIKELIHOOD))


def test_a_density_is_amortized_over_its_design():
    guide = fitted(factored, Y, design=lambda: (Y + 2 * torch.randn(()),), steps=150)
    assert "128 data sets drawn by design=" in guide.explain()
    assert_near(guide.posterior(Y - 1.5).sample(2000)["mu"], *exact_slope(1, Y - 1.5), 0.25, 0.15)


def test_an_improper_posterior_is_never_passed():
    def improper(y):
        mean = pyro.sample("mu", dist.ImproperUniform(constraints.real, (), ()))
        observe(mean.clamp(-1, 1), y, math.sqrt(10))

    with pytest.raises((pa.UnsupportedModelError, pa.PosteriorWarning)):
        ran(fitted(improper, Y, max_seconds=5), Y)
