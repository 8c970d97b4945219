"""The CPU's matrix product of 16-bit floats and of bytes, with the dot instructions that the target has.

Both operands are copied a block at a time into scratch that stays in the L2 cache, as the words that those
instructions take. So no operand is ever widened whole. `thin` takes products of few rows.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ...core.elements import ELEMENTS
from ...core.spec import Kind, Spec
from ...core.target import Target
from ..builder import Register, Registers, bytes_of, product
from ..frame import Frame
from . import arithmetic, thin
from .product import Product
from .staging import Operand, one_sum, operands, stage_across, stage_line
from .tiles import LINE_BYTES, CpuSchedule, Range, Tiling

# The instruction for bfloat16 takes subnormal numbers for zero. PyTorch uses it for more multiplications than this.
_EXACT_MULTIPLICATIONS = 16**3


class Tuning(NamedTuple):
    """A block has `rows` by `columns` sums, `words` deep. Its columns are packed a `panel` at a time."""

    rows: int = 258
    columns: int = 192
    words: int = 192
    panel: int = 64
    tile_rows: int = 6
    # The most cache lines of the next panel that are prefetched before a tile.
    burst: int = 96


@dataclass(eq=False)
class CpuLowPrecision(CpuSchedule):
    """Tiles of batch, m and n."""

    kind: Kind = "matmul"
    tuning: Tuning = field(default_factory=Tuning)

    def accepts(self, spec: Spec, target: Target) -> bool:
        if not super().accepts(spec, target):
            return False
        # Operands of bytes come with one dimension of k. A convolution's floats have several.
        size = ELEMENTS[[node for node in spec.nodes if node.op == "load"][1].dtype].size
        return size == 1 or (size == 2 and spec.accesses[1].step != "any")

    def extents(self, spec: Spec, sizes: Sequence[int]) -> tuple[int, ...]:
        return tuple(spec.extents(sizes)[:3])

    def microseconds(self, spec: Spec, sizes: Sequence[int]) -> float:
        batch, m, n, k = spec.extents(sizes)
        return batch * n * (k * (m / 60e3 + 1 / 5e3) + m / 3e3)

    def cut(self, spec: Spec, whole: Tiling, wanted: int, threads: int) -> Tiling:
        if (few := thin.cut(spec, whole, wanted, threads)) is not None:
            return few
        # Each tile copies its share of both operands, so they are no smaller than a block unless threads would idle.
        tuning, tiling = self.tuning, whole.cut(0, 1, wanted)
        (_, rows, columns), most = tiling.sizes, max(1, wanted // tiling.tiles)

        def cost(candidate: Tiling) -> float:
            _, height, width = candidate.sizes
            copies = 16 * width * -(-height // tuning.rows) + 6 * height * -(-width // tuning.columns)
            # The threads finish within about half a tile of each other.
            return (height * width + copies) * (-(-candidate.tiles // threads) + 0.1)

        down = range(1, min(most, max(threads, -(-rows // tuning.rows))) + 1)
        cuts = [tiling.cut(1, tuning.tile_rows, tiling.tiles * count) for count in down]
        along = range(1, min(most, -(-columns // 16)) + 1)
        return min(
            (x.cut(2, 16, x.tiles * count) for x in cuts for count in along[: most // (x.tiles // tiling.tiles)]),
            key=cost,
        )

    def emit(self, frame: Frame) -> None:
        _Blocked(frame, self.tuning).emit()


class _Blocked(Product):
    def __init__(self, frame: Frame, tuning: Tuning) -> None:
        super().__init__(frame, tuning.rows * tuning.columns)
        self.tuning = tuning
        self.how = arithmetic.fastest(frame.machine, self.operand_dtype, self.element)
        # Where one side must be unsigned and neither is, 128 is added to the right one, and taken from the sums.
        self.shifted = self.how.factor == "i8" and self.operand_dtype == "si8"
        self.vectors = frame.machine.registers // 8
        self.width = self.lanes * self.vectors
        # The staged rows, or the staged words of adjacent rows, lie an odd number of cache lines apart.
        self.row_pitch, self.word_pitch = ((-(-count // 16) | 1) * 16 for count in (tuning.words, tuning.rows))
        self.staged = frame.scratch(max(tuning.rows * self.row_pitch, tuning.words * self.word_pitch), self.element)
        self.packed = frame.scratch(tuning.words * tuning.panel, self.element)
        self.unturned = frame.scratch(self.lanes * self.row_pitch, self.element)
        self.first_sums = frame.scratch(tuning.rows, self.element)

    def multiply(self, rows: Range, columns: Range) -> None:
        def fast() -> None:
            thin.multiply_if_few_rows(self, rows, columns, lambda: self._blocked(rows, columns))

        if self.how.flushes:
            small = product(self.frame.sizes) < _EXACT_MULTIPLICATIONS + 1
            self.b.branch(small, lambda: self.b.loop(*rows, 1, lambda row: self._exact_row(row, columns)), fast)
        else:
            fast()

    def _exact_row(self, row: Register, columns: Range) -> None:
        b = self.b

        def one(column: Register) -> None:
            total = one_sum(self, row, column, (b.const(0), self.depth), b.const(0, self.element))
            b.store(self.sums, column - columns[0], total)

        b.loop(*columns, 1, one)
        self.finish_row(row, columns, b.const(0))

    def _blocked(self, rows: Range, columns: Range) -> None:
        b, tuning, span = self.b, self.tuning, self.lanes * self.how.group

        def equal_parts(count: Register, most: int, unit: int) -> Register:
            return count.ceil_div(count.ceil_div(most)).ceil_div(unit) * unit

        depth = equal_parts(self.depth, tuning.words * self.how.group, span)

        def block(block_rows: Range, block_columns: Range, depths: Range) -> None:
            steps = self._stage(block_rows, depths)

            def panel(part: Range) -> None:
                self._pack(part, depths)
                wraps, ends = part[1].eq(block_columns[1]), depths[1].eq(self.depth)
                column = b.select(ends, part[1], b.select(wraps, block_columns[0], part[1]))
                k = b.select(wraps, b.select(ends, b.const(0), depths[1]), depths[0])
                tiles = (block_rows[1] - block_rows[0]).ceil_div(tuning.tile_rows)

                def tile(tile_rows: Range) -> None:
                    first = tile_rows[0] - block_rows[0]
                    at = first * tuning.columns + part[0] - block_columns[0]

                    def finish(row: Register) -> None:
                        self.finish_row(row, part, at + (row - tile_rows[0]) * tuning.columns)

                    self._prefetch(column, k, depth, first // tuning.tile_rows, tiles)
                    self._tile(first, steps, part[1] - part[0], depths, at)
                    b.branch(ends, lambda: b.loop(*tile_rows, 1, finish))

                b.chunks(block_rows, tuning.tile_rows, tile)

            b.chunks(block_columns, tuning.panel, panel)

        def sums(block_rows: Range, block_columns: Range) -> None:
            b.chunks((b.const(0), self.depth), depth, lambda depths: block(block_rows, block_columns, depths))

        height = equal_parts(rows[1] - rows[0], tuning.rows, tuning.tile_rows)
        b.chunks(rows, height, lambda part: b.chunks(columns, tuning.columns, lambda strip: sums(part, strip)))

    def _stage(self, rows: Range, depths: Range) -> Registers:
        """Copies a block of the left operand in the order that it lies in. Returns the steps by row and by word."""
        b, left = self.b, operands(self)[0]
        count, words = rows[1] - rows[0], (depths[1] - depths[0]).ceil_div(self.how.group)
        # The last tile may read rows past the end, and they must not be slow numbers.
        padded = count.ceil_div(self.tuning.tile_rows) * self.tuning.tile_rows

        def by_rows() -> Registers:
            def row(number: Register) -> None:
                def put(word: Register, found: Register) -> None:
                    b.store(self.staged, number * self.row_pitch + word, found)

                stage_line(self, self.how, left, (rows[0] + number).min(rows[1] - 1), depths, put)

            b.loop(0, padded, 1, row)
            return [b.const(self.row_pitch), b.const(1)]

        def by_words() -> Registers:
            def put(word: Register, row: Register, found: Register) -> None:
                b.store(self.staged, word * self.word_pitch + row, found)

            b.loop(0, words, 1, lambda word: put(word, padded - padded.min(self.lanes), self.zero))
            stage_across(self, self.how, left, rows, depths, put)
            return [b.const(1), b.const(self.word_pitch)]

        if self.mode == "any" or self.shifted:
            steps = by_rows()
        else:
            adjacent = self.frame.accesses[0][1][self.m.start].eq(1)
            steps = b.branch(adjacent, by_words, by_rows, [count, count])
        if self.shifted:
            b.loop(0, padded, 1, lambda row: self._take_shift(row, words))
        return steps

    def _take_shift(self, row: Register, words: Register) -> None:
        """A row's sums start at -128 times the sum of its elements."""
        b, shift = self.b, self.b.const(-0x7F7F7F80, "i32", self.lanes)

        def step(word: Register, mask: Register | None, total: Register) -> Registers:
            found = b.load(self.staged, row * self.row_pitch + word, self.lanes, mask)
            return [self.how.multiply_add(shift, found, total)]

        (total,) = b.lane_loop(0, words, self.lanes, step, [self.zero], peel=False)
        b.store(self.first_sums, row, b.const(0, "i32") - b.fold_lanes(total, self.how.add))

    def _pack(self, panel: Range, depths: Range) -> None:
        """Lays a panel of the right operand out as [strip of columns][word][column]."""
        b, right = self.b, operands(self)[1]

        def put(word: Register, column: Register, found: Register) -> None:
            if self.shifted:
                found = b.op("arith.xori", found, b.like(-0x7F7F7F80, found))
            b.store(
                self.packed, (column // self.width * self.tuning.words + word) * self.width + column % self.width, found
            )

        def turn(first: Register) -> None:
            def square(word: Register) -> None:
                found = [b.load(self.unturned, word + i * self.row_pitch, self.lanes) for i in range(self.lanes)]
                for i, vector in enumerate(b.transpose(found)):
                    put(word + i, first - panel[0], vector)

            b.loop(0, self.lanes, 1, lambda i: self._copy_column(right, (first + i).min(panel[1] - 1), depths, i))
            b.loop(0, (depths[1] - depths[0]).ceil_div(self.how.group), self.lanes, square)

        if self.mode == "unit":
            stage_across(self, self.how, right, panel, depths, put)
        else:
            b.loop(*panel, self.lanes, turn)

    def _copy_column(self, right: Operand, column: Register, depths: Range, line: Register) -> None:
        def put(word: Register, found: Register) -> None:
            self.b.store(self.unturned, line * self.row_pitch + word, found)

        stage_line(self, self.how, right, column, depths, put)

    def _prefetch(self, column: Register, k: Register, depth: Register, tile: Register, tiles: Register) -> None:
        """Prefetches one tile's share of the panel that starts at `column` and `k`, which is packed next."""
        if self.mode == "any":
            return
        b, line = self.b, LINE_BYTES // bytes_of(self.right.element)
        start, panel = self.right_start + column * self.column_step + k * self.right_step, b.const(self.tuning.panel)
        runs, length, apart = (
            (depth, panel, self.right_step) if self.mode == "unit" else (panel, depth, self.column_step)
        )
        share = runs.ceil_div(tiles).min(b.const(self.tuning.burst * line) // length)

        def run(number: Register) -> None:
            b.loop(0, length, line, lambda i: b.prefetch(self.right, start + number * apart + i, level=2))

        b.loop(tile * share, (tile * share + share).min(runs), 1, run)

    def _tile(self, first: Register, steps: Registers, count: Register, depths: Range, at: Register) -> None:
        """Adds one block's share to the sums of a tile of staged rows, in a panel of `count` columns."""
        b, height, words = self.b, self.tuning.tile_rows, (depths[1] - depths[0]).ceil_div(self.how.group)
        starts = [(first + i) * steps[0] for i in range(height)]

        def multiply(column: Register, vectors: int) -> None:
            def step(word: Register, *totals: Register) -> Registers:
                row = column * self.tuning.words + word * self.width
                loaded = [b.load(self.packed, row + v * self.lanes, self.lanes) for v in range(vectors)]
                updated = []
                for i, start in enumerate(starts):
                    scale = b.spread(b.load(self.staged, start + word * steps[1]), self.lanes)
                    pairs = [(x, scale) if self.shifted else (scale, x) for x in loaded]
                    updated += [self.how.multiply_add(*pair, totals[i * vectors + v]) for v, pair in enumerate(pairs)]
                return updated

            initial = [self.zero] * height
            if self.shifted:
                initial = [b.spread(b.load(self.first_sums, first + i), self.lanes) for i in range(height)]
            totals = b.loop(0, words, 1, step, [x for x in initial for _ in range(vectors)])
            places = [
                at + column + (i * self.tuning.columns + v * self.lanes) for i in range(height) for v in range(vectors)
            ]

            def store(add: bool) -> None:
                for place, total in zip(places, totals):
                    b.store(
                        self.sums, place, self.how.add(total, b.load(self.sums, place, self.lanes)) if add else total
                    )

            b.branch(depths[0].eq(0), lambda: store(False), lambda: store(True))

        def strip(column: Register) -> None:
            def choose(vectors: int) -> None:
                if vectors == 1:
                    multiply(column, 1)
                    return
                needed = b.const((vectors - 1) * self.lanes) < count - column
                b.branch(needed, lambda: multiply(column, vectors), lambda: choose(vectors - 1))

            choose(self.vectors)

        b.loop(0, count, self.width, strip)
