import pytest
import torch

from pyro_amortize.samplers.checks import pareto_k_limit
from pyro_amortize.samplers.mixture import StudentMixture
from tests.helpers import RNG
from tests.toys import log_normal


@pytest.mark.parametrize("defensive", [False, True])
def test_a_mixtures_density_is_that_of_its_draws(defensive):
    scale = torch.tensor([[[1.0, 0], [0.8, 0.5]], [[0.3, 0], [0, 2]]])
    mixture = StudentMixture(torch.tensor([[[0.0, 0], [2, 1]]]), scale[None], torch.tensor([[0.7, 0.3]]))
    z, log_q = (mixture.defensive() if defensive else mixture).sample_and_log_prob(RNG, 200_000)
    for sd in (0.5, 2.0):
        assert (log_normal(z, 0, sd).sum(-1) - log_q).exp().mean() == pytest.approx(1, abs=0.04)


def test_the_limit_on_k_hat_rises_with_the_proposals_and_their_efficiency():
    efficiency = torch.tensor([0.9, 0.3])
    assert pareto_k_limit(1000, efficiency).tolist() == pytest.approx([2 / 3, 0.5])
    assert pareto_k_limit(4000, efficiency).tolist() == pytest.approx([0.7, 0.5])
