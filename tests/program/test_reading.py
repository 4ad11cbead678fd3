"""Each of many data sets is read as the plain model would take it."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pyro import poutine

import pyro_amortize as pa
from pyro_amortize.program.plain import agrees_with_plain, reread
from pyro_amortize.program.program import Program
from pyro_amortize.program.reading import read
from tests.helpers import line, normal_mean

Y = 0.7 + torch.arange(6.0).sin()


def T(values):
    return torch.tensor(np.array(values), dtype=torch.float32)


def categorical(x, y, k):
    levels = list("abc"[k % 3 :] + "abc"[: k % 3])
    return pd.DataFrame({"g": pd.Categorical.from_codes((x > 0).astype(int), levels), "y": y})


def with_attrs(x, y, k):
    frame = pd.DataFrame({"y": y})
    frame.attrs["k"] = k
    return frame


# How the k-th data set is held, and how the model takes x and y out of it.
CONTAINERS = {
    "tensors": (lambda x, y, k: (T(x), T(y)), lambda d: d),
    "arrays": (lambda x, y, k: {"x": x, "y": y}, lambda d: (torch.from_numpy(d["x"]).float(), T(d["y"]))),
    "lists": (
        lambda x, y, k: SimpleNamespace(x=x.tolist(), y=tuple(y.tolist())),
        lambda d: map(torch.tensor, (d.x, d.y)),
    ),
    "frame": (
        lambda x, y, k: pd.DataFrame({"x": x, "y": y}, index=k + np.arange(len(x))),
        lambda d: (torch.tensor(d.x.values).float(), torch.tensor(d.y.values).float()),
    ),
    "index": (lambda x, y, k: pd.Series(y, index=x + k), lambda d: (T(d.index), T(d))),
    "name": (lambda x, y, k: pd.Series(y, name=k), lambda d: (T(d.name), torch.tensor(d.values).float())),
    "attrs": (with_attrs, lambda d: (T(d.attrs["k"]), torch.tensor(d.y.values).float())),
    "categories": (categorical, lambda d: (T(d.g == "b"), T(d.y))),
    "strings": (
        lambda x, y, k: pd.DataFrame({"g": np.where(x > 0, "a", "b"), "y": y}),
        lambda d: (T(d.g == "a"), torch.tensor(d.y.values).float()),
    ),
    "masked": (
        lambda x, y, k: np.ma.masked_array(y, np.arange(len(y)) < k),
        lambda d: (T(np.ma.getmaskarray(d)), T(d.filled(0.0))),
    ),
}
PRIORS = {
    "fixed": lambda x, y: dist.Normal(0.0, 2.0),
    "bounds from the data": lambda x, y: dist.Uniform(-1.0, 1 + y.abs().max()),
    "bounds from a branch": lambda x, y: dist.Uniform(0.0, 5.0 if y.max() < 4 else 50.0),
    "family from a branch": lambda x, y: dist.Normal(0.0, 1.0) if y.max() < 4 else dist.Gamma(2.0, 1.0),
}
LIKELIHOODS = {
    "plain": lambda mean, y: pyro.sample("y", dist.Normal(mean, 1.0), obs=y),
    "masked": lambda mean, y: pyro.sample("y", dist.Normal(mean, 1.0).mask(y < 3), obs=y),
    "centred": lambda mean, y: pyro.sample("y", dist.Normal(mean, 1.0), obs=y - y.mean()),
    "scaled": lambda mean, y: pyro.factor("y", -((y - mean) ** 2).sum() / len(y)),
}


@settings(max_examples=40)
@given(
    *(st.sampled_from(list(kind)) for kind in (CONTAINERS, PRIORS, LIKELIHOODS)),
    st.lists(st.sampled_from([4, 4, 5]), min_size=3, max_size=4),
    st.integers(0, 100),
)
def test_each_data_set_has_the_plain_models_density(container, prior, likelihood, lengths, seed):
    pack, unpack = CONTAINERS[container]

    def model(data):
        x, y = unpack(data)
        LIKELIHOODS[likelihood](pyro.sample("b", PRIORS[prior](x, y)) * x, y)

    rng = np.random.default_rng(seed)
    sets = [(pack(rng.normal(size=n), rng.normal(2 * k, size=n), k),) for k, n in enumerate(lengths)]
    program, seen = Program(model, pa.Arguments(*sets[0])), []
    for positions, data in read(program, sets, many=True):
        z = torch.randn(len(data), 2, 1)
        log_p, (values, log_jacobians) = program.log_joint(data, z), program.constrain(data, z)
        assert agrees_with_plain(program, data, z, log_p).all()
        for row, position in enumerate(positions.tolist()):
            trace = poutine.trace(poutine.condition(model, {"b": values["b"][row, 0]})).get_trace(
                *sets[position]
            )
            found = (log_p - log_jacobians["b"])[row, 0]
            assert found.item() == pytest.approx(trace.log_prob_sum().item(), rel=1e-4, abs=1e-3)
        seen += positions.tolist()
    assert sorted(seen) == list(range(len(sets)))


def test_data_are_copied_as_they_come():
    def datasets(buffer):
        for shift in range(3):
            yield (buffer.copy_(Y + shift),)

    ((_, data),) = read(Program(normal_mean, pa.Arguments(Y)), datasets(Y.clone()), many=True)
    assert torch.equal(data.observed["y"], Y + torch.arange(3)[:, None])


class Unit:
    def __init__(self, y):
        self.y, self.whole = y, self


def test_an_object_of_any_class_is_copied_and_one_that_all_share_keeps_them_in_one_batch():
    def datasets(unit):
        for shift in range(3):
            unit.y = Y + shift
            yield (unit,)

    program = Program(lambda unit: normal_mean(unit.y), pa.Arguments(Unit(Y)))
    found = [data.observed["y"] for _, data in read(program, datasets(Unit(Y)), many=True)]
    assert torch.equal(torch.cat(found), Y + torch.arange(3)[:, None])
    shared = Unit(Y)
    program = Program(lambda unit, y: line(unit.y, y), pa.Arguments(shared, Y))
    assert len(read(program, [(shared, Y), (shared, -Y)], many=True)) == 1


def test_a_tuple_may_mix_whole_and_real_numbers_where_the_examples_did_not():
    def model(prior, y):
        pyro.sample("y", dist.Normal(pyro.sample("mu", dist.Normal(*prior)), 1.0), obs=y)

    program = Program(model, pa.Arguments((1.0, 0.3), Y))
    batches = read(program, [((2, 0.5), Y), ((2.0, 0.5), Y)], many=True)
    first, second = torch.cat([program.log_joint(data, torch.ones(len(data), 1, 1)) for _, data in batches])
    assert first == second


def test_bad_data_sets_are_reported_and_left_out():
    def model(x, y):
        assert (x < 9).all()
        line(x, y)

    sets = [(Y, Y * torch.nan), (Y, Y), (Y[:3], Y), (Y + 20, Y), Y, (Y, -Y)]
    program, errors = Program(model, pa.Arguments(Y, Y)), {}
    batches = read(program, sets, True, errors.__setitem__)
    assert [position for positions, _ in batches for position in positions.tolist()] == [1, 5]
    assert sorted(errors) == [0, 2, 3, 4] and "NaN" in str(errors[0]) and "lengths" in str(errors[2])
    with pytest.raises(pa.DataError, match=r"Data set 0.*'y'"):
        read(program, sets[:2], True)


def imputing(covariate):
    def model(x, seen, y):
        slope = pyro.sample("slope", dist.Normal(0.0, 2.0))
        with pyro.plate("rows", len(y)):
            pyro.sample(
                "y", dist.Normal(slope * pyro.sample("x", covariate, obs=x, obs_mask=seen), 0.5), obs=y
            )

    return model


@pytest.mark.parametrize("covariate", [dist.Normal(2.0, 0.5), dist.Bernoulli(0.02)])
@pytest.mark.parametrize("num_seen", [5, 6])
def test_gaps_that_are_read_stay_in_the_density(covariate, num_seen):
    program = Program(imputing(covariate), pa.Arguments(torch.zeros(6), torch.arange(6) < num_seen, Y))
    assert program.structure.imputed == []


def test_the_safety_net_catches_a_wrong_guess_and_rereading_mends_it():
    program = Program(normal_mean, pa.Arguments(Y))
    ((_, data),) = read(program, [(Y + shift,) for shift in range(5)], many=True)
    z = torch.randn(5, 2, 1)
    right = program.log_joint(data, z)
    planted = replace(data, observed={"y": data.observed["y"][[0, 1, 0, 0, 4]]})
    assert agrees_with_plain(program, planted, z, program.log_joint(planted, z)).tolist() == [1, 1, 0, 0, 1]
    fresh, one = reread(program, planted, 3)
    assert torch.allclose(fresh.log_joint(one, z[3:4]), right[3:4])
