"""A mixture of two normals. The assignments are summed out for the checks, and come back as integers.

python examples/mixture.py
"""

import matplotlib.pyplot as plt
import pyro
import pyro.distributions as dist
import torch

import pyro_amortize as pa


def model(y):
    share = pyro.sample("share", dist.Beta(2.0, 2.0))
    centres = pyro.sample("centres", dist.Normal(torch.tensor([-2.0, 2.0]), 1.0).to_event(1))
    with pyro.plate("rows", len(y)):
        is_high = pyro.sample("is_high", dist.Categorical(torch.stack([1 - share, share])))
        pyro.sample("y", dist.Normal(centres[is_high], 1.0), obs=y)


def observations():
    torch.manual_seed(0)
    return torch.cat([torch.randn(26) - 1.5, torch.randn(14) + 2])


def main():
    y = observations()
    mcmc = pa.Amortized(pa.FlowGuide(model), seed=0, fit_options={"max_seconds": 30})
    mcmc.run(y)
    draws = mcmc.get_samples()
    print(f"Verdict: {mcmc.diagnostics()['verdict']}")
    print(f"share {draws['share'].mean():.2f}, centres {draws['centres'].mean(0).tolist()}")

    figure, axis = plt.subplots(figsize=(6, 3.5), layout="constrained")
    axis.scatter(y, mcmc.to_arviz().posterior["is_high"].mean(("chain", "draw")))
    axis.set(xlabel="y", ylabel="probability of the high component")
    figure.savefig("mixture.png", dpi=110)
    print("Saved mixture.png")


if __name__ == "__main__":
    main()
