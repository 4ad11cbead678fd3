"""Rolling the rounds of a recurrence up again, into one operation whose gradient is another such loop.

The nodes of a recurrence, in the order in which the model ran them, repeat with some period, but perhaps for
the first and last rounds. One period is the loop's body, so nothing after the recording grows with its
length.
"""

import itertools
import weakref
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch
from torch import Tensor

from pyro_amortize.density.graph.algebra import Algebra
from pyro_amortize.density.graph.nodes import Builder, Graph, Level, Node, describe, with_parents
from pyro_amortize.density.graph.recording import record
from pyro_amortize.internals import outside_dispatch_modes

T = TypeVar("T")
_MAX_LAG = 64  # the rounds that a state may reach back
_PERIODS_TRIED = 24

_library = torch.library.Library("pyro_amortize", "FRAGMENT")
_library.define("loop(Tensor[] inputs, int number) -> Tensor[]")
# Runs the `RolledLoop` of that number. While a graph is recorded it gives only shapes; the backends run it.
LOOP = torch.ops.pyro_amortize.loop.default


@dataclass(eq=False)
class RolledLoop:
    """`states, results[t] = body(states, series[t], fixed)` for each round t.

    `LOOP` takes the first states, the series and the fixed inputs. It gives the last states, and each result
    stacked over the rounds. The first results of a forward loop are the states with which the round began.
    """

    body: Graph
    num_states: int
    num_series: int
    rounds: int
    is_reversed: bool = False
    number: int = field(default_factory=itertools.count().__next__)
    _adjoints: dict[Hashable, "RolledLoop"] = field(default_factory=dict)
    _living: ClassVar["weakref.WeakValueDictionary[int, RolledLoop]"] = weakref.WeakValueDictionary()

    def __post_init__(self) -> None:
        self._living[self.number] = self

    @classmethod
    def numbered(cls, number: int) -> "RolledLoop":
        return cls._living[number]

    def parts(self, inputs: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
        """The states, the series and the fixed ones."""
        middle = self.num_states + self.num_series
        return list(inputs[: self.num_states]), list(inputs[self.num_states : middle]), list(inputs[middle:])

    def adjoint(self, varied: tuple[int, ...], used: tuple[int, ...]) -> "RolledLoop":
        """The loop that carries gradients backwards, from the body's `used` outputs to its `varied` inputs.

        Its states are the gradients of the varied states and fixed inputs. Its series are the states, the
        series and the gradients of the used results, and its results the gradients of the varied series.
        """
        if (varied, used) in self._adjoints:
            return self._adjoints[varied, used]
        inputs, outputs = ([node.value for node in nodes] for nodes in (self.body.inputs, self.body.outputs))
        states, series, fixed = ([i for i in part if i in varied] for part in self.parts(range(len(inputs))))
        num_carried, num_stepped = len(states + fixed), self.num_states + self.num_series

        def backward(*tensors: Tensor) -> list[Tensor]:
            autoregressive_args, rest = tensors[:num_carried], tensors[num_carried:]
            own = [*rest[:num_stepped], *rest[num_stepped + len(used) :]]
            found = self.body.run(*(x.requires_grad_(i in varied) for i, x in enumerate(own)))
            seeds = [*autoregressive_args[: len(states)], *rest[num_stepped : num_stepped + len(used)]]
            pairs = [
                (found[i], x) for i, x in zip([*states, *used], seeds, strict=True) if found[i].requires_grad
            ]
            ends, sources = [pair[0] for pair in pairs], [own[i] for i in varied]
            slopes = torch.autograd.grad(ends, sources, [pair[1] for pair in pairs], materialize_grads=True)
            slope = dict(zip(varied, slopes, strict=True))
            totals = [
                total + slope[i] for total, i in zip(autoregressive_args[len(states) :], fixed, strict=True)
            ]
            return [*(slope[i] for i in states), *totals, *(slope[i] for i in series)]

        examples = [*(inputs[i] for i in states + fixed), *inputs[:num_stepped], *(outputs[i] for i in used)]
        body = _simplified(backward, [*examples, *inputs[num_stepped:]], keeps_detach=False)
        adjoint = RolledLoop(body, num_carried, num_stepped + len(used), self.rounds, is_reversed=True)
        return self._adjoints.setdefault((varied, used), adjoint)


def _simplified(function: Any, examples: Sequence[Tensor], keeps_detach: bool) -> Graph:
    with torch.enable_grad(), outside_dispatch_modes():
        return record(function, examples, [Level.POINT] * len(examples), Algebra(keeps_detach))


def _shapes(inputs: Sequence[Tensor], number: int) -> list[Tensor]:
    loop = RolledLoop.numbered(number)
    examples = [node.value for node in loop.body.outputs]
    stacks = [x.expand(loop.rounds, *x.shape).clone() for x in examples[loop.num_states :]]
    return [*(x.clone() for x in examples[: loop.num_states]), *stacks]


def _keep(ctx: Any, inputs: tuple[list[Tensor], int], output: list[Tensor]) -> None:
    ctx.loop, ctx.needed = RolledLoop.numbered(inputs[1]), [x.requires_grad for x in inputs[0]]
    count = ctx.loop.num_states
    ctx.save_for_backward(*output[count : 2 * count], *inputs[0][count:])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, slopes: list[Tensor | None]) -> tuple[list[Tensor | None], None]:
    loop, saved = ctx.loop, list(ctx.saved_tensors)
    examples = [node.value for node in loop.body.inputs]
    varied = [
        i for i, x in enumerate(examples) if ctx.needed[i] or (i < loop.num_states and x.is_floating_point())
    ]
    used = [i for i, slope in enumerate(slopes) if i >= loop.num_states and slope is not None]
    states, series, fixed = ([i for i in part if i in varied] for part in loop.parts(range(len(examples))))
    middle = loop.num_states + loop.num_series
    zeros = [
        torch.zeros_like(examples[i]) for i in states + fixed
    ]  # no graph reads a forward loop's last states
    inputs = [*zeros, *saved[:middle], *(slopes[i] for i in used), *saved[middle:]]
    found = LOOP(inputs, loop.adjoint(tuple(varied), tuple(used)).number)
    by_input = dict(zip(states + fixed + series, found, strict=True))
    return [by_input[i] if is_needed else None for i, is_needed in enumerate(ctx.needed)], None


_library.impl("loop", _shapes, "CompositeExplicitAutograd")
torch.library.register_autograd(LOOP, _backward, setup_context=_keep, lib=_library)


@dataclass
class Repetition:
    """Rounds of a recorded graph as a loop, with the nodes that are its inputs and its further results."""

    loop: RolledLoop
    initial: list[Node]
    series: list[tuple[Node, ...]]
    fixed: list[Node]
    results: list[Sequence[Node]]


def rolled(cycle: Sequence[Node], graph: Graph, min_rounds: int) -> Iterator[Node | Repetition]:
    """The nodes of a recurrence in their order, with each stretch of at least `min_rounds` rounds as one."""
    place = {node: number for number, node in enumerate(cycle)}
    codes: dict[Hashable, int] = {}
    pattern = np.array([codes.setdefault(_signature(node, place), len(codes)) for node in cycle])
    last_use = {parent: place.get(node, len(cycle)) for node in cycle for parent in node.parents}
    last_use |= {parent: len(cycle) for node in graph.nodes if node not in place for parent in node.parents}
    last_use |= dict.fromkeys(graph.outputs, len(cycle))

    def within(start: int, end: int) -> Iterator[Node | Repetition]:
        first, period, rounds = _longest_repeat(pattern[start:end])
        first += start
        for shift in range(min(period, 4) if rounds >= min_rounds else 0):
            # A round may not end between an operation and the use of its several results.
            begin, count = first + shift, rounds - bool(shift)
            if repetition := _repetition(cycle, place, last_use, begin, period, count):
                yield from within(start, begin)
                yield repetition
                yield from within(begin + period * count, end)
                return
        yield from cycle[start:end]

    return within(0, len(cycle))


def _signature(node: Node, place: dict[Node, int]) -> Hashable:
    """Equal for nodes that do the same, to nodes equally far back in the recurrence or to any outside it."""

    def operand(parent: Node) -> Hashable:
        distance = place[node] - place[parent] if parent in place else None
        return (distance, parent.shape, parent.value.dtype) if isinstance(parent.value, Tensor) else distance

    return node.op, describe(node.args, node.kwargs, operand)


def _longest_repeat(pattern: np.ndarray) -> tuple[int, int, int]:
    """The start, period and rounds of the periodic stretch that leaves the fewest nodes, of those tried."""
    best = (0, 0, 0)
    if len(pattern) < 2:
        return best
    # The gaps between the nodes of one kind, for a rare kind and a common one, may be the period.
    counts, middle = np.bincount(pattern), pattern[len(pattern) // 2 :]
    repeated = middle[counts[middle] > 2]
    for code in {*repeated[:1], *repeated[counts[repeated].argsort(kind="stable")][:1], counts.argmax()}:
        places = np.flatnonzero(pattern == code)
        places = places[(len(places) - 1) // 2 :][: _PERIODS_TRIED + 1]
        for period in (places[1:] - places[0]).tolist():
            breaks = np.flatnonzero(np.r_[True, pattern[period:] != pattern[:-period], True])
            longest = int(np.diff(breaks).argmax())
            rounds = int(breaks[longest + 1] - breaks[longest] - 1) // period + 1
            if period * (rounds - 1) > best[1] * (best[2] - 1):
                best = (int(breaks[longest]), period, rounds)
    return best


def _repetition(
    cycle: Sequence[Node],
    place: dict[Node, int],
    last_use: dict[Node, int],
    start: int,
    period: int,
    rounds: int,
) -> Repetition | None:
    end = start + period * rounds
    columns = [cycle[start + offset : end : period] for offset in range(period)]
    # A state is the node at some offset in the period, so many rounds ago.
    lags: dict[int, int] = {}
    outside: dict[tuple[Node, ...], None] = {}
    operands: list[list[Any]] = [[] for _ in columns]
    for own, column in zip(operands, columns, strict=True):
        for parents in zip(*(node.parents for node in column), strict=True):
            if parents[0] in place:
                rounds_on, offset = divmod(place[parents[0]] - start, period)
                lags[offset] = max(lags.get(offset, 0), -rounds_on)
                own.append((offset, -rounds_on))
            else:
                own.append(parents)
                outside[parents] = None
    states = [(offset, lag) for offset, most in lags.items() for lag in range(1, most + 1)]
    initial = [cycle[start + offset - lag * period] for offset, lag in states]
    kept = [offset for offset, column in enumerate(columns) if any(last_use[node] >= end for node in column)]
    series = [parents for parents in outside if len(set(parents)) > 1]
    shared = [parents for parents in outside if len(set(parents)) == 1]
    fixed = [parents for parents in shared if parents[0].level is not Level.CONSTANT]
    crossing = [*initial, *(parents[0] for parents in outside), *(columns[offset][0] for offset in kept)]
    if not all(isinstance(node.value, Tensor) for node in crossing) or max(lags.values(), default=0) > min(
        rounds, _MAX_LAG
    ):
        return None

    builder = Builder()
    examples = [*initial, *(parents[0] for parents in series + fixed)]
    inputs = [builder.input(node.value, Level.POINT) for node in examples]
    made: dict[Any, Node] = {
        parents: builder.constant(parents[0].value) for parents in shared if parents not in fixed
    }
    made |= dict(zip([*states, *series, *fixed], inputs, strict=True))
    for offset, (first, *_) in enumerate(columns):
        made[offset, 0] = builder.make(
            first.op, *with_parents(first, map(made.get, operands[offset])), **first.kwargs
        )
    following = [made[offset, lag - 1] for offset, lag in states]
    body = Graph(inputs, [*following, *inputs[: len(states)], *(made[offset, 0] for offset in kept)])
    body = _simplified(body.run, [node.value for node in inputs], keeps_detach=True)
    loop = RolledLoop(body, len(states), len(series), rounds)
    return Repetition(
        loop, initial, series, [parents[0] for parents in fixed], [columns[offset] for offset in kept]
    )
