"""What is wrong with data sets: lengths that disagree, bad indices, NaN, and values outside a support."""

from collections.abc import Iterator
from functools import cache

import torch
from torch import Tensor

from pyro_amortize.errors import DataError
from pyro_amortize.program import supports
from pyro_amortize.program.batching import Outputs
from pyro_amortize.program.calls import Call
from pyro_amortize.program.execution import Instance, Kind, Values
from pyro_amortize.program.layout import Datasets
from pyro_amortize.program.program import Program
from pyro_amortize.program.structure import Structure

OUTSIDE_REMEDY = "Correct the data or the likelihood."


def check_arguments(structure: Structure, call: Call, leaves: Values) -> list[str]:
    """The problems with lengths and indices, found before the model trips over them."""
    used = {*structure.data, *structure.covariates, *structure.mask_arguments}
    for name in [*structure.covariates, *structure.mask_arguments, *structure.autoregressive_args]:
        if name not in call.arrays and name not in call.numbers:
            return [
                f"The argument '{name}' is missing or not numeric, unlike in the example or the first data "
                "set. Give all data sets the same form."
            ]
    problems = []
    for axis in structure.axes:
        members = {name: dim for name, dim in axis.arguments.items() if name in used and name in call.arrays}
        lengths = {
            name: call.arrays[name].shape[dim]
            for name, dim in members.items()
            if dim < call.arrays[name].dim()
        }
        lengths |= {name: call.numbers[name] for name in axis.counts if name in call.numbers}
        if empty := [name for name, length in lengths.items() if length == 0]:
            problems.append(f"The argument '{empty[0]}' is empty. Pass at least one row.")
        if len(set(lengths.values())) > 1:
            listed = ", ".join(f"'{name}' has {length}" for name, length in lengths.items())
            problems.append(f"The arguments' lengths along '{axis.name}' disagree: {listed}.")
        for name, first in axis.labels.items():
            labels = leaves.get(name, call.arrays[name])
            last = first - 1 + next(iter(lengths.values()), torch.inf)
            if ((labels < first) | (labels > last)).any():
                allowed = f"{first} to {last}" if lengths else f"{first} upwards"
                problems.append(
                    f"The argument '{name}' has a group index out of range: the groups are {allowed}."
                )
    return problems


def check_values(program: Program, data: Datasets) -> None:
    """Raise a `DataError` for the first of the `faults`."""
    if found := faults(program, data):
        raise DataError(found[min(found)])


@torch.no_grad()
def faults(program: Program, data: Datasets) -> dict[int, str]:
    """The rows whose data are outside their site's support or make the density NaN, each with its problem."""
    found: dict[int, str] = {}
    rows = torch.arange(len(data), device=program.model.device)
    for check in (_outside_supports, _not_finite, _above_ceilings):
        for bad, problem in check(program, data):
            if bad.any():
                found = dict.fromkeys(rows[_by_row(bad)].tolist(), problem) | found
        if found:  # the next check runs the model, which these rows might break
            good = torch.tensor([row not in found for row in rows.tolist()]).nonzero()[:, 0]
            data, rows = data[good], rows[good]
            if not len(data):
                break
    return found


def trial_points(program: Program, data: Datasets, count: int) -> Tensor:
    """The origin and a few fixed points near it, of shape (data sets, count, size)."""
    layout, device = data.layout, program.model.device
    steps = torch.arange(count, device=device)[:, None] * (1.7 * torch.arange(layout.size, device=device) + 1)
    return (0.5 * steps.sin()).to(layout.dtype).expand(len(data), -1, -1)


def _by_row(flags: Tensor) -> Tensor:
    return flags.reshape(len(flags), -1).any(1)


def _present(data: Datasets, name: str) -> Tensor:
    """Under a mask, anything goes."""
    return data.masks.get(name, torch.ones((), dtype=torch.bool, device=data.observed[name].device))


def _outside_supports(program: Program, data: Datasets) -> Iterator[tuple[Tensor, str]]:
    for name, value in data.observed.items():
        support = data.layout.sites[name].support
        if supports.has_tensor_bounds(support):
            if not support.is_discrete:
                continue  # the bounds may follow the latents
            support = torch.distributions.constraints.nonnegative_integer
        outside = ~support.check(value)
        outside = outside.reshape(outside.shape + (1,) * support.event_dim) & value.isfinite()
        problem = f"The data at site '{name}' lie outside its support, {support}. {OUTSIDE_REMEDY}"
        yield _present(data, name) & outside, problem


def _not_finite(program: Program, data: Datasets) -> Iterator[tuple[Tensor, str]]:
    """NaN and inf are harmless where the model, or its distribution, keeps them out of the density."""

    @cache
    def has_no_density(row: int) -> bool:
        one = data[row : row + 1]
        try:
            return not program.log_joint(one, trial_points(program, one, 3)).isfinite().any()
        except (IndexError, RuntimeError):  # NaN was used as an index
            return True

    def harmful(broken: Tensor) -> Tensor:
        broken = _by_row(broken)
        if program.structure.no_density or not broken.any():
            return broken
        rows = broken.nonzero()[:, 0]
        try:
            log_p = program.log_joint(data[rows], trial_points(program, data[rows], 3))
            return broken.index_put((rows,), ~log_p.isfinite().any(1))
        except (IndexError, RuntimeError):
            return broken.index_put(
                (rows,), broken.new_tensor([has_no_density(row) for row in rows.tolist()])
            )

    for name, value in data.observed.items():
        remedy = "Drop those rows, or mask them with obs_mask or poutine.mask."
        broken = _present(data, name) & ~value.isfinite()
        yield harmful(broken), f"The data at site '{name}' hold NaN or inf. {remedy}"
    for name in program.structure.covariates:
        broken = ~data.leaf(name).isfinite().to(program.model.device)
        yield harmful(broken), f"The argument '{name}' holds NaN or inf. Drop those rows, or fill them in."


def _above_ceilings(program: Program, data: Datasets) -> Iterator[tuple[Tensor, str]]:
    """Bounds that are tensors, such as a Binomial's total, where no latent can move them."""
    sites = data.layout.of_kind(Kind.OBSERVED)
    bounded = [name for name in data.observed if name in program.structure.bounded and name in sites]
    if not bounded:
        return

    def task(instance: Instance, given: Values) -> Outputs:
        visits = instance.run(given)
        return {name: visits[name].support.check(visits[name].filled()) for name in bounded}

    with torch.random.fork_rng([]):
        values = program.constrain(data, trial_points(program, data, 1))[0]
        inside = program.drawing(data).map(task, data, values, 1)
    for name in bounded:
        yield ~inside[name], f"The data at site '{name}' lie outside its support. {OUTSIDE_REMEDY}"
