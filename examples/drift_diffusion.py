"""Choices and response times of many subjects, with a NumPy simulator in place of a likelihood.

python -m examples.drift_diffusion [trials.csv]

The CSV has one row for each trial, with the columns `subject`, `choice` (0 or 1) and `rt` (in seconds). With
no file, 12 subjects are simulated. One trial's density is learned once, and kept in a file.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch

import pyro_amortize as pa
from examples.csv_files import add_options, complete_rows, given, read_table

RANGES = {"drift": dist.Uniform(-3.0, 3.0), "bound": dist.Uniform(0.5, 3.0), "delay": dist.Uniform(0.05, 0.8)}


def trials(rng, drift, bound, delay, dt=0.002):
    """Evidence starts midway between 0 and `bound`, and drifts until it meets one. Takes whole arrays."""
    choice, rt = np.zeros(len(drift)), np.array(delay, dtype=float)
    going, evidence = np.arange(len(drift)), bound / 2
    while len(going):
        top = bound[going]
        moved = evidence + drift[going] * dt + np.sqrt(dt) * rng.standard_normal(len(going))
        # A path may touch a bound between two steps. Leaving that out would make every trial too slow.
        touch = rng.exponential(dt / 2, len(going))
        upper, lower = (top - evidence) * (top - moved) < touch, evidence * moved < touch
        rt[going] += dt * np.where(upper | lower, rng.random(len(going)), 1)
        choice[going[upper]] = 1
        going, evidence = going[~(upper | lower)], moved[~(upper | lower)]
    return choice, rt


def hierarchy(likelihood):
    """The model of all subjects, for any `likelihood(drift, bound, delay)` of one trial."""

    def model(subject, y, num_subjects):
        mean_drift = pyro.sample("mean_drift", dist.Normal(0.0, 1.0))
        mean_log_bound = pyro.sample("mean_log_bound", dist.Normal(0.3, 0.3))
        mean_log_delay = pyro.sample("mean_log_delay", dist.Normal(-1.2, 0.3))
        sd = pyro.sample("sd", dist.LogNormal(torch.tensor([0.5, 0.15, 0.15]).log(), 0.4).to_event(1))
        with pyro.plate("subjects", num_subjects):
            drift = pyro.sample("drift", dist.Normal(mean_drift, sd[0]))
            bound = pyro.sample("bound", dist.LogNormal(mean_log_bound, sd[1]))
            delay = pyro.sample("delay", dist.LogNormal(mean_log_delay, sd[2]))
        with pyro.plate("trials", len(subject)):
            pyro.sample("y", likelihood(drift[subject], bound[subject], delay[subject]), obs=y)

    return model


def simulate_subjects(num_subjects, seed=0):
    """A frame of 40 to 120 trials for each subject."""
    rng = np.random.default_rng(seed)
    drift, log_bound, log_delay = rng.normal([0.8, 0.35, -1.2], [0.5, 0.15, 0.15], (num_subjects, 3)).T
    subject = np.repeat(np.arange(num_subjects), rng.integers(40, 121, num_subjects))
    choice, rt = trials(rng, drift[subject], np.exp(log_bound)[subject], np.exp(log_delay)[subject])
    return pd.DataFrame(
        {"subject": [f"S{i + 1:02d}" for i in subject], "choice": choice.astype(int), "rt": rt}
    )


def as_arguments(frame):
    codes, names = pd.factorize(frame["subject"])
    y = torch.tensor(frame[["choice", "rt"]].to_numpy(float), dtype=torch.float32)
    return torch.tensor(codes), y, len(names)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", nargs="?", help="a CSV of trials")
    add_options(parser)
    path = (options := parser.parse_args()).path
    try:
        frame = (
            simulate_subjects(12)
            if path is None
            else read_table(path, "subject", ["choice", "rt"], **given(options))
        )
        arguments = as_arguments(frame := complete_rows(frame))
    except (OSError, ValueError) as error:
        parser.error(f"cannot read {path}: {error}")

    saved = Path("drift_diffusion.safetensors")
    if not saved.exists():
        pa.LearnedLikelihood(trials, RANGES, batched=True).fit(num_simulations=200_000, seed=0).save(saved)

    mcmc = pa.Amortized(hierarchy(pa.load(saved)), seed=0)
    mcmc.run(*arguments)
    mcmc.summary()
    means = {name: mcmc.get_samples()[name].mean(0) for name in RANGES}
    print(pd.DataFrame(means, index=frame["subject"].unique()).round(2))


if __name__ == "__main__":
    main()
