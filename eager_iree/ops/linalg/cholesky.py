"""Cholesky's factorisation, and solves with its factor."""

from ...graph.expr import Expr, grid, where
from ...graph.pairs import choose, conj, like, parts
from ..context import has_routines
from ..registry import aten, rule
from .triangular import solve, together
from .workspace import (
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
    refuse,
)


def _factor_panel(a: Workspace, columns: slice) -> None:
    """A pivot that is not positive stays on the diagonal."""
    rows = slice(columns.start, None)
    if has_routines():
        return a.factor("cholesky", columns)
    for j in range(columns.start, columns.stop - 1):
        lower, right = slice(j + 1, None), slice(j + 1, columns.stop)
        a[lower, right] -= a[lower, one(j)] * (adjoint(a[right, one(j)]) / parts(a[one(j), one(j)])[0])
    panel, pivots = a[rows, columns], parts(diagonal(a[rows, columns]))[0].transpose().copy()
    roots = where(pivots > 0, pivots.sqrt(), pivots)
    a[rows, columns] = choose(below(panel).eq(0), like(panel, roots), panel / where(pivots > 0, roots, 1))


@rule(aten.linalg_cholesky_ex, any_size=True, takes_complex=True)
def cholesky(x: Matrices, upper: bool, check_errors: bool) -> tuple[Matrices, Expr]:
    """From a pivot that is not positive on, the factor keeps the matrix's own elements."""
    x = batched(adjoint(x) if upper else x)
    a = Workspace.of(x, padded=True)
    for columns in blocks(a.shape[2], a.shape[1]):
        rows, done = slice(columns.start, None), slice(columns.start)
        a.subtract(rows, columns, a[rows, done], adjoint(a[columns, done]))
        _factor_panel(a, columns)
    info = first_failure(~(parts(diagonal(a[:, :]))[0] > 0), check_errors).realize()
    _, row, column = grid(x.shape)
    is_done = info.eq(0) | (column + 1 < info) | (row < info)
    factor = choose(below(x) >= 0, choose(is_done, a[:, :], x), 0)
    return adjoint(factor) if upper else factor, info


rule(aten.cholesky, any_size=True, takes_complex=True)(lambda x, upper: cholesky(x, upper, True)[0])
rule(aten._linalg_check_errors, any_size=True)(lambda info, name, is_matrix: refuse(info))


def _solved(factor: Matrices, b: Matrices, upper: bool, only_lower: bool = False) -> Matrices:
    x, sides = Workspace.of(b), (factor, adjoint(factor))
    solve(sides[upper], x, upper=False, only_lower=only_lower)
    solve(sides[not upper], x, upper=True, only_lower=only_lower)
    return x[:, :]


@rule(aten.cholesky_solve, aten._cholesky_solve_helper, any_size=True, takes_complex=True)
def cholesky_solve(b: Matrices, factor: Matrices, upper: bool) -> Matrices:
    return _solved(*together(factor, b), upper)


@rule(aten.cholesky_inverse, any_size=True, takes_complex=True)
def cholesky_inverse(factor: Matrices, upper: bool) -> Matrices:
    factor = batched(factor)
    first_failure(diagonal(factor).eq(like(factor, 0)), raises=True)
    x = _solved(factor, identity(factor, *factor.shape[1:]), upper, only_lower=True)
    return choose(below(x) > 0, x, choose(below(x) < 0, conj(x).transpose(), like(x, parts(x)[0])))
