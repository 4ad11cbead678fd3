"""Data far from the training simulations, the log evidence, and what a hopeless posterior costs.

python -m examples.benchmarks.robustness
"""

from typing import Any

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

import pyro_amortize as pa
from examples.benchmarks.harness import cached, log_sd_ratio, mean_error, print_table, timed, trained
from examples.benchmarks.problems import (
    PROBLEMS,
    SCHOOL_EFFECTS,
    SCHOOL_ERRORS,
    awkward_regressions,
    exact_schools,
)
from examples.benchmarks.problems import exact_regression as exact
from pyro_amortize.guides.guide import Guide

REPEATS = 4


def awkward(family: type[Guide]) -> list[dict[str, Any]]:
    """For each kind of data, the worst of a few data sets."""
    guide = trained("regression", family, None if family is pa.FlowGuide else 100)[0]
    mcmc = pa.Amortized(guide, seed=0, disable_progbar=True)
    cases = [case for seed in range(REPEATS) for case in awkward_regressions(seed).items()]
    datasets = [data for _, data in cases]
    mcmc.run_many(datasets)
    samples, checks = mcmc.get_samples(), mcmc.to_arviz().checks
    rows = []
    for kind in dict(cases):
        places = [index for index, (name, _) in enumerate(cases) if name == kind]
        pairs = [
            ({site: value[:, i] for site, value in samples.items()}, exact(*datasets[i][1:], 20_000)[0])
            for i in places
        ]
        rows.append(
            {"guide": family.__name__, "data": kind}
            | {"passed": int((checks["verdict"][places] == "pass").sum())}
            | {"methods": ", ".join(sorted(set(checks["method"].values[places])))}
            | {"mean error": max(mean_error(*pair) for pair in pairs)}
            | {"log sd ratio": max(log_sd_ratio(*pair) for pair in pairs)}
        )
    return rows


def evidence() -> dict[str, Any]:
    datasets = PROBLEMS["regression"].simulate(300, seed=2)[0]
    mcmc = pa.Amortized(trained("regression")[0], seed=0, disable_progbar=True)
    mcmc.run_many(datasets)
    checks = mcmc.to_arviz().checks
    gaps = abs(checks["log_evidence"] - [exact(x, y, 1)[1] for _, x, y in datasets])
    errors = gaps / checks["log_evidence_se"]
    return {
        "data sets": len(datasets),
        "within 3 errors": int((errors <= 3).sum()),
        "rms, in errors": float((errors**2).mean() ** 0.5),
        "worst, in errors": float(errors.max()),
        "worst, in nats": float(gaps.max()),
    }


def unidentified(y: Tensor) -> None:
    """Flat priors on two terms whose sum alone is observed: the posterior is improper."""
    terms = pyro.sample("terms", dist.Normal(torch.zeros(2), 1.0).to_event(1).mask(False))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(terms.sum(-1), 10.0), obs=y)


def centred(y: Tensor, sigma: Tensor = SCHOOL_ERRORS) -> None:
    mu = pyro.sample("mu", dist.Normal(0.0, 5.0))
    tau = pyro.sample("tau", dist.HalfCauchy(5.0))
    with pyro.plate("school", len(y)):
        pyro.sample("y", dist.Normal(pyro.sample("theta", dist.Normal(mu, tau)), sigma), obs=y)


def untrained(model: Any) -> dict[str, Any]:
    mcmc = pa.Amortized(model, seed=0, disable_progbar=True)
    seconds = timed(lambda: mcmc.run(SCHOOL_EFFECTS))[1]
    row = {"model": model.__name__, "seconds": seconds}
    row |= {name: mcmc.diagnostics()[name] for name in ("verdict", "method")}
    if model is not centred:
        return row | {"mean error": ""}
    reference = exact_schools(SCHOOL_ERRORS, SCHOOL_EFFECTS, 20_000)
    return row | {
        "mean error": mean_error(mcmc.get_samples(), {site: reference[site] for site in ("mu", "tau")})
    }


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    models = (unidentified, centred)
    print_table([cached("robustness", m.__name__, lambda m=m: untrained(m)) for m in models])
    print()
    print_table([cached("robustness", "evidence", evidence)])
    for family in (pa.FlowGuide, pa.ConsistencyGuide):
        print()
        print_table(cached("robustness", family.__name__, lambda family=family: awkward(family)))
