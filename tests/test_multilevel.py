import pyro
import pyro.distributions as dist
import pytest
import torch

import pyro_amortize as pa
from pyro_amortize.guides.multilevel.network import MultilevelAmortizer
from tests.helpers import assert_near, fitted, grid_moments, ran

AUTO = {"gradients": "auto"}


def intercepts(group, num_groups, y):
    mu, tau = pyro.sample("mu", dist.Normal(0.0, 2.0)), pyro.sample("tau", dist.HalfNormal(1.0))
    with pyro.plate("groups", num_groups):
        own = pyro.sample("own", dist.Normal(mu, tau))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(own[group], 1.0), obs=y)


def study(num_groups, tau):
    generator = torch.Generator().manual_seed(num_groups)
    group = torch.randint(num_groups, (4 * num_groups,), generator=generator)
    own = 1 + tau * torch.randn(num_groups, generator=generator)
    return group, num_groups, own[group] + torch.randn(len(group), generator=generator)


def exact(group, num_groups, y):
    """The mean and sd of log tau, and the log evidence."""
    grid = torch.linspace(-9, 2, 111).double()
    covariance = 4 + (2 * grid).exp()[:, None, None] * (group[:, None] == group) + torch.eye(len(y))
    log_density = dist.MultivariateNormal(torch.zeros(len(y)).double(), covariance).log_prob(y.double())
    log_density = log_density + dist.HalfNormal(1.0).log_prob(grid.exp()) + grid
    return *grid_moments(grid, log_density), (log_density.exp().sum() * 0.1).log()


def amortizer_of(guide):
    return guide.trained.amortizer


@pytest.fixture(scope="module")
def guide():
    return fitted(intercepts, *study(12, 0.5), steps=250, guide=AUTO)


@pytest.mark.parametrize("num_groups, tau", [(12, 0.0), (30, 2.0)])
def test_raw_draws_follow_a_funnel_or_its_absence_for_any_number_of_groups(guide, num_groups, tau):
    data = study(num_groups, tau)
    mean, sd, _ = exact(*data)
    assert_near(guide.posterior(*data).sample(4000, seed=0)["tau"].log(), mean, sd, gap=0.2, ratio=0.2)


@pytest.mark.parametrize("num_groups, tau", [(12, 0.0), (40, 1.0)])
def test_the_guides_own_draws_pass_with_the_exact_evidence_also_beyond_its_sizes(guide, num_groups, tau):
    data = study(num_groups, tau)
    checks = ran(guide, *data).diagnostics()
    assert (checks["verdict"], checks["proposal"], checks["in_range"]) == ("pass", "guide", num_groups == 12)
    assert checks["efficiency"] > 0.8
    assert abs(checks["log_evidence"] - exact(*data)[2]) < 0.05


def test_a_saved_guide_has_the_same_density_and_can_train_on(guide, tmp_path):
    data = study(12, 0.5)
    values = guide.posterior(*data).sample(5, seed=0)
    guide.save(tmp_path / "guide")
    loaded = pa.load(tmp_path / "guide", intercepts)
    torch.testing.assert_close(*(each.posterior(*data).log_prob(values) for each in (loaded, guide)))
    loaded.fit(data, resume=True, max_steps=2, disable_progbar=True)
    assert loaded.history[-1].step == guide.history[-1].step + 2


def test_a_consistency_guide_is_weighed_by_its_teachers_density():
    data = study(12, 1.0)
    guide = fitted(intercepts, *data, steps=6, family=pa.ConsistencyGuide, guide=AUTO, num_simulations=100)
    checks = ran(guide, *data, num_samples=1000).diagnostics()
    assert checks["proposal"] == "guide"
    assert abs(checks["log_evidence"] - exact(*data)[2]) < 0.1


def test_both_crossed_factors_may_change_in_size():
    def crossed(person, item, y):
        effects = 0.0
        for name, index in (("people", person), ("items", item)):
            scale = pyro.sample(f"{name}_sd", dist.LogNormal(0.0, 0.3))
            with pyro.plate(name, int(index.max()) + 1):
                effects = effects + pyro.sample(f"{name}_effect", dist.Normal(0.0, scale))[index]
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Bernoulli(logits=effects), obs=y)

    def answers(people, items):
        rows = torch.arange(60)
        return rows % people, rows * items // 60, (rows % 3 == 0).float()

    sizes = {"people": (6, 12), "items": (3, 6)}
    guide = fitted(crossed, *answers(8, 5), steps=2, guide=AUTO, sizes=sizes, num_simulations=24)
    assert guide.posterior(*answers(11, 4)).sample(3)["people_effect"].shape == (3, 11)
    with pytest.raises(pa.UnsupportedModelError, match="cannot vary"):
        fitted(crossed, *answers(8, 5), sizes=sizes, num_simulations=24)


def test_groups_with_two_modes_keep_the_learned_factor():
    def squares(y):
        tau = pyro.sample("tau", dist.LogNormal(0.5, 0.2))
        with pyro.plate("groups", len(y)):
            pyro.sample("y", dist.Normal(pyro.sample("own", dist.Normal(0.0, tau)).square(), 0.2), obs=y)

    guide = fitted(squares, torch.rand(8), steps=2, guide=AUTO, num_simulations=200)
    assert not isinstance(amortizer_of(guide), MultilevelAmortizer)


@pytest.mark.parametrize("gap, has_two", [(0.0, False), (3.0, True)])
def test_a_guide_is_trusted_beyond_its_simulations_only_if_a_search_finds_no_other_mode(gap, has_two):
    def folded(y):
        position = pyro.sample("position", dist.Normal(0.0, 3.0))
        tau = (position.abs() - gap if gap else position).exp()
        with pyro.plate("groups", len(y)):
            pyro.sample("y", dist.Normal(pyro.sample("own", dist.Normal(0.0, tau)), 0.1), obs=y)

    focus = {"position": dist.Normal(gap, 0.2)}
    guide = fitted(folded, torch.randn(10), steps=20, guide=AUTO, focus=focus, num_simulations=200)
    report = guide.trained.report
    assert report.searched and (report.missed > 0.02) == has_two
    assert (ran(guide, torch.randn(11), num_samples=100).diagnostics()["proposal"] == "guide") != has_two
