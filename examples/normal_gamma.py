"""An unknown mean and precision: with 3 points the prior rescues the spread, and with 1,000 the data decide.

python examples/normal_gamma.py
"""

import matplotlib.pyplot as plt
import pyro
import pyro.distributions as dist
import torch

import pyro_amortize as pa

M0, K0, A0, B0 = 19.0, 10.0, 1.0, 40.0
TABLE = {3: (19.500, 4.779), 1000: (20.011, 5.021)}  # the MAP of mu and of 1 / sqrt(lam), for `observations`


def model(x):
    lam = pyro.sample("lam", dist.Gamma(A0, B0))
    mu = pyro.sample("mu", dist.Normal(M0, (K0 * lam).rsqrt()))
    pyro.sample("x", dist.Normal(mu, lam.rsqrt()), obs=x)


def observations(n):
    torch.manual_seed(42)
    return dist.Normal(20.0, 5.0).sample((n, 1))


def closed_form(x):
    """The posterior's Normal-Gamma parameters (m, k, a, b)."""
    n, mean = len(x), x.mean()
    k = K0 + n
    b = B0 + n * x.var(correction=0) / 2 + n * K0 * (mean - M0) ** 2 / (2 * k)
    return (K0 * M0 + n * mean) / k, k, torch.tensor(A0 + n / 2), b


def density(axis, distribution, low, high, **style):
    grid = torch.linspace(float(low), float(high), 400)
    axis.plot(grid, distribution.log_prob(grid).exp(), **style)


def main():
    guide = pa.FlowGuide(model).fit((observations(30),), sizes=(3, 1000), max_seconds=40, seed=0)
    figure, rows = plt.subplots(2, 3, figsize=(12, 6), layout="constrained")
    for n, (mu_axis, lam_axis, x_axis) in zip(TABLE, rows, strict=True):
        x = observations(n)
        mcmc = pa.Amortized(guide, num_samples=4000, seed=0)
        mcmc.run(x)
        draws, mode = mcmc.get_samples(), mcmc.mode()
        m, k, a, b = closed_form(x)
        estimates = {
            "MAP": (mode["mu"], mode["lam"].rsqrt()),
            "closed-form MAP": (m, (b / (a - 0.5)).sqrt()),
            "maximum likelihood": (x.mean(), x.std(correction=0)),
        }
        print(f"n = {n}: verdict {mcmc.diagnostics()['verdict']}")
        for name, (mean, sd) in estimates.items():
            print(f"  {name:>18}: mu {mean:.3f}, sd {sd:.3f}")

        predicted = dist.Normal(draws["mu"], draws["lam"].rsqrt()).sample()
        panels = [
            (mu_axis, "mu", draws["mu"], dist.StudentT(2 * a, m, (b / (a * k)).sqrt())),
            (lam_axis, "lam", draws["lam"], dist.Gamma(a, b)),
            (x_axis, "a new x", predicted, dist.StudentT(2 * a, m, (b * (k + 1) / (a * k)).sqrt())),
        ]
        for axis, name, values, exact in panels:
            low, high = values.quantile(torch.tensor([0.002, 0.998])).tolist()
            axis.hist(values, 50, range=(low, high), density=True, alpha=0.5, label="amortized")
            axis.locator_params("x", nbins=6)
            density(axis, exact, low, high, color="black", label="closed form")
            axis.set(xlabel=name, yticks=[], title=f"n = {n}")
        for name, style in (("MAP", "C1--"), ("maximum likelihood", "C3:")):
            look = {"color": style[:2], "linestyle": style[2:], "label": name}
            density(x_axis, dist.Normal(*estimates[name]), low, high, **look)
        x_axis.set_ylim(0, 0.15)
    rows[0, 2].legend()
    figure.savefig("normal_gamma.png", dpi=110)
    print("Saved normal_gamma.png")


if __name__ == "__main__":
    main()
