"""The CPU device: small launches run on the caller's thread, and IREE's workers help with large ones."""

import atexit
import functools
import os
import threading
from collections.abc import Sequence

import iree.runtime as rt
import numpy as np
import torch

from ..compiler.codegen.ring import MAX_THREADS, key_of
from ..compiler.target import cpu_target
from ..compiler.tiling import microseconds, tile_for_cpu
from ..graph.spec import Number, Spec
from .array import Array
from .device import Device, Launcher, Queue, keep_forever, scalar_packer
from .memory import Block, aligned_bytes
from .stream import Entry, Stream, record

_MEMORY = int(rt.MemoryType.HOST_LOCAL | rt.MemoryType.DEVICE_VISIBLE)
_USAGE = int(rt.BufferUsage.DEFAULT | rt.BufferUsage.MAPPING | rt.BufferUsage.MAPPING_PERSISTENT)
_LARGE_BLOCK = 1 << 20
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
        self._addresses: dict[tuple[bytes, str], int] = {}
        self._stream = keep_forever(Stream(self._block, self._run_inline))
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

    def _commands(self, module: bytes) -> rt.VmRef:
        """This thread's one command buffer. Making and submitting one per launch would double its cost."""
        try:
            return self._thread.commands
        except AttributeError:
            context, function = self.queue.function(module, "open_inline")
        results = rt.VmVariantList(1)
        context.invoke(function, rt.VmVariantList(0), results)
        self._thread.commands = results.get_as_ref(0)
        return self._thread.commands

    def _run_inline(self, module: bytes, name: str, blocks: Sequence[Block], words: Block) -> None:
        record(self.queue.function(module, name), self._commands(module), blocks, words, 1)

    def _address(self, module: bytes, symbol: str) -> int:
        if (module, symbol) not in self._addresses:
            word = np.array([key_of(symbol)], np.int64)
            self._run_inline(module, "record_locate", (), self._block(word.view(np.uint8)))
            self._addresses[module, symbol] = word.view(np.uint64).item()
        return self._addresses[module, symbol]

    def launcher(self, module: bytes, symbol: str, spec: Spec, scalars: Sequence[Number]) -> Launcher:
        sizes, stream, packer = tuple(map(int, scalars[: spec.rank])), self._stream, scalar_packer(spec)
        function = self.queue.function(module, f"record_{symbol}")
        large = _tiling(spec, sizes, 2).groups > 1
        long = large and microseconds(spec, sizes) > _LONG_MICROSECONDS
        entries: dict[int, Entry] = {}
        alone: list[Block] = []

        def words_for(threads: int) -> np.ndarray:
            return np.frombuffer(bytearray(packer.pack(*scalars, *_tiling(spec, sizes, threads).sizes)), np.uint8)

        def prepare(threads: int) -> Entry:
            words, tiles = words_for(threads), _tiling(spec, sizes, threads).groups
            kernel_at = self._address(module, symbol)
            entry = Entry(module, kernel_at, tiles, min(threads, MAX_THREADS), words, words.ctypes.data)
            return entries.setdefault(threads, entry)

        def launch(arrays: Sequence[Array]) -> None:
            threads = torch.get_num_threads() if large else 1
            if threads > 1 or stream.busy:
                stream.launch(entries.get(threads) or prepare(threads), [array.block for array in arrays])
                if long:
                    stream.finish()
                return
            # This takes no lock, so that threads which each use one core run side by side.
            if not alone:
                alone.append(self._block(words_for(1)))
            record(function, self._commands(module), [array.block for array in arrays], alone[0], 1)

        return launch
