"""The GPU's kernel for the gradients of attention, which finds the weights again, a tile at a time.

In the first dispatch a workgroup owns queries, and leaves the two sums of each in the scratch. In the second it owns
keys. So every gradient has one writer, which adds in a fixed order.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence

from ...core.spec import Geometry, Kind, Spec, Store
from ...core.target import Gpu
from ..attention import KEY, QUERY, Backward
from ..builder import Register, Registers, bytes_of
from ..frame import Frame
from ..point import Point, combine
from ..schedule import ceil_div
from .attention_tiles import AttentionSchedule, ScoreTiles
from .limits import Dispatch, Option
from .team import scratch_memory
from .tiles import element_of

_GROUP = 2
_add = functools.partial(combine, "arith.addf")


class GpuAttentionBackward(AttentionSchedule):
    kind: Kind = "attention_backward"

    def has_scratch(self, spec: Spec) -> bool:
        return True

    def options(self, spec: Spec, geometry: Geometry, gpu: Gpu) -> Iterator[Option]:
        (batch, queries, keys, features), tile = spec.extents(geometry.sizes), self.tile(spec)
        group, slabs, words = geometry.sizes[_GROUP], ceil_div(features, tile.n), self.words(spec, geometry)
        block = 3 * tile.steps(features) + 2 * tile.steps(tile.n) + 3
        rest = features + tile.m + 2 * (tile.n + tile.finishing_steps)
        first = Dispatch(batch * ceil_div(queries, tile.m) * slabs, ceil_div(keys, tile.n) * block + rest, words)
        steps = group * ceil_div(queries, tile.n) * block + rest
        second = Dispatch(batch // group * ceil_div(keys, tile.m) * slabs, steps, words, entry=1)
        yield Option([first, second], 2 * batch * queries * bytes_of(element_of(spec)))

    def entries(self, spec: Spec, gpu: Gpu) -> Sequence[Callable[[Frame], None]]:
        return [self.emit, self._emit_for_keys]

    def emit(self, frame: Frame) -> None:
        gradients = _Gradients(frame, ScoreTiles(frame, self.tile(frame.spec), QUERY))
        gradients.tiles.for_each_tile(QUERY, gradients.of_queries)

    def _emit_for_keys(self, frame: Frame) -> None:
        gradients = _Gradients(frame, ScoreTiles(frame, self.tile(frame.spec), KEY))
        gradients.tiles.for_each_tile(_GROUP, gradients.of_keys)


class _Gradients:
    def __init__(self, frame: Frame, tiles: ScoreTiles) -> None:
        self.frame, self.b, self.tiles, self.parts = frame, frame.builder, tiles, Backward.of(frame)
        self.zero, self.scratch, parts = (
            self.b.const(0, tiles.element),
            scratch_memory(frame, tiles.element),
            self.parts,
        )
        # The instructions that differ from key to key.
        self.varying = {parts.product, parts.weight_grad, parts.visible, *parts.masks}
        for number, found in enumerate(frame.formula.instructions):
            if number not in (parts.mass, parts.centre) and not self.varying.isdisjoint(found.args):
                self.varying.add(number)

    def _slot(self, batch: Registers, query: Register) -> Register:
        """Where a query's mass lies in the scratch. Its centre follows."""
        flat = batch[0]
        for coordinate, size in zip([*batch[1:], query.min(self.tiles.queries - 1)], self.frame.sizes[1:]):
            flat = flat * size + coordinate
        return flat * 2

    def _product(self, store: Store) -> int:
        return self.frame.formula.results[store.value]

    def _values(
        self, wanted: Sequence[int], batch: Registers, corner: Registers, sums: Iterable[dict[int, Register]]
    ) -> list[list[list[Register]]]:
        """This thread's part of a tile of each instruction, with zeros in the columns past the end.

        `sums` has what is known of each of the thread's queries, and gains whatever else is the same for all keys.
        """
        tiles, parts = self.tiles, self.parts
        products = [parts.product, parts.weight_grad] if parts.score_grad in wanted else [parts.product]
        known = {number: tiles.products(number, batch, corner) for number in dict.fromkeys(products)}
        points, of_query = tiles.scores(batch, corner, parts.visible, known), [dict(found) for found in sums]
        for i, row in enumerate(points):
            for j, (point, _) in enumerate(row):
                shared = of_query[i if tiles.dims[0] == QUERY else j]
                point.known |= shared
                point.compute(wanted)
                shared |= {number: point.value(number) for number in point.known if number not in self.varying}
        return [[[self.b.select(exists, x.value(n), self.zero) for x, exists in row] for row in points] for n in wanted]

    def _store(self, store: Store, batch: Registers, corner: Registers, sums: Registers) -> None:
        def element(point: Point, total: Register) -> None:
            point.known[self._product(store)] = total
            point.finish([store])

        self.tiles.finish(batch, corner, sums, element)

    def _sums(self, batch: Registers, first: Register) -> tuple[Registers, Registers]:
        """The mass and the centre of this thread's queries. Masses are found only if the tile needs one."""
        b, tiles, parts, origin = self.b, self.tiles, self.parts, self.b.const(0)
        queries = [first + row for row in tiles.own_rows()]
        zeros, term = [self.zero] * len(queries), self.frame.formula.instructions[parts.centre].args[0]

        def add_feature(feature: Register, *totals: Register) -> Registers:
            return list(
                map(_add, totals, [tiles.point(batch, query, origin, feature).value(term) for query in queries])
            )

        def widen_reach(row: Register, stop: Register) -> Registers:
            return [b.select(tiles.point(batch, first + row, origin).value(parts.coarse), seen, stop)]

        def add_block(key: Register, *totals: Register) -> Registers:
            (raw,) = self._values([parts.raw], batch, (first, key), [{}] * len(queries))
            return [functools.reduce(_add, *pair) for pair in zip(raw, totals)]

        seen = tiles.seen_keys(first)
        (stop,) = b.loop(0, tiles.tile.m, 1, widen_reach, [origin])
        masses = b.loop(0, stop, tiles.tile.n, add_block, zeros)
        centres = b.loop(tiles.column, tiles.features, tiles.across, add_feature, zeros)
        return tiles.along_rows("arith.addf", masses), tiles.along_rows("arith.addf", centres)

    def of_queries(self, batch: list[Register], first: Register, feature: Register) -> None:
        b, tiles, parts = self.b, self.tiles, self.parts
        seen, (masses, centres) = tiles.seen_keys(first), self._sums(batch, first)

        def leave(query: Register, mass: Register, centre: Register) -> None:
            b.store(self.scratch, self._slot(batch, query), mass)
            b.store(self.scratch, self._slot(batch, query) + 1, centre)

        def block(key: Register, *sums: Register) -> Registers:
            known = [{parts.mass: mass, parts.centre: centre} for mass, centre in zip(masses, centres)]
            (score_grads,) = self._values([parts.score_grad], batch, (first, key), known)
            return tiles.mix(self._product(parts.query_grad), score_grads, batch, (key, seen, feature), sums)

        for row, mass, centre in zip(tiles.own_rows(), masses, centres):
            is_owner = feature.eq(0) & tiles.column.eq(0) & (first + row < tiles.queries)
            b.branch(is_owner, functools.partial(leave, first + row, mass, centre))
        self._store(parts.query_grad, batch, (first, feature), b.loop(0, seen, tiles.tile.n, block, tiles.zeros))

    def of_keys(self, heads: list[Register], first: Register, feature: Register) -> None:
        b, tiles, parts, count = self.b, self.tiles, self.parts, len(self.tiles.zeros)
        stores = parts.value_grad, parts.key_grad

        def member(number: Register, *totals: Register) -> Registers:
            batch = [*heads, number]

            def block(query: Register, *sums: Register) -> Registers:
                # These are read only after the products, which need the registers.
                slots = (self._slot(batch, query + column) for column in tiles.own_columns())
                known = (
                    {parts.mass: b.load(self.scratch, at), parts.centre: b.load(self.scratch, at + 1)} for at in slots
                )
                values = self._values([parts.weight, parts.score_grad], batch, (first, query), known)
                place, results = (query, tiles.queries, feature), []
                for store, left, part in zip(stores, values, (sums[:count], sums[count:])):
                    results += tiles.mix(self._product(store), left, batch, place, part)
                return results

            # Earlier queries see none of these keys.
            return b.loop(first - first.min(tiles.reach), tiles.queries, tiles.tile.n, block, totals)

        sums = b.loop(0, self.frame.sizes[_GROUP], 1, member, tiles.zeros * 2)
        for store, part in zip(stores, (sums[:count], sums[count:])):
            self._store(store, [*heads, b.const(0)], (first, feature), part)
