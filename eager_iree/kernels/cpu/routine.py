"""What the routines share. A routine is an algorithm whose loops depend on values, written as imperative code."""

import abc
import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar

from ...core.spec import Kind, Spec
from ...core.target import Target
from ..builder import Memory, Register
from ..frame import Frame
from .tiles import CpuSchedule, Range, Tiling, for_each_tile

Index = Register | int


class Variable:
    """A value that loops and branches may set. LLVM keeps it in a register."""

    def __init__(self, first: Register) -> None:
        self._builder, self._lanes, self._element = first.builder, first.lanes, first.element
        # IREE's check of the stack's size crashes on an index.
        self._cell = first.builder.cell("i64" if first.element == "index" else first.element, first.lanes)
        self.value = first

    @property
    def value(self) -> Register:
        return resized(self._builder.load(self._cell, 0, self._lanes), self._element)

    @value.setter
    def value(self, new: Register) -> None:
        self._builder.store(self._cell, 0, resized(new, self._cell.element))


class Array:
    """Elements of a binding or of scratch, from `start` on. `strides` are those of the operand's dimensions."""

    def __init__(self, memory: Memory, start: Register, strides: Sequence[Register] = ()) -> None:
        self.memory, self.start, self.strides, self._builder = memory, start, strides, start.builder

    @property
    def element(self) -> str:
        return self.memory.element

    def at(self, *coordinates: Index) -> "Array":
        """The part at these coordinates in the first dimensions."""
        start = self.start
        for coordinate, stride in zip(coordinates, self.strides):
            start = start + stride * self._builder.index(coordinate)
        return Array(self.memory, start, self.strides[len(coordinates) :])

    def moved(self, by: Index) -> "Array":
        return Array(self.memory, self.start + self._builder.index(by), self.strides)

    def __getitem__(self, at: Index) -> Register:
        return self.load(at, 0)

    def __setitem__(self, at: Index, value: Register) -> None:
        self.store(at, value)

    def load(self, at: Index, lanes: int, mask: Register | None = None) -> Register:
        return self._builder.load(self.memory, self.moved(at).start, lanes, mask)

    def store(self, at: Index, value: Register, mask: Register | None = None) -> None:
        """Integers are converted to the array's width."""
        self._builder.store(self.memory, self.moved(at).start, resized(value, self.element), mask)


def resized(value: Register, element: str) -> Register:
    """A signed integer in another width."""
    if value.element == element:
        return value
    if "index" in (value.element, element):
        return value.cast("arith.index_cast", element)
    return value.cast("arith.extsi" if int(element[1:]) > int(value.element[1:]) else "arith.trunci", element)


class Code:
    """A routine's operands, and its control flow: the body of a `for` or a `with` runs once, and is written out."""

    def __init__(self, frame: Frame) -> None:
        self.frame, self.builder, self.sizes = frame, frame.builder, frame.sizes
        self.operands = [Array(memory, *access) for memory, access in zip(frame.bindings, frame.accesses)]
        self.options = frame.spec.nodes[-1].attr
        self.lanes = frame.machine.vector_bytes // 4

    def variable(self, first: Index) -> Variable:
        return Variable(first if isinstance(first, Register) else self.builder.const(first))

    def scratch(self, count: int, element: str) -> Array:
        return Array(self.frame.scratch(count, element), self.builder.const(0))

    def range(self, start: Index, stop: Index, step: Index = 1) -> Iterator[Register]:
        b = self.builder
        counter = b.counter()
        with b.block(f"scf.for {counter} = {b.index(start)} to {b.index(stop)} step {b.index(step)}"):
            yield counter

    def vectors(self, start: Index, stop: Register, lanes: int = 0) -> Iterator[tuple[Register, Register | None]]:
        """Where each vector of a range starts, and the mask of the last. The body is written twice."""
        lanes = lanes or self.lanes
        whole = stop - (stop - start) % lanes
        for at in self.range(start, whole, lanes):
            yield at, None
        with self.when(whole < stop):
            yield whole, self.builder.first_lanes(stop - whole, lanes)

    def when(self, condition: Register) -> contextlib.AbstractContextManager[None]:
        return self.builder.block(f"scf.if {condition}")

    def as_long_as(self, condition: Callable[[], Register]) -> Iterator[None]:
        b = self.builder
        with b.block("scf.while : () -> ()"):
            b.line(f"scf.condition({condition()})")
        with b.block("do"):
            yield
            b.line("scf.yield")

    def places(self, mask: Register) -> Iterator[Register]:
        """The number of each lane that is set, in order."""
        b = self.builder
        left = self.variable(b.bits(mask))
        for _ in self.as_long_as(lambda: b.compare("ne", left.value, 0)):
            bits = left.value
            yield b.op("math.cttz", bits).cast("arith.index_castui", "index")
            left.value = bits & (bits - 1)


class Routine(CpuSchedule):
    """The schedule of the one routine `name`. Its first size counts pieces of work that do not depend on each other."""

    kind: Kind = "routine"
    name: ClassVar[str]
    # On one core, for each point of the first `cost_rank` sizes.
    nanoseconds: ClassVar[float]
    cost_rank: ClassVar[int] = 2

    @abc.abstractmethod
    def run(self, code: Code, pieces: Range) -> None:
        """Writes the code for a range of pieces."""

    def accepts(self, spec: Spec, target: Target) -> bool:
        return super().accepts(spec, target) and spec.nodes[-1].op == self.name

    def extents(self, spec: Spec, sizes: Sequence[int]) -> tuple[int, ...]:
        return sizes[0], 1, 1

    def microseconds(self, spec: Spec, sizes: Sequence[int]) -> float:
        return math.prod(sizes[: self.cost_rank]) * self.nanoseconds / 1000

    def cut(self, spec: Spec, whole: Tiling, wanted: int, threads: int) -> Tiling:
        return whole.cut(0, 1, wanted)

    def emit(self, frame: Frame) -> None:
        code, one = Code(frame), frame.builder.const(1)
        for_each_tile(frame, [frame.sizes[0], one, one], lambda pieces, *_: self.run(code, pieces))
