"""How often calibration fails an exact posterior, and how often it catches planted errors.

    python -m examples.benchmarks.diagnostic_power --output power.jsonl

Each repeat is appended to the output, so a run that was stopped goes on where it left off. Every case is
judged twice, with the log likelihood and without it. The model is the regression

    beta ~ Normal([2, 0], [3, 1]),  sigma ~ Gamma(1, 1),  x_i ~ Normal(0, 1),
    y_i ~ Normal(beta[0] + beta[1] x_i, sigma),  i = 1..10,

which is conjugate given sigma, so a fine grid over log sigma gives exact draws. The coefficients' posterior
correlation is weak and takes its sign from the data, so one more case centres x at 1, which makes it strong.
"""

import argparse
import json
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyro_amortize.diagnostics.calibration import assess
from pyro_amortize.randomness import seeded

ROWS = 10
PRIOR_MEAN = torch.tensor([2.0, 0.0], dtype=torch.float64)
PRIOR_SD = torch.tensor([3.0, 1.0], dtype=torch.float64)


def draw_prior(*shape: int) -> Tensor:
    """(beta[0], beta[1], sigma) along the last axis."""
    beta = PRIOR_MEAN + PRIOR_SD * torch.randn(*shape, 2, dtype=torch.float64)
    return torch.cat([beta, torch.empty(*shape, 1, dtype=torch.float64).exponential_()], -1)


def draw_posterior(design: Tensor, y: Tensor, num_draws: int) -> Tensor:
    """The singular vectors of the scaled design make the coefficients independent given sigma."""
    left, singular, right = torch.linalg.svd(design * PRIOR_SD, full_matrices=False)
    centred = y - design @ PRIOR_MEAN
    along = (centred[:, None] @ left)[:, 0]
    across = (centred - (left @ along[..., None])[..., 0]).square().sum(-1, keepdim=True)

    offsets = torch.linspace(-2.5, 3.5, 601, dtype=torch.float64)
    grid = 0.5 * (across / (ROWS - 2)).log() + offsets
    variance = (2 * grid).exp()[..., None] + singular[:, None] ** 2
    log_density = grid - grid.exp() - (ROWS - 2) * grid - across / 2 * (-2 * grid).exp()
    log_density -= (variance.log() + along[:, None] ** 2 / variance).sum(-1) / 2
    cells = grid.gather(1, torch.multinomial(log_density.softmax(1), num_draws, replacement=True))
    sigma = (cells + (torch.rand_like(cells) - 0.5) * (offsets[1] - offsets[0])).exp()[..., None]

    variance = sigma**2 + singular[:, None] ** 2
    rotated = (singular * along)[:, None] / variance + sigma / variance.sqrt() * torch.randn_like(variance)
    return torch.cat([PRIOR_MEAN + PRIOR_SD * (rotated @ right), sigma], -1)


def plant(exact: Tensor) -> dict[str, Tensor]:
    """Errors of location and width go into one parameter only, the slope, which is the harder case."""
    datasets, draws, _ = exact.shape
    is_slope = torch.tensor([False, True, False])
    mean, sd = exact.mean(1, keepdim=True), exact.std(1, keepdim=True)
    return {
        "exact": exact,
        "exact, resampled from a fifth as many": exact[:, torch.randint(draws // 5, (draws,))],
        "slope shifted by 0.3 sd": exact.where(~is_slope, exact + 0.3 * sd),
        "slope 25% too narrow": exact.where(~is_slope, mean + 0.75 * (exact - mean)),
        "slope 25% too wide": exact.where(~is_slope, mean + 1.25 * (exact - mean)),
        "the prior": draw_prior(datasets, draws),
        "correlation removed": torch.stack([exact[:, torch.randperm(draws), i] for i in range(3)], -1),
    }


def repeat(seed: int, num_datasets: int, num_draws: int, x_centre: float) -> list[dict]:
    with seeded(seed):
        truth = draw_prior(num_datasets)
        x = x_centre + torch.randn(num_datasets, ROWS, dtype=torch.float64)
        y = truth[:, :1] + truth[:, 1:2] * x + truth[:, 2:] * torch.randn_like(x)
        design = torch.stack([torch.ones_like(x), x], -1)
        cases = plant(draw_posterior(design, y, num_draws))
    if x_centre:
        cases = {f"correlation removed, x centred at {x_centre}": cases["correlation removed"]}

    # The data's plain moments stand in for a guide's summaries.
    fit = torch.linalg.lstsq(design, y[..., None]).solution[..., 0]
    residual = (y - (design @ fit[..., None])[..., 0]).square().sum(1)
    moments = [x.mean(1), y.mean(1), x.std(1).log(), y.std(1).log(), fit[:, 1], residual.log()]

    def log_likelihood(values: Tensor) -> Tensor:
        gap, sigma = values[..., :2] - fit[:, None], values[..., 2]
        squares = residual[:, None] + ((gap @ (design.mT @ design)) * gap).sum(-1)
        return -ROWS * sigma.log() - squares / (2 * sigma**2)

    records = []
    for case, draws in cases.items():
        densities = log_likelihood(truth[:, None])[:, 0], log_likelihood(draws)
        for column, density in (("with likelihood", lambda d=densities: d), ("without", None)):
            fitted = SimpleNamespace(
                truth={"beta": truth[:, :2], "sigma": truth[:, 2]},
                draws={"beta": draws[..., :2], "sigma": draws[..., 2]},
                observed={"x": x, "y": y},
                summaries=torch.stack(moments, 1),
                log_likelihood=density,
            )
            start = time.process_time()
            with seeded(seed):
                report = assess(np.random.default_rng(0), fitted, None, 0.05)
            seconds = time.process_time() - start
            records.append({"case": case, "column": column, "failed": not report.passed, "seconds": seconds})
    return records


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--output", type=Path, required=True, help="a JSON-lines file to append to")
    parser.add_argument("--repeats", type=int, default=200)
    parser.add_argument("--datasets", type=int, default=500)
    parser.add_argument("--draws", type=int, default=1000)
    args = parser.parse_args()

    lines = args.output.read_text().splitlines() if args.output.exists() else []
    done = {tuple(entry["key"]): entry["records"] for entry in map(json.loads, lines)}
    keys = [(seed, args.datasets, args.draws) for seed in range(args.repeats)]
    for key in keys:
        if key not in done:
            done[key] = repeat(*key, x_centre=0) + repeat(*key, x_centre=1)
            with args.output.open("a") as file:
                file.write(json.dumps({"key": key, "records": done[key]}) + "\n")

    table = pd.DataFrame([record for key in keys for record in done[key]])
    print(f"Percent of {args.repeats} repeats that failed: {args.datasets} data sets, {args.draws} draws")
    print((100 * table.pivot_table("failed", "case", "column", sort=False)).round(1).to_string())
    print(f"Median CPU time of one report: {table['seconds'].median():.3f} s")


if __name__ == "__main__":
    main()
