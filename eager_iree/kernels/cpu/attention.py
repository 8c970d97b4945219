"""The CPU's attention kernel, which never holds more than one block of scores.

Keys come a block at a time, and what has been summed so far is rescaled when a block raises a query's
peak. Lanes run along the queries, so keys and values are read where they lie and the softmax needs no sums
across lanes. A few queries, as in generation, go one by one with lanes along the features and the keys.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ...core.spec import MAX_HEAD_SIZE, Kind, Spec
from ..builder import Memory, Register, Registers, bytes_of, dot, product, unravel
from ..frame import Frame
from ..point import Point, combine, widen
from .tiles import CpuSchedule, Range, Tiling, for_each_tile

_QUERY, _KEY, _FEATURE = 3, 4, 5


class Tuning(NamedTuple):
    """The sizes of an attention's blocks and tiles."""

    tile_queries: int = 64
    # Both products keep `tile_rows` keys or features in registers, and a block is a multiple of that.
    tile_rows: int = 6
    block_keys: int = 96
    # A query on its own sums this many vectors of features at a time.
    thin_vectors: int = 4


@dataclass(eq=False)
class CpuAttention(CpuSchedule):
    """Tiles of batch and queries."""

    kind: Kind = "attention"
    tuning: Tuning = field(default_factory=Tuning)

    def extents(self, spec: Spec, sizes: Sequence[int]) -> tuple[int, ...]:
        return math.prod(sizes[:_QUERY]), sizes[_QUERY], 1

    def microseconds(self, spec: Spec, sizes: Sequence[int]) -> float:
        batch, queries, keys, features = spec.extents(sizes)
        return batch * keys * (queries * (2 * features + 30) / 40e3 + features / 3e3)

    def cut(self, spec: Spec, whole: Tiling, wanted: int, threads: int) -> Tiling:
        return whole.cut(0, 1, wanted).cut(1, self.tuning.tile_queries, wanted)

    def emit(self, frame: Frame) -> None:
        _Attention(frame, self.tuning).emit()


def _add(a: Register, b: Register) -> Register:
    return a.builder.op("arith.addf", a, b)


_larger = functools.partial(combine, "arith.maximumf")


class _Matrix:
    """A load of the spec, seen within one batch. Its last dimension is contiguous."""

    def __init__(self, frame: Frame, number: int, batch: Registers) -> None:
        node = frame.spec.nodes[number]
        node = frame.spec.nodes[node.args[0]] if node.op == "cast" else node
        start, self.strides = frame.accesses[node.attr[1]]
        self.memory, self.dtype, self.b = frame.bindings[node.attr[0]], node.dtype, frame.builder
        self.start = start + dot(batch, self.strides)

    def row(self, dim: int, number: Register) -> Register:
        return self.start + number * self.strides[dim]

    def read(self, at: Register, lanes: int = 0, mask: Register | None = None) -> Register:
        return widen(self.b.load(self.memory, at, lanes, mask), self.dtype)


class _Attention:
    def __init__(self, frame: Frame, tuning: Tuning) -> None:
        self.frame, self.b, self.instructions = frame, frame.builder, frame.formula.instructions
        self.tuning = tuning
        self.keys, self.features = frame.sizes[_KEY:]
        reductions = {found.attr[0]: i for i, found in enumerate(self.instructions) if found.op == "reduce"}
        # These are instructions: the formula says what a score and a weight are, and what is stored.
        self.peak, self.total = reductions["arith.maximumf"], reductions["arith.addf"]
        self.score, self.weight = (self.instructions[number].args[0] for number in (self.peak, self.total))
        (self.product,) = self._under([self.score], "matmul")
        (self.mix,) = set(self._under(frame.formula.results.values(), "matmul")) - {self.product}
        self.masks = [i for i in self._under([self.score], "parameter") if self.instructions[i].attr.op == "load"]
        (self.reach,) = (self.b.index(value) for value in frame.values if value.element == "i64")
        self.element = self.instructions[self.product].type
        self.lanes = frame.machine.vector_bytes // bytes_of(self.element)
        self.vectors = frame.machine.registers // 8
        self.width = self.lanes * self.vectors
        self.zero, self.lowest = (self.b.const(x, self.element, self.lanes) for x in (0, float("-inf")))
        padded = MAX_HEAD_SIZE + tuning.thin_vectors * self.lanes
        # Each of these has `width` queries in a row, or else one query's numbers.
        self.packed, self.sums, self.scores, self.peaks, self.totals, self.factors = (
            frame.scratch(rows * self.width, self.element) for rows in (padded, padded, tuning.block_keys, 1, 1, 1)
        )
        self.turned = [
            frame.scratch(tuning.block_keys * self.lanes, frame.bindings[self.instructions[i].attr.attr[0]].element)
            for i in self.masks
        ]

    def _under(self, roots: Iterable[int], op: str) -> list[int]:
        found = set(roots)
        for number in reversed(range(len(self.instructions))):
            found.update(self.instructions[number].args if number in found else ())
        return [number for number in sorted(found) if self.instructions[number].op == op]

    def emit(self) -> None:
        frame, b = self.frame, self.b
        first, second = (node.args for node in frame.spec.nodes if node.op == "matmul")

        def one_batch(number: Register, queries: Range) -> None:
            self.batch = unravel(number, frame.sizes[:_QUERY])
            self.query, self.key, self.value = (_Matrix(frame, node, self.batch) for node in (*first, second[1]))

            def panel(rows: Range) -> None:
                few = rows[1] - rows[0] < max(self.lanes // 2, 2)
                b.branch(few, lambda: b.loop(*rows, 1, self._one_query), lambda: self._panel(rows))

            b.chunks(queries, self.width, panel)

        def tile(batches: Range, queries: Range, _: Range) -> None:
            b.loop(*batches, 1, lambda number: one_batch(number, queries))

        for_each_tile(frame, [product(frame.sizes[:_QUERY]), frame.sizes[_QUERY], b.const(1)], tile)

    def _point(self, query: Register, key: Register, lane_dim: int, mask: Register | None = None) -> Point:
        return Point(self.frame, [*self.batch, query, key, self.b.const(0)], lane_dim, self.lanes, mask)

    def _weigh(self, score: Register, peak: Register) -> Register:
        return Point(self.frame, [], known={self.score: score, self.peak: peak}).value(self.weight)

    def _visible_blocks(self, last_query: Register, body: Callable[[Range], None]) -> None:
        self.b.chunks((self.b.const(0), self.keys.min(last_query + self.reach + 1)), self.tuning.block_keys, body)

    def _finish(self, query: Register, column: Register, sums: Memory, at: Register) -> None:
        """Stores the results of the query whose peak and total are in `column`, and whose sums start `at`."""
        b, frame = self.b, self.frame
        known = {self.peak: b.load(self.peaks, column), self.total: b.load(self.totals, column)}
        point = Point(frame, [*self.batch, query, b.const(0), b.const(0)], known=known)
        results = frame.formula.results
        mixed = [store for store in frame.spec.stores if self.mix in self._under([results[store.value]], "matmul")]
        point.finish(store for store in frame.spec.stores if store not in mixed)

        def vector(feature: Register, mask: Register | None) -> None:
            inner = Point(frame, [*point.coordinates[:_FEATURE], feature], _FEATURE, self.lanes, mask, point.known)
            inner.known[self.mix] = b.load(sums, at + feature, self.lanes)
            inner.finish(mixed)

        b.lane_loop(0, self.features, self.lanes, vector)

    def _panel(self, rows: Range) -> None:
        b, lanes, width, count = self.b, self.lanes, self.width, rows[1] - rows[0]

        def start(column: Register) -> None:
            starts = [self.query.row(_QUERY, (rows[0] + column + i).min(rows[1] - 1)) for i in range(lanes)]

            def square(feature: Register, mask: Register | None) -> None:
                for i, vector in enumerate(b.transpose([self.query.read(at + feature, lanes, mask) for at in starts])):
                    b.store(self.packed, (feature + i) * width + column, vector)

            b.lane_loop(0, self.features, lanes, square, peel=False)
            b.loop(
                0, self.features + self.tuning.tile_rows, 1, lambda i: b.store(self.sums, i * width + column, self.zero)
            )
            b.store(self.peaks, column, self.lowest)
            b.store(self.totals, column, self.zero)

        def block(keys: Range) -> None:
            b.loop(*keys, self.tuning.tile_rows, lambda first: self._score_tile(first, keys, count))
            b.loop(0, count, lanes, lambda column: self._soften(rows, column, keys))
            b.loop(0, self.features, self.tuning.tile_rows, lambda first: self._mix_tile(first, keys, count))

        def finish(column: Register) -> None:
            # The packed queries are spent, so their memory takes the sums, a query after another.
            def square(feature: Register) -> None:
                vectors = [b.load(self.sums, (feature + i) * width + column, lanes) for i in range(lanes)]
                for i, vector in enumerate(b.transpose(vectors)):
                    b.store(self.packed, feature + i * MAX_HEAD_SIZE, vector)

            def one(i: Register) -> None:
                self._finish(rows[0] + i, i, self.packed, (i - column) * MAX_HEAD_SIZE)

            b.loop(0, self.features, lanes, square)
            b.loop(column, (column + lanes).min(count), 1, one)

        b.loop(0, count, lanes, start)
        self._visible_blocks(rows[1] - 1, block)
        b.loop(0, count, lanes, finish)

    def _multiply(
        self,
        queries: Register,
        depth: Register,
        scalars: Callable[[Register], Registers],
        right: Memory,
        store: Callable[[int, int, Register], None],
    ) -> None:
        """Sums `scalars(k)` times row `k` of `right`, and calls `store(row, column, vector)` with each part."""
        b, lanes = self.b, self.lanes

        def with_vectors(vectors: int) -> None:
            def step(k: Register, *totals: Register) -> Registers:
                loaded = [b.load(right, k * self.width + v * lanes, lanes) for v in range(vectors)]
                pairs = ((scalar, vector) for scalar in scalars(k) for vector in loaded)
                return [b.fma(scalar, vector, total) for (scalar, vector), total in zip(pairs, totals)]

            for i, total in enumerate(b.loop(0, depth, 1, step, [self.zero] * (self.tuning.tile_rows * vectors))):
                store(i // vectors, i % vectors * lanes, total)

        def choose(vectors: int) -> None:
            if vectors == 1:
                with_vectors(1)
                return
            needed = b.const((vectors - 1) * lanes) < queries
            b.branch(needed, lambda: with_vectors(vectors), lambda: choose(vectors - 1))

        choose(self.vectors)

    def _score_tile(self, first: Register, keys: Range, queries: Register) -> None:
        """Keys past the end repeat the last, as features do in `_mix_tile`."""
        starts = [self.key.row(_KEY, (first + i).min(keys[1] - 1)) for i in range(self.tuning.tile_rows)]

        def store(row: int, column: int, total: Register) -> None:
            self.b.store(self.scores, (first - keys[0] + row) * self.width + column, total)

        self._multiply(queries, self.features, lambda k: [self.key.read(at + k) for at in starts], self.packed, store)

    def _mix_tile(self, first: Register, keys: Range, queries: Register) -> None:
        b = self.b
        features = [(first + i).min(self.features - 1) for i in range(self.tuning.tile_rows)]

        def scalars(k: Register) -> Registers:
            return [self.value.read(self.value.row(_KEY, keys[0] + k) + feature) for feature in features]

        def store(row: int, column: int, total: Register) -> None:
            at, factor = (first + row) * self.width + column, b.load(self.factors, column, self.lanes)
            b.store(self.sums, at, b.fma(b.load(self.sums, at, self.lanes), factor, total))

        self._multiply(queries, keys[1] - keys[0], scalars, self.scores, store)

    def _turn_masks(self, rows: Range, column: Register, keys: Range) -> None:
        b, lanes = self.b, self.lanes

        def square(key: Register, mask: Register | None) -> None:
            for number, buffer in zip(self.masks, self.turned):
                binding, access = self.instructions[number].attr.attr
                start, strides = self.frame.accesses[access]
                start += dot(self.batch, strides) + key
                starts = (start + (rows[0] + column + i).min(rows[1] - 1) * strides[_QUERY] for i in range(lanes))
                vectors = [b.load(self.frame.bindings[binding], at, lanes, mask) for at in starts]
                for i, vector in enumerate(b.transpose(vectors)):
                    b.store(buffer, (key - keys[0] + i) * lanes, vector)

        if self.masks:
            b.lane_loop(*keys, lanes, square, peel=False)

    def _soften(self, rows: Range, column: Register, keys: Range) -> None:
        """Turns a block's products into weights, for one vector of queries."""
        b, lanes = self.b, self.lanes
        self._turn_masks(rows, column, keys)

        def score(i: Register, peak: Register) -> Registers:
            point = self._point(rows[0] + column, keys[0] + i, _QUERY)
            point.known[self.product] = b.load(self.scores, i * self.width + column, lanes)
            point.known.update({n: b.load(buffer, i * lanes, lanes) for n, buffer in zip(self.masks, self.turned)})
            b.store(self.scores, i * self.width + column, point.value(self.score))
            return [_larger(peak, point.value(self.score))]

        def weigh(i: Register, total: Register) -> Registers:
            weight = self._weigh(b.load(self.scores, i * self.width + column, lanes), peak)
            b.store(self.scores, i * self.width + column, weight)
            return [_add(total, weight)]

        before = b.load(self.peaks, column, lanes)
        (peak,) = b.loop(0, keys[1] - keys[0], 1, score, [before])
        (total,) = b.loop(0, keys[1] - keys[0], 1, weigh, [self.zero])
        b.store(self.factors, column, self._advance(column, before, peak, total))

    def _advance(self, column: Register, before: Register, peak: Register, total: Register) -> Register:
        """Takes in a block's peak and total, and gives the factor for what was summed before it."""
        b, factor = self.b, self._weigh(before, peak)
        b.store(self.peaks, column, peak)
        b.store(self.totals, column, b.fma(b.load(self.totals, column, total.lanes), factor, total))
        return factor

    def _one_query(self, query: Register) -> None:
        b, lanes, origin = self.b, self.lanes, self.b.const(0)
        b.loop(0, self.features + self.tuning.thin_vectors * lanes, lanes, lambda i: b.store(self.sums, i, self.zero))
        b.store(self.peaks, 0, b.lane(self.lowest, 0))
        b.store(self.totals, 0, b.lane(self.zero, 0))

        def block(keys: Range) -> None:
            def score(key: Register, mask: Register, peak: Register) -> Registers:
                point = self._point(query, key, _KEY, mask)
                point.known[self.product] = self._dots(query, (key, keys[1]))
                scores = b.select(mask, point.value(self.score), self.lowest)
                b.store(self.scores, key - keys[0], scores)
                return [_larger(peak, scores)]

            def weigh(i: Register, total: Register) -> Registers:
                weights = self._weigh(b.load(self.scores, i, lanes), peak)
                b.store(self.scores, i, weights)
                return [_add(total, weights)]

            before = b.load(self.peaks, 0)
            peak = b.fold_lanes(b.lane_loop(*keys, lanes, score, [b.spread(before, lanes)], peel=False)[0], _larger)
            total = b.fold_lanes(b.loop(0, keys[1] - keys[0], lanes, weigh, [self.zero])[0], _add)
            factor = self._advance(origin, before, peak, total)
            b.loop(
                0,
                self.features,
                self.tuning.thin_vectors * lanes,
                lambda first: self._mix_features(first, keys, factor),
            )

        self._visible_blocks(query, block)
        self._finish(query, origin, self.sums, origin)

    def _dots(self, query: Register, keys: Range) -> Register:
        """One query's products with a vector of keys."""
        b, lanes = self.b, self.lanes
        starts = [self.key.row(_KEY, (keys[0] + i).min(keys[1] - 1)) for i in range(lanes)]

        def step(feature: Register, mask: Register | None, *totals: Register) -> Registers:
            vector = self.query.read(self.query.row(_QUERY, query) + feature, lanes, mask)
            return [b.fma(vector, self.key.read(at + feature, lanes, mask), total) for at, total in zip(starts, totals)]

        totals = b.lane_loop(0, self.features, lanes, step, [self.zero] * lanes, peel=False)
        return functools.reduce(_add, b.transpose(totals))

    def _mix_features(self, first: Register, keys: Range, factor: Register) -> None:
        b, lanes = self.b, self.lanes
        features = [first + i * lanes for i in range(self.tuning.thin_vectors)]
        masks = [b.first_lanes(self.features - feature, lanes) for feature in features]

        def step(key: Register, *totals: Register) -> Registers:
            weight, row = b.load(self.scores, key - keys[0]), self.value.row(_KEY, key)
            parts = (self.value.read(row + feature, lanes, mask) for feature, mask in zip(features, masks))
            return [b.fma(weight, part, total) for part, total in zip(parts, totals)]

        for feature, total in zip(features, b.loop(*keys, 1, step, [self.zero] * self.tuning.thin_vectors)):
            b.store(self.sums, feature, b.fma(b.load(self.sums, feature, lanes), factor, total))
