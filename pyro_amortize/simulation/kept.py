"""Finished simulations that outlive an interrupted fit."""

from pathlib import Path
from typing import Protocol

from pyro_amortize.io.files import read_tensors, write_tensors
from pyro_amortize.io.identity import FILE, Setup, read_identity, refusal, write_identity
from pyro_amortize.program.execution import Values
from pyro_amortize.program.probing import moved
from pyro_amortize.program.program import Program
from pyro_amortize.program.sketches import DRAWS

KIND, VERSION = "checkpoint of simulations", 1


class Kept(Protocol):
    """The model's outputs for each chunk, by the chunk's seed. A dict is one."""

    def get(self, seed: int, /) -> Values | None: ...

    def __setitem__(self, seed: int, outputs: Values, /) -> None: ...


class KeptInFolder:
    """One file for each chunk.

    If the model may have changed, the first chunks are simulated again, and must come out as they did.
    """

    def __init__(self, folder: Path, program: Program) -> None:
        self.folder, self.doubt, self.num_replayed = folder, None, 0
        known = read_identity(folder / FILE)
        if known is None or not any(folder.glob("*.chunk")):
            write_identity(folder / FILE, Setup(program))
        else:
            self.doubt = known.difference(Setup(program))

    def get(self, seed: int, /) -> Values | None:
        if not self._path(seed).exists():
            return None
        outputs = self._read(seed)
        if self.doubt and self.num_replayed < DRAWS:
            self.num_replayed += next(iter(outputs.values())).shape[:2].numel()
            return None
        return outputs

    def __setitem__(self, seed: int, outputs: Values, /) -> None:
        if not self._path(seed).exists():
            write_tensors(self._path(seed), outputs, {}, KIND, VERSION)
        elif self.doubt and moved(self._read(seed), {name: value.cpu() for name, value in outputs.items()}):
            raise refusal(self.folder.parent, self.doubt)

    def _read(self, seed: int) -> Values:
        return read_tensors(self._path(seed), KIND, VERSION)[0]

    def _path(self, seed: int) -> Path:
        return self.folder / f"{seed}.chunk"
