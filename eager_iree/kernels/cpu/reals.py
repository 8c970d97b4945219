"""Floating-point arithmetic with operators, for routines. LLVM may contract its products into the sums they feed."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, Self

from ..builder import Register
from .rounding import rounded
from .routine import Variable


class Real:
    """A scalar or a vector. Python's numbers are compiled in."""

    def __init__(self, register: Register) -> None:
        self.register = register

    @classmethod
    def of(cls, parts: Sequence[Real]) -> Real:
        return parts[0]

    def __iter__(self) -> Iterator[Real]:
        """Its parts: so one algorithm serves this and `Pair`."""
        return iter((self,))

    @property
    def real(self) -> Real:
        return self

    def conj(self) -> Real:
        return self

    def like(self, value: Real | float) -> Real:
        return value if isinstance(value, Real) else Real(self.register.builder.const(value, self.register.element))

    def apply(self, op: str, *others: Real | float) -> Real:
        return Real(self.register.builder.op(op, self.register, *(self.like(other).register for other in others)))

    def __add__(self, other: Real | float) -> Real:
        return self.apply("arith.addf", other)

    def __sub__(self, other: Real | float) -> Real:
        return self.apply("arith.subf", other)

    def __mul__(self, other: Real | float) -> Real:
        return self.apply("arith.mulf", other)

    def __truediv__(self, other: Real | float) -> Real:
        return self.apply("arith.divf", other)

    def __neg__(self) -> Real:
        return self.apply("arith.negf")

    def __abs__(self) -> Real:
        return self.apply("math.absf")

    def rounded(self) -> Real:
        """A product that no sum may be contracted with."""
        return Real(rounded("arith.mulf", self.register))

    def sqrt(self) -> Real:
        return self.apply("math.sqrt")

    def compare(self, predicate: str, other: Real | float) -> Register:
        return self.register.builder.compare(predicate, self.register, self.like(other).register)

    def where(self, condition: Register, otherwise: Real | float) -> Real:
        return Real(self.register.builder.select(condition, self.register, self.like(otherwise).register))

    def spread(self, lanes: int) -> Real:
        return Real(self.register.builder.spread(self.register, lanes))

    def to(self, element: str) -> Real:
        if element == self.register.element:
            return self
        return Real(self.register.cast("arith.extf" if element == "f64" else "arith.truncf", element))


class Pair:
    """A complex number. In arithmetic with a real one, it must be the left operand."""

    def __init__(self, real: Real, imag: Real) -> None:
        self.real, self.imag = real, imag

    @classmethod
    def of(cls, parts: Sequence[Real]) -> Self:
        return cls(*parts)

    def __iter__(self) -> Iterator[Real]:
        return iter((self.real, self.imag))

    def like(self, value: Real | float) -> Pair:
        return Pair(self.real.like(value), self.real.like(0))

    def __add__(self, other: Pair) -> Pair:
        return Pair(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: Pair) -> Pair:
        return Pair(self.real - other.real, self.imag - other.imag)

    def __mul__(self, other: Pair | Real | float) -> Pair:
        if not isinstance(other, Pair):
            return Pair(self.real * other, self.imag * other)
        (a, b), (c, d) = self, other
        return Pair(a * c - b * d, a * d + b * c)

    def __truediv__(self, other: Pair | Real) -> Pair:
        """The divisor is scaled first, so that its square cannot overflow."""
        if not isinstance(other, Pair):
            return Pair(self.real / other, self.imag / other)
        unit = other / abs(other)
        return self * unit.conj() / (unit * other.conj()).real

    def __abs__(self) -> Real:
        """The sum of the parts' sizes, by which LAPACK picks pivots."""
        return abs(self.real) + abs(self.imag)

    def conj(self) -> Pair:
        return Pair(self.real, -self.imag)

    def rounded(self) -> Pair:
        return Pair(self.real.rounded(), self.imag.rounded())

    def over_i(self) -> Pair:
        return Pair(self.imag, -self.real)

    def where(self, condition: Register, otherwise: Pair | float) -> Pair:
        other = otherwise if isinstance(otherwise, Pair) else self.like(otherwise)
        return Pair(self.real.where(condition, other.real), self.imag.where(condition, other.imag))

    def spread(self, lanes: int) -> Pair:
        return Pair(self.real.spread(lanes), self.imag.spread(lanes))


class Held:
    """A `Real` or a `Pair` that loops and branches may set."""

    def __init__(self, first: Real | Pair) -> None:
        self._kind, self._parts = type(first), [Variable(part.register) for part in first]

    @property
    def value(self) -> Any:
        return self._kind.of([Real(part.value) for part in self._parts])

    @value.setter
    def value(self, new: Real | Pair) -> None:
        for variable, part in zip(self._parts, new, strict=True):
            variable.value = part.register
