"""A Vulkan or CUDA device. Its memory is out of the host's reach, so transfers pass through staging buffers."""

import atexit
import contextlib
import ctypes
import os
import warnings
from collections.abc import Sequence
from typing import Any

import iree.runtime as rt
import numpy as np
import torch

from ...core.device import Launcher
from ...core.spec import Spec, entry_symbol
from ...core.target import Gpu, gpu_target
from ...errors import CompileError, DeviceUnavailableError, LateIndexError
from ..array import BlockArray
from ..hal import Driver, Grids, HalDevice, keep_forever, packed_words, scalar_packer
from ..memory import Block, Pool, fitting
from .batch import NUMBERS_BYTES, Dispatch, Function
from .stream import Activate, GpuStream

_DEVICE_MEMORY = int(rt.MemoryType.DEVICE_LOCAL), int(rt.BufferUsage.DEFAULT)
_STAGING_TYPE = int(rt.MemoryType.HOST_LOCAL | rt.MemoryType.DEVICE_VISIBLE)
_HOST_MEMORY = _STAGING_TYPE, int(rt.BufferUsage.DEFAULT)
_STAGING_USAGE = int(rt.BufferUsage.TRANSFER | rt.BufferUsage.MAPPING)
_STAGING_BYTES = 16 << 20
_SLAB_BYTES = 64 << 20
_OUT_OF_MEMORY = ("RESOURCE_EXHAUSTED", "OUT_OF_MEMORY", "OUT_OF_DEVICE_MEMORY", "OUT_OF_HOST_MEMORY")


class _Process:
    """A driver's threads and locks do not survive a fork, so a child must not call it at all."""

    has_driver = False
    inherited_driver = False

    @classmethod
    def after_fork(cls) -> None:
        cls.inherited_driver = cls.has_driver


os.register_at_fork(after_in_child=_Process.after_fork)


def claim_driver(name: str) -> None:
    """Comes before any call into a GPU's driver."""
    if _Process.inherited_driver:
        raise DeviceUnavailableError(
            f"device {name!r} cannot be used in a process that was forked after a GPU was opened: "
            "use multiprocessing's 'spawn' start method, or give the child plain tensors"
        )
    _Process.has_driver = True


class _GpuBlock(Block):
    """It leaves its buffer for the device to free. A finalizer may run where the driver must not be called:
    outside the device's context, in a forked child, or at exit."""

    __slots__ = ("mapping", "unused")

    def __init__(self, buffer: rt.HalBuffer, unused: list[Any]) -> None:
        super().__init__(buffer)
        self.unused = unused
        self.mapping: Any = None

    def __del__(self) -> None:
        self.unused.append((self.buffer, self.ref, self.mapping))


class GpuDriver(Driver):
    """`activate` makes the device the thread's current one, where the driver has such a notion.

    If IREE can use only `reachable_bytes` of the card's memory, what does not fit there goes to the host's.
    """

    def __init__(
        self,
        name: str,
        description: str,
        hal_device: HalDevice,
        gpu: Gpu,
        activate: Activate,
        reachable_bytes: int | None,
    ) -> None:
        super().__init__()
        self.name, self.description, self.gpu = name, description, gpu
        self.hal_device, self._activate = hal_device, activate
        self.target = gpu_target(name.partition(":")[0], gpu)
        self._unused: list[Any] = keep_forever([])
        self._staging = Pool(self._create_staging)
        self.reachable_bytes, self._has_spilled = reachable_bytes, False
        # The largest block that is still worth asking of the card.
        self._room = gpu.max_buffer_bytes if reachable_bytes is None else reachable_bytes

    def start(self, module: bytes) -> None:
        """Comes before any other use. `module` is any module of kernels: each has the barrier that copies need."""
        numbers = self._allocate(*_DEVICE_MEMORY, NUMBERS_BYTES)
        with self._activate():
            barrier = self.hal_device.function(module, "barrier")
            self.stream = keep_forever(GpuStream(self.hal, barrier, self._activate, self._staging, numbers))
        # Work that is still running at exit would meet a driver that is being unloaded.
        atexit.register(self.synchronize)

    def activate(self) -> contextlib.AbstractContextManager:
        claim_driver(self.name)
        return self._activate()

    def _allocate(self, memory_type: int, usage: int, nbytes: int) -> _GpuBlock:
        try:
            with self.activate():
                self._unused.clear()
                return _GpuBlock(self.hal.allocator.allocate_buffer(memory_type, usage, nbytes), self._unused)
        except RuntimeError as error:
            if any(sign in str(error) for sign in _OUT_OF_MEMORY):
                raise MemoryError from error
            raise

    def create_block(self, nbytes: int) -> Block:
        if nbytes > self.gpu.max_buffer_bytes:
            raise torch.OutOfMemoryError(
                f"IREE device {self.name!r} cannot hold a storage of about {nbytes:,} bytes: "
                f"its kernels address at most {self.gpu.max_buffer_bytes:,}"
            )
        if self.reachable_bytes is None:
            return self._allocate(*_DEVICE_MEMORY, nbytes)
        if nbytes <= self._room:
            try:
                return self._allocate(*_DEVICE_MEMORY, nbytes)
            except MemoryError:
                self._room = nbytes // 2
        return self._spill(
            nbytes,
            f"IREE can use only {self.reachable_bytes >> 20} MiB of the memory of {self.name!r}",
            "turn on Resizable BAR in the machine's firmware, or with an NVIDIA card use the device 'cuda'",
        )

    def create_block_again(self, nbytes: int) -> Block:
        """IREE cuts Vulkan's smaller buffers from slabs, and keeps those for good. The host makes up for idle ones."""
        try:
            return self.create_block(nbytes)
        except MemoryError:
            counts = self.hal.allocator.statistics
            kept = counts["device_bytes_allocated"] - counts["device_bytes_freed"] - self.pool.used
            if self.target.device != "vulkan" or not _SLAB_BYTES < nbytes <= kept:
                raise
        cause = f"IREE keeps {kept >> 20} MiB of the memory of {self.name!r} that smaller tensors once used"
        return self._spill(nbytes, cause, "make the largest tensors first")

    def _spill(self, nbytes: int, cause: str, cure: str) -> Block:
        block = self._allocate(*_HOST_MEMORY, nbytes)
        if not self._has_spilled:
            self._has_spilled = True
            outcome = "so some tensors stay in the host's memory, where kernels read them slowly"
            warnings.warn(f"{cause}, {outcome}. To avoid that, {cure}.", RuntimeWarning, stacklevel=1)
        return block

    def release_idle_memory(self) -> None:
        self.stream.finish()  # Pending commands keep freed buffers alive.
        self.pool.trim()
        self._staging.trim()
        with self.activate():
            self._unused.clear()

    def discard(self, handle: object) -> None:
        self._unused.append(handle)

    def _create_staging(self, nbytes: int) -> Block:
        # The host reads uncached memory very slowly, but not every device has the cached kind.
        cached = _STAGING_TYPE | int(rt.MemoryType.HOST_CACHED)
        available = self.hal.allocator.query_buffer_compatibility(cached, _STAGING_USAGE, _STAGING_USAGE, nbytes)
        allocatable = available & int(rt.BufferCompatibility.ALLOCATABLE)
        block = self._allocate(cached if allocatable else _STAGING_TYPE, _STAGING_USAGE, nbytes)
        block.mapping = block.buffer.map().asarray([nbytes], np.dtype(np.uint8))
        # The bindings offer only read-only mappings; the memory is coherent, so writes need no flush.
        block.host = np.asarray((ctypes.c_uint8 * nbytes).from_address(block.mapping.ctypes.data))
        return block

    def upload(self, target: BlockArray, data: np.ndarray) -> None:
        claim_driver(self.name)
        for start in range(0, len(data), _STAGING_BYTES):
            part = data[start : start + _STAGING_BYTES]
            staging = self._staging.take(fitting(len(part)))
            staging.host[: len(part)] = part
            self.stream.copy(staging, 0, target.block, target.start + start, len(part), staged=True)

    def download(self, source: BlockArray, data: np.ndarray) -> None:
        claim_driver(self.name)
        for start in range(0, len(data), _STAGING_BYTES):
            part = data[start : start + _STAGING_BYTES]
            staging = self._staging.take(fitting(len(part)))
            self.stream.copy(source.block, source.start + start, staging, 0, len(part))
            self.stream.finish()
            part[:] = staging.host[: len(part)]
            self._staging.give_back(staging)
        self.raise_late_error()

    def raise_late_error(self) -> None:
        report, self.stream.failure = self.stream.failure, None
        if report is not None:
            raise LateIndexError(report)

    def check_later(self, flag: BlockArray, report: str) -> None:
        claim_driver(self.name)
        self.stream.report_if(flag.block, report)

    def copy(self, target: BlockArray, source: BlockArray) -> None:
        claim_driver(self.name)
        if not source.nbytes:
            return
        if source.block is target.block:  # The ranges of one copy command must not overlap.
            source, original = self.allocator(source.nbytes, torch.uint8)(), source
            self.copy(source, original)
        self.stream.copy(source.block, source.start, target.block, target.start, source.nbytes)

    def launcher(self, module: bytes, symbol: str, spec: Spec, grids: Grids) -> Launcher:
        """An array after the spec's storages is a guard's flag: if that is set, the launch does nothing."""
        guard_at, written, dispatches = scalar_packer(spec).size, spec.written, []
        for words, groups, _, entry, scratch_bytes in grids(1):
            record = self._function(module, f"record_{entry_symbol(symbol, entry)}")
            dispatches.append(
                Dispatch(record, packed_words(spec, words, self.target), groups, written, guard_at, scratch_bytes)
            )
        scratch_bytes, storages = max(dispatch.scratch_bytes or 0 for dispatch in dispatches), len(spec.bindings)
        allocate = self.allocator(scratch_bytes, torch.uint8) if scratch_bytes else None

        def launch(arrays: Sequence[BlockArray]) -> None:
            claim_driver(self.name)
            blocks, scratch = [array.block for array in arrays], allocate() if allocate else None
            guard = blocks.pop() if len(blocks) > storages else None
            for dispatch in dispatches:
                self.stream.dispatch(dispatch, blocks, None if scratch is None else scratch.block, guard)

        return launch

    def _function(self, module: bytes, name: str) -> Function:
        with self.activate():
            try:
                return self.hal_device.function(module, name)
            except (RuntimeError, ValueError, IndexError) as error:
                raise CompileError(f"the driver of {self.name!r} rejected the kernel: {error}", "loading") from error

    def synchronize(self) -> None:
        if not _Process.inherited_driver:
            self.stream.finish()
            with self._activate():
                self._unused.clear()
