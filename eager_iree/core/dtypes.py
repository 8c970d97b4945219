"""The table of `elements` in terms of PyTorch's dtypes, and numbers in those types."""

import ctypes

import torch

from .elements import ELEMENTS
from .spec import Number

BY_NAME: dict[str, torch.dtype] = {name: getattr(torch, element.torch_name) for name, element in ELEMENTS.items()}
NAMES = {dtype: name for name, dtype in BY_NAME.items()}
_WIDER = {BY_NAME[name]: BY_NAME[element.wide] for name, element in ELEMENTS.items()}

FLOAT8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz, torch.float8_e8m0fnu)
# Kernels see these types as integers of the same width, which expressions decode.
CODED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}
CODED |= dict.fromkeys(FLOAT8, torch.uint8)
_WIDER |= {torch.uint16: torch.int32, torch.uint32: torch.int64} | dict.fromkeys(FLOAT8, torch.float32)


def stored(dtype: torch.dtype) -> torch.dtype:
    """The type of `elements` that holds its bits."""
    return CODED.get(dtype, dtype)


def widened(dtype: torch.dtype) -> torch.dtype:
    """The type that arithmetic on `dtype` runs in."""
    return _WIDER.get(dtype, dtype)


def convert(value: Number, dtype: torch.dtype) -> Number:
    """A Python number as a C cast to one of the widened types or bool would leave it."""
    if dtype is torch.float32:
        return ctypes.c_float(value).value
    if dtype is torch.float64:
        return float(value)
    if dtype is torch.bool:
        return bool(value)
    if value - value != 0:  # Infinities and NaN: x86 gives the lowest integer.
        return torch.iinfo(dtype).min
    return (ctypes.c_int32 if dtype is torch.int32 else ctypes.c_int64)(int(value)).value


def lowest(dtype: torch.dtype) -> Number:
    if dtype.is_floating_point:
        return float("-inf")
    return False if dtype is torch.bool else torch.iinfo(dtype).min


def highest(dtype: torch.dtype) -> Number:
    if dtype.is_floating_point:
        return float("inf")
    return True if dtype is torch.bool else torch.iinfo(dtype).max
