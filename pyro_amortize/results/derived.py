"""The values of a model's deterministic sites, and which of them a table shows."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from pyro_amortize.program.execution import Instance, Kind, Run, Values
from pyro_amortize.program.layout import Layout
from pyro_amortize.results.replaying import on_every_draw, on_first_draw
from pyro_amortize.results.run import Draws


def deterministic_values(part: Draws, names: Collection[str]) -> Values:
    """(data sets, draws, *site) for those of these sites that are deterministic, if they can be had."""
    wanted = [name for name in part.data.layout.of_kind(Kind.DETERMINISTIC) if name in names]
    return on_every_draw(partial(_values, wanted), part) if wanted and part.is_whole else {}


def tabled_sites(parts: Sequence[Draws]) -> set[str]:
    """The deterministic sites that do not have a value for each point of the data."""
    names: set[str] = set()
    plated, unlike_data, large = set(), set(), set()
    for part in parts:
        layout, program = part.data.layout, part.program
        sites = layout.of_kind(Kind.DETERMINISTIC)
        # Each draw would cost a call of the simulator, which is what its guide was trained to spare.
        is_dear = program.structure.no_density and sites and not program.evaluation.is_vectorised
        if is_dear or not part.is_whole:
            continue
        if not sites.keys() <= names:
            plated |= on_first_draw(_in_plates_of_data, part)
        names |= sites.keys()
        unlike_data |= {name for name in sites if not _has_shape_of_data(name, layout)}
        large |= {name for name, site in sites.items() if site.shape.numel() > layout.size}
    # Fitted values are often computed before their plate is entered. A few contrasts may match it by chance.
    return names - plated - (large - unlike_data)


class _Done(BaseException):
    """Ends a run of the model, past any `except Exception` in it."""


class _Until(Run):
    """Stops after the `last` site. Contrasts often come before the likelihood, which is most of the work."""

    def __init__(self, instance: Instance, given: Values, last: str) -> None:
        super().__init__(instance, given)
        self.last = last

    def _pyro_post_sample(self, msg: Any) -> None:
        super()._pyro_post_sample(msg)
        if msg["name"] == self.last:
            raise _Done


def _values(names: Sequence[str], instance: Instance, given: Values) -> Values:
    handler = _Until(instance, given, names[-1])
    with suppress(_Done):
        instance.run_with(handler)
    return {name: handler.visits[name].value for name in names}


def _in_plates_of_data(instance: Instance, given: Values) -> set[str]:
    """The sites that lie in all the plates of some observed site, vectorised or not."""
    visits = instance.run(given)
    plates = {name: frozenset(frame.name for frame in visit.frames) for name, visit in visits.items()}
    of_data = {plates[name] for name, visit in visits.items() if visit.kind in (Kind.OBSERVED, Kind.FACTOR)}
    return {name for name in visits if any(data and data <= plates[name] for data in of_data)}


def _has_shape_of_data(name: str, layout: Layout) -> bool:
    shape = layout.sites[name].shape
    return any(shape == site.shape for site in layout.of_kind(Kind.OBSERVED).values())
