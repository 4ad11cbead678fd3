import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats

import pyro_amortize as pa
from pyro_amortize.program.fingerprint import Fingerprint
from pyro_amortize.program.program import Program
from pyro_amortize.program.symmetry import looks_exchangeable
from tests.helpers import assert_near, exact_slope, fitted, ran

X = torch.linspace(-1, 1, 12)
Y = 0.7 + torch.arange(12.0).sin()


def trial(rng, mean):
    return rng.normal(mean)


def in_plate(make):
    def model(x, y=None):
        mu = pyro.sample("mu", dist.Normal(0.0, 2.0))
        with pyro.plate("rows", len(x)):
            return pyro.sample("y", make(mu, x), obs=y)

    return model


def read(model, *args):
    return Program(model, pa.Arguments(*args))


@pytest.mark.parametrize("batched", [False, True])
def test_every_element_has_its_own_parameters_and_noise_and_the_model_stays_batched(batched):
    def choice_and_time(rng, drift, weights, label):
        assert label == "kept" and weights.shape[-1] == 3
        return rng.random(np.shape(drift)) < weights[..., 1], rng.normal(drift)

    weights = torch.tensor([0.0, 0.8, 0.0])
    model = in_plate(lambda mu, x: pa.Simulated(choice_and_time, mu * x, weights, "kept", batched=batched))
    simulator = pa.Simulator(model, (X, model(X)))
    draws = simulator.sample(300, seed=0)
    noise = draws["y"][..., 1] - draws["mu"][:, None] * X
    assert simulator.batching == "vmap" and noise.unique().numel() > 0.99 * noise.numel()
    assert stats.kstest(noise.flatten(), "norm").pvalue > 0.01
    assert draws["y"][..., 0].mean() == pytest.approx(0.8, abs=0.03)
    assert torch.equal(draws["y"], simulator.sample(300, seed=0)["y"])
    assert read(model, X, model(X)).simulation.is_vectorised == batched


@pytest.mark.parametrize(
    "make, shape",
    [
        (lambda theta: pa.Simulated(lambda rng, t: t + rng.normal(), theta), (3,)),
        (lambda theta: pa.Simulated(lambda rng, t: t + rng.normal(), theta).to_event(1), (3,)),
        (lambda theta: pa.Simulated(lambda rng, t: t + rng.normal(size=3), theta), (3,)),
        (lambda theta: pa.Simulated(lambda rng, t: t[:3] + rng.normal(size=3), theta), (5, 3)),
    ],
)
def test_without_a_plate_the_data_decide_what_an_element_is(make, shape):
    def model(y):
        pyro.sample("y", make(pyro.sample("theta", dist.Normal(torch.zeros(3), 9.0).to_event(1))), obs=y)

    draws = pa.Simulator(model, (torch.randn(shape),)).sample(400, seed=0)
    noise = (draws["y"].reshape(400, -1, 3) - draws["theta"][:, None]).flatten(1)
    assert (noise.T.cov() - torch.eye(noise.shape[1])).abs().max() < 0.25


def test_failures_are_dropped_and_mistakes_are_raised():
    def fragile(rng, mean):
        if mean > 2:
            raise FloatingPointError("diverged")
        return np.nan if mean < -2 else (rng.normal(mean), 1)

    simulator = pa.Simulator(in_plate(lambda mu, x: pa.Simulated(fragile, mu)), (X, torch.randn(12, 2)))
    with pytest.warns(UserWarning, match="Dropped"):
        assert simulator.sample(300, seed=0)["mu"].abs().max() <= 2
    with pytest.raises(pa.DataError, match=r"returns shape \(2,\) .* data have shape \(12,\)"):
        pa.Simulator(in_plate(lambda mu, x: pa.Simulated(fragile, mu / 9)), (X, Y)).sample(5)
    with pytest.raises(KeyError, match="typo"):
        pa.Simulator(in_plate(lambda mu, x: pa.Simulated(lambda rng, m: {}["typo"], mu)), (X, Y)).sample(5)


def test_order_changes_nothing_and_sizes_follow_the_plate():
    guide = fitted(
        in_plate(lambda mu, x: pa.Simulated(trial, mu, batched=True)),
        X,
        Y,
        sizes=(8, 30),
        steps=60,
        focus=False,
    )
    y = torch.randn(25) - 1
    first, second = (ran(guide, y, rows) for rows in (y, y.flip(0)))
    assert torch.allclose(first.get_samples()["mu"], second.get_samples()["mu"], atol=1e-4)
    assert_near(first.get_samples()["mu"], *exact_slope(1, y), 0.4, 0.25)
    assert first.diagnostics()["verdict"] == "unchecked" and "declared independent" in guide.explain()


def test_a_bound_is_read_from_the_extremes_and_padding_changes_nothing():
    model = in_plate(
        lambda mu, x: pa.Simulated(lambda rng, m: 20 + rng.exponential(1, len(m)) + m, mu, batched=True)
    )
    guide = fitted(model, X, Y + 21, sizes=(20, 40), num_simulations=1500, steps=10, focus=False)
    datasets = [(y, y) for y in (20 + torch.empty(n).exponential_() for n in (30, 36))]
    mcmc = pa.Amortized(guide, 2000, seed=0, disable_progbar=True)
    mcmc.run_many(datasets)
    for index, (_, y) in enumerate(datasets):  # the data's mean alone would give five times this sd
        assert_near(mcmc[index].get_samples()["mu"], y.min() - 20 - 1 / len(y), 1 / len(y), 1.0, 0.5)


def test_what_a_function_closes_over_is_read_and_its_edits_are_noticed():
    noise = [1.0]

    def model(x, y):
        mu = pyro.sample("mu", dist.Normal(0.0, 2.0))
        pyro.sample("y", pa.Simulated(lambda rng, m: rng.normal(m * x.numpy(), noise[0], len(y)), mu), obs=y)

    program = read(model, X, Y)
    assert program.structure.covariates == ["x"] and not program.structure.no_simulator
    fingerprint = Fingerprint.of(program)
    assert fingerprint.changed_sites(program) == []
    noise[0] = 1.1
    assert fingerprint.changed_sites(program) == ["y"]


def wrapped(simulate):
    return lambda mu, x: dist.Delta(torch.tensor(simulate(mu.item(), x.numpy())).float())


def normal(count):
    return np.random.default_rng().normal(size=count)  # noise that no seed controls


@pytest.mark.parametrize(
    "make, exchangeable, basis",
    [
        (lambda mu, x: pa.Simulated(trial, mu * x), True, "declaration"),
        (lambda mu, x: pa.Simulated(trial, mu * torch.arange(12)), False, "simulations"),
        (wrapped(lambda mu, x: np.random.normal(mu * x)), True, "simulations"),
        (wrapped(lambda mu, x: np.random.normal(mu, 1, 12).cumsum()), False, "simulations"),
        (wrapped(lambda mu, x: np.random.normal(mu * np.roll(x, 1), 0.3)), False, "simulations"),
        (wrapped(lambda mu, x: mu + np.random.normal(0, np.linspace(1, 5, 12))), False, "simulations"),
        (lambda mu, x: dist.Normal(mu * x, 1.0), True, "density"),
    ],
)
def test_exchangeability_is_established_and_says_how(make, exchangeable, basis):
    (axis,) = read(in_plate(make), X, Y).structure.axes
    assert (axis.name, axis.exchangeable, axis.basis) == ("rows", exchangeable, basis)
    assert ("density" in axis.finding) == (basis == "density")


def test_noise_that_no_seed_controls_does_not_make_the_data_an_input():
    structure = read(in_plate(wrapped(lambda mu, x: mu * x + normal(12))), X, Y).structure
    assert (structure.data, structure.covariates, structure.no_simulator) == (["y"], ["x"], None)


def test_the_permutation_test_has_its_level_and_power():
    assert all(looks_exchangeable(torch.randn(24, n, 2).round()) for n in (2, 3, 10, 40) for _ in range(5))
    noise = torch.randn(24, 41, 1)
    assert not looks_exchangeable(noise[:, 1:] + 0.3 * noise[:, :-1])


def test_groups_of_simulated_trials_are_independent():
    def model(choice, time):
        mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
        with pyro.plate("subjects", len(time), dim=-2):
            drift = pyro.sample("drift", dist.Normal(mu, 1.0))
            with pyro.plate("trials", time.shape[1]):
                simulated = pa.Simulated(lambda rng, d: (rng.random() < 0.5, rng.normal(d)), drift)
                pyro.sample("y", simulated, obs=(choice, time))

    structure = read(model, torch.randint(2, (4, 6)), torch.randn(4, 6)).structure
    assert structure.group_axis == "subjects"
    assert [axis.name for axis in structure.axes if axis.exchangeable] == ["subjects", "trials"]


def test_an_observed_frame_is_refused_with_the_remedy():
    def model(frame):
        mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", len(frame)):
            pyro.sample("y", pa.Simulated(lambda rng, mean: rng.normal(mean, size=2), mean), obs=frame)

    with pytest.raises(pa.DataError, match=r"'y' observes a DataFrame.*to_numpy"):
        fitted(model, pd.DataFrame({"a": [0.1, 0.2, 0.4], "b": [1.0, 2.0, 0.0]}))
