"""Which model and covariates a folder of simulations or of checkpoints belongs to."""

from dataclasses import asdict
from pathlib import Path

import torch
from torch import Tensor

from pyro_amortize.files import read_tensors, write_tensors
from pyro_amortize.program.fingerprint import Fingerprint, wave
from pyro_amortize.program.program import Program

FILE, KIND, VERSION = "model.safetensors", "identity of a model", 1


def claim(folder: str | Path, program: Program) -> None:
    """Mark the folder as this program's, or raise a `ValueError` if it is another's."""
    path = Path(folder) / FILE
    if path.exists():
        return require_owner(folder, program)
    structure, call = program.structure, program.example.call
    names = [
        name for name in (*structure.covariates, *structure.mask_arguments) if name not in structure.data
    ]
    sketches = {name: _sketch(call.leaf(name)) for name in names}
    path.parent.mkdir(parents=True, exist_ok=True)
    write_tensors(path, sketches, asdict(Fingerprint.of(program)), KIND, VERSION)


def require_owner(folder: str | Path, program: Program) -> None:
    """Raise a `ValueError` if the folder was claimed for another model or other covariates."""
    path, call = Path(folder) / FILE, program.example.call
    if not path.exists():
        return
    sketches, fields, _ = read_tensors(path, KIND, VERSION)
    for name, before in sketches.items():
        now = _sketch(call.leaf(name)) if name in call.arrays | call.numbers else None
        if now is None or not torch.allclose(now, before, rtol=0, atol=1e-5 * float(before[0])):
            raise ValueError(
                f"{folder} was written for other values of the argument '{name}'. "
                "Pass the same values, or use another folder."
            )
    if changed := Fingerprint(**fields).changed_sites(program):
        raise ValueError(
            f"{folder} was written for another model: the sites {changed} differ. "
            "Use the same model, or another folder."
        )


def _sketch(leaf: Tensor) -> Tensor:
    """The norm and two projections. Unlike a hash, they survive the rounding of another machine."""
    flat = leaf.detach().cpu().double().flatten().nan_to_num(0, 0, 0)
    weights = torch.stack([wave(flat.shape, phase).cpu() for phase in (0.5, 2.0)])
    return torch.cat([flat.norm()[None], weights @ flat])
