import math

import arviz
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pyro_amortize.samplers.importance import systematic_counts
from pyro_amortize.samplers.pareto import psis
from tests.helpers import RNG


def arviz_psis(log_weights):
    if arviz.__version__.startswith("0."):
        return arviz.psislw(log_weights)
    from arviz_stats.base import array_stats

    return array_stats.psislw(-log_weights)


@pytest.mark.filterwarnings("ignore:Estimated shape parameter")
# ArviZ's two lines round the tail's length differently; at these counts it is whole.
@pytest.mark.parametrize("count", [100, 900, 3600])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-6), (torch.float32, 2e-3)])
def test_agrees_with_arviz(count, dtype, tolerance):
    log_weights = torch.tensor([[-0.3], [0.05], [0.2], [0.5], [1.0]]) * torch.randn(5, count) ** 2
    smoothed, pareto_k = psis(log_weights.to(dtype))
    expected, expected_k = arviz_psis(log_weights.double().numpy())
    np.testing.assert_allclose(pareto_k[1:], expected_k[1:], atol=tolerance)
    np.testing.assert_allclose(smoothed, expected, atol=10 * tolerance)


def test_degenerate_weights_leave_their_neighbours_alone():
    log_weights = torch.randn(5, 1000)
    log_weights[1] = 7.0
    log_weights[2] = math.nan
    log_weights[3, 10:] = -math.inf
    log_weights[4] = 300 + 3e-5 * torch.randn(1000)
    smoothed, pareto_k = psis(log_weights)
    torch.testing.assert_close(smoothed[:1], psis(log_weights[:1])[0])
    torch.testing.assert_close(smoothed.exp().sum(1), torch.ones(5))
    assert pareto_k[1:4].tolist() == [0, math.inf, math.inf]
    assert pareto_k[4] < 0.7


@given(st.lists(st.floats(width=32), min_size=1, max_size=80), st.integers(1, 200))
def test_any_weights_are_normalised_and_resampled_fairly(values, num_draws):
    smoothed, pareto_k = psis(torch.tensor([values]))
    assert not pareto_k.isnan().any()
    assert smoothed.exp().sum() == pytest.approx(1, abs=1e-4)
    counts = systematic_counts(RNG, smoothed.exp(), num_draws)
    assert counts.sum() == num_draws
    assert (counts - num_draws * smoothed.exp()).abs().max() < 1.001
