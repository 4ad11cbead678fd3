"""Run the headline benchmarks, write their tables, and draw a chart.

    python -m examples.benchmarks.headline [--chart against_nuts.png]

It needs the `benchmarks` extra, and PYRO_AMORTIZE_DATA for two of the workloads. Results are kept, so a
stopped run goes on where it was.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd

from examples.benchmarks.references import RESULTS


def draw(path: Path) -> None:
    runs = pd.read_json(RESULTS / "first_answer.jsonl", lines=True)
    seconds = runs.pivot(index="workload", columns="sampler", values="seconds").sort_values("amortized")
    figure, (first, many) = plt.subplots(1, 2, figsize=(10, 4.4), layout="constrained", width_ratios=(5, 4))
    first.hlines(seconds.index, seconds["amortized"], seconds["numpyro_nuts"], color="0.85", zorder=0)
    first.scatter(seconds["amortized"], seconds.index, label="Amortized(model)")
    first.scatter(seconds["numpyro_nuts"], seconds.index, label="NumPyro's NUTS", marker="s")
    first.set(xscale="log", xlabel="CPU seconds, compiling included", title="One data set: the first answer")
    first.xaxis.set_major_formatter("{x:g}")
    first.invert_yaxis()
    first.legend(loc="upper center", bbox_to_anchor=(0.5, -0.14), ncols=2, frameon=False)

    results = json.loads((RESULTS / "throughput.json").read_text())
    sides = {"guide": "a guide", "no network": "no guide"}
    ratios = pd.DataFrame(
        {
            label: {name: r[side]["rate"] / r["NumPyro"]["rate"] for name, r in results.items()}
            for side, label in sides.items()
        }
    ).sort_values("a guide", ascending=False)
    many.hlines(ratios.index, 1, ratios.max(axis=1), color="0.85", zorder=0)
    for label, marker, colour in zip(ratios, "o^", ("C0", "0.4"), strict=True):
        many.scatter(ratios[label], ratios.index, label=label, marker=marker, color=colour)
    many.axvline(1, color="C1", label="NumPyro's NUTS")
    many.set(
        xscale="log",
        xlabel="times NumPyro's effective draws a second",
        title="Many data sets, after training",
    )
    many.xaxis.set_major_formatter("{x:g}")
    many.invert_yaxis()
    many.legend(loc="upper center", bbox_to_anchor=(0.5, -0.14), ncols=2, frameon=False)
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chart", type=Path, default=RESULTS / "against_nuts.png")
    chart = parser.parse_args().chart
    for name in ("first_answer", "throughput"):
        subprocess.run([sys.executable, "-m", f"examples.benchmarks.{name}"], check=True)
    draw(chart)
