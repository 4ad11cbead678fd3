"""Choosing the table of each site and argument, and the network that reads each table."""

import math
from collections.abc import Collection, Mapping

from pyro_amortize.nn.readers import DEFAULT_READERS, Readers
from pyro_amortize.nn.tables import Form, Table, describe_variable, extract
from pyro_amortize.program.program import Program
from pyro_amortize.program.structure import Axis
from pyro_amortize.summaries import CNN, DeepSet, ImageCNN, Summary

LONGEST_VECTOR = 128  # a longer ordered axis is read as a series even without a plate
SHORTEST_SERIES = 16  # a simulated vector with gaps is read as a series from this length
MAX_FLAT_VALUES = 256  # a series of fixed length that is this small is also read whole, as a vector
MAX_BLACK_BOX_COLUMNS, MAX_LAGS = 4, 32
MIN_SIDE, MAX_ASPECT, MAX_CHANNELS = 12, 4, 16  # of a site that is taken for an image
LONGEST_UNPATCHED, PATCHES = 512, 128  # a simulator's series has more fixed features, and half the patches


def plan_tables(
    program: Program, resized: Collection[str], readers: Readers = DEFAULT_READERS, is_robust: bool = False
) -> list[Table]:
    """From the model's symmetries and the user's networks. The vector comes first, then any groups."""
    structure = program.structure
    known = [*structure.observed, *structure.autoregressive_args]
    if unknown := [name for name in [*readers.by_site, *readers.own_sites] if name not in known]:
        raise ValueError(f"summary= names {unknown}, but the data that the networks read are {known}.")
    forms = {name: summary.form for name, summary in readers.by_site.items()}
    tables = _tables(program, resized, forms)
    single = readers.built_in if isinstance(readers.built_in, Summary) else None
    is_served = _suited(tables, single) is not None if single else tables[main_table(tables)].form != "vector"
    if (single or (readers.own and not readers.own_sites)) and not is_served and structure.axes:
        first = next((name for name in known if _axes_of(program, name)), known[0])
        tables = _tables(program, resized, {first: single.form if single else "series"})
    for table in tables:
        _choose_features(program, table, resized, is_robust)
    return tables


def main_table(tables: list[Table]) -> int:
    """The index of the table that a single module of the user's reads."""
    return next((i for i, table in enumerate(tables) if table.form not in ("vector", "members")), 0)


def choose_networks(tables: list[Table], readers: Readers, own_sites: list[str]) -> dict[str, Summary]:
    """By the table's index. A table has none if the user's modules read all its data."""
    networks: dict[str, Summary] = {}
    for index, table in enumerate(tables):
        names = [variable.name for variable in table.data]
        is_own = index == main_table(tables) and readers.own is not None and not own_sites
        is_own |= bool(names) and set(names) <= set(own_sites) and table.form not in ("groups", "members")
        if table.form == "vector" or is_own:
            continue
        chosen = [readers.by_site[name] for name in names if name in readers.by_site]
        if isinstance(single := readers.built_in, Summary) and index == (
            _suited(tables, single) or main_table(tables)
        ):
            chosen = [single]
        if len(set(chosen)) > 1:
            raise ValueError(f"The sites {names} share their rows, so one summary network reads them all.")
        networks[str(index)] = network = chosen[0] if chosen else _default_network(table)
        if (network.form == "image") != (table.form == "image") or (
            table.form == "members" and not isinstance(network, DeepSet)
        ):
            raise ValueError(
                f"{type(network).__name__} cannot read {names}, which are laid out as {table.form!r}."
            )
    return networks


def _default_network(table: Table) -> Summary:
    if table.form == "series":  # a short one is also read whole, so its network can be small
        return CNN(width=16, depth=3, out_features=16) if table.flat_rows or table.is_ragged else CNN()
    if table.form == "image":
        return ImageCNN()
    return DeepSet(width=32, out_features=16) if table.form == "members" else DeepSet()


def _suited(tables: list[Table], summary: Summary) -> int | None:
    forms = ["set" if table.form == "groups" else table.form for table in tables]
    return forms.index(summary.form) if summary.form in forms else None


def _axes_of(program: Program, name: str) -> list[Axis]:
    """Of an observed site, or of an argument that simulation writes into."""
    is_site = name in program.structure.observed
    return [axis for axis in program.structure.axes if name in (axis.sites if is_site else axis.arguments)]


def _tables(program: Program, resized: Collection[str], forms: Mapping[str, str]) -> list[Table]:
    """`forms` are those that the user's networks ask for, by site."""
    structure = program.structure
    has_latents = {a.name for a in structure.axes if any(site in structure.latent for site in a.sites)}
    asked = {
        axis.name: form
        for name, form in forms.items()
        for axis in sorted(_axes_of(program, name), key=lambda axis: -axis.length)[:1]
    }
    sets = [
        axis
        for axis in structure.axes
        if axis.name not in has_latents
        # With no density to say otherwise, the user's network for sets declares the rows exchangeable.
        if axis.exchangeable or (asked.get(axis.name) == "set" and axis.basis != "density")
    ]
    series = [
        axis
        for axis in structure.axes
        if axis not in sets and axis.name != structure.group_axis
        if axis.plated or axis.name in {*resized, *asked} or _is_series(program, axis)
    ]
    inputs = [(name, False) for name in structure.covariates + structure.autoregressive_args]
    inputs += [(name, True) for name in structure.observed]

    def axes_of(name: str, is_site: bool, among: list[Axis]) -> list[Axis]:
        return [axis for axis in among if name in (axis.sites if is_site else axis.arguments)]

    nested = (axes_of(name, True, sets) for name in structure.observed)
    groups = structure.groups or next((axes[0] for axes in nested if len(axes) > 1), None)
    grids = [
        grid for name in structure.observed if (grid := _grid(program, name, resized, forms.get(name), sets))
    ]
    sets = [axis for axis in sets if axis is not groups]
    tables: dict[tuple[Form, str | None], Table] = {("vector", None): Table("vector", None, [])}
    if groups:
        tables["groups", groups.name] = Table("groups", groups.name, [])
    for name, is_site in inputs:
        if grid := next((own for own in grids if len(axes_of(name, is_site, own)) == 2), []):
            table = tables.setdefault(
                ("image", grid[0].name), Table("image", None, [], grid=[a.length for a in grid])
            )
            dims = [(a.sites if is_site else a.arguments)[name] for a in grid]
            table.variables.append(describe_variable(program, name, is_site, dims))
            continue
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
    return [table for table in tables.values() if table.variables or table.form in ("vector", "groups")]


def _is_series(program: Program, axis: Axis) -> bool:
    """Whether an ordered axis outside a plate is too long, too incomplete or too sequential for a vector."""
    structure = program.structure
    is_first = {name for name, dim in axis.sites.items() if dim == 0}
    has_gaps = bool(structure.no_density and is_first & set(structure.masked))
    is_sequence = axis is structure.axes[0] and any(
        n in axis.arguments for n in structure.autoregressive_args
    )
    return (
        axis.length > LONGEST_VECTOR
        or (has_gaps and axis.length >= SHORTEST_SERIES)
        or bool(is_first & structure.ragged.keys())
        or is_sequence
    )


def _grid(
    program: Program, name: str, resized: Collection[str], form: str | None, sets: list[Axis]
) -> list[Axis]:
    """The two axes of a site that is an image, or none."""
    structure, axes = program.structure, _axes_of(program, name)
    is_fixed = (
        not any(axis.name in {*resized, structure.group_axis} for axis in axes)
        and name not in structure.ragged
    )
    grid = sorted(sorted(axes, key=lambda axis: -axis.length)[:2], key=lambda axis: axis.sites[name])
    if form == "image" and not (is_fixed and len(grid) == 2):
        raise ValueError(f"ImageCNN needs a site with a fixed height and width, and '{name}' has none.")
    if form or not is_fixed or len(grid) < 2 or any(axis in sets for axis in axes):
        return grid if form == "image" else []
    shortest, longest = sorted(axis.length for axis in grid)
    channels = program.example.layout.sites[name].shape.numel() / (shortest * longest)
    return (
        grid if shortest >= MIN_SIDE and longest <= MAX_ASPECT * shortest and channels <= MAX_CHANNELS else []
    )


def _choose_features(program: Program, table: Table, resized: Collection[str], is_robust: bool) -> None:
    structure = program.structure
    is_simulated = structure.no_density is not None
    table.is_ragged = any(variable.name in structure.ragged for variable in table.data)
    table.centres_gaps = (
        is_simulated and not table.is_ragged and table.form in ("vector", "set", "series", "image")
    )
    table.centres_gaps &= any(variable.masked for variable in table.data)
    is_narrow = 0 < sum(variable.columns for variable in table.data) <= MAX_BLACK_BOX_COLUMNS
    if table.form in ("set", "series", "image"):
        table.is_black_box, table.is_robust = is_simulated and is_narrow and not table.flags, is_robust
    if table.form != "series":
        return
    rows = extract(table, program.example).values[0]
    rising = (rows[1:] > rows[:-1]).all(0)[: table.covariates].nonzero()
    table.time_column = int(rising[0]) if len(rising) else None
    is_whole = table.axis not in resized and not table.is_ragged
    table.flat_rows = len(rows) if is_whole and rows.numel() <= MAX_FLAT_VALUES else 0
    if is_simulated and is_narrow:
        table.lags = 2 if table.is_ragged else min(MAX_LAGS, len(rows) // 4)
    if is_simulated and not table.is_ragged and len(rows) > PATCHES:
        table.patch = math.ceil(2 * len(rows) / PATCHES)
    elif len(rows) > LONGEST_UNPATCHED:
        table.patch = math.ceil(len(rows) / PATCHES)
