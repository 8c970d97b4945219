"""The CPU's attention kernel, which never holds more than one block of scores.

Keys come a block at a time, and what has been summed so far is rescaled when a block raises a query's peak. Queries go
in panels. A few, as in generation, take turns on each block, with lanes along the features and the keys.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ...core.spec import Kind, Spec
from ..attention import KEY, QUERY, Forward, operand, under
from ..builder import Memory, Register, Registers, product, unravel
from ..frame import Frame
from ..point import Point, combine
from .attention_panels import Panels, Rows, SoftmaxPoint, add
from .tiles import CpuSchedule, Range, Tiling, for_each_tile


class Tuning(NamedTuple):
    """The sizes of an attention's blocks and tiles."""

    tile_queries: int = 64
    # Both products keep `tile_rows` keys or features in registers, and a block is a multiple of that.
    tile_rows: int = 6
    block_keys: int = 96
    # A call with no more queries than this never makes a panel of them.
    few_queries: int = 4
    # A query on its own sums this many vectors of features at a time.
    thin_vectors: int = 4


@dataclass(eq=False)
class CpuAttention(CpuSchedule):
    """Tiles of batch and queries."""

    kind: Kind = "attention"
    tuning: Tuning = field(default_factory=Tuning)

    def extents(self, spec: Spec, sizes: Sequence[int]) -> tuple[int, ...]:
        return math.prod(sizes[:QUERY]), sizes[QUERY], 1

    def microseconds(self, spec: Spec, sizes: Sequence[int]) -> float:
        batch, queries, keys, features = spec.extents(sizes)
        return batch * keys * (queries * (2 * features + 30) / 40e3 + features / 3e3)

    def cut(self, spec: Spec, whole: Tiling, wanted: int, threads: int) -> Tiling:
        tiling = whole.cut(0, 1, wanted)
        if whole.sizes[1] <= self.tuning.few_queries:  # They part, and each read the keys, only to keep threads busy.
            return tiling.cut(1, 1, 2 * threads)
        return tiling.cut(1, self.tuning.tile_queries, wanted)

    def emit(self, frame: Frame) -> None:
        _Attention(frame, self.tuning).emit()


_larger = functools.partial(combine, "arith.maximumf")


def _lane_sums(vectors: Registers) -> Register:
    """Each vector's sum, as one lane of the result."""
    b, lanes, level = vectors[0].builder, len(vectors), list(vectors)
    while len(level) > 1:
        bit = len(level) // 2
        low = [j + lanes - bit if j & bit else j for j in range(lanes)]
        high = [j + lanes if j & bit else j + bit for j in range(lanes)]
        level = [add(b.shuffle(*pair, low), b.shuffle(*pair, high)) for pair in zip(level[:bit], level[bit:])]
    return level[0]


class _Attention(Panels):
    def __init__(self, frame: Frame, tuning: Tuning) -> None:
        self.parts = parts = Forward.of(frame)
        super().__init__(frame, parts, tuning.tile_rows, tuning.block_keys)
        self.tuning, formula = tuning, frame.formula
        self.query, self.key = (operand(formula, parts.product, side) for side in (0, 1))
        self.value = operand(formula, parts.mix, 1)
        self.lowest = self.b.const(float("-inf"), self.element, self.lanes)
        # Each of these has `width` queries in a row, or else a few queries' numbers, one query after another.
        self.packed, self.sums, self.scores = self.across(), self.across(), self.across(tuning.block_keys)
        self.peaks, self.totals, self.factors = (self.across(1) for _ in range(3))
        self.staged = self.staging(self.key)
        mixing = [i for i in range(len(self.instructions)) if parts.mix in under(formula, [i], "matmul")]
        self.mixed = [store for store in frame.spec.stores if formula.results[store.value] in mixing]
        self.unmixed = [store for store in frame.spec.stores if store not in self.mixed]
        # What the stores need of a query's peak and total, such as a logarithm, is found for a vector of queries.
        needed = {arg for i in mixing for arg in self.instructions[i].args} - {*mixing}
        needed |= {formula.results[store.value] for store in self.unmixed}
        self.finals = {i: self.across(1) for i in sorted(needed) if self.instructions[i].type == self.element}

    def emit(self) -> None:
        frame, b = self.frame, self.b

        def panel(rows: Range) -> None:
            few = (rows[1] - rows[0] < self.lanes // 2) | (self.queries < self.tuning.few_queries + 1)
            b.branch(few, lambda: self._few(rows), lambda: self._panel(rows))

        def tile(batches: Range, queries: Range, _: Range) -> None:
            def one(number: Register) -> None:
                self.batch = unravel(number, frame.sizes[:QUERY])
                b.chunks(queries, self.width, panel)

            b.loop(*batches, 1, one)

        for_each_tile(frame, [product(frame.sizes[:QUERY]), self.queries, b.const(1)], tile)

    def _weigh(self, score: Register, peak: Register) -> Register:
        known = {self.parts.score: score, self.parts.peak: peak}
        return SoftmaxPoint(self.frame, [], known=known).value(self.parts.weight)

    def _start(self, column: Register) -> None:
        self.b.store(self.peaks, column, self.lowest)
        self.b.store(self.totals, column, self.zero)

    def _advance(self, column: Register, before: Register, peak: Register, total: Register) -> Register:
        """Takes in a block's peak and total, and gives the factor for what was summed before it."""
        b, factor = self.b, self._weigh(before, peak)
        b.store(self.peaks, column, b.select(b.compare("uno", total, total), total, peak))
        b.store(self.totals, column, b.fma(b.load(self.totals, column, total.lanes), factor, total))
        return factor

    def _finish(self, rows: Range, column: Register, sums: Memory, first: Register) -> None:
        """Stores the results of a vector of queries, whose `sums` are rows of `padded` features, from row `first`."""
        b, frame, lanes = self.b, self.frame, self.lanes
        peaks, totals = (b.load(memory, column, lanes) for memory in (self.peaks, self.totals))
        whole = Point(frame, [], known={self.parts.peak: peaks, self.parts.total: totals})
        for number, memory in self.finals.items():
            b.store(memory, 0, b.spread(whole.value(number), lanes))

        def one(i: Register) -> None:
            known = {number: b.load(memory, i) for number, memory in self.finals.items()}
            query = rows[0] + column + i
            Point(frame, [*self.batch, query, b.const(0), b.const(0)], known=known).finish(self.unmixed)

            def vector(feature: Register, mask: Register | None) -> None:
                point = self.feature_point(query, feature, mask)
                point.known |= known | {self.parts.mix: b.load(sums, (first + i) * self.padded + feature, lanes)}
                point.finish(self.mixed)

            b.lane_loop(0, self.features, lanes, vector)

        b.loop(0, (rows[1] - rows[0] - column).min(lanes), 1, one)

    def _panel(self, rows: Range) -> None:
        b, count = self.b, rows[1] - rows[0]

        def start(column: Register) -> None:
            self.turn_in(self.rows(self.query, QUERY), rows, column, self.packed)
            self.clear(self.sums, column)
            self._start(column)

        def block(keys: Range) -> None:
            key = self.copied(self.rows(self.key, KEY), keys, self.staged)
            self.over_features(key, keys, self.packed, count, self.scores)
            b.loop(0, count, self.lanes, lambda column: self._soften(rows, column, keys))
            value = self.copied(self.rows(self.value, KEY), keys, self.staged)
            self.over_keys(value, keys, self.scores, count, self.sums, self.factors)

        def finish(column: Register) -> None:
            self.turn_out(self.sums, column, self.packed)  # The packed queries are spent.
            self._finish(rows, column, self.packed, b.const(0))

        b.loop(0, count, self.lanes, start)
        self.visible_blocks(rows[1] - 1, block)
        b.loop(0, count, self.lanes, finish)

    def _soften(self, rows: Range, column: Register, keys: Range) -> None:
        """Turns a block's products into weights, for one vector of queries."""
        b, lanes = self.b, self.lanes

        def score(point: Point, at: Register, peak: Register) -> Registers:
            found = point.value(self.parts.score)
            b.store(self.scores, at, found)
            # A NaN is passed over here, and reaches the peak through the total.
            return [b.select(b.compare("ogt", found, peak), found, peak)]

        def weigh(i: Register, total: Register) -> Registers:
            weight = self._weigh(b.load(self.scores, i * self.width + column, lanes), peak)
            b.store(self.scores, i * self.width + column, weight)
            return [add(total, weight)]

        before = b.load(self.peaks, column, lanes)
        (peak,) = self.each_key(rows, column, keys, {self.parts.product: self.scores}, score, [before])
        (total,) = b.loop(0, keys[1] - keys[0], 1, weigh, [self.zero])
        b.store(self.factors, column, self._advance(column, before, peak, total))

    def _few(self, rows: Range) -> None:
        b, lanes, count = self.b, self.lanes, rows[1] - rows[0]
        queries = self.copied(self.rows(self.query, QUERY), rows, self.packed)
        b.loop(0, count * self.padded, lanes, lambda i: b.store(self.sums, i, self.zero))
        b.loop(0, count, lanes, self._start)

        def block(keys: Range) -> None:
            b.loop(*rows, 1, lambda query: self._one_query(queries, query, query - rows[0], keys))

        self.visible_blocks(rows[1] - 1, block)
        b.loop(0, count, lanes, lambda column: self._finish(rows, column, self.sums, column))

    def _one_query(self, queries: Rows, query: Register, column: Register, keys: Range) -> None:
        b, lanes = self.b, self.lanes

        def score(key: Register, mask: Register, peak: Register) -> Registers:
            point = self.point(query, key, KEY, mask)
            point.known[self.parts.product] = self._dots(queries, query, (key, keys[1]))
            scores = b.select(mask, point.value(self.parts.score), self.lowest)
            b.store(self.scores, key - keys[0], scores)
            return [_larger(peak, scores)]

        def weigh(i: Register, total: Register) -> Registers:
            weights = self._weigh(b.load(self.scores, i, lanes), peak)
            b.store(self.scores, i, weights)
            return [add(total, weights)]

        before = b.load(self.peaks, column)
        peak = b.fold_lanes(b.lane_loop(*keys, lanes, score, [b.spread(before, lanes)], peel=False)[0], _larger)
        total = b.fold_lanes(b.loop(0, keys[1] - keys[0], lanes, weigh, [self.zero])[0], add)
        factor = self._advance(column, before, peak, total)

        def mix(first: Register, masks: Sequence[Register | None]) -> None:
            self._mix_features(first, masks, keys, column * self.padded, factor)

        self._in_runs(mix)

    def _in_runs(self, body: Callable[[Register, Sequence[Register | None]], None]) -> None:
        """Covers the features with runs of vectors, as long as they can be. Only the very last vector has a mask."""
        b, done, vectors = self.b, self.b.const(0), self.tuning.thin_vectors
        while vectors:
            stop = self.features - self.features % (vectors * self.lanes)
            b.loop(done, stop, vectors * self.lanes, lambda first, n=vectors: body(first, [None] * n))
            done, vectors = stop, vectors // 2
        b.branch(done < self.features, lambda: body(done, [b.first_lanes(self.features - done, self.lanes)]))

    def _dots(self, queries: Rows, query: Register, keys: Range) -> Register:
        """One query's products with a vector of keys."""
        b, lanes, key = self.b, self.lanes, self.rows(self.key, KEY)
        starts = [key.at((keys[0] + i).min(keys[1] - 1)) for i in range(lanes)]

        def step(feature: Register, mask: Register | None, *totals: Register) -> Registers:
            vector = queries.read(queries.at(query) + feature, lanes)
            return [b.fma(vector, key.read(at + feature, lanes, mask), total) for at, total in zip(starts, totals)]

        return _lane_sums(b.lane_loop(0, self.features, lanes, step, [self.zero] * lanes))

    def _mix_features(
        self, first: Register, masks: Sequence[Register | None], keys: Range, at: Register, factor: Register
    ) -> None:
        b, lanes, value = self.b, self.lanes, self.rows(self.value, KEY)
        features = [first + i * lanes for i in range(len(masks))]

        def step(key: Register, *totals: Register) -> Registers:
            weight = b.load(self.scores, key - keys[0])
            parts = (value.read(value.at(key) + feature, lanes, mask) for feature, mask in zip(features, masks))
            return [b.fma(weight, part, total) for part, total in zip(parts, totals)]

        for feature, total in zip(features, b.loop(*keys, 1, step, [self.zero] * len(masks))):
            b.store(self.sums, at + feature, b.fma(b.load(self.sums, at + feature, lanes), factor, total))
