"""The traced density against a plain trace of the model."""

import gc
import math
import re
import weakref

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import pyro_amortize as pa
from pyro_amortize.arguments import Arguments
from pyro_amortize.density.backends import kernels_of
from pyro_amortize.density.geometry import ProbedDensity
from pyro_amortize.density.graph import algebra
from pyro_amortize.density.graph.recurrences import SCAN
from pyro_amortize.program.program import Program
from pyro_amortize.program.reading import read
from tests.density.native.graphs import graph_of


def density_of(model, datasets, **options):
    program = Program(model, Arguments(*datasets[0]))
    ((_, data),) = read(program, datasets, many=True)
    return ProbedDensity(program, data, **options)


def traced(density, compile="auto"):
    density = ProbedDensity(density.program, density.data, compile)
    density.expect(100, 1)
    density.expect(100, 1, gradient=False)
    return density


def kernel_of(density):
    return density.traced.tracer.kernels.get(True)


def assert_same(density, z):
    """A `z` that requires a gradient takes the eager path."""
    expected = density(z.requires_grad_())
    (slope,) = torch.autograd.grad(expected.sum(), z)
    value, gradient = density.value_and_grad(z.detach())
    for found in (value, density(z.detach())):
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-3)
    torch.testing.assert_close(gradient, slope, rtol=2e-3, atol=2e-3)


def normal(name, *shape):
    return pyro.sample(name, dist.Normal(0.0, 1.0).expand(shape).to_event(len(shape)))


def observe(loc, y, scale=1.0):
    pyro.sample("y", dist.Normal(loc, scale).expand(y.shape).to_event(1), obs=y)


def regression(x, y):
    observe(normal("a") + normal("b") * x, y, pyro.sample("sigma", dist.Gamma(2.0, 1.0)))


def logistic(x, y):
    logits = torch.stack([x, x.square(), x.cos()], -1) @ normal("w", 3)
    pyro.sample("y", dist.Bernoulli(logits=logits).to_event(1), obs=(y > 0).float())


def indexed(x, y):
    observe(normal("effects", 3)[(x > 0).long() - (x < -1).long()], y)


def learning(x, y):
    rate, value, values = pyro.sample("rate", dist.Beta(2.0, 2.0)), torch.zeros(2), []
    for reward, choice in zip(x, (y > 0).float(), strict=True):
        values.append(value[1] - value[0])
        value = value + rate * torch.stack([1 - choice, choice]) * (reward - value)
    observe(torch.stack(values), y)


def switching(x, y):
    rate, level, levels = normal("rate").sigmoid(), normal("start"), []
    for t in range(len(x)):
        level = torch.where(x[t] > 0, 1 - level * rate, -level / (1 + rate))
        levels.append(level)
    observe(torch.stack(levels), y)


def second_order(x, y):
    a, levels = 0.3 * normal("a", 2), [x[0], x[1]]
    for t in range(2, len(x)):
        levels.append(a[0] * levels[-1] + a[1] * levels[-2] + x[t])
    observe(torch.stack(levels), y)


def filled_in_place(x, y):
    a, level = normal("a"), torch.zeros(len(x))
    for t in range(1, len(x)):
        level[t] = (a * level[t - 1].clone() + x[t]).tanh()
    level[2:5] += a
    observe(level, y)


def site_for_each_step(x, y):
    level, scale = 0.0, pyro.sample("scale", dist.HalfNormal(1.0))
    for t in range(len(x)):
        level = pyro.sample(f"level_{t}", dist.Normal(level, scale))
        pyro.sample(f"y_{t}", dist.StudentT(4.0, level + x[t], 1.0), obs=y[t])


def runge_kutta(x, y):
    rate, level, levels = normal("rate").sigmoid(), torch.ones(()), []
    for step in range(len(x)):
        for half in (0.0, 0.5):
            middle = level + 0.25 * rate * (math.cos(step + half) - level**3)
            level = level + 0.5 * rate * (torch.exp(-rate * (step + half + 0.25)) - middle**3)
        levels.append(level)
    observe(torch.stack(levels), y)


def markov(x, y):
    moves, centres, state = (
        pyro.sample("moves", dist.Dirichlet(torch.ones(2, 2)).to_event(1)),
        normal("centres", 2),
        0,
    )
    for t in pyro.markov(range(len(y))):
        state = pyro.sample(f"state_{t}", dist.Categorical(moves[state]), infer={"enumerate": "parallel"})
        pyro.sample(f"y_{t}", dist.Normal(centres[state] + x[t], 1.0), obs=y[t])


def summed_out(x, y):
    weights, centres = pyro.sample("weights", dist.Dirichlet(torch.ones(3))), normal("centres", 3)
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(centres[pyro.sample("k", dist.Categorical(weights))] + x, 1.0), obs=y)


def covariance(x, y):
    matrix = (-((x[:, None] - x) * normal("a")).square()).exp() + 0.5 * torch.eye(len(x))
    pyro.sample("y", dist.MultivariateNormal(torch.zeros(len(x)), matrix), obs=y)


def masked_and_bounded(x, y):
    top = pyro.sample("top", dist.LogNormal(0.0, 1.0))
    level = pyro.sample("level", dist.Uniform(-top, top))
    with pyro.plate("rows", len(y)), pyro.poutine.mask(mask=x > 0), pyro.poutine.scale(scale=0.5):
        pyro.sample("y", dist.Laplace(level, 1.0), obs=y)


MODELS = [
    regression,
    logistic,
    indexed,
    learning,
    switching,
    second_order,
    filled_in_place,
    site_for_each_step,
    summed_out,
    covariance,
    masked_and_bounded,
]


def pairs(count, rows=9):
    return [(torch.randn(rows), torch.randn(rows)) for _ in range(count)]


@pytest.mark.parametrize("model", MODELS)
def test_the_trace_gives_the_models_values_and_gradients(model):
    whole = density_of(model, pairs(3))
    alone, both = traced(whole.select(torch.tensor([1]))), torch.tensor([2, 0])
    for density in (traced(whole).select(both), traced(whole, compile=False).select(both), alone):
        assert (density.backend == "machine code") == bool(density.compile)
        assert kernel_of(density) and not getattr(kernel_of(density), "handovers", None)
        assert_same(density, 0.7 * torch.randn(len(density), 4, density.dim))


def test_numpy_arguments_and_double_precision():
    def model(x, y):
        slope = pyro.sample("slope", dist.Normal(torch.zeros((), dtype=torch.float64), 1.0))
        observe(slope * torch.as_tensor(x), torch.tensor(y))

    density = traced(density_of(model, list(map(tuple, np.random.default_rng(0).normal(size=(3, 2, 5))))))
    assert kernel_of(density)
    assert_same(density, torch.randn(3, 4, 1, dtype=torch.float64))


def test_large_calls_are_done_in_chunks():
    density = traced(density_of(logistic, pairs(3, rows=300)), compile=False)
    assert_same(density, torch.randn(3, 500, 3))
    assert_same(density.select(torch.tensor([1])), torch.randn(1, 2000, 3))


@pytest.mark.parametrize(
    "model", [learning, second_order, filled_in_place, site_for_each_step, runge_kutta, markov]
)
def test_a_recurrence_makes_no_more_code_when_it_is_longer(model):
    short, long = (traced(density_of(model, pairs(1, rows))) for rows in (14, 30))
    assert len(kernel_of(long).plan.parts[0]) <= len(kernel_of(short).plan.parts[0])
    assert_same(long, 0.5 * torch.randn(1, 3, long.dim))


@given(st.integers(1, 40))
def test_the_scan_solves_its_recurrence(length):
    a, b = torch.randn(2, length, 2, dtype=torch.float64).requires_grad_()
    rows = [b[0]]
    for t in range(1, length):
        rows.append(a[t] * rows[-1] + b[t])
    found, expected = SCAN(a, b), torch.stack(rows)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(x.sin().sum(), (a, b), materialize_grads=True) for x in (found, expected))
    )


def test_a_graph_serves_new_data_and_follows_every_change_of_the_model():
    settings, closed_over = {"scale": 1.0}, torch.zeros(())

    def model(x, y):
        loc = normal("a") * x + pyro.param("offset", torch.zeros(()))
        # No trial point comes near enough to tell these versions apart by their values.
        observe(torch.where(loc > 50, loc + closed_over, loc), y, settings["scale"])

    first, far = traced(density_of(model, pairs(2))), torch.tensor([0.3, 90.0]).expand(2, 2)[..., None]
    assert kernel_of(traced(density_of(model, pairs(3)))) is kernel_of(first)
    seen = [first(far)]
    for change in (
        lambda: settings.update(scale=2.0),
        lambda: closed_over.add_(5),
        lambda: pyro.param("offset").detach().add_(1),
    ):
        change()
        density = traced(first)
        assert kernel_of(density)
        assert_same(density, far.clone())
        seen.append(density(far))
        assert not torch.allclose(*seen[-2:])


def test_a_wrong_graph_is_not_used(monkeypatch):
    total = algebra.Algebra.total
    monkeypatch.setattr(algebra.Algebra, "total", lambda self, x: self.mul(total(self, x), 1.01))
    density = traced(density_of(regression, pairs(2, rows=23)))  # a graph that no other test has built
    assert not kernel_of(density)
    assert_same(density, torch.randn(2, 4, 3))


def test_a_model_that_reads_its_data_in_python_is_traced_for_one_data_set_only():
    def model(x, y):
        observe(normal("a") * (2 if x[0] > 0 else 3), y)

    datasets = [(torch.full((4,), sign), torch.randn(4)) for sign in (1.0, -1.0)]
    whole = density_of(model, datasets)
    for density, is_traced in ((traced(whole), False), (traced(whole.select(torch.tensor([1]))), True)):
        assert bool(kernel_of(density)) == is_traced
        assert_same(density, torch.randn(len(density), 3, 1))


def test_a_mistake_in_the_model_is_raised():
    settings = {"scale": 1.0}
    density = density_of(lambda x, y: observe(normal("a") * x, y, settings["scale"]), pairs(1))
    settings.clear()
    with pytest.raises(KeyError, match="scale"):
        traced(density)(torch.zeros(1, 2, 1))


def test_tracing_waits_until_it_pays_and_lowers_the_cost():
    density, z = density_of(regression, pairs(1)), torch.randn(1, 8, 3)
    density.value_and_grad(z)
    before = density.cost(8)
    assert not kernel_of(density)
    for _ in range(10):
        density.value_and_grad(z)
    assert density.cost(8) < before / 5


def test_what_is_not_finite_has_no_density():
    z = torch.tensor([[[torch.nan, 0, 0], [0, 0, 200], [0, torch.inf, 0]]])
    assert (traced(density_of(regression, pairs(1)))(z) == -torch.inf).all()


def test_rounding_shows_what_the_sites_cannot_hold():
    def model(y):
        observe(pyro.sample("p", dist.Beta(2.0, 2.0)) + pyro.sample("n", dist.Poisson(3.0)), y)

    z = torch.tensor([[[0.5, 1.2], [7.0, 0.3]]])
    rounded = density_of(model, [(torch.randn(3),)]).rounded(z)
    torch.testing.assert_close(rounded[0, 0], z[0, 0])
    assert rounded[0, 1, 0] < 6


@pytest.mark.parametrize(
    ("model", "options", "said"),
    [
        (regression, {}, "machine code"),
        (regression, {"compile": False}, "torch's operations, because compile is False"),
        (lambda x, y: observe(torch.fft.fft(normal("a") * x).abs(), y), {}, "because .* torch.complex64"),
        (lambda x, y: observe(math.sin(normal("a").item()) * x, y), {}, "the model itself, because"),
    ],
)
def test_the_diagnostics_name_the_backend(model, options, said):
    mcmc = pa.Amortized(model, seed=0, disable_progbar=True, **options)
    mcmc.run(torch.linspace(-1, 1, 4), torch.tensor([0.3, -1.0, 1.2, 0.1]))
    assert re.search(said, mcmc.diagnostics()["backend"])


def test_the_kernels_that_are_kept_fit_in_bounded_memory():
    kernel = weakref.ref(kernel_of(traced(density_of(regression, pairs(1, 77)))))
    assert kernel()
    for size in (2**24, 2**24 + 1):
        kernels_of(graph_of(lambda z, x: [z.sum() + x[0]], torch.ones(1), torch.ones(1, size)))
    gc.collect()
    assert not kernel()
