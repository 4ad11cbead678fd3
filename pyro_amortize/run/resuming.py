"""Going on from a store, whose draws are reused only once the present call is shown to be theirs."""

from collections.abc import Callable
from typing import Any

import numpy as np

from pyro_amortize.io import store_v1
from pyro_amortize.io.identity import Identity, Setup
from pyro_amortize.program.calls import Call
from pyro_amortize.program.execution import Values
from pyro_amortize.program.fingerprint import unread
from pyro_amortize.program.program import Program
from pyro_amortize.results.padding import Checks
from pyro_amortize.results.run import Run, quoted
from pyro_amortize.results.store import DrawStore
from pyro_amortize.run.driver import Window
from pyro_amortize.run.witnesses import Witnesses

OTHER_DATA = "the draws for other data sets"
REFUSALS = {
    "data": OTHER_DATA + ": the data of {} are not the same",
    "density": OTHER_DATA + ", or of another model: the density of {} is not the same",
    "tilt": "the draws under another tilt",
    "deterministic sites": "the table of a model with other deterministic sites, for {}",
}


class Resumption:
    """Compares a store with a run. Each step raises a `ValueError`, and only `accept` changes the store."""

    def __init__(self, store: DrawStore, options: dict[str, Any], labels: list[Any] | None) -> None:
        self.store, self._options, self._labels = store, options, labels
        self._known = Identity.from_dict(store.identity) if store.windows else None
        self._new_witnesses: list[np.ndarray] = []
        if self._known and (other := self._known.other_option(options)):
            raise store.refusal(other)

    def require_model(self, program: Program, call: Call | None = None) -> None:
        if self._known and (changed := self._known.model.changed_sites(program, call)):
            raise self.store.refusal(f"the draws of a model that differs at the sites {changed}")

    def require_labels(self, rows: slice, labels: np.ndarray) -> None:
        if self.store.labels(rows).tolist() != labels.tolist():
            raise self.store.refusal(f"{OTHER_DATA}: {len(self.store):,} in all, or under other labels")

    def require_draws(
        self,
        window: Window,
        labels: np.ndarray,
        note: Any,
        answer: Callable[[Window], Run],
    ) -> None:
        """For one stored window. A store of the first format has no witnesses, so it is fitted again."""
        start, given = window.given.start, list(window.given.datasets)
        rows = slice(start, start + len(given))
        if not self.store.is_old:
            stored = self.store.group("witnesses", rows)["values"]
            if found := Witnesses(window.proposer, window.batches, note).first_difference(stored):
                raise self.store.refusal(REFUSALS[found[1]].format(self._named(start + found[0])))
            return self._require_simulator(rows, window)
        if store_v1.digest([given, labels.tolist()]) != note:
            raise self.store.refusal(OTHER_DATA)
        fresh = answer(window)
        kept = self.store.group("checks", rows), self.store.group("posterior", rows)
        drawn = {name: value.cpu().numpy() for name, value in fresh.samples().items()}
        if (position := store_v1.first_unlike(*kept, fresh.checks, drawn)) is not None:
            raise self.store.refusal(
                f"draws that are unlike the posterior of {self._named(start + position)}"
            )
        self._new_witnesses.append(Witnesses(window.proposer, window.batches, []).of(fresh))

    def accept(self, program: Program) -> list[tuple[Checks, Values]]:
        """Make the store ready for more. Returns the checks and statistics that it has, if any."""
        store = self.store
        if not store.windows:
            store.begin(Identity.of(Setup(program, self._options)).to_dict())
            return []
        if store.is_old:
            store.upgrade(Identity.of(Setup(program, self._options)).to_dict(), self._new_witnesses)
        return [store.read()]

    def _require_simulator(self, rows: slice, window: Window) -> None:
        """With no density, only a data set's own simulations show what its strings and objects now mean."""
        for positions, data in window.batches:
            program, call = window.proposer.target, data.own_call(0)
            if program.structure.no_density and unread(program, call) != unread(
                program, program.example.call
            ):
                verdicts = self.store.group("checks", rows)["verdict"][positions.numpy()]
                if (verdicts != "fail").any():  # as they are where the guide knew of the change
                    self.require_model(program, call)

    def _named(self, position: int) -> str:
        return f"data set {quoted(position if self._labels is None else self._labels[position])}"
