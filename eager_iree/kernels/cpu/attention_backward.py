"""The CPU's kernel for the gradients of attention, which finds the weights again, a block at a time.

One workgroup has all the queries that share a head of keys, and adds their shares to the keys' and values' gradients in
order. So the sums need no atomics, and do not depend on the number of threads.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ...core.spec import MAX_HEAD_SIZE, Kind, Spec, Store
from ..attention import KEY, QUERY, Backward, operand
from ..builder import Memory, Register, Registers, product, unravel
from ..frame import Frame
from ..point import Point
from .attention_panels import Panels, Rows, Tile, add
from .tiles import CpuSchedule, Range, Tiling, for_each_tile

_GROUP = 2


class Tuning(NamedTuple):
    """Each product keeps `tile_rows` keys or features in registers, and a block is a multiple of that."""

    tile_rows: int = 6
    block_keys: int = 48


@dataclass(eq=False)
class CpuAttentionBackward(CpuSchedule):
    """Tiles of the batch, less its last dimension."""

    kind: Kind = "attention_backward"
    tuning: Tuning = field(default_factory=Tuning)

    def extents(self, spec: Spec, sizes: Sequence[int]) -> tuple[int, ...]:
        return math.prod(sizes[:_GROUP]), 1, 1

    def microseconds(self, spec: Spec, sizes: Sequence[int]) -> float:
        batch, queries, keys, features = spec.extents(sizes)
        return batch * keys * (queries + 8) * (5 * features + 30) / 40e3

    def cut(self, spec: Spec, whole: Tiling, wanted: int, threads: int) -> Tiling:
        return whole.cut(0, 1, wanted)

    def emit(self, frame: Frame) -> None:
        _Gradients(frame, self.tuning).emit()


class _Gradients(Panels):
    def __init__(self, frame: Frame, tuning: Tuning) -> None:
        self.parts = parts = Backward.of(frame)
        super().__init__(frame, parts, tuning.tile_rows, tuning.block_keys)
        self.query, self.key = (operand(frame.formula, parts.product, side) for side in (0, 1))
        self.grad, self.value = (operand(frame.formula, parts.weight_grad, side) for side in (0, 1))
        self.turned_queries, self.turned_grads, self.sums = (self.across() for _ in range(3))
        self.query_rows, self.grad_rows = (self.across(MAX_HEAD_SIZE) for _ in range(2))
        self.weights, self.score_grads = (self.across(tuning.block_keys) for _ in range(2))
        self.staged_keys, self.staged_values = self.staging(self.key), self.staging(self.value)
        self.per_query = {number: self.across(1) for number in (parts.log_total, parts.centre, parts.mass)}

    def emit(self) -> None:
        frame, b = self.frame, self.b

        def one(number: Register) -> None:
            head = unravel(number, frame.sizes[:_GROUP])
            self.batch = [*head, b.const(0)]
            for store in (self.parts.key_grad, self.parts.value_grad):
                self._clear_total(self._stored(store, KEY))

            def member(within: Register) -> None:
                self.batch = [*head, within]
                b.chunks((b.const(0), self.queries), self.width, self._panel)

            b.loop(0, frame.sizes[_GROUP], 1, member)

        def tile(heads: Range, *_: Range) -> None:
            b.loop(*heads, 1, one)

        for_each_tile(frame, [product(frame.sizes[:_GROUP]), b.const(1), b.const(1)], tile)

    def _stored(self, store: Store, dim: int) -> Rows:
        assert store.access is not None
        return self.placed(store.binding, store.access, dim)

    def _clear_total(self, total: Rows) -> None:
        b = self.b

        def row(key: Register) -> None:
            def vector(feature: Register, mask: Register | None) -> None:
                b.store(total.memory, total.at(key) + feature, self.zero, mask)

            b.lane_loop(0, self.features, self.lanes, vector)

        b.loop(0, self.keys, 1, row)

    def _panel(self, rows: Range) -> None:
        b, parts, count = self.b, self.parts, rows[1] - rows[0]
        queries = self.copied(self.rows(self.query, QUERY), rows, self.query_rows)
        grads = self.copied(self.rows(self.grad, QUERY), rows, self.grad_rows)

        def start(column: Register) -> None:
            self.turn_in(queries, rows, column, self.turned_queries)
            self.turn_in(grads, rows, column, self.turned_grads)
            self.clear(self.sums, column)
            for memory in self.per_query.values():
                b.store(memory, column, self.zero)

        def block(keys: Range) -> None:
            key = self.copied(self.rows(self.key, KEY), keys, self.staged_keys)
            value = self.copied(self.rows(self.value, KEY), keys, self.staged_values)
            self.over_features(key, keys, self.turned_queries, count, self.weights)
            self.over_features(value, keys, self.turned_grads, count, self.score_grads)
            b.loop(0, count, self.lanes, lambda column: self._differentiate(rows, column, keys))
            self.over_keys(key, keys, self.score_grads, count, self.sums)
            self._over_queries(self.weights, grads, rows, keys, parts.value_grad)
            self._over_queries(self.score_grads, queries, rows, keys, parts.key_grad)

        b.loop(0, count, self.lanes, start)
        (any_coarse,) = b.loop(*rows, 1, lambda query, so_far: [so_far | self._note(query, rows)], [b.const(0, "i1")])
        b.branch(any_coarse, lambda: self.visible_blocks(rows[1] - 1, lambda keys: self._add_masses(rows, keys)))
        self.visible_blocks(rows[1] - 1, block)
        b.loop(0, count, self.lanes, lambda column: self._finish(rows, column))

    def _note(self, query: Register, rows: Range) -> Register:
        """Keeps a query's log-sum-exp and its centre, and says whether it needs its mass."""
        b, parts, term = self.b, self.parts, self.instructions[self.parts.centre].args[0]

        def vector(feature: Register, mask: Register | None, total: Register) -> Registers:
            return [add(total, self.feature_point(query, feature, mask).value(term))]

        (total,) = b.lane_loop(0, self.features, self.lanes, vector, [self.zero])
        b.store(self.per_query[parts.centre], query - rows[0], b.fold_lanes(total, add))
        point = Point(self.frame, [*self.batch, query, b.const(0), b.const(0)])
        b.store(self.per_query[parts.log_total], query - rows[0], point.value(parts.log_total))
        return point.value(parts.coarse)

    def _known(self, column: Register) -> dict[int, Register]:
        return {number: self.b.load(memory, column, self.lanes) for number, memory in self.per_query.items()}

    def _add_masses(self, rows: Range, keys: Range) -> None:
        b, parts, count = self.b, self.parts, rows[1] - rows[0]
        key = self.copied(self.rows(self.key, KEY), keys, self.staged_keys)
        self.over_features(key, keys, self.turned_queries, count, self.weights)

        def vector(column: Register) -> None:
            known = self._known(column)

            def step(point: Point, _: Register, total: Register) -> Registers:
                point.known |= known
                return [add(total, point.value(parts.raw))]

            (total,) = self.each_key(rows, column, keys, {parts.product: self.weights}, step, [self.zero])
            b.store(self.per_query[parts.mass], column, add(known[parts.mass], total))

        b.loop(0, count, self.lanes, vector)

    def _differentiate(self, rows: Range, column: Register, keys: Range) -> None:
        """Turns a block's two products into weights and the scores' gradients, for one vector of queries."""
        parts, known = self.parts, self._known(column)

        def step(point: Point, at: Register) -> None:
            point.known |= known
            self.b.store(self.weights, at, point.value(parts.weight))
            self.b.store(self.score_grads, at, point.value(parts.score_grad))

        self.each_key(rows, column, keys, {parts.product: self.weights, parts.weight_grad: self.score_grads}, step)

    def _over_queries(self, left: Memory, right: Rows, rows: Range, keys: Range, store: Store) -> None:
        """Adds the panel's share to a block of a gradient. A tile's rows past the end repeat the last."""
        b, lanes, total = self.b, self.lanes, self._stored(store, KEY)

        def tile(first: Register, feature: Register) -> None:
            tiled = [(first + i).min(keys[1] - 1) for i in range(self.tile_rows)]
            starts = [(key - keys[0]) * self.width for key in tiled]

            def add_to_total(shares: Tile) -> None:
                last = len(shares[0]) - 1
                masks = [None] * last + [b.first_lanes(self.features - feature - last * lanes, lanes)]
                places = [(total.at(key) + feature + v * lanes, masks[v]) for key in tiled for v in range(last + 1)]
                flat = [share for row in shares for share in row]
                sums = [add(total.read(at, lanes, mask), share) for (at, mask), share in zip(places, flat)]
                for (at, mask), value in zip(places, sums):
                    b.store(total.memory, at, value, mask)

            def scalars(k: Register) -> Registers:
                return [b.load(left, at + k) for at in starts]

            part = right._replace(start=right.at(rows[0]) + feature)
            self.multiply(self.features - feature, rows[1] - rows[0], scalars, part, add_to_total)

        def features(feature: Register) -> None:
            b.loop(*keys, self.tile_rows, lambda first: tile(first, feature))

        b.loop(0, self.features, self.width, features)

    def _finish(self, rows: Range, column: Register) -> None:
        b, spent, result = self.b, self.turned_queries, self._stored(self.parts.query_grad, QUERY)
        self.turn_out(self.sums, column, spent)

        def one(i: Register) -> None:
            def vector(feature: Register, mask: Register | None) -> None:
                value = b.load(spent, i * self.padded + feature, self.lanes)
                b.store(result.memory, result.at(rows[0] + column + i) + feature, value, mask)

            b.lane_loop(0, self.features, self.lanes, vector)

        b.loop(0, (rows[1] - rows[0] - column).min(self.lanes), 1, one)
