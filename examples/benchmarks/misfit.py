"""How often a simulator's guide flags data that the model cannot have made, and the power of `local_c2st`.

    python -m examples.benchmarks.misfit

The model is 100 normal trials of unknown mean and sd. For the local test, a right guide is given simulations
whose true mean is moved, or whose distance from the posterior's centre is stretched.
"""

import warnings

import numpy as np
import torch

import pyro_amortize as pa
from examples.benchmarks.harness import print_table
from examples.benchmarks.shapes import TASKS

TRIALS, DATASETS, REPEATS = 100, 1000, 40


def kinds(rng: np.random.Generator) -> dict[str, np.ndarray]:
    z, signs = rng.normal(size=(DATASETS, TRIALS)), rng.choice([-1, 1], (DATASETS, TRIALS))
    series = z.copy()
    for step in range(1, TRIALS):
        series[:, step] = 0.5 * series[:, step - 1] + 0.75**0.5 * z[:, step]
    return {
        "from the model": rng.normal(size=(DATASETS, 1)) + np.exp(rng.normal(0, 0.5, (DATASETS, 1))) * z,
        "five outliers at 6 sds": rng.permuted(z + 6 * (np.arange(TRIALS) < 5), axis=1),
        "skewed (gamma, shape 2)": (rng.gamma(2, size=z.shape) - 2) / 2**0.5,
        "bimodal (modes 4 sds apart)": (z + 2 * signs) / 5**0.5,
        "serial correlation of 0.5": series,
    }


def local_power(guide: pa.FlowGuide, shift: float, stretch: float) -> float:
    simulator, rejected = pa.Simulator(guide.model, (torch.zeros(TRIALS),)), 0
    for seed in range(REPEATS):
        stored = simulator.sample(2001, seed=seed)
        centre, sd = stored["x"].mean(1), stored["x"].std(1) / TRIALS**0.5
        stored["a"] = centre + stretch * (stored["a"] - centre) + shift * sd
        others = {name: value[1:] for name, value in stored.items()}
        rejected += not pa.diagnostics.local_c2st(guide, stored["x"][0], simulations=others, seed=seed).passed
    return rejected / REPEATS


def main() -> None:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", pa.PosteriorWarning)
    options = {"seed": 0, "disable_progbar": True}
    guide = pa.FlowGuide(TASKS["trials"].model).fit((torch.zeros(TRIALS),), num_simulations=10_000, **options)
    rows, many = [], pa.Amortized(guide, 20, **options)
    for kind, datasets in kinds(np.random.default_rng(0)).items():
        many.run_many([(x,) for x in torch.tensor(datasets).float()])
        rows.append({"data": kind, "flagged": float(np.mean(many.diagnostics()["verdict"] == "fail"))})
    print_table(rows)
    errors = {
        "none": (0, 1),
        "mean off by 0.25 sd": (0.25, 1),
        "mean off by 0.5 sd": (0.5, 1),
        "sd 25% too small": (0, 4 / 3),
    }
    print_table([{"error": name, "rejected": local_power(guide, *error)} for name, error in errors.items()])


if __name__ == "__main__":
    main()
