"""Learned likelihoods against exact densities and posteriors, and the verdicts that rest on them."""

import json
from pathlib import Path

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import MCMC, NUTS

import pyro_amortize as pa
from pyro_amortize.density.joint import JointDensity
from pyro_amortize.program.program import Program
from tests.helpers import assert_near, grid_moments, ran

PRIORS = {"drift": dist.Uniform(-2.0, 2.0), "delay": dist.Uniform(0.1, 0.6)}
PINNED = Path(__file__).parent / "saved" / "version-2" / "LearnedLikelihood.safetensors"
QUIET = {"seed": 0, "disable_progbar": True}


def trials(rng, drift, delay):
    is_up = rng.logistic(drift) > 0
    return np.where(is_up, 1, -1), delay + rng.lognormal(-0.3 * drift * is_up - 1, 0.5)


def exact(drift, delay, y):
    is_up, gap = (y[..., 0] > 0).float(), y[..., 1] - delay
    time = dist.LogNormal(-0.3 * drift * is_up - 1, 0.5).log_prob(gap.clamp_min(1e-9))
    return dist.Bernoulli(logits=drift).log_prob(is_up) + time


def data(drift, count=60, seed=0):
    rng = np.random.default_rng(seed)
    return torch.tensor(np.stack(trials(rng, np.full(count, drift), 0.3), -1), dtype=torch.float32)


def subject(likelihood, scale=0.5, site=True):
    def model(y):
        drift, delay = pyro.sample("drift", dist.Normal(0.0, scale)), pyro.sample("delay", PRIORS["delay"])
        with pyro.plate("trials", len(y)):
            own = likelihood(drift, delay)
            pyro.sample("y", own, obs=y) if site else pyro.factor("y", own.log_prob(y))

    return model


def assert_exact(draws, y, **limits):
    drift, delay = torch.meshgrid(torch.linspace(-2, 2, 100), torch.linspace(0.1, 0.6, 200), indexing="ij")
    log_p = exact(drift[..., None], delay[..., None], y).sum(-1) - 2 * drift**2
    for name, grid in {"drift": drift, "delay": delay}.items():
        assert_near(draws[name], *grid_moments(grid.flatten(), log_p.flatten()), **limits)


@pytest.fixture(scope="module")
def likelihood():
    return pa.LearnedLikelihood(trials, PRIORS, batched=True).fit(20_000, max_steps=300, **QUIET)


def test_density_and_sampler_are_the_simulators(likelihood):
    drift, delay = (prior.sample((20_000,)) for prior in PRIORS.values())
    learned, y = likelihood(drift, delay=delay), pa.Simulated.each(trials, [drift, delay], True)
    assert (exact(drift, delay, y) - learned.log_prob(y)).mean().abs() < 0.01
    own = learned.sample()
    assert (learned.log_prob(own) - exact(drift, delay, own)).clamp_max(10).mean().abs() < 0.01
    assert (exact(drift, delay, y) - likelihood(drift + 0.5, delay).log_prob(y)).mean() > 0.02

    times = torch.linspace(-1, 12, 20_000)
    masses = [likelihood(0.5, 0.3).log_prob((torch.full_like(times, c), times)).exp() for c in (-1, 1)]
    assert torch.trapezoid(sum(masses), times) == pytest.approx(1, abs=1e-3)


def test_other_kinds_of_outcome_and_vector_parameters():
    def trial(rng, rate, loc):
        count, level = rng.poisson(rate), rng.normal(loc[0])
        return min(level, 1.0), count, rng.normal(level * (level < 1) + loc[1], 0.5)

    priors = {"loc": dist.Normal(torch.zeros(2), 1.0), "rate": dist.LogNormal(1.5, 0.7)}
    learned = pa.LearnedLikelihood(trial, priors).fit(10_000, max_steps=300, **QUIET)
    rate, loc = priors["rate"].sample((3000,)), priors["loc"].sample((3000,))
    for y in (pa.Simulated.each(trial, [rate, loc], False), learned(rate, loc).sample()):
        level, count, last = y.T
        first = dist.Normal(loc[:, 0], 1.0)
        log_p = torch.where(level < 1, first.log_prob(level), (1 - first.cdf(level)).log())
        log_p += dist.Poisson(rate).log_prob(count) + dist.Normal(
            level * (level < 1) + loc[:, 1], 0.5
        ).log_prob(last)
        assert (log_p - learned(rate, loc).log_prob(y)).clamp(-10, 10).mean().abs() < 0.12


def test_the_posterior_is_right_and_only_unchecked(likelihood, capsys):
    mcmc = ran(subject(likelihood), y := data(0.7))
    assert_exact(mcmc.get_samples(), y, gap=0.3, ratio=0.2)
    assert mcmc.diagnostics()["verdict"] == "unchecked"
    assert "learned likelihood" in mcmc.diagnostics()["reason"]
    mcmc.summary()
    assert "learned likelihood" in capsys.readouterr().out


def test_it_runs_under_nuts(likelihood):
    mcmc = MCMC(NUTS(subject(likelihood), max_tree_depth=3), 80, 50, disable_progbar=True)
    mcmc.run(y := data(0.7))
    assert_exact(mcmc.get_samples(), y, gap=0.7, ratio=0.5)


def test_it_is_batched_and_traced(likelihood):
    program = Program(subject(likelihood), pa.Arguments(data(0.7)))
    assert program.evaluation.method == program.simulation.method == "vmap"
    joint = JointDensity(program, program.example, compile=False)
    joint.expect(1000, 32)
    assert joint.backend.startswith("torch's operations")


@pytest.mark.parametrize("site", [True, False], ids=["site", "factor"])
def test_a_posterior_beyond_the_trained_range_fails(likelihood, site, capsys):
    mcmc = pa.Amortized(subject(likelihood, 3.0, site), 500, **QUIET)
    with pytest.warns(
        pa.PosteriorWarning, match="'drift' lies outside the learned likelihood's trained range"
    ):
        mcmc.run_many({"in": (data(0.5, 40),), "out": (data(3.0, 50),)})
    assert list(mcmc.diagnostics()["verdict"]) == ["unchecked", "fail"]
    mcmc.summary()
    assert "Unchecked (1): The draws rest on a learned likelihood" in capsys.readouterr().out


def test_the_verdict_follows_the_call_and_its_mask(likelihood):
    def model(y, drift, seen, learned):
        delay = pyro.sample("delay", PRIORS["delay"])
        with pyro.plate("trials", len(y)), pyro.poutine.mask(mask=seen):
            pyro.sample(
                "y",
                likelihood(drift, delay) if learned else dist.Normal(delay, 1.0).expand([2]).to_event(1),
                obs=y,
            )

    y, drift, seen = data(0.5, 20), torch.full((20,), 0.5), torch.arange(20) > 0
    y[0, 1], drift[0] = 900.0, 9.0
    assert ran(model, y, drift, seen, True).diagnostics()["verdict"] == "unchecked"
    assert ran(model, y, drift, seen, False).diagnostics()["verdict"] == "pass"
    with pytest.warns(pa.PosteriorWarning, match="an outcome lies outside"):
        ran(model, y, drift.clamp_max(1), seen | True, True)


def test_mistakes_are_named(likelihood):
    with pytest.raises(pa.DataError, match=r"outside its support, \(-1 or 1, a real number\)"):
        ran(subject(likelihood), data(0.5).clamp_min(0))
    with pytest.raises(pa.DataError, match="Stack one trial's values"):
        likelihood(0.0, 0.3).log_prob(torch.ones(5))
    with pytest.raises(TypeError, match=r"takes the parameters \['drift', 'delay'\]"):
        likelihood(0.0)
    with pytest.raises(RuntimeError, match="not trained"):
        pa.LearnedLikelihood(trials, PRIORS)(0.0, 0.3)
    with pytest.raises(TypeError, match="parameter name: distribution"):
        pa.LearnedLikelihood(trials, {"drift": (0, 1)})
    with pytest.warns(UserWarning, match="Dropped .* of the simulations"):
        failing = pa.LearnedLikelihood(
            lambda rng, drift: rng.normal() if drift > 0 else np.nan, {"drift": PRIORS["drift"]}
        )
        failing.fit(400, max_steps=1, **QUIET)


def test_it_saves_and_the_pinned_file_is_as_it_was(likelihood, tmp_path):
    likelihood.save(tmp_path / "file")
    for loaded in (pa.load(tmp_path / "file"), pa.LearnedLikelihood.load(tmp_path / "file")):
        assert torch.equal(loaded(0.5, 0.3).log_prob(data(0.5)), likelihood(0.5, 0.3).log_prob(data(0.5)))
    with pytest.raises(TypeError, match="needs its model"):
        pa.load(PINNED.parents[1] / "version-1" / "FlowGuide.safetensors")
    recorded = json.loads(PINNED.with_suffix(".record").read_text())
    found = pa.load(PINNED)(*recorded["parameters"]).log_prob(recorded["outcomes"])
    assert found.tolist() == pytest.approx(recorded["log_prob"], abs=1e-3)
