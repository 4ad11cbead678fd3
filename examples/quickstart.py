"""Swap one line: a regression fitted by `pa.Amortized`, and then laid over Pyro's NUTS.

python examples/quickstart.py
"""

import time

import pyro
import pyro.distributions as dist
import torch
from pyro.infer import MCMC, NUTS

import pyro_amortize as pa


def model(N, x=None, y=None):
    beta = pyro.sample("beta", dist.Normal(torch.tensor([2.0, 0.0]), torch.tensor([3.0, 1.0])).to_event(1))
    sigma = pyro.sample("sigma", dist.Gamma(1.0, 1.0))
    with pyro.plate("rows", N):
        x = pyro.sample("x", dist.Normal(0.0, 1.0), obs=x)
        pyro.sample("y", dist.Normal(beta[0] + beta[1] * x, sigma), obs=y)


def timed(label, mcmc, *args):
    start = time.perf_counter()
    mcmc.run(*args)
    print(f"{label}: {time.perf_counter() - start:.1f} s", flush=True)


def main():
    pyro.set_rng_seed(0)
    x = torch.randn(10)
    y = 1.5 - 0.8 * x + 0.6 * torch.randn(10)

    amortized = pa.Amortized(model, num_samples=1000)  # in place of MCMC(NUTS(model), num_samples=1000)
    timed("Amortized", amortized, 10, x, y)
    amortized.summary()

    print("\nThe same by Pyro's NUTS, to compare:", flush=True)
    nuts = MCMC(NUTS(model), num_samples=1000, warmup_steps=300)
    timed("NUTS", nuts, 10, x, y)

    ours, theirs = amortized.to_arviz(), pa.from_mcmc(nuts)
    print(pa.compare(ours, theirs))
    axes = pa.diagnostics.plot_comparison(ours, theirs, labels=("Amortized", "NUTS"))
    axes[0].figure.savefig("quickstart.png", dpi=110)
    print("Saved quickstart.png")


if __name__ == "__main__":
    main()
