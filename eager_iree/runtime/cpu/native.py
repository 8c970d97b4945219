"""The CPU with the native core: its pool holds the memory, and its ring calls the kernels that IREE has loaded."""

import atexit
import contextlib
import ctypes
import functools
from collections.abc import Callable, Sequence
from pathlib import Path

import iree.runtime as rt
import numpy as np
import torch

from ...core.device import Launcher
from ...core.program import Patch
from ...core.spec import SCRATCH_BYTES, Grid, Spec, key_of
from ...core.storage import Storage
from ...native.interface import PATCH_KINDS, Core, Handle, NativeLaunch
from .. import memory
from ..array import BlockArray
from ..hal import Grids, packed_words
from .driver import CpuDriver, thread_count

# A bit of a Linux process's flags.
_FORKED_WITHOUT_EXEC = 0x40


def _openmp_pause() -> int:
    """After one parallel op, PyTorch's OpenMP threads spin for milliseconds on the cores that our workers need.
    This is the address of a function that stops them until PyTorch next wants them, or else 0."""
    with contextlib.suppress(OSError, AttributeError):
        # In a forked child it would wait for ever for threads that only the parent has.
        if not int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[6]) & _FORKED_WITHOUT_EXEC:
            pause = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so")).omp_pause_resource_all
            return ctypes.cast(pause, ctypes.c_void_p).value or 0
    return 0


class _Bytes:
    """A block's memory, for NumPy. The block is not reused while this lives."""

    def __init__(self, handle: Handle, address: int, size: int) -> None:
        self.handle = handle
        self.__array_interface__ = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 3}


class _CoreBlock(memory.Block):
    """A block that the core knows. Most are never seen by NumPy or IREE, so their objects are made on demand."""

    def __init__(self, driver: "NativeCpuDriver", handle: Handle) -> None:
        self._driver, self.handle = driver, handle
        self.address, self.size = driver.core.block_extent(handle)

    def __getattr__(self, name: str) -> np.ndarray | rt.HalBuffer | rt.VmRef:
        if name == "host":
            self.host = np.asarray(_Bytes(self.handle, self.address, self.size))
        elif name in ("buffer", "ref"):
            self.buffer = self._driver.hal_buffer(self.host)
            self.ref = self.buffer.ref
        return object.__getattribute__(self, name)


class NativeCpuDriver(CpuDriver):
    def __init__(self, cpu: str, core: Core) -> None:
        super().__init__(cpu)
        self.core = core
        self._addresses: dict[tuple[bytes, str], int] = {}
        core.configure_pool(
            memory.LARGE, memory.LARGER_CLASSES, memory.SLACK_BYTES, memory.MAX_IDLE_BYTES, memory.SLACK
        )
        core.configure_ring(SCRATCH_BYTES, _openmp_pause())
        Storage.array_over = lambda handle, nbytes: BlockArray(self, _CoreBlock(self, handle), (nbytes,), torch.uint8)
        atexit.register(self.synchronize)

    def synchronize(self) -> None:
        self.core.synchronize()

    def pool_bytes(self) -> tuple[int, int]:
        return self.core.pool_bytes()

    def _array(self, count: int, dtype: torch.dtype, for_host: bool) -> BlockArray:
        nbytes = count * dtype.itemsize
        handle = self.core.take_block(min(nbytes, 1 << 63), for_host)
        if handle is None:
            raise self.out_of_memory(nbytes)
        return BlockArray(self, _CoreBlock(self, handle), (count,), dtype)

    def allocator(self, count: int, dtype: torch.dtype) -> Callable[[], BlockArray]:
        return functools.partial(self._array, count, dtype, False)

    def array_of(self, data: np.ndarray, size: tuple[int, ...], dtype: torch.dtype) -> BlockArray:
        """It does not wait for launches that have nothing to do with the new array."""
        array = self._array(len(data) // dtype.itemsize, dtype, for_host=True)
        array.size = size
        array.block.host[: len(data)] = data
        return array

    def borrow(self, data: np.ndarray, dtype: torch.dtype) -> BlockArray:
        block = _CoreBlock(self, self.core.foreign_block(data.ctypes.data, data))
        block.size = len(data)
        return BlockArray(self, block, (len(data) // dtype.itemsize,), dtype)

    def _address(self, module: bytes, symbol: str) -> int:
        if (module, symbol) not in self._addresses:
            word = np.array([key_of(symbol)], np.int64)
            self.run_inline(module, "locate", [self.block_over(word.view(np.uint8))])
            self._addresses[module, symbol] = word.view(np.uint64).item()
        return self._addresses[module, symbol]

    def native_launch(
        self, module: bytes, symbol: str, spec: Spec, grid: Grid, slots: Sequence[int], patches: Sequence[Patch] = ()
    ) -> NativeLaunch:
        words = packed_words(spec, grid.words, self.target)
        numbered = [(position, value, PATCH_KINDS.index(dtype)) for position, value, dtype in patches]
        address = self._address(module, symbol)
        return self.core.Launch(address, grid.groups, thread_count(), grid.microseconds, slots, words, numbered)

    def launcher(self, module: bytes, symbol: str, spec: Spec, grids: Grids) -> Launcher:
        @functools.cache
        def prepared(threads: int) -> NativeLaunch:
            return self.native_launch(module, symbol, spec, grids(threads)[0], range(len(spec.bindings)))

        def launch(arrays: Sequence[BlockArray]) -> None:
            prepared(thread_count()).issue([array.block.handle for array in arrays])

        return launch
