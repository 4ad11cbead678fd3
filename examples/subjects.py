"""From a CSV of trials to a table and a plot: each subject's threshold in a detection task.

python examples/subjects.py [trials.csv]

The CSV has one row for each trial, with the columns `subject`, `level` (of the stimulus, in dB) and `said`
(1 for "yes", 0 for "no"). Commas, semicolons or tabs may part them. With no file, 40 subjects are simulated.
"""

import argparse
import csv

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist

import pyro_amortize as pa

COLUMNS = ["subject", "level", "said"]


def model(level, said=None):
    threshold = pyro.sample("threshold", dist.Normal(0.0, 5.0))
    width = pyro.sample("width", dist.LogNormal(0.7, 0.5))
    with pyro.plate("trials", len(level)):
        pyro.sample("said", dist.Bernoulli(logits=(level - threshold) / width), obs=said)


def read_trials(path):
    """The trials, or a ValueError that says what is wrong with the file."""
    # As text, so that the subjects 007 and NA keep their names.
    text = pd.read_csv(path, sep=None, engine="python", encoding="utf-8-sig", dtype=str, na_filter=False)
    text = text.rename(columns=lambda name: name.strip().lower()).fillna("").map(str.strip)
    if not set(COLUMNS) <= set(text):
        raise ValueError(f"it needs the columns {COLUMNS} in its first line, but has {list(text)}")
    trials = text.loc[(text != "").any(axis=1), COLUMNS].replace("", np.nan)
    if trials.empty:
        raise ValueError("it has no trials")
    for name in ("level", "said"):
        numbers = pd.to_numeric(trials[name], errors="coerce")
        if len(bad := trials[name][numbers.isna()].dropna()):
            raise ValueError(f"the {name} {bad.iloc[0]!r} is not a number written like -1.5")
        trials[name] = numbers
    return trials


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
    path = parser.parse_args().path
    try:
        trials = simulate_trials() if path is None else read_trials(path)
        subjects = pa.split(trials, by="subject", level="level", said="said")
    except (OSError, ValueError, csv.Error) as error:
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
