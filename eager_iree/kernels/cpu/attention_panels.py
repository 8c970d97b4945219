"""What the CPU's attention and its gradient share: the work on a panel of queries against a block of keys.

Lanes run along the queries, so keys and values are read a number at a time where they lie, and a softmax needs no
sums across lanes. A panel's arrays are in scratch, with one row of `width` queries for each key or feature.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ...core.spec import MAX_HEAD_SIZE, Node
from ..attention import FEATURE, QUERY, Backward, Forward
from ..builder import Memory, Register, Registers, bytes_of, dot
from ..frame import Frame
from ..linalg import Instruction
from ..point import Point, Ramp, widen
from .tiles import Range

# A product's sums, by row and then by vector.
Tile = list[list[Register]]

# Of exp(r) for r within half of log(2), the highest power first. They are off by less than one part in 10^7.
_EXP_SERIES = (0.00829031, 0.04189793, 0.16667636, 0.4999915, 0.9999997, 1.0)
_LOG_TWO = (0.693359375, math.log(2) - 0.693359375)
# Adding this rounds to a whole number, and leaves its biased exponent in the lowest bits.
_ROUNDER = 1.5 * 2**23 + 127
_LEAST_EXPONENT = -87.0


def add(a: Register, b: Register) -> Register:
    return a.builder.op("arith.addf", a, b)


def _exp(x: Register) -> Register:
    """For a float32 that is not large. A result that would be subnormal, and slow to multiply, is zero."""
    b = x.builder

    def number(value: float) -> Register:
        return b.const(value, x.element, x.lanes)

    rounded = b.fma(x, number(1 / math.log(2)), number(_ROUNDER))
    whole, rest = b.op("arith.subf", rounded, number(_ROUNDER)), x
    for part in _LOG_TWO:
        rest = b.fma(whole, number(-part), rest)
    series = number(_EXP_SERIES[0])
    for coefficient in _EXP_SERIES[1:]:
        series = b.fma(series, rest, number(coefficient))
    bits = rounded.cast("arith.bitcast", "i32")
    power = b.op("arith.shli", bits, b.like(23, bits)).cast("arith.bitcast", "f32")
    return b.select(b.compare("olt", x, number(_LEAST_EXPONENT)), number(0), b.op("arith.mulf", series, power))


class SoftmaxPoint(Point):
    """A point whose only exponentials are of a score less a bound on it, which takes half the work."""

    def _evaluate(self, instruction: Instruction) -> Register | Ramp:
        if instruction.op == "math.exp" and instruction.type == "f32":
            return _exp(self.value(instruction.args[0]))
        return super()._evaluate(instruction)


class Rows(NamedTuple):
    """Rows that are `pitch` apart, each of them contiguous. They are widened as they are read."""

    memory: Memory
    dtype: str
    start: Register
    pitch: Register

    def at(self, row: Register) -> Register:
        return self.start + row * self.pitch

    def read(self, at: Register, lanes: int = 0, mask: Register | None = None) -> Register:
        return widen(at.builder.load(self.memory, at, lanes, mask), self.dtype)


class Panels:
    """Writes the loops of one kernel. `batch` is where those that are being written are."""

    def __init__(self, frame: Frame, parts: Forward | Backward, tile_rows: int, block_keys: int) -> None:
        self.frame, self.b, self.instructions = frame, frame.builder, frame.formula.instructions
        self.tile_rows, self.block_keys, self.masks, self.visible = tile_rows, block_keys, parts.masks, parts.visible
        self.batch: Registers = ()
        self.queries, self.keys, self.features = frame.sizes[QUERY:]
        (self.reach,) = (self.b.index(value) for value in frame.values if value.element == "i64")
        self.element = self.instructions[parts.product].type
        self.lanes = frame.machine.vector_bytes // bytes_of(self.element)
        self.vectors = frame.machine.registers // 8
        self.width = self.lanes * self.vectors
        self.zero = self.b.const(0, self.element, self.lanes)
        self.padded = self.features.ceil_div(self.lanes) * self.lanes
        self.turned = [
            frame.scratch(block_keys * self.lanes, frame.bindings[self.instructions[i].attr.attr[0]].element)
            for i in self.masks
        ]

    def across(self, rows: int = MAX_HEAD_SIZE + 16) -> Memory:
        """Scratch for rows of `width` queries: by default one for each feature, and a few to spare."""
        return self.frame.scratch(rows * self.width, self.element)

    def staging(self, load: Node) -> Memory | None:
        """Scratch for a block of these keys or values, if they must be widened."""
        if load.dtype == self.element:
            return None
        return self.frame.scratch(self.block_keys * MAX_HEAD_SIZE, self.element)

    def placed(self, binding: int, access: int, dim: int) -> Rows:
        start, strides = self.frame.accesses[access]
        dtype = self.frame.spec.bindings[binding].dtype
        return Rows(self.frame.bindings[binding], dtype, start + dot(self.batch, strides), strides[dim])

    def rows(self, load: Node, dim: int) -> Rows:
        return self.placed(load.attr[0], load.attr[1], dim)

    def point(self, query: Register, key: Register, lane_dim: int, mask: Register | None = None) -> Point:
        return SoftmaxPoint(self.frame, [*self.batch, query, key, self.b.const(0)], lane_dim, self.lanes, mask)

    def feature_point(self, query: Register, feature: Register, mask: Register | None) -> Point:
        return Point(self.frame, [*self.batch, query, self.b.const(0), feature], FEATURE, self.lanes, mask)

    def visible_blocks(self, last_query: Register, body: Callable[[Range], None]) -> None:
        self.b.chunks((self.b.const(0), self.keys.min(last_query + self.reach + 1)), self.block_keys, body)

    def copied(self, source: Rows, rows: Range, into: Memory | None) -> Rows:
        """These rows as scratch has them: wide, and padded with zeros to whole vectors."""
        if into is None:
            return source
        b, copy = self.b, Rows(into, self.element, self.b.const(0) - rows[0] * self.padded, self.padded)

        def one(row: Register) -> None:
            def vector(feature: Register, mask: Register | None) -> None:
                b.store(into, copy.at(row) + feature, source.read(source.at(row) + feature, self.lanes, mask))

            b.lane_loop(0, self.features, self.lanes, vector)

        b.loop(*rows, 1, one)
        return copy

    def turn_in(self, source: Rows, rows: Range, column: Register, into: Memory) -> None:
        """Copies a vector of queries' rows to a row for each feature. Lanes past the end repeat the last query."""
        b, lanes = self.b, self.lanes
        starts = [source.at((rows[0] + column + i).min(rows[1] - 1)) for i in range(lanes)]

        def square(feature: Register, mask: Register | None) -> None:
            for i, vector in enumerate(b.transpose([source.read(at + feature, lanes, mask) for at in starts])):
                b.store(into, (feature + i) * self.width + column, vector)

        b.lane_loop(0, self.features, lanes, square, peel=False)

    def turn_out(self, source: Memory, column: Register, into: Memory) -> None:
        """The reverse, into rows of `padded` features."""
        b, lanes = self.b, self.lanes

        def square(feature: Register) -> None:
            vectors = [b.load(source, (feature + i) * self.width + column, lanes) for i in range(lanes)]
            for i, vector in enumerate(b.transpose(vectors)):
                b.store(into, feature + self.padded * i, vector)

        b.loop(0, self.features, lanes, square)

    def clear(self, sums: Memory, column: Register) -> None:
        b = self.b
        b.loop(0, self.features + self.tile_rows, 1, lambda i: b.store(sums, i * self.width + column, self.zero))

    def multiply(
        self,
        columns: Register,
        depth: Register,
        scalars: Callable[[Register], Registers],
        right: Rows,
        store: Callable[[Tile], None],
    ) -> None:
        """Sums `scalars(k)` times row `k` of `right`, over as many of its vectors as `columns` need, up to `width`."""
        b, lanes = self.b, self.lanes

        def with_vectors(vectors: int) -> None:
            def step(k: Register, *totals: Register) -> Registers:
                loaded = [right.read(right.at(k) + v * lanes, lanes) for v in range(vectors)]
                pairs = ((scalar, vector) for scalar in scalars(k) for vector in loaded)
                return [b.fma(scalar, vector, total) for (scalar, vector), total in zip(pairs, totals)]

            totals = b.loop(0, depth, 1, step, [self.zero] * (self.tile_rows * vectors))
            store([totals[i : i + vectors] for i in range(0, len(totals), vectors)])

        def choose(vectors: int) -> None:
            if vectors == 1:
                with_vectors(1)
                return
            needed = b.const((vectors - 1) * lanes) < columns
            b.branch(needed, lambda: with_vectors(vectors), lambda: choose(vectors - 1))

        choose(self.vectors)

    def _by_queries(self, memory: Memory) -> Rows:
        return Rows(memory, self.element, self.b.const(0), self.b.const(self.width))

    def over_features(self, source: Rows, keys: Range, turned: Memory, count: Register, into: Memory) -> None:
        """The products of a block's rows with `count` queries. A tile's rows past the end repeat the last."""
        b = self.b

        def tile(first: Register) -> None:
            starts = [source.at((first + i).min(keys[1] - 1)) for i in range(self.tile_rows)]

            def store(totals: Tile) -> None:
                for i, row in enumerate(totals):
                    for v, total in enumerate(row):
                        b.store(into, (first - keys[0] + i) * self.width + v * self.lanes, total)

            def scalars(k: Register) -> Registers:
                return [source.read(at + k) for at in starts]

            self.multiply(count, self.features, scalars, self._by_queries(turned), store)

        b.loop(*keys, self.tile_rows, tile)

    def over_keys(
        self, source: Rows, keys: Range, weights: Memory, count: Register, sums: Memory, factors: Memory | None = None
    ) -> None:
        """Adds a block's weighted rows to the `sums` of `count` queries, which are first scaled by `factors`."""
        b, lanes = self.b, self.lanes

        def tile(first: Register) -> None:
            features = [(first + i).min(self.features - 1) for i in range(self.tile_rows)]

            def scalars(k: Register) -> Registers:
                return [source.read(source.at(keys[0] + k) + feature) for feature in features]

            def store(totals: Tile) -> None:
                for i, row in enumerate(totals):
                    for v, total in enumerate(row):
                        at = (first + i) * self.width + v * lanes
                        before = b.load(sums, at, lanes)
                        if factors is None:
                            b.store(sums, at, add(before, total))
                        else:
                            b.store(sums, at, b.fma(before, b.load(factors, v * lanes, lanes), total))

            self.multiply(count, keys[1] - keys[0], scalars, self._by_queries(weights), store)

        b.loop(0, self.features, self.tile_rows, tile)

    def _turn_mask(self, number: int, buffer: Memory, rows: Range, column: Register, keys: Range) -> None:
        b, lanes, mask = self.b, self.lanes, self.rows(self.instructions[number].attr, QUERY)

        def square(key: Register, some: Register | None) -> None:
            starts = (mask.at((rows[0] + column + i).min(rows[1] - 1)) + key for i in range(lanes))
            for i, vector in enumerate(b.transpose([b.load(mask.memory, at, lanes, some) for at in starts])):
                b.store(buffer, (key - keys[0] + i) * lanes, vector)

        def repeated(key: Register) -> None:
            b.store(buffer, (key - keys[0]) * lanes, b.spread(b.load(mask.memory, mask.start + key), lanes))

        b.branch(
            mask.pitch.eq(0), lambda: b.loop(*keys, 1, repeated), lambda: b.lane_loop(*keys, lanes, square, peel=False)
        )

    def each_key(
        self,
        rows: Range,
        column: Register,
        keys: Range,
        products: Mapping[int, Memory],
        body: Callable[..., Registers | None],
        carried: Sequence[Register] = (),
    ) -> list[Register]:
        """Calls `body(point, at, *carried)` for a vector of queries and each key of a block. The point knows the
        masks, and the `products` that are `at` that place in their arrays."""
        b, lanes = self.b, self.lanes
        for number, buffer in zip(self.masks, self.turned):
            self._turn_mask(number, buffer, rows, column, keys)

        def run(known: dict[int, Register]) -> Registers:
            def step(i: Register, *values: Register) -> Registers | None:
                point, at = self.point(rows[0] + column, keys[0] + i, QUERY), i * self.width + column
                point.known |= known | {
                    n: b.load(buffer, i * lanes, lanes) for n, buffer in zip(self.masks, self.turned)
                }
                point.known |= {number: b.load(memory, at, lanes) for number, memory in products.items()}
                return body(point, at, *values)

            return b.loop(0, keys[1] - keys[0], 1, step, carried)

        some_hidden = rows[0] + column + self.reach < keys[1] - 1
        return b.branch(some_hidden, lambda: run({}), lambda: run({self.visible: b.const(1, "i1")}), carried)
