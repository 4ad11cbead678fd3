import numpy as np
import pyro
import pytest
import torch
from pyro import poutine

from examples.benchmarks import generated
from examples.benchmarks.generated import KINDS, TOLERATED, case, missing_mass


def draws_where(posterior, keep):
    draws = posterior.sample(np.random.default_rng(1), 4000)
    return {site: value[keep(draws)][:400] for site, value in draws.items()}


def of_kind(kind, dim):
    return KINDS[kind](np.random.default_rng(0), dim)


@pytest.mark.parametrize("seed", range(len(KINDS)))
def test_exact_draws_lack_nothing(seed):
    _, dim, posterior = case(seed)
    assert 1 <= dim <= generated.MAX_DIM
    assert torch.equal(posterior.y, case(seed).posterior.y)
    assert missing_mass(posterior, posterior.sample(np.random.default_rng(1), 400))[0] < TOLERATED


@pytest.mark.parametrize("kind", KINDS)
def test_exact_draws_agree_with_weighted_draws_of_the_pyro_model(kind):
    posterior, count = of_kind(kind, 2), 400_000
    with pyro.plate("draws", count, dim=-2):
        trace = poutine.trace(posterior.model).get_trace(posterior.y)
    sites = [trace.nodes[name] for name in trace.observation_nodes]
    weights = sum(site["fn"].log_prob(site["value"]).sum(-1) for site in sites).softmax(0)
    chosen = torch.multinomial(weights, 4000, replacement=True)
    shapes = {site: value.shape for site, value in posterior.sample(np.random.default_rng(0), 4000).items()}
    draws = {site: trace.nodes[site]["value"][chosen].reshape(shape) for site, shape in shapes.items()}
    assert missing_mass(posterior, draws)[0] < TOLERATED


@pytest.mark.parametrize("kind", [kind for kind in KINDS if "modes" in kind or "spikes" in kind] + ["folds"])
def test_the_loss_of_the_least_component_is_seen(kind):
    posterior = of_kind(kind, 12)
    masses = np.bincount(posterior.component(posterior.sample(np.random.default_rng(2), 20_000))) / 20_000
    draws = draws_where(posterior, lambda draws: posterior.component(draws) != masses.argmin())
    assert masses.min() > TOLERATED
    assert missing_mass(posterior, draws)[0] > masses.min() - 0.01


@pytest.mark.parametrize(
    ("kind", "site", "sign"),
    [
        ("centred funnel", "tau", 1),
        ("non-centred funnel", "tau", -1),
        ("straight ridge", "a", -1),
        ("curved ridge", "a", -1),
    ],
)
def test_the_loss_of_a_neck_or_a_tail_is_seen(kind, site, sign):
    posterior = of_kind(kind, 12)
    draws = draws_where(posterior, lambda draws: sign * draws[site] > np.quantile(sign * draws[site], 0.07))
    missing, region = missing_mass(posterior, draws)
    assert TOLERATED < missing < 0.12
    assert "tail" in region
