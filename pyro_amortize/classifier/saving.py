"""A classifier's file."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import nn

from pyro_amortize.classifier.network import Classification, Classifier
from pyro_amortize.configs import decode, encode
from pyro_amortize.io.allocation import DAMAGE, filled, require_sizes
from pyro_amortize.io.files import read_tensors, write_tensors
from pyro_amortize.io.fingerprints import read_fingerprint
from pyro_amortize.nn.encoder import Encoder
from pyro_amortize.nn.training_range import TrainingRange
from pyro_amortize.program.structure import Structure

KIND, VERSION = "model classifier", 1


def write_classifier(path: str | Path, trained: Classification) -> None:
    metadata = {
        "network": encode(trained.network.config),
        "coverage": encode(trained.coverage.config),
        "models": [
            [name, asdict(structure), trained.fingerprints[name].to_dict()]
            for name, structure in trained.structures.items()
        ],
    }
    tensors = nn.ModuleDict({"network": trained.network, "coverage": trained.coverage}).state_dict()
    held_out = {"truths": trained.truths, "probabilities": trained.probabilities}
    write_tensors(path, tensors | held_out, metadata, KIND, VERSION)


def read_classifier(path: str | Path, own: nn.Module | None, device: torch.device) -> Classification:
    """`own` is the user's summary module, which gets its saved weights."""
    tensors, metadata, _ = read_tensors(path, KIND, VERSION)

    def modules() -> nn.ModuleDict:
        config = decode(metadata["network"])
        if config.encoder.has_own_module != (own is not None):
            raise ValueError("a module of your own has to be given if, and only if, it was trained with one")
        network = Classifier(config, Encoder(config.encoder, own))
        return nn.ModuleDict({"network": network, "coverage": TrainingRange(decode(metadata["coverage"]))})

    try:
        require_sizes(metadata["network"])
        held_out = tensors.pop("truths"), tensors.pop("probabilities")
        built: Any = filled(modules, tensors).to(device)
        structures = {name: Structure.from_dict(fields) for name, fields, _ in metadata["models"]}
        fingerprints = {name: read_fingerprint(fields) for name, _, fields in metadata["models"]}
    except DAMAGE as error:
        raise ValueError(f"{path} is damaged, or summary= differs from the saved one: {error}.") from error
    return Classification(built.network.eval(), built.coverage, structures, fingerprints, *held_out)
