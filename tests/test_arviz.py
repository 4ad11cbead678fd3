import warnings

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
import xarray as xr
from pyro.infer import MCMC, NUTS

import pyro_amortize as pa
from pyro_amortize.results import read_group
from pyro_amortize.run.amortized import last_run
from tests.helpers import fitted, ran

pytestmark = pytest.mark.arviz
X = torch.linspace(-1, 1, 12)
Y = X + torch.arange(12.0).sin()


def model(x, y):
    weights = pyro.sample("weights", dist.Normal(torch.zeros(2), 1.0).to_event(1))
    with pyro.plate("rows", len(x)):
        mean = pyro.deterministic("mean", weights[0] + weights[1] * x, event_dim=0)
        pyro.sample("y", dist.Normal(mean, 1.0), obs=y)


@pytest.fixture(scope="module")
def guide():
    return fitted(model, X, Y)


@pytest.fixture(scope="module")
def result(guide):
    return ran(guide, X, Y, num_samples=500, num_chains=2).to_arviz(posterior_predictive=True, prior=True)


def test_the_groups_hold_the_right_values(result):
    assert result.posterior["mean"].dims == ("chain", "draw", "rows")
    assert result.constant_data["x"].dims == result.observed_data["y"].dims == ("rows",)
    expected = dist.Normal(torch.tensor(result.posterior["mean"].values), 1.0).log_prob(Y)
    np.testing.assert_allclose(result.log_likelihood["y"], expected, atol=1e-5)
    assert float((result.posterior_predictive["y"] - result.posterior["mean"]).std()) == pytest.approx(
        1, abs=0.05
    )
    assert float(result.prior["weights"].std()) == pytest.approx(1, abs=0.08)
    assert result.checks["verdict"].item() == "pass"


def test_arviz_takes_the_result(result, tmp_path):
    assert (az.summary(result, var_names=["weights"])["r_hat"].astype(float) < 1.02).all()
    assert len(az.compare({"one": result, "other": result})) == 2
    is_new = int(az.__version__.split(".")[0]) >= 1
    for plot in (az.plot_trace, az.plot_pair, az.plot_forest):
        plot(result, var_names=["weights"])
    (az.plot_ppc_dist if is_new else az.plot_ppc)(result)
    plt.close("all")
    result.to_netcdf(str(tmp_path / "result.nc"))
    again = az.from_netcdf(str(tmp_path / "result.nc"))
    np.testing.assert_array_equal(again.posterior["weights"], result.posterior["weights"])
    assert again.checks["verdict"].item() == "pass"


def read_zarr(result, path):
    with warnings.catch_warnings(action="ignore"):  # of what Zarr's third format does not yet define
        result.to_zarr(str(path))
        return xr.open_datatree(path, engine="zarr").load()


def test_a_result_goes_to_zarr_whole_whatever_its_sites_are_called(tmp_path):
    def oddly_named(y):
        means = [pyro.sample(name, dist.Normal(0.0, 1.0)) for name in (r"$\mu$", "a/b", "..", "zarr.json")]
        with pyro.plate(r"\rows", len(y)):
            pyro.sample("y", dist.Normal(sum(means), 1.0), obs=y)

    mcmc = pa.Amortized(oddly_named, 20, seed=0, disable_progbar=True)
    mcmc.run_many({"ann": (Y,), "bo": (Y[:5],)})
    result = mcmc.to_arviz(log_likelihood=True)
    again = read_zarr(result, tmp_path / "result")
    assert set(again) == set(result) and again.attrs["verdict"] == '["pass", "pass"]'
    for group in result:
        written, held = (
            {value.attrs.get("site", name): value.values for name, value in side.variables.items()}
            for side in (again[group], read_group(result, group))
        )
        np.testing.assert_equal(written, held)
    assert r"$\mu$" in result.posterior and "$%5Cmu$" in again.posterior
    with pytest.raises(FileExistsError):
        read_zarr(result, tmp_path / "result")


def test_a_sampler_s_statistics_reach_arviz_where_a_data_set_has_them(guide):
    mcmc = pa.Amortized(guide, 100, num_chains=2, seed=0)
    mcmc.run_many([(X, Y), (X[:5], Y[:5])])
    energy, part = torch.randn(1, 200), next(p for p in last_run(mcmc).parts if p.positions.item() == 1)
    part.stats = {"energy": energy, "n_steps": torch.full((1, 200), 7)}
    stats = mcmc.to_arviz().sample_stats
    assert np.isnan(stats["energy"][..., 0]).all() and stats["n_steps"][0, 0].values.tolist() == [-1, 7]
    assert list(mcmc[0].to_arviz().sample_stats.data_vars) == ["diverging"]
    np.testing.assert_array_equal(mcmc[1].to_arviz().sample_stats["energy"], energy.view(2, 100))
    az.plot_energy(mcmc[1].to_arviz())
    plt.close("all")


def test_nuts_has_the_same_layout_and_posterior(result, tmp_path):
    mcmc = MCMC(NUTS(model), 400, 100, disable_progbar=True)
    mcmc.run(X, y=Y)
    nuts = pa.from_mcmc(mcmc)
    for group in ("posterior", "log_likelihood", "observed_data", "constant_data"):
        ours, theirs = ({n: v.dims for n, v in side[group].data_vars.items()} for side in (result, nuts))
        assert ours == theirs
    assert read_zarr(nuts, tmp_path / "nuts").posterior["weights"].equals(nuts.posterior["weights"])
    assert abs(pa.compare(result, nuts, c2st=False)["mean_gap"]).max() < 0.25


def test_unequal_data_sets_are_padded(guide):
    mcmc = pa.Amortized(guide, 100, seed=0)
    mcmc.run_many([(X, Y), (X[:5], Y[:5]), (X, -Y)])
    many = mcmc.to_arviz(log_likelihood=True, posterior_predictive=True)
    assert many.posterior["mean"].dims == ("chain", "draw", "dataset", "rows")
    assert many.constant_data["rows_size"].values.tolist() == [12, 5, 12]
    assert np.isnan(many.observed_data["y"].values).sum(1).tolist() == [0, 7, 0]
    np.testing.assert_array_equal(many.observed_data["y"][2], -Y)
    assert many.checks["in_range"].values.tolist() == [True, False, True]


def test_the_log_likelihood_is_pointwise_and_omits_sites_with_no_latent():
    def joint(x, y):
        slope = pyro.sample("slope", dist.Normal(0.0, 1.0))
        pyro.sample("x", dist.Normal(torch.zeros(12), 1.0).to_event(1), obs=x)
        pyro.sample("y", dist.Normal(slope * x, 1.0).to_event(1), obs=y)

    result = ran(joint, X, Y).to_arviz()
    assert list(result.log_likelihood.data_vars) == ["y"]
    assert az.loo(result, pointwise=True).pareto_k.shape == (12,)


@pytest.mark.skipif(not hasattr(az, "from_pyro"), reason="ArviZ 0.23's own methods")
def test_a_result_is_concatenated_tabled_and_written_as_json(result, tmp_path):
    both = az.concat(result, result, dim="chain")
    assert both.posterior.sizes["chain"] == 4 and both.attrs["verdict"] == "pass"
    assert len(result.to_dataframe(groups=["posterior", "sample_stats"])) == 1000
    assert not result.to_dataframe().empty
    again = az.from_json(result.to_json(str(tmp_path / "result.json")))
    np.testing.assert_array_equal(again.posterior["weights"], result.posterior["weights"])
    assert again.attrs["verdict"] == "pass" and not again.sample_stats["diverging"].any()
    assert result.isel(draw=slice(10)).checks["verdict"] == "pass" and "checks" in repr(result)


def test_a_factor_in_a_plate_is_a_likelihood_and_a_site_hides_no_check():
    def by_hand(x, y):
        slope = pyro.sample("ess", dist.Normal(0.0, 1.0))
        pyro.sample("x", dist.Normal(slope, 1.0), obs=x[0])
        pyro.factor("penalty", -(slope**2))
        with pyro.plate("rows", len(x)):
            pyro.factor("fit", dist.Normal(slope * x, 1.0).log_prob(y))

    mcmc = ran(by_hand, X, Y, num_samples=200)
    result, checks = mcmc.to_arviz(), mcmc.diagnostics()
    assert set(result.log_likelihood.data_vars) == {"x", "fit"}
    expected = dist.Normal(mcmc.get_samples()["ess"][:, None] * X, 1.0).log_prob(Y)
    np.testing.assert_allclose(result.log_likelihood["fit"][0], expected, atol=1e-5)
    assert checks["ess"] == result.checks["ess"].item() and set(checks["ess_"]) == {"n_eff", "r_hat"}


def test_from_mcmc_keeps_divergences_and_says_what_it_takes():
    mcmc = MCMC(NUTS(model, step_size=30.0, adapt_step_size=False), 10, 0, disable_progbar=True)
    with pytest.raises(ValueError, match="no draws yet"):
        pa.from_mcmc(mcmc)
    mcmc.run(X, Y)
    result = pa.from_mcmc(mcmc)
    divergences = mcmc.diagnostics()["divergences"]["chain 0"]
    assert divergences and np.flatnonzero(result.sample_stats["diverging"]).tolist() == divergences
    assert (result.posterior.attrs["inference_library"], result.posterior.attrs["sampler"]) == (
        "pyro",
        "NUTS",
    )
    with pytest.raises(TypeError, match=r"Pyro's pyro\.infer\.MCMC.*az\.from_numpyro"):
        pa.from_mcmc(object())


def test_mcmc_s_keywords_are_taken_or_explained():
    mcmc = ran(model, X, Y, num_samples=50, save_params=["weights"], hook_fn=None, disable_validation=True)
    assert list(mcmc.to_arviz().posterior.data_vars) == ["weights"]
    with pytest.raises(ValueError, match=r"the latent sites are \['weights'\]"):
        ran(model, X, Y, save_params=["slope"])
    with pytest.raises(TypeError, match="initial_params=, because"):
        pa.Amortized(model, initial_params={"weights": torch.zeros(2)})
    with pytest.raises(TypeError, match="where MCMC takes a kernel"):
        pa.Amortized(NUTS(model))
