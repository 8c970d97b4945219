"""Routines that factor a panel in place, column by column. Their sizes are (matrix, row, column).

A panel has no more columns than rows. Its first operand is the panel, and its last, if any, takes a number per column.
"""

import math
from collections.abc import Sequence

from ...core.panels import DIVIDING_ROWS, MOST_WIDTH
from ...core.spec import Spec
from ..builder import Register
from .matrices import Matrix, Number, as_int32
from .reals import Held, Real
from .routine import Array, Code, Routine
from .tiles import Range

_LEAST_NORMAL = {"f32": 2.0**-126, "f64": 2.0**-1022}


class _Factoring(Routine):
    nanoseconds = 0.1

    def microseconds(self, spec: Spec, sizes: Sequence[int]) -> float:
        matrices, rows, columns = sizes[:3]
        return matrices * columns * (30 + rows * columns * self.nanoseconds) / 1000


class CpuCholesky(_Factoring):
    """Reads and writes the lower triangle. A pivot that is not positive stays on the diagonal."""

    name = "cholesky"

    def run(self, code: Code, pieces: Range) -> None:
        _, rows, columns = code.sizes[:3]
        for number in code.range(*pieces):
            a = Matrix(code, code.operands[0].at(number))
            for j in code.range(0, columns):
                self._column(a, j, rows)

    def _column(self, a: Matrix, j: Register, rows: Register) -> None:
        a.eliminate(j, j, rows, lambda k: a[j, k].conj())
        pivot = a[j, j].real
        with a.code.when(pivot.compare("ogt", 0)):
            inverse = pivot.like(1) / pivot.sqrt()
            a.change(j, j, rows, lambda x: x * inverse)
            a[j, j] = a.zero.like(pivot.sqrt())


class CpuLu(_Factoring):
    """Crout's order, with partial pivoting. The fourth size is the number that a pivot in the first row gets."""

    name = "lu"

    def run(self, code: Code, pieces: Range) -> None:
        b, (panels, pivots), (_, rows, columns, origin) = code.builder, code.operands, code.sizes[:4]
        # The rows of U are computed as the columns of a copy.
        parts = 1 + ("complex" in code.options)
        copy = code.scratch(MOST_WIDTH * MOST_WIDTH * parts, panels.element)
        u = Matrix(code, Array(copy.memory, copy.start, [b.const(n) for n in (parts, MOST_WIDTH * parts, 1)]))
        for j in code.range(0, columns):
            for row, _ in u.vectors(b.const(0), columns):
                u.put(row, j, u.zero.spread(u.lanes))
        for number in code.range(*pieces):
            a = Matrix(code, panels.at(number))
            for j in code.range(0, columns):
                pivots.at(number, j)[0] = self._column(a, u, j, rows, columns) + origin

    def _column(self, a: Matrix, u: Matrix, j: Register, rows: Register, columns: Register) -> Register:
        code = a.code
        a.eliminate(j, j, rows, lambda k: a[k, j])
        chosen = self._largest(a, j, rows)
        pivot = a[chosen, j]
        for k in code.range(0, columns):
            u[k, j] = moved = a[chosen, k]
            a[chosen, k], a[j, k] = a[j, k], moved
        is_last = (rows < DIVIDING_ROWS + 1) & rows.eq(j + 2)
        divides = is_last | abs(pivot).compare("olt", _LEAST_NORMAL[a.array.element])
        with code.when(divides & abs(pivot).compare("une", 0)):
            a.change(j, j + 1, rows, lambda x: x / pivot)
        with code.when(~divides):
            a.change(j, j + 1, rows, lambda x: x * (pivot.like(1) / pivot))
        u.eliminate(j, j + 1, columns, lambda k: a[j, k])
        for k in code.range(j + 1, columns):
            a[j, k] = u[k, j]
        return chosen

    def _largest(self, a: Matrix, j: Register, rows: Register) -> Register:
        """The first of the rows from `j` on whose element is largest, or NaN."""
        b = a.builder
        best, place = Held(a.zero.real.like(-1).spread(a.lanes)), a.code.variable(a.numbers(j))
        for row, inside in a.vectors(j, rows):
            size = abs(a.vector(row, j))
            size = size.where(size.compare("ord", size), math.inf)
            wins = size.compare("ogt", best.value) & inside
            best.value, place.value = size.where(wins, best.value), b.select(wins, a.numbers(row), place.value)
        is_best = best.value.compare("oeq", a.fold(best.value, "arith.maxnumf"))
        return b.index(b.fold_lanes(b.select(is_best, place.value, as_int32(rows)), Register.min))


class CpuQr(_Factoring):
    """Householder's reflections, stored and signed as LAPACK does. The last operand takes their factors tau."""

    name, nanoseconds = "qr", 0.2

    def run(self, code: Code, pieces: Range) -> None:
        (panels, factors), (_, rows, columns) = code.operands, code.sizes[:3]
        for number in code.range(*pieces):
            a, taus = Matrix(code, panels.at(number)), Matrix(code, factors.at(number))
            for j in code.range(0, columns):
                taus[j, 0] = a.zero
                self._column(a, taus, j, rows, columns)

    def _column(self, a: Matrix, taus: Matrix, j: Register, rows: Register, columns: Register) -> None:
        code, alpha, zeros = a.code, a[j, j], a.zero.real.spread(a.lanes)
        greatest, squares = Held(zeros), Held(zeros)
        for row, inside in a.vectors(j + 1, rows):
            greatest.value = greatest.value.apply("arith.maximumf", abs(a.vector(row, j)).where(inside, 0))
        rest = a.fold(greatest.value, "arith.maximumf") + abs(alpha - alpha.like(alpha.real))
        with code.when(rest.compare("une", 0)):
            scale = rest.apply("arith.maximumf", abs(alpha.real))
            for row, inside in a.vectors(j, rows):
                scaled = (a.vector(row, j) / scale).where(inside, 0)
                squares.value += (scaled * scaled.conj()).real
            norm = a.fold(squares.value).sqrt() * scale
            beta = norm.where(alpha.real.compare("olt", 0), -norm)
            taus[j, 0] = tau = (alpha.like(beta) - alpha) / beta
            a.change(j, j + 1, rows, lambda x: x / (alpha - alpha.like(beta)))
            a[j, j] = alpha.like(1)
            start = j + 1
            for count in (2, 1) if a.is_complex else (4, 1):
                last = columns - (columns - start) % count
                for first in code.range(start, last, count):
                    self._reflect(a, j, rows, [first + i for i in range(count)], tau.conj())
                start = last
            a[j, j] = alpha.like(beta)

    def _reflect(self, a: Matrix, j: Register, rows: Register, columns: list[Register], tau: Number) -> None:
        totals = [Held(a.zero.spread(a.lanes)) for _ in columns]
        for row, inside in a.vectors(j, rows):
            v = a.vector(row, j).conj().where(inside, 0)
            for column, total in zip(columns, totals):
                total.value += v * a.vector(row, column)
        scales: list[Real] = [a.fold(total.value) * tau for total in totals]
        for row, inside in a.vectors(j, rows):
            v = a.vector(row, j).where(inside, 0)
            # All loads come first: columns may be a multiple of 4 KiB apart, and a load would then wait for a store.
            for column, new in [(column, a.vector(row, column) - v * s) for column, s in zip(columns, scales)]:
                a.put(row, column, new)
