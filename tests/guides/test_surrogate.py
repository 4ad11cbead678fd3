"""Training on a learned simulator, once the real simulations have run out."""

import pyro
import pyro.distributions as dist
import pytest
import torch

import pyro_amortize as pa
from pyro_amortize.guides.npe import fit as npe
from pyro_amortize.guides.npe.emulator import EmulatedAmortizer
from pyro_amortize.guides.npe.surrogate import Surrogate
from tests.helpers import assert_near, fitted

X = torch.linspace(-1.5, 1.5, 6)
Y = torch.tensor([-1.1, -1.2, 0.4, -0.3, 1.3, 0.9])


def line(x, y):
    slope = pyro.sample("slope", dist.Normal(0.0, 1.0))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", pa.Simulated(lambda rng, mean: rng.normal(mean), slope * x, batched=True), obs=y)


def fit(model=line, args=(X, Y), **options):
    return fitted(model, *args, **{"steps": 100, "num_simulations": 1000} | options)


def gains(guide):
    return guide.trained.report.gains


@pytest.fixture(autouse=True)
def no_emulator(monkeypatch):
    monkeypatch.setattr(EmulatedAmortizer, "suits", lambda base: False)


def test_it_follows_the_covariates_of_each_row_and_the_posterior_is_right(monkeypatch, tmp_path):
    simulate, moments = Surrogate.simulate, []

    def recorded(surrogate, rng, real, copies):
        simulated = simulate(surrogate, rng, real, copies)
        for inputs in (simulated, surrogate.encoder.prepare(real.data) | {"z": real.z}):
            moments.append(torch.cat([inputs["z"][:, 0], inputs["features"]], 1).T.corrcoef()[0].nan_to_num())
        return simulated

    monkeypatch.setattr(Surrogate, "simulate", recorded)
    fit(steps=200).save(tmp_path / "guide")
    simulated, real = moments[-2:]  # of the largest part
    assert simulated.abs()[1:].max() > 0.5 and (simulated - real).abs().max() < 0.2
    guide, precision = pa.load(tmp_path / "guide", line), 1 + X @ X
    assert gains(guide)["surrogate"] > 0 and "on a learned surrogate of the simulator: +" in guide.explain()
    assert_near(
        guide.posterior(X, Y).sample(4000, seed=0)["slope"], X @ Y / precision, precision**-0.5, 0.25, 0.2
    )


def test_a_wrong_surrogate_leaves_the_guide_as_it_was(monkeypatch):
    simulate = Surrogate.simulate

    def mirrored(*given):
        inputs = simulate(*given)
        return inputs | {"z": -inputs["z"]}

    monkeypatch.setattr(Surrogate, "simulate", mirrored)
    misled = fit()
    monkeypatch.setattr(npe, "try_surrogate", lambda training: None)
    assert gains(misled)["surrogate"] <= 0
    assert torch.equal(*(guide.posterior(X, Y).sample(50, seed=0)["slope"] for guide in (misled, fit())))


def test_it_never_runs_the_simulator_even_where_a_support_is_dynamic(monkeypatch):
    runs = []

    def nested(y):
        runs.append(y)
        top = pyro.sample("top", dist.Uniform(1.0, 2.0))
        pyro.sample("y", dist.Delta(pyro.sample("below", dist.Uniform(0.0, top)) + torch.randn(())), obs=y)

    def runs_of_a_fit():
        runs.clear()
        return "surrogate" in gains(fit(nested, (Y[0],))), len(runs)

    is_tried, count = runs_of_a_fit()
    monkeypatch.setattr(npe, "try_surrogate", lambda training: None)
    assert is_tried and runs_of_a_fit() == (False, count)


def test_only_the_last_round_tries_it():
    stages = [record.stage for record in fit(steps=220, num_simulations=2200, rounds=2).history]
    assert "moments" not in stages[stages.index("surrogate prior") :]


@pytest.mark.parametrize(
    "options", [{"num_simulations": 300}, {"steps": 10}, {"num_simulations": None, "steps": 10}]
)
def test_it_is_not_tried_with_few_simulations_or_few_steps(options):
    assert "surrogate" not in gains(fit(**options))
