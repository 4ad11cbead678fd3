"""One guide for AR(1) series of 20 to 60 steps. The model reads its own data, and is simulated step by step.

python examples/time_series.py
"""

import matplotlib.pyplot as plt
import pyro
import pyro.distributions as dist
import torch

import pyro_amortize as pa


def model(y):
    rho = pyro.sample("rho", dist.Uniform(-1.0, 1.0))
    sigma = pyro.sample("sigma", dist.LogNormal(0.0, 0.5))
    with pyro.plate("time", len(y) - 1):
        pyro.sample("y", dist.Normal(rho * y[:-1], sigma), obs=y[1:])


def series(rho, sigma, length):
    y = torch.zeros(length)
    for t in range(1, length):
        y[t] = rho * y[t - 1] + sigma * torch.randn(())
    return y


def main():
    pyro.set_rng_seed(0)
    guide = pa.FlowGuide(model).fit((series(0.5, 1.0, 40),), sizes=(20, 60), max_seconds=45)
    print(guide.explain())
    truths = [(-0.6, 20), (0.2, 40), (0.9, 60)]
    datasets = [(series(rho, 1.0, length),) for rho, length in truths]
    mcmc = pa.Amortized(guide)
    mcmc.run_many(datasets)
    mcmc.summary()

    figure, (top, bottom) = plt.subplots(2, 3, figsize=(10, 5), sharex="row", layout="constrained")
    for index, ((rho, _), (y,)) in enumerate(zip(truths, datasets, strict=True)):
        top[index].plot(y)
        top[index].set(xlabel="time", ylabel="y")
        bottom[index].hist(mcmc.get_samples()["rho"][:, index], 30, density=True)
        bottom[index].axvline(rho, color="black", label="truth")
        bottom[index].set(xlabel="rho", yticks=[])
    bottom[0].legend()
    figure.savefig("time_series.png", dpi=110)
    print("Saved time_series.png")


if __name__ == "__main__":
    main()
