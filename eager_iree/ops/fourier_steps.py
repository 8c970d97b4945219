"""Runs one step of a Fourier transform: by the CPU's routine, or else as expressions.

Operands are loads whose last dimension has a number's two parts, or one if it is real.
"""

import functools
import math
import struct

import torch

from ..core import strides as st
from ..core.fourier import MOST_POINTS, PIECE_LANES, Mode, Step
from ..graph.expr import Expr, arange, const, where
from ..graph.pairs import Complex
from ..graph.routines import run_routine
from .angles import turned
from .context import has_routines
from .indexing import unravel

# Expressions sum over all of a step's points for each result. A prime is a step of its own, up to `MOST_PRIME`.
_SUMMED_POINTS = 6
MOST_PRIME = 61
# An elementwise piece takes this many rows, which share its roots.
_ROWS = 16


def most_points() -> int:
    return MOST_POINTS if has_routines() else _SUMMED_POINTS


def _viewed(x: Expr, groups: list[list[int]]) -> Expr:
    """A load with one dimension for each group of its dimensions, and its last."""
    shape = [math.prod(x.shape[dim] for dim in group) for group in groups]
    strides = [x.attr.strides[group[-1]] if group else 0 for group in groups]
    return Expr.leaf("load", x.dtype, (*shape, x.shape[-1]), x.attr.moved(0, (*strides, x.attr.strides[-1])))


def batch_groups(x: Expr, out: Expr, dim: int) -> list[list[int]]:
    """The dimensions besides `dim` and the parts, from slowest to fastest, merged where both operands allow."""
    dims = [d for d in st.order_of(x.attr.strides[:-1]) if d != dim and x.shape[d] > 1]
    return st.collapse(dims, x.shape, [x.attr.strides, out.attr.strides])


def transform_rows(step: Step, x: Expr, out: Expr, dim: int) -> None:
    """For operands of any rank, with at most three `batch_groups`."""
    groups = batch_groups(x, out, dim)
    sizes = [math.prod(x.shape[d] for d in group) for group in groups]
    if groups and sizes[-1] < PIECE_LANES // 2:
        groups.append(groups.pop(sizes.index(max(sizes))))
    groups = [[] for _ in range(3 - len(groups))] + groups + [[dim]]
    transform(step, _viewed(x, groups), _viewed(out, groups))


def transform(step: Step, x: Expr, out: Expr) -> None:
    """Where a step is in expressions, `out` must be all of its buffer."""
    if has_routines():
        _run(step, x, x, out, min(x.shape[3], out.shape[3]))
        return
    count, order = x.shape[3], st.order_of(out.attr.strides[:4])
    # With every index computed from a flat one, all shapes have the same kernel.
    at = dict(zip(order, unravel(arange(math.prod(out.shape[:4]), 0, 2), tuple(out.shape[d] for d in order))))
    point, period = arange(count), step.period if step.mode is Mode.TWIDDLED else count
    place = (at[1] * step.per_line + at[2] * step.per_lane) * int(step.mode is Mode.TWIDDLED)
    turn = _root(at[3] * (point * (period // count) + place), period, x.dtype)
    total = (_read(step, x, at[0], at[1], at[2], point) * turn).sum(1).squeeze(1)
    flat = Expr.leaf("load", x.dtype, (*total.shape, out.shape[-1]), out.attr.moved(0, (out.shape[-1], 1)))
    _write(step, flat, total)


def each_element(step: Step, x: Expr, out: Expr, other: Expr | None = None) -> None:
    """For operands of (row, lane, part). The others broadcast to `out`."""
    rows, width = out.shape[:2]
    if not width:
        return
    x, other = (given.expand((rows, width, given.shape[2])) for given in (x, x if other is None else other))
    if not has_routines():
        _write(step, out, _elements(step, x, other))
        return
    count = max(n for n in range(1, _ROWS + 1) if rows % n == 0)
    x, other, out = (a.unflatten(0, rows // count, 1, count).transpose(2, 3) for a in (x, other, out))
    _run(step, x, other, out, count)


def _run(step: Step, x: Expr, other: Expr, out: Expr, points: int) -> None:
    planes, lines, width = out.shape[:3]
    doubles = struct.unpack("3q", struct.pack("3d", -1 if step.conjugates else 1, *step.scales))
    sizes = (planes * lines * -(-width // PIECE_LANES), points, lines, width, int(step.mode))
    parts = (x.shape[-1], other.shape[-1], out.shape[-1])
    settings = (step.period, step.span, step.origin, step.per_line, step.per_lane)
    run_routine("fourier", (*sizes, *parts, *settings, *doubles), [x, other], [out])


def _root(turns: Expr, period: int, dtype: torch.dtype) -> Complex:
    """exp(-2πi·turns/period). Quarter turns are taken off exactly."""
    quarters = (turns * 4 + period // 2) // period
    angle = (turns * 4 - quarters * period).to(dtype) * (math.pi / 2 / period)
    sine, cosine = turned((quarters & const(3, torch.int64)).to(torch.int32), angle)
    return Complex(cosine, -sine)


def _read(step: Step, x: Expr, *at: Expr) -> Complex:
    """Each index is computed, so that no stride changes the kernel."""
    at = tuple(index.maximum(0) for index in at)
    last = x.shape[-1] - 1
    imag = where(arange(1).squeeze(0) + last > 0, x.take(*at, last), 0)
    return Complex(x.take(*at, 0), imag * (-1.0 if step.conjugates else 1.0))


def _write(step: Step, out: Expr, value: Complex) -> None:
    real, imag = value.real * step.scales[0], value.imag * step.scales[1]
    if out.shape[-1] == 1:
        out.part(0).assign(real)
    else:
        out.assign(Expr.paired(real, imag))


def _elements(step: Step, x: Expr, other: Expr) -> Complex:
    rows, lanes = arange(x.shape[0], 0, 2), arange(x.shape[1])
    place, (a, b) = lanes * step.per_lane + step.origin, (_read(step, given, rows, lanes) for given in (x, other))
    root = functools.partial(_root, period=step.period, dtype=x.dtype)
    if step.mode in (Mode.CHIRP, Mode.CHIRPED):
        near = place.minimum(step.span - place)
        return root(near * near) if step.mode is Mode.CHIRP else a * root(near * near)
    if step.mode in (Mode.UNFOLD, Mode.FOLD):
        return (a + b.conj() + ((a - b.conj()) * root(place)).over_i()) * (1.0 if step.mode is Mode.FOLD else 0.5)
    return {Mode.COPY: a, Mode.ZERO: Complex.of(0, x.dtype), Mode.PRODUCT: a * b}[step.mode]
