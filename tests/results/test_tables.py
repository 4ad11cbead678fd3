"""Labelled data sets in, and tables, warnings and plots out."""

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats

import pyro_amortize as pa
from pyro_amortize.results.verdicts import describe_failure
from pyro_amortize.run.amortized import last_run
from tests.helpers import assert_near, exact_slope, line, ran

SLOPES, SIZES = {"ann": -2.0, "bo": 0.5, "cy": 2.0, "di": 1.0}, {"ann": 8, "bo": 5, "cy": 8, "di": 1}


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"unit": [unit for unit, size in SIZES.items() for _ in range(size)]})
    frame["x"] = rng.uniform(-1.5, 1.5, len(frame))
    frame["y"] = frame["unit"].map(SLOPES) * frame["x"] + rng.normal(size=len(frame))
    return frame.sample(frac=1, random_state=0)


@pytest.fixture(scope="module")
def units(frame):
    return pa.split(frame, by="unit", x="x", y="y")


def ran_many(guide, datasets, num_samples=2000, **options):
    mcmc = pa.Amortized(guide, num_samples, seed=0)
    mcmc.run_many(datasets, **options)
    return mcmc


@pytest.fixture(scope="module")
def many(guide, units):
    return ran_many(guide, units)


def spoilt(units, label="ann"):
    x, y = units[label].kwargs.values()
    return units | {label: (x, y * torch.nan)}


def test_the_table_holds_each_unit_s_exact_posterior(many, units):
    table = many.table(0.8)
    assert table.index.tolist() == [(unit, "slope") for unit in SLOPES]
    assert table.index.names == ["dataset", "parameter"]
    assert list(table) == ["mean", "sd", "lower", "upper", "ess", "mcse", "verdict", "outlier_p"]
    assert (table["verdict"] == "pass").all()
    for unit, arguments in units.items():
        mean, sd = map(float, exact_slope(**arguments.kwargs))
        expected = [mean, sd, *stats.norm(mean, sd).interval(0.8)]
        assert table.loc[unit, "slope"].iloc[:4].tolist() == pytest.approx(expected, abs=0.15 * sd)


def test_the_mode_of_each_unit_is_exact(many, units):
    exact = torch.stack([exact_slope(**arguments.kwargs)[0] for arguments in units.values()])
    torch.testing.assert_close(many.mode()["slope"].double(), exact, atol=3e-3, rtol=0)


@pytest.mark.arviz
def test_one_unit_is_unpadded_and_has_its_exact_loo(many, units):
    assert many.to_arviz().posterior["dataset"].values.tolist() == list(SLOPES)
    one, (x, y) = many["bo"], units["bo"].kwargs.values()
    assert_near(one.get_samples()["slope"], *exact_slope(x, y))
    assert one.table().index.tolist() == ["slope"] and one.diagnostics()["verdict"] == "pass"
    exact = []
    for row in range(len(x)):
        mean, sd = exact_slope(*(values[torch.arange(len(x)) != row] for values in (x, y)))
        exact.append(stats.norm.logpdf(y[row], mean * x[row], (1 + (sd * x[row]) ** 2).sqrt()))
    loo = az.loo(one.to_arviz(), pointwise=True)
    np.testing.assert_allclose(loo.elpd_i if hasattr(loo, "elpd_i") else loo.loo_i, exact, atol=0.1)
    with pytest.raises(KeyError, match="'ann', 'bo'"):
        many["zed"]


def test_a_groupby_gives_each_unit_s_frame(frame, units):
    def model(rows):
        slope = pyro.sample("slope", dist.Normal(0.0, 2.0))
        x, y = (torch.tensor(rows[name].to_numpy()) for name in "xy")
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(slope * x, 1.0), obs=y)

    frame = frame[frame["unit"].isin(["ann", "bo", "cy"])].assign(wave=1)
    mcmc = ran_many(model, frame.groupby(["unit", "wave"]))
    assert_near(mcmc["cy", 1].get_samples()["slope"], *exact_slope(**units["cy"].kwargs))
    assert mcmc.to_arviz().posterior["dataset"].values.tolist() == ["ann, 1", "bo, 1", "cy, 1"]
    with pytest.raises(pa.DataError, match=r"pa\.split"):
        mcmc.run_many(frame)


def test_a_bad_unit_is_named_or_skipped(guide, units, capsys):
    with pytest.raises(pa.DataError, match=r"Data set 'ann': .*site 'y'"):
        ran_many(guide, spoilt(units))
    with pytest.warns(pa.PosteriorWarning, match=r"1 of 4 data sets were skipped: 'ann'(.|\n)*site 'y'"):
        mcmc = ran_many(guide, spoilt(units), errors="skip")
    draws, table = mcmc.get_samples()["slope"], mcmc.table()
    assert draws[:, 0].isnan().all() and mcmc.mode()["slope"][0].isnan()
    assert_near(draws[:, 2], *exact_slope(**units["cy"].kwargs))
    assert table["verdict"].tolist() == ["error", "pass", "pass", "pass"]
    assert table["mean"].isna().tolist() == [True, False, False, False]
    assert mcmc.to_arviz(log_likelihood=True).checks["verdict"].sel(dataset="ann") == "error"
    mcmc.summary()
    assert "Skipped for bad data: 'ann'." in capsys.readouterr().out
    with pytest.raises(pa.DataError, match="'ann' was skipped"):
        mcmc["ann"]
    with pytest.raises(pa.DataError, match="None of 1 data sets"):
        ran_many(guide, [spoilt(units)["ann"]], errors="skip")


def test_failed_and_atypical_units_are_named_and_coloured(guide, units, capsys):
    x = units["ann"].kwargs["x"]
    mcmc = ran_many(guide, units | {"far": (x, 40 * x)}, 200)
    checks = last_run(mcmc).checks
    checks["verdict"][1], checks["reason"][1] = "fail", "R-hat is 1.3 at 'slope'."
    warning = describe_failure(last_run(mcmc))
    assert "1 of 5 data sets failed their checks: 'bo'" in warning and "'bo': R-hat is 1.3" in warning
    mcmc.summary()
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) < 12 and "Failed: 'bo'." in lines
    assert any(line.startswith("Atypical") and "'far'" in line for line in lines)

    (ax,) = pa.diagnostics.plot_forest(mcmc)
    order = mcmc.table()["mean"].sort_values(ascending=False)
    assert [label.get_text() for label in ax.get_yticklabels()] == [unit for unit, _ in order.index]
    points = {line.get_label(): line.get_xdata().tolist() for line in ax.lines}
    assert points["failed"] == [order["bo", "slope"]] and order["far", "slope"] in points["atypical"]
    plt.close("all")


def test_results_keep_their_own_copy_of_the_data(guide, units):
    x, y = units["ann"].kwargs.values()
    buffer = y.clone()
    mcmc = ran(guide, x, buffer)
    buffer += 10
    np.testing.assert_array_equal(mcmc.to_arviz().observed_data["y"], y)
    mcmc.run_many((x, buffer.copy_(sign * y)) for sign in (1, -1))
    assert_near(mcmc[0].get_samples()["slope"], *exact_slope(x, y))
    assert_near(mcmc[-1].get_samples()["slope"], *exact_slope(x, -y))


def test_a_plain_model_is_summarised_and_diagnosed_with_no_guide(units, capsys):
    x, y = units["ann"].kwargs.values()
    with pytest.warns(pa.PosteriorWarning, match=r"failed their checks: 'huge'.*\n  'huge': .*(float|Float)"):
        mcmc = ran_many(line, {"ann": (x, y), "huge": (x, 1e30 * y)}, 100)
    mcmc.summary()
    assert "Amortized: 0%" in capsys.readouterr().out
    with pytest.raises(ValueError, match=r"pa\.FlowGuide\(model\)"):
        pa.diagnostics.mmd_test(mcmc)
    with pytest.raises(ValueError, match="No guide has been trained"):
        pa.diagnostics.plot_training(mcmc.guide)
    assert pa.diagnostics.calibrate(mcmc, num_datasets=50, seed=0).passed
