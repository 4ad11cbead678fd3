"""Radon in 919 houses in 85 counties (Gelman and Hill 2006): a hierarchy in long form.

python examples/radon.py path/to/posteriordb/radon_mn.json
"""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt
import pyro
import pyro.distributions as dist
import torch

import pyro_amortize as pa


def model(num_counties, county, uranium, floor, log_radon):
    mu_alpha = pyro.sample("mu_alpha", dist.Normal(0.0, 10.0))
    beta = pyro.sample("beta", dist.Normal(torch.zeros(2), 10.0).to_event(1))
    sigma_alpha = pyro.sample("sigma_alpha", dist.HalfNormal(1.0))
    sigma_y = pyro.sample("sigma_y", dist.HalfNormal(1.0))
    with pyro.plate("county", num_counties):
        offset = pyro.sample("offset", dist.Normal(0.0, 1.0))
        alpha = pyro.deterministic("alpha", mu_alpha + sigma_alpha * offset, event_dim=0)
    with pyro.plate("house", len(county)):
        pyro.sample(
            "y", dist.Normal(alpha[county] + beta[0] * uranium + beta[1] * floor, sigma_y), obs=log_radon
        )


def load(path):
    data = json.loads(Path(path).read_text())
    columns = [
        torch.tensor(data[name], dtype=torch.float32) for name in ("log_uppm", "floor_measure", "log_radon")
    ]
    return data["J"], torch.tensor(data["county_idx"]) - 1, *columns


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", help="posteriordb's radon_mn.json")
    arguments = load(parser.parse_args().path)
    mcmc = pa.Amortized(model, seed=0)
    mcmc.run(*arguments)
    mcmc.summary()

    alpha = mcmc.to_arviz().posterior["alpha"].quantile([0.05, 0.5, 0.95], ("chain", "draw")).values
    houses = arguments[1].bincount() * (1 + 0.04 * torch.randn(arguments[0], generator=torch.manual_seed(0)))
    figure, axis = plt.subplots(figsize=(7, 4), layout="constrained")
    axis.errorbar(houses, alpha[1], abs(alpha[[0, 2]] - alpha[1]), fmt="o", markersize=3, linewidth=0.6)
    axis.set(
        xscale="log", xlabel="houses in the county (jittered)", ylabel="intercept, with its 90% interval"
    )
    figure.savefig("radon.png", dpi=110)
    print("Saved radon.png")


if __name__ == "__main__":
    main()
