"""LU with partial pivoting, and what is made of it: solves, inverses and determinants.

Pivots are LAPACK's: row j was swapped with row `pivots[j]`, counting from one.
"""

import functools
import math
from typing import Any, NamedTuple

import torch

from ...core import strides as st
from ...core.panels import DIVIDING_ROWS
from ...graph.expr import Expr, arange, const, grid, where
from ...graph.pairs import Complex, choose, like, parts
from .. import context
from ..complex import functions
from ..complex.reductions import product
from ..registry import aten, rule
from .triangular import pieces, solve, solve_block
from .workspace import (
    ALL,
    Matrices,
    Workspace,
    adjoint,
    batched,
    below,
    blocks,
    diagonal,
    first_failure,
    identity,
    one,
    part,
    run,
    unit_lower,
)

# Expressions follow each row through this many swaps in a launch.
_SWAPS = 16


class Factors(NamedTuple):
    """L and U in one matrix, and the pivots as a column."""

    lu: Matrices
    pivots: Expr

    def info(self, raises: bool) -> Expr:
        return first_failure(diagonal(self.lu).eq(like(self.lu, 0)), raises)

    def parity(self) -> Expr:
        """The determinant of the permutation."""
        swaps = self.pivots.ne(arange(self.pivots.shape[1], 1, 3) + 1).sum(1)
        return where((swaps & 1).eq(0), const(1, torch.int32), -1)


def _swapped(row: Expr, a: Expr | int, b: Expr) -> Expr:
    return where(row.eq(a), b, where(row.eq(b), a, row))


def _swap_rows(x: Workspace, columns: slice, pivots: Expr, first: int = 0, undo: bool = False) -> None:
    """The pivots are those of the rows from `first` on."""
    count, old = pivots.shape[1], x[:, columns]
    if not count or 0 in old.shape:
        return
    if context.has_routines():
        order, first, step = (pivots.flip(1), first + count - 1, -1) if undo else (pivots, first, 1)
        run("swap_rows", (pieces(old), count, old.shape[2], first, step), [order], [x.writable(ALL, columns)])
        return
    matrix, source, column = grid(old.shape)
    # Where a row comes from is found by going through the swaps backwards.
    backwards = range(count) if undo else range(count)[::-1]
    for start in range(0, count, _SWAPS):
        for k in (start + i for i in range(_SWAPS)):
            at = backwards[min(k, count - 1)]
            other = where(const(0, torch.int64) + k < count, part(pivots, one(at), ALL) - 1, first + at)
            source = _swapped(source, first + at, other)
        source = source.copy()
    x[:, columns] = old.take(matrix, source, column).transpose().copy().transpose()


def _size(x: Matrices) -> Expr:
    """By which LAPACK picks pivots."""
    return functools.reduce(Expr.__add__, map(Expr.abs, parts(x)))


def _factor_panel(a: Workspace, pivots: Workspace, columns: slice) -> None:
    """Rows are swapped within the panel alone."""
    origin, rows = columns.start + 1, slice(columns.start, None)
    if context.has_routines():
        return a.factor("lu", columns, pivots, origin)
    panel = a[rows, columns]
    matrix, row, column = grid(panel.shape)
    for j in range(panel.shape[2]):
        size = _size(part(panel, ALL, one(j)))
        size = where(row < j, -1, where(size.isnan(), math.inf, size))
        first = where(size.eq(size.max(1)), row, panel.shape[1]).min(1)
        pivots[one(columns.start + j), :] = (first + origin).to(torch.int32)
        chosen = pivots[one(columns.start + j), :] - origin
        source, pivot = _swapped(row, j, chosen), panel.take(matrix, chosen, j)
        old, scaled = panel.take(matrix, source, column), panel.take(matrix, source, j)
        # As in the routine. Numbers are arguments, so this is one kernel.
        limit = math.inf if j + 2 == panel.shape[1] <= DIVIDING_ROWS else torch.finfo(size.dtype).tiny
        scaled = choose(_size(pivot) < limit, choose(_size(pivot).eq(0), scaled, scaled / pivot), scaled * (1 / pivot))
        new = choose(column.eq(j), scaled, old - scaled * panel.take(matrix, chosen, column))
        panel = choose((row > j) & (column >= j), new, old).transpose().copy().transpose()
    a[rows, columns] = panel


def factor(x: Matrices) -> Factors:
    """In Crout's order: a panel, and then the rows beside it, each take one product."""
    a = Workspace.of(batched(x), padded=True)
    count = min(a.shape[1:])
    pivots = Workspace(const(0, torch.int32), (a.shape[0], count, 1))
    for columns in blocks(count, a.shape[1]):
        rows, done, later = slice(columns.start, None), slice(columns.start), slice(columns.stop, None)
        a.subtract(rows, columns, a[rows, done], a[done, columns])
        _factor_panel(a, pivots, columns)
        for others in (done, later):
            _swap_rows(a, others, pivots[columns, :], columns.start)
        solve_block(a[:, :], a, columns, later, upper=False, unit=True)
    return Factors(a[:, :], pivots[:, :])


def _solved(factors: Factors, b: Matrices, left: bool = True, is_adjoint: bool = False) -> Matrices:
    if not left:
        return adjoint(_solved(factors, adjoint(b), True, not is_adjoint))
    x, lu = Workspace.of(b), adjoint(factors.lu) if is_adjoint else factors.lu
    if not is_adjoint:
        _swap_rows(x, ALL, factors.pivots)
    solve(lu, x, upper=False, unit=not is_adjoint)
    solve(lu, x, upper=True, unit=is_adjoint)
    if is_adjoint:
        _swap_rows(x, ALL, factors.pivots, undo=True)
    return x[:, :]


def _given(lu: Matrices, pivots: Expr, batch: st.Shape | None = None) -> Factors:
    """Factors that come from the caller, whose pivots may be anything."""
    context.check((pivots < 1) | (pivots > lu.shape[-2]), "a pivot is out of range")
    return Factors(batched(lu, batch), batched(pivots.unsqueeze(-1), batch).realize())


def _unpacked(factors: Factors) -> tuple[Matrices, Matrices, Matrices]:
    lu, (matrices, rows, columns) = factors.lu, factors.lu.shape
    order = Workspace.of(arange(rows, 1, 3).to(parts(lu)[0].dtype).expand((matrices, rows, 1)))
    _swap_rows(order, ALL, factors.pivots)
    lower, upper = part(lu, ALL, slice(rows)), part(lu, slice(columns), ALL)
    return order[:, :].transpose().eq(arange(rows, 1, 3)), unit_lower(lower), choose(below(upper) <= 0, upper, 0)


@rule(aten.linalg_lu_factor_ex, any_size=True, takes_complex=True)
def lu_factor(x: Matrices, pivot: bool, check_errors: bool) -> tuple[Matrices, Expr, Expr]:
    factors = factor(x)
    return *factors, factors.info(check_errors)


rule(aten.linalg_lu, any_size=True, takes_complex=True)(lambda x, pivot: _unpacked(factor(x)))


@rule(aten.lu_unpack, any_size=True, takes_complex=True)
def lu_unpack(lu: Matrices, pivots: Expr, unpack_data: bool, unpack_pivots: bool) -> tuple[Matrices, ...]:
    none = Expr.blank((*lu.shape[:-2], 0), torch.int32)
    return _unpacked(_given(lu, pivots if unpack_pivots else none))


@rule(aten.linalg_lu_solve, any_size=True, takes_complex=True)
def lu_solve(lu: Matrices, pivots: Expr, b: Matrices, left: bool, adjoint: bool) -> Matrices:
    batch = st.broadcast(lu.shape[:-2], b.shape[:-2])
    return _solved(_given(lu, pivots, batch), batched(b, batch), left, adjoint)


@rule(aten._linalg_solve_ex, any_size=True, takes_complex=True)
def solve_general(a: Matrices, b: Matrices, left: bool, check_errors: bool) -> tuple[Matrices, Matrices, Expr, Expr]:
    b = b.unsqueeze(-1) if b.ndim == 1 or b.shape == a.shape[:-1] else b
    factors, batch = factor(a), st.broadcast(a.shape[:-2], b.shape[:-2])
    spread = Factors(*(batched(x.reshape(*a.shape[:-2], *x.shape[1:]), batch) for x in factors))
    return _solved(spread, batched(b, batch), left), *factors, factors.info(check_errors)


@rule(aten.linalg_inv_ex, any_size=True, takes_complex=True)
def inverse(a: Matrices, check_errors: bool) -> tuple[Matrices, Expr]:
    factors = factor(a)
    return _solved(factors, identity(factors.lu, *a.shape[-2:])), factors.info(check_errors)


def _product(x: Matrices) -> Matrices:
    """Of a column."""
    return product(x.transpose()) if isinstance(x, Complex) else x.reduce("prod", 1)


def determinant(a: Matrices) -> tuple[Matrices, ...]:
    factors = factor(a)
    return _product(diagonal(factors.lu)) * factors.parity(), *factors


def log_determinant(a: Matrices) -> tuple[Matrices, ...]:
    factors = factor(a)
    x = diagonal(factors.lu)
    if isinstance(x, Complex):
        signs, sizes = functions.sign(x), functions.size(x)
    else:
        signs, sizes = ((x > 0).to(x.dtype) - (x < 0).to(x.dtype)), x.abs()
    return _product(signs) * factors.parity(), sizes.log().sum(1), *factors


def _of_transpose(function: Any, a: Expr) -> tuple[Matrices, ...]:
    return function(a.transpose())


# PyTorch factors the transpose where that saves it a copy, and the gradients count on it.
for _op, _function in ((aten._linalg_det, determinant), (aten._linalg_slogdet, log_determinant)):
    rule(_op, any_size=True, takes_complex=True)(_function)
    rule(_op, any_size=True, when=lambda a: a.is_contiguous() and not a.is_complex())(
        functools.partial(_of_transpose, _function)
    )
