"""A workgroup's product of two tiles, which matrix products and attention are both made of.

The operands pass through shared memory a block of depth at a time, and each thread keeps a rectangle of sums in
registers. Everything moves in *quads*, vectors of four numbers. A thread fetches one block while it
multiplies the one before.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...core.elements import ELEMENTS
from ...core.spec import Node, Spec
from ...core.target import THREADS
from ..builder import Memory, Register, Registers, bytes_of, type_of, vector_of
from ..frame import Frame
from ..point import combine, widen
from ..schedule import ceil_div
from .team import barrier, binding_as, shared_memory, thread_number

QUAD = 4
# Shared memory serves this many threads' quads at once, if they are neighbours.
_BANKS = 8


class Tile(NamedTuple):
    """A workgroup has `m` by `n` sums, and each thread `rows` by `columns` of them. A block is `k` deep in float32.

    If blocks are summed `apart`, a deep product has a smaller rounding error, and a thread twice the registers.
    """

    m: int
    n: int
    k: int
    rows: int
    columns: int
    apart: bool = False

    def of(self, element: str) -> "Tile":
        """With blocks of as many bytes, in another type."""
        if self.m // self.rows * (self.n // self.columns) != THREADS or any(size % QUAD for size in self[:5]):
            raise ValueError(f"the threads' quads do not cover {self}")
        if self.m % (QUAD * _BANKS) or self.n % (QUAD * _BANKS):
            raise ValueError(f"the sides of {self} must be multiples of {QUAD * _BANKS}")
        return self._replace(k=max(self.k * 4 // bytes_of(element), QUAD))

    def shared_bytes(self, element: str) -> int:
        return (self.k * (self.m + self.n) + THREADS * self.columns) * bytes_of(element)

    def steps(self, depth: int) -> int:
        """The loop iterations of one `multiply`."""
        return (ceil_div(depth, self.k) + 1) * (self.k + 2)

    @property
    def finishing_steps(self) -> int:
        """Those of `for_each`, counting its body as one."""
        return self.rows * (self.columns + 2)


class Operand(NamedTuple):
    """A matrix in the storage of the load `node`. An element lies at `start` + `line(i)` + `depth(k)`, and the tile
    begins at line `first` of `lines`. The last two say, if it may, whether the launch has whole and aligned quads."""

    node: Node
    start: Register
    line: Callable[[Register], Register]
    depth: Callable[[Register], Register]
    first: Register
    lines: Register
    along_depth: Register | None = None
    along_lines: Register | None = None


def element_of(spec: Spec) -> str:
    """The type in which a kernel's products are summed."""
    return ELEMENTS[next(node.dtype for node in spec.nodes if node.op == "matmul")].on_gpu


def has_quads(sizes: Sequence[int], access: tuple[int, Sequence[int]], dim: int) -> bool:
    """Whether an access can be read in aligned quads along a dimension."""
    offset, strides = access
    others = [stride for i, stride in enumerate(strides) if i != dim]
    return strides[dim] == 1 and not any(number % QUAD for number in (sizes[dim], offset, *others))


def lanes(vector: Register) -> list[Register]:
    return [vector.builder.lane(vector, i) for i in range(QUAD)]


class Quads(NamedTuple):
    """Memory whose elements are quads."""

    memory: Memory
    element: str

    @classmethod
    def shared(cls, frame: Frame, count: int, element: str) -> "Quads":
        return cls(shared_memory(frame.builder, count, type_of(element, QUAD)), element)

    @classmethod
    def of_loads(cls, frame: Frame, nodes: Sequence[Node]) -> dict[int, "Quads"]:
        """By binding, the storages of these loads. Must be called outside any loop or branch."""
        stored = {node.attr[0]: ELEMENTS[node.dtype].on_gpu for node in nodes}
        return {i: cls(binding_as(frame, i, type_of(element, QUAD)), element) for i, element in stored.items()}

    def load(self, at: Register) -> Register:
        return at.builder.define(f"memref.load {self.memory.name}[{at}] : {self.memory.type}", self.element, QUAD)

    def store(self, at: Register, value: Register) -> None:
        at.builder.line(f"memref.store {value}, {self.memory.name}[{at}] : {self.memory.type}")


class Tiles:
    """`loads` are the operands that it will be given. Every thread of the workgroup must reach each call.

    A thread's sums are quads along the columns, row after row. Its quads of rows, and of columns, interleave with
    those of its neighbours.
    """

    def __init__(self, frame: Frame, tile: Tile, element: str, loads: Sequence[Node]) -> None:
        self.frame, self.b, self.tile, self.element = frame, frame.builder, tile, element
        self.thread, self._storages = thread_number(self.b), Quads.of_loads(frame, loads)
        self.down, self.across, self._wide = tile.m // tile.rows, tile.n // tile.columns, tile.columns // QUAD
        self.row, self.column = self.thread // self.across, self.thread % self.across
        self.zero = self.b.const(0, element, QUAD)
        self.zeros = [self.zero] * (tile.rows * self._wide)
        # Each has a block, as quads along the lines, depth after depth.
        self._blocks = [Quads.shared(frame, tile.k * lines // QUAD, element) for lines in (tile.m, tile.n)]
        self._sums = shared_memory(self.b, THREADS * tile.columns, element)

    def own_rows(self) -> list[Register]:
        return [(self.row + i // QUAD * self.down) * QUAD + i % QUAD for i in range(self.tile.rows)]

    def own_columns(self) -> list[Register]:
        return [(self.column + i // QUAD * self.across) * QUAD + i % QUAD for i in range(self.tile.columns)]

    def by_row(self, sums: Registers) -> list[list[Register]]:
        """A thread's sums one by one."""
        return [[x for part in sums[i : i + self._wide] for x in lanes(part)] for i in range(0, len(sums), self._wide)]

    def scaled(self, sums: Registers, factors: Registers) -> list[Register]:
        """With a factor for each row."""
        return [self.b.op("arith.mulf", part, factors[i // self._wide]) for i, part in enumerate(sums)]

    def hold(self, held: Quads, values: Sequence[Registers]) -> None:
        """Makes numbers that the threads have, by row, the left operand of a product over their columns."""
        for j, column in enumerate(self.own_columns()):
            for i in range(0, self.tile.rows, QUAD):
                at = column * (self.tile.m // QUAD) + self.row + i // QUAD * self.down
                held.store(at, vector_of([row[j] for row in values[i : i + QUAD]]))

    def multiply(
        self, left: Operand | Quads, right: Operand, start: Register, stop: Register, sums: Registers
    ) -> list[Register]:
        """Adds the products at depths `start` to `stop`. A `left` that is held must be zero from there on."""
        b, k = self.b, self.tile.k
        sides = [(1, right)] if isinstance(left, Quads) else [(0, left), (1, right)]
        squares = [
            _Square(self, operand, self._storages[operand.node.attr[0]], self._blocks[side], self.tile[side], first)
            for side, operand in sides
            for first in range(0, self.tile[side] * k // QUAD**2, THREADS)
        ]

        def block(depth: Register, *totals: Register) -> Registers:
            def add() -> Registers:
                lefts = (left, depth - start - k) if isinstance(left, Quads) else (self._blocks[0], b.const(0))
                if not self.tile.apart:
                    return self._add_block(*lefts, totals)
                return [b.op("arith.addf", *pair) for pair in zip(totals, self._add_block(*lefts, self.zeros))]

            stores = [square.fetch(depth, stop) for square in squares]
            added = b.branch(start < depth, add, lambda: totals, totals)
            barrier(b)
            for store in stores:
                store()
            barrier(b)
            return added

        return b.loop(start, stop + k, k, block, sums)

    def _add_block(self, left: Quads, first: Register, sums: Registers) -> Registers:
        b, tile = self.b, self.tile

        def step(k: Register, *totals: Register) -> Registers:
            row, column = (first + k) * (tile.m // QUAD) + self.row, k * (tile.n // QUAD) + self.column
            lefts = [x for i in range(tile.rows // QUAD) for x in lanes(left.load(row + i * self.down))]
            rights = [self._blocks[1].load(column + i * self.across) for i in range(self._wide)]
            return [b.fma(lefts[i // self._wide], rights[i % self._wide], total) for i, total in enumerate(totals)]

        return b.loop(0, tile.k, 1, step, sums)

    def along_rows(self, op: str, values: Registers) -> list[Register]:
        """Given a value for each of its rows, combines those of all the threads that share the row."""
        b, count = self.b, len(values)
        assert count <= self.tile.columns
        for i, value in enumerate(values):
            b.store(self._sums, self.thread + i * THREADS, value)
        barrier(b)

        def of_thread(column: Register | int) -> Registers:
            return [b.load(self._sums, self.row * self.across + column + i * THREADS) for i in range(count)]

        def merge(column: Register, *totals: Register) -> Registers:
            return [combine(op, *pair) for pair in zip(totals, of_thread(column))]

        totals = b.loop(1, self.across, 1, merge, of_thread(0))
        barrier(b)
        return totals

    def for_each(self, sums: Registers, body: Callable[[Register, Register, Register], None]) -> None:
        """Calls `body(row, column, sum)` all over the tile. The sums pass through shared memory, a row of each thread
        at a time, so the body's code is written once, and neighbouring threads get neighbouring columns."""
        b, n, columns = self.b, self.tile.n, self.own_columns()

        def one_row(i: Register) -> None:
            chosen = sums[: self._wide]
            for row in range(1, self.tile.rows):
                chosen = [b.select(i.eq(row), *pair) for pair in zip(sums[row * self._wide :], chosen)]
            for column, value in zip(columns, self.by_row(chosen)[0]):
                b.store(self._sums, self.row * n + column, value)
            barrier(b)

            def element(at: Register) -> None:
                body((at // n + i // QUAD * self.down) * QUAD + i % QUAD, at % n, b.load(self._sums, at))

            b.loop(self.thread, self.down * n, THREADS, element)
            barrier(b)

        b.loop(0, self.tile.rows, 1, one_row)


class _Square:
    """Four lines by four depths of a block, which one thread carries from an operand to shared memory.

    Lines past the end repeat the last, and depths past the end are zero. A warp's squares cover whole sectors of
    memory whichever way the operand lies.
    """

    def __init__(self, tiles: Tiles, operand: Operand, storage: Quads, block: Quads, lines: int, first: int) -> None:
        self.b, self.zero, self.operand, self.storage, self.block = tiles.b, tiles.zero, operand, storage, block
        self.memory, self.pitch = tiles.frame.bindings[operand.node.attr[0]], lines // QUAD
        number, deep = tiles.thread + first, tiles.tile.k // QUAD
        self.exists = number < self.pitch * deep
        self.line, self.depth = number // (_BANKS * deep) * _BANKS + number % _BANKS, number // _BANKS % deep * QUAD
        places = self._within(operand.first + self.line * QUAD, operand.lines, operand.along_lines)
        self.starts = [operand.start + operand.line(place) for place in places]

    def _within(self, first: Register, stop: Register, as_quad: Register | None) -> list[Register]:
        last = stop - 1
        room = last if as_quad is None else self.b.select(as_quad, stop - QUAD, last)
        return [first.min(room), *((first + i).min(last) for i in range(1, QUAD))]

    def fetch(self, depth: Register, stop: Register) -> Callable[[], object]:
        """Reads the square of the block at `depth`, and gives the function that stores it."""
        b, operand, zeros = self.b, self.operand, [self.zero] * QUAD
        first, wanted = depth + self.depth, self.exists & (depth < stop)

        def read() -> Registers:
            steps = [operand.depth(k) for k in self._within(first, stop, operand.along_depth)]

            def whole(at: Register) -> Register:
                return widen(self.storage.load(at // QUAD), operand.node.dtype)

            def one_by_one() -> Registers:
                loaded = (vector_of([b.load(self.memory, start + step) for start in self.starts]) for step in steps)
                return [widen(part, operand.node.dtype) for part in loaded]

            def along_depth() -> Registers:
                return list(map(vector_of, zip(*(lanes(whole(start + steps[0])) for start in self.starts))))

            def along_lines() -> Registers:
                return [whole(self.starts[0] + step) for step in steps]

            def other_ways() -> Registers:
                able = operand.along_lines
                return one_by_one() if able is None else b.branch(able, along_lines, one_by_one, zeros)

            able = operand.along_depth
            return other_ways() if able is None else b.branch(able, along_depth, other_ways, zeros)

        def store() -> None:
            for i, part in enumerate(parts):
                self.block.store((self.depth + i) * self.pitch + self.line, b.select(first + i < stop, part, self.zero))

        parts = b.branch(wanted, read, lambda: zeros, zeros)
        return lambda: b.branch(wanted, store)
