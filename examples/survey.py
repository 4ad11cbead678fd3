"""A survey of 10,000 answers, from a prior check to poststratified estimates for each region.

    python -m examples.survey

The survey is made up, and reaches too many old people. The census also has a region that it missed.
"""

import time

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch
import xarray as xr

import pyro_amortize as pa

REGIONS, AGES, SCHOOLS = 21, 5, 4


def model(frame):
    logits = pyro.sample("level", dist.Normal(0.0, 1.0))
    for factor in ("region", "age", "school"):
        codes = torch.tensor(frame[factor].to_numpy())
        spread = pyro.sample(f"{factor}_sd", dist.HalfNormal(0.5))
        with pyro.plate(f"{factor}s", int(codes.max()) + 1):
            logits = logits + pyro.sample(factor, dist.Normal(0.0, spread))[codes]
    with pyro.plate("rows", len(frame)):
        share = pyro.deterministic("share", logits.sigmoid(), event_dim=0)
        agrees = torch.tensor(frame["agrees"].to_numpy()).float() if "agrees" in frame else None
        pyro.sample("agrees", dist.Bernoulli(share), obs=agrees)


def made_up(rng: np.random.Generator) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The survey, and a census with each cell's number of people and true share."""
    levels = {"region": REGIONS, "age": AGES, "school": SCHOOLS}
    census = pd.MultiIndex.from_product(map(range, levels.values()), names=levels).to_frame(index=False)
    logits = (
        rng.normal(0, 0.4, REGIONS)[census["region"]] - 0.35 * (census["age"] - 2) + 0.15 * census["school"]
    )
    census = census.assign(people=rng.gamma(4, 2500, len(census)).round(), truth=1 / (1 + np.exp(-logits)))
    reach = census["people"] * (1 + census["age"]) ** 2 * (census["region"] < REGIONS - 1)
    survey = census.sample(10_000, replace=True, weights=reach, random_state=rng).reset_index(drop=True)
    return survey[list(levels)].assign(agrees=rng.random(len(survey)) < survey["truth"]), census


def main() -> None:
    began = time.perf_counter()
    pyro.set_rng_seed(0)
    survey, census = made_up(np.random.default_rng(0))

    prior = pa.prior_predictive(model, survey, num_samples=200)
    low, high = prior.prior_predictive["agrees"].mean("rows").quantile([0.05, 0.95]).values
    print(f"The prior expects {low:.0%} to {high:.0%} to agree, and {survey['agrees'].mean():.0%} did.\n")

    mcmc = pa.Amortized(model, seed=0)
    mcmc.run(survey)
    mcmc.summary(var_names=["level", "region_sd", "age_sd", "school_sd"])
    print(f"\n{pa.diagnostics.loo(mcmc)}")

    share = mcmc.predict(census)["share"]
    people, region = (
        xr.DataArray(census[column].to_numpy(), dims="rows", name=column) for column in ("people", "region")
    )
    estimates = (share * people).groupby(region).sum() / people.groupby(region).sum()
    lower, middle, upper = estimates.quantile([0.05, 0.5, 0.95], ("chain", "draw")).values

    truth = (census["truth"] * census["people"]).groupby(census["region"]).sum() / census.groupby("region")[
        "people"
    ].sum()
    figure, ax = plt.subplots(figsize=(8, 4), layout="constrained")
    ax.errorbar(
        truth.index, middle, [middle - lower, upper - middle], fmt="o", label="poststratified, 90% interval"
    )
    ax.plot(survey.groupby("region")["agrees"].mean(), "x", color="0.4", label="the survey's own share")
    ax.plot(truth, "_", color="C3", markersize=14, label="truth")
    ax.set(xlabel="region (the last was not surveyed)", ylabel="share who agree", xticks=truth.index)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig("survey.png", dpi=110)
    print(f"\nSaved survey.png, after {time.perf_counter() - began:.0f} s.")


if __name__ == "__main__":
    main()
