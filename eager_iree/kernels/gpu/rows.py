"""Reduction, scan and scatter kernels on a GPU: a team per row."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ...core.spec import Grid, Kind, Number, Spec
from ...core.target import Target
from ..builder import Register, Registers, product, unravel
from ..frame import Frame
from ..point import Point, combine, row_stages
from .limits import GpuSchedule, Option, element_steps, gpu_of, team_options, thread_option
from .team import Team, barrier


class Tuning(NamedTuple):
    """The size of a dispatch."""

    # One thread runs a scatter's row, so long rows go in pieces: a display's driver resets a slow launch.
    scatter_piece: int = 1 << 14


@dataclass(eq=False)
class GpuRows(GpuSchedule):
    """Teams whose threads are `adjacent`, or else interleave with those of the next rows."""

    kind: Kind
    adjacent: bool
    tuning: Tuning = field(default_factory=Tuning)

    def options(self, spec: Spec, sizes: Sequence[int]) -> Iterator[Option]:
        if _is_scatter(spec):
            yield thread_option(spec, sizes)
        else:
            yield from team_options(spec, sizes, self.adjacent)

    def grid(self, spec: Spec, scalars: Sequence[Number], target: Target, threads: int) -> list[Grid]:
        whole = super().grid
        if not _is_scatter(spec):
            return whole(spec, scalars, target, threads)
        allowed = (gpu_of(target).loop_limit or 1 << 62) // (4 * element_steps(spec))
        pieces = _pieces(spec, list(scalars), max(min(self.tuning.scatter_piece, allowed), 1))
        return [grid for piece in pieces for grid in whole(spec, piece, target, threads)]

    def emit(self, frame: Frame) -> None:
        _Rows(frame, self.adjacent).emit()


def _is_scatter(spec: Spec) -> bool:
    return any(store.index is not None for store in spec.stores)


def _pieces(spec: Spec, scalars: list[Number], longest: int) -> Iterator[list[Number]]:
    """The scalars of launches that take the rows in order, at most `longest` elements at a time."""
    if math.prod(scalars[spec.ranks[0] : spec.rank]) <= longest:
        yield scalars
        return
    dim = next(dim for dim in range(spec.ranks[0], spec.rank) if scalars[dim] > 1)
    first, second = list(scalars), list(scalars)
    first[dim] = scalars[dim] // 2
    second[dim] -= first[dim]
    for offset in range(spec.rank, spec.geometry_length, spec.rank + 1):
        second[offset] += first[dim] * scalars[offset + 1 + dim]
    yield from _pieces(spec, first, longest)
    yield from _pieces(spec, second, longest)


class _Rows:
    """A scatter's rows must run in order, so its launch makes teams of one."""

    def __init__(self, frame: Frame, adjacent: bool) -> None:
        self.frame, self.builder, spec = frame, frame.builder, frame.spec
        self.instructions, self.outer = frame.formula.instructions, spec.ranks[0]
        self.reductions, self.scans = (
            [number for number, found in enumerate(self.instructions) if found.op == op] for op in ("reduce", "scan")
        )
        self.team = Team(frame, adjacent, map(self._accumulator, self.reductions + self.scans))
        self.length = product(frame.sizes[self.outer :])
        self.row_stores = [s for s in spec.stores if s.access is not None and spec.accesses[s.access].per_row]
        self.element_stores = [store for store in spec.stores if store not in self.row_stores]

    def emit(self) -> None:
        self.team.for_each(self.frame.sizes[: self.outer], self._row)

    def _accumulator(self, number: int) -> str:
        op, element, _, (combiner, _) = self.instructions[number]
        widened = (op, element, combiner) == ("reduce", "f32", "arith.addf") and self.frame.machine.has_f64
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
        if self.scans:
            self._scan(row, stop)
        elif self.element_stores:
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

    def _scan(self, row: Point, stop: Register) -> None:
        def chunk(start: Register, *before: Register) -> Registers:
            flat = start + self.team.lane
            point, after = self._element(row, flat.min(self.length - 1)), []
            for number, carried in zip(self.scans, before):
                _, _, (operand,), (op, _) = self.instructions[number]
                point.known[number], last = self.team.scan(op, carried, point.value(operand))
                after.append(last)
            self.builder.branch(flat < stop, lambda: point.finish(self.element_stores))
            return after

        self.builder.loop(0, self.length, self.team.width, chunk, self._first(self.scans))
