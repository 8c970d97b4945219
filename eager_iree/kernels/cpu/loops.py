"""The CPU's loop nests for elementwise, reduction, scan and scatter kernels."""

import functools
from collections.abc import Callable, Sequence

from ...core.spec import ITEM_SIZES, Store
from ..builder import Register, Registers, dot, product, unravel
from ..frame import Frame
from ..point import Point, Ramp, combine, row_stages, uniform_instructions
from .tiles import Range, for_each_tile

# A float32 sum adds this many terms per lane before it moves them into a float64 total.
_SUM_BLOCK = 32
_TURN_COLUMNS = 128
_PREFETCH_BYTES = 2048


def emit(frame: Frame) -> None:
    spec, b = frame.spec, frame.builder
    outer, zero = spec.ranks[0], b.const(0)
    origin = [zero] * spec.rank
    native = frame.machine.vector_bytes // 4
    across = spec.kind in ("map", "columns")
    # A step down the columns reads two cache lines, however narrow the vectors are.
    lanes = {"map": native, "rows": 2 * native, "columns": 32, "serial": 0}[spec.kind]
    line_dim = outer - 2 if across else outer - 1
    lane_dim = outer - 1 if across else spec.rank - 1
    planes = frame.sizes[:line_dim]
    turned = _TurnedLoads(frame, lanes)

    def line(point: Point, lane_range: Range, load: Callable[[Point], None] = lambda _: None) -> None:
        if not across:
            _finish(point)
            return
        if spec.kind == "map":
            point.compute(uniform_instructions(frame))

        def vector(i: Register, mask: Register | None) -> None:
            inner = point.at(lane_dim, [i], mask)
            load(inner)
            _prefetch(inner)
            _finish(inner)

        b.lane_loop(*lane_range, lanes, vector, peel=spec.kind == "map")

    def tile(plane_range: Range, line_range: Range, lane_range: Range) -> None:
        def plane(number: Register) -> None:
            corner = Point(frame, unravel(number, planes) + origin[line_dim:], lane_dim, lanes)

            def block(lines: Range, columns: Range) -> None:
                turned.fill(corner, lines, columns)
                b.loop(*lines, 1, lambda i: line(corner.at(line_dim, [i]), columns, turned.reader(lines, columns)))

            if turned.buffers:
                b.chunks(lane_range, _TURN_COLUMNS, lambda c: b.chunks(line_range, lanes, lambda r: block(r, c)))
            else:
                b.loop(*line_range, 1, lambda i: line(corner.at(line_dim, [i]), lane_range))

        b.loop(*plane_range, 1, plane)

    for_each_tile(
        frame, [product(planes), frame.sizes[line_dim], frame.sizes[outer - 1] if across else b.const(1)], tile
    )


class _TurnedLoads:
    """Loads whose unit stride runs across the lanes. They are transposed in registers, a block of lines at a time."""

    def __init__(self, frame: Frame, lanes: int) -> None:
        self.frame, self.lanes = frame, lanes
        self.buffers = {
            number: frame.builder.stack(lanes * _TURN_COLUMNS, frame.bindings[node.attr[0]].element)
            for number, (op, _, _, node) in enumerate(frame.program.instructions)
            if op == "parameter" and node.op == "load" and frame.spec.accesses[node.attr[1]].step == "across"
        }

    def fill(self, corner: Point, lines: Range, columns: Range) -> None:
        b, lanes = self.frame.builder, self.lanes
        mask = b.first_lanes(lines[1] - lines[0], lanes)

        def square(column: Register) -> None:
            for number, buffer in self.buffers.items():
                binding, access = self.frame.program.instructions[number].attr.attr
                memory, (offset, strides) = self.frame.bindings[binding], self.frame.accesses[access]
                start = offset + dot(corner.coordinates, strides) + lines[0]
                starts = [start + (column + i).min(columns[1] - 1) * strides[-1] for i in range(lanes)]
                for at in starts:
                    b.prefetch(memory, at + 2 * lanes)
                for i, vector in enumerate(b.transpose([b.load(memory, at, lanes, mask) for at in starts])):
                    b.store(buffer, column - columns[0] + i * _TURN_COLUMNS, vector)

        b.loop(*columns, lanes, square)

    def reader(self, lines: Range, columns: Range) -> Callable[[Point], None]:
        def load(point: Point) -> None:
            b, (line, column) = point.builder, point.coordinates[-2:]
            for number, buffer in self.buffers.items():
                value = b.load(buffer, (line - lines[0]) * _TURN_COLUMNS + column - columns[0], self.lanes)
                is_bool = self.frame.program.instructions[number].type == "i1"
                point.known[number] = b.compare("ne", value, 0) if is_bool else value

        return load


def _prefetch(point: Point) -> None:
    """Hardware prefetchers stop at each page's end, and keep too few lines in flight."""
    frame, spec = point.frame, point.frame.spec
    if point.mask is not None:
        return
    for node in spec.nodes:
        at = point.address(node.attr[1]) if node.op == "load" and spec.accesses[node.attr[1]].step == "unit" else None
        if isinstance(at, Ramp):
            size = ITEM_SIZES[node.dtype]
            for line in range(0, point.lanes * size, 64):
                frame.builder.prefetch(frame.bindings[node.attr[0]], at.start + (_PREFETCH_BYTES + line) // size)


def _finish(point: Point) -> None:
    if point.frame.spec.ranks[1]:
        _Row(point).emit()
    else:
        point.finish(point.frame.spec.stores)


class _Row:
    """The passes over one row: one per generation of reductions, then one for the stores."""

    def __init__(self, point: Point) -> None:
        self.point, self.frame, self.builder = point, point.frame, point.builder
        self.spec, self.instructions = self.frame.spec, self.frame.program.instructions
        self.first_dim = self.spec.ranks[0]
        self.lanes = point.lanes if self.spec.kind == "rows" else 0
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
        block = _SUM_BLOCK * (self.lanes or 1)

        def widen(values: Registers) -> list[Register]:
            return [value.cast("arith.extf", "f64") if w else value for value, w in zip(values, wide)]

        def step(point: Point, *partials: Register) -> Registers:
            if self.stages[numbers[0]] == 1:
                _prefetch(point)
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
        return [total.cast("arith.truncf", "f32") if w else total for total, w in zip(totals, wide)]

    def _store_elements(self) -> None:
        scans, last = self._numbers("scan"), self.spec.rank - 1

        def step(point: Point, *running: Register) -> Registers:
            if self.stash is not None:
                operand, store = self.stash
                memory = self.frame.bindings[store.binding]
                point.known[operand] = point.read(memory, point.address(store.access or 0), point.mask)
            for number, before in zip(scans, running):
                _, _, (operand,), (op, _) = self.instructions[number]
                point.known[number] = combine(op, before, point.value(operand))
            point.finish(self.stores)
            return [point.value(number) for number in scans]

        def run(point: Point, *running: Register) -> Registers:
            def body(i: Register, mask: Register | None, *rest: Register) -> Registers:
                return step(point.at(last, [i], mask), *rest)

            return self.builder.lane_loop(0, self.frame.sizes[-1], self.lanes, body, running)

        self._runs(run, self._first_values(scans, self.point.lanes))
