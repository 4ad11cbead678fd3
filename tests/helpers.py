"""Small models with known posteriors, and quick ways to fit them."""

import warnings

import pyro
import pyro.distributions as dist
import torch

import pyro_amortize as pa
from pyro_amortize.nn.estimators import Regime

RNG = torch.default_generator  # which each test starts from the same seed


def fitted(model, *args, steps=30, family=pa.FlowGuide, guide=None, **options):
    small = {"spline_layers": 1, "affine_layers": 1, "width": 16} if family is pa.FlowGuide else {}
    guide = family(model, **{"gradients": False} | small | (guide or {}))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The guide is of little use")
        return guide.fit(args, **{"max_steps": steps, "seed": 0, "disable_progbar": True} | options)


def built(options, features, context, num_simulations=None):
    """An untrained estimator with the default sizes."""
    return options.resolved(features, Regime(num_simulations)).build(features, context)


def ran(guide, *args, num_samples=2000, **options):
    amortized = pa.Amortized(guide, num_samples, **{"seed": 0, "disable_progbar": True} | options)
    amortized.run(*args)
    return amortized


def assert_near(draws, mean, sd, gap=0.15, ratio=0.12):
    """Draws along axis 0 have this mean, within `gap` sds, and this sd, within `ratio`."""
    draws, mean, sd = (torch.as_tensor(value).double() for value in (draws, mean, sd))
    assert ((draws.mean(0) - mean) / sd).abs().max() < gap
    assert (draws.std(0) / sd).log().abs().max() < ratio


def normal_mean(y):
    mu = pyro.sample("mu", dist.Normal(0.0, 2.0))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(mu, 1.0), obs=y)


def line(x, y=None):
    slope = pyro.sample("slope", dist.Normal(0.0, 2.0))
    with pyro.plate("rows", len(x)):
        return pyro.sample("y", dist.Normal(slope * x, 1.0), obs=y)


def exact_slope(x, y):
    """The mean and sd of the slope of `line`; with x = 1, of the mean of `normal_mean`."""
    x, y = torch.as_tensor(x).double(), torch.as_tensor(y).double()
    precision = 1 / 4 + (x * torch.ones_like(y)).square().sum()
    return (x * y).sum() / precision, precision.rsqrt()


def grid_moments(grid, log_density):
    weights = log_density.double().softmax(0)
    mean = (weights * grid).sum()
    return mean, (weights * (grid - mean).square()).sum().sqrt()
