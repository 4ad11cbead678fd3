"""What stored results depend on, so that a store or a checkpoint can refuse to serve anything else."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from pyro_amortize.io.files import read_tensors, write_tensors
from pyro_amortize.io.fingerprints import read_fingerprint
from pyro_amortize.program.fingerprint import Fingerprint
from pyro_amortize.program.program import Program
from pyro_amortize.program.sketches import ROUNDING, Draw, Sample, sketch

FILE, KIND, VERSION = "model.safetensors", "identity of a model", 2


class RandomInput(NamedTuple):
    """A random function of the user's, and those of its generators that can be seeded."""

    draw: Draw
    generators: list[Any]


@dataclass(frozen=True)
class Setup:
    """A run as it is asked for now. Arrays and random inputs are keyed by the words that a refusal uses."""

    program: Program
    options: Mapping[str, Any] = field(default_factory=dict)
    arrays: Mapping[str, Tensor] = field(default_factory=dict)
    random: Mapping[str, RandomInput] = field(default_factory=dict)


@dataclass
class Identity:
    """The record of a `Setup`."""

    model: Fingerprint
    options: dict[str, Any] = field(default_factory=dict)
    sketches: dict[str, list[float]] = field(default_factory=dict)
    samples: dict[str, Sample] = field(default_factory=dict)

    @classmethod
    def of(cls, setup: Setup) -> "Identity":
        sketches = {name: sketch(array[None])[0].tolist() for name, array in setup.arrays.items()}
        samples = {name: Sample.of(*source) for name, source in setup.random.items()}
        return cls(Fingerprint.of(setup.program), dict(setup.options), sketches, samples)

    def to_dict(self) -> dict[str, Any]:
        samples = {name: asdict(sample) for name, sample in self.samples.items()}
        return vars(self) | {"model": self.model.to_dict(), "samples": samples}

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> "Identity":
        samples = {name: Sample(**sample) for name, sample in fields.get("samples", {}).items()}
        model = read_fingerprint(fields["model"])
        return cls(model, fields["options"], fields.get("sketches", {}), samples)

    def other_option(self, options: Mapping[str, Any]) -> str | None:
        """The first recorded option that now has another value, in words."""
        differing = (name for name, value in options.items() if self.options.get(name, value) != value)
        return next((f"a run with {n}={self.options[n]!r}, not {options[n]!r}" for n in differing), None)

    def difference(self, setup: Setup) -> str | None:
        """What the results were made for, in words, if that is not `setup`."""
        if option := self.other_option(setup.options):
            return option
        call = setup.program.example.call
        arrays = arguments(setup.program, [*call.arrays, *call.numbers]) | dict(setup.arrays)
        for name, before in self.sketches.items():
            now = sketch(arrays[name][None])[0].numpy() if name in arrays else np.nan
            if not np.allclose(now, before, rtol=0, atol=ROUNDING * before[0]):
                return f"other values of {name}"
        if changed := self.model.changed_sites(setup.program):
            return f"another model: the sites {changed} differ"
        for name, sample in self.samples.items():
            if name not in setup.random or sample.changed(*setup.random[name]):
                return f"another {name}"
        return None


def arguments(program: Program, names: Iterable[str]) -> dict[str, Tensor]:
    """Some leaves of the example, as a `Setup` holds them."""
    return {f"the argument '{name}'": program.example.call.leaf(name) for name in names}


def covariates(program: Program) -> dict[str, Tensor]:
    """The example's arguments on which its simulations depend."""
    structure = program.structure
    names = (*structure.covariates, *structure.mask_arguments)
    return arguments(program, [name for name in names if name not in structure.data])


def write_identity(path: Path, setup: Setup) -> None:
    """For a folder that holds no results yet."""
    write_tensors(path, {}, Identity.of(setup).to_dict(), KIND, VERSION)


def read_identity(path: Path) -> Identity | None:
    """None if there is no such file."""
    if not path.exists():
        return None
    tensors, fields, version = read_tensors(path, KIND, VERSION)
    if version > 1:
        return Identity.from_dict(fields)
    sketches = {f"the argument '{name}'": values.tolist() for name, values in tensors.items()}
    return Identity(read_fingerprint(fields), sketches=sketches)


def require_owner(folder: str | Path, program: Program) -> Identity | None:
    """The identity of a folder of simulations. Raises a `ValueError` if it is not this program's."""
    identity = read_identity(Path(folder) / FILE)
    if identity and (other := identity.difference(Setup(program))):
        raise refusal(folder, other)
    return identity


def refusal(folder: str | Path, other: str) -> ValueError:
    return ValueError(f"{folder} was written for {other}. Use another folder, or delete it first.")
