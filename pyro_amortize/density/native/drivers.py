"""The loops round a kernel: over blocks of points, and along a leapfrog trajectory.

They are the same for all models, so each is compiled once. A kernel is `f(arena, inputs, rows)`. It reads `z`
from the start of the arena, writes its outputs after it, and finds in `rows` the data set of each lane.
"""

import ctypes
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

from pyro_amortize.density.native.code import (
    BYTE,
    DOUBLE,
    INT32,
    INT64,
    POINTER,
    Array,
    Function,
    Module,
    Value,
    host_lanes,
    is_x86,
)
from pyro_amortize.density.native.memory import ALIGNMENT
from pyro_amortize.samplers.integrators import OUTER_KICK, RANK_STEP

_FLUSH_TO_ZERO, _UNDERFLOW = 0x8000, 0x10  # in x86's MXCSR register


class Blocks(NamedTuple):
    """What every driver is told, as integers and addresses. It runs the blocks from `first` to `last`.

    Attributes:
        stop: An integer that ends the run early once it is not zero.
        rows: For each data set of the call, its row in the inputs.
        count: The points of each data set, and `padded`, the lanes that they take up.
    """

    first: Any
    last: Any
    arena: Any
    stop: Any
    kernel: Any
    inputs: Any
    rows: Any
    size: Any
    count: Any
    padded: Any
    dim: Any


class Evaluation(NamedTuple):
    """`z` is (size, count, dim). `outputs` lists an address and a width for each of `num_outputs`.

    A kernel in several parts has no `z` after the first, no outputs before the last, and one arena for each
    block, `arena_step` bytes apart.
    """

    z: Any
    outputs: Any
    num_outputs: Any
    arena_step: Any


class Trajectory(NamedTuple):
    """The arrays of `Leapfrog.run`, which are overwritten with the end, and those of the metric.

    Attributes:
        work: The byte in the arena at which `3 dim` spare vectors begin.
        shears, rank: How many of them each data set has room for.
        limit: One number, the range of the energy at which a lane stops.
    """

    z: Any
    log_p: Any
    gradient: Any
    momentum: Any
    error: Any
    spread: Any
    step_size: Any
    steps: Any
    limit: Any
    scale: Any
    earlier: Any
    later: Any
    weights: Any
    vectors: Any
    stretch: Any
    ranks: Any
    shears: Any
    rank: Any
    work: Any


class EntryPoint:
    """A compiled driver. It is called with its `Blocks` and its own arguments, and releases the GIL."""

    def __init__(self, write: Callable[["_Block", Any], None], arguments: Any, kind: str) -> None:
        module = Module()
        function, (start,) = module.define("run", [POINTER])
        values = [Array(start, INT64)[place] for place in range(len(Blocks._fields) + len(arguments._fields))]
        blocks, own = Blocks(*values[: len(Blocks._fields)]), arguments(*values[len(Blocks._fields) :])
        with function.loop(blocks.first, blocks.last, goes_on=lambda: _goes_on(blocks)) as number:
            write(_Block(function, blocks, number, kind, getattr(own, "arena_step", 0)), own)
        function.finish()
        self._code = module.compiled()
        self._run = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self._code.addresses["run"])

    def __call__(self, *arguments: int) -> None:
        self._run((ctypes.c_int64 * len(arguments))(*arguments))


@cache
def evaluation(kind: str) -> EntryPoint:
    return EntryPoint(_evaluate, Evaluation, kind)


@cache
def trajectory(kind: str) -> EntryPoint:
    return EntryPoint(_integrate, Trajectory, kind)


def _goes_on(blocks: Blocks) -> Value:
    stop = blocks.stop.as_pointer()
    return stop.function.result(f"load volatile i64, {stop.typed}", INT64).equals(0)


class _Block:
    """Code for one block of points. Lanes past the last point repeat it."""

    def __init__(self, function: Function, blocks: Blocks, number: Value, kind: str, arena_step: Any) -> None:
        self.function, self.blocks, self.kind, self.lanes = function, blocks, kind, host_lanes()
        self.arena = blocks.arena.as_pointer().offset((number - blocks.first) * arena_step, BYTE)
        self.z = Array(self.arena.offset(ALIGNMENT, BYTE), kind, self.lanes)
        self.outputs = self.z.after(blocks.dim)
        self.position = number * self.lanes // blocks.padded  # of the first lane's data set, in the call
        self.points, self.rows = (function.stack(INT64, count=self.lanes) for _ in range(2))
        with function.loop(0, self.lanes) as lane:
            place = (number * self.lanes + lane).at_most(blocks.size * blocks.padded - 1)
            position = place // blocks.padded
            self.points[lane] = position * blocks.count + (place % blocks.padded).at_most(blocks.count - 1)
            self.rows[lane] = self.array(blocks.rows, INT64)[position]

    def array(self, address: Value, kind: str | None = None) -> Array:
        return Array(address.as_pointer(), kind or self.kind)

    def read(self, address: Value, width: Any, vectors: Array) -> None:
        """From an array with `width` numbers for each point."""
        with self._elements(address, width, vectors) as (own, place, lane):
            lane[place * self.lanes] = own[place]

    def write(self, address: Value, width: Any, vectors: Array) -> None:
        with self._elements(address, width, vectors) as (own, place, lane):
            own[place] = lane[place * self.lanes]

    @contextmanager
    def _elements(self, address: Value, width: Any, vectors: Array) -> Iterator[tuple[Array, Value, Array]]:
        with self.function.loop(0, self.lanes) as lane:
            own = self.array(address).after(self.points[lane] * width)
            with self.function.loop(0, width) as place:
                yield own, place, vectors.scalars().after(lane)

    def call_kernel(self) -> None:
        pointers = (self.arena, self.blocks.inputs.as_pointer(), self.rows.start)
        arguments = ", ".join(pointer.typed for pointer in pointers)
        self.function.lines.append(f"call void {self.blocks.kernel.as_pointer().name}({arguments})")

    def call_kernel_flushing(self) -> None:
        """x86 is many times slower on subnormal numbers, so they are flushed to zero.

        If that happened and the first output is not finite, as for the logarithm of such a number, the kernel
        is run again with them. The caller's floating-point mode is restored.
        """
        if not is_x86():
            self.call_kernel()
            return
        saved, mode = self.function.stack(INT32), self.function.stack(INT32)
        self._control("stmxcsr", saved)
        mode[0] = (saved[0] | _FLUSH_TO_ZERO) & ~_UNDERFLOW
        self._control("ldmxcsr", mode)
        self.call_kernel()
        self._control("stmxcsr", mode)
        self._control("ldmxcsr", saved)
        with self.function.when((mode[0] & _UNDERFLOW).differs(0) & (~self.outputs[0].is_finite()).any()):
            self.call_kernel()

    def _control(self, instruction: str, word: Array) -> None:
        self.function.module.declare(f"llvm.x86.sse.{instruction}", "void", [POINTER])
        self.function.lines.append(f"call void @llvm.x86.sse.{instruction}({word.start.typed})")


def _evaluate(block: _Block, own: Evaluation) -> None:
    function = block.function
    with function.when(own.z.differs(0)):
        block.read(own.z, block.blocks.dim, block.z)
    with function.when(own.arena_step.equals(0)):
        block.call_kernel_flushing()
    with function.when(own.arena_step.differs(0)):
        block.call_kernel()
    done, listed = function.variable(function.literal(0, INT64)), block.array(own.outputs, INT64)
    with function.loop(0, own.num_outputs) as number:
        width = listed[2 * number + 1]
        block.write(listed[2 * number], width, block.outputs.after(done[0]))
        done[0] = done[0] + width


def _integrate(block: _Block, own: Trajectory) -> None:
    """The steps of `samplers.integrators.leapfrog`, for one block of one data set's chains."""
    function, dim, lanes = block.function, block.blocks.dim, block.lanes
    z, log_p, gradient = block.z, block.outputs, block.outputs.after(1)
    momentum = Array(block.arena.offset(own.work, BYTE), block.kind, lanes)
    force, velocity = momentum.after(dim), momentum.after(2 * dim)
    step_size, error, spread = (function.stack(block.kind, lanes) for _ in range(3))
    scale = block.array(own.scale).after(block.position * dim)
    zero = function.literal(0, block.kind, lanes)
    states = [(own.z, dim, z), (own.log_p, 1, log_p), (own.gradient, dim, gradient)]
    for state in (*states, (own.momentum, dim, momentum), (own.step_size, 1, step_size)):
        block.read(*state)

    def kick(length: Value) -> Value:
        """Move the momentum along the force, and give the kinetic energy."""
        total = function.variable(zero.to(DOUBLE))
        with function.loop(0, dim) as i:
            momentum[i] = moved = momentum[i] + length * force[i]
            total[0] = total[0] + (moved * moved).to(DOUBLE)
        return total[0] * 0.5

    def find_force() -> None:
        with function.loop(0, dim) as i:
            force[i] = gradient[i].is_finite().select(gradient[i], 0) * scale[i].spread(lanes)
        _shear(block, own, force, is_transposed=True)
        _stretch(block, own, force)

    find_force()
    start = kick(zero) - log_p[0].to(DOUBLE)
    least, most, error[0], spread[0] = function.variable(zero), function.variable(zero), zero, zero
    limit = block.array(own.limit)[0].spread(lanes)
    steps = block.array(own.steps, INT64)[block.position]
    with function.loop(0, steps, goes_on=lambda: (step_size[0] > 0).any() & _goes_on(block.blocks)):
        length = step_size[0]
        with function.loop(0, 2) as stage:
            share = stage.equals(0).spread(lanes).select(zero.like(OUTER_KICK), 1 - 2 * OUTER_KICK) * length
            with function.loop(0, dim) as i:
                momentum[i] = velocity[i] = momentum[i] + share * force[i]
            _stretch(block, own, velocity)
            _shear(block, own, velocity, is_transposed=False)
            half = length * 0.5
            with function.loop(0, dim) as i:
                z[i] = z[i] + half * scale[i].spread(lanes) * velocity[i]
            block.call_kernel_flushing()
            find_force()
        now = (kick(length * OUTER_KICK) - log_p[0].to(DOUBLE) - start).to(block.kind)
        is_moving, is_possible = length > 0, log_p[0].is_finite()
        # A step that starts outside the support has nothing to be compared with, and may only end inside it.
        now = is_possible.select(start.is_finite().select(now.is_nan().select(math.inf, now), 0), math.nan)
        error[0] = is_moving.select(now, error[0])
        least[0], most[0] = least[0].at_most(error[0]), most[0].at_least(error[0])
        spread[0] = most[0] - least[0]
        step_size[0] = (is_possible & (spread[0] <= limit)).select(length, 0)
    for state in (*states, (own.momentum, dim, momentum), (own.error, 1, error), (own.spread, 1, spread)):
        block.write(*state)


def _shear(block: _Block, own: Trajectory, x: Array, is_transposed: bool) -> None:
    """In place, in an order in which every entry is read before it changes."""
    with block.function.loop(0, own.shears) as number:
        place = block.position * own.shears + (own.shears - 1 - number if is_transposed else number)
        earlier, later = (block.array(part, INT64)[place] for part in (own.earlier, own.later))
        source, target = (earlier, later) if is_transposed else (later, earlier)
        x[target] = x[target] + block.array(own.weights)[place].spread(block.lanes) * x[source]


def _stretch(block: _Block, own: Trajectory, x: Array) -> None:
    """x += V (stretch - 1) V' x, with the directions V as (rank, dim)."""
    function, dim, lanes = block.function, block.blocks.dim, block.lanes
    stretch = block.array(own.stretch).after(block.position * own.rank)
    with function.loop(0, block.array(own.ranks, INT64)[block.position], RANK_STEP) as first:
        vectors = block.array(own.vectors).after((block.position * own.rank + first) * dim)
        totals = [function.variable(function.literal(0, block.kind, lanes)) for _ in range(RANK_STEP)]
        with function.loop(0, dim) as i:
            for k, total in enumerate(totals):
                total[0] = total[0] + vectors[k * dim + i].spread(lanes) * x[i]
        shares = [total[0] * (stretch[first + k] - 1).spread(lanes) for k, total in enumerate(totals)]
        with function.loop(0, dim) as i:
            x[i] = sum((vectors[k * dim + i].spread(lanes) * s for k, s in enumerate(shares)), x[i])
