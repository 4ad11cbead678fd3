"""A change of the model is noticed, and running it changes nothing of the caller's."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch

import pyro_amortize as pa
from pyro_amortize.io.identity import require_owner
from pyro_amortize.program.fingerprint import Fingerprint
from pyro_amortize.program.program import Program
from pyro_amortize.program.reading import read
from pyro_amortize.randomness import seeded
from pyro_amortize.simulation.designs import Design
from tests.helpers import line, normal_mean

X = torch.linspace(0.1, 1, 6)
Y = 0.7 + torch.arange(6.0).sin()


@pytest.mark.parametrize(
    "change, sites",
    [
        ({}, []),
        ({"deterministic": True}, []),
        ({"centre": torch.tensor(0.1)}, ["slope"]),
        ({"kind": "tight"}, ["slope"]),
        ({"noise": 1.2}, ["y"]),
        ({"link": torch.abs}, ["y"]),
        ({"factor": True}, ["extra"]),
    ],
)
def test_a_change_of_the_model_is_noticed_and_other_data_are_none(change, sites):
    now = {"centre": torch.tensor(0.0), "link": torch.clone, "kind": None}

    def model(x, y, kind):
        slope = pyro.sample("slope", dist.Normal(now["centre"], 0.5 if kind == "tight" else 2.0))
        if "deterministic" in now:
            pyro.deterministic("twice", 2 * slope)
        pyro.sample("y", dist.Normal(slope * now["link"](x), pyro.param("noise", torch.tensor(1.0))), obs=y)
        if "factor" in now:
            pyro.factor("extra", 0 * slope)

    program = Program(model, pa.Arguments(X, Y, None))
    fingerprint = Fingerprint.of(program)
    now |= change
    if "noise" in change:
        pyro.get_param_store()["noise"] = torch.tensor(change["noise"])
    call = program.bind(pa.Arguments(torch.randn(9), torch.randn(9), now["kind"]))
    assert fingerprint.changed_sites(program, call) == sites


@pytest.mark.parametrize(
    "prior, cap", [(dist.Normal(100.0, 50.0), 150), (dist.Gamma(50.0, 0.1), 600), (dist.Normal(0.0, 5.0), -8)]
)
def test_a_change_in_a_tail_of_the_prior_is_noticed(prior, cap):
    shift = torch.zeros(())

    def model(y):
        mu = pyro.sample("mu", prior)
        pyro.sample("y", dist.Normal(mu + shift * (mu / cap > 1), 1.0), obs=y)

    program = Program(model, pa.Arguments(Y))
    fingerprint = Fingerprint.of(program)
    shift += 3
    assert fingerprint.changed_sites(program) == ["y"]


def noisy(rng):
    def model(y):
        centre = pyro.param("centre", torch.tensor(1.0), constraint=dist.constraints.positive)
        mu = pyro.sample("mu", dist.Normal(centre, 0.01))
        pyro.sample("y", dist.Delta(torch.tensor(rng.normal(mu.item(), 1.0, 6)).float()), obs=y)

    return model


def test_a_models_own_generator_is_no_change_and_no_input():
    program = Program(noisy(np.random.default_rng(0)), pa.Arguments(Y))
    assert Fingerprint.of(program).changed_sites(program) == [] and program.structure.covariates == []


def test_workers_get_fresh_noise_and_the_parameters_as_they_are_now():
    simulator = pa.Simulator(noisy(np.random.default_rng(0)), (Y,), n_jobs=2)
    pyro.get_param_store()["centre"] = torch.tensor(7.0)
    draws = simulator.sample(130, seed=np.int64(0))
    assert (draws["mu"] - 7).abs().max() < 0.1
    assert len((draws["y"] - draws["mu"][:, None]).round(decimals=2).unique(dim=0)) == 130


def test_a_store_belongs_to_its_model_and_covariates(tmp_path):
    pa.Simulator(line, (X, Y)).write(tmp_path, 10, seed=0)
    require_owner(tmp_path, Program(line, pa.Arguments(X.double(), -Y)))
    with pytest.raises(ValueError, match="other values of the argument 'x'"):
        pa.Simulator(line, (X.flip(0), Y)).write(tmp_path, 20)
    with pytest.raises(ValueError, match=r"another model: the sites \['y'\]"):
        require_owner(tmp_path, Program(lambda x, y: line(2 * x, y), pa.Arguments(X, Y)))


def test_a_store_without_data_serves_a_fit_with_them(tmp_path):
    pa.Simulator(line, (X,)).write(tmp_path, 10, seed=0)
    require_owner(tmp_path, Program(line, pa.Arguments(X, Y)))


def test_one_changed_byte_in_a_file_is_noticed(tmp_path):
    (chunk,) = pa.Simulator(line, (X, Y)).write(tmp_path, 10, seed=0).glob("chunk*")
    content = bytearray(chunk.read_bytes())
    content[-9] ^= 1
    chunk.write_bytes(content)
    with pytest.raises(ValueError, match="checksum"):
        pa.Simulator.read(tmp_path)


def test_threads_get_the_same_simulations_and_leave_pyro_as_it_was():
    simulator, from_numpy = pa.Simulator(normal_mean, (Y,)), torch.from_numpy
    with ThreadPoolExecutor(4) as pool:
        draws = list(pool.map(lambda _: simulator.sample(50, seed=1)["y"], range(40)))
    assert all(torch.equal(draws[0], other) for other in draws)
    assert torch.from_numpy is from_numpy and pyro.distributions.is_validation_enabled()
    with pyro.plate("rows", 100, subsample_size=5) as chosen:
        assert len(chosen) == 5


def test_an_outer_plate_does_not_reach_the_model():
    with pyro.plate("particles", 3, dim=-1):
        assert Program(normal_mean, pa.Arguments(Y)).example.layout.sites["y"].plates == ["rows"]


def test_a_seed_reaches_a_gpu_that_is_not_yet_started():
    with (
        mock.patch.multiple(torch.cuda, is_available=lambda: True, device_count=lambda: 1),
        mock.patch.object(torch.random, "fork_rng") as fork,
        mock.patch.object(torch.cuda, "manual_seed_all") as seed_all,
        seeded(5),
    ):
        seed_all.assert_called_once_with(5)
        assert list(fork.call_args.args[0]) == [0]


@pytest.mark.parametrize("dtype", ["float32", "float64", "int64"])
def test_from_numpy_is_torchs_own_and_its_data_sets_share_a_batch(dtype):
    seen = set()

    def model(y):
        seen.add(torch.from_numpy)
        normal_mean(torch.from_numpy(y).float())

    datasets = [(np.arange(5).astype(dtype) + shift,) for shift in range(3)]
    program = Program(model, pa.Arguments(*datasets[0]))
    ((_, data),) = read(program, datasets, many=True)
    assert program.evaluation.batches(data) and seen == {torch.from_numpy}
    assert data.observed["y"][:, 0].tolist() == [0, 1, 2]


def test_numpy_code_that_reads_a_stand_ins_memory_does_not_decide_a_posterior():
    def model(y):
        normal_mean(torch.from_numpy(y) + 3 * float(np.asarray(y).max() > 10))

    mcmc, y = pa.Amortized(model, seed=0), np.arange(5, dtype="float32")
    mcmc.run_many([(y,)] * 20 + [(y + 10,)] + [(y,)] * 20)
    assert mcmc.get_samples()["mu"][:, 20].mean() == pytest.approx((y + 13).sum() / 5.25, abs=0.1)


def test_too_many_rows_are_refused_after_two_runs():
    model = mock.Mock(wraps=normal_mean)
    with pytest.raises(pa.UnsupportedModelError, match="the limit"):
        Program(lambda y: model(y), pa.Arguments(Y), max_elements=5)
    assert model.call_count == 2


def test_covariates_count_towards_the_limit_on_sizes():
    program = Program(lambda x, y: line(x.sum(1), y), pa.Arguments(torch.randn(6, 300), Y))
    Design(program, (10, 1000), None)
    with pytest.raises(pa.UnsupportedModelError, match="covariates hold 30,000,000"):
        Design(program, (10, 100_000), None)
    with pytest.raises(pa.UnsupportedModelError, match="sites hold 1,000,001"):
        Design(program, (10, 10**6), None)


def test_private_names_of_torch_and_pyro_are_used_in_one_module():
    private = re.compile(
        r"\b(?:torch|pyro|dist)(?:\.\w+)*\._[a-z]\w*|from (?:torch|pyro)\b\S* import .*\b_\w+", re.I
    )
    paths = Path(pa.__file__).parent.rglob("*.py")
    assert {path.name for path in paths if private.search(path.read_text())} == {"internals.py"}
