"""The CPU's matrix product, with the kernel's elementwise tail applied to each tile as it is finished.

The right operand is packed a panel at a time into a block that stays in the L2 cache, while the next
block is prefetched; the left one is read where it lies. Packing gathers through any strides, which is
how convolutions and their gradients run here without an im2col buffer. `thin` takes products of few rows.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ...core.spec import Kind, Spec
from ..builder import Memory, Register, Registers, bytes_of, dot, unravel
from ..frame import Frame
from . import thin
from .product import Product
from .tiles import CpuSchedule, Range, Tiling


class Tuning(NamedTuple):
    """The sizes of a product's blocks and tiles."""

    # A packed block has `panel` columns of `block_bytes` each, and serves `block_rows` rows, `tile_rows` at a time.
    panel: int = 64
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
        if (few := thin.cut(spec, whole, wanted, threads)) is not None:
            return few
        tiling = whole.cut(0, 1, wanted).cut(2, tuning.panel, wanted)
        # Tiles that share columns each pack them, so rows are cut last, and only to feed every thread.
        if (tiling.tiles % threads == 0 and columns % tuning.panel == 0) or tiling.tiles >= 4 * threads:
            return tiling
        return tiling.cut(1, tuning.tile_rows, tiling.tiles * threads)

    def emit(self, frame: Frame) -> None:
        _Product(frame, self.tuning).emit()


class _Product(Product):
    def __init__(self, frame: Frame, tuning: Tuning) -> None:
        super().__init__(frame, tuning.block_rows * tuning.panel)
        self.tuning, size = tuning, bytes_of(self.element)
        # Accumulators fill three quarters of the registers.
        self.vectors = frame.machine.registers // 8
        self.width = self.lanes * self.vectors
        self.block_depth = tuning.block_bytes // size
        self.line = 64 // size
        self.packed = frame.scratch(self.block_depth * tuning.panel, self.element)
        self.tables = [frame.scratch(self.block_depth, "i64") for _ in range(2 * (self.mode == "any"))]

    def multiply(self, rows: Range, columns: Range) -> None:
        thin.multiply_if_few_rows(self, rows, columns, lambda: self._blocked(rows, columns))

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
                        first, stop, 1, lambda row: self.finish_row(row, panel, at + (row - first) * self.tuning.panel)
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
