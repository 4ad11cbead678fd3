"""What is computed is what the model's Python computes, with the parameters in Pyro's store."""

import contextlib
import random
import warnings

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import Predictive
from pyro.nn import PyroModule
from torch import nn, tensor

import pyro_amortize as pa
from pyro_amortize.density.joint import JointDensity
from pyro_amortize.density.padding import read_padded
from pyro_amortize.program.program import Program
from pyro_amortize.program.reading import read
from tests.helpers import assert_near, exact_slope, normal_mean, ran

Y = 2 + torch.arange(6.0).sin()


def mu():
    return pyro.sample("mu", dist.Normal(0.0, 2.0))


def observe(mean, y, name="y"):
    pyro.sample(name, dist.Normal(mean, 1.0), obs=y)


def log_densities(model, *args):
    """At three values of `mu`, less the first."""
    program = Program(model, pa.Arguments(*args))
    ((_, data),) = read(program, [args], many=False)
    log_p = program.log_joint(data, tensor([[[0.0], [1], [3]]]))[0]
    return (log_p - log_p[0]).tolist()


@pytest.mark.parametrize(
    "compute, is_batched",
    [
        (lambda n, t: (n > 2) + (t > 1.7e9 + 2) + (n % 2 == 0), True),
        (lambda n, t: t - 1.7e9 + -n // 2 + n / 3, True),
        (lambda n, t: (torch.tensor(t, dtype=torch.float64) - 1.7e9).float() * abs(1 - n) ** 2, True),
        (lambda n, t: n if isinstance(t, float) and not torch.is_tensor(n) else 0, True),
        (lambda n, t: {3: 1.0}.get(n, 0.0) + (t > 0), False),
        (lambda n, t: 2.0 ** int(str(n)) * (t > 0), False),
    ],
)
@pytest.mark.parametrize("kinds", [(int, float), (np.int64, np.float64)])
def test_scalar_arguments_keep_their_own_arithmetic_in_a_batch(compute, is_batched, kinds):
    def model(n, t, y):
        observe(mu() + compute(n, t), y)

    sets = [(kinds[0](n), kinds[1](1.7e9 + 1.25 * n), Y) for n in range(5)]
    program = Program(model, pa.Arguments(*sets[0]))
    batches = read_padded(program, sets, many=True)
    assert (len(batches) == 1) == is_batched
    for positions, data in batches:
        traces = (
            poutine.trace(poutine.condition(model, {"mu": tensor(1.0)})).get_trace(*sets[i])
            for i in positions
        )
        expected, density = [float(trace.log_prob_sum()) for trace in traces], JointDensity(program, data)
        for _ in range(2):  # the second time it is traced
            assert density(torch.ones(len(data), 1, 1))[:, 0].tolist() == pytest.approx(expected, rel=1e-5)
            density.expect(100, 5, gradient=False)


def test_a_batch_that_goes_wrong_for_one_rare_value_is_put_right():
    def model(level, y):
        observe(mu() + (type(level) is int and level == 99), y)

    mcmc = pa.Amortized(model, seed=0)
    mcmc.run_many([(99 if row == 7 else row, Y) for row in range(20)])
    assert_near(mcmc.get_samples()["mu"][:, 7], *exact_slope(1, Y - 1))


def hidden_from_vmap(mean):
    with contextlib.suppress(Exception):
        return mean - 1 if mean > 20 else mean
    return mean


def two_flags(mean):
    above, below = bool(mean > 20), bool(mean.abs() > 25)
    return mean - 1 if above and below else mean


def caught_by_the_caller(mean):
    def check():
        assert mean < 20

    try:
        check()
    except AssertionError:
        return mean - 1
    return mean


@pytest.mark.parametrize("bend", [hidden_from_vmap, two_flags, caught_by_the_caller])
def test_a_condition_that_steers_is_followed_however_it_looks(bend):
    program = Program(lambda y: observe(bend(mu()), y), pa.Arguments(Y))
    expected = dist.Normal(29.0, 1.0).log_prob(Y).sum() + dist.Normal(0.0, 2.0).log_prob(tensor(30.0))
    assert program.log_joint(program.example, torch.full((1, 1, 1), 30.0)).item() == pytest.approx(
        expected.item()
    )


def test_a_check_needs_no_source_and_finding_it_leaves_no_trace(tmp_path, capsys):
    names = {"mu": mu, "observe": observe, "dump": tmp_path / "dump"}
    head = "def model(y):\n    mean = mu()\n    observe(mean, y)\n    if mean > 20:\n        print('large')\n"
    exec(head + "        raise ValueError(f'{mean.item()}')", names)
    assert Program(names["model"], pa.Arguments(Y)).evaluation.method == "vmap"
    exec(head + "        dump.write_text('large')", names)
    assert Program(names["model"], pa.Arguments(Y)).evaluation.method == "loop"
    assert not names["dump"].exists() and not capsys.readouterr().out


@pytest.mark.parametrize(
    "uniform", [random.random, np.random.default_rng(0).random, lambda: dist.Uniform(0, 1).sample()]
)
def test_a_rare_coin_is_noise_and_every_simulation_flips_its_own(uniform):
    def model(y):
        observe(mu() + (100 if uniform() < 0.05 else 0), y)

    assert "noise" in Program(model, pa.Arguments(Y)).structure.no_density
    assert 0.02 < (pa.Simulator(model, (Y,)).sample(300, seed=0)["y"][:, 0] > 50).float().mean() < 0.1


def test_a_simulator_that_crashes_on_one_branch_shows_its_error():
    def simulate(rng, mean):
        return rng.normal(mean, 1, 6) + np.zeros(6 if mean < 2 else 5)

    with pytest.warns(UserWarning) as said:
        pa.Simulator(lambda y: pyro.sample("y", pa.Simulated(simulate, mu()), obs=y), (Y,)).sample(50, seed=0)
    assert (
        sum("could not be broadcast" in str(warning.message) for warning in said) == 2
    )  # and as why they were dropped


def test_noise_that_no_density_reads_is_harmless():
    def model(y):
        normal_mean(y)
        pyro.deterministic("noise", torch.randn(()))

    assert not Program(model, pa.Arguments(Y)).structure.no_density


def shifts_a_latent(y):
    mean = mu()
    observe(mean, y[:3], "first")
    mean += 1
    observe(mean, y[3:] + 1)


def shifts_its_data(y):
    y += 1
    observe(mu() + 1, y)


def takes_residuals(y):
    y -= mu()
    observe(0.0, y)


def batch_from_the_plate(y, rows):
    mean = mu()
    with pyro.plate("rows", len(y), subsample=rows) as chosen:
        observe(mean, y[chosen])


def batch_taken_first(y, rows):
    mean, chosen = mu(), y[rows]
    with pyro.plate("rows", len(y), subsample=rows):
        observe(mean, chosen)


def batch_drawn_inside(y):
    mean, rows = mu(), torch.randperm(len(y))[:2]
    with pyro.plate("rows", len(y), subsample=rows):
        observe(mean, y[rows])


@pytest.mark.parametrize(
    "model, args",
    [
        *((model, (Y.clone(),)) for model in (shifts_a_latent, shifts_its_data, takes_residuals)),
        (batch_from_the_plate, (Y, tensor([0, 1]))),
        (batch_taken_first, (Y, [0, 1])),
        (batch_drawn_inside, (Y,)),
        (lambda a, y: observe(a @ mu()[None], y), (torch.ones(6, 1).to_sparse(), Y)),
        (lambda z: observe(mu(), torch.view_as_real(z)), (torch.complex(Y[:3], Y[3:]),)),
    ],
)
def test_writes_minibatches_and_unusual_tensors_give_the_density_of_all_the_data(model, args):
    assert log_densities(model, *args) == pytest.approx(log_densities(normal_mean, Y), abs=1e-4)
    assert args[0].shape != Y.shape or torch.equal(args[0], Y)


def test_a_minibatch_with_no_other_rows_is_refused():
    def model(y):
        with pyro.plate("rows", 100, subsample=torch.arange(6)):
            observe(mu(), y)

    with pytest.raises(pa.UnsupportedModelError, match=r"6 of the 100 rows.*Pass all the data"):
        ran(model, Y)


@pytest.mark.parametrize("prior", [dist.Gamma(2.0, 2.0), dist.Dirichlet(torch.ones(2))])
def test_a_latent_may_be_empty_in_some_data_sets(prior):
    def model(count, y):
        observe(mu() + 0 * pyro.sample("extra", prior.expand([count]).to_event(1)).sum(), y)

    mcmc = pa.Amortized(model, seed=0)
    mcmc.run_many([(0, Y), (1, Y)])
    assert_near(mcmc.to_arviz().posterior["mu"].values[0], *exact_slope(1, Y))


def warned_names(model):
    with warnings.catch_warnings(record=True, action="always") as said:
        mcmc = ran(model, Y)
        mcmc.run(Y)
    return [str(warning.message).split(", so")[0].split("'")[1::2] for warning in said]


def test_parameters_live_in_pyros_store():
    def model(y):
        observe(mu() + pyro.deterministic("used", pyro.param("shift", y.mean() + torch.randn(()))), y)

    store = pyro.get_param_store()
    with pytest.warns(UserWarning, match="'shift'"):
        mcmc = ran(model, Y)
    for y in (Y, Y + 50):
        used = Predictive(model, mcmc.get_samples(), return_sites=["used"])(y)["used"]
        assert (used == store["shift"]).all() and abs(store["shift"] - y.mean()) < 4
        assert_near(mcmc.get_samples()["mu"], *exact_slope(1, y - store["shift"].detach()))
        pyro.clear_param_store()
        mcmc.run(y + 50)


def test_a_param_is_warned_of_once_unless_it_was_set_or_fitted():
    def model(y):
        fixed, drawn = pyro.param("fixed", tensor(0.0)), pyro.param("drawn", lambda: torch.randn(()))
        observe(mu() + fixed + drawn, y)

    model(Y)
    assert warned_names(model) == [["fixed", "drawn"]]
    pyro.get_param_store()["fixed"] = tensor(3.0)
    pyro.param("drawn").sum().backward()
    torch.optim.SGD([pyro.param("drawn").unconstrained()], 0.1).step()
    assert warned_names(model) == []


class Shifted(PyroModule):
    def __init__(self):
        super().__init__()
        self.shift = nn.Parameter(torch.zeros(()))

    def forward(self, y):
        observe(mu() + self.shift, y)


def test_a_modules_parameter_is_warned_of_unless_it_was_loaded_or_frozen():
    net, bare = nn.Linear(1, 1), nn.Parameter(torch.zeros(()))

    def model(y):
        observe(net(mu()[None]) + bare, y)

    assert warned_names(model) == [["net.weight", "net.bias", "bare"]]
    net.load_state_dict(nn.Linear(1, 1).state_dict())
    bare.requires_grad_(False)
    assert warned_names(model) == []
    assert warned_names(Shifted()) == [["shift"]]
