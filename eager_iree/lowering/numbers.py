"""What a plan may depend on in a number that each call passes anew."""

import bisect
import math

import torch

from ..core.spec import Number

_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.uint16, torch.int32, torch.uint32, torch.int64, torch.uint64)
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
# PyTorch takes a negative number for an unsigned type if its magnitude fits.
_LIMITS = {0, 1, *(abs(limit) for dtype in _INTEGERS for limit in (torch.iinfo(dtype).min, torch.iinfo(dtype).max))}
_LIMITS |= {torch.finfo(dtype).max for dtype in _FLOATS}  # type: ignore[misc]

# The numbers that PyTorch's checks compare an argument with, in order.
BOUNDARIES: list[Number] = sorted({sign * limit for limit in (*_LIMITS, math.inf) for sign in (1, -1)})


def number_class(value: Number) -> tuple[type, int]:
    """Its type, and the boundary that it is or the two that it lies between. NaN and -0.0 have their own."""
    if value != value:
        return float, -1
    if value == 0 and math.copysign(1, value) < 0:
        return float, -2
    return type(value), bisect.bisect_left(BOUNDARIES, value) + bisect.bisect_right(BOUNDARIES, value)
