import json
import math
from dataclasses import asdict, fields

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from pyro_amortize.summaries import CNN, GRU, DeepSet, SetTransformer, TimeTransformer
from pyro_amortize.summaries.layers import ResidualMLP
from pyro_amortize.training.loop import train
from pyro_amortize.training.schedule import Plan
from tests.helpers import RNG


def everywhere(rows):
    return torch.ones(rows.shape[:2], dtype=torch.bool)


@pytest.mark.parametrize("kind", [DeepSet, SetTransformer, GRU, CNN, TimeTransformer])
class TestContract:
    def test_sizes_are_checked_and_survive_json(self, kind):
        assert kind(**json.loads(json.dumps(asdict(kind(width=8))))) == kind(width=8)
        for size in fields(kind):
            for bad in (0, 2.0, True):
                with pytest.raises(ValueError, match=size.name):
                    kind(**{size.name: bad})
        with pytest.raises(ValueError, match="boolean mask"):
            kind().build(2)(torch.ones(1, 3, 2), torch.ones(1, 3))

    def test_absent_rows_and_other_data_sets_change_nothing(self, kind):
        net = kind().build(3)
        present = torch.rand(6, 20) < torch.tensor([0, 0, 0.3, 0.6, 0.9, 1])[:, None]
        present[1, 7] = True
        rows = torch.randn(6, 20, 3).masked_fill(~present[..., None], math.nan)
        together = net(rows, present)
        assert together.shape == (6, net.out_features)
        for index in range(6):
            alone = rows[index, present[index]][None]
            torch.testing.assert_close(net(alone, everywhere(alone))[0], together[index])
        together.sum().backward()
        assert all(value.grad.isfinite().all() and value.grad.any() for value in net.parameters())

    def test_order_matters_only_if_declared(self, kind):
        net, rows = kind().build(2), torch.randn(4, 9, 2)
        shuffled = rows[:, torch.randperm(9)]
        same = torch.allclose(net(rows, everywhere(rows)), net(shuffled, everywhere(rows)), atol=1e-5)
        assert same != (kind.form == "series")

    def test_float32_under_a_float64_default(self, kind):
        torch.set_default_dtype(torch.float64)
        try:
            net, rows = kind().build(1), torch.ones(2, 5, 1, dtype=torch.float32)
            assert net(rows, everywhere(rows)).dtype == torch.float32
            assert net.double()(rows.double(), everywhere(rows)).isfinite().all()
        finally:
            torch.set_default_dtype(torch.float32)

    def test_learns_a_statistic_that_is_not_a_mean(self, kind):
        """An AR(1) coefficient from a series, or a correlation from a set."""

        def simulate(count):
            rho, noise = 1.8 * torch.rand(count, 1) - 0.9, torch.randn(count, 16, 2)
            if kind.form == "series":
                noise[..., 0] = torch.linspace(-1, 1, 16)
                for t in range(1, 16):
                    noise[:, t, 1:] = rho * noise[:, t - 1, 1:] + (1 - rho**2).sqrt() * noise[:, t, 1:]
            else:
                noise[..., 1] = rho * noise[..., 0] + (1 - rho**2).sqrt() * noise[..., 1]
            return noise, rho

        class Objective(nn.Module):
            def __init__(self):
                super().__init__()
                self.net = kind(width=16, out_features=1).build(2)

            def loss(self, rng, batch, progress):
                return (self.net(batch[0], everywhere(batch[0])) - batch[1]).square()

        plan = Plan(100, 0.01)
        outcome = train(RNG, Objective(), iter(lambda: simulate(32), None), [simulate(100)], plan)
        assert outcome.history[-1].validation_loss < 0.09  # The prior's variance is 0.27.


@pytest.mark.parametrize("kind", [DeepSet, SetTransformer, GRU, CNN])
def test_cost_is_linear_in_the_rows(kind):
    net, counts = kind().build(2), []
    for rows in (torch.randn(1, 10, 2), torch.randn(1, 100, 2)):
        with FlopCounterMode(display=False) as counter:
            net(rows, everywhere(rows))
        counts.append(counter.get_total_flops())
    assert counts[0] < counts[1] <= 10 * counts[0]


@given(st.integers(0, 12), st.integers(1, 4))
def test_each_group_is_summarised_as_its_own_set(size, num_groups):
    net, rows, present = DeepSet().build(2), torch.randn(3, size, 2), torch.rand(3, size) < 0.7
    group = torch.randint(num_groups, (3, size)).masked_fill(~present, -1)
    expected = torch.stack([net(rows, group == index) for index in range(num_groups)], 1)
    torch.testing.assert_close(net.pool_groups(rows, present, group, num_groups), expected)


def test_bad_groups_and_heads():
    rows = torch.ones(2, 1, 1)
    with pytest.raises(ValueError, match="group index"):
        DeepSet().build(1).pool_groups(rows, everywhere(rows), torch.tensor([[2], [0]]), 2)
    for kind in (SetTransformer, TimeTransformer):
        with pytest.raises(ValueError, match="multiple of heads"):
            kind(width=10, heads=4)


def test_residual_mlp_is_its_linear_path_plus_its_blocks():
    net, vectors = ResidualMLP(3, 2, 8, 2), torch.randn(4, 5, 3)
    assert not torch.allclose(net(vectors), net.last(net.first(vectors)))
    for value in net.blocks.parameters():
        nn.init.zeros_(value)
    torch.testing.assert_close(net(vectors), net.last(net.first(vectors)))
