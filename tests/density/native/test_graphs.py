"""Whole graphs in machine code against torch, and the guards round them."""

import _thread
import math
import random
import threading
import time

import pytest
import torch
import torch.nn.functional as F

from pyro_amortize.density.backends import Kernels
from pyro_amortize.density.native.kernel import NativeKernel
from tests.density.native.graphs import by_torch, graph_of, in_machine_code

SIZES = (1, 2, 3, 5, 18, 134)


def reshaped(x, rng):
    sizes = [size for size in SIZES if not x.numel() % size]
    return x.reshape(rng.choice(sizes), -1) if rng.random() < 0.7 else x.flatten()


def square(x, rng):
    size = rng.choice([1, 2, 5])
    return x.flatten()[torch.arange(size * size) % x.numel()].view(size, size).tanh()


def factored(x, rng):
    root = square(x, rng)
    return torch.linalg.cholesky_ex(root @ root.T + torch.eye(len(root)), upper=rng.random() < 0.5).L


def solved(x, rng):
    root, (upper, left, unit) = square(x, rng), (rng.random() < 0.5 for _ in range(3))
    matrix = root + 3 * torch.eye(len(root))
    return torch.linalg.solve_triangular(matrix, root.T, upper=upper, left=left, unitriangular=unit)


def recurrence(x, rng):
    rows, lag = x.flatten()[torch.arange(24) % x.numel()].view(12, 2), rng.choice([1, 2])
    states = [rows[0], rows[1]]
    for t, row in enumerate(rows):
        states.append((states[-lag].flip(0) * rows[0] + 0.1 * t * states[-1] + row).tanh())
    return torch.stack(states[rng.choice([0, 5, 13]) :])


def steps(rng, index):
    """Each takes two tensors and a dimension of the first. `index` holds data, 0 or 1."""

    def rows(x, dim, count=7):
        return torch.tensor([rng.randrange(x.shape[dim]) for _ in range(count)])

    def like(y, x):
        return y.flatten()[torch.arange(x.numel()) % y.numel()].view(x.shape)

    return [
        lambda x, y, dim: x * like(y, x) + 0.5,
        lambda x, y, dim: x.flatten()[:18, None] - y.flatten()[:134],
        lambda x, y, dim: x / (2 + y.square().mean()),
        lambda x, y, dim: torch.where(x > like(y, x) + 0.01, x.sigmoid(), F.softplus(x)),
        lambda x, y, dim: x - x.mean(dim, keepdim=True),
        lambda x, y, dim: x.sum(dim) / x.shape[dim],
        lambda x, y, dim: x.logsumexp(dim),
        lambda x, y, dim: x.softmax(dim) + x.log_softmax(dim),
        lambda x, y, dim: x.max(dim).values + x.amin(),
        lambda x, y, dim: x.cumsum(dim) / x.shape[dim],
        lambda x, y, dim: x.sigmoid().cumprod(dim),
        lambda x, y, dim: x.flip(dim) * x,
        lambda x, y, dim: x.transpose(0, dim),
        lambda x, y, dim: x.select(dim, -1),
        lambda x, y, dim: x[rng.randrange(len(x)) :: 2],
        lambda x, y, dim: reshaped(x, rng),
        lambda x, y, dim: torch.cat([x, 2 * x.narrow(dim, 0, 1)], dim),
        lambda x, y, dim: torch.stack([x.flatten()[rng.randrange(x.numel())] for _ in range(11)]),
        lambda x, y, dim: F.pad(x, (1, 2), value=0.3),
        lambda x, y, dim: x.index_select(dim, rows(x, dim)),
        lambda x, y, dim: x[-index % len(x)] * index.view(-1, *[1] * (x.dim() - 1)),
        lambda x, y, dim: x.flatten()[(y.flatten()[:5] > 0.01).long() * (x.numel() - 1)],
        lambda x, y, dim: x.gather(dim, x.argmax(dim, keepdim=True)),
        lambda x, y, dim: x.index_add(dim, rows(x, dim, x.shape[dim]), x.sin()),
        lambda x, y, dim: (m := reshaped(x, rng).view(-1, x.shape[-1])) @ like(y, m[0]) / len(m.T),
        lambda x, y, dim: square(x, rng).tril(-1).diagonal().sum() + x.flatten()[:3].diag_embed(1),
        lambda x, y, dim: factored(x, rng),
        lambda x, y, dim: solved(x, rng),
        lambda x, y, dim: recurrence(x, rng),
        lambda x, y, dim: x.roll(1, dim) * x,  # which torch is handed
    ]


def random_function(seed):
    def function(z, x, index):
        rng, values = random.Random(seed), [z[:3], z[3:].view(5, 3), x * z[0], x[:18] + z]
        for _ in range(7):
            first, second = rng.choice(values[-3:]), rng.choice(values)
            first = first.flatten()[:3000] if first.numel() > 3000 or not first.dim() else first
            values.append(rng.choice(steps(rng, index))(first, second, rng.randrange(first.dim())))
        weighted = [value * torch.linspace(1, 2, value.numel()).view(value.shape).to(z) for value in values]
        return [sum(value.sin().mean() for value in weighted[4:])]

    return function


@pytest.mark.parametrize("seed", range(16))
def test_a_random_graph_has_torchs_value_and_gradient(seed):
    torch.manual_seed(seed)
    dtype, function = (torch.float32, torch.float64)[seed % 2], random_function(seed)
    z, data = torch.randn(2, 3, 18, dtype=dtype), (torch.randn(2, 134, dtype=dtype), torch.randint(2, (2, 9)))
    (value,) = by_torch(function, z.requires_grad_(), *data)
    expected = [value.detach(), *torch.autograd.grad(value.sum(), z)]
    kernels, tolerance = Kernels(graph_of(function, z[0, 0].detach(), *data)), (3e-4, 1e-10)[seed % 2]
    for gradient in (True, False)[: 1 + (seed % 3 == 0)]:
        native, plain = kernels.candidates(gradient, native=True)
        assert native.backend == "machine code"
        for kernel in (native, plain):
            found = kernel.prepare(2, data)(z.detach())
            torch.testing.assert_close(found, expected[: 1 + gradient], rtol=tolerance, atol=tolerance)


def test_data_sets_share_a_vector_when_each_has_one_point():
    def function(z, x, group):
        return [(z[group] * x).exp().sum(), z * x[:4]]

    z, data = torch.randn(30_001, 1, 4), (torch.randn(30_001, 50), torch.randint(-4, 4, (30_001, 50)))
    compiled, rows = in_machine_code(function, z[0, 0], *data), torch.tensor([0, 9, 30_000])
    found = [x[rows] for x in compiled(z)]
    assert "mixed_build" in vars(compiled.kernel)
    torch.testing.assert_close(found, by_torch(function, z[rows], *(x[rows] for x in data)))
    torch.testing.assert_close(found, compiled.select(rows)(z[rows]))


def test_a_large_factorisation_is_handed_to_torch_and_the_rest_is_not():
    def function(z, x):
        factor = torch.linalg.cholesky_ex((-(x[:, None] - x).abs() * z[0].exp()).exp() + torch.eye(160)).L
        return [factor.diagonal().log().sum() * z[1]]

    z, x = torch.randn(2, 11, 2), torch.randn(2, 160)
    compiled = in_machine_code(function, z[0, 0], x)
    assert [part.node.op for part in compiled.kernel.handovers] == [torch.ops.aten.linalg_cholesky_ex.default]
    torch.testing.assert_close(compiled(z), by_torch(function, z, x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("shape", [(1_000_000,), (20_000, 30), (3, 100_000)])
def test_a_long_sum_loses_no_more_than_torchs(shape):
    def function(z, x):
        return [(x * z).sum(), (x * z).sum(int(shape[0] == 3))]

    z, x = 1 + torch.rand(1, 8, 1), 1 + torch.rand(1, *shape)
    exact = by_torch(function, z.double(), x.double())
    sides = in_machine_code(function, z[0, 0], x)(z), by_torch(function, z, x), exact
    for found, plain, right in zip(*sides, strict=True):
        ours, theirs = ((value / right - 1).square().mean().sqrt() for value in (found, plain))
        assert ours <= max(theirs, torch.finfo(torch.float32).eps / 2)


@pytest.mark.parametrize("bad", [3, -4, 2**32, -(2**63)])
def test_an_index_in_the_data_is_checked_before_the_code_runs(bad):
    kernel = NativeKernel(graph_of(lambda z, index: [z[index]], torch.ones(3), torch.tensor([[0, 1]])))
    with pytest.raises(IndexError):
        kernel.prepare(2, [torch.tensor([[0, 1], [2, bad]])])
    index = torch.tensor([[-3, 2]])
    function = kernel.prepare(1, [index])
    index.fill_(bad)
    assert function(torch.tensor([[[4.0, 5.0, 6.0]]]))[0].tolist() == [[[4.0, 6.0]]]


@pytest.mark.parametrize("bad", [3.0, -4.0, 1e30, math.nan])
def test_an_index_from_a_latent_is_checked_in_the_code(bad):
    function = in_machine_code(lambda z: [z[z[:1].long()]], torch.ones(3))
    assert function(torch.tensor([[[2.0, 5.0, 6.0], [-2.0, 5.0, 6.0]]]))[0].tolist() == [[[6.0], [5.0]]]
    with pytest.raises(IndexError):
        function(torch.tensor([[[2.0, 5.0, 6.0], [bad, 5.0, 6.0]]]))


def test_arrays_of_another_shape_are_refused():
    kernel = NativeKernel(graph_of(lambda z, x: [z * x], torch.ones(3), torch.ones(1, 3)))
    with pytest.raises(RuntimeError):
        kernel.prepare(1, [torch.ones(1, 2)])
    with pytest.raises(RuntimeError):
        kernel.prepare(1, [torch.ones(1, 3)])(torch.ones(1, 4, 2))


@pytest.fixture
def heavy():
    return in_machine_code(lambda z, x: [(x * z).sin().sum()], torch.ones(1), torch.randn(1, 200_000))


def test_the_result_is_the_same_on_any_number_of_threads(heavy):
    z = torch.randn(1, 100, 1)
    alone = heavy(z)
    torch.set_num_threads(3)
    try:
        assert torch.equal(heavy(z)[0], alone[0])
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(1)


def test_an_interrupt_ends_a_long_call(heavy):
    began = time.monotonic()
    threading.Timer(0.1, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        heavy(torch.randn(1, 2_000_000, 1))  # minutes of work
    assert time.monotonic() - began < 10
