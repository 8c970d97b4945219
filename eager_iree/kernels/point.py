"""Evaluates a kernel's formula at one point of its loop nest, for one vector of lanes."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from ..core.spec import Access, Node, Store
from .builder import Memory, Register, Registers
from .cpu import math as cpu_math
from .cpu.rounding import rounded
from .frame import Frame
from .gpu import math as gpu_math
from .linalg import Instruction

# IREE expands this into slow arithmetic, although every CPU target has it.
_CPU_INTRINSICS = {"math.roundeven": "llvm.intr.roundeven"}
COMBINERS = {"sum": ("arith.addf", "arith.addi"), "prod": ("arith.mulf", "arith.muli")}
COMBINERS |= {"max": ("arith.maximumf", "arith.maxsi"), "min": ("arith.minimumf", "arith.minsi")}


class Ramp(NamedTuple):
    """Indices that rise along the lanes from `start`: by one, or by `stride` if it is set, and maybe `is_two`."""

    start: Register
    stride: Register | None
    is_two: bool = False


def combine(op: str, a: Register, b: Register) -> Register:
    """One step of a reduction."""
    builder = a.builder
    if op in ("arith.maximumf", "arith.minimumf"):
        # Half the instructions of the IEEE operation, which also orders the zeros.
        keep = builder.compare("ogt" if op == "arith.maximumf" else "olt", a, b) | builder.compare("uno", a, a)
        return builder.select(keep, a, b)
    return builder.op(op, a, b)


def from_bfloat(bits: Register) -> Register:
    wide = bits.cast("arith.extui", "i32")
    return bits.builder.op("arith.shli", wide, bits.builder.like(16, wide)).cast("arith.bitcast", "f32")


def _to_bfloat(value: Register) -> Register:
    b = value.builder
    bits = value.cast("arith.bitcast", "i32")
    sixteen = b.like(16, bits)
    nearest_even = b.op("arith.shrui", bits + 0x7FFF + (b.op("arith.shrui", bits, sixteen) & 1), sixteen)
    return b.select(b.compare("ord", value, value), nearest_even, 0x7FC0).cast("arith.trunci", "i16")


def widen(value: Register, dtype: str) -> Register:
    """A loaded element as float32, if it is a 16-bit float."""
    if dtype == "f16":
        return value.cast("arith.extf", "f32") if value.element == "f16" else gpu_math.from_half(value)
    return from_bfloat(value) if dtype == "bf16" else value


class Point:
    """`coordinates` locate the first lane; the lanes run along dimension `lane_dim`.

    A value that is the same in all lanes stays a scalar. `known` holds the values computed so far, and
    is inherited by the points of inner loops.
    """

    def __init__(
        self,
        frame: Frame,
        coordinates: Registers,
        lane_dim: int = -1,
        lanes: int = 0,
        mask: Register | None = None,
        known: Mapping[int, Register | Ramp] | None = None,
    ) -> None:
        self.frame, self.builder = frame, frame.builder
        self.coordinates = list(coordinates)
        self.lane_dim, self.lanes, self.mask = lane_dim, lanes, mask
        self.known = dict(known or {})

    def at(self, dim: int, coordinates: Registers, mask: Register | None = None) -> Point:
        """The point of an inner loop, which sets the coordinates from `dim` on."""
        moved = self.coordinates[:dim] + list(coordinates) + self.coordinates[dim + len(coordinates) :]
        return Point(self.frame, moved, self.lane_dim, self.lanes, mask or self.mask, self.known)

    def compute(self, numbers: Iterable[int]) -> None:
        """Evaluates these instructions and all that they need."""
        instructions, choices = self.frame.formula.instructions, self.frame.choices
        needed, stack = set(), list(numbers)
        while stack:
            number = stack.pop()
            if number not in needed and number not in self.known:
                needed.add(number)
                stack.extend(choices[number].inputs if number in choices else instructions[number].args)
        for number in sorted(needed):
            self.known[number] = self._choose(number) if number in choices else self._evaluate(instructions[number])

    def _choose(self, number: int) -> Register:
        """A select that computes a costly side only if a lane takes it."""
        b, choice = self.builder, self.frame.choices[number]
        _, element, args, _ = self.frame.formula.instructions[number]
        lanes = max(self.value(given).lanes for given in choice.inputs)
        condition, unused = self.value(args[0]), b.const(0, element, lanes)

        def side(which: int) -> Register:
            if which not in choice.sides:
                return self.value(args[which])
            is_taken, inner = b.any(condition if which == 1 else ~condition), self.at(0, [])
            (found,) = b.branch(
                is_taken, lambda: [b.spread(inner.value(args[which]), lanes)], lambda: [unused], [unused]
            )
            return found

        return b.select(condition, side(1), side(2))

    def value(self, number: int) -> Register:
        self.compute([number])
        found = self.known[number]
        if isinstance(found, Ramp):
            return self._offsets(found) + found.start.cast("arith.index_cast", "i64")
        return found

    def address(self, access: int) -> Register | Ramp:
        offset, strides = self.frame.accesses[access]
        step = self.frame.spec.accesses[access].step if self.lanes else "fixed"
        for dim, (coordinate, stride) in enumerate(zip(self.coordinates, strides)):
            if self.lanes and dim == self.lane_dim and step not in ("any", "pair"):
                offset = offset + coordinate if step == "unit" else offset
            else:
                offset = offset + coordinate * stride
        if step == "fixed":
            return offset
        return Ramp(offset, None if step == "unit" else strides[self.lane_dim], step == "pair")

    def _offsets(self, ramp: Ramp) -> Register:
        iota = self.builder.iota(self.lanes)
        return iota if ramp.stride is None else iota * ramp.stride.cast("arith.index_cast", "i64")

    def read(self, memory: Memory, at: Register | Ramp, mask: Register | None) -> Register:
        b = self.builder
        if not isinstance(at, Ramp):
            return b.gather(memory, b.const(0), at, mask) if at.lanes else b.load(memory, at)
        if at.stride is None:
            return b.load(memory, at.start, self.lanes, mask)
        if at.is_two and mask is None:
            # The two loads overlap, so as to end at the last element that is wanted.
            low, high = (b.load(memory, start, self.lanes) for start in (at.start, at.start + (self.lanes - 1)))
            return b.shuffle(low, high, [i + (i >= self.lanes) for i in range(0, 2 * self.lanes, 2)])
        return b.gather(memory, at.start, self._offsets(at), mask)

    def write(self, memory: Memory, at: Register | Ramp, value: Register, mask: Register | None) -> None:
        b = self.builder
        if isinstance(at, Ramp) and at.stride is None:
            b.store(memory, at.start, b.spread(value, self.lanes), mask)
        elif isinstance(at, Ramp):
            b.scatter(memory, at.start, self._offsets(at), b.spread(value, self.lanes), mask)
        elif at.lanes or value.lanes:
            wide = at if at.element == "i64" else at.cast("arith.index_cast", "i64")
            b.scatter(memory, b.const(0), b.spread(wide, self.lanes), b.spread(value, self.lanes), mask)
        else:
            b.store(memory, at, value)

    def _element(self, node: Node, at: Register | Ramp) -> Register:
        value = self.read(self.frame.bindings[node.attr[0]], at, self.mask)
        return self.builder.compare("ne", value, 0) if node.dtype == "i1" else value

    def _parameter(self, node: Node) -> Register | Ramp:
        if node.op == "scalar":
            return self.frame.values[node.attr[0]]
        if node.op == "position" and self.frame.machine.is_gpu:
            return self._wide_position(node.attr[-1])
        at = self.address(node.attr[-1])
        if node.op == "load":
            return self._element(node, at)
        return at if isinstance(at, Ramp) else at.cast("arith.index_cast", "i64")

    def _wide_position(self, access: int) -> Register:
        """A position is any 64-bit number, and a GPU's indices may have only 32 bits."""
        b, spec = self.builder, self.frame.spec
        first, strides = spec.geometry(range(spec.geometry_length)).accesses[access]
        total = b.load(self.frame.words, first)
        for coordinate, word in zip(self.coordinates, strides):
            total = total + coordinate.cast("arith.index_cast", "i64") * b.load(self.frame.words, word)
        return total

    def _evaluate(self, instruction: Instruction) -> Register | Ramp:
        b, machine = self.builder, self.frame.machine
        op, element, args, attr = instruction
        if op == "parameter":
            return self._parameter(attr)
        if op == "constant":
            if element == "bf16":
                return b.const(struct.unpack("<hh", struct.pack("<f", attr))[1], "i16")
            if element == "f16" and machine.is_gpu:
                return b.const(struct.unpack("<h", struct.pack("<e", attr))[0], "i16")
            return b.const(attr, element)
        if op == "take":
            return self._element(attr, self.known[args[0]])
        if op == "arith.addi":
            for ramp, shift in ([self.known[arg] for arg in order] for order in (args, args[::-1])):
                if isinstance(ramp, Ramp) and isinstance(shift, Register) and not shift.lanes:
                    return Ramp(ramp.start + b.index(shift), ramp.stride)
        operands = [self.value(arg) for arg in args]
        if element == "bf16":
            return _to_bfloat(operands[0])
        if element == "f16" and machine.is_gpu:
            return gpu_math.to_half(operands[0])
        if (source := self.frame.formula.instructions[args[0]].type) in ("f16", "bf16"):
            return widen(operands[0], source)
        if op == "arith.divsi" and self.mask is not None and operands[1].lanes:
            operands[1] = b.select(self.mask, operands[1], 1)
        if not machine.is_gpu:
            if (replaced := cpu_math.replace(op, element, operands)) is not None:
                return rounded(op, replaced)
            op = _CPU_INTRINSICS.get(op, op)
        elif (replaced := gpu_math.replace(op, element, operands, machine)) is not None:
            return replaced
        properties = "" if attr is None else f" <{{predicate = {attr} : i64}}>"
        result = b.op(op, *operands, element=element, properties=properties)
        return result if machine.is_gpu else rounded(op, result)

    def prepare(self, stores: Iterable[Store]) -> None:
        """Evaluates what the stores need. In-place kernels must load everything before they store."""
        self.compute(self.frame.formula.results[node] for store in stores for node in store.nodes)

    def store(self, store: Store) -> None:
        b, results = self.builder, self.frame.formula.results
        memory = self.frame.bindings[store.binding]
        at = self.known[results[store.index]] if store.index is not None else self.address(store.access or 0)
        value = self.value(results[store.value])
        if value.element == "i1":
            value = value.cast("arith.extui", "i8")
        chosen = None if store.mask is None else self.value(results[store.mask])

        def emit(mask: Register | None) -> None:
            new = value
            if store.combine is not None:
                op = COMBINERS[store.combine][value.element.startswith("i")]
                new = combine(op, self.read(memory, at, mask), value)
            self.write(memory, at, new, mask)

        if chosen is None:
            emit(self.mask)
        elif not chosen.lanes:
            b.branch(chosen, lambda: emit(self.mask))
        else:
            if isinstance(at, Register) and not at.lanes:
                at = b.spread(at, self.lanes)
            emit(chosen if self.mask is None else chosen & self.mask)

    def finish(self, stores: Iterable[Store]) -> None:
        stores = list(stores)
        self.prepare(stores)
        rest = iter(stores)
        for store in rest:
            is_pair = store.access is not None and self.frame.spec.accesses[store.access].step == "pair"
            if is_pair and self.lanes and self.mask is None:
                self._store_pairs(store, next(rest))
            else:
                self.store(store)

    def _store_pairs(self, real: Store, imaginary: Store) -> None:
        b, at = self.builder, self.address(real.access or 0)
        assert isinstance(at, Ramp)
        first, second = (
            b.spread(self.value(self.frame.formula.results[x.value]), self.lanes) for x in (real, imaginary)
        )
        b.store(self.frame.bindings[real.binding], at.start, b.interleave(first, second))


def uniform_instructions(frame: Frame, stays: Callable[[Access], bool] = lambda a: a.step == "fixed") -> list[int]:
    """The instructions that can be computed before a loop in which some accesses stay put: by default, over lanes."""
    uniform: set[int] = set()
    for number, (op, _, args, attr) in enumerate(frame.formula.instructions):
        if op == "parameter":
            same = attr.op == "scalar" or stays(frame.spec.accesses[attr.attr[-1]])
        else:
            same = op not in ("reduce", "scan", "matmul") and uniform.issuperset(args)
        if same:
            uniform.add(number)
    # What only other such instructions use is computed with them, if at all.
    users = (instruction for number, instruction in enumerate(frame.formula.instructions) if number not in uniform)
    return sorted(uniform & {*frame.formula.results.values(), *(arg for user in users for arg in user.args)})


def row_stages(frame: Frame) -> tuple[list[int], list[bool]]:
    """For each instruction: how many passes over the row must come first, and whether it varies along it."""
    stages: list[int] = []
    moving: list[bool] = []
    for op, _, args, attr in frame.formula.instructions:
        stages.append(max((stages[arg] for arg in args), default=0) + (op == "reduce"))
        if op == "parameter":
            moving.append(attr.op != "scalar" and not frame.spec.accesses[attr.attr[-1]].per_row)
        else:
            moving.append(op != "reduce" and any(moving[arg] for arg in args))
    return stages, moving
