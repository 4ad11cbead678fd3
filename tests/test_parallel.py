import pickle
import subprocess
import sys

import pytest
import torch

import pyro_amortize as pa
from pyro_amortize.program.program import Program
from pyro_amortize.program.reading import read
from tests.helpers import assert_near, exact_slope, fitted, line, normal_mean, ran

X = torch.linspace(-1.3, 1.7, 10)
Y = 0.8 * X + torch.arange(10.0).sin()

TRAIN = """
import sys, torch
from tests.test_parallel import X, Y, fitted, line
torch.distributed.init_process_group("gloo")
fitted(line, X, Y, steps=250, seed=None).save(f"{sys.argv[1]}/{torch.distributed.get_rank()}")
torch.distributed.destroy_process_group()
"""


def test_two_processes_under_torchrun_train_one_guide(tmp_path):
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    subprocess.run(
        [sys.executable, *launch, "--no-python", sys.executable, "-c", TRAIN, tmp_path], check=True
    )
    first, second = (
        pa.load(tmp_path / name, line).posterior(X, Y).sample(4000, seed=0)["slope"] for name in "01"
    )
    assert torch.equal(first, second)
    assert_near(first, *exact_slope(X, Y), 0.25, 0.15)


def test_run_many_gives_the_same_draws_on_any_workers():
    guide, draws = fitted(normal_mean, Y), []
    for n_jobs in (1, 2):
        # With a tilt, each length is a chunk of its own.
        mcmc = pa.Amortized(guide, 100, seed=0, n_jobs=n_jobs, tilt=lambda values: -0.1 * values["mu"])
        mcmc.run_many([(Y[: len(Y) - shift % 3] + shift,) for shift in range(5)])
        draws.append(mcmc.get_samples()["mu"])
    assert torch.equal(*draws)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_model_with_constants_of_its_own_runs_on_a_gpu(tmp_path):
    def model(x, y):
        line(x * torch.tensor([1.0]), y)

    guide = fitted(model, X, Y, guide={"device": "cuda"})
    draws = ran(guide, X, Y).get_samples()["slope"]
    assert draws.is_cuda
    assert_near(draws.cpu(), *exact_slope(X, Y))
    guide.save(tmp_path / "guide")
    assert_near(ran(pa.load(tmp_path / "guide", model), X, Y).get_samples()["slope"], *exact_slope(X, Y))


def test_a_device_with_no_float64_is_refused():
    with pytest.raises(ValueError, match="no float64"):
        pa.FlowGuide(print, device="mps")


def test_a_worker_gets_the_calls_of_its_own_rows_as_they_were():
    x, ys = torch.randn(2000), torch.randn(30, 2000)
    ((_, data),) = read(Program(line, pa.Arguments(x, ys[0])), [(x, y) for y in ys], many=True)
    sent = pickle.loads(pickle.dumps(data[10:20]))
    assert len(sent.calls) == 10 and len(pickle.dumps(sent.calls)) < 12 * x.nbytes  # x goes once
    call = sent.own_call(3)
    assert call.key == data.own_call(13).key
    assert torch.equal(call.values["x"], x) and torch.equal(call.values["y"], ys[13])
