import torch

from pyro_amortize.estimators import FlowOptions
from pyro_amortize.guides.factors import Conditional


@torch.no_grad()
def test_the_loss_is_least_where_the_frame_has_the_posteriors_width():
    z, features = torch.randn(20_000, 1, 2), torch.zeros(20_000, 1, dtype=torch.float64)
    factor = Conditional(1, 0, 2, 8, FlowOptions(), None)

    def loss(log_scale):
        factor.head.bias[2:4] = log_scale
        return factor.loss(features, features[:, :0].float(), z, 1.0).mean()

    assert loss(0.0) < min(loss(-0.25), loss(0.25))
