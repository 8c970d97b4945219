"""The matrix product on a GPU, with the kernel's elementwise tail.

A workgroup stages both operands in shared memory, through any strides, and each thread keeps a square of
sums in registers. A product too thin to fill such tiles gives each sum to a team instead; the launch
chooses, with its third word.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ...core.spec import Kind, Spec
from ..builder import Register, Registers, dot, product, unravel
from ..frame import Frame
from ..point import Point, widen
from ..schedule import ceil_div
from .limits import GpuSchedule, Option, element_steps, team_options
from .team import THREADS, Team, barrier, for_each_workgroup, shared_memory, thread_number


class Tuning(NamedTuple):
    """A workgroup's tile, which its threads' squares of sums must cover exactly."""

    m: int = 32
    n: int = 64
    k: int = 16
    square: int = 4
    # A product with no more rows or columns than this goes to teams.
    thin: int = 4


@dataclass(eq=False)
class GpuMatmul(GpuSchedule):
    """A workgroup per tile, or a team per sum."""

    kind: Kind = "matmul"
    tuning: Tuning = field(default_factory=Tuning)

    def options(self, spec: Spec, sizes: Sequence[int]) -> Iterator[Option]:
        (batch, m, n, k), tile = spec.extents(sizes), self.tuning
        if min(m, n) > tile.thin:
            steps = ceil_div(k, tile.k) * (tile.k + 2) + (tile.square**2 + 1) * element_steps(spec) + 1
            yield Option(batch * ceil_div(m, tile.m) * ceil_div(n, tile.n), steps, tiled=True)
        yield from team_options(spec, sizes, adjacent=spec.accesses[1].step == "across")

    def emit(self, frame: Frame) -> None:
        ways = _Product(frame, self.tuning)
        frame.builder.branch(frame.launch_word(2).eq(0), ways.by_teams, ways.by_tiles)


class _Product:
    def __init__(self, frame: Frame, tile: Tuning) -> None:
        self.frame, self.b, self.tile, spec = frame, frame.builder, tile, frame.spec
        # One element of padding keeps a column of a staged operand out of a single memory bank.
        self.pitches = (tile.m + 1, tile.n + 1)
        self.starts = (0, tile.k * self.pitches[0])
        self.dims = spec.groups
        self.sizes = [frame.sizes[dims] for dims in self.dims]
        self.batches, *self.extents, self.depth = map(product, self.sizes)
        self.operands = [node for node in spec.nodes if node.op == "load"][:2]
        self.result = [found.op for found in frame.formula.instructions].index("matmul")
        self.zero = self.b.const(0, frame.formula.instructions[self.result].type)
        self.along_k = (True, spec.accesses[1].step == "across")
        self.team = Team(frame, self.along_k[1], [self.zero.element])
        # It holds the operands first, and then the sums on their way to the tail.
        self.shared = shared_memory(self.b, max(tile.m * tile.n, tile.k * sum(self.pitches)), self.zero.element)
        self.thread = thread_number(self.b)

    def _offset(self, side: int, group: int, flat: Register) -> Register:
        return dot(unravel(flat, self.sizes[group]), self.frame.accesses[side][1][self.dims[group]])

    def _load(self, side: int, at: Register) -> Register:
        node = self.operands[side]
        return widen(self.b.load(self.frame.bindings[node.attr[0]], at), node.dtype)

    def _finish(self, coordinates: Registers, total: Register) -> None:
        Point(self.frame, coordinates, known={self.result: total}).finish(self.frame.spec.stores)

    def by_teams(self) -> None:
        b, team = self.b, self.team

        def element(coordinates: list[Register], active: Register) -> None:
            starts = [start + dot(coordinates, strides) for start, strides in self.frame.accesses[:2]]

            def step(k: Register, total: Register) -> Registers:
                left, right = (self._load(side, starts[side] + self._offset(side, 3, k)) for side in range(2))
                return [b.fma(left, right, total)]

            (partial,) = b.loop(team.lane, b.select(active, self.depth, 0), team.width, step, [self.zero])
            total = team.reduce("arith.addf", partial)
            b.branch(active & team.lane.eq(0), lambda: self._finish(coordinates, total))

        team.for_each(self.frame.sizes[: self.dims[3].start], element)

    def by_tiles(self) -> None:
        counts = [self.batches, self.extents[0].ceil_div(self.tile.m), self.extents[1].ceil_div(self.tile.n)]

        def tile(number: Register) -> None:
            batch, row, column = unravel(number, counts)
            corner = row * self.tile.m, column * self.tile.n
            self._finish_tile(batch, corner, self._multiply([self._stager(s, batch, corner[s]) for s in range(2)]))

        for_each_workgroup(self.b, product(counts), tile)

    def _stager(self, side: int, batch: Register, first: Register) -> Callable[[Register], None]:
        """A function that copies this thread's share of one operand's tile, from a depth on. Lines past
        the end repeat the last, and depths past the end are zero."""
        b, lines, thread = self.b, (self.tile.m, self.tile.n)[side], self.thread
        if self.along_k[side]:
            shares = [
                (thread // self.tile.k + i, thread % self.tile.k) for i in range(0, lines, THREADS // self.tile.k)
            ]
        else:
            shares = [(thread % lines, thread // lines + i) for i in range(0, self.tile.k, THREADS // lines)]
        base = self.frame.accesses[side][0] + self._offset(side, 0, batch)
        last = self.extents[side] - 1
        starts = [base + self._offset(side, 1 + side, (first + line).min(last)) for line, _ in shares]

        def stage(depth: Register) -> None:
            for start, (line, k) in zip(starts, shares):
                value = self._load(side, start + self._offset(side, 3, (depth + k).min(self.depth - 1)))
                value = b.select(depth + k < self.depth, value, self.zero)
                b.store(self.shared, k * self.pitches[side] + line + self.starts[side], value)

        return stage

    def _own_lines(self) -> list[list[Register]]:
        """The rows and the columns of this thread's square, which interleave with its neighbours'."""
        across = self.tile.n // self.tile.square
        firsts = (self.thread // across, THREADS // across), (self.thread % across, across)
        return [[first + i * step for i in range(self.tile.square)] for first, step in firsts]

    def _multiply(self, stagers: list[Callable[[Register], None]]) -> Registers:
        b, own, zeros = self.b, self._own_lines(), [self.zero] * self.tile.square**2

        def step(k: Register, *sums: Register) -> Registers:
            lefts, rights = (
                [b.load(self.shared, k * pitch + line + start) for line in lines]
                for lines, pitch, start in zip(own, self.pitches, self.starts)
            )
            return [
                b.fma(lefts[i // self.tile.square], rights[i % self.tile.square], total) for i, total in enumerate(sums)
            ]

        def block(depth: Register, *totals: Register) -> Registers:
            for stage in stagers:
                stage(depth)
            barrier(b)
            # Summing each block apart keeps the rounding error of a deep product small.
            sums = b.loop(0, self.tile.k, 1, step, zeros)
            barrier(b)
            return [b.op("arith.addf", *pair) for pair in zip(totals, sums)]

        return b.loop(0, self.depth, self.tile.k, block, zeros)

    def _finish_tile(self, batch: Register, corner: Registers, totals: Registers) -> None:
        """Passing the sums through shared memory needs one copy of the tail's code, and stores whole rows."""
        b, (rows, columns) = self.b, self._own_lines()
        for i, total in enumerate(totals):
            b.store(self.shared, rows[i // self.tile.square] * self.tile.n + columns[i % self.tile.square], total)
        barrier(b)

        def element(i: Register) -> None:
            row, column = corner[0] + i // self.tile.n, corner[1] + i % self.tile.n
            coordinates = [c for flat, sizes in zip((batch, row, column), self.sizes) for c in unravel(flat, sizes)]
            inside = (row < self.extents[0]) & (column < self.extents[1])
            b.branch(inside, lambda: self._finish(coordinates, b.load(self.shared, i)))

        b.loop(self.thread, self.tile.m * self.tile.n, THREADS, element)
        barrier(b)
