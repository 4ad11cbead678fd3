"""Rounding, the ends of supports, and regions with no density, each against an exact posterior."""

import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import optimize, stats
from torch import tensor

import pyro_amortize as pa
from pyro_amortize.density.joint import JointDensity
from pyro_amortize.program.float64 import Float64Program
from pyro_amortize.program.program import Program
from tests.helpers import assert_near, fitted, ran


def binomial(trials, successes, strength=1.0):
    pyro.sample("k", dist.Binomial(trials, pyro.sample("p", dist.Beta(strength, strength))), obs=successes)


def beta_moments(trials, successes):
    exact = stats.beta(successes + 1, trials - successes + 1)
    return exact.mean(), exact.std()


@pytest.mark.parametrize(
    "trials, successes, dtype",
    [(2e8, 5e7, torch.float32), (1e9, 30.0, torch.float32), (2.0**40, 2.0**39, torch.float64)],
)
def test_terms_that_cancel_give_the_exact_posterior_in_a_dtype_that_holds_it(trials, successes, dtype):
    mcmc = ran(binomial, trials, tensor(successes))
    assert mcmc.get_samples()["p"].dtype == dtype
    assert_near(mcmc.get_samples()["p"], *beta_moments(trials, successes))
    assert mcmc.diagnostics()["log_evidence"] == pytest.approx(-math.log(trials + 1), abs=0.1)


def test_what_float64_cannot_do_fails_and_says_so():
    with pytest.warns(pa.PosteriorWarning, match="Rounding in float64"):
        ran(binomial, 2.0**58, tensor(2.0**57))


def test_only_the_data_sets_that_need_float64_get_it_also_from_a_guide_and_with_a_tilt():
    weights, sets = tensor([1.0]), [(tensor(n), tensor(n / 4)) for n in (40.0, 2e8, 400.0)]
    mcmc = pa.Amortized(
        fitted(binomial, *sets[0], steps=5), seed=0, tilt=lambda v: 0 * weights @ v["p"][None]
    )
    mcmc.run_many(sets)
    for row, (trials, successes) in enumerate(sets):
        assert_near(mcmc.get_samples()["p"][:, row], *beta_moments(float(trials), float(successes)))


def test_float64_keeps_the_models_own_comparisons_buffers_and_matrices():
    design = tensor([[1.0], [1.0]])

    def model(dose, k):
        logits = torch.zeros(2)
        logits[:] = design @ pyro.sample("a", dist.Normal(0.0, 1.0))[None]
        pyro.sample("k", dist.Binomial(2.0**28, logits=logits + (dose == 0.1) + (dose / 0.1).long()), obs=k)

    # In float32 the offsets are 2 and 7. Converted to float64 they would be 1 and 6.
    program = Program(model, pa.Arguments(tensor([0.1, 0.7]), 2**28 * tensor([2.0, 7]).sigmoid()))
    twin, z = Float64Program(program), tensor([[[0.0], [2e-4]]], dtype=torch.float64)
    likelihood = dist.Binomial(2.0**28, logits=z[0] + tensor([2, 7])).log_prob(
        program.example.observed["k"].double()
    )
    exact = likelihood.sum(1) + dist.Normal(0.0, 1.0).log_prob(z[0, :, 0])
    assert (program.log_joint(program.example, z.float())[0] - exact).abs().max() > 1
    density = JointDensity(twin, twin.example)
    for _ in range(2):  # the second time it is traced
        assert (density(z)[0] - exact).abs().max() < 1e-4
        density.expect(100, 2, gradient=False)


@pytest.mark.parametrize("size", [9, 30], ids=["some", "all"])
def test_a_gaussian_process_keeps_the_length_scales_at_which_float32_has_no_factor(size):
    x = torch.linspace(0, 1, size)

    def model(y):
        length = pyro.sample("length", dist.LogNormal(-0.9, 0.3))
        kernel = (-((x[:, None] - x) / length).square() / 2).exp() + 1e-11 * torch.eye(size)
        pyro.sample(
            "y", dist.Normal(pyro.deterministic("f", torch.linalg.cholesky(kernel))[0, 0], 1.0), obs=y
        )

    mcmc = ran(model, tensor(1.0))
    assert_near(mcmc.get_samples()["length"].log(), -0.9, 0.3)
    assert not mcmc.to_arviz().posterior["f"].isnull().any()


def test_a_factorisation_that_fails_even_in_float64_is_shown():
    x = torch.linspace(0, 1, 12)

    def model(y):
        kernel = (-((x[:, None] - x) / pyro.sample("length", dist.LogNormal(-0.7, 0.3))).square() / 2).exp()
        pyro.sample("y", dist.Normal(torch.linalg.cholesky(kernel.double())[0, 0], 1.0), obs=y)

    with pytest.warns(pa.PosteriorWarning, match="numerical failure.*LinAlgError"):
        ran(model, tensor(1.0), num_samples=500)


def test_labels_are_summed_out_and_drawn_in_float64():
    def model(t):
        onset = pyro.sample("onset", dist.Normal(1.7e9, 10.0))
        with pyro.plate("rows", 2):
            pyro.sample("t", dist.Normal(onset + 50 * pyro.sample("late", dist.Bernoulli(0.5)), 1.0), obs=t)

    twin = Float64Program(Program(model, pa.Arguments(1.7e9 + tensor([1.0, 51]).double())))
    z = 1.7e9 + tensor([[[1.0], [2]]]).double()
    assert twin.log_joint(twin.example, z).diff().item() == pytest.approx(-1 - 3 / 200)
    assert twin.complete(twin.example, z)["late"].tolist() == [[[0, 1], [0, 1]]]


def test_mass_below_the_least_float_is_kept():
    def counts(y):
        pyro.sample("y", dist.Poisson(pyro.sample("rate", dist.Gamma(0.002, 0.002))), obs=y)

    rates, ends = ran(counts, torch.zeros(5)).get_samples()["rate"], (1e-20, 1e-100, 1e-280)
    assert [(rates < end).double().mean() for end in ends] == pytest.approx(
        stats.gamma(0.002, scale=1 / 5.002).cdf(ends), abs=0.06
    )
    gaps = 1 - ran(binomial, 10.0, tensor(10.0), 0.02).get_samples()["p"]
    assert (gaps < 1e-12).double().mean() == pytest.approx(stats.beta(0.02, 10.02).cdf(1e-12), abs=0.06)


def test_a_sparse_dirichlet_has_its_density_far_beyond_the_floats():
    def model(y):
        pyro.sample("y", dist.Categorical(pyro.sample("p", dist.Dirichlet(torch.full((3,), 0.01)))), obs=y)

    twin = Float64Program(Program(model, pa.Arguments(tensor([1, 1]))))
    z = tensor([[[-100.0, 100], [-5000, 100], [-100, 5000]]], dtype=torch.float64)
    log_p = twin.log_joint(twin.example, z)[0]
    assert (log_p[1:] - log_p[0]).tolist() == pytest.approx([-49, -49], abs=1e-3)


def test_a_model_that_reads_a_value_below_the_least_float_fails():
    def model(y):
        pyro.sample("y", dist.Normal(pyro.sample("rate", dist.Gamma(0.001, 1.0)).log(), 300.0), obs=y)

    with pytest.warns(pa.PosteriorWarning, match="'rate' lie closer to the end"):
        ran(model, tensor(-700.0))


def poisson_of(rate):
    return dist.Poisson(rate).expand([2]).to_event(1)


def mixed(rate):
    return dist.MixtureSameFamily(dist.Categorical(torch.ones(2)), dist.Poisson(torch.stack([rate, rate])))


def summed(rate):
    return dist.Poisson(rate + 0 * pyro.sample("label", dist.Bernoulli(0.5)))


def observing(likelihood, prior=(1.0, 0.4)):
    return lambda y: pyro.sample("y", likelihood(pyro.sample("x", dist.Normal(*prior))), obs=y)


@pytest.mark.parametrize(
    "likelihood, y, bad",
    [
        (poisson_of, [0.0, 0], -1),
        (mixed, 0.0, -1),
        (summed, 0.0, -1),
        (lambda x: dist.Bernoulli(x / 2), 1.0, 3),
        (lambda x: dist.Gamma(x, 1.0), 1.0, -0.5),
        (lambda x: dist.Categorical(torch.stack([x, 1 + 0 * x])), 1, -0.5),
    ],
)
def test_an_invalid_parameter_has_no_density_in_a_batch_or_in_a_graph(likelihood, y, bad):
    program = Program(observing(likelihood), pa.Arguments(tensor(y)))
    density = JointDensity(program, program.example)
    for _ in range(2):
        assert density.value_and_grad(tensor([[[0.5], [bad]]]))[0].isfinite().tolist() == [[True, False]]
        density.expect(100, 2)


def test_an_invalid_parameter_under_a_mask_does_not_count():
    model = observing(lambda x: dist.Poisson(x * tensor([1.0, -1])).mask(tensor([True, False])))
    program = Program(model, pa.Arguments(torch.zeros(2)))
    assert program.log_joint(program.example, torch.ones(1, 1, 1)).isfinite()


def test_a_distribution_that_feeds_a_factor_is_validated_too():
    def model(y):
        pyro.factor("y", dist.Poisson(pyro.sample("x", dist.Normal(2.0, 0.7))).log_prob(y).sum())

    exact = stats.truncnorm(-1.02 / 0.7, math.inf, 1.02, 0.7)
    assert_near(ran(model, torch.zeros(2)).get_samples()["x"], exact.mean(), exact.std())


def ending(at, how):
    """The posterior is a standard normal, and `how` is applied from `at` upwards."""

    def model(y):
        x = pyro.sample("x", dist.Normal(0.0, 2**0.5))
        pyro.sample("y", dist.Normal(how(x, at), 2**0.5), obs=y)

    return model


def raising(kind):
    def how(x, at):
        if x > at:
            raise kind("the {solver} gave up on a dimension")
        return x

    return how


class Impossible(Exception):
    pass


@pytest.mark.parametrize(
    "how", [raising(ValueError), raising(Impossible), lambda x, at: x + 0 * (at - x).sqrt()]
)
def test_the_models_own_rejections_mean_zero_density(how):
    exact = stats.truncnorm(-math.inf, 1.5)
    assert_near(ran(ending(1.5, how), tensor(0.0)).get_samples()["x"], exact.mean(), exact.std())


@pytest.mark.parametrize(
    "how, shown",
    [
        (raising(RuntimeError), "RuntimeError: the {solver} gave up"),
        (raising(FloatingPointError), "FloatingPointError"),
        (lambda x, at: optimize.brentq(lambda root: root - x.item(), -99, at), "ValueError: f.a. and f.b."),
        (lambda x, at: torch.where(x > at, math.nan, x), "density at 'y' is nan"),
    ],
)
def test_a_numerical_failure_next_to_the_draws_fails_and_is_shown(how, shown):
    with pytest.warns(pa.PosteriorWarning, match=f"numerical failure.*{shown}"):
        ran(ending(2.0, how), tensor(0.0), num_samples=500)


def test_a_numerical_failure_far_from_the_draws_does_no_harm():
    assert_near(ran(ending(4.8, raising(RuntimeError)), tensor(0.0)).get_samples()["x"], 0, 1)
