"""The CPU's product with weights of four bits, which have a scale and a zero for each group along k.

A block of columns lies as one run of bytes for each k, and each byte holds two columns. A few rows multiply the
nibbles as they stream by, and scale each group's sums. More rows share a panel that is dequantised into scratch.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ...core.spec import Kind, Spec
from ..builder import Register, Registers, bytes_of, dot
from ..frame import Frame
from ..point import Point, Ramp, widen
from . import arithmetic
from .tiles import LINE_BYTES, CpuSchedule, Range, Tiling, for_each_tile


class Tuning(NamedTuple):
    """Up to `few_rows` rows are multiplied one by one. A panel is `depth` deep, and serves `block_rows` rows."""

    few_rows: int = 4
    depth: int = 256
    block_rows: int = 504
    # A lone row takes this many steps along k at a time, and prefetches this far ahead.
    unroll: int = 4
    ahead_bytes: int = 2048


@dataclass(eq=False)
class CpuQuantized(CpuSchedule):
    """Tiles of blocks and rows."""

    kind: Kind = "quantized"
    tuning: Tuning = field(default_factory=Tuning)

    def extents(self, spec: Spec, sizes: Sequence[int]) -> tuple[int, ...]:
        return 1, sizes[1], sizes[0]

    def microseconds(self, spec: Spec, sizes: Sequence[int]) -> float:
        outer, depth = spec.extents(sizes)
        return outer * depth / 30e3

    def cut(self, spec: Spec, whole: Tiling, wanted: int, threads: int) -> Tiling:
        tiling = whole.cut(1, 1, min(wanted, 4 * threads))
        return tiling if tiling.tiles >= threads else tiling.cut(2, 12, threads)

    def emit(self, frame: Frame) -> None:
        _Product(frame, self.tuning).emit()


class _Product:
    """A *strip* is two vectors of a block's bytes. Its four vectors of columns are in the order [vector][nibble]."""

    def __init__(self, frame: Frame, tuning: Tuning) -> None:
        self.frame, self.b, self.tuning = frame, frame.builder, tuning
        self.rows, self.blocks, self.halves, self.bytes, self.groups, self.group = frame.sizes
        self.left, self.right, self.scales, self.zeros = (node for node in frame.spec.nodes if node.op == "load")
        self.result = [found.op for found in frame.formula.instructions].index("reduce")
        self.lanes = frame.machine.vector_bytes // 4
        self.width, self.tile_rows = 4 * self.lanes, frame.machine.registers * 3 // 16
        self.sums = frame.scratch(tuning.block_rows * self.width, "f32")
        self.panel = frame.scratch(tuning.depth * self.width, "f32")
        # The inputs had the scales' dtype before they were widened.
        self.how = arithmetic.fastest(frame.machine, self.scales.dtype, "f32")
        self.pairs = frame.scratch(tuning.depth // 2, "f32")
        self.zero = self.b.const(0, "f32", self.lanes)
        self.inputs, self.weights, self.factors = (
            frame.bindings[x.attr[0]] for x in (self.left, self.right, self.scales)
        )

    def _at(self, access: int, *coordinates: Register | int) -> Register:
        start, strides = self.frame.accesses[access]
        return start + dot([self.b.index(x) for x in coordinates], strides)

    def _real(self, op: str, x: Register, y: Register | float) -> Register:
        return self.b.op(f"arith.{op}f", x, y if isinstance(y, Register) else self.b.const(y, "f32"))

    def emit(self) -> None:
        b = self.b

        def tile(_: Range, blocks: Range, rows: Range) -> None:
            def block(number: Register, part: Range) -> None:
                b.chunks((b.const(0), self.bytes), 2 * self.lanes, lambda strip: self._strip(number, strip, part))

            def some_rows(part: Range) -> None:
                b.loop(*blocks, 1, lambda number: block(number, part))

            b.chunks(rows, self.tuning.block_rows, some_rows)

        for_each_tile(self.frame, [b.const(1), self.blocks, self.rows], tile)

    def _strip(self, block: Register, strip: Range, rows: Range) -> None:
        b = self.b
        few = (self.rows < self.tuning.few_rows + 1) & (strip[1] - strip[0]).eq(2 * self.lanes)

        def row(number: Register, check: Register) -> Registers:
            for i, total in enumerate(self._lone_row(number, block, strip[0])):
                b.store(self.sums, (number - rows[0]) * self.width + i * self.lanes, total)
                check = b.fma(total, self.zero, check)
            return [check]

        def one_by_one() -> Registers:
            (check,) = b.loop(*rows, 1, row, [self.zero])
            return [b.compare("oeq", b.fold_lanes(check, self.how.add), 0)]

        # Sums that are scaled afterwards give NaN where the true ones are infinite, so those are done again.
        no = b.const(False, "i1")
        (done,) = b.branch(few, one_by_one, lambda: [no], [no])
        b.branch(done.eq(no), lambda: self._by_panels(block, strip, rows))
        b.loop(*rows, 1, lambda number: self._finish(number, block, strip, (number - rows[0]) * self.width))

    def _scale_and_zero(
        self, block: Register, nibble: int, byte: Register, group: Register, mask: Register | None
    ) -> Registers:
        b, lanes, step = self.b, self.lanes, self.frame.accesses[self.scales.attr[1]][1][3]
        at = self._at(self.scales.attr[1], 0, block, nibble, byte, group, 0)

        def gathered() -> Registers:
            point = Point(self.frame, [], lanes=lanes)
            return [widen(point.read(self.factors, Ramp(at + i, step), mask), self.scales.dtype) for i in (0, 1)]

        def adjacent() -> Registers:
            pairs = b.load(self.factors, at, 2 * lanes)
            if self.scales.dtype == "bf16":
                words = b.reinterpret(pairs, "i32")
                return [x.cast("arith.bitcast", "f32") for x in (words * (1 << 16), words & -(1 << 16))]
            pairs = widen(pairs, self.scales.dtype)
            return [b.shuffle(pairs, pairs, range(i, 2 * lanes, 2)) for i in (0, 1)]

        return gathered() if mask is not None else b.branch(step.eq(2), adjacent, gathered, [self.zero] * 2)

    def _lone_row(self, row: Register, block: Register, byte: Register) -> Registers:
        b, lanes = self.b, self.lanes

        def group(number: Register, *totals: Register) -> Registers:
            inputs = self._at(self.left.attr[1], row, 0, 0, 0, number, 0)
            following = self._at(self.scales.attr[1], 0, block + 1, 0, 0, number, 0)
            for i in range(0, 2 * self.width, LINE_BYTES // bytes_of(self.factors.element)):
                b.prefetch(self.factors, following + i, level=2)

            def add(k: Register, so_far: Register) -> Registers:
                values = b.load(self.inputs, inputs + k, lanes)
                if self.how.group > 1:
                    b.store(self.pairs, k // 2, self.how.words(values, "f32"))
                return [self._real("add", so_far, values)]

            plain = b.fold_lanes(b.loop(0, self.group, lanes, add, [self.zero])[0], self.how.add)
            sums = self._nibble_sums(inputs, self._at(self.right.attr[1], 0, block, 0, byte, number, 0), plain)
            updated = []
            for v, nibble in itertools.product((0, 1), repeat=2):
                picks = [(v * lanes + i) // 2 + i % 2 * lanes for i in range(lanes)]
                scale, zero = self._scale_and_zero(block, nibble, byte + v * lanes, number, None)
                found = b.shuffle(sums[nibble], sums[2 + nibble], picks)
                updated.append(b.fma(scale, found, b.fma(zero, plain, totals[2 * v + nibble])))
            return updated

        return b.loop(0, self.groups, 1, group, [self.zero] * 4)

    def _nibble_sums(self, inputs: Register, weights: Register, plain: Register) -> Registers:
        """A group's sums, before their scales. A lane takes two bytes, and each result one of their nibbles.

        `plain` is the sum of the inputs alone.
        """
        b, lanes, tuning, how = self.b, self.lanes, self.tuning, self.how
        # LLVM would apply a constant mask before it widens the bytes, and so widen them four times.
        fifteen = b.spread((self.halves * 8 - 1).cast("arith.index_cast", "i32"), lanes)

        def factors(k: Register) -> tuple[Register, Registers]:
            lines = [b.load(self.weights, weights + (k + i) * self.bytes, 2 * lanes) for i in range(how.group)]
            lines = [b.reinterpret(line, "i16") for line in lines]
            if how.group == 1:
                words = lines[0].cast("arith.extui", "i32")
                nibbles = [(words & fifteen * 16**j).cast("arith.sitofp", "f32") for j in range(4)]
                return b.load(self.inputs, inputs + k), nibbles
            # A nibble at the end of the bits of 128, in bfloat16, is added to it.
            words = b.reinterpret(
                b.shuffle(lines[0], lines[1], [i // 2 + i % 2 * lanes for i in range(2 * lanes)]), "i32"
            )
            return b.load(self.pairs, k // 2), [words // 16**j & 0x000F000F | 0x43004300 for j in range(4)]

        def step(k: Register, *sums: Register) -> Registers:
            for i in range(0, tuning.unroll * 2 * lanes, LINE_BYTES):
                b.prefetch(self.weights, weights + k * self.bytes + (tuning.ahead_bytes + i), level=2)
            for i in range(0, tuning.unroll, how.group):
                x, nibbles = factors(k + i)
                sums = tuple(how.multiply_add(b.spread(x, lanes), *pair) for pair in zip(nibbles, sums))
            return sums

        sums = b.loop(0, self.group, tuning.unroll, step, [self.zero] * 4)
        if how.group == 1:
            sums = [self._real("mul", found, 16.0**-j) for j, found in enumerate(sums)]
        excess = self._real("mul", plain, 8 if how.group == 1 else 8 + 128)
        return [self._real("sub", found, excess) for found in sums]

    def _by_panels(self, block: Register, strip: Range, rows: Range) -> None:
        b = self.b

        def panel(groups: Range) -> None:
            b.loop(*groups, 1, lambda group: self._dequantise(block, strip, group, (group - groups[0]) * self.group))
            b.chunks(rows, self.tile_rows, lambda part: self._tile(part, groups, (part[0] - rows[0]) * self.width))

        count = (rows[1] - rows[0]).ceil_div(self.tile_rows) * self.tile_rows
        b.loop(0, count * self.width, self.lanes, lambda i: b.store(self.sums, i, self.zero))
        b.chunks((b.const(0), self.groups), b.const(self.tuning.depth) // self.group, panel)

    def _dequantise(self, block: Register, strip: Range, group: Register, first: Register) -> None:
        """Fills the panel's lines from `first` on with one group."""
        b, lanes = self.b, self.lanes

        def vector(byte: Register, mask: Register | None) -> None:
            factors = [self._scale_and_zero(block, nibble, byte, group, mask) for nibble in (0, 1)]
            weights = self._at(self.right.attr[1], 0, block, 0, byte, group, 0)

            def step(k: Register) -> None:
                b.prefetch(self.weights, weights + (k + self.tuning.depth) * self.bytes, level=2)
                both = b.load(self.weights, weights + k * self.bytes, lanes, mask).cast("arith.extui", "i32")
                for nibble, bits in enumerate((both & 15, both // 16)):
                    at = (first + k) * self.width + (byte - strip[0]) * 2 + nibble * lanes
                    b.store(self.panel, at, b.fma((bits - 8).cast("arith.sitofp", "f32"), *factors[nibble]))

            b.loop(0, self.group, 1, step)

        b.lane_loop(*strip, lanes, vector)

    def _tile(self, rows: Range, groups: Range, at: Register) -> None:
        """Adds a panel's share to the sums of a tile. Rows past the end repeat the last."""
        b, lanes = self.b, self.lanes
        numbers = [(rows[0] + i).min(rows[1] - 1) for i in range(self.tile_rows)]
        starts = [self._at(self.left.attr[1], row, 0, 0, 0, groups[0], 0) for row in numbers]

        def step(k: Register, *totals: Register) -> Registers:
            loaded = [b.load(self.panel, k * self.width + v * lanes, lanes) for v in range(4)]
            scales = (b.spread(b.load(self.inputs, start + k), lanes) for start in starts)
            return [b.fma(x, w, totals[4 * i + v]) for i, x in enumerate(scales) for v, w in enumerate(loaded)]

        totals = b.loop(0, (groups[1] - groups[0]) * self.group, 1, step, [self.zero] * (4 * self.tile_rows))
        for i, total in enumerate(totals):
            b.store(self.sums, at + i * lanes, self._real("add", total, b.load(self.sums, at + i * lanes, lanes)))

    def _finish(self, row: Register, block: Register, strip: Range, at: Register) -> None:
        b, zero = self.b, self.b.const(0)

        def half(nibble: Register) -> None:
            def vector(byte: Register, mask: Register | None) -> None:
                total = b.load(self.sums, at + (byte - strip[0]) * 2 + nibble * self.lanes, self.lanes)
                point = Point(self.frame, [row, block, nibble, byte, zero, zero], 3, self.lanes, mask)
                point.known[self.result] = total
                point.finish(self.frame.spec.stores)

            b.lane_loop(*strip, self.lanes, vector)

        b.loop(0, 2, 1, half)
