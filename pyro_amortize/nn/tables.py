"""How a model's data are laid out for the networks: as tables of rows, and one vector."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional

from pyro_amortize.configs import Config
from pyro_amortize.errors import DataError
from pyro_amortize.program import supports
from pyro_amortize.program.execution import Kind
from pyro_amortize.program.layout import Datasets, Site
from pyro_amortize.program.program import Program

Form = Literal["vector", "set", "series", "groups", "members", "image"]

MAX_CLASSES = 32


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
    """Variables that share their rows. The rows of a `members` table each belong to a row of `groups`.

    Attributes:
        labels: The argument with each row's group, in the long form.
        flat_rows: The length of a series that is also read whole, as a vector.
        is_black_box: Whether it comes from a simulator, so that its columns have no known support or shape.
        positive: Those of such a table's columns that were always positive.
        grid: An image's height and width. Its pixels are the rows.
        is_ragged: Whether its mask only marks where the rows end.
        centres_gaps: Whether a missing entry is read as its column's centre, and a series keeps its place.
        lags: The autocorrelations that a series gives as features.
        frequencies: Those of the cycles that all simulated series had.
        patch: So many steps of a long series make one row for its network.
        is_robust: Whether moments are also taken without the wild rows.
        samples: In a vector, the first column, rows and width of each variable whose entries looked alike.
    """

    form: Form
    axis: str | None
    variables: list[Variable]
    labels: str | None = None
    first_label: int = 0
    time_column: int | None = None
    flat_rows: int = 0
    is_black_box: bool = False
    positive: list[int] = field(default_factory=list)
    grid: list[int] = field(default_factory=list)
    is_ragged: bool = False
    centres_gaps: bool = False
    lags: int = 0
    frequencies: list[float] = field(default_factory=list)
    patch: int = 1
    is_robust: bool = False
    samples: list[list[int]] = field(default_factory=list)

    @property
    def data(self) -> list[Variable]:
        """Its variables that are not covariates. They come last."""
        return [variable for variable in self.variables if not variable.is_covariate]

    @property
    def flags(self) -> bool:
        """Whether masks need columns of their own, because a row can be present in part."""
        data = self.data
        in_part = (
            self.form in ("vector", "groups")
            or sum(variable.columns // variable.classes for variable in data) > 1
        )
        return in_part and not self.is_ragged and any(variable.masked for variable in data)

    @property
    def columns(self) -> int:
        flagged = [math.prod(variable.shape) for variable in self.variables if variable.masked and self.flags]
        return sum(variable.columns for variable in self.variables) + sum(flagged)

    @property
    def covariates(self) -> int:
        return sum(variable.columns for variable in self.variables if variable.is_covariate)


@dataclass
class Rows:
    """A table's contents: float64 `values` (B, N, C), `present` (B, N), and each row's group.

    A value is NaN only in a gap of a table that `centres_gaps`.
    """

    values: Tensor
    present: Tensor
    group: Tensor | None = None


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
        _require_shape(variable, value, table.grid)
        rows = _as_rows(value, variable.dims)
        if variable.masked:
            mask = _as_rows(
                data.masks.get(variable.name, torch.ones_like(value, dtype=torch.bool)), variable.dims
            )
            masks.append(mask)
            rows = torch.where(mask, rows, 0.5 if variable.scale == "logit" else 1)
        rows = _rescaled(rows.double(), variable).nan_to_num(0, 0, 0)
        if variable.masked and table.centres_gaps and table.flags:
            rows = rows.where(mask.repeat_interleave(variable.classes, 2), torch.nan)
        parts.append(rows)
    device = next(iter(data.observed.values()), torch.zeros(0)).device
    if not parts:
        length = max(data.layout.num_groups, 1) if table.form == "groups" else 1
        parts = [torch.zeros(len(data), length, 0, dtype=torch.float64, device=device)]
    values = torch.cat([part.to(device) for part in [*parts, *(masks if table.flags else [])]], -1)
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


def _require_shape(variable: Variable, value: Tensor, grid: list[int]) -> None:
    expected: list[object] = [*variable.shape]
    lengths: list[Any] = [*grid] or ["rows"] * len(variable.dims)
    for dim, length in sorted(zip(variable.dims, lengths, strict=True)):
        expected.insert(dim, length)
    found = value.shape[1:]
    if len(found) != len(expected) or any(
        own not in (size, "rows") for own, size in zip(expected, found, strict=True)
    ):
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
