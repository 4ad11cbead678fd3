import pyro
import pyro.distributions as dist
import pytest
import torch

from examples.benchmarks.workloads import load
from pyro_amortize.arguments import Arguments
from pyro_amortize.density.field import Field, find_field
from pyro_amortize.program.program import Program


def field_of(model, *args):
    return find_field(Program(model, Arguments(*args)))


@pytest.mark.parametrize(
    "name, expected",
    [
        ("eight_schools", Field(["tau"], {"eta": 0})),
        ("growth_groups", Field(["sigma", "spread"], {"own": 0})),
        ("crossed", Field(["s", "t"], {"skill": 0})),
        ("volatility", Field(["step"], {})),
        ("regression", None),
        ("mixture", None),
    ],
)
def test_the_workloads_are_split_at_their_scales(name, expected):
    model, data = load(name)
    assert field_of(model, *data(0)) == expected


@pytest.mark.parametrize("centred", [True, False])
def test_scales_with_normal_priors_are_told_from_locations(centred):
    def model(group, x, y):
        mu, log_tau, slope, log_sigma = (pyro.sample(name, dist.Normal(0.0, 1.0)) for name in "abcd")
        with pyro.plate("groups", 4):
            own = pyro.sample("own", dist.Normal(mu, log_tau.exp()) if centred else dist.Normal(0.0, 1.0))
        own = own if centred else mu + log_tau.exp() * own
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(own[group] + slope * x, log_sigma.exp()), obs=y)

    assert field_of(model, torch.arange(12) % 4, *torch.randn(2, 12)) == Field(["b", "d"], {"own": 0})


def test_an_autoregression_written_as_a_loop():
    def model(y):
        phi, level = pyro.sample("phi", dist.Normal(0.0, 0.5)), pyro.sample("level", dist.Normal(0.0, 1.0))
        step, x = pyro.sample("step", dist.HalfNormal(1.0)), 0.0
        for t in range(len(y)):
            x = pyro.sample(f"x{t}", dist.Normal(phi * x, step))
            pyro.sample(f"y{t}", dist.Poisson((level + x).exp()), obs=y[t])

    assert field_of(model, torch.arange(6.0)) == Field(["phi", "step"], {})
