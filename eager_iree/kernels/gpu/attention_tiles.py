"""What attention and its gradient share on a GPU: tiles of scores, which never leave the workgroup.

A workgroup owns a tile's rows, and one slab of the result's features that is as wide as the tile. A wider head has its
scores computed again for each slab, so one kernel with a fixed number of registers serves every size.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ...core.spec import Geometry, Node, Spec
from ...core.target import Target
from ..attention import FEATURE, KEY, QUERY, operand
from ..builder import Register, Registers, bytes_of, dot, product, unravel
from ..frame import Frame
from ..point import Point
from .limits import GpuSchedule, gpu_of
from .team import Word, for_each_workgroup, read_words, strides_read_again
from .tiles import QUAD, Operand, Quads, Tile, Tiles, element_of, has_quads


class Tuning(NamedTuple):
    tile: Tile = Tile(32, 64, 32, 4, 4)


class Words(NamedTuple):
    has_quads: Word


def _loads(spec: Spec) -> list[Node]:
    """The operands of the products that come from memory."""
    found = [spec.nodes[arg] for node in spec.nodes if node.op == "matmul" for arg in node.args]
    found = [spec.nodes[node.args[0]] if node.op == "cast" else node for node in found]
    return [node for node in found if node.op == "load"]


@dataclass(eq=False)
class AttentionSchedule(GpuSchedule):
    tuning: Tuning = field(default_factory=Tuning)

    def _shared_bytes(self, element: str) -> int:
        tile = self.tuning.tile.of(element)
        return tile.shared_bytes(element) + tile.m * tile.n * bytes_of(element)

    def shared_bytes(self, spec: Spec) -> int:
        return self._shared_bytes(element_of(spec))

    def serves(self, target: Target) -> bool:
        """A device with too little shared memory takes separate products."""
        return target.is_gpu and self._shared_bytes("f64") <= gpu_of(target).shared_bytes

    def tile(self, spec: Spec) -> Tile:
        return self.tuning.tile.of(element_of(spec))

    def words(self, spec: Spec, geometry: Geometry) -> Words:
        accesses = (geometry.accesses[node.attr[1]] for node in _loads(spec))
        return Words(int(all(has_quads(geometry.sizes, access, FEATURE) for access in accesses)))


class ScoreTiles(Tiles):
    """Tiles whose rows run along the dimension `rows`, the queries or the keys, and columns along the other."""

    def __init__(self, frame: Frame, tile: Tile, rows: int) -> None:
        super().__init__(frame, tile, element_of(frame.spec), _loads(frame.spec))
        self.dims = rows, QUERY + KEY - rows
        self.queries, self.keys, self.features = frame.sizes[QUERY:]
        (self.reach,) = (self.b.index(value) for value in frame.values if value.element == "i64")
        self.held = Quads.shared(frame, tile.m * tile.n // QUAD, self.element)
        self._has_quads = read_words(frame, Words).has_quads.eq(1)

    def for_each_tile(self, batch_rank: int, body: Callable[[list[Register], Register, Register], None]) -> None:
        """Calls `body(batch, first row, first feature)`."""
        frame, tile = self.frame, self.tile
        counts = [*frame.sizes[:batch_rank], frame.sizes[self.dims[0]].ceil_div(tile.m), self.features.ceil_div(tile.n)]

        def task(number: Register) -> None:
            *batch, row, slab = unravel(number, counts)
            with strides_read_again(frame, number):
                body(batch, row * tile.m, slab * tile.n)

        for_each_workgroup(frame, product(counts), task)

    def seen_keys(self, first_query: Register) -> Register:
        """How many keys a tile of queries can see."""
        return self.keys.min((first_query + self.tile.m).min(self.queries) + self.reach)

    def _matrix(self, number: int, side: int, batch: Registers, dim: int) -> tuple[Node, Register, Register]:
        node = operand(self.frame.formula, number, side)
        start, strides = self.frame.accesses[node.attr[1]]
        return node, start + dot(batch, strides), strides[dim]

    def products(self, number: int, batch: Registers, corner: Registers) -> list[list[Register]]:
        """This thread's part of the product `number`, which is of queries and keys over the features."""

        def side(dim: int, first: Register) -> Operand:
            node, start, stride = self._matrix(number, dim - QUERY, batch, dim)
            return Operand(node, start, stride.__mul__, lambda k: k, first, self.frame.sizes[dim], self._has_quads)

        with strides_read_again(self.frame, corner[1]):
            left, right = map(side, self.dims, corner)
        return self.by_row(self.multiply(left, right, self.b.const(0), self.features, self.zeros))

    def mix(
        self, number: int, values: Sequence[Registers], batch: Registers, place: Registers, sums: Registers
    ) -> list[Register]:
        """Adds the product `number`, of a tile of `values` and a slab, to `sums`. `place` has the tile's first column,
        the column at which the values are zero from then on, and the slab's first feature."""
        first, stop, feature = place
        with strides_read_again(self.frame, first):
            node, start, stride = self._matrix(number, 1, batch, self.dims[1])
        self.hold(self.held, values)
        right = Operand(node, start, lambda i: i, stride.__mul__, feature, self.features, None, self._has_quads)
        return self.multiply(self.held, right, first, stop.min(first + self.tile.n), sums)

    def point(self, batch: Registers, row: Register, column: Register, feature: Register | int = 0) -> Point:
        """A row or a column past the end is taken as the last."""
        place = {dim: at.min(self.frame.sizes[dim] - 1) for dim, at in zip(self.dims, (row, column))}
        return Point(self.frame, [*batch, place[QUERY], place[KEY], self.b.index(feature)])

    def scores(
        self, batch: Registers, corner: Registers, visible: int, known: Mapping[int, Sequence[Registers]]
    ) -> list[list[tuple[Point, Register]]]:
        """The point of each of this thread's scores, which knows the products, and whether its column exists."""

        def at(i: int, j: int) -> tuple[Point, Register]:
            point = self.point(batch, rows[i], columns[j])
            point.known = {number: values[i][j] for number, values in known.items()}
            point.known[visible] = self.b.compare("sle", point.coordinates[KEY] - point.coordinates[QUERY], self.reach)
            return point, columns[j] < self.frame.sizes[self.dims[1]]

        rows, columns = ([first + i for i in own] for first, own in zip(corner, (self.own_rows(), self.own_columns())))
        return [[at(i, j) for j in range(len(columns))] for i in range(len(rows))]

    def finish(
        self, batch: Registers, corner: Registers, sums: Registers, body: Callable[[Point, Register], None]
    ) -> None:
        """Calls `body(point, sum)` for each row and feature of a slab that exists."""

        def element(row: Register, column: Register, total: Register) -> None:
            row, feature = corner[0] + row, corner[1] + column
            inside = (row < self.frame.sizes[self.dims[0]]) & (feature < self.features)
            with strides_read_again(self.frame, row):
                self.b.branch(inside, lambda: body(self.point(batch, row, self.b.const(0), feature), total))

        self.for_each(sums, element)
