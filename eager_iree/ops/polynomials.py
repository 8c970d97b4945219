"""Orthogonal polynomials. Their recurrences run as far as the highest degree, which is read from the device."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .registry import Unsupported, aten, composite, natively

_MAX_DEGREE = 1024

# From x and k, the (a, b, c) for which the polynomial of degree k + 1 is (a·P[k] - b·P[k - 1]) / c.
Recurrence = Callable[[Tensor, int], tuple[Tensor, int, int]]


def _chebyshev(x: Tensor, k: int) -> tuple[Tensor, int, int]:
    return x + x, 1, 1


# The polynomial of degree one, and the recurrence.
_FAMILIES: dict[str, tuple[Callable[[Tensor], Tensor], Recurrence]] = {
    "chebyshev_polynomial_t": (lambda x: x, _chebyshev),
    "chebyshev_polynomial_u": (lambda x: x + x, _chebyshev),
    "chebyshev_polynomial_v": (lambda x: x + x - 1, _chebyshev),
    "chebyshev_polynomial_w": (lambda x: x + x + 1, _chebyshev),
    "hermite_polynomial_h": (lambda x: x + x, lambda x, k: (x + x, 2 * k, 1)),
    "hermite_polynomial_he": (lambda x: x, lambda x, k: (x, k, 1)),
    "laguerre_polynomial_l": (lambda x: 1 - x, lambda x, k: ((1 - x) + 2 * k, k, k + 1)),
    "legendre_polynomial_p": (lambda x: x, lambda x, k: (x * (2 * k + 1), k, k + 1)),
}


def _evaluate(name: str, shifted: bool, x: Any, n: Any) -> Tensor:
    dtype = torch.result_type(x, n)
    dtype = dtype if dtype.is_floating_point else torch.get_default_dtype()
    x, n = (v.to(dtype) if isinstance(v, Tensor) else torch.full((), v, dtype=dtype) for v in (x, n))
    x = x + x - 1 if shifted else x
    with natively(x, n):
        return _recur(name, x, n)


def _recur(name: str, x: Tensor, n: Tensor) -> Tensor:
    dtype = x.dtype
    # PyTorch converts the degree to int64, where those that do not fit become negative.
    n = n.trunc().masked_fill(~(n.abs() < 2.0**63), -1)
    limit = (128 if dtype is torch.float32 else 512) if name.startswith("hermite") else math.inf
    highest = int(min(n.max().item(), limit)) if n.numel() else 0
    if highest > _MAX_DEGREE:
        raise Unsupported(f"a degree is above {_MAX_DEGREE}")
    first, recurrence = _FAMILIES[name]
    p, q = torch.ones_like(x), first(x)
    value = torch.where(n > 0, q, (n == 0).to(dtype))
    for k in range(1, highest):
        a, b, c = recurrence(x, k)
        # One fused multiply-add, as in PyTorch: near a root, other roundings differ in the fifth digit.
        p, q = q, torch.addcmul(p * -b, a, q) / c
        value = torch.where(n > k, q, value)
    return value.masked_fill(n > limit, math.nan)


for _name in _FAMILIES:
    composite(getattr(aten, f"special_{_name}"), any_size=True)(functools.partial(_evaluate, _name, False))
    if _name.startswith("chebyshev"):
        composite(getattr(aten, f"special_shifted_{_name}"), any_size=True)(functools.partial(_evaluate, _name, True))
