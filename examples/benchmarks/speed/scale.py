"""How the time and the added peak memory of a first fit grow with the data, on three large models."""

from functools import partial

from examples.benchmarks.harness import cached, forget, print_table
from examples.benchmarks.processes import in_new_process
from examples.benchmarks.speed.first_fit import with_memory
from examples.benchmarks.speed.options import parser_for


def main() -> None:
    parser = parser_for(__doc__, ("survey", "ratings", "returns"))
    parser.add_argument("--scales", nargs=2, type=float, default=(1, 10))
    options, rows = parser.parse_args(), []
    keys = {(name, scale): f"{name} at {scale:g}" for name in options.models for scale in options.scales}
    if options.again:
        forget("scale", keys.values())
    for name in options.models:
        row, runs = {"model": name}, []
        for scale in options.scales:
            runs.append(
                run := cached("scale", keys[name, scale], partial(in_new_process, with_memory, name, scale))
            )
            row[f"scale {scale:g}"] = "{verdict}, {seconds:.1f} s, {megabytes:.0f} MB".format(**run)
            if run["verdict"] != "pass":
                print(f"{keys[name, scale]}: {run['reason']}\n", flush=True)
        rows.append(
            row | {f"times the {key}": runs[1][key] / runs[0][key] for key in ("seconds", "megabytes")}
        )
    print_table(rows)


if __name__ == "__main__":
    main()
