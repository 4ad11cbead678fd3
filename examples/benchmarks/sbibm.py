"""Accuracy and cost of the four guides on sbibm (Lueckmann et al. 2021), from simulations alone.

    python -m examples.benchmarks.sbibm <data folder> --quick
    python -m examples.benchmarks.sbibm <data folder> --quick --guides FlowMatching --budgets 100000
    python -m examples.benchmarks.sbibm --plot accuracy.png

Draws and scores are kept in .results/, so a stopped run goes on where it was, and a run without --quick
scores the same draws again. With no data folder, it only reports what is there.
"""

import argparse
import json
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import torch
from sklearn.model_selection import KFold
from sklearn.neural_network import MLPClassifier

import pyro_amortize as pa
from examples.benchmarks.harness import RESULTS, cached, print_table, timed
from examples.benchmarks.sbibm_tasks import TASK_NAMES, Task, load_task

GUIDES = {
    "Flow": pa.FlowGuide,
    "Score": pa.ScoreGuide,
    "FlowMatching": pa.FlowMatchingGuide,
    "Consistency": pa.ConsistencyGuide,
}
OBSERVATIONS = (1, 2)  # by sbibm's numbering
DRAWS = 10_000


def fold_accuracy(reference: np.ndarray, draws: np.ndarray, fold: int = 0) -> float:
    """One of the five folds that `pa.diagnostics.c2st` averages, which is an unbiased estimate of it."""
    inputs = (np.concatenate([reference, draws]) - reference.mean(0)) / reference.std(0, ddof=1)
    labels = np.repeat([0, 1], len(reference))
    train, test = list(KFold(5, shuffle=True, random_state=1).split(inputs))[fold]
    classifier = MLPClassifier((10 * inputs.shape[1],) * 2, max_iter=10000, random_state=1)
    return float(classifier.fit(inputs[train], labels[train]).score(inputs[test], labels[test]))


def train_and_draw(task: Task, family: str, budget: int, path: Path) -> dict[str, Any]:
    """Save the raw draws for each observation to `path`, and return what they cost."""
    guide = GUIDES[family](task.model, gradients=False)
    options = {"num_simulations": budget, "focus": False, "seed": 0, "disable_progbar": True}
    _, training = timed(partial(guide.fit, (task.observations[0],), **options))
    sampler = pa.Amortized(guide, DRAWS, refine=False, check=False, seed=0, disable_progbar=True)
    draws, seconds = [], []
    for number in OBSERVATIONS:
        seconds.append(timed(partial(sampler.run, task.observations[number - 1]))[1])
        draws.append(sampler.get_samples()["theta"].numpy())
    path.parent.mkdir(parents=True, exist_ok=True)
    np.save(path, np.stack(draws))
    return {
        "task": task.name,
        "guide": family,
        "budget": budget,
        "training": training,
        "sampling": min(seconds),
        "symmetry": "a set " in guide.explain(),
    }


def measure(task: Task, family: str, budget: int, quick: bool, folder: Path = RESULTS) -> None:
    name = f"{task.name}-{family}-{budget}"
    path = folder / "sbibm" / f"{name}.npy"
    cached("sbibm", name, partial(train_and_draw, task, family, budget, path), folder)
    folds, score = (1, fold_accuracy) if quick and task.reference.shape[2] > 2 else (5, pa.diagnostics.c2st)
    for number, draws in zip(OBSERVATIONS, np.load(path), strict=True):
        reference = task.reference[number - 1, : len(draws)].numpy()
        value = cached("sbibm_c2st", f"{name}-{number}-{folds}", partial(score, reference, draws), folder)
        print(f"{name}, observation {number}: C2ST {value:.3f}", flush=True)


def collect(folder: Path = RESULTS) -> pd.DataFrame:
    """One row for each guide whose observations are all scored, by five folds if they have been."""
    runs, scores = (json.loads((folder / f"{name}.json").read_text()) for name in ("sbibm", "sbibm_c2st"))
    rows = {}
    for (name, run), folds in product(runs.items(), (1, 5)):
        values = [scores.get(f"{name}-{number}-{folds}") for number in OBSERVATIONS]
        if None not in values:
            rows[name] = run | {"folds": folds, "c2st": np.mean(values)}
    return pd.DataFrame(rows.values())


def report(results: pd.DataFrame) -> None:
    """Print each task's C2ST and its CPU seconds of training and of drawing."""
    columns = [
        (budget, family, part.set_index("task"))
        for budget, family in product(sorted(set(results.budget)), GUIDES)
        if len(part := results[(results.budget == budget) & (results.guide == family)])
    ]
    for figure, form in (("c2st", "{:.3f}"), ("training", "{:.0f}"), ("sampling", "{:.3f}")):
        table = pd.DataFrame(
            {f"{family}, {budget:,}": part[figure] for budget, family, part in columns}, index=TASK_NAMES
        )
        table.loc["mean"] = table.mean(skipna=False)
        cells = table.map(form.format, na_action="ignore").fillna("")
        if figure == "c2st":
            tasks = results.groupby("task")
            cells["least folds"] = tasks.folds.min().astype(str)
            cells["symmetry used"] = tasks.symmetry.any().map({True: "yes", False: "no"})
        print(f"\n{figure}\n")
        print_table(cells.fillna("").reset_index(names="task"))


def plot(results: pd.DataFrame, path: Path) -> None:
    """Accuracy against sampling time at the smallest budget, on the tasks that every guide has finished."""
    results = results[results.budget == results.budget.min()]
    results = results[results.groupby("task").guide.transform("size") == len(GUIDES)]
    figure, axis = plt.subplots(figsize=(6.5, 4), layout="constrained")
    for index, family in enumerate(GUIDES):
        part = results[results.guide == family]
        style = {"color": f"C{index}", "marker": "osD^"[index]}
        axis.scatter(part.sampling, part.c2st, s=16, alpha=0.4, **style)
        axis.scatter(part.sampling.mean(), part.c2st.mean(), s=110, label=f"{family}Guide", **style)
    axis.axhline(0.5, color="grey", linestyle=":")
    axis.set(
        xscale="log",
        xlabel=f"CPU seconds for {DRAWS:,} draws",
        ylabel="C2ST (0.5 is exact)",
        title=f"{results.task.nunique()} tasks and their mean, {results.budget.min():,} simulations",
    )
    figure.legend(loc="outside lower center", ncols=4, frameon=False, columnspacing=0.6, handletextpad=0.1)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", nargs="?", type=Path, help="the folder of <task>.npz files")
    parser.add_argument("--tasks", nargs="+", choices=TASK_NAMES, default=TASK_NAMES, metavar="TASK")
    parser.add_argument("--guides", nargs="+", choices=GUIDES, default=list(GUIDES))
    parser.add_argument("--budgets", nargs="+", type=int, default=[10_000])
    parser.add_argument(
        "--quick", action="store_true", help="score one fold where there are over 2 parameters"
    )
    parser.add_argument("--plot", type=Path, help="where to save accuracy against sampling time")
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # the classifier's dead weights decay into slow subnormal numbers
    if options.data:
        for budget, name, family in product(options.budgets, options.tasks, options.guides):
            measure(load_task(name, options.data), family, budget, options.quick)
    elif not (RESULTS / "sbibm_c2st.json").exists():
        parser.error("Nothing has been measured yet, so give the data folder.")
    report(collect())
    if options.plot:
        plot(collect(), options.plot)


if __name__ == "__main__":
    main()
