"""The models and arguments of the guides in `tests/saved/*/kinds`, one for each kind of network."""

import pyro
import pyro.distributions as dist
import torch

import pyro_amortize as pa
from tests.helpers import line, normal_mean

X = torch.linspace(-1.3, 1.7, 10) + 0.012345
Y = 0.8 * X + torch.arange(10.0).sin()
WAVE = (1.3 * torch.arange(40.0)).sin()


def logistic(x, y):
    w = pyro.sample("w", dist.Normal(torch.zeros(2), 3.0).to_event(1))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Bernoulli(logits=w[0] + w[1] * x), obs=y)


def shifted(y):
    theta = pyro.sample("theta", dist.Normal(torch.zeros(2), 1.0).to_event(1))
    pyro.sample("y", dist.Normal(theta * torch.tensor([1.0, 2.0]) + theta[0].sin(), 0.3).to_event(1), obs=y)


def distracted(y):
    theta = pyro.sample("theta", dist.Normal(0.0, 1.0))
    weights = torch.cat([torch.ones(1), torch.zeros(39)])
    pyro.sample("y", dist.Normal(theta * weights, torch.linspace(0.3, 2, 40)).to_event(1), obs=y)


def mirrored(y):
    theta = pyro.sample("theta", dist.Uniform(-torch.ones(2), 1.0).to_event(1))
    pyro.sample("y", dist.Normal(theta.square().sum(-1), 0.05), obs=y)


def groups(y):
    mu, tau = pyro.sample("mu", dist.Normal(0.0, 2.0)), pyro.sample("tau", dist.LogNormal(0.0, 0.3))
    with pyro.plate("groups", len(y)):
        own = pyro.sample("own", dist.Normal(mu, tau))
        pyro.sample("y", dist.Normal(own[:, None], 1.0).to_event(1), obs=y)


def switch(y):
    k, mu = pyro.sample("k", dist.Categorical(torch.ones(3))), pyro.sample("mu", dist.Normal(0.0, 1.0))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Delta(mu + (k + 1) * torch.randn(len(y))), obs=y)


def wave(y):
    size = pyro.sample("size", dist.LogNormal(0.0, 0.5))
    with pyro.plate("days", len(y)):
        pyro.sample("y", dist.Normal(size * (1.3 * torch.arange(len(y))).sin(), 1.0), obs=y)


def smoothed(y):
    level = pyro.sample("level", dist.Normal(0.0, 3.0))
    noise = pyro.sample("noise", dist.Normal(torch.zeros(len(y)), 1.0).to_event(1))
    with pyro.plate("days", len(y)):
        pyro.sample("y", dist.Normal(level + noise + 0.8 * noise.roll(1), 0.5), obs=y)


def ringing(y):
    rate = pyro.sample("rate", dist.Normal(0.0, 1.0))
    mean = (torch.linspace(0.2, 3, 12) * (2 + 0.5 * rate)).sin()
    pyro.sample("y", dist.Delta(mean + 0.1 * torch.randn(12), event_dim=1), obs=y)


def trials(y):
    mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
    with pyro.plate("trials", len(y)):
        pyro.sample("y", pa.Simulated(lambda rng, mu: rng.laplace(mu), mu, batched=True), obs=y)


def picture(x):
    a = pyro.sample("a", dist.Normal(0.0, 1.0))
    pyro.sample("x", pa.Simulated(lambda rng, a: rng.normal(a, 3, (12, 12)), a), obs=x)


def arrivals(x):
    rate = pyro.sample("rate", dist.LogNormal(1.5, 0.5))
    pyro.sample("x", pa.Simulated(lambda rng, rate: rng.random((rng.poisson(rate), 2)), rate), obs=x)


KINDS = {
    "gradients": (logistic, (torch.linspace(-2, 2, 40), (WAVE + torch.linspace(-1, 1, 40) > 0).float())),
    "pretrained": (shifted, (Y[:2],)),
    "selected": (distracted, (WAVE,)),
    "unwhitened": (mirrored, (torch.tensor(0.5),)),
    "groups": (groups, (WAVE[:15].reshape(5, 3),)),
    "discrete": (switch, (Y,)),
    "series": (wave, (WAVE + WAVE.flip(0),)),
    "sizes": (normal_mean, (Y,)),
    "multilevel": (groups, (WAVE[:24].reshape(8, 3) + X[:8, None],)),
    "emulated": (ringing, ((2.1 * torch.linspace(0.2, 3, 12)).sin() + 0.1 * WAVE[:12],)),
    "trials": (trials, (Y,)),
    "image": (picture, (3 * (1.3 * torch.arange(144.0)).sin().reshape(12, 12) + 0.5,)),
    "events": (arrivals, (WAVE[:10].abs().reshape(5, 2),)),
    "ensemble": (line, (X, Y)),
    "composed": (groups, (WAVE[:15].reshape(5, 3),)),
}
FAMILIES = (line, (X, Y))
UNITS = {"ann": (X, Y), "bo": (X[:6], -Y[:6]), "cy": (X, Y * torch.nan)}  # of the stores of draws
CANDIDATES = {"normal": normal_mean, "Laplace": trials}  # of the classifier
