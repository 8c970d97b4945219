"""The CPU device: small launches run on the caller's thread, large ones on IREE's thread pool."""

import functools
import os
import threading
from collections.abc import Sequence

import iree.runtime as rt
import numpy as np
import torch

from ..compiler.codegen.constants import STACK_BYTES
from ..compiler.target import cpu_target
from ..compiler.tiling import Tiling, tile_for_cpu
from ..graph.spec import Number, Spec
from .array import Array
from .device import Device, Launcher, Queue, scalar_packer
from .memory import Block

_MEMORY = int(rt.MemoryType.HOST_LOCAL | rt.MemoryType.DEVICE_VISIBLE)
_USAGE = int(rt.BufferUsage.DEFAULT | rt.BufferUsage.MAPPING | rt.BufferUsage.MAPPING_PERSISTENT)
_ALIGNMENT = 64

_tiling = functools.lru_cache(maxsize=4096)(tile_for_cpu)


def _open(driver: str) -> Queue:
    return Queue(rt._binding.create_hal_driver(driver), rt.HalDriver.create_default_device)


class CpuDevice(Device):
    name = "cpu"

    def __init__(self, cpu: str = "host") -> None:
        super().__init__()
        self.target = cpu_target(cpu)
        self.queue = _open("local-sync")
        self._import = self.hal.allocator.import_host_allocation
        self._forget_threads()
        os.register_at_fork(after_in_child=self._forget_threads)

    def _forget_threads(self) -> None:
        self._threaded: dict[int, Queue] = {}
        self._opening = threading.Lock()

    def threaded_queue(self, threads: int) -> Queue:
        with self._opening:
            if threads not in self._threaded:
                rt.flags.parse_flags(
                    f"--task_topology_group_count={threads}", f"--task_worker_stack_size={2 * STACK_BYTES}"
                )
                self._threaded[threads] = _open("local-task")
            return self._threaded[threads]

    def create_block(self, nbytes: int) -> Block:
        # NumPy asks for huge pages for large arrays, which IREE's allocator does not.
        try:
            raw = np.empty(nbytes + _ALIGNMENT, np.uint8)
        except ValueError as error:
            raise MemoryError from error
        start = -raw.ctypes.data % _ALIGNMENT
        return self._block(raw[start : start + nbytes])

    def _block(self, data: np.ndarray) -> Block:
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

    def launcher(self, module: bytes, symbol: str, spec: Spec, scalars: Sequence[Number]) -> Launcher:
        sizes = tuple(scalars[: spec.rank])

        def prepare(queue: Queue, tiling: Tiling) -> Launcher:
            context, function = queue.function(module, f"run_{symbol}")
            words = self._import(bytearray(scalar_packer(spec).pack(*scalars, *tiling.sizes)), _MEMORY, _USAGE)
            return _invoker(context, function, Block(words), tiling.groups, len(spec.bindings) + 2)

        if _tiling(spec, sizes, 2).groups == 1:
            return prepare(self.queue, _tiling(spec, sizes, 2))
        prepared: dict[Queue, Launcher] = {}

        def launch(arrays: Sequence[Array]) -> None:
            threads = torch.get_num_threads()
            queue = self.queue if threads == 1 else self._threaded.get(threads) or self.threaded_queue(threads)
            if queue not in prepared:
                prepared[queue] = prepare(queue, _tiling(spec, sizes, threads))
            prepared[queue](arrays)

        return launch


def _invoker(context: rt.VmContext, function: rt.VmFunction, words: Block, groups: int, count: int) -> Launcher:
    invoke, new_list, no_results = context.invoke, rt.VmVariantList, rt.VmVariantList(0)

    def launch(arrays: Sequence[Array]) -> None:
        arguments = new_list(count)
        push = arguments.push_ref
        for array in arrays:
            push(array.block.ref)
        push(words.ref)
        arguments.push_int(groups)
        invoke(function, arguments, no_results)

    return launch
