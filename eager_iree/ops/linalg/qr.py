"""QR by Householder's reflections, which are stored and signed as LAPACK does."""

from ...graph.expr import Expr, where
from ...graph.pairs import choose, conj, like, parts, squared_size
from ..context import has_routines, result
from ..registry import aten, rule
from .triangular import solve
from .workspace import (
    ALL,
    Matrices,
    Workspace,
    adjoint,
    batched,
    below,
    blocks,
    identity,
    one,
    part,
    product,
    unit_lower,
)


def _reflection(x: Matrices) -> tuple[Matrices, Matrices]:
    """For a column: what is stored in its place, and the factor tau."""
    alpha, is_first = part(x, one(0), ALL), below(x).eq(0)
    real, *imag = parts(x)
    rest = sum((side.abs() for side in imag), where(is_first, 0, real.abs())).max(1)
    scale = rest.maximum(parts(alpha)[0].abs())
    norm = squared_size(x / scale).sum(1).sqrt() * scale
    beta = where(rest.eq(0), 0, where(parts(alpha)[0] < 0, norm, -norm)).realize()
    column = choose(beta.eq(0), x, choose(is_first, like(x, beta), x / (alpha - beta)))
    return column, choose(beta.ne(0), (like(x, beta) - alpha) / beta, 0)


def _factor_panel(a: Workspace, taus: Workspace, columns: slice) -> None:
    if has_routines():
        return a.factor("qr", columns, taus)
    for j in range(columns.start, columns.stop):
        rows, right = slice(j, None), slice(j + 1, columns.stop)
        a[rows, one(j)], taus[one(j), :] = _reflection(a[rows, one(j)].copy())
        v = unit_lower(a[rows, one(j)])
        a[rows, right] -= v * ((a[rows, right] * conj(v)).sum(1) * conj(taus[one(j), :])).copy()


def _reflect(stored: Matrices, taus: Matrices, x: Workspace, rows: slice, columns: slice, backwards: bool) -> None:
    """Multiplies by a block's reflections, or `backwards` by their inverse.

    How much of each vector a column loses depends on the reflections before it, through a triangle of their products.
    """
    if 0 not in x[rows, columns].shape:
        v, taus = Workspace.of(unit_lower(stored))[:, :], conj(taus) if backwards else taus
        amounts = Workspace.of(product(adjoint(v), x[rows, columns]) * taus)
        solve(Workspace.of(product(adjoint(v), v) * taus)[:, :], amounts, upper=not backwards, unit=True)
        x.subtract(rows, columns, v, amounts[:, :])


@rule(aten.geqrf, any_size=True, takes_complex=True)
def geqrf(x: Matrices) -> tuple[Matrices, Matrices]:
    a = Workspace.of(batched(x), padded=True)
    taus = Workspace(x, (a.shape[0], min(a.shape[1:]), 1))
    for columns in blocks(taus.shape[1], a.shape[1]):
        rows = slice(columns.start, None)
        _factor_panel(a, taus, columns)
        _reflect(a[rows, columns], taus[columns, :], a, rows, slice(columns.stop, None), backwards=True)
    return a[:, :], taus[:, :]


def _times_q(a: Matrices, taus: Matrices, x: Matrices, backwards: bool = False, is_identity: bool = False) -> Matrices:
    found = Workspace.of(x)
    for block in list(blocks(taus.shape[1]))[:: 1 if backwards else -1]:
        rows = slice(block.start, None)
        _reflect(part(a, rows, block), part(taus, block, ALL), found, rows, rows if is_identity else ALL, backwards)
    return found[:, :]


@rule(aten.linalg_householder_product, any_size=True, takes_complex=True)
def householder_product(a: Matrices, taus: Matrices) -> Matrices:
    a = batched(a)
    return _times_q(a, batched(taus.unsqueeze(-1)), identity(a, *a.shape[1:]), is_identity=True)


@rule(aten.ormqr, any_size=True, takes_complex=True)
def ormqr(a: Matrices, taus: Matrices, x: Matrices, left: bool, transpose: bool) -> Matrices:
    if not left:
        return adjoint(ormqr(a, taus, adjoint(x), True, not transpose))
    return _times_q(batched(a), batched(taus.unsqueeze(-1)), batched(x), transpose)


@rule(aten.linalg_qr, any_size=True, takes_complex=True)
def qr(x: Matrices, mode: str) -> tuple[Matrices | None, Expr]:
    a, taus = geqrf(x)
    r = part(a, slice(result(1).shape[-2]), ALL)
    q = None if mode == "r" else _times_q(a, taus, identity(a, a.shape[1], r.shape[1]), is_identity=True)
    return q, choose(below(r) <= 0, r, 0)
