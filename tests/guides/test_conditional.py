import torch
from hypothesis import given
from hypothesis import strategies as st

from pyro_amortize.budget import Budget
from pyro_amortize.nn.conditional import Conditional, Ties
from tests.helpers import RNG


@given(st.lists(st.integers(-50, 50), min_size=1, max_size=12))
def test_tied_values_are_spread_apart_and_snap_back(levels):
    tied = (torch.tensor(levels).double() ** 3).repeat(20)
    values = torch.stack([tied, torch.randn_like(tied)], 1)
    ties = Ties(values)
    spread = ties.spread(RNG, values)
    assert len(spread[:, 0].unique()) == len(values)
    assert torch.equal(ties.snap(spread), values) and torch.equal(spread[:, 1], values[:, 1])


def test_draws_keep_to_the_levels_and_the_range_of_the_examples():
    inputs = torch.randn(500, 2).double()
    choice, time = (inputs[:, 0] > 0).double(), inputs[:, 1].exp()
    drawn = Conditional(RNG, inputs, torch.stack([choice, time, 0 * time + 7], 1), Budget()).sample(
        RNG, 3 * inputs
    )
    assert drawn[:, 0].unique().tolist() == [0, 1] and (drawn[:, 2] == 7).all()
    assert time.min() <= drawn[:, 1].min() and drawn[:, 1].max() <= time.max()
