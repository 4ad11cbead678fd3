"""How a model's data are laid out for the networks: as tables of rows, and one vector."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from pyro_amortize.configs import Config
from pyro_amortize.errors import DataError
from pyro_amortize.program import supports
from pyro_amortize.program.execution import Kind
from pyro_amortize.program.layout import Datasets, Site
from pyro_amortize.program.program import Program
from pyro_amortize.program.structure import Axis

Form = Literal["vector", "set", "series", "groups", "members"]

LONGEST_VECTOR = 128  # a longer ordered axis is read as a series even without a plate
MAX_FLAT_VALUES = 256  # a series of fixed length that is this small is also read whole, as a vector
MAX_CLASSES, MAX_BLACK_BOX_COLUMNS = 32, 4


@dataclass
class Variable(Config):
    """A site or argument. `dims` run over the table's rows; its other dimensions become columns."""

    name: str
    is_site: bool
    is_covariate: bool
    dims: list[int]
    shape: list[int]  # of the other dimensions
    scale: str = "linear"  # or "log", "count", "logit" or "classes"
    classes: int = 1
    masked: bool = False

    @property
    def columns(self) -> int:
        return math.prod(self.shape) * self.classes


@dataclass
class Table(Config):
    """Variables that share their rows. The rows of a `members` table each belong to a row of `groups`."""

    form: Form
    axis: str | None
    variables: list[Variable]
    labels: str | None = None  # the argument with each row's group, in the long form
    first_label: int = 0
    time_column: int | None = None
    flat_rows: int = 0
    is_black_box: bool = False  # a set from a simulator, whose columns have no known support or shape
    positive: list[int] = field(default_factory=list)  # those of its columns that were always positive

    @property
    def flags(self) -> bool:
        """Whether masks need columns of their own, because a row can be present in part."""
        data = [variable for variable in self.variables if not variable.is_covariate]
        in_part = (
            self.form in ("vector", "groups")
            or sum(variable.columns // variable.classes for variable in data) > 1
        )
        return in_part and any(variable.masked for variable in data)

    @property
    def columns(self) -> int:
        flagged = [math.prod(variable.shape) for variable in self.variables if variable.masked and self.flags]
        return sum(variable.columns for variable in self.variables) + sum(flagged)

    @property
    def covariates(self) -> int:
        return sum(variable.columns for variable in self.variables if variable.is_covariate)


@dataclass
class Rows:
    """A table's contents: float64 `values` (B, N, C), `present` (B, N), and each row's group."""

    values: Tensor
    present: Tensor
    group: Tensor | None = None


def plan_tables(program: Program, resized: Collection[str], wants_rows: bool) -> list[Table]:
    """Choose each input's table from the measured symmetries. The vector comes first, then any groups."""
    structure, example = program.structure, program.example
    has_latents = {a.name for a in structure.axes if any(site in structure.latent for site in a.sites)}
    sets = [axis for axis in structure.axes if axis.exchangeable and axis.name not in has_latents]
    series = [
        axis
        for axis in structure.axes
        if axis not in sets and axis.name != structure.group_axis
        if axis.plated
        or axis.name in resized
        or axis.length > LONGEST_VECTOR
        or _is_first_of_data(program, axis, wants_rows)
    ]
    inputs = [(name, False) for name in structure.covariates + structure.autoregressive_args]
    inputs += [(name, True) for name in structure.observed]

    def axes_of(name: str, is_site: bool, among: list[Axis]) -> list[Axis]:
        return [axis for axis in among if name in (axis.sites if is_site else axis.arguments)]

    nested = (axes_of(name, True, sets) for name in structure.observed)
    groups = structure.groups or next((axes[0] for axes in nested if len(axes) > 1), None)
    sets = [axis for axis in sets if axis is not groups]
    tables: dict[tuple[Form, str | None], Table] = {("vector", None): Table("vector", None, [])}
    if groups:
        tables["groups", groups.name] = Table("groups", groups.name, [])
    for name, is_site in inputs:
        in_groups = axes_of(name, is_site, [groups] if groups else [])
        along = axes_of(name, is_site, sets) or ([] if in_groups else axes_of(name, is_site, series))
        if (
            not in_groups
            and (ordered := axes_of(name, is_site, series))
            and ordered[0].length > along[0].length
        ):
            along = ordered
        label = next(
            (n for n in (groups.labels if groups and along else ()) if n in along[0].arguments), None
        )
        form: Form = "groups" if in_groups else "vector"
        if along:
            form = "members" if in_groups or label else "set" if along[0] in sets else "series"
        axis = next((axis.name for axis in along + in_groups), None)
        table = tables.setdefault((form, axis), Table(form, axis, []))
        if groups and label and not in_groups:
            table.labels, table.first_label = label, groups.labels[label]
        if is_site or name != label:
            dims = [(a.sites if is_site else a.arguments)[name] for a in in_groups + along[:1]]
            table.variables.append(describe_variable(program, name, is_site, dims))
    for table in tables.values():
        if table.form == "members" and not table.labels:
            # A covariate of the inner axis alone would need broadcasting; it was given its own table above.
            table.variables = [variable for variable in table.variables if len(variable.dims) == 2]
        if table.form == "set" and structure.no_density:
            table.is_black_box = 0 < table.columns - table.covariates <= MAX_BLACK_BOX_COLUMNS
        if table.form == "series":
            rows = extract(table, example).values[0]
            rising = (rows[1:] > rows[:-1]).all(0)[: table.covariates].nonzero()
            table.time_column = int(rising[0]) if len(rising) else None
            table.flat_rows = (
                len(rows) if table.axis not in resized and rows.numel() <= MAX_FLAT_VALUES else 0
            )
    return [table for table in tables.values() if table.variables or table.form in ("vector", "groups")]


def _is_first_of_data(program: Program, axis: Axis, wants_rows: bool) -> bool:
    """Sites named in sequence form a series; and a summary network of the user's choice needs rows."""
    structure = program.structure
    return axis is structure.axes[0] and (
        wants_rows or any(name in axis.arguments for name in structure.autoregressive_args)
    )


def describe_variable(program: Program, name: str, is_site: bool, dims: list[int]) -> Variable:
    structure, example = program.structure, program.example
    shape = (example.layout.sites[name] if is_site else example.call.leaf(name)).shape
    is_covariate = not is_site and name not in structure.autoregressive_args
    variable = Variable(
        name, is_site, is_covariate, dims, [n for dim, n in enumerate(shape) if dim not in dims]
    )
    if is_site:
        variable.scale, variable.classes = _scale(example.layout.sites[name])
        variable.masked = name in structure.masked
    elif not is_covariate:
        scales = {_scale(s) for s in example.layout.of_kind(Kind.OBSERVED).values() if s.holder == name}
        variable.scale, variable.classes = scales.pop() if len(scales) == 1 else ("linear", 1)
    return variable


def _scale(site: Site) -> tuple[str, int]:
    lower, upper = supports.bounds(site.support)
    if not isinstance(lower, int | float) or lower != 0:
        return "linear", 1
    if site.support.is_discrete:
        if isinstance(upper, int) and upper <= MAX_CLASSES:
            return ("classes", upper) if upper > 2 else ("linear", 1)
        return "count", 1
    return "log" if upper is None else "logit" if isinstance(upper, float) and upper == 1 else "linear", 1


def extract(table: Table, data: Datasets) -> Rows:
    """The table's rows for these data sets. A table with no variables has one empty row for each group."""
    parts, masks = [], []
    for variable in table.variables:
        value = data.observed[variable.name] if variable.is_site else data.leaf(variable.name)
        _require_shape(variable, value)
        rows = _as_rows(value, variable.dims)
        if variable.masked:
            mask = _as_rows(
                data.masks.get(variable.name, torch.ones_like(value, dtype=torch.bool)), variable.dims
            )
            masks.append(mask)
            rows = torch.where(mask, rows, 0.5 if variable.scale == "logit" else 1)
        parts.append(_rescaled(rows.double(), variable))
    device = next(iter(data.observed.values()), torch.zeros(0)).device
    if not parts:
        length = max(data.layout.num_groups, 1) if table.form == "groups" else 1
        parts = [torch.zeros(len(data), length, 0, dtype=torch.float64, device=device)]
    values = torch.cat(
        [part.to(device) for part in [*parts, *(masks if table.flags else [])]], -1
    ).nan_to_num(0, 0, 0)
    present = torch.ones(values.shape[:2], dtype=torch.bool, device=device)
    if masks and not table.flags:
        present = masks[0][..., 0]
    if data.padding and table.axis and table.axis == data.padding.axis:
        steps = torch.arange(values.shape[1], device=device) % data.padding.size
        present = present & (steps < data.padding.lengths[:, None])
    return Rows(values, present, _groups_of_rows(table, data, device) if table.form == "members" else None)


def _groups_of_rows(table: Table, data: Datasets, device: torch.device) -> Tensor:
    if table.labels:
        return data.leaf(table.labels).to(device).long().reshape(len(data), -1) - table.first_label
    variable = table.variables[0]
    shape = (data.observed[variable.name] if variable.is_site else data.leaf(variable.name)).shape[1:]
    num_groups, members = (shape[dim] for dim in variable.dims)
    return torch.arange(num_groups, device=device).repeat_interleave(members).expand(len(data), -1)


def _as_rows(value: Tensor, dims: list[int]) -> Tensor:
    moved = value.movedim([dim + 1 for dim in dims], list(range(1, len(dims) + 1)))
    return moved.reshape(len(value), math.prod(moved.shape[1 : len(dims) + 1]), -1)


def _require_shape(variable: Variable, value: Tensor) -> None:
    others = [length for dim, length in enumerate(value.shape[1:]) if dim not in variable.dims]
    if others != variable.shape or value.dim() - 1 != len(variable.dims) + len(variable.shape):
        expected: list[object] = [*variable.shape]
        for dim in sorted(variable.dims):
            expected.insert(dim, "rows")
        raise DataError(
            f"The {'site' if variable.is_site else 'argument'} '{variable.name}' has shape "
            f"{tuple(value.shape[1:])}, but the guide reads ({', '.join(map(str, expected))}). Reshape the "
            "data, or train a guide on this shape."
        )


def _rescaled(rows: Tensor, variable: Variable) -> Tensor:
    if variable.scale == "log":
        return rows.clamp_min(1e-38).log()
    if variable.scale == "count":
        return rows.log1p()
    if variable.scale == "logit":
        return rows.logit(1e-9)
    if variable.scale == "classes":
        return (
            functional.one_hot(rows.long().clamp(0, variable.classes - 1), variable.classes)
            .flatten(2)
            .double()
        )
    return rows
