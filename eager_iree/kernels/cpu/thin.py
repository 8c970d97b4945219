"""Products of few rows, which are bound by the speed of reading the right operand. They pack nothing."""

from collections.abc import Callable
from typing import NamedTuple

from ...core.spec import Spec
from ..builder import Register, Registers
from .product import Product
from .tiles import Range, Tiling


class Tuning(NamedTuple):
    """Which products have few rows, and the sizes of their tiles."""

    panel: int = 64
    # Up to `thin_rows` rows scale and add the right operand's rows, `thin_depth` at a time.
    thin_rows: int = 4
    thin_depth: int = 8
    thin_columns: int = 8192
    # Up to `most_dot_rows` rows take dot products with its columns, `dot_rows` at a time.
    dot_rows: int = 4
    most_dot_rows: int = 24


_TUNING = Tuning()


def cut(spec: Spec, whole: Tiling, wanted: int, threads: int) -> Tiling | None:
    """The tiles of a product that has few rows, where they differ from a blocked product's."""
    if whole.sizes[1] <= _TUNING.thin_rows and spec.accesses[1].step == "unit":
        # Long runs of each row of the right operand stream best.
        return whole.cut(0, 1, threads).cut(2, _TUNING.panel, threads)
    return None


def multiply_if_few_rows(p: Product, rows: Range, columns: Range, otherwise: Callable[[], None]) -> None:
    """Writes one tile, with the code of `otherwise` for the launches that have many rows."""
    if p.mode == "any":
        otherwise()
        return
    thin = _Thin(p, _TUNING)
    few, unpacked = p.rows < _TUNING.thin_rows + 1, thin.scaled_rows
    if p.mode == "across":
        few, unpacked = (p.rows < _TUNING.most_dot_rows + 1) & p.left_step.eq(1), thin.dot_products
    p.b.branch(few, lambda: unpacked(rows, columns), otherwise)


class _Thin:
    def __init__(self, product: Product, tuning: Tuning) -> None:
        self.product, self.tuning = product, tuning

    def dot_products(self, rows: Range, columns: Range) -> None:
        """Too few rows to repay packing, with both operands contiguous along k: each sum is a dot product."""
        p, b = self.product, self.product.b

        def panel(part: Range) -> None:
            def multiply(height: int, width: int) -> None:
                def strip(column: Register) -> None:
                    b.loop(*rows, height, lambda row: self._dots(rows, part, row, column, height, width))

                b.loop(*part, width, strip)

            many = p.frame.machine.registers * 3 // 4 // self.tuning.dot_rows
            b.branch(
                p.rows < self.tuning.dot_rows - 1,
                lambda: multiply(1, self.tuning.thin_depth),
                lambda: multiply(self.tuning.dot_rows, many),
            )
            b.loop(*rows, 1, lambda row: p.finish_row(row, part, (row - rows[0]) * self.tuning.panel))

        b.chunks(columns, self.tuning.panel, panel)

    def _dots(self, rows: Range, columns: Range, row: Register, column: Register, height: int, width: int) -> None:
        """Rows and columns past the end repeat the last."""
        p, b = self.product, self.product.b
        down = [(row + i).min(rows[1] - 1) for i in range(height)]
        along = [(column + i).min(columns[1] - 1) for i in range(width)]
        lefts = [p.left_start + p.offset(0, p.m, number) for number in down]
        rights = [p.right_start + number * p.column_step for number in along]

        def step(k: Register, mask: Register | None, *totals: Register) -> Registers:
            loaded = [p.widen(b.load(p.right, start + k, p.lanes, mask)) for start in rights]
            for start in rights:
                b.prefetch(p.right, start + k + p.column_step * width)
            updated = []
            for i, start in enumerate(lefts):
                vector = p.widen(b.load(p.left, start + k, p.lanes, mask))
                updated += [b.fma(vector, other, total) for other, total in zip(loaded, totals[i * width :])]
            return updated

        for i, total in enumerate(b.lane_loop(0, p.depth, p.lanes, step, [p.zero] * (height * width))):
            at = (down[i // width] - rows[0]) * self.tuning.panel + along[i % width] - columns[0]
            b.store(p.sums, at, b.fold_lanes(total, lambda x, y: b.op("arith.addf", x, y)))

    def scaled_rows(self, rows: Range, columns: Range) -> None:
        """A few rows are bound by the speed of reading the right operand, so it is read once, in long runs."""
        p, b = self.product, self.product.b
        pitch = (b.const(p.capacity // self.tuning.panel) // p.rows * self.tuning.panel).min(self.tuning.thin_columns)

        def add_rows(part: Range, first: Register, depth: int) -> None:
            starts = [p.right_start + (first + i) * p.right_step + part[0] for i in range(depth)]

            def row(number: Register) -> None:
                left, at = p.left_start + p.offset(0, p.m, number), (number - rows[0]) * pitch
                scales = [p.widen(b.load(p.left, left + (first + i) * p.left_step)) for i in range(depth)]

                def step(i: Register, mask: Register | None) -> None:
                    total = p.zero
                    for scale, start in zip(scales, starts):
                        total = b.fma(scale, p.widen(b.load(p.right, start + i, p.lanes, mask)), total)
                        b.prefetch(p.right, start + i + p.right_step * depth)
                    b.store(p.sums, at + i, b.op("arith.addf", total, b.load(p.sums, at + i, p.lanes)))

                b.lane_loop(0, part[1] - part[0], p.lanes, step)

            b.loop(*rows, 1, row)

        def block(part: Range) -> None:
            def clear(number: Register) -> None:
                at = (number - rows[0]) * pitch
                b.loop(at, at + part[1] - part[0], p.lanes, lambda i: b.store(p.sums, i, p.zero))

            whole = p.depth - p.depth % self.tuning.thin_depth
            b.loop(*rows, 1, clear)
            b.loop(0, whole, self.tuning.thin_depth, lambda k: add_rows(part, k, self.tuning.thin_depth))
            b.loop(whole, p.depth, 1, lambda k: add_rows(part, k, 1))
            b.loop(*rows, 1, lambda number: p.finish_row(number, part, (number - rows[0]) * pitch))

        b.chunks(columns, pitch, block)
