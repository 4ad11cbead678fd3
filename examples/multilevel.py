"""Learning curves of pupils: a multilevel model from a DataFrame, its shrinkage, and its calibration.

    python -m examples.multilevel [scores.csv]

The CSV has a row for each test, with the columns pupil, week and score. Without one, a study is made up.
"""

import argparse
import time

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch

import pyro_amortize as pa
from examples.csv_files import add_options, complete_rows, given, read_table


def model(num_pupils, pupil, week, score):
    """Each pupil has a level and a trend. Both data columns are standardised."""
    mean = pyro.sample("mean", dist.Normal(torch.zeros(2), 1.0).to_event(1))
    spread = pyro.sample("spread", dist.HalfNormal(torch.ones(2)).to_event(1))
    correlation = pyro.sample("correlation", dist.LKJCholesky(2, 2.0))
    noise = pyro.sample("noise", dist.LogNormal(-0.7, 0.5))
    with pyro.plate("pupils", num_pupils):
        line = pyro.sample("line", dist.MultivariateNormal(mean, scale_tril=spread[:, None] * correlation))
    with pyro.plate("tests", len(score)):
        pyro.sample("score", dist.Normal(line[pupil, 0] + line[pupil, 1] * week, noise), obs=score)


def made_up(num_pupils=24):
    """Pupils who sat 2 to 12 of the weekly tests."""
    rng, frames = np.random.default_rng(0), []
    for number in range(num_pupils):
        week = np.sort(rng.choice(12, rng.integers(2, 13), replace=False))
        level, trend = rng.multivariate_normal([55, 1.5], [[64, 3], [3, 0.6]])
        score = level + trend * (week - 5.5) + rng.normal(0, 6, len(week))
        frames.append(pd.DataFrame({"pupil": f"P{number:02d}", "week": week, "score": score.round()}))
    return pd.concat(frames, ignore_index=True)


def plot_shrinkage(frame, lines):
    """Arrows from each pupil's own least-squares line to the posterior mean."""
    figure, axis = plt.subplots(figsize=(6.5, 5), layout="constrained")
    for code, own in frame.groupby("code"):
        if own["week"].nunique() > 1:
            alone = np.polyfit(own["week"], own["score"], 1)[::-1]
            axis.annotate("", lines[code], alone, arrowprops={"arrowstyle": "->", "color": "0.6"})
            dots = axis.scatter(*alone, s=8 * len(own), facecolors="none", edgecolors="C1")
    means = axis.scatter(*lines.T, s=14, color="C0")
    axis.legend([dots, means], ["each pupil alone (area: number of tests)", "posterior mean"])
    axis.set(xlabel="level (sds of the scores)", ylabel="trend (sds of the scores, for one sd of the weeks)")
    return figure


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", nargs="?", help="a CSV of scores")
    parser.add_argument("--studies", type=int, default=500, help="how many to simulate for the calibration")
    add_options(parser)
    options = parser.parse_args()
    try:
        frame = (
            read_table(options.path, "pupil", ["week", "score"], **given(options))
            if options.path
            else made_up()
        )
    except (OSError, ValueError) as error:
        parser.error(f"cannot read {options.path}: {error}")
    frame = complete_rows(frame)
    frame["code"], names = pd.factorize(frame["pupil"])
    for column in ("week", "score"):
        frame[column] = (frame[column] - frame[column].mean()) / frame[column].std()
    columns = [torch.tensor(frame[column].to_numpy("float32")) for column in ("week", "score")]
    arguments = (len(names), torch.tensor(frame["code"].to_numpy()), *columns)

    guide = pa.FlowGuide(model).fit(arguments, seed=0)
    print(guide.explain())
    mcmc = pa.Amortized(guide, seed=0)
    mcmc.run(*arguments)
    print(mcmc.table().filter(regex="^(?!line)", axis=0).to_string(float_format="{:.2f}".format))
    plot_shrinkage(frame, mcmc.get_samples()["line"].mean(0).numpy()).savefig("shrinkage.png", dpi=110)

    # The same pupils and weeks, with everything else drawn from the prior.
    began = time.process_time()
    report = pa.diagnostics.calibrate(mcmc, arguments, num_datasets=options.studies, seed=0)
    print(report)
    print(
        f"{options.studies} studies took {time.process_time() - began:.0f} CPU seconds. Saved shrinkage.png"
    )


if __name__ == "__main__":
    main()
