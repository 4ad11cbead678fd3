"""A guide's file: safetensors weights, and JSON that says how to build the networks round them."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from pyro_amortize.configs import decode, encode
from pyro_amortize.guides.amortizer import FitReport, Trained
from pyro_amortize.guides.kind import GuideConfig
from pyro_amortize.io.allocation import DAMAGE, filled, require_sizes
from pyro_amortize.io.files import read_tensors, write_tensors
from pyro_amortize.io.fingerprints import read_fingerprint
from pyro_amortize.io.old_guides import upgraded_guide
from pyro_amortize.nn.training_range import TrainingRange
from pyro_amortize.program.structure import Structure
from pyro_amortize.training.schedule import Record

KIND, VERSION = "guide", 4


@dataclass
class SavedGuide:
    """What a file holds.

    Attributes:
        family: The name of the guide's public class.
        config: How it trains, so that training can go on.
        observed: The sites that the user declared as data.
    """

    family: str
    config: GuideConfig
    observed: list[str]
    trained: Trained[Any]


def write_guide(path: str | Path, contents: SavedGuide) -> None:
    trained = contents.trained
    metadata = {
        "family": contents.family,
        "config": encode(contents.config),
        "observed": contents.observed,
        "has_own_module": trained.amortizer.own_module is not None,
        "amortizer": encode(trained.amortizer.config),
        "coverage": encode(trained.coverage.config),
        "structure": asdict(trained.structure),
        "fingerprint": trained.fingerprint.to_dict(),
        "report": asdict(trained.report),
        "history": [asdict(record) for record in trained.history],
    }
    tensors = nn.ModuleDict({"amortizer": trained.amortizer, "coverage": trained.coverage}).state_dict()
    if trained.coverage.identifies_data:  # the loaded guide then takes every data set as a new one
        tensors["coverage.checksum"] = torch.full_like(trained.coverage.checksum, torch.nan)
    write_tensors(path, tensors, metadata, KIND, VERSION)


def read_guide(path: str | Path, own: nn.Module | None, device: torch.device) -> SavedGuide:
    """Open a file of any version. `own` is the user's summary module, which gets its saved weights."""
    tensors, metadata, version = read_tensors(path, KIND, VERSION)
    try:
        tensors, metadata = upgraded_guide(tensors, metadata, version)
    except DAMAGE as error:
        raise ValueError(f"{path} is damaged: its metadata cannot be read ({error}).") from error
    has_own = metadata.get("has_own_module")
    if has_own != isinstance(own, nn.Module):
        raise ValueError(
            f"{path} was trained with a summary module of your own. Pass one like it as summary=."
            if has_own
            else f"{path} was trained with a built-in summary network, so leave summary= out."
        )
    try:
        return _contents(tensors, metadata, own, device)
    except DAMAGE as error:
        hint = ", or summary= differs from the module that was saved" if has_own else ""
        raise ValueError(
            f"{path} is damaged{hint}: its metadata do not fit its tensors ({error})."
        ) from error


def _contents(
    tensors: dict[str, Tensor], metadata: dict[str, Any], own: nn.Module | None, device: torch.device
) -> SavedGuide:
    require_sizes(metadata["amortizer"])
    if any(torch.Size(shape).numel() > 2**31 for shape in metadata["fingerprint"]["arrays"].values()):
        raise ValueError("the size of an argument")

    def modules() -> nn.ModuleDict:
        amortizer = decode(metadata["amortizer"]).build(own)
        return nn.ModuleDict(
            {"amortizer": amortizer, "coverage": TrainingRange(decode(metadata["coverage"]))}
        )

    built: Any = filled(modules, tensors).to(device)
    built.amortizer.set_trainable(False)
    trained = Trained(
        built.amortizer,
        built.coverage,
        FitReport(**metadata["report"]),
        [Record(**record) for record in metadata["history"]],
        Structure.from_dict(metadata["structure"]),
        read_fingerprint(metadata["fingerprint"]),
    )
    return SavedGuide(metadata["family"], decode(metadata["config"]), metadata["observed"], trained)
