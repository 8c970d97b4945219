"""What a plan may depend on in a number that each call passes anew."""

import bisect
import math

import torch

from ..core.spec import Number

_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.uint16, torch.int32, torch.uint32, torch.int64, torch.uint64)
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
# PyTorch takes a negative number for an unsigned type if its magnitude fits.
_WHOLE = {0, *(abs(limit) for dtype in _INTEGERS for limit in (torch.iinfo(dtype).min, torch.iinfo(dtype).max))}
# Some ops drop a number's fraction before they check it, and so take anything short of the next integer.
_WHOLE |= {limit + 1 for limit in _WHOLE}
_LIMITS = {*_WHOLE, *(torch.finfo(dtype).max for dtype in _FLOATS), math.inf}
# Negating an integer that only uint64 holds wraps it around.
_WRAPPED = {(1 << 64) - int(limit) for limit in _LIMITS if limit <= 1 << 63}

# The numbers that PyTorch's checks compare an argument with, in order. A rule whose check is of another kind, such
# as of a reciprocal, must not be `dynamic`.
BOUNDARIES: list[Number] = sorted({sign * limit for limit in _LIMITS for sign in (1, -1)} | _WRAPPED)


def number_class(value: Number) -> tuple[type, int]:
    """Its type, and the boundary that it is or the two that it lies between. NaN and -0.0 have their own."""
    if value != value:
        return float, -1
    if value == 0 and math.copysign(1, value) < 0:
        return float, -2
    return type(value), bisect.bisect_left(BOUNDARIES, value) + bisect.bisect_right(BOUNDARIES, value)
