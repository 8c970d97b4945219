"""Real or complex matrices, for the routines of the solvers."""

from collections.abc import Callable, Iterator
from typing import Any

from ...core.panels import PADDED_ROWS
from ..builder import Register, bytes_of
from .reals import Held, Pair, Real
from .routine import Array, Code, Index

# A `Real` or a `Pair`, as the matrix is.
Number = Any


class Matrix:
    """An array of (row, column), and then of parts if the routine has the option "complex".

    Vectors run down its columns, which must then be contiguous and padded. With the option "scalar" they have one lane.
    """

    def __init__(self, code: Code, array: Array) -> None:
        self.code, self.builder, self.array, self.is_complex = code, code.builder, array, "complex" in code.options
        self.lanes = 1 if "scalar" in code.options else PADDED_ROWS * 4 // bytes_of(array.element)
        zero = Real(self.builder.const(0, array.element))
        self.zero: Number = Pair(zero, zero) if self.is_complex else zero

    def __getitem__(self, at: tuple[Index, Index]) -> Number:
        array = self.array.at(*at)
        return Pair(Real(array[0]), Real(array.at(1)[0])) if self.is_complex else Real(array[0])

    def __setitem__(self, at: tuple[Index, Index], value: Number) -> None:
        for number, part in enumerate(value):
            self.array.at(*at, number)[0] = part.register

    def _run(self, row: Register, column: Index) -> Array:
        return self.array.at(0, column).moved(row * (1 + self.is_complex))

    def vector(self, row: Register, column: Index) -> Number:
        run, lanes = self._run(row, column), self.lanes
        if not self.is_complex:
            return Real(run.load(0, lanes))
        low, high = run.load(0, lanes), run.load(lanes, lanes)
        return Pair(*(Real(self.builder.shuffle(low, high, range(part, 2 * lanes, 2))) for part in range(2)))

    def put(self, row: Register, column: Index, value: Number) -> None:
        parts = [part.register for part in value]
        self._run(row, column).store(0, self.builder.interleave(*parts) if self.is_complex else parts[0])

    def numbers(self, row: Register) -> Register:
        """The row of each lane."""
        return self.builder.iota(self.lanes, "i32") + as_int32(row)

    def vectors(self, first: Register, stop: Register) -> Iterator[tuple[Register, Register]]:
        """The vectors that hold a range of rows, and which of their lanes are in it."""
        for row in self.code.range(first - first % self.lanes, stop, self.lanes):
            numbers = self.numbers(row)
            yield row, ~(numbers < as_int32(first)) & (numbers < as_int32(stop))

    def change(self, column: Register, first: Register, stop: Register, new: Callable[[Number], Number]) -> None:
        for row, inside in self.vectors(first, stop):
            old = self.vector(row, column)
            self.put(row, column, new(old).where(inside, old))

    def eliminate(
        self, column: Register, first: Register, stop: Register, factor: Callable[[Register], Number]
    ) -> None:
        """From row `first` on, takes each earlier column k, times `factor(k)`, from this one.

        Products are rounded, as in LAPACK's plain loops, so that a singular matrix leaves the same exact zeros.
        """
        code, lanes = self.code, self.lanes
        start, end = first - first % lanes, stop.ceil_div(lanes) * lanes
        for count in (1,) if lanes == 1 else (2, 1) if self.is_complex else (6, 2, 1):
            last = end - (end - start) % (count * lanes)
            for top in code.range(start, last, count * lanes):
                rows = [top + i * lanes for i in range(count)]
                totals = [Held(self.vector(row, column)) for row in rows]
                for k in code.range(0, column):
                    scale = factor(k)
                    for row, total in zip(rows, totals):
                        total.value -= (self.vector(row, k) * scale).rounded()
                totals[0].value = self.vector(top, column).where(self.numbers(top) < as_int32(first), totals[0].value)
                for row, total in zip(rows, totals):
                    self.put(row, column, total.value)
            start = last

    def fold(self, vector: Number, op: str = "arith.addf") -> Number:
        b = self.builder
        return vector.of([Real(b.fold_lanes(part.register, lambda x, y: b.op(op, x, y))) for part in vector])


def as_int32(index: Register) -> Register:
    return index.cast("arith.index_cast", "i32")
