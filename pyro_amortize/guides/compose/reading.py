"""Reading a model on a few of its groups, and refusing one whose groups cannot be composed."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch import Tensor

from pyro_amortize.arguments import Arguments
from pyro_amortize.errors import DataError, UnsupportedModelError
from pyro_amortize.guides.reader import ModelReader
from pyro_amortize.program.calls import Call
from pyro_amortize.program.execution import UNKNOWN, Instance, Kind, Values
from pyro_amortize.program.layout import MAX_ELEMENTS, Survey
from pyro_amortize.program.model import Model
from pyro_amortize.program.probing import density_or_stand_in, has_log_prob, moved
from pyro_amortize.program.program import Program
from pyro_amortize.program.structure import Axis, Structure
from pyro_amortize.randomness import seeded

READ_WHOLE = range(3, 65)  # other numbers of groups are changed to one that no other dimension has
MAX_GLOBALS = 32
RESIZING = (
    "Every array that runs over the groups must be an argument with one row for each group, and the plate's "
    "size must follow the arguments. Pad and mask groups of unequal size, in place of a group index."
)


class GroupReader(ModelReader):
    """Reads the model on a few groups of `plate`, however many the data have."""

    def __init__(
        self, model: Callable[..., Any], observed: Sequence[str], device: torch.device, plate: str
    ) -> None:
        super().__init__(model, observed, device)
        self.plate = plate

    def shortened(self, arguments: Arguments) -> Arguments:
        return _with_few_groups(self.model, arguments, self.observed, self.plate, self.device)[0]

    def read(self, example: Arguments, max_elements: float = MAX_ELEMENTS) -> Program:
        return _read_groups(self.model, example, self.observed, self.plate, self.device)


def refuse(plate: str, reason: str) -> NoReturn:
    raise UnsupportedModelError(f"compose='{plate}' is impossible, because {reason}")


def _with_few_groups(
    model: Callable[..., Any], arguments: Arguments, observed: Sequence[str], plate: str, device: torch.device
) -> tuple[Arguments, int]:
    """The call with few enough groups for experiments, and the number of groups that it had."""
    runner = Model(model, device)
    call = Call.bind(runner.signature, arguments)
    on_device = call.replace({n: a.to(device) for n, a in call.arrays.items() if n not in call.foreign})
    instance = Instance(runner, Structure(declared=list(observed)), on_device)
    with seeded(0), torch.no_grad(), runner.isolated():
        visits = instance.run_with(Survey(instance))
    sizes = {
        frame.name: frame.size for visit in visits.values() for frame in visit.frames if frame.vectorized
    }
    if plate not in sizes:
        refuse(plate, f"the model has no such plate. Its vectorised plates are {list(sizes)}.")
    count = sizes[plate]
    if count in READ_WHOLE:
        return arguments, count
    taken = {n for value in [*call.arrays.values(), *(v.value for v in visits.values())] for n in value.shape}
    length = next(n for n in range(13, 1000) if n not in taken and n not in call.numbers.values())
    rows = torch.arange(length) * count // length
    leaves: dict[str, Any] = {
        name: array.index_select(array.shape.index(count), rows.to(array.device))
        for name, array in call.arrays.items()
        if count in array.shape
    }
    leaves |= {
        name: length for name, n in call.numbers.items() if n == count and not isinstance(n, bool | float)
    }
    return call.replace(leaves).as_arguments(), count


def _read_groups(
    model: Callable[..., Any], arguments: Arguments, observed: Sequence[str], plate: str, device: torch.device
) -> Program:
    """The model, with the latents of `plate` as its groups."""
    few, count = _with_few_groups(model, arguments, observed, plate, device)
    try:
        program = Program(model, few, observed, device=device)
    except (RuntimeError, IndexError, DataError) as error:
        if few is arguments:
            raise
        refuse(plate, f"the model fails on another number of groups ({error}). {RESIZING}")
    structure = program.structure
    axis = next((axis for axis in structure.axes if axis.name == plate), None)
    if axis is None or axis.labels:
        refuse(plate, f"no observed site lies in that plate. {RESIZING}")
    sites = program.example.layout.of_kind(*UNKNOWN, Kind.OBSERVED).items()
    in_plate = {name: site.plates.index(plate) for name, site in sites if plate in site.plates}
    axis = replace(axis, sites=axis.sites | {n: dim for n, dim in in_plate.items() if n not in axis.sites})
    _require_supported(program, axis)
    if not has_hidden_noise(program):
        _require_independent(program, axis)
    has_locals = any(name in axis.sites for name in structure.latent)
    axes = [replace(axis, length=count) if other.name == plate else other for other in structure.axes]
    return program.restructured(axes=axes, group_axis=plate if has_locals else None)


def has_hidden_noise(program: Program) -> bool:
    """Whether the model draws outside `pyro.sample`, so that only simulations can test its groups."""
    probe, runs = program.probe, []
    with seeded(0), torch.no_grad(), program.model.isolated():
        for _ in range(2):
            instance = Instance(program.model, program.structure, probe.instance.call, {}, probe.observed)
            visits = instance.run(probe.points[0])
            runs.append({name: density_or_stand_in(visits[name]) for name in probe.observed})
    return bool(moved(*runs))


def _require_supported(program: Program, axis: Axis) -> None:
    structure, layout, plate = program.structure, program.example.layout, axis.name
    if obstacle := structure.no_simulator or structure.no_prior_draws:
        refuse(plate, f"it needs simulations, and {obstacle}.")
    if structure.autoregressive_args:
        refuse(plate, f"the model reads its data '{structure.autoregressive_args[0]}' as an input.")
    if structure.dynamic_support:
        refuse(
            plate,
            f"the support of '{structure.dynamic_support[0]}' depends on other values. Reparameterise it.",
        )
    size = 0
    for name, site in layout.of_kind(*UNKNOWN, Kind.OBSERVED).items():
        if plate in site.plates:
            continue
        if name in axis.sites:
            refuse(plate, f"the site '{name}' runs over the groups outside their plate. Move it inside.")
        elif site.kind is Kind.OBSERVED:
            refuse(plate, f"the observed site '{name}' lies outside that plate.")
        elif site.support.is_discrete or not has_log_prob(program.probe.visits[name]):
            refuse(plate, f"the global site '{name}' is discrete or has no density.")
        else:
            size += layout.sizes[name]
    if not 1 <= size <= MAX_GLOBALS:
        refuse(plate, f"the groups share {size} latent values, and they must share 1 to {MAX_GLOBALS}.")


def _require_independent(program: Program, axis: Axis) -> None:
    """Groups are independent and alike if they can be permuted, and dropping some leaves the rest alone."""
    probe, call = program.probe, program.probe.instance.call
    dependent = "its groups are not independent and alike given the global sites"
    if not axis.exchangeable:
        refuse(axis.name, f"{dependent}: their order matters. Pass what tells them apart as a covariate.")
    kept = axis.length // 2 + 1

    def cut(values: Values, dims: dict[str, int]) -> dict[str, Tensor]:
        return {n: v.narrow(dims[n], 0, kept) if n in dims and v.dim() else v for n, v in values.items()}

    leaves = cut(call.arrays, axis.arguments) | dict.fromkeys(axis.counts, kept)
    with torch.no_grad(), program.model.isolated():
        for point in probe.points:
            whole = cut(probe.respond(point, None, probe.observed).terms, axis.sites)
            part = probe.attempt(cut(point, axis.sites), leaves, cut(probe.observed, axis.sites))
            if part is None or any(part.terms[name].shape != term.shape for name, term in whole.items()):
                refuse(axis.name, f"the model fails on another number of groups. {RESIZING}")
            for name, term in whole.items():
                if not torch.allclose(part.terms[name], term, rtol=1e-4, atol=1e-4, equal_nan=True):
                    refuse(
                        axis.name, f"{dependent}: the site '{name}' changes when other groups are dropped."
                    )
