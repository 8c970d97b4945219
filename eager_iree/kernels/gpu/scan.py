"""Scans on a GPU: a team per row, or per piece of a row when rows are few and long.

Pieces take two dispatches. The first leaves each piece's total in the scratch. In the second, a team combines the
totals before its piece, and scans from there. The order is fixed by the sizes, so every run gives the same bits.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from ...core.spec import SCANS, Geometry, Kind, Spec
from ...core.target import THREADS, Gpu, Target
from ..builder import Register, Registers, product, unravel
from ..frame import Frame
from ..point import Point, combine
from ..schedule import ceil_div
from .limits import LEVELS, PLENTY, Dispatch, GpuSchedule, Option, element_steps, team_levels
from .team import Team, Word, from_word, read_words, scratch_memory, to_word


class Tuning(NamedTuple):
    """When rows are cut: a piece has at least `per_thread` elements for each thread of its team."""

    per_thread: int = 8
    least_pieces: int = 4


class _Words(NamedTuple):
    levels: Word
    pieces: Word
    piece_length: Word
    totalling: Word


@dataclass(eq=False)
class GpuScan(GpuSchedule):
    """Teams whose threads are `adjacent`, or else interleave with those of the next rows."""

    kind: Kind
    adjacent: bool
    tuning: Tuning = field(default_factory=Tuning)

    def accepts(self, spec: Spec, target: Target) -> bool:
        return super().accepts(spec, target) and any(node.op in SCANS for node in spec.nodes)

    def has_scratch(self, spec: Spec) -> bool:
        return True

    def options(self, spec: Spec, geometry: Geometry, gpu: Gpu) -> Iterator[Option]:
        (rows, length), scans = spec.extents(geometry.sizes), sum(node.op in SCANS for node in spec.nodes)
        for levels in team_levels(rows, length, self.adjacent):
            width = 1 << levels
            pieces = min(PLENTY // (rows * width), length // (width * self.tuning.per_thread))
            rounds = ceil_div(length, width * (pieces if pieces >= self.tuning.least_pieces else 1))
            pieces = ceil_div(length, rounds * width)
            steps = (rounds + 2) * (element_steps(spec) + (LEVELS + 1) * scans) + ceil_div(pieces, width)
            dispatches = [
                Dispatch(ceil_div(pieces * rows * width, THREADS), steps, _Words(levels, pieces, rounds * width, phase))
                for phase in ((1, 0) if pieces > 1 else (0,))
            ]
            yield Option(dispatches, 8 * pieces * rows * scans if pieces > 1 else 0)

    def emit(self, frame: Frame) -> None:
        _Scan(frame, self.adjacent).emit()


class _Scan:
    def __init__(self, frame: Frame, adjacent: bool) -> None:
        self.frame, self.b, self.outer = frame, frame.builder, frame.spec.ranks[0]
        self.scans = {number: found for number, found in enumerate(frame.formula.instructions) if found.op == "scan"}
        self.ops = [found.attr[0] for found in self.scans.values()]
        self.first = [self.b.const(found.attr[1], found.type) for found in self.scans.values()]
        self.words, self.totals = read_words(frame, _Words), scratch_memory(frame, "i64")
        self.team = Team(frame, self.words.levels, adjacent, (value.element for value in self.first))
        self.rows, self.length = product(frame.sizes[: self.outer]), product(frame.sizes[self.outer :])

    def emit(self) -> None:
        self.team.for_each([self.words.pieces, self.rows], self._piece)

    def _piece(self, place: list[Register], active: Register) -> None:
        b, team, (piece, number) = self.b, self.team, place
        row = Point(self.frame, unravel(number, self.frame.sizes[: self.outer]))
        start, scanning = piece * self.words.piece_length, self.words.totalling.eq(0)
        stop = b.select(active, (start + self.words.piece_length).min(self.length), 0)

        def element(flat: Register) -> Point:
            return row.at(self.outer, unravel(flat, self.frame.sizes[self.outer :]))

        def slots(which: Register) -> Registers:
            return [(which * self.rows + number) * len(self.ops) + i for i in range(len(self.ops))]

        def add_element(flat: Register, *totals: Register) -> Registers:
            point = element(flat)
            return list(map(combine, self.ops, totals, [point.value(found.args[0]) for found in self.scans.values()]))

        def add_piece(which: Register, *totals: Register) -> Registers:
            values = [from_word(b.load(self.totals, at), total.element) for at, total in zip(slots(which), totals)]
            return list(map(combine, self.ops, totals, values))

        def leave_totals() -> None:
            for at, total in zip(slots(piece), totals):
                b.store(self.totals, at, to_word(total))

        def scan(done: Register, *before: Register) -> Registers:
            flat = start + done + team.lane
            point, after = element(flat.min(self.length - 1)), []
            for (instruction, found), op, carried in zip(self.scans.items(), self.ops, before):
                point.known[instruction], last = team.scan(op, carried, point.value(found.args[0]))
                after.append(last)
            b.branch(flat < stop, lambda: point.finish(self.frame.spec.stores))
            return after

        # Each dispatch skips the other's loops.
        totals = b.loop(start + team.lane, b.select(scanning, start, stop), team.width, add_element, self.first)
        totals = list(
            map(team.reduce, self.ops, b.loop(team.lane, b.select(scanning, piece, 0), team.width, add_piece, totals))
        )
        b.branch(active & team.lane.eq(0) & self.words.totalling.eq(1), leave_totals)
        b.loop(0, b.select(scanning, self.words.piece_length, 0), team.width, scan, totals)
