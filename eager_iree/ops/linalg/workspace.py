"""Batches of real or complex matrices, which the solvers change in place."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ...core.panels import LEAST_VECTOR_ROWS, MOST_WIDTH, PADDED_ROWS
from ...graph import pairs
from ...graph.expr import Expr, arange, where
from ...graph.nodes import Buffer, Place
from ...graph.pairs import Complex, choose, conj, like
from ...graph.routines import run_routine
from .. import context
from ..registry import Unsupported

ALL = slice(None)
# An `Expr` or a `Complex`, of (matrix, row, column).
Matrices = Any

# The routines pass over a panel once for each of its columns, so it should stay in the L2 cache.
_PANEL_ELEMENTS = 1 << 17
# Columns that are a multiple of this many rows apart would share few sets of the cache.
_ALIASING_ROWS = 256


class Workspace:
    """Matrices that are stored by columns. Indexing takes slices of rows and of columns.

    What is read from it stands for its memory: it must be used, or copied, by the time of the next write there.
    """

    def __init__(self, like: Matrices, shape: Sequence[int], padded: bool = False) -> None:
        """Its contents are undefined. The routines that factor need it `padded`."""
        if not context.is_tuned():
            raise Unsupported("torch-mlir has no lowering for it")
        self.shape, self._parts, rows = tuple(shape), len(pairs.parts(like)), shape[1]
        self._is_padded = padded and context.has_routines() and rows >= LEAST_VECTOR_ROWS
        self._height = rows + -rows % PADDED_ROWS if self._is_padded else rows
        is_aliasing = self._is_padded and self._height % _ALIASING_ROWS == 0
        self._stride = self._height + 2 * PADDED_ROWS * is_aliasing
        self._buffer = Buffer(shape[0] * self._stride * shape[2] * self._parts, pairs.parts(like)[0].dtype)

    @classmethod
    def of(cls, x: Matrices, padded: bool = False) -> "Workspace":
        new = cls(x, x.shape, padded)
        padding = new._load(range(x.shape[1], new._height), range(x.shape[2]))
        padding.assign(like(x, 0).expand(padding.shape))
        new[:, :].assign(x)
        return new

    def _load(self, rows: range, columns: range) -> Matrices:
        parts, stride, shape = self._parts, self._stride, (self.shape[0], len(rows), len(columns))
        offset, strides = rows.start + columns.start * stride, (stride * self.shape[2], 1, stride)
        place = Place(self._buffer, offset * parts, tuple(parts * step for step in strides), parts == 2)
        loads = [Expr.leaf("load", self._buffer.dtype, shape, place.moved(i, place.strides)) for i in range(parts)]
        return loads[0] if parts == 1 else Complex(*loads)

    def __getitem__(self, at: tuple[slice, slice]) -> Matrices:
        return self._load(range(self.shape[1])[at[0]], range(self.shape[2])[at[1]])

    def writable(self, rows: slice, columns: slice) -> Matrices:
        """A part that the caller must now write once, unless it is empty."""
        if 0 not in self[rows, columns].shape:
            self._buffer = Buffer(self._buffer.numel, self._buffer.dtype, over=self._buffer)
        return self[rows, columns]

    def __setitem__(self, at: tuple[slice, slice], value: Matrices) -> None:
        """Of the part itself, each element of `value` may read only its own."""
        self.writable(*at).assign(value)

    def factor(self, routine: str, columns: slice, found: "Workspace | None" = None, *numbers: int) -> None:
        """Runs a routine on the panel of these columns. `found` takes a number for each."""
        outputs = [self.writable(slice(columns.start, None), columns)]
        outputs += [found.writable(columns, ALL)] if found else []
        run(routine, (*outputs[0].shape, *numbers), [], outputs, *([] if self._is_padded else ["scalar"]))

    def subtract(self, rows: slice, columns: slice, a: Matrices, b: Matrices) -> None:
        if 0 not in a.shape + b.shape:
            self[rows, columns] = self[rows, columns] - product(a, b)


def product(a: Matrices, b: Matrices) -> Matrices:
    """For operands and a result that are stored by columns."""
    return pairs.matmul(b.transpose(), a.transpose()).transpose()


def blocks(count: int, rows: int = 1) -> Iterator[slice]:
    """Cuts columns into panels, of fewer if they have very many rows."""
    width = min(MOST_WIDTH, max(_PANEL_ELEMENTS // max(rows, 1) // PADDED_ROWS, 1) * PADDED_ROWS)
    return (slice(start, min(start + width, count)) for start in range(0, count, width))


def one(index: int) -> slice:
    return slice(index, index + 1)


def run(
    name: str, sizes: Sequence[int], inputs: Sequence[Matrices], outputs: Sequence[Matrices], *options: str
) -> None:
    """Runs one of the solvers' routines."""
    options += ("complex",) if isinstance(outputs[0], Complex) else ()
    if 0 not in outputs[0].shape:
        run_routine(name, sizes, [x.realize() for x in inputs], [x.realize() for x in outputs], *options)


def batched(x: Matrices, batch: Sequence[int] | None = None) -> Matrices:
    """With one dimension for the `batch` that it broadcasts to."""
    batch = x.shape[:-2] if batch is None else batch
    return x.expand((*batch, *x.shape[-2:])).reshape(math.prod(batch), *x.shape[-2:])


def stored(x: Matrices) -> Matrices:
    return x.realize() if isinstance(x, Expr) else Complex.of_pairs(x.realize())


def part(x: Matrices, rows: slice, columns: slice) -> Matrices:
    down, across = range(x.shape[1])[rows], range(x.shape[2])[columns]
    return x.narrow(1, down.start, len(down)).narrow(2, across.start, len(across))


def adjoint(x: Matrices) -> Matrices:
    return conj(x).transpose()


def diagonal(x: Matrices) -> Matrices:
    """As a column."""
    place = arange(min(x.shape[1:]), 1, 3)
    return x.take(arange(x.shape[0], 0, 3), place, place)


def below(x: Matrices) -> Expr:
    """How far below the diagonal each element is."""
    return arange(x.shape[1], 1, 3) - arange(x.shape[2], 2, 3)


def identity(x: Matrices, rows: int, columns: int) -> Matrices:
    """One for each matrix of `x`, and of its type."""
    return like(x, arange(rows, 1, 3).eq(arange(columns, 2, 3))).expand((x.shape[0], rows, columns))


def unit_lower(x: Matrices) -> Matrices:
    return choose(below(x) > 0, x, like(x, below(x).eq(0)))


def first_failure(failed: Expr, raises: bool) -> Expr:
    """LAPACK's `info` for a column of flags: the first that is set, counting from one, or zero."""
    count = failed.shape[1]
    first = where(failed, arange(count, 1, 3), count).min(1)
    info = where(first < count, first + 1, 0).to(torch.int32)
    if raises:
        info = info.realize()
        refuse(info)
    return info


def refuse(info: Expr) -> None:
    context.check(info.ne(0), "it found a matrix singular, or not positive definite")
