"""Running the model again on posterior draws, as for the values of its deterministic sites."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch

from pyro_amortize.program.batching import AllRunsFailedError, Outputs, Task
from pyro_amortize.program.execution import Instance, Kind, RunHandler, Values
from pyro_amortize.program.layout import Layout, take
from pyro_amortize.program.vmapping import blank_like
from pyro_amortize.randomness import seeded
from pyro_amortize.results.run import Draws

PIECE_ELEMENTS = 2**21  # of the sites and arguments, over all the runs whose outputs are joined at once

T = TypeVar("T")


@torch.no_grad()
def on_every_draw(task: Task, part: Draws) -> Outputs:
    """Outputs of shape (data sets, draws, ...), filled in a piece at a time, so that none is held twice."""
    count, num_draws = len(part.data), part.num_draws
    runs = max(1, PIECE_ELEMENTS // part.data.elements)
    draw_step = min(runs, num_draws)
    row_step = runs // draw_step
    whole: Outputs = {}
    for row in range(0, count, row_step):
        for draw in range(0, num_draws, draw_step):
            place = slice(row, row + row_step), slice(draw, draw + draw_step)
            given, size = take(part.values, place), min(draw_step, num_draws - draw)
            try:
                outputs = part.program.evaluation.map(task, part.data[place[0]], given, size)
            except AllRunsFailedError:  # the draws of a data set that failed its checks
                if not whole and row + row_step >= count and draw + draw_step >= num_draws:
                    raise
                continue
            for key, value in outputs.items():
                if key not in whole:
                    whole[key] = blank_like(value[0, 0]).repeat(count, num_draws, *[1] * (value.dim() - 2))
                whole[key][place] = value
    return whole


@torch.no_grad()
def on_first_draw(inspect: Callable[[Instance, Values], T], part: Draws) -> T:
    """What `inspect` makes of the plain model, on the first data set and draw."""
    found: list[T] = []

    def task(instance: Instance, given: Values) -> Outputs:
        found.append(inspect(instance, given))
        return {"": torch.zeros(())}

    plain = replace(part.program.evaluation, method="loop")
    with seeded(0):
        plain.map(task, part.data[:1], take(part.values, (slice(1), slice(1))), 1)
    return found[0]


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
        is_slow = program.structure.no_density and sites and not program.evaluation.is_vectorised
        if is_slow or not part.is_whole:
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


class _Until(RunHandler):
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
