"""The metric of large posteriors: neighbours and directions from the curvature."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pyro_amortize.samplers.curvature import Curvature
from pyro_amortize.samplers.metrics import LowRank
from pyro_amortize.samplers.shears import Shears
from pyro_amortize.samplers.target import Target
from tests import toys
from tests.helpers import RNG

DIM = 600


def normal_with(precision, count=1, draws=200):
    """The curvature round some exact draws, and their gradients."""
    target = toys.target(lambda z: -((z @ precision) * z).sum(-1) / 2, DIM, count)
    z = torch.randn(count, draws, DIM) @ torch.linalg.cholesky(precision.double().inverse()).T.float()
    return Curvature(Target.of(RNG, target), z), -z @ precision


def condition(metric, precision):
    rows = metric.unwhiten(torch.eye(DIM)[None])[0]
    return torch.linalg.cond(rows @ precision @ rows.T).sqrt()


def blocks():
    """Of three coordinates that lie far apart."""
    return torch.kron(0.15 * torch.eye(3) + 0.85, torch.eye(DIM // 3))


def band():
    return torch.eye(DIM) - 0.45 * (torch.eye(DIM).roll(1, 0) + torch.eye(DIM).roll(-1, 0))


def summed():
    """The data fix some sums, and leave a difference free."""
    sums, free = torch.randn(DIM, 5), torch.ones(DIM, 1).cumsum(0).sin() * (2 / DIM) ** 0.5
    return torch.eye(DIM) + 0.1 * sums @ sums.T - 0.97 * free @ free.T


@pytest.mark.parametrize("make", [blocks, band, summed])
def test_the_neighbours_are_the_large_entries_of_the_precision(make):
    precision = make()
    scale = precision.diagonal().rsqrt()
    neighbours = normal_with(precision, 2, 8)[0].neighbours(scale.expand(2, 1, -1))
    sizes = (precision * scale * scale[:, None]).abs().tril(-1)
    for own in neighbours:
        found = torch.zeros(DIM, DIM + 1, dtype=torch.bool).scatter_(1, own % (DIM + 1), True)[:, :DIM]
        assert (found & (sizes < 0.05)).sum() <= 3
        assert make is summed or found[sizes > 0.2].float().mean() > 0.98


@pytest.mark.parametrize(("make", "best"), [(blocks, 2.0), (band, 2.6), (summed, 2.0)])
def test_it_whitens_what_as_many_draws_alone_cannot(make, best):
    scales = torch.logspace(-1, 1, DIM)
    precision = make() * scales * scales[:, None]
    curvature, gradient = normal_with(precision)
    metric = by_draws = LowRank.diagonal(curvature.z, gradient, 1.0)
    for _ in range(3):
        metric = metric.updated_by(curvature, gradient, 32)
        by_draws = by_draws.updated(RNG, curvature.z, gradient, 1.0, 32)
    assert condition(metric, precision) < best < 0.7 * condition(by_draws, precision)


def random_shears(batch, dim):
    earlier = (torch.rand(batch, dim, 1) * torch.arange(dim)[:, None]).long()
    neighbours = torch.cat([earlier, earlier - 1], 2).masked_fill(torch.rand(batch, dim, 2) < 0.3, -1)
    neighbours[:, 0] = -1
    return Shears.fit(neighbours, torch.randn(batch, 50, dim).cumsum(2))


@given(st.integers(1, 3), st.integers(1, 12))
def test_shears_have_their_inverse_and_their_transpose(batch, dim):
    shears, (x, y), scale = (
        random_shears(batch, dim),
        torch.randn(2, batch, 4, dim),
        torch.rand(batch, dim) + 1,
    )
    close = {"atol": 1e-3, "rtol": 1e-3}
    torch.testing.assert_close(shears.solve(shears.times(x)), x, **close)
    torch.testing.assert_close((shears.times(x) * y).sum(2), (x * shears.transposed_times(y)).sum(2), **close)
    moved = scale[:, None] * shears.after(scale).times(x)
    torch.testing.assert_close(shears.times(scale[:, None] * x), moved, **close)
