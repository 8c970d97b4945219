"""Complex numbers, as pairs of real expressions. No kernel knows of them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import torch

from ..core import strides as st
from . import expr
from .expr import Dims, Expr, Operand, const, lift, where


def _of_both(method: str) -> Callable[..., Complex]:
    return lambda self, *args: self.map(lambda part: getattr(part, method)(*args))


class Complex:
    """Its parts have one dtype and one shape. In arithmetic with a real expression, it must be the left operand."""

    __slots__ = ("imag", "real")

    def __init__(self, real: Expr, imag: Expr) -> None:
        assert real.dtype == imag.dtype
        shape = st.broadcast(real.shape, imag.shape)
        self.real, self.imag = real.expand(shape), imag.expand(shape)

    @classmethod
    def of(cls, value: Any, dtype: torch.dtype) -> Complex:
        """Any expression or number, with parts of this real dtype."""
        if isinstance(value, Complex | complex):
            return cls(lift(value.real, dtype), lift(value.imag, dtype))
        return cls(lift(value, dtype), const(0, dtype))

    @classmethod
    def of_pairs(cls, x: Expr) -> Complex:
        """As `view_as_complex`."""
        return cls(x.part(0), x.part(1))

    @property
    def shape(self) -> st.Shape:
        return self.real.shape

    @property
    def ndim(self) -> int:
        return self.real.ndim

    def numel(self) -> int:
        return self.real.numel()

    def map(self, function: Callable[[Expr], Expr]) -> Complex:
        return Complex(function(self.real), function(self.imag))

    reshape = _of_both("reshape")
    permute = _of_both("permute")
    movedim = _of_both("movedim")
    transpose = _of_both("transpose")
    unsqueeze = _of_both("unsqueeze")
    squeeze = _of_both("squeeze")
    narrow = _of_both("narrow")
    select = _of_both("select")
    expand = _of_both("expand")
    flip = _of_both("flip")
    take = _of_both("take")
    widen = _of_both("widen")
    copy = _of_both("copy")

    def paired(self) -> Expr:
        """As `view_as_real`."""
        return Expr.paired(self.real, self.imag)

    def in_memory(self) -> Expr | None:
        """`paired()` as a load, if both parts are read from one storage in the same way."""
        real, imag = self.real.attr, self.imag.attr
        if self.real.op != "load" or self.imag.op != "load" or real != imag._replace(offset=real.offset):
            return None
        place = real.moved(0, (*real.strides, imag.offset - real.offset))
        return Expr.leaf("load", self.real.dtype, (*self.shape, 2), place)

    def realize(self) -> Expr:
        """`paired()` as a load."""
        return self.in_memory() or self.paired().copy()

    def assign(self, value: Complex) -> None:
        target = self.in_memory()
        assert target is not None
        target.assign(value.paired())

    def conj(self) -> Complex:
        return Complex(self.real, (-self.imag).to(self.real.dtype))

    def times_i(self) -> Complex:
        return Complex(-self.imag, self.real.widen())

    def over_i(self) -> Complex:
        return Complex(self.imag.widen(), -self.real)

    def __neg__(self) -> Complex:
        return self.map(Expr.__neg__)

    def __add__(self, other: Complex | Operand) -> Complex:
        if isinstance(other, Complex):
            return Complex(self.real + other.real, self.imag + other.imag)
        return Complex(self.real + other, self.imag.widen())

    def __sub__(self, other: Complex | Operand) -> Complex:
        if isinstance(other, Complex):
            return Complex(self.real - other.real, self.imag - other.imag)
        return Complex(self.real - other, self.imag.widen())

    def __rsub__(self, other: float) -> Complex:
        return Complex(other - self.real, -self.imag)

    def __mul__(self, other: Complex | Operand) -> Complex:
        if not isinstance(other, Complex):
            return self.map(lambda part: part * other)
        a, b, c, d = self.real, self.imag, other.real, other.imag
        return Complex(a * c - b * d, a * d + b * c)

    def __truediv__(self, other: Complex | Operand) -> Complex:
        """Smith's algorithm, as in PyTorch: no square is formed, so none overflows."""
        if not isinstance(other, Complex):
            return self.map(lambda part: part / other)
        a, b, c, d = self.real, self.imag, other.real, other.imag
        is_wide = c.abs() >= d.abs()
        large, small = where(is_wide, c, d), where(is_wide, d, c)
        ratio = small / large
        turned = Complex(where(is_wide, a + b * ratio, a * ratio + b), where(is_wide, b - a * ratio, b * ratio - a))
        return choose(
            large.eq(const(0, large.dtype)) & small.eq(large), self / large.abs(), turned / (large + small * ratio)
        )

    def __rtruediv__(self, other: float) -> Complex:
        return Complex.of(other, self.real.dtype) / self

    def eq(self, other: Complex) -> Expr:
        return self.real.eq(other.real) & self.imag.eq(other.imag)

    def is_nonzero(self) -> Expr:
        return self.real.to(torch.bool) | self.imag.to(torch.bool)

    def sum(self, dims: Dims = None) -> Complex:
        return self.map(lambda part: part.sum(dims))


Field: TypeAlias = Expr | Complex
# For functions that serve real and complex numbers alike.
F = TypeVar("F", Expr, Complex)


def cast(x: Field, dtype: torch.dtype) -> Field:
    """As `Tensor.to`, which drops an imaginary part."""
    if dtype.is_complex:
        return Complex.of(x, dtype.to_real())
    if isinstance(x, Expr):
        return x.to(dtype)
    return x.is_nonzero() if dtype is torch.bool else x.real.to(dtype)


def parts(x: Field) -> list[Expr]:
    return [x] if isinstance(x, Expr) else [x.real, x.imag]


def each_part(function: Callable[..., Expr], *values: F) -> F:
    """A function that only moves or adds up its arguments' elements."""
    found = [function(*args) for args in zip(*map(parts, values), strict=True)]
    return found[0] if isinstance(values[0], Expr) else Complex(*found)


def like(x: F, value: Operand) -> F:
    """A real number or expression, as a value of the type of `x`."""
    return lift(value, x.dtype) if isinstance(x, Expr) else Complex.of(value, x.real.dtype)


def conj(x: F) -> F:
    return x if isinstance(x, Expr) else x.conj()


def squared_size(x: Field) -> Expr:
    return x * x if isinstance(x, Expr) else x.real * x.real + x.imag * x.imag


def choose(condition: Expr, a: F, b: F | float) -> F:
    """As `where`."""
    return each_part(lambda *sides: where(condition, *sides), a, like(a, b) if isinstance(b, int | float) else b)


def matmul(a: F, b: F) -> F:
    """Complex matrices take one real product, of twice the rows and twice the columns."""
    if isinstance(a, Expr):
        return expr.matmul(a, b)
    (rows, depth), columns = a.shape[-2:], b.shape[-1]
    left = a.realize().transpose().reshape(*a.shape[:-2], 2 * rows, depth)
    right = b.realize().reshape(*b.shape[:-2], depth, 2 * columns)
    terms = expr.matmul(left, right).realize().unflatten(-1, columns, 2).unflatten(-3, rows, 2)
    of_real, of_imag = (Complex.of_pairs(terms.select(-3, part)) for part in range(2))
    return of_real + of_imag.times_i()
