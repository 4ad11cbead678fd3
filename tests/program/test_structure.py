from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyro import poutine
from pyro.distributions import constraints

import pyro_amortize as pa
from pyro_amortize.program import reading, supports
from pyro_amortize.program.program import Program
from tests.helpers import line


def read(model, *args, **kwargs):
    return Program(model, pa.Arguments(*args, **kwargs))


def with_mean(mean):
    def model(y):
        level = pyro.sample("level", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(mean(level, len(y)), 1.0), obs=y)

    return model


@pytest.mark.parametrize("y", [torch.linspace(-1, 1, 8), torch.zeros(8)], ids=["distinct", "ties"])
@pytest.mark.parametrize(
    "mean, exchangeable",
    [
        (lambda level, n: level, True),
        (lambda level, n: level * torch.arange(n), False),
        (lambda level, n: level * (torch.arange(n) == n - 1), False),
    ],
)
def test_exchangeability_is_measured_not_taken_from_the_plate(mean, exchangeable, y):
    (axis,) = read(with_mean(mean), y).structure.axes
    assert (axis.name, axis.exchangeable) == ("rows", exchangeable)


def test_roles_are_found_in_any_container():
    def from_frame(frame, unused, scale=1.0):
        line(scale * torch.tensor(frame.x.to_numpy()), torch.tensor(frame.y.to_numpy()))

    frame = pd.DataFrame({"x": np.linspace(-1, 1, 5), "y": np.cos(np.arange(5)), "note": list("abcde")})
    structure = read(from_frame, frame, torch.ones(3)).structure
    assert structure.covariates == ["frame['x']", "scale"]
    assert structure.data == ["frame['y']"]
    assert structure.axes[0].exchangeable


def test_coefficients_as_many_as_the_rows_are_not_taken_for_rows():
    def model(design, y):
        weights = pyro.sample("weights", dist.Normal(torch.arange(3.0), 1.0).to_event(1))
        pyro.sample("y", dist.Normal(design @ weights, 1.0), obs=y)

    (axis,) = read(model, torch.randn(3, 3), torch.randn(3)).structure.axes
    assert axis.exchangeable and axis.sites == {"y": 0} and axis.arguments["design"] == 0


@pytest.mark.parametrize("coupled", [False, True])
def test_groups_must_be_independent_given_the_rest(coupled):
    def model(y):
        spread = pyro.sample("spread", dist.LogNormal(0.0, 0.3))
        with pyro.plate("groups", len(y)):
            effect = pyro.sample("effect", dist.Normal(0.0, spread))
            pyro.sample("y", dist.Normal(effect - coupled * effect.mean(), 1.0), obs=y)

    assert read(model, torch.randn(6)).structure.group_axis == (None if coupled else "groups")


def test_two_samples_of_one_length_are_two_axes():
    def model(data):
        level = pyro.sample("level", dist.Normal(0.0, 1.0))
        pyro.sample("control", dist.Normal(level, 1.0), obs=data.control)
        pyro.sample("treated", dist.Normal(level * data.dose, 1.0), obs=data.treated)

    data = SimpleNamespace(control=torch.randn(5), treated=torch.randn(5), dose=torch.rand(5))
    axes = read(model, data).structure.axes
    assert [set(axis.arguments) for axis in axes] == [
        {"data['control']"},
        {"data['treated']", "data['dose']"},
    ]


def checked_scale(y):
    scale = pyro.sample("scale", dist.LogNormal(0.0, 1.0))
    pyro.sample("y", dist.Normal(0.0, scale if (scale > 0).all() else 1.0), obs=y)


def checked_sum(y):
    scales = pyro.sample("scales", dist.LogNormal(torch.zeros(2), 1.0).to_event(1))
    pyro.sample("y", dist.Normal(0.0, scales.sum() if (scales > 0).all() else 1.0), obs=y)


def centred(y):
    with pyro.plate("rows", len(y)):
        shift = pyro.sample("shift", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(shift.cumsum(0) - shift.mean(), 1.0), obs=y)


def filled_in_place(y):
    decay, path = pyro.sample("decay", dist.Beta(2.0, 2.0)), torch.ones(len(y))
    for step in range(1, len(y)):
        path[step] = decay * path[step - 1]
    pyro.sample("y", dist.Normal(path, 1.0), obs=y)


@pytest.mark.parametrize(
    "model, method",
    [(centred, "vmap"), (filled_in_place, "vmap"), (checked_scale, "plate"), (checked_sum, "loop")],
)
def test_each_way_of_batching_gives_the_plain_log_joint(model, method):
    y = torch.randn(4)
    program = read(model, y)
    assert program.evaluation.method == program.simulation.method == method
    z = 0.5 * torch.randn(1, 5, program.example.layout.size)
    values, log_jacobians = program.constrain(program.example, z)
    found = program.log_joint(program.example, z) - sum(log_jacobians.values())
    for draw in range(5):
        plain = poutine.condition(model, {name: value[0, draw] for name, value in values.items()})
        assert abs(found[0, draw] - poutine.trace(plain).get_trace(y).log_prob_sum()) < 1e-4


@pytest.mark.parametrize(
    "convert, batched",
    [
        (lambda frame: torch.tensor(frame.x.values, dtype=torch.float32), True),
        (lambda frame: torch.from_numpy(frame[["x", "y"]].to_numpy("float32"))[:, 0], True),
        (lambda frame: torch.tensor(((frame.x - frame.x.mean()) / frame.x.std()).values), False),
        (lambda frame: torch.tensor(frame.x.values == 1.0) + 1.0, False),
        (lambda frame: torch.tensor(frame.x.values > 3.0) + 1.0, False),
    ],
)
def test_each_frame_keeps_its_own_covariates_in_a_batch(convert, batched):
    def model(frame):
        line(convert(frame), torch.tensor(frame.y.values))

    frames = [
        pd.DataFrame({"x": [-0.5, 0.3, 1.0 + 3 * shift], "y": np.cos(shift + np.arange(3))})
        for shift in range(3)
    ]
    program = read(model, frames[0])
    ((_, data),) = reading.read(program, [(frame,) for frame in frames], many=True)
    assert program.evaluation.batches(data) == batched
    for frame, found in zip(frames, program.log_joint(data, torch.ones(3, 1, 1)), strict=True):
        plain = poutine.trace(poutine.condition(model, {"slope": torch.tensor(1.0)})).get_trace(frame)
        assert abs(found - plain.log_prob_sum()) < 1e-4


def test_an_argument_that_the_example_does_not_exercise_still_counts():
    def model(dose, y):
        line((dose > 1e4) + 1.0, y)

    sets = [(torch.tensor([0.5, dose]), torch.ones(2)) for dose in (1.5, 1e5)]
    program = read(model, *sets[0])
    ((_, data),) = reading.read(program, sets, many=True)
    low, high = program.log_joint(data, torch.ones(2, 1, 1)).flatten().tolist()
    assert low - high == pytest.approx(0.5)


SUPPORTS = [
    constraints.real,
    constraints.positive,
    constraints.greater_than(5.0),
    constraints.less_than(-1.0),
    constraints.interval(-2.0, 7.0),
    constraints.simplex,
    constraints.corr_cholesky,
    constraints.nonnegative_integer,
    constraints.integer_interval(2, 5),
    constraints.boolean,
    constraints.multinomial(7),
]


@given(st.sampled_from(SUPPORTS), st.lists(st.floats(-1e4, 1e4), min_size=3, max_size=3))
def test_every_free_value_lands_in_its_support(support, free):
    assert support.check(supports.constrain(support, torch.tensor(free))[0]).all()


@given(st.sampled_from(SUPPORTS), st.lists(st.floats(-2, 2), min_size=3, max_size=3))
def test_values_survive_the_round_trip(support, free):
    value = supports.constrain(support, torch.tensor(free, dtype=torch.float64))[0]
    again = supports.constrain(support, supports.unconstrain(support, value, torch.float64))[0]
    assert torch.allclose(value, again, atol=1e-8)
