"""The calls into CUDA's driver that IREE's Python bindings do not make."""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Iterator

from ...core.target import Gpu
from ...errors import DeviceUnavailableError
from .library_alias import alias

# The driver translates PTX for any later GPU, and kernels use nothing newer than these.
ARCHITECTURES = ("sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_89", "sm_90")
# Members of CUdevice_attribute.
_SHARED_BYTES, _WARP_SIZE, _MAJOR, _MINOR = 8, 10, 75, 76


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


@functools.cache
def expose_driver() -> None:
    """IREE looks only for ``libcuda.so``, a link for developers that containers and some distributions lack."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # IREE then reports that there is no driver.
            _driver()
            alias("libcuda.so", "libcuda.so.1")


def _call(name: str, *arguments: object) -> None:
    if status := getattr(_driver(), name)(*arguments):
        raise DeviceUnavailableError(f"CUDA's {name} failed with status {status}")


def _device(ordinal: int) -> ctypes.c_int:
    device = ctypes.c_int()
    _call("cuInit", 0)
    _call("cuDeviceGet", ctypes.byref(device), ordinal)
    return device


def architecture_for(major: int, minor: int) -> str:
    known = [name for name in ARCHITECTURES if int(name[3:]) <= 10 * major + minor]
    if not known:
        raise DeviceUnavailableError(f"the GPU's compute capability is {major}.{minor}, and IREE needs 6.0 or later")
    return known[-1]


def describe(ordinal: int) -> Gpu:
    def attribute(which: int) -> int:
        value = ctypes.c_int()
        _call("cuDeviceGetAttribute", ctypes.byref(value), which, _device(ordinal))
        return value.value

    arch = architecture_for(attribute(_MAJOR), attribute(_MINOR))
    return Gpu(arch, subgroup_size=attribute(_WARP_SIZE), shared_bytes=attribute(_SHARED_BYTES))


@functools.cache
def _primary_context(ordinal: int) -> ctypes.c_void_p:
    context = ctypes.c_void_p()
    _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), _device(ordinal))
    return context


@contextlib.contextmanager
def current(ordinal: int) -> Iterator[None]:
    """IREE allocates in whichever context is current, which a new thread lacks and a second GPU changes.
    Restoring the old one leaves PyTorch's own current device alone."""
    _call("cuCtxPushCurrent_v2", _primary_context(ordinal))
    try:
        yield
    finally:
        _call("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))
