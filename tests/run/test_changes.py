"""A verdict is about the model as it is now, and about the plain model's own density."""

import warnings

import pyro
import pyro.distributions as dist
import pytest
import torch

import pyro_amortize as pa
from pyro_amortize.density.joint import JointDensity
from tests.helpers import assert_near, exact_slope, fitted, grid_moments, normal_mean, ran

Y = 3.2 + torch.arange(10.0).sin()
GRID = torch.linspace(-9, 9, 9001)
STATE = {}


def folded(y, kind="tight"):
    """The guide sees only the positive mode, until the prior moves."""
    prior = dist.Normal(STATE["centre"], 1.0) if kind == "tight" else dist.Normal(0.0, 3.0)
    a = pyro.sample("a", prior)
    shift = pyro.sample("shift", dist.Normal(0.0, 1e-2)) if STATE["has_shift"] else 0
    if STATE["has_copy"]:
        pyro.deterministic("copy", a)
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(a.abs() + shift, 1.0), obs=y)


def exact(centre, sd=1.0):
    likelihood = dist.Normal(GRID.abs()[:, None], 1.0).log_prob(Y).sum(1)
    return grid_moments(GRID, dist.Normal(centre, sd).log_prob(GRID) + likelihood)


@pytest.fixture(autouse=True)
def as_trained():
    STATE.update(centre=4.0, has_shift=False, has_copy=False)


@pytest.fixture(scope="module", params=["live", "loaded"])
def open_guide(request, tmp_path_factory):
    STATE.update(centre=4.0, has_shift=False, has_copy=False)
    guide, path = fitted(folded, Y, steps=40), tmp_path_factory.mktemp("guide") / "guide"
    STATE["centre"] = -7.0  # the file must hold the model of training, and not this one
    guide.save(path)
    return lambda: guide if request.param == "live" else pa.load(path, folded)


@pytest.mark.filterwarnings("ignore:The model has changed")
@pytest.mark.parametrize("edit", [{"centre": -0.1}, {"centre": -0.1, "has_shift": True}])
def test_a_changed_model_is_followed_or_fails(open_guide, edit):
    STATE.update(edit)
    with pytest.warns(UserWarning, match=r"has changed .*'a'"):
        mcmc = ran(open_guide(), Y)
    assert mcmc.diagnostics()["verdict"] == "pass"
    assert_near(mcmc.get_samples()["a"], *exact(-0.1))
    with pytest.warns(UserWarning, match="not trust.*has changed.*Train the guide"):
        assert ran(open_guide(), Y, check=False).diagnostics()["verdict"] == "fail"


def test_a_change_between_two_runs_of_one_object_is_noticed_and_so_is_its_undoing(open_guide):
    mcmc = ran(open_guide(), Y)
    for centre in (-0.1, -4.0, 4.0):
        STATE["centre"] = centre
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            mcmc.run(Y)
        assert_near(mcmc.get_samples()["a"], *exact(centre))
        assert len(caught) == (centre != 4.0)


def test_a_string_that_only_a_later_data_set_has_is_noticed(open_guide):
    mcmc = pa.Amortized(open_guide(), 2000, seed=0)
    mcmc.run_many([(Y, "tight"), (Y, "vague")])
    assert_near(mcmc.get_samples()["a"][:, 0], *exact(4.0))
    assert_near(mcmc.get_samples()["a"][:, 1], *exact(0.0, 3.0))


@pytest.mark.filterwarnings("error")
def test_a_new_deterministic_site_is_no_change(open_guide):
    STATE["has_copy"] = True
    assert ran(open_guide(), Y, check=False).diagnostics()["verdict"] == "unchecked"


def test_a_planted_error_in_the_batched_density_costs_speed_and_not_truth(monkeypatch):
    guide, call = fitted(normal_mean, Y), JointDensity.__call__

    def wrong_in_a_batch(self, z):
        return call(self, z) + (2 * z[..., 0] if self.data.calls else 0)

    monkeypatch.setattr(JointDensity, "__call__", wrong_in_a_batch)
    mcmc = pa.Amortized(guide, 2000, seed=0)
    mcmc.run_many([(Y,), (Y - 3,)])
    assert (mcmc.diagnostics()["verdict"] == "pass").all() and "guide" not in mcmc.diagnostics()["proposal"]
    assert_near(mcmc.get_samples()["mu"][:, 1], *exact_slope(1, Y - 3))
    monkeypatch.setattr(JointDensity, "__call__", lambda self, z: call(self, z) + 2 * z[..., 0])
    with pytest.warns(pa.PosteriorWarning, match="differs from that of a plain run"):
        ran(guide, Y)
