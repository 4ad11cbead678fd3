"""Names for variables and dimensions that xarray and netCDF can hold side by side."""

from collections.abc import Collection, Iterable, Mapping, Sequence

RESERVED = ("chain", "draw", "dataset")

Axis = tuple[str, int]


"""The name that an axis asks for, and its length."""


def name_variables(sites: Iterable[str]) -> dict[str, str]:
    """Keep each site's name where possible: "/" becomes ".", and a name that is taken gains "_"."""
    unique = list(dict.fromkeys(sites))
    names = {site: site for site in unique if "/" not in site and site not in RESERVED}
    taken = {*RESERVED, *names}
    for site in unique:
        if site not in names:
            names[site] = _free(site.replace("/", "."), taken)
            taken.add(names[site])
    return names


def request_axes(
    variable: str, shape: Sequence[int], plates: Sequence[str | None], given: Sequence[str | None]
) -> list[Axis]:
    """For each axis ask for the user's name, else its plate's, else ArviZ's default."""
    axes: list[Axis] = []
    for index, length in enumerate(shape):
        choices = [*given[index : index + 1], *plates[index : index + 1]]
        used = {name for name, _ in axes}
        default = _free(f"{variable}_dim_{index}", used)
        axes.append((next((name for name in choices if name and name not in used), default), length))
    return axes


def name_dimensions(
    axes: Iterable[Axis], variables: Collection[str], labelled: Mapping[str, int]
) -> dict[Axis, str]:
    """Give each axis a name that no variable has, and that stands for one length only.

    A plate named like a variable gains "_dim". Where one name has several lengths, the length that has
    labels keeps it, else the largest; the others gain their length, as in "rows_5".
    """
    ordered = sorted(set(axes), key=lambda axis: (labelled.get(axis[0]) != axis[1], -axis[1], axis[0]))
    owners: dict[str, int] = {}
    for name, length in ordered:
        owners.setdefault(name, length)
    taken = {*RESERVED, *variables}
    names = {axis: axis[0] for axis in owners.items() if axis[0] not in taken and "/" not in axis[0]}
    taken.update(names.values())
    for name, length in ordered:
        if (name, length) not in names:
            stem = name.replace("/", ".")
            if owners[name] != length:
                stem = f"{stem}_{length}"
            elif stem in taken:
                stem = f"{stem}_dim"
            names[name, length] = _free(stem, taken)
            taken.add(names[name, length])
    return names


def _free(name: str, taken: Collection[str]) -> str:
    while name in taken:
        name += "_"
    return name
