"""Running the model again on posterior draws."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import torch

from pyro_amortize.program.batching import AllRunsFailedError, Outputs, Task
from pyro_amortize.program.execution import Instance, Values
from pyro_amortize.program.layout import take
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
