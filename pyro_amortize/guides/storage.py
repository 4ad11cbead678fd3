"""A guide's file: safetensors weights, and JSON that says how to build the networks round them."""

from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from pyro_amortize import estimators, summaries
from pyro_amortize.arguments import Arguments
from pyro_amortize.errors import UnsupportedModelError
from pyro_amortize.estimators import EstimatorOptions
from pyro_amortize.files import read_tensors, write_tensors
from pyro_amortize.guides.coverage import Coverage
from pyro_amortize.guides.fitting import Findings, Trained
from pyro_amortize.guides.network import Blueprint, Network
from pyro_amortize.guides.rebuilding import filled
from pyro_amortize.program.execution import UNKNOWN, Kind
from pyro_amortize.program.fingerprint import Fingerprint
from pyro_amortize.program.program import Program
from pyro_amortize.program.structure import Structure
from pyro_amortize.summaries import Summary
from pyro_amortize.training import Record

KIND, VERSION = "guide", 1
OWN_MODULE = "own module"


@dataclass
class SavedModel:
    """What a file remembers of the model."""

    structure: Structure
    fingerprint: Fingerprint

    @classmethod
    def of(cls, program: Program) -> "SavedModel":
        return cls(program.structure, Fingerprint.of(program))

    def trace(
        self, model: Callable[..., Any], arguments: Arguments, device: torch.device
    ) -> tuple[Program, list[str]]:
        """Read the model as it is now, and name the sites whose densities have changed."""
        saved = self.structure
        program = Program(model, arguments, structure=saved, device=device, for_inference=False)
        layout = program.example.layout
        observed = list(layout.of_kind(Kind.OBSERVED))
        same_data = set(saved.observed) <= set(observed) if saved.carried else observed == saved.observed
        if list(layout.latent) != saved.latent or not same_data:
            raise UnsupportedModelError(
                f"The guide was saved for the latent sites {saved.latent} and the observed sites "
                f"{saved.observed}, but this model has {list(layout.of_kind(*UNKNOWN))} and {observed}. "
                "Load it with its own model."
            )
        changed = self.fingerprint.changed_sites(program)
        if changed:
            found = Program(model, arguments, saved.observed, device=device).structure
            for role in ("moving", "covariates", "masked", "sums_discrete", "no_density", "group_axis"):
                if getattr(found, role) and getattr(found, role) != getattr(saved, role):
                    raise UnsupportedModelError(
                        f"The model has changed at {changed} since the guide was saved, and so has its "
                        f"structure ({role}: {getattr(found, role)}). Train a new guide."
                    )
        return program, changed


@dataclass
class Contents:
    family: str
    options: EstimatorOptions
    summary: Summary | nn.Module | None
    observed: list[str]
    gradients: bool | str
    model: SavedModel
    trained: Trained


def write_guide(path: str | Path, contents: Contents) -> None:
    trained, summary = contents.trained, contents.summary
    coverage = trained.coverage
    is_built_in = isinstance(summary, Summary)
    metadata = {
        "family": contents.family,
        "options": _described(contents.options),
        "summary": _described(summary) if is_built_in else None if summary is None else OWN_MODULE,
        "observed": contents.observed,
        "gradients": contents.gradients,
        "structure": asdict(contents.model.structure),
        "fingerprint": asdict(contents.model.fingerprint),
        "blueprint": asdict(trained.network.blueprint),
        "coverage": {
            "lengths": coverage.lengths,
            "features": coverage.outliers.features,
            "of_data": coverage.of_data,
        },
        "findings": asdict(trained.findings),
        "history": [asdict(record) for record in trained.history],
    }
    modules = nn.ModuleDict({"network": trained.network, "coverage": coverage})
    write_tensors(path, modules.state_dict(), metadata, KIND, VERSION)


def read_guide(path: str | Path, own: nn.Module | None, device: torch.device) -> Contents:
    tensors, metadata, _ = read_tensors(path, KIND, VERSION)
    if (metadata.get("summary") == OWN_MODULE) != isinstance(own, nn.Module):
        raise ValueError(
            f"{path} was trained with a summary module of your own. Pass one like it as summary=."
            if metadata.get("summary") == OWN_MODULE
            else f"{path} was trained with a built-in summary network, so leave summary= out."
        )
    try:
        return _contents(tensors, metadata, own, device)
    except (KeyError, TypeError, AttributeError, IndexError, RuntimeError, ValueError) as error:
        hint = ", or summary= differs from the module that was saved" if own is not None else ""
        raise ValueError(
            f"{path} is damaged{hint}: its metadata do not fit its tensors ({error})."
        ) from error


def _contents(
    tensors: dict[str, Tensor], metadata: dict[str, Any], own: nn.Module | None, device: torch.device
) -> Contents:
    _require_modest_sizes(tensors, metadata)
    options = _built(estimators, metadata["options"])
    summary = _built(summaries, metadata["summary"]) if isinstance(metadata["summary"], dict) else own
    blueprint = Blueprint.from_dict(metadata["blueprint"])

    def modules() -> nn.ModuleDict:
        coverage = Coverage(blueprint.tables, **metadata["coverage"])
        return nn.ModuleDict({"network": Network.rebuilt(blueprint, summary, options), "coverage": coverage})

    built = filled(modules, tensors)
    built.to(device).eval()
    history = [Record(**record) for record in metadata["history"]]
    trained = Trained(built["network"], built["coverage"], Findings(**metadata["findings"]), history)  # type: ignore[arg-type]
    trained.network.freeze()
    model = SavedModel(Structure.from_dict(metadata["structure"]), Fingerprint(**metadata["fingerprint"]))
    return Contents(
        metadata["family"], options, summary, metadata["observed"], metadata["gradients"], model, trained
    )


def _require_modest_sizes(tensors: dict[str, Tensor], metadata: dict[str, Any]) -> None:
    """No width can exceed the file's longest dimension by much, nor any depth its number of tensors."""
    longest = max((max(value.shape, default=1) for value in tensors.values()), default=0)
    sizes = {key: metadata[key] for key in ("options", "summary", "blueprint")} | {
        "": metadata["coverage"]["features"]
    }
    for name, size in _integers("", sizes):
        is_depth = name.endswith(("layers", "blocks", "depth"))
        if name not in ("budget", "steps", "flat_rows") and not 0 <= size <= (
            len(tensors) if is_depth else max(longest, 4096) * 64
        ):
            raise ValueError(f"the size {name} is {size:,}")
    if any(torch.Size(shape).numel() > 2**31 for shape in metadata["fingerprint"]["arrays"].values()):
        raise ValueError("the size of an argument")


def _integers(name: str, value: Any) -> Iterator[tuple[str, int]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _integers(key, item)
    elif isinstance(value, list):
        for item in value:
            yield from _integers(name, item)
    elif isinstance(value, int):
        yield name, value


def _described(sizes: Any) -> dict[str, Any]:
    return {"class": type(sizes).__name__, "fields": asdict(sizes)}


def _built(package: Any, description: dict[str, Any]) -> Any:
    if description["class"] not in package.__all__:
        raise ValueError(f"the class {description['class']!r}")
    return getattr(package, description["class"])(**description["fields"])
