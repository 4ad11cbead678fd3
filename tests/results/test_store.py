"""Runs that keep only their table, or write their draws to a store."""

from unittest import mock

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
import xarray as xr

import pyro_amortize as pa
from pyro_amortize.results.store import DrawStore, open_store

X = torch.linspace(-1.5, 1.5, 8)
Y = torch.linspace(-2, 2, 600)[:, None] * X + torch.randn(600, 8, generator=torch.Generator().manual_seed(0))
UNITS = {f"unit {index}": (X, y) for index, y in enumerate(Y)}
SD = float(0.25 + X @ X) ** -0.5
MEANS = (Y @ X * SD**2).numpy()


def streamed(guide, datasets=UNITS, errors="raise", store=None, **options):
    mcmc = pa.Amortized(guide, **{"num_samples": 100, "seed": 0} | options)
    mcmc.run_many(datasets, errors=errors, **({"store": store} if store else {"keep_draws": False}))
    return mcmc


@pytest.fixture(scope="module")
def stored(guide, tmp_path_factory):
    path = tmp_path_factory.mktemp("store") / "draws.zarr"
    return streamed(guide, store=path), path


def assert_exact(means):
    assert np.sqrt(np.mean((means - MEANS) ** 2)) < 0.15 * SD


def test_only_the_table_is_kept(guide):
    mcmc = streamed(guide, (dataset for dataset in UNITS.values()))
    table = mcmc.table()
    assert_exact(table["mean"].to_numpy())
    assert (table["upper"] - table["lower"]).mean() == pytest.approx(2 * 1.645 * SD, rel=0.05)
    with pytest.raises(ValueError, match="keep_draws=True"):
        mcmc.get_samples()
    with pytest.raises(ValueError, match="prob must be one of"):
        mcmc.table(0.7)


@pytest.mark.arviz
def test_xarray_opens_the_store_lazily(stored):
    mcmc, path = stored
    draws = xr.open_zarr(path, group="posterior")["slope"]
    assert draws.chunks and draws.dims == ("chain", "draw", "dataset")
    means = draws.mean(("chain", "draw")).values
    assert_exact(means)
    np.testing.assert_allclose(mcmc.table()["mean"], means, atol=1e-5)
    one = mcmc.to_arviz().sel(dataset="unit 599")
    assert one.checks["verdict"] == "pass" and float(one.posterior["slope"].mean()) == pytest.approx(
        means[-1]
    )


def test_a_killed_run_goes_on_to_the_same_draws(guide, stored, tmp_path, monkeypatch):
    append, sizes = DrawStore.append, []

    def dying(store, run, *rest):
        sizes.append(len(run))
        if len(sizes) == 2:  # after the arrays have grown, and before the window is listed
            with mock.patch("pyro_amortize.results.store.write_atomically", side_effect=ZeroDivisionError):
                append(store, run, *rest)
        append(store, run, *rest)

    monkeypatch.setattr(DrawStore, "append", dying)
    with pytest.raises(ZeroDivisionError):
        streamed(guide, store=tmp_path)
    resumed = streamed(guide, store=tmp_path)
    assert sizes == [250, 250, 250, 100]
    pd.testing.assert_frame_equal(resumed.table(), stored[0].table())
    xr.testing.assert_equal(*(xr.open_zarr(path, group="posterior") for path in (tmp_path, stored[1])))


def shifted(x, y=None):
    slope = pyro.sample("slope", dist.Normal(0.5, 2.0))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(slope * x, 1.0), obs=y)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"datasets": UNITS | {"unit 599": (X, Y[0])}}, "other data sets"),
        ({"datasets": list(UNITS.values())}, "other data sets"),
        ({"num_samples": 50}, "num_samples=100, not 50"),
        ({"model": shifted}, r"a model that differs at the sites \['slope'\]"),
    ],
)
def test_a_store_refuses_another_run(guide, stored, options, message):
    with pytest.raises(ValueError, match=message):
        streamed(guide, store=stored[1], **options)


def test_a_folder_of_other_files_is_left_alone(guide, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(ValueError, match="no store of draws"):
        streamed(guide, store=tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_a_window_of_bad_data_sets_is_stored_as_nan(guide, tmp_path):
    datasets = [(X, Y[0] * torch.nan)] * 250 + [(X, Y[0])]
    for _ in range(2):  # the second run reads it all back
        with pytest.warns(pa.PosteriorWarning, match="250 of 251 data sets were skipped"):
            table = streamed(guide, datasets, "skip", tmp_path).table()
        assert table["verdict"].tolist() == ["error"] * 250 + ["pass"]
    means = xr.open_zarr(tmp_path, group="posterior")["slope"].values.mean((0, 1))
    assert np.isnan(means[:250]).all() and means[250] == pytest.approx(MEANS[0], abs=0.5 * SD)


def test_later_and_larger_data_sets_widen_the_store(tmp_path):
    def model(y):
        with pyro.plate("groups", len(y)):
            pyro.sample("y", dist.Normal(pyro.sample("effect", dist.Normal(0.0, 1.0)), 1.0), obs=y)

    y = torch.tensor([1.0, -1.0, 2.0])
    pa.Amortized(model, 200, seed=0).run_many([(y[:2],)] * 250 + [(y,)], store=tmp_path)  # two windows
    effect = open_store(tmp_path).posterior["effect"][:, :, -2:]
    assert effect.dims == ("chain", "draw", "dataset", "groups")
    means = effect.mean(("chain", "draw")).values
    np.testing.assert_allclose(means, [[0.5, -0.5, np.nan], [0.5, -0.5, 1]], atol=0.3)
