"""The exponential of a matrix: Taylor's series of the matrix halved some times, which is then squared as often."""

import functools
import math

import torch
from torch import Tensor

from ...core import dtypes
from ...graph.expr import Expr, where
from ...graph.pairs import Complex, choose, matmul
from .. import elementary
from ..complex import functions
from ..floats import is_finite
from ..registry import aten, composite, natively, rule
from .workspace import Matrices, batched, identity, stored

# With p powers of the matrix at hand, p - 1 more products sum the series up to degree p².
_MOST_POWERS = 4


def _reach(powers: int, dtype: torch.dtype) -> float:
    """The norm up to which the first term that is left out is well below a rounding of the matrix."""
    degree = powers * powers
    return (torch.finfo(dtypes.widened(dtype.to_real())).eps / 8 * math.factorial(degree + 1)) ** (1 / degree)


def _norms(a: Matrices) -> Expr:
    return (functions.size(a) if isinstance(a, Complex) else a.abs()).sum(1).max(2)


def _largest_norm(x: Matrices) -> Expr:
    norms = _norms(batched(x).widen())
    return where(is_finite(norms), norms, 0).max()


def _series(x: Matrices, count: int, squarings: int) -> Matrices:
    """Paterson and Stockmeyer's scheme, with `count` powers. Each matrix takes only the squarings that it needs."""
    a = batched(x).widen()
    norms = _norms(a).realize()
    halvings = elementary.log2(norms / _reach(count, norms.dtype)).ceil().clamp(0, squarings)
    halvings = where(is_finite(norms), halvings, math.nan).realize()
    powers = [identity(a, *a.shape[1:]), stored(a * elementary.exp2(-halvings))]
    while len(powers) <= count:
        powers.append(stored(matmul(powers[-1], powers[1])))
    total = powers[count] * (1 / math.factorial(count * count))
    for block in reversed(range(count)):
        for degree in reversed(range(count)):
            total = total + powers[degree] * (1 / math.factorial(block * count + degree))
        total = matmul(stored(total), powers[count]) if block else total
    for done in range(squarings):
        total = stored(total)
        total = choose(halvings > done, matmul(total, total), total)
    return total


@functools.cache
def define_series() -> torch.library.Library:
    """Defines the ops on either side of the one number that the host must read. Importing must register nothing."""
    library = torch.library.Library("eager_iree", "FRAGMENT")
    library.define("largest_norm(Tensor self) -> Tensor")
    library.define("exp_series(Tensor self, int powers, int squarings) -> Tensor")
    library.impl("largest_norm", _largest_norm_on_host, "CPU")
    library.impl("exp_series", lambda x, *_: torch.linalg.matrix_exp(x), "CPU")
    rule(torch.ops.eager_iree.largest_norm.default, any_size=True, takes_complex=True)(_largest_norm)
    rule(torch.ops.eager_iree.exp_series.default, any_size=True, takes_complex=True)(_series)
    return library


def _largest_norm_on_host(x: Tensor) -> Tensor:
    return x.abs().sum(-2, dtype=dtypes.widened(x.dtype.to_real())).amax(-1).nan_to_num(0, 0).max()


@composite(aten.linalg_matrix_exp, any_size=True, takes_complex=True)
def matrix_exp(x: Tensor) -> Tensor:
    if x.shape[-1] <= 1 or not x.numel():
        return x.exp()
    with natively(x):
        norm = float(torch.ops.eager_iree.largest_norm.default(x))
        count = next((count for count in range(2, _MOST_POWERS) if norm <= _reach(count, x.dtype)), _MOST_POWERS)
        squarings = math.ceil(math.log2(max(norm / _reach(count, x.dtype), 1)))
        return torch.ops.eager_iree.exp_series.default(x, count, squarings)
