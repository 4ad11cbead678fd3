"""Raw accuracy of the guides on sbibm (Lueckmann et al. 2021), from simulations alone.

    python -m examples.benchmarks.sbibm <data folder>
    python -m examples.benchmarks.sbibm <data folder> --guides FlowMatching --tasks two_moons
    python -m examples.benchmarks.sbibm <data folder> --rounds 4 --tasks slcp --observations 1 2

Draws and scores are kept in .results/, so a stopped run goes on where it was, and --exact scores the same
draws again with one fold of sbibm's own, slower classifier.
"""

import argparse
import math
from functools import partial
from itertools import pairwise, product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.model_selection import KFold
from sklearn.neural_network import MLPClassifier
from torch import Tensor

import pyro_amortize as pa
from examples.benchmarks.harness import RESULTS, cached, print_table, timed
from examples.benchmarks.sbibm_tasks import EXACT_SAMPLERS, TASK_NAMES, Task, from_prior, load_task
from pyro_amortize.randomness import seeded

GUIDES = ("Flow", "Score", "FlowMatching", "Consistency")
DRAWS, FROM_PRIOR = 10_000, 20


def quick_c2st(reference: Tensor, draws: Tensor, steps: int = 3000) -> list[float]:
    """The C2ST of each of several pairs of samples, (pairs, n, d). It is faster and stricter than sbibm's.

    The scaling, the network and the batches are sbibm's. It scores one fold of the five, and Adam takes a
    fixed number of steps at a falling rate.
    """
    pairs, count, size = reference.shape
    inputs = (torch.cat([reference, draws], 1) - reference.mean(1, True)) / reference.std(1, keepdim=True)
    with seeded(0):
        order = torch.randperm(2 * count)
        layers = [
            ((2 * torch.rand(pairs, a + 1, b) - 1) * math.sqrt(6 / (a + b))).requires_grad_()
            for a, b in pairwise([size, 10 * size, 10 * size, 1])
        ]
        test, train = order.tensor_split([2 * count // 5])
        batches = train[torch.randint(len(train), (steps, 200))]

    def margins(rows: Tensor) -> Tensor:
        hidden = inputs[:, rows].clamp(-30, 30)
        for index, layer in enumerate(layers):
            hidden = torch.baddbmm(layer[:, :1], hidden.relu() if index else hidden, layer[:, 1:])
        return hidden[..., 0] * torch.where(rows < count, 1, -1)

    optimiser = torch.optim.Adam(layers, fused=True)
    for step, rows in enumerate(batches):
        optimiser.param_groups[0]["lr"] = 0.05 / size * (1 - step / steps)
        optimiser.zero_grad()
        torch.nn.functional.softplus(-margins(rows)).mean(1).sum().backward()
        optimiser.step()
    return (margins(test) > 0).double().mean(1).tolist()


def one_fold_c2st(reference: Tensor, draws: Tensor) -> float:
    """The first of the five folds of `pa.diagnostics.c2st`, which is sbibm's own test."""
    inputs = ((torch.cat([reference, draws]) - reference.mean(0)) / reference.std(0)).numpy()
    labels, width = np.repeat([0, 1], len(draws)), 10 * draws.shape[1]
    train, test = next(KFold(5, shuffle=True, random_state=1).split(inputs))
    network = MLPClassifier((width, width), max_iter=10_000, random_state=1)
    return network.fit(inputs[train], labels[train]).score(inputs[test], labels[test])


def train_and_draw(task: Task, family: str, path: Path, data: Tensor, **options: int) -> dict[str, Any]:
    """Train with the first of `data` as the example, and save the raw draws for all of them to `path`."""
    guide = getattr(pa, f"{family}Guide")(task.model, gradients=False)
    training = timed(partial(guide.fit, (data[0],), focus=False, seed=0, disable_progbar=True, **options))[1]
    draws, sampling = timed(lambda: [guide.posterior(x).sample(DRAWS, seed=0)["theta"] for x in data])
    path.parent.mkdir(parents=True, exist_ok=True)
    np.save(path, torch.stack(draws).numpy())
    return {"training": training, "sampling": sampling / len(data), "explanation": guide.explain()}


def measure(task: Task, family: str, options: argparse.Namespace) -> dict[str, Any]:
    """One row of the table. In rounds, each observation has a guide of its own."""
    name, rows = f"{task.name}-{family}-{options.simulations}", [n - 1 for n in options.observations]
    if options.rounds > 1:
        runs = {f"{name}-{options.rounds}-rounds-{row + 1}": [row] for row in rows}
    else:
        task = from_prior(task, FROM_PRIOR) if task.name in EXACT_SAMPLERS else task
        runs = {name: list(range(len(task.observations)))}
    scores, fit = {}, {"num_simulations": options.simulations, "rounds": options.rounds}
    for run, served in runs.items():
        path = RESULTS / "sbibm" / f"{run}.npy"
        costs = cached(
            "sbibm", run, partial(train_and_draw, task, family, path, task.observations[served], **fit)
        )
        reference, draws = task.reference[served], torch.from_numpy(np.load(path))
        scores |= zip(served, cached("sbibm_c2st", run, partial(quick_c2st, reference, draws)), strict=True)
        for row, *pair in zip(served, reference, draws, strict=True):
            if options.exact and row in rows:
                scores[row] = cached("sbibm_c2st", f"{run}, exact {row + 1}", partial(one_fold_c2st, *pair))
    others = [score for row, score in scores.items() if row >= 5]
    return (
        {"task": task.name, "guide": family}
        | {str(row + 1): scores[row] for row in rows}
        | {
            "mean": float(np.mean([scores[row] for row in rows])),
            f"worst of {FROM_PRIOR} from the prior": max(others, default=""),
            "training, s": costs["training"],
            f"{DRAWS:,} draws, s": costs["sampling"],
        }
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder of <task>.npz files")
    parser.add_argument("--tasks", nargs="+", choices=TASK_NAMES, default=TASK_NAMES, metavar="TASK")
    parser.add_argument("--guides", nargs="+", choices=GUIDES, default=["Flow"])
    parser.add_argument("--observations", nargs="+", type=int, choices=range(1, 6), default=range(1, 6))
    parser.add_argument("--simulations", type=int, default=10_000)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--exact", action="store_true", help="score with sbibm's own classifier")
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # a classifier's dead weights decay into slow subnormal numbers
    pairs = product(options.guides, options.tasks)
    rows = [measure(load_task(name, options.data), family, options) for family, name in pairs]
    print_table(rows)
    for family in options.guides:
        print(f"{family}: mean C2ST {np.mean([row['mean'] for row in rows if row['guide'] == family]):.3f}")


if __name__ == "__main__":
    main()
