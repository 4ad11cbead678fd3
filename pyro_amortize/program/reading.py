"""From the user's calls to checked batches of data sets."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from pyro_amortize.arguments import as_arguments
from pyro_amortize.errors import DataError
from pyro_amortize.program import supports
from pyro_amortize.program.batching import Outputs
from pyro_amortize.program.calls import Call
from pyro_amortize.program.execution import Instance, Kind, Values
from pyro_amortize.program.layout import Datasets, take
from pyro_amortize.program.program import Program

OUTSIDE_REMEDY = "Correct the data or the likelihood."

Batch = tuple[Tensor, Datasets]  # the positions of the data sets in the user's list, and the data sets


def read(program: Program, datasets: Sequence[object], many: bool) -> list[Batch]:
    """Group the data sets by shape, and refuse bad ones. With `many`, errors give the data set's index."""
    calls = []
    for index, arguments in enumerate(datasets):
        try:
            calls.append(program.bind(as_arguments(arguments)))
        except (TypeError, DataError) as error:
            if not many:
                raise
            raise DataError(f"Data set {index}: {error}") from error
    batches = group(program, calls, many)
    for positions, data in batches:
        check_values(program, data, positions if many else None)
    return batches


def group(program: Program, calls: Sequence[Call], many: bool = False, with_data: bool = True) -> list[Batch]:
    """Stack calls of one shape, with one run of the model for each shape where that is enough."""
    by_key: dict[Hashable, list[int]] = {}
    for index, call in enumerate(calls):
        by_key.setdefault(call.key, []).append(index)
    batches = []
    for indices in by_key.values():
        positions = torch.tensor(indices, device="cpu")
        where = positions if many else None
        leaves = _varying([calls[index] for index in indices], program.model.device)
        _check_arguments(program, calls[indices[0]], leaves, where)
        data = replace(
            _survey(program, calls[indices[0]], where, with_data), size=len(indices), leaves=leaves
        )
        if len(indices) == 1:
            batches.append((positions, data))
        elif (whole := _with_observed(program, data, with_data)) is not None:
            batches.append((positions, whole))
        else:
            batches += _one_by_one(program, calls, positions, data, many, with_data)
    return batches


def _varying(calls: list[Call], device: torch.device) -> Values:
    first = calls[0].arrays
    stacked = {
        name: torch.stack([call.arrays[name] for call in calls])
        for name in first
        if any(call.arrays[name] is not first[name] for call in calls)
    }
    return {name: leaf.to(device) for name, leaf in stacked.items() if not (leaf == leaf[0]).all()}


def _survey(program: Program, call: Call, where: Tensor | None, with_data: bool) -> Datasets:
    try:
        data = program.survey(call)
    except DataError as error:
        raise _error(where, 0, str(error)) from None
    except Exception as error:
        if where is not None:
            error.add_note(f"The model raised this on data set {int(where[0])}.")
        raise
    missing = [name for name in program.structure.observed if name not in data.observed]
    if with_data and missing:
        raise _error(
            where,
            0,
            f"No data were given for the site '{missing[0]}'. The guide needs the data: "
            "pass them, or use guide.posterior(*data) or get_samples() to predict at new inputs.",
        )
    if list(data.layout.latent) != program.structure.latent:
        raise _error(
            where,
            0,
            f"These arguments give the latent sites {list(data.layout.latent)}, but the guide "
            f"was built for {program.structure.latent}. Train a guide on arguments like these.",
        )
    return data


def _with_observed(program: Program, data: Datasets, with_data: bool) -> Datasets | None:
    """Every data set's observed values, or `None` if each needs a run of its own."""
    batching = program.evaluation
    if data.leaves and not batching.batches(data):
        return None  # the values may even decide the shapes
    if not with_data or not data.leaves:
        return replace(replace(data, leaves={})[torch.zeros(len(data), dtype=torch.long)], leaves=data.leaves)
    unread = replace(data, observed={}, masks={})

    def task(instance: Instance, given: Values) -> Outputs:
        visits = instance.run(given)
        masks = {("mask", name): visits[name].spread_mask() for name in data.masks}
        return {name: visits[name].value for name in data.observed} | masks

    z = torch.zeros(len(data), 1, data.layout.size, dtype=data.layout.dtype, device=program.model.device)
    try:
        with torch.random.fork_rng([]):
            outputs = take(batching.map(task, unread, program.constrain(unread, z)[0], 1), (slice(None), 0))
    except (RuntimeError, TypeError):  # the model prepares its data in a way that vmap cannot follow
        return None
    masks = {name: outputs["mask", name] for name in data.masks}
    return replace(data, observed={name: outputs[name] for name in data.observed}, masks=masks)


def _one_by_one(
    program: Program, calls: Sequence[Call], positions: Tensor, stacked: Datasets, many: bool, with_data: bool
) -> list[Batch]:
    by_layout: dict[Hashable, list[tuple[int, Datasets]]] = {}
    for row, index in enumerate(positions.tolist()):
        data = _survey(program, calls[index], positions[row:] if many else None, with_data)
        by_layout.setdefault(data.layout.key, []).append((row, data))
    batches = []
    for members in by_layout.values():
        rows, parts = torch.tensor([row for row, _ in members], device="cpu"), [data for _, data in members]
        observed = {name: torch.cat([part.observed[name] for part in parts]) for name in parts[0].observed}
        masks = {name: torch.cat([part.masks[name] for part in parts]) for name in parts[0].masks}
        data = Datasets(
            parts[0].call, parts[0].layout, len(parts), take(stacked.leaves, rows), observed, masks
        )
        batches.append((positions[rows], data))
    return batches


def _check_arguments(program: Program, call: Call, leaves: Values, where: Tensor | None) -> None:
    """Lengths and indices, before the model trips over them."""
    structure = program.structure
    used = {*structure.data, *structure.covariates, *structure.gaps}
    for name in [*structure.covariates, *structure.gaps, *structure.carried]:
        if name not in call.arrays and name not in call.numbers:
            raise _error(
                where, 0, f"The argument '{name}' is missing or not numeric, and the guide reads it."
            )
    for axis in structure.axes:
        members = {name: dim for name, dim in axis.arguments.items() if name in used and name in call.arrays}
        lengths = {
            name: call.arrays[name].shape[dim]
            for name, dim in members.items()
            if dim < call.arrays[name].dim()
        }
        lengths |= {name: call.numbers[name] for name in axis.counts if name in call.numbers}
        if empty := [name for name, length in lengths.items() if length == 0]:
            raise _error(where, 0, f"The argument '{empty[0]}' is empty. Pass at least one row.")
        if len(set(lengths.values())) > 1:
            listed = ", ".join(f"'{name}' has {length}" for name, length in lengths.items())
            raise _error(where, 0, f"The arguments' lengths along '{axis.name}' disagree: {listed}.")
        for name, first in axis.labels.items():
            labels = leaves.get(name, call.arrays[name][None])
            last = first - 1 + next(iter(lengths.values()), torch.inf)
            allowed = f"{first} to {last}" if lengths else f"{first} upwards"
            problem = f"The argument '{name}' has a group index out of range: the groups are {allowed}."
            _refuse(where, (labels < first) | (labels > last), problem)


def check_values(program: Program, data: Datasets, where: Tensor | None = None) -> None:
    """Refuse data that are not finite or lie outside their site's support. Under a mask, anything goes."""
    for name, value in data.observed.items():
        support = data.layout.sites[name].support
        present = data.masks.get(name, torch.ones((), dtype=torch.bool, device=value.device))
        remedy = "Drop those rows, or mask them with obs_mask or poutine.mask."
        _refuse(where, present & ~value.isfinite(), f"The data at site '{name}' hold NaN or inf. {remedy}")
        if supports.has_tensor_bounds(support):
            if not support.is_discrete:
                continue  # the bounds may follow the latents
            support = torch.distributions.constraints.nonnegative_integer
        outside = ~support.check(value)
        outside = outside.reshape(outside.shape + (1,) * support.event_dim)
        problem = f"The data at site '{name}' lie outside its support, {support}. {OUTSIDE_REMEDY}"
        _refuse(where, present & outside, problem)
    for name in program.structure.covariates:
        broken = ~data.leaf(name).isfinite()
        if data.masks and broken.any():  # harmless if it leaves the density finite
            z = torch.zeros(len(data), 1, data.layout.size, dtype=data.layout.dtype, device=broken.device)
            broken = broken.reshape(len(data), -1).any(1) & ~program.log_joint(data, z)[:, 0].isfinite()
        _refuse(where, broken, f"The argument '{name}' holds NaN or inf. Drop those rows, or fill them in.")
    _check_ceilings(program, data, where)


def _check_ceilings(program: Program, data: Datasets, where: Tensor | None) -> None:
    """Bounds that are tensors, such as a Binomial's total, where no latent can move them."""
    sites = data.layout.of_kind(Kind.OBSERVED)
    bounded = [name for name in data.observed if name in program.structure.bounded and name in sites]
    if not bounded:
        return

    def task(instance: Instance, given: Values) -> Outputs:
        visits = instance.run(given)
        return {name: visits[name].support.check(visits[name].filled()) for name in bounded}

    z = torch.zeros(len(data), 1, data.layout.size, dtype=data.layout.dtype, device=program.model.device)
    with torch.random.fork_rng([]):
        inside = program.drawing(data).map(task, data, program.constrain(data, z)[0], 1)
    for name in bounded:
        problem = f"The data at site '{name}' lie outside its support. {OUTSIDE_REMEDY}"
        _refuse(where, ~inside[name], problem)


def _refuse(where: Tensor | None, faults: Tensor, problem: str) -> None:
    if faults.any():
        raise _error(where, int(faults.reshape(len(faults), -1).any(1).nonzero()[0]), problem)


def _error(where: Tensor | None, row: int, problem: str) -> DataError:
    return DataError(problem if where is None else f"Data set {int(where[row])}: {problem}")
