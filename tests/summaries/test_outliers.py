import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import kstest

from pyro_amortize.summaries.outliers import OutlierScore


def regression_summaries(count, x_shift=0.0, y_shift=0.0):
    """A regression's moments, among heavy-tailed, tied and constant features."""
    x = torch.randn(count, 10) + x_shift
    sigma = torch.empty(count, 1).exponential_()
    y = 2 + 3 * torch.randn(count, 1) + torch.randn(count, 1) * x + sigma * torch.randn(count, 10) + y_shift
    moments = torch.stack([x.mean(1), y.mean(1), x.std(1).log(), y.std(1).log(), 1 / y.var(1)], 1)
    others = [torch.empty(count, 20).cauchy_(), torch.randint(2, (count, 2)), torch.full((count, 1), 10.0)]
    return torch.cat([moments, *others], 1)


def fitted(summaries, reference=1000):
    score = OutlierScore(summaries.shape[1], reference)
    score.fit(summaries)
    return score


@pytest.mark.parametrize("count", [2000, 801])
def test_uniform_on_typical_data(count):
    p = fitted(regression_summaries(count))(regression_summaries(3000))
    assert 0.02 < (p < 0.05).float().mean() < 0.08
    assert kstest(p, "uniform").statistic < 0.08


@pytest.mark.parametrize("shift", [{"x_shift": 4.0}, {"y_shift": 20.0}, {"y_shift": -20.0}])
def test_one_feature_out_of_range(shift):
    p = fitted(regression_summaries(2000))(regression_summaries(300, **shift))
    assert (p < 0.05).float().mean() > 0.9


@pytest.mark.parametrize("link", [lambda x: x, lambda x: x.square()])
def test_broken_joint_structure_with_the_right_marginals(link):
    x = torch.randn(2300, 2)
    summaries = torch.cat([x, link(x) + 0.05 * torch.randn_like(x)], 1)
    broken = torch.cat([summaries[2000:, :2], summaries[2000:, 2:].roll(1, 0)], 1)
    assert (fitted(summaries[:2000])(broken) < 0.05).float().mean() > 0.6


def test_p_keeps_falling_and_non_finite_input_gives_zero():
    score = fitted(torch.randn(400, 2), reference=200)
    far = torch.tensor([6.0, 8.0, 12.0, 3e38, math.inf, math.nan])
    p = score(torch.stack([far, torch.zeros(6)], 1))
    assert 1 / 200 > p[0] > p[1] > p[2] > p[3] > 0 == p[4] == p[5]


def test_a_constant_may_move_only_by_rounding():
    p = fitted(torch.full((200, 1), 3.0))(torch.tensor([[3.0], [3.0 + 3e-7], [4.0]]))
    assert p[0] == 1 and p[1] > 0.5 and p[2] < 1e-3


@given(st.integers(4, 40), st.integers(1, 30), st.sampled_from([1e-8, 1.0, 1e20]), st.booleans())
def test_held_out_p_values_are_valid_at_any_size_and_scale(count, features, scale, tied):
    values = torch.randn(count, features)
    score = fitted(scale * (values.round() if tied else values), reference=20)
    p = score(score.simulated).sort().values
    assert ((p >= torch.arange(1, len(p) + 1) / (len(p) + 1)) & (p <= 1)).all()


def test_all_state_is_in_buffers():
    summaries = regression_summaries(100)
    score, loaded = fitted(summaries), OutlierScore(summaries.shape[1], 1000)
    with pytest.raises(RuntimeError, match="not been fitted"):
        loaded(summaries)
    loaded.load_state_dict(score.state_dict())
    assert torch.equal(loaded(summaries), score(summaries))
    assert torch.equal(loaded.simulated, summaries[1::2])
    with pytest.raises(ValueError, match="must have shape"):
        score(summaries[:, 1:])
    with pytest.raises(ValueError, match="finite summaries"):
        score.fit(summaries * math.nan)
