"""Writing functions in LLVM's assembly language, and compiling them for this CPU.

The text holds only numbers and names that are made here, and nothing that a user wrote.
"""

import math
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeAlias

import llvmlite.binding as llvm
import numpy as np

FLOAT, DOUBLE, BOOL, BYTE, INT32, INT64, POINTER = "float", "double", "i1", "i8", "i32", "i64", "ptr"
BITS = {FLOAT: 32, DOUBLE: 64, BOOL: 1, BYTE: 8, INT32: 32, INT64: 64, POINTER: 64}
Operand: TypeAlias = "Value | float"

_LLVM = threading.Lock()  # its global context serves one thread at a time


@cache
def _host() -> tuple[str, dict[str, bool]]:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.get_host_cpu_name(), llvm.get_host_cpu_features()


def host_lanes() -> int:
    """How many float32 numbers one vector register of this CPU holds."""
    features = _host()[1]
    return 16 if features.get("avx512f") else 8 if features.get("avx2") else 4


def is_x86() -> bool:
    return llvm.get_process_triple().startswith("x86_64")


def type_name(kind: str, lanes: int) -> str:
    return f"<{lanes} x {kind}>" if lanes else kind


def _arithmetic(for_floats: str, for_integers: str, is_reflected: bool = False) -> Any:
    def operator(self: "Value", other: Operand) -> "Value":
        a, b = (self.like(other), self) if is_reflected else (self, self.like(other))
        if not (name := for_floats if self.is_float else for_integers):
            raise NotImplementedError(f"The operation is not written for {self.kind}.")
        return self.function.pure(f"{name} {a.typed}, {b.name}", self.kind, self.lanes)

    return operator


def _comparison(for_floats: str, for_integers: str) -> Any:
    def operator(self: "Value", other: Operand) -> "Value":
        if self.kind == BOOL:  # as a signed integer of one bit, true would be -1
            return operator(self.to(INT32), self.like(other).to(INT32))
        name = f"fcmp {for_floats}" if self.is_float else f"icmp {for_integers}"
        return self.function.pure(f"{name} {self.typed}, {self.like(other).name}", BOOL, self.lanes)

    return operator


@dataclass(eq=False, slots=True)
class Value:
    """A scalar, or a vector of `lanes`, in the function that is being written. Operators write code.

    Attributes:
        number: What it holds in every lane, if it is a literal.
    """

    function: "Function"
    name: str
    kind: str
    lanes: int = 0
    number: float | None = None

    __add__, __radd__ = _arithmetic("fadd contract", "add"), _arithmetic("fadd contract", "add", True)
    __sub__, __rsub__ = _arithmetic("fsub contract", "sub"), _arithmetic("fsub contract", "sub", True)
    __mul__, __rmul__ = _arithmetic("fmul contract", "mul"), _arithmetic("fmul contract", "mul", True)
    __truediv__, __rtruediv__ = _arithmetic("fdiv", ""), _arithmetic("fdiv", "", True)
    __floordiv__, __mod__ = _arithmetic("", "udiv"), _arithmetic("", "urem")  # of counts, which are positive
    __and__, __or__, __xor__ = _arithmetic("", "and"), _arithmetic("", "or"), _arithmetic("", "xor")
    __lshift__, __rshift__ = _arithmetic("", "shl"), _arithmetic("", "ashr")
    __lt__, __le__ = _comparison("olt", "slt"), _comparison("ole", "sle")
    __gt__, __ge__ = _comparison("ogt", "sgt"), _comparison("oge", "sge")
    equals, differs = _comparison("oeq", "eq"), _comparison("une", "ne")

    def __neg__(self) -> "Value":
        return self.function.pure(f"fneg {self.typed}", self.kind, self.lanes) if self.is_float else 0 - self

    def __invert__(self) -> "Value":
        return self ^ -1

    def __abs__(self) -> "Value":
        return self.intrinsic("fabs") if self.is_float else (self < 0).select(-self, self)

    def __bool__(self) -> bool:
        raise TypeError("A value in generated code is not known until that code runs.")

    @property
    def is_float(self) -> bool:
        return self.kind in (FLOAT, DOUBLE)

    @property
    def type(self) -> str:
        return type_name(self.kind, self.lanes)

    @property
    def typed(self) -> str:
        return f"{self.type} {self.name}"

    def like(self, other: Operand) -> "Value":
        """A number as a literal of this type."""
        return other if isinstance(other, Value) else self.function.literal(other, self.kind, self.lanes)

    def select(self, if_true: Operand, if_false: Operand) -> "Value":
        """One of the two must be a `Value`, which gives the type."""
        model = if_true if isinstance(if_true, Value) else if_false
        assert isinstance(model, Value)
        choices = f"{model.like(if_true).typed}, {model.like(if_false).typed}"
        return self.function.pure(f"select {self.typed}, {choices}", model.kind, model.lanes)

    def at_least(self, bound: Operand) -> "Value":
        """NaN stays NaN."""
        return (self < bound).select(bound, self)

    def at_most(self, bound: Operand) -> "Value":
        """NaN stays NaN."""
        return (self > bound).select(bound, self)

    def is_nan(self) -> "Value":
        return self.differs(self)

    def is_finite(self) -> "Value":
        return abs(self) < math.inf

    def any(self) -> "Value":
        """Whether some lane is true."""
        mask = self.function.pure(f"bitcast {self.typed} to i{self.lanes}", f"i{self.lanes}")
        return mask.differs(0)

    def intrinsic(self, name: str, *others: Operand) -> "Value":
        """One of LLVM's own functions of floats."""
        suffix = f"{f'v{self.lanes}' * bool(self.lanes)}f{BITS[self.kind]}"
        arguments = [self, *map(self.like, others)]
        return self.function.call(f"llvm.{name}.{suffix}", arguments, self.kind, self.lanes)

    def to(self, kind: str) -> "Value":
        """Converted as torch does. A float that no integer can hold becomes the least one."""
        if kind == self.kind:
            return self
        if kind == BOOL:
            return self.differs(0)
        is_wider = BITS[kind] > BITS[self.kind]
        if kind in (FLOAT, DOUBLE):
            from_integer = "uitofp" if self.kind == BOOL else "sitofp"
            return self._cast(("fpext" if is_wider else "fptrunc") if self.is_float else from_integer, kind)
        if self.is_float:
            limit = 2 ** (BITS[kind] - 1)
            return (abs(self) < limit).select(self._cast("fptosi", kind), -limit)
        return self._cast(("zext" if self.kind == BOOL else "sext") if is_wider else "trunc", kind)

    def bits_as(self, kind: str) -> "Value":
        return self._cast("bitcast", kind)

    def as_pointer(self) -> "Value":
        return self._cast("inttoptr", POINTER)

    def spread(self, lanes: int) -> "Value":
        """A scalar in every lane."""
        first = self.function.blank(self.kind, lanes).with_lane(0, self)
        text = f"shufflevector {first.typed}, {first.type} poison, <{lanes} x i32> zeroinitializer"
        return self.function.pure(text, self.kind, lanes)

    def joined(self, other: "Value") -> "Value":
        """This vector's lanes, and then the other's."""
        if self.number is not None:
            return self.function.literal(self.number, self.kind, 2 * self.lanes)
        return self._shuffled(other.typed, range(2 * self.lanes))

    def parted(self, count: int) -> "list[Value]":
        lanes = self.lanes // count
        return [
            self._shuffled(f"{self.type} poison", range(at, at + lanes)) for at in range(0, self.lanes, lanes)
        ]

    def _shuffled(self, other: str, lanes: range) -> "Value":
        order = f"<{len(lanes)} x i32> <{', '.join(f'i32 {lane}' for lane in lanes)}>"
        return self.function.pure(f"shufflevector {self.typed}, {other}, {order}", self.kind, len(lanes))

    def lane(self, index: Operand) -> "Value":
        place = index.typed if isinstance(index, Value) else f"i64 {index}"
        return self.function.pure(f"extractelement {self.typed}, {place}", self.kind)

    def with_lane(self, index: int, scalar: "Value") -> "Value":
        text = f"insertelement {self.typed}, {scalar.typed}, i64 {index}"
        return self.function.pure(text, self.kind, self.lanes)

    def offset(self, index: Operand, kind: str, lanes: int = 0) -> "Value":
        """A pointer, moved on by `index` elements of this type."""
        place = index.typed if isinstance(index, Value) else f"i64 {index}"
        return self.function.pure(f"getelementptr {type_name(kind, lanes)}, {self.typed}, {place}", POINTER)

    def load(self, kind: str, lanes: int = 0) -> "Value":
        text = f"load {type_name(kind, lanes)}, {self.typed}, align {BITS[kind] // 8}"
        return self.function.result(text, kind, lanes)

    def store(self, value: "Value") -> None:
        self.function.lines.append(f"store {value.typed}, {self.typed}, align {BITS[value.kind] // 8}")

    def _cast(self, name: str, kind: str) -> "Value":
        return self.function.pure(f"{name} {self.typed} to {type_name(kind, self.lanes)}", kind, self.lanes)


@dataclass(frozen=True)
class Array:
    """Elements of one type in memory."""

    start: Value
    kind: str
    lanes: int = 0

    def __getitem__(self, index: Operand) -> Value:
        return self.start.offset(index, self.kind, self.lanes).load(self.kind, self.lanes)

    def __setitem__(self, index: Operand, value: Operand) -> None:
        if not isinstance(value, Value):
            value = self.start.function.literal(value, self.kind, self.lanes)
        self.start.offset(index, self.kind, self.lanes).store(value)

    def after(self, count: Operand) -> "Array":
        """The elements from this one on."""
        return Array(self.start.offset(count, self.kind, self.lanes), self.kind, self.lanes)

    def scalars(self) -> "Array":
        return Array(self.start, self.kind)


class Function:
    """A function that is being written. A computation that was done before is not written again.

    Attributes:
        is_hot: Whether the code at hand runs so often that routines are written in line, and not called.
    """

    def __init__(self, module: "Module", header: str) -> None:
        self.module, self.header, self.is_hot = module, header, False
        self.entry: list[str] = []
        self.lines: list[str] = []
        self._known: dict[str, Value] = {}
        self._count = 0

    def literal(self, number: float, kind: str, lanes: int = 0) -> Value:
        if kind in (FLOAT, DOUBLE):
            with np.errstate(over="ignore"):
                exact = float(np.float32(number) if kind == FLOAT else number)
            text = f"0x{struct.pack('>d', exact).hex()}"
        else:
            text = str(int(bool(number) if kind == BOOL else number))
        return Value(self, f"splat ({kind} {text})" if lanes else text, kind, lanes, number)

    def blank(self, kind: str, lanes: int) -> Value:
        return Value(self, "poison", kind, lanes)

    def result(self, text: str, kind: str, lanes: int = 0) -> Value:
        value = Value(self, f"%{self._fresh()}", kind, lanes)
        self.lines.append(f"{value.name} = {text}")
        return value

    def pure(self, text: str, kind: str, lanes: int = 0) -> Value:
        if text not in self._known:
            self._known[text] = self.result(text, kind, lanes)
        return self._known[text]

    def call(self, name: str, arguments: Sequence[Value], kind: str, lanes: int = 0) -> Value:
        """A function of its arguments alone: one of the module's, of LLVM's, or of the C library's."""
        returned = type_name(kind, lanes)
        self.module.declare(name, returned, [argument.type for argument in arguments])
        return self.pure(f"call {returned} @{name}({', '.join(x.typed for x in arguments)})", kind, lanes)

    def stack(self, kind: str, lanes: int = 0, count: int = 1) -> Array:
        """Local memory, which LLVM keeps in registers if all its indices are literals."""
        start = Value(self, f"%{self._fresh()}", POINTER)
        self.entry.append(f"{start.name} = alloca [{count} x {type_name(kind, lanes)}]")
        return Array(start, kind, lanes)

    def variable(self, initial: Value) -> Array:
        cell = self.stack(initial.kind, initial.lanes)
        cell[0] = initial
        return cell

    @contextmanager
    def at_entry(self) -> Iterator[None]:
        """What is written inside runs first, so all of the function can use it."""
        outer, self.lines, self._known = (self.lines, self._known), self.entry, {}
        yield
        self.lines, self._known = outer

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        inside, after = self._fresh(), self._fresh()
        self.lines += [f"br {condition.typed}, label %{inside}, label %{after}", f"{inside}:"]
        with self._scope():
            yield
        self.lines += [f"br label %{after}", f"{after}:"]

    @contextmanager
    def loop(
        self, start: Operand, end: Operand, step: int = 1, goes_on: Callable[[], Value] | None = None
    ) -> Iterator[Value]:
        """For each index of `range(start, end, step)`, as long as `goes_on()`."""
        counter, (test, inside, after) = self.stack(INT64), (self._fresh() for _ in range(3))
        counter[0] = start
        self.lines += [f"br label %{test}", f"{test}:"]
        index = counter[0]
        condition = index < end if goes_on is None else (index < end) & goes_on()
        self.lines += [f"br {condition.typed}, label %{inside}, label %{after}", f"{inside}:"]
        with self._scope():
            yield index
            counter[0] = index + step
        self.lines += [f"br label %{test}", f"{after}:"]

    def finish(self, returned: Value | None = None) -> None:
        last = "ret void" if returned is None else f"ret {returned.typed}"
        self.module.bodies.append("\n".join([f"{self.header} {{", *self.entry, *self.lines, last, "}"]))

    @contextmanager
    def _scope(self) -> Iterator[None]:
        """What is computed inside may not have run when the code after it does."""
        size = len(self._known)
        yield
        while len(self._known) > size:
            self._known.popitem()

    def _fresh(self) -> str:
        self._count += 1
        return f"v{self._count}"


class Module:
    """Functions that are compiled together."""

    def __init__(self) -> None:
        self.bodies: list[str] = []
        self.defined: set[str] = set()
        self._declared: dict[str, str] = {}

    def define(
        self, name: str, parameters: Sequence[str], returned: str = "void"
    ) -> tuple[Function, list[Value]]:
        """A new function and its parameters, each given as a type. No two pointers may share memory."""
        self.defined.add(name)
        listed = ", ".join(f"{p}{' noalias' * (p == POINTER)} %p{i}" for i, p in enumerate(parameters))
        width = 32 * host_lanes()
        attributes = f'nounwind "min-legal-vector-width"="{width}" "prefer-vector-width"="{width}"'
        function = Function(self, f"define {returned} @{name}({listed}) {attributes}")
        values = []
        for number, parameter in enumerate(parameters):
            lanes, _, kind = parameter.strip("<>").rpartition(" x ")
            values.append(Value(function, f"%p{number}", kind, int(lanes or 0)))
        return function, values

    def declare(self, name: str, returned: str, parameters: Sequence[str]) -> None:
        self._declared[name] = f"declare {returned} @{name}({', '.join(parameters)})"

    def compiled(self) -> "MachineCode":
        declarations = [text for name, text in self._declared.items() if name not in self.defined]
        return MachineCode("\n".join(declarations + self.bodies), sorted(self.defined))


class MachineCode:
    """Compiled functions, which stay in memory for as long as this object does.

    Attributes:
        addresses: Of each function, by its name.
    """

    def __init__(self, text: str, names: Sequence[str]) -> None:
        with _LLVM:
            cpu, features = _host()
            target = llvm.Target.from_triple(llvm.get_process_triple())
            machine = target.create_target_machine(cpu, features.flatten(), opt=1, jit=True)  # type: ignore[attr-defined]
            # In a context of its own, whose types and constants are freed with it.
            self._context = llvm.create_context()
            module = llvm.parse_assembly(text, self._context)
            module.verify()
            # The loops are already fused and vectorised, and LLVM's full pipeline only takes longer.
            passes = llvm.create_new_module_pass_manager()
            passes.add_sroa_pass()
            passes.add_loop_rotate_pass()
            passes.add_simplify_cfg_pass()
            passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
            self._engine = llvm.create_mcjit_compiler(module, machine)
            self._engine.finalize_object()
            self.addresses = {name: self._engine.get_function_address(name) for name in names}

    def __del__(self) -> None:
        if engine := getattr(self, "_engine", None):
            engine.close()  # before its context
