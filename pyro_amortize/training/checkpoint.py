"""Writing a training run to a file, and taking it up again."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from pyro_amortize.files import read_tensors, write_tensors
from pyro_amortize.training.plan import Plan, Record
from pyro_amortize.training.schedule import Position
from pyro_amortize.training.weights import Weights, overwrite

_KIND = "training checkpoint"
_VERSION = 1


def write_checkpoint(path: Path, weights: Weights, position: Position) -> None:
    metadata = {"plan": _settings(weights.plan), "position": asdict(position)}
    write_tensors(path, weights.tensors(), metadata, _KIND, _VERSION)


def read_checkpoint(path: Path, weights: Weights) -> Position:
    """Load the file into `weights`, which are left alone if it comes from another run."""
    stored, metadata, _ = read_tensors(path, _KIND, _VERSION)
    wanted = weights.tensors()
    differences = [
        f"its {name} is {metadata['plan'].get(name)!r}, not {value!r}"
        for name, value in _settings(weights.plan).items()
        if metadata["plan"].get(name) != value
    ] + [
        f"its networks differ at {name.partition('/')[2]}"
        for name in sorted(stored.keys() | wanted.keys())
        if name not in stored or name not in wanted or stored[name].shape != wanted[name].shape
    ]
    if differences:
        raise ValueError(
            f"The checkpoint {path} is from another training run: {differences[0]}. "
            "Delete it, or give another path."
        )
    overwrite(wanted, stored)
    history = [Record(**record) for record in metadata["position"]["history"]]
    return Position(**metadata["position"] | {"history": history})


def _settings(plan: Plan) -> dict[str, Any]:
    """What must stay the same on resuming. The deadline may change."""
    names = ("stage", "steps", "learning_rate", "weight_decay", "average", "soap", "patience")
    return {name: getattr(plan, name) for name in names}
