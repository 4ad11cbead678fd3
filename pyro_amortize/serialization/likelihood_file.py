"""A learned likelihood's file: its weights, and JSON that says how to build the network round them."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import nn

from pyro_amortize.amortizers.likelihood import LikelihoodNetwork
from pyro_amortize.configs import decode, encode
from pyro_amortize.files import read_tensors, write_tensors
from pyro_amortize.serialization.allocation import DAMAGE, filled, require_sizes
from pyro_amortize.training import Record

KIND, VERSION = "learned likelihood", 2


def write_likelihood(path: str | Path, network: LikelihoodNetwork, history: list[Record]) -> None:
    metadata = {"network": encode(network.config), "history": [asdict(record) for record in history]}
    write_tensors(path, nn.ModuleDict({"network": network}).state_dict(), metadata, KIND, VERSION)


def read_likelihood(path: str | Path) -> tuple[LikelihoodNetwork, list[Record]]:
    tensors, metadata, _ = read_tensors(path, KIND, VERSION)
    try:
        require_sizes(metadata["network"])
        built: Any = filled(
            lambda: nn.ModuleDict({"network": LikelihoodNetwork(decode(metadata["network"]))}), tensors
        )
        return built.network.eval().requires_grad_(False), [Record(**entry) for entry in metadata["history"]]
    except DAMAGE as error:
        raise ValueError(f"{path} is damaged: its metadata do not fit its tensors ({error}).") from error
