"""An SIR model of two weeks of cases: is the inference faithful, and is the model adequate?

python -m examples.epidemic [cases.csv]

The CSV has the columns `date` (YYYY-MM-DD) and `cumulative_cases`, parted by commas, semicolons or tabs, and
one row a day. Its first 15 days are used. Germany's, from 1 March 2020, are in the JHU CSSE COVID-19 data
(Dong, Du and Gardner 2020).
"""

import argparse
import math
import warnings

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch

import pyro_amortize as pa
from examples.csv_files import add_options, given, read_columns

POPULATION, DAYS, LONGEST_DELAY = 83e6, 14, 24


def model(cases=None):
    lam = pyro.sample("lam", dist.LogNormal(math.log(0.4), 0.5))
    mu = pyro.sample("mu", dist.LogNormal(math.log(1 / 8), 0.2))
    delay = pyro.sample("D", dist.LogNormal(math.log(8), 0.2))
    infected = pyro.sample("I0", dist.Gamma(2.0, 1 / 20)).ceil()
    psi = pyro.sample("psi", dist.Exponential(1 / 5))
    susceptible, new = POPULATION - infected, [infected]
    for _ in range(DAYS + LONGEST_DELAY - 1):
        new.append((lam * infected * susceptible / POPULATION).minimum(susceptible))
        susceptible, infected = susceptible - new[-1], infected + new[-1] - mu * infected
    days = torch.arange(DAYS) + delay.round().clamp(0, LONGEST_DELAY).long()
    mean = torch.stack(new)[days].clamp_min(1e-3)
    with pyro.plate("day", DAYS):
        pyro.sample("cases", dist.NegativeBinomial(psi, logits=(mean / psi).log()), obs=cases)


def read_cases(path, **options):
    """Daily counts from a file of cumulative ones, or a ValueError that says what is wrong with it."""
    text = read_columns(path, ["date", "cumulative_cases"], **options).fillna("")
    dates = pd.to_datetime(text["date"], format="%Y-%m-%d", errors="coerce")
    if dates.isna().any():
        raise ValueError(f"the date {text['date'][dates.isna()].iloc[0]!r} is not written as YYYY-MM-DD")
    counts = pd.to_numeric(text["cumulative_cases"], errors="coerce")
    # 2.000 may mean two or two thousand.
    is_whole = (counts >= 0) & (counts % 1 == 0) & ~text["cumulative_cases"].str.fullmatch(r"\d+\.\d{3}")
    if not is_whole.all():
        raise ValueError(
            f"the count {text['cumulative_cases'][~is_whole].iloc[0]!r} is not a plain whole number"
        )
    totals = counts.set_axis(dates).sort_index().iloc[: DAYS + 1]
    if len(totals) <= DAYS or (totals.index.diff()[1:] != pd.Timedelta(days=1)).any():
        raise ValueError(f"it must start with {DAYS + 1} consecutive days, each once")
    if (totals.diff() < 0).any():
        raise ValueError(f"the cumulative count falls on {totals.diff().idxmin():%Y-%m-%d}")
    return torch.tensor(totals.diff().to_numpy()[1:], dtype=torch.float32)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", nargs="?", help="a CSV of cumulative cases")
    add_options(parser)
    path = (options := parser.parse_args()).path
    if path is None:
        print("No file was given, so a simulated series stands in for the real one.")
        cases = pa.Simulator(model).sample(1, seed=1)["cases"][0]
    else:
        try:
            cases = read_cases(path, **given(options))
        except (OSError, ValueError) as error:
            parser.error(f"cannot read {path}: {error}")

    guide = pa.FlowGuide(model, summary=pa.summaries.GRU(), observed=["cases"]).fit(seed=0)
    report = pa.diagnostics.calibrate(
        pa.Amortized(guide, refine=False, check=False), num_datasets=500, seed=0
    )
    print(report)
    np.ravel(report.plot_recovery())[0].figure.savefig("epidemic_recovery.png", dpi=110)

    figure, axes = plt.subplots(1, 2, figsize=(10, 4), sharey=True, layout="constrained")
    # A feed that is stuck on one figure is nothing that the model could produce.
    misspecified = torch.full((DAYS,), 5000.0)
    for axis, title, series in zip(axes, ("the series", "a stuck feed"), (cases, misspecified), strict=True):
        mcmc = pa.Amortized(guide, refine=False, check=False, seed=0)
        with warnings.catch_warnings(record=True, action="always") as caught:
            mcmc.run(series)
        predicted = mcmc.to_arviz(posterior_predictive=True).posterior_predictive["cases"]
        low, high = predicted.quantile([0.05, 0.95], ("chain", "draw")).values
        inside = int(((low <= series.numpy()) & (series.numpy() <= high)).sum())
        checks = mcmc.diagnostics()
        print(f"{title}: {inside} of {DAYS} days in the 90% band, outlier_p {checks['outlier_p']:.2g}")
        print(*(warning.message for warning in caught), sep="\n")
        axis.fill_between(range(DAYS), low, high, alpha=0.3, label="90% predictive band")
        axis.plot(series, "o", color="black", label="reported")
        axis.set(yscale="symlog", xlabel="day", title=f"{title}: {checks['verdict']}")
    axes[0].set_ylabel("new cases")
    axes[0].legend()
    figure.savefig("epidemic.png", dpi=110)

    checked = pa.Amortized(guide, seed=0)
    checked.run(cases)
    checked.summary()
    print("Saved epidemic.png and epidemic_recovery.png")


if __name__ == "__main__":
    main()
