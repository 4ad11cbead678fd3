"""Train once, fit 200 more data sets, plot how well they recover the truth, and compare the time with NUTS.

python examples/many_datasets.py
"""

import argparse
import time

import matplotlib.pyplot as plt
import pyro
import pyro.distributions as dist
import torch
from pyro.infer import MCMC, NUTS

import pyro_amortize as pa

ROWS = 10


def model(N, x=None, y=None):
    beta = pyro.sample("beta", dist.Normal(torch.tensor([2.0, 0.0]), torch.tensor([3.0, 1.0])).to_event(1))
    sigma = pyro.sample("sigma", dist.Gamma(1.0, 1.0))
    with pyro.plate("rows", N):
        x = pyro.sample("x", dist.Normal(0.0, 1.0), obs=x)
        pyro.sample("y", dist.Normal(beta[..., 0] + beta[..., 1] * x, sigma), obs=y)


def cpu_seconds(work):
    began = time.process_time()
    work()
    return time.process_time() - began


def plot_recovery(truth, samples):
    figure, axes = plt.subplots(1, 3, figsize=(11, 3.8), layout="constrained")
    true, drawn = (torch.cat([side["beta"], side["sigma"][..., None]], -1) for side in (truth, samples))
    low, median, high = drawn.quantile(torch.tensor([0.05, 0.5, 0.95]), dim=0)
    covered = ((low < true) & (true < high)).float().mean(0)
    for i, (axis, name) in enumerate(zip(axes, ["intercept", "slope", "sigma"], strict=True)):
        axis.vlines(true[:, i], low[:, i], high[:, i], alpha=0.3, linewidth=1)
        axis.plot(true[:, i], median[:, i], ".", markersize=4)
        axis.axline((0, 0), slope=1, color="black", linewidth=0.8)
        axis.set(title=f"{name}: {covered[i]:.0%} of intervals hold the truth", xlabel="truth")
    axes[0].set_ylabel("posterior median and 90% interval")
    return figure


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--datasets", type=int, default=200)
    parser.add_argument("--draws", type=int, default=1000)
    parser.add_argument("--max-seconds", type=float, help="a cap on the training time")
    options = parser.parse_args()
    pyro.set_rng_seed(0)

    truth = pa.Simulator(model, (ROWS,)).sample(options.datasets + 1)
    example, *datasets = [(ROWS, x, y) for x, y in zip(truth["x"], truth["y"], strict=True)]
    guide = pa.FlowGuide(model)
    training = cpu_seconds(lambda: guide.fit(example, max_seconds=options.max_seconds))

    mcmc = pa.Amortized(guide, options.draws)
    fitting = cpu_seconds(lambda: mcmc.run_many(datasets))
    mcmc.summary()
    print(f"Training took {training:.0f} CPU seconds, and {len(datasets)} data sets {fitting:.2f} more.")

    nuts = MCMC(NUTS(model, jit_compile=True, ignore_jit_warnings=True), options.draws, disable_progbar=True)
    one = cpu_seconds(lambda: nuts.run(*datasets[0]))
    print(f"Pyro's NUTS took {one:.1f} for one data set, so all would take about {one * len(datasets):,.0f}.")

    figure = plot_recovery({site: value[1:] for site, value in truth.items()}, mcmc.get_samples())
    figure.savefig("many_datasets.png", dpi=90)
    print("Saved many_datasets.png")


if __name__ == "__main__":
    main()
