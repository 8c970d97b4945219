"""The CPU's loop nests for elementwise, reduction, scan and scatter kernels."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ...core.elements import ELEMENTS
from ...core.spec import SCRATCH_BYTES, Kind, Spec, Store
from ..builder import Register, Registers, bytes_of, dot, product, unravel
from ..frame import Frame
from ..point import Point, Ramp, combine, row_stages, uniform_instructions
from .rounding import rounded
from .tiles import CpuSchedule, Range, Tiling, for_each_tile

# Cycles for a vector, of an operation and of an access.
_OP_CYCLES = dict.fromkeys(("exp", "log", "log1p", "expm1", "tanh", "erf", "atan", "take"), 20)
_OP_CYCLES |= {"div": 12, "sqrt": 16, "quotient": 200, "pow": 600, "remainder": 600, "scalar": 0, "const": 0}
_ACCESS_CYCLES = {"fixed": 0, "unit": 5, "pair": 6, "across": 12, "any": 30}


class Tuning(NamedTuple):
    """The sizes of the loops' blocks and tiles, in elements."""

    # A float32 sum adds this many terms per lane before it moves them into a float64 total.
    sum_block: int = 32
    prefetch_bytes: int = 2048
    # A tile is a multiple of this wide, and with a transposed operand, a multiple of `turned_lines` high.
    tile_columns: int = 64
    turned_lines: int = 128
    turned_columns: int = 128


@dataclass(eq=False)
class CpuLoops(CpuSchedule):
    """Loops over planes, lines and columns. A step takes `lanes` elements, or `vectors` registers of float32, or
    with neither, one element. They lie `along_row`, or else along the last outer dimension."""

    kind: Kind
    along_row: bool
    vectors: int = 0
    lanes: int = 0
    tuning: Tuning = field(default_factory=Tuning)

    def extents(self, spec: Spec, sizes: Sequence[int]) -> tuple[int, ...]:
        outer = [*sizes[: spec.ranks[0]], *([1] if self.along_row else [])]
        return math.prod(outer[:-2]), *outer[-2:]

    def microseconds(self, spec: Spec, sizes: Sequence[int]) -> float:
        cycles = sum(_OP_CYCLES.get(node.op, 1) for node in spec.nodes)
        cycles += sum(_ACCESS_CYCLES[access.step] for access in spec.accesses)
        return math.prod(sizes) * cycles / (40e3 if self.vectors or self.lanes else 3e3)

    def cut(self, spec: Spec, whole: Tiling, wanted: int, threads: int) -> Tiling:
        lines = self.tuning.turned_lines if any(access.step == "across" for access in spec.accesses) else 1
        return whole.cut(0, 1, wanted).cut(1, lines, wanted).cut(2, self.tuning.tile_columns, wanted)

    def emit(self, frame: Frame) -> None:
        _emit(frame, self)


def _emit(frame: Frame, schedule: CpuLoops) -> None:
    spec, b, tuning = frame.spec, frame.builder, schedule.tuning
    outer, zero = spec.ranks[0], b.const(0)
    origin = [zero] * spec.rank
    across, elementwise = not schedule.along_row, not spec.ranks[1]
    lanes = schedule.lanes or schedule.vectors * frame.machine.vector_bytes // 4
    line_dim = outer - 2 if across else outer - 1
    lane_dim = outer - 1 if across else spec.rank - 1
    planes = frame.sizes[:line_dim]
    turned = _TurnedLoads(frame, lanes, tuning.turned_columns)

    def finish(point: Point) -> None:
        if elementwise:
            point.finish(spec.stores)
        else:
            _Row(point, schedule).emit()

    def line(point: Point, lane_range: Range, load: Callable[[Point], None] = lambda _: None) -> None:
        if not across:
            finish(point)
            return
        if elementwise:
            point.compute(uniform_instructions(frame))

        def vector(i: Register, mask: Register | None) -> None:
            inner = point.at(lane_dim, [i], mask)
            load(inner)
            _prefetch(inner, tuning)
            finish(inner)

        b.lane_loop(*lane_range, lanes, vector, peel=elementwise)

    def tile(plane_range: Range, line_range: Range, lane_range: Range) -> None:
        def plane(number: Register) -> None:
            corner = Point(frame, unravel(number, planes) + origin[line_dim:], lane_dim, lanes)

            def block(lines: Range, columns: Range) -> None:
                turned.fill(corner, lines, columns)
                b.loop(*lines, 1, lambda i: line(corner.at(line_dim, [i]), columns, turned.reader(lines, columns)))

            if turned.buffers:
                b.chunks(lane_range, turned.width, lambda c: b.chunks(line_range, lanes, lambda r: block(r, c)))
            else:
                b.loop(*line_range, 1, lambda i: line(corner.at(line_dim, [i]), lane_range))

        b.loop(*plane_range, 1, plane)

    for_each_tile(
        frame, [product(planes), frame.sizes[line_dim], frame.sizes[outer - 1] if across else b.const(1)], tile
    )


class _TurnedLoads:
    """Loads whose unit stride runs across the lanes. They are transposed in registers, a block of lines at a time."""

    def __init__(self, frame: Frame, lanes: int, width: int) -> None:
        elements = {
            number: frame.bindings[node.attr[0]].element
            for number, (op, _, _, node) in enumerate(frame.formula.instructions)
            if op == "parameter" and node.op == "load" and frame.spec.accesses[node.attr[1]].step == "across"
        }
        while width > lanes and lanes * width * sum(map(bytes_of, elements.values())) > SCRATCH_BYTES:
            width //= 2
        self.frame, self.lanes, self.width = frame, lanes, width
        self.buffers = {number: frame.scratch(lanes * width, element) for number, element in elements.items()}

    def fill(self, corner: Point, lines: Range, columns: Range) -> None:
        b, lanes = self.frame.builder, self.lanes
        mask = b.first_lanes(lines[1] - lines[0], lanes)

        def square(column: Register) -> None:
            for number, buffer in self.buffers.items():
                binding, access = self.frame.formula.instructions[number].attr.attr
                memory, (offset, strides) = self.frame.bindings[binding], self.frame.accesses[access]
                start = offset + dot(corner.coordinates, strides) + lines[0]
                starts = [start + (column + i).min(columns[1] - 1) * strides[-1] for i in range(lanes)]
                for at in starts:
                    b.prefetch(memory, at + 2 * lanes)
                for i, vector in enumerate(b.transpose([b.load(memory, at, lanes, mask) for at in starts])):
                    b.store(buffer, column - columns[0] + i * self.width, vector)

        b.loop(*columns, lanes, square)

    def reader(self, lines: Range, columns: Range) -> Callable[[Point], None]:
        def load(point: Point) -> None:
            b, (line, column) = point.builder, point.coordinates[-2:]
            for number, buffer in self.buffers.items():
                value = b.load(buffer, (line - lines[0]) * self.width + column - columns[0], self.lanes)
                is_bool = self.frame.formula.instructions[number].type == "i1"
                point.known[number] = b.compare("ne", value, 0) if is_bool else value

        return load


def _prefetch(point: Point, tuning: Tuning) -> None:
    """Hardware prefetchers stop at each page's end, and keep too few lines in flight."""
    frame, spec = point.frame, point.frame.spec
    if point.mask is not None:
        return
    for node in spec.nodes:
        at = point.address(node.attr[1]) if node.op == "load" and spec.accesses[node.attr[1]].step == "unit" else None
        if isinstance(at, Ramp):
            size = ELEMENTS[node.dtype].size
            for line in range(0, point.lanes * size, 64):
                frame.builder.prefetch(frame.bindings[node.attr[0]], at.start + (tuning.prefetch_bytes + line) // size)


class _Row:
    """The passes over one row: one per generation of reductions, then one for the stores."""

    def __init__(self, point: Point, schedule: CpuLoops) -> None:
        self.point, self.frame, self.builder = point, point.frame, point.builder
        self.spec, self.instructions = self.frame.spec, self.frame.formula.instructions
        self.first_dim, self.tuning = self.spec.ranks[0], schedule.tuning
        self.lanes = point.lanes if schedule.along_row else 0
        self.stages, self.moving = row_stages(self.frame)
        self.stores = [s for s in self.spec.stores if s.access is None or not self.spec.accesses[s.access].per_row]
        self.stash = self._choose_stash()

    def _numbers(self, op: str) -> list[int]:
        return [number for number, instruction in enumerate(self.instructions) if instruction.op == op]

    def _choose_stash(self) -> tuple[int, Store] | None:
        """An exponential that is summed and used again, and a result that can hold it meanwhile."""
        read = {node.attr[0] for node in self.spec.nodes if node.op in ("load", "take")}
        for number in self._numbers("reduce"):
            (operand,) = self.instructions[number].args
            users = sum(operand in instruction.args for instruction in self.instructions)
            if self.instructions[operand].op == "math.exp" and users > 1 and len(self.stores) == 1:
                store = self.stores[0]
                fits = self.frame.bindings[store.binding].element == self.instructions[operand].type
                if fits and store.binding not in read:
                    return operand, store
        return None

    def emit(self) -> None:
        point = self.point
        for stage in range(max(self.stages) + 1):
            reductions = [number for number in self._numbers("reduce") if self.stages[number] == stage]
            if reductions:
                point.known.update(zip(reductions, self._reduce(reductions)))
            point.compute(i for i, moving in enumerate(self.moving) if not moving and self.stages[i] == stage)
        if self.stores:
            self._store_elements()
        point.finish(store for store in self.spec.stores if store not in self.stores)

    def _runs(self, body: Callable[..., Registers | None], carried: Registers) -> list[Register]:
        """Loops over all but the last row dimension; `body` gets the point at the start of each run."""
        sizes = self.frame.sizes[self.first_dim : -1]

        def run(number: Register, *rest: Register) -> Registers | None:
            return body(self.point.at(self.first_dim, unravel(number, sizes)), *rest)

        return self.builder.loop(0, product(sizes), 1, run, carried)

    def _first_values(self, numbers: Sequence[int], lanes: int) -> list[Register]:
        return [self.builder.const(self.instructions[n].attr[1], self.instructions[n].type, lanes) for n in numbers]

    def _reduce(self, numbers: list[int]) -> list[Register]:
        b, length, last = self.builder, self.frame.sizes[-1], self.spec.rank - 1
        ops = [self.instructions[number].attr[0] for number in numbers]
        operands = [self.instructions[number].args[0] for number in numbers]
        wide = [op == "arith.addf" and self.instructions[number].type == "f32" for op, number in zip(ops, numbers)]
        block = self.tuning.sum_block * (self.lanes or 1)

        def widen(values: Registers) -> list[Register]:
            return [value.cast("arith.extf", "f64") if w else value for value, w in zip(values, wide)]

        def step(point: Point, *partials: Register) -> Registers:
            if self.stages[numbers[0]] == 1:
                _prefetch(point, self.tuning)
            merged = [combine(op, old, point.value(x)) for op, old, x in zip(ops, partials, operands)]
            if self.stash is not None and self.stash[0] in operands:
                operand, store = self.stash
                memory = self.frame.bindings[store.binding]
                point.write(memory, point.address(store.access or 0), point.value(operand), point.mask)
            if self.lanes and point.mask is not None:
                return [b.select(point.mask, new, old) for new, old in zip(merged, partials)]
            return merged

        def run(point: Point, *totals: Register) -> Registers:
            def add_block(start: Register, *totals: Register) -> Registers:
                partials = b.lane_loop(
                    start,
                    (start + block).min(length),
                    self.lanes,
                    lambda i, mask, *rest: step(point.at(last, [i], mask), *rest),
                    self._first_values(numbers, point.lanes),
                )
                if self.lanes:
                    partials = [b.fold_lanes(p, functools.partial(combine, op)) for op, p in zip(ops, partials)]
                return [combine(op, total, part) for op, total, part in zip(ops, totals, widen(partials))]

            return b.loop(0, length, block, add_block, totals)

        totals = self._runs(run, widen(self._first_values(numbers, 0 if self.lanes else self.point.lanes)))
        return [
            total.cast("arith.truncf", "f32") if w else rounded(op, total) for op, total, w in zip(ops, totals, wide)
        ]

    def _store_elements(self) -> None:
        scans, last = self._numbers("scan"), self.spec.rank - 1

        def step(point: Point, *running: Register) -> Registers:
            if self.stash is not None:
                operand, store = self.stash
                memory = self.frame.bindings[store.binding]
                point.known[operand] = point.read(memory, point.address(store.access or 0), point.mask)
            for number, before in zip(scans, running):
                _, _, (operand,), (op, _) = self.instructions[number]
                point.known[number] = rounded(op, combine(op, before, point.value(operand)))
            point.finish(self.stores)
            return [point.value(number) for number in scans]

        def run(point: Point, *running: Register) -> Registers:
            def body(i: Register, mask: Register | None, *rest: Register) -> Registers:
                return step(point.at(last, [i], mask), *rest)

            return self.builder.lane_loop(0, self.frame.sizes[-1], self.lanes, body, running)

        self._runs(run, self._first_values(scans, self.point.lanes))
