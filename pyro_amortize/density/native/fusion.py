"""Merging the loops of statements, so that what one computes for a row the next uses at once.

Two statements may share a loop if each round touches only its own slice of the memory that they share. A
buffer that lives within one round then shrinks to that slice (loop fusion and array contraction: Gao et al.
1992).
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from pyro_amortize.density.native.statements import Buffer, Space, Statement, View

Step: TypeAlias = "Statement | Loop"


@dataclass(eq=False)
class Loop:
    """A loop over the dimension `depth` of all its statements.

    Attributes:
        private: The buffers of which a round needs only its own slice, each with that dimension's stride.
    """

    depth: int
    length: int
    body: list[Step]
    statements: list[Statement]
    private: dict[Buffer, int] = field(default_factory=dict)

    @property
    def work(self) -> int:
        return sum(statement.work for statement in self.statements)


def fused(statements: Sequence[Statement], users: dict[Buffer, set[Statement]], depth: int = 0) -> list[Step]:
    """The statements in as few loops as their dependences allow. `users` are all who touch each buffer."""
    steps: list[Step] = []
    for group in _groups(statements, depth):
        if length := _length(group[0], depth):
            loop = Loop(depth, length, fused(group, users, depth + 1), group)
            loop.private = dict(_private(group, users, depth))
            steps.append(loop)
        else:
            steps += group
    return steps


def _length(statement: Statement, depth: int) -> int:
    return statement.shape[depth] if depth < len(statement.shape) else 0


def _groups(statements: Sequence[Statement], depth: int) -> list[list[Statement]]:
    """Each statement gets a stage, and those of one stage and one length share a loop."""
    stage: dict[Statement, int] = {}
    later: dict[Statement, list[tuple[Statement, bool]]] = defaultdict(list)
    reduced: dict[Statement, list[Statement]] = defaultdict(list)  # those whose larger result it reads
    touched: dict[Buffer, list[tuple[Statement, int, bool]]] = defaultdict(list)
    for statement in statements:  # as early as possible
        stage[statement], length = 0, _length(statement, depth)
        uses = [(view, False) for view in statement.reads] + [(view, True) for view in statement.targets]
        found = [(v.buffer, _slice_stride(v, depth) if length else 1, writes) for v, writes in uses]
        found = [use for use in found if use[0].space is Space.LANES]
        for buffer, stride, writes in found:
            for earlier, its_stride, it_writes in touched[buffer]:
                if writes or it_writes:
                    is_apart = not stride or stride != its_stride or length != _length(earlier, depth)
                    stage[statement] = max(stage[statement], stage[earlier] + is_apart)
                    later[earlier].append((statement, is_apart))
                    if not is_apart and length and buffer.size > statement.targets[0].buffer.size:
                        reduced[statement].append(earlier)
        for buffer, stride, writes in found:
            touched[buffer].append((statement, stride, writes))
    for statement in reversed(statements):  # then on, to join the loop of one that uses it
        is_tied = any(stage[source] == stage[statement] for source in reduced[statement])
        if not is_tied and not all(is_apart for _, is_apart in later[statement]):
            stage[statement] = min(stage[user] - is_apart for user, is_apart in later[statement])
    groups: dict[tuple[int, int], list[Statement]] = defaultdict(list)
    for statement in statements:
        groups[stage[statement], _length(statement, depth)].append(statement)
    return [groups[key] for key in sorted(groups)]


def _slice_stride(view: View, depth: int) -> int:
    """s, if round i of this loop touches only addresses with `address // s % length == i`; otherwise 0."""
    steps = view.steps()
    stride, length = steps.pop(depth)
    if stride <= 0 or view.per_round:
        return 0
    least = most = view.offset % (stride * length)
    for other, count in steps:
        if other % (stride * length):
            least, most = least + min(other * (count - 1), 0), most + max(other * (count - 1), 0)
    return stride if least >= 0 and most < stride else 0


def _private(
    group: list[Statement], users: dict[Buffer, set[Statement]], depth: int
) -> Iterator[tuple[Buffer, int]]:
    strides: dict[Buffer, set[int]] = defaultdict(set)
    for statement in group:
        for view in statement.views:
            if view.buffer.space is Space.LANES:
                strides[view.buffer].add(_slice_stride(view, depth))
    members = set(group)
    for buffer, (stride, *others) in strides.items():
        is_whole = stride and not buffer.size % (stride * group[0].shape[depth])
        if is_whole and not others and users[buffer] <= members:
            yield buffer, stride
