"""An edit that few simulations show is noticed by guides, folders of simulations and checkpoints."""

import json
import types
import warnings

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch

import pyro_amortize as pa
from pyro_amortize.io.files import locked
from pyro_amortize.io.fingerprints import read_fingerprint
from pyro_amortize.program.fingerprint import Fingerprint
from pyro_amortize.program.program import Program
from tests.helpers import fitted, line, ran

X, Y = torch.linspace(100, 900, 6), torch.tensor([0.3, 1.9, 0.1, 0.8, 1.2, 0.5])


def timed(simulate):
    def model(x, y):
        rate = pyro.sample("rate", dist.LogNormal(0.0, 0.5))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", pa.Simulated(simulate, rate, x, batched=True), obs=y)

    return model


def in_a_dict(path):
    limits = {"deadline": 50.0}
    return timed(lambda rng, m, x: np.minimum(rng.exponential(m), limits["deadline"])), limits.__setitem__


def in_an_object(path):
    class Task:
        deadline = 50.0

        def trial(self, rng, m, x):
            return np.minimum(rng.exponential(m), self.deadline)

    return timed((task := Task()).trial), lambda name, value: setattr(task, name, value)


def in_a_module(path):
    module = types.ModuleType("settings")
    module.limits = np.array([0.0, 50.0])
    return timed(lambda rng, m, x: rng.exponential(m).clip(*module.limits)), lambda _, v: module.limits.put(
        1, v
    )


def in_an_attribute_of_the_function(path):
    def trial(rng, m, x):
        return np.minimum(rng.exponential(m), trial.deadline)

    trial.deadline = 50.0
    return timed(trial), lambda name, value: setattr(trial, name, value)


def in_a_file(path):
    path.write_text("50")
    model = timed(lambda rng, m, x: np.minimum(rng.exponential(m), float(path.read_text())))
    return model, lambda _, value: path.write_text(str(value))


def at_large_covariates(path):
    limits = {"deadline": 50.0}
    return timed(lambda rng, m, x: rng.exponential(m).clip(0, np.where(x > 500, limits["deadline"], 99))), (
        limits.__setitem__
    )


def through_a_delta(path):
    limits = {"deadline": 50.0}

    def model(x, y):
        times = pyro.sample("rate", dist.LogNormal(0.0, 0.5)) * -torch.rand(6).log()
        pyro.sample("y", dist.Delta(times.clamp_max(limits["deadline"]), event_dim=1), obs=y)

    return model, limits.__setitem__


def saved(fingerprint):
    return read_fingerprint(json.loads(json.dumps(fingerprint.to_dict())))


@pytest.mark.parametrize(
    "kind",
    [
        in_an_attribute_of_the_function,
        in_an_object,
        in_a_module,
        in_a_file,
        at_large_covariates,
        through_a_delta,
    ],
)
def test_a_deadline_that_few_simulations_reach_is_noticed_and_one_that_none_do_is_not(kind, tmp_path):
    model, edit = kind(tmp_path / "deadline")
    program = Program(model, pa.Arguments(X, Y))
    live = Fingerprint.of(program)
    for fingerprint, deadline, sites in ((live, 6.0, ["y"]), (saved(live), 60.0, [])):
        edit("deadline", deadline)
        assert fingerprint.changed_sites(program) == sites


def with_its_own_generator(now, entropy):
    def simulate(_, mu):
        return mu + now["shift"] + now["sd"] * next(entropy).normal(size=5)

    def model(y):
        pyro.sample("y", pa.Simulated(simulate, pyro.sample("mu", dist.Normal(0.0, 3.0))), obs=y)

    return model


@pytest.fixture
def entropy():
    """Generators that no seed of the package reaches."""
    return (np.random.default_rng(seed) for seed in range(10**6))


def test_a_simulator_with_its_own_generator_is_compared_by_its_distribution(entropy):
    now = {"shift": 0.0, "sd": 1.0}
    program = Program(with_its_own_generator(now, entropy), pa.Arguments(Y[:5]))
    fingerprint = saved(Fingerprint.of(program))
    for shift, sd, sites in ((1e-9, 1.0, []), (0.4, 1.0, ["y"]), (0.0, 1.4, ["y"])):
        now.update(shift=shift, sd=sd)
        assert fingerprint.changed_sites(program) == sites


def test_an_unchanged_simulator_is_hardly_run_though_it_counts_its_calls():
    calls, sd = [], 1.0

    def simulate(rng, mean, x):
        calls.append(1)
        return rng.normal(mean, sd)

    program = Program(timed(simulate), pa.Arguments(X, Y))
    fingerprint = saved(Fingerprint.of(program))
    calls.clear()
    assert fingerprint.changed_sites(program) == [] and len(calls) < 20


def test_a_loaded_guide_fails_after_an_edit_and_so_does_another_model(tmp_path):
    model, edit = in_a_dict(None)
    fitted(model, X, Y, steps=2, num_simulations=200).save(tmp_path / "guide")
    guide, (other, edit_other) = pa.load(tmp_path / "guide", model), in_a_dict(None)
    assert ran(guide, X, Y, num_samples=50).diagnostics()["verdict"] == "unchecked"
    edit_other("deadline", 6.0)
    with pytest.raises(pa.UnsupportedModelError, match="differs from the guide's model at the site 'y'"):
        ran(guide, X, Y, model=other)
    edit("deadline", 6.0)
    with warnings.catch_warnings(action="ignore"):
        assert "has changed" in ran(guide, X, Y, num_samples=50).diagnostics()["reason"]


@pytest.mark.parametrize("is_claimed", [True, False])
def test_simulations_are_added_only_by_their_own_simulator(tmp_path, entropy, is_claimed):
    def write(n, shift):
        pa.Simulator(with_its_own_generator({"shift": shift, "sd": 1.0}, entropy), (Y[:5],)).write(
            tmp_path, n, 0
        )

    write(128, 0.0)
    if not is_claimed:  # as the first release left them
        (tmp_path / "model.safetensors").unlink()
    with pytest.raises(ValueError, match="another model"):
        write(130, 1.0)
    write(130, 0.0)
    with locked(tmp_path), pytest.raises(ValueError, match="Another run is writing"):
        write(140, 0.0)


def test_a_stored_deterministic_site_counts_as_part_of_the_simulations(tmp_path):
    def write(n, factor):
        pa.Simulator(lambda x: pyro.deterministic("sum", factor * line(x).sum().abs()), (Y,)).write(
            tmp_path, n
        )

    write(100, 1.0)
    write(110, 1.0)
    with pytest.raises(ValueError, match=r"the sites \['sum'\]"):
        write(120, 1.1)


def design(centre):
    return lambda: pa.Arguments(centre + torch.randn(6), Y)


@pytest.mark.parametrize(
    "first, second, message",
    [
        ({"design": design(0.0)}, {"design": design(0.01)}, "another design="),
        ({"design": design(0.0)}, {}, "design='a function', not None"),
        (*({"focus": {"slope": dist.Normal(loc, 1.0)}} for loc in (0.0, 0.1)), "another focus="),
        (
            *({"simulations": {"slope": X[:1].repeat(30), "y": y.repeat(30, 1)}} for y in (Y, -Y)),
            "other values of simulations=",
        ),
    ],
)
def test_a_checkpoint_belongs_to_what_it_trains_on(tmp_path, first, second, message):
    options = {"num_simulations": 50, "checkpoint": tmp_path}
    guide, again = (fitted(line, Y, Y, steps=1, **options, **first) for _ in range(2))
    assert again.history[0].seconds == guide.history[0].seconds
    with pytest.raises(ValueError, match=message):
        fitted(line, Y, Y, steps=1, **options, **second)
