"""Writes the body of an MLIR function as text."""

from __future__ import annotations

import contextlib
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class Register:
    """An SSA value: a scalar, or a vector if `lanes` is set. The operators are for integers."""

    builder: Builder
    name: str
    element: str
    lanes: int = 0

    @property
    def type(self) -> str:
        return type_of(self.element, self.lanes)

    def __str__(self) -> str:
        return self.name

    def _binary(self, op: str, other: Register | int) -> Register:
        return self.builder.op(op, self, self.builder.like(other, self))

    def __add__(self, other: Register | int) -> Register:
        return self._binary("arith.addi", other)

    def __sub__(self, other: Register | int) -> Register:
        return self._binary("arith.subi", other)

    def __mul__(self, other: Register | int) -> Register:
        return self._binary("arith.muli", other)

    def __floordiv__(self, other: Register | int) -> Register:
        return self._binary("arith.divui", other)

    def __mod__(self, other: Register | int) -> Register:
        return self._binary("arith.remui", other)

    def __and__(self, other: Register | int) -> Register:
        return self._binary("arith.andi", other)

    def __or__(self, other: Register | int) -> Register:
        return self._binary("arith.ori", other)

    def __xor__(self, other: Register | int) -> Register:
        return self._binary("arith.xori", other)

    def __lshift__(self, other: Register | int) -> Register:
        return self._binary("arith.shli", other)

    def __rshift__(self, other: Register | int) -> Register:
        """Zeros are shifted in."""
        return self._binary("arith.shrui", other)

    def __invert__(self) -> Register:
        return self._binary("arith.xori", -1)

    def __lt__(self, other: Register | int) -> Register:
        return self.builder.compare("slt", self, other)

    def eq(self, other: Register | int) -> Register:
        return self.builder.compare("eq", self, other)

    def min(self, other: Register | int) -> Register:
        return self._binary("arith.minsi", other)

    def max(self, other: Register | int) -> Register:
        return self._binary("arith.maxsi", other)

    def ceil_div(self, other: Register | int) -> Register:
        return (self + other - 1) // other

    def cast(self, op: str, element: str) -> Register:
        return self.builder.op(op, self, element=element)


class Memory(NamedTuple):
    name: str
    type: str
    element: str


def type_of(element: str, lanes: int) -> str:
    return f"vector<{lanes}x{element}>" if lanes else element


def bytes_of(element: str) -> int:
    return int(element[1:]) // 8


def _literal(value: float, element: str) -> str:
    if element == "i1":
        return "true" if value else "false"
    code = {"f16": ">e", "f32": ">f", "f64": ">d"}.get(element)
    return str(int(value)) if code is None else "0x" + struct.pack(code, value).hex().upper()


Registers = Sequence[Register]


class Builder:
    def __init__(self) -> None:
        self._lines: list[str] = []
        self._entry: list[str] = []
        self._constants: dict[str, Register] = {}
        self._count = 0
        self._depth = 0

    def text(self, indent: str) -> str:
        return "\n".join(indent + line for line in self._entry + self._lines)

    def line(self, text: str) -> None:
        self._lines.append("  " * self._depth + text)

    def _fresh(self, element: str, lanes: int = 0) -> Register:
        self._count += 1
        return Register(self, f"%v{self._count}", element, lanes)

    def define(self, text: str, element: str, lanes: int = 0) -> Register:
        result = self._fresh(element, lanes)
        self.line(f"{result} = {text}")
        return result

    def _hoisted(self, text: str, element: str, lanes: int) -> Register:
        if text not in self._constants:
            self._constants[text] = self._fresh(element, lanes)
            self._entry.append(f"{self._constants[text]} = {text}")
        return self._constants[text]

    def const(self, value: float, element: str = "index", lanes: int = 0) -> Register:
        literal = _literal(value, element)
        if lanes:
            literal = f"dense<{literal}>"
        suffix = "" if (element, lanes) == ("i1", 0) else f" : {type_of(element, lanes)}"
        return self._hoisted(f"arith.constant {literal}{suffix}", element, lanes)

    def iota(self, lanes: int, element: str = "i64") -> Register:
        text = f"arith.constant dense<{list(range(lanes))}> : {type_of(element, lanes)}"
        return self._hoisted(text, element, lanes)

    def like(self, value: Register | int, other: Register) -> Register:
        return value if isinstance(value, Register) else self.const(value, other.element, other.lanes)

    def index(self, value: Register | int) -> Register:
        if isinstance(value, int):
            return self.const(value)
        return value if value.element == "index" else value.cast("arith.index_cast", "index")

    def spread(self, value: Register, lanes: int) -> Register:
        if value.lanes or not lanes:
            return value
        text = f"vector.broadcast {value} : {value.type} to {type_of(value.element, lanes)}"
        return self.define(text, value.element, lanes)

    def op(self, name: str, *operands: Register, element: str = "", properties: str = "") -> Register:
        """An elementwise op. Scalars are broadcast if any operand is a vector."""
        lanes = max(operand.lanes for operand in operands)
        spread = [self.spread(operand, lanes) for operand in operands]
        element = element or operands[-1].element
        names, types = ", ".join(map(str, spread)), ", ".join(operand.type for operand in spread)
        text = f'"{name}"({names}){properties} : ({types}) -> {type_of(element, lanes)}'
        return self.define(text, element, lanes)

    def compare(self, predicate: str, left: Register, right: Register | int) -> Register:
        right = self.like(right, left)
        lanes = max(left.lanes, right.lanes)
        left, right = self.spread(left, lanes), self.spread(right, lanes)
        op = "arith.cmpf" if left.element.startswith("f") else "arith.cmpi"
        return self.define(f"{op} {predicate}, {left}, {right} : {left.type}", "i1", lanes)

    def select(self, condition: Register, yes: Register, no: Register | int) -> Register:
        return self.op("arith.select", condition, yes, self.like(no, yes))

    def fma(self, a: Register, b: Register, c: Register) -> Register:
        return self.op("vector.fma" if c.lanes else "math.fma", a, b, c)

    def shuffle(self, a: Register, b: Register, picks: Sequence[int]) -> Register:
        text = f"vector.shuffle {a}, {b} {list(picks)} : {a.type}, {b.type}"
        return self.define(text, a.element, len(picks))

    def interleave(self, a: Register, b: Register) -> Register:
        return self.shuffle(a, b, [i // 2 + i % 2 * a.lanes for i in range(2 * a.lanes)])

    def reinterpret(self, vector: Register, element: str) -> Register:
        """The same bytes, as a vector of other elements."""
        lanes = vector.lanes * bytes_of(vector.element) // bytes_of(element)
        # IREE miscompiles a `vector.bitcast` that is beside a change of width.
        text = f"llvm.bitcast {vector} : {vector.type} to {type_of(element, lanes)}"
        return vector if element == vector.element else self.define(text, element, lanes)

    def lane(self, vector: Register, lane: int) -> Register:
        return self.define(f"vector.extract {vector}[{lane}] : {vector.element} from {vector.type}", vector.element)

    def fold_lanes(self, vector: Register, combine: Callable[[Register, Register], Register]) -> Register:
        while vector.lanes > 1:
            half = vector.lanes // 2
            low, high = (self.shuffle(vector, vector, range(i, i + half)) for i in (0, half))
            vector = combine(low, high)
        return self.lane(vector, 0) if vector.lanes else vector

    def first_lanes(self, count: Register, lanes: int) -> Register:
        """A mask of the first `count` lanes."""
        return self.iota(lanes, "i32") < count.min(lanes).cast("arith.index_cast", "i32")

    def bits(self, mask: Register) -> Register:
        """An integer with a bit for each lane of a mask, the first lowest."""
        word = f"i{mask.lanes}"
        return self.lane(self.define(f"vector.bitcast {mask} : {mask.type} to vector<1x{word}>", word, 1), 0)

    def any(self, mask: Register) -> Register:
        return self.compare("ne", self.bits(mask), 0) if mask.lanes else mask

    def counter(self) -> Register:
        """A new index, for the header of a `block` to define."""
        return self._fresh("index")

    def cell(self, element: str, lanes: int) -> Memory:
        """Room for one value on the stack."""
        memory = Memory(self._fresh(element).name, f"memref<{lanes or 1}x{element}>", element)
        self._entry.append(f"{memory.name} = memref.alloca() : {memory.type}")
        return memory

    @contextlib.contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(header + " {")
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}")

    def local(self, count: int, element: str, alignment: int) -> Memory:
        type_ = f"memref<{count}x{element}, #iree_codegen.workgroup_local>"
        memory = Memory(self._fresh(element).name, type_, element)
        properties = f"<{{alignment = {alignment} : i64, operandSegmentSizes = array<i32: 0, 0>}}>"
        self._entry.append(f'{memory.name} = "memref.alloc"() {properties} : () -> {type_}')
        return memory

    def load(self, memory: Memory, at: Register | int, lanes: int = 0, mask: Register | None = None) -> Register:
        where, result = f"{memory.name}[{self.index(at)}]", type_of(memory.element, lanes)
        if not lanes:
            text = f"memref.load {where} : {memory.type}"
        elif mask is None:
            text = f"vector.load {where} : {memory.type}, {result}"
        else:
            zero = self.const(0, memory.element, lanes)
            text = f"vector.maskedload {where}, {mask}, {zero} : {memory.type}, {mask.type}, {result} into {result}"
        return self.define(text, memory.element, lanes)

    def store(self, memory: Memory, at: Register | int, value: Register, mask: Register | None = None) -> None:
        where = f"{memory.name}[{self.index(at)}]"
        if not value.lanes:
            self.line(f"memref.store {value}, {where} : {memory.type}")
        elif mask is None:
            self.line(f"vector.store {value}, {where} : {memory.type}, {value.type}")
        else:
            self.line(f"vector.maskedstore {where}, {mask}, {value} : {memory.type}, {mask.type}, {value.type}")

    def gather(self, memory: Memory, at: Register, offsets: Register, mask: Register | None) -> Register:
        """IREE would turn `vector.gather` into a branch for each lane. Here the lanes that are off read element 0."""
        lanes, element = offsets.lanes, memory.element
        if mask is not None:
            wide = offsets if offsets.element == "i64" else offsets.cast("arith.extsi", "i64")
            at, offsets = self.const(0), self.select(mask, wide + at.cast("arith.index_cast", "i64"), 0)
        found = vector_of([self.load(memory, at + self.index(self.lane(offsets, i))) for i in range(lanes)])
        return found if mask is None else self.select(mask, found, self.const(0, element, lanes))

    def scatter(self, memory: Memory, at: Register, offsets: Register, value: Register, mask: Register | None) -> None:
        mask = mask or self.const(1, "i1", offsets.lanes)
        types = f"{memory.type}, {offsets.type}, {mask.type}, {value.type}"
        self.line(f"vector.scatter {memory.name}[{at}][{offsets}], {mask}, {value} : {types}")

    def binding(self, layout: str, number: int, element: str, length: int) -> Memory:
        type_ = f"memref<?x{element}, #hal.descriptor_type<storage_buffer>>"
        text = f"hal.interface.binding.subspan layout({layout}) binding({number}) : {type_}{{{self.const(length)}}}"
        return Memory(self.define(text, element).name, type_, element)

    def transpose(self, rows: Registers) -> list[Register]:
        """The columns of a square of vectors."""
        vectors, lanes = list(rows), len(rows)
        for bit in (1 << power for power in range(lanes.bit_length() - 1)):
            low = [j + lanes - bit if j & bit else j for j in range(lanes)]
            high = [j + lanes if j & bit else j + bit for j in range(lanes)]
            for i in (i for i in range(lanes) if not i & bit):
                pair = vectors[i], vectors[i + bit]
                vectors[i], vectors[i + bit] = self.shuffle(*pair, low), self.shuffle(*pair, high)
        return vectors

    def prefetch(self, memory: Memory, at: Register, level: int = 1) -> None:
        self.line(f"memref.prefetch {memory.name}[{at}], read, locality<{4 - level}>, data : {memory.type}")

    def _region(self, body: Callable[[], Registers | None]) -> None:
        self._depth += 1
        results = body()
        if results:
            self.line(f"scf.yield {', '.join(map(str, results))} : {', '.join(r.type for r in results)}")
        self._depth -= 1

    def loop(
        self,
        start: Register | int,
        stop: Register | int,
        step: Register | int,
        body: Callable[..., Registers | None],
        carried: Registers = (),
    ) -> list[Register]:
        """Calls `body(counter, *carried)` once, to write the loop; it returns the next carried values."""
        counter = self._fresh("index")
        text = f"scf.for {counter} = {self.index(start)} to {self.index(stop)} step {self.index(step)}"
        inner, results = ([self._fresh(value.element, value.lanes) for value in carried] for _ in range(2))
        if carried:
            pairs = ", ".join(f"{name} = {value}" for name, value in zip(inner, carried))
            types = ", ".join(value.type for value in carried)
            text = f"{', '.join(map(str, results))} = {text} iter_args({pairs}) -> ({types})"
        self.line(text + " {")
        self._region(lambda: body(counter, *inner))
        self.line("}")
        return results

    def repeat(
        self, first: Registers, condition: Callable[[Register], Register], body: Callable[[Register], Registers]
    ) -> None:
        """A while loop over one index, which `body` advances."""
        tested, current = self._fresh("index"), self._fresh("index")
        self.line(f"{self._fresh('index')} = scf.while ({tested} = {first[0]}) : (index) -> index {{")
        self._region(lambda: self.line(f"scf.condition({condition(tested)}) {tested} : index"))
        self.line(f"}} do {{ ^body({current}: index):")
        self._region(lambda: body(current))
        self.line("}")

    def chunks(
        self, extent: tuple[Register, Register], size: Register | int, body: Callable[[tuple[Register, Register]], None]
    ) -> None:
        """Loops over a range in pieces of at most `size`."""
        self.loop(*extent, size, lambda start: body((start, (start + size).min(extent[1]))))

    def branch(
        self,
        condition: Register,
        then: Callable[[], Registers | None],
        otherwise: Callable[[], Registers | None] | None = None,
        like: Registers = (),
    ) -> list[Register]:
        """An `scf.if`, whose results have the types of `like`."""
        results = [self._fresh(value.element, value.lanes) for value in like]
        text = f"scf.if {condition}"
        if like:
            text = f"{', '.join(map(str, results))} = {text} -> ({', '.join(value.type for value in like)})"
        self.line(text + " {")
        self._region(then)
        if otherwise is not None:
            self.line("} else {")
            self._region(otherwise)
        self.line("}")
        return results

    def lane_loop(
        self,
        start: Register | int,
        stop: Register,
        lanes: int,
        body: Callable[..., Registers | None],
        carried: Registers = (),
        peel: bool = True,
    ) -> list[Register]:
        """Runs `body(counter, mask, *carried)` over a range, `lanes` at a time. With `peel`, the body is
        written twice, so that whole vectors need no mask."""
        if not lanes:
            return self.loop(start, stop, 1, lambda i, *rest: body(i, None, *rest), carried)

        def masked(counter: Register, *rest: Register) -> Registers | None:
            return body(counter, self.first_lanes(stop - counter, lanes), *rest)

        if not peel:
            return self.loop(start, stop, lanes, masked, carried)
        whole = stop - (stop - start) % lanes
        values = self.loop(start, whole, lanes, lambda i, *rest: body(i, None, *rest), carried)
        return self.branch(whole < stop, lambda: masked(whole, *values), (lambda: values) if values else None, values)


def vector_of(scalars: Registers) -> Register:
    element, lanes = scalars[0].element, len(scalars)
    text = f"vector.from_elements {', '.join(map(str, scalars))} : {type_of(element, lanes)}"
    return scalars[0].builder.define(text, element, lanes)


def unravel(flat: Register, sizes: Registers) -> list[Register]:
    """The row-major coordinates of `flat`."""
    coordinates = []
    for size in reversed(sizes[1:]):
        coordinates.append(flat % size)
        flat = flat // size
    return [flat, *reversed(coordinates)]


def product(sizes: Registers) -> Register:
    total = sizes[0]
    for size in sizes[1:]:
        total = total * size
    return total


def dot(coordinates: Registers, strides: Registers) -> Register:
    total = coordinates[0] * strides[0]
    for coordinate, stride in zip(coordinates[1:], strides[1:]):
        total = total + coordinate * stride
    return total
