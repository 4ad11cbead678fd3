"""One simulation: the model run forward, with its observed sites drawn."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyro_amortize.program import supports
from pyro_amortize.program.batching import Outputs
from pyro_amortize.program.execution import (
    UNKNOWN,
    Instance,
    Kind,
    RunHandler,
    Values,
    Visit,
    Visits,
    values_of,
)
from pyro_amortize.program.layout import Layout

TEST_STEPS = 8


class Forward(RunHandler):
    """Draws the observed sites. Those in `written` also go into the argument that the model reads them from.

    With `row`, only that row is written, so that a vectorised autoregression advances by one step.
    """

    def __init__(
        self,
        instance: Instance,
        given: Mapping[str, Tensor],
        unconstrained: Collection[str] = (),
        written: Collection[str] = (),
        row: int | None = None,
    ) -> None:
        super().__init__(instance, given, unconstrained)
        self.written = written
        self.row = row

    def observe(self, name: str, visit: Visit) -> Tensor:
        base, example = visit.base, self.instance.observed.get(name, visit.argument)
        if example is not None and hasattr(base, "expand"):
            rows = example.shape[: example.dim() - len(base.event_shape)]
            shape = torch.Size(np.broadcast_shapes(rows, base.batch_shape))
            base = base if shape == base.batch_shape else base.expand(shape)
        value = self.given[name] if name in self.given else torch.as_tensor(self.instance.draw(base))
        if name in self.written:
            assert visit.argument is not None
            index = ... if self.row is None else _step(self.instance, self.row)
            visit.argument[index].copy_(value[index])
        return value


def simulate(
    instance: Instance,
    given: Values,
    layout: Layout,
    unconstrained: Collection[str] = (),
    num_steps: int | None = None,
) -> Outputs:
    """Outputs are keyed by (what, name), where `what` is value, unconstrained, mask, leaf, log_prob or valid.

    With `num_steps`, a series that is simulated step by step gets only so many new steps, half at each end.
    That is enough for a test, and each step takes a run of the model.
    """
    structure = instance.structure
    zero = 0 if instance.zero is None else instance.zero
    originals = {
        name: instance.leaves.get(name, instance.call.arrays[name]) for name in structure.autoregressive_args
    }
    autoregressive_args = {name: (leaf + zero).to(leaf.dtype) for name, leaf in originals.items()}
    instance = replace(instance, leaves={**instance.leaves, **autoregressive_args})
    written = [name for name, site in layout.sites.items() if site.holder in autoregressive_args]

    if structure.stepwise:
        visits, log_probs = _row_by_row(instance, given, unconstrained, layout, written, num_steps)
    else:
        visits, log_probs = instance.run_with(Forward(instance, given, unconstrained, written)), {}

    outputs: Outputs = {("leaf", name): leaf for name, leaf in autoregressive_args.items()}
    for name, visit in visits.items():
        if visit.kind is Kind.FACTOR:
            continue
        outputs["value", name] = visit.value
        if layout.sites[name].masked:
            outputs["mask", name] = visit.spread_mask()
        if name in structure.dynamic_support:
            outputs["unconstrained", name] = supports.unconstrain(visit.support, visit.value, layout.dtype)
        if visit.kind is not Kind.DETERMINISTIC:
            outputs["valid", name] = visit.support.check(visit.filled())
        if (visit.is_scored or visit.kind in UNKNOWN) and not structure.no_density:
            outputs["log_prob", name] = log_probs[name] if name in log_probs else visit.log_prob()
    return outputs


def _step(instance: Instance, row: int) -> Any:
    return slice(row, row + 1) if instance.structure.stepwise > 0 else (..., slice(row, row + 1))


def _row_by_row(
    instance: Instance,
    given: Values,
    unconstrained: Collection[str],
    layout: Layout,
    written: list[str],
    num_steps: int | None,
) -> tuple[Visits, Values]:
    """The final visits, and the density of each written row as it was when that row was drawn."""
    first = instance.run_with(Forward(instance, given, unconstrained))
    latents = values_of(first, *UNKNOWN)
    given = {**given, **latents}
    dim = min(instance.structure.stepwise, 0)
    drawn: dict[int, Values] = {}
    length, visits = max(layout.sites[name].shape[dim] for name in written), first
    for row in range(length):
        if num_steps is None or 2 * min(row, length - 1 - row) < num_steps:
            visits = instance.run_with(Forward(instance, given, (), written, row))
            drawn[row] = {name: visits[name].log_prob()[_step(instance, row)].clone() for name in written}
    log_probs = {}
    for name in written:
        visits[name].value = visits[name].argument  # type: ignore[assignment]
        final = visits[name].log_prob()
        rows = [drawn[row][name] if row in drawn else final[_step(instance, row)] for row in range(length)]
        log_probs[name] = torch.cat(rows, dim)
    # The latents' densities are those under which they were drawn.
    visits.update({name: first[name] for name in latents})
    return visits, log_probs
