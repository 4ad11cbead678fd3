"""Keeping up with a model that the user may change between runs."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from pyro_amortize.arguments import Arguments
from pyro_amortize.program.calls import Call
from pyro_amortize.program.fingerprint import Fingerprint
from pyro_amortize.program.program import Program


@dataclass(frozen=True)
class Subject:
    """A model as the user gave it, with the sites that they named as data, and where it is to run."""

    model: Callable[..., Any]
    observed: Sequence[str]
    device: torch.device

    def read(self, example: Arguments | Call, max_elements: float = math.inf) -> Program:
        return Program(self.model, example, self.observed, device=self.device, max_elements=max_elements)


class Tracked:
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
