"""Solves with triangular matrices."""

from ...core import strides as st
from ...core.panels import PIECE_COLUMNS
from ..context import has_routines
from ..registry import aten, rule
from .workspace import ALL, Matrices, Workspace, batched, blocks, diagonal, one, part, run, stored


def pieces(x: Matrices) -> int:
    return x.shape[0] * -(-x.shape[2] // PIECE_COLUMNS)


def _substitute(t: Matrices, x: Workspace, rows: slice, columns: slice, upper: bool, unit: bool) -> None:
    """Solves with the triangle `t` of one block."""
    count = t.shape[1]
    if has_routines():
        sides = x.writable(rows, columns)
        t, sides = (t.flip(1).flip(2), sides.flip(1)) if upper else (t, sides)
        run("substitute", (pieces(sides), count, sides.shape[2], int(unit)), [t], [sides])
        return
    for j in range(count - 1, 0, -1) if upper else range(count - 1):
        rest = slice(0, j) if upper else slice(j + 1, count)
        solved, later = x[one(rows.start + j), columns], slice(rows.start + rest.start, rows.start + rest.stop)
        solved = solved if unit else solved / part(t, one(j), one(j))
        x[later, columns] -= part(t, rest, one(j)) * solved
    if not unit:
        x[rows, columns] /= diagonal(t)


def solve_block(t: Matrices, x: Workspace, rows: slice, columns: slice, upper: bool, unit: bool) -> None:
    """Solves for some rows, given those that they depend on."""
    if 0 not in x[rows, columns].shape:
        known = slice(rows.stop, None) if upper else slice(rows.start)
        x.subtract(rows, columns, part(t, rows, known), x[known, columns])
        _substitute(part(t, rows, rows), x, rows, columns, upper, unit)


def solve(t: Matrices, x: Workspace, upper: bool, unit: bool = False, only_lower: bool = False) -> None:
    """Replaces `x` by t⁻¹x, or `only_lower` blocks of it. The other triangle of `t` may hold anything."""
    t = stored(t)
    for rows in list(blocks(t.shape[1]))[:: -1 if upper else 1]:
        solve_block(t, x, rows, slice(rows.stop) if only_lower else ALL, upper, unit)


def together(a: Matrices, b: Matrices) -> tuple[Matrices, Matrices]:
    batch = st.broadcast(a.shape[:-2], b.shape[:-2])
    return batched(a, batch), batched(b, batch)


@rule(aten.linalg_solve_triangular, any_size=True, takes_complex=True)
def solve_triangular(t: Matrices, b: Matrices, upper: bool, left: bool, unitriangular: bool) -> Matrices:
    if not left:
        return solve_triangular(t.transpose(), b.transpose(), not upper, True, unitriangular).transpose()
    t, b = together(t, b)
    x = Workspace.of(b)
    solve(t, x, upper, unitriangular)
    return x[:, :]


@rule(aten.triangular_solve, any_size=True, takes_complex=True)
def triangular_solve(b: Matrices, t: Matrices, upper: bool, transpose: bool, unit: bool) -> tuple[Matrices, Matrices]:
    return solve_triangular(t.transpose() if transpose else t, b, upper != transpose, True, unit), t
