"""Multilevel models and latent series: raw accuracy, verdicts and speed against NumPyro, and many groups.

    python -m examples.benchmarks.multilevel [workload ...] [groups]

It needs the `benchmarks` extra. Both sides run warm on one thread, and are timed in CPU seconds.
"""

import resource
import statistics
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

import numpy as np
import torch

import pyro_amortize as pa
from examples.benchmarks import peers
from examples.benchmarks.harness import cached, print_table, timed
from examples.benchmarks.references import FUNNELS, RESULTS, quartile_error, reference
from examples.benchmarks.throughput import least_ess
from examples.benchmarks.workloads import WORKLOADS, Library, Workload, load
from pyro_amortize.density.joint import JointDensity
from pyro_amortize.program.reading import read
from pyro_amortize.randomness import generator

COMPARED = 5  # data sets that NumPyro fits


def radon_studies(lib: Library) -> Workload:
    """New readings in the same homes."""
    model, real = WORKLOADS["radon"](lib)

    def simulate(rng):
        county, uranium, floor, _ = real(rng)
        mu, first, second = rng.normal([1.5, 0.7, -0.7], 0.3)
        tau, sigma = rng.lognormal([-1.8, -0.3], [0.5, 0.2])
        mean = mu + tau * rng.normal(size=85)[county] + first * uranium + second * floor
        return county, uranium, floor, rng.normal(mean, sigma)

    return model, simulate


def seeds_studies(lib: Library) -> Workload:
    """New counts on the same plates."""
    model, real = WORKLOADS["seeds"](lib)

    def simulate(rng):
        x, total, _ = real(rng)
        logits = x @ rng.normal([-0.5, 0.1, 1.3, -0.8], 0.3) + rng.lognormal(-1.3, 0.5) * rng.normal(size=21)
        return x, total, rng.binomial(total.astype(int), 1 / (1 + np.exp(-logits))).astype(float)

    return model, simulate


def slopes(outcome: str, lib: Library) -> Workload:
    """Correlated intercepts and slopes, non-centred: 400 rows in 30 ragged groups."""
    sample, plate, dist, xp, *_ = lib

    def model(group, x, y):
        mean = sample("mean", dist.Normal(xp.zeros(2), 1.0).to_event(1))
        spread = sample("spread", dist.HalfNormal(xp.ones(2)).to_event(1))
        root = spread[:, None] * sample("correlation", dist.LKJCholesky(2, 2.0))
        sigma = sample("sigma", dist.LogNormal(-0.5, 0.5)) if outcome == "normal" else None
        with plate("groups", 30):
            own = mean + sample("unit", dist.Normal(xp.zeros(2), 1.0).to_event(1)) @ root.T
        line = own[group, 0] + own[group, 1] * x
        with plate("rows", len(y)):
            if outcome == "normal":
                sample("y", dist.Normal(line, sigma), obs=y)
            else:
                sample(
                    "y",
                    dist.Poisson(xp.exp(line)) if outcome == "count" else dist.Bernoulli(logits=line),
                    obs=y,
                )

    def simulate(rng):
        group, x = rng.choice(30, 400, p=rng.dirichlet(np.full(30, 2.0))), rng.uniform(-1, 1, 400)
        rho = 2 * rng.beta(2, 2) - 1
        units = rng.multivariate_normal([0, 0], [[1, rho], [rho, 1]], 30)
        own = rng.normal(size=2) + abs(rng.normal(size=2)) * units
        line = own[group, 0] + own[group, 1] * x
        if outcome == "normal":
            return group, x, rng.normal(line, rng.lognormal(-0.5, 0.5))
        y = rng.poisson(np.exp(line)) if outcome == "count" else rng.logistic(size=400) < line
        return group, x, y.astype(float)

    return model, simulate


def nested(lib: Library) -> Workload:
    """400 pupils in 48 classes in 12 schools, centred."""
    sample, plate, dist, *_ = lib

    def model(school, form, y):
        mu, sigma = sample("mu", dist.Normal(0.0, 5.0)), sample("sigma", dist.LogNormal(0.0, 0.5))
        between, within = (sample(name, dist.HalfNormal(1.0)) for name in ("between", "within"))
        with plate("schools", 12):
            upper = sample("upper", dist.Normal(mu, between))
        with plate("classes", 48):
            lower = sample("lower", dist.Normal(upper[school], within))
        with plate("pupils", len(y)):
            sample("y", dist.Normal(lower[form], sigma), obs=y)

    def simulate(rng):
        school, form = rng.integers(12, size=48), rng.integers(48, size=400)
        upper = rng.normal(rng.normal(0, 5), abs(rng.normal()), 12)
        return (
            school,
            form,
            rng.normal(rng.normal(upper[school], abs(rng.normal()))[form], rng.lognormal(0, 0.5)),
        )

    return model, simulate


WORKLOADS |= {each.__name__: each for each in (radon_studies, seeds_studies, nested)}
WORKLOADS |= {f"{outcome}_slopes": partial(slopes, outcome) for outcome in ("normal", "binary", "count")}
FUNNELS |= {"seeds_studies": ["b"], "nested": ["upper", "lower"]}
COUNTS = {
    "eight_schools": 200,
    "growth_groups": 200,
    "radon_studies": 100,
    "seeds_studies": 100,
    "crossed": 100,
    "volatility": 30,
    "normal_slopes": 100,
    "binary_slopes": 50,
    "count_slopes": 50,
    "nested": 100,
}


def numpyro_rate(name: str) -> float:
    draws, seconds = timed(peers.compiled_nuts(name, range(1, COMPARED + 1)))
    return least_ess(varying(draws)).sum() / seconds


def references(name: str) -> dict[str, np.ndarray]:
    if name == "seeds_studies":  # `compiled_nuts` starts at the prior's median, where this density overflows
        each = [reference(name, seed) for seed in range(1, COMPARED + 1)]
        return {site: np.stack([draws[site] for draws in each], 1) for site in each[0]}
    path = RESULTS / "references" / f"{name}_multilevel.npz"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        np.savez(path, **peers.compiled_nuts(name, range(1, COMPARED + 1), as_reference=True)())
    return varying(dict(np.load(path)))


def varying(draws):
    """The draws without the constant entries of a Cholesky factor."""
    return {site: value[..., 1, :1] if site == "correlation" else value for site, value in draws.items()}


def trained(name: str) -> tuple[pa.FlowGuide, float]:
    """The guide sees the data of seed 0, which for radon and seeds are the real ones."""
    model, data = load(name.removesuffix("_studies"))
    path = RESULTS / f"multilevel_{name}.safetensors"

    def train() -> float:
        guide, seconds = timed(lambda: pa.FlowGuide(model).fit(data(0), seed=0, disable_progbar=True))
        guide.save(path)
        return seconds

    seconds = cached("multilevel_training", name, train)
    return pa.load(path, model), seconds


def raw_figures(guide: pa.FlowGuide, name: str) -> dict[str, float]:
    """Median errors and efficiencies of the raw draws; and of the same fits with a normal for the network."""
    datasets = [pa.Arguments(*load(name)[1](seed)) for seed in range(1, COMPARED + 1)]
    program, found, rng = guide.reader.as_trained(guide.trained, datasets[0]), guide.trained, generator(0)
    ((_, data),) = read(program, datasets, many=True)
    joint, exact, figures = JointDensity(program, data), references(name), {}
    q = found.amortizer(joint).q
    normal = torch.distributions.MultivariateNormal(q.fit.loc[:, None], scale_tril=q.fit.scale[:, None])
    hyper = normal.sample((4000,))[:, :, 0].transpose(0, 1)
    z, log_q = q.fit.complete(rng, hyper)
    proposals = {"": q.sample_and_log_prob(rng, 4000), ", no network": (z, log_q + normal.log_prob(hyper))}
    for label, (z, log_q) in proposals.items():
        weights = (joint(z) - log_q).double().softmax(1)
        figures[f"raw error{label}"] = statistics.median(errors(program.complete(data, z), exact))
        figures[f"efficiency{label}"] = float((1 / weights.square().sum(1)).median() / 4000)
    return figures


def errors(draws, exact) -> list[float]:
    """`draws` are (data set, draw, *site), and `exact` (draw, data set, *site)."""
    draws = varying(draws)
    return [
        quartile_error({site: draws[site][row] for site in exact}, {s: x[:, row] for s, x in exact.items()})
        for row in range(COMPARED)
    ]


def measure(name: str) -> dict[str, float]:
    guide, training = trained(name)
    datasets = [load(name)[1](seed) for seed in range(1, COUNTS[name] + 1)]
    amortized = pa.Amortized(guide, 1000, seed=0, disable_progbar=True)
    with warnings.catch_warnings(action="ignore", category=pa.PosteriorWarning):
        amortized.run_many(datasets[:2])
        seconds = timed(lambda: amortized.run_many(datasets))[1]
    draws, checks = amortized.get_samples(), amortized.diagnostics()
    passed = checks["verdict"] == "pass"
    rate = (least_ess(varying(draws)) * passed).sum() / seconds
    refined = errors({site: value.transpose(0, 1) for site, value in draws.items()}, references(name))
    return {
        "data sets": len(datasets),
        "training, s": training,
        **raw_figures(guide, name),
        "refined error": statistics.median(refined),
        "passed by the guide": (passed & (checks["proposal"] == "guide")).mean(),
        "passed": passed.mean(),
        "ms a data set": 1000 * seconds / len(datasets),
        "times NumPyro": rate / cached("multilevel_numpyro", name, lambda: numpyro_rate(name)),
    }


def many_groups(count: int) -> dict[str, object]:
    """One data set of `growth_groups` with more subjects, from the guide that was trained on 20."""
    guide, rng = trained("growth_groups")[0], np.random.default_rng(0)
    t, own = np.linspace(-1, 1, 6), rng.normal([1.0, -1.0], [1.0, 0.5], (count, 2))
    data = [torch.tensor(x).float() for x in (t, rng.normal(own[:, :1] + own[:, 1:] * t, 0.6))]
    amortized = pa.Amortized(guide, 1000, seed=0, disable_progbar=True)
    amortized.run(data[0], data[1][:20])
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    raw = timed(lambda: guide.posterior(*data).sample(1000))[1]
    checked = timed(lambda: amortized.run(*data))[1]
    memory = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024
    checks = {name: amortized.diagnostics()[name] for name in ("verdict", "proposal", "efficiency")}
    return {"groups": count, "raw draws, s": raw, "checked run, s": checked, "added MB": memory, **checks}


if __name__ == "__main__":
    torch.set_num_threads(1)
    names = sys.argv[1:] or [*COUNTS, "groups"]
    if "groups" in names:  # first, since each new process starts with its parent's peak memory
        with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
            pool.submit(many_groups, 20).result()  # trains the guide
            print_table(list(pool.map(many_groups, (100, 1000, 10_000))))
    if workloads := [name for name in names if name != "groups"]:
        print_table([{"workload": n} | cached("multilevel", n, partial(measure, n)) for n in workloads])
