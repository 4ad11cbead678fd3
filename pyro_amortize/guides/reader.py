"""Reading the user's model, and keeping up with it when they change it between runs."""

import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from pyro_amortize.arguments import Arguments
from pyro_amortize.errors import DataError, UnsupportedModelError
from pyro_amortize.guides.amortizer import Trained
from pyro_amortize.program.calls import Call
from pyro_amortize.program.execution import UNKNOWN, Kind
from pyro_amortize.program.fingerprint import Fingerprint
from pyro_amortize.program.layout import MAX_ELEMENTS
from pyro_amortize.program.program import Program


class ModelReader:
    """A model as the user gave it, with the sites that they named as data, and where it is to run.

    Attributes:
        program: The model as a trained guide knows it: as it was read for training, or after loading at the
            first call.
    """

    def __init__(self, model: Callable[..., Any], observed: Sequence[str], device: torch.device) -> None:
        self.model, self.observed, self.device = model, observed, device
        self.program: Program | None = None
        self._changed = ProgramCache()

    def shortened(self, arguments: Arguments) -> Arguments:
        """The call that experiments on the model are made with."""
        return arguments

    def read(self, example: Arguments, max_elements: float = MAX_ELEMENTS) -> Program:
        """The model as it is now. By default one that is too large to train on is refused."""
        return Program(self.model, example, self.observed, device=self.device, max_elements=max_elements)

    def as_trained(self, trained: Trained[Any], arguments: Arguments) -> Program:
        """The model as the networks know it. That of a loaded guide may have gained sites, but lost none."""
        if self.program is None:
            saved, example = trained.structure, self.shortened(arguments)
            program = Program(self.model, example, structure=saved, device=self.device, for_inference=False)
            layout = program.example.layout
            latent, observed = list(layout.of_kind(*UNKNOWN)), list(layout.of_kind(Kind.OBSERVED))
            if not (set(saved.latent) <= set(latent) and set(saved.observed) <= set(observed)):
                raise UnsupportedModelError(
                    f"The guide was saved for the latent sites {saved.latent} and the observed sites "
                    f"{saved.observed}, but this model has {latent} and {observed}. "
                    "Load it with its own model."
                )
            self.program = program
        return self.program

    def changed_sites(self, trained: Trained[Any], arguments: Arguments) -> list[str]:
        """Where the model, with the strings and objects of `arguments`, is not that of training."""
        program = self.as_trained(trained, arguments)
        call = program.bind(self.shortened(arguments))
        return trained.report.stale or trained.fingerprint.changed_sites(program, call)

    def as_changed(self, trained: Trained[Any], arguments: Arguments) -> Program:
        """The changed model, laid out as the networks expect if its latents are still the same."""

        def reread(example: Arguments) -> Program:
            try:
                return self.as_trained(trained, example).retarget(self.model, example)
            except UnsupportedModelError:
                return Program(self.model, example, self.observed, device=self.device)

        return self._changed.current(self.shortened(arguments), reread, id(trained))

    def resumable(self, trained: Trained[Any], example: Arguments) -> Program:
        """The model as it is now, on this example, for training to go on."""
        if not self.changed_sites(trained, example):
            structure = self.as_trained(trained, example).structure
            return Program(self.model, self.shortened(example), structure=structure, device=self.device)
        self._changed = ProgramCache()  # its program would hold an earlier example
        if not can_serve(trained, program := self.as_changed(trained, example)):
            raise UnsupportedModelError(
                "resume=True needs the sites that the guide was trained on. Leave it out."
            )
        return program


def can_serve(trained: Trained[Any], changed: Program) -> bool:
    """Whether the networks can still read a changed model's data, and draw its latents."""
    known, example = trained.structure, changed.example
    offered = {*example.observed, *example.call.arrays, *example.call.numbers}
    if changed.structure.latent != known.latent or not {*known.observed, *known.covariates} <= offered:
        return False
    try:
        trained.amortizer.require_layout(example.layout)
    except DataError:
        return False
    return True


def warn_of_change(sites: list[str]) -> None:
    """Say that the guide was trained on another version of the model."""
    warnings.warn(
        f"The model has changed since the guide was trained: the densities at {sites} differ. Refined draws "
        "follow the model as it is now; the guide's own do not. Train it again.",
        stacklevel=4,
    )


class ProgramCache:
    """A program that is read afresh whenever the model has changed, or its arguments have another form.

    Reading takes many runs of the model, and a program keeps its traced densities, so it is worth keeping.
    """

    def __init__(self) -> None:
        self._known: tuple[Hashable, Program, Fingerprint] | None = None

    def current(
        self, arguments: Arguments, read: Callable[[Arguments], Program], key: Hashable = None
    ) -> Program:
        """`key` stands for whatever else `read` depends on."""
        if self._known is not None:
            form, program, fingerprint = self._known
            call = program.bind(arguments)
            if form == (key, _form(call)) and not fingerprint.changed_sites(program, call):
                return program
        program = read(arguments)
        self._known = (key, _form(program.example.call)), program, Fingerprint.of(program)
        return program


def _form(call: Call) -> Hashable:
    return *((name, array.dim(), array.dtype) for name, array in call.arrays.items()), *call.numbers
