"""Any size, groups, series, discrete latents and gaps, against exact posteriors and long NUTS runs.

python -m examples.benchmarks.data_shapes path/to/data [name ...]
"""

import argparse
import json
import time
from functools import partial
from pathlib import Path

import numpy as np
import pyro
import pyro.distributions as dist
import torch

import pyro_amortize as pa
from examples import mixture, radon, time_series
from examples.benchmarks import problems
from examples.benchmarks.harness import cached, log_sd_ratio, mean_error, print_table
from examples.benchmarks.main_job import cpu_seconds

NUM_DATASETS, NUM_DRAWS = 30, 4000


def trained(model, example, summary=None, **options):
    guide = pa.FlowGuide(model, summary=summary)
    seconds = cpu_seconds(lambda: guide.fit(example, seed=0, disable_progbar=True, **options))
    return guide, {"training CPU s": seconds}


def raw_errors(guide, datasets, exact):
    """Each data set's worst mean error and log sd ratio."""
    pairs = [(guide.posterior(*data).sample(NUM_DRAWS), exact(*data)) for data in datasets]
    return np.array([(mean_error(*pair), log_sd_ratio(*pair)) for pair in pairs])


def from_grid(grids, log_density):
    """Draws from a density on a product of even grids."""
    points = torch.cartesian_prod(*grids.values()).reshape(-1, len(grids)).double()
    chosen = points[torch.multinomial(log_density(*points.T).softmax(0), 20_000, replacement=True)]
    return dict(zip(grids, chosen.T, strict=True))


def regressions(rows):
    drawn = pa.Simulator(problems.regression, (rows,)).sample(NUM_DATASETS, seed=rows)
    return [(rows, x, y) for x, y in zip(drawn["x"], drawn["y"], strict=True)]


def exact_regression(_, x, y):
    return problems.exact_regression(x, y, 20_000)[0]


def any_size(_):
    guide, result = trained(problems.regression, regressions(50)[0], sizes=(5, 500))
    for rows in (5, 37, 500):
        errors = np.median(raw_errors(guide, regressions(rows), exact_regression), 0)
        result |= {f"mean error, N = {rows}": errors[0], f"log sd ratio, N = {rows}": errors[1]}
    return result | growth(guide, regressions(50), regressions(500))


def growth(guide, small, large):
    """The cost of raw draws for data ten times as large; memory is what torch allocates in all."""
    mcmc, costs = pa.Amortized(guide, refine=False, check=False, disable_progbar=True), []
    for datasets in (small, large):
        seconds = cpu_seconds(partial(mcmc.run_many, datasets), 3)
        with torch.profiler.profile(profile_memory=True) as profile:
            mcmc.run_many(datasets)
        costs.append((seconds, sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())))
    return {"time, 10 times the data": costs[1][0] / costs[0][0], "memory": costs[1][1] / costs[0][1]}


def hierarchy(num_groups, group, y=None):
    mu, tau = pyro.sample("mu", dist.Normal(0.0, 2.0)), pyro.sample("tau", dist.LogNormal(0.0, 0.5))
    with pyro.plate("groups", num_groups):
        a = pyro.sample("a", dist.Normal(mu, tau))
    with pyro.plate("rows", len(group)):
        return pyro.sample("y", dist.Normal(a[group], 1.0), obs=y)


def ragged(num_groups):
    group = torch.multinomial(torch.randn(num_groups).mul(0.7).exp(), 6 * num_groups, replacement=True)
    return num_groups, group, hierarchy(num_groups, group)


def exact_hierarchy(num_groups, group, y):
    """A grid over (mu, tau), with the groups' effects integrated out, and then drawn."""
    counts = torch.bincount(group, minlength=num_groups).double()
    sums = torch.zeros(num_groups).index_add(0, group, y).double()

    def log_density(mu, log_tau):
        seen = counts > 0
        means = dist.Normal(mu[:, None], ((2 * log_tau[:, None]).exp() + 1 / counts[seen]).sqrt())
        return means.log_prob((sums / counts)[seen]).sum(1) - mu.square() / 8 - 2 * log_tau.square()

    draws = from_grid(
        {"mu": y.mean() + torch.linspace(-6, 6, 600), "tau": torch.linspace(-2.5, 2.5, 200)}, log_density
    )
    mu, tau = draws["mu"], draws["tau"].exp()
    precision = counts + tau[:, None] ** -2
    return {
        "mu": mu,
        "tau": tau,
        "a": dist.Normal((sums + (mu / tau**2)[:, None]) / precision, precision**-0.5).sample(),
    }


def groups(_):
    guide, result = trained(hierarchy, ragged(20), sizes={"groups": (5, 60)})
    for count in (5, 20, 60):
        errors = raw_errors(guide, [ragged(count) for _ in range(10)], exact_hierarchy)[:, 0]
        result |= {f"{count} groups: median": np.median(errors), f"{count} groups: worst": errors.max()}
    return result | growth(guide, [ragged(6) for _ in range(10)], [ragged(60) for _ in range(10)])


def exact_series(y):
    def log_density(rho, log_sigma):
        squares = y[1:] @ y[1:] - 2 * rho * (y[1:] @ y[:-1]) + rho.square() * (y[:-1] @ y[:-1])
        return -squares / (2 * log_sigma).exp() / 2 - (len(y) - 1) * log_sigma - 2 * log_sigma.square()

    draws = from_grid(
        {"rho": torch.linspace(-0.999, 0.999, 1000), "sigma": torch.linspace(-2.5, 2.5, 500)}, log_density
    )
    return {"rho": draws["rho"], "sigma": draws["sigma"].exp()}


def series(summary, _):
    datasets = [
        (time_series.series(2 * torch.rand(()) - 1, (0.5 * torch.randn(())).exp(), 50),)
        for _ in range(NUM_DATASETS + 1)
    ]
    guide, result = trained(time_series.model, datasets.pop(), summary)
    return result | dict(
        zip(
            ("mean error", "log sd ratio"),
            np.median(raw_errors(guide, datasets, exact_series), 0),
            strict=True,
        )
    )


def change_point(y):
    day = pyro.sample("day", dist.Categorical(torch.ones(len(y))))
    before, after = pyro.sample("before", dist.Gamma(4.0, 1.0)), pyro.sample("after", dist.Gamma(4.0, 1.0))
    with pyro.plate("days", len(y)):
        pyro.sample("y", dist.Poisson(torch.where(torch.arange(len(y)) < day, before, after)), obs=y)


def discrete(_):
    y = torch.poisson(torch.tensor([3.0] * 18 + [6.0] * 12))
    days, sums = torch.arange(30), y.cumsum(0) - y
    sides = [
        (4 + s).lgamma() - (4 + s) * (1.0 + n).log() for s, n in ((sums, days), (y.sum() - sums, 30 - days))
    ]
    x = mixture.observations()

    def components(share, low, high):
        densities = [dist.Normal(centre[:, None], 1.0).log_prob(x).exp() for centre in (low, high)]
        return (1 - share[:, None]) * densities[0], share[:, None] * densities[1]

    def log_density(share, low, high):
        return (
            sum(components(share, low, high)).log().sum(1)
            + (share - share**2).log()
            - ((low + 2) ** 2 + (high - 2) ** 2) / 2
        )

    grids = {
        "share": torch.linspace(0.01, 0.99, 50),
        "low": torch.linspace(-3, 0, 50),
        "high": torch.linspace(0, 4, 50),
    }
    low, high = components(*from_grid(grids, log_density).values())
    cases = {
        "change point": (
            change_point,
            y,
            sum(sides).softmax(0),
            lambda d: d["day"].bincount(minlength=30) / NUM_DRAWS,
        ),
        "mixture": (mixture.model, x, (high / (low + high)).mean(0), lambda d: d["is_high"].double().mean(0)),
    }
    result = {}
    for name, (model, data, exact, probabilities) in cases.items():
        guide, cost = trained(model, (data,))
        mcmc = pa.Amortized(guide, NUM_DRAWS, seed=0)
        mcmc.run(data)
        result[f"{name}, training CPU s"] = cost["training CPU s"]
        for label, draws in (
            ("raw", guide.posterior(data).sample(NUM_DRAWS)),
            ("refined", mcmc.get_samples()),
        ):
            result[f"{name}, {label}"] = (probabilities(draws) - exact).abs().max()
    return result


def masked_regression(present, x, y):
    beta = pyro.sample("beta", dist.Normal(torch.tensor([2.0, 0.0]), torch.tensor([3.0, 1.0])).to_event(1))
    sigma = pyro.sample("sigma", dist.Gamma(1.0, 1.0))
    with pyro.plate("rows", len(x)), pyro.poutine.mask(mask=present):
        pyro.sample("y", dist.Normal(beta[0] + beta[1] * x, sigma), obs=y)


def gaps(_):
    datasets = [(torch.randperm(30) >= 9, x, y) for _, x, y in regressions(30)]
    datasets = [(present, x, torch.where(present, y, torch.nan)) for present, x, y in datasets]
    guide, result = trained(masked_regression, datasets[0])
    remaining = [(present[present], x[present], y[present]) for present, x, y in datasets]

    def exact(present, x, y):
        return exact_regression(None, x[present], y[present])

    errors = [np.median(raw_errors(guide, side, exact)[:, 0]) for side in (datasets, remaining)]
    return result | {"mean error, masked": errors[0], "on the remaining rows alone": errors[1]}


def seeds(x1, x2, total, germinated):
    alpha = pyro.sample("alpha", dist.Normal(torch.zeros(4), 1000.0).to_event(1))
    tau = pyro.sample("tau", dist.Gamma(0.001, 0.001))
    with pyro.plate("plates", len(total)):
        logits = (
            alpha[0]
            + alpha[1] * x1
            + alpha[2] * x2
            + alpha[3] * x1 * x2
            + pyro.sample("b", dist.Normal(0.0, tau.rsqrt()))
        )
        pyro.sample("n", dist.Binomial(total, logits=logits), obs=germinated)


def numpyro_draws(name, arguments):
    """A long NUTS run; and the CPU seconds of 1,000 draws after 1,000 of warm-up, compiling included."""
    import jax
    import numpyro
    from numpyro import distributions as d

    def radon_model(num_counties, county, uranium, floor, y):
        mu, beta = (
            numpyro.sample("mu_alpha", d.Normal(0, 10)),
            numpyro.sample("beta", d.Normal(0, 10).expand([2])),
        )
        spread, noise = (
            numpyro.sample("sigma_alpha", d.HalfNormal(1)),
            numpyro.sample("sigma_y", d.HalfNormal(1)),
        )
        alpha = mu + spread * numpyro.sample("offset", d.Normal(0, 1).expand([num_counties]))
        numpyro.sample("y", d.Normal(alpha[county] + beta[0] * uranium + beta[1] * floor, noise), obs=y)

    def seeds_model(x1, x2, total, n):
        alpha, tau = (
            numpyro.sample("alpha", d.Normal(0, 1000).expand([4])),
            numpyro.sample("tau", d.Gamma(0.001, 0.001)),
        )
        b = numpyro.deterministic("b", numpyro.sample("unit", d.Normal(0, 1).expand([len(n)])) / tau**0.5)
        numpyro.sample(
            "n",
            d.Binomial(total, logits=alpha[0] + alpha[1] * x1 + alpha[2] * x2 + alpha[3] * x1 * x2 + b),
            obs=n,
        )

    def run(count):
        kernel = numpyro.infer.NUTS(radon_model if name == "radon" else seeds_model)
        mcmc = numpyro.infer.MCMC(kernel, num_warmup=1000, num_samples=count, progress_bar=False)
        mcmc.run(jax.random.key(0), *(a.numpy() if torch.is_tensor(a) else a for a in arguments))
        return {site: np.array(value) for site, value in mcmc.get_samples().items() if site != "unit"}

    seconds = cpu_seconds(partial(run, 1000))
    return run(20_000), seconds


def real(name, folder):
    if name == "radon":
        model, arguments = radon.model, radon.load(folder / "posteriordb" / "radon_mn.json")
    else:
        data = json.loads((folder / "posteriordb" / "seeds.json").read_text())
        model, arguments = (
            seeds,
            tuple(torch.tensor(data[key], dtype=torch.float32) for key in ("x1", "x2", "N", "n")),
        )
    guide, result = trained(model, arguments)
    mcmc, start = pa.Amortized(guide, seed=0), time.process_time()
    mcmc.run(*arguments)
    result["run CPU s"] = time.process_time() - start
    reference, result["NumPyro CPU s"] = numpyro_draws(name, arguments)
    mcmc = pa.Amortized(guide, NUM_DRAWS, seed=0)
    mcmc.run(*arguments)
    result["raw mean error"] = mean_error(guide.posterior(*arguments).sample(NUM_DRAWS), reference)
    result["refined mean error"] = mean_error(mcmc.get_samples(), reference)
    return result | {key: mcmc.diagnostics()[key] for key in ("verdict", "method", "efficiency")}


def main():
    networks = (pa.summaries.CNN, pa.summaries.GRU, pa.summaries.TimeTransformer)
    work = {
        "sizes": any_size,
        "groups": groups,
        "radon": partial(real, "radon"),
        "seeds": partial(real, "seeds"),
    }
    work |= {network.__name__: partial(series, network()) for network in networks} | {
        "discrete": discrete,
        "gaps": gaps,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds posteriordb/")
    parser.add_argument("names", nargs="*", help=", ".join(work))
    options = parser.parse_args()
    for name in options.names or work:
        pyro.set_rng_seed(0)
        print_table([{"work": name} | cached("data_shapes", name, partial(work[name], options.data))])


if __name__ == "__main__":
    main()
