"""IREE's hardware abstraction layer, and what the CPU and the GPUs have in common over it."""

import abc
import contextlib
import ctypes
import functools
import platform
import struct
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import iree.runtime as rt
import numpy as np
import torch

from ..compat import iree_runtime
from ..core.device import Launcher
from ..core.elements import ELEMENTS
from ..core.spec import Grid, Number, Spec
from ..core.target import Target
from .array import BlockArray
from .memory import Block, Pool, fitting
from .stack import on_large_stack

# A launch's dispatches, given the number of CPU threads.
Grids = Callable[[int], list[Grid]]
T = TypeVar("T")


def keep_forever(handle: T) -> T:
    """A buffer that outlives its device crashes when it is freed, and exit frees them in any order."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(handle))
    iree_runtime.disable_leak_checker()
    return handle


_INSTANCE = keep_forever(rt.VmInstance())
NO_RESULTS = keep_forever(rt.VmVariantList(0))


@functools.lru_cache(maxsize=4096)
def scalar_packer(spec: Spec) -> struct.Struct:
    return struct.Struct(f"<{spec.geometry_length}q{''.join(ELEMENTS[dtype].word for dtype in spec.value_dtypes)}")


def packed_words(spec: Spec, words: Sequence[Number], target: Target) -> bytes:
    """A launch's scalars and its schedule's words, as its kernel reads them. The CPU's end in a 0."""
    count = spec.geometry_length + len(spec.value_dtypes)
    rest = words[count:] if target.is_gpu else (*words[count:], 0)
    return scalar_packer(spec).pack(*words[:count]) + struct.pack(f"<{len(rest)}q", *rest)


def call_arguments(commands: Any, blocks: Sequence[Block], *numbers: int) -> rt.VmVariantList:
    """The arguments of a module's function that records into `commands`."""
    arguments = rt.VmVariantList(1 + len(blocks) + len(numbers))
    arguments.push_ref(commands)
    for block in blocks:
        arguments.push_ref(block.ref)
    for number in numbers:
        arguments.push_int(number)
    return arguments


class HalDevice:
    """One HAL device, and the modules that are loaded on it."""

    def __init__(self, driver: rt.HalDriver, create: Callable[[rt.HalDriver], rt.HalDevice]) -> None:
        self.hal = keep_forever(create(keep_forever(driver)))
        self._hal_module = keep_forever(rt.create_hal_module(_INSTANCE, self.hal))
        self._loaded: dict[bytes, tuple[rt.VmContext, rt.VmModule]] = {}

    @classmethod
    def on_host(cls, driver: str) -> "HalDevice":
        """A new device of one of IREE's CPU drivers, set up by the runtime flags as they are now."""
        # `local-task` lays out its topology in 100 KiB of stack.
        return on_large_stack(lambda: cls(iree_runtime.create_hal_driver(driver), rt.HalDriver.create_default_device))

    def load(self, module: bytes) -> tuple[rt.VmContext, rt.VmModule]:
        vm_module = rt.VmModule.copy_buffer(_INSTANCE, module)
        return rt.VmContext(_INSTANCE, [self._hal_module, vm_module]), vm_module

    def function(self, module: bytes, name: str) -> tuple[rt.VmContext, rt.VmFunction]:
        """A function of a module of kernels, which stays loaded."""
        if module not in self._loaded:
            self._loaded.setdefault(module, keep_forever(self.load(module)))
        context, vm_module = self._loaded[module]
        return context, vm_module.lookup_function(name)


class Driver(abc.ABC):
    """One of IREE's devices: its memory, its transfers and its launches."""

    name: str
    description = platform.machine()
    target: Target
    hal_device: HalDevice
    reachable_bytes: int | None = None

    def __init__(self) -> None:
        self.pool = Pool(self._create_or_trim)

    @property
    def hal(self) -> rt.HalDevice:
        return self.hal_device.hal

    def _create_or_trim(self, nbytes: int) -> Block:
        try:
            return self.create_block(nbytes)
        except MemoryError:
            self.release_idle_memory()
        try:
            return self.create_block_again(nbytes)
        except MemoryError:
            raise self.out_of_memory(nbytes) from None

    def create_block_again(self, nbytes: int) -> Block:
        """The last try, once idle memory has been released."""
        return self.create_block(nbytes)

    def release_idle_memory(self) -> None:
        self.pool.trim()

    def out_of_memory(self, nbytes: int) -> torch.OutOfMemoryError:
        return torch.OutOfMemoryError(f"IREE device {self.name!r} cannot allocate {nbytes:,} bytes")

    def pool_bytes(self) -> tuple[int, int]:
        """How much memory is in use, and how much is idle."""
        return self.pool.used, self.pool.idle

    def allocator(self, count: int, dtype: torch.dtype) -> Callable[[], BlockArray]:
        pool, sizes = self.pool, fitting(count * dtype.itemsize)

        def allocate() -> BlockArray:
            array = BlockArray(self, pool.take(sizes), (count,), dtype)
            pool.lease(array.block, array)
            return array

        return allocate

    def array_of(self, data: np.ndarray, size: tuple[int, ...], dtype: torch.dtype) -> BlockArray:
        """A new array with a copy of these bytes."""
        array = self.allocator(len(data) // dtype.itemsize, dtype)()
        array.size = size
        if len(data):
            self.upload(array, data)
        return array

    def try_loading(self, module: bytes) -> None:
        """Raises what IREE's runtime has against a module."""
        with self.activate():
            self.hal_device.load(module)

    def owns(self, array: object) -> bool:
        return getattr(array, "owner", None) is self

    def adopt(self, array: rt.DeviceArray) -> BlockArray:
        """One of this device's arrays as it is, and a copy of any other."""
        if self.owns(array):
            return array
        host = np.asarray(array.to_host(), order="C")
        return self.array_of(host.reshape(-1).view(np.uint8), host.shape, getattr(torch, host.dtype.name))

    @abc.abstractmethod
    def create_block(self, nbytes: int) -> Block:
        """Raises MemoryError if it cannot."""

    @abc.abstractmethod
    def upload(self, target: BlockArray, data: np.ndarray) -> None:
        """Fills a new array with bytes from the host."""

    @abc.abstractmethod
    def download(self, source: BlockArray, data: np.ndarray) -> None:
        """Copies bytes to the host, after all launches so far."""

    @abc.abstractmethod
    def copy(self, target: BlockArray, source: BlockArray) -> None:
        """Copies `source` over the start of `target`."""

    @abc.abstractmethod
    def launcher(self, module: bytes, symbol: str, spec: Spec, grids: Grids) -> Launcher: ...

    def activate(self) -> contextlib.AbstractContextManager:
        """Calls that load, allocate or submit through `hal_device` must be made inside this."""
        return contextlib.nullcontext()

    def borrow(self, data: np.ndarray, dtype: torch.dtype) -> BlockArray | None:
        """An array over host memory, if kernels can read that."""
        return None

    def synchronize(self) -> None:  # noqa: B027
        """Waits for all launches so far."""

    def raise_late_error(self) -> None:  # noqa: B027
        """Raises, once, what a guard that nobody waited for has found so far."""

    def discard(self, handle: object) -> None:  # noqa: B027
        """Takes one of IREE's objects from a finalizer, if it cannot be freed just anywhere."""
