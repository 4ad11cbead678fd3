"""Seeds that several processes, or a run and its resumption, must agree on."""

from pathlib import Path

from torch import distributed

from pyro_amortize.files import read_tensors, write_tensors
from pyro_amortize.randomness import draw_seed

KIND, VERSION = "checkpoint seed", 1


def is_distributed() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def rank() -> int:
    return distributed.get_rank() if is_distributed() else 0


def agreed_seed(seed: int | None, checkpoint: Path | None) -> int:
    """The seed of a fit. Scalings and linear parts follow from it, so all who use it get the same."""
    agreed = [draw_seed() if seed is None else int(seed)]
    if checkpoint is not None and rank() == 0:
        path = checkpoint / "seed.safetensors"
        if path.exists():
            agreed = [read_tensors(path, KIND, VERSION)[1]["seed"]]
        else:
            checkpoint.mkdir(parents=True, exist_ok=True)
            write_tensors(path, {}, {"seed": agreed[0]}, KIND, VERSION)
    if is_distributed():
        distributed.broadcast_object_list(agreed)
    if seed not in (None, agreed[0]) and not is_distributed():
        raise ValueError(
            f"The checkpoint in {checkpoint} has the seed {agreed[0]}. Use it, or another folder."
        )
    return agreed[0]
