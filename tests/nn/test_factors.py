import pyro.distributions as dist
import pytest
import torch

from pyro_amortize.budget import Budget
from pyro_amortize.nn.estimators import FlowOptions, Regime
from pyro_amortize.nn.factors import FactorConfig
from pyro_amortize.nn.preconditioners import SelectingPreconditioner, needs_selection
from tests.helpers import RNG


@torch.no_grad()
def test_the_loss_is_least_where_the_whitening_has_the_posteriors_width():
    z, features = torch.randn(20_000, 1, 2), torch.zeros(20_000, 1, dtype=torch.float64)
    factor = FactorConfig.chosen(1, 0, 2, 8, FlowOptions(), Regime()).build()

    def loss(log_scale):
        factor.head.bias[2:4] = log_scale
        return factor.loss(RNG, features, features[:, :0].float(), z, 1.0).mean()

    assert loss(0.0) < min(loss(-0.25), loss(0.25))


def test_selection_keeps_only_the_features_that_add_to_the_linear_guess():
    features = dist.StudentT(2.0).sample((3000, 40)).double()
    features[:, :3] = torch.randn(3000, 3)
    features[:, 3] = 0
    noise = torch.randn(3000, 2)
    z = torch.stack(
        [features[:, 0] + features[:, 1].square() + noise[:, 0], features[:, 2].exp() * noise[:, 1]], 1
    )
    linear = SelectingPreconditioner(40, 2, True)
    linear.fit(features, z, Budget())
    assert linear.gains[1] == linear.gains[2] == 1
    assert (linear.gains[3:] < 0.1).all() and (linear.gains > 0).all()
    assert linear.loc_weights[1, 0] == pytest.approx(1, abs=0.15)
    assert needs_selection(40, 3000) and not needs_selection(40, None) and not needs_selection(8, 3000)
