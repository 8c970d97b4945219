"""The element types that kernels handle, and the types that they compute in."""

import ctypes

import torch

from .spec import Number

NAMES = {
    torch.bool: "i1",
    torch.uint8: "ui8",
    torch.int8: "si8",
    torch.int16: "si16",
    torch.int32: "si32",
    torch.int64: "si64",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "f32",
    torch.float64: "f64",
}
BY_NAME = {name: dtype for dtype, name in NAMES.items()}

_WIDER = dict.fromkeys((torch.bool, torch.uint8, torch.int8, torch.int16), torch.int32)
_WIDER |= dict.fromkeys((torch.float16, torch.bfloat16), torch.float32)


def widened(dtype: torch.dtype) -> torch.dtype:
    """The type that arithmetic on `dtype` runs in.

    Half precision must accumulate in float32, and torch-mlir treats uint8 as signed in many ops.
    """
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
