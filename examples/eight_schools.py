"""Coaching effects in eight schools (Rubin 1981), beside Pyro's NUTS.

python examples/eight_schools.py
"""

import pyro
import pyro.distributions as dist
import torch
from pyro.infer import MCMC, NUTS

import pyro_amortize as pa

EFFECTS = torch.tensor([28.0, 8.0, -3.0, 7.0, -1.0, 1.0, 18.0, 12.0])
ERRORS = torch.tensor([15.0, 10.0, 16.0, 11.0, 9.0, 11.0, 10.0, 18.0])


def model(errors, effects):
    mu = pyro.sample("mu", dist.Normal(0.0, 5.0))
    tau = pyro.sample("tau", dist.HalfCauchy(5.0))
    with pyro.plate("school", len(errors)):
        theta = pyro.deterministic("theta", mu + tau * pyro.sample("eta", dist.Normal(0.0, 1.0)), event_dim=0)
        pyro.sample("y", dist.Normal(theta, errors), obs=effects)


def main():
    pyro.set_rng_seed(0)
    amortized = pa.Amortized(pa.FlowGuide(model), num_samples=2000)
    amortized.run(ERRORS, EFFECTS)
    amortized.summary()
    nuts = MCMC(NUTS(model), num_samples=1000, warmup_steps=300)
    nuts.run(ERRORS, EFFECTS)

    coords = {"school": list("ABCDEFGH")}
    results, shown = (
        (amortized.to_arviz(coords=coords), pa.from_mcmc(nuts, coords=coords)),
        ["mu", "tau", "theta"],
    )
    print(pa.compare(*results, var_names=shown))
    axes = pa.diagnostics.plot_comparison(*results, labels=("Amortized", "NUTS"), var_names=shown)
    axes[0].figure.savefig("eight_schools.png", dpi=110)
    print("Saved eight_schools.png")


if __name__ == "__main__":
    main()
