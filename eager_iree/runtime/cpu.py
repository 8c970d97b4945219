"""The CPU device: small launches run on the caller's thread, and IREE's workers help with large ones."""

import atexit
import functools
import os
import threading
from collections.abc import Sequence
from typing import Any

import iree.runtime as rt
import numpy as np
import torch

from ..compiler.target import cpu_target
from ..compiler.tiling import microseconds, tile_for_cpu
from ..graph.spec import Number, Spec
from .array import Array
from .device import Device, Launcher, Queue, keep_forever, scalar_packer
from .memory import Block
from .stream import Shareable, Stream, Workers, record

_MEMORY = int(rt.MemoryType.HOST_LOCAL | rt.MemoryType.DEVICE_VISIBLE)
_USAGE = int(rt.BufferUsage.DEFAULT | rt.BufferUsage.MAPPING | rt.BufferUsage.MAPPING_PERSISTENT)
_ALIGNMENT = 64
_SMALL_UPLOAD = 1 << 14
# A launch this long gains little from overlapping Python, and would hold the cores against PyTorch's own
# threads if the program went on to a plain op. So the caller sees it to its end.
_LONG_MICROSECONDS = 8000

_tiling = functools.lru_cache(maxsize=4096)(tile_for_cpu)


class CpuDevice(Device):
    name = "cpu"

    def __init__(self, cpu: str = "host") -> None:
        super().__init__()
        self.target = cpu_target(cpu)
        self.queue = Queue.on_host("local-sync")
        self._import = self.hal.allocator.import_host_allocation
        self._thread = threading.local()
        self._stream = keep_forever(Stream())
        os.register_at_fork(before=self.synchronize, after_in_child=self._stream.__init__)  # type: ignore[misc]
        atexit.register(self.synchronize)

    def synchronize(self) -> None:
        if self._stream.busy:
            self._stream.finish()

    def create_block(self, nbytes: int) -> Block:
        # NumPy asks for huge pages for large arrays, which IREE's allocator does not.
        try:
            raw = np.empty(nbytes + _ALIGNMENT, np.uint8)
        except ValueError as error:
            raise MemoryError from error
        start = -raw.ctypes.data % _ALIGNMENT
        return self._block(raw[start : start + nbytes])

    def _block(self, data: Any) -> Block:
        return Block(self._import(data, _MEMORY, _USAGE), data)

    def borrow(self, data: np.ndarray, dtype: torch.dtype) -> Array:
        return Array(self, self._block(data), (len(data) // dtype.itemsize,), dtype)

    def _bytes(self, array: Array, count: int) -> np.ndarray:
        self.synchronize()
        return array.block.host[array.start : array.start + count]

    def upload(self, target: Array, data: np.ndarray) -> None:
        if self._stream.busy and target.parent is None and target.nbytes <= _SMALL_UPLOAD:
            # Launches may still use the pooled block. A new one costs less than waiting for them.
            pooled, target.block = target.block, self.create_block(target.nbytes)
            pooled.home(pooled)
            target.block.host[: len(data)] = data
        else:
            self._bytes(target, len(data))[:] = data

    def download(self, source: Array, data: np.ndarray) -> None:
        data[:] = self._bytes(source, len(data))

    def copy(self, target: Array, source: Array) -> None:
        self._bytes(target, source.nbytes)[:] = self._bytes(source, source.nbytes)

    def _open_inline(self, module: bytes) -> rt.VmRef:
        """This thread's one command buffer. Making and submitting one per launch would double its cost."""
        context, function = self.queue.function(module, "open_inline")
        results = rt.VmVariantList(1)
        context.invoke(function, rt.VmVariantList(0), results)
        self._thread.commands = results.get_as_ref(0)
        return self._thread.commands

    def launcher(self, module: bytes, symbol: str, spec: Spec, scalars: Sequence[Number]) -> Launcher:
        sizes, name = tuple(map(int, scalars[: spec.rank])), f"record_{symbol}"
        stream, thread = self._stream, self._thread
        function, packer = self.queue.function(module, name), scalar_packer(spec)
        alone = self._block(bytearray(packer.pack(*scalars, *_tiling(spec, sizes, 1).sizes)))
        large = _tiling(spec, sizes, 2).groups > 1
        long = large and microseconds(spec, sizes) > _LONG_MICROSECONDS
        prepared: dict[Workers, Shareable] = {}

        def inline(blocks: Sequence[Block], words: Block = alone) -> None:
            try:
                commands = thread.commands
            except AttributeError:
                commands = self._open_inline(module)
            record(function, commands, blocks, words, 1)

        def share(workers: Workers) -> Shareable:
            if workers not in prepared:
                tiling, pack = _tiling(spec, sizes, workers.threads), lambda tiles: packer.pack(*scalars, *tiles)
                prepared[workers] = Shareable(workers, workers.queue.function(module, name), pack, tiling, self._block)
            return prepared[workers]

        def launch(arrays: Sequence[Array]) -> None:
            threads = torch.get_num_threads() if large else 1
            if threads > 1 or stream.busy:
                stream.launch(inline, [array.block for array in arrays], share, threads)
                if long:
                    stream.finish()
            else:
                inline([array.block for array in arrays])

        return launch
