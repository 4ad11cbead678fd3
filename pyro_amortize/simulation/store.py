"""Simulations on disk: a folder with a plan, and one file for each finished chunk."""

from dataclasses import asdict, dataclass
from pathlib import Path

from pyro_amortize.files import read_tensors, write_tensors
from pyro_amortize.program.execution import Values

VERSION = 1
PLAN, CHUNK = "plan of simulations", "chunk of simulations"


@dataclass
class Plan:
    """Chunk `i` holds `counts[i]` simulations, and its seed follows from `seed` and `i`."""

    seed: int
    shapes: dict[str, list[int]]
    counts: list[int]


class Store:
    """The files of one folder of simulations."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)
        self._plan_file = self.folder / "plan.safetensors"

    @property
    def exists(self) -> bool:
        return self._plan_file.exists()

    def read_plan(self) -> Plan:
        if not self.exists:
            raise ValueError(f"{self.folder} holds no stored simulations. Make them with Simulator.write.")
        return Plan(**read_tensors(self._plan_file, PLAN, VERSION)[1])

    def write_plan(self, plan: Plan) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        write_tensors(self._plan_file, {}, asdict(plan), PLAN, VERSION)

    def has(self, index: int) -> bool:
        return self._chunk_file(index).exists()

    def read(self, index: int) -> Values:
        return read_tensors(self._chunk_file(index), CHUNK, VERSION)[0]

    def write(self, index: int, values: Values) -> None:
        write_tensors(self._chunk_file(index), values, {}, CHUNK, VERSION)

    def _chunk_file(self, index: int) -> Path:
        return self.folder / f"chunk-{index:07d}.safetensors"
