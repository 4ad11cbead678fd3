"""A zoo of small models, each given as it is and with a guide, against references from plain Pyro.

python -m examples.benchmarks.zoo path/to/zoo.py [name ...]

The file defines ZOO, which maps each name to a function that returns (model, arguments).
"""

import argparse
import runpy
import warnings
from functools import partial

import pandas as pd
import pyro
import torch
from pyro import poutine
from pyro.infer import MCMC, NUTS

import pyro_amortize as pa
from examples.benchmarks.harness import cached, print_table, timed

SHOWN = ("verdict", "method", "proposal", "efficiency")
# NUTS is wrong on these, or cannot run, so prior draws are weighed by the likelihood instead.
WEIGHED = {
    "dependent_support",
    "branch",
    "numpy_inside",
    "inplace_fill",
    "raw_torch_noise",
    "raw_numpy_noise",
    "changepoint",
}
SAME_POSTERIOR = {"subsampled": "sizeless_plate"}  # NUTS would see another subsample at each step
SORTED_SITE = {"mixture": "loc", "hmm": "loc"}  # labels switch, so only the sorted locations compare


def weighed_prior(model, args, count):
    traces = (poutine.trace(model).get_trace(*args) for _ in range(count))
    draws, log_weights = [], []
    for trace in traces:
        sites = [
            site
            for site in trace.nodes.values()
            if site["type"] == "sample" and site["fn"].__class__.__name__ != "_Subsample"
        ]
        draws.append({site["name"]: site["value"] for site in sites if not site["is_observed"]})
        log_weights.append(
            sum(site["fn"].log_prob(site["value"]).sum() for site in sites if site["is_observed"])
        )
    picks = torch.multinomial(torch.stack(log_weights).softmax(0), 4000, replacement=True)
    return {name: torch.stack([draws[pick][name] for pick in picks]) for name in draws[0]}


def reference(zoo, name, effort):
    pyro.set_rng_seed(0)
    pyro.clear_param_store()
    model, args = zoo[SAME_POSTERIOR.get(name, name)]()
    if name in WEIGHED:
        return quantiles(name, weighed_prior(model, args, 10_000 * effort))
    if name == "improper":  # NUTS cannot draw a start from a flat prior, and the posterior is a normal
        (y,) = args
        return quantiles(name, {"mu": y.mean() + torch.randn(100_000) / len(y) ** 0.5})
    depth = 5 if effort == 1 else 10
    kernel = NUTS(
        model, max_tree_depth=depth, max_plate_nesting=1, jit_compile=True, ignore_jit_warnings=True
    )
    mcmc = MCMC(kernel, num_samples=400 * effort, warmup_steps=100 * effort, disable_progbar=True)
    mcmc.run(*args)
    draws = {site: value for site, value in mcmc.get_samples().items() if not site.endswith("_unobserved")}
    return quantiles(name, draws)


def quantiles(name, draws):
    """Centre and spread that heavy tails cannot spoil: the 16%, 50% and 84% points."""
    if name in SORTED_SITE:
        draws = {"sorted": draws[SORTED_SITE[name]].sort().values}
    levels = torch.tensor([0.16, 0.5, 0.84], dtype=torch.float64)
    return {
        site: value.detach().double().reshape(len(value), -1).quantile(levels, 0)
        for site, value in draws.items()
    }


def ours(zoo, name, steps, with_guide):
    pyro.clear_param_store()
    model, args = zoo[name]()
    options = {"max_steps": steps, "seed": 0, "disable_progbar": True}
    try:
        subject = pa.FlowGuide(model).fit(args, **options) if with_guide else model
        mcmc = pa.Amortized(subject, 2000, seed=0, disable_progbar=True, fit_options=options)
        _, seconds = timed(partial(mcmc.run, *args))
    except pa.UnsupportedModelError as error:
        return {"verdict": "refused", "reason": str(error)}
    checks = {key: mcmc.diagnostics()[key] for key in SHOWN}
    return checks | {"seconds": seconds, "quantiles": quantiles(name, mcmc.get_samples())}


def row(zoo, name, steps, with_guide):
    label = {"model": name, "given": "guide" if with_guide else "model"}
    found = cached("zoo", f"{name} {label['given']} {steps}", partial(ours, zoo, name, steps, with_guide))
    if found["verdict"] == "refused":
        return label | {"verdict": "refused", "right": False}
    for effort in (1, 10):  # a short reference is too noisy to convict
        truth = cached(f"zoo_references_{effort}", name, partial(reference, zoo, name, effort))
        scores = errors(found["quantiles"], truth)
        if (is_right := max(scores.values()) <= 0.3) or found["verdict"] == "fail":
            break
    return label | {key: found[key] for key in (*SHOWN, "seconds")} | scores | {"right": is_right}


def errors(found, truth):
    a, b = (torch.cat([torch.tensor(side[site]) for site in truth], 1) for side in (found, truth))
    varies = b[2] - b[0] > 1e-6  # a correlation factor has constant entries
    a, b = a[:, varies], b[:, varies]
    return {
        "centre": ((a[1] - b[1]) / (b[2] - b[0]) * 2).abs().max().item(),
        "spread": ((a[2] - a[0]) / (b[2] - b[0]) - 1).abs().max().item(),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path")
    parser.add_argument("names", nargs="*")
    parser.add_argument("--steps", type=int, default=50, help="max_steps for each guide")
    options = parser.parse_args()
    zoo = runpy.run_path(options.path)["ZOO"]
    warnings.simplefilter("ignore")
    names = options.names or zoo
    table = pd.DataFrame([row(zoo, name, options.steps, guide) for guide in (False, True) for name in names])
    print_table(table)
    print(table.groupby(["given", "right", "verdict", "method", "proposal"], dropna=False).size())
    print(table.groupby("given")[["efficiency", "seconds"]].median())


if __name__ == "__main__":
    main()
