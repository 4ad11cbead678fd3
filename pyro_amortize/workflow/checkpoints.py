"""What a checkpoint holds besides the optimiser's runs: whose it is, and the network it started from."""

from pathlib import Path
from typing import Any, TypeVar

from torch import distributed

from pyro_amortize.amortizers.base import Amortizer
from pyro_amortize.configs import Config, decode, encode
from pyro_amortize.files import read_tensors, write_tensors
from pyro_amortize.program.identity import claim
from pyro_amortize.program.program import Program
from pyro_amortize.randomness import draw_seed
from pyro_amortize.training.ranks import is_distributed, rank
from pyro_amortize.workflow.options import FitOptions

A = TypeVar("A", bound=Amortizer[Any])

SEED, START, VERSION = "checkpoint seed", "checkpoint start", 1


def agreed_seed(seed: int | None, folder: Path | None) -> int:
    """The seed of a fit, which several processes, or a run and its resumption, must agree on."""
    agreed = [draw_seed() if seed is None else int(seed)]
    if folder is not None and rank() == 0:
        path = folder / "seed.safetensors"
        if path.exists():
            agreed = [read_tensors(path, SEED, VERSION)[1]["seed"]]
        else:
            folder.mkdir(parents=True, exist_ok=True)
            write_tensors(path, {}, {"seed": agreed[0]}, SEED, VERSION)
    if is_distributed():
        distributed.broadcast_object_list(agreed)
    elif seed not in (None, agreed[0]):
        raise ValueError(f"The checkpoint in {folder} has the seed {agreed[0]}. Use it, or another folder.")
    return agreed[0]


def started(
    options: FitOptions, program: Program, estimator: Config, amortizer: A, steps: int
) -> tuple[A, int]:
    """The untrained amortizer and planned steps of the folder's first fit; or these, if this is the first.

    Under `max_seconds` both depend on the clock, so a resumed fit cannot make them again.
    """
    folder = options.checkpoint
    assert folder is not None
    claim(folder, program)
    path = folder / "start.safetensors"
    caps = (f"{name}={getattr(options, name)}" for name in ("max_steps", "num_simulations", "sizes"))
    request = ", ".join([str(estimator), *caps])
    if not path.exists():
        metadata = {"request": request, "config": encode(amortizer.config)}
        write_tensors(path, amortizer.state_dict(), metadata | {"steps": steps}, START, VERSION)
        return amortizer, steps
    tensors, metadata, _ = read_tensors(path, START, VERSION)
    if metadata["request"] != request:
        raise ValueError(
            f"The checkpoint in {folder} is from another training run, with {metadata['request']}. Use the "
            "same options, or another folder."
        )
    first = decode(metadata["config"]).build(amortizer.own_module).to(program.model.device)
    first.load_state_dict(tensors)
    return first, metadata["steps"]
