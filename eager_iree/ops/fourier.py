"""Fourier transforms of any length in O(n log n), as sequences of the steps in `core.fourier`.

A length with small factors is cut into passes of Stockham's algorithm. Any other becomes a convolution of such a
length, by Bluestein's. A real row of even length is transformed as half as many complex numbers.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..core import strides as st
from ..core.fourier import PIECE_LANES, Mode, Step
from ..graph.expr import Expr
from ..graph.pairs import Complex
from .context import has_routines, result, result_layout
from .fourier_steps import MOST_PRIME, batch_groups, each_element, most_points, transform, transform_rows
from .registry import Unsupported, aten, rule

# Squares of places must be exact in float64, and their quarter turns fit in int32.
_MOST_ROUGH = 1 << 26
# Fewer rows than fill a vector are cut into two passes from this length on, whose lanes run within a row.
_LONG = 256


class _Way(NamedTuple):
    """Whether a transform is the inverse one, and what it multiplies its results by."""

    inverse: bool = False
    scale: float = 1.0

    def step(self, mode: Mode, first: bool = True, last: bool = True, **settings: int) -> Step:
        """A step that is the `first` of the transform, the `last`, both or neither."""
        scales = (self.scale, -self.scale if self.inverse else self.scale) if last else (1.0, 1.0)
        return Step(mode, self.inverse and first, scales, **settings)


def _small_factors(length: int) -> list[int] | None:
    """Its prime factors from the greatest down, if they are all small."""
    factors = []
    for prime in range(MOST_PRIME, 1, -1):
        while length % prime == 0 and all(prime % below for below in range(2, prime)):
            factors.append(prime)
            length //= prime
    return factors if length == 1 else None


def _passes(length: int, rows: int) -> list[int] | None:
    """The points of each pass: as few passes as there can be, and about equal."""
    factors, most = _small_factors(length), most_points()
    if factors is None:
        return None
    count = 2 if rows < PIECE_LANES // 4 and length >= _LONG else 1
    while True:
        passes = [1] * count
        for factor in factors:
            passes[passes.index(min(passes))] *= factor
        if all(points <= most or points in factors for points in passes):
            return [points for points in passes if points > 1] or [1]
        count += 1


def _smooth_length(least: int) -> int:
    return min(odd << ((least - 1) // odd).bit_length() for odd in (1, 3, 5, 9, 15))


def _blank(shape: Sequence[int], like: Expr, parts: int = 2, order: Sequence[int] | None = None) -> Expr:
    strides = [parts * stride for stride in st.dense(shape, order)]
    whole = Expr.blank((*shape, parts), like.dtype, (*strides, 1))
    return Expr.leaf("load", like.dtype, whole.shape, whole.attr._replace(pairs=parts == 2))


def _complex_rows(x: Expr, way: _Way, parts: int = 2) -> Expr:
    """Transforms (row, point, part). With one part, the result has only its real one."""
    rows, length = x.shape[:2]
    passes, done = _passes(length, rows), 1
    if passes is None:
        return _by_convolution(x, way, parts)
    for number, points in enumerate(passes):
        left, is_last = length // done // points, number == len(passes) - 1
        out = _blank((rows, length), x, parts if is_last else 2)
        source = x.unflatten(1, points, left, done).permute(0, 2, 3, 1, 4)
        target = out.unflatten(1, left, points, done).permute(0, 1, 3, 2, 4)
        if done == 1:
            source, target = source.transpose(1, 2), target.transpose(1, 2)
        places = {"period": points * left, "per_line": int(done > 1), "per_lane": int(done == 1)}
        step = way.step(Mode.PLAIN if is_last else Mode.TWIDDLED, number == 0, is_last, **places)
        transform_rows(step, x, out, 1) if len(passes) == 1 else transform(step, source, target)
        x, done = out, done * points
    return x


def _by_convolution(x: Expr, way: _Way, parts: int) -> Expr:
    rows, length = x.shape[:2]
    if length > _MOST_ROUGH:
        raise Unsupported(f"a length with a prime factor above {MOST_PRIME} may be at most {_MOST_ROUGH:,}")
    span = _smooth_length(2 * length - 1)
    chirp: dict[str, Any] = {"period": 2 * length, "span": span}
    padded, taps, product = (_blank((count, span), x) for count in (rows, 1, rows))
    out, anything = _blank((rows, length), x, parts), x.narrow(0, 0, 1).narrow(1, 0, 1)
    each_element(way.step(Mode.CHIRPED, last=False, **chirp), x, padded.narrow(1, 0, length))
    each_element(Step(Mode.ZERO), anything, padded.narrow(1, length, span - length))
    each_element(_Way(inverse=True).step(Mode.CHIRP, **chirp), anything, taps)
    each_element(Step(Mode.PRODUCT), _complex_rows(padded, _Way()), product, _complex_rows(taps, _Way()))
    convolved = _complex_rows(product, _Way(True, 1 / span)).narrow(1, 0, length)
    each_element(way.step(Mode.CHIRPED, first=False, **chirp), convolved, out)
    return out


def _in_pairs(x: Expr, dim: int) -> Expr:
    """Real rows as half as many complex numbers."""
    return x.squeeze(-1).unflatten(dim, x.shape[dim] // 2, 2).movedim(dim + 1, -1)


def _real_rows(x: Expr, way: _Way) -> Expr:
    rows, length = x.shape[:2]
    half = length // 2
    out = _blank((rows, half + 1), x)
    if length % 2:
        each_element(way.step(Mode.COPY), _complex_rows(x, _Way()).narrow(1, 0, half + 1), out)
        return out
    z = _complex_rows(_in_pairs(x, 1), _Way())
    inner, ends = z.narrow(1, 1, half - 1), out.narrow(1, 0, 2, half)
    each_element(way.step(Mode.UNFOLD, period=length, origin=1), inner, out.narrow(1, 1, half - 1), inner.flip(1))
    each_element(way.step(Mode.UNFOLD, period=length, per_lane=half), z.narrow(1, 0, 1), ends)
    return out


def _hermitian_rows(x: Expr, way: _Way, length: int) -> Expr:
    """The imaginary parts of the points that are their own mirror images are ignored."""
    rows, half, real = x.shape[0], length // 2, x.narrow(2, 0, 1)
    if length % 2:
        whole = _blank((rows, length), x)
        each_element(Step(Mode.COPY), real.narrow(1, 0, 1), whole.narrow(1, 0, 1))
        each_element(Step(Mode.COPY), x.narrow(1, 1, half), whole.narrow(1, 1, half))
        each_element(Step(Mode.COPY, conjugates=True), x.narrow(1, half, half, -1), whole.narrow(1, half + 1, half))
        return _complex_rows(whole, way, parts=1)
    z, inner = _blank((rows, half), x), x.narrow(1, 1, half - 1)
    fold = way._replace(scale=1.0).step(Mode.FOLD, period=length)
    each_element(fold._replace(origin=1), inner, z.narrow(1, 1, half - 1), inner.flip(1))
    each_element(fold, real.narrow(1, 0, 1), z.narrow(1, 0, 1), real.narrow(1, half, 1))
    return _complex_rows(z, way).reshape(rows, length, 1)


def _along(x: Expr, dim: int, way: _Way, length: int, parts: int, order: Sequence[int]) -> Expr:
    """A transform of `length` points along `dim`, with a result of so many `parts`, in `order` if it can be."""
    is_real = x.shape[-1] == 1 or parts == 1
    shape = [*x.shape[:-1]]
    shape[dim] = length // 2 + 1 if x.shape[-1] == 1 else length
    points, rows = length // 2 if is_real else length, math.prod(shape) // shape[dim]
    if has_routines() and not (is_real and length % 2) and _passes(points, rows) == [points]:
        mode = Mode.UNFOLDED if x.shape[-1] == 1 else Mode.FOLDED if parts == 1 else Mode.PLAIN
        out = _blank(shape, x, parts, order)
        source, target = (_in_pairs(side, dim) if side.shape[-1] == 1 else side for side in (x, out))
        if len(batch_groups(source, target, dim)) <= 3:
            transform_rows(way.step(mode), source, target, dim)
            return out
    others = [d for d in order if d != dim]
    flat = x.permute(*others, dim, x.ndim - 1).reshape(rows, x.shape[dim], x.shape[-1]).realize()
    if parts == 1:
        found = _hermitian_rows(flat, way, length)
    else:
        found = _real_rows(flat, way) if is_real else _complex_rows(flat, way)
    found = found.reshape(*(shape[d] for d in others), shape[dim], parts)
    return found.permute(*map([*others, dim].index, range(len(shape))), len(shape))


def _scale(lengths: Sequence[int], normalization: int) -> float:
    return float(math.prod(lengths) ** (-normalization / 2))


def _each_dimension(x: Expr, dims: Sequence[int], way: _Way) -> Expr:
    for number, dim in enumerate(reversed(dims)):
        x = _along(x, dim, way._replace(scale=1.0) if number else way, x.shape[dim], 2, st.order_of(result_layout()))
    return x


def _resized(dim: int, size: int, x: Any) -> list[int]:
    return [size if d == dim else old for d, old in enumerate(x.shape)]


@rule(aten._fft_c2c, any_size=True, takes_complex=True)
def complex_to_complex(x: Complex, dims: Sequence[int], normalization: int, forward: bool) -> Complex:
    way = _Way(not forward, _scale([x.shape[dim] for dim in dims], normalization))
    return Complex.of_pairs(_each_dimension(x.realize(), dims, way))


def _real_shape(x: Any, dims: Sequence[int], normalization: int, onesided: bool) -> list[int]:
    return _resized(dims[-1], x.shape[dims[-1]] // 2 + 1, x) if onesided else list(x.shape)


@rule(aten._fft_r2c, any_size=True, shape=_real_shape, takes_complex=True)
def real_to_complex(x: Expr, dims: Sequence[int], normalization: int, onesided: bool) -> Complex:
    if not onesided:
        return complex_to_complex(Complex.of(x, x.dtype), dims, normalization, True)
    way, order = _Way(scale=_scale([x.shape[dim] for dim in dims], normalization)), st.order_of(result_layout())
    half = _along(x.realize().unsqueeze(-1), dims[-1], way, x.shape[dims[-1]], 2, order)
    return Complex.of_pairs(_each_dimension(half, dims[:-1], _Way()))


@rule(aten._fft_c2r, shape=lambda x, dims, _, length: _resized(dims[-1], length, x), takes_complex=True)
def complex_to_real(x: Complex, dims: Sequence[int], normalization: int, length: int) -> Expr:
    way = _Way(True, _scale([result().shape[dim] for dim in dims], normalization))
    half = _each_dimension(x.realize().narrow(dims[-1], 0, length // 2 + 1), dims[:-1], _Way(inverse=True))
    return _along(half, dims[-1], way, length, 1, st.order_of(result_layout())).squeeze(-1)
