"""The four guides, end to end, on a posterior with two unequal modes that quadrature gives exactly."""

from functools import cache

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import Importance

import pyro_amortize as pa

WITH_DENSITY = [pa.FlowGuide, pa.ScoreGuide, pa.FlowMatchingGuide]
FAMILIES = [*WITH_DENSITY, pa.ConsistencyGuide]
Y = torch.tensor(1.5)
GRID = torch.linspace(-4, 4, 4001)
LOG_JOINT = dist.Normal(0.3, 1.0).log_prob(GRID) + dist.Normal(GRID.square(), 0.5).log_prob(Y)
EXACT = LOG_JOINT.softmax(0)
LOG_EVIDENCE = float(LOG_JOINT.logsumexp(0) + (GRID[1] - GRID[0]).log())
TOLERANCE = 0.08


def model(y=None):
    root = pyro.sample("root", dist.Normal(0.3, 1.0))
    pyro.sample("y", dist.Normal(root.square(), 0.5), obs=y)


@cache
def trained(family):
    steps = 525 if family is pa.ConsistencyGuide else 350
    return family(model, width=32).fit(
        (Y,), num_simulations=8000, max_steps=steps, seed=0, disable_progbar=True
    )


def distance(draws):
    """The largest gap between the draws' distribution function and the exact one."""
    return (torch.searchsorted(draws.sort().values, GRID) / len(draws) - EXACT.cumsum(0)).abs().max()


def test_the_best_gaussian_and_a_single_mode_are_too_far():
    mean = EXACT @ GRID
    assert distance(mean + (EXACT @ (GRID - mean).square()).sqrt() * torch.randn(4000)) > 2 * TOLERANCE
    assert distance(GRID[torch.multinomial(EXACT, 4000, True)].abs()) > 2 * TOLERANCE


@pytest.mark.parametrize("family", FAMILIES)
def test_raw_draws_match_the_exact_posterior(family):
    mcmc = pa.Amortized(trained(family), 4000, refine=False, check=False, seed=0)
    mcmc.run(Y)
    assert distance(mcmc.get_samples()["root"]) < TOLERANCE
    assert mcmc.diagnostics()["verdict"] == "unchecked"


@pytest.mark.parametrize("family", FAMILIES)
def test_refined_draws_pass_and_are_closer(family):
    mcmc = pa.Amortized(trained(family), 2000, seed=0)
    mcmc.run(Y)
    assert mcmc.diagnostics()["verdict"] == "pass"
    assert distance(mcmc.get_samples()["root"]) < 0.05


@pytest.mark.parametrize("family", WITH_DENSITY)
def test_the_density_integrates_to_one(family):
    density = trained(family).posterior(Y).log_prob({"root": GRID[::10]}).exp()
    assert torch.trapezoid(density, GRID[::10]) == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize(("family", "count"), list(zip(WITH_DENSITY, (60, 8, 12), strict=True)))
def test_pyro_importance_finds_the_evidence(family, count):
    importance = Importance(model, trained(family), num_samples=count).run(Y)
    assert importance.get_ESS() > 0.7 * count
    assert importance.get_log_normalizer() == pytest.approx(LOG_EVIDENCE, abs=0.25)


def test_a_consistency_guide_has_no_density():
    guide = trained(pa.ConsistencyGuide)
    with pytest.raises(NotImplementedError, match="no density"):
        guide.posterior(Y).log_prob({"root": torch.tensor(1.0)})
    with pytest.raises(NotImplementedError, match="no density"):
        Importance(model, guide, num_samples=2).run(Y)


def test_the_whitening_is_trained_first_and_survives_saving(tmp_path):
    guide = trained(pa.FlowGuide)
    assert list(dict.fromkeys(record.stage for record in guide.history)) == [
        "pretraining",
        "moments",
        "unwhitened",
    ]
    guide.save(tmp_path / "guide.safetensors")
    loaded = pa.load(tmp_path / "guide.safetensors", model)
    assert torch.equal(*(each.posterior(Y).sample(20, seed=0)["root"] for each in (guide, loaded)))


@pytest.mark.parametrize(
    ("family", "options", "error"),
    [
        (pa.FlowGuide, {"bins": 1}, ValueError),
        (pa.FlowGuide, {"solver": "euler"}, TypeError),
        (pa.ScoreGuide, {"schedule": "cosin"}, ValueError),
        (pa.ScoreGuide, {"target": "score"}, ValueError),
        (pa.ScoreGuide, {"solver": "heun"}, ValueError),
        (pa.FlowMatchingGuide, {"solver": "sde"}, ValueError),
        (pa.FlowMatchingGuide, {"width": 0}, ValueError),
        (pa.ConsistencyGuide, {"steps": 5}, ValueError),
        (pa.ConsistencyGuide, {"gradients": "yes"}, ValueError),
    ],
)
def test_an_unknown_option_fails_in_the_constructor(family, options, error):
    with pytest.raises(error, match=next(iter(options))):
        family(lambda: pytest.fail("The model was run."), **options)
