"""The log likelihood and the log prior, against sums over every setting of the labels and closed forms."""

import itertools

import arviz as az
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import Predictive
from scipy import stats

import pyro_amortize as pa
from tests.helpers import exact_slope, normal_mean, ran

IS_NEW = not az.__version__.startswith("0.")
Y = torch.tensor([[-1.2, 0.3, 2.1], [1.7, 0.9, -0.4]])
STAY = torch.tensor([[0.8, 0.2], [0.3, 0.7]])


def shift():
    return pyro.sample("shift", dist.Normal(2.0, 0.3))


def label(name="z"):
    return pyro.sample(name, dist.Bernoulli(0.3))


def nested(y):
    gap = shift()
    with pyro.plate("groups", 2, dim=-2):
        group = label("g")
        with pyro.plate("rows", 3, dim=-1):
            row = pyro.sample("z", dist.Bernoulli(0.2 + 0.5 * group))
            pyro.sample("y", dist.Normal(gap * row - group, 1.0).mask(y > -1), obs=y)


def two_sites(y):
    gap = shift()
    with pyro.plate("rows", 3):
        z = label()
        pyro.sample("a", dist.Normal(gap * z, 1.0), obs=y[0])
        pyro.factor("b", dist.Normal(-z, 0.5).log_prob(y[1]))


def chain(y):
    gap, state = shift(), 0
    with pyro.plate("series", 2):
        for t in pyro.markov(range(3)):
            state = pyro.sample(f"z{t}", dist.Categorical(STAY[state]))
            pyro.sample(f"y{t}", dist.Normal(gap * state, 1.0), obs=y[:, t])


def tree(y):
    gap = shift()

    @pyro.markov
    def grow(path, parent):
        state = pyro.sample(f"z{path}", dist.Categorical(STAY[parent]))
        pyro.sample(f"y{path}", dist.Normal(gap * state, 1.0), obs=y[len(path) % 2, path.count("l") % 3])
        for side in {"": "lr", "l": "lr", "ll": "l"}.get(path, ""):
            grow(path + side, state)

    grow("", 0)


def change_point(y):
    gap, day = shift(), pyro.sample("day", dist.Categorical(torch.ones(6)))
    pyro.sample("y", dist.Normal(gap * (torch.arange(6) >= day[..., None]), 1.0).to_event(1), obs=y.flatten())


def far_apart(y):
    """Each point all but rules out a label, by more than float64 can hold as a probability."""
    gap, z = shift(), label()
    with pyro.plate("rows", 2):
        pyro.sample("y", dist.Normal(100 * z + 0.01 * gap, 1.0), obs=torch.tensor([-50.0, 100.0]) + y[:, 0])


def label_of_a_latent(y):
    with pyro.plate("rows", 3):
        z = label()
        effect = pyro.sample("effect", dist.Normal(z, 1.0))
        pyro.sample("y", dist.Normal(effect + z, 1.0), obs=y[0])


def terms_of(site):
    inner = site["fn"].base_dist if isinstance(site["fn"], dist.Independent) else site["fn"]
    return inner.log_prob(site["value"])


def by_brute_force(model, draw, labels):
    """log p(point | the other points, the continuous latents), from plain runs of the model."""
    choices = [range(6 if name == "day" else 2) for name, like in labels.items() for _ in range(like.numel())]
    totals, points = [], []
    for setting in itertools.product(*choices):
        parts = torch.tensor(setting).split([like.numel() for like in labels.values()])
        given = {
            n: part.view_as(like).to(like) for (n, like), part in zip(labels.items(), parts, strict=True)
        }
        trace = poutine.trace(poutine.condition(model, draw | given)).get_trace(Y)
        pointwise = {name: terms_of(trace.nodes[name]) for name in trace.observation_nodes}
        totals.append(sum(terms.double().sum() for terms in pointwise.values()))
        points.append({name: terms.double() for name, terms in pointwise.items() if name not in draw | given})
    totals = torch.stack(totals)
    stacked = {name: torch.stack([own[name] for own in points], -1) for name in points[0]}
    return {name: totals.logsumexp(0) - (totals - terms).logsumexp(-1) for name, terms in stacked.items()}


@pytest.mark.parametrize(
    "model", [nested, two_sites, chain, tree, change_point, far_apart, label_of_a_latent]
)
def test_each_term_is_the_density_of_its_point_given_all_the_others(model):
    mcmc = ran(model, Y, num_samples=20)
    result = mcmc.to_arviz()
    draw = {name: mcmc.get_samples()[name][7] for name in result.log_prior.data_vars}
    assert len(draw) == 1
    labels = {n: torch.tensor(v.values[0, 0]) for n, v in result.posterior.data_vars.items() if n not in draw}
    exact = by_brute_force(model, draw, labels)
    assert set(result.log_likelihood.data_vars) == set(exact)
    for name, terms in exact.items():
        expected = terms[Y > -1] if model is nested else terms.reshape(-1)
        np.testing.assert_allclose(result.log_likelihood[name][0, 7], expected, rtol=1e-5, atol=1e-4)


def test_a_row_with_columns_and_one_label_is_one_point_in_each_data_set():
    def model(y):
        gap = shift()
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(gap * label()[..., None], torch.ones(2)).to_event(1), obs=y)

    mcmc = ran(model, Y.T, num_samples=20)
    mcmc.run_many([(Y.T,), (Y.T[:1] + 1,), (-Y.T,)])
    terms, gaps = mcmc.to_arviz(log_likelihood=True).log_likelihood["y"], mcmc.get_samples()["shift"]
    assert terms.dims == ("chain", "draw", "dataset", "rows") and np.isnan(terms[0, :, 1, 1:]).all()
    for index, y in enumerate([Y.T, Y.T[:1] + 1, -Y.T]):
        low, high = (dist.Normal(z * gaps[:, index, None, None], 1.0).log_prob(y).sum(-1) for z in (0, 1))
        exact = (0.7 * low.exp() + 0.3 * high.exp()).log()
        np.testing.assert_allclose(terms[0, :, index, : len(y)], exact, atol=1e-4)


@pytest.mark.arviz
def test_a_mixture_s_labels_are_drawn_afresh_for_replicates_and_for_new_rows():
    def model(size, y=None):
        gap = pyro.sample("shift", dist.Normal(0.0, 0.02))
        with pyro.plate("rows", size):
            pyro.sample("y", dist.Normal(gap + 8 * label(), 1.0), obs=y)

    y = torch.tensor([-1.0, 0.0, 1.0, 7.0, 8.5])
    mcmc = ran(model, 5, y)
    assert Predictive(model, mcmc.get_samples(9))(3)["y"].shape == (9, 3)
    result = mcmc.to_arviz(posterior_predictive=True)
    assert result.posterior["z"].mean(("chain", "draw")).values.round(2).tolist() == [0, 0, 0, 1, 1]
    pit = az.loo_pit(result)["y"] if IS_NEW else az.loo_pit(result, y="y")
    np.testing.assert_allclose(pit, 0.7 * stats.norm.cdf(y) + 0.3 * stats.norm.cdf(y, 8), atol=0.04)


def test_labels_that_cannot_be_summed_out_get_a_warning():
    def model(y):
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(label(), 1.0), obs=y)

    with pytest.warns(UserWarning, match=r"conditional on the draws of \['z'\]"):
        ran(model, Y[0, :1], num_samples=20).to_arviz()


def test_replicates_keep_a_label_that_points_share():
    y = torch.tensor([0.0, 0, 0, 0, 9, 9]).view(2, 3)
    result = ran(change_point, y, num_samples=400).to_arviz(posterior_predictive=True)
    means = result.posterior_predictive["y"].mean(("chain", "draw")).values
    assert np.abs(means[:4]).max() < 0.2 and means[4:].min() > 2.5


@pytest.mark.parametrize(
    "gate",
    [
        lambda level: torch.relu(level - 50),
        lambda level: torch.zeros(()).add_(level > 50),
        lambda level: level if level > 50 else 0.0,
        lambda level: float(np.maximum(level.detach().numpy() - 50, 0)),
    ],
    ids=["relu", "in place", "if", "numpy"],
)
def test_a_site_behind_a_gate_that_never_opens_is_kept(gate):
    def model(y):
        level = pyro.sample("level", dist.Normal(0.0, 1.0))
        pyro.sample("covariate", dist.Normal(0.0, 1.0), obs=y[0])
        pyro.sample("open", dist.Normal(level, 1.0), obs=y[1])
        pyro.sample("gated", dist.Normal(gate(level), 1.0), obs=y[2])

    terms = ran(model, Y[0], num_samples=20).to_arviz().log_likelihood
    assert list(terms.data_vars) == ["open", "gated"]
    np.testing.assert_allclose(terms["gated"], stats.norm.logpdf(Y[0, 2]), rtol=1e-5)


def test_terms_that_are_computed_in_several_pieces_lie_in_their_places():
    y = torch.randn(3000)
    mcmc = ran(normal_mean, y, num_samples=500, num_chains=2)
    exact = dist.Normal(mcmc.get_samples(group_by_chain=True)["mu"][..., None], 1.0).log_prob(y)
    assert np.abs(mcmc.to_arviz().log_likelihood["y"].values - exact.numpy()).max() < 1e-4


@pytest.mark.arviz
def test_prior_sensitivity_finds_a_prior_that_conflicts_with_the_data():
    def sensitivity(y):
        result = ran(normal_mean, y, num_samples=1000, num_chains=2).to_arviz()
        np.testing.assert_allclose(
            result.log_prior["mu"], stats.norm.logpdf(result.posterior["mu"], 0, 2), rtol=1e-5
        )
        return float((az.psense(result) if IS_NEW else az.psens(result))["mu"])

    assert sensitivity(torch.zeros(20)) < 0.02 and sensitivity(torch.full((2,), 12.0)) > 0.1


@pytest.mark.arviz
def test_masked_points_are_left_out_of_loo_pit_and_are_predicted():
    def model(y):
        mu = pyro.sample("mu", dist.Normal(0.0, 2.0))
        with pyro.plate("rows", 3):
            pyro.sample("a", dist.Normal(mu, 1.0).mask(~y[0].isnan()), obs=y[0].nan_to_num())
            with pyro.plate("waves", 2), poutine.mask(mask=~y[1:].isnan()):
                pyro.sample("b", dist.Normal(mu, 1.0), obs=y[1:].nan_to_num())

    y = torch.tensor([[0.3, torch.nan, -0.6], [torch.nan, 0.8, 1.1], [-0.2, 0.5, torch.nan]])
    result = ran(model, y).to_arviz(posterior_predictive=True, prior=True, coords={"rows": list("uvw")})
    present, exact = y[~y.isnan()], []
    for point in range(6):
        mean, sd = exact_slope(1, present[torch.arange(6) != point])
        exact.append(stats.norm.cdf(present[point], mean, (1 + sd**2).sqrt()))
    pits = [az.loo_pit(result)[name] if IS_NEW else az.loo_pit(result, y=name) for name in "ab"]
    np.testing.assert_allclose(np.concatenate(pits), exact, atol=0.04)
    assert result.observed_data["a_present"].values.tolist() == ["u", "w"]
    assert result.log_likelihood["b_present"].values.tolist() == ["0, v", "0, w", "1, u", "1, v"]
    assert result.predictions["b"].dims == ("chain", "draw", "waves", "rows")
    np.testing.assert_array_equal(result.constant_data["b_whole"], y[1:])
    report = pa.diagnostics.tail_probabilities(result, {"last": lambda b: b[-1, 1]}, var_names="b")
    assert report.table["observed"].item() == 0.5
    assert report.table["p_lower"].item() == (result.predictions["b"][..., -1, 1] <= 0.5).mean()
