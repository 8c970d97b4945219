"""Matrix products."""

from typing import Any

import torch

from ..core.spec import Number
from ..graph import expr
from ..graph.expr import Expr, Operand, concatenate
from .arithmetic import scaled
from .context import has_quantized_kernels, result, result_layout
from .promotion import rounded
from .registry import aten, rule


def converted_bytes(x: Expr) -> Expr | None:
    """The int8 matrix that `x` is made of, if `x` only holds its values as floats."""
    if x.ndim != 2 or x.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        return None
    while x.op == "cast" and (x.is_float or x.dtype is torch.int32):
        x = x.args[0]
    return x if (x.op, x.dtype) == ("load", torch.int8) else None


@rule(aten.mm.default, aten.bmm.default, any_size=True)
def matmul(a: Expr, b: Expr) -> Expr:
    stored = converted_bytes(b) if has_quantized_kernels() else None
    return expr.matmul(a, b) if stored is None else expr.matmul(a, stored, of_bytes=True)


rule(aten.dot, aten.vdot, any_size=True)(lambda a, b: (a * b).sum())


@rule(aten.mv, any_size=True)
def mv(matrix: Expr, vector: Expr) -> Expr:
    return matmul(vector.unsqueeze(0), matrix.transpose())


def _blend(added: Expr, product: Expr, beta: Operand, alpha: Operand) -> Expr:
    """A zero `beta` ignores the added term, NaN included."""
    product = scaled(product, alpha)
    return product if beta == 0 else product + scaled(added.widen(), beta)


def _in_dtype(*factors: Number) -> list[Operand]:
    """Unlike the products of matrices, those with vectors round their factors to half precision."""
    dtype = result().dtype
    return [rounded(x, dtype) if x not in (0, 1) and dtype.is_floating_point else x for x in factors]


@rule(aten.addmm.default, aten.baddbmm.default, any_size=True)
def addmm(added: Expr, a: Expr, b: Expr, beta: Number, alpha: Number) -> Expr:
    return _blend(added, matmul(a, b), beta, alpha)


@rule(aten.addmv, any_size=True)
def addmv(added: Expr, matrix: Expr, vector: Expr, beta: Number, alpha: Number) -> Expr:
    return _blend(added, mv(matrix, vector), *_in_dtype(beta, alpha))


@rule(aten.addbmm, any_size=True)
def addbmm(added: Expr, a: Expr, b: Expr, beta: Number, alpha: Number) -> Expr:
    depth = a.shape[0] * a.shape[2]
    product = matmul(a.transpose(0, 1).reshape(a.shape[1], depth), b.reshape(depth, b.shape[2]))
    return _blend(added, product, beta, alpha)


@rule(aten.linear.default, any_size=True)
def linear(x: Expr, weight: Expr, bias: Expr | None) -> Expr:
    """It arrives whole under `inference_mode`, which spares the views that it would expand to."""
    rows = x if x.ndim > 1 else x.unsqueeze(0)
    product = matmul(rows, weight.transpose()) if weight.ndim > 1 else (rows * weight).sum(-1).squeeze(-1)
    return product if bias is None else product + bias


@rule(aten.addr, any_size=True)
def addr(added: Expr, a: Expr, b: Expr, beta: Number, alpha: Number) -> Expr:
    added, a, b = (x.to(result().dtype) for x in (added, a, b))
    return _blend(added, a.unsqueeze(1) * b, *_in_dtype(beta, alpha))


def _float8_product(a: Expr, b: Expr, scale_a: Expr, scale_b: Expr, bias: Expr | None) -> Expr:
    """A scale is one number, or one for each row of `a` or column of `b`."""
    product = expr.matmul(a.widen() * scale_a.reshape(-1, 1), b.widen() * scale_b.reshape(1, -1))
    return product if bias is None else product + bias.reshape(1, -1)


@rule(aten._scaled_mm, any_size=True)
def scaled_mm(a: Expr, b: Expr, scale_a: Expr, scale_b: Expr, bias: Any, scale: Any, dtype: Any, fast: bool) -> Expr:
    product = _float8_product(a, b, scale_a, scale_b, bias)
    is_scaled = scale is not None and result().dtype in (torch.float8_e4m3fn, torch.float8_e5m2)
    return product * (1 / scale.reshape()) if is_scaled else product


@rule(aten._scaled_mm_v2, any_size=True)
def scaled_mm_by_recipes(a: Expr, b: Expr, *settings: Any) -> Expr:
    scales_a, _, _, scales_b, _, _, bias, *_ = settings
    return _float8_product(a, b, scales_a[0], scales_b[0], bias) if a.shape[1] else expr.full((), 0, torch.float32)


@rule(aten.linalg_cross)
def cross(a: Expr, b: Expr, dim: int) -> Expr:
    x, y = ([side.narrow(dim, i % 3, 1) for i in range(1, 5)] for side in (a, b))
    return concatenate([(x[i] * y[i + 1] - x[i + 1] * y[i]).to(a.dtype) for i in range(3)], dim, result_layout())
