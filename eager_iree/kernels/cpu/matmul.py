"""The CPU's matrix product, with the kernel's elementwise tail applied to each tile as it is finished.

The right operand is packed a panel at a time into a block that stays in the L2 cache, while the next
block is prefetched; the left one is read where it lies. `thin` takes products of few rows.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ...core.spec import Kind, Spec
from ..builder import Memory, Register, Registers, bytes_of, dot, product, unravel
from ..frame import Frame
from ..point import Point, uniform_instructions
from . import thin
from .packing import Packer
from .product import Product
from .runs import for_each_run, list_moves, run_length
from .tiles import CpuSchedule, Range, Tiling


class Tuning(NamedTuple):
    """The sizes of a product's blocks and tiles."""

    # A packed block has `panel` columns of `block_bytes` each, and serves `block_rows` rows, `tile_rows` at a time.
    panel: int = 64
    # A block of few rows is wider, so that the tail has longer rows to finish.
    most_panel: int = 512
    block_bytes: int = 1024
    block_rows: int = 510
    tile_rows: int = 6
    prefetch_every: int = 16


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
        columns, tuning = whole.sizes[2], self.tuning
        if self.kind == "matmul" and (few := thin.cut(spec, whole, wanted, threads)) is not None:
            return few
        tiling = whole.cut(0, 1, wanted).cut(2, tuning.panel, wanted)
        # Tiles that share columns each pack them, so rows are cut last, and only to feed every thread.
        if (tiling.tiles % threads == 0 and columns % tuning.panel == 0) or tiling.tiles >= 4 * threads:
            return tiling
        return tiling.cut(1, tuning.tile_rows, tiling.tiles * threads)

    def emit(self, frame: Frame) -> None:
        (_Product if self.kind == "matmul" else _Windows)(frame, self.tuning).emit()


class _Product(Product):
    def __init__(self, frame: Frame, tuning: Tuning) -> None:
        super().__init__(frame, (tuning.block_rows + 1) * tuning.panel)
        self.tuning, size = tuning, bytes_of(self.element)
        # Accumulators fill three quarters of the registers.
        self.vectors = frame.machine.registers // 8
        self.width = self.lanes * self.vectors
        self.line, deepest = 64 // size, tuning.block_bytes // size
        self.packer = Packer(self, self.width, deepest, tuning.panel, tuning.most_panel)
        # Where several dimensions make up k or m, a table has the left operand's offset for each point of a block.
        self.flat = self.k.stop - self.k.start == 1 or frame.spec.accesses[0].step == "unit"
        self.moves = None if self.flat else frame.scratch(deepest, "i64")
        self.most_spare = self.lanes // 4
        self.spare = frame.scratch(max(self.most_spare, 1) * deepest, self.element)
        self.below = frame.accesses[0][1][self.m.stop - 1] * tuning.tile_rows
        self.starts = frame.scratch(tuning.block_rows, "i64") if self.m.stop - self.m.start > 1 else None

    def multiply(self, rows: Range, columns: Range) -> None:
        thin.multiply_if_few_rows(self, rows, columns, lambda: self.blocked(rows, columns))

    def finish(self, rows: Range, columns: Range, at: Register) -> None:
        """Applies the tail to the sums of a tile, which start at `at`."""
        self.b.loop(*rows, 1, lambda row: self.finish_row(row, columns, at + (row - rows[0]) * self.packer.panel))

    def blocked(self, rows: Range, columns: Range) -> None:
        b, packer = self.b, self.packer

        def block(block_rows: Range, panel: Range, depths: Range) -> None:
            packer.pack(panel, depths)
            self._list(self.moves, self.k, depths)
            ahead, wide = self._next_block(panel, depths), (panel[0], self._set_aside(panel, depths))

            def tile(tile_rows: Range) -> None:
                above = tile_rows[0] - block_rows[0]
                # Sums that wait for no further block all use the same place, which stays in the L1 cache.
                at = b.select(packer.depth < self.depth, above * packer.panel, 0)
                starts = self._starts(block_rows, tile_rows)
                self._tile(starts, tile_rows, wide, depths, at, ahead(above // self.tuning.tile_rows))
                b.loop(wide[1], panel[1], 1, lambda i: self._dots(starts, i - wide[1], depths, at + i - panel[0]))
                b.branch(depths[1].eq(self.depth), lambda: self.finish(tile_rows, panel, at))

            b.chunks(block_rows, self.tuning.tile_rows, tile)

        def band(block_rows: Range) -> None:
            def panel(part: Range) -> None:
                b.chunks((b.const(0), self.depth), packer.depth, lambda depths: block(block_rows, part, depths))

            self._list(self.starts, self.m, block_rows)
            b.chunks(columns, packer.panel, panel)

        b.chunks(rows, self.tuning.block_rows, band)

    def _set_aside(self, panel: Range, depths: Range) -> Register:
        """A last vector of few columns would be mostly idle. Lays those out along k instead, and gives the first."""
        b, count, spare = self.b, depths[1] - depths[0], (panel[1] - panel[0]) % self.lanes
        if not self.flat:
            return panel[1]
        pays = (spare < self.most_spare + 1) & self.left_step.eq(1) & (spare * self.lanes < count)
        first = panel[1] - b.select(pays, spare, 0)

        def column(number: Register) -> None:
            slot, to = self.packer.slot(0, number - panel[0]), (number - first) * self.packer.depth
            b.loop(0, count, 1, lambda k: b.store(self.spare, to + k, b.load(self.packer.block, slot + k * self.width)))

        b.loop(first, panel[1], 1, column)
        return first

    def _dots(self, starts: Registers, number: Register, depths: Range, at: Register) -> None:
        """Adds one block's share to a tile's sums for a column that was set aside."""
        b = self.b

        def step(k: Register, mask: Register | None, *totals: Register) -> Registers:
            column = b.load(self.spare, number * self.packer.depth + k - depths[0], self.lanes, mask)
            rows = [self.widen(b.load(self.left, start + k, self.lanes, mask)) for start in starts]
            for start in starts:
                b.prefetch(self.left, start + (k + self.below))
            return [b.fma(row, column, total) for row, total in zip(rows, totals)]

        for i, total in enumerate(b.lane_loop(*depths, self.lanes, step, [self.zero] * len(starts))):
            place, share = at + self.packer.panel * i, b.fold_lanes(total, lambda x, y: b.op("arith.addf", x, y))
            b.store(
                self.sums, place, b.select(depths[0].eq(0), share, b.op("arith.addf", share, b.load(self.sums, place)))
            )

    def _prefetch_tail(self, row: Register, column: Register, vectors: int) -> None:
        """What the tail will read and write along one row."""
        frame, spec, zero = self.frame, self.frame.spec, self.b.const(0)
        coordinates = [*self.coordinates, *[zero] * (self.n.stop - self.m.start)]
        coordinates[self.m.stop - 1], coordinates[self.n.stop - 1] = row, column
        loads = [node.attr for node in spec.nodes if node.op == "load"][2:]
        for binding, access in loads + [(store.binding, store.access) for store in spec.stores]:
            if access is not None and spec.accesses[access].step == "unit":
                memory, (offset, strides) = frame.bindings[binding], frame.accesses[access]
                start = offset + dot(coordinates, strides)
                for i in range(0, vectors * self.lanes, 64 // bytes_of(memory.element)):
                    self.b.prefetch(memory, start + i, level=2)

    def _list(self, table: Memory | None, dims: slice, part: Range) -> None:
        if table is not None:
            list_moves([(table, self.frame.accesses[0][1][dims])], self.frame.sizes[dims], part[0], part[1] - part[0])

    def _starts(self, block_rows: Range, rows: Range) -> Registers:
        """Where each row of a tile starts in the left operand. Rows past the end repeat the last."""
        numbers = [(rows[0] + i).min(rows[1] - 1) for i in range(self.tuning.tile_rows)]
        if self.starts is None:
            return [self.left_start + self.offset(0, self.m, number) for number in numbers]
        return [self.left_start + self.b.index(self.b.load(self.starts, number - block_rows[0])) for number in numbers]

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
        self,
        starts: Registers,
        rows: Range,
        panel: Range,
        depths: Range,
        at: Register,
        prefetch: Callable[[Register], None],
    ) -> None:
        """Adds one block's share to the sums of a tile of rows."""
        b, count = self.b, depths[1] - depths[0]
        # In the last block, each run of steps prefetches for the tail of this many rows.
        runs = count.ceil_div(self.tuning.prefetch_every)
        share = b.select(depths[1].eq(self.depth), b.const(self.tuning.tile_rows).ceil_div(runs), 0)

        def move(k: Register, moved: Register) -> Register:
            return moved if self.moves is None else b.index(b.load(self.moves, k))

        def multiply(column: Register, vectors: int) -> None:
            slot = self.packer.slot(0, column)

            def step(k: Register, moved: Register, *totals: Register) -> Registers:
                row, along = slot + k * self.width, move(k, moved)
                loaded = [b.load(self.packer.block, row + v * self.lanes, self.lanes) for v in range(vectors)]
                updated = []
                for i, start in enumerate(starts):
                    scale = b.spread(self.widen(b.load(self.left, start + along)), self.lanes)
                    updated += [b.fma(scale, vector, totals[i * vectors + v]) for v, vector in enumerate(loaded)]
                return [moved + self.left_step, *updated]

            def run(first: Register, moved: Register, *totals: Register) -> Registers:
                prefetch(first)
                for start in starts:
                    b.prefetch(self.left, start + (move(first, moved) + self.below))
                row = rows[0] + first // self.tuning.prefetch_every * share
                b.loop(row, (row + share).min(rows[1]), 1, lambda i: self._prefetch_tail(i, panel[0] + column, vectors))
                return b.loop(first, (first + self.tuning.prefetch_every).min(count), 1, step, [moved, *totals])

            zeros = [self.zero] * (self.tuning.tile_rows * vectors)
            totals = b.loop(0, count, self.tuning.prefetch_every, run, [depths[0] * self.left_step, *zeros])[1:]
            self._accumulate(totals, vectors, at + column, depths[0].eq(0))

        def strip(column: Register) -> None:
            def choose(vectors: int) -> None:
                if vectors == 1:
                    multiply(column, 1)
                    return
                needed = b.const((vectors - 1) * self.lanes) < panel[1] - panel[0] - column
                b.branch(needed, lambda: multiply(column, vectors), lambda: choose(vectors - 1))

            choose(self.vectors)

        b.loop(0, panel[1] - panel[0], self.width, strip)

    def _accumulate(self, totals: Registers, vectors: int, at: Register, first: Register) -> None:
        b, sums = self.b, self.sums
        places = [at + self.packer.panel * (i // vectors) + i % vectors * self.lanes for i in range(len(totals))]

        def store(add: bool) -> None:
            for place, total in zip(places, totals):
                b.store(sums, place, b.op("arith.addf", total, b.load(sums, place, self.lanes)) if add else total)

        b.branch(first, lambda: store(False), lambda: store(True))


class _Windows(_Product):
    """A convolution. The tail's accesses may step unevenly through m and n, though most often they do not."""

    def multiply(self, rows: Range, columns: Range) -> None:
        self.blocked(rows, columns)

    def _is_even(self, dims: slice) -> Register:
        frame = self.frame
        tail = [strides[dims] for _, strides in frame.accesses[2 + len(self.packer.bounds) :]]
        return run_length(frame.sizes[dims], tail).eq(product(frame.sizes[dims]))

    def _coordinates(self, dims: slice, flat: Register) -> Registers:
        sizes = self.frame.sizes[dims]
        even = [*[self.b.const(0)] * (len(sizes) - 1), flat]
        if len(sizes) == 1:
            return even
        return self.b.branch(self._is_even(dims), lambda: even, lambda: unravel(flat, sizes), even)

    def finish(self, rows: Range, columns: Range, at: Register) -> None:
        b, frame, lane_dim = self.b, self.frame, self.n.stop - 1

        def run(part: Range) -> None:
            place = self._coordinates(self.n, part[0])

            def row(number: Register) -> None:
                line = Point(
                    frame, [*self.coordinates, *self._coordinates(self.m, number), *place], lane_dim, self.lanes
                )
                line.compute(uniform_instructions(frame))
                first = at + (number - rows[0]) * self.packer.panel + part[0] - columns[0]

                def vector(i: Register, mask: Register | None) -> None:
                    point = line.at(lane_dim, [place[-1] + i], mask)
                    point.known[self.result] = b.load(self.sums, first + i, self.lanes)
                    point.finish(frame.spec.stores)

                b.lane_loop(0, part[1] - part[0], self.lanes, vector, peel=frame.machine.vector_bytes < 64)

            b.loop(*rows, 1, row)

        for_each_run(columns, b.select(self._is_even(self.n), self.columns, frame.sizes[lane_dim]), run)
