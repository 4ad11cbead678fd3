"""Sizes, designs, groups, series, discrete latents and gaps."""

import itertools

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from torch import nn

import pyro_amortize as pa
from pyro_amortize.training.examples import Examples
from tests.helpers import (
    RNG,
    assert_near,
    exact_slope,
    fitted,
    grid_moments,
    line,
    normal_mean,
    ran,
)


def test_one_guide_serves_many_sizes_in_any_row_order():
    guide = fitted(normal_mean, torch.randn(20), sizes=(5, 80), steps=400)
    sets = [(1 + torch.randn(n),) for n in (5, 80, 20, 200)]
    mcmc = pa.Amortized(guide, 4000, seed=0)
    mcmc.run_many(sets)
    assert mcmc.diagnostics()["in_range"].tolist() == [True, True, True, False]
    for index, (y,) in enumerate(sets):
        assert_near(mcmc.get_samples()["mu"][:, index], *exact_slope(1, y))
    for (y,) in sets[:3]:
        raw, flipped = (guide.posterior(rows).sample(4000, seed=0)["mu"] for rows in (y, y.flip(0)))
        assert_near(raw, *exact_slope(1, y), 0.25, 0.14)
        assert torch.allclose(raw, flipped, atol=1e-4)


def test_run_many_trains_over_the_sizes_that_it_is_given():
    mcmc = pa.Amortized(pa.FlowGuide(normal_mean, gradients=False), 100, seed=0, fit_options={"max_steps": 5})
    mcmc.run_many([(torch.randn(n),) for n in (6, 4, 9)])
    assert mcmc.diagnostics()["in_range"].all() and "rows: 4 to 9" in mcmc.guide.explain()


def test_a_design_varies_sizes_and_hyperparameters():
    def model(prior_sd, y):
        mu = pyro.sample("mu", dist.Normal(0.0, prior_sd))
        pyro.sample("y", dist.Normal(mu, 1.0), obs=y)

    def design():
        return pa.Arguments(
            float(torch.empty(()).uniform_(-2.3, 0.7).exp()), torch.zeros(int(torch.randint(3, 7, ())))
        )

    guide, y = fitted(model, design=design, steps=400), torch.tensor([0.5, -0.5, 1.5, 0.5])
    for prior_sd in (0.2, 1.5):
        precision = 4 + prior_sd**-2
        assert_near(guide.posterior(prior_sd, y).sample(4000)["mu"], 2 / precision, precision**-0.5, 0.3, 0.2)
    assert not ran(guide, 10.0, y).diagnostics()["in_range"]


def long_form(group, num_groups, y):
    mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
    with pyro.plate("groups", num_groups):
        a = pyro.sample("a", dist.Normal(mu, 0.7))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(a[group], 1.0), obs=y)


def exact_groups(group, num_groups, y):
    """The means and sds of (mu, a)."""
    prior = torch.ones(num_groups + 1, num_groups + 1) + torch.tensor([0] + [0.49] * num_groups).diag()
    design = torch.eye(num_groups + 1)[group + 1]
    covariance = (prior.inverse() + design.T @ design).inverse()
    return covariance @ design.T @ y, covariance.diag().sqrt()


@pytest.fixture(scope="module")
def hierarchy():
    example = (torch.arange(24) % 6, 6, torch.arange(24.0).sin())
    return fitted(long_form, *example, sizes={"groups": (3, 12)}, steps=150, guide={"gradients": "auto"})


@pytest.mark.parametrize(
    "group", [[0, 0, 0, 1, 3, 3, 3, 3, 1, 0, 0], list(range(10)) * 3], ids=["one empty", "ten"]
)
def test_ragged_groups_of_any_number(hierarchy, group):
    data = (torch.tensor(group), max(group) + 1, torch.randn(len(group)) + 1)
    raw, refined = hierarchy.posterior(*data).sample(2000), ran(hierarchy, *data).get_samples()
    assert_near(torch.column_stack([raw["mu"], raw["a"]]), *exact_groups(*data), 0.5, 0.3)
    assert_near(torch.column_stack([refined["mu"], refined["a"]]), *exact_groups(*data))


@pytest.mark.parametrize("index", [-1, 4])
def test_a_group_index_out_of_range_is_named(hierarchy, index):
    with pytest.raises(pa.DataError, match=r"'group' .* out of range"):
        ran(hierarchy, torch.tensor([0, 1, index]), 4, torch.zeros(3))


def test_nested_plates_in_the_non_centred_form():
    def model(y):
        mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
        with pyro.plate("groups", y.shape[1], dim=-1):
            a = mu + 0.7 * pyro.sample("offset", dist.Normal(0.0, 1.0))
            with pyro.plate("rows", y.shape[0], dim=-2):
                pyro.sample("y", dist.Normal(a, 1.0), obs=y)

    guide, y = fitted(model, torch.randn(3, 5), sizes={"groups": (2, 8), "rows": (2, 5)}), torch.randn(4, 7)
    draws = ran(guide, y).get_samples()
    found = torch.column_stack([draws["mu"], draws["mu"][:, None] + 0.7 * draws["offset"]])
    assert_near(found, *exact_groups(torch.arange(7).repeat(4), 7, y.flatten()))
    assert "in independent groups" in guide.explain()


def trend(y):
    line(torch.arange(len(y)) / 10, y)


class Mean(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.LazyLinear(4)

    def forward(self, rows):
        return self.layer(rows).tanh().mean(1)


@pytest.mark.parametrize("summary", [None, "GRU", "TimeTransformer", "SetTransformer", Mean])
def test_every_summary_network_trains(summary):
    chosen = getattr(pa.summaries, summary)() if isinstance(summary, str) else summary and summary()
    model, x = (normal_mean, 1) if summary in ("SetTransformer", Mean) else (trend, torch.arange(12) / 10)
    y = x + torch.randn(12)
    guide = fitted(model, y, guide={"summary": chosen}, steps=40)
    assert f"read by {type(chosen).__name__ if chosen else 'CNN'}" in guide.explain()
    assert_near(*guide.posterior(y).sample(4000).values(), *exact_slope(x, y), 0.25, 0.15)


@pytest.mark.parametrize("enumerable", [True, False])
def test_a_change_point_matches_enumeration(enumerable):
    def model(y):
        when = pyro.sample("when", dist.Categorical(torch.ones(len(y))))
        jump = pyro.sample("jump", dist.Normal(0.0, 2.0)) if enumerable else 1.5
        with pyro.plate("days", len(y)):
            pyro.sample("y", dist.Normal(jump * (torch.arange(len(y)) >= when), 1.0), obs=y)

    y = torch.tensor([0.1, -0.4, 0.9, 0.5, 1.9, 1.2])
    after = torch.ones(6, 6).triu()
    covariance = torch.eye(6) + 4 * enumerable * after[:, None] * after[..., None]
    exact = dist.MultivariateNormal(1.5 * (not enumerable) * after, covariance).log_prob(y).softmax(0)
    guide = fitted(model, y, steps=30 if enumerable else 1000)
    assert ("summed out" if enumerable else "categorical head") in guide.explain()
    checked = ran(guide, y, num_samples=4000).get_samples()
    for draws in (checked, guide.posterior(y).sample(4000)):
        assert draws["when"].dtype == torch.long
        assert (draws["when"].bincount(minlength=6) / 4000 - exact).abs().max() < 0.05
    if not enumerable:
        assert guide.posterior(y).log_prob({"when": torch.arange(6)}).exp().sum() == pytest.approx(
            1, abs=1e-3
        )


def test_a_mixtures_assignments_are_summed_out_and_drawn():
    def model(y):
        share = pyro.sample("share", dist.Beta(2.0, 2.0))
        with pyro.plate("rows", len(y)):
            kind = pyro.sample("kind", dist.Bernoulli(share))
            pyro.sample("y", dist.Normal(2 * kind, 1.0), obs=y)

    y, share = torch.linspace(-1, 3.5, 9), torch.linspace(0.001, 0.999, 999)[:, None]
    high, low = share * dist.Normal(2, 1).log_prob(y).exp(), (1 - share) * dist.Normal(0, 1).log_prob(y).exp()
    log_density = (high + low).log().sum(1) + dist.Beta(2.0, 2.0).log_prob(share[:, 0])
    draws = ran(fitted(model, y), y, num_samples=4000, save_params=["share", "kind"]).get_samples()
    assert_near(draws["share"], *grid_moments(share[:, 0], log_density))
    assert (draws["kind"].float().mean(0) - log_density.softmax(0) @ (high / (high + low))).abs().max() < 0.04


def test_an_unbounded_count_comes_back_whole():
    def model(y):
        pyro.sample("y", dist.Normal(pyro.sample("count", dist.Poisson(4.0)), 1.0), obs=y)

    y, grid = torch.tensor(6.3), torch.arange(30.0)
    draws = ran(fitted(model, y), y).get_samples()["count"]
    assert (draws % 1 == 0).all()
    assert_near(draws, *grid_moments(grid, dist.Poisson(4.0).log_prob(grid) - (y - grid).square() / 2))


def by_handler(present, y):
    mu = pyro.sample("mu", dist.Normal(0.0, 2.0))
    with pyro.plate("rows", len(y)), poutine.mask(mask=present):
        pyro.sample("y", dist.Normal(mu, 1.0), obs=y)


def by_obs_mask(present, y):
    mu = pyro.sample("mu", dist.Normal(0.0, 2.0))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(mu, 1.0), obs=y, obs_mask=present)


@pytest.mark.parametrize("model", [by_handler, by_obs_mask, lambda _, y: by_obs_mask(~y.isnan(), y)])
def test_masked_rows_count_for_nothing_even_as_nan(model):
    def data(present):
        return present, torch.where(present, 1 + torch.randn(20), torch.nan)

    guide = fitted(model, *data(torch.arange(20) % 7 > 0), steps=250)
    present, y = data(torch.arange(20) % 5 < 3)
    mcmc, (mean, sd) = ran(guide, present, y), exact_slope(1, y[present])
    assert_near(guide.posterior(present, y).sample(4000)["mu"], mean, sd, 0.2, 0.15)
    assert_near(mcmc.get_samples()["mu"], mean, sd)
    assert mcmc.to_arviz().log_likelihood.to_dataarray().shape[-1] == 12
    if model is not by_handler:
        assert_near(mcmc.get_samples()["y_unobserved"][:, ~present], mean, (1 + sd**2).sqrt())


def test_small_sizes_get_as_many_steps_as_large_ones():
    pool = [{"rows": torch.zeros(192, rows)} for rows in (5, 500)]
    examples = Examples(pool, [], lambda examples: 24 if examples["rows"].shape[1] > 5 else 96)
    batches = itertools.islice(examples.batches(RNG), 4)
    assert sorted(tuple(batch["rows"].shape) for batch in batches) == [(24, 500)] * 2 + [(96, 5)] * 2
