"""From a graph to machine code."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from pyro_amortize.density.graph.nodes import Graph
from pyro_amortize.density.native.assembling import KINDS, Assembler
from pyro_amortize.density.native.code import POINTER, Module, host_lanes
from pyro_amortize.density.native.generation import Generator
from pyro_amortize.density.native.memory import Arena, Memory
from pyro_amortize.density.native.statements import (
    Buffer,
    Handover,
    Recurrence,
    Space,
    Statement,
    UnbuildableError,
    View,
)
from pyro_amortize.density.native.translation import Translation

MAX_STATEMENTS = 20_000  # LLVM takes about a millisecond for each


class BuildPlan:
    """The statements of a graph `(z, *data) -> outputs`. All outputs get the type of `z`.

    Attributes:
        inputs: What the kernel reads besides `z`, each with its constant or the node that computes it.
        parts: Runs of statements, and between them the operations that are handed to torch.
        work: About the instructions for one block of points.
    """

    def __init__(self, graph: Graph) -> None:
        z, assembler = graph.inputs[0], Assembler()
        if z.value.dtype not in KINDS or not z.value.is_cpu:
            raise UnbuildableError(f"the model computes in {z.value.dtype} on {z.value.device.type}")
        self.kind = KINDS[z.value.dtype]
        self.z = assembler.fresh(self.kind, z.shape)
        found = Translation(assembler, graph, {z: self.z}).outputs
        self.outputs = [assembler.copied(view, self.kind) for view in found]
        self.inputs = assembler.inputs
        statements = list(_needed(assembler.statements, {view.buffer for view in self.outputs}))[::-1]
        if sum(1 for _ in _flattened(statements)) > MAX_STATEMENTS:
            raise UnbuildableError(f"its graph has over {MAX_STATEMENTS:,} operations that are not in a loop")
        for statement in statements:
            for view in statement.views:
                _require_inside(view, statement.rounds if isinstance(statement, Recurrence) else 1)
        self.parts: list[Any] = [[]]
        for is_handover, run in groupby(statements, lambda statement: isinstance(statement, Handover)):
            members = list(run)
            self.parts += members if is_handover else [members]
        self.parts = self.parts[isinstance(self.parts[1], list) :]
        self.work = sum(statement.work for statement in statements)


class Build:
    """A plan, compiled.

    Args:
        mixes_data: Whether the lanes of one block may hold different data sets.

    Attributes:
        parts: The address of each run of statements, and the handovers between them.
    """

    def __init__(self, plan: BuildPlan, mixes_data: bool) -> None:
        self.arena, module = Arena(host_lanes()), Module()
        users: dict[Buffer, set[Any]] = defaultdict(set)
        parts_using: dict[Buffer, set[int]] = defaultdict(set)
        for view in (plan.z, *plan.outputs):  # the drivers expect them first, in this order
            self.arena.offset(view.buffer)
            users[view.buffer].add(plan)
            parts_using[view.buffer].add(-1)
        for number, part in enumerate(plan.parts):
            for statement in _flattened(part if isinstance(part, list) else [part]):
                for view in statement.views:
                    users[view.buffer].add(statement)
                    parts_using[view.buffer].add(number)
                    if isinstance(statement, Handover):
                        self.arena.offset(view.buffer)
        lasting = {buffer for buffer, numbers in parts_using.items() if len(numbers) > 1}
        for number, part in enumerate(plan.parts):
            if isinstance(part, list):
                function, parameters = module.define(f"part{number}", [POINTER] * 3)
                Generator(Memory(parameters, self.arena, lasting, mixes_data), users).write(part)
                function.finish()
        self._code = module.compiled()
        self.parts = [self._code.addresses.get(f"part{n}", part) for n, part in enumerate(plan.parts)]


def _needed(statements: Sequence[Statement], buffers: set[Buffer]) -> Iterator[Statement]:
    """Those on which these buffers depend, last first."""
    for statement in reversed(statements):
        if any(view.buffer in buffers for view in statement.targets):
            buffers.update(view.buffer for view in statement.reads)
            yield statement


def _flattened(statements: Sequence[Statement]) -> Iterator[Statement]:
    for statement in statements:
        yield from statement.body if isinstance(statement, Recurrence) else [statement]


def _require_inside(view: View, rounds: int) -> None:
    """No address may leave its buffer, whatever the indices are."""
    spans = [stride * (length - 1) for stride, length in [*view.steps(), (view.per_round, rounds)]]
    least, most = (view.offset + sum(pick(span, 0) for span in spans) for pick in (min, max))
    if view.size and view.buffer.space is not Space.LITERAL and not 0 <= least <= most < view.buffer.size:
        raise UnbuildableError("an operation of its graph reaches outside its operand")
