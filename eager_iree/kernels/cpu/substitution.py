"""Routines that change some columns of each matrix in place. Their first sizes are (piece, row, column)."""

from collections.abc import Iterator, Sequence

from ...core.panels import MOST_WIDTH, PIECE_COLUMNS
from ...core.spec import Spec
from ..builder import Register, unravel
from .matrices import Matrix
from .reals import Held, Real
from .routine import Array, Code, Routine
from .tiles import Range

# Enough independent sums to keep the multipliers busy.
_VECTORS = 4


def _columns(code: Code, pieces: Range) -> Iterator[tuple[Register, Register, Register]]:
    """Each piece's matrix, and its range of columns."""
    columns = code.sizes[2]
    for piece in code.range(*pieces):
        number, part = unravel(piece, [piece, columns.ceil_div(PIECE_COLUMNS)])
        yield number, part * PIECE_COLUMNS, ((part + 1) * PIECE_COLUMNS).min(columns)


class CpuSubstitute(Routine):
    """Solves with a lower triangle, whose diagonal counts as ones if the fourth size is set. Operands: the triangle,
    and the right-hand sides. Both may have any strides: the sides are copied to scratch, with one in each lane."""

    name, nanoseconds = "substitute", 1.0

    def microseconds(self, spec: Spec, sizes: Sequence[int]) -> float:
        pieces, rows, columns = sizes[:3]
        return pieces * rows * (10 + rows + 2 * min(columns, PIECE_COLUMNS)) / 1000

    def run(self, code: Code, pieces: Range) -> None:
        b, (triangles, sides), rows = code.builder, code.operands, code.sizes[1]
        lanes, parts = Matrix(code, sides).lanes, 1 + ("complex" in code.options)
        width = lanes * _VECTORS // parts
        scratch = code.scratch(MOST_WIDTH * width * parts, sides.element)
        x = Matrix(code, Array(scratch.memory, scratch.start, [b.const(n) for n in (width * parts, 1, width)]))
        for at in code.range(0, rows * (width * parts), lanes):
            scratch.store(at, b.const(0, sides.element, lanes))
        for number, start, stop in _columns(code, pieces):
            triangle, side = Matrix(code, triangles.at(number)), Matrix(code, sides.at(number))
            for first in code.range(start, stop, width):
                count = (stop - first).min(width)
                for column in code.range(0, count):
                    for row in code.range(0, rows):
                        x[row, column] = side[row, first + column]
                self._solve(triangle, x, range(0, width, lanes))
                for column in code.range(0, count):
                    for row in code.range(0, rows):
                        side[row, first + column] = x[row, column]

    def _solve(self, triangle: Matrix, x: Matrix, starts: range) -> None:
        code, (_, rows, _, is_unit) = x.code, x.code.sizes[:4]

        def places(row: Register, start: int) -> list[Array]:
            return [x.array.at(row, start, part) for part in range(1 + x.is_complex)]

        def vector(row: Register, start: int) -> Real:
            return x.zero.of([Real(place.load(0, x.lanes)) for place in places(row, start)])

        for row in code.range(0, rows):
            totals = [Held(vector(row, start)) for start in starts]
            for k in code.range(0, row):
                for start, total in zip(starts, totals):
                    total.value -= vector(k, start) * triangle[row, k]
            with code.when(is_unit.eq(0)):
                for total in totals:
                    total.value /= triangle[row, row]
            for start, total in zip(starts, totals):
                for place, part in zip(places(row, start), total.value):
                    place.store(0, part.register)


class CpuSwapRows(Routine):
    """Applies pivots, which count from one. The second size is their number; the fourth is the row of the first, and
    the fifth the step to the next one's. Operands: the pivots, and the matrices."""

    name, nanoseconds = "swap_rows", 2.0

    def microseconds(self, spec: Spec, sizes: Sequence[int]) -> float:
        return super().microseconds(spec, sizes) * min(sizes[2], PIECE_COLUMNS)

    def run(self, code: Code, pieces: Range) -> None:
        (pivots, matrices), (_, count, _, first, step) = code.operands, code.sizes[:5]
        for number, start, stop in _columns(code, pieces):
            a = Matrix(code, matrices.at(number))
            for column in code.range(start, stop):
                for k in code.range(0, count):
                    row, other = first + k * step, code.builder.index(pivots.at(number, k)[0]) - 1
                    a[row, column], a[other, column] = a[other, column], a[row, column]
