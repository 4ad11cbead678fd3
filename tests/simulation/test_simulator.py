import subprocess
import sys
import time

import joblib
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats

import pyro_amortize as pa
from tests.helpers import assert_near, exact_slope, fitted, normal_mean


def test_unplated_observations_are_drawn_apart():
    def model(y):
        pyro.sample("y", dist.Normal(pyro.sample("mu", dist.Normal(3.0, 2.0)), 0.5), obs=y)

    draws = pa.Simulator(model, (torch.zeros(20, 1),)).sample(4000, seed=0)
    assert draws["y"].shape == (4000, 20, 1)
    assert_near(draws["mu"], 3, 2, 0.06, 0.05)
    assert draws["y"].var(1).mean() == pytest.approx(0.25, rel=0.03)


@pytest.mark.parametrize(
    "make",
    [
        lambda c: dist.Gamma(c, 2.0),
        lambda c: dist.Beta(c, 3.0),
        lambda c: dist.Dirichlet(c * torch.tensor([1.0, 2.0, 3.0])),
        lambda c: dist.Poisson(c),
        lambda c: dist.Binomial(10, 1 / c),
        lambda c: dist.Multinomial(9, torch.stack([c, c * 0 + 1, c * 0 + 3])),
        lambda c: dist.VonMises(c * 0, c),
        lambda c: dist.StudentT(5.0, c, 1.0),
        lambda c: dist.LKJCholesky(3, c),
        lambda c: dist.Categorical(torch.stack([c, c * 0 + 1, c * 0 + 3])),
    ],
)
def test_vmap_samples_each_row_from_its_own_distribution(make):
    def model():
        pyro.sample("x", make(2 + 6 * pyro.sample("switch", dist.Bernoulli(0.5))))

    batched = pa.Simulator(model, observed=["x"])
    draws = batched.sample(3000, seed=0)
    assert batched.batching == "vmap"
    for switch in (0, 1):
        found = draws["x"][draws["switch"] == switch]
        expected = make(torch.tensor(2.0 + 6 * switch)).sample((1500,))
        assert (
            stats.ks_2samp(found.reshape(len(found), -1)[:, -1], expected.reshape(1500, -1)[:, -1]).pvalue
            > 1e-3
        )


def numpy_noise(y):
    mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
    pyro.sample("y", dist.Delta(mu + np.random.randn()), obs=y)


def test_numpy_noise_is_not_shared_by_a_batch():
    looped = pa.Simulator(numpy_noise, (torch.zeros(()),))
    draws = looped.sample(300, seed=0)
    assert looped.batching == "loop"
    assert (draws["y"] - draws["mu"]).std() == pytest.approx(1, abs=0.15)


def by_site(y):
    rho = pyro.sample("rho", dist.Uniform(0.79, 0.81))
    for t in range(1, len(y)):
        pyro.sample(f"y_{t}", dist.Normal(rho * y[t - 1], 1.0), obs=y[t])


def vectorised(y):
    rho = pyro.sample("rho", dist.Uniform(0.79, 0.81))
    pyro.sample("y", dist.Normal(rho * y[:-1], 1.0).to_event(1), obs=y[1:])


def panel(y):
    rho, y = pyro.sample("rho", dist.Uniform(0.79, 0.81)), y.view(1, -1)
    pyro.sample("y", dist.Normal(rho * y[:, :-1], 1.0), obs=y[:, 1:])


@pytest.mark.parametrize("model", [by_site, vectorised, panel])
def test_an_autoregression_reads_its_own_simulated_past(model):
    y = torch.randn(8)
    before = y.clone()
    draws = pa.Simulator(model, (y,)).sample(4000, seed=0)
    earlier, later = (draws["y_6"], draws["y_7"]) if model is by_site else draws["y"].flatten(1)[:, -2:].T
    assert (earlier * later).mean() / earlier.square().mean() == pytest.approx(0.8, abs=0.04)
    assert torch.equal(y, before)


def test_a_long_autoregression_is_read_in_fewer_runs_than_one_simulation_takes():
    runs = []

    def model(y):
        runs.append(None)
        rho = pyro.sample("rho", dist.Uniform(-1.0, 1.0))
        pyro.sample("y", dist.Normal(rho * y[:-1], 1.0), obs=y[1:])

    assert pa.Simulator(model, (torch.randn(300),)).batching == "vmap" and len(runs) < 150


def test_invalid_simulations_are_dropped_and_reported():
    def model(y, least):
        rate = pyro.sample("rate", dist.Uniform(least, least + 4))
        pyro.sample("y", dist.Poisson(rate), obs=y)

    partly = pa.Simulator(model, (torch.ones(3), -1.0))
    with pytest.warns(UserWarning, match=r"Dropped 2\d.\d% .* 'y'"):
        draws = partly.sample(2000, seed=0)
    assert len(draws["rate"]) == 2000 and draws["rate"].min() >= 0
    assert partly.dropped == pytest.approx(0.25, abs=0.03)


def test_all_failing_raises():
    def model(y):
        pyro.sample("y", dist.Normal(pyro.sample("mu", dist.Normal(0.0, 1.0)) / 0, 1.0), obs=y)

    with pytest.raises(pa.UnsupportedModelError, match=r"All .* invalid: the site 'y'"):
        pa.Simulator(model, (torch.ones(3),)).sample(10)


def test_what_cannot_be_simulated_is_refused():
    def model(y):
        pyro.sample("y", dist.Normal(pyro.sample("mu", dist.Normal(y.mean(), 1.0)), 1.0), obs=y)

    with pytest.raises(pa.UnsupportedModelError, match="reads its data 'y'"):
        pa.Simulator(model, (torch.randn(5),))


def test_a_seed_gives_the_same_simulations_on_any_workers():
    from dask.distributed import Client, LocalCluster

    def sample(n_jobs):
        return pa.Simulator(numpy_noise, (torch.zeros(()),), n_jobs=n_jobs).sample(200, seed=5)["y"]

    state = torch.get_rng_state()
    alone = sample(1)
    assert len(alone.unique()) == 200
    assert torch.equal(alone, sample(2))
    cluster = LocalCluster(n_workers=1, threads_per_worker=2, host="127.0.0.1", dashboard_address=None)
    with cluster, Client(cluster), joblib.parallel_config(backend="dask"):
        assert torch.equal(alone, sample(-1))
    assert torch.equal(state, torch.get_rng_state())


def test_workers_get_the_params_and_dtype_and_return_exceptions():
    def model(y):
        mu = pyro.sample("mu", dist.Normal(pyro.param("centre", torch.tensor(0.0)), 0.01))
        if mu.item() > 100 and os_pid() != parent:
            raise KeyError("only in a worker")
        pyro.sample("y", dist.Normal(mu, 1.0), obs=y)

    from os import getpid as os_pid

    parent = os_pid()
    torch.set_default_dtype(torch.float64)
    try:
        pyro.param("centre", torch.tensor(7.0))
        draws = pa.Simulator(model, (torch.zeros(2),), n_jobs=2).sample(70, seed=0)
    finally:
        torch.set_default_dtype(torch.float32)
    assert draws["mu"].dtype == torch.float64 and (draws["mu"] - 7).abs().max() < 0.1
    pyro.get_param_store()["centre"] = torch.tensor(200.0)
    with pytest.raises(KeyError, match="only in a worker") as caught:
        pa.Simulator(model, (torch.zeros(2),), n_jobs=2).sample(70)
    assert "in model" in str(caught.value.__cause__)


def test_a_killed_store_resumes_with_nothing_lost_or_repeated(tmp_path):
    script = (
        "import sys, torch, pyro_amortize as pa; from tests.simulation.test_simulator import numpy_noise; "
        "pa.Simulator(numpy_noise, (torch.zeros(()),)).write(sys.argv[1], 6000, seed=3)"
    )
    with subprocess.Popen([sys.executable, "-c", script, tmp_path]) as process:
        while len(list(tmp_path.glob("chunk*"))) < 3 and process.poll() is None:
            time.sleep(0.01)
        process.kill()
    kept = {path: path.stat().st_mtime_ns for path in tmp_path.glob("chunk*")}
    assert 0 < len(pa.Simulator.read(tmp_path)["y"]) < 6000
    source = pa.Simulator(numpy_noise, (torch.zeros(()),))
    source.write(tmp_path, 6000)
    assert kept == {path: path.stat().st_mtime_ns for path in kept}
    assert torch.equal(pa.Simulator.read(tmp_path)["y"], source.sample(6000, seed=3)["y"])
    with pytest.raises(ValueError, match="already holds"):
        source.write(tmp_path, 6000, seed=4)


@pytest.mark.parametrize("streamed", [False, True])
def test_a_guide_trains_from_stored_simulations(tmp_path, streamed):
    y = torch.randn(2200 if streamed else 5) + 1  # more values than are held at once
    source = pa.Simulator(normal_mean, (y,))
    simulations = source.write(tmp_path, 4000, seed=0) if streamed else source.sample(4000, seed=0)
    guide = fitted(normal_mean, y, simulations=simulations, steps=60)
    assert "4,000 stored simulations" in guide.explain()
    assert_near(guide.posterior(y).sample(4000)["mu"], *exact_slope(1, y), 0.2, 0.15)
