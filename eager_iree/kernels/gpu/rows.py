"""Reduction kernels on a GPU: a team per row."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ...core.spec import REDUCTIONS, Geometry, Kind, Spec
from ...core.target import THREADS, Gpu
from ..builder import Register, Registers, product, unravel
from ..frame import Frame
from ..point import Point, combine, row_stages
from ..schedule import ceil_div
from .limits import LEVELS, Dispatch, GpuSchedule, Option, element_steps, team_levels
from .team import Team, Word, barrier, read_words


class _Words(NamedTuple):
    levels: Word


@dataclass(eq=False)
class GpuRows(GpuSchedule):
    """Teams whose threads are `adjacent`, or else interleave with those of the next rows."""

    kind: Kind
    adjacent: bool

    def options(self, spec: Spec, geometry: Geometry, gpu: Gpu) -> Iterator[Option]:
        (rows, length), element = spec.extents(geometry.sizes), element_steps(spec)
        passes = 1 + sum(node.op in REDUCTIONS for node in spec.nodes)
        for levels in team_levels(rows, length, self.adjacent):
            steps = passes * ((ceil_div(length, 1 << levels) + 1) * element + LEVELS + 1) + element
            yield Option([Dispatch(ceil_div(rows << levels, THREADS), steps, _Words(levels))])

    def emit(self, frame: Frame) -> None:
        _Rows(frame, self.adjacent).emit()


class _Rows:
    def __init__(self, frame: Frame, adjacent: bool) -> None:
        self.frame, self.builder, spec = frame, frame.builder, frame.spec
        self.instructions, self.outer = frame.formula.instructions, spec.ranks[0]
        self.reductions = [number for number, found in enumerate(self.instructions) if found.op == "reduce"]
        self.team = Team(frame, read_words(frame, _Words).levels, adjacent, map(self._accumulator, self.reductions))
        self.length = product(frame.sizes[self.outer :])
        self.row_stores = [s for s in spec.stores if s.access is not None and spec.accesses[s.access].per_row]
        self.element_stores = [store for store in spec.stores if store not in self.row_stores]

    def emit(self) -> None:
        self.team.for_each(self.frame.sizes[: self.outer], self._row)

    def _accumulator(self, number: int) -> str:
        _, element, _, (combiner, _) = self.instructions[number]
        widened = (element, combiner) == ("f32", "arith.addf") and self.frame.machine.has_f64
        return "f64" if widened else element

    def _first(self, numbers: list[int]) -> list[Register]:
        return [self.builder.const(self.instructions[n].attr[1], self._accumulator(n)) for n in numbers]

    def _element(self, row: Point, flat: Register) -> Point:
        return row.at(self.outer, unravel(flat, self.frame.sizes[self.outer :]))

    def _row(self, coordinates: list[Register], active: Register) -> None:
        b, team = self.builder, self.team
        row, stop = Point(self.frame, coordinates), b.select(active, self.length, 0)
        stages, moving = row_stages(self.frame)
        for stage in range(max(stages) + 1):
            self._reduce(row, stop, [number for number in self.reductions if stages[number] == stage])
            row.compute(number for number, found in enumerate(stages) if found == stage and not moving[number])
        if self.element_stores:
            b.loop(team.lane, stop, team.width, lambda i: self._element(row, i).finish(self.element_stores))
        if self.row_stores:
            # In place, the team must have read a row's own values before its leader overwrites them.
            barrier(b)
            b.branch(active & team.lane.eq(0), lambda: row.finish(self.row_stores))

    def _reduce(self, row: Point, stop: Register, numbers: list[int]) -> None:
        if not numbers:
            return
        chosen = [self.instructions[number] for number in numbers]

        def step(i: Register, *totals: Register) -> Registers:
            point, merged = self._element(row, i), []
            for found, total in zip(chosen, totals):
                value = point.value(found.args[0])
                value = value if value.element == total.element else value.cast("arith.extf", total.element)
                merged.append(combine(found.attr[0], total, value))
            return merged

        partials = self.builder.loop(self.team.lane, stop, self.team.width, step, self._first(numbers))
        for number, found, partial in zip(numbers, chosen, partials):
            total = self.team.reduce(found.attr[0], partial)
            row.known[number] = total if total.element == found.type else total.cast("arith.truncf", found.type)
