"""The command line that the speed scripts share."""

import argparse
from collections.abc import Iterable
from pathlib import Path

from examples.benchmarks.references import RESULTS


def parser_for(description: str, models: Iterable[str], has_peers: bool = False) -> argparse.ArgumentParser:
    known = list(models)

    def model(name: str) -> str:
        if name not in known:
            raise argparse.ArgumentTypeError(f"{name} is not one of {', '.join(known)}")
        return name

    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", type=model, default=known)
    parser.add_argument("--again", action="store_true", help="forget this package's results on these models")
    if has_peers:
        parser.add_argument("--peers", type=Path, default=RESULTS, help="the folder of the peers' results")
        parser.add_argument(
            "--only", choices=("ours", "peers"), help="measure one side, and read the other's"
        )
    return parser
