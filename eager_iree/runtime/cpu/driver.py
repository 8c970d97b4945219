"""The CPU device: small launches run on the caller's thread, and IREE's workers help with large ones."""

import atexit
import functools
import os
from collections.abc import Sequence

import iree.runtime as rt
import numpy as np
import torch

from ...core.device import Launcher
from ...core.spec import Spec
from ...core.target import cpu_target
from ...kernels.cpu.ring import MAX_THREADS
from ..array import BlockArray
from ..hal import Driver, Grids, HalDevice, keep_forever, scalar_packer
from ..memory import Block, aligned_bytes
from .ring import Slot
from .stream import Stream

_MEMORY = int(rt.MemoryType.HOST_LOCAL | rt.MemoryType.DEVICE_VISIBLE)
_USAGE = int(rt.BufferUsage.DEFAULT | rt.BufferUsage.MAPPING | rt.BufferUsage.MAPPING_PERSISTENT)
_LARGE_BLOCK = 1 << 20
_SMALL_UPLOAD = 1 << 14
# A launch this long gains little from overlapping Python, and would hold the cores against PyTorch's own
# threads if the program went on to a plain op. So the caller sees it to its end.
_LONG_MICROSECONDS = 8000


class CpuDriver(Driver):
    name = "cpu"

    def __init__(self, cpu: str = "host") -> None:
        super().__init__()
        self.target = cpu_target(cpu)
        self.hal_device = HalDevice.on_host("local-sync")
        self._import = self.hal.allocator.import_host_allocation
        self._stream = keep_forever(Stream(self.hal_device, self._block))
        os.register_at_fork(before=self.synchronize, after_in_child=self._stream.reset)
        atexit.register(self.synchronize)

    def synchronize(self) -> None:
        if self._stream.busy:
            self._stream.finish()

    def create_block(self, nbytes: int) -> Block:
        if nbytes >= _LARGE_BLOCK:
            self.synchronize()  # The stream holds on to blocks that the pool has given up to make room.
        return self._block(aligned_bytes(nbytes))

    def _block(self, data: np.ndarray) -> Block:
        return Block(self._import(data, _MEMORY, _USAGE), data)

    def borrow(self, data: np.ndarray, dtype: torch.dtype) -> BlockArray:
        return BlockArray(self, self._block(data), (len(data) // dtype.itemsize,), dtype)

    def _bytes(self, array: BlockArray, count: int) -> np.ndarray:
        self.synchronize()
        return array.block.host[array.start : array.start + count]

    def upload(self, target: BlockArray, data: np.ndarray) -> None:
        if self._stream.busy and target.parent is None and target.nbytes <= _SMALL_UPLOAD:
            # Launches may still use the pooled block. A new one costs less than waiting for them.
            target.block = self.create_block(target.nbytes)
            target.block.host[: len(data)] = data
        else:
            self._bytes(target, len(data))[:] = data

    def download(self, source: BlockArray, data: np.ndarray) -> None:
        data[:] = self._bytes(source, len(data))

    def copy(self, target: BlockArray, source: BlockArray) -> None:
        self._bytes(target, source.nbytes)[:] = self._bytes(source, source.nbytes)

    def launcher(self, module: bytes, symbol: str, spec: Spec, grids: Grids) -> Launcher:
        stream = self._stream
        kernel_at = stream.address(module, symbol)

        def slot_for(threads: int) -> Slot:
            (grid,) = grids(threads)
            words = scalar_packer(spec).pack(*grid.words)
            return Slot.of(kernel_at, grid.groups, min(threads, MAX_THREADS), words, len(spec.bindings))

        (shared,) = grids(2)
        if shared.groups == 1:
            return functools.partial(stream.launch, slot_for(1))
        long = shared.microseconds > _LONG_MICROSECONDS
        slots: dict[int, Slot] = {}

        def launch(arrays: Sequence[BlockArray]) -> None:
            threads = torch.get_num_threads()
            stream.launch(slots.get(threads) or slots.setdefault(threads, slot_for(threads)), arrays)
            if long:
                stream.finish()

        return launch
