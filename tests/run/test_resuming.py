"""A store serves only the call that it was written for, to one writer at a time, and only while whole."""

import math
import shutil
import threading
from pathlib import Path

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch

import pyro_amortize as pa
from pyro_amortize.results.columns import Column
from pyro_amortize.results.store import DrawStore
from tests.helpers import exact_slope, fitted, normal_mean

Y = 1 + torch.arange(9.0).sin()


def stored(model, datasets, path, **options):
    many = pa.Amortized(model, 200, seed=0, disable_progbar=True, **options)
    many.run_many(datasets, store=path)
    return many


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


class Site:
    def __init__(self, noise):
        self.noise = noise


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """A store of a model that reads from everywhere but its arguments' arrays."""
    folder = tmp_path_factory.mktemp("study")
    for unit in "ab":
        np.save(folder / unit, Y.numpy())
    first = {"offsets": {"a": 0.0, "b": 0.0}, "floor": 0.9, "penalty": 0.9, "unit": 2.0, "noise": 1.0}

    def run(**changes):
        now = first | changes

        def model(path, site):
            mu = pyro.sample("mu", dist.Normal(0.0, 2.0))
            pyro.deterministic("scaled", now["unit"] * mu)
            pyro.factor("low", -50.0 * (mu < now["penalty"] * (path.stem == "b")))
            y = torch.from_numpy(np.load(path))
            pyro.sample("y", dist.Normal(mu + now["offsets"][path.stem], site.noise), obs=y)

        datasets = {"a": (folder / "a.npy", Site(1.0)), "b": (folder / "b.npy", Site(now["noise"]))}
        return stored(
            model,
            datasets,
            folder / "store",
            tilt=lambda d: torch.where(d["mu"] > now["floor"], 0, -math.inf),
        )

    return run, folder, run().table()


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"noise": 1.01}, "the density of data set 'b'"),
        ({"offsets": {"a": 0.0, "b": 0.01}}, "the density of data set 'b'"),
        ({"penalty": 0.2}, "the density of data set 'b'"),  # the same at every stored draw
        ({"floor": 0.2}, "another tilt"),
        ({"unit": 2.1}, "other deterministic sites"),
    ],
)
def test_a_change_that_no_argument_shows_is_refused(study, changes, message):
    run, folder, _ = study
    before = contents(folder)
    with pytest.raises(ValueError, match=message):
        run(**changes)
    assert contents(folder) == before


def test_a_rewritten_file_is_refused_and_the_same_call_in_new_objects_is_served(study):
    run, folder, table = study
    np.save(folder / "b", Y.numpy() + 0.01 * (np.arange(9) == 4))
    with pytest.raises(ValueError, match="the data of data set 'b'"):
        run()
    np.save(folder / "b", Y.numpy())
    assert run().table().equals(table)


def test_ragged_data_with_summed_labels_and_unsaved_sites_are_known_again(tmp_path):
    def model(y, gap):
        mu, _ = pyro.sample("mu", dist.Normal(0.0, 2.0)), pyro.sample("w", dist.Dirichlet(torch.ones(3)))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(mu + gap * pyro.sample("k", dist.Bernoulli(0.2)), 1.0), obs=y)

    def run(gap):
        return stored(model, [(Y, 0.5), (Y[:5], gap)], tmp_path, save_params=["mu"]).table()

    assert run(0.5).equals(run(0.5))
    with pytest.raises(ValueError, match="the density of data set 1"):
        run(0.6)


def test_a_data_set_that_needed_float64_is_known_again_in_float64(tmp_path):
    def run(efficiency):
        def model(trials, hits):
            p = pyro.sample("p", dist.Beta(1.0, 1.0))
            pyro.sample("hits", dist.Binomial(trials, p * (efficiency if trials > 100 else 1)), obs=hits)

        return stored(model, [tuple(torch.tensor(pair)) for pair in ([9.0, 3], [3e8, 1e8])], tmp_path).table()

    table = run(1.0)
    assert table["sd"].iloc[1] == pytest.approx((2 / 9 / 3e8) ** 0.5, rel=0.2) and run(1.0).equals(table)
    with pytest.raises(ValueError, match="the density of data set 1"):
        run(0.9999)  # one sd, and far less than float32 rounds the density by


def test_a_store_with_no_density_knows_its_data_and_its_simulator(tmp_path):
    cap = {"a": 9.0, "b": 9.0}

    def model(unit, y):
        def trial(rng, mu):
            return np.minimum(rng.normal(mu), cap[unit])

        mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", pa.Simulated(trial, mu, batched=True), obs=y)

    guide, y = fitted(model, "a", Y, steps=2, num_simulations=200), torch.randn(9)
    table = stored(guide, [("a", y), ("b", y)], tmp_path).table()
    assert stored(guide, [("a", y), ("b", y.clone())], tmp_path).table().equals(table)
    with pytest.raises(ValueError, match="the data of data set 1"):
        stored(guide, [("a", y), ("b", y + 0.01)], tmp_path)
    cap["b"] = 2.0
    with pytest.raises(ValueError, match=r"differs at the sites \['y'\]"):
        stored(guide, [("a", y), ("b", y)], tmp_path)


def test_sites_keep_names_that_no_file_could_have(tmp_path):
    names = [r"\mu", "%5Cmu", r"$\sigma_{a\b}$", "..", "zarr.json", "c", "dataset", "x" * 300, "a/b"]

    def model(y):
        for index, name in enumerate(names):
            pyro.sample(
                f"y{index}", dist.Normal(pyro.sample(name, dist.Normal(10.0 * index, 0.1)), 99), obs=y
            )

    for _ in range(2):
        many = stored(model, [(Y[0],)], tmp_path)
    posterior = many.to_arviz().posterior
    shown = [{"dataset": "dataset_", "a/b": "a.b"}.get(name, name) for name in names]
    assert [round(float(posterior[name].mean())) for name in shown] == list(range(0, 90, 10))
    assert list(many.table().loc[0].index) == names


def test_one_run_writes_at_a_time_and_never_reads_anothers_draws(tmp_path):
    errors = []

    def second():
        try:
            stored(normal_mean, [(-Y,)], tmp_path / "store")
        except ValueError as error:
            errors.append(str(error))

    def datasets():
        (thread := threading.Thread(target=second)).start()
        thread.join()
        yield (Y,)

    first = stored(normal_mean, datasets(), tmp_path / "store")
    assert "Another run is writing" in errors[0]
    longer = stored(normal_mean, [(Y,), (-Y,)], tmp_path / "store")
    assert [many.to_arviz().posterior.sizes["dataset"] for many in (first, longer)] == [1, 2]
    shutil.rmtree(tmp_path / "store")
    second()
    with pytest.raises(ValueError, match="no longer holds this run's draws"):
        first.to_arviz()


def test_an_unfinished_first_window_leaves_nothing_behind(tmp_path, monkeypatch):
    def other(y):
        pyro.sample("y", dist.Normal(pyro.sample("ghost", dist.Normal(0.0, 1.0)), 1.0), obs=y)

    commit = DrawStore._commit
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(DrawStore, "_commit", lambda store: 1 / 0 if store.windows else commit(store))
        stored(other, [(Y,)], tmp_path)
    assert (tmp_path / "posterior" / "ghost").exists()
    many = stored(normal_mean, [(Y,)], tmp_path)
    assert list(many.to_arviz().posterior) == ["mu"]
    assert many.table()["mean"].item() == pytest.approx(float(exact_slope(1, Y)[0]), abs=0.1)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    path = tmp_path_factory.mktemp("whole")
    return stored(normal_mean, [(Y,)], path), path


@pytest.mark.parametrize(
    "file, damage",
    [
        ("posterior/mu/c/0/0/0", Path.unlink),
        ("posterior/mu/c/0/0/0", lambda file: file.write_bytes(b"cut")),
        ("posterior/mu/zarr.json", Path.unlink),
        ("sample_stats/diverging/c/0/0/0", Path.unlink),
        ("statistics/mu/c/0/0", Path.unlink),
    ],
)
def test_a_lost_file_is_named(whole, file, damage):
    many, path = whole
    content = (path / file).read_bytes()
    damage(path / file)
    for use in (many.to_arviz, lambda: stored(normal_mean, [(Y,)], path)):
        with pytest.raises(ValueError, match=f"damaged draws.*{file[:12]}"):
            use()
    (path / file).write_bytes(content)


def test_an_array_widens_to_float64_and_to_more_columns_with_every_chunk_in_place(tmp_path):
    first, later = np.ones((2, 1), np.float32), np.full((1, 3), 1e-60)
    column = Column.create(tmp_path / "a", first, ["dataset", "group"], {"site": "a"})
    column.write(first, slice(0, 2), {"group": 1})
    column.write(later, slice(2, 3), {"group": 3})
    again = Column(tmp_path / "a")
    np.testing.assert_equal(again.read(slice(None)), [[1, np.nan, np.nan]] * 2 + [[1e-60] * 3])
    assert again.lost_chunk((3, 3)) is None and [path.name for path in tmp_path.iterdir()] == ["a"]
