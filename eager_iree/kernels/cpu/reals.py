"""Floating-point arithmetic with operators, for routines. LLVM may contract its products into the sums they feed."""

from __future__ import annotations

from typing import NamedTuple

from ..builder import Register


class Real:
    """A scalar or a vector. Python's numbers are compiled in."""

    def __init__(self, register: Register) -> None:
        self.register = register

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


class Pair(NamedTuple):
    """A complex number."""

    real: Real
    imag: Real

    def plus(self, other: Pair) -> Pair:
        return Pair(self.real + other.real, self.imag + other.imag)

    def minus(self, other: Pair) -> Pair:
        return Pair(self.real - other.real, self.imag - other.imag)

    def times(self, other: Pair) -> Pair:
        (a, b), (c, d) = self, other
        return Pair(a * c - b * d, a * d + b * c)

    def scaled(self, factor: Real | float) -> Pair:
        return Pair(self.real * factor, self.imag * factor)

    def conj(self) -> Pair:
        return Pair(self.real, -self.imag)

    def over_i(self) -> Pair:
        return Pair(self.imag, -self.real)
