"""Convolutions of few channels, such as depthwise ones, which would leave a matrix product's tiles idle.

A band of the input is copied into scratch with its zero padding, and split by the phases of the stride. Each tap is
then one offset into the band, the same for every result, so the inner loop reads whole vectors and checks nothing.
A *cell* of the band is one element, or a vector of channels where those are contiguous.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ...core.spec import BAND_BYTES, MAX_TAPS, Kind, Spec
from ..builder import Register, Registers, bytes_of, dot, product, unravel
from ..frame import Frame
from ..point import Point, uniform_instructions, widen
from .runs import Reader, by_step
from .tiles import CpuSchedule, Range, Tiling, for_each_tile

_CACHE_LINE = 64


class Tuning(NamedTuple):
    """The sizes of a stencil's bands and steps, in bytes."""

    # The sums that one pass over the taps keeps in registers.
    step_bytes: int = 256
    line_bytes: int = 8192
    band_bytes: int = 16384
    # A band has at least this many rows for each that it shares with the next.
    rows_per_overlap: int = 4
    prefetch_bytes: int = 2048


@dataclass(eq=False)
class CpuStencil(CpuSchedule):
    """Tiles of planes, lines and columns."""

    kind: Kind = "stencil"
    tuning: Tuning = field(default_factory=Tuning)

    def extents(self, spec: Spec, sizes: Sequence[int]) -> tuple[int, ...]:
        batch, space, _ = (list(sizes[group]) for group in spec.groups)
        if spec.accesses[1].step == "unit":
            batch[-1] = -(-batch[-1] // _channels(spec))
        return math.prod(batch) * space[0], space[1], space[2]

    def microseconds(self, spec: Spec, sizes: Sequence[int]) -> float:
        batch, space, taps = spec.extents(sizes)
        return batch * (space * (taps / 20e3 + 1 / 3e3) + 0.05)

    def cut(self, spec: Spec, whole: Tiling, wanted: int, threads: int) -> Tiling:
        # Neighbouring tiles of a plane each copy the lines between them.
        return whole.cut(0, 1, wanted).cut(1, 16, min(wanted, 4 * threads)).cut(2, 1024, wanted)

    def emit(self, frame: Frame) -> None:
        _Stencil(frame, self.tuning).emit()


def _channels(spec: Spec) -> int:
    """How many channels a cell has."""
    return _CACHE_LINE // (8 if spec.nodes[0].dtype == "f64" else 4)


class _Axis:
    """One dimension of space. The input has `size` elements along it, `step` apart."""

    def __init__(self, frame: Frame, number: int) -> None:
        _, space, taps = frame.spec.groups
        self.start, strides = frame.accesses[2 + number]
        self.size, self.step = map(frame.builder.index, frame.values[2 * number : 2 * number + 2])
        self.count, self.taps = frame.sizes[space.start + number], frame.sizes[taps.start + 1 + number]
        self.stride, self.dilation = strides[space.start + number].max(1), strides[taps.start + 1 + number]
        reach = (self.taps - 1) * self.dilation
        self.phases, self.overlap = self.stride.min(reach + 1), reach // self.stride

    def holds(self, place: Register) -> Register:
        return place.builder.compare("ult", place, self.size)

    def inside(self, first: Register, count: Register) -> Range:
        """Which of `count` places, a stride apart from `first` on, lie within the input."""
        low, high = ((edge - first).max(0).ceil_div(self.stride).min(count) for edge in (first - first, self.size))
        return low, high


class _Stencil:
    def __init__(self, frame: Frame, tuning: Tuning) -> None:
        self.frame, self.b, self.tuning, spec = frame, frame.builder, tuning, frame.spec
        loads = [node for node in spec.nodes if node.op == "load"][:2]
        self.filters, self.input = (frame.bindings[node.attr[0]] for node in loads)
        self.dtype = loads[0].dtype
        self.result = next(i for i, found in enumerate(frame.formula.instructions) if found.op == "matmul")
        self.element = frame.formula.instructions[self.result].type
        size = bytes_of(self.element)
        self.along_channels = spec.accesses[1].step == "unit"
        self.lanes = _channels(spec) if self.along_channels else frame.machine.vector_bytes // size
        self.cell = self.lanes if self.along_channels else 1
        self.cell_bytes, self.step = self.cell * size, tuning.step_bytes // size
        # Steps and copies run past the end of a band.
        self.band, self.sums = (frame.scratch(BAND_BYTES // size + 2 * self.step, self.element) for _ in range(2))
        self.weights, self.offsets = frame.scratch(MAX_TAPS * self.cell, self.element), frame.scratch(MAX_TAPS, "i64")
        self.z, self.y, self.x = (_Axis(frame, number) for number in range(3))
        self.batch, _, self.depth = spec.groups

    def emit(self) -> None:
        sizes = list(self.frame.sizes[self.batch])
        sizes[-1] = sizes[-1].ceil_div(self.cell)
        self.planes = [*sizes, self.z.count]
        for_each_tile(self.frame, [product(self.planes), self.y.count, self.x.count], self._tile)

    def _tile(self, planes: Range, lines: Range, columns: Range) -> None:
        b, y, x, tuning = self.b, self.y, self.x, self.tuning
        phases = y.phases * x.phases
        room = b.const(BAND_BYTES // self.cell_bytes) // phases
        width = (columns[1] - columns[0]).min(room // (y.overlap + 1) - x.overlap)
        width = width.min(tuning.line_bytes // self.cell_bytes)
        self.pitch = width + x.overlap
        cached = b.const(tuning.band_bytes // self.cell_bytes) // (phases * self.pitch)
        height = (lines[1] - lines[0]).min(room // self.pitch - y.overlap)
        height = height.min(cached.max(y.overlap * tuning.rows_per_overlap).max(1))
        self.phase_cells = (height + y.overlap) * self.pitch
        self._for_each_tap(self._list_offset)

        def bands(body: Callable[[Range, Range], None]) -> None:
            b.chunks(lines, height, lambda rows: b.chunks(columns, width, lambda part: body(rows, part)))

        def each_plane(body: Callable[[Registers], None]) -> None:
            b.loop(*planes, 1, lambda number: body(unravel(number, self.planes)))

        # The inner loop is the one that moves less far in memory.
        if self.along_channels:
            bands(lambda rows, part: each_plane(lambda plane: self._convolve(plane, rows, part)))
        else:
            each_plane(lambda plane: bands(lambda rows, part: self._convolve(plane, rows, part)))

    def _for_each_tap(self, body: Callable[[Register, Register, Register], None]) -> None:
        b, y, x = self.b, self.y, self.x
        b.loop(0, y.taps, 1, lambda i: b.loop(0, x.taps, 1, lambda j: body(i * x.taps + j, i, j)))

    def _list_offset(self, tap: Register, i: Register, j: Register) -> None:
        y, x = self.y, self.x
        down, along = i * y.dilation, j * x.dilation
        phase = down % y.stride * x.phases + along % x.stride
        cells = phase * self.phase_cells + down // y.stride * self.pitch + along // x.stride
        self.b.store(self.offsets, tap, (cells * self.cell).cast("arith.index_cast", "i64"))

    def _convolve(self, plane: Registers, rows: Range, columns: Range) -> None:
        b, frame, z = self.b, self.frame, self.z
        *outer, last, depth = plane
        batch = [*outer, last * self.cell]
        mask = b.first_lanes(frame.sizes[self.batch][-1] - batch[-1], self.lanes) if self.along_channels else None
        (filters, filter_strides), (origin, input_strides) = frame.accesses[:2]
        filters, origin = filters + dot(batch, filter_strides), origin + dot(batch, input_strides)
        # The access starts in the padding, and the axes count from the input's first element.
        origin = origin - dot([axis.start for axis in (z, self.y, self.x)], [axis.step for axis in (z, self.y, self.x)])

        def layer(channel: Register, tap: Register) -> None:
            def stage(number: Register, i: Register, j: Register) -> None:
                at = filters + dot([channel, tap, i, j], filter_strides[self.depth])
                value = b.load(self.filters, at, self.lanes if self.along_channels else 0, mask)
                b.store(self.weights, number * self.cell, widen(value, self.dtype))

            place = z.start + depth * z.stride + tap * z.dilation
            start = origin + channel * input_strides[self.depth.start] + place * z.step
            self._fill(start, z.holds(place), rows, columns, mask)
            self._for_each_tap(stage)
            self._add_taps(rows, columns, (channel | tap).eq(0))

        b.loop(0, frame.sizes[self.depth.start], 1, lambda c: b.loop(0, z.taps, 1, lambda tap: layer(c, tap)))
        self._finish([*batch, depth], rows, columns, mask)

    def _fill(self, start: Register, exists: Register, rows: Range, columns: Range, mask: Register | None) -> None:
        """Copies the band in rising order, since the last vector of a line runs into the next."""
        b, y, x, lanes = self.b, self.y, self.x, self.lanes
        step, width = x.stride * x.step, columns[1] - columns[0] + x.overlap

        def copy(write: Callable[[Register, Register, Range], None]) -> None:
            def phase(down: Register, along: Register) -> None:
                first = x.start + columns[0] * x.stride + along
                (low, high), base = x.inside(first, width), (down * x.phases + along) * self.phase_cells

                def line(row: Register) -> None:
                    place = y.start + (rows[0] + row) * y.stride + down
                    stop = b.select(exists & y.holds(place), high, low)
                    write(base + row * self.pitch, start + place * y.step + first * x.step, (low, stop))

                b.loop(0, rows[1] - rows[0] + y.overlap, 1, line)

            b.loop(0, y.phases, 1, lambda down: b.loop(0, x.phases, 1, lambda along: phase(down, along)))

        def cells(to: Register, at: Register, inside: Range) -> None:
            def one(i: Register) -> None:
                b.prefetch(self.input, at + i * step + lanes, level=2)
                b.store(self.band, (to + i) * lanes, widen(b.load(self.input, at + i * step, lanes, mask), self.dtype))

            b.loop(*inside, 1, one)
            for first, stop in ((b.const(0), inside[0]), (inside[1], width)):
                b.loop(first, stop, 1, lambda i: b.store(self.band, (to + i) * lanes, b.const(0, self.element, lanes)))

        def vectors(read: Reader) -> None:
            def write(to: Register, at: Register, inside: Range) -> None:
                low, count = (n.cast("arith.index_cast", "i32") for n in (inside[0], inside[1] - inside[0]))

                def one(i: Register, places: Register) -> Registers:
                    b.prefetch(self.input, at + i * step + ahead)
                    b.store(self.band, to + i, widen(read(b.compare("ult", places, count))(at + i * step), self.dtype))
                    return [places + lanes]

                b.loop(0, width, lanes, one, [b.iota(lanes, "i32") - low])

            ahead = self.tuning.prefetch_bytes // bytes_of(self.input.element)
            copy(write)

        def gathered(chosen: Register) -> Callable[[Register], Register]:
            return lambda at: b.gather(self.input, at, b.iota(lanes) * step.cast("arith.index_cast", "i64"), chosen)

        if self.along_channels:
            copy(cells)
        else:
            by_step(self.input, lanes, step, vectors, lambda: vectors(gathered))

    def _add_taps(self, rows: Range, columns: Range, first: Register) -> None:
        b, lanes, height, width = self.b, self.lanes, rows[1] - rows[0], columns[1] - columns[0]
        parts = range(0, self.step, lanes)

        def step(at: Register) -> None:
            def tap(number: Register, *totals: Register) -> Registers:
                source = at + b.index(b.load(self.offsets, number))
                weight = b.spread(b.load(self.weights, number * self.cell, lanes if self.along_channels else 0), lanes)
                return [b.fma(weight, b.load(self.band, source + i, lanes), sum_) for i, sum_ in zip(parts, totals)]

            zeros = [b.const(0, self.element, lanes)] * len(parts)
            before = b.branch(first, lambda: zeros, lambda: [b.load(self.sums, at + i, lanes) for i in parts], zeros)
            for i, total in zip(parts, b.loop(0, self.y.taps * self.x.taps, 1, tap, before)):
                b.store(self.sums, at + i, total)

        def steps(start: Register, stop: Register) -> None:
            b.loop(start * self.cell, stop * self.cell, self.step, step)

        # Steps run on from line to line, through cells whose sums are never used, unless they can skip those.
        pieces = b.const(1)
        if self.along_channels:
            rounded = width.ceil_div(self.step // lanes) * (self.step // lanes)
            pieces = b.select(rounded < self.pitch, height, 1)
        length = (height - pieces) * self.pitch + width
        b.loop(0, pieces, 1, lambda row: steps(row * self.pitch, row * self.pitch + length))

    def _finish(self, plane: Registers, rows: Range, columns: Range, mask: Register | None) -> None:
        b, frame, zero = self.b, self.frame, self.b.const(0)
        line_dim = len(plane)
        corner = Point(frame, [*plane, zero, zero], line_dim + (-2 if self.along_channels else 1), self.lanes, mask)
        corner.compute(uniform_instructions(frame, lambda access: access.per_row))

        def line(row: Register) -> None:
            def vector(column: Register, chosen: Register | None = None) -> None:
                point = corner.at(line_dim, [row, column], chosen)
                at = ((row - rows[0]) * self.pitch + column - columns[0]) * self.cell
                point.known[self.result] = b.load(self.sums, at, self.lanes)
                point.finish(frame.spec.stores)

            if self.along_channels:
                b.loop(*columns, 1, vector)
            else:
                b.lane_loop(*columns, self.lanes, vector, peel=frame.machine.vector_bytes < 64)

        b.loop(*rows, 1, line)
