"""From a CSV of trials to a table and a plot: each subject's threshold in a detection task.

python -m examples.subjects [trials.csv]

The CSV has one row for each trial, with the columns `subject`, `level` (of the stimulus, in dB) and `said`
(1 for "yes", 0 for "no"). Commas, semicolons or tabs may part them. With no file, 40 subjects are simulated.
"""

import argparse

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist

import pyro_amortize as pa
from examples.csv_files import add_options, given, read_table


def model(level, said=None):
    threshold = pyro.sample("threshold", dist.Normal(0.0, 5.0))
    width = pyro.sample("width", dist.LogNormal(0.7, 0.5))
    with pyro.plate("trials", len(level)):
        pyro.sample("said", dist.Bernoulli(logits=(level - threshold) / width), obs=said)


def simulate_trials(num_subjects=40):
    rng, parts = np.random.default_rng(0), []
    for index in range(num_subjects):
        level = rng.uniform(-12, 12, rng.integers(20, 120)).round(1)
        said = level > rng.logistic(rng.normal(0, 3), rng.lognormal(0.7, 0.5), len(level))
        parts.append(pd.DataFrame({"subject": f"S{index + 1:02d}", "level": level, "said": said.astype(int)}))
    return pd.concat(parts)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", nargs="?", help="a CSV of trials")
    add_options(parser)
    path = (options := parser.parse_args()).path
    try:
        trials = (
            simulate_trials()
            if path is None
            else read_table(path, "subject", ["level", "said"], **given(options))
        )
        subjects = pa.split(trials, by="subject", level="level", said="said")
    except (OSError, ValueError) as error:
        parser.error(f"cannot read {path}: {error}")

    mcmc = pa.Amortized(model, seed=0)
    mcmc.run_many(subjects, errors="skip")
    mcmc.summary()

    table = mcmc.table()
    print(table.head(6).to_string(float_format="{:.2f}".format))
    table.to_csv("subjects_table.csv")
    pa.diagnostics.plot_forest(mcmc)[0].figure.savefig("subjects.png", dpi=110)
    print("Saved subjects_table.csv and subjects.png")


if __name__ == "__main__":
    main()
