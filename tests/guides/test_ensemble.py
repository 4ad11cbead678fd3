"""An ensemble is the mixture of its members, and their disagreement is a check."""

import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import Importance
from torch import nn

import pyro_amortize as pa
from tests.helpers import assert_near, exact_slope, fitted, normal_mean, ran

Y = 0.7 + torch.arange(12.0).sin()
QUIET = {"seed": 0, "disable_progbar": True}
SMALL = {"gradients": False, "spline_layers": 1, "affine_layers": 1, "width": 16}


def hidden(y):
    mu = pyro.sample("mu", dist.Normal(0.0, 2.0))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", pa.Simulated(lambda rng, mean: rng.normal(mean), mu, batched=True), obs=y)


def at_odds(model):
    """Two trained guides, of which the second has a planted error: it was taught a far narrower prior."""
    return [
        fitted(model, Y, num_simulations=600, focus=focus) for focus in (False, {"mu": dist.Normal(0, 0.2)})
    ]


def test_it_is_the_equal_mixture_and_its_weights_are_unbiased():
    members = at_odds(normal_mean)
    ensemble = pa.EnsembleGuide(members)
    parts, whole = [guide.posterior(Y) for guide in members], ensemble.posterior(Y)
    grid = torch.linspace(-2, 3, 500)
    density = torch.stack([part.log_prob({"mu": grid}) for part in parts]).exp().mean(0)
    assert torch.allclose(whole.log_prob({"mu": grid}).exp(), density, atol=1e-5)
    below = (whole.sample(4000, seed=0)["mu"][:1000, None] < grid).double().mean(0)
    assert (below - density.cumsum(0) / density.sum()).abs().max() < 0.05

    evidence = dist.MultivariateNormal(torch.zeros(12), torch.eye(12) + 4).log_prob(Y).item()
    mcmc = ran(ensemble, Y)
    checks = mcmc.diagnostics()
    assert (checks["verdict"], checks["method"]) == ("pass", "importance") and checks["disagreement"] > 1
    assert checks["log_evidence"] == pytest.approx(evidence, abs=0.05)
    assert_near(mcmc.get_samples()["mu"], *exact_slope(1, Y))
    pyro.set_rng_seed(0)
    weights = torch.stack(Importance(normal_mean, ensemble, 60).run(Y).log_weights)
    assert weights.logsumexp(0) - math.log(60) == pytest.approx(evidence, abs=0.3)


def test_with_no_density_a_planted_error_fails():
    with pytest.warns(pa.PosteriorWarning, match="members disagree by .* Train on more simulations"):
        assert ran(pa.EnsembleGuide(at_odds(hidden)), Y).diagnostics()["verdict"] == "fail"


def test_members_share_their_simulations_and_are_saved_and_resumed(tmp_path):
    def own():
        return nn.Sequential(nn.Flatten(), nn.Linear(12, 2))

    members = [pa.FlowGuide(hidden, **SMALL), pa.FlowGuide(hidden, summary=own(), **SMALL)]
    ensemble = pa.EnsembleGuide(members).fit((Y,), num_simulations=2000, max_steps=20, **QUIET)
    assert all("2,000 simulations" in guide.explain() for guide in (ensemble, *members))
    assert 0 < ensemble.trained.report.usual_disagreement < 1
    assert "member 2: y: a set" in ensemble.explain()
    mcmc = ran(ensemble, Y)
    assert mcmc.diagnostics()["verdict"] == "unchecked" and mcmc.diagnostics()["disagreement"] < 0.4
    assert_near(mcmc.get_samples()["mu"], *exact_slope(1, Y), 0.3, 0.25)
    tilted = ran(ensemble, Y, tilt=lambda draw: dist.Normal(1.5, 0.1).log_prob(draw["mu"]))
    assert tilted.diagnostics()["method"] == "smc" and 1.3 < tilted.get_samples()["mu"].mean() < 1.5
    assert pa.diagnostics.calibrate(mcmc, num_datasets=50, seed=0).passed

    ensemble.save(tmp_path / "file")
    loaded = pa.load(tmp_path / "file", hidden, summary=[None, own()])
    assert isinstance(loaded, pa.EnsembleGuide)
    assert torch.equal(*(guide.posterior(Y).sample(9, seed=1)["mu"] for guide in (ensemble, loaded)))
    loaded.fit((Y,), num_simulations=100, max_steps=2, resume=True, **QUIET)
    assert "2,100 simulations" in loaded.explain()


def test_after_rounds_each_member_knows_its_truncation():
    members = [pa.FlowGuide(hidden, **SMALL) for _ in range(2)]
    pa.EnsembleGuide(members).fit((Y,), num_simulations=400, rounds=2, max_steps=5, **QUIET)
    assert all(guide.trained.coverage.truncation for guide in members)


def test_mistakes_are_named():
    guide = pa.FlowGuide(hidden)
    for guides, cause in [
        ([guide] * 3, "two or more separate guides"),
        ([guide, pa.FlowGuide(normal_mean)], "for one model"),
        ([guide, pa.ScoreGuide(hidden, compose="rows")], "compose="),
    ]:
        with pytest.raises(ValueError, match=cause):
            pa.EnsembleGuide(guides)
    with pytest.raises(TypeError, match="list of guides"):
        pa.EnsembleGuide(guide)
