"""The CPU device: small launches run on the caller's thread, and IREE's workers help with large ones."""

import functools
import os
import threading
from collections.abc import Sequence
from typing import Any

import iree.runtime as rt
import numpy as np
import torch

from ..compiler.codegen.constants import COUNTER_WORDS
from ..compiler.target import cpu_target
from ..compiler.tiling import tile_for_cpu
from ..graph.spec import Number, Spec
from .array import Array
from .device import Device, Launcher, Queue, keep_forever, scalar_packer
from .memory import Block
from .sharing import Helpers

_MEMORY = int(rt.MemoryType.HOST_LOCAL | rt.MemoryType.DEVICE_VISIBLE)
_USAGE = int(rt.BufferUsage.DEFAULT | rt.BufferUsage.MAPPING | rt.BufferUsage.MAPPING_PERSISTENT)
_ALIGNMENT = 64

_tiling = functools.lru_cache(maxsize=4096)(tile_for_cpu)


class CpuDevice(Device):
    name = "cpu"

    def __init__(self, cpu: str = "host") -> None:
        super().__init__()
        self.target = cpu_target(cpu)
        self.queue = Queue(rt._binding.create_hal_driver("local-sync"), rt.HalDriver.create_default_device)
        self._import = self.hal.allocator.import_host_allocation
        self._thread = threading.local()
        self._forget_threads()
        os.register_at_fork(after_in_child=self._forget_threads)

    def _forget_threads(self) -> None:
        self._helpers: dict[int, Helpers] = {}
        self._opening = threading.Lock()

    def helpers(self, threads: int) -> Helpers:
        with self._opening:
            if threads not in self._helpers:
                self._helpers[threads] = keep_forever(Helpers(threads))
            return self._helpers[threads]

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

    @staticmethod
    def _bytes(array: Array, count: int) -> np.ndarray:
        return array.block.host[array.start : array.start + count]

    def upload(self, target: Array, data: np.ndarray) -> None:
        self._bytes(target, len(data))[:] = data

    def download(self, source: Array, data: np.ndarray) -> None:
        data[:] = self._bytes(source, len(data))

    def copy(self, target: Array, source: Array) -> None:
        self.upload(target, self._bytes(source, source.nbytes))

    def _open_inline(self, module: bytes) -> rt.VmRef:
        """This thread's one command buffer. Making and submitting one per launch would double its cost."""
        context, function = self.queue.function(module, "open_inline")
        results = rt.VmVariantList(1)
        context.invoke(function, rt.VmVariantList(0), results)
        self._thread.commands = results.get_as_ref(0)
        return self._thread.commands

    def launcher(self, module: bytes, symbol: str, spec: Spec, scalars: Sequence[Number]) -> Launcher:
        sizes, pack = tuple(scalars[: spec.rank]), scalar_packer(spec).pack
        context, function = self.queue.function(module, f"record_{symbol}")
        invoke, new_list, no_results = context.invoke, rt.VmVariantList, rt.VmVariantList(0)
        alone, count = self._block(bytearray(pack(*scalars, *_tiling(spec, sizes, 1).sizes))), len(spec.bindings) + 3
        thread = self._thread

        def launch(arrays: Sequence[Array], words: Block = alone) -> None:
            arguments = new_list(count)
            push = arguments.push_ref
            try:
                push(thread.commands)
            except AttributeError:
                push(self._open_inline(module))
            for array in arrays:
                push(array.block.ref)
            push(words.ref)
            arguments.push_int(1)
            invoke(function, arguments, no_results)

        if _tiling(spec, sizes, 2).groups == 1:
            return launch
        prepared: dict[Helpers, tuple[rt.VmContext, rt.VmFunction, bytes]] = {}

        def share(arrays: Sequence[Array]) -> None:
            threads = torch.get_num_threads()
            if threads == 1:
                launch(arrays)
                return
            helpers = self._helpers.get(threads) or self.helpers(threads)
            if helpers not in prepared:
                planes, lines, lanes = _tiling(spec, sizes, threads).sizes
                counters = threads.to_bytes(8, "little") + bytes(8 * COUNTER_WORDS * (threads + 2))
                template = pack(*scalars, -planes, lines, lanes) + counters
                prepared[helpers] = (*helpers.queue.function(module, f"record_{symbol}"), template)
            helper_context, record, template = prepared[helpers]
            words = self._block(bytearray(template))
            try:
                helpers.start(helper_context, record, arrays, words)
            finally:  # Even after Ctrl-C, the workers must be done before their storages are reused.
                launch(arrays, words)

        return share
