"""The CPU's matrix product, with the kernel's elementwise tail applied to each tile as it is finished.

The right operand is packed a panel at a time into a block that stays in the L2 cache, while the next
block is prefetched; the left one is read where it lies. Packing gathers through any strides, which is
how convolutions and their gradients run here without an im2col buffer. A product of few rows packs nothing.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ...core.spec import Kind, Spec
from ..builder import Memory, Register, Registers, bytes_of, dot, product, unravel
from ..frame import Frame
from ..point import Point, uniform_instructions, widen
from .tiles import CpuSchedule, Range, Tiling, for_each_tile


class Tuning(NamedTuple):
    """The sizes of a product's blocks and tiles."""

    # A packed block has `panel` columns of `block_bytes` each, and serves `block_rows` rows, `tile_rows` at a time.
    panel: int = 64
    block_bytes: int = 1024
    block_rows: int = 510
    tile_rows: int = 6
    prefetch_every: int = 16
    # Up to `thin_rows` rows scale and add the right operand's rows, `thin_depth` at a time.
    thin_rows: int = 4
    thin_depth: int = 8
    thin_columns: int = 8192
    # Up to `most_dot_rows` rows take dot products with its columns, `dot_rows` at a time.
    dot_rows: int = 4
    most_dot_rows: int = 24


@dataclass(eq=False)
class CpuMatmul(CpuSchedule):
    """Tiles of batch, m and n."""

    kind: Kind = "matmul"
    tuning: Tuning = field(default_factory=Tuning)

    def extents(self, spec: Spec, sizes: Sequence[int]) -> tuple[int, ...]:
        return tuple(spec.extents(sizes)[:3])

    def microseconds(self, spec: Spec, sizes: Sequence[int]) -> float:
        batch, m, n, k = spec.extents(sizes)
        return batch * n * (k * (m / 40e3 + 1 / 3e3) + m / 4e3)

    def cut(self, spec: Spec, whole: Tiling, wanted: int, threads: int) -> Tiling:
        (_, rows, columns), tuning = whole.sizes, self.tuning
        if rows <= tuning.thin_rows and spec.accesses[1].step == "unit":
            wanted = threads  # Long runs of each row of the right operand stream best.
        tiling = whole.cut(0, 1, wanted).cut(2, tuning.panel, wanted)
        # Tiles that share columns each pack them, so rows are cut last, and only to feed every thread.
        if (tiling.tiles % threads == 0 and columns % tuning.panel == 0) or tiling.tiles >= 4 * threads:
            return tiling
        return tiling.cut(1, tuning.tile_rows, tiling.tiles * threads)

    def emit(self, frame: Frame) -> None:
        _Product(frame, self.tuning).emit()


class _Product:
    def __init__(self, frame: Frame, tuning: Tuning) -> None:
        self.frame, self.b, self.tuning, spec = frame, frame.builder, tuning, frame.spec
        self.batch, self.m, self.n, self.k = spec.groups
        self.rows, self.columns, self.depth = (product(frame.sizes[dims]) for dims in (self.m, self.n, self.k))
        loads = [node for node in spec.nodes if node.op == "load"][:2]
        self.left, self.right = (frame.bindings[node.attr[0]] for node in loads)
        self.operand_dtype = loads[0].dtype
        self.result = next(i for i, found in enumerate(frame.formula.instructions) if found.op == "matmul")
        self.element = frame.formula.instructions[self.result].type
        size = bytes_of(self.element)
        self.lanes = frame.machine.vector_bytes // size
        # Accumulators fill three quarters of the registers.
        self.vectors = frame.machine.registers // 8
        self.width = self.lanes * self.vectors
        self.block_depth = tuning.block_bytes // size
        self.line = 64 // size
        self.mode = frame.spec.accesses[1].step
        self.packed = frame.scratch(self.block_depth * tuning.panel, self.element)
        self.sums = frame.scratch(tuning.block_rows * tuning.panel, self.element)
        self.tables = [frame.scratch(self.block_depth, "i64") for _ in range(2 * (self.mode == "any"))]
        self.zero = self.b.const(0, self.element, self.lanes)
        self.left_step, self.right_step = (strides[-1] for _, strides in frame.accesses[:2])
        self.column_step = frame.accesses[1][1][self.n.stop - 1]

    def widen(self, value: Register) -> Register:
        return widen(value, self.operand_dtype)

    def offset(self, access: int, dims: slice, flat: Register) -> Register:
        """How far an operand moves for a flat index over one group of dimensions."""
        return dot(unravel(flat, self.frame.sizes[dims]), self.frame.accesses[access][1][dims])

    def emit(self) -> None:
        frame, b = self.frame, self.b
        batch_sizes = frame.sizes[self.batch]

        def one_batch(number: Register, rows: Range, columns: Range) -> None:
            self.coordinates = unravel(number, batch_sizes)
            self.left_start, self.right_start = (
                start + dot(self.coordinates, strides) for start, strides in frame.accesses[:2]
            )
            if self.mode == "any":
                self._blocked(rows, columns)
                return
            few, unpacked = self.rows < self.tuning.thin_rows + 1, self._scaled_rows
            if self.mode == "across":
                few, unpacked = (self.rows < self.tuning.most_dot_rows + 1) & self.left_step.eq(1), self._dot_products
            b.branch(few, lambda: unpacked(rows, columns), lambda: self._blocked(rows, columns))

        def tile(batches: Range, rows: Range, columns: Range) -> None:
            b.loop(*batches, 1, lambda number: one_batch(number, rows, columns))

        for_each_tile(frame, [product(batch_sizes), self.rows, self.columns], tile)

    def _finish_row(self, row: Register, columns: Range, at: Register) -> None:
        """Applies the tail to the sums of one row, which start at `at`, and stores the results."""
        b, zero = self.b, self.b.const(0)
        # Every access but the operands steps through a group of dimensions as through its last one.
        before = [zero] * (self.m.stop - self.m.start - 1)
        lane_dim = self.n.stop - 1
        line = Point(self.frame, [*self.coordinates, *before, row, *before, zero], lane_dim, self.lanes)
        line.compute(uniform_instructions(self.frame))

        def vector(column: Register, mask: Register | None) -> None:
            point = line.at(lane_dim, [column], mask)
            point.known[self.result] = b.load(self.sums, at + column - columns[0], self.lanes)
            point.finish(self.frame.spec.stores)

        # Masked stores are slow without mask registers.
        b.lane_loop(*columns, self.lanes, vector, peel=self.frame.machine.vector_bytes < 64)

    def _dot_products(self, rows: Range, columns: Range) -> None:
        """Too few rows to repay packing, with both operands contiguous along k: each sum is a dot product."""
        b = self.b

        def panel(part: Range) -> None:
            def multiply(height: int, width: int) -> None:
                def strip(column: Register) -> None:
                    b.loop(*rows, height, lambda row: self._dots(rows, part, row, column, height, width))

                b.loop(*part, width, strip)

            many = self.frame.machine.registers * 3 // 4 // self.tuning.dot_rows
            b.branch(
                self.rows < self.tuning.dot_rows - 1,
                lambda: multiply(1, self.tuning.thin_depth),
                lambda: multiply(self.tuning.dot_rows, many),
            )
            b.loop(*rows, 1, lambda row: self._finish_row(row, part, (row - rows[0]) * self.tuning.panel))

        b.chunks(columns, self.tuning.panel, panel)

    def _dots(self, rows: Range, columns: Range, row: Register, column: Register, height: int, width: int) -> None:
        """Rows and columns past the end repeat the last."""
        b = self.b
        down = [(row + i).min(rows[1] - 1) for i in range(height)]
        along = [(column + i).min(columns[1] - 1) for i in range(width)]
        lefts = [self.left_start + self.offset(0, self.m, number) for number in down]
        rights = [self.right_start + number * self.column_step for number in along]

        def step(k: Register, mask: Register | None, *totals: Register) -> Registers:
            loaded = [self.widen(b.load(self.right, start + k, self.lanes, mask)) for start in rights]
            for start in rights:
                b.prefetch(self.right, start + k + self.column_step * width)
            updated = []
            for i, start in enumerate(lefts):
                vector = self.widen(b.load(self.left, start + k, self.lanes, mask))
                updated += [b.fma(vector, other, total) for other, total in zip(loaded, totals[i * width :])]
            return updated

        for i, total in enumerate(b.lane_loop(0, self.depth, self.lanes, step, [self.zero] * (height * width))):
            at = (down[i // width] - rows[0]) * self.tuning.panel + along[i % width] - columns[0]
            b.store(self.sums, at, b.fold_lanes(total, lambda x, y: b.op("arith.addf", x, y)))

    def _scaled_rows(self, rows: Range, columns: Range) -> None:
        """A few rows are bound by the speed of reading the right operand, so it is read once, in long runs."""
        b = self.b
        pitch = (b.const(self.tuning.block_rows) // self.rows * self.tuning.panel).min(self.tuning.thin_columns)

        def add_rows(part: Range, first: Register, depth: int) -> None:
            starts = [self.right_start + (first + i) * self.right_step + part[0] for i in range(depth)]

            def row(number: Register) -> None:
                left, at = self.left_start + self.offset(0, self.m, number), (number - rows[0]) * pitch
                scales = [self.widen(b.load(self.left, left + (first + i) * self.left_step)) for i in range(depth)]

                def step(i: Register, mask: Register | None) -> None:
                    total = self.zero
                    for scale, start in zip(scales, starts):
                        total = b.fma(scale, self.widen(b.load(self.right, start + i, self.lanes, mask)), total)
                        b.prefetch(self.right, start + i + self.right_step * depth)
                    b.store(self.sums, at + i, b.op("arith.addf", total, b.load(self.sums, at + i, self.lanes)))

                b.lane_loop(0, part[1] - part[0], self.lanes, step)

            b.loop(*rows, 1, row)

        def block(part: Range) -> None:
            def clear(number: Register) -> None:
                at = (number - rows[0]) * pitch
                b.loop(at, at + part[1] - part[0], self.lanes, lambda i: b.store(self.sums, i, self.zero))

            whole = self.depth - self.depth % self.tuning.thin_depth
            b.loop(*rows, 1, clear)
            b.loop(0, whole, self.tuning.thin_depth, lambda k: add_rows(part, k, self.tuning.thin_depth))
            b.loop(whole, self.depth, 1, lambda k: add_rows(part, k, 1))
            b.loop(*rows, 1, lambda number: self._finish_row(number, part, (number - rows[0]) * pitch))

        b.chunks(columns, pitch, block)

    def _blocked(self, rows: Range, columns: Range) -> None:
        b = self.b
        # Equal blocks, of whole vectors, so that no short block is left over.
        depth = self.depth.ceil_div(self.depth.ceil_div(self.block_depth)).ceil_div(self.lanes) * self.lanes

        def block(block_rows: Range, panel: Range, depths: Range) -> None:
            pack = {"unit": self._copy, "across": self._transpose, "any": self._gather}[self.mode]
            pack(panel, depths)
            ahead = self._next_block(panel, depths)

            def tile(tile_rows: Range) -> None:
                first, stop = tile_rows
                at = (first - block_rows[0]) * self.tuning.panel
                self._tile(tile_rows, panel, depths, at, ahead((first - block_rows[0]) // self.tuning.tile_rows))

                def finish() -> None:
                    b.loop(
                        first, stop, 1, lambda row: self._finish_row(row, panel, at + (row - first) * self.tuning.panel)
                    )

                b.branch(depths[1].eq(self.depth), finish)

            b.chunks(block_rows, self.tuning.tile_rows, tile)

        def panel(block_rows: Range, panel_columns: Range) -> None:
            b.chunks((b.const(0), self.depth), depth, lambda depths: block(block_rows, panel_columns, depths))

        b.chunks(
            rows,
            self.tuning.block_rows,
            lambda part: b.chunks(columns, self.tuning.panel, lambda strip: panel(part, strip)),
        )

    def _slot(self, k: Register, column: Register) -> Register:
        """Where an element of the block lies once packed: [strip of columns][k][column]."""
        return (column // self.width * self.block_depth + k) * self.width + column % self.width

    def _copy(self, panel: Range, depths: Range) -> None:
        b, count = self.b, panel[1] - panel[0]

        def row(k: Register) -> None:
            start = self.right_start + k * self.right_step + panel[0]

            def vector(i: Register, mask: Register | None) -> None:
                value = self.widen(b.load(self.right, start + i, self.lanes, mask))
                b.store(self.packed, self._slot(k - depths[0], i), value)

            b.lane_loop(0, count, self.lanes, vector)

        b.loop(*depths, 1, row)

    def _transpose(self, panel: Range, depths: Range) -> None:
        b, lanes = self.b, self.lanes

        def strip(first: Register) -> None:
            starts = [self.right_start + (first + i).min(panel[1] - 1) * self.column_step for i in range(lanes)]

            def square(k: Register, mask: Register | None) -> None:
                vectors = [self.widen(b.load(self.right, start + k, lanes, mask)) for start in starts]
                at = self._slot(k - depths[0], first - panel[0])
                for i, vector in enumerate(b.transpose(vectors)):
                    b.store(self.packed, at + i * self.width, vector)

            b.lane_loop(*depths, lanes, square, peel=False)

        b.loop(*panel, lanes, strip)

    def _fill_tables(self, depths: Range) -> None:
        """Lists each operand's offset for every k of the block, counting instead of dividing."""
        b, sizes = self.b, self.frame.sizes[self.k]

        def entry(k: Register, *counters: Register) -> Registers:
            for table, (_, strides) in zip(self.tables, self.frame.accesses):
                b.store(table, k, dot(counters, strides[self.k]).cast("arith.index_cast", "i64"))
            following, carry = [], b.const(1)
            for counter, size in zip(reversed(counters), reversed(sizes)):
                wraps = (counter + carry).eq(size)
                following.append(b.select(wraps, b.const(0), counter + carry))
                carry = b.select(wraps, b.const(1), 0)
            return following[::-1]

        b.loop(0, depths[1] - depths[0], 1, entry, unravel(depths[0], sizes))

    def _gather(self, panel: Range, depths: Range) -> None:
        b, lanes = self.b, self.lanes
        self._fill_tables(depths)

        def wide(values: Registers) -> list[Register]:
            return [b.spread(value.cast("arith.index_cast", "i64"), lanes) for value in values]

        def strip(first: Register) -> None:
            start, last = wide([first, panel[1] - 1])
            coordinates = unravel((b.iota(lanes) + start).min(last), wide(self.frame.sizes[self.n]))
            offsets = dot(coordinates, wide(self.frame.accesses[1][1][self.n]))
            # Gathers are slow. Most vectors are one run of the operand, or two, or every other element of one.
            origins = offsets - b.iota(lanes)
            lead, second = b.lane(origins, 0), b.lane(origins, lanes - 1)
            in_first, in_second = origins.eq(lead), origins.eq(second)
            slot = self._slot(b.const(0), first - panel[0])

            def fill(read: Callable[[Register], Register]) -> None:
                def one(k: Register) -> None:
                    value = read(self.right_start + b.index(b.load(self.tables[1], k)))
                    b.store(self.packed, slot + k * self.width, self.widen(value))

                b.loop(0, depths[1] - depths[0], 1, one)

            def two_runs(at: Register) -> Register:
                runs = ((lead, in_first), (second, in_second))
                return b.select(in_first, *(b.load(self.right, at + b.index(x), lanes, mask) for x, mask in runs))

            def every_other(at: Register) -> Register:
                low, high = (b.load(self.right, at + b.index(lead) + shift, lanes) for shift in (0, lanes - 1))
                return b.shuffle(low, high, [2 * i + (2 * i >= lanes) for i in range(lanes)])

            def choose(*ways: tuple[Register, Callable[[Register], Register]]) -> None:
                if not ways:
                    fill(lambda at: b.gather(self.right, at, offsets, None))
                    return
                fits = b.fold_lanes(ways[0][0].cast("arith.extui", "i8"), Register.__and__).eq(1)
                b.branch(fits, lambda: fill(ways[0][1]), lambda: choose(*ways[1:]))

            choose(
                (in_first, lambda at: b.load(self.right, at + b.index(lead), lanes)),
                (in_first | in_second, two_runs),
                ((origins - b.iota(lanes)).eq(lead), every_other),
            )

        b.loop(*panel, lanes, strip)

    def _next_block(self, panel: Range, depths: Range) -> Callable[[Register], Callable[[Register], None]]:
        """Spreads prefetches of the block that is packed next over this block's tiles and their steps."""
        b = self.b
        if self.mode == "any":
            return lambda tile: lambda k: None
        wraps = depths[1].eq(self.depth)
        column, k = b.select(wraps, panel[1], panel[0]), b.select(wraps, b.const(0), depths[1])
        start = self.right_start + column * self.column_step + k * self.right_step
        count = depths[1] - depths[0]
        per_step = self.tuning.panel // self.line

        def for_tile(tile: Register) -> Callable[[Register], None]:
            number = tile.min(self.tuning.prefetch_every - 1)
            if self.mode == "across":
                first = start + number * (self.tuning.panel // self.tuning.prefetch_every) * self.column_step
                lines = [(i // (per_step // 4), i % (per_step // 4)) for i in range(per_step)]
                origins = [first + self.column_step * row + part * self.line for row, part in lines]
                step = b.const(1)
            else:
                first = start + number * count.ceil_div(self.tuning.prefetch_every) * self.right_step
                origins = [first + i * self.line for i in range(per_step)]
                step = self.right_step

            def prefetch(k: Register) -> None:
                moved = k if self.mode == "across" else k // self.tuning.prefetch_every * step
                for origin in origins:
                    b.prefetch(self.right, origin + moved, level=2)

            return prefetch

        return for_tile

    def _tile(
        self, rows: Range, panel: Range, depths: Range, at: Register, prefetch: Callable[[Register], None]
    ) -> None:
        """Adds one block's share to the sums of a tile of rows. Rows past the end repeat the last."""
        b, count = self.b, depths[1] - depths[0]
        numbers = [(rows[0] + i).min(rows[1] - 1) for i in range(self.tuning.tile_rows)]
        starts = [self.left_start + self.offset(0, self.m, number) for number in numbers]

        def multiply(column: Register, vectors: int) -> None:
            slot = self._slot(b.const(0), column)

            def step(k: Register, moved: Register, *totals: Register) -> Registers:
                following = moved + self.left_step
                moved = b.index(b.load(self.tables[0], k)) if self.tables else moved
                row = slot + k * self.width
                loaded = [b.load(self.packed, row + v * self.lanes, self.lanes) for v in range(vectors)]
                updated = []
                for i, start in enumerate(starts):
                    scale = b.spread(self.widen(b.load(self.left, start + moved)), self.lanes)
                    updated += [b.fma(scale, vector, totals[i * vectors + v]) for v, vector in enumerate(loaded)]
                return [following, *updated]

            def run(first: Register, moved: Register, *totals: Register) -> Registers:
                prefetch(first)
                return b.loop(first, (first + self.tuning.prefetch_every).min(count), 1, step, [moved, *totals])

            zeros = [self.zero] * (self.tuning.tile_rows * vectors)
            totals = b.loop(0, count, self.tuning.prefetch_every, run, [depths[0] * self.left_step, *zeros])[1:]
            self._accumulate(self.sums, totals, vectors, at + column, depths[0].eq(0))

        def strip(column: Register) -> None:
            def choose(vectors: int) -> None:
                if vectors == 1:
                    multiply(column, 1)
                    return
                needed = b.const((vectors - 1) * self.lanes) < panel[1] - panel[0] - column
                b.branch(needed, lambda: multiply(column, vectors), lambda: choose(vectors - 1))

            choose(self.vectors)

        b.loop(0, panel[1] - panel[0], self.width, strip)

    def _accumulate(self, sums: Memory, totals: Registers, vectors: int, at: Register, first: Register) -> None:
        b = self.b
        places = [at + (i // vectors * self.tuning.panel + i % vectors * self.lanes) for i in range(len(totals))]

        def store(add: bool) -> None:
            for place, total in zip(places, totals):
                b.store(sums, place, b.op("arith.addf", total, b.load(sums, place, self.lanes)) if add else total)

        b.branch(first, lambda: store(False), lambda: store(True))
