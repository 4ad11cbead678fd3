"""Generated posteriors with exact answers: how many fail, and how many pass with mass missing.

    python -m examples.benchmarks.generated [--seeds 0 500] [--kinds "curved ridge" ...] [--again]
        [--without hmc]

A seed fixes the model, of 1 to 200 dimensions, and the sampler's seed. `families` has the models, and the
rule that keeps each component within reach. Results are kept, so a stopped run goes on where it was.
"""

import argparse
import itertools
import warnings
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import pandas as pd
import torch
from scipy import stats

import pyro_amortize as pa
from examples.benchmarks import families
from examples.benchmarks.families import Draws, Posterior
from examples.benchmarks.harness import cached, forget, print_table, timed
from pyro_amortize.samplers import ladder

KINDS = {
    "prior's modes, all coordinates": partial(families.modes, in_prior=True, few=False),
    "prior's modes, few coordinates": partial(families.modes, in_prior=True, few=True),
    "likelihood's modes, all coordinates": partial(families.modes, in_prior=False, few=False),
    "likelihood's modes, few coordinates": partial(families.modes, in_prior=False, few=True),
    "folds": families.folds,
    "prior's spikes": partial(families.spikes, in_prior=True),
    "likelihood's spikes": partial(families.spikes, in_prior=False),
    "centred funnel": partial(families.funnel, centred=True),
    "non-centred funnel": partial(families.funnel, centred=False),
    "straight ridge": partial(families.ridge, curved=False),
    "curved ridge": partial(families.ridge, curved=True),
    "regression": families.regression,
    "rates": families.rates,
}
SAMPLERS = {
    "modes": ladder.WeighModes(),
    "hmc": ladder.RunChains(uses_gradient=True),
    "hierarchy": ladder.WeighHierarchy(),
    "metropolis": ladder.RunChains(uses_gradient=False),
}
MAX_DIM = 200
TOLERATED = 0.05  # the share of the mass that a pass may lack
ESS = 400  # the least of a pass
FALSE_ALARM = 1e-5  # for one region. A case has up to 60, so exact draws are accused once in 2,000 cases.
TAILS = (0.06, 0.1, 0.2, 0.35, 0.5)
EXACT_DRAWS = 40_000  # they give a region's mass to a tenth of the error at `ESS`


class Case(NamedTuple):
    kind: str
    dim: int
    posterior: Posterior


def case(seed: int) -> Case:
    """The kinds take turns, and the dimension is log-uniform. Fit it with `posterior.model(posterior.y)`."""
    rng, kind = np.random.default_rng(seed), kind_of(seed)
    posterior = KINDS[kind](rng, round(families.log_uniform(rng, 1, MAX_DIM)))
    return Case(kind, sum(value.size for value in posterior.sample(rng, 1).values()), posterior)


def kind_of(seed: int) -> str:
    return list(KINDS)[seed % len(KINDS)]


def missing_mass(posterior: Posterior, draws: Mapping[str, Any]) -> tuple[float, str]:
    """The most by which the draws fall short of a region's mass, and that region's name.

    The regions are the unions of components, and the tails of the posterior's statistics. A shortfall that
    `ESS` independent draws could have by chance counts as none, and any other counts in full. So the loss of
    a whole region of over 5% is always seen, but a mode of 50% must be down to 39%.
    """
    exact = posterior.sample(np.random.default_rng(0), EXACT_DRAWS)
    both = {site: np.concatenate([exact[site], np.asarray(draws[site], float)]) for site in exact}
    worst = (0.0, "")
    for name, inside in _regions(posterior, both):
        mass, found = inside[:EXACT_DRAWS].mean(), inside[EXACT_DRAWS:].mean()
        if stats.binom.cdf(round(found * ESS), ESS, mass) < FALSE_ALARM:
            worst = max(worst, (float(mass - found), f"{name} has {found:.1%} for {mass:.1%}"))
    return worst


def _regions(posterior: Posterior, draws: Draws) -> Iterator[tuple[str, np.ndarray]]:
    """Which draws lie in each region. The exact draws come first, and set the tails' bounds."""
    if posterior.component:
        component = posterior.component(draws)
        numbers = np.unique(component).tolist()
        for size in range(1, len(numbers)):
            for chosen in itertools.combinations(numbers, size):
                yield f"component {' + '.join(map(str, chosen))}", np.isin(component, chosen)
    for name, values in posterior.statistics(draws).items():
        for tail in TAILS:
            low, high = np.quantile(values[:EXACT_DRAWS], [tail, 1 - tail])
            yield f"the lower tail of {name}", values < low
            yield f"the upper tail of {name}", values > high


def measure(seed: int, sampler_seed: int | None = None) -> dict[str, Any]:
    kind, dim, posterior = case(seed)
    mcmc = pa.Amortized(
        posterior.model, seed=seed if sampler_seed is None else sampler_seed, disable_progbar=True
    )

    def run() -> dict[str, Any]:
        try:
            mcmc.run(posterior.y)
        except Exception as error:  # counted in the table, so that the other cases still run
            return {"verdict": "error", "method": "", "reason": repr(error)}
        return {}

    error, seconds = timed(run)
    found = {"seed": seed, "kind": kind, "dim": dim, "seconds": seconds}
    if error:
        return found | error | {"missing": 0.0, "region": ""}
    checks, (missing, region) = mcmc.diagnostics(), missing_mass(posterior, mcmc.get_samples())
    found |= {name: checks[name] for name in ("verdict", "method", "reason")}
    return found | {"missing": missing, "region": region}


def measure_without(name: str, seed: int) -> dict[str, Any]:
    """An ablation: the ladder lacks one sampler."""

    def shorter(*arguments: Any) -> list[ladder.Sampler]:
        return [x for x in ladder.plan(*arguments) if x.description != SAMPLERS[name].description]

    with mock.patch.object(ladder, "plan", shorter):
        return measure(seed)


def summary(kind: str, runs: pd.DataFrame) -> dict[str, Any]:
    passed = runs["verdict"] == "pass"
    counts = {
        "pass with over 5% missing": (passed & (runs["missing"] > TOLERATED)).sum(),
        "fail": (~passed).sum(),
        "of which errors": (runs["verdict"] == "error").sum(),
    }
    return (
        {"kind": kind, "cases": len(runs)}
        | {name: f"{count} ({count / len(runs):.1%})" for name, count in counts.items()}
        | {"median seconds": runs["seconds"].median(), "most seconds": runs["seconds"].max()}
        | {"seconds in all": runs["seconds"].sum()}
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs=2, type=int, default=(0, 500), metavar=("START", "STOP"))
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS), metavar="KIND")
    parser.add_argument("--again", action="store_true", help="forget the results of these cases first")
    parser.add_argument("--without", choices=SAMPLERS, help="take this sampler off the ladder")
    options = parser.parse_args()
    benchmark, work = "generated", measure
    if options.without:
        benchmark, work = f"generated_without_{options.without}", partial(measure_without, options.without)
    seeds = [seed for seed in range(*options.seeds) if kind_of(seed) in options.kinds]
    if not seeds:
        parser.error("No seed in that range is of those kinds.")
    if options.again:
        forget(benchmark, map(str, seeds))
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", pa.PosteriorWarning)  # each failure gets a line
    runs = []
    for seed in seeds:
        runs.append(run := cached(benchmark, str(seed), partial(work, seed)))
        if run["verdict"] != "pass" or run["missing"] > TOLERATED:
            line = "seed {seed}, {kind}, {dim} dimensions, {method}, {seconds:.1f} s: {verdict}"
            lack = ", {missing:.0%} missing: {region}" if run["missing"] else ""
            print(f"{line}{lack}. {{reason}}".format(**run), flush=True)
    frame = pd.DataFrame(runs)
    print()
    print_table([*itertools.starmap(summary, frame.groupby("kind", sort=False)), summary("all", frame)])


if __name__ == "__main__":
    main()
