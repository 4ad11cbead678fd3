"""Run the headline benchmarks, and draw their chart.

    python -m examples.benchmarks.headline [--chart docs/images/speed.png] [--nutpie PYTHON]

Each mark is our effective draws a second over those of the fastest peer. It needs the `benchmarks` extra, and
PYRO_AMORTIZE_DATA for one model. Results are kept, so a stopped run goes on where it was.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

from examples.benchmarks.harness import geometric_mean, print_table, stored
from examples.benchmarks.large import LARGE
from examples.benchmarks.references import RESULTS
from examples.benchmarks.speed import large, small

MARKS = {
    "first fit, with building": ("o", "C0"),
    "warm, one data set": ("s", "C1"),
    "warm, many data sets": ("^", "C2"),
    "many, with a trained guide": ("D", "C4"),
}


def rate(runs: list[dict]) -> float:
    return float(np.median([run["ess"] / run["seconds"] for run in runs]))


def small_ratios() -> pd.DataFrame:
    rows = {}
    for name, count in small.COUNTS.items():
        key = f"{name}, {count} data sets"
        peers = [small.as_calls(found) for peer in small.PEERS if (found := stored(f"small_{peer}").get(key))]
        ours, first = stored("small")[key], stored("small_first")[name]
        rates = [ours["first"], ours["run"], ours["run_many"]]
        best = [max(rate([run]) for run in first.values())]
        best += [max(rate(peer[call]) for peer in peers) for call in ("run", "run_many")]
        guided = stored("guided_small").get(name, {}).get("guide", {}).get("rate", np.nan)
        rows[name] = [*(rate(own) / peer for own, peer in zip(rates, best, strict=True)), guided / best[-1]]
    return pd.DataFrame(rows, MARKS).T


def large_ratios() -> pd.DataFrame:
    found = {name: large.speed(stored(f"large_{name}"), stored(f"large_{name}_peers")) for name in LARGE}
    ratios = {name: row["times the better"] for name, row in found.items() if "times the better" in row}
    return pd.DataFrame({next(iter(MARKS)): ratios})


def draw(panels: dict[str, pd.DataFrame], path: Path) -> None:
    figure, axes = plt.subplots(1, 2, figsize=(10, 4.2), layout="constrained", sharex=True)
    for ax, (title, ratios) in zip(axes, panels.items(), strict=True):
        ax.axvline(1, color="0.3", linewidth=1)
        for label in ratios:
            marker, colour = MARKS[label]
            ax.scatter(ratios[label], ratios.index, marker=marker, color=colour, label=label, zorder=3)
        ax.set(xscale="log", title=title, xlabel="effective draws a second, over the fastest peer's")
        ax.xaxis.set_major_formatter("{x:g}")
        ax.grid(axis="y", color="0.9")
        ax.invert_yaxis()
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--chart", type=Path, default=RESULTS / "speed.png")
    parser.add_argument("--nutpie", metavar="PYTHON", help="an interpreter that has nutpie and PyMC")
    options = parser.parse_args()
    nutpie = ["--nutpie", options.nutpie] if options.nutpie else []
    for script, *arguments in (
        ["small", *nutpie],
        ["guided", "small"],
        ["large", "--seeds", "2", "--cap", "120"],
    ):
        subprocess.run([sys.executable, "-m", f"examples.benchmarks.speed.{script}", *arguments], check=True)
    panels = {"Small models": small_ratios(), "Large models": large_ratios()}
    for ratios in panels.values():
        ratios = pd.concat(
            [ratios, ratios.apply(lambda own: geometric_mean(own.dropna())).to_frame("geometric mean").T]
        )
        print_table(ratios.reset_index(names="model"))
    draw(panels, options.chart)


if __name__ == "__main__":
    main()
