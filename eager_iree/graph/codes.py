"""Converts to and from the types that kernels see only as bits: the wider unsigned integers, and floats of 8 bits."""

import math
from typing import NamedTuple

import torch

from ..core import dtypes
from .expr import Expr, const, where


class _Format(NamedTuple):
    """A float of 8 bits. `highest` is the code of its greatest finite value, and `beyond` what greater ones become."""

    mantissa: int
    bias: int
    highest: int
    beyond: int
    nan: int

    @property
    def has_negative_zero(self) -> bool:
        return self.nan != 0x80


_FORMATS = {
    torch.float8_e4m3fn: _Format(3, 7, 0x7E, 0x7E, 0x7F),
    torch.float8_e5m2: _Format(2, 15, 0x7B, 0x7C, 0x7F),
    torch.float8_e4m3fnuz: _Format(3, 8, 0x7F, 0x80, 0x80),
    torch.float8_e5m2fnuz: _Format(2, 16, 0x7F, 0x80, 0x80),
}
_SIGN = 0x80


def _int(value: int) -> Expr:
    return const(value, torch.int32)


def _float(value: float) -> Expr:
    return const(value, torch.float32)


def _as(x: Expr, dtype: torch.dtype) -> Expr:
    """The same bits."""
    return Expr.apply("cast", dtype, x)


def recoded(x: Expr, dtype: torch.dtype) -> Expr:
    """`x.to(dtype)`, where either type is one of `dtypes.CODED`."""
    if x.dtype not in dtypes.CODED:
        return _as(_encoded(x, dtype).to(dtypes.stored(dtype)), dtype)
    bits = _as(x, dtypes.stored(x.dtype))
    if x.is_float:
        return (_decoded_float(bits.widen(), _FORMATS[x.dtype]) if x.dtype in _FORMATS else _power(bits)).to(dtype)
    if x.dtype is not torch.uint64:
        wide = dtypes.widened(x.dtype)
        return (bits.to(wide) & const(torch.iinfo(x.dtype).max, wide)).to(dtype)
    if not dtype.is_floating_point:
        return bits.to(dtype)
    # Half of it fits in int64, and rounds alike if the lowest bit is kept.
    one, wide = const(1, torch.int64), dtypes.widened(dtype)
    half = (((bits >> one) & const((1 << 63) - 1, torch.int64)) | (bits & one)).to(wide)
    return where(bits < const(0, torch.int64), half + half, bits.to(wide)).to(dtype)


def _encoded(x: Expr, dtype: torch.dtype) -> Expr:
    """An integer whose lowest bits are the code."""
    if dtype in _FORMATS:
        return _float_code(x.to(torch.float32), _FORMATS[dtype])
    if dtype.is_floating_point:
        return _exponent_code(x.to(torch.float32))
    if not x.is_float:
        return x
    x = x.widen()
    is_high = x >= const(2.0**63, x.dtype)
    return where(is_high, x - const(2.0**64, x.dtype), x).to(torch.int64)


def _decoded_float(code: Expr, form: _Format) -> Expr:
    size, unit = code & _int(_SIGN - 1), _int(1 << form.mantissa)
    exponent = (size >> _int(form.mantissa)).maximum(_int(1)) - _int(1)
    whole = (size - exponent * unit).to(torch.float32) * (_int(1) << exponent).to(torch.float32)
    value = whole * _float(2.0 ** (1 - form.bias - form.mantissa))
    if not form.has_negative_zero:
        value = where(code.eq(_int(_SIGN)), _float(math.nan), value)
    else:
        special = where(size.eq(_int(form.beyond)), _float(math.inf), _float(math.nan))
        value = where(size > _int(form.highest), special, value)
    return where(code < _int(_SIGN), value, -value)


def _float_code(x: Expr, form: _Format) -> Expr:
    """Rounds to the nearest, and to even at a tie."""
    size, exponent = x.abs().minimum(_float(2.0**20)) * _float(2.0 ** (form.bias - 1)), _int(0)
    for step in (16, 16, 8, 4, 2, 1):
        is_far = size >= _float(2.0**step)
        size, exponent = where(is_far, size * _float(2.0**-step), size), where(is_far, exponent + _int(step), exponent)
    whole = where(x.isnan(), _float(0), size * _float(1 << form.mantissa)).round().to(torch.int32)
    code = (exponent << _int(form.mantissa)) + whole
    code = where(x.isnan(), _int(form.nan), where(code > _int(form.highest), _int(form.beyond), code))
    is_negative = (x < _float(0)) | (_float(1) / x < _float(0))
    return where(is_negative if form.has_negative_zero else is_negative & code.ne(_int(0)), code | _int(_SIGN), code)


def _power(code: Expr) -> Expr:
    """float8_e8m0fnu is only an exponent."""
    code = code.widen()
    value = where(code.eq(_int(0)), _int(1 << 22), code << _int(23)).bits(torch.float32)
    return where(code.eq(_int(0xFF)), _float(math.nan), value)


def _exponent_code(x: Expr) -> Expr:
    bits = x.bits(torch.int32) & _int((1 << 31) - 1)
    half = _int(1 << 22)
    return where(bits.eq(half), _int(0), ((bits.minimum(_int(0xFF << 23)) + half) >> _int(23)))
