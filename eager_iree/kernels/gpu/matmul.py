"""The matrix product on a GPU, with the kernel's elementwise tail.

A launch picks one of the kernel's functions by its shape: a tile of one of several sizes for each workgroup, or, if the
product is too thin to fill a tile, a team for each sum. When that gives too little to do at once, the depth is split.
The splits leave their sums in the scratch, and teams then add those up in a fixed order.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ...core.spec import Geometry, Kind, Spec
from ...core.target import THREADS, Gpu
from ..builder import Register, Registers, bytes_of, dot, product, unravel
from ..frame import Frame
from ..point import Point, widen
from ..schedule import ceil_div
from .limits import LEVELS, PLENTY, Dispatch, GpuSchedule, Option, element_steps, team_levels
from .team import Team, Word, for_each_workgroup, read_words, scratch_memory, strides_read_again
from .tiles import QUAD, Operand, Quads, Tile, Tiles, element_of, has_quads, lanes

_BATCH, _DEPTH = 0, 3


class Tuning(NamedTuple):
    """`tiles` run from the smallest. A launch takes the largest that gives `workgroups`, and pads little more."""

    tiles: tuple[Tile, ...] = (Tile(32, 64, 32, 4, 4, apart=True), Tile(64, 128, 16, 8, 8))
    workgroups: int = 128
    padding: float = 1.25
    # The most bytes of sums that a thread may keep.
    register_bytes: int = 256
    # A product with no more rows or columns than this goes to teams.
    thin: int = 4
    # The least depth of a split: for a tile, and for each thread of a team.
    tile_depth: int = 256
    thread_depth: int = 32


class _Words(NamedTuple):
    """Each of the `splits` has `depth`. With `parts`, teams only add that many sums from the scratch."""

    splits: Word
    depth: Word
    left_along_depth: Word = 0
    right_along_depth: Word = 0
    left_along_lines: Word = 0
    right_along_lines: Word = 0
    levels: Word = 0
    adjacent: Word = 0
    parts: Word = 0


@dataclass(eq=False)
class GpuMatmul(GpuSchedule):
    """The first function has teams, and each of the others a tile."""

    kind: Kind = "matmul"
    tuning: Tuning = field(default_factory=Tuning)

    def has_scratch(self, spec: Spec) -> bool:
        return True

    def _tiles(self, spec: Spec, gpu: Gpu) -> list[Tile]:
        element = element_of(spec)
        return [
            tile
            for tile in (tile.of(element) for tile in self.tuning.tiles)
            if tile.shared_bytes(element) <= gpu.shared_bytes
            and tile.rows * tile.columns * bytes_of(element) * (1 + tile.apart) <= self.tuning.register_bytes
        ]

    def entries(self, spec: Spec, gpu: Gpu) -> Sequence[Callable[[Frame], None]]:
        return [self.emit, *(functools.partial(_by_tiles, tile=tile) for tile in self._tiles(spec, gpu))]

    def emit(self, frame: Frame) -> None:
        _by_teams(frame)

    def options(self, spec: Spec, geometry: Geometry, gpu: Gpu) -> Iterator[Option]:
        (batch, m, n, k), tuning, tiles = spec.extents(geometry.sizes), self.tuning, self._tiles(spec, gpu)
        outputs, element, last = batch * m * n, element_steps(spec), [group.stop - 1 for group in spec.groups]
        ways = [(0, _DEPTH), (1, _DEPTH), (0, 1), (1, 2)]
        quads = [int(has_quads(geometry.sizes, geometry.accesses[side], last[group])) for side, group in ways]

        def split(wanted: int, multiple: int) -> _Words:
            depth = ceil_div(k, max(wanted, 1) * multiple) * multiple
            return _Words(ceil_div(k, depth), depth, *quads)

        def by_teams(words: _Words) -> Dispatch:
            steps = ceil_div(words.parts or words.depth, 1 << words.levels) + LEVELS + 4 + element
            return Dispatch(ceil_div(outputs * words.splits << words.levels, THREADS), steps, words)

        def option(first: Dispatch, splits: int) -> Option:
            if splits == 1:
                return Option([first])
            merge = by_teams(_Words(1, 0, levels=team_levels(outputs, splits, adjacent=False)[0], parts=splits))
            return Option([first, merge], splits * outputs * bytes_of(element_of(spec)))

        if tiles and min(m, n) > tuning.thin:
            counts = [batch * ceil_div(m, tile.m) * ceil_div(n, tile.n) for tile in tiles]
            areas = [count * tile.m * tile.n for count, tile in zip(counts, tiles)]
            fitting = (i for i, count in enumerate(counts) if count >= tuning.workgroups)
            best = max((i for i in fitting if areas[i] <= tuning.padding * areas[0]), default=0)
            tile, count = tiles[best], counts[best]
            wanted = 1 if count >= tuning.workgroups else min(2 * tuning.workgroups // count, k // tuning.tile_depth)
            words = split(wanted, tile.k)
            steps = tile.steps(words.depth) + tile.finishing_steps * element
            yield option(Dispatch(count * words.splits, steps, words, entry=1 + best), words.splits)
        # Neighbouring threads follow the larger operand through memory.
        side = int(n >= m)
        strides = geometry.accesses[side][1]
        adjacent = abs(strides[last[_DEPTH]]) == 1 and abs(strides[last[1 + side]]) != 1
        for levels in team_levels(outputs, k // QUAD if adjacent else k, adjacent):
            wanted = min(PLENTY // (outputs << levels), k // (tuning.thread_depth << levels))
            words = split(wanted, QUAD << levels)._replace(levels=levels, adjacent=int(adjacent))
            yield option(by_teams(words), words.splits)


class _Product:
    """What all the functions know of the operands and the result."""

    def __init__(self, frame: Frame) -> None:
        self.frame, self.b, self.dims = frame, frame.builder, frame.spec.groups
        self.sizes = [frame.sizes[dims] for dims in self.dims]
        *self.extents, self.depth = map(product, self.sizes)
        self.outputs, self.element = product(self.extents), element_of(frame.spec)
        self.loads = [node for node in frame.spec.nodes if node.op == "load"][:2]
        self.words, self.scratch = read_words(frame, _Words), scratch_memory(frame, self.element)

    def offset(self, side: int, group: int, flat: Register) -> Register:
        return dot(unravel(flat, self.sizes[group]), self.frame.accesses[side][1][self.dims[group]])

    def depths(self, split: Register) -> tuple[Register, Register]:
        start = split * self.words.depth
        return start, (start + self.words.depth).min(self.depth)

    def finish(self, split: Register, place: Registers, total: Register) -> None:
        """`place` has the batch, the row and the column."""
        frame, (batch, row, column), (_, rows, columns) = self.frame, place, self.extents

        def tail() -> None:
            result = [found.op for found in frame.formula.instructions].index("matmul")
            coordinates = [c for flat, sizes in zip(place, self.sizes) for c in unravel(flat, sizes)]
            with strides_read_again(frame, row + column):
                Point(frame, coordinates, known={result: total}).finish(frame.spec.stores)

        def leave() -> None:
            self.b.store(self.scratch, split * self.outputs + (batch * rows + row) * columns + column, total)

        self.b.branch(self.words.splits.eq(1), tail, leave)


def _by_teams(frame: Frame) -> None:
    p, b = _Product(frame), frame.builder
    words, zero, storages = p.words, b.const(0, p.element), Quads.of_loads(frame, p.loads)
    team = Team(frame, words.levels, words.adjacent.eq(1), [p.element])

    def one_sum(task: list[Register], active: Register) -> None:
        split, output = task
        place, (start, stop) = unravel(output, p.extents), p.depths(split)
        stop = b.select(active, stop, 0)
        starts = [
            frame.accesses[s][0] + p.offset(s, _BATCH, place[0]) + p.offset(s, 1 + s, place[1 + s]) for s in (0, 1)
        ]

        def add(k: Register, total: Register) -> Registers:
            factors = []
            for side, node in enumerate(p.loads):
                at, binding = starts[side] + p.offset(side, _DEPTH, k), node.attr[0]
                loaded = storages[binding].load(at // QUAD) if total.lanes else b.load(frame.bindings[binding], at)
                factors.append(widen(loaded, node.dtype))
            return [b.fma(factors[0], factors[1], total)]

        def by_quads() -> Registers:
            (total,) = b.loop(start + team.lane * QUAD, stop, team.width * QUAD, add, [b.const(0, p.element, QUAD)])
            return [functools.reduce(functools.partial(b.op, "arith.addf"), lanes(total))]

        def add_part(part: Register, total: Register) -> Registers:
            return [b.op("arith.addf", total, b.load(p.scratch, part * p.outputs + output))]

        has_quads = (words.left_along_depth & words.right_along_depth).eq(1)
        partial = b.branch(
            has_quads, by_quads, lambda: b.loop(start + team.lane, stop, team.width, add, [zero]), [zero]
        )
        total = team.reduce("arith.addf", b.loop(team.lane, words.parts, team.width, add_part, partial)[0])
        b.branch(active & team.lane.eq(0), lambda: p.finish(split, place, total))

    team.for_each([words.splits, p.outputs], one_sum)


def _by_tiles(frame: Frame, tile: Tile) -> None:
    p, b = _Product(frame), frame.builder
    words, (batches, *lines), tiles = p.words, p.extents, Tiles(frame, tile, p.element, p.loads)
    counts = [words.splits, batches, lines[0].ceil_div(tile.m), lines[1].ceil_div(tile.n)]
    quads = [(words.left_along_depth, words.left_along_lines), (words.right_along_depth, words.right_along_lines)]

    def one_tile(number: Register) -> None:
        split, batch, down, across = unravel(number, counts)
        corner = down * tile.m, across * tile.n

        def operand(side: int) -> Operand:
            line, depth = (functools.partial(p.offset, side, group) for group in (1 + side, _DEPTH))
            start, (along_depth, along_lines) = frame.accesses[side][0] + p.offset(side, _BATCH, batch), quads[side]
            return Operand(
                p.loads[side], start, line, depth, corner[side], lines[side], along_depth.eq(1), along_lines.eq(1)
            )

        def finish(row: Register, column: Register, total: Register) -> None:
            place = batch, corner[0] + row, corner[1] + column
            b.branch((place[1] < lines[0]) & (place[2] < lines[1]), lambda: p.finish(split, place, total))

        with strides_read_again(frame, number):
            sums = tiles.multiply(operand(0), operand(1), *p.depths(split), tiles.zeros)
        tiles.for_each(sums, finish)

    for_each_workgroup(frame, product(counts), one_tile)
