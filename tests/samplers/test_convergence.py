import pytest
import torch

from pyro_amortize.criteria import CRITERIA
from pyro_amortize.samplers.convergence import Moments, chain_ess, least_ess


def test_r_hat_passes_mixed_chains_and_fails_each_planted_fault():
    draws = torch.randn(5, 8, 16, 32, 3)
    draws[1, 0, ..., 0] += 1
    draws[2, 0, ..., 1] *= 3
    draws[3, ..., 2] += torch.linspace(0, 1, 32)
    draws[4, ..., 0] = 0
    moments = Moments.about(draws[:, :, :, 0].flatten(1, 2))
    for step in draws.split(1, 3):
        moments = moments.extended(step)
    assert (moments.r_hat().amax(1) <= CRITERIA.max_r_hat).tolist() == [True, False, False, False, False]


def test_ess_matches_that_of_an_autoregression():
    draws = torch.randn(1, 1024, 200, 1)
    for step in range(1, 200):
        draws[:, :, step] = 0.6 * draws[:, :, step - 1] + 0.8 * draws[:, :, step]
    assert chain_ess(draws).item() == pytest.approx(1024 * 200 * 0.4 / 1.6, rel=0.15)


def test_the_one_slow_coordinate_among_many_is_found():
    draws = torch.randn(1, 8, 200, 500)
    draws[..., 77] = draws[..., 77].cumsum(2)
    assert least_ess(draws).argmin() == 77
    assert least_ess(draws).min().item() == pytest.approx(chain_ess(draws).min().item())
