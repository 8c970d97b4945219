"""The tensor language that op rules are written in.

It reads like PyTorch, with three differences. Arithmetic runs in 32 or 64 bits and stays there until
`.to()`. Reductions keep their dimensions. Python numbers become run-time arguments of the kernel, so a
rule cannot bake a size into it by accident; `const` bakes a number in on purpose.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch

from ..core import dtypes
from ..core import strides as st
from ..core.spec import Number
from .nodes import Anchor, Argument, Place, Product, Value, Write, as_stored, walk

Dims: TypeAlias = int | Sequence[int] | None

# A row this long is reduced in parts when there are too few rows to share between threads.
_LONG_ROW = 1 << 17
_PARTS = 32
_WIDE_PRODUCT = 128


class Expr(Value):
    __slots__ = ()

    def to(self, dtype: torch.dtype) -> Expr:
        if dtype == self.dtype:
            return self
        if self.dtype in dtypes.CODED or dtype in dtypes.CODED:
            from .codes import recoded  # It is written in this language.

            return recoded(self, dtype)
        wide = self.widen() if dtypes.widened(self.dtype) != dtype else self
        if dtype is not torch.bool and dtypes.widened(dtype) not in (dtype, wide.dtype):
            # Floats reach the small integers through int64, as in PyTorch: -1.0 becomes uint8 255.
            through = torch.int64 if wide.is_float and not dtype.is_floating_point else dtypes.widened(dtype)
            wide = wide.to(through)
        return wide if wide.dtype == dtype else Expr.apply("cast", dtype, wide)

    def widen(self) -> Expr:
        return self.to(dtypes.widened(self.dtype))

    @property
    def is_float(self) -> bool:
        return self.dtype.is_floating_point

    def __add__(self, other: Operand) -> Expr:
        if self.op == "position" and self.attr.buffer is None and type(other) is int:
            return self._moved(other, self.attr.strides, self.shape)
        if isinstance(other, Expr) and self.op == other.op == "position" and other.attr.buffer is None:
            shape = st.broadcast(self.shape, other.shape)
            pairs = zip(st.pad(self.attr.strides, len(shape)), st.pad(other.attr.strides, len(shape)))
            return self._moved(other.attr.offset, tuple(a + b for a, b in pairs), shape)
        return _arithmetic("add", self, other)

    def _moved(self, by: int, strides: st.Shape, shape: st.Shape) -> Expr:
        return Expr.leaf("position", self.dtype, shape, self.attr.moved(by, strides))

    def __mul__(self, other: Operand) -> Expr:
        if self.op == "position" and self.attr.buffer is None and type(other) is int:
            strides = tuple(stride * other for stride in self.attr.strides)
            return self._moved(self.attr.offset * (other - 1), strides, self.shape)
        return _arithmetic("mul", self, other)

    def __sub__(self, other: Operand) -> Expr:
        if self.op == "position" and type(other) is int:
            return self + -other
        if self.op == "position" and isinstance(other, Expr) and other.op == "position":
            return self + other * -1
        return _arithmetic("sub", self, other)

    def __rsub__(self, other: Operand) -> Expr:
        return _arithmetic("sub", other, self)

    def __truediv__(self, other: Operand) -> Expr:
        return _divide(self, other)

    def __rtruediv__(self, other: Operand) -> Expr:
        return _divide(other, self)

    def __neg__(self) -> Expr:
        return self.unary("neg") if self.is_float else const(0, self.dtype) - self

    def quotient(self, other: Operand) -> Expr:
        """Integer division towards zero. The divisor must be safe in *every* element: not 0, not -1."""
        return _arithmetic("quotient", self, other)

    def __floordiv__(self, other: Operand) -> Expr:
        """For indices: this must not be negative, and `other` must be positive."""
        return self.quotient(other)

    def __mod__(self, other: Operand) -> Expr:
        """For indices, as `//`."""
        return self - self.quotient(other) * other

    def __and__(self, other: Operand) -> Expr:
        return _logic("and", self, other)

    def __or__(self, other: Operand) -> Expr:
        return _logic("or", self, other)

    def __xor__(self, other: Operand) -> Expr:
        return _logic("xor", self, other)

    def __invert__(self) -> Expr:
        return self ^ const(-1, self.dtype)

    def __lshift__(self, other: Operand) -> Expr:
        return _arithmetic("shl", self, other)

    def __rshift__(self, other: Operand) -> Expr:
        return _arithmetic("shr", self, other)

    __radd__, __rmul__, __rand__, __ror__ = __add__, __mul__, __and__, __or__

    def __lt__(self, other: Operand) -> Expr:
        return _compare("lt", self, other)

    def __le__(self, other: Operand) -> Expr:
        return _compare("le", self, other)

    def __gt__(self, other: Operand) -> Expr:
        return _compare("lt", other, self)

    def __ge__(self, other: Operand) -> Expr:
        return _compare("le", other, self)

    def eq(self, other: Operand) -> Expr:
        return _compare("eq", self, other)

    def ne(self, other: Operand) -> Expr:
        return _compare("ne", self, other)

    def isnan(self) -> Expr:
        return self.ne(self) if self.is_float else full(self.shape, False, torch.bool)

    def unary(self, op: str) -> Expr:
        """One of torch-mlir's float functions; `ops.elementary` wraps those that need care."""
        wide = self.widen()
        assert wide.is_float
        return Expr.apply(op, wide.dtype, wide)

    def binary(self, op: str, other: Operand) -> Expr:
        return _arithmetic(op, self, other)

    def abs(self) -> Expr:
        return self.unary("abs") if self.is_float else where(self < 0, -self, self)

    def floor(self) -> Expr:
        return self.unary("floor")

    def ceil(self) -> Expr:
        return self.unary("ceil")

    def round(self) -> Expr:
        return self.unary("round")

    def sqrt(self) -> Expr:
        return self.unary("sqrt")

    def exp(self) -> Expr:
        return self.unary("exp")

    def log(self) -> Expr:
        if self.dtype is torch.float64:
            return self.unary("log")
        # IREE's approximation takes a subnormal number for the smallest normal one.
        zero, one, least, scale, shift = (const(x, torch.float32) for x in (0, 1, 2.0**-126, 2.0**24, 24 * math.log(2)))
        small = self < least
        return (self * where(small, scale, one)).unary("log") - where(small, shift, zero)

    def maximum(self, other: Operand) -> Expr:
        """The larger operand, or NaN if either is."""
        a, b = _unify(self, other)
        return where((a > b) | a.isnan() if a.is_float else a > b, a, b)

    def minimum(self, other: Operand) -> Expr:
        a, b = _unify(self, other)
        return where((a < b) | a.isnan() if a.is_float else a < b, a, b)

    def clamp(self, low: Operand, high: Operand) -> Expr:
        """As `maximum` and then `minimum`, in fewer instructions if the bounds are the same for many elements.

        A bound that is a number must not be NaN.
        """
        x = where(self < low, low, self)
        x = where(x > high, high, x)
        unknown = [bound.isnan() for bound in (low, high) if isinstance(bound, Expr) and bound.is_float]
        return where(functools.reduce(Expr.__or__, unknown), math.nan, x) if unknown else x

    def reshape(self, *shape: int) -> Expr:
        if -1 in shape:
            rest = -math.prod(shape)
            shape = tuple(self.numel() // max(rest, 1) if size == -1 else size for size in shape)
        assert math.prod(shape) == self.numel(), (self.shape, shape)
        return self.as_strided(shape, st.dense(shape))

    def permute(self, *dims: int) -> Expr:
        shape = [self.shape[d] for d in dims]
        if self.op == "load":  # The general way takes several times as long, and products permute a lot.
            return Expr.leaf(
                "load", self.dtype, shape, self.attr._replace(strides=[self.attr.strides[d] for d in dims])
            )
        strides = st.dense(self.shape)
        return self.as_strided(shape, [strides[d] for d in dims])

    def movedim(self, source: int, target: int) -> Expr:
        order = list(range(self.ndim))
        order.insert(target % self.ndim, order.pop(source))
        return self.permute(*order)

    def transpose(self, first: int = -2, second: int = -1) -> Expr:
        order = list(range(self.ndim))
        order[first], order[second] = order[second], order[first]
        return self.permute(*order)

    def unsqueeze(self, dim: int) -> Expr:
        dim %= self.ndim + 1
        shape = (*self.shape[:dim], 1, *self.shape[dim:])
        if self.op == "load":
            strides = (*self.attr.strides[:dim], 0, *self.attr.strides[dim:])
            return Expr.leaf("load", self.dtype, shape, self.attr._replace(strides=strides))
        return self.reshape(*shape)

    def squeeze(self, dim: int) -> Expr:
        dim %= self.ndim
        return self.reshape(*self.shape[:dim], *self.shape[dim + 1 :])

    def unflatten(self, dim: int, *sizes: int) -> Expr:
        dim %= self.ndim
        return self.reshape(*self.shape[:dim], *sizes, *self.shape[dim + 1 :])

    def narrow(self, dim: int, start: int, length: int, step: int = 1) -> Expr:
        """`length` elements along `dim`, from `start`, `step` apart; a negative step runs backwards."""
        shape, strides = list(self.shape), list(st.dense(self.shape))
        offset = start * strides[dim]
        shape[dim] = length
        strides[dim] *= step
        return self.as_strided(shape, strides, offset)

    def select(self, dim: int, index: int) -> Expr:
        return self.narrow(dim, index, 1).squeeze(dim)

    def flip(self, dim: int) -> Expr:
        return self.narrow(dim, self.shape[dim] - 1, self.shape[dim], -1)

    def bits(self, dtype: torch.dtype) -> Expr:
        """The same bytes as another dtype of equal width. The value passes through memory."""
        return Expr.leaf("load", dtype, self.shape, self.realize().attr)

    def dims(self, dims: Dims) -> tuple[int, ...]:
        """Sorted, non-negative dimensions. None, or none, means all."""
        if isinstance(dims, int):
            dims = [dims]
        if not dims or not self.ndim:
            return tuple(range(self.ndim))
        return tuple(sorted(dim % self.ndim for dim in dims))

    def sum(self, dims: Dims = None) -> Expr:
        return self.reduce("sum", dims)

    def mean(self, dims: Dims = None) -> Expr:
        return self.sum(dims) / math.prod(self.shape[dim] for dim in self.dims(dims))

    def max(self, dims: Dims = None) -> Expr:
        return self.reduce("max", dims)

    def min(self, dims: Dims = None) -> Expr:
        return self.reduce("min", dims)

    def any(self, dims: Dims = None) -> Expr:
        return self.to(torch.bool).max(dims) > const(0, torch.int32)

    def all(self, dims: Dims = None) -> Expr:
        return self.to(torch.bool).min(dims) > const(0, torch.int32)

    def reduce(self, kind: str, dims: Dims = None) -> Expr:
        """``sum``, ``prod``, ``max`` or ``min`` (which pass NaN on), keeping the dimensions."""
        return self.reductions(dims, (kind, lambda x: x))[0]

    def reductions(self, dims: Dims, *terms: Term) -> list[Expr]:
        """Several reductions in one pass. Each is a kind, and a function of one element and numbers."""
        x, dims = self.widen(), self.dims(dims)
        anchor = Anchor("reduce", x.shape, dims)
        rows = math.prod(anchor.row_shape)
        if x.numel() > rows and (x.anchor is None or x.anchor.kind != "attention"):
            if rows < _PARTS // 4 and x.numel() // rows >= _LONG_ROW and (found := x._reduce_long_rows(dims, terms)):
                return [part.reshape(*anchor.row_shape) for part in found]
            x = x._row_operand(anchor)
        return [term(x)._reduce_rows(kind, anchor) for kind, term in terms]

    def _reduce_rows(self, kind: str, anchor: Anchor) -> Expr:
        if self.dtype is torch.uint64 and kind in ("max", "min"):
            return signed_order(signed_order(self)._reduce_rows(kind, anchor)).to(self.dtype)
        if self.anchor is not None and self.anchor.kind == "attention":
            return Expr("reduce", self.dtype, anchor.row_shape, (self,), kind, self.anchor)
        if 0 in self.shape:
            return full(anchor.row_shape, identity(kind, self.dtype), self.dtype)
        if anchor.row_shape == self.shape:
            return self
        return Expr("reduce", self.dtype, anchor.row_shape, (self,), kind, anchor)

    def _reduce_long_rows(self, dims: tuple[int, ...], terms: Sequence[Term]) -> list[Expr] | None:
        """In parts that each keep long runs of memory: of the flattened row, or else of its slowest long dimension."""
        x = self.plain()
        inner = [dim for dim in x.memory_order() if dim in dims]
        outer = [dim for dim in range(x.ndim) if dim not in dims]
        moved, shape = (
            x.permute(*outer, *inner),
            (*(x.shape[dim] for dim in outer), math.prod(x.shape[d] for d in dims)),
        )
        flat = moved._push_view(st.dense(moved.shape), (shape, st.significant(shape, st.dense(shape)), 0))
        if flat is not None:
            return flat._reduce_in_parts((len(outer),), len(outer), terms)
        long = next((dim for dim in inner if x.shape[dim] >= 4 * _PARTS), None)
        return None if long is None else x._reduce_in_parts(dims, long, terms)

    def memory_order(self) -> list[int]:
        """The dimensions from slowest to fastest, in the load under this value that moves along the most of them."""
        loads = [st.pad(node.attr.strides, self.ndim) for node in walk([self], as_stored) if node.op == "load"]
        return st.order_of(min(loads, key=lambda strides: strides.count(0), default=st.dense(self.shape)))

    def _reduce_in_parts(self, dims: tuple[int, ...], dim: int, terms: Sequence[Term]) -> list[Expr]:
        # The tail always has two elements or more, so that every length takes the same kernels.
        x = self
        length = (x.shape[dim] - 2) // _PARTS
        body = x.narrow(dim, 0, length * _PARTS).unflatten(dim, _PARTS, length)
        tail = x.narrow(dim, length * _PARTS, x.shape[dim] - length * _PARTS)
        parts = body.reductions([d + (d >= dim) for d in dims], *terms)
        return [
            _MERGES[kind](part.squeeze(dim + 1).reduce(kind, dim), rest.realize())
            for (kind, _), part, rest in zip(terms, parts, tail.reductions(dims, *terms))
        ]

    def _row_operand(self, anchor: Anchor) -> Expr:
        """This value as an operand that a kernel with `anchor` computes anew along the row."""
        if self.stored is None and self.anchor in (None, anchor):
            # What varies inside an earlier reduction does not make its result vary.
            for node in walk([self], lambda node: const(0, node.dtype) if node.op == "reduce" else node):
                if node.op in ("load", "position"):
                    strides = st.pad(node.attr.strides, self.ndim)
                    if any(strides[dim] for dim in anchor.dims):
                        return self
        held = self.realize()
        return held if any(held.attr.strides[dim] for dim in anchor.dims) else self.copy()

    def scan(self, kind: str, dim: int) -> Expr:
        """``cumsum`` or ``cumprod`` along `dim`, in order."""
        x = self.widen()
        if not x.ndim or 0 in x.shape or x.shape[dim] == 1:
            return x
        anchor = Anchor("scan", x.shape, x.dims(dim))
        return Expr("scan", x.dtype, x.shape, (x.plain()._row_operand(anchor),), kind, anchor)

    def _address(self, indices: Sequence[Expr | int]) -> Expr:
        assert len(indices) == self.ndim
        affine = Expr.leaf("position", torch.int64, (), self.attr.moved(0, ()))
        computed = []
        for index, stride in zip(indices, self.attr.strides):
            if isinstance(index, int):
                affine = affine._moved(index * stride, affine.attr.strides, affine.shape)
            elif index.op == "position":
                affine = affine + index * stride
            else:
                computed.append(index.to(torch.int64) * stride)
        return functools.reduce(Expr.__add__, computed, affine)

    def take(self, *indices: Expr | int) -> Expr:
        """The elements at one index per dimension; indices broadcast, and must *all* be in range."""
        shape = st.broadcast((), *(index.shape for index in indices if isinstance(index, Expr)))
        if 0 in self.shape or 0 in shape:
            return full(shape, 0, self.dtype)
        source = self.realize()
        address = source._address(indices)
        if address.op == "position":
            return Expr.leaf("load", self.dtype, shape, address.attr)
        return Expr.apply("take", self.dtype, address, attr=source.attr.buffer)

    def put(
        self,
        indices: Sequence[Expr | int],
        value: Operand,
        mask: Expr | None = None,
        combine: str | None = None,
        serial: Sequence[int] = (),
    ) -> None:
        """Scatters `value` into this load's buffer where `mask` holds; other indices may be anything.

        `combine` (a kind of reduction) merges with the old element. Elements that may share an index
        must differ only along the dimensions `serial` of the broadcast operands.
        """
        assert self.op == "load" and (combine is None or self.dtype == dtypes.widened(self.dtype))
        parts = [self._address(indices), lift(value, self.dtype)] + ([] if mask is None else [mask])
        shape = st.broadcast(*(part.shape for part in parts))
        if 0 not in shape and 0 not in self.shape:
            index, stored, *masks = (part.plain() for part in parts)
            in_order = tuple(sorted(dim % len(shape) for dim in serial if shape and shape[dim] > 1))
            write = Write(self.attr, shape, stored, index, masks[0] if masks else None, combine, in_order)
            self.attr.buffer.writes.append(write)


Operand: TypeAlias = Expr | Argument | Number
Term: TypeAlias = tuple[str, Callable[[Expr], Expr]]

_MERGES = {"sum": Expr.__add__, "prod": Expr.__mul__, "max": Expr.maximum, "min": Expr.minimum}


def identity(kind: str, dtype: torch.dtype) -> Number:
    """The number that leaves a reduction of this kind unchanged."""
    return {"sum": 0, "prod": 1, "max": dtypes.lowest(dtype), "min": dtypes.highest(dtype)}[kind]


def _number(op: str, value: Argument | Number, dtype: torch.dtype) -> Expr:
    wide = dtype if dtype is torch.bool else dtypes.widened(dtype)
    attr = value if isinstance(value, Argument) else dtypes.convert(value, wide)
    return Expr(op, wide, (), attr=attr).to(dtype)


def const(value: Number, dtype: torch.dtype) -> Expr:
    """A number compiled into the kernel. It must not depend on the call's sizes or arguments."""
    return _number("const", value, dtype)


def lift(value: Operand, dtype: torch.dtype) -> Expr:
    """An expression or a number, converted to `dtype`."""
    return value.to(dtype) if isinstance(value, Expr) else _number("scalar", value, dtype)


def full(shape: Sequence[int], value: Operand, dtype: torch.dtype) -> Expr:
    return lift(value, dtype).expand(shape)


def arange(size: int, dim: int = -1, rank: int = 1) -> Expr:
    """0 to `size` - 1 as int64, along dimension `dim` of `rank` dimensions."""
    shape = [1] * rank
    shape[dim] = size
    return Expr.leaf("position", torch.int64, shape, Place(None, 0, (1,) * rank))


def grid(shape: Sequence[int]) -> list[Expr]:
    """Each element's index along each dimension of `shape`."""
    return [arange(size, dim, len(shape)) for dim, size in enumerate(shape)]


def kind_of(value: Argument | Number) -> type:
    return value.kind if isinstance(value, Argument) else type(value)


def _promoted(a: torch.dtype, b: torch.dtype) -> torch.dtype:
    """PyTorch promotes few of the coded types. Here uint64 beats every integer, and the others count as widened."""
    if a in dtypes.CODED or b in dtypes.CODED:
        a, b = dtypes.widened(a), dtypes.widened(b)
        if torch.uint64 in (a, b) and not (a.is_floating_point or b.is_floating_point):
            return torch.uint64
    return torch.promote_types(a, b)


def signed_order(x: Expr) -> Expr:
    """Takes uint64 to int64 of the same order."""
    return x.to(torch.int64) ^ const(-(1 << 63), torch.int64)


def _common(*operands: Operand) -> torch.dtype:
    tensors = [x.dtype for x in operands if isinstance(x, Expr)]
    dtype = functools.reduce(_promoted, tensors)
    kinds = {kind_of(x) for x in operands if not isinstance(x, Expr)}
    if float in kinds and not dtype.is_floating_point:
        return torch.float32
    return torch.int64 if int in kinds and dtype is torch.bool else dtype


def _unify(a: Operand, b: Operand) -> tuple[Expr, Expr]:
    dtype = dtypes.widened(_common(a, b))
    return lift(a, dtype), lift(b, dtype)


def _arithmetic(op: str, a: Operand, b: Operand) -> Expr:
    left, right = _unify(a, b)
    if left.dtype is torch.uint64 and op in ("quotient", "shr"):
        raise NotImplementedError("kernels do not divide or shift uint64")
    return Expr.apply(op, left.dtype, left, right)


def _divide(a: Operand, b: Operand) -> Expr:
    left, right = _unify(a, b)
    if not left.is_float:
        raise ValueError("true division needs a floating-point operand")
    return Expr.apply("div", left.dtype, left, right)


def _compare(op: str, a: Operand, b: Operand) -> Expr:
    left, right = _unify(a, b)
    if left.dtype is torch.uint64:
        left, right = signed_order(left), signed_order(right)
    return Expr.apply(op, torch.bool, left, right)


def _logic(op: str, a: Operand, b: Operand) -> Expr:
    if _common(a, b) is torch.bool:
        return Expr.apply(op, torch.bool, lift(a, torch.bool), lift(b, torch.bool))
    return _arithmetic(op, a, b)


def where(condition: Expr, a: Operand, b: Operand) -> Expr:
    """At least one of `a` and `b` must be an expression. Both may be computed for every element."""
    dtype = _common(a, b)
    dtype = dtype if dtype is torch.bool else dtypes.widened(dtype)
    return Expr.apply("where", dtype, condition.to(torch.bool), lift(a, dtype), lift(b, dtype))


def contract(a: Expr, b: Expr, count: int = 1, of_bytes: bool = False) -> Expr:
    """The sum of `a * b` over the last `count` dimensions, as a matrix product.

    The operands broadcast, and may be any strided views: a convolution is a contraction of windows. With `of_bytes`,
    the kernel reads `b`, which is int8, as it is.
    """
    whole = st.broadcast(a.shape, b.shape)
    shape, depth = whole[:-count], whole[-count:]
    if 0 in whole:
        return full(shape, 0, dtypes.widened(a.dtype))
    if not of_bytes and (not a.is_float or a.dtype != b.dtype or a.dtype in dtypes.CODED):
        return (a * b).sum(range(len(shape), len(whole))).reshape(*shape)
    left, right = (x.realize().expand(whole).attr for x in (a, b))
    anchor = Anchor("matmul", shape, identity=object())
    product = Product(left, right, depth, a.dtype, of_bytes=of_bytes)
    return Expr("matmul", dtypes.widened(a.dtype), shape, (), product, anchor)


def matmul(a: Expr, b: Expr, of_bytes: bool = False) -> Expr:
    """The product of matrices, with broadcast batch dimensions."""
    a = a.realize()
    if a.attr.strides[-2] and a.attr.strides[-1] > 1 and b.shape[-1] > _WIDE_PRODUCT:
        a = a.copy()  # The kernel reads the left operand along its rows, once per panel of columns.
    return contract(a.unsqueeze(-2), b.realize().transpose().unsqueeze(-3), of_bytes=of_bytes)


def attention_kernel(domain: st.Shape) -> Anchor:
    """Starts an attention or its gradient. Dimensions are three of batch, then queries, keys and features."""
    return Anchor("attention", domain, identity=object())


def attention_dot(kernel: Anchor, a: Expr, b: Expr, *dims: int) -> Expr:
    """The sum of `a * b` along `dims`, as one of an attention's products. The last of them is not of the batch."""
    shape = Anchor("reduce", st.broadcast(a.shape, b.shape), dims).row_shape
    return Expr("dot", dtypes.widened(a.dtype), shape, (a.widen(), b.widen()), dims[-1], kernel)


def attention_sum(kernel: Anchor, x: Expr, dim: int) -> Expr:
    return Expr("reduce", x.dtype, Anchor("reduce", x.shape, (dim,)).row_shape, (x,), "sum", kernel)


def concatenate(parts: Sequence[Expr], dim: int, strides: st.Shape | None = None) -> Expr:
    shape = list(parts[0].shape)
    shape[dim] = sum(part.shape[dim] for part in parts)
    result, start = Expr.blank(shape, parts[0].dtype, strides), 0
    for part in parts:
        result.narrow(dim, start, part.shape[dim]).assign(part.to(result.dtype))
        start += part.shape[dim]
    return result
