"""The GPU's attention kernel. A workgroup takes a tile of queries through the keys, a block at a time, and rescales
what it has summed when a block raises a query's peak."""

import functools
import math
from collections.abc import Iterator

from ...core.spec import Geometry, Kind, Spec
from ...core.target import Gpu
from ..attention import FEATURE, QUERY, Forward, under
from ..builder import Register, Registers, vector_of
from ..frame import Frame
from ..point import Point, combine
from ..schedule import ceil_div
from .attention_tiles import AttentionSchedule, ScoreTiles
from .limits import Dispatch, Option

_larger, _add = (functools.partial(combine, op) for op in ("arith.maximumf", "arith.addf"))


class GpuAttention(AttentionSchedule):
    kind: Kind = "attention"

    def options(self, spec: Spec, geometry: Geometry, gpu: Gpu) -> Iterator[Option]:
        (batch, queries, keys, features), tile = spec.extents(geometry.sizes), self.tile(spec)
        block = tile.steps(features) + tile.steps(tile.n) + tile.n
        steps = ceil_div(keys, tile.n) * block + tile.n + tile.finishing_steps
        tasks = batch * ceil_div(queries, tile.m) * ceil_div(features, tile.n)
        yield Option([Dispatch(tasks, steps, self.words(spec, geometry))])

    def emit(self, frame: Frame) -> None:
        attention = _Attention(frame, ScoreTiles(frame, self.tile(frame.spec), QUERY))
        attention.tiles.for_each_tile(QUERY, attention.tile)


class _Attention:
    def __init__(self, frame: Frame, tiles: ScoreTiles) -> None:
        self.frame, self.b, self.tiles, self.parts = frame, frame.builder, tiles, Forward.of(frame)
        self.zero, self.lowest = (self.b.const(x, tiles.element) for x in (0, -math.inf))

    def _weigh(self, score: Register, peak: Register) -> Register:
        return Point(self.frame, [], known={self.parts.score: score, self.parts.peak: peak}).value(self.parts.weight)

    def tile(self, batch: list[Register], query: Register, feature: Register) -> None:
        b, tiles, parts, rows = self.b, self.tiles, self.parts, self.tiles.tile.rows
        seen = tiles.seen_keys(query)

        # A row's peak is the same in all its threads. Its total is the sum of theirs.
        def block(key: Register, *state: Register) -> Registers:
            before, totals, sums = state[:rows], state[rows : 2 * rows], state[2 * rows :]
            known = {parts.product: tiles.products(parts.product, batch, (query, key))}
            points = tiles.scores(batch, (query, key), parts.visible, known)
            scores = [
                [b.select(exists, point.value(parts.score), self.lowest) for point, exists in row] for row in points
            ]
            peaks = tiles.along_rows(
                "arith.maximumf", [functools.reduce(_larger, *pair) for pair in zip(scores, before)]
            )
            weights = [[self._weigh(score, peak) for score in row] for row, peak in zip(scores, peaks)]
            factors = list(map(self._weigh, before, peaks))
            totals = tuple(map(b.fma, totals, factors, [functools.reduce(_add, row) for row in weights]))
            return [
                *peaks,
                *totals,
                *tiles.mix(parts.mix, weights, batch, (key, seen, feature), tiles.scaled(sums, factors)),
            ]

        state = b.loop(0, seen, tiles.tile.n, block, [self.lowest] * rows + [self.zero] * rows + tiles.zeros)
        self._finish(
            batch,
            (query, feature),
            state[:rows],
            tiles.along_rows("arith.addf", state[rows : 2 * rows]),
            state[2 * rows :],
        )

    def _finish(
        self, batch: Registers, corner: Registers, peaks: Registers, totals: Registers, sums: Registers
    ) -> None:
        b, tiles, parts, formula = self.b, self.tiles, self.parts, self.frame.formula
        mixed = [
            store for store in self.frame.spec.stores if parts.mix in under(formula, [formula.results[store.value]])
        ]

        # The weights are spent, so their memory takes each row's peak and total.
        def publish() -> None:
            for row, peak, total in zip(tiles.own_rows(), peaks, totals):
                tiles.held.store(row, vector_of([peak, total, peak, total]))

        def element(point: Point, total: Register) -> None:
            row = tiles.held.load(point.coordinates[QUERY] - corner[0])
            point.known = {parts.peak: b.lane(row, 0), parts.total: b.lane(row, 1), parts.mix: total}
            point.finish(mixed)
            others = [store for store in self.frame.spec.stores if store not in mixed]
            b.branch(point.coordinates[FEATURE].eq(0), lambda: point.finish(others))

        b.branch(tiles.column.eq(0), publish)
        tiles.finish(batch, corner, sums, element)
