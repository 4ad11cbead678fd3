"""The guide that `ScoreGuide(model, compose=plate)` gives, and its file."""

from dataclasses import asdict
from pathlib import Path
from typing import Any, cast

from torch import Tensor, nn

from pyro_amortize.arguments import Arguments
from pyro_amortize.errors import UnsupportedModelError
from pyro_amortize.estimators import ScoreOptions
from pyro_amortize.files import write_tensors
from pyro_amortize.guides.composition.fitting import Composed, GroupFitting
from pyro_amortize.guides.composition.network import GroupNetwork, Sizes
from pyro_amortize.guides.composition.pooled import Pooled
from pyro_amortize.guides.composition.reading import read_groups, readable
from pyro_amortize.guides.conditioned import Conditioned
from pyro_amortize.guides.coverage import Coverage
from pyro_amortize.guides.curriculum import Request
from pyro_amortize.guides.explanation import explain
from pyro_amortize.guides.fitting import Findings, Trained
from pyro_amortize.guides.guide import Guide
from pyro_amortize.guides.posterior import Posterior
from pyro_amortize.guides.rebuilding import filled
from pyro_amortize.guides.storage import KIND, VERSION, SavedModel
from pyro_amortize.guides.tables import Table
from pyro_amortize.program.fingerprint import Fingerprint
from pyro_amortize.program.program import Program
from pyro_amortize.program.reading import check_values, read
from pyro_amortize.program.structure import Structure
from pyro_amortize.training import Record

WIDTH, BLOCKS = 48, 2


class ComposedGuide(Guide):
    """It trains on a few groups at a time, and reads the model on a few, however many the data have."""

    _plate: str

    def posterior(self, *args: Any, **kwargs: Any) -> Posterior:
        """The raw posterior for one data set, with `sample(n)`. It is not recentred, and has no density."""
        arguments = Arguments(*args, **kwargs)
        program, trained = self._ready(arguments)
        ((_, data),) = read(program, [arguments], many=False)
        return Posterior(cast(Conditioned, Pooled(cast(Composed, trained), program, data)))

    def explain(self) -> str:
        if self._trained is None:
            return super().explain()
        sizes = cast(Composed, self._trained).network.sizes
        networks = [f"one group's score in {sizes.global_size} global values, from {sizes.columns} columns"]
        if sizes.local_size:
            networks.append(
                f"a flow over each group's {sizes.local_size} local values, given the global ones"
            )
        return explain(f"ScoreGuide, composed over '{self._plate}'", self._program, self._trained, networks)

    def save(self, path: str | Path) -> None:
        if self._trained is None:
            return super().save(path)
        composed = cast(Composed, self._trained)
        model = self._saved_model or SavedModel.of(cast(Program, self._program))
        metadata = {
            "family": "ScoreGuide",
            "compose": self._plate,
            "observed": self._observed,
            "structure": asdict(model.structure),
            "fingerprint": asdict(model.fingerprint),
            "sizes": asdict(composed.network.sizes),
            "tables": [asdict(table) for table in composed.coverage.tables],
            "findings": asdict(composed.findings),
            "history": [asdict(record) for record in composed.history],
        }
        modules = nn.ModuleDict({"network": composed.network, "coverage": composed.coverage})
        write_tensors(path, modules.state_dict(), metadata, KIND, VERSION)

    def _restore_file(self, path: str | Path, tensors: dict[str, Tensor], metadata: dict[str, Any]) -> None:
        try:
            self._rebuild(tensors, metadata)
        except (KeyError, TypeError, AttributeError, IndexError, RuntimeError, ValueError) as error:
            raise ValueError(f"{path} is damaged: its metadata do not fit its tensors ({error}).") from error

    def _rebuild(self, tensors: dict[str, Tensor], metadata: dict[str, Any]) -> None:
        self._observed = list(metadata["observed"])
        sizes, tables = Sizes(**metadata["sizes"]), [Table.from_dict(table) for table in metadata["tables"]]
        if not 0 < sizes.blocks <= len(tensors):
            raise ValueError(f"the size blocks is {sizes.blocks:,}")

        def modules() -> nn.ModuleDict:
            return nn.ModuleDict({"network": GroupNetwork(sizes), "coverage": Coverage(tables, {}, 1, False)})

        built = filled(modules, tensors)
        built.to(self._device).eval().requires_grad_(False)
        history = [Record(**record) for record in metadata["history"]]
        network, coverage = cast(GroupNetwork, built["network"]), cast(Coverage, built["coverage"])
        self._trained = cast(Trained, Composed(network, coverage, Findings(**metadata["findings"]), history))
        self._options = ScoreOptions(width=sizes.width, blocks=sizes.blocks)
        self._saved_model = SavedModel(
            Structure.from_dict(metadata["structure"]), Fingerprint(**metadata["fingerprint"])
        )

    def _readable(self, arguments: Arguments) -> Arguments:
        return readable(self.model, arguments, self._observed, self._plate, self._device)[0]

    def _read(self, example: Arguments) -> Program:
        return read_groups(self.model, example, self._observed, self._plate, self._device)

    def _fit(self, example: Arguments, request: Request) -> tuple[Program, Trained]:
        given = {
            "sizes": request.sizes,
            "design": request.design,
            "simulations": request.simulations,
            "checkpoint": request.checkpoint,
            "n_jobs": None if request.n_jobs == 1 else request.n_jobs,
            "focus": None if request.focus is False or request.focus == "auto" else request.focus,
        }
        if unused := [name for name, value in given.items() if value is not None]:
            raise UnsupportedModelError(
                f"{unused[0]}= cannot be combined with compose=, which simulates its own groups from the "
                "prior and serves any number of them."
            )
        program = self._read(example)
        data = program.survey(program.bind(example))
        if program.has_data:
            check_values(program, data)
        options = cast(ScoreOptions, self._options)
        fitting = GroupFitting(program, self._plate, data, request)
        return program, cast(Trained, fitting.run(options.width or WIDTH, options.blocks or BLOCKS))
